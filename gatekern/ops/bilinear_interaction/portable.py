"""The bilinear interaction on a CPU by library products, a left field at a time.

They are for wide fields where the kernels have no vector instructions to match the library's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import without_autocast

TILE = 1 << 19  # elements


class _Tile(NamedTuple):
    rows: slice
    field: int
    pairs: slice
    matrices: slice
    kept: slice  # of the state


def _tiles(x: Tensor, kind: str, left: int) -> Iterator[_Tile]:
    batch, fields, width = x.shape
    start = 0
    for i in range(left):
        count = fields - 1 - i
        pairs = slice(start, start + count)
        kept = pairs if kind == "interaction" else slice(i, i + 1)
        matrices = slice(1) if kind == "all" else kept
        rows = max(256, TILE // (count * width))
        for first in range(0, batch, rows):
            yield _Tile(slice(first, first + rows), i, pairs, matrices, kept)
        start += count


def is_faster(x: Tensor, kind: str) -> bool:
    """Than the portable kernels. Each left field costs a dozen calls, so it needs enough work."""
    batch, fields, width = x.shape
    matrices = fields // 2 if kind == "interaction" else 1
    return width >= 32 and matrices * (batch + 2) * width**2 >= 1 << 19


def _projected(field: Tensor, matrices: Tensor) -> Tensor:
    """[B, matrices, D]"""
    return torch.bmm(field.expand(len(matrices), -1, -1), matrices).transpose(0, 1)


def _kept(state: Tensor, x: Tensor, rows: slice, kept: slice) -> Tensor:
    return state[kept, rows, : x.shape[2]].transpose(0, 1)


def forward(
    x: Tensor, weight: Tensor, kind: str, left: int, *, out: Tensor, state: Tensor | None
) -> None:
    x, weight, out = x.float(), weight.float(), out.view(len(x), -1, x.shape[2])
    with without_autocast(x):
        for rows, i, pairs, matrices, kept in _tiles(x, kind, left):
            projected = _projected(x[rows, i], weight[matrices])
            if state is not None:
                _kept(state, x, rows, kept).copy_(projected)
            torch.mul(projected, x[rows, i + 1 :], out=out[rows, pairs])


def backward(
    x: Tensor,
    weight: Tensor,
    kind: str,
    left: int,
    *,
    grad: Tensor,
    state: Tensor | None,
    dx: Tensor | None,
    dweight: Tensor | None,
) -> None:
    x, weight, grad = x.float(), weight.float(), grad.view(len(x), -1, x.shape[2])
    dx_sum, dweight_sum = (t if t is None else t.float().zero_() for t in (dx, dweight))
    with without_autocast(x):
        for rows, i, pairs, matrices, kept in _tiles(x, kind, left):
            field, w, g = x[rows, i], weight[matrices], grad[rows, pairs]
            terms = g * x[rows, i + 1 :]
            terms = (terms if kind == "interaction" else terms.sum(1, keepdim=True)).transpose(0, 1)
            if dweight_sum is not None:
                dweight_sum[matrices].baddbmm_(field.t().expand(len(w), -1, -1), terms)
            if dx_sum is not None:
                dx_sum[rows, i].add_(torch.bmm(terms, w.mT).sum(0))
                projected = _projected(field, w) if state is None else _kept(state, x, rows, kept)
                dx_sum[rows, i + 1 :].addcmul_(g, projected)
    for gradient, total in ((dx, dx_sum), (dweight, dweight_sum)):
        if gradient is not None and total is not None:
            gradient.copy_(total)
