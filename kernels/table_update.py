"""The table optimizers. A program takes one chunk of the sorted keys, sums the runs that start in
it, and updates their rows. Rows wider than a block are summed twice: first for their squares."""

from typing import Any

import triton
import triton.language as tl

from ..ops.sums import SortedRuns
from ..ops.table_update import WIDEST_BLOCK, RowGradientSquares, TableKeys, TableUpdateInRuns
from .common import KEEP_ASSERTS, Launch, Launches, load, load_or, span
from .rounding import rounded
from .sums import own_runs, run_inputs, run_sums


@triton.jit(do_not_specialize=["n", "table_rows"])
def table_keys_kernel(
    index: tl.tensor,
    keys: tl.tensor,
    stride: tl.tensor,
    n: tl.int64,
    table_rows: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    at = span(tl.program_id(0), BLOCK)
    row = tl.load(index + at * stride, at < n, other=0)
    known = (row >= 0) & (row < table_rows)
    tl.device_assert(known, "gatekern: a sparse gradient's index is out of range")
    tl.store(keys + at, tl.where(known, row, -1), at < n)


def table_keys(p: TableKeys) -> Launches:
    n = len(p.ids)
    yield Launch(
        table_keys_kernel,
        triton.cdiv(n, 1024),
        index=p.ids,
        keys=p.keys,
        stride=p.ids.stride(0),
        n=n,
        table_rows=p.rows,
        BLOCK=1024,
        **KEEP_ASSERTS,
    )


@triton.jit
def _squares(
    runs: tl.tuple,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each run's squared gradient, and the gradient's last block of columns."""
    squares, g = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK, BLOCK_W), tl.float32)
    for first in range(0, WIDTH, BLOCK_W):
        column = first + tl.arange(0, BLOCK_W)
        g = run_sums(runs, column, WIDTH, STRIDE, CHUNK, LOG_CHUNK, BLOCK_W) * scale
        squares += tl.sum(g * g, 1)
    return squares, g


@triton.jit
def _exponential(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(x) = power * (1 + rest) for x <= 0, as in csrc/maths.h. tl.exp alone is too coarse for
    a decay that is applied a thousand times over."""
    r = tl.where(x > -0.25, x, 0.0)
    rest = r + r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))))
    return tl.where(x > -0.25, 1.0, tl.exp(x)), rest


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    power, rest = _exponential(x)
    return (1.0 - power) - rest


@triton.jit(do_not_specialize=["n", "table_rows"])
def table_update_kernel(
    values: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    carries: tl.tensor,
    weight: tl.tensor,
    squares: tl.tensor,
    row_step: tl.tensor,
    step: tl.tensor,
    clip: tl.tensor,
    lr: tl.tensor,
    fixed_lr: tl.float32,
    eps: tl.float32,
    weight_decay: tl.float32,
    log_beta: tl.float32,
    n: tl.int64,
    table_rows: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    chunk, scale, rate = tl.program_id(0).to(tl.int64), load_or(clip, 1.0), load_or(lr, fixed_lr)
    key, own, starts = own_runs(keys, n, table_rows, chunk, CHUNK)
    runs = values, keys, order, carries, n, chunk, key, own
    total, g = _squares(runs, scale, WIDTH, STRIDE, CHUNK, LOG_CHUNK, BLOCK_W)
    row, live = key.to(tl.int64), starts & (total != 0)

    # Several threads may read one element, so a barrier separates reads from the write.
    if row_step is not None:
        t = tl.load(step)
        k = t - tl.load(row_step + row, live, other=0)
        power, rest = _exponential(k.to(tl.float32) * log_beta)
        gain = _one_minus_exp(log_beta)
        unbias = 1.0 / tl.sqrt_rn(_one_minus_exp(t.to(tl.float32) * log_beta))
        tl.debug_barrier()
        tl.store(row_step + row, t, live)
    else:
        accumulated = load(squares + row, live) + total / WIDTH
        tl.debug_barrier()
        tl.store(squares + row, accumulated, live)

    for first in range(0, WIDTH, BLOCK_W):
        column = first + tl.arange(0, BLOCK_W)
        if WIDTH > BLOCK_W:
            g = run_sums(runs, column, WIDTH, STRIDE, CHUNK, LOG_CHUNK, BLOCK_W) * scale
        at, written = row[:, None] * WIDTH + column, live[:, None] & (column < WIDTH)
        w = load(weight + at, written)
        if row_step is not None:
            v = load(squares + at, written) * power[:, None]
            v += v * rest[:, None] + gain * g * g
            root = tl.sqrt_rn(v) * unbias
        else:
            root = tl.sqrt_rn(accumulated)[:, None]
        w = w * (1.0 - rate * weight_decay) - rate * g / (root + eps)
        tl.debug_barrier()
        tl.store(weight + at, rounded(w, weight.dtype.element_ty, at, step), written)
        if row_step is not None:
            tl.store(squares + at, v, written)


def _by_chunk(kernel: Any, p: SortedRuns, **arguments: Any) -> Launch:
    inputs = run_inputs(p, WIDEST_BLOCK)
    return Launch(kernel, len(p.carries), LOG_CHUNK=p.chunk.bit_length() - 1, **inputs, **arguments)


def table_update_in_runs(p: TableUpdateInRuns) -> Launches:
    c = p.call
    yield _by_chunk(
        table_update_kernel,
        p.runs,
        weight=c.weight,
        squares=c.squares,
        row_step=c.row_step,
        step=c.step,
        clip=c.clip,
        lr=c.lr,
        fixed_lr=c.fixed_lr,
        eps=c.eps,
        weight_decay=c.weight_decay,
        log_beta=c.log_beta,
        table_rows=len(c.weight),
    )


@triton.jit(do_not_specialize=["n", "table_rows"])
def row_gradient_squares_kernel(
    values: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    carries: tl.tensor,
    partials: tl.tensor,
    n: tl.int64,
    table_rows: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    key, own, starts = own_runs(keys, n, table_rows, chunk, CHUNK)
    runs = values, keys, order, carries, n, chunk, key, own
    total, _ = _squares(runs, 1.0, WIDTH, STRIDE, CHUNK, LOG_CHUNK, BLOCK_W)
    tl.store(partials + chunk, tl.sum(tl.where(starts, total, 0.0)))


def row_gradient_squares(p: RowGradientSquares) -> Launches:
    yield _by_chunk(row_gradient_squares_kernel, p.runs, partials=p.partials, table_rows=p.rows)
