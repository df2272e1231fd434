"""Tensors that may be sharded, that is, DTensors. Every rank must make each call on one.

FSDP2's are gathered for forward, so only code outside forward meets them. Those of `shard` stay
sharded in forward too. There each rank owns one run of rows, as `torch.chunk` cuts them: of 10 rows
on three ranks, 0-3, 4-7 and 8-9.

PyTorch's modules for DTensor and FSDP2 are slow to import, so each function imports its own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.common import add_at
from ..ops.sums import ceil_div
from ..runtime import checks


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_sharded(t: object) -> bool:
    """Whether t is a DTensor. The class goes by its name, because its module is slow to import."""
    return type(t).__name__ == "DTensor"


def mesh_of(t: Any) -> Any:
    """The devices over which a tensor is sharded, or None."""
    return t.device_mesh if is_sharded(t) else None


def local(t: Any) -> Tensor:
    """This rank's part of a tensor, which is all of it unless it is sharded."""
    return t.to_local() if is_sharded(t) else t


def reshard(model: nn.Module) -> None:
    """Drops the gathered copies of FSDP2's parameters.

    A forward with no backward leaves those in place, and writes to them would be lost.
    """
    if is_distributed():
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def whole(t: Any) -> Tensor:
    """All of a tensor. A sharded one is gathered into a new tensor, which has no gradient."""
    if (mesh := mesh_of(t)) is None:
        return t
    # With CPU offloading, FSDP2 keeps its shards where NCCL cannot reach them.
    return t.detach().to(mesh.device_type if t.is_cpu else t.device).full_tensor().to(t.device)


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """Copies `value` into `target`. If only the target is sharded, each rank takes its own part."""
    if (mesh := mesh_of(target)) is not None and mesh_of(value) is None:
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, mesh, target.placements, src_data_rank=None)
    target.copy_(value)


Fetch = Callable[[Tensor], Tensor]  # from sorted distinct ids to their rows, from any rank


def of_shard(own: Tensor, rows: int, mesh: Any) -> Any:
    """The sharded tensor with `rows` rows in all, of which this rank's are `own`."""
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.empty(rows, *own.shape[1:], device="meta")
    return DTensor.from_local(own, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def _first_row(t: Tensor) -> int:
    return dist.get_rank() * ceil_div(len(t), dist.get_world_size()) if is_sharded(t) else 0


def own_rows(t: Tensor) -> Tensor:
    """The numbers of the rows that `local(t)` holds."""
    return torch.arange(len(local(t)), device=t.device) + _first_row(t)


def joined(own: Tensor, like: Tensor) -> Tensor:
    """The whole of a result that each rank computed for its own rows of `like`."""
    return own if (mesh := mesh_of(like)) is None else whole(of_shard(own, len(like), mesh))


def scattered(t: Tensor, mesh: Any) -> Any:
    """Rank 0's `t`, sharded by rows."""
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(t, mesh, [Shard(0)])


def filled(like: Tensor, value: float, mesh: Any) -> Any:
    from torch.distributed.tensor import Shard, full

    return full(like.shape, value, dtype=like.dtype, device_mesh=mesh, placements=[Shard(0)])


def fetch_with(table: Tensor, fetch: Fetch) -> None:
    """Tells `nearby` how to look up rows of this sharded table."""
    vars(table)["_gatekern_fetch"] = fetch


def nearby(table: Any, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Brings a sharded table's rows for `ids` to this rank, each once.

    Returns the distinct ids `[N]`, their rows `[N, D]`, and for each of `ids` its index in those.
    """
    distinct, places = ids.long().unique(return_inverse=True)
    ends = distinct[:: max(len(distinct) - 1, 1)]  # the smallest and the largest
    checks.in_range("an id", ends.cpu(), len(table))
    return distinct, table._gatekern_fetch(distinct), places


def exchanged(t: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Sends `sent[r]` of t's rows to each rank r in turn, and returns the rows that arrive."""
    out = t.new_empty(sum(received), *t.shape[1:])
    dist.all_to_all_single(out, t.contiguous(), received, sent)
    return out


class _SendRows(torch.autograd.Function):
    """Sends rows to the ranks that asked for them. Their gradients are averaged, as DDP's are."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, asked: list[int], asking: list[int]) -> Tensor:
        ctx.sizes = asking, asked
        return exchanged(rows, asked, asking)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return exchanged(grad, *ctx.sizes) / dist.get_world_size(), None, None


def at_owners(t: Tensor, distinct: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """Sends each of the sorted `distinct` ids to the rank that owns that row of `t`.

    Returns the ids that arrived, as rows of this rank's shard, then how many came from each rank,
    and how many went to each.
    """
    ranks = dist.get_world_size()
    run = ceil_div(len(t), ranks)
    counts = torch.bincount(distinct // run, minlength=ranks)
    asking, asked = counts.tolist(), exchanged(counts, [1] * ranks, [1] * ranks).tolist()
    return exchanged(distinct % run, asking, asked), asked, asking


def rows_at(t: Tensor, ids: Tensor) -> Tensor:
    """`t[ids]`, with no gradient, for a few `ids` that are the same on every rank."""
    if not is_sharded(t):
        return t[ids]
    own, places = local(t), ids - _first_row(t)
    rows, held = own.new_zeros(*ids.shape, t.shape[1]), (places >= 0) & (places < len(own))
    rows[held] = own[places[held]]
    return summed(rows)


def add_mean_at(t: Tensor, index: Tensor, terms: Tensor) -> None:
    """Adds `terms` to the elements `index` of `t [V, C]`, counted row by row.

    If `t` is sharded, each rank's terms go to their owners, which add the mean over the ranks.
    """
    if is_sharded(t):
        (rows, places), width = (index // t.shape[1]).unique(return_inverse=True), t.shape[1]
        by_row = terms.new_zeros(len(rows), width)
        add_at(by_row.view(-1), places * width + index % width, terms / dist.get_world_size())
        own, asked, asking = at_owners(t, rows)
        add_at(local(t), own, exchanged(by_row, asking, asked))
    else:
        add_at(t.view(-1), index, terms)


def gathered(t: Any, distinct: Tensor) -> Tensor:
    """`t[distinct]` for a tensor that is sharded by rows, with a dense gradient for each shard."""
    own, *sizes = at_owners(t, distinct)
    return _SendRows.apply(F.embedding(own, t.to_local()), *sizes)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        dist.all_reduce(total := t.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Summed.apply(grad)


def summed(t: Tensor) -> Tensor:
    """The sum over the ranks, with the gradient of the sum of their losses."""
    return _Summed.apply(t)


def with_others(t: Tensor) -> Tensor:
    """The sum over the ranks, with the gradient of this rank's term alone."""
    return t + (summed(t.detach()) - t.detach())
