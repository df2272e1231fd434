"""`patch` and `unpatch`.

A patched layer is the same object under a subclass of its own class. A bound method set on the
instance would stay tied to it in DataParallel's replicas, and would not pickle.
"""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import private, tracing
from ..runtime.selection import use_backend
from ._fibinets import FuxiCTR, Unfit, check_formula, fused_forward, library_of
from ._layers import PROBE_SHAPE, RECIPES, Recipe, path_of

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


def _blank(original: type) -> object:
    """What pickles of patched layers call. It must keep its name and its module."""
    return object.__new__(_patched_class(original))


def _watched() -> bool:
    """Tracers and exporters get the library's own code, as do hooks on every module."""
    return private.has_global_hooks() or tracing.mode() in ("export", "jit")


@cache
def _patched_class(original: Any) -> type[nn.Module]:
    library = library_of(original)
    recipe: Any = RECIPES.get(path_of(original))
    argument = list(inspect.signature(original.forward).parameters)[1]

    @wraps(original.forward)  # torch.fx and jit.script read its signature and source
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(argument)
        # A hook or an inner layer may have come since the patch.
        usual = len(args) + len(kwargs) == 1 and isinstance(x, Tensor | Mapping) and not _watched()
        if usual and library is not None:
            with suppress(Unfit):
                return fused_forward(library, self, x)
        elif usual and isinstance(x, Tensor) and x.dim() == 3 and recipe.obstacle(self) is None:
            result = recipe.fused(self, x)
            if result is not None:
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
    recipe = RECIPES.get(path_of(type(layer)))
    if recipe is None:
        return f"{path_of(type(layer))} is not a class that gatekern knows"
    if "forward" in vars(layer):
        return "it has a forward of its own"
    if reason := recipe.obstacle(layer):
        return reason
    if not _computes_our_formula(recipe, layer):
        return "this release of its library computes another formula"
    return None


def _model_obstacle(model: nn.Module) -> str | None:
    library = library_of(type(model))
    assert library is not None
    if "forward" in vars(model):
        return "it has a forward of its own"
    try:
        check_formula(library, model)
    except Unfit as error:
        return str(error)
    return None


def _is_fibinet(module: nn.Module) -> bool:
    library = library_of(type(module))
    if isinstance(library, FuxiCTR):
        return bool(library.children(module, "SqueezeExcitation"))
    return library is not None


def _looks_known(kind: type) -> bool:
    known = any(path_of(base) in RECIPES for base in kind.__mro__)
    return known or bool(_LOOKALIKE.search(kind.__name__) and "gatekern." not in path_of(kind))


def _op(kind: type) -> str:
    return RECIPES[path_of(kind)].op if library_of(kind) is None else "bilinear_linear"


def _layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    return list(model.named_modules())


def patch(model: nn.Module) -> PatchReport:
    """Switches a model's SENet and bilinear layers to the fused ops, in place. In a whole FiBiNET,
    it also fuses the pairs with the first dense layer, so that they are never stored.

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
        elif (whole := _is_fibinet(layer)) or _looks_known(kind):
            if reason := (_model_obstacle if whole else _obstacle)(layer):
                report.skipped[name] = reason
            else:
                layer.__class__ = _patched_class(kind)
                report.changed[name] = _op(kind)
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
            report.changed[name] = _op(original)
        elif hasattr(type(layer), "_unpatched"):
            report.skipped[name] = f"it has since become a {type(layer).__name__}"
    return report
