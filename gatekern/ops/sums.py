"""The sums that end a GPU pass.

Blocks cannot see each other's sums, so a kernel leaves partial sums in float32 and a second step
adds them in a fixed order. Nothing uses atomics: a hot row costs no more than a cold one, and every
result repeats bit for bit. No step waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.records import Backend, kernel


@kernel("gpu")
class AddUp(NamedTuple):
    """The sums of the columns of `partials` fill each present total in turn."""

    partials: Tensor
    first: Tensor | None
    second: Tensor | None = None
    third: Tensor | None = None
    fourth: Tensor | None = None


@kernel("gpu")
class SortedRuns(NamedTuple):
    """Fills `carries`: for each chunk of keys, its part of a run that began in an earlier one.

    `keys` is sorted, a run is a stretch of equal keys, and `keys[i]` belongs to `values[order[i]]`.
    """

    values: Tensor
    keys: Tensor
    order: Tensor
    chunk: int
    carries: Tensor


@kernel("gpu")
class SumRows(NamedTuple):
    """Row `key` of the two tables, side by side, gets the sum of the values with that key.

    A key outside the tables is skipped, and a row that has no key is left alone.
    """

    runs: SortedRuns
    first: Tensor
    second: Tensor | None


SORTED_CHUNK = 64  # sorted rows that one block of sum_rows adds up
MAX_BLOCKS = 1024  # of a kernel that leaves partial sums: about 8 for each multiprocessor
MAX_PARTIALS = 1 << 24  # elements


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_blocks(work: int, work_each: int, partials_each: int) -> int:
    """How many blocks share `work`, if each takes `work_each` and leaves `partials_each` sums."""
    most = min(MAX_BLOCKS, MAX_PARTIALS // max(partials_each, 1))
    return max(1, min(ceil_div(work, work_each), most))


def side_by_side(
    backend: Backend, like: Tensor, rows: int, widths: Sequence[int]
) -> tuple[Tensor, list[Tensor | None]]:
    """float32 rows that start at multiples of 16 bytes, and their columns split by `widths`."""
    total = sum(widths)
    whole = backend.empty(like, (rows, 4 * ceil_div(total, 4)), torch.float32)[:, :total]
    return whole, [part if part.shape[1] else None for part in whole.split(list(widths), 1)]


def key_type(rows: int) -> torch.dtype:
    """The dtype of keys below `rows`. int32 takes half as many radix passes to sort."""
    return torch.int32 if rows < 2**31 else torch.int64


def _sort(keys: Tensor, ordered: Tensor, order: Tensor) -> None:
    torch.sort(keys, stable=True, out=(ordered, order))


def sort_runs(backend: Backend, values: Tensor, keys: Tensor, chunk: int) -> SortedRuns:
    """Sorts the keys and fills the carries, so that a kernel can sum each key's values."""
    ordered, order = backend.empty(keys), backend.empty(keys, dtype=torch.int64)
    backend.call(_sort, keys, ordered, order)
    carries = backend.empty(values, (ceil_div(len(values), chunk), values.shape[1]), torch.float32)
    runs = SortedRuns(values=values, keys=ordered, order=order, chunk=chunk, carries=carries)
    backend.launch(runs)
    return runs


def sum_rows(backend: Backend, values: Tensor, keys: Tensor, tables: Sequence[Tensor]) -> None:
    """Row i of the one or two tables, side by side, becomes the sum of the values with key i."""
    runs = sort_runs(backend, values, keys, SORTED_CHUNK)
    for table in tables:
        backend.call(Tensor.zero_, table)
    second = tables[1] if len(tables) > 1 else None
    backend.launch(SumRows(runs=runs, first=tables[0], second=second))
