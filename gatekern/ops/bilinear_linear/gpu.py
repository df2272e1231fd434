"""bilinear_linear on a GPU. A tile has the pairs of some left fields, for a part of the batch.

A tile is meant to stay in the L2 cache from the kernel that writes it to the product that reads
it. The pairs come from the fused kernels at any width, because the BLAS route to them takes scratch
three times their size, which would undo the tiling.
"""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...runtime.layout import cast, copy_back, room_for
from ...runtime.records import Backend, Pass
from .. import blas
from ..bilinear_interaction import (
    Bilinear,
    BilinearForward,
    GpuGradients,
    Lefts,
    all_pairs,
    lefts,
    used_matrices,
)
from ..blas import product_type
from ..sums import ceil_div

if TYPE_CHECKING:
    from . import BilinearLinear

# Each is half of an H100's L2 cache: one for the tile, and one for its samples and their gradients.
TILE_BYTES = _SAMPLE_BYTES = 24 << 20
# The elements of a tile if its samples exceed _SAMPLE_BYTES. The cache is then lost anyway, and a
# large tile needs fewer launches.
LARGEST_TILE = 1 << 27
_ROWS = 2560  # A tile gives up fields before it has fewer samples, which would make products thin.
_ROUNDINGS = 4  # A sum over up to so many tiles may be kept in half precision.


def _length(part: slice) -> int:
    return part.stop - part.start


def _tile_size(x: Tensor) -> int:
    is_cached = 2 * _ROWS * x[0].nbytes <= _SAMPLE_BYTES
    return TILE_BYTES // x.element_size() if is_cached else LARGEST_TILE


def _groups(c: Bilinear, rows: int) -> list[Lefts]:
    """Cuts the left fields into groups, each of which makes a tile with so many rows.

    A group starts only where its x and weight are aligned as the whole tensors are, because Triton
    compiles anew for each alignment.
    """

    def is_aligned(first: int) -> bool:
        matrices = 0 if c.kind == "all" else lefts(c, first, first).matrices.start
        in_x = first * c.x.shape[2] * c.x.element_size()
        strides = c.weight.stride(0) * c.weight.element_size(), c.x.shape[2] ** 2 * 4
        return in_x % 16 == 0 and all(matrices * stride % 16 == 0 for stride in strides)

    cuts, most = [0], _tile_size(c.x) // rows
    for first, last in pairwise([*filter(is_aligned, range(c.left)), c.left]):
        if first and _length(lefts(c, cuts[-1], last).columns) > most:
            cuts.append(first)
    return [lefts(c, first, last) for first, last in pairwise([*cuts, c.left])]


def _widest(groups: list[Lefts]) -> int:
    return max(1, *[_length(group.columns) for group in groups])


def _tiling(c: Bilinear) -> tuple[list[slice], list[Lefts]]:
    """The parts of the batch, and the groups of left fields. A tile is one of each.

    A batch of over 8 has at least two parts. Each starts at a multiple of 8, to be aligned as x is.
    """
    batch, whole = len(c.x), _widest([lefts(c, 0, c.left)]) * c.x.element_size()
    most = min(max(TILE_BYTES // whole, _ROWS), blas.SAMPLES_PER_PRODUCT)
    most = min(most, LARGEST_TILE // _widest(_groups(c, most)))
    count = max(2, ceil_div(batch, max(8, most - most % 8)))
    rows = 8 * ceil_div(batch, 8 * count)
    parts = [slice(first, min(first + rows, batch)) for first in range(0, batch, rows)]
    return parts, _groups(c, rows)


def _tile(scratch: Tensor, rows: slice, group: Lefts) -> Tensor:
    shape = _length(rows), _length(group.columns)
    return scratch[: shape[0] * shape[1]].view(shape)


def _total(backend: Backend, t: Tensor, dtype: torch.dtype, terms: int) -> Tensor:
    """The accumulator for `terms` products of `dtype`: t itself, or float32 scratch for t."""
    may_round = terms == 1 or (t.dtype == dtype and terms <= _ROUNDINGS)
    return t if may_round else room_for(backend, t, torch.float32)


def forward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c = p.call
    dtype = product_type(c.x, c.dense, on_gpu=True)
    x, dense = cast(backend, c.x, dtype), cast(backend, c.dense, dtype)
    bias = None if c.bias is None else cast(backend, c.bias, dtype)
    whole = all_pairs(backend, x, c.weight, c.kind)
    parts, groups = _tiling(whole)
    scratch = backend.empty(x, (parts[0].stop * _widest(groups),))
    out = _total(backend, p.out, dtype, len(groups) + (p.out.dtype != dtype))
    for rows in parts:
        start = bias
        for group in groups:
            tile = _tile(scratch, rows, group)
            if whole.left:
                backend.launch(BilinearForward(call=group.of(whole, rows), out=tile))
            start = blas.multiply(backend, out[rows], tile, dense[:, group.columns].t(), start)
    copy_back(backend, (p.out, out))


def backward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c = p.call
    if p.dx is None and p.dweight is None and p.ddense is None:
        return
    dtype = product_type(c.x, c.dense, on_gpu=True)
    x, dense, grad = (cast(backend, t, dtype) for t in (c.x, c.dense, p.grad))
    whole = all_pairs(backend, x, c.weight, c.kind)
    parts, groups = _tiling(whole)
    scratch = backend.empty(x, (parts[0].stop * _widest(groups),))
    dweight = used_matrices(backend, whole, p.dweight)
    gradients = GpuGradients(backend, whole._replace(x=x[parts[0]]), p.dx is not None, dweight)
    # Its dtype is compiled into a kernel, and so must not follow the batch size.
    dx = None if p.dx is None else _total(backend, p.dx, dtype, len(_groups(whole, _ROWS)))
    ddense = None if p.ddense is None else _total(backend, p.ddense, dtype, len(parts))
    for rows in parts:
        for group in groups:
            pairs, tile = group.of(whole, rows), _tile(scratch, rows, group)
            if ddense is not None:
                backend.launch(BilinearForward(call=pairs, out=tile))
                total = ddense[:, group.columns]
                blas.sum_over_batch(backend, total, grad[rows], tile, rows.start > 0)
            if dx is not None or dweight is not None:
                blas.multiply(backend, tile, grad[rows], dense[:, group.columns])
                own = None if dx is None else dx[rows, group.fields.start :]
                gradients.add(pairs, tile, own, group.matrices, rows.start > 0)
    gradients.finish()
    copy_back(backend, (p.dx, dx), (p.ddense, ddense))
