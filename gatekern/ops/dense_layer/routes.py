"""A dense layer's float32 products on a CPU. Each takes the cheapest of three routes.

- BLAS multiplies everything.
- The skipping kernels leave out the zeros that a ReLU made, in x or in the gradient.
- The repeats' kernels serve a layer on embeddings, where a block of x's columns has few distinct
  rows in a batch. They multiply each distinct row once, and a sample adds up its products.

The unit of cost is one multiply-add of BLAS. The constants were fitted on AVX2. Every route divides
among the threads, so the choice does not depend on their number.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ...runtime.records import Backend
from .. import blas
from . import census
from .census import (
    Counted,
    Epilogue,
    FinishProduct,
    NumberBlocks,
    Numbering,
    Operand,
    Repeats,
    RepeatsProduct,
    RepeatsSum,
    SkippingProduct,
    SkippingSum,
)

SMALLEST = 10**8  # multiply-adds. In a smaller product, looking for zeros costs more than it saves.
_FEWEST_ROWS, NARROWEST = 256, 96

_SAMPLE = 32  # The zeros of so many rows show whether counting all of them is worthwhile.
_PER_NONZERO = 1.1  # multiplying one non-zero value into one column of the result
_PER_LIVE = 0.15  # passing over one value of a column that is not all zeros
_PER_WEIGHT = 48  # laying out one weight for the kernel
_PER_VALUE = 16  # gathering one value of an operand

BLOCK, SLICE = 16, 64  # columns of x and units of the layer, as in dense_repeats.cpp
_HASHED_SAMPLE = 128  # The repeats of so many rows show whether numbering all is worthwhile.
_MOST_DISTINCT = 0.5  # A block with a larger share of distinct rows is multiplied for each sample.
_PER_TERM = 4  # adding a distinct row's product to a sample
_PER_DISTINCT = 2 * BLOCK  # making that product
_PER_HASHED_VALUE = 40  # hashing one value of x


def _hashed(backend: Backend, x: Tensor) -> Numbering:
    """Numbers each block's distinct rows by their values."""
    numbering = census.empty_numbering(backend.empty, x, -(-x.shape[1] // BLOCK))
    for rows, part in census.parts_of(numbering):
        backend.launch(NumberBlocks(x=x[rows], into=part))
    return numbering


class Repeating(NamedTuple):
    """x, with the distinct rows of each of its blocks numbered."""

    x: Tensor
    numbering: Numbering

    def _parts(self) -> Iterator[tuple[slice, Repeats]]:
        for rows, part in census.parts_of(self.numbering):
            most = int(_MOST_DISTINCT * part.codes.shape[1])
            yield rows, Repeats(x=self.x[rows], numbering=part, most=most)

    def cost(self, units: int) -> float:
        """Of a product with so many units, judged by the batch's first part."""
        first = next(self._parts())[1]
        rows = len(first.x)
        each = sum(
            1.3 * BLOCK * rows if n > first.most else _PER_TERM * rows + _PER_DISTINCT * n
            for n in first.numbering.counts.tolist()
        )
        padded = -(-units // SLICE) * SLICE
        return each * padded * len(self.x) / rows + _PER_HASHED_VALUE * self.x.numel()

    def multiply(self, backend: Backend, weight: Tensor, then: Epilogue) -> None:
        for rows, part in self._parts():
            fired = None if then.fired is None else then.fired[rows]
            own = Epilogue(bias=then.bias, out=then.out[rows], fired=fired)
            backend.launch(RepeatsProduct(of=part, weight=weight, then=own))

    def sum_over_batch(self, backend: Backend, grad: Operand, out: Tensor) -> None:
        out.zero_()
        for rows, part in self._parts():
            fired = None if grad.fired is None else grad.fired[rows]
            own = Operand(values=grad.values[rows], fired=fired, counts=grad.counts)
            backend.launch(RepeatsSum(of=part, grad=own, out=out))


class Known(NamedTuple):
    """What the caller knows of x."""

    rectified: bool  # It comes from a ReLU, so no rows repeat, and dx is not read where it is zero.
    numbering: Numbering | None  # of its blocks, from the ids that it was looked up by


def _repeats(backend: Backend, x: Tensor, units: int, known: Known) -> Repeating | None:
    """None if few rows repeat, or if the layer is too narrow to repay finding them."""
    if known.rectified or units < 2 * _PER_HASHED_VALUE:
        return None
    if known.numbering is not None:
        return Repeating(x, known.numbering)
    if len(x) >= 2 * _HASHED_SAMPLE:
        counts = _hashed(backend, x[:_HASHED_SAMPLE]).counts.flatten().tolist()
        if sum(counts) > 0.97 * _HASHED_SAMPLE * len(counts):
            return None
    return Repeating(x, _hashed(backend, x))


def is_large(rows: int, weight: Tensor) -> bool:
    return rows >= _FEWEST_ROWS and rows * weight.numel() >= SMALLEST


def _cost(a: Counted, columns: int, rows: int) -> float:
    """The skipping kernels' cost, for `rows` rows as sparse as a's and a result of `columns`."""
    counted, width = a.operand.values.shape
    each = _PER_NONZERO * a.nonzeros / counted + _PER_LIVE * a.live
    return (each * rows + _PER_WEIGHT * a.live) * columns + _PER_VALUE * rows * (width + columns)


def _blas_cost(x: Tensor, weight: Tensor, *operands: Counted) -> float:
    """BLAS is ruled out if results may be subnormal: those are slow, and our kernels flush them."""
    return math.inf if any(operand.tiny for operand in operands) else len(x) * weight.numel()


def forward(backend: Backend, x: Tensor, weight: Tensor, then: Epilogue, known: Known) -> None:
    if is_large(len(x), weight):
        sample = census.count(backend, x[:: max(1, len(x) // _SAMPLE)])
        by_zeros, by_blas = _cost(sample, len(weight), len(x)), _blas_cost(x, weight, sample)
        repeating = _repeats(backend, x, len(weight), known)
        if repeating and repeating.cost(len(weight)) < min(by_zeros, by_blas):
            return repeating.multiply(backend, weight, then)
        if by_zeros < by_blas and census.all_finite(weight):
            a = census.count(backend, x).operand
            record = SkippingProduct(a=a, b=weight, transposed=True, wanted=None, then=then)
            return backend.launch(record)
    blas.write_rows(x, weight.t(), then.out)
    if then.bias is not None or then.fired is not None:
        backend.launch(FinishProduct(product=then.out, then=then))


def _write_dx(
    backend: Backend, x: Counted, weight: Tensor, dh: Counted, dx: Tensor, rectified: bool
) -> bool:
    """Writes dx with the zeros of dh left out. Returns False if BLAS would be faster."""
    wanted, columns = (x.operand.counts, x.live) if rectified else (None, dx.shape[1])
    if _cost(dh, columns, len(dx)) >= _blas_cost(dx, weight, dh) or not census.all_finite(weight):
        return False
    then = Epilogue(bias=None, out=dx, fired=None)
    backend.launch(
        SkippingProduct(a=dh.operand, b=weight, transposed=False, wanted=wanted, then=then)
    )
    return True


def _write_dweight(
    backend: Backend, x: Counted, dh: Counted, dweight: Tensor, known: Known
) -> bool:
    """Writes dweight by the cheapest route that skips work. Returns False if BLAS is faster."""
    values = x.operand.values
    by_dh, by_x = _cost(dh, x.live, len(values)), _cost(x, dh.live, len(values))
    best = min(by_dh, by_x, _blas_cost(values, dweight, x, dh))
    repeating = _repeats(backend, values, dh.live, known)
    if repeating and repeating.cost(dh.live) < best:
        repeating.sum_over_batch(backend, dh.operand, dweight)
    elif by_dh == best:
        backend.launch(SkippingSum(a=dh.operand, b=x.operand, transposed=False, out=dweight))
    elif by_x == best:
        backend.launch(SkippingSum(a=x.operand, b=dh.operand, transposed=True, out=dweight))
    else:
        return False
    return True


def backward(
    backend: Backend,
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
    *,
    fired: Tensor | None,
    known: Known,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    """Writes the gradients that are not None. `fired` has the slopes of the layer's own ReLU."""
    dh = census.count(backend, grad, fired, sums=dbias)
    if is_large(len(x), weight) and dh.finite:
        inputs = census.count(backend, x)
        if dx is not None and _write_dx(backend, inputs, weight, dh, dx, known.rectified):
            dx = None
        if dweight is not None and inputs.finite:
            dweight = None if _write_dweight(backend, inputs, dh, dweight, known) else dweight
    if fired is not None and (dx is not None or dweight is not None):
        census.count(backend, grad, fired, masked=(grad := backend.empty(grad)))
    if dx is not None:
        blas.write_rows(grad, weight, dx)
    if dweight is not None:
        blas.sum_over_batch(backend, dweight, grad, x)
