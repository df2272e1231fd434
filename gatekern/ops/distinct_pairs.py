"""bilinear_linear for fields that were looked up by id: a CPU multiplies each distinct pair once.

A batch is numbered once, by `number_ids`, and every product of the step reads that numbering.
csrc/params/distinct_pairs.h describes the fields of the kernels' records.

These ops are not public. They trust that x is the same wherever the id is, and the gradient of x
is right only once it is summed over each id's samples, as a lookup's backward does.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.layout import cast, copy_back, room_for, zeros_for
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, Pass, Record, empty, kernel
from . import blas
from .bilinear_interaction import count_pairs, pair_indices
from .bilinear_linear import BilinearLinear, check_linear, linear_formula
from .bilinear_linear import op as linear_op
from .common import autocast
from .dense_layer import routes
from .dense_layer.routes import Numbering


@kernel("cpu")
class NumberPairs(NamedTuple):
    ids: Tensor
    into: Numbering


class DistinctPairs(NamedTuple):
    x: Tensor
    scale: Tensor | None
    weight: Tensor
    dense: Tensor
    numbering: Numbering
    most: int


@kernel("cpu")
class DistinctPairsForward(NamedTuple):
    call: DistinctPairs
    bias: Tensor | None
    out: Tensor


@kernel("cpu")
class DistinctPairsBackward(NamedTuple):
    call: DistinctPairs
    grad: Tensor
    dx: Tensor | None
    dscale: Tensor | None
    dweight: Tensor | None
    ddense: Tensor | None


MOST_DISTINCT = 0.6  # A pair of fields with a larger share of distinct ids is made for each sample.
MOST_WORK = 0.75  # Past this share of the work without repeats, BLAS is faster.


class NumberIds(NamedTuple):
    ids: Tensor
    width: int  # D
    units: int  # H of the pairs' layer, or 0 to number the fields alone


def _pays(c: NumberIds, first: Numbering) -> bool:
    """Whether multiplying each distinct pair once is cheaper than the dense route.

    The unit of cost is one `[D] @ [D, H]` product, of which the dense route has one for each sample
    and pair of fields. Adding a distinct pair's product to a sample costs 2/D of that.
    """
    fields, rows = c.ids.shape[1], first.codes.shape[1]
    counts = first.counts.tolist()  # a dozen small tensor ops would take longer than these loops
    of_fields, of_pairs, most = counts[:fields], counts[fields:], MOST_DISTINCT * rows
    repeating = [n for n in of_pairs if n <= most]
    work = (
        sum(repeating)
        + len(repeating) * 2 * rows / c.width
        + (len(of_pairs) - len(repeating)) * rows
    )
    # Field i is the left one of F - 1 - i pairs, whose matrices each meet its distinct vectors.
    left_ids = sum(n * (fields - 1 - i) for i, n in enumerate(of_fields))
    laying_out = len(of_pairs) * (32 + 8 * rows / c.units)
    return bool(work + left_ids * c.width / c.units + laying_out < MOST_WORK * rows * len(of_pairs))


class _Number(Op[NumberIds]):
    outputs, constants = ("codes", "counts"), ("ids",)

    def check(self, c: NumberIds) -> None:
        checks.tensor("ids", c.ids, checks.INTEGERS)
        if c.ids.dim() != 2:
            raise checks.wrong_shape("ids", c.ids, "[B, F]")

    def formula(self, c: NumberIds) -> tuple[Tensor, ...]:
        return tuple([t.zero_() for t in self.allocate(c, empty, False)[1:]])

    def allocate(self, c: NumberIds, empty: Allocator, training: bool) -> Record:
        keys = c.ids.shape[1] + (count_pairs(c.ids.shape[1]) if c.units else 0)
        codes, counts = routes.empty_numbering(empty, c.ids, keys)
        return self.Forward(call=c, codes=codes, counts=counts)

    def forward(self, backend: Backend, p: Pass[NumberIds]) -> None:
        for rows, part in routes.parts_of(Numbering(codes=p.codes, counts=p.counts)):
            backend.launch(NumberPairs(ids=p.call.ids[rows], into=part))
            if p.call.units and rows.start == 0 and not _pays(p.call, part):
                p.counts.zero_()
                p.codes[:, rows.stop :].zero_()
                return


_number = _Number("number_ids", NumberIds)


def number_ids(ids: Tensor, width: int = 0, units: int = 0) -> Numbering:
    """Numbers the distinct ids of each field of `ids [B, F]`, in which -1 is unlike any other.

    Given D and H of the pairs' layer, it also numbers the distinct pairs of ids. If too few of
    those repeat, every count is 0, and that sends the layer's products to the dense route.
    """
    codes, counts = _number.run(NumberIds(ids=ids, width=width, units=units))
    return Numbering(codes=codes, counts=counts)


class ByIds(NamedTuple):
    x: Tensor
    weight: Tensor
    dense: Tensor
    bias: Tensor | None
    codes: Tensor
    counts: Tensor
    scale: Tensor | None
    kind: str


def _parts(c: ByIds) -> Iterator[tuple[slice, DistinctPairs]]:
    """The batch's parts as the kernels take them: in float32, with a matrix for each pair."""
    weight, dense, width = c.weight.float(), c.dense.float(), c.x.shape[2]
    if c.kind != "interaction":
        weight = weight.reshape(-1, width, width)[_matrix_of_each_pair(c)]
    for rows, numbering in routes.parts_of(Numbering(codes=c.codes, counts=c.counts)):
        part = DistinctPairs(
            x=c.x[rows].float(),
            scale=None if c.scale is None else c.scale[rows].float(),
            weight=weight,
            dense=dense,
            numbering=numbering,
            most=int(MOST_DISTINCT * numbering.codes.shape[1]),
        )
        yield rows, part


def _matrix_of_each_pair(c: ByIds) -> Tensor:
    return pair_indices(c.x.shape[1], c.x.device)[0] * (c.kind == "each")


def _without_ids(c: ByIds) -> BilinearLinear:
    x = c.x if c.scale is None else (c.x * c.scale.unsqueeze(2)).to(c.x.dtype).contiguous()
    return BilinearLinear(x=x, weight=c.weight, dense=c.dense, bias=c.bias, kind=c.kind)


def _backward_without_ids(backend: Backend, p: Pass[ByIds]) -> None:
    """bilinear_linear's backward, and then the chain rule through `x * scale`."""
    c = p.call
    dx = backend.empty(c.x) if p.dx is None and p.dscale is not None else p.dx
    gradients = {"dx": dx, "dweight": p.dweight, "ddense": p.ddense, "dbias": p.dbias}
    linear_op.backward(backend, linear_op.Backward(call=_without_ids(c), grad=p.grad, **gradients))
    if dx is not None and p.dscale is not None:
        p.dscale.copy_((dx.float() * c.x).sum(2))
    if p.dx is not None and c.scale is not None:
        p.dx.mul_(c.scale.unsqueeze(2))


class _Op(Op[ByIds]):
    constants = "codes", "counts"

    def check(self, c: ByIds) -> None:
        check_linear(c.x, c.weight, c.dense, c.bias, c.kind)
        routes.check_numbering(c.codes, c.counts, c.x, c.x.shape[1] + count_pairs(c.x.shape[1]))
        if c.scale is not None:
            checks.tensor("scale", c.scale, checks.FLOATS, c.x)
            checks.shape("scale", c.scale, "[B, F]", *c.x.shape[:2])

    def formula(self, c: ByIds) -> tuple[Tensor]:
        x = c.x if c.scale is None else c.x * c.scale.unsqueeze(2)
        return (linear_formula(x, c.weight, c.dense, c.bias, c.kind)[0].to(c.x.dtype),)

    def allocate(self, c: ByIds, empty: Allocator, training: bool) -> Record:
        return self.Forward(call=c, out=empty(c.x, (c.x.shape[0], c.dense.shape[0])))

    def forward(self, backend: Backend, p: Pass[ByIds]) -> None:
        c = p.call
        if not c.counts[0, 0]:
            return linear_op.forward(backend, linear_op.Forward(call=_without_ids(c), out=p.out))
        bias = None if c.bias is None else c.bias.float().contiguous()
        out = room_for(backend, p.out, torch.float32)
        for rows, call in _parts(c):
            backend.launch(DistinctPairsForward(call=call, bias=bias, out=out[rows]))
        copy_back(backend, (p.out, out))

    def backward(self, backend: Backend, p: Pass[ByIds]) -> None:
        c = p.call
        if not c.counts[0, 0] or not routes.all_finite(backend, c.x, c.weight, c.dense, c.scale):
            return _backward_without_ids(backend, p)
        grad = cast(backend, p.grad, torch.float32)
        gradients = p.dx, p.dscale, p.dweight, p.ddense
        totals = dx, dscale, dweight, ddense = [zeros_for(backend, t) for t in gradients]
        by_pair, width = dweight, c.x.shape[2]
        if dweight is not None and c.kind != "interaction":
            by_pair = dweight.new_zeros(count_pairs(c.x.shape[1]), width, width)
        for rows, call in _parts(c):
            record = DistinctPairsBackward(
                call=call,
                grad=grad[rows],
                dx=None if dx is None else dx[rows],
                dscale=None if dscale is None else dscale[rows],
                dweight=by_pair,
                ddense=ddense,
            )
            backend.launch(record)
        if dweight is not None and by_pair is not None and by_pair is not dweight:
            dweight.view(-1, width, width).index_add_(0, _matrix_of_each_pair(c), by_pair)
        copy_back(backend, *zip(gradients, totals, strict=True))
        if p.dbias is not None:
            blas.sum_samples(p.dbias, p.grad)


op = _Op("distinct_pairs", ByIds)


def pairs_by_ids(
    x: Tensor,
    weight: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    numbering: Numbering,
    kind: str,
) -> Tensor:
    """`bilinear_linear(x * scale[..., None], ...)`, given `number_ids` of x's ids, D and H."""
    codes, counts = numbering
    call = ByIds(
        x=x,
        weight=weight,
        dense=dense,
        bias=bias,
        codes=codes,
        counts=counts,
        scale=scale,
        kind=kind,
    )
    return op.run(autocast(op, call, "x", "dense"))[0]
