"""MultiFS's masked lookup. A program takes a block of the positions in `ids`."""

from typing import Any

import triton
import triton.language as tl

from ..ops.masked_embedding import (
    MaskedEmbedding,
    MaskedEmbeddingBackwardByPosition,
    positions_per_block,
)
from ..runtime.records import Pass
from .common import KEEP_ASSERTS, Launch, Launches, block, load, load_or, row_stride, sigmoid, span

_VARYING = ["positions", "rows", "padding", "per_sample", "ids_stride"]


@triton.jit
def _locate(
    ids: tl.tensor,
    ids_stride: tl.tensor,
    scenario: tl.tensor,
    scenario_stride: tl.tensor,
    positions: tl.tensor,
    per_sample: tl.tensor,
    rows: tl.tensor,
    padding: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each position, its sample, slot, id and gate column, and whether the tables may be read."""
    at = span(tl.program_id(0), BLOCK_N)
    inside, sample = at < positions, at // per_sample
    slot = at - sample * per_sample
    i = tl.load(ids + sample * ids_stride + slot, inside, other=0).to(tl.int64)
    k = tl.load(scenario + sample * scenario_stride, inside, other=0).to(tl.int64)
    good_id, good_scenario = (i >= 0) & (i < rows), (k >= 0) & (k < COLUMNS - 1)
    tl.device_assert(good_id | ~inside, "gatekern: id out of range")
    tl.device_assert(good_scenario | ~inside, "gatekern: scenario out of range")
    return at, sample, slot, i, 1 + k, inside & good_id & good_scenario & (i != padding)


@triton.jit
def _masks(
    logits: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    threshold: tl.tensor,
    t: tl.tensor,
    scale: tl.tensor,
    HARD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The mask m = q * s + (1 - q) * o, of the shared gate s, the own gate o and q = [s > limit].

    Returns m, s, q, where q passes a gradient, s - o, and the derivatives of s and of o.
    """
    shared, own = load(logits, live), load(logits + column, live)
    if HARD:
        s, o = tl.where(shared > 0, scale, 0.0), tl.where(own > 0, scale, 0.0)
        m = tl.maximum(s, o)
        zero = tl.zeros_like(s)
        q, passes, s_slope, o_slope = zero, zero > 0, zero, zero
    else:
        limit = tl.load(threshold).to(tl.float32)
        s, s_slope = sigmoid(t * shared)
        o, o_slope = sigmoid(t * own)
        s, o, s_slope, o_slope = scale * s, scale * o, scale * t * s_slope, scale * t * o_slope
        q = tl.where(s > limit, 1.0, tl.where(s <= limit, 0.0, s + limit))  # a NaN stays one
        m = q * s + (1.0 - q) * o
        passes = live & ~(s <= limit)
    return tl.where(live, m, 0.0), tl.where(live, s, 0.0), q, passes, s - o, s_slope, o_slope


@triton.jit(do_not_specialize=_VARYING)
def masked_embedding_forward_kernel(
    out: tl.tensor,
    shared: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.int64,
    scenario: tl.tensor,
    scenario_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    threshold: tl.tensor,
    temperature: tl.tensor,
    fixed_temperature: tl.tensor,
    scale: tl.tensor,
    positions: tl.int64,
    per_sample: tl.int64,
    rows: tl.int64,
    padding: tl.int64,
    HARD: tl.constexpr,
    LOOKED_UP: tl.constexpr,
    D: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    at, sample, slot, i, column, live = _locate(
        ids,
        ids_stride,
        scenario,
        scenario_stride,
        positions,
        per_sample,
        rows,
        padding,
        COLUMNS,
        BLOCK_N,
    )
    d, t = tl.arange(0, BLOCK_D)[None, :], load_or(temperature, fixed_temperature)
    row = sample * weight_stride + slot * D if LOOKED_UP else i * weight_stride
    w = load(weight + row[:, None] + d, live[:, None] & (d < D))
    masks = _masks(gates + i * gates_stride, column, live, threshold, t, scale, HARD)
    to, inside = at[:, None] * D + d, (at < positions)[:, None] & (d < D)
    tl.store(out + to, masks[0][:, None] * w, inside)
    if shared is not None:
        tl.store(shared + to, masks[1][:, None] * w, inside)


@triton.jit(do_not_specialize=_VARYING)
def masked_embedding_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    grad_shared: tl.tensor,
    grad_shared_stride: tl.tensor,
    drows: tl.tensor,
    DROWS_STRIDE: tl.constexpr,
    gate_terms: tl.tensor,
    TERMS_STRIDE: tl.constexpr,
    keys: tl.tensor,
    threshold_partials: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.int64,
    scenario: tl.tensor,
    scenario_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    threshold: tl.tensor,
    temperature: tl.tensor,
    fixed_temperature: tl.tensor,
    scale: tl.tensor,
    positions: tl.int64,
    per_sample: tl.int64,
    rows: tl.int64,
    padding: tl.int64,
    HARD: tl.constexpr,
    LOOKED_UP: tl.constexpr,
    D: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    at, sample, slot, i, column, live = _locate(
        ids,
        ids_stride,
        scenario,
        scenario_stride,
        positions,
        per_sample,
        rows,
        padding,
        COLUMNS,
        BLOCK_N,
    )
    d, t = tl.arange(0, BLOCK_D)[None, :], load_or(temperature, fixed_temperature)
    inside, readable = at < positions, live[:, None] & (d < D)
    g = load(grad + (sample * grad_stride + slot * D)[:, None] + d, readable)
    if grad_shared is not None:
        gs = load(grad_shared + (sample * grad_shared_stride + slot * D)[:, None] + d, readable)
    m, s, q, passes, gap, s_slope, o_slope = _masks(
        gates + i * gates_stride, column, live, threshold, t, scale, HARD
    )
    if keys is not None:
        tl.store(keys + at, tl.where(live, i, -1), inside)
    if drows is not None:
        value = m[:, None] * g
        if grad_shared is not None:
            value += s[:, None] * gs
        tl.store(drows + at[:, None] * DROWS_STRIDE + d, value, inside[:, None] & (d < D))
    if gate_terms is not None or threshold_partials is not None:
        row = sample * weight_stride + slot * D if LOOKED_UP else i * weight_stride
        w = load(weight + row[:, None] + d, readable)
        dm = tl.sum(g * w, 1)
        through_step = tl.where(passes, dm * gap, 0.0)
        if threshold_partials is not None:
            tl.store(threshold_partials + tl.program_id(0), -tl.sum(through_step))
        if gate_terms is not None:
            ds = dm * q + through_step
            if grad_shared is not None:
                ds += tl.sum(gs * w, 1)
            for first in range(0, COLUMNS, 4):
                c = first + tl.arange(0, 4)[None, :]
                own = tl.where(c == column[:, None], (dm * (1.0 - q) * o_slope)[:, None], 0.0)
                both = tl.where(live[:, None], tl.where(c == 0, (ds * s_slope)[:, None], own), 0.0)
                tl.store(
                    gate_terms + at[:, None] * TERMS_STRIDE + c,
                    both,
                    inside[:, None] & (c < COLUMNS),
                )


def _launch(kernel: Any, c: MaskedEmbedding, block_n: int, **arguments: Any) -> Launch:
    width, positions = c.weight.shape[-1], c.ids.numel()
    return Launch(
        kernel,
        triton.cdiv(positions, block_n),
        **arguments,
        weight=c.weight,
        weight_stride=c.weight.stride(0),
        ids=c.ids,
        ids_stride=c.ids.stride(0),
        scenario=c.scenario,
        scenario_stride=c.scenario.stride(0),
        gates=c.gates,
        gates_stride=c.gates.stride(0),
        threshold=c.threshold,
        temperature=c.temperature,
        fixed_temperature=c.fixed_temperature,
        scale=c.scale,
        positions=positions,
        per_sample=positions // len(c.ids),
        rows=len(c.gates),
        padding=c.padding,
        HARD=c.hard,
        LOOKED_UP=c.looked_up,
        D=width,
        COLUMNS=c.gates.shape[1],
        BLOCK_N=block_n,
        BLOCK_D=block(width, 1024),
        **KEEP_ASSERTS,
    )


def masked_embedding_forward(p: Pass[MaskedEmbedding]) -> Launches:
    block_n = positions_per_block(p.call.weight.shape[-1])
    yield _launch(masked_embedding_forward_kernel, p.call, block_n, out=p.out, shared=p.shared)


def masked_embedding_backward_by_position(p: MaskedEmbeddingBackwardByPosition) -> Launches:
    yield _launch(
        masked_embedding_backward_kernel,
        p.call,
        p.block,
        grad=p.grad,
        grad_stride=p.grad.stride(0),
        grad_shared=p.grad_shared,
        grad_shared_stride=row_stride(p.grad_shared),
        drows=p.drows,
        DROWS_STRIDE=row_stride(p.drows),
        gate_terms=p.gate_terms,
        TERMS_STRIDE=row_stride(p.gate_terms),
        keys=p.keys,
        threshold_partials=p.threshold_partials,
    )
