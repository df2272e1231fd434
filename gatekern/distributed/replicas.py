"""Keeps the ranks' copies of our tables in step under DDP and FSDP2.

Neither wrapper can know that:
- a table's gradient is sparse. NCCL cannot reduce a sparse tensor, so the ranks gather each
  other's ids and rows;
- MultiFS's gates freeze in the middle of a run, after which DDP must not wait for their gradients;
- MultiFS's count and measured effects for each id must be the same on all ranks;
- ranks whose fields differ would train different users in one row.

No class of PyTorch's is patched. Once a table exists, a module registration hook sees each DDP
being constructed, which every rank does, and adapts that one instance if it holds tables. A table
learns of FSDP2 when `fully_shard` sets its parameters (`table_holder`).
"""

import hashlib
import json
import weakref
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ..ops.common import compute_type
from ..runtime import tracing
from . import private
from .tensors import is_distributed, is_sharded

Holder = TypeVar("Holder", bound=type[nn.Module])


def table_holder(kind: Holder) -> Holder:
    """Marks a class of modules that own tables. They must have `_tables`, the names of the
    parameters whose gradients are sparse if their `sparse` is true."""

    def set_state(self: Any, state: Any) -> None:  # a copy or a pickle sets no attribute by name
        _watch(self)
        super(kind, self).__setstate__(state)  # type: ignore[arg-type]

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter) and not hasattr(self, name):
            _watch(self)
        if is_sharded(value):
            if self.sparse and name in self._tables:
                raise RuntimeError(
                    "FSDP2 would gather this sparse table at every step. Put it among "
                    "fully_shard's ignored_params, and its gradient is still reduced"
                )
            if self._mesh is None:  # forward is too late: shards of unequal size would hang it
                mesh = value.device_mesh
                require_same_fields(self, mesh.device_type, mesh.get_all_groups())
                self._mesh = mesh  # forward sees only gathered tensors, which have no mesh
        nn.Module.__setattr__(self, name, value)

    kind.__setattr__, kind._mesh, kind._holds_tables = set_attribute, None, True  # type: ignore
    kind.__setstate__ = set_state  # type: ignore
    return kind


def holders(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules of `model` that own tables, each with its path."""
    return (pair for pair in model.named_modules() if hasattr(type(pair[1]), "_holds_tables"))


def _from_all(t: Tensor, group: Any, counts: Sequence[int] | None = None) -> Tensor:
    """Concatenates the ranks' `[n, width]` tensors, whose n may differ. `counts` are those n."""
    counts = counts or _counts(t, group)
    padded = F.pad(t, (0, 0, 0, max(1, *counts) - len(t))).contiguous()
    dist.all_gather(parts := [torch.empty_like(padded) for _ in counts], padded, group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _counts(t: Tensor, group: Any) -> list[int]:
    own = torch.full((1, 1), len(t), device=t.device)
    return _from_all(own, group, [1] * dist.get_world_size(group)).flatten().tolist()


def _summary(model: nn.Module) -> str:
    """A line of JSON with this rank's number and fields. A long setting is only a digest in it."""

    def short(value: Any) -> str:
        text = json.dumps(value, sort_keys=True)
        return text if len(text) <= 60 else f"<digest {hashlib.sha1(text.encode()).hexdigest()}>"

    # The fields' package imports this one, so its class goes by name. MultiFS's table does not
    # contain its layout, and names it in `_outer_layouts`.
    outer = [layout for m in model.modules() for layout in vars(m).get("_outer_layouts", ())]
    modules = dict.fromkeys([*model.modules(), *outer])
    layouts: list[Any] = [m for m in modules if type(m).__name__ == "FieldLayout"]
    entries = [entry for layout in layouts for entry in layout.description]
    fields = [[e["name"], {key: short(value) for key, value in e.items()}] for e in entries]
    return json.dumps([dist.get_rank(), fields]) + "\n"


def _differences(summaries: str) -> Iterator[str]:
    """How the later ranks' fields differ from the first rank's."""
    (first, expected), *others = map(json.loads, summaries.splitlines())
    for rank, fields in others:
        for name in sorted(dict(expected).keys() ^ dict(fields).keys()):
            yield f"{name!r} is on only one of the ranks {first} and {rank}"
        for (name, ours), (_, theirs) in zip(expected, fields, strict=True):
            for key in dict.fromkeys(["name", *ours, *theirs]):
                if (a := ours.get(key)) != (b := theirs.get(key)):
                    yield f"{name!r} has {key} = {a} on rank {first} and {b} on rank {rank}"


def require_same_fields(model: nn.Module, device: Any, groups: Sequence[Any] = (None,)) -> None:
    """Compares the ranks' fields. Every rank must call it. They exchange a few bytes per field.

    Args:
        device: where the groups' collectives run.
        groups: one process group, of which None is the default, or each group of a mesh.

    Raises:
        ValueError: on every rank, naming the first field that differs and how.
    """
    # Not all_gather_object, which under NCCL uses the current GPU, and DDP need not have set that.
    text = torch.tensor(list(_summary(model).encode()), dtype=torch.uint8, device=device)[:, None]
    for group in groups:
        text = _from_all(text, group)
    for difference in _differences(bytes(text.flatten().tolist()).decode()):
        raise ValueError(
            f"the ranks have different fields: {difference}. Define or infer the fields once, "
            "and give every rank the same list"
        )


def averaged(groups: Sequence[Any], grad: Tensor) -> Tensor:
    """The mean of the ranks' gradients of a table. A sparse result is coalesced."""
    for group in groups:
        ranks = dist.get_world_size(group)
        if not grad.is_sparse:  # a penalty on the whole table made it dense
            dist.all_reduce(grad := grad / ranks, group=group)
            continue
        grad = grad.coalesce()
        ids, values = grad.indices().T, grad.values().flatten(1) / ranks
        counts = _counts(ids, group)
        ids, values = (_from_all(t, group, counts) for t in (ids, values))
        # A GPU's Future reads indices() to find the memory that it guards, which needs this.
        grad = torch.sparse_coo_tensor(ids.T, values, grad.shape, check_invariants=False).coalesce()
    return grad


_unshared = WeakIdKeyDictionary()  # by holder: the process group that has yet to share its `seen`
_unaveraged = WeakIdKeyDictionary()  # by holder: the one that has yet to average its effects


class _TablesAdapter(private.Adapter):
    """What a DDP does differently because it has these holders."""

    def __init__(self, ddp: Any, held: Sequence[Any]) -> None:
        super().__init__(ddp)
        self.holders = held

    def settings(self) -> object:
        return [(holder.sparse, getattr(holder, "hard", False)) for holder in self.holders]

    def sparse_tables(self) -> set[Tensor]:
        return {
            table
            for holder in self.holders
            for name, table in holder.named_parameters(recurse=False)
            if holder.sparse and name in holder._tables
        }

    def reduce_sparse(self, grad: Tensor) -> Any:
        future = torch.futures.Future[Tensor](devices=[] if grad.is_cpu else [grad.device])
        future.set_result(averaged([self.ddp.process_group], grad))
        return future

    def after_forward(self, output: Any) -> None:
        """Shares MultiFS's counts at every step that allows it, as a checkpoint may come from one
        rank alone.
        """
        if not torch.is_grad_enabled():  # one rank may evaluate alone
            return
        for holder in filter(_counts_ids_alone, self.holders):
            _share_later(holder, self.ddp.process_group)
            if self.ddp.require_backward_grad_sync and not private.is_joining(self.ddp):
                _share_seen(holder, [_unshared.pop(holder)])
                # Backward adds the effects, but on some ranks it may not reach the gates.
                private.after_backward(output, partial(share_pending, holder))

    def before_join(self, divide_by_initial_world_size: bool = True, **_: Any) -> None:
        if self.sparse_tables() and not divide_by_initial_world_size:
            raise ValueError(
                "with a sparse table, DDP divides each gradient by the number of all ranks. Leave "
                "divide_by_initial_world_size=False out of join, or use sparse=False"
            )
        for holder in filter(_searches_alone, self.holders):
            _share_later(holder, self.ddp.process_group)  # even if this rank gets no batch


_all_holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _adapt_if_ddp(ddp: nn.Module, name: str, module: nn.Module) -> None:
    """Runs whenever any module is given a submodule, as DDP is early in its constructor."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or hasattr(ddp, name):
        return
    held = [holder for _path, holder in holders(module)]
    if isinstance(module, nn.ParameterList):  # `replicate` gives its DDP only the parameters
        owners = {p: holder for holder in _all_holders for p in holder.parameters(recurse=False)}
        held = list(dict.fromkeys(owners[p] for p in module if p in owners))
    if not held:
        return
    require_same_fields(nn.ModuleList([module, *held]), private.device_of(ddp), [ddp.process_group])
    if not private.has_python_reducer(ddp):
        _TablesAdapter(ddp, held)
    elif any(holder.sparse or getattr(holder, "_selects", False) for holder in held):
        raise RuntimeError(
            "the compiler's python_reducer mode cannot reduce sparse tables, nor share which ids "
            "MultiFS has seen on each rank. Leave the compiler's optimize_ddp at its default"
        )


_register_once = cache(lambda: register_module_module_registration_hook(_adapt_if_ddp))


def _watch(holder: nn.Module) -> None:
    """From now on, a DDP that is constructed around `holder` will be adapted to it."""
    _all_holders.add(holder)
    _register_once()


def _searches_alone(holder: Any) -> bool:
    """Whether the holder is in MultiFS's search, with a whole copy of `seen` on this rank."""
    searching = getattr(holder, "_selects", False) and not holder.hard
    return searching and not is_sharded(holder.seen.value)


def _counts_ids_alone(holder: Any) -> bool:
    """Whether this rank is counting its own batches' ids, in a whole copy of `seen`."""
    return holder.training and _searches_alone(holder)


def _share_seen(holder: Any, groups: Sequence[Any]) -> None:
    """Gives every rank the same counts in `seen`.

    Each rank has added 0 or 1 to the same counts, so the maximum counts the step once.
    """
    for group in groups:
        dist.all_reduce(holder.seen.beside(holder.temperature), dist.ReduceOp.MAX, group)


def _share_later(holder: Any, group: Any) -> None:
    """Leaves the counts and the effects to the next `share_pending`."""
    _unshared[holder] = group
    if holder._measures:
        _unaveraged[holder] = group


def share_pending(holder: Any) -> None:
    """Shares the counts and effects of steps under DDP's `join` or `no_sync`. Every rank must call
    it."""
    if (group := _unshared.pop(holder, None)) is not None and is_distributed():
        _share_seen(holder, [group])
    if (group := _unaveraged.pop(holder, None)) is not None and is_distributed():
        average_effects(holder.selected.value, [group])


def average_effects(sums: Tensor, groups: Sequence[Any]) -> None:
    """Averages MultiFS's measured effects over the ranks, in place.

    Each rank has added its batch's means to the same sums, so their mean is one process's.
    """
    for group in groups:
        dist.all_reduce(sums.div_(dist.get_world_size(group)), group=group)


def fsdp_groups(holder: Any) -> Sequence[Any]:
    """The process groups over which FSDP2 shards the holder's parameters, if it does."""
    under_fsdp = holder._mesh is not None and not is_sharded(holder.seen.value)  # and not `shard`
    return holder._mesh.get_all_groups() if under_fsdp else ()


def share_seen_under_fsdp(holder: Any) -> None:
    """Shares MultiFS's counts among FSDP2's ranks.

    Call it in forward, once the batch is counted. Under FSDP2 every rank runs each forward.
    """
    if holder._mesh is not None and torch.is_grad_enabled() and _counts_ids_alone(holder):
        _share_seen(holder, fsdp_groups(holder))


_searched = WeakIdKeyDictionary()  # by table: how many FSDP2 modules lacked it, or None once found


def _reduce_under_fsdp(table: Tensor) -> None:
    """Broadcasts a sparse table once, and has its gradients averaged.

    FSDP2 does neither for its `ignored_params`.
    """
    modules = private.fully_sharded()
    if _searched.get(table, 0) in (None, len(modules)):
        return
    for module, mesh in modules:
        if any(p is table for p in module.parameters()):
            require_same_fields(module, mesh.device_type, groups := mesh.get_all_groups())
            for group in groups:
                dist.broadcast(table.data, group=group, group_src=0)
            table.register_hook(partial(averaged, groups))
            _searched[table] = None
            return
    _searched[table] = len(modules)


def _prepare(table: Tensor) -> None:
    if not table.is_leaf:
        return
    wide = compute_type(table)
    if table.grad is None and table.grad_dtype != wide:
        table.grad_dtype = wide
    if is_distributed():
        _reduce_under_fsdp(table)


@tracing.leaf
def for_sparse_lookup(table: Tensor) -> Tensor:
    """Returns `table`, whose sparse gradients are now float32, and are reduced under FSDP2.

    Autograd and DDP add sparse gradients in the dtype that they come in, and a CPU cannot do that
    in half precision. A copy of a table loses both settings, so every lookup calls this.
    """
    if table.requires_grad and torch.is_grad_enabled() and (mode := tracing.mode()) != "export":
        if mode not in tracing.COMPILED:
            _prepare(table)
        elif table.dtype != torch.float32 or is_distributed():
            torch.compiler.disable(_prepare)(table)
    return table
