"""Stochastic rounding to half precision, which is exact on average.

A value goes to each of its two neighbours as often as it is near to it. The draw is a hash of the
step plus the element's place times the golden ratio, so a run repeats, on every replica too.

How the optimizers write a dense step into a half-precision weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.dispatch import Runners
from ..runtime.op import NoBackward, Op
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
    return (bits >> places) & ((1 << 32 - places) - 1)


def rounded(x: Tensor, dtype: torch.dtype, place: Tensor, step: Tensor) -> Tensor:
    """x is float32, and `step` is int32."""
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


def formula(weight: Tensor, values: Tensor, step: Tensor) -> tuple[Tensor]:
    place = torch.arange(values.numel(), device=values.device)
    return (weight.copy_(rounded(values, weight.dtype, place, step)),)


class _Op(Op[Rounding, RoundingInPlace, NoBackward]):
    def check(self, c: Rounding) -> None:
        checks.tensor("a weight", c.weight, HALF_TYPES)
        checks.tensor("its values", c.values, [torch.float32], c.weight)
        checks.shape("its values", c.values, "the weight's", *c.weight.shape)
        checks.tensor("step", c.step, [torch.int32], c.weight)
        checks.shape("step", c.step, "[]")

    def formula(self, c: Rounding) -> tuple[Tensor]:
        return formula(*c)

    def allocate(self, c: Rounding, empty: Allocator, training: bool) -> RoundingInPlace:
        return RoundingInPlace(call=c, out=c.weight)


_runners = Runners(_Op("rounding", Rounding, RoundingInPlace, NoBackward))


def round_into(weight: Tensor, values: Tensor, step: Tensor) -> None:
    """`weight.copy_(values)`, rounded stochastically. The bits of `step` seed the draws."""
    packed, seed = weight.contiguous(), step.to(weight.device).view(torch.int32)
    call = Rounding(weight=packed.view(1, -1), values=values.reshape(1, -1), step=seed)
    _runners.prepare(call)()
    if packed is not weight:
        weight.copy_(packed)
