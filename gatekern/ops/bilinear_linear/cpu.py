"""bilinear_linear on a CPU, where a tile is a few left fields for a part of the batch."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...runtime.layout import copy_back, room_for, zeros_for
from ...runtime.records import Backend, Pass
from .. import blas
from ..bilinear_interaction import (
    Bilinear,
    BilinearBackward,
    BilinearForward,
    Lefts,
    all_pairs,
    count_pairs,
    first_pair,
    launch_on_cpu,
    lefts,
    projections,
    used_matrices,
)
from ..dense_layer import routes
from ..sums import ceil_div

if TYPE_CHECKING:
    from . import BilinearLinear

# Each part of the batch reads all of dense, and each tile adds to the part's whole result. These
# sizes keep the two about even.
ROWS = 2048
TILE = 1 << 21  # elements, for up to half of ROWS
SMALL = 1 << 18  # up to so many elements, all the pairs are one tile
_FEWEST_TO_SKIP = 256  # samples. With fewer, copying the live rows of dense costs what it saves.


def _tiles(c: Bilinear, rows: int) -> Iterator[Lefts]:
    """Cuts the left fields into tiles. A tile has at least one, so it may be as large as x."""
    _, fields, width = c.x.shape
    most = min(TILE // (min(rows, ROWS // 2) * width), 2 * count_pairs(fields) // 3)  # pairs
    first, starts = 0, [first_pair(fields, i) for i in range(fields)]
    while first < c.left:
        last = max(first + 1, bisect_right(starts, starts[first] + most) - 1)
        yield lefts(c, first, last)
        first = last


class _Tiling:
    """The tiles of one call, and the parts of its batch.

    Where BLAS compiles code for each shape, the batch is padded with zeros and cut into standard
    sizes, so that every batch size gives the same few shapes.
    """

    def __init__(self, backend: Backend, c: "BilinearLinear") -> None:
        self.dtype = blas.product_type(c.x, c.dense)
        x, batch = c.x.to(self.dtype), len(c.x)
        if blas.keeps_code_by_shape(x, batch, *c.dense.shape):
            rows, self.parts = ROWS, blas.standard_parts(batch, ROWS)
        else:
            rows = min(batch, ROWS if max(c.dense.shape) > 256 else 4 * ROWS)
            self.parts = [slice(start, min(start + rows, batch)) for start in range(0, batch, rows)]
        self.whole = all_pairs(backend, blas.padded(x, self.parts[-1].stop), c.weight, c.kind)
        self.tiles = list(_tiles(self.whole, rows))


def _pairs(backend: Backend, c: Bilinear, dense: Tensor, state: Tensor | None = None) -> Tensor:
    out = backend.empty(c.x, (c.x.shape[0], dense.shape[1]))
    launch_on_cpu(backend, BilinearForward(call=c, out=out, state=state))
    return out


def _is_small(c: "BilinearLinear") -> bool:
    """Whether to make all pairs at once, because tiling them would take longer than the work."""
    batch, columns = c.x.shape[0], c.dense.shape[1]
    return 0 < batch * columns <= SMALL and batch <= 4 * ROWS


def forward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c = p.call
    if _is_small(c):
        total, dense = room_for(backend, p.out, torch.float32), c.dense.float()
        pairs = _pairs(backend, all_pairs(backend, c.x.float(), c.weight, c.kind), dense)
        total.zero_() if c.bias is None else total.copy_(c.bias)
        blas.add_in_place(pairs, dense.t(), total)
        return copy_back(backend, (p.out, total))
    tiling = _Tiling(backend, c)
    total = room_for(backend, p.out, torch.float32, len(tiling.whole.x))
    total[:] = 0 if c.bias is None else c.bias
    for tile in tiling.tiles:
        dense = c.dense[:, tile.columns].to(tiling.dtype)
        for part in tiling.parts:
            pairs = _pairs(backend, tile.of(tiling.whole, part), dense)
            dense = blas.right_factor(dense.t(), pairs).t()
            blas.add_product(pairs, dense.t(), total[part])
    copy_back(backend, (p.out, total))


def _small_backward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c, grad = p.call, p.grad.float()
    call, state = all_pairs(backend, c.x.float(), c.weight, c.kind), None
    if p.ddense is not None:
        state = projections(call.x, c.kind, call.left, backend.empty)
        total = room_for(backend, p.ddense, torch.float32)
        torch.mm(grad.t(), _pairs(backend, call, c.dense, state), out=total)
        copy_back(backend, (p.ddense, total))
    if p.dx is not None or p.dweight is not None:
        dx = room_for(backend, p.dx, torch.float32)
        dpairs, dweight = grad @ c.dense.float(), used_matrices(backend, call, p.dweight)
        record = BilinearBackward(call=call, grad=dpairs, dx=dx, dweight=dweight, state=state)
        launch_on_cpu(backend, record)
        copy_back(backend, (p.dx, dx))


def _live_units(backend: Backend, p: Pass["BilinearLinear"]) -> Tensor | None:
    """The columns of grad that are not all zero, or None if skipping the others would not pay.

    A ReLU leaves zero columns. Some are kept to reach a multiple of 16, so BLAS sees few shapes.
    """
    c, width = p.call, p.grad.shape[1]
    if len(c.x) < _FEWEST_TO_SKIP or width <= 16:
        return None
    counts = routes.count_nonzeros(backend, p.grad.float())
    kept = max(16, ceil_div(int(counts.count_nonzero()), 16) * 16)
    if kept > 0.9 * width or not routes.all_finite(backend, c.x, c.weight, c.dense):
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
    tiling, kind = _Tiling(backend, p.call), p.call.kind
    grad = blas.padded(p.grad.to(tiling.dtype), len(tiling.whole.x)).contiguous()
    transposed = [blas.left_factor(grad[part].t()) for part in tiling.parts]
    dweight = used_matrices(backend, tiling.whole, p.dweight)
    dx_sum = zeros_for(backend, p.dx, len(grad))
    # Several parts add to the same matrices, and so do the tiles of "all".
    dweight_sum = zeros_for(backend, dweight) if kind == "all" or len(tiling.parts) > 1 else None
    for tile in tiling.tiles:
        dense = p.call.dense[:, tile.columns].to(tiling.dtype)
        ddense = ddense_sum = None if p.ddense is None else p.ddense[:, tile.columns]
        if len(tiling.parts) > 1:
            ddense_sum = room_for(backend, ddense, torch.float32)
        for part, factor in zip(tiling.parts, transposed, strict=True):
            call, state = tile.of(tiling.whole, part), None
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
            dmatrices = None if dweight is None else tile.weights(dweight, kind)
            if dweight_sum is not None:
                dmatrices = backend.empty(tile.weights(dweight_sum, kind))
            dpairs = blas.product(grad[part], dense)
            record = BilinearBackward(
                call=call, grad=dpairs, dx=dfields, dweight=dmatrices, state=state
            )
            launch_on_cpu(backend, record)
            del dpairs, record  # frees this tile before the next is allocated
            if dx_sum is not None and dfields is not None:
                dx_sum[part, tile.fields.start :].add_(dfields)
            if dweight_sum is not None and dmatrices is not None:
                tile.weights(dweight_sum, kind).add_(dmatrices)
        copy_back(backend, (ddense, ddense_sum))
    copy_back(backend, (p.dx, dx_sum), (dweight, dweight_sum))
