"""MultiFS's penalties. A program takes a block of the table's rows."""

from typing import Any

import triton
import triton.language as tl

from ..ops.gate_penalties import GatePenalties, GatePenaltiesForwardInBlocks
from ..runtime.records import Pass
from .common import Launch, Launches, block, load, load_or, row_stride, sigmoid, span


@triton.jit
def _gates(
    gates: tl.tensor,
    t: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A block's rows and columns, its gates g, their derivatives, and for each scenario's gate
    the sum of the other scenarios' gates in its row."""
    i, c = span(tl.program_id(0), BLOCK_V)[:, None], tl.arange(0, BLOCK_C)[None, :]
    inside = (i < rows) & (c < C)
    g, slope = sigmoid(t * load(gates + i * STRIDE + c, inside))
    is_own = inside & (c > 0)
    own = tl.where(is_own, g, 0.0)
    # `total - own` loses its digits if that gate is most of the total. A row has at most one such
    # gate, and for it the others are summed directly.
    total = tl.sum(own, 1)[:, None]
    most = own > 0.75 * total
    others = tl.where(most, tl.sum(tl.where(most, 0.0, own), 1)[:, None], total - own)
    return i, c, tl.where(inside, g, 0.0), t * slope, tl.where(is_own, others, 0.0)


@triton.jit(do_not_specialize=["rows"])
def gate_penalties_forward_kernel(
    partials: tl.tensor,
    gates: tl.tensor,
    temperature: tl.tensor,
    fixed_temperature: tl.tensor,
    scale: tl.tensor,
    rows: tl.int64,
    STRIDE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    t = load_or(temperature, fixed_temperature)
    _, c, g, _, others = _gates(gates, t, rows, STRIDE, C, BLOCK_V, BLOCK_C)
    partials += tl.program_id(0).to(tl.int64) * (C + 1)
    tl.store(partials + c, tl.abs(scale) * tl.sum(g, 0)[None, :], c < C)
    products = tl.where((c > 0) & (C > 2), g * others, 0.0)
    tl.store(partials + C, 0.5 * scale * scale * tl.sum(products))  # each pair was added twice


@triton.jit(do_not_specialize=["rows", "grad_l1_stride"])
def gate_penalties_backward_kernel(
    grad_l1: tl.tensor,
    grad_l1_stride: tl.int64,
    grad_orthogonality: tl.tensor,
    dgates: tl.tensor,
    gates: tl.tensor,
    temperature: tl.tensor,
    fixed_temperature: tl.tensor,
    scale: tl.tensor,
    rows: tl.int64,
    STRIDE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    t, scale = load_or(temperature, fixed_temperature), tl.abs(scale)
    i, c, _, slope, others = _gates(gates, t, rows, STRIDE, C, BLOCK_V, BLOCK_C)
    dg = tl.where(c > 0, load_or(grad_orthogonality, 0.0) * scale * others, 0.0)
    if grad_l1 is not None:
        dg += load(grad_l1 + c * grad_l1_stride, c < C)
    tl.store(dgates + i * C + c, scale * slope * dg, (i < rows) & (c < C))


def _inputs(c: GatePenalties) -> dict[str, Any]:
    rows, columns = c.gates.shape
    return dict(
        gates=c.gates,
        temperature=c.temperature,
        fixed_temperature=c.fixed_temperature,
        scale=c.scale,
        rows=rows,
        STRIDE=c.gates.stride(0),
        C=columns,
        BLOCK_C=block(columns, 256),
    )


def gate_penalties_forward_in_blocks(p: GatePenaltiesForwardInBlocks) -> Launches:
    yield Launch(
        gate_penalties_forward_kernel,
        len(p.partials),
        partials=p.partials,
        **_inputs(p.call),
        BLOCK_V=p.rows,
        num_warps=8,
    )


def gate_penalties_backward(p: Pass[GatePenalties]) -> Launches:
    rows, columns = p.call.gates.shape
    block_v = 1024 // block(columns, 256)
    yield Launch(
        gate_penalties_backward_kernel,
        triton.cdiv(rows, block_v),
        grad_l1=p.grad_l1,
        grad_l1_stride=row_stride(p.grad_l1),
        grad_orthogonality=p.grad_orthogonality,
        dgates=p.dgates,
        **_inputs(p.call),
        BLOCK_V=block_v,
    )
