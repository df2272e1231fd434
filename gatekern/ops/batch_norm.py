"""BatchNorm in training mode on a CPU, with its sums over the batch in float64.

PyTorch's own CPU kernel keeps one running float32 sum for each column. FiBiNET++ normalises B * F
rows, over which such a sum drifts: at B 4096 and F 35, its table's gradient erred by 5e-3.

The op is not public. `gatekern.nn.mlp.BatchNorm` calls it, and keeps the running statistics.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.op import Op
from ..runtime.records import Allocator, Record
from .common import compute_type


class BatchNorm(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    eps: float


class _Op(Op[BatchNorm]):
    # The state is a second copy of the moments, for backward to read.
    outputs, detached = ("out", "moments", "state"), ("moments",)
    forward_kernels = backward_kernels = ("cpu",)

    def check(self, c: BatchNorm) -> None:
        checks.tensor("x", c.x, checks.FLOATS)
        if c.x.dim() != 2:
            raise checks.wrong_shape("x", c.x, "[N, C]")
        for name, t in (("weight", c.weight), ("bias", c.bias)):
            checks.tensor(name, t, checks.FLOATS, c.x)
            checks.shape(name, t, "[C]", c.x.shape[1])

    def formula(self, c: BatchNorm) -> tuple[Tensor, Tensor]:
        """torch.sum adds in a tree, so it does not drift."""
        x = c.x.to(compute_type(c.x, c.weight, c.bias))
        mean = x.mean(0)
        variance = (x - mean).square().mean(0)
        out = torch.addcmul(c.bias, x - mean, c.weight * (variance + c.eps).rsqrt())
        return out.to(c.x.dtype), torch.stack([mean, variance]).detach()

    def allocate(self, c: BatchNorm, empty: Allocator, training: bool) -> Record:
        moments, state = (empty(c.x, (2, c.x.shape[1]), torch.float32) for _ in range(2))
        return self.Forward(call=c, out=empty(c.x), moments=moments, state=state)


op = _Op("batch_norm", BatchNorm)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, by the moments of each column of x.

    Args:
        x: `[N, C]`, with at least one row.
        weight: `[C]`.
        bias: `[C]`.
        eps: is added to the variance.

    Returns:
        The result, `[N, C]`, and the means and biased variances, `[2, C]`, which have no gradient.
    """
    out, moments = op.run(BatchNorm(x=x, weight=weight, bias=bias, eps=float(eps)))[:2]
    return out, moments
