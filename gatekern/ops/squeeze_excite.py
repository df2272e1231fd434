"""FiBiNET's SENet: squeeze, excite and reweight in one pass."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import _fx
from ..backends.base import Backend
from ..dispatch import checks
from ..reference import squeeze_excite as reference
from .dispatch import Dispatcher
from .layout import empty, empty_like
from .op import Op, Values

SQUEEZES = ("mean", "sum", "max")
ACTIVATIONS = ("relu", "sigmoid", "identity")


class SqueezeExcite(Op):
    name = "squeeze_excite"
    tensors = "Tensor x, Tensor w1, Tensor w2, Tensor? b1, Tensor? b2"
    options = "str squeeze, str activation, bool return_gates"
    returns = "Tensor out, Tensor? gates, Tensor state"
    results = 2
    reference = staticmethod(reference.squeeze_excite)

    def check(self, tensors: Values, options: Values) -> None:
        x, w1, w2, b1, b2 = tensors
        checks.fields("x", x)
        checks.tensor("w1", w1, checks.FLOATS, x)
        checks.tensor("w2", w2, checks.FLOATS, x)
        fields = x.shape[1]
        if w1.dim() != 2 or w1.shape[0] == 0 or w1.shape[1] != fields:
            raise checks.wrong_shape("w1", w1, f"[R, F] with R at least 1 and F = {fields}")
        reduced = w1.shape[0]
        checks.shape("w2", w2, "[F, R]", fields, reduced)
        if b1 is not None:
            checks.tensor("b1", b1, checks.FLOATS, x)
            checks.shape("b1", b1, "[R]", reduced)
        if b2 is not None:
            checks.tensor("b2", b2, checks.FLOATS, x)
            checks.shape("b2", b2, "[F]", fields)
        checks.option("squeeze", options[0], SQUEEZES)
        checks.option("activation", options[1], ACTIVATIONS)

    def past_gpu_limits(self, tensors: Values) -> str | None:
        x, w1 = tensors[:2]
        if x.shape[1] > 512 or w1.shape[0] > 512 or x.shape[2] > 1024:
            return "the GPU kernels take F and R up to 512 and D up to 1024"
        return None

    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        x, w1 = tensors[:2]
        batch, fields, _ = x.shape
        gates = empty(x, batch, fields) if options[2] else None
        state = empty(x, batch, w1.shape[0] + 2 * fields, dtype=torch.float32) if training else None
        return empty_like(x), gates, state

    def forward(self, backend: Backend, tensors: Values, options: Values, outputs: Values) -> None:
        backend.run("squeeze_excite_forward", *tensors, *options[:2], *outputs)

    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        backend.run("squeeze_excite_backward", *tensors, *options[:2], *incoming, *gradients)


_op = Dispatcher(SqueezeExcite())


@overload
def squeeze_excite(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = ...,
    b2: Tensor | None = ...,
    *,
    squeeze: str = ...,
    activation: str = ...,
    return_gates: Literal[False] = ...,
) -> Tensor: ...
@overload
def squeeze_excite(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = ...,
    b2: Tensor | None = ...,
    *,
    squeeze: str = ...,
    activation: str = ...,
    return_gates: bool,
) -> Any: ...
@_fx.leaf
def squeeze_excite(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    squeeze: str = "mean",
    activation: str = "relu",
    return_gates: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Reweights each field by a gate computed from all the fields.

    `z = squeeze(x over D)`, `a = activation(w2 relu(w1 z + b1) + b2)`, result `a[..., None] * x`.

    Args:
        x: `[B, F, D]` field embeddings.
        w1: `[R, F]`, as in `nn.Linear`. R may exceed F.
        w2: `[F, R]`.
        b1: `[R]`.
        b2: `[F]`.
        squeeze: "mean", "sum" or "max". Ties share the gradient, as in `torch.amax`.
        activation: "relu", "sigmoid" or "identity".
        return_gates: also return `a`, `[B, F]` and detached: the field importances.

    Example:
        >>> x, w1, w2 = torch.randn(32, 39, 16), torch.randn(13, 39), torch.randn(39, 13)
        >>> gatekern.squeeze_excite(x, w1, w2).shape
        torch.Size([32, 39, 16])
    """
    tensors, options = (x, w1, w2, b1, b2), (squeeze, activation, bool(return_gates))
    _op.op.check(tensors, options)
    results = _op.call(tensors, options)
    return (results[0], results[1]) if return_gates else results[0]
