"""MultiFS's two penalties, in one pass over the table of gates."""

from typing import Any

import torch
from torch import Tensor

from .. import _fx
from ..backends.base import Backend
from ..dispatch import checks
from ..reference import gate_penalties as reference
from .dispatch import Dispatcher
from .layout import empty
from .op import Op, Values
from .temperature import temperature_tensor


class GatePenalties(Op):
    name = "gate_penalties"
    tensors = "Tensor gates, Tensor temperature"
    options = "float scale"
    returns = "Tensor l1, Tensor orthogonality"
    results = differentiable = 2
    skips_unused_results = False
    reference = staticmethod(reference.gate_penalties)

    def check(self, tensors: Values, options: Values) -> None:
        gates, temperature = tensors
        checks.gates(gates)
        checks.tensor("temperature", temperature, checks.FLOATS, gates)
        checks.one_element("temperature", temperature)

    def past_gpu_limits(self, tensors: Values) -> str | None:
        return "the GPU kernels take K up to 255" if tensors[0].shape[1] > 256 else None

    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        gates = tensors[0]
        return empty(gates, gates.shape[1], dtype=torch.float32), empty(gates, dtype=torch.float32)

    def forward(self, backend: Backend, tensors: Values, options: Values, outputs: Values) -> None:
        if len(tensors[0]):
            return super().forward(backend, tensors, options, outputs)
        for output in outputs:
            output.zero_()

    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        if len(tensors[0]):
            backend.run("gate_penalties_backward", *tensors, *options, *incoming, gradients[0])


_op = Dispatcher(GatePenalties())


@_fx.leaf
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
    checks.gates(gates)
    tensors = gates, temperature_tensor(temperature, gates)
    _op.op.check(tensors, ())
    l1, orthogonality = _op.call(tensors, (checks.number("scale", scale),))
    return l1, orthogonality
