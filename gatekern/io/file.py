"""A model's file: safetensors, with the config and a checksum of each part in its metadata."""

import json
import os
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, NamedTuple
from zlib import crc32

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .config import FORMAT, Config

File = str | os.PathLike[str] | IO[bytes]


class Contents(NamedTuple):
    config: Config
    state: dict[str, Any]
    dtype: torch.dtype
    answers: Tensor | None


def _checksum(t: Tensor) -> int:
    return crc32(
        t.reshape(-1).view(torch.uint8).numpy().data, crc32(f"{t.dtype}{[*t.shape]}".encode())
    )


def _replace(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    partial = path.with_name(f".gatekern-{uuid.uuid4().hex}.tmp")
    try:
        partial.touch(0o666, exist_ok=False)
        mode = (path if path.exists() else partial).stat().st_mode
        partial.chmod(mode)
        safetensors.torch.save_file(tensors, partial, metadata)
        partial.chmod(mode)  # the library puts a file of its own there
        with partial.open("rb") as stream:
            os.fsync(stream.fileno())
        partial.replace(path)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} was not written: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write(file: File, contents: Contents) -> None:
    tensors, same, first = {}, {}, dict[Any, str]()
    for key, t in contents.state.items():
        if not isinstance(t, Tensor):
            raise ValueError(f"the file holds only tensors, and {key} is a {type(t).__name__}")
        place = t.device, t.data_ptr(), t.dtype, t.shape, t.stride()
        if first.setdefault(place, key) != key:  # such as a layer that two towers share
            same[key] = first[place]
        else:
            part = t.nbytes != t.untyped_storage().nbytes()
            tensors[key] = t.detach().to("cpu", copy=part).contiguous()
    about = asdict(contents.config) | {
        "dtype": str(contents.dtype).removeprefix("torch."),
        "answers": None if contents.answers is None else contents.answers.tolist(),
        "same": same,
        "crc32": {key: _checksum(t) for key, t in tensors.items()},
    }
    metadata = {"gatekern": (text := json.dumps(about)), "crc32": str(crc32(text.encode()))}
    if not isinstance(file, str | os.PathLike):
        file.write(safetensors.torch.save(tensors, metadata))
    elif os.path.exists(file) and not (os.path.isfile(file) and os.access(file, os.W_OK)):
        Path(file).write_bytes(safetensors.torch.save(tensors, metadata))  # a pipe, or it raises
    else:
        _replace(Path(file).resolve(), tensors, metadata)


def read(source: Path | bytes) -> Contents:
    if isinstance(source, Path):
        with safetensors.safe_open(source, "pt") as opened:
            metadata = opened.metadata() or {}
            state = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
    else:
        state = safetensors.torch.load(source)  # which does not give the metadata
        header = source[8 : 8 + int.from_bytes(source[:8], "little")]
        metadata = json.loads(header).get("__metadata__", {})
    if "gatekern" not in metadata:
        raise ValueError("it was not written by a model's save")
    if metadata.get("crc32") != str(crc32(metadata["gatekern"].encode())):
        raise ValueError("its config is damaged")
    about = json.loads(metadata["gatekern"])
    if about["format"] > FORMAT:
        raise ValueError(f"it has format {about['format']}: upgrade gatekern")
    for key in about["crc32"] | state:
        if key not in state or about["crc32"].get(key) != _checksum(state[key]):
            raise ValueError(f"its part {key} is damaged")
    state |= {key: state[other].clone() for key, other in about["same"].items()}
    config = Config(about["model"], about["arguments"], about["named"])
    answers = about["answers"] and torch.tensor(about["answers"], device="cpu")
    return Contents(config, state, getattr(torch, about["dtype"]), answers)
