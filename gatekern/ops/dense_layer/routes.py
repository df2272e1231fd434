"""A dense layer's products on a CPU, in float32 or bfloat16.

Each pass is one kernel, which leaves out zeros or repeats where that is cheapest, and leaves the
other products to BLAS. csrc/cpu/dense_layer.cpp makes that choice, and csrc/params/dense_layer.h
describes each field of the records.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.records import Backend, kernel
from .. import blas
from . import census
from .census import Numbering

SMALLEST = 10**8  # multiply-adds. In a smaller product, looking for zeros costs more than it saves.
# A layer with one output gains sooner: it looks for no zeros, and BLAS would use only one thread.
_SMALLEST_OF_ONE_UNIT = 1 << 18
_FEWEST_ROWS, NARROWEST = 256, 96
BLOCK = 16  # columns of x whose rows are compared together, as in dense_routes.h

# The routine for each bit of `DenseFactors.ran`. The first three write forward's result or dx, and
# the next three dweight.
ROUTINES = (
    *("SkippingProduct", "RepeatsProduct", "OneUnitProduct"),
    *("SkippingSum", "RepeatsSum", "OneUnitSum", "NumberBlocks"),
)
_WROTE_PRODUCT, _WROTE_SUM = 0b111, 0b111000


class Epilogue(NamedTuple):
    bias: Tensor | None
    out: Tensor
    fired: Tensor | None


@kernel("cpu")
class FinishProduct(NamedTuple):
    then: Epilogue


class RouteFactors(NamedTuple):
    blas: float
    zeros: float = 1.0
    repeats: float = 1.0


class DenseFactors(NamedTuple):
    x: Tensor
    weight: Tensor
    rectified: bool
    numbering: Numbering
    part_rows: int
    factors: RouteFactors
    ran: Tensor


@kernel("cpu")
class DenseProduct(NamedTuple):
    call: DenseFactors
    then: Epilogue


@kernel("cpu")
class DenseGradients(NamedTuple):
    call: DenseFactors
    grad: Tensor
    fired: Tensor | None
    dx: Tensor | None
    dweight: Tensor | None
    dbias: Tensor | None


def is_large(rows: int, weight: Tensor) -> bool:
    smallest = _SMALLEST_OF_ONE_UNIT if weight.shape[0] == 1 else SMALLEST
    return rows >= _FEWEST_ROWS and rows * weight.numel() >= smallest


def _route_factors(dtype: torch.dtype) -> RouteFactors:
    return RouteFactors(blas=blas.cost_in(dtype))


def factors(x: Tensor, weight: Tensor, rectified: bool, numbering: Numbering) -> DenseFactors:
    """`numbering` holds None twice if the caller has not numbered x's blocks."""
    return DenseFactors(
        x=x,
        weight=weight,
        rectified=rectified,
        numbering=numbering,
        part_rows=census.ROWS,
        factors=_route_factors(x.dtype),
        ran=x.new_empty(1, dtype=torch.int32),
    )


def routines(record: tuple[object, ...]) -> list[str]:
    """What ran inside a kernel that has just been launched, for profiles and tests."""
    ran = int(record[0].ran) if isinstance(record[0], DenseFactors) else 0
    return [name for bit, name in enumerate(ROUTINES) if ran >> bit & 1]


def forward(backend: Backend, c: DenseFactors, then: Epilogue) -> None:
    if is_large(c.x.shape[0], c.weight):
        backend.launch(DenseProduct(call=c, then=then))
        if c.ran.tolist()[0] & _WROTE_PRODUCT:
            return
    if c.x.dtype == torch.float32:
        blas.write_rows(c.x, c.weight.t(), then.out)
    else:  # BLAS adds the bias before it rounds
        blas.linear(then.out, c.x, c.weight, None if then.bias is None else then.bias.to(c.x.dtype))
        then = then._replace(bias=None)
    if then.bias is not None or then.fired is not None:
        backend.launch(FinishProduct(then=then))


def backward(backend: Backend, p: DenseGradients) -> None:
    """Writes the gradients that are not None."""
    c, grad, ran, dbias = p.call, p.grad, 0, p.dbias
    if is_large(c.x.shape[0], c.weight):
        backend.launch(p)
        ran, dbias = c.ran.tolist()[0], None
    dx, dweight = None if ran & _WROTE_PRODUCT else p.dx, None if ran & _WROTE_SUM else p.dweight
    masks = p.fired is not None and (dx is not None or dweight is not None)
    if masks or dbias is not None:
        grad = backend.empty(grad) if masks else grad
        census.count(backend, p.grad, p.fired, sums=dbias, masked=grad if masks else None)
    if dx is not None:
        blas.write_rows(grad, c.weight, dx)
    if dweight is not None:
        blas.sum_over_batch(backend, dweight, grad, c.x)
