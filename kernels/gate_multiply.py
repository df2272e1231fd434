"""scale * sigmoid(z) * activation(h).

A sample is `gates` gates, each shared by `shared` elements. Element k of gate j lies at
j * gate_step + k * shared_step, which covers every way in which z broadcasts.
"""

import math
from typing import Any

import triton
import triton.language as tl

from ..ops.gate_multiply import (
    GateMultiply,
    GateMultiplyBackwardByGroup,
    GateMultiplyBackwardBySample,
)
from ..runtime.records import Pass
from .common import (
    KEEP_ASSERTS,
    Launch,
    Launches,
    activate,
    block,
    load,
    row_stride,
    sigmoid,
    span,
)

_TILE = 1024


@triton.jit
def _rows(
    z_rows: tl.tensor,
    group: tl.tensor,
    group_stride: tl.tensor,
    sample: tl.tensor,
    batch: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each sample's row of z, and whether it may be read."""
    live = sample < batch
    if group is None:
        row = tl.where(z_rows == 1, 0, sample)
    else:
        row = tl.load(group + sample * group_stride, live, other=0).to(tl.int64)
        known = (row >= 0) & (row < z_rows)
        tl.device_assert(known | ~live, "gatekern: group out of range")
        live &= known
    return row, live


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
    """For a tile of [samples, gates]: its mask, sigmoid(z), and the sigmoid's derivative."""
    row, live = _rows(z_rows, group, group_stride, sample, batch)
    mask = live[:, None] & (j < gates)[None, :]
    value, slope = sigmoid(load(z + row[:, None] * z_stride + j[None, :], mask))
    return mask, value, slope


@triton.jit
def _tile(gates: tl.tensor, BLOCK_B: tl.constexpr, BLOCK_G: tl.constexpr) -> tuple[tl.tensor, ...]:
    gate_blocks = tl.cdiv(gates, BLOCK_G)
    return span(tl.program_id(0) // gate_blocks, BLOCK_B), span(
        tl.program_id(0) % gate_blocks, BLOCK_G
    )


@triton.jit(do_not_specialize=["batch", "z_rows"])
def gate_multiply_forward_kernel(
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
    live, gate, _ = _gate(z, z_stride, z_rows, group, group_stride, sample, batch, j, gates)
    b = sample[:, None, None]
    for first in range(0, shared, BLOCK_S):
        k = (first + tl.arange(0, BLOCK_S)).to(tl.int64)[None, None, :]
        at, mask = j[None, :, None] * gate_step + k * shared_step, live[:, :, None] & (k < shared)
        x = load(h + b * h_stride + at, mask)
        value = activate(x, x, ACTIVATION)[0]
        tl.store(out + b * gates * shared + at, (scale * gate)[:, :, None] * value, mask)


@triton.jit(do_not_specialize=["batch", "z_rows"])
def gate_multiply_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    dh: tl.tensor,
    z_terms: tl.tensor,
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
    live, gate, slope = _gate(z, z_stride, z_rows, group, group_stride, sample, batch, j, gates)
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
    if z_terms is not None:
        tl.store(z_terms + sample[:, None] * gates + j[None, :], total * slope, live)


@triton.jit(do_not_specialize=["batch", "z_rows", "parts"])
def gate_multiply_backward_by_group_kernel(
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
    CHUNK: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    """A program picks one group's samples out of its part of the batch, so it needs one gate and
    one sum for each column, however many groups there are."""
    gate_blocks = tl.cdiv(gates, BLOCK_G)
    j, line = span(tl.program_id(0) % gate_blocks, BLOCK_G), tl.program_id(0) // gate_blocks
    part = (line // z_rows.to(tl.int32)).to(tl.int64)
    own = line - part * z_rows
    gate, slope = sigmoid(load(z + own * z_stride + j, j < gates))
    total = tl.zeros((BLOCK_G,), tl.float32)
    for first in range(part * CHUNK, batch, parts * CHUNK):
        sample = first + tl.arange(0, CHUNK).to(tl.int64)
        row, live = _rows(z_rows, group, group_stride, sample, batch)
        member = (live & (row == own)).to(tl.int32)
        so_far, members = tl.cumsum(member, 0), tl.sum(member, 0)
        sums = tl.zeros((BLOCK_G,), tl.float32)  # a long sum has two levels, or it would drift
        for done in range(0, members, BLOCK_B):
            n = done + tl.arange(0, BLOCK_B)[:, None]
            b = first + tl.sum((so_far <= n).to(tl.int32), 1)[:, None]  # the group's nth sample
            mask = (n < members) & (j < gates)
            g = scale * load(grad + b * grad_stride + j, mask)
            value, back = activate(load(h + b * h_stride + j, mask), g * gate, ACTIVATION)
            if dh is not None:
                tl.store(dh + b * gates + j, back, mask)
            sums += tl.sum(g * value, 0) * slope
        total += sums
    tl.store(partials + line.to(tl.int64) * gates + j, total, j < gates)


def _inputs(c: GateMultiply) -> dict[str, Any]:
    return dict(
        h=c.h,
        h_stride=c.h.stride(0),
        z=c.z,
        z_stride=c.z.stride(0),
        z_rows=len(c.z),
        group=c.group,
        group_stride=row_stride(c.group),
        batch=len(c.h),
        gates=math.prod(c.z.shape[1:]),
        scale=c.scale,
        ACTIVATION=c.activation,
        **KEEP_ASSERTS,
    )


def _tiled(kernel: Any, c: GateMultiply, **arguments: Any) -> Launch:
    gates = math.prod(c.z.shape[1:])
    shared = math.prod(c.h.shape[1:]) // gates
    if shared > 1 and c.z.shape[-1] == 1:
        gate_step, shared_step, block_s = shared, 1, block(shared, 256)
        block_g = block(gates, min(8, _TILE // block_s))  # 39 fields waste little of blocks of 8
    else:
        gate_step, shared_step, block_g = 1, gates, block(gates, 256)
        block_s = block(shared, 4)
    block_b = _TILE // (block_g * block_s)
    return Launch(
        kernel,
        triton.cdiv(len(c.h), block_b) * triton.cdiv(gates, block_g),
        **arguments,
        **_inputs(c),
        shared=shared,
        gate_step=gate_step,
        shared_step=shared_step,
        BLOCK_B=block_b,
        BLOCK_G=block_g,
        BLOCK_S=block_s,
    )


def gate_multiply_forward(p: Pass[GateMultiply]) -> Launches:
    yield _tiled(gate_multiply_forward_kernel, p.call, out=p.out)


def gate_multiply_backward_by_sample(p: GateMultiplyBackwardBySample) -> Launches:
    kernel, stride = gate_multiply_backward_kernel, p.grad.stride(0)
    yield _tiled(kernel, p.call, grad=p.grad, grad_stride=stride, dh=p.dh, z_terms=p.z_terms)


def gate_multiply_backward_by_group(p: GateMultiplyBackwardByGroup) -> Launches:
    c, parts = p.call, len(p.partials)
    gates = math.prod(c.z.shape[1:])
    block_g = block(gates, 128)
    yield Launch(
        gate_multiply_backward_by_group_kernel,
        parts * len(c.z) * triton.cdiv(gates, block_g),
        grad=p.grad,
        grad_stride=p.grad.stride(0),
        dh=p.dh,
        partials=p.partials,
        parts=parts,
        **_inputs(c),
        CHUNK=64,
        BLOCK_B=min(16, 512 // block_g),  # 16 values for each thread
        BLOCK_G=block_g,
        num_warps=1,
    )
