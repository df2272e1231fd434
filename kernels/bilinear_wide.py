"""The element-wise steps around BLAS's products, for wide fields.

A program takes one field of a few samples, and walks through that field's pairs.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..ops.bilinear_interaction.bilinear_wide import BilinearFactors, BilinearFields, BilinearPairs
from .bilinear_common import field, first_pair, partner_terms, place, rows_of, strided
from .common import Launch, Launches, block, span

_VARYING = ["batch", "fields"]


@triton.jit(do_not_specialize=_VARYING)
def bilinear_factors_kernel(
    lefts: tl.tensor,
    terms: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    BY_PAIR: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, i, e = place(fields, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, xs = sample < batch, rows_of(x, sample, x_stride, STEP)
    left, partners, mask = field(xs, live, i, e, D), fields - 1 - i, live[:, None] & (e < D)
    for k in range(0, partners if BY_PAIR else tl.minimum(partners, 1)):
        pair = first_pair(i, fields) + k
        at = ((pair if BY_PAIR else i) * batch + sample)[:, None] * D + e
        tl.store(lefts + at, left, mask)
        if terms is not None:
            grads = rows_of(grad, sample, grad_stride, STEP)
            u = partner_terms(xs, grads, live, pair, i + 1 + k, 1 if BY_PAIR else partners, e, D)
            tl.store(terms + at, u, mask)


@triton.jit(do_not_specialize=_VARYING)
def bilinear_pairs_kernel(
    out: tl.tensor,
    projected: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    BY_PAIR: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, j, e = place(fields, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, outs = sample < batch, out + sample * first_pair(fields - 1, fields) * D
    right = field(rows_of(x, sample, x_stride, STEP), live, j, e, D)
    for k in range(0, j):
        i = tl.cast(k, tl.int64)
        pair = first_pair(i, fields) + j - i - 1
        t = field(projected + sample * D, live, (pair if BY_PAIR else i) * batch, e, D)
        tl.store(outs[:, None] + pair * D + e, t * right, live[:, None] & (e < D))


@triton.jit(do_not_specialize=_VARYING)
def bilinear_fields_kernel(
    dx: tl.tensor,
    projected: tl.tensor,
    dlefts: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    batch: tl.int64,
    fields: tl.int64,
    BY_PAIR: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, f, e = place(fields, D, BLOCK)
    sample = span(tile, SAMPLES)
    live, grads = sample < batch, rows_of(grad, sample, grad_stride, STEP)
    total, partners = tl.zeros((SAMPLES, BLOCK), tl.float32), fields - 1 - f
    for k in range(0, f):
        i = tl.cast(k, tl.int64)
        pair = first_pair(i, fields) + f - i - 1
        t = field(projected + sample * D, live, (pair if BY_PAIR else i) * batch, e, D)
        total += t * field(grads, live, pair, e, D)
    for k in range(0, partners if BY_PAIR else tl.minimum(partners, 1)):
        matrix = first_pair(f, fields) + k if BY_PAIR else f
        total += field(dlefts + sample * D, live, matrix * batch, e, D)
    tl.store(dx + (sample * fields + f)[:, None] * D + e, total, live[:, None] & (e < D))


def _launch(kernel: Any, x: Tensor, by_pair: bool, /, **arguments: Any) -> Launch:
    batch, fields, width = x.shape
    columns = block(width, 128)
    samples = 1024 // columns
    programs = triton.cdiv(batch, samples) * fields * triton.cdiv(width, columns)
    sizes = dict(batch=batch, fields=fields, SAMPLES=samples, BLOCK=columns)
    return Launch(kernel, programs, BY_PAIR=by_pair, num_stages=1, **sizes, **arguments)


def bilinear_factors(p: BilinearFactors) -> Launches:
    inputs = strided(p.x.shape[2], x=p.x, grad=p.grad)
    yield _launch(bilinear_factors_kernel, p.x, p.by_pair, lefts=p.lefts, terms=p.terms, **inputs)


def bilinear_pairs(p: BilinearPairs) -> Launches:
    inputs = strided(p.x.shape[2], x=p.x) | dict(projected=p.projected)
    yield _launch(bilinear_pairs_kernel, p.x, p.by_pair, out=p.out, **inputs)


def bilinear_fields(p: BilinearFields) -> Launches:
    inputs = strided(p.x.shape[2], grad=p.grad) | dict(projected=p.projected, dlefts=p.dlefts)
    yield _launch(bilinear_fields_kernel, p.x, p.by_pair, dx=p.dx, **inputs)
