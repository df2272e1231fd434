"""A dense layer: the products, around gate_multiply's kernels for the activation and the gate."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...runtime import checks, tracing
from ...runtime.dispatch import OPS, Dispatcher
from ...runtime.layout import cast, in_memory
from ...runtime.op import Op
from ...runtime.records import Allocator, Backend
from .. import blas
from ..common import ACTIVATION_FORMULAS, autocast_type, compute_type, without_autocast
from ..gate_multiply import (
    ACTIVATIONS,
    GateMultiply,
    GateMultiplyBackward,
    GateMultiplyForward,
    gate_formula,
)
from . import routes
from .census import Epilogue


def layer_formula(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    group: Tensor | None,
    scale: float,
    activation: str,
) -> tuple[Tensor]:
    dtype = compute_type(x, weight, bias, z)
    with without_autocast(x):
        h = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if z is None:
        return (ACTIVATION_FORMULAS[activation](h).to(x.dtype),)
    return (gate_formula(h, z, group, scale, activation)[0].to(x.dtype),)


_GATE = OPS["gate_multiply"].op


class DenseLayer(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    z: Tensor | None
    group: Tensor | None
    scale: float
    activation: str
    rectified: bool  # x comes from a ReLU, so nothing reads its gradient where it is zero


class _Forward(NamedTuple):
    call: DenseLayer
    out: Tensor
    state: Tensor | None  # the values before the activation, or a bit for each that fired


class _Backward(NamedTuple):
    call: DenseLayer
    grad: Tensor
    state: Tensor | None
    dx: Tensor | None
    dweight: Tensor | None
    dbias: Tensor | None
    dz: Tensor | None


def _product_type(c: DenseLayer) -> torch.dtype:
    return blas.product_type(c.x, c.weight, on_gpu=not c.x.is_cpu)


def _skips(c: DenseLayer) -> bool:
    return c.x.is_cpu and _product_type(c) == torch.float32


def _needs_gate_kernels(c: DenseLayer) -> bool:
    in_product = ("identity", "relu") if _skips(c) else ("identity",)
    return c.z is not None or c.activation not in in_product


def _gate(backend: Backend, c: DenseLayer, h: Tensor) -> GateMultiply:
    if c.z is not None:
        return GateMultiply(h=h, z=c.z, group=c.group, scale=c.scale, activation=c.activation)
    z = backend.empty(h, (1, h.shape[1]))
    backend.call(Tensor.zero_, z)  # twice its sigmoid is 1
    return GateMultiply(h=h, z=z, group=None, scale=2.0, activation=c.activation)


def _as(backend: Backend, result: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Where to compute a result in `dtype`."""
    return result if result is None or result.dtype == dtype else backend.empty(result, dtype=dtype)


def _finish(backend: Backend, *pairs: tuple[Tensor | None, Tensor | None]) -> None:
    for result, computed in pairs:
        if computed is not result:
            backend.call(Tensor.copy_, result, computed)


class _Op(Op[DenseLayer, _Forward, _Backward]):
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
        return layer_formula(c.x, c.weight, c.bias, c.z, c.group, c.scale, c.activation)

    def allocate(self, c: DenseLayer, empty: Allocator, training: bool) -> _Forward:
        batch, width, state = c.x.shape[0], c.weight.shape[0], None
        if _needs_gate_kernels(c):
            state = empty(c.x, (batch, width), _product_type(c))
        elif c.activation == "relu":
            state = empty(c.x, (batch, (width + 31) // 32), torch.int32)
        return _Forward(call=c, out=empty(c.x, (batch, width)), state=state)

    def forward(self, backend: Backend, p: _Forward) -> None:
        c, dtype, gated = p.call, _product_type(p.call), _needs_gate_kernels(p.call)
        x, weight = cast(backend, c.x, dtype), cast(backend, c.weight, dtype)
        bias = None if c.bias is None else cast(backend, c.bias, dtype)
        out = _as(backend, p.out, dtype)
        h = p.state if gated else out
        assert h is not None
        assert out is not None
        if _skips(c):
            bias = bias if bias is None else bias.contiguous()
            then = Epilogue(bias=bias, out=h, fired=None if gated else p.state)
            routes.forward(backend, x, weight, then, c.rectified)
        else:
            backend.call(blas.linear, h, x, weight, bias)
        if gated:
            _GATE.forward(backend, GateMultiplyForward(call=_gate(backend, c, h), out=out))
        _finish(backend, (p.out, out))

    def backward(self, backend: Backend, p: _Backward) -> None:
        c, dtype, fired = p.call, _product_type(p.call), p.state
        grad = cast(backend, p.grad, dtype)
        wants_product = p.dx is not None or p.dweight is not None or p.dbias is not None
        if p.state is not None and _needs_gate_kernels(c):
            dh, fired = backend.empty(p.state) if wants_product else None, None
            gate = _gate(backend, c, p.state)
            _GATE.backward(backend, GateMultiplyBackward(call=gate, grad=grad, dh=dh, dz=p.dz))
            if dh is None:
                return
            grad = dh
        x, weight = cast(backend, c.x, dtype), cast(backend, c.weight, dtype)
        dx, dweight = _as(backend, p.dx, dtype), _as(backend, p.dweight, dtype)
        dbias = _as(backend, p.dbias, torch.float32)
        if _skips(c):
            gradients = {"dx": dx, "dweight": dweight, "dbias": dbias}
            routes.backward(
                backend, x, weight, grad, fired=fired, rectified=c.rectified, **gradients
            )
        else:
            if dx is not None:
                blas.multiply(backend, dx, grad, weight)
            if dweight is not None:
                blas.sum_over_batch(backend, dweight, grad, x)
            if dbias is not None:
                backend.call(blas.sum_samples, dbias, grad)
        _finish(backend, (p.dx, dx), (p.dweight, dweight), (p.dbias, dbias))


_op = Dispatcher(_Op("dense_layer", DenseLayer, _Forward, _Backward))


def run(call: DenseLayer) -> Tensor:
    dtype = autocast_type(call.x) if isinstance(call.x, Tensor) else None
    if dtype is not None and call.x.dtype != torch.float64:
        _op.op.check(call)
        if not is_dynamo_compiling():
            in_memory([call.x, call.weight])
        call = call._replace(x=call.x.to(dtype), weight=call.weight.to(dtype))
    return _op.run(call)[0]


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
    """`activation(F.linear(x, weight, bias))`, times `scale * sigmoid(z)` if z is given: `[B, H]`.

    On a CPU, both passes leave out the zeros of x and of the gradient where that is faster. Under
    autocast it behaves as `F.linear` does.

    Args:
        x: `[B, inputs]`.
        weight: `[H, inputs]`.
        bias: `[H]`.
        z: the gate's logits, `[B, H]` or `[1, H]`.
        activation: as in `gate_multiply`, and so are `group` and `scale`.

    Example:
        >>> gatekern.dense_layer(torch.randn(32, 100), torch.randn(64, 100), torch.zeros(64)).shape
        torch.Size([32, 64])
    """
    scale = checks.number("scale", scale)
    return run(
        DenseLayer(
            x=x,
            weight=weight,
            bias=bias,
            z=z,
            group=group,
            scale=scale,
            activation=activation,
            rectified=False,
        )
    )
