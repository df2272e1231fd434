"""MultiFS's penalties. A program takes a block of the table's rows."""

import triton
import triton.language as tl
from torch import Tensor

from .common import block, ceil_div, load, sigmoid, span


@triton.jit
def _gates(
    gates: tl.tensor,
    temperature: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The rows and columns, their sigmoids and slopes, and the sum of each own gate's partners."""
    i, c = span(tl.program_id(0), BLOCK_V)[:, None], tl.arange(0, BLOCK_C)[None, :]
    inside, t = (i < rows) & (c < C), tl.load(temperature).to(tl.float32)
    g, slope = sigmoid(t * load(gates + i * STRIDE + c, inside))
    is_own = inside & (c > 0)
    own = tl.where(is_own, g, 0.0)
    # The total less the gate itself cancels only for a gate that is most of the total, and a row
    # has at most one.
    total = tl.sum(own, 1)[:, None]
    most = own > 0.75 * total
    others = tl.where(most, tl.sum(tl.where(most, 0.0, own), 1)[:, None], total - own)
    return i, c, tl.where(inside, g, 0.0), t * slope, tl.where(is_own, others, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    partials: tl.tensor,
    gates: tl.tensor,
    temperature: tl.tensor,
    rows: tl.int64,
    STRIDE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    _, c, g, _, others = _gates(gates, temperature, rows, STRIDE, C, BLOCK_V, BLOCK_C)
    partials += tl.program_id(0).to(tl.int64) * (C + 1)
    tl.store(partials + c, tl.sum(g, 0)[None, :], c < C)
    products = tl.where((c > 0) & (C > 2), g * others, 0.0)
    tl.store(partials + C, 0.5 * tl.sum(products))  # each pair came twice


@triton.jit(do_not_specialize=["rows", "grad_l1_stride"])
def _backward(
    grad_l1: tl.tensor,
    grad_l1_stride: tl.int64,
    grad_orthogonality: tl.tensor,
    dgates: tl.tensor,
    scale: tl.tensor,
    gates: tl.tensor,
    temperature: tl.tensor,
    rows: tl.int64,
    STRIDE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    i, c, _, slope, others = _gates(gates, temperature, rows, STRIDE, C, BLOCK_V, BLOCK_C)
    through_products = tl.where(c > 0, tl.load(grad_orthogonality) * scale * others, 0.0)
    dg = load(grad_l1 + c * grad_l1_stride, c < C) + through_products
    tl.store(dgates + i * C + c, scale * slope * dg, (i < rows) & (c < C))


def gate_penalties_forward(
    gates: Tensor, temperature: Tensor, scale: float, block_v: int, partials: Tensor
) -> None:
    rows, columns = gates.shape
    sizes = gates.stride(0), columns, block_v, block(columns, 256)
    _forward[(len(partials),)](partials, gates, temperature, rows, *sizes, num_warps=8)


def gate_penalties_backward(
    gates: Tensor,
    temperature: Tensor,
    scale: float,
    grad_l1: Tensor,
    grad_orthogonality: Tensor,
    dgates: Tensor,
) -> None:
    rows, columns = gates.shape
    block_c = block(columns, 256)
    block_v = 1024 // block_c
    incoming = grad_l1, grad_l1.stride(0), grad_orthogonality
    sizes = gates.stride(0), columns, block_v, block_c
    _backward[(ceil_div(rows, block_v),)](
        *incoming, dgates, abs(scale), gates, temperature, rows, *sizes
    )
