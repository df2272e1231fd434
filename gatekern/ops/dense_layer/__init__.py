"""dense_layer: a product, a bias, an activation and a gate.

The activation and the gate are gate_multiply's kernels. The products are those of routes.py on a
CPU, and otherwise those of BLAS.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import checks, tracing
from ...runtime.layout import cast, copy_back, room_for
from ...runtime.op import Op
from ...runtime.records import Allocator, Backend, Pass, Record
from .. import blas
from ..common import ACTIVATION_FORMULAS, autocast, compute_type, without_autocast
from ..gate_multiply import ACTIVATIONS, GateMultiply, gate_formula
from ..gate_multiply import op as gate_op
from ..sums import ceil_div
from . import routes


class DenseLayer(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    z: Tensor | None = None
    group: Tensor | None = None
    codes: Tensor | None = None  # with `counts`, the `Numbering` of x's blocks, if it is known
    counts: Tensor | None = None
    scale: float = 2.0
    activation: str = "identity"
    rectified: bool = False  # x comes from a ReLU, so nothing reads its gradient where it is zero


def _product_type(c: DenseLayer) -> torch.dtype:
    return blas.product_type(c.x, c.weight, on_gpu=not c.x.is_cpu)


def _skips(c: DenseLayer) -> bool:
    return c.x.is_cpu and blas.cost_in(_product_type(c)) > 0


def _needs_gate_kernels(c: DenseLayer) -> bool:
    in_product = ("identity", "relu") if _skips(c) else ("identity",)
    return c.z is not None or c.activation not in in_product


def _factors(c: DenseLayer, x: Tensor, weight: Tensor) -> routes.DenseFactors:
    numbering = routes.Numbering(codes=c.codes, counts=c.counts)  # type: ignore[arg-type]
    return routes.factors(x, weight, c.rectified, numbering)


def _gate(backend: Backend, c: DenseLayer, h: Tensor) -> GateMultiply:
    if c.z is not None:
        return GateMultiply(h=h, z=c.z, group=c.group, scale=c.scale, activation=c.activation)
    z = backend.empty(h, (1, h.shape[1]))
    backend.call(Tensor.zero_, z)  # With no gate, `2 * sigmoid(0)` multiplies by 1.
    return GateMultiply(h=h, z=z, group=None, scale=2.0, activation=c.activation)


class _Op(Op[DenseLayer]):
    outputs = "out", "state"  # the values before the activation, or a bit for each slope of a ReLU
    constants = "group", "codes", "counts"

    def check(self, c: DenseLayer) -> None:
        checks.tensor("x", c.x, checks.FLOATS)
        checks.tensor("weight", c.weight, checks.FLOATS, c.x)
        checks.option("activation", c.activation, ACTIVATIONS)
        if c.x.dim() != 2 or c.x.shape[1] == 0:
            raise checks.wrong_shape("x", c.x, "[B, inputs] with at least one input")
        if c.weight.dim() != 2 or c.weight.shape[1] != c.x.shape[1]:
            raise checks.wrong_shape("weight", c.weight, f"[H, inputs = {c.x.shape[1]}]")
        batch, width = c.x.shape[0], c.weight.shape[0]
        if c.bias is not None:
            checks.tensor("bias", c.bias, checks.FLOATS, c.x)
            checks.shape("bias", c.bias, "[H]", width)
        if c.codes is not None:
            routes.check_numbering(c.codes, c.counts, c.x, ceil_div(c.x.shape[1], routes.BLOCK))
        if c.group is not None:
            if c.z is None:
                raise ValueError("group must choose rows of z, so z must be given too")
            checks.tensor("group", c.group, checks.INTEGERS, c.x)
            checks.shape("group", c.group, "[B]", batch)
        if c.z is not None:
            checks.tensor("z", c.z, checks.FLOATS, c.x)
            if c.z.dim() != 2 or c.z.shape[1] != width:
                raise checks.wrong_shape("z", c.z, f"[B or groups, H = {width}]")
            if c.group is None and c.z.shape[0] != batch and c.z.shape[0] != 1:
                raise checks.wrong_shape("z", c.z, f"[B = {batch} or 1, H], or else pass group")

    def indices(self, c: DenseLayer) -> list[tuple[str, Tensor, int]]:
        return [] if c.group is None or c.z is None else [("group", c.group, c.z.shape[0])]

    def formula(self, c: DenseLayer) -> tuple[Tensor]:
        dtype = compute_type(c.x, c.weight, c.bias, c.z)
        bias = None if c.bias is None else c.bias.to(dtype)
        with without_autocast(c.x):
            h = F.linear(c.x.to(dtype), c.weight.to(dtype), bias)
        if c.z is None:
            return (ACTIVATION_FORMULAS[c.activation](h).to(c.x.dtype),)
        return (gate_formula(h, c.z, c.group, c.scale, c.activation)[0].to(c.x.dtype),)

    def allocate(self, c: DenseLayer, empty: Allocator, training: bool) -> Record:
        batch, width, state = c.x.shape[0], c.weight.shape[0], None
        if _needs_gate_kernels(c):
            state = empty(c.x, (batch, width), _product_type(c))
        elif c.activation == "relu":
            state = empty(c.x, (batch, (width + 31) // 32), torch.int32)
        return self.Forward(call=c, out=empty(c.x, (batch, width)), state=state)

    def forward(self, backend: Backend, p: Pass[DenseLayer]) -> None:
        c, dtype, gated = p.call, _product_type(p.call), _needs_gate_kernels(p.call)
        x, weight = cast(backend, c.x, dtype), cast(backend, c.weight, dtype)
        out = room_for(backend, p.out, dtype)
        h = p.state if gated else out
        if _skips(c):
            bias = None if c.bias is None else c.bias.float().contiguous()
            then = routes.Epilogue(bias=bias, out=h, fired=None if gated else p.state)
            routes.forward(backend, _factors(c, x, weight), then)
        else:
            bias = None if c.bias is None else cast(backend, c.bias, dtype)
            backend.call(blas.linear, h, x, weight, bias)
        if gated:
            gate_op.forward(backend, gate_op.Forward(call=_gate(backend, c, h), out=out))
        copy_back(backend, (p.out, out))

    def backward(self, backend: Backend, p: Pass[DenseLayer]) -> None:
        c, dtype, fired = p.call, _product_type(p.call), p.state
        grad = cast(backend, p.grad, dtype)
        wants_product = p.dx is not None or p.dweight is not None or p.dbias is not None
        if p.state is not None and _needs_gate_kernels(c):
            dh, fired = backend.empty(p.state) if wants_product else None, None
            gate = _gate(backend, c, p.state)
            gate_op.backward(backend, gate_op.Backward(call=gate, grad=grad, dh=dh, dz=p.dz))
            if dh is None:
                return
            grad = dh
        x, weight = cast(backend, c.x, dtype), cast(backend, c.weight, dtype)
        dx, dbias = room_for(backend, p.dx, dtype), room_for(backend, p.dbias, torch.float32)
        dweight = room_for(backend, p.dweight, torch.float32 if _skips(c) else dtype)
        if _skips(c):
            record = routes.DenseGradients(
                call=_factors(c, x, weight),
                grad=grad,
                fired=fired,
                dx=dx,
                dweight=dweight,
                dbias=dbias,
            )
            routes.backward(backend, record)
        else:
            if dx is not None:
                blas.multiply(backend, dx, grad, weight)
            if dweight is not None:
                blas.sum_over_batch(backend, dweight, grad, x)
            if dbias is not None:
                backend.call(blas.sum_samples, dbias, grad)
        copy_back(backend, (p.dx, dx), (p.dweight, dweight), (p.dbias, dbias))


op = _Op("dense_layer", DenseLayer)


def run(call: DenseLayer) -> Tensor:
    """`dense_layer` for our own layers, which also set the call's private fields."""
    return op.run(autocast(op, call, "x", "weight"))[0]


@tracing.leaf
def dense_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "relu",
    group: Tensor | None = None,
    scale: float = 2.0,
) -> Tensor:
    """Computes a Linear, its activation and an optional sigmoid gate.

        result = activation(F.linear(x, weight, bias))
        result = scale * sigmoid(z) * result            # if z is given

    On a CPU, a large product skips work that cannot change its result: the zeros that a ReLU leaves
    in x or in the gradient, and embeddings that repeat within the batch. What it skips sets the
    order of its sums, so a sample's last digits can depend on the rest of its batch. A GPU skips
    nothing. Under autocast, x and `weight` are cast as the inputs of `F.linear` are.

    `gatekern.nn.MLP` runs the Linears of an `nn.Sequential` through this op.

    Args:
        x: The input, `[B, inputs]`.
        weight: The Linear's weight, `[H, inputs]`.
        bias: The Linear's bias, `[H]`, or None.
        z: The gate's logits: `[B, H]`, `[1, H]`, or with `group` one row for each group. None means
            that there is no gate.
        activation: "identity", "relu", "sigmoid", "tanh", "gelu" (the erf form) or "silu".
        group: Each sample's row of z, `[B]`, int32 or int64.
        scale: The value of a gate that is fully open. With 2, a logit of 0 multiplies by 1. It has
            no effect without z.

    Returns:
        The layer's output, `[B, H]`.

    Raises:
        ValueError: If the shapes do not fit, `activation` is unknown, or `group` comes without z.
        IndexError: If `group` names a row that z lacks. On a GPU this is a device assertion.

    Example:
        >>> linear, x = torch.nn.Linear(100, 64), torch.randn(32, 100)
        >>> out = gatekern.dense_layer(x, linear.weight, linear.bias)
        >>> torch.allclose(out, linear(x).relu(), atol=1e-5)
        True
    """
    scale = checks.number("scale", scale)
    gate: dict[str, Any] = {"z": z, "group": group, "scale": scale}
    return run(DenseLayer(x=x, weight=weight, bias=bias, activation=activation, **gate))
