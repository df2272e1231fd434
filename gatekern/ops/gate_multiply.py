"""POSO's gate: scale * sigmoid(z) * activation(h) in one pass."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.layout import cast, copy, reshaped
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, Pass, Record, kernel
from . import sums
from .common import ACTIVATION_FORMULAS, compute_type, look_up, sigmoid
from .sums import AddUp


class GateMultiply(NamedTuple):
    """Kernels need h and z to have 2 or 3 dimensions alike. `_for_kernels` reshapes others."""

    h: Tensor
    z: Tensor
    group: Tensor | None
    scale: float
    activation: str


@kernel("gpu")
class GateMultiplyBackwardBySample(NamedTuple):
    """`z_terms` has each sample's share of dz, even where samples share a row of z."""

    call: GateMultiply
    grad: Tensor
    dh: Tensor | None
    z_terms: Tensor | None


@kernel("gpu")
class GateMultiplyBackwardByGroup(NamedTuple):
    """For a few rows of z, each as wide as a sample. The rows of `partials` add up to dz."""

    call: GateMultiply
    grad: Tensor
    dh: Tensor | None
    partials: Tensor


def gate_formula(
    h: Tensor, z: Tensor, group: Tensor | None, scale: float, activation: str
) -> tuple[Tensor]:
    dtype = compute_type(h, z)
    gate = scale * sigmoid(z.to(dtype))
    if group is not None:
        rows = look_up(gate.unsqueeze(-1).flatten(1), group, dtype)
        gate = rows.reshape(group.shape[0], *z.shape[1:])
    return ((gate * ACTIVATION_FORMULAS[activation](h.to(dtype))).to(h.dtype),)


ACTIVATIONS = tuple(ACTIVATION_FORMULAS)
FEW_GROUPS = 16  # up to here, a GPU kernel sums each group without a sort


Shape = tuple[int, ...]


def _aligned(h: Shape, z: Shape) -> Shape:
    return (1,) * (len(h) - len(z)) + z


@lru_cache(256)
def _folded(h: Shape, z: Shape, grouped: bool) -> tuple[Shape, Shape] | None:
    """Three-dimensional shapes for h and z that broadcast in the same way, if there are any.

    Neighbouring dimensions merge if z is broadcast along both or along neither. For example,
    [B, 2, 3, 4, 5] and [B, 1, 1, 4, 5] become [B, 6, 20] and [B, 1, 20].
    """
    batch, *rest = list(zip(h, _aligned(h, z), strict=True)) or [(1, 1)]
    runs: list[tuple[int, int]] = []

    def alike(a: tuple[int, int], b: tuple[int, int]) -> bool:
        return (a[1] == 1) == (b[1] == 1)

    def joined(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
        return a[0] * b[0], a[1] * b[1]

    for sizes in rest:
        if sizes[0] > 1:
            runs.append(joined(runs.pop(), sizes) if runs and alike(runs[-1], sizes) else sizes)
    if len(runs) == 3 and not grouped and (batch[0] == 1 or alike(batch, runs[0])):
        batch = joined(batch, runs.pop(0))
    if len(runs) > 2:
        return None
    h_shape, z_shape = zip(batch, *[(1, 1)] * (2 - len(runs)), *runs, strict=True)
    return h_shape, z_shape


def _for_kernels(backend: Backend, c: GateMultiply) -> GateMultiply:
    """The call in 2 or 3 dimensions. If its shapes do not fold, z is expanded into a copy."""
    h, z = c.h, c.z
    shapes = _folded(h.shape, z.shape, c.group is not None)
    if shapes is None:
        z = copy(backend, z.expand(_aligned(h.shape, z.shape)[0], *h.shape[1:]), torch.float32)
        return c._replace(h=h.flatten(1), z=z.flatten(1))
    return c._replace(h=reshaped(backend, h, shapes[0]), z=reshaped(backend, z, shapes[1]))


def _sum_into(total: Tensor, terms: Tensor) -> None:
    total.copy_(terms.sum_to_size(total.shape))


def _backward_on_gpu(backend: Backend, p: Pass[GateMultiply]) -> None:
    c, dz = p.call, p.dz
    batch, rows = len(c.h), len(c.z)
    if dz is None or (c.group is None and rows == batch):
        backend.launch(GateMultiplyBackwardBySample(call=c, grad=p.grad, dh=p.dh, z_terms=dz))
    elif rows <= FEW_GROUPS and c.z.shape[1:] == c.h.shape[1:]:
        shape = sums.count_blocks(batch, 64, dz.numel()), dz.numel()
        partials = backend.empty(dz, shape, torch.float32)
        backend.launch(GateMultiplyBackwardByGroup(call=c, grad=p.grad, dh=p.dh, partials=partials))
        backend.launch(AddUp(partials=partials, first=dz))
    else:
        terms = backend.empty(dz, (batch, *dz.shape[1:]), torch.float32)
        backend.launch(GateMultiplyBackwardBySample(call=c, grad=p.grad, dh=p.dh, z_terms=terms))
        if c.group is None:
            backend.call(_sum_into, dz, terms)
        else:
            keys = cast(backend, c.group, sums.key_type(len(dz)))
            sums.sum_rows(backend, terms.flatten(1), keys, [dz.flatten(1)])


class _Op(Op[GateMultiply]):
    constants = ("group",)
    forward_kernels, backward_kernels = ("cpu", "gpu"), ("cpu",)

    def check(self, c: GateMultiply) -> None:
        h, z, group = c.h, c.z, c.group
        checks.tensor("h", h, checks.FLOATS)
        checks.tensor("z", z, checks.FLOATS, h)
        checks.option("activation", c.activation, ACTIVATIONS)
        h_shape, z_shape = h.shape, z.shape
        if group is not None:
            checks.tensor("group", group, checks.INTEGERS, h)
            if not h_shape:
                raise checks.wrong_shape("h", h, "[B, ...] when group is given")
            checks.shape("group", group, "[B]", h_shape[0])
            if len(z_shape) != len(h_shape):
                raise checks.wrong_shape(
                    "z", z, f"[groups, ...] with {h.dim()} dimensions, as h has"
                )
            h_shape, z_shape = h_shape[1:], z_shape[1:]
        if z_shape != h_shape and (
            len(z_shape) > len(h_shape)
            or any(m != 1 and m != n for m, n in zip(z_shape[::-1], h_shape[::-1], strict=False))
        ):
            rows = "" if group is None else " after its first dimension"
            raise ValueError(
                f"z must broadcast to h's shape {list(h.shape)}{rows}; got {list(z.shape)}"
            )

    def indices(self, c: GateMultiply) -> list[tuple[str, Tensor, int]]:
        return [] if c.group is None else [("group", c.group, c.z.shape[0])]

    def formula(self, c: GateMultiply) -> tuple[Tensor]:
        return gate_formula(c.h, c.z, c.group, c.scale, c.activation)

    def allocate(self, c: GateMultiply, empty: Allocator, training: bool) -> Record:
        return self.Forward(call=c, out=empty(c.h))

    def forward(self, backend: Backend, p: Pass[GateMultiply]) -> None:
        if not 2 <= p.call.h.dim() == p.call.z.dim() <= 3:
            c = _for_kernels(backend, p.call)
            p = self.Forward(call=c, out=p.out.view(c.h.shape))
        backend.launch(p)

    def backward(self, backend: Backend, p: Pass[GateMultiply]) -> None:
        h, dz, expanded = p.call.h, p.dz, None
        if not 2 <= h.dim() == p.call.z.dim() <= 3:
            c = _for_kernels(backend, p.call)
            if dz is not None and dz.numel() != c.z.numel():
                expanded = backend.empty(c.z)
            p = self.Backward(
                call=c,
                grad=reshaped(backend, p.grad, c.h.shape),
                dh=None if p.dh is None else p.dh.view(c.h.shape),
                dz=expanded if dz is None or expanded is not None else dz.view(c.z.shape),
            )
        if backend.on_gpu:
            _backward_on_gpu(backend, p)
        else:
            backend.launch(p)
        if expanded is not None:
            backend.call(_sum_into, dz, expanded.view(-1, *h.shape[1:]))


op = _Op("gate_multiply", GateMultiply)


@tracing.leaf
def gate_multiply(
    h: Tensor,
    z: Tensor,
    *,
    group: Tensor | None = None,
    scale: float = 2.0,
    activation: str = "identity",
) -> Tensor:
    """Applies an activation and multiplies it by a sigmoid gate, in one pass. This is POSO's gate.

        result = scale * sigmoid(z) * activation(h)

    `gatekern.nn.POSOGate` is the layer that also computes z, from features of the user.

    Args:
        h: The values to gate, of any shape.
        z: The gate's logits, which must broadcast to h. The usual shapes need no copy: that of h,
            one row for the whole batch, `[B, 1, H]` on `[B, L, H]`, and `[B, F, 1]` on `[B, F, D]`.
        group: Each sample's group, `[B]`, int32 or int64. If it is given, z has as many dimensions
            as h and one row for each group, and sample b uses `z[group[b]]`.
        scale: The value of a gate that is fully open. With 2, a logit of 0 multiplies by 1.
        activation: "identity", "relu", "sigmoid", "tanh", "gelu" (the erf form) or "silu".

    Returns:
        A tensor with the shape and dtype of h.

    Raises:
        ValueError: If z does not broadcast to h, or `activation` is unknown.
        IndexError: If `group` names a row that z lacks. On a GPU this is a device assertion.

    Example:
        >>> h, z = torch.randn(32, 64), torch.randn(2, 64)  # a gate for old users, and one for new
        >>> is_new_user = torch.randint(2, (32,))
        >>> out = gatekern.gate_multiply(h, z, group=is_new_user, activation="relu")
        >>> torch.allclose(out, 2 * z[is_new_user].sigmoid() * h.relu())
        True
    """
    scale = checks.number("scale", scale)
    return op.run(GateMultiply(h=h, z=z, group=group, scale=scale, activation=activation))[0]
