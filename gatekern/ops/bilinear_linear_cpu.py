"""bilinear_linear on a CPU, where a tile is a few left fields for a part of the batch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import gemm
from ..backends.base import Backend
from .bilinear_interaction import (
    Bilinear,
    BilinearBackward,
    BilinearForward,
    all_pairs,
    count_pairs,
    launch_on_cpu,
    used_matrices,
)
from .bilinear_linear_records import Backward, BilinearLinear, Forward

# Each part of the batch reads all of dense, and each tile adds to the part's whole result. These
# sizes keep the two about even.
ROWS = 2048
TILE = 1 << 21  # elements, for up to half of ROWS
COLUMNS = 8192  # the library's sum over many more would drift


class _Tile(NamedTuple):
    first: int  # its first left field
    left: int  # how many left fields it has
    matrices: slice
    columns: slice  # of dense


def _tiles(fields: int, width: int, rows: int, kind: str) -> Iterator[_Tile]:
    """Each has at least one left field, which makes it as large as x."""
    columns = min(TILE // min(rows, ROWS // 2), COLUMNS)
    most = min(columns // width, 2 * count_pairs(fields) // 3)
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
    """The tiles and the parts of the batch. Where the library keeps code for each shape, any batch
    size gives the same few shapes, and zeros pad the batch."""

    def __init__(self, backend: Backend, c: BilinearLinear) -> None:
        self.backend, self.dtype = backend, gemm.product_type(c.x, c.dense)
        x, (batch, fields, width) = c.x.to(self.dtype), c.x.shape
        if gemm.keeps_code_by_shape(x, batch, *c.dense.shape):
            rows, self.parts = ROWS, gemm.standard_parts(batch, ROWS)
        else:
            rows = min(batch, ROWS)
            self.parts = [slice(start, min(start + rows, batch)) for start in range(0, batch, rows)]
        self.tiles = list(_tiles(fields, width, rows, c.kind))
        self.whole = all_pairs(backend, self.padded(x), c.weight, c.kind)

    def padded(self, t: Tensor) -> Tensor:
        extra = self.parts[-1].stop - len(t)
        return F.pad(t, (0, 0) * (t.dim() - 1) + (0, extra)) if extra else t

    def call(self, tile: _Tile, part: slice) -> Bilinear:
        x, weight = self.whole.x[part, tile.first :], self.whole.weight[tile.matrices]
        return Bilinear(x=x, weight=weight, kind=self.whole.kind, left=tile.left)

    def pairs(self, tile: _Tile, call: Bilinear) -> Tensor:
        out = self.backend.empty(call.x, (len(call.x), tile.columns.stop - tile.columns.start))
        launch_on_cpu(self.backend, BilinearForward(call=call, out=out))
        return out


def _sum_for(result: Tensor, rows: int) -> Tensor:
    """Where a result is added up: in float32, and in the result itself if it can be."""
    if result.dtype == torch.float32 and len(result) == rows:
        return result
    return result.new_empty((rows, *result.shape[1:]), dtype=torch.float32)


def _finish(result: Tensor | None, total: Tensor | None) -> None:
    if result is not None and total is not None and total is not result:
        result.copy_(total[: len(result)])


def forward(backend: Backend, p: Forward) -> None:
    c, tiling = p.call, _Tiling(backend, p.call)
    total = _sum_for(p.out, len(tiling.whole.x))
    total[:] = 0 if c.bias is None else c.bias
    for tile in tiling.tiles:
        dense = c.dense[:, tile.columns].to(tiling.dtype).t()
        for part in tiling.parts:
            pairs = tiling.pairs(tile, tiling.call(tile, part))
            dense = gemm.right_factor(dense, pairs)
            gemm.add_product(pairs, dense, total[part])
    _finish(p.out, total)


def _dense_gradient(tiling: _Tiling, grad: Tensor, ddense: Tensor) -> None:
    grads = [gemm.left_factor(grad[part].t()) for part in tiling.parts]
    for tile in tiling.tiles:
        result = ddense[:, tile.columns]
        total = result if len(grads) == 1 else _sum_for(result, len(result))
        for part, factor in zip(tiling.parts, grads, strict=True):
            pairs = tiling.pairs(tile, tiling.call(tile, part))
            if part.start:  # not addmm_, which may keep one running sum over the whole batch
                total += gemm.product(factor, pairs)
            else:
                gemm.write_product(factor, pairs, total)
        _finish(result, total)


def _pair_gradients(tiling: _Tiling, grad: Tensor, p: Backward) -> None:
    backend, whole = tiling.backend, tiling.whole
    dweight = used_matrices(backend, whole, p.dweight)
    dx_sum = None if p.dx is None else _sum_for(p.dx, len(grad)).zero_()
    # Several parts add to the same matrices, and so do the tiles of "all".
    adds = whole.kind == "all" or len(tiling.parts) > 1
    dweight_sum = _sum_for(dweight, len(dweight)).zero_() if adds and dweight is not None else None
    for tile in tiling.tiles:
        dense = p.call.dense[:, tile.columns].to(tiling.dtype)
        for part in tiling.parts:
            call, dense = tiling.call(tile, part), gemm.right_factor(dense, grad[part])
            dfields = None if dx_sum is None else backend.empty(call.x)
            dmatrices = None if dweight is None else dweight[tile.matrices]
            if dweight_sum is not None:
                dmatrices = backend.empty(dweight_sum[tile.matrices])
            dpairs = gemm.product(grad[part], dense)
            launch_on_cpu(
                backend, BilinearBackward(call=call, grad=dpairs, dx=dfields, dweight=dmatrices)
            )
            if dx_sum is not None and dfields is not None:
                dx_sum[part, tile.first :].add_(dfields)
            if dweight_sum is not None and dmatrices is not None:
                dweight_sum[tile.matrices].add_(dmatrices)
    _finish(p.dx, dx_sum)
    _finish(dweight, dweight_sum)


def backward(backend: Backend, p: Backward) -> None:
    tiling = _Tiling(backend, p.call)
    grad = tiling.padded(p.grad.to(tiling.dtype)).contiguous()
    if p.ddense is not None:
        _dense_gradient(tiling, grad, p.ddense)
    if p.dx is not None or p.dweight is not None:
        _pair_gradients(tiling, grad, p)
