"""What a CPU's tensors hold, and so what a product with them may leave out.

csrc/params/dense_layer.h describes each field of the records.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import checks
from ...runtime.records import Allocator, Backend, kernel
from ..sums import ceil_div


class Operand(NamedTuple):
    values: Tensor
    fired: Tensor | None
    counts: Tensor


@kernel("cpu")
class Census(NamedTuple):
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


class Numbering(NamedTuple):
    codes: Tensor
    counts: Tensor


def count(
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
    backend.launch(Census(of=operand, sums=sums, masked=masked))
    return counts


def all_finite(backend: Backend, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None = None) -> bool:
    """Whether zeros may be left out of a product with these tensors, as `0 * inf` must give NaN."""
    found = backend.empty(a, (1,), torch.int32)
    backend.launch(AllFinite(first=a, second=b, third=c, fourth=d, found=found))
    return bool(found)


# A batch is numbered and multiplied in parts of at most so many samples. The gradients of a part
# stay in the cache, and a running sum over it is short enough not to drift.
ROWS = 8192


def empty_numbering(empty: Allocator, batch: Tensor, keys: int) -> Numbering:
    """Room to number so many keys of each sample: `codes [keys, B]` and `counts [parts, keys]`."""
    codes = empty(batch, (keys, batch.shape[0]), torch.int32)
    return Numbering(codes=codes, counts=empty(codes, ((batch.shape[0] + ROWS - 1) // ROWS, keys)))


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
    checks.shape("counts", counts, "[parts, keys]", (x.shape[0] + ROWS - 1) // ROWS, keys)
