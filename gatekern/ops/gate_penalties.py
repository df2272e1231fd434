"""MultiFS's two penalties, in one pass over the table of gates."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, Pass, Record, kernel
from . import sums
from .common import (
    check_temperature,
    compute_type,
    sigmoid,
    split_temperature,
    temperature_of,
    without_autocast,
)
from .sums import AddUp


class GatePenalties(NamedTuple):
    gates: Tensor
    temperature: Tensor | None
    fixed_temperature: float  # where `temperature` is None
    scale: float


@kernel("gpu")
class GatePenaltiesForwardInBlocks(NamedTuple):
    """Each block takes `rows` rows, and leaves its share of l1 and then of the orthogonality."""

    call: GatePenalties
    rows: int
    partials: Tensor


GPU_TILE = 4096  # the gates that one GPU block sums in the forward pass


class _Op(Op[GatePenalties]):
    outputs, constants = ("l1", "orthogonality"), ("temperature",)
    forward_kernels, backward_kernels = ("cpu",), ("cpu", "gpu")

    def check(self, c: GatePenalties) -> None:
        checks.gates(c.gates)
        check_temperature(c.temperature, c.gates)

    def past_gpu_limits(self, c: GatePenalties) -> str | None:
        return "the GPU kernels take K up to 255" if c.gates.shape[1] > 256 else None

    def formula(self, c: GatePenalties) -> tuple[Tensor, Tensor]:
        dtype = compute_type(c.gates)
        with without_autocast(c.gates):
            g = sigmoid(temperature_of(c, dtype) * c.gates.to(dtype))
            # By running sums: (sum g)^2 - sum g^2 cancels once one gate dwarfs the others.
            products = g[:, 2:] * g[:, 1:-1].cumsum(1)
            return abs(c.scale) * g.sum(0), c.scale * c.scale * products.sum()

    def allocate(self, c: GatePenalties, empty: Allocator, training: bool) -> Record:
        l1 = empty(c.gates, (c.gates.shape[1],), torch.float32)
        return self.Forward(call=c, l1=l1, orthogonality=empty(l1, ()))

    def forward(self, backend: Backend, p: Pass[GatePenalties]) -> None:
        count, columns = p.call.gates.shape
        if count == 0:
            backend.call(Tensor.zero_, p.l1)
            backend.call(Tensor.zero_, p.orthogonality)
        elif backend.on_gpu:
            rows = GPU_TILE >> (columns - 1).bit_length()
            partials = backend.empty(p.l1, (sums.ceil_div(count, rows), columns + 1))
            backend.launch(GatePenaltiesForwardInBlocks(call=p.call, rows=rows, partials=partials))
            backend.launch(AddUp(partials=partials, first=p.l1, second=p.orthogonality))
        else:
            backend.launch(p)

    def backward(self, backend: Backend, p: Pass[GatePenalties]) -> None:
        if p.dgates.numel():
            backend.launch(p)


op = _Op("gate_penalties", GatePenalties)


@tracing.leaf
def gate_penalties(
    gates: Tensor, *, temperature: float | Tensor = 1.0, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each column's L1 norm, `[1 + K]`, and the orthogonality penalty, a scalar.

    With `g = scale * sigmoid(temperature * gates)`, the second is the sum of `g[i, p] * g[i, r]`
    over all rows and all pairs of scenarios `1 <= p < r <= K`. Both are at least float32.

    Args:
        gates: `[V, 1 + K]` logits, as in `masked_embedding`.
        temperature: a number or a one-element tensor. It gets no gradient.
        scale: the value of a gate that is fully open.

    Example:
        >>> gatekern.gate_penalties(torch.zeros(10, 3))
        (tensor([5., 5., 5.]), tensor(2.5000))
    """
    mode = tracing.mode()
    held, fixed = split_temperature(temperature, "gates", gates, mode)
    scale = checks.number("scale", scale)
    call = GatePenalties(gates=gates, temperature=held, fixed_temperature=fixed, scale=scale)
    l1, orthogonality = op.run(call, mode)
    return l1, orthogonality
