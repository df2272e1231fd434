"""scale * sigmoid(z) * activation(h).

A sample is `gates` gates, each shared by `shared` elements. Element k of gate j lies at
j * gate_step + k * shared_step, which covers every way in which z broadcasts.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .common import KEEP_ASSERTS, activate, block, ceil_div, load, row_stride, sigmoid, span

_TILE = 1024


@triton.jit
def _gate(
    z: tl.tensor,
    z_stride: tl.tensor,
    z_rows: tl.tensor,
    group: tl.tensor,
    group_stride: tl.tensor,
    sample: tl.tensor,
    batch: tl.tensor,
    j: tl.tensor,
    gates: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Each sample's row of z, then the [sample, j] tile's mask, sigmoid and slope."""
    live = sample < batch
    if group is None:
        row = tl.where(z_rows == 1, 0, sample)
    else:
        row = tl.load(group + sample * group_stride, live, other=0).to(tl.int64)
        known = (row >= 0) & (row < z_rows)
        tl.device_assert(known | ~live, "gatekern: group out of range")
        live &= known
    mask = live[:, None] & (j < gates)[None, :]
    value, slope = sigmoid(load(z + row[:, None] * z_stride + j[None, :], mask))
    return row, mask, value, slope


@triton.jit
def _tile(gates: tl.tensor, BLOCK_B: tl.constexpr, BLOCK_G: tl.constexpr) -> tuple[tl.tensor, ...]:
    gate_blocks = tl.cdiv(gates, BLOCK_G)
    return span(tl.program_id(0) // gate_blocks, BLOCK_B), span(
        tl.program_id(0) % gate_blocks, BLOCK_G
    )


@triton.jit(do_not_specialize=["batch", "z_rows"])
def _forward(
    out: tl.tensor,
    h: tl.tensor,
    h_stride: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    z_rows: tl.int64,
    group: tl.tensor,
    group_stride: tl.tensor,
    batch: tl.int64,
    gates: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    shared: tl.tensor,
    gate_step: tl.tensor,
    shared_step: tl.tensor,
    BLOCK_B: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    sample, j = _tile(gates, BLOCK_B, BLOCK_G)
    _, live, gate, _ = _gate(z, z_stride, z_rows, group, group_stride, sample, batch, j, gates)
    b = sample[:, None, None]
    for first in range(0, shared, BLOCK_S):
        k = (first + tl.arange(0, BLOCK_S)).to(tl.int64)[None, None, :]
        at, mask = j[None, :, None] * gate_step + k * shared_step, live[:, :, None] & (k < shared)
        x = load(h + b * h_stride + at, mask)
        value = activate(x, x, ACTIVATION)[0]
        tl.store(out + b * gates * shared + at, (scale * gate)[:, :, None] * value, mask)


@triton.jit(do_not_specialize=["batch", "z_rows"])
def _backward(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    dh: tl.tensor,
    dz: tl.tensor,
    h: tl.tensor,
    h_stride: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    z_rows: tl.int64,
    group: tl.tensor,
    group_stride: tl.tensor,
    batch: tl.int64,
    gates: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    shared: tl.tensor,
    gate_step: tl.tensor,
    shared_step: tl.tensor,
    BLOCK_B: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    sample, j = _tile(gates, BLOCK_B, BLOCK_G)
    _, live, gate, slope = _gate(z, z_stride, z_rows, group, group_stride, sample, batch, j, gates)
    b = sample[:, None, None]
    total = tl.zeros((BLOCK_B, BLOCK_G), tl.float32)
    for start in range(0, shared, 256 * BLOCK_S):  # a long sum has two levels, or it would drift
        sums = tl.zeros((BLOCK_B, BLOCK_G, BLOCK_S), tl.float32)
        for first in range(start, tl.minimum(start + 256 * BLOCK_S, shared), BLOCK_S):
            k = (first + tl.arange(0, BLOCK_S)).to(tl.int64)[None, None, :]
            at, mask = (
                j[None, :, None] * gate_step + k * shared_step,
                live[:, :, None] & (k < shared),
            )
            g = scale * load(grad + b * grad_stride + at, mask)
            x = load(h + b * h_stride + at, mask)
            value, back = activate(x, g * gate[:, :, None], ACTIVATION)
            if dh is not None:
                tl.store(dh + b * gates * shared + at, back, mask)
            sums += g * value
        total += tl.sum(sums, 2)
    if dz is not None:
        tl.store(dz + sample[:, None] * gates + j[None, :], total * slope, live)


@triton.jit(do_not_specialize=["batch", "z_rows", "parts"])
def _backward_by_group(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    dh: tl.tensor,
    partials: tl.tensor,
    parts: tl.int32,
    h: tl.tensor,
    h_stride: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    z_rows: tl.int64,
    group: tl.tensor,
    group_stride: tl.tensor,
    batch: tl.int64,
    gates: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    part, j = tl.program_id(0) % parts, span(tl.program_id(0) // parts, BLOCK_G)
    groups = tl.arange(0, GROUPS)
    sums = tl.zeros((GROUPS, BLOCK_B, BLOCK_G), tl.float32)
    for first in range(part.to(tl.int64) * BLOCK_B, batch, parts * BLOCK_B):
        sample = first + tl.arange(0, BLOCK_B).to(tl.int64)
        row, mask, gate, slope = _gate(
            z, z_stride, z_rows, group, group_stride, sample, batch, j, gates
        )
        b = sample[:, None]
        g = scale * load(grad + b * grad_stride + j, mask)
        value, back = activate(load(h + b * h_stride + j, mask), g * gate, ACTIVATION)
        if dh is not None:
            tl.store(dh + b * gates + j, back, mask)
        # A choice, not a product with a one-hot matrix: that would spread a NaN to every group.
        sums += tl.where(
            groups[:, None, None] == row[None, :, None], (g * value * slope)[None], 0.0
        )
    at = (part * z_rows + groups[:, None]) * gates + j
    tl.store(partials + at, tl.sum(sums, 1), (groups[:, None] < z_rows) & (j < gates))


def _inputs(
    h: Tensor, z: Tensor, group: Tensor | None, scale: float, activation: str
) -> tuple[Any, ...]:
    gates = math.prod(z.shape[1:])
    return (
        h,
        h.stride(0),
        z,
        z.stride(0),
        len(z),
        group,
        row_stride(group),
        len(h),
        gates,
        scale,
        activation,
    )


def _tiling(h: Tensor, z: Tensor) -> tuple[tuple[int], tuple[int, ...]]:
    gates = math.prod(z.shape[1:])
    shared = math.prod(h.shape[1:]) // gates
    if shared > 1 and z.shape[-1] == 1:
        steps, block_s = (shared, 1), block(shared, 256)
        block_g = block(gates, min(8, _TILE // block_s))  # 39 fields waste little of blocks of 8
    else:
        steps, block_g = (1, gates), block(gates, 256)
        block_s = block(shared, 4)
    block_b = _TILE // (block_g * block_s)
    grid = (ceil_div(len(h), block_b) * ceil_div(gates, block_g),)
    return grid, (shared, *steps, block_b, block_g, block_s)


def gate_multiply_forward(
    h: Tensor, z: Tensor, group: Tensor | None, scale: float, activation: str, out: Tensor
) -> None:
    grid, tiling = _tiling(h, z)
    _forward[grid](out, *_inputs(h, z, group, scale, activation), *tiling, **KEEP_ASSERTS)


def gate_multiply_backward(
    h: Tensor,
    z: Tensor,
    group: Tensor | None,
    scale: float,
    activation: str,
    grad: Tensor,
    dh: Tensor | None,
    dz: Tensor | None,
) -> None:
    """dz has one row per sample, even where samples share a row of z."""
    grid, tiling = _tiling(h, z)
    inputs = _inputs(h, z, group, scale, activation)
    _backward[grid](grad, grad.stride(0), dh, dz, *inputs, *tiling, **KEEP_ASSERTS)


def gate_multiply_backward_by_group(
    h: Tensor,
    z: Tensor,
    group: Tensor | None,
    scale: float,
    activation: str,
    grad: Tensor,
    dh: Tensor | None,
    partials: Tensor,
) -> None:
    """For a few rows of z, each as wide as a sample. The rows of `partials` add up to dz."""
    gates, parts = math.prod(z.shape[1:]), len(partials)
    block_g = block(gates, 128)
    inputs = _inputs(h, z, group, scale, activation)
    _backward_by_group[(parts * ceil_div(gates, block_g),)](
        grad,
        grad.stride(0),
        dh,
        partials,
        parts,
        *inputs,
        block(len(z), len(z) * 2),
        2048 // h.element_size() // block_g,  # 16 bytes for each of 128 threads
        block_g,
        **KEEP_ASSERTS,
    )
