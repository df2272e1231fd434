"""POSO's gate: scale * sigmoid(z) * activation(h) in one pass."""

from typing import Any

from torch import Tensor

from .. import _fx
from ..backends.base import Backend
from ..dispatch import checks
from ..reference import gate_multiply as reference
from .dispatch import Dispatcher
from .layout import empty_like, packed
from .op import Op, Values

ACTIVATIONS = ("identity", "relu", "sigmoid", "tanh", "gelu", "silu")


def _aligned(h: Tensor, z: Tensor) -> tuple[int, ...]:
    return (1,) * (h.dim() - z.dim()) + z.shape


def _folded(h: Tensor, z: Tensor, grouped: bool) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Three-dimensional shapes for h and z that broadcast alike, if there are any."""
    batch, *rest = list(zip(h.shape, _aligned(h, z), strict=True)) or [(1, 1)]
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


def _for_kernels(h: Tensor, z: Tensor, grouped: bool) -> tuple[Tensor, Tensor]:
    """h and z with two or three dimensions each. A pattern that does not fold has z expanded."""
    shapes = _folded(h, z, grouped)
    if shapes is None:
        z = z.float().expand(_aligned(h, z)[0], *h.shape[1:])
        return h.flatten(1), packed(z.flatten(1))
    return packed(h.reshape(shapes[0])), packed(z.reshape(shapes[1]))


class GateMultiply(Op):
    name = "gate_multiply"
    tensors = "Tensor h, Tensor z, Tensor? group"
    options = "float scale, str activation"
    returns = "Tensor"
    reference = staticmethod(reference.gate_multiply)

    def check(self, tensors: Values, options: Values) -> None:
        h, z, group = tensors
        checks.tensor("h", h, checks.FLOATS)
        checks.tensor("z", z, checks.FLOATS, h)
        checks.option("activation", options[1], ACTIVATIONS)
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

    def indices(self, tensors: Values) -> list[tuple[str, Tensor | None, int]]:
        _, z, group = tensors
        return [] if group is None else [("group", group, z.shape[0])]

    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        return (empty_like(tensors[0]),)

    def forward(self, backend: Backend, tensors: Values, options: Values, outputs: Values) -> None:
        (h, z, group), (out,) = tensors, outputs
        if not 2 <= h.dim() == z.dim() <= 3:
            h, z = _for_kernels(h, z, group is not None)
            out = out.view(h.shape)
        backend.run("gate_multiply_forward", h, z, group, *options, out)

    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        (h, z, group), (grad,), (dh, dz, _) = tensors, incoming, gradients
        if 2 <= h.dim() == z.dim() <= 3:
            backend.run("gate_multiply_backward", h, z, group, *options, grad, dh, dz)
            return
        flat_h, flat_z = _for_kernels(h, z, group is not None)
        expanded = dz is not None and flat_z.numel() != z.numel()
        flat_dh = None if dh is None else dh.view(flat_h.shape)
        flat_dz = empty_like(flat_z) if expanded else None if dz is None else dz.view(flat_z.shape)
        grad = packed(grad.reshape(flat_h.shape))
        backend.run(
            "gate_multiply_backward", flat_h, flat_z, group, *options, grad, flat_dh, flat_dz
        )
        if expanded and flat_dz is not None:
            dz.copy_(flat_dz.view(-1, *h.shape[1:]).sum_to_size(z.shape))


_op = Dispatcher(GateMultiply())


@_fx.leaf
def gate_multiply(
    h: Tensor,
    z: Tensor,
    *,
    group: Tensor | None = None,
    scale: float = 2.0,
    activation: str = "identity",
) -> Tensor:
    """`scale * sigmoid(z) * activation(h)`, with h's shape and type.

    Args:
        h: any shape.
        z: the gate's logits, which broadcast to h without being copied: the same shape,
            `[B, 1, H]` on `[B, L, H]`, `[B, F, 1]` on `[B, F, D]`, or one row for the batch.
        group: `[B]` integers. z then has one row per group, and sample b uses row `group[b]`.
        scale: 2 makes a logit of 0 leave h as it is.
        activation: "identity", "relu", "sigmoid", "tanh", "gelu" (the erf form) or "silu".

    Example:
        >>> h, z = torch.randn(32, 64), torch.randn(2, 64)
        >>> is_new_user = torch.randint(2, (32,))
        >>> gatekern.gate_multiply(h, z, group=is_new_user, activation="relu").shape
        torch.Size([32, 64])
    """
    tensors, options = (h, z, group), (checks.number("scale", scale), activation)
    _op.op.check(tensors, options)
    return _op.call(tensors, options)[0]
