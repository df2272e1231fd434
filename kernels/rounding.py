"""Stochastic rounding to half precision, as gatekern/ops/rounding.py defines it."""

import triton
import triton.language as tl

from ..ops.rounding import RoundingInPlace
from .common import Launch, Launches, span


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr, place: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Rounds float32 values stochastically, to float32 values that DTYPE holds exactly."""
    if tl.float32 != DTYPE:
        offset = tl.load(step).to(tl.uint32) * 0x9E3779B1
        offset = (offset ^ offset >> 16) * 0x85EBCA6B
        offset = (offset ^ offset >> 13) * 0xC2B2AE35
        DROPPED: tl.constexpr = 13 if tl.float16 == DTYPE else 16
        LEAST: tl.constexpr = 2.0**-14 if tl.float16 == DTYPE else 0.0
        lift = tl.where(tl.abs(x) < LEAST, tl.where(x < 0, -LEAST, LEAST), 0.0)
        noise = (place.to(tl.uint32) * 0x9E3779B1 + offset) >> (32 - DROPPED)
        bits = ((x + lift).to(tl.uint32, bitcast=True) + noise) >> DROPPED << DROPPED
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True) - lift, x)
    return x


@triton.jit
def rounding_kernel(
    weight: tl.tensor, values: tl.tensor, step: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = span(tl.program_id(0), BLOCK)
    x = tl.load(values + at, at < n)
    tl.store(weight + at, rounded(x, weight.dtype.element_ty, at, step), at < n)


def rounding_in_place(p: RoundingInPlace) -> Launches:
    n = p.out.numel()
    yield Launch(rounding_kernel, triton.cdiv(n, 1024), **p.call._asdict(), n=n, BLOCK=1024)
