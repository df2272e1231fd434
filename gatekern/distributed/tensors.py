"""Reading and writing parameters that FSDP2 may have sharded. Every rank must make each call.

PyTorch's modules for it are slow to import, and without a process group nothing is sharded.

Tensors whose rows are spread over the ranks, and stay so in forward. Every rank makes each call.

A rank has one run of rows, as `torch.chunk` cuts them. PyTorch's DTensor is slow to import.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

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
    """A forward with no backward leaves gathered copies in place, and writes to them are lost."""
    if is_distributed():
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def whole(t: Any) -> Tensor:
    return t if mesh_of(t) is None else t.detach().full_tensor()


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    if (mesh := mesh_of(target)) is not None and mesh_of(value) is None:
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, mesh, target.placements, src_data_rank=None)
    target.copy_(value)


Fetch = Callable[[Tensor], Tensor]  # from distinct ids in order to their rows


def of_shard(own: Tensor, rows: int, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.empty(rows, *own.shape[1:], device="meta")
    return DTensor.from_local(own, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def first_row(rows: int) -> int:
    return dist.get_rank() * -(-rows // dist.get_world_size())


def scattered(t: Tensor, mesh: Any) -> Any:
    """From rank 0's values."""
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(t, mesh, [Shard(0)])


def filled(like: Tensor, value: float, mesh: Any) -> Any:
    from torch.distributed.tensor import Shard, full

    return full(like.shape, value, dtype=like.dtype, device_mesh=mesh, placements=[Shard(0)])


def fetch_with(table: Tensor, fetch: Fetch) -> None:
    vars(table)["_gatekern_fetch"] = fetch


def nearby(table: Any, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct ids, a table of their rows, and each id's place in that."""
    distinct, places = ids.long().unique(return_inverse=True)
    checks.in_range("an id", distinct[:: max(len(distinct) - 1, 1)].cpu(), len(table))
    return distinct, table._gatekern_fetch(distinct), places


def _exchanged(t: Tensor, sent: list[int], received: list[int]) -> Tensor:
    out = t.new_empty(sum(received), *t.shape[1:])
    dist.all_to_all_single(out, t.contiguous(), received, sent)
    return out


class _Back(torch.autograd.Function):
    """Sends rows to those who asked. Gradients are averaged over the ranks, as DDP's are."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, asked: list[int], asking: list[int]) -> Tensor:
        ctx.sizes = asking, asked
        return _exchanged(rows, asked, asking)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _exchanged(grad, *ctx.sizes) / dist.get_world_size(), None, None


def at_owners(t: Tensor, distinct: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """The rows of this rank's shard that any rank names, and how many each asked and is asked."""
    ranks = dist.get_world_size()
    run = -(-len(t) // ranks)
    counts = torch.bincount(distinct // run, minlength=ranks)
    asking, asked = counts.tolist(), _exchanged(counts, [1] * ranks, [1] * ranks).tolist()
    return _exchanged(distinct % run, asking, asked), asked, asking


def gathered(t: Any, distinct: Tensor) -> Tensor:
    own, *sizes = at_owners(t, distinct)
    return _Back.apply(F.embedding(own, t.to_local()), *sizes)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        dist.all_reduce(total := t.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Summed.apply(grad)


def summed(t: Tensor) -> Tensor:
    """Over the ranks, with the gradient of the sum of their losses."""
    return _Summed.apply(t)


def with_others(t: Tensor) -> Tensor:
    """The sum over the ranks, with the gradient of this rank's term alone."""
    return t + (summed(t.detach()) - t.detach())
