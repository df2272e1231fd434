"""table[key] = the sum of the rows of `values` with that key, without atomics.

The keys come sorted, and a program takes one chunk of them. A run of equal keys is written by the
chunk in which it starts. Each later chunk that it reaches first leaves its part as a carry.
"""

import triton
import triton.language as tl
from torch import Tensor

from .common import block, ceil_div, load, span


@triton.jit
def _chunk(
    keys: tl.tensor, n: tl.tensor, width: tl.tensor, CHUNK: tl.constexpr, BLOCK_W: tl.constexpr
) -> tuple[tl.tensor, ...]:
    column_blocks = tl.cdiv(width, BLOCK_W)
    chunk = (tl.program_id(0) // column_blocks).to(tl.int64)
    at = span(chunk, CHUNK)
    key = tl.load(keys + at, at < n, other=-1)
    before = tl.load(keys + chunk * CHUNK - 1, chunk > 0, other=-1)
    return chunk, at, key, key == before, span(tl.program_id(0) % column_blocks, BLOCK_W)


@triton.jit
def _sorted_rows(
    values: tl.tensor,
    order: tl.tensor,
    at: tl.tensor,
    wanted: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    source = tl.load(order + at, wanted, other=0)
    return load(values + source[:, None] * width + column, wanted[:, None] & (column < width))


@triton.jit(do_not_specialize=["n"])
def _carries(
    values: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    carries: tl.tensor,
    n: tl.int64,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    chunk, at, _, continues, column = _chunk(keys, n, width, CHUNK, BLOCK_W)
    rows = _sorted_rows(values, order, at, continues & (at < n), column, width)
    tl.store(carries + chunk * width + column, tl.sum(rows, 0), column < width)


@triton.jit(do_not_specialize=["n", "table_rows"])
def _runs(
    values: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    carries: tl.tensor,
    table: tl.tensor,
    n: tl.int64,
    table_rows: tl.int64,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    chunk, at, key, continues, column = _chunk(keys, n, width, CHUNK, BLOCK_W)
    own = ~continues & (key >= 0) & (key < table_rows)
    sums = _sorted_rows(values, order, at, own, column, width)

    # By doubling, each row becomes the sum from itself to the end of its run within the chunk.
    place = tl.arange(0, CHUNK)
    for level in tl.static_range(LOG_CHUNK):
        ahead = tl.minimum(place + (1 << level), CHUNK - 1)
        same = (place + (1 << level) < CHUNK) & (tl.gather(key, ahead, 0) == key)
        further = tl.gather(sums, tl.broadcast_to(ahead[:, None], (CHUNK, BLOCK_W)), 0)
        sums += tl.where(same[:, None], further, 0.0)

    last = tl.sum(tl.where((place == CHUNK - 1) & own, key + 1, 0)) - 1  # -1 if it is not ours
    carried = tl.zeros((BLOCK_W,), tl.float32)
    later = chunk + 1
    while (last >= 0) & (tl.load(keys + later * CHUNK, later * CHUNK < n, other=-1) == last):
        chunks = later + place
        reached = tl.load(keys + chunks * CHUNK, chunks * CHUNK < n, other=-1) == last
        pointers = carries + chunks[:, None] * width + column
        carried += tl.sum(load(pointers, reached[:, None] & (column < width)), 0)
        later += CHUNK
    sums += tl.where((key == last)[:, None], carried, 0.0)

    starts = own & (tl.load(keys + at - 1, own & (at > 0), other=-1) != key)
    tl.store(
        table + key.to(tl.int64)[:, None] * width + column, sums, starts[:, None] & (column < width)
    )


def sum_rows(
    values: Tensor, keys: Tensor, order: Tensor, chunk: int, carries: Tensor, table: Tensor
) -> None:
    n, width = values.shape
    block_w = block(width, 32)
    grid = (len(carries) * ceil_div(width, block_w),)
    _carries[grid](values, keys, order, carries, n, width, chunk, block_w)
    _runs[grid](
        values,
        keys,
        order,
        carries,
        table,
        n,
        len(table),
        width,
        chunk,
        chunk.bit_length() - 1,
        block_w,
    )
