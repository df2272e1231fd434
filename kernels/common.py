"""Element-wise formulas and small helpers that the kernels share."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

# Triton drops device_assert without `debug`, and with it also checks every int32 sum for overflow.
KEEP_ASSERTS = {"debug": True, "sanitize_overflow": False}


class Launch:
    """One launch, with the kernel's arguments and Triton's options by name."""

    def __init__(self, kernel: Any, programs: int, across: int = 1, /, **arguments: Any) -> None:
        self.kernel, self.grid, self.arguments = kernel, (programs, across, 1), arguments


Launches = Iterator[Launch]


def row_stride(t: Tensor | None) -> int:
    return 0 if t is None else t.stride(0)


def block(size: int, at_most: int, at_least: int = 1) -> int:
    """The smallest power of two that is at least `size`, clamped to the given bounds."""
    return max(at_least, min(at_most, 1 << (size - 1).bit_length()))


@triton.jit
def span(index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The 64-bit positions in block number `index`."""
    return index.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def load_or(pointer: tl.tensor, if_absent: tl.tensor) -> tl.tensor:
    if pointer is not None:
        if_absent = tl.load(pointer).to(tl.float32)
    return if_absent


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")  # the default is TF32


@triton.jit
def sigmoid(u: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """sigmoid(u) and its derivative, as sigmoid(u) * sigmoid(-u), which is accurate at any u."""
    e = tl.exp(-tl.abs(u))
    high = 1.0 / (1.0 + e)
    low = e * high
    return tl.where(u < 0, low, high), low * high


@triton.jit
def _tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    s, slope = sigmoid(2.0 * x)
    near = tl.where(tl.abs(x) < 0.25, x, 0.0)  # 2s - 1 cancels here: use the Taylor series
    q = near * near
    series = near + near * q * (-1 / 3 + q * (2 / 15 + q * (-17 / 315 + q * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.25, series, 2.0 * s - 1.0), 4.0 * slope


@triton.jit
def _gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # The normal tail by the fit in csrc/maths.h. 1 + erf(x) would cancel for negative x.
    t = 1.0 / (1.0 + 0.3 * tl.abs(x))
    p = -0.0536865331 + t * (0.206356689 + t * (-0.157204971 + t * 0.0356752351))
    p = 0.119629294 + t * (0.120754026 + t * (0.0999130383 + t * (0.128563136 + t * p)))
    bell = tl.exp(-0.5 * x * x)
    tail = bell * t * p
    cdf = tl.where(x < 0, tail, 1.0 - tail)
    return x * cdf, cdf + x * 0.398942280 * bell


@triton.jit
def activate(x: tl.tensor, grad: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """activation(h), and `grad` times the activation's derivative."""
    if KIND == "identity":
        value = x
    elif KIND == "relu":  # NaN passes, as in torch.relu
        value = tl.where(x <= 0, 0.0, x)
        grad = tl.where(x <= 0, 0.0, grad)
    else:
        if KIND == "sigmoid":
            value, slope = sigmoid(x)
        elif KIND == "tanh":
            value, slope = _tanh(x)
        elif KIND == "gelu":
            value, slope = _gelu(x)
        else:
            s, slope = sigmoid(x)
            value, slope = x * s, s + x * slope
        grad = grad * slope
    return value, grad
