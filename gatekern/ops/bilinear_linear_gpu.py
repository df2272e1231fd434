"""bilinear_linear on a GPU, where a tile is part of the batch."""

import torch
from torch import Tensor

from ..backends import sums
from ..backends.base import Backend
from ..backends.gemm import add_product, product_type
from ..dispatch.layout import cast
from .bilinear_interaction import (
    BilinearBackwardInParts,
    BilinearForward,
    all_pairs,
    used_matrices,
    weight_partials,
)
from .bilinear_linear_records import Backward, Forward

TILE = 1 << 25  # elements. Smaller tiles cost launches, and make the products thin.


def _samples(x: Tensor, columns: int) -> list[slice]:
    """At least two tiles, if there are two samples."""
    count = max(2, sums.ceil_div(len(x) * columns, TILE))
    rows = sums.ceil_div(len(x), count)
    rows = 8 * sums.ceil_div(rows, 8) if rows > 8 else rows
    return [slice(first, min(first + rows, len(x))) for first in range(0, len(x), rows)]


def _product_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    result = out if out.dtype == a.dtype else a.new_empty(out.shape)
    if bias is None:
        torch.mm(a, b, out=result)
    else:
        torch.addmm(bias, a, b, out=result)
    if result is not out:
        out.copy_(result)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    if first:
        _product_into(total, a, b, None)
    else:
        add_product(a, b, total)


def forward(backend: Backend, p: Forward) -> None:
    c = p.call
    dtype = product_type(c.x, c.dense, on_gpu=True)
    whole = all_pairs(backend, cast(backend, c.x, dtype), c.weight, c.kind)
    dense = cast(backend, c.dense, dtype)
    bias = None if c.bias is None else cast(backend, c.bias, dtype)
    tiles = _samples(c.x, dense.shape[1])
    scratch = backend.empty(whole.x, (tiles[0].stop, dense.shape[1]))
    for rows in tiles:
        pairs = scratch[: rows.stop - rows.start]
        if whole.left:
            backend.launch(BilinearForward(call=whole._replace(x=whole.x[rows]), out=pairs))
        backend.call(_product_into, p.out[rows], pairs, dense.t(), bias)


def backward(backend: Backend, p: Backward) -> None:
    c = p.call
    dtype = product_type(c.x, c.dense, on_gpu=True)
    whole = all_pairs(backend, cast(backend, c.x, dtype), c.weight, c.kind)
    dense, grad = cast(backend, c.dense, dtype), cast(backend, p.grad, dtype)
    tiles = _samples(c.x, dense.shape[1])
    scratch = backend.empty(whole.x, (tiles[0].stop, dense.shape[1]))
    dweight = used_matrices(backend, whole, p.dweight)
    dx, ddense, partials = p.dx, p.ddense, None
    if dx is not None and dx.dtype != dtype:
        dx = backend.empty(whole.x)
    if ddense is not None and ddense.dtype != torch.float32:
        ddense = backend.empty(ddense, dtype=torch.float32)
    if dweight is not None:
        partials = weight_partials(backend, whole, dweight)
        if len(partials) < len(tiles):
            partials = backend.empty(partials, (len(tiles), partials.shape[1]))
    for i, rows in enumerate(tiles):
        part, pairs = whole._replace(x=whole.x[rows]), scratch[: rows.stop - rows.start]
        if ddense is not None:
            backend.launch(BilinearForward(call=part, out=pairs))
            backend.call(_add_product, ddense, grad[rows].t(), pairs, i == 0)
        if dx is not None or partials is not None:
            backend.call(_product_into, pairs, grad[rows], dense, None)
            backend.launch(
                BilinearBackwardInParts(
                    call=part,
                    grad=pairs,
                    dx=None if dx is None else dx[rows],
                    partials=None if partials is None else partials.tensor_split(len(tiles))[i],
                )
            )
    if dweight is not None and partials is not None:
        backend.launch(sums.AddUp(partials=partials.view(-1, dweight.numel()), first=dweight))
    for gradient, total in ((p.dx, dx), (p.ddense, ddense)):
        if total is not gradient:
            backend.call(Tensor.copy_, gradient, total)
