"""bilinear_linear's call and its two passes."""

from typing import NamedTuple

from torch import Tensor


class BilinearLinear(NamedTuple):
    x: Tensor
    weight: Tensor
    dense: Tensor
    bias: Tensor | None
    kind: str


class Forward(NamedTuple):
    call: BilinearLinear
    out: Tensor


class Backward(NamedTuple):
    call: BilinearLinear
    grad: Tensor
    dx: Tensor | None
    dweight: Tensor | None
    ddense: Tensor | None
    dbias: Tensor | None
