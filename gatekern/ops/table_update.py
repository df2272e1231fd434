"""TableAdam's and RowwiseAdagrad's update of the rows in a sparse gradient.

No shape here depends on the values, so nothing waits for the device: each duplicate of a row
computes the row's whole update, and writes the same result.

The table optimizers' two passes over a sparse gradient: its norm, and the update.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks, selection
from ..runtime.dispatch import Runners
from ..runtime.layout import has_memory
from ..runtime.op import NoBackward, Op
from ..runtime.records import Allocator, Backend, kernel
from . import sums
from .common import compute_type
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
    """The sum for each distinct index, among rows of zeros, and where each position's is."""
    place = torch.searchsorted(index.sort().values, index.contiguous())
    values = values.to(compute_type(values))
    sums = torch.zeros_like(values, memory_format=torch.contiguous_format)
    if sums.is_cpu:  # each device has its own way to add in a fixed order
        return sums.index_add_(0, place, values), place
    return sums.index_put_((place,), values, accumulate=True), place


def norm_formula(values: Tensor, index: Tensor) -> Tensor:
    return _summed(values, index)[0].square().sum().sqrt()


def update_formula(
    weight: Tensor,
    values: Tensor,
    index: Tensor,
    squares: Tensor,
    row_step: Tensor | None,
    step: Tensor,
    clip: Tensor | None,
    lr: Tensor | None,
    fixed_lr: float,
    eps: float,
    weight_decay: float,
    log_beta: float,
) -> None:
    sums, place = _summed(values, index)
    g = sums[place].to(squares.dtype) * (1.0 if clip is None else clip)
    live = g.square().sum(1, keepdim=True) != 0

    def write(table: Tensor, rows: Tensor) -> None:
        before = table.index_select(0, index)
        rows = torch.where(live, rows.to(table.dtype), before.reshape(rows.shape))
        table.index_copy_(0, index, rows.view(before.shape))

    step.add_(1)
    if row_step is None:
        v = squares[index, None] + g.square().mean(1, keepdim=True)
        root = v.sqrt()
    else:
        t = step.to(g.dtype)
        x = (step - row_step[index, None]).to(g.dtype) * log_beta
        v, fresh = squares[index], -math.expm1(log_beta) * g.square()
        v = torch.where(x > -0.25, v + (v * x.expm1() + fresh), v * x.exp() + fresh)
        root = (v / -(t * log_beta).expm1()).sqrt()
        write(row_step, step.expand(live.shape))
    write(squares, v)
    rate, w = fixed_lr if lr is None else lr, weight[index].reshape(g.shape).to(g.dtype)
    w = w * (1 - rate * weight_decay) - rate * g / (root + eps)
    element = index[:, None] * g.shape[1] + torch.arange(g.shape[1], device=g.device)
    write(weight, rounded(w, weight.dtype, element, step))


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


class _Update(Op[TableUpdate, TableUpdateInPlace, NoBackward]):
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
        update_formula(*c)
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


class _Norm(Op[RowGradient, RowGradientNorm, NoBackward]):
    def check(self, c: RowGradient) -> None:
        _check_gradient(c.values, c.ids)

    def formula(self, c: RowGradient) -> tuple[Tensor]:
        return (norm_formula(c.values, c.ids),)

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


_update = Runners(_Update("table_update", TableUpdate, TableUpdateInPlace, NoBackward))
_norm = Runners(_Norm("row_gradient_norm", RowGradient, RowGradientNorm, NoBackward))


def prepare_update(c: TableUpdate) -> Callable[[], object]:
    """Does all that can fail, but for reading the index, and gives the update to run."""
    written = c.weight, c.squares, c.row_step
    contiguous = all(t is None or t.is_contiguous() for t in written)
    return _update.prepare(c, None if contiguous else "the table or its state is not contiguous")


def row_gradient_norm(values: Tensor, index: Tensor, rows: int) -> Tensor:
    """The 2-norm, once duplicate rows are summed."""
    return _norm.prepare(RowGradient(values=values, ids=index, rows=rows))()[0]


def empty_state(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Contiguous, and on the CPU in huge pages, which spare each row's update a page walk."""
    t = torch.empty_like(like, dtype=dtype, device=device, memory_format=torch.contiguous_format)
    if t.is_cpu and selection.DEFAULT_CPU and has_memory(t) and dtype in _STATE_TYPES:
        selection.DEFAULT_CPU.launch(HugePages(untouched=t))
    return t
