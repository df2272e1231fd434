"""FiBiNET's SENet: squeeze, excite and reweight in one pass."""

from typing import Any, Literal, NamedTuple, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, Pass, Record, kernel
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
    """`activation(w2 relu(w1 squeeze(x) + b1) + b2)`: `[B, F]`, in at least float32."""
    dtype = compute_type(x, w1, w2, b1, b2)

    def linear(v: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(v, weight.to(dtype), None if bias is None else bias.to(dtype))

    with without_autocast(x):
        z = SQUEEZES[squeeze](x.to(dtype), 2)
        return ACTIVATION_FORMULAS[activation](linear(torch.relu(linear(z, w1, b1)), w2, b2))


SQUEEZES: dict[str, Any] = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}
ACTIVATIONS = ("relu", "sigmoid", "identity")


def _state(c: SqueezeExcite, empty: Allocator) -> Tensor:
    """Room for the hidden layer, the gates' logits and the squeezed fields, `[B, R + 2F]`.

    Backward reads them and does not recompute them, so both passes take one side of each ReLU.
    """
    return empty(c.x, (c.x.shape[0], c.w1.shape[0] + 2 * c.x.shape[1]), torch.float32)


class _Op(Op[SqueezeExcite]):
    outputs: tuple[str, ...] = "out", "gates", "state"
    detached = ("gates",)
    forward_kernels: tuple[str, ...] = "cpu", "gpu"
    backward_kernels = ("cpu",)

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
        checks.option("squeeze", c.squeeze, list(SQUEEZES))
        checks.option("activation", c.activation, ACTIVATIONS)

    def past_gpu_limits(self, c: SqueezeExcite) -> str | None:
        if c.x.shape[1] > 512 or c.w1.shape[0] > 512 or c.x.shape[2] > 1024:
            return "the GPU kernels take F and R up to 512 and D up to 1024"
        return None

    def formula(self, c: SqueezeExcite) -> tuple[Tensor | None, ...]:
        fields = c.x.to(compute_type(*c[:5]))
        gates = gates_formula(fields, *c[1:-1])
        out = (gates.unsqueeze(2) * fields).to(c.x.dtype)
        return out, gates.detach().to(c.x.dtype) if c.return_gates else None

    def allocate(self, c: SqueezeExcite, empty: Allocator, training: bool) -> Record:
        batch, fields, _ = c.x.shape
        gates = empty(c.x, (batch, fields)) if c.return_gates else None
        state = _state(c, empty) if training else None
        return self.Forward(call=c, out=empty(c.x), gates=gates, state=state)

    def backward(self, backend: Backend, p: Pass[SqueezeExcite]) -> None:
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


op = _Op("squeeze_excite", SqueezeExcite)


class FieldGates(SqueezeExcite):
    """The same arguments, for the op that gives the gates alone."""


class _Gates(_Op):
    outputs, forward_kernels = ("out", "state"), ("cpu",)

    def formula(self, c: SqueezeExcite) -> tuple[Tensor]:
        return (gates_formula(*c[:-1]),)

    def allocate(self, c: SqueezeExcite, empty: Allocator, training: bool) -> Record:
        state = _state(c, empty) if training else None
        return self.Forward(call=c, out=empty(c.x, c.x.shape[:2]), state=state)


_gates = _Gates("field_gates", FieldGates)


class Excitation(NamedTuple):
    """A SENet layer's arguments for `squeeze_excite`, whichever library's layer holds them."""

    w1: Tensor
    w2: Tensor
    b1: Tensor | None
    b2: Tensor | None
    squeeze: str
    activation: str

    def reweight(self, x: Tensor, return_gates: bool = False) -> Any:
        options: dict[str, Any] = self._asdict()
        return squeeze_excite(x, **options, return_gates=return_gates)

    def gates(self, x: Tensor) -> Tensor:
        """The gates alone, as float32 `[B, F]` with a gradient. Only a CPU has this kernel."""
        return _gates.run(
            FieldGates(x=x.to(compute_type(x)), **self._asdict(), return_gates=False)
        )[0]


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
    """Multiplies each field's embedding by a gate that is computed from all the fields.

    This is FiBiNET's SENet. It lets a model decide, for each sample, which fields matter:

        z = squeeze(x over D)                           # [B, F]
        a = activation(w2 @ relu(w1 @ z + b1) + b2)     # [B, F], the gates
        result = a[..., None] * x

    `gatekern.nn.SENet` is the layer that holds the weights.

    Args:
        x: The field embeddings, `[B, F, D]`: B samples, each with F fields of width D.
        w1: The first layer's weight, `[R, F]` as in `nn.Linear`. The hidden width R may exceed F.
        w2: The second layer's weight, `[F, R]`.
        b1: The first layer's bias, `[R]`, or None.
        b2: The second layer's bias, `[F]`, or None.
        squeeze: How each embedding becomes one number: "mean", "sum" or "max". Values that tie for
            the maximum share its gradient, as in `torch.amax`.
        activation: "relu" as in the paper, "sigmoid" or "identity". A ReLU gate that is 0 for every
            sample gets no gradient, and can shut its field off for good. Sigmoid gates avoid that.
        return_gates: Whether to return the gates too, which are the fields' importances.

    Returns:
        The reweighted embeddings, `[B, F, D]`. With `return_gates`, a tuple of those and the gates,
        `[B, F]`, which are detached.

    Raises:
        ValueError: If the weights' shapes do not fit x, or an option is unknown.

    Example:
        >>> x, w1, w2 = torch.randn(32, 39, 16), torch.randn(13, 39), torch.randn(39, 13)
        >>> out, gates = gatekern.squeeze_excite(x, w1, w2, activation="sigmoid", return_gates=True)
        >>> torch.allclose(out, gates[..., None] * x)
        True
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
    results = op.run(call)
    return (results[0], results[1]) if return_gates else results[0]
