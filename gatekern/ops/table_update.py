"""The table optimizers' two ops on a sparse gradient: its norm, and the update of its rows.

No shape here depends on the values, so nothing waits for a GPU. In the formula, each duplicate of a
row therefore computes the row's whole update, and all of them write the same result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks, selection
from ..runtime.layout import in_memory
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, kernel
from . import sums
from .common import add_at, compute_type
from .rounding import rounded
from .sums import AddUp, SortedRuns

WIDEST_BLOCK = 128  # columns that a GPU block sums at once


class TableUpdate(NamedTuple):
    """Position i adds `values[i]` to the gradient of row `ids[i]`. A row whose gradient is zero
    is left alone, because padding may come that way."""

    weight: Tensor
    values: Tensor  # [n, W]
    ids: Tensor
    squares: Tensor  # Adam's v, [V, W], or Adagrad's s, [V]
    row_step: Tensor | None  # Adam's: when each row was last updated
    step: Tensor  # the update counts it up first
    clip: Tensor | None  # a factor on the gradient
    lr: Tensor | None
    fixed_lr: float  # where `lr` is None
    eps: float
    weight_decay: float
    log_beta: float


class RowGradient(NamedTuple):
    values: Tensor
    ids: Tensor
    rows: int


@kernel("cpu")
class TableUpdateInPlace(NamedTuple):
    call: TableUpdate
    out: Tensor  # the weight


@kernel("cpu")
class RowGradientNorm(NamedTuple):
    call: RowGradient
    out: Tensor


@kernel("cpu")
class HugePages(NamedTuple):
    untouched: Tensor


@kernel("gpu")
class TableKeys(NamedTuple):
    """Asserts that each index is a row, before anything is updated, and narrows it for the sort."""

    ids: Tensor
    rows: int
    keys: Tensor


@kernel("gpu")
class TableUpdateInRuns(NamedTuple):
    call: TableUpdate
    runs: SortedRuns


@kernel("gpu")
class RowGradientSquares(NamedTuple):
    """Each chunk leaves the sum of the squares of the rows that start in it."""

    runs: SortedRuns
    rows: int
    partials: Tensor


def _summed(values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (sums, place): `sums[place[i]]` totals index[i]'s values, and other rows are 0."""
    place = torch.searchsorted(index.sort().values, index.contiguous())
    values = values.to(compute_type(values))
    sums = torch.zeros_like(values, memory_format=torch.contiguous_format)
    return add_at(sums, place, values), place


_STATE_TYPES = torch.float32, torch.int32


def _sort(backend: Backend, values: Tensor, index: Tensor, rows: int) -> SortedRuns:
    keys = backend.empty(index, dtype=sums.key_type(rows))
    backend.launch(TableKeys(ids=index, rows=rows, keys=keys))
    block = min(WIDEST_BLOCK, 1 << (values.shape[1] - 1).bit_length())
    return sums.sort_runs(backend, values, keys, min(sums.SORTED_CHUNK, 2048 // block))


def _check_gradient(values: Tensor, index: Tensor) -> None:
    checks.tensor("a sparse gradient", values, checks.FLOATS)
    checks.tensor("its index", index, checks.INTEGERS, values)
    checks.shape("its index", index, "[n]", len(values))


class _Update(Op[TableUpdate]):
    eager_only = True

    def check(self, c: TableUpdate) -> None:
        _check_gradient(c.values, c.ids)
        checks.tensor("a table", c.weight, checks.FLOATS, c.values)
        rows, width = len(c.weight), math.prod(c.weight.shape[1:])
        checks.shape("a sparse gradient", c.values, "[n, W]", len(c.ids), width)
        floats = torch.float32, torch.float64
        checks.tensor("the state", c.squares, floats, c.weight)
        for name, t in ("the clipping factor", c.clip), ("lr", c.lr):
            if t is not None:
                checks.tensor(name, t, floats, c.weight)
                checks.shape(name, t, "[]")
        checks.tensor("step", c.step, [torch.int32], c.weight)
        checks.shape("step", c.step, "[]")
        if c.row_step is None:
            return checks.shape("the state", c.squares, "[V]", rows)
        checks.shape("the state", c.squares, "[V, W]", rows, width)
        checks.tensor("row_step", c.row_step, [torch.int32], c.weight)
        checks.shape("row_step", c.row_step, "[V]", rows)

    def formula(self, c: TableUpdate) -> tuple[Tensor]:
        totals, place = _summed(c.values, c.ids)
        g = totals[place].to(c.squares.dtype) * (1.0 if c.clip is None else c.clip)
        live = g.square().sum(1, keepdim=True) != 0

        def write(table: Tensor, rows: Tensor) -> None:
            before = table.index_select(0, c.ids)
            rows = torch.where(live, rows.to(table.dtype), before.reshape(rows.shape))
            table.index_copy_(0, c.ids, rows.view(before.shape))

        c.step.add_(1)
        if c.row_step is None:  # Adagrad
            v = c.squares[c.ids, None] + g.square().mean(1, keepdim=True)
            root = v.sqrt()
        else:  # Adam: v = beta^(steps since the row's last update) * v + (1 - beta) * g^2
            x = (c.step - c.row_step[c.ids, None]).to(g.dtype) * c.log_beta
            v, fresh = c.squares[c.ids], -math.expm1(c.log_beta) * g.square()
            v = torch.where(x > -0.25, v + (v * x.expm1() + fresh), v * x.exp() + fresh)
            root = (v / -(c.step.to(g.dtype) * c.log_beta).expm1()).sqrt()
            write(c.row_step, c.step.expand(live.shape))
        write(c.squares, v)
        rate, w = c.fixed_lr if c.lr is None else c.lr, c.weight[c.ids].reshape(g.shape).to(g.dtype)
        w = w * (1 - rate * c.weight_decay) - rate * g / (root + c.eps)
        element = c.ids[:, None] * g.shape[1] + torch.arange(g.shape[1], device=g.device)
        write(c.weight, rounded(w, c.weight.dtype, element, c.step))
        return (c.weight,)

    def allocate(self, c: TableUpdate, empty: Allocator, training: bool) -> TableUpdateInPlace:
        return TableUpdateInPlace(call=c, out=c.weight)

    def forward(self, backend: Backend, p: TableUpdateInPlace) -> None:
        c = p.call
        backend.call(Tensor.add_, c.step, 1)
        if len(c.ids) and backend.on_gpu:
            runs = _sort(backend, c.values, c.ids, len(c.weight))
            backend.launch(TableUpdateInRuns(call=c, runs=runs))
        elif len(c.ids):
            backend.launch(p)


class _Norm(Op[RowGradient]):
    eager_only = True

    def check(self, c: RowGradient) -> None:
        _check_gradient(c.values, c.ids)

    def formula(self, c: RowGradient) -> tuple[Tensor]:
        return (_summed(c.values, c.ids)[0].square().sum().sqrt(),)

    def allocate(self, c: RowGradient, empty: Allocator, training: bool) -> RowGradientNorm:
        return RowGradientNorm(call=c, out=empty(c.values, (), torch.float32))

    def forward(self, backend: Backend, p: RowGradientNorm) -> None:
        c = p.call
        if not c.values.numel():
            backend.call(Tensor.zero_, p.out)
        elif backend.on_gpu:
            runs = _sort(backend, c.values, c.ids, c.rows)
            partials = backend.empty(p.out, (len(runs.carries), 1))
            backend.launch(RowGradientSquares(runs=runs, rows=c.rows, partials=partials))
            backend.launch(AddUp(partials=partials, first=p.out))
            backend.call(Tensor.sqrt_, p.out)
        else:
            backend.launch(p)


_update, _norm = _Update("table_update", TableUpdate), _Norm("row_gradient_norm", RowGradient)


def prepare_update(c: TableUpdate) -> Callable[[], object]:
    """Checks all but the ids' values and returns the update, so that a step can fail whole."""
    written = c.weight, c.squares, c.row_step
    contiguous = all(t is None or t.is_contiguous() for t in written)
    return _update.prepare(c, None if contiguous else "the table or its state is not contiguous")


def row_gradient_norm(values: Tensor, index: Tensor, rows: int) -> Tensor:
    """The 2-norm, once duplicate rows are summed."""
    return _norm.prepare(RowGradient(values=values, ids=index, rows=rows))()[0]


def empty_state(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty, contiguous tensor. On a CPU it gets huge pages, for fewer TLB misses."""
    t = torch.empty_like(like, dtype=dtype, device=device, memory_format=torch.contiguous_format)
    if t.is_cpu and selection.DEFAULT_CPU and in_memory([t]) and dtype in _STATE_TYPES:
        selection.DEFAULT_CPU.launch(HugePages(untouched=t))
    return t
