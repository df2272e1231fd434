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
    """Computes MultiFS's two penalties on the gates of `masked_embedding`, in one pass over them.

    Add both to the loss, each times a small weight. The L1 penalty closes gates, so that few ids
    are kept. The orthogonality penalty discourages two scenarios from opening their own gates on
    one id.

        g = scale * sigmoid(temperature * gates)
        l1 = g.abs().sum(0)
        orthogonality = the sum of g[i, p] * g[i, r] over all ids i and all 1 <= p < r <= K

    Args:
        gates: The gates' logits, `[V, 1 + K]`. Column 0 is shared, and column 1 + k belongs to
            scenario k.
        temperature: A factor on the logits, as a number or a one-element tensor. It gets no
            gradient.
        scale: The value of a gate that is fully open.

    Returns:
        A tuple of `l1`, `[1 + K]`, and the scalar `orthogonality`. Both are float32, or float64 if
        `gates` is.

    Raises:
        ValueError: If `gates` is not a matrix with at least two columns.

    Example:
        >>> gates = torch.zeros(10, 1 + 2, requires_grad=True)  # every gate is half open
        >>> l1, orthogonality = gatekern.gate_penalties(gates)
        >>> l1.tolist(), orthogonality.item()
        ([5.0, 5.0, 5.0], 2.5)
        >>> (1e-3 * l1.sum() + 1e-3 * orthogonality).backward()
    """
    mode = tracing.mode()
    held, fixed = split_temperature(temperature, "gates", gates, mode)
    scale = checks.number("scale", scale)
    call = GatePenalties(gates=gates, temperature=held, fixed_temperature=fixed, scale=scale)
    l1, orthogonality = op.run(call, mode)
    return l1, orthogonality
