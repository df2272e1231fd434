"""A layer on embeddings: a block of x's columns often has few distinct rows, and a CPU multiplies
each once. Costs are counted as in skipping.py.

A layer's float32 products on a CPU. Each takes the cheapest of three routes: the library's,
one that leaves out zeros, and one that multiplies repeated rows once.

Costs are counted in the library's multiply-adds, and were fitted on AVX2.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.records import Backend
from .. import blas
from . import census
from .census import (
    Counted,
    Epilogue,
    FinishProduct,
    NumberBlocks,
    Operand,
    Repeats,
    RepeatsProduct,
    RepeatsSum,
    SkippingProduct,
    SkippingSum,
    numbering_for,
)

BLOCK, SLICE = 16, 64  # as in dense_repeats.cpp
ROWS = 8192  # at a time. A table's row is a running sum over them.
_HASHED_SAMPLE = 128  # rows that tell whether the others are worth numbering
_MOST_DISTINCT = 0.5  # of a block's rows
_PER_TERM = 4  # adding a row of the table
_PER_DISTINCT = 2 * BLOCK
_PER_HASHED_VALUE = 40  # of x, numbering it


def _numbered(backend: Backend, x: Tensor) -> Repeats:
    numbering = numbering_for(backend, x, -(-x.shape[1] // BLOCK))
    backend.launch(NumberBlocks(x=x, into=numbering))
    return Repeats(x=x, numbering=numbering, most=int(_MOST_DISTINCT * len(x)))


class Repeating(NamedTuple):
    x: Tensor
    first: Repeats  # of its parts

    def cost(self, units: int) -> float:
        rows, threads = len(self.first.x), torch.get_num_threads()
        each = sum(
            1.3 * BLOCK * rows if n > self.first.most else _PER_TERM * rows + _PER_DISTINCT * n
            for n in self.first.numbering.counts.tolist()
        )
        padded = -(-units // (SLICE * threads)) * SLICE * threads  # as if no thread were idle
        return each * padded * len(self.x) / rows + _PER_HASHED_VALUE * self.x.numel()

    def _parts(self, backend: Backend) -> Iterator[tuple[slice, Repeats]]:
        size = len(self.first.x)
        for start in range(0, len(self.x), size):
            rows = slice(start, start + size)
            yield rows, _numbered(backend, self.x[rows]) if start else self.first

    def multiply(self, backend: Backend, weight: Tensor, then: Epilogue) -> None:
        for rows, part in self._parts(backend):
            fired = None if then.fired is None else then.fired[rows]
            own = Epilogue(bias=then.bias, out=then.out[rows], fired=fired)
            backend.launch(RepeatsProduct(of=part, weight=weight, then=own))

    def sum_over_batch(self, backend: Backend, grad: Operand, out: Tensor) -> None:
        out.zero_()
        for rows, part in self._parts(backend):
            fired = None if grad.fired is None else grad.fired[rows]
            own = Operand(values=grad.values[rows], fired=fired, counts=grad.counts)
            backend.launch(RepeatsSum(of=part, grad=own, out=out))


def find_repeats(backend: Backend, x: Tensor, units: int) -> Repeating | None:
    """None if few rows repeat, or if the layer is too narrow to repay finding them."""
    if units < 2 * _PER_HASHED_VALUE:
        return None
    size = -(-len(x) // -(-len(x) // ROWS))
    if size >= 2 * _HASHED_SAMPLE:
        counts = _numbered(backend, x[:_HASHED_SAMPLE]).numbering.counts.tolist()
        if sum(counts) > 0.97 * _HASHED_SAMPLE * len(counts):
            return None
    return Repeating(x, _numbered(backend, x[:size]))


SMALLEST = 10**8  # multiply-adds. Under this, looking for zeros costs more than it can save.
_FEWEST_ROWS, NARROWEST = 256, 96
_SAMPLE = 32  # rows that tell whether the others are worth counting
_PER_NONZERO = 1.1
_PER_LIVE = 0.15  # any value in a column that is not all zeros
_PER_WEIGHT = 48  # laying it out
_PER_VALUE = 16  # of an operand, gathering it


def is_large(rows: int, weight: Tensor) -> bool:
    return rows >= _FEWEST_ROWS and rows * weight.numel() >= SMALLEST


def _cost(a: Counted, columns: int, rows: int) -> float:
    """Of leaving out the zeros of so many rows like a's, with so many columns on the other side."""
    counted, width = a.operand.values.shape
    each = _PER_NONZERO * a.nonzeros / counted + _PER_LIVE * a.live
    return (each * rows + _PER_WEIGHT * a.live) * columns + _PER_VALUE * rows * (width + columns)


def _library_cost(x: Tensor, weight: Tensor, *operands: Counted) -> float:
    """The library would take its time over subnormal results, which our kernels flush."""
    return math.inf if any(operand.tiny for operand in operands) else len(x) * weight.numel()


def forward(backend: Backend, x: Tensor, weight: Tensor, then: Epilogue, rectified: bool) -> None:
    if is_large(len(x), weight):
        sample = census.count(backend, x[:: max(1, len(x) // _SAMPLE)])
        by_zeros, library = _cost(sample, len(weight), len(x)), _library_cost(x, weight, sample)
        repeating = None if rectified else find_repeats(backend, x, len(weight))
        if repeating and repeating.cost(len(weight)) < min(by_zeros, library):
            return repeating.multiply(backend, weight, then)
        if by_zeros < library and census.all_finite(weight):
            a = census.count(backend, x).operand
            record = SkippingProduct(a=a, b=weight, transposed=True, wanted=None, then=then)
            return backend.launch(record)
    blas.write_rows(x, weight.t(), then.out)
    if then.bias is not None or then.fired is not None:
        backend.launch(FinishProduct(product=then.out, then=then))


def _write_dx(
    backend: Backend, x: Counted, weight: Tensor, dh: Counted, dx: Tensor, rectified: bool
) -> bool:
    """Unless the library is faster."""
    wanted, columns = (x.operand.counts, x.live) if rectified else (None, dx.shape[1])
    if _cost(dh, columns, len(dx)) >= _library_cost(dx, weight, dh) or not census.all_finite(
        weight
    ):
        return False
    then = Epilogue(bias=None, out=dx, fired=None)
    backend.launch(
        SkippingProduct(a=dh.operand, b=weight, transposed=False, wanted=wanted, then=then)
    )
    return True


def _write_dweight(
    backend: Backend, x: Counted, dh: Counted, dweight: Tensor, rectified: bool
) -> bool:
    """Likewise."""
    values = x.operand.values
    by_dh, by_x = _cost(dh, x.live, len(values)), _cost(x, dh.live, len(values))
    best = min(by_dh, by_x, _library_cost(values, dweight, x, dh))
    repeating = None if rectified else find_repeats(backend, values, dh.live)
    if repeating and repeating.cost(dh.live) < best:
        repeating.sum_over_batch(backend, dh.operand, dweight)
    elif by_dh == best:
        backend.launch(SkippingSum(a=dh.operand, b=x.operand, out=dweight))
    elif by_x == best:
        turned = backend.empty(dweight.t())
        backend.launch(SkippingSum(a=x.operand, b=dh.operand, out=turned))
        dweight.copy_(turned.t())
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
    rectified: bool,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    """With `rectified`, nothing reads dx where x is zero."""
    dh = census.count(backend, grad, fired, sums=dbias)
    if is_large(len(x), weight) and dh.finite:
        inputs = census.count(backend, x)
        if dx is not None and _write_dx(backend, inputs, weight, dh, dx, rectified):
            dx = None
        if dweight is not None and inputs.finite:
            dweight = None if _write_dweight(backend, inputs, dh, dweight, rectified) else dweight
    if fired is not None and (dx is not None or dweight is not None):
        census.count(backend, grad, fired, masked=(grad := backend.empty(grad)))
    if dx is not None:
        blas.write_rows(grad, weight, dx)
    if dweight is not None:
        blas.sum_over_batch(backend, dweight, grad, x)
