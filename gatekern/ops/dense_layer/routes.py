"""A dense layer's products on a CPU, in float32 or bfloat16.

Each pass is one kernel, which leaves out zeros or repeats where that is cheapest, and leaves the
other products to BLAS. csrc/cpu/dense_layer.cpp makes that choice, and csrc/params/dense_layer.h
describes each field of the records. FiBiNET's pair layers leave out work too, and use the same
counts of non-zero values and the same numbering of repeats.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import checks
from ...runtime.records import Allocator, Backend, kernel
from .. import blas
from ..sums import ceil_div

SMALLEST = 10**8  # multiply-adds. In a smaller product, looking for zeros costs more than it saves.
# A layer with one output gains sooner: it looks for no zeros, and BLAS would use only one thread.
_SMALLEST_OF_ONE_UNIT = 1 << 18
FEWEST_ROWS, NARROWEST = 256, 96
BLOCK = 16  # columns of x whose rows are compared together, as in dense_routes.h

# The routine for each bit of `DenseFactors.ran`. The first three write forward's result or dx, and
# the next three dweight.
ROUTINES = (
    *("SkippingProduct", "RepeatsProduct", "OneUnitProduct"),
    *("SkippingSum", "RepeatsSum", "OneUnitSum", "NumberBlocks"),
)
_WROTE_PRODUCT, _WROTE_SUM = 0b111, 0b111000


class Operand(NamedTuple):
    values: Tensor
    fired: Tensor | None
    counts: Tensor


@kernel("cpu")
class CountNonzeros(NamedTuple):
    of: Operand
    sums: Tensor | None
    masked: Tensor | None


@kernel("cpu")
class AllFinite(NamedTuple):
    first: Tensor
    second: Tensor
    third: Tensor
    fourth: Tensor | None
    found: Tensor


def count_nonzeros(
    backend: Backend,
    values: Tensor,
    fired: Tensor | None = None,
    *,
    sums: Tensor | None = None,
    masked: Tensor | None = None,
) -> Tensor:
    """The number of non-zero values in each column of a float32 or bfloat16 matrix.

    A value also counts as zero where its bit in `fired` is clear. If they are given, `sums` is
    filled with each column's sum, and `masked` with the values as they were counted.
    """
    counts = backend.empty(values, (values.shape[1],), torch.int64)
    operand = Operand(values=values, fired=fired, counts=counts)
    backend.launch(CountNonzeros(of=operand, sums=sums, masked=masked))
    return counts


def all_finite(backend: Backend, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None = None) -> bool:
    """Whether zeros may be left out of a product with these tensors, as `0 * inf` must give NaN."""
    found = backend.empty(a, (1,), torch.int32)
    backend.launch(AllFinite(first=a, second=b, third=c, fourth=d, found=found))
    return bool(found)


# A batch is numbered and multiplied in parts of at most so many samples. The gradients of a part
# stay in the cache, and a running sum over it is short enough not to drift.
ROWS = 8192


class Numbering(NamedTuple):
    """Which samples have the same value of a key, such as a field's id or a pair of ids.

    `codes` numbers each key's distinct values from 0, and `counts` says how many there are. For
    the ids 7, 3, 7 of one field, the first and the last sample have one code, and the count is 2.
    """

    codes: Tensor
    counts: Tensor


def empty_numbering(empty: Allocator, batch: Tensor, keys: int) -> Numbering:
    """Room to number so many keys of each sample: `codes [keys, B]` and `counts [parts, keys]`."""
    codes = empty(batch, (keys, batch.shape[0]), torch.int32)
    return Numbering(codes=codes, counts=empty(codes, (ceil_div(batch.shape[0], ROWS), keys)))


def parts_of(batch: Numbering) -> Iterator[tuple[slice, Numbering]]:
    """Each part's samples, and its own numbering, which is what a kernel takes."""
    size = ceil_div(batch.codes.shape[1], len(batch.counts))
    for i, counts in enumerate(batch.counts):
        rows = slice(i * size, (i + 1) * size)
        yield rows, Numbering(codes=batch.codes[:, rows], counts=counts)


def check_numbering(codes: Tensor, counts: Tensor | None, x: Tensor, keys: int) -> None:
    checks.tensor("codes", codes, [torch.int32], x)
    checks.shape("codes", codes, "[keys, B]", keys, x.shape[0])
    checks.tensor("counts", counts, [torch.int32], x)
    assert counts is not None
    checks.shape("counts", counts, "[parts, keys]", ceil_div(x.shape[0], ROWS), keys)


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
    return rows >= FEWEST_ROWS and rows * weight.numel() >= smallest


def _route_factors(dtype: torch.dtype) -> RouteFactors:
    return RouteFactors(blas=blas.cost_in(dtype))


def factors(x: Tensor, weight: Tensor, rectified: bool, numbering: Numbering) -> DenseFactors:
    """`numbering` holds None twice if the caller has not numbered x's blocks."""
    return DenseFactors(
        x=x,
        weight=weight,
        rectified=rectified,
        numbering=numbering,
        part_rows=ROWS,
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
        count_nonzeros(backend, p.grad, p.fired, sums=dbias, masked=grad if masks else None)
    if dx is not None:
        blas.write_rows(grad, c.weight, dx)
    if dweight is not None:
        blas.sum_over_batch(backend, dweight, grad, c.x)
