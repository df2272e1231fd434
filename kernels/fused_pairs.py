"""bilinear_linear in half precision: the pairs go from registers into the tensor cores.

Write X for x.flatten(1), whose column c is element c % D of field c // D. X's columns are cut into
blocks, from the last. A tile is one such block and one left field i, and its pairs are

    pairs [samples, columns] = (x_i [samples, D] @ w [D, columns]) * X [samples, columns]

where w holds the pairs' matrices side by side. The columns of fields up to i are masked. The others
meet consecutive columns of `dense`, so fields are not padded, whatever D is.

| kernel              | a program owns          | and loops over   | to sum             |
| forward             | samples and units       | tiles            | the result         |
| backward_by_samples | samples                 | tiles, units     | dx                 |
| backward_by_pairs   | a tile and units        | samples          | ddense and dweight |

Each loop may be split into parts, which leave float32 partial sums. There are no atomics.
A block of units is UNITS + EXTRA of the H outputs, in two accumulators. DEPTH is D, padded.

The loops disable loop-invariant code motion, because the addresses that it keeps would spill.
Columns of X are int32 for the same reason: a `dense` for F * D = 2^24 would take over 8 TB.
"""

import math
from typing import Any

import triton
import triton.language as tl

from ..ops.bilinear_linear import fused_pairs as op
from .bilinear_common import field, first_pair, product, rows_of, strided
from .common import Launch, Launches, block, load, span

_VARYING = ["batch", "fields", "hidden", "parts", "grad_stride"]


@triton.jit
def _columns(
    number: tl.tensor, fields: tl.tensor, D: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block's columns of X, which may start below 0, and how many left fields pair with it."""
    end = (fields * D - number * COLUMNS).to(tl.int32)
    return end - COLUMNS + tl.arange(0, COLUMNS), tl.maximum(end - 1, 0) // D


@triton.jit
def _block_of(turn: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Deals out the blocks back and forth, because each has fewer tiles than the one before."""
    return turn * parts + tl.where(turn % 2 == 0, part, parts - 1 - part)


@triton.jit
def _pair_before(i: tl.tensor, fields: tl.tensor) -> tl.tensor:
    """The n for which (i, j) is pair n + j. X's column c meets column n * D + c of dense."""
    return first_pair(tl.cast(i, tl.int64), fields) - i - 1


@triton.jit
def _matrices(
    weight: tl.tensor,
    stride: tl.tensor,
    i: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    fields: tl.tensor,
    KIND: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """A tile's w, or its transpose: c and d are 2-D, and broadcast against each other."""
    within = c % D + d * D
    if KIND == "interaction":
        weight = rows_of(weight, _pair_before(i, fields), stride, STEP)
        within = rows_of(within, (c // D).to(tl.int64), stride, STEP)
    elif KIND == "each":
        weight = rows_of(weight, tl.cast(i, tl.int64), stride, STEP)
    return tl.load(weight + within, (c >= (i + 1) * D) & (d < D), other=0.0)


@triton.jit
def _load(rows: tl.tensor, live: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(rows[:, None] + column, live[:, None] & inside, other=0.0)


@triton.jit
def _times(u: tl.tensor, b: tl.tensor) -> tl.tensor:
    """u @ b for a float32 u = dpairs * x_j, which may be out of float16's range."""
    if b.dtype == tl.bfloat16:
        u = u.to(tl.bfloat16)
    return product(u, b, b.dtype)


@triton.jit(do_not_specialize=_VARYING[:-1])
def fused_forward_kernel(
    partials: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    dense: tl.tensor,
    dense_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    hidden: tl.int64,
    parts: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    EXTRA: tl.constexpr,
    H_STEP: tl.constexpr,
) -> None:
    hidden = hidden // H_STEP * H_STEP
    count, program = tl.cdiv(hidden, UNITS + EXTRA), tl.program_id(0).to(tl.int64)
    first, part = program % count * (UNITS + EXTRA), program // count % parts
    sample, d = span(program // count // parts, SAMPLES), tl.arange(0, DEPTH)
    live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
    h, h_extra = first + tl.arange(0, UNITS), first + UNITS + tl.arange(0, 16)
    units = rows_of(dense, h, dense_stride, STEP)
    extra_units = rows_of(dense, h_extra, dense_stride, STEP)
    total, extra = tl.zeros((SAMPLES, UNITS), tl.float32), tl.zeros((SAMPLES, 16), tl.float32)
    for turn in tl.range(tl.cdiv((fields - 1) * D, parts * COLUMNS), disable_licm=True):
        c, lefts = _columns(_block_of(turn, part, parts), fields, D, COLUMNS)
        right = _load(xs, live, c, c >= 0)
        for i in tl.range(lefts, disable_licm=True):
            paired, column = c >= (i + 1) * D, _pair_before(i, fields) * D + c
            w = _matrices(weight, weight_stride, i, c[None, :], d[:, None], fields, KIND, D, STEP)
            pairs = (tl.dot(field(xs, live, i, d, D), w) * right).to(x.dtype.element_ty)
            total = tl.dot(pairs, _load(units, h < hidden, column, paired).T, total)
            if EXTRA:
                extra = tl.dot(pairs, _load(extra_units, h_extra < hidden, column, paired).T, extra)
    outs = partials + (part * batch + sample)[:, None] * hidden
    tl.store(outs + h, total, live[:, None] & (h < hidden))
    if EXTRA:
        tl.store(outs + h_extra, extra, live[:, None] & (h_extra < hidden))


@triton.jit
def _below(limit: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """arange(BLOCK) < limit for a positive int64 limit, compared in int32 to save registers."""
    return tl.arange(0, BLOCK) < tl.minimum(limit, BLOCK).to(tl.int32)


@triton.jit
def _add_to(at: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """Adds to memory that this program alone uses."""
    tl.store(at, tl.load(at, inside, other=0.0) + values, inside)
    tl.debug_barrier()  # another of its threads may be the next to read these elements


@triton.jit(do_not_specialize=_VARYING)
def fused_backward_by_samples_kernel(
    partials: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.int64,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    dense: tl.tensor,
    dense_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    hidden: tl.int64,
    parts: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    H_STEP: tl.constexpr,
) -> None:
    """With dpairs = grad @ dense, a tile adds dpairs * (x_i @ w) to the gradient of its columns,
    which stays in registers, and (dpairs * X) @ w.T to that of x_i, which is in `partials`."""
    hidden, program = hidden // H_STEP * H_STEP, tl.program_id(0).to(tl.int64)
    part, start = program % parts, program // parts * SAMPLES
    sample, d = start + tl.arange(0, SAMPLES), tl.arange(0, DEPTH)
    live = _below(batch - start, SAMPLES)
    xs, grads = rows_of(x, sample, x_stride, STEP), rows_of(grad, sample, grad_stride, H_STEP)
    dxs = partials + (part * batch + start) * fields * D
    row = tl.arange(0, SAMPLES)[:, None] * (fields * D).to(tl.int32)
    for turn in tl.range(tl.cdiv((fields - 1) * D, parts * COLUMNS), disable_licm=True):
        c, lefts = _columns(_block_of(turn, part, parts), fields, D, COLUMNS)
        dright = tl.zeros((SAMPLES, COLUMNS), tl.float32)
        for i in tl.range(lefts, disable_licm=True):
            paired, dpairs = c >= (i + 1) * D, tl.zeros((SAMPLES, COLUMNS), tl.float32)
            for step in range(0, tl.cdiv(hidden, UNITS)):
                first, h = step * UNITS, tl.arange(0, UNITS)
                inside = _below(hidden - first, UNITS)
                corner = rows_of(dense, first, dense_stride, STEP) + _pair_before(i, fields) * D
                units = rows_of(corner, h.to(tl.int64), dense_stride, STEP)
                g = _load(grads + first, live, h, inside)
                dpairs = tl.dot(g, _load(units, inside, c, paired), dpairs)
            w = _matrices(weight, weight_stride, i, c[None, :], d[:, None], fields, KIND, D, STEP)
            # A masked column holds 0 * x_i, which would put a NaN in x_i into its own gradient.
            dright += tl.where(paired, dpairs * tl.dot(field(xs, live, i, d, D), w), 0.0)
            dleft = _times(dpairs * _load(xs, live, c, paired), w.T)
            _add_to(dxs + i * D + (row + d), dleft, live[:, None] & (d < D))
        _add_to(dxs + (row + c), dright, live[:, None] & (c >= 0))


@triton.jit(do_not_specialize=_VARYING)
def fused_backward_by_pairs_kernel(
    ddense: tl.tensor,
    dweight: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.int64,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    dense: tl.tensor,
    dense_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    hidden: tl.int64,
    parts: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    EXTRA: tl.constexpr,
    H_STEP: tl.constexpr,
) -> None:
    """Sums ddense.T = pairs.T @ grad and dw.T = (dpairs * X).T @ x_i, where dpairs is these units'
    share. Every product is transposed, so that the factor made in registers is the left one."""
    hidden = hidden // H_STEP * H_STEP
    count, program = tl.cdiv(hidden, UNITS + EXTRA), tl.program_id(0).to(tl.int64)
    first, part = program % count * (UNITS + EXTRA), program // count % parts
    i, number = program // count // parts, tl.zeros((), tl.int64)
    while i >= _columns(number, fields, D, COLUMNS)[1]:  # the tiles are numbered block by block
        i -= _columns(number, fields, D, COLUMNS)[1]
        number += 1
    i, c, d = i.to(tl.int32), _columns(number, fields, D, COLUMNS)[0], tl.arange(0, DEPTH)
    paired, column = c >= (i + 1) * D, _pair_before(i, fields) * D + c
    h, h_extra = first + tl.arange(0, UNITS), first + UNITS + tl.arange(0, 16)
    w = _matrices(weight, weight_stride, i, c[None, :], d[:, None], fields, KIND, D, STEP).T
    units = _load(rows_of(dense, h, dense_stride, STEP), h < hidden, column, paired).T
    extra_units = _load(
        rows_of(dense, h_extra, dense_stride, STEP), h_extra < hidden, column, paired
    ).T
    total, extra = tl.zeros((COLUMNS, UNITS), tl.float32), tl.zeros((COLUMNS, 16), tl.float32)
    dw = tl.zeros((COLUMNS, DEPTH), tl.float32)
    for turn in tl.range(tl.cdiv(batch, parts * SAMPLES), disable_licm=True):
        sample = span(turn * parts + part, SAMPLES)
        live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
        grads = rows_of(grad, sample, grad_stride, H_STEP)
        left, right = field(xs, live, i, d, D), _load(xs, live, c, paired).T
        g = _load(grads, live, h, h < hidden)
        g_extra = _load(grads, live, h_extra, h_extra < hidden)
        if ddense is not None:
            pairs = (tl.dot(w, left.T) * right).to(x.dtype.element_ty)
            total = tl.dot(pairs, g, total)
            if EXTRA:
                extra = tl.dot(pairs, g_extra, extra)
        if dweight is not None:
            dpairs = tl.dot(units, g.T)
            if EXTRA:
                dpairs = tl.dot(extra_units, g_extra.T, dpairs)
            dw += _times(dpairs * right, left)

    paired, pair_count = paired[:, None], first_pair(fields - 1, fields)
    if ddense is not None:
        at = ddense + part * hidden * pair_count * D + column[:, None]
        tl.store(at + h * pair_count * D, total, paired & (h < hidden))
        if EXTRA:
            tl.store(at + h_extra * pair_count * D, extra, paired & (h_extra < hidden))
    if dweight is not None:
        row = program % (count * parts)
        if KIND == "each":
            matrix = (row * fields + c // D) * (fields - 1) + i
        else:
            matrix = row * pair_count + _pair_before(i, fields) + c // D
        tl.store(dweight + (matrix * D * D + c % D)[:, None] + d * D, dw, paired & (d < D))


@triton.jit(do_not_specialize=["parts", "rows", "width", "bias_stride"])
def sum_parts_kernel(
    partials: tl.tensor,
    total: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.int64,
    parts: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, size = span(tl.program_id(0), BLOCK), rows * (width // STEP) * STEP
    sums = tl.zeros((BLOCK,), tl.float32)
    for part in range(0, parts):
        sums += load(partials + part * size + at, at < size)
    if bias is not None:
        sums += load(bias + at % width * bias_stride, at < size)
    tl.store(total + at, sums, at < size)


def _inputs(p: Any, parts: int) -> dict[str, Any]:
    """What the three kernels share. H_STEP divides H, and the stride of any `grad`."""
    c, blocks, hidden = p.call, p.blocks, len(p.dense)
    batch, fields, width = c.x.shape
    grad = dict(grad=p.grad, grad_stride=p.grad.stride(0)) if "grad" in p._fields else {}
    return dict(
        **strided(width, x=c.x, weight=c.weight, dense=p.dense),
        **grad,
        batch=batch,
        fields=fields,
        hidden=hidden,
        parts=parts,
        KIND=c.kind,
        DEPTH=block(width, op.WIDEST, 16),
        SAMPLES=blocks.samples,
        COLUMNS=blocks.columns,
        UNITS=op.unit_blocks(hidden, blocks)[1],
        H_STEP=math.gcd(8, hidden, grad.get("grad_stride", 0)),
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )


def fused_forward(p: op.FusedForward) -> Launches:
    (parts, batch, hidden), blocks = p.partials.shape, p.blocks
    count, _, extra = op.unit_blocks(hidden, blocks)
    programs = triton.cdiv(batch, blocks.samples) * parts * count
    inputs = _inputs(p, parts)
    yield Launch(fused_forward_kernel, programs, partials=p.partials, EXTRA=extra, **inputs)


def fused_backward_by_samples(p: op.FusedBackwardBySamples) -> Launches:
    (parts, batch, _), blocks = p.partials.shape, p.blocks
    programs, inputs = triton.cdiv(batch, blocks.samples) * parts, _inputs(p, parts)
    yield Launch(fused_backward_by_samples_kernel, programs, partials=p.partials, **inputs)


def fused_backward_by_pairs(p: op.FusedBackwardByPairs) -> Launches:
    count, _, extra = op.unit_blocks(len(p.dense), p.blocks)
    yield Launch(
        fused_backward_by_pairs_kernel,
        sum(op.left_fields(p.call, p.blocks)) * p.parts * count,
        ddense=p.ddense,
        dweight=p.dweight,
        EXTRA=extra,
        **_inputs(p, p.parts),
    )


def sum_parts(p: op.SumParts) -> Launches:
    parts, rows, width = p.partials.shape
    yield Launch(
        sum_parts_kernel,
        triton.cdiv(rows * width, 1024),
        partials=p.partials,
        total=p.total,
        bias=p.bias,
        bias_stride=0 if p.bias is None else p.bias.stride(0),
        parts=parts,
        rows=rows,
        width=width,
        STEP=math.gcd(8, width),
        BLOCK=1024,
    )
