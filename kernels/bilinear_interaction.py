"""(x_i W) * x_j for the pairs whose i is under `left`, on tensor cores.

Every gradient is gathered by the program that owns it, without atomics.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..ops.bilinear_interaction import Bilinear, BilinearBackwardInParts, BilinearForward
from .bilinear_common import field, first_pair, partner_terms, place, product, rows_of, strided
from .common import Launch, Launches, block, span

_VARYING = ["batch", "fields", "left"]


@triton.jit
def _matrix(
    weight: tl.tensor,
    stride: tl.tensor,
    i: tl.tensor,
    pair: tl.tensor,
    KIND: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    if KIND != "all":
        weight = rows_of(weight, pair if KIND == "interaction" else i, stride, STEP)
    return weight


@triton.jit
def _project(
    xs: tl.tensor,
    live: tl.tensor,
    i: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    D: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Columns e of x_i W."""
    d = tl.arange(0, DEPTH)
    left = field(xs, live, i, d, D)
    t = product(left, field(w + d * D, d < D, 0, e, D), left.dtype)
    for first in range(DEPTH, D, DEPTH):
        rest = first + d
        rows = field(w + rest * D, rest < D, 0, e, D)
        t += product(field(xs, live, i, rest, D), rows, left.dtype)
    return t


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
    STEP: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, i, e = place(left, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
    outs = out + sample * first_pair(left, fields) * D
    t = tl.zeros((SAMPLES, BLOCK), tl.float32)
    if KIND != "interaction":
        t = _project(xs, live, i, _matrix(weight, weight_stride, i, i, KIND, STEP), e, D, DEPTH)
    for k in range(0, fields - 1 - i):
        pair = first_pair(i, fields) + k
        if KIND == "interaction":
            w = _matrix(weight, weight_stride, i, pair, KIND, STEP)
            t = _project(xs, live, i, w, e, D, DEPTH)
        value = t * field(xs, live, i + 1 + k, e, D)
        tl.store(outs[:, None] + pair * D + e, value, live[:, None] & (e < D))


@triton.jit(do_not_specialize=_VARYING)
def bilinear_project_kernel(
    projected: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    left: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, i, e = place(left, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
    t = _project(xs, live, i, _matrix(weight, weight_stride, i, i, KIND, STEP), e, D, DEPTH)
    tl.store(projected + (sample * left + i)[:, None] * D + e, t, live[:, None] & (e < D))


@triton.jit(do_not_specialize=[*_VARYING, "grad_stride", "adds"])
def bilinear_backward_x_kernel(
    grad: tl.tensor,
    grad_stride: tl.int64,
    dx: tl.tensor,
    dx_stride: tl.tensor,
    adds: tl.int32,
    projected: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    left: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Field f is the left member of the pairs (f, j), and the right member of the pairs (i, f)."""
    tile, f, d = place(fields, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
    grads = rows_of(grad, sample, grad_stride, STEP)
    total = tl.zeros((SAMPLES, BLOCK), tl.float32)
    partners = tl.where(f < left, fields - 1 - f, 0)
    for k in range(0, partners if KIND == "interaction" else tl.minimum(partners, 1)):
        pair = first_pair(f, fields) + k
        w = _matrix(weight, weight_stride, f, pair, KIND, STEP)
        for first in range(0, D, DEPTH):
            e = first + tl.arange(0, DEPTH)
            run = 1 if KIND == "interaction" else partners  # the pairs that share this matrix
            u = partner_terms(xs, grads, live, pair, f + 1 + k, run, e, D)
            total += product(u, tl.trans(field(w + d * D, d < D, 0, e, D)), x.dtype.element_ty)

    for k in range(0, tl.minimum(f, left)):
        i = tl.cast(k, tl.int64)
        pair = first_pair(i, fields) + f - i - 1
        if projected is None:
            w = _matrix(weight, weight_stride, i, pair, KIND, STEP)
            t = _project(xs, live, i, w, d, D, DEPTH)
        else:
            t = field(projected + sample * left * D, live, i, d, D)
        total += t * field(grads, live, pair, d, D)
    at, inside = rows_of(dx, sample, dx_stride, STEP)[:, None] + f * D + d, live[:, None] & (d < D)
    tl.store(at, total + tl.load(at, inside & (adds != 0), other=0.0), inside)


@triton.jit(do_not_specialize=[*_VARYING, "grad_stride", "parts", "adds"])
def bilinear_backward_weight_kernel(
    grad: tl.tensor,
    grad_stride: tl.int64,
    partials: tl.tensor,
    partials_stride: tl.tensor,
    parts: tl.int64,
    adds: tl.int32,
    x: tl.tensor,
    x_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    left: tl.int64,
    KIND: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns one block of one matrix, for one part of the batch."""
    matrices = first_pair(left, fields) if KIND == "interaction" else left
    part, matrix, d = place(matrices, D, BLOCK)
    if KIND == "interaction":
        i = tl.zeros((), tl.int64)
        while first_pair(i + 1, fields) <= matrix:
            i += 1
        pair, run = matrix, 1
    else:
        i = matrix
        pair, run = first_pair(i, fields), fields - 1 - i
    j, e = pair - first_pair(i, fields) + i + 1, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(part * SAMPLES, batch, parts * SAMPLES):
        sample = first + tl.arange(0, SAMPLES).to(tl.int64)
        live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
        u = partner_terms(xs, rows_of(grad, sample, grad_stride, STEP), live, pair, j, run, e, D)
        total += product(tl.trans(u), field(xs, live, i, d, D), x.dtype.element_ty)
    at = partials + part * partials_stride + (matrix * D + d) * D + e[:, None]
    inside = (e < D)[:, None] & (d < D)
    tl.store(at, total + tl.load(at, inside & (adds != 0), other=0.0), inside)


def _inputs(c: Bilinear, **tensors: Tensor) -> dict[str, Any]:
    """Block sizes. One warp per program uses the least shared memory, and needs no barrier."""
    batch, fields, width = c.x.shape
    columns = block(width, 64, 16)
    if columns == 64 and c.x.element_size() == 2:
        samples, depth, warps = 64, 32, 4
    else:  # each element of an odd width has an address of its own, and those fill the registers
        samples, depth, warps = 16 if width % 4 else 32, 16, columns // 16
    sizes = dict(batch=batch, fields=fields, left=c.left, KIND=c.kind)
    blocks = dict(SAMPLES=samples, BLOCK=columns, DEPTH=depth, num_warps=warps, num_stages=1)
    return strided(width, x=c.x, **tensors) | sizes | blocks


def _launch(kernel: Any, c: Bilinear, items: int, inputs: dict[str, Any], **rest: Any) -> Launch:
    tiles = triton.cdiv(len(c.x), inputs["SAMPLES"])
    blocks = triton.cdiv(inputs["D"], inputs["BLOCK"])
    return Launch(kernel, tiles * items * blocks, **inputs, **rest)


def bilinear_forward(p: BilinearForward) -> Launches:
    c = p.call
    yield _launch(bilinear_forward_kernel, c, c.left, _inputs(c, weight=c.weight), out=p.out)


def bilinear_backward_in_parts(p: BilinearBackwardInParts) -> Launches:
    c, (_, fields, width) = p.call, p.call.x.shape
    if p.projected is not None:
        inputs = _inputs(c, weight=c.weight)
        yield _launch(bilinear_project_kernel, c, c.left, inputs, projected=p.projected)
    if p.dx is not None:
        inputs = _inputs(c, weight=c.weight, grad=p.grad, dx=p.dx) | {"adds": int(p.adds_dx)}
        yield _launch(bilinear_backward_x_kernel, c, fields, inputs, projected=p.projected)
    if p.partials is not None:
        inputs = _inputs(c, grad=p.grad)
        inputs["SAMPLES"] = max(16, inputs["SAMPLES"] // 2)  # this dot sums over the samples
        del inputs["DEPTH"]
        blocks = triton.cdiv(width, inputs["BLOCK"])
        yield Launch(
            bilinear_backward_weight_kernel,
            p.partials.numel() // width**2 * blocks,
            blocks,
            partials=p.partials,
            partials_stride=p.partials.stride(0),
            parts=len(p.partials),
            adds=int(p.adds),
            **inputs,
        )
