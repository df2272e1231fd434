"""The routes for wide fields, on which BLAS multiplies by the matrices.

On a GPU, three kernels gather and combine BLAS's factors, which are float32 `[M, B, D]`. With
`by_pair`, M counts the pairs. Otherwise the pairs of a left field share a matrix, and M counts the
left fields.

On a CPU for which the kernels have no vector instructions, PyTorch does it all, one left field at a
time.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...runtime.layout import cast, copy_back, zeros_for
from ...runtime.records import Backend, kernel
from ..blas import multiply, sum_over_batch
from ..common import without_autocast
from ..sums import AddUp

if TYPE_CHECKING:
    from . import Bilinear, BilinearBackward, BilinearForward


@kernel("gpu")
class BilinearFactors(NamedTuple):
    """For each matrix, its left field, and the sum of grad * x_j over its pairs."""

    x: Tensor
    by_pair: bool
    grad: Tensor | None
    lefts: Tensor
    terms: Tensor | None


@kernel("gpu")
class BilinearPairs(NamedTuple):
    """The result, given each x_i W."""

    x: Tensor
    by_pair: bool
    projected: Tensor
    out: Tensor


@kernel("gpu")
class BilinearFields(NamedTuple):
    """The gradient of x, given each x_i W and the gradient of each left field."""

    x: Tensor
    by_pair: bool
    grad: Tensor
    projected: Tensor
    dlefts: Tensor
    dx: Tensor


def matrices_for_blas(backend: Backend, x: Tensor, weight: Tensor, by_pair: bool) -> Tensor:
    """`[M, D, D]` in float32: a matrix for each pair, or else for each left field."""
    count = len(weight) if by_pair else x.shape[1] - 1
    return cast(backend, weight[:count], torch.float32).expand(count, -1, -1)


def _factor(backend: Backend, x: Tensor, matrices: Tensor) -> Tensor:
    return backend.empty(matrices, (len(matrices), len(x), x.shape[2]))


def forward_on_gpu(backend: Backend, c: "Bilinear", out: Tensor) -> None:
    x, weight, by_pair = c.x, c.weight, c.kind == "interaction"
    matrices = matrices_for_blas(backend, x, weight, by_pair)
    lefts, projected = _factor(backend, x, matrices), _factor(backend, x, matrices)
    backend.launch(BilinearFactors(x=x, by_pair=by_pair, grad=None, lefts=lefts, terms=None))
    multiply(backend, projected, lefts, matrices)
    backend.launch(BilinearPairs(x=x, by_pair=by_pair, projected=projected, out=out))


def backward_on_gpu(backend: Backend, p: "BilinearBackward") -> None:
    (x, weight, kind, _), grad, dx, dweight = p.call, p.grad, p.dx, p.dweight
    by_pair = kind == "interaction"
    matrices = matrices_for_blas(backend, x, weight, by_pair)
    lefts, terms = _factor(backend, x, matrices), _factor(backend, x, matrices)
    backend.launch(BilinearFactors(x=x, by_pair=by_pair, grad=grad, lefts=lefts, terms=terms))
    if dweight is not None:
        at_once = (dweight.shape, dweight.dtype) == (matrices.shape, matrices.dtype)
        partials = dweight if at_once else backend.empty(matrices)
        sum_over_batch(backend, partials, lefts, terms)
        if not at_once:
            backend.launch(AddUp(partials=partials.view(-1, dweight.numel()), first=dweight))
    if dx is not None:
        projected, dlefts = _factor(backend, x, matrices), lefts
        multiply(backend, projected, lefts, matrices)
        multiply(backend, dlefts, terms, matrices.mT)
        record = BilinearFields(
            x=x, by_pair=by_pair, grad=grad, projected=projected, dlefts=dlefts, dx=dx
        )
        backend.launch(record)


TILE = 1 << 19  # the elements of the pairs that a CPU makes at once


def _tiles(x: Tensor, kind: str, left: int) -> Iterator[tuple[slice, int, slice, slice, slice]]:
    """Each tile's samples, left field, pairs, matrices, and rows of the state."""
    batch, fields, width = x.shape
    start = 0
    for i in range(left):
        count = fields - 1 - i
        pairs = slice(start, start + count)
        kept = pairs if kind == "interaction" else slice(i, i + 1)
        matrices = slice(1) if kind == "all" else kept
        rows = max(256, TILE // (count * width))
        for first in range(0, batch, rows):
            yield slice(first, first + rows), i, pairs, matrices, kept
        start += count


def beats_portable(x: Tensor, kind: str) -> bool:
    """Whether BLAS beats the portable kernels, although each left field costs a dozen calls."""
    batch, fields, width = x.shape
    matrices = fields // 2 if kind == "interaction" else 1
    return width >= 32 and matrices * (batch + 2) * width**2 >= 1 << 19


def _projected(field: Tensor, matrices: Tensor) -> Tensor:
    """One field times each matrix: [B, D] @ [M, D, D] -> [B, M, D]."""
    return torch.bmm(field.expand(len(matrices), -1, -1), matrices).transpose(0, 1)


def _kept(state: Tensor, x: Tensor, rows: slice, kept: slice) -> Tensor:
    return state[kept, rows, : x.shape[2]].transpose(0, 1)


def forward_on_cpu(p: "BilinearForward") -> None:
    (x, weight, kind, left), out, state = p.call, p.out, p.state
    x, weight, out = x.float(), weight.float(), out.view(len(x), -1, x.shape[2])
    with without_autocast(x):
        for rows, i, pairs, matrices, kept in _tiles(x, kind, left):
            projected = _projected(x[rows, i], weight[matrices])
            if state is not None:
                _kept(state, x, rows, kept).copy_(projected)
            torch.mul(projected, x[rows, i + 1 :], out=out[rows, pairs])


def backward_on_cpu(backend: Backend, p: "BilinearBackward") -> None:
    (x, weight, kind, left), grad, dx, dweight, state = p.call, p.grad, p.dx, p.dweight, p.state
    x, weight, grad = x.float(), weight.float(), grad.view(len(x), -1, x.shape[2])
    dx_sum, dweight_sum = zeros_for(backend, dx), zeros_for(backend, dweight)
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
    copy_back(backend, (dx, dx_sum), (dweight, dweight_sum))
