"""csrc/params/dense_layer.h says what each field holds.

What a float32 matrix on the CPU holds, and so what a product with it may leave out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.records import Backend, kernel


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
    live: int  # the columns that hold any of them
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
    """A value counts as zero where its bit in `fired` is clear. `sums` gets each column's sum, and
    `masked` the values as they were counted."""
    counts, summary = (backend.empty(values, (n,), torch.int64) for n in (values.shape[1], 4))
    operand = Operand(values=values, fired=fired, counts=counts)
    backend.launch(Census(of=operand, summary=summary, sums=sums, masked=masked))
    nonzeros, live, finite, tiny = summary.tolist()
    return Counted(operand, nonzeros, live, bool(finite), bool(tiny))


def all_finite(*tensors: Tensor | None) -> bool:
    """Zero times any other value is NaN, so only then may zeros be left out. It may also say no to
    values near the largest float."""
    return all(t is None or math.isfinite(t.sum(dtype=torch.float32).item()) for t in tensors)


def numbering_for(backend: Backend, batch: Tensor, keys: int) -> Numbering:
    """Room to number so many keys of each sample."""
    codes = backend.empty(batch, (keys, len(batch)), torch.int32)
    return Numbering(codes=codes, counts=backend.empty(codes, (keys,)))
