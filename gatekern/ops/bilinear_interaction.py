"""FiBiNET's bilinear interaction of every pair of fields."""

from typing import Any

from torch import Tensor

from .. import _fx
from ..backends.base import Backend
from ..dispatch import checks
from ..reference import bilinear_interaction as reference
from .dispatch import Dispatcher
from .layout import empty, packed
from .op import Op, Values

KINDS = ("all", "each", "interaction")


def count_pairs(fields: int) -> int:
    return fields * (fields - 1) // 2


def weight_shape(kind: str, fields: int, width: int) -> tuple[int, ...]:
    checks.option("kind", kind, KINDS)
    if kind == "all":
        return width, width
    return fields - 1 if kind == "each" else count_pairs(fields), width, width


def check_pairs(x: Tensor, weight: Tensor, kind: str) -> None:
    checks.fields("x", x)
    checks.tensor("weight", weight, checks.FLOATS, x)
    _, fields, width = x.shape
    expected = weight_shape(kind, fields, width)
    if weight.shape != expected and not (kind == "each" and weight.shape == (fields, width, width)):
        letters = {"all": "[D, D]", "each": "[F, D, D] or [F-1, D, D]", "interaction": "[P, D, D]"}
        raise checks.wrong_shape(
            "weight", weight, f"{letters[kind]} = {list(expected)} for {kind!r}"
        )


def as_matrices(weight: Tensor) -> Tensor:
    """Kernels take [matrices, D, D] for every kind."""
    return packed(weight.unsqueeze(0)) if weight.dim() == 2 else weight


class BilinearInteraction(Op):
    name = "bilinear_interaction"
    tensors = "Tensor x, Tensor weight"
    options = "str kind"
    returns = "Tensor"
    reference = staticmethod(reference.bilinear_interaction)

    def check(self, tensors: Values, options: Values) -> None:
        check_pairs(tensors[0], tensors[1], options[0])

    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        batch, fields, width = tensors[0].shape
        return (empty(tensors[0], batch, count_pairs(fields), width),)

    def forward(self, backend: Backend, tensors: Values, options: Values, outputs: Values) -> None:
        x, weight = tensors
        backend.run(
            "bilinear_interaction_forward",
            x,
            as_matrices(weight),
            *options,
            x.shape[1] - 1,
            *outputs,
        )

    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        (x, weight), (dx, dweight), left = tensors, gradients, tensors[0].shape[1] - 1
        if dweight is not None:
            dweight = as_matrices(dweight)
            if options[0] == "each":
                dweight[left:].zero_()
                dweight = dweight[:left]
        backend.run(
            "bilinear_interaction_backward",
            x,
            as_matrices(weight),
            *options,
            left,
            *incoming,
            dx,
            dweight,
        )


_op = Dispatcher(BilinearInteraction())


@_fx.leaf
def bilinear_interaction(x: Tensor, weight: Tensor, *, kind: str = "interaction") -> Tensor:
    """`(x_i @ W) * x_j` for each pair of fields i < j, in lexicographic order: `[B, P, D]`.

    Args:
        x: `[B, F, D]`. P is `F * (F - 1) / 2`.
        weight: `[D, D]` for "all". `[F - 1, D, D]` for "each", indexed by i; `[F, D, D]` is
            accepted, and its last matrix gets a zero gradient. `[P, D, D]` for "interaction".
        kind: which pairs share a matrix.

    Example:
        >>> gatekern.bilinear_interaction(torch.randn(32, 5, 16), torch.randn(10, 16, 16)).shape
        torch.Size([32, 10, 16])
    """
    _op.op.check((x, weight), (kind,))
    return _op.call((x, weight), (kind,))[0]
