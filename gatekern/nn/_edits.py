"""What users do to a layer: hooks, replaced classes, pruning and parametrisations.

A fused op reads an inner layer's weights and never calls it, so it must know when that would skip
such an edit. Saving, snapshots and rankers must also find the tensors behind an edited weight.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from ..distributed.tensors import is_sharded
from ..runtime import private

# Any other class of weight, such as a quantised one, may support only F.linear or compute it in its
# own way. The last two are what a tracer puts in place of a plain weight.
_PLAIN_WEIGHTS = "Parameter", "Tensor", "FakeTensor", "FunctionalTensor"


def why_not_plain(module: nn.Module, *kinds: type[nn.Module], copying: bool = False) -> str | None:
    """Why a call of `module` might do more than the stock `forward` of one of `kinds`, or None.

    Only the work of a plain layer may be done some other way, such as by a fused op that reads its
    weights. The reason completes a sentence about the module, as in "senet has a hook". With no
    `kinds`, any class will do.

    Args:
        copying: the caller will compute from a copy of the weights as they are now. So pruning,
            parametrisations, sharding, global hooks and a subclass with the same `forward` pass.
    """
    kind = type(module)
    if (
        kinds
        and kind not in kinds
        and not (copying and any(kind.forward is k.forward for k in kinds))
    ):
        return f"is a {kind.__name__} in place of a {kinds[0].__name__}"
    if "forward" in module.__dict__:
        return "has a forward of its own"
    if private.own_hooks(module) if copying else private.has_hooks(module):
        return "has a hook"
    if not copying and private.has_global_hooks():
        return "is watched by a global hook"
    if isinstance(module, nn.Linear) and type(module.weight).__name__ not in _PLAIN_WEIGHTS:
        gathered = copying and is_sharded(module.weight)
        return None if gathered else f"has a {type(module.weight).__name__} for a weight"
    return None


def is_plain(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether `why_not_plain` finds nothing."""
    return (not kinds or type(module) in kinds) and why_not_plain(module, *kinds) is None


def in_features(linear: nn.Module, t: Tensor) -> int:
    """The width that `linear` takes, or that of its input t if a wrapper does not say."""
    return getattr(linear, "in_features", None) or (t.shape[-1] if t.dim() else 0)


def as_input_of(linear: nn.Module, t: Tensor) -> Tensor:
    """t in the dtype that `linear` takes, which a fused op would not have needed.

    A quantised layer has no floating parameters, and takes float32.
    """
    dtypes = [p.dtype for p in linear.parameters() if p.is_floating_point()]
    return t.to(dtypes[0] if dtypes else torch.float32)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts a model in eval mode for a block, and then gives each layer its earlier mode back.

    `model.train()` would not do, as a user may keep a BatchNorm in eval mode while training.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


# torch.nn.utils.prune replaces a tensor `name` by `name_orig` and `name_mask`.
_VALUES, _MASK = "_orig", "_mask"


def stored(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, by name."""
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _pruned(keys: Mapping[str, Any]) -> list[str]:
    names = (key.removesuffix(_VALUES) for key in keys if key.endswith(_VALUES))
    return [name for name in names if name + _MASK in keys]


def behind(module: nn.Module, *names: str) -> dict[str, Tensor]:
    """The parameters and buffers from which these attributes are computed."""
    keys = [name + suffix for name in names for suffix in ("", _VALUES, _MASK)]
    inside = tuple(f"parametrizations.{name}." for name in names)
    return {key: t for key, t in stored(module).items() if key in keys or key.startswith(inside)}


def masked(state: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A copy of `state` in which each pruned tensor of `names` is the product of its two parts."""
    state = dict(state)
    for name in set(names).intersection(_pruned(state)):
        state[name] = state.pop(name + _VALUES) * state.pop(name + _MASK)
    return state


def current(module: nn.Module, name: str) -> Tensor:
    """The attribute as the next forward will see it. Until then, a pruned one may be stale."""
    plain = masked(behind(module, name), [name])
    return plain[name] if name in plain else getattr(module, name)


def without_masks(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A copy of `state` with each pruned tensor's unmasked values, under its earlier name."""
    found = dict(state)
    for name in _pruned(found):
        found[name], _ = found.pop(name + _VALUES), found.pop(name + _MASK)
    return found


def settle(root: nn.Module) -> None:
    """Makes all pruning in `root` permanent, so that its weights are plain again."""
    for module in root.modules():
        own = dict(chain(module.named_parameters("", False), module.named_buffers("", False)))
        for name in _pruned(own):
            # Another layer may hold the same parameter unpruned.
            setattr(module, name + _VALUES, nn.Parameter(own[name + _VALUES], False))
            prune.remove(module, name)
