"""(x_i W) . x_j, on tensor cores. Every gradient is gathered by the program that owns it.

Where pairs share matrices, a warp takes 16 fields of one sample, and meets their partners 16 at a
time. With a matrix for each pair, it takes one field of a tile of samples.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..ops.bilinear_dot import (
    BilinearDotBackward,
    BilinearDotByPairBackward,
    BilinearDotByPairForward,
    BilinearDotForward,
)
from ..ops.bilinear_interaction import Bilinear
from .bilinear_common import field, first_pair, place, product, rows_of, strided
from .common import Launch, Launches, block, load, span

SIDE = tl.constexpr(16)
SAMPLES = tl.constexpr(32)


@triton.jit
def _rows(t: tl.tensor, i: tl.tensor, rows: tl.tensor, d: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Rows i and columns d of a contiguous [rows, D]."""
    return field(t + i * D, i < rows, 0, d, D)


@triton.jit
def _left(
    xs: tl.tensor,
    projected: tl.tensor,
    sample: tl.tensor,
    batch: tl.tensor,
    i: tl.tensor,
    d: tl.tensor,
    F: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    """A sample's left fields, from a [F-1, B, D] tensor if one is given, or else from x."""
    if projected is None:
        values = _rows(xs, i, F - 1, d, D)
    else:
        values = field(projected + (i * batch + sample) * D, i < F - 1, 0, d, D)
    return values


@triton.jit
def _pairs(i: tl.tensor, j: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The index of each (i, j) among the pairs, and a mask of those with i < j < F."""
    return (first_pair(i, F) - i - 1)[:, None] + j, (i[:, None] < j) & (j < F)


@triton.jit(do_not_specialize=["batch"])
def bilinear_dot_forward_kernel(
    out: tl.tensor,
    weight: tl.tensor,
    projected: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    batch: tl.int64,
    F: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    X: tl.constexpr = x.dtype.element_ty
    BLOCKS: tl.constexpr = (F + SIDE - 2) // SIDE
    sample, first = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * SIDE
    xs, i, e = rows_of(x, sample, x_stride, STEP), first + tl.arange(0, SIDE), tl.arange(0, BLOCK_D)
    t = _left(xs, projected, sample, batch, i, e, F, D)
    if weight is not None:
        t = product(t, _rows(weight, e, D, e, D), X)
    for start in range(first + 1, F, SIDE):
        j = start + tl.arange(0, SIDE)
        dots = product(t, tl.trans(_rows(xs, j, F, e, D)), X)
        for d in range(BLOCK_D, D, BLOCK_D):
            left = _left(xs, projected, sample, batch, i, d + e, F, D)
            dots += product(left, tl.trans(_rows(xs, j, F, d + e, D)), X)
        at, is_pair = _pairs(i, j, F)
        tl.store(out + sample * (F * (F - 1) // 2) + at, dots, is_pair)


@triton.jit(do_not_specialize=["batch", "grad_stride"])
def bilinear_dot_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.int64,
    weight_sums: tl.tensor,
    dprojected: tl.tensor,
    dleft: tl.tensor,
    dx: tl.tensor,
    weight: tl.tensor,
    projected: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    batch: tl.int64,
    F: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Let G[i, j] be the gradient of the pair (i, j), and 0 unless i < j. With u = G x and
    v = G^T x, the gradients are dx = u W^T + v W and dW = x^T u."""
    X: tl.constexpr = x.dtype.element_ty
    BLOCKS: tl.constexpr = (F + SIDE - 1) // SIDE
    program, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    dweight = tl.zeros((BLOCK_D, BLOCK_D), tl.float32)
    # Hoisted out of the loop, the matrix and the offsets would take too many registers.
    for item in tl.range(program, batch * BLOCKS, tl.num_programs(0), disable_licm=True):
        sample = item // BLOCKS
        first = tl.cast(item - sample * BLOCKS, tl.int32) * SIDE
        xs, grads = rows_of(x, sample, x_stride, STEP), grad + sample * grad_stride
        f = first + tl.arange(0, SIDE)
        if dleft is None:
            u = tl.zeros((SIDE, BLOCK_D), tl.float32)
            for start in range(first + 1, F, SIDE):
                j = start + tl.arange(0, SIDE)
                at, is_pair = _pairs(f, j, F)
                u += product(tl.load(grads + at, is_pair, other=0.0), _rows(xs, j, F, d, D), X)
        else:
            u = _left(xs, dleft, sample, batch, f, d, F, D)
        if dprojected is not None:
            places = dprojected + (f * batch + sample)[:, None] * D + d
            tl.store(places, u, (f < F - 1)[:, None] & (d < D))
        if weight_sums is not None:
            dweight += product(tl.trans(_rows(xs, f, F - 1, d, D)), u, X)
        if dx is not None:
            if weight is not None:  # the matrix is loaded twice, to free its registers in between
                u = product(u, tl.trans(_rows(weight, d, D, d, D)), X)
            v = tl.zeros((SIDE, BLOCK_D), tl.float32)
            for start in range(0, first + 1, SIDE):
                i = start + tl.arange(0, SIDE)
                at, is_pair = _pairs(i, f, F)
                left = _left(xs, projected, sample, batch, i, d, F, D)
                v += product(tl.trans(tl.load(grads + at, is_pair, other=0.0)), left, X)
            v = tl.where((f > 0)[:, None], v, 0.0)  # field 0 is never a right field
            if weight is not None:
                v = product(v, _rows(weight, d, D, d, D), X)
            tl.store(dx + (sample * F + f)[:, None] * D + d, u + v, (f < F)[:, None] & (d < D))
    if weight_sums is not None:
        inside = (d < D)[:, None] & (d < D)
        tl.store(weight_sums + (program * D + d)[:, None] * D + d, dweight, inside)


def _by_sample(x: Tensor, weight: Tensor | None, projected: Tensor | None) -> dict[str, Any]:
    batch, fields, width = x.shape
    block_d = block(width, 32, 16)
    return strided(width, x=x) | dict(
        weight=weight,
        projected=projected,
        batch=batch,
        F=fields,
        BLOCK_D=block_d,
        num_warps=4 if weight is not None and block_d > 16 else block_d // 16,
        num_stages=1,
    )


def bilinear_dot_forward(p: BilinearDotForward) -> Launches:
    programs = len(p.x) * triton.cdiv(p.x.shape[1] - 1, SIDE.value)
    inputs = _by_sample(p.x, p.weight, p.projected)
    yield Launch(bilinear_dot_forward_kernel, programs, out=p.out, **inputs)


def bilinear_dot_backward(p: BilinearDotBackward) -> Launches:
    batch, fields, width = p.x.shape
    inputs = _by_sample(p.x, p.weight, p.projected)
    yield Launch(
        bilinear_dot_backward_kernel,
        batch * triton.cdiv(fields, SIDE.value) if p.weight_sums is None else len(p.weight_sums),
        triton.cdiv(width, inputs["BLOCK_D"]),
        grad=p.grad,
        grad_stride=p.grad.stride(0),
        weight_sums=p.weight_sums,
        dprojected=p.dprojected,
        dleft=p.dleft,
        dx=p.dx,
        **inputs,
    )


@triton.jit
def _project(
    xs: tl.tensor,
    live: tl.tensor,
    f: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    D: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Columns e of x_f W, or of x_f W^T."""
    t = tl.zeros((SAMPLES, SIDE), tl.float32)
    for first in range(0, D, SIDE):
        d = first + tl.arange(0, SIDE)
        matrix = tl.trans(_rows(w, e, D, d, D)) if TRANSPOSED else _rows(w, d, D, e, D)
        t += product(field(xs, live, f, d, D), matrix, xs.dtype.element_ty)
    return t


@triton.jit(do_not_specialize=["batch", "fields"])
def bilinear_dot_by_pair_forward_kernel(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    D: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    sample, i = span(tl.program_id(0) // (fields - 1), SAMPLES), tl.program_id(0) % (fields - 1)
    live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
    for j in range(i + 1, fields):
        pair, terms = first_pair(i, fields) + j - i - 1, tl.zeros((SAMPLES, SIDE), tl.float32)
        w = rows_of(weight, pair, weight_stride, STEP)
        for first in range(0, D, SIDE):
            e = first + tl.arange(0, SIDE)
            terms += _project(xs, live, i, w, e, D, False) * field(xs, live, j, e, D)
        tl.store(out + sample * first_pair(fields, fields) + pair, tl.sum(terms, 1), live)


@triton.jit(do_not_specialize=["batch", "fields", "grad_stride"])
def bilinear_dot_by_pair_backward_x_kernel(
    grad: tl.tensor,
    grad_stride: tl.int64,
    dx: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    D: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Field f gets grad * x_i W from each pair (i, f), and grad * x_j W^T from each (f, j)."""
    tile, f, d = place(fields, D, SIDE)
    sample = span(tile, SAMPLES)
    live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
    grads, total = grad + sample * grad_stride, tl.zeros((SAMPLES, SIDE), tl.float32)
    for k in range(0, f):
        i = tl.cast(k, tl.int64)
        pair = first_pair(i, fields) + f - i - 1
        t = _project(xs, live, i, rows_of(weight, pair, weight_stride, STEP), d, D, False)
        total += t * load(grads + pair, live)[:, None]
    for j in range(f + 1, fields):
        pair = first_pair(f, fields) + j - f - 1
        t = _project(xs, live, j, rows_of(weight, pair, weight_stride, STEP), d, D, True)
        total += t * load(grads + pair, live)[:, None]
    tl.store(dx + (sample * fields + f)[:, None] * D + d, total, live[:, None] & (d < D))


@triton.jit(do_not_specialize=["batch", "fields", "grad_stride", "parts"])
def bilinear_dot_by_pair_backward_weight_kernel(
    grad: tl.tensor,
    grad_stride: tl.int64,
    weight_sums: tl.tensor,
    parts: tl.int64,
    x: tl.tensor,
    x_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    D: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program owns a square of one matrix, for one part of the batch."""
    pairs = first_pair(fields, fields)
    part, pair, d = place(pairs, D, SIDE)
    i, e = tl.zeros((), tl.int64), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    while first_pair(i + 1, fields) <= pair:
        i += 1
    j, total = pair - first_pair(i, fields) + i + 1, tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(part * SAMPLES, batch, parts * SAMPLES):
        sample = first + tl.arange(0, SAMPLES).to(tl.int64)
        live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
        u = load(grad + sample * grad_stride + pair, live)[:, None] * field(xs, live, j, e, D)
        total += product(tl.trans(field(xs, live, i, d, D)), u, x.dtype.element_ty)
    at = ((part * pairs + pair) * D + d)[:, None] * D + e
    tl.store(weight_sums + at, total, (d < D)[:, None] & (e < D))


def _by_pair(c: Bilinear, **tensors: Tensor) -> dict[str, Any]:
    batch, fields, width = c.x.shape
    options = dict(batch=batch, fields=fields, num_warps=1, num_stages=1)
    return strided(width, x=c.x, **tensors) | options


def bilinear_dot_by_pair_forward(p: BilinearDotByPairForward) -> Launches:
    c = p.call
    programs, inputs = triton.cdiv(len(c.x), SAMPLES.value) * c.left, _by_pair(c, weight=c.weight)
    yield Launch(bilinear_dot_by_pair_forward_kernel, programs, out=p.out, **inputs)


def bilinear_dot_by_pair_backward(p: BilinearDotByPairBackward) -> Launches:
    c = p.call
    batch, fields, width = c.x.shape
    blocks, grad = triton.cdiv(width, SIDE.value), dict(grad=p.grad, grad_stride=p.grad.stride(0))
    if p.dx is not None:
        yield Launch(
            bilinear_dot_by_pair_backward_x_kernel,
            triton.cdiv(batch, SAMPLES.value) * fields * blocks,
            dx=p.dx,
            **grad,
            **_by_pair(c, weight=c.weight),
        )
    if p.weight_sums is not None:
        yield Launch(
            bilinear_dot_by_pair_backward_weight_kernel,
            len(p.weight_sums) * len(c.weight) * blocks,
            blocks,
            weight_sums=p.weight_sums,
            parts=len(p.weight_sums),
            **grad,
            **_by_pair(c),
        )
