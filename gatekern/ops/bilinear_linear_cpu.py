"""bilinear_linear on a CPU, where a tile is a few left fields for the whole batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.gemm import add_product, product, product_type, uses_onednn, write_product
from .bilinear_interaction import (
    Bilinear,
    BilinearBackward,
    BilinearForward,
    all_pairs,
    count_pairs,
    used_matrices,
)
from .bilinear_linear_records import Backward, Forward

TILE = 1 << 21  # elements. It should stay in the last-level cache.


class _Tile(NamedTuple):
    first: int  # its first left field
    left: int  # how many left fields it has
    matrices: slice
    columns: slice  # of dense


def _tiles(x: Tensor, kind: str) -> Iterator[_Tile]:
    """Each has at least one left field, which makes it as large as x."""
    batch, fields, width = x.shape
    most = min(TILE // (batch * width), 2 * count_pairs(fields) // 3)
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


def _part(whole: Bilinear, tile: _Tile) -> Bilinear:
    x, weight = whole.x[:, tile.first :], whole.weight[tile.matrices]
    return Bilinear(x=x, weight=weight, kind=whole.kind, left=tile.left)


def _pairs(backend: Backend, whole: Bilinear, tile: _Tile) -> Tensor:
    out = backend.empty(whole.x, (whole.x.shape[0], tile.columns.stop - tile.columns.start))
    backend.launch(BilinearForward(call=_part(whole, tile), out=out))
    return out


def _running_sum(gradient: Tensor | None) -> Tensor | None:
    """float32 zeros: the gradient itself, if that is its type."""
    if gradient is None or gradient.dtype == torch.float32:
        return gradient if gradient is None else gradient.zero_()
    return torch.zeros_like(gradient, dtype=torch.float32)


def forward(backend: Backend, p: Forward) -> None:
    c, out = p.call, p.out
    dtype = product_type(c.x, c.dense)
    whole = all_pairs(backend, c.x.to(dtype), c.weight, c.kind)
    total = out if out.dtype == torch.float32 else backend.empty(out, dtype=torch.float32)
    total[:] = 0 if c.bias is None else c.bias
    for tile in _tiles(c.x, c.kind):
        add_product(_pairs(backend, whole, tile), c.dense[:, tile.columns].to(dtype).t(), total)
    out.copy_(total)


def backward(backend: Backend, p: Backward) -> None:
    c = p.call
    dtype = product_type(c.x, c.dense)
    whole, grad = all_pairs(backend, c.x.to(dtype), c.weight, c.kind), p.grad.to(dtype).contiguous()
    # oneDNN would otherwise copy it for every tile.
    grad_t = grad.t().contiguous() if uses_onednn(grad, *grad.shape) else grad.t()
    dweight, dx_sum = used_matrices(backend, whole, p.dweight), _running_sum(p.dx)
    # With "all", every tile adds to one matrix. Otherwise each writes its own.
    dweight_sum = _running_sum(dweight) if c.kind == "all" else None
    for tile in _tiles(c.x, c.kind):
        if p.ddense is not None:
            write_product(grad_t, _pairs(backend, whole, tile), p.ddense[:, tile.columns])
        if p.dx is None and dweight is None:
            continue
        part = _part(whole, tile)
        dfields = None if p.dx is None else backend.empty(part.x)
        dmatrices: Any = None if dweight is None else dweight[tile.matrices]
        if dweight_sum is not None:
            dmatrices = backend.empty(dweight_sum)
        dpairs = product(grad, c.dense[:, tile.columns].to(dtype))
        backend.launch(BilinearBackward(call=part, grad=dpairs, dx=dfields, dweight=dmatrices))
        if dx_sum is not None and dfields is not None:
            dx_sum[:, tile.first :].add_(dfields)
        if dweight_sum is not None:
            dweight_sum += dmatrices
    for gradient, total in ((p.dx, dx_sum), (dweight, dweight_sum)):
        if gradient is not None and total is not None and total is not gradient:
            gradient.copy_(total)
