"""Wide fields on a GPU: the library multiplies by the matrices, and kernels do the rest.

The library's factors are float32 `[M, B, D]`. With `by_pair`, M counts the pairs. Otherwise the
pairs of a left field share a matrix, and M counts the left fields.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.layout import cast
from ...runtime.records import Backend, kernel
from ..blas import multiply, sum_over_batch
from ..sums import AddUp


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


def _matrices(backend: Backend, x: Tensor, weight: Tensor, by_pair: bool) -> Tensor:
    count = len(weight) if by_pair else x.shape[1] - 1
    return cast(backend, weight[:count], torch.float32).expand(count, -1, -1)


def _factor(backend: Backend, x: Tensor, matrices: Tensor) -> Tensor:
    return backend.empty(matrices, (len(matrices), len(x), x.shape[2]))


def forward(backend: Backend, x: Tensor, weight: Tensor, by_pair: bool, out: Tensor) -> None:
    matrices = _matrices(backend, x, weight, by_pair)
    lefts, projected = _factor(backend, x, matrices), _factor(backend, x, matrices)
    backend.launch(BilinearFactors(x=x, by_pair=by_pair, grad=None, lefts=lefts, terms=None))
    multiply(backend, projected, lefts, matrices)
    backend.launch(BilinearPairs(x=x, by_pair=by_pair, projected=projected, out=out))


def backward(
    backend: Backend,
    x: Tensor,
    weight: Tensor,
    by_pair: bool,
    grad: Tensor,
    dx: Tensor | None,
    dweight: Tensor | None,
) -> None:
    matrices = _matrices(backend, x, weight, by_pair)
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
        backend.launch(
            BilinearFields(
                x=x, by_pair=by_pair, grad=grad, projected=projected, dlefts=dlefts, dx=dx
            )
        )
