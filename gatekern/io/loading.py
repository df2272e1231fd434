"""From a file of any format to a model.

Reads what earlier releases wrote with `torch.save`: compact files, and pickled models.
"""

import io
import os
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self, get_args

import safetensors
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from ..fields.kinds import Field
from ..fields.layout import FieldLayout
from ..runtime.checks import Device
from .checkpoint import Model
from .config import CODE, Code, Config, built, fill
from .file import Contents, File, read
from .held import Held


def _contents(file: File) -> Contents | nn.Module:
    if not isinstance(file, str | os.PathLike):
        data = file.read()
        return read_older(io.BytesIO(data)) if data[:4] == b"PK\3\4" else read(data)
    with open(file, "rb") as stream:
        return read_older(stream) if stream.peek(4)[:4] == b"PK\3\4" else read(Path(file))


def _answers_alike(model: Model, expected: Tensor) -> bool:
    """Within what another processor changes, and on a GPU what TF32 does."""
    precise = all(p.is_cpu and p.element_size() >= 4 for p in model.parameters())
    got, tolerance = model._answers(), 1e-3 if precise else 5e-2
    return got is not None and bool((got - expected).norm() <= tolerance * expected.norm())


def load(file: File, *, map_location: Device = "cpu", **code: Any) -> Any:
    """Reads the model that `save` wrote to a path or a stream, and gives it in eval mode.

    The file holds no code. Pass a `tower` or a `criterion` of your own again, by that name.

    Example:
        >>> import io
        >>> from gatekern.models import Categorical, FiBiNET, load
        >>> model = FiBiNET([Categorical(name, 100) for name in "abc"], 8, [32])
        >>> model.save(file := io.BytesIO())
        >>> load(io.BytesIO(file.getvalue()))(torch.randint(100, (32, 3))).shape
        torch.Size([32])
    """
    name = os.fspath(file) if isinstance(file, os.PathLike) else getattr(file, "name", file)
    try:
        contents = _contents(file)
    except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise ValueError(f"{name} is not a readable model: {error}") from error
    if isinstance(contents, nn.Module):
        return contents.to(map_location).eval()
    config, code = contents.config, {k: v for k, v in code.items() if v is not None}
    if missing := [key for key in config.code if key not in code]:
        raise ValueError(f"{name} has a {missing[0]} of your own: pass it again, as {missing[0]}")
    if extra := [key for key in code if key not in config.code]:
        raise ValueError(f"{name} has no {extra[0]} of your own, so leave that argument out")
    model = built(config, code, contents.dtype)
    try:
        fill(model, contents.state).to(map_location).eval()
    except RuntimeError as error:
        raise ValueError(f"{name} does not fit the model built for it: {error}") from error
    model._built_from = replace(model._built_from, named=config.named)
    checked = code and contents.answers is not None and not next(model.parameters()).is_meta
    if checked and not _answers_alike(model, torch.as_tensor(contents.answers)):
        raise ValueError(
            f"{name} was saved with towers that predict differently from these: pass a "
            "function that builds them as they were, with any edits and hooks"
        )
    return model


_COMPACT = "gatekern_compact_multifs"
_DIRECTORY = 0x10  # the attribute for which torch.load leaves a member's tensor unfilled
_TOWER = "tower", "hidden_dims", "dropout", "activation", "batch_norm"
_PICKLED = "Ranker", "CompactMultiFS", "FiBiNET", "FieldEmbedding"


class _Gone(tuple[Any, ...]):
    """Stands for the classes whose contents are worked out again."""

    def __new__(cls, *values: Any) -> Self:
        return super().__new__(cls, values)


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _allowed(stream: IO[bytes]) -> list[Any]:
    """Our classes and PyTorch's modules, each under the name that this pickle has for it."""
    kinds = [*_family(nn.Module), *_family(prune.BasePruningMethod)]
    homes = "torch.nn.", "torch.ao.nn."
    names = {
        f"{k.__module__}.{k.__name__}": k for k in kinds if f"{k.__module__}.".startswith(homes)
    }
    ours = {
        k.__name__: k for k in (*kinds, *get_args(Field)) if k.__module__.startswith("gatekern.")
    }
    ours |= dict.fromkeys(("Plan", "Group", "Grouping", "Place", "Blueprint"), _Gone)
    for path in torch.serialization.get_unsafe_globals_in_checkpoint(stream):
        if path.startswith("gatekern.") and (name := path.rpartition(".")[2]) in ours:
            names[path] = ours[name]  # whichever of our modules held it in that release
    stream.seek(0)
    return [(kind, name) for name, kind in names.items()] + [torch.ScriptObject]


def read_older(stream: IO[bytes]) -> Contents | nn.Module:
    try:
        with zipfile.ZipFile(stream) as archive:  # torch.load checks no CRC
            members = archive.infolist()
            damaged = next((m.filename for m in members if m.external_attr & _DIRECTORY), None)
            if any(m.CRC for m in members):  # all are 0 after set_crc32_options(False)
                damaged = damaged or archive.testzip()
        if damaged:
            raise ValueError(f"its part {damaged} is damaged")
        stream.seek(0)
        with torch.serialization.safe_globals(_allowed(stream)):
            found = torch.load(stream, map_location="cpu", weights_only=True, mmap=False)
        if isinstance(found, nn.Module):
            return _unpickled(found)
        if not isinstance(found, dict) or found.get(_COMPACT) not in (1, 2):
            raise ValueError("it was not written by a model's save")
        return _compact_file(found)
    except ValueError:
        raise
    except Exception as error:  # damage surfaces as nearly any type
        raise ValueError(f"{type(error).__name__}: {error}") from error


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _compact_file(found: dict[str, Any]) -> Contents:
    state, scenario = found["state"], found["scenario"]
    weight, _ = state["weight"], state["row_of"]
    for _, settings in found["fields"]:
        if settings.get("padding_idx") == -1:
            settings["padding_idx"] = None
    arguments = dict(zip(_TOWER, found["tower"] or [CODE], strict=False)) | {
        "fields": [{"field": kind, "settings": settings} for kind, settings in found["fields"]],
        "embedding_dim": weight.shape[1],
        "num_rows": len(weight),
        "num_towers": state["kept"].shape[1] if scenario is None else 1,
        "scenario": scenario,
        "row_dtype": _name(weight.dtype) if "scale" in state else None,
    }
    config = Config("CompactMultiFS", arguments, list(arguments))
    return Contents(config, state, state.get("scale", weight).dtype, found.get("answers"))


def _unpickled(root: nn.Module) -> nn.Module:
    """A pickle holds modules, and not the arguments that built them."""
    models: list[Any] = [m for m in root.modules() if isinstance(m, Model)]
    for model in models:
        kind = next(k.__name__ for k in type(model).__mro__ if k.__module__.startswith("gatekern."))
        if kind not in _PICKLED:
            raise ValueError(f"it is a pickled {kind}: save its state_dict with gatekern 0.1.0")
        model._built_from, model._code = Config(kind, {}, []), Code()
        if kind == "CompactMultiFS":
            maps = [name for name in ("row_of", "kept", "weight") if name in vars(model)]
            model.held = nn.ModuleDict({name: Held(vars(model).pop(name)) for name in maps})
            model.row_dtype = _name(model.held.weight.value.dtype) if "weight" in maps else None
        if kind == "FieldEmbedding" and "_tables" not in vars(model):  # as in format 1
            model._tables, model._projections = ("weight",), ()
        if kind == "FiBiNET":
            model._ready = "fields" not in vars(getattr(model.embedding, "layout", model))
            model.linear._auxiliary = True
            kinds = {kind.__name__: kind for kind in _family(nn.ParameterList)}
            for part, called in ((model.bilinear, "_Matrices"), (model.dense, "_Halves")):
                if type(part) is nn.ParameterList:
                    part.__class__ = kinds[called]
        if kind in ("CompactMultiFS", "FieldEmbedding"):
            name = "weight" if kind == "CompactMultiFS" or not model._projections else None
            width = getattr(model, name or model._projections[0]).shape[-1]
            for field in model.layout.fields:
                if getattr(field, "padding_idx", None) == -1:
                    vars(field)["padding_idx"] = None
            model.layout = FieldLayout(model.layout.fields, width).train(model.training)
            model.layout.take([e | {"rule": 1} for e in model.layout.description])
    return root
