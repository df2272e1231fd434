"""`patch` and `unpatch`.

A patched layer is the same object under a subclass of its own class. A bound method set on the
instance would stay tied to it in DataParallel's replicas, and would not pickle.
"""

import inspect
import re
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from .. import _private
from ..backends.forcing import use_backend
from ._layers import PROBE_SHAPE, RECIPES, Recipe

_LOOKALIKE = re.compile(r"senet(layer)?$|squeeze_?excit|bilinear_?interaction", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Layers by their names in the model: the op that each `changed` one now runs, or ran before
    `unpatch`, and why each `skipped` one was left alone.

    Example:
        >>> gatekern.patch(torch.nn.Linear(4, 4)).changed
        {}
    """

    changed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"changed {name or 'the model'}: {op}" for name, op in self.changed.items()]
        lines += [f"skipped {name or 'the model'}: {why}" for name, why in self.skipped.items()]
        return "\n".join(lines) or "no SENet or bilinear layer to change"


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _blank(original: type) -> object:
    """What pickles of patched layers call. It must keep its name and its module."""
    return object.__new__(_patched_class(original))


def _watched() -> bool:
    """Tracers and exporters get the library's own code, as do hooks on every module."""
    if _private.has_global_hooks() or _private.is_exporting():
        return True
    return torch.jit.is_tracing()  # type: ignore[attr-defined, unused-ignore]


@cache
def _patched_class(original: Any) -> type[nn.Module]:
    recipe = RECIPES[_path(original)]
    argument = list(inspect.signature(original.forward).parameters)[1]

    @wraps(original.forward)  # torch.fx and jit.script read its signature and source
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(argument)
        usual = len(args) + len(kwargs) == 1 and isinstance(x, Tensor) and x.dim() == 3
        # A hook or an inner layer may have come since the patch.
        if usual and not _watched() and recipe.obstacle(self) is None:
            assert x is not None
            if (result := recipe.fused(self, x)) is not None:
                return result
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_unpatched": original}
    return type(original.__name__, (original,), members | {"__module__": __name__})


def _computes_our_formula(recipe: Recipe, layer: nn.Module) -> bool:
    """Another release of the library may compute something else under the same name."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad(), use_backend("reference"):
        torch.default_generator.manual_seed(0)
        try:
            twin = recipe.twin(type(layer), layer).double()
            for parameter in twin.parameters():
                if parameter.is_floating_point():
                    parameter.normal_()
            x = torch.randn(PROBE_SHAPE, dtype=torch.float64)
            torch.testing.assert_close(recipe.fused(twin, x), twin.forward(x))
        except (AssertionError, AttributeError, TypeError, ValueError, RuntimeError):
            return False
    return True


def _obstacle(layer: nn.Module) -> str | None:
    recipe = RECIPES.get(_path(type(layer)))
    if recipe is None:
        return f"{_path(type(layer))} is not a class that gatekern knows"
    if "forward" in vars(layer):
        return "it has a forward of its own"
    if reason := recipe.obstacle(layer):
        return reason
    if not _computes_our_formula(recipe, layer):
        return "this release of its library computes another formula"
    return None


def _layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    return list(model.named_modules())


def patch(model: nn.Module) -> PatchReport:
    """Switches a model's SENet and bilinear layers to the fused ops, in place.

    It knows those of FuxiCTR, DeepCTR-Torch and Torch-RecHub. Parameters, `state_dict` keys, hooks
    and optimizers stay as they are. A subclass or a variant is left alone and reported.

    Example:
        >>> gatekern.patch(torch.nn.Linear(4, 4))
        no SENet or bilinear layer to change
    """
    report = PatchReport()
    for name, layer in _layers(model):
        kind: Any = type(layer)
        if hasattr(kind, "_unpatched"):
            report.skipped[name] = "it is already patched"
        elif not kind.__module__.startswith("gatekern.") and (
            any(_path(base) in RECIPES for base in kind.__mro__) or _LOOKALIKE.search(kind.__name__)
        ):
            if reason := _obstacle(layer):
                report.skipped[name] = reason
            else:
                layer.__class__ = _patched_class(kind)
                report.changed[name] = RECIPES[_path(kind)].op
    return report


def unpatch(model: nn.Module) -> PatchReport:
    """Undoes `patch`. The model then pickles without gatekern.

    Example:
        >>> gatekern.unpatch(torch.nn.Linear(4, 4)).changed
        {}
    """
    report = PatchReport()
    for name, layer in _layers(model):
        if original := vars(type(layer)).get("_unpatched"):
            layer.__class__ = original
            report.changed[name] = RECIPES[_path(original)].op
        elif hasattr(type(layer), "_unpatched"):
            report.skipped[name] = f"it has since become a {type(layer).__name__}"
    return report
