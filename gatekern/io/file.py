"""Writes and loads a model's file.

It is a safetensors file. Its metadata has a JSON text under "gatekern", with the config and a CRC
of each tensor, and under "crc32" the CRC of that text. The tensors are those of the `state_dict`,
except that each vocabulary is a tensor of its own, however many of the model's layouts hold it.
"""

import io
import json
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any
from zlib import crc32

import safetensors.torch
import torch
from torch import Tensor, nn

from ..fields.layout import layouts_in
from ..fields.places import KEY, decode_fields, encode_json
from ..fields.values import Vocabulary
from ..runtime.checks import Device
from . import older
from .config import (
    FORMAT,
    Config,
    Contents,
    built,
    check_fit,
    checked_outline,
    fill,
    set_training_settings,
)

File = str | os.PathLike[str] | IO[bytes]
_CHUNK = 1 << 24  # the bytes that are copied and written at a time
_VALUES = ".values."
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL", torch.complex64: "C64"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}


def _bytes_of(t: Tensor) -> Tensor:
    return t.detach().contiguous().view(-1).as_strided([t.numel()], [1]).view(torch.uint8)


def _first_crc(t: Tensor) -> int:
    """A tensor's CRC starts with its dtype and its shape, and goes on over its bytes."""
    return crc32(f"{t.dtype}{[*t.shape]}".encode())


def set_values_apart(state: dict[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """Takes the raw values out of the layouts' descriptions in `state`, and returns them as JSON
    in UTF-8. The key of those of field 3 ends in "layout._extra_state.values.3"."""
    texts, values = dict[Vocabulary, Tensor](), {}
    for name, layout in layouts_in(model):
        if (key := f"{name}.{KEY}") in state:
            entries = [dict(entry) for entry in layout.description]
            for i, entry in enumerate(entries):
                if raw := entry.pop("values", None):
                    if raw not in texts:
                        text = bytearray(json.dumps(raw, separators=(",", ":")).encode())
                        texts[raw] = torch.frombuffer(text, dtype=torch.uint8)
                    values[f"{key}{_VALUES}{i}"] = texts[raw]
            state[key] = encode_json(entries)
    return values


def _with_values(contents: Contents) -> dict[str, Any]:
    """The state, with the descriptions that lack their raw values decoded and made whole."""
    state = dict(contents.state)
    for name, raw in contents.values.items():
        key, _, i = name.rpartition(_VALUES)
        state[key] = decode_fields(state, key.removesuffix(KEY))
        state[key][int(i)]["values"] = raw
    return state


def _header(tensors: dict[str, Tensor], about: dict[str, Any]) -> bytes:
    text, start = json.dumps(about), 0
    header: dict[str, Any] = {
        "__metadata__": {"gatekern": text, "crc32": str(crc32(text.encode()))}
    }
    for key, t in tensors.items():
        offsets = start, (start := start + t.nbytes)
        header[key] = {"dtype": _DTYPES[t.dtype], "shape": [*t.shape], "data_offsets": offsets}
    return json.dumps(header, separators=(",", ":")).encode()


def _serialise(contents: Contents, stream: IO[bytes]) -> None:
    """Writes the file to a new, buffered stream that can seek.

    Another thread may be training the model. So each chunk is copied once, for both its CRC and
    the stream, and the header is written last. The safetensors library cannot do that, and it
    writes the metadata in a random order.
    """
    tensors, same, first = {}, {}, dict[Any, str]()
    every = {**contents.state, **contents.values}
    # Wide dtypes come first, so that every tensor is aligned.
    for key, t in sorted(every.items(), key=lambda item: -item[1].element_size()):
        place = t.device, t.data_ptr(), t.dtype, t.shape, t.stride()
        if first.setdefault(place, key) == key:
            tensors[key] = t
        else:
            same[key] = first[place]  # such as a layer that two towers share
    crcs = dict.fromkeys(tensors, 2**32 - 1)  # the longest that a CRC can be
    about = asdict(contents.config) | {
        "dtype": str(contents.dtype).removeprefix("torch."),
        "answers": None if contents.probe_outputs is None else contents.probe_outputs.tolist(),
        "training": dict(contents.training),
        "same": same,
        "crc32": crcs,
    }
    room = len(_header(tensors, about)) // 8 * 8 + 24  # with 9 to spare for the text's own CRC
    stream.seek(8 + room)
    for key, t in tensors.items():
        crcs[key] = _first_crc(t)
        for chunk in _bytes_of(t).split(_CHUNK):
            data = chunk.cpu().numpy().tobytes()
            crcs[key] = crc32(data, crcs[key])
            stream.write(data)
    stream.seek(0)
    stream.write(room.to_bytes(8, "little") + _header(tensors, about).ljust(room))


def _replace(path: Path, contents: Contents) -> None:
    """Writes a temporary file, and renames it once it is on the disk."""
    temporary = path.with_name(f".gatekern-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            with suppress(FileNotFoundError):
                old = path.stat()
                for owner in (-1, old.st_gid), (old.st_uid, -1):
                    with suppress(OSError):  # only root may give a file to another user
                        os.chown(temporary, *owner)
                shutil.copystat(path, temporary)  # the mode, and any access control list
            _serialise(contents, stream)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _send(contents: Contents, stream: IO[bytes]) -> None:
    """Writes to a stream that may be unable to seek, and may take only a part of each write."""
    _serialise(contents, buffer := io.BytesIO())
    data, sent = buffer.getbuffer(), 0
    while sent < len(data):
        count: int | None = stream.write(chunk := bytes(data[sent : sent + _CHUNK]))
        if count is None and not isinstance(stream, io.RawIOBase):
            count = len(chunk)  # from a raw stream, None means that it would block
        if not count:
            raise OSError(f"the stream took only {sent} of the model's {len(data)} bytes")
        sent += count
    if hasattr(stream, "flush"):
        stream.flush()


def write(file: File, contents: Contents, code: dict[str, Any]) -> None:
    """Writes a model's file, after the checks that `load` will make of it."""
    for key, t in contents.state.items():
        if type(t) not in (Tensor, nn.Parameter):
            raise ValueError(f"the file holds only tensors, and {key} is a {type(t).__name__}")
        if t.is_meta or t.layout != torch.strided or t.dtype not in _DTYPES:
            raise ValueError(f"the file cannot hold {key}: {t.dtype}, {t.layout}, on {t.device}")
    try:
        check_fit(checked_outline(contents, code), contents.state)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"the model was edited so that it would not load: {error}") from error
    if not isinstance(file, str | os.PathLike):
        _send(contents, file)
    elif os.path.exists(file) and not (os.path.isfile(file) and os.access(file, os.W_OK)):
        with open(file, "wb") as stream:  # a pipe or a device; for anything else this raises
            _send(contents, stream)
    else:
        _replace(Path(file).resolve(), contents)


def _parsed(data: bytes) -> Contents | nn.Module:
    if data.startswith(b"PK\3\4"):  # a zip archive, as `torch.save` writes
        return older.read(data)
    state: dict[str, Any] = safetensors.torch.load(data)  # which does not give the metadata
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__", {})
    if "gatekern" not in metadata:
        raise ValueError("it was not written by a model's save")
    if metadata.get("crc32") != str(crc32(metadata["gatekern"].encode())):
        raise ValueError("its config is damaged")
    about = json.loads(metadata["gatekern"])
    if about["format"] > FORMAT:
        raise ValueError(f"it has format {about['format']}: upgrade gatekern")
    for key in about["crc32"] | state:
        t = state.get(key)
        if t is None or about["crc32"].get(key) != crc32(_bytes_of(t).numpy().data, _first_crc(t)):
            raise ValueError(f"its part {key} is damaged")
    for key in [key for key in state if KEY + _VALUES in key]:  # each is decoded only once
        state[key] = Vocabulary(json.loads(state[key].numpy().tobytes()))
    state |= {key: state[other] for key, other in about["same"].items()}
    values = {key: state.pop(key) for key in list(state) if KEY + _VALUES in key}
    config = Config(about["model"], about["arguments"], about["named"])
    outputs = about["answers"] and torch.tensor(about["answers"])
    return Contents(
        config, state, getattr(torch, about["dtype"]), outputs, about.get("training", {}), values
    )


def _filled(name: Any, model: Any, contents: Contents, code: dict[str, Any]) -> Any:
    """From a file's outline to its model. Nothing is allocated before the shapes are compared."""
    config, state = contents.config, contents.state
    if missing := [key for key in config.code if key not in code]:
        raise ValueError(f"{name} has a {missing[0]} of your own: pass it again, as {missing[0]}")
    if extra := [key for key in code if key not in config.code]:
        raise ValueError(f"{name} has no {extra[0]} of your own, so leave that argument out")
    try:
        if code:
            check_fit(model, state)
            model = built(config, code, contents.dtype)
        # A tensor that was stored once under several keys gives each of them memory of its own.
        state, first = _with_values(contents), dict[int, str]()
        for key, own in model.state_dict().items():
            t = state.get(key)
            if t is not None and first.setdefault(id(t), key) != key and t.shape == own.shape:
                state[key] = t.clone()
        fill(model, state)
    except RuntimeError as error:
        raise ValueError(f"{name} does not fit the model built for it: {error}") from error
    set_training_settings(model, contents.training)
    model._built_from = replace(model._built_from, named=config.named)
    return model


def _probes_differ(model: Any, expected: Tensor | None) -> bool:
    """The tolerance allows for another processor's rounding, and on a GPU for TF32's."""
    if expected is None or next(model.parameters()).is_meta:
        return False
    precise = all(p.is_cpu and p.element_size() >= 4 for p in model.parameters())
    got, tolerance = model._probe_outputs(), 1e-3 if precise else 5e-2
    return got is None or not (got - expected).norm() <= tolerance * expected.norm()


def load(file: File, *, map_location: Device = "cpu", **code: Any) -> Any:
    """Reads a model, a ranker or a `FieldEmbedding` from the file that its `save` wrote.

    It needs no constructor arguments, and also reads the files of earlier releases. The whole file
    is read into memory first, so for a moment it needs twice the file's size.

    Args:
        file: a path, or a binary stream, which is read to its end.
        map_location: the device on which to put the model.
        **code: the file holds no code, so if a MultiFS model was built with your own `tower`, or
            with a `criterion` from outside `torch.nn.functional`, pass it again under that name.

    Returns:
        The model in eval mode, with its saved dtypes. It shares no memory with the file or with
        `code`.

    Raises:
        ValueError: the file is damaged or holds no model, or `code` is not what the model was saved
            with.

    Example:
        >>> import io
        >>> from gatekern.models import Categorical, FiBiNET, load
        >>> model = FiBiNET([Categorical(name, 100) for name in "abc"], 8, [32]).eval()
        >>> model.save(file := io.BytesIO())  # or a path
        >>> loaded = load(io.BytesIO(file.getvalue()))
        >>> ids = torch.randint(100, (32, 3))
        >>> torch.allclose(loaded(ids), model(ids), atol=1e-6)
        True
    """
    name = os.fspath(file) if isinstance(file, os.PathLike) else getattr(file, "name", file)
    code = {key: value for key, value in code.items() if value is not None}
    # A path is opened only once, because another process may replace the file at any time.
    data = Path(file).read_bytes() if isinstance(file, str | os.PathLike) else file.read()
    with torch.device("cpu"):
        try:
            if isinstance(contents := _parsed(data), Contents):
                del data
                model = checked_outline(contents, code)
        except Exception as error:  # damage surfaces as nearly any type
            cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            raise ValueError(f"{name} is not a readable model: {cause}") from error
        if isinstance(contents, nn.Module):
            return contents.to(map_location).eval()
        model = _filled(name, model, contents, code).to(map_location).eval()
        if code and _probes_differ(model, contents.probe_outputs):
            raise ValueError(
                f"{name} was saved with towers that predict differently from these: pass a "
                "function that builds them as they were, with any edits and hooks"
            )
    with suppress(ValueError):  # two towers may differ in a field's values, and each still encodes
        model._encoder()  # so that the first request does not wait for the vocabularies' indexes
    return model
