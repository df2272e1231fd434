"""Sums without atomics.

In sum_rows, a program takes one chunk of the sorted keys. A run of equal keys is written by the
chunk in which it starts. Each later chunk that it reaches first leaves its part as a carry.
"""

from typing import Any

import triton
import triton.language as tl

from ..ops.sums import AddUp, SortedRuns, SumRows
from .common import Launch, Launches, block, load, span

WIDE_SUM = 8192  # columns, as in csrc/cuda/sums.cu


@triton.jit
def _tile(WIDTH: tl.constexpr, BLOCK_W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's chunk and columns."""
    column_blocks = tl.cdiv(WIDTH, BLOCK_W)
    chunk = (tl.program_id(0) // column_blocks).to(tl.int64)
    return chunk, span(tl.program_id(0) % column_blocks, BLOCK_W)


@triton.jit
def _chunk(
    keys: tl.tensor, n: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    at = span(chunk, CHUNK)
    key = tl.load(keys + at, at < n, other=-1)
    return at, key, key == tl.load(keys + chunk * CHUNK - 1, chunk > 0, other=-1)


@triton.jit
def own_runs(
    keys: tl.tensor, n: tl.tensor, table_rows: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The chunk's keys, a mask of those in runs that start in this chunk, and one of the starts."""
    at, key, continues = _chunk(keys, n, chunk, CHUNK)
    own = ~continues & (key >= 0) & (key < table_rows)
    return key, own, own & (tl.load(keys + at - 1, own & (at > 0), other=-1) != key)


@triton.jit
def _sorted_rows(
    values: tl.tensor,
    order: tl.tensor,
    at: tl.tensor,
    wanted: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    source = tl.load(order + at, wanted, other=0)
    return load(values + source[:, None] * STRIDE + column, wanted[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["n"])
def sum_rows_carries_kernel(
    values: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    carries: tl.tensor,
    n: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    chunk, column = _tile(WIDTH, BLOCK_W)
    at, _, continues = _chunk(keys, n, chunk, CHUNK)
    rows = _sorted_rows(values, order, at, continues & (at < n), column, WIDTH, STRIDE)
    tl.store(carries + chunk * WIDTH + column, tl.sum(rows, 0), column < WIDTH)


@triton.jit
def run_sums(
    runs: tl.tuple,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tensor:
    """`[CHUNK, BLOCK_W]`. The row at which one of the chunk's own runs starts holds its sum."""
    values, keys, order, carries, n, chunk, key, own = runs
    sums = _sorted_rows(values, order, span(chunk, CHUNK), own, column, WIDTH, STRIDE)

    # By doubling, each row becomes the sum from itself to the end of its run within the chunk.
    place = tl.arange(0, CHUNK)
    for level in tl.static_range(LOG_CHUNK):
        ahead = tl.minimum(place + (1 << level), CHUNK - 1)
        same = (place + (1 << level) < CHUNK) & (tl.gather(key, ahead, 0) == key)
        further = tl.gather(sums, tl.broadcast_to(ahead[:, None], (CHUNK, BLOCK_W)), 0)
        sums += tl.where(same[:, None], further, 0.0)

    last = (
        tl.sum(tl.where((place == CHUNK - 1) & own, key + 1, 0)) - 1
    )  # -1 if the run began earlier
    carried = tl.zeros((BLOCK_W,), tl.float32)
    later = chunk + 1
    while (last >= 0) & (tl.load(keys + later * CHUNK, later * CHUNK < n, other=-1) == last):
        chunks = later + place
        reached = tl.load(keys + chunks * CHUNK, chunks * CHUNK < n, other=-1) == last
        pointers = carries + chunks[:, None] * WIDTH + column
        carried += tl.sum(load(pointers, reached[:, None] & (column < WIDTH)), 0)
        later += CHUNK
    return sums + tl.where((key == last)[:, None], carried, 0.0)


@triton.jit(do_not_specialize=["n", "table_rows"])
def sum_rows_runs_kernel(
    values: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    carries: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    n: tl.int64,
    table_rows: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLIT: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    chunk, column = _tile(WIDTH, BLOCK_W)
    key, own, starts = own_runs(keys, n, table_rows, chunk, CHUNK)
    runs = values, keys, order, carries, n, chunk, key, own
    sums = run_sums(runs, column, WIDTH, STRIDE, CHUNK, LOG_CHUNK, BLOCK_W)
    row, written = key.to(tl.int64)[:, None], starts[:, None] & (column < WIDTH)
    tl.store(first + row * SPLIT + column, sums, written & (column < SPLIT))
    if second is not None:
        tl.store(second + row * (WIDTH - SPLIT) + column - SPLIT, sums, written & (column >= SPLIT))


def run_inputs(p: SortedRuns, widest_block: int) -> dict[str, Any]:
    n, width = p.values.shape
    return dict(
        values=p.values,
        keys=p.keys,
        order=p.order,
        carries=p.carries,
        n=n,
        WIDTH=width,
        STRIDE=p.values.stride(0),
        CHUNK=p.chunk,
        BLOCK_W=block(width, widest_block),
    )


def _in_tiles(kernel: Any, p: SortedRuns, **arguments: Any) -> Launch:
    inputs = run_inputs(p, 32)
    programs = len(p.carries) * triton.cdiv(inputs["WIDTH"], inputs["BLOCK_W"])
    return Launch(kernel, programs, **inputs, **arguments)


def sorted_runs(p: SortedRuns) -> Launches:
    yield _in_tiles(sum_rows_carries_kernel, p)


def sum_rows(p: SumRows) -> Launches:
    yield _in_tiles(
        sum_rows_runs_kernel,
        p.runs,
        first=p.first,
        second=p.second,
        table_rows=len(p.first),
        SPLIT=p.first.shape[1],
        LOG_CHUNK=p.runs.chunk.bit_length() - 1,
    )


@triton.jit
def _offer(total: tl.tensor, size: tl.tensor, column: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Stores the sums that are this total's, and counts the columns from the next total's start."""
    if total is not None:
        tl.store(total + column, sums, (column >= 0) & (column < size))
    return column - size


@triton.jit(do_not_specialize=["rows", "first_size", "second_size", "third_size", "fourth_size"])
def add_up_kernel(
    partials: tl.tensor,
    stride: tl.tensor,
    rows: tl.int64,
    width: tl.tensor,
    first: tl.tensor,
    first_size: tl.int64,
    second: tl.tensor,
    second_size: tl.int64,
    third: tl.tensor,
    third_size: tl.int64,
    fourth: tl.tensor,
    fourth_size: tl.int64,
    BLOCK_R: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    column = span(tl.program_id(0), BLOCK_W)
    running = tl.zeros((BLOCK_R, BLOCK_W), tl.float64)  # in float32, a long sum would drift
    for start in range(0, rows, BLOCK_R):
        row = start + tl.arange(0, BLOCK_R).to(tl.int64)[:, None]
        running += load(partials + row * stride + column, (row < rows) & (column < width))
    sums = tl.sum(running, 0).to(tl.float32)
    column = _offer(second, second_size, _offer(first, first_size, column, sums), sums)
    _offer(fourth, fourth_size, _offer(third, third_size, column, sums), sums)


def add_up(p: AddUp) -> Launches:
    rows, width = p.partials.shape
    totals = dict(first=p.first, second=p.second, third=p.third, fourth=p.fourth)
    # Few columns make few programs, so those take one 32-byte sector each, of many rows at once.
    block_w, tile, warps = (32, 1024, 4) if width >= WIDE_SUM else (block(width, 8), 4096, 8)
    yield Launch(
        add_up_kernel,
        triton.cdiv(width, block_w),
        partials=p.partials,
        stride=p.partials.stride(0),
        rows=rows,
        width=width,
        **totals,
        **{f"{name}_size": 0 if t is None else t.numel() for name, t in totals.items()},
        BLOCK_R=tile // block_w,
        BLOCK_W=block_w,
        num_warps=warps,
    )
