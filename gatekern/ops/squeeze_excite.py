"""FiBiNET's SENet: squeeze, excite and reweight in one pass."""

from typing import Any, Literal, NamedTuple, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.dispatch import Dispatcher
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, kernel
from . import sums
from .common import ACTIVATION_FORMULAS, compute_type, without_autocast
from .sums import AddUp


class SqueezeExcite(NamedTuple):
    x: Tensor
    w1: Tensor
    w2: Tensor
    b1: Tensor | None
    b2: Tensor | None
    squeeze: str
    activation: str
    return_gates: bool


@kernel("cpu", "gpu")
class SqueezeExciteForward(NamedTuple):
    call: SqueezeExcite
    out: Tensor
    gates: Tensor | None
    # float32 [B, R+2F]: the hidden layer, the gates' logits and the squeezed fields. Backward reads
    # them and does not recompute them, so both passes take the same side of each ReLU.
    state: Tensor | None


@kernel("cpu")
class SqueezeExciteBackward(NamedTuple):
    call: SqueezeExcite
    grad: Tensor
    state: Tensor
    dx: Tensor | None
    dw1: Tensor | None
    dw2: Tensor | None
    db1: Tensor | None
    db2: Tensor | None


@kernel("gpu")
class SqueezeExciteBackwardInBlocks(NamedTuple):
    """Each block leaves a float32 row of each parameter's partial sums."""

    call: SqueezeExcite
    grad: Tensor
    state: Tensor
    dx: Tensor | None
    w1_partials: Tensor | None
    w2_partials: Tensor | None
    b1_partials: Tensor | None
    b2_partials: Tensor | None
    blocks: int


def gates_formula(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    squeeze: str,
    activation: str,
) -> Tensor:
    """`[B, F]`, in at least float32."""
    dtype = compute_type(x, w1, w2, b1, b2)

    def linear(v: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(v, weight.to(dtype), None if bias is None else bias.to(dtype))

    with without_autocast(x):
        x = x.to(dtype)
        z = x.amax(2) if squeeze == "max" else x.mean(2) if squeeze == "mean" else x.sum(2)
        return ACTIVATION_FORMULAS[activation](linear(torch.relu(linear(z, w1, b1)), w2, b2))


def formula(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    squeeze: str,
    activation: str,
    return_gates: bool,
) -> tuple[Tensor, Tensor | None]:
    fields = x.to(compute_type(x, w1, w2, b1, b2))
    a = gates_formula(fields, w1, w2, b1, b2, squeeze, activation)
    return (a.unsqueeze(2) * fields).to(x.dtype), a.detach().to(x.dtype) if return_gates else None


SQUEEZES = ("mean", "sum", "max")
ACTIVATIONS = ("relu", "sigmoid", "identity")


class _Op(Op[SqueezeExcite, SqueezeExciteForward, SqueezeExciteBackward]):
    def check(self, c: SqueezeExcite) -> None:
        x, w1 = c.x, c.w1
        checks.fields("x", x)
        checks.tensor("w1", w1, checks.FLOATS, x)
        checks.tensor("w2", c.w2, checks.FLOATS, x)
        fields = x.shape[1]
        if w1.dim() != 2 or w1.shape[0] == 0 or w1.shape[1] != fields:
            raise checks.wrong_shape("w1", w1, f"[R, F] with R at least 1 and F = {fields}")
        reduced = w1.shape[0]
        checks.shape("w2", c.w2, "[F, R]", fields, reduced)
        if c.b1 is not None:
            checks.tensor("b1", c.b1, checks.FLOATS, x)
            checks.shape("b1", c.b1, "[R]", reduced)
        if c.b2 is not None:
            checks.tensor("b2", c.b2, checks.FLOATS, x)
            checks.shape("b2", c.b2, "[F]", fields)
        checks.option("squeeze", c.squeeze, SQUEEZES)
        checks.option("activation", c.activation, ACTIVATIONS)

    def past_gpu_limits(self, c: SqueezeExcite) -> str | None:
        if c.x.shape[1] > 512 or c.w1.shape[0] > 512 or c.x.shape[2] > 1024:
            return "the GPU kernels take F and R up to 512 and D up to 1024"
        return None

    def formula(self, c: SqueezeExcite) -> tuple[Tensor, Tensor | None]:
        return formula(c.x, c.w1, c.w2, c.b1, c.b2, c.squeeze, c.activation, c.return_gates)

    def allocate(self, c: SqueezeExcite, empty: Allocator, training: bool) -> SqueezeExciteForward:
        batch, fields, _ = c.x.shape
        gates = empty(c.x, (batch, fields)) if c.return_gates else None
        state = empty(c.x, (batch, c.w1.shape[0] + 2 * fields), torch.float32) if training else None
        return SqueezeExciteForward(call=c, out=empty(c.x), gates=gates, state=state)

    def backward(self, backend: Backend, p: SqueezeExciteBackward) -> None:
        if not backend.on_gpu:
            return backend.launch(p)
        c = p.call
        blocks = sums.count_blocks(len(c.x), 16, 2 * c.w1.numel())
        widths = [0 if t is None else t.numel() for t in (p.dw1, p.dw2, p.db1, p.db2)]
        partials, (w1, w2, b1, b2) = sums.side_by_side(backend, c.x, blocks, widths)
        backend.launch(
            SqueezeExciteBackwardInBlocks(
                call=c,
                grad=p.grad,
                state=p.state,
                dx=p.dx,
                w1_partials=w1,
                w2_partials=w2,
                b1_partials=b1,
                b2_partials=b2,
                blocks=blocks,
            )
        )
        if any(widths):
            backend.launch(
                AddUp(partials=partials, first=p.dw1, second=p.dw2, third=p.db1, fourth=p.db2)
            )


_op = Dispatcher(_Op("squeeze_excite", SqueezeExcite, SqueezeExciteForward, SqueezeExciteBackward))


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
@tracing.leaf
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
    call = SqueezeExcite(
        x=x,
        w1=w1,
        w2=w2,
        b1=b1,
        b2=b2,
        squeeze=squeeze,
        activation=activation,
        return_gates=bool(return_gates),
    )
    results = _op.run(call)
    return (results[0], results[1]) if return_gates else results[0]
