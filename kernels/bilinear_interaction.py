"""(x_i W) * x_j for the pairs whose i is under `left`.

Every gradient is gathered by the program that owns it, without atomics.
"""

from typing import Any

import triton
import triton.language as tl

from ..backends.sums import ceil_div
from ..ops.bilinear_interaction import Bilinear, BilinearBackwardInParts, BilinearForward
from .common import Launch, Launches, block, dot, load, span

SAMPLES = tl.constexpr(32)
_VARYING = ["batch", "fields", "left"]


@triton.jit
def _first_pair(i: tl.tensor, fields: tl.tensor) -> tl.tensor:
    return i * (2 * fields - i - 1) // 2


@triton.jit
def _matrix(
    weight: tl.tensor, stride: tl.tensor, i: tl.tensor, pair: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "interaction":
        weight += pair * stride
    elif KIND == "each":
        weight += i * stride
    return weight


@triton.jit
def _field(
    rows: tl.tensor, live: tl.tensor, f: tl.tensor, d: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Columns d of field or pair f, for the samples whose pointers are `rows`."""
    return load(rows[:, None] + f * D + d, live[:, None] & (d < D))


@triton.jit
def _project(
    xs: tl.tensor,
    live: tl.tensor,
    i: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Columns e of x_i W."""
    t = tl.zeros((SAMPLES, BLOCK), tl.float32)
    for first in range(0, D, BLOCK):
        d = first + tl.arange(0, BLOCK)
        t += dot(
            _field(xs, live, i, d, D), load(w + d[:, None] * D + e, (d < D)[:, None] & (e < D))
        )
    return t


@triton.jit
def _partner_terms(
    xs: tl.tensor,
    grads: tl.tensor,
    live: tl.tensor,
    pair: tl.tensor,
    j: tl.tensor,
    run: tl.tensor,
    e: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Columns e of the sum of grad * x_j, over `run` pairs from `pair` on."""
    u = tl.zeros((SAMPLES, BLOCK), tl.float32)
    for k in range(0, run):
        u += _field(grads, live, pair + k, e, D) * _field(xs, live, j + k, e, D)
    return u


@triton.jit
def _place(items: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Program = (outer, item, block of columns)."""
    BLOCKS: tl.constexpr = (D + BLOCK - 1) // BLOCK
    rest = (tl.program_id(0) // BLOCKS).to(tl.int64)
    return rest // items, rest % items, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=_VARYING)
def bilinear_forward_kernel(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    left: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, i, e = _place(left, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, xs = sample < batch, x + sample * x_stride
    outs = out + sample * _first_pair(left, fields) * D
    t = tl.zeros((SAMPLES, BLOCK), tl.float32)
    if KIND != "interaction":
        t = _project(xs, live, i, _matrix(weight, weight_stride, i, i, KIND), e, D, BLOCK)
    for k in range(0, fields - 1 - i):
        pair = _first_pair(i, fields) + k
        if KIND == "interaction":
            t = _project(xs, live, i, _matrix(weight, weight_stride, i, pair, KIND), e, D, BLOCK)
        value = t * _field(xs, live, i + 1 + k, e, D)
        tl.store(outs[:, None] + pair * D + e, value, live[:, None] & (e < D))


@triton.jit(do_not_specialize=_VARYING)
def bilinear_backward_x_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    dx: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    left: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Field f is the right member of the pairs (i, f), and the left member of the pairs (f, j)."""
    tile, f, d = _place(fields, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, xs, grads = sample < batch, x + sample * x_stride, grad + sample * grad_stride
    total = tl.zeros((SAMPLES, BLOCK), tl.float32)
    for k in range(0, tl.minimum(f, left)):
        i = tl.cast(k, tl.int64)
        pair = _first_pair(i, fields) + f - i - 1
        t = _project(xs, live, i, _matrix(weight, weight_stride, i, pair, KIND), d, D, BLOCK)
        total += _field(grads, live, pair, d, D) * t

    partners = tl.where(f < left, fields - 1 - f, 0)
    if KIND == "interaction":  # each run of pairs shares a matrix
        runs, run = partners, 1
    else:
        runs, run = tl.minimum(partners, 1), partners
    for k in range(0, runs):
        pair = _first_pair(f, fields) + k
        w = _matrix(weight, weight_stride, f, pair, KIND)
        for first in range(0, D, BLOCK):
            e = first + tl.arange(0, BLOCK)
            u = _partner_terms(xs, grads, live, pair, f + 1 + k, run, e, D, BLOCK)
            total += dot(u, load(w + e[:, None] + d * D, (e < D)[:, None] & (d < D)))
    tl.store(dx + (sample * fields + f)[:, None] * D + d, total, live[:, None] & (d < D))


@triton.jit(do_not_specialize=[*_VARYING, "parts"])
def bilinear_backward_weight_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    partials: tl.tensor,
    parts: tl.int64,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    left: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if KIND == "interaction":
        matrices = _first_pair(left, fields)
        part, matrix, e = _place(matrices, D, BLOCK)
        i = tl.zeros((), tl.int64)
        while _first_pair(i + 1, fields) <= matrix:
            i += 1
        pair, run = matrix, 1
    else:
        matrices = left
        part, matrix, e = _place(matrices, D, BLOCK)
        i = matrix
        pair, run = _first_pair(i, fields), fields - 1 - i
    j, d = pair - _first_pair(i, fields) + i + 1, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(part * SAMPLES, batch, parts * SAMPLES):
        sample = first + tl.arange(0, SAMPLES).to(tl.int64)
        live, xs = sample < batch, x + sample * x_stride
        u = _partner_terms(xs, grad + sample * grad_stride, live, pair, j, run, e, D, BLOCK)
        total += dot(tl.trans(_field(xs, live, i, d, D)), u)
    at = ((part * matrices + matrix) * D + d[:, None]) * D + e
    tl.store(partials + at, total, (d < D)[:, None] & (e < D))


def _inputs(c: Bilinear) -> tuple[int, dict[str, Any]]:
    """The blocks of columns, and arguments that give a thread 8 elements."""
    batch, fields, width = c.x.shape
    columns = block(width, 32, 16)
    return ceil_div(width, columns), dict(
        x=c.x,
        x_stride=c.x.stride(0),
        weight=c.weight,
        weight_stride=c.weight.stride(0),
        batch=batch,
        fields=fields,
        left=c.left,
        KIND=c.kind,
        D=width,
        BLOCK=columns,
        num_warps=columns // 8,
        num_stages=1,
    )


def bilinear_forward(p: BilinearForward) -> Launches:
    blocks, inputs = _inputs(p.call)
    programs = ceil_div(len(p.call.x), SAMPLES.value) * p.call.left * blocks
    yield Launch(bilinear_forward_kernel, programs, out=p.out, **inputs)


def bilinear_backward_in_parts(p: BilinearBackwardInParts) -> Launches:
    (batch, fields, width), (blocks, inputs) = p.call.x.shape, _inputs(p.call)
    inputs |= dict(grad=p.grad, grad_stride=p.grad.stride(0))
    if p.dx is not None:
        programs = ceil_div(batch, SAMPLES.value) * fields * blocks
        yield Launch(bilinear_backward_x_kernel, programs, dx=p.dx, **inputs)
    if p.partials is not None:
        kernel, programs = bilinear_backward_weight_kernel, p.partials.numel() // width**2 * blocks
        yield Launch(kernel, programs, blocks, partials=p.partials, parts=len(p.partials), **inputs)
