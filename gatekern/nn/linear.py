"""How a model's large products run: its Linears, and FiBiNET's layer on the pairs of fields.

On a CPU these products can leave out work: the zeros that a ReLU made, and ids that repeat in the
batch. `Embedded` carries the ids from the lookup, so nothing here looks at a model's inputs again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import blas, dense_layer
from ..ops.bilinear_linear import bilinear_linear
from ..ops.common import autocast_type
from ..ops.dense_layer import routes
from ..ops.distinct_pairs import number_ids, pairs_by_ids
from ..ops.squeeze_excite import Excitation
from ..runtime import tracing
from ..runtime.selection import allows_cpu_kernels
from ._edits import is_plain


class Embedded(NamedTuple):
    """A batch's field vectors, with what the lookup learnt about them.

    Attributes:
        vectors: `[B, F, D]`, before `scales` multiply them.
        ids: `[B, F]`. Within a field, equal ids have equal vectors, and -1 stands for a vector that
            has no id, such as a pooled one. It is None if nothing is known.
        scales: `[B, F]`, a numeric field's input and elsewhere 1, or None if all are 1.
    """

    vectors: Tensor
    ids: Tensor | None = None
    scales: Tensor | None = None

    def scaled(self) -> Tensor:
        """The fields as a model's formula reads them, `[B, F, D]`."""
        if self.scales is None:
            return self.vectors
        return (self.vectors * self.scales.unsqueeze(2)).to(self.vectors.dtype)


def flat(x: Tensor | Embedded) -> Tensor:
    """The tensor that a layer reads: fields side by side as `[B, F * D]`, or x as it is."""
    return x.scaled().flatten(1) if isinstance(x, Embedded) else x


def may_skip(rows: int, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether a product of `weight` with so many rows of `dtype` might gain by leaving work out.

    That takes a CPU, a large product, and a dtype for which the CPU has no matrix units.
    """
    if (mode := tracing.mode()) == "compile":
        # A branch on the number of rows would recompile, so an unknown number counts as 8192.
        small = tracing.is_certain(rows * weight.numel() < routes.SMALLEST)
        if small or weight.numel() < routes.SMALLEST >> 13:
            return False
    elif mode != "eager" or not routes.is_large(rows, weight):
        return False
    cast = autocast_type(weight)
    if not weight.is_cpu or dtype == torch.float64 or not (cast or dtype == weight.dtype):
        return False
    return blas.cost_in(cast or dtype) > 0


def worth_fusing(x: Tensor, weight: Tensor) -> bool:
    """Whether `x @ weight.T` should be a `dense_layer`. F.linear is left to refuse bad input."""
    if not (isinstance(x, Tensor) and x.is_cpu and x.layout == torch.strided) or x.is_nested:
        return False
    units, inputs = weight.shape
    one_unit = units == 1 and tracing.mode() == "eager"  # a compiled graph keeps its own product
    narrow = inputs < routes.NARROWEST or (units < routes.NARROWEST and not one_unit)
    if narrow or x.dim() < 2 or x.shape[-1] != weight.shape[1]:
        return False
    return x.is_floating_point() and may_skip(x.numel() // weight.shape[1], weight, x.dtype)


def fuses(linear: Any, x: Tensor) -> bool:
    """Whether a module is a plain Linear whose product with x should be a `dense_layer`."""
    if type(linear) is not nn.Linear or not isinstance(x, Tensor) or tracing.mode() == "jit":
        return False
    return worth_fusing(x, linear.weight) and is_plain(linear, nn.Linear)


def fused(x: Tensor | Embedded, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """A `dense_layer` over the last dimension. `options` are further fields of its call record.

    If x has an id for every field, its repeats are numbered from those, once for both passes.
    """
    if isinstance(x, Embedded) and x.ids is not None and x.scales is None and allows_cpu_kernels():
        blocks, rest = divmod(x.vectors.shape[2], routes.BLOCK)
        if rest == 0:  # otherwise a block may span two fields, and the kernel compares its values
            ids = x.ids if blocks == 1 else x.ids.repeat_interleave(blocks, 1)
            options |= number_ids(ids)._asdict()
    x = flat(x)
    out = dense_layer.run(
        dense_layer.DenseLayer(x=x.flatten(0, -2), weight=weight, bias=bias, **options)
    )
    return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])


def through(linear: Any, x: Any, relu: bool = False, rectified: bool = False) -> Tensor:
    """`linear(flat(x))` for any module, and then a ReLU if `relu`, by the cheapest route.

    `rectified` says that x comes straight from a ReLU, so its gradient is not needed at its zeros.
    """
    if fuses(linear, rows := flat(x)):
        activation = "relu" if relu else "identity"
        return fused(x, linear.weight, linear.bias, activation=activation, rectified=rectified)
    out = linear(rows)
    return torch.relu(out) if relu else out


class Pairs(NamedTuple):
    """The weights of one of FiBiNET's two sets of pairs, as `bilinear_linear` takes them."""

    weight: Tensor
    dense: Tensor
    kind: str


def pair_layer(
    x: Embedded, senet: Any, raw: Pairs, reweighted: Pairs, bias: Tensor | None
) -> Tensor:
    """FiBiNET's first layer, `[B, H]`: one Linear on the pairs of x and those of `senet(x)`.

    `senet` is an `Excitation`, or else any function of `[B, F, D]`. With an `Excitation`, a
    reweighted pair is the plain pair times two gates. So both sets of pairs repeat where the ids
    do, and on a CPU one numbering of the ids serves both, forward and backward.
    """
    fields, known = x.scaled(), isinstance(senet, Excitation)
    if (
        x.ids is not None
        and known
        and allows_cpu_kernels()
        and may_skip(fields.shape[0], raw.dense, fields.dtype)
    ):
        numbering = number_ids(x.ids, fields.shape[2], raw.dense.shape[0])
        gates = senet.gates(fields) if x.scales is None else senet.gates(fields) * x.scales
        first, second = (
            pairs_by_ids(x.vectors, p.weight, p.dense, b, scale, numbering, p.kind)
            for p, b, scale in ((raw, bias, x.scales), (reweighted, None, gates))
        )
    else:
        weighted = senet.reweight(fields) if known else senet(fields)
        first, second = (
            bilinear_linear(t, p.weight, p.dense, b, kind=p.kind)
            for p, b, t in ((raw, bias, fields), (reweighted, None, weighted))
        )
    return first + second
