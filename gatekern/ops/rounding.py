"""Stochastic rounding to half precision, with which the optimizers write half-precision weights.

A value that lies 30% of the way from one half-precision number to the next is rounded up 30% of the
time, so small steps are kept on average. The random bits are `hash(step) + place * golden ratio`,
where `place` is the element's index, so a run repeats exactly, and on every replica.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.op import Op
from ..runtime.records import Allocator, kernel


class Rounding(NamedTuple):
    weight: Tensor  # [1, n], in half precision
    values: Tensor  # float32 [1, n]
    step: Tensor  # int32


@kernel("cpu", "gpu")
class RoundingInPlace(NamedTuple):
    call: Rounding
    out: Tensor  # the weight


HALF_TYPES = torch.bfloat16, torch.float16
_GOLDEN = 0x9E3779B1 - 2**32  # all of the arithmetic is modulo 2^32


def _shifted(bits: Tensor, places: int) -> Tensor:
    """A right shift of int32 bits that fills with zeros, as if they were unsigned."""
    return (bits >> places) & ((1 << 32 - places) - 1)


def rounded(x: Tensor, dtype: torch.dtype, place: Tensor, step: Tensor) -> Tensor:
    """Rounds the float32 x to `dtype`. `place` is each element's index, and `step` is int32."""
    if dtype not in HALF_TYPES:
        return x.to(dtype)
    offset = step * _GOLDEN
    offset = (offset ^ _shifted(offset, 16)) * (0x85EBCA6B - 2**32)
    offset = (offset ^ _shifted(offset, 13)) * (0xC2B2AE35 - 2**32)
    # Lifted by its least normal number, a float16 subnormal has a normal number's spacing.
    dropped, least = (13, 2.0**-14) if dtype == torch.float16 else (16, 0.0)
    lift = (x.abs() < least) * torch.where(x < 0, -least, least).float()
    bits = (x + lift).view(torch.int32) + _shifted(place.int() * _GOLDEN + offset, 32 - dropped)
    return torch.where(x.isnan(), x, (bits & -(1 << dropped)).view(x.dtype) - lift).to(dtype)


class _Op(Op[Rounding]):
    eager_only = True

    def check(self, c: Rounding) -> None:
        checks.tensor("a weight", c.weight, HALF_TYPES)
        checks.tensor("its values", c.values, [torch.float32], c.weight)
        checks.shape("its values", c.values, "the weight's", *c.weight.shape)
        checks.tensor("step", c.step, [torch.int32], c.weight)
        checks.shape("step", c.step, "[]")

    def formula(self, c: Rounding) -> tuple[Tensor]:
        place = torch.arange(c.values.numel(), device=c.values.device)
        return (c.weight.copy_(rounded(c.values, c.weight.dtype, place, c.step)),)

    def allocate(self, c: Rounding, empty: Allocator, training: bool) -> RoundingInPlace:
        return RoundingInPlace(call=c, out=c.weight)


op = _Op("rounding", Rounding)


def round_into(weight: Tensor, values: Tensor, step: Tensor) -> None:
    """`weight.copy_(values)`, rounded stochastically. The bits of `step` seed the draws."""
    packed, seed = weight.contiguous(), step.to(weight.device).view(torch.int32)
    call = Rounding(weight=packed.view(1, -1), values=values.reshape(1, -1), step=seed)
    op.prepare(call)()
    if packed is not weight:
        weight.copy_(packed)
