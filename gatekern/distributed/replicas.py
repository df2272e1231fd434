"""Keeps the ranks' copies of a sparse table in step. NCCL cannot reduce a sparse tensor, so they
gather each other's ids and rows.

What DDP and FSDP2 must know of a module's tables.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime import tracing
from ..runtime.tracing import leaf
from . import private
from .tensors import is_distributed, is_sharded

Bucket: Any = getattr(dist, "GradBucket", None)  # DDP checks a hook's annotations
_looked_for = WeakIdKeyDictionary()  # for a table, among how many FSDP2 modules, or None if found


def _from_all(t: Tensor, counts: Sequence[int], group: Any) -> Tensor:
    padded = F.pad(t, (0, 0, 0, max(1, *counts) - len(t))).contiguous()
    dist.all_gather(parts := [torch.empty_like(padded) for _ in counts], padded, group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def averaged(groups: Sequence[Any], grad: Tensor) -> Tensor:
    for group in groups:
        ranks = dist.get_world_size(group)
        if not grad.is_sparse:  # a penalty on the whole table made it dense
            dist.all_reduce(grad := grad / ranks, group=group)
            continue
        grad = grad.coalesce()
        ids, values = grad.indices().T, grad.values().flatten(1) / ranks
        counts = _from_all(ids.new_full((1, 1), len(ids)), [1] * ranks, group).flatten().tolist()
        ids, values = (_from_all(t, counts, group) for t in (ids, values))
        grad = torch.sparse_coo_tensor(ids.T, values, grad.shape, check_invariants=False)
    return grad


def under_ddp(state: Any, bucket: Bucket) -> torch.futures.Future[Tensor]:
    """A hook for DDP, which leaves dense buckets to the one that it had."""
    group, hook, own_state = state
    if not (grad := bucket.buffer()).is_sparse:
        return hook(own_state, bucket)
    future = torch.futures.Future[Tensor](devices=[] if grad.is_cpu else [grad.device])
    future.set_result(averaged([group], grad))
    return future


def under_fsdp(table: Tensor) -> None:
    """FSDP2 neither reduces nor broadcasts its `ignored_params`."""
    modules = private.fully_sharded()
    if _looked_for.get(table, 0) in (None, len(modules)):
        return
    _looked_for[table] = len(modules)
    for module, mesh in modules:
        if any(p is table for p in module.parameters()):
            _looked_for[table] = None
            for group in (groups := mesh.get_all_groups()):
                dist.broadcast(table.data, group=group, group_src=0)
            table.register_hook(partial(averaged, groups))
            return


def _prepare(table: Tensor) -> None:
    if not table.is_leaf:
        return
    wide = torch.promote_types(table.dtype, torch.float32)
    if table.grad is None and table.grad_dtype != wide:
        table.grad_dtype = wide
    if is_distributed():
        under_fsdp(table)


@leaf
def for_sparse_lookup(table: Tensor) -> Tensor:
    """The table, whose gradients are now float32, and reduced under FSDP2. Autograd and DDP add
    sparse ones in the dtype that they come in, and a CPU cannot in half precision. A copy of the
    table forgets this, so each lookup says it."""
    if table.requires_grad and torch.is_grad_enabled() and tracing.mode() != "export":
        if not is_dynamo_compiling():
            _prepare(table)
        elif table.dtype != torch.float32 or is_distributed():
            torch.compiler.disable(_prepare)(table)
    return table


class Tables(nn.Module):
    sparse = _hard = False
    _tables: tuple[str, ...] = ()

    def _after_ddp(self, ddp: DistributedDataParallel) -> None:
        """Runs on every rank after each forward."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._tables and self.sparse and is_sharded(value):
            raise RuntimeError(
                "FSDP2 would gather this sparse table at every step. Put it among fully_shard's "
                "ignored_params, and its gradient is still reduced"
            )
        super().__setattr__(name, value)


def _before_forward(ddp: Any, _: object) -> None:
    """DDP would wait for the gradients of gates that have since been frozen."""
    if any(module._hard != hard for module, hard in ddp._gatekern_tables):
        private.rebuild_ddp(ddp)
    if any(module.sparse for module, _hard in ddp._gatekern_tables):
        private.wrap_ddp_hook(ddp, under_ddp)


def _after_forward(ddp: Any, *_: object) -> None:
    for module, _hard in ddp._gatekern_tables:
        module._after_ddp(ddp)


def _sparse_in(ddp: Any) -> list[Tensor]:
    if ours := [module for module in ddp.modules() if isinstance(module, Tables)]:
        if "_gatekern_tables" not in vars(ddp):
            ddp.register_forward_pre_hook(_before_forward)
            ddp.register_forward_hook(_after_forward)
        ddp._gatekern_tables = [(module, module._hard) for module in ours]
    named = ((m, *pair) for m in ours if m.sparse for pair in m.named_parameters(recurse=False))
    return [t for module, name, t in named if name in module._tables]


private.tell_ddp(_sparse_in)
