"""The kernels between the products of FiBiNET++'s SENet.

A program holds whole fields, of any samples, as a block of [field, part, element].
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..ops.squeeze_excite_plus import (
    SqueezeExcitePlus,
    SqueezeExcitePlusNorm,
    SqueezeExcitePlusNormBackward,
    SqueezeExcitePlusParts,
)
from .common import Launch, Launches, block, load, row_stride, span


@triton.jit
def _columns(
    G: tl.constexpr, PART: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each element's index in its field, and a mask of the elements that are not padding."""
    g, k = tl.arange(0, BLOCK_G)[None, :, None], tl.arange(0, BLOCK_P)[None, None, :]
    return g * PART + k, (g < G) & (k < PART)


@triton.jit
def _fields_of(
    t: tl.tensor,
    stride: tl.tensor,
    field: tl.tensor,
    F: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Tells Triton that STEP divides the stride. By itself it learns only whether 16 does."""
    return t + (field // F * (stride // STEP) * STEP + field % F * D)[:, None, None]


@triton.jit
def _mean(values: tl.tensor, D: tl.constexpr) -> tl.tensor:
    total = tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)
    return tl.div_rn(total, tl.full(total.shape, D, tl.float32))


@triton.jit
def _normalised(
    x: tl.tensor, a: tl.tensor, mask: tl.tensor, eps: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """y = x * a + x, normalised to mean 0 and variance 1, and 1 / sqrt(var(y) + eps)."""
    y = tl.fma(x, a, x)
    centred = tl.where(mask, y - _mean(y, D), 0.0)
    scale = 1.0 / tl.sqrt_rn(_mean(centred * centred, D) + eps)
    return tl.where(mask, centred * scale, 0.0), scale


@triton.jit
def _means_of(
    z: tl.tensor, field: tl.tensor, F: tl.constexpr, G: tl.constexpr, BLOCK_G: tl.constexpr
) -> tl.tensor:
    """Where the fields' means lie in z. Their maxima lie F * G further on."""
    return z + ((field // F * F + field) * G)[:, None] + tl.arange(0, BLOCK_G)


@triton.jit(do_not_specialize=["fields"], do_not_specialize_on_alignment=["z"])
def squeeze_excite_plus_parts_kernel(
    z: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    fields: tl.int64,
    F: tl.constexpr,
    G: tl.constexpr,
    PART: tl.constexpr,
    STEP: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    field = span(tl.program_id(0), FIELDS)
    d, inside = _columns(G, PART, BLOCK_G, BLOCK_P)
    mask = (field < fields)[:, None, None] & inside
    values = load(_fields_of(x, x_stride, field, F, G * PART, STEP) + d, mask)
    means = _means_of(z, field, F, G, BLOCK_G)
    live = (field < fields)[:, None] & (tl.arange(0, BLOCK_G) < G)
    tl.store(means, tl.sum(values, 2) / PART, live)
    # tl.max skips NaN, which the mean carries to the same places.
    tl.store(means + F * G, tl.max(tl.where(mask, values, float("-inf")), 2), live)


@triton.jit(do_not_specialize=["fields"])
def squeeze_excite_plus_norm_kernel(
    out: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    eps: tl.float32,
    x: tl.tensor,
    x_stride: tl.tensor,
    fields: tl.int64,
    F: tl.constexpr,
    G: tl.constexpr,
    PART: tl.constexpr,
    STEP: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    D: tl.constexpr = G * PART
    field = span(tl.program_id(0), FIELDS)
    d, inside = _columns(G, PART, BLOCK_G, BLOCK_P)
    at, mask = field[:, None, None] * D + d, (field < fields)[:, None, None] & inside
    values = load(_fields_of(x, x_stride, field, F, D, STEP) + d, mask)
    y = _normalised(values, load(gates + at, mask), mask, eps, D)[0]
    if weight is not None:
        y *= load(weight + d.to(tl.int64) * weight_stride, inside)
    if bias is not None:
        y += load(bias + d.to(tl.int64) * bias_stride, inside)
    tl.store(out + at, y, mask)


@triton.jit(do_not_specialize=["fields"])
def squeeze_excite_plus_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    dgates: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    SUMS_STRIDE: tl.constexpr,
    dz: tl.tensor,
    dx: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    eps: tl.float32,
    x: tl.tensor,
    x_stride: tl.tensor,
    fields: tl.int64,
    F: tl.constexpr,
    G: tl.constexpr,
    PART: tl.constexpr,
    STEP: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    D: tl.constexpr = G * PART
    program = tl.program_id(0).to(tl.int64)
    d, inside = _columns(G, PART, BLOCK_G, BLOCK_P)
    dweight = tl.zeros((FIELDS, BLOCK_G, BLOCK_P), tl.float32)
    dbias = tl.zeros((FIELDS, BLOCK_G, BLOCK_P), tl.float32)
    for first in range(program * FIELDS, fields, tl.num_programs(0) * FIELDS):
        field = first + tl.arange(0, FIELDS).to(tl.int64)
        at, mask = field[:, None, None] * D + d, (field < fields)[:, None, None] & inside
        values = load(_fields_of(x, x_stride, field, F, D, STEP) + d, mask)
        g = load(_fields_of(grad, grad_stride, field, F, D, STEP) + d, mask)
        a = load(gates + at, mask)
        y, scale = _normalised(values, a, mask, eps, D)
        dweight += g * y
        dbias += g
        if weight is not None:
            g *= load(weight + d.to(tl.int64) * weight_stride, inside)
        if D == 2:  # the general form would cancel, as only a term in eps is left
            dy = scale * (eps * scale * scale) * (g - _mean(g, D))
        else:
            dy = scale * (g - _mean(g, D) - y * _mean(g * y, D))
        if dgates is not None:
            tl.store(dgates + at, dy * values, mask)
        if dx is not None:
            means = _means_of(dz, field, F, G, BLOCK_G)[:, :, None]
            live = (field < fields)[:, None, None] & (tl.arange(0, BLOCK_G) < G)[None, :, None]
            top = tl.max(tl.where(mask, values, float("-inf")), 2, keep_dims=True)
            is_top = mask & (values == top)
            ties = tl.maximum(tl.sum(is_top.to(tl.float32), 2, keep_dims=True), 1.0)
            share = tl.where(is_top, load(means + F * G, live) / ties, 0.0)
            tl.store(dx + at, tl.fma(dy, a, dy) + (load(means, live) / PART + share), mask)
    if weight_sums is not None:
        tl.store(weight_sums + program * SUMS_STRIDE + d, tl.sum(dweight, 0, True), inside)
    if bias_sums is not None:
        tl.store(bias_sums + program * SUMS_STRIDE + d, tl.sum(dbias, 0, True), inside)


def _inputs(
    c: SqueezeExcitePlus, groups: int, grad: Tensor | None = None
) -> tuple[int, dict[str, Any]]:
    """The programs that cover x, and what every kernel takes. The norm alone needs no parts."""
    batch, fields, width = c.x.shape
    block_g, block_p = block(groups, 512), block(width // groups, 512)
    held = max(1, 128 * (16 // c.x.element_size()) // (block_g * block_p))
    return triton.cdiv(batch * fields, held), dict(
        x=c.x,
        x_stride=c.x.stride(0),
        fields=batch * fields,
        F=fields,
        G=groups,
        PART=width // groups,
        STEP=math.gcd(8, width, c.x.stride(0), row_stride(grad)),
        FIELDS=held,
        BLOCK_G=block_g,
        BLOCK_P=block_p,
        enable_fp_fusion=False,  # a lone value must equal its own mean
    )


def _norm(c: SqueezeExcitePlus, gates: Tensor) -> dict[str, Any]:
    weight = c.norm_weight
    return dict(gates=gates, weight=weight, weight_stride=row_stride(weight), eps=c.eps)


def squeeze_excite_plus_parts(p: SqueezeExcitePlusParts) -> Launches:
    programs, inputs = _inputs(p.call, p.call.groups)
    yield Launch(squeeze_excite_plus_parts_kernel, programs, z=p.z, **inputs)


def squeeze_excite_plus_norm(p: SqueezeExcitePlusNorm) -> Launches:
    programs, inputs = _inputs(p.call, 1)
    yield Launch(
        squeeze_excite_plus_norm_kernel,
        programs,
        out=p.out,
        bias=p.call.norm_bias,
        bias_stride=row_stride(p.call.norm_bias),
        **_norm(p.call, p.gates),
        **inputs,
    )


def squeeze_excite_plus_norm_backward(p: SqueezeExcitePlusNormBackward) -> Launches:
    programs, inputs = _inputs(p.call, 1 if p.dx is None else p.call.groups, p.grad)
    sums_stride = max(row_stride(p.weight_sums), row_stride(p.bias_sums))
    yield Launch(
        squeeze_excite_plus_backward_kernel,
        p.blocks if sums_stride else programs,
        grad=p.grad,
        grad_stride=p.grad.stride(0),
        dgates=p.dgates,
        weight_sums=p.weight_sums,
        bias_sums=p.bias_sums,
        SUMS_STRIDE=sums_stride,
        dz=p.dz,
        dx=p.dx,
        **_norm(p.call, p.gates),
        **inputs,
    )
