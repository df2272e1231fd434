"""What a compact model's file holds. Towers are stored as tensors, and built again on loading."""

import copy
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields as settings_of
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ...nn._common import Factory
from ...reference.common import without_autocast
from ..copying import independent
from ..fields import Categorical, Field, MultiValued, Numeric
from . import archive
from .towers import Blueprint, run_tower

# Format 2 adds `scale` for float16 and int8 rows, `LATER`, and the towers' later settings.
FORMAT_KEY, FORMAT = "gatekern_compact_multifs", 2
LATER = {"shares": None, "unknown": "raise"}  # settings that are left out at their defaults
_FIELDS = {kind.__name__: kind for kind in (Categorical, Numeric, MultiValued)}


def describe(field: Field) -> tuple[str, dict[str, Any]]:
    kind = next(kind for kind in _FIELDS.values() if isinstance(field, kind))
    settings = {setting.name: getattr(field, setting.name) for setting in settings_of(kind)}
    plain = {k: str.__str__(v) if isinstance(v, str) else v for k, v in settings.items()}
    return kind.__name__, {k: v for k, v in plain.items() if (k, v) not in LATER.items()}


def field_from(kind: str, settings: Mapping[str, Any]) -> Field:
    if settings.get("padding_idx") == -1:  # a file holds a row's number, or -1 for none
        settings = {**settings, "padding_idx": None}
    return _FIELDS[kind](**settings)  # type: ignore[no-any-return, unused-ignore]


def check_plain(contents: object) -> None:
    archive.write(contents, stream := io.BytesIO())
    stream.seek(0)
    try:
        archive.read(stream, "cpu")
    except ValueError as error:
        raise ValueError(
            "the file would not load: the fields and the towers' state must be tensors and plain "
            f"Python values. {error.__cause__}"
        ) from None


@contextmanager
def _aside(weight: Tensor) -> Iterator[None]:
    """Building or running towers draws random numbers, which would change a run that saves."""
    devices = [weight.device] if weight.is_cuda else []
    with torch.random.fork_rng(devices), without_autocast(weight), torch.no_grad():
        yield


def build(blueprint: Blueprint, count: int, fields: int, weight: Tensor) -> nn.ModuleList:
    factory = Factory(device=weight.device, dtype=weight.dtype)
    with _aside(weight):
        return independent(blueprint.build(count, fields, weight.shape[1], factory)).to(**factory)


def unmasked(state: Mapping[str, Tensor], towers: nn.ModuleList) -> dict[str, Tensor]:
    """Lets towers that were pruned after they were built load into their function's."""
    plain = copy.copy(state) if isinstance(state, dict) else dict(state)  # with `_metadata`
    for name in towers.state_dict(prefix="towers."):
        if name not in plain and {f"{name}_orig", f"{name}_mask"} <= plain.keys():
            plain[name] = plain.pop(f"{name}_orig") * plain.pop(f"{name}_mask")
    return plain


def _answers(towers: nn.ModuleList, fields: int, weight: Tensor) -> Tensor:
    """The towers' logits for four fixed samples, by which other towers are told from them."""
    x = torch.arange(4 * fields * weight.shape[1], dtype=torch.float64, device="cpu")
    x = x.square().sin().view(4, fields, -1) * x.new_tensor([0.03, 0.1, 0.3, 1]).view(4, 1, 1)
    x = x.to(next((p for p in towers.parameters() if p.is_floating_point()), weight))
    with _aside(weight):
        return torch.stack([run_tower(t, x.clone()).float().cpu() for t in towers])


def fingerprint(towers: nn.ModuleList, fields: int, weight: Tensor) -> Tensor | None:
    """None for towers that answer at random, even in eval mode."""
    twice = _answers(nn.ModuleList([*independent(towers)] * 2), fields, weight).chunk(2)
    return twice[0].clone() if torch.equal(*twice) and twice[0].isfinite().all() else None


def matches(towers: nn.ModuleList, expected: Tensor | None, fields: int, weight: Tensor) -> bool:
    if expected is None or weight.is_meta:
        return True
    # Wide enough for another processor, and on a GPU for TF32.
    precise = all(t.element_size() >= 4 for t in (weight, *towers.parameters()))
    tolerance = 1e-3 if weight.is_cpu and precise else 5e-2
    error = _answers(independent(towers), fields, weight) - expected.cpu()
    return bool(error.norm() <= tolerance * expected.cpu().norm())


def _structure(towers: nn.ModuleList) -> Sequence[tuple[str, type]]:
    modules = towers.named_modules(remove_duplicate=False)
    return [(n, type_before_parametrizations(m)) for n, m in modules if "parametrizations" not in n]


def as_built(
    towers: nn.ModuleList, blueprint: Blueprint, fields: int, weight: Tensor
) -> nn.ModuleList:
    """Built-in towers as `load` will make them, with pruning and parametrisations applied."""
    built, towers = build(blueprint, len(towers), fields, weight), independent(towers)
    if _structure(towers) == _structure(built):
        answers = _answers(towers, fields, weight)  # which also updates pruned weights
        shapes = {name: t.shape for name, t in built.state_dict().items()}
        state = {name: attrgetter(name)(towers) for name in shapes}
        if shapes == {name: getattr(t, "shape", None) for name, t in state.items()}:
            built.load_state_dict({k: t.detach().clone() for k, t in state.items()}, assign=True)
            if torch.allclose(_answers(built, fields, weight), answers, equal_nan=True):
                return built
    raise ValueError(
        f"the towers were edited, and load would build plain {blueprint.tower!r} ones that predict "
        "differently: keep this model with torch.save or torch.export"
    )
