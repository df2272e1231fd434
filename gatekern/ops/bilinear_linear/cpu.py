"""bilinear_linear on a CPU, where a tile is a few left fields for a part of the batch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.records import Backend, Pass
from .. import blas
from ..bilinear_interaction import (
    Bilinear,
    BilinearBackward,
    BilinearForward,
    all_pairs,
    count_pairs,
    launch_on_cpu,
    projections,
    used_matrices,
)
from ..dense_layer import census
from ..sums import ceil_div

if TYPE_CHECKING:
    from . import BilinearLinear

# Each part of the batch reads all of dense, and each tile adds to the part's whole result. These
# sizes keep the two about even.
ROWS = 2048
TILE = 1 << 21  # elements, for up to half of ROWS
SMALL = 1 << 18  # up to so many elements, all the pairs are one tile
_FEWEST_TO_SKIP = 256  # samples. With fewer, copying the live rows of dense costs what it saves.


class _Tile(NamedTuple):
    first: int  # its first left field
    left: int  # how many left fields it has
    matrices: slice
    columns: slice  # of dense


def _tiles(fields: int, width: int, rows: int, kind: str) -> Iterator[_Tile]:
    """Cuts the left fields into tiles. A tile has at least one, so it may be as large as x."""
    most = min(TILE // (min(rows, ROWS // 2) * width), 2 * count_pairs(fields) // 3)
    first = start = 0
    while first < fields - 1:
        last, end = first + 1, start + fields - 1 - first
        while last < fields - 1 and end + fields - 1 - last - start <= most:
            last, end = last + 1, end + fields - 1 - last
        matrices = {
            "all": slice(None),
            "each": slice(first, last),
            "interaction": slice(start, end),
        }
        yield _Tile(first, last - first, matrices[kind], slice(start * width, end * width))
        first, start = last, end


class _Tiling:
    """The tiles of one call, and the parts of its batch.

    Where BLAS compiles code for each shape, the batch is padded with zeros and cut into standard
    sizes, so that every batch size gives the same few shapes.
    """

    def __init__(self, backend: Backend, c: "BilinearLinear") -> None:
        self.backend, self.dtype = backend, blas.product_type(c.x, c.dense)
        x, (batch, fields, width) = c.x.to(self.dtype), c.x.shape
        if blas.keeps_code_by_shape(x, batch, *c.dense.shape):
            rows, self.parts = ROWS, blas.standard_parts(batch, ROWS)
        else:
            rows = min(batch, ROWS if max(c.dense.shape) > 256 else 4 * ROWS)
            self.parts = [slice(start, min(start + rows, batch)) for start in range(0, batch, rows)]
        self.tiles = list(_tiles(fields, width, rows, c.kind))
        self.whole = all_pairs(backend, self.padded(x), c.weight, c.kind)

    def padded(self, t: Tensor) -> Tensor:
        extra = self.parts[-1].stop - len(t)
        return F.pad(t, (0, 0) * (t.dim() - 1) + (0, extra)) if extra else t

    def call(self, tile: _Tile, part: slice) -> Bilinear:
        x, weight = self.whole.x[part, tile.first :], self.whole.weight[tile.matrices]
        return Bilinear(x=x, weight=weight, kind=self.whole.kind, left=tile.left)


def _pairs(backend: Backend, c: Bilinear, dense: Tensor, state: Tensor | None = None) -> Tensor:
    out = backend.empty(c.x, (c.x.shape[0], dense.shape[1]))
    launch_on_cpu(backend, BilinearForward(call=c, out=out, state=state))
    return out


def _sum_for(result: Tensor, rows: int) -> Tensor:
    """A float32 accumulator with so many rows for `result`: the result itself, if it can be."""
    if result.dtype == torch.float32 and result.shape[0] == rows:
        return result
    return result.new_empty((rows, *result.shape[1:]), dtype=torch.float32)


def _finish(result: Tensor | None, total: Tensor | None) -> None:
    if result is not None and total is not None and total is not result:
        result.copy_(total[: len(result)])


def _is_small(c: "BilinearLinear") -> bool:
    """Whether to make all pairs at once, because tiling them would take longer than the work."""
    batch, columns = c.x.shape[0], c.dense.shape[1]
    return 0 < batch * columns <= SMALL and batch <= 4 * ROWS


def forward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c = p.call
    if _is_small(c):
        total, dense = _sum_for(p.out, p.out.shape[0]), c.dense.float()
        pairs = _pairs(backend, all_pairs(backend, c.x.float(), c.weight, c.kind), dense)
        total.zero_() if c.bias is None else total.copy_(c.bias)
        blas.add_in_place(pairs, dense.t(), total)
        return _finish(p.out, total)
    tiling = _Tiling(backend, c)
    total = _sum_for(p.out, len(tiling.whole.x))
    total[:] = 0 if c.bias is None else c.bias
    for tile in tiling.tiles:
        dense = c.dense[:, tile.columns].to(tiling.dtype)
        for part in tiling.parts:
            pairs = _pairs(backend, tiling.call(tile, part), dense)
            dense = blas.right_factor(dense.t(), pairs).t()
            blas.add_product(pairs, dense.t(), total[part])
    _finish(p.out, total)


def _small_backward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c, grad = p.call, p.grad.float()
    call, state = all_pairs(backend, c.x.float(), c.weight, c.kind), None
    if p.ddense is not None:
        state = projections(call.x, c.kind, call.left, backend.empty)
        total = _sum_for(p.ddense, p.ddense.shape[0])
        _finish(p.ddense, torch.mm(grad.t(), _pairs(backend, call, c.dense, state), out=total))
    if p.dx is not None or p.dweight is not None:
        dx = None if p.dx is None else _sum_for(p.dx, p.dx.shape[0])
        dpairs, dweight = grad @ c.dense.float(), used_matrices(backend, call, p.dweight)
        record = BilinearBackward(call=call, grad=dpairs, dx=dx, dweight=dweight, state=state)
        launch_on_cpu(backend, record)
        _finish(p.dx, dx)


def _live_units(backend: Backend, p: Pass["BilinearLinear"]) -> Tensor | None:
    """The columns of grad that are not all zero, or None if skipping the others would not pay.

    A ReLU leaves zero columns. Some are kept to reach a multiple of 16, so BLAS sees few shapes.
    """
    c, width = p.call, p.grad.shape[1]
    if len(c.x) < _FEWEST_TO_SKIP or width <= 16:
        return None
    counts = census.count(backend, p.grad.float())
    kept = max(16, ceil_div(int(counts.count_nonzero()), 16) * 16)
    if kept > 0.9 * width or not census.all_finite(backend, c.x, c.weight, c.dense):
        return None
    return counts.argsort(stable=True)[-kept:].sort().values


def backward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    if _is_small(p.call):
        return _small_backward(backend, p)
    if (live := _live_units(backend, p)) is None:
        return _tiled_backward(backend, p)
    call = p.call._replace(dense=p.call.dense[live])
    ddense = None if p.ddense is None else backend.empty(call.dense)
    _tiled_backward(backend, p._replace(call=call, grad=p.grad[:, live], ddense=ddense))
    if p.ddense is not None and ddense is not None:
        p.ddense.zero_().index_copy_(0, live, ddense)


def _tiled_backward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    tiling = _Tiling(backend, p.call)
    grad = tiling.padded(p.grad.to(tiling.dtype)).contiguous()
    transposed = [blas.left_factor(grad[part].t()) for part in tiling.parts]
    dweight = used_matrices(backend, tiling.whole, p.dweight)
    dx_sum = None if p.dx is None else _sum_for(p.dx, len(grad)).zero_()
    # Several parts add to the same matrices, and so do the tiles of "all".
    adds = p.call.kind == "all" or len(tiling.parts) > 1
    dweight_sum = _sum_for(dweight, len(dweight)).zero_() if adds and dweight is not None else None
    for tile in tiling.tiles:
        dense = p.call.dense[:, tile.columns].to(tiling.dtype)
        ddense = ddense_sum = None if p.ddense is None else p.ddense[:, tile.columns]
        if ddense is not None and len(tiling.parts) > 1:
            ddense_sum = _sum_for(ddense, len(ddense))
        for part, factor in zip(tiling.parts, transposed, strict=True):
            call, state = tiling.call(tile, part), None
            if ddense_sum is not None:
                state = projections(call.x, call.kind, call.left, backend.empty)
                if part.start:  # not addmm_, which may keep one running sum over the whole batch
                    ddense_sum += blas.product(factor, _pairs(backend, call, dense, state))
                else:
                    blas.write_product(factor, _pairs(backend, call, dense, state), ddense_sum)
            if dx_sum is None and dweight is None:
                continue
            dense = blas.right_factor(dense, grad[part])
            dfields = None if dx_sum is None else backend.empty(call.x)
            dmatrices = None if dweight is None else dweight[tile.matrices]
            if dweight_sum is not None:
                dmatrices = backend.empty(dweight_sum[tile.matrices])
            dpairs = blas.product(grad[part], dense)
            record = BilinearBackward(
                call=call, grad=dpairs, dx=dfields, dweight=dmatrices, state=state
            )
            launch_on_cpu(backend, record)
            del dpairs, record  # frees this tile before the next is allocated
            if dx_sum is not None and dfields is not None:
                dx_sum[part, tile.first :].add_(dfields)
            if dweight_sum is not None and dmatrices is not None:
                dweight_sum[tile.matrices].add_(dmatrices)
        _finish(ddense, ddense_sum)
    _finish(p.dx, dx_sum)
    _finish(dweight, dweight_sum)
