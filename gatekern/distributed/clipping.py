"""What an optimizer must know of ZeRO, FSDP and FSDP2 to clip by the whole model's gradient."""

from functools import cache
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .private import is_flat_shard
from .tensors import is_distributed, is_sharded, whole

_wrappers: WeakKeyDictionary[Optimizer, ref[Optimizer]] = WeakKeyDictionary()


def _record_wrapper(outer: Optimizer, *_: object) -> None:
    if isinstance(inner := getattr(outer, "optim", None), Optimizer):
        _wrappers[inner] = ref(outer)


_register_once = cache(lambda: register_optimizer_step_pre_hook(_record_wrapper))


def watch_wrappers() -> None:
    """Notes from now on which optimizer steps another one.

    ZeroRedundancyOptimizer gives its inner `optim` one rank's share of the parameters, with no
    reference back to itself. Only a hook on every optimizer's step can find that wrapper.
    """
    if is_distributed():
        _register_once()


def all_parameters(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters, or its ZeRO wrapper's, whose gradients are all on each rank."""
    owner = (optimizer in _wrappers and _wrappers[optimizer]()) or optimizer
    parameters = [p for group in owner.param_groups for p in group["params"]]
    if any(map(is_flat_shard, parameters)):
        raise RuntimeError(
            "max_grad_norm would see only this rank's shards under FullyShardedDataParallel. "
            "Use that class's clip_grad_norm_, or fully_shard"
        )
    return parameters


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm over plain and sharded tensors, which PyTorch refuses in one call."""
    plain = [t for t in tensors if not is_sharded(t)]
    if shards := [t for t in tensors if is_sharded(t)]:
        plain.append(whole(get_total_norm(shards)))
    return get_total_norm(plain)
