"""What a float32 matrix on the CPU holds, and so what a product with it may leave out.

The records are those of dense_layer's CPU kernels. csrc/params/dense_layer.h describes each field.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import checks
from ...runtime.records import Allocator, Backend, kernel


class Operand(NamedTuple):
    values: Tensor
    fired: Tensor | None
    counts: Tensor


@kernel("cpu")
class Census(NamedTuple):
    of: Operand
    summary: Tensor
    sums: Tensor | None
    masked: Tensor | None


class Epilogue(NamedTuple):
    bias: Tensor | None
    out: Tensor
    fired: Tensor | None


@kernel("cpu")
class FinishProduct(NamedTuple):
    product: Tensor
    then: Epilogue


@kernel("cpu")
class SkippingProduct(NamedTuple):
    a: Operand
    b: Tensor
    transposed: bool
    wanted: Tensor | None
    then: Epilogue


@kernel("cpu")
class SkippingSum(NamedTuple):
    a: Operand
    b: Operand
    transposed: bool
    out: Tensor


class Numbering(NamedTuple):
    codes: Tensor
    counts: Tensor


@kernel("cpu")
class NumberBlocks(NamedTuple):
    x: Tensor
    into: Numbering


class Repeats(NamedTuple):
    x: Tensor
    numbering: Numbering
    most: int


@kernel("cpu")
class RepeatsProduct(NamedTuple):
    of: Repeats
    weight: Tensor
    then: Epilogue


@kernel("cpu")
class RepeatsSum(NamedTuple):
    of: Repeats
    grad: Operand
    out: Tensor


class Counted(NamedTuple):
    operand: Operand
    nonzeros: int
    live: int  # how many columns are not all zeros
    finite: bool
    tiny: bool  # some values are so small that their products may be subnormal


def count(
    backend: Backend,
    values: Tensor,
    fired: Tensor | None = None,
    *,
    sums: Tensor | None = None,
    masked: Tensor | None = None,
) -> Counted:
    """Counts the non-zero values of a matrix, in one pass over it.

    A value also counts as zero where its bit in `fired` is clear. If they are given, `sums` is
    filled with each column's sum, and `masked` with the values as they were counted.
    """
    counts, summary = (backend.empty(values, (n,), torch.int64) for n in (values.shape[1], 4))
    operand = Operand(values=values, fired=fired, counts=counts)
    backend.launch(Census(of=operand, summary=summary, sums=sums, masked=masked))
    nonzeros, live, finite, tiny = summary.tolist()
    return Counted(operand, nonzeros, live, bool(finite), bool(tiny))


def all_finite(*tensors: Tensor | None) -> bool:
    """Whether zeros may be left out of a product with these tensors, as `0 * inf` must give NaN.

    It tests their sums, so it may also say no to finite values near the largest float.
    """
    return all(t is None or math.isfinite(t.sum(dtype=torch.float32).item()) for t in tensors)


# A batch is numbered and multiplied in parts of at most so many samples. The gradients of a part
# stay in the cache, and a running sum over it is short enough not to drift.
ROWS = 8192


def empty_numbering(empty: Allocator, batch: Tensor, keys: int) -> Numbering:
    """Room to number so many keys of each sample: `codes [keys, B]` and `counts [parts, keys]`."""
    codes = empty(batch, (keys, batch.shape[0]), torch.int32)
    return Numbering(codes=codes, counts=empty(codes, ((batch.shape[0] + ROWS - 1) // ROWS, keys)))


def parts_of(batch: Numbering) -> Iterator[tuple[slice, Numbering]]:
    """Each part's samples, and its own numbering, which is what a kernel takes."""
    size = -(-batch.codes.shape[1] // len(batch.counts))
    for i, counts in enumerate(batch.counts):
        rows = slice(i * size, (i + 1) * size)
        yield rows, Numbering(codes=batch.codes[:, rows], counts=counts)


def check_numbering(codes: Tensor, counts: Tensor | None, x: Tensor, keys: int) -> None:
    checks.tensor("codes", codes, [torch.int32], x)
    checks.shape("codes", codes, "[keys, B]", keys, x.shape[0])
    checks.tensor("counts", counts, [torch.int32], x)
    assert counts is not None
    checks.shape("counts", counts, "[parts, keys]", (x.shape[0] + ROWS - 1) // ROWS, keys)
