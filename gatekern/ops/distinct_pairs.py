"""csrc/params/distinct_pairs.h says what each field holds.

bilinear_linear for fields that were looked up by id. A CPU multiplies each distinct pair once.

It is not public, because it trusts that x is the same wherever the id is, and its gradient of x is
right only once it is summed over each id's samples, as a lookup's backward does.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.dispatch import OPS, Dispatcher
from ..runtime.layout import cast
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, kernel
from . import blas
from .bilinear_interaction import count_pairs, pair_indices
from .bilinear_linear import check_linear, linear_formula
from .bilinear_linear.records import Backward, BilinearLinear, Forward
from .common import autocast_type
from .dense_layer import census
from .dense_layer.census import Numbering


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
    live: Tensor
    dx: Tensor | None
    dscale: Tensor | None
    dweight: Tensor | None
    ddense: Tensor | None


ROWS = 8192  # at a time, so that their gradients stay in the cache
MOST_DISTINCT = 0.6  # of a pair's samples. Past this, finding the repeats costs more than it saves.
MOST_WORK = 0.75  # of the work without repeats. Past this, the library's products are faster.
_LINEAR = OPS["bilinear_linear"].op


class ByIds(NamedTuple):
    x: Tensor
    weight: Tensor
    dense: Tensor
    bias: Tensor | None
    ids: Tensor
    scale: Tensor | None
    kind: str


class _Forward(NamedTuple):
    call: ByIds
    out: Tensor


class _Backward(NamedTuple):
    call: ByIds
    grad: Tensor
    dx: Tensor | None
    dweight: Tensor | None
    ddense: Tensor | None
    dbias: Tensor | None
    dscale: Tensor | None


def _numbered(backend: Backend, ids: Tensor) -> Numbering:
    numbering = census.numbering_for(backend, ids, ids.shape[1] + count_pairs(ids.shape[1]))
    backend.launch(NumberPairs(ids=ids, into=numbering))
    return numbering


def _pays(c: ByIds, counts: Tensor, rows: int) -> bool:
    """In rows that meet `dense`. Adding one up costs as much as two of its D terms."""
    (_, fields, width), hidden = c.x.shape, len(c.dense)
    distinct = counts[fields:]
    work = torch.where(distinct > MOST_DISTINCT * rows, rows, distinct + 2 * rows / width).sum()
    left_ids = (counts[:fields] * torch.arange(fields - 1, -1, -1, device="cpu")).sum()
    # Each pair's matrix meets each left id, and each pair is laid out.
    work += left_ids * width / hidden + len(distinct) * (32 + 8 * rows / hidden)
    return bool(work < MOST_WORK * rows * len(distinct))


def _parts(backend: Backend, c: ByIds) -> Iterator[tuple[slice, DistinctPairs]] | None:
    """The batch in parts, unless the first has too few repeats."""
    batch, fields, width = c.x.shape
    if backend.on_gpu or fields == 1 or blas.product_type(c.x, c.dense) != torch.float32:
        return None
    size = -(-batch // -(-batch // ROWS))
    first = _numbered(backend, c.ids[:size])
    if not _pays(c, first.counts, size):
        return None
    weight, dense = c.weight.float(), c.dense.float()
    if c.kind != "interaction":
        weight = weight.reshape(-1, width, width)[_matrix_of_each_pair(c)]

    def part(start: int) -> tuple[slice, DistinctPairs]:
        rows = slice(start, start + size)
        return rows, DistinctPairs(
            x=c.x[rows].float(),
            scale=None if c.scale is None else c.scale[rows].float(),
            weight=weight,
            dense=dense,
            numbering=_numbered(backend, c.ids[rows]) if start else first,
            most=int(MOST_DISTINCT * size),
        )

    return map(part, range(0, batch, size))


def _matrix_of_each_pair(c: ByIds) -> Tensor:
    return pair_indices(c.x.shape[1], c.x.device)[0] * (c.kind == "each")


def _write_scaled(out: Tensor, x: Tensor, scale: Tensor) -> None:
    torch.mul(x, scale.unsqueeze(2), out=out)


def _write_dots(out: Tensor, a: Tensor, b: Tensor) -> None:
    out.copy_((a.float() * b).sum(2))


def _without_ids(backend: Backend, c: ByIds) -> BilinearLinear:
    x = c.x
    if c.scale is not None:
        backend.call(_write_scaled, x := backend.empty(x), c.x, c.scale)
    return BilinearLinear(x=x, weight=c.weight, dense=c.dense, bias=c.bias, kind=c.kind)


def _backward_without_ids(backend: Backend, p: _Backward) -> None:
    c = p.call
    dx = backend.empty(c.x) if p.dx is None and p.dscale is not None else p.dx
    call = _without_ids(backend, c)
    _LINEAR.backward(
        backend,
        Backward(call=call, grad=p.grad, dx=dx, dweight=p.dweight, ddense=p.ddense, dbias=p.dbias),
    )
    if p.dscale is not None:
        backend.call(_write_dots, p.dscale, dx, c.x)
    if p.dx is not None and c.scale is not None:
        backend.call(_write_scaled, p.dx, p.dx, c.scale)


def _zeros_for(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.dtype == torch.float32:
        return gradient if gradient is None else gradient.zero_()
    return torch.zeros_like(gradient, dtype=torch.float32)


class _Op(Op[ByIds, _Forward, _Backward]):
    def check(self, c: ByIds) -> None:
        check_linear(c.x, c.weight, c.dense, c.bias, c.kind)
        for name, t, dtypes in (("ids", c.ids, checks.INTEGERS), ("scale", c.scale, checks.FLOATS)):
            if t is not None:
                checks.tensor(name, t, dtypes, c.x)
                checks.shape(name, t, "[B, F]", *c.x.shape[:2])

    def formula(self, c: ByIds) -> tuple[Tensor]:
        x = c.x if c.scale is None else c.x * c.scale.unsqueeze(2)
        return (linear_formula(x, c.weight, c.dense, c.bias, c.kind)[0].to(c.x.dtype),)

    def allocate(self, c: ByIds, empty: Allocator, training: bool) -> _Forward:
        return _Forward(call=c, out=empty(c.x, (c.x.shape[0], c.dense.shape[0])))

    def forward(self, backend: Backend, p: _Forward) -> None:
        c = p.call
        if (parts := _parts(backend, c)) is None:
            return _LINEAR.forward(backend, Forward(call=_without_ids(backend, c), out=p.out))
        bias, out = None if c.bias is None else c.bias.float().contiguous(), p.out.float()
        for rows, call in parts:
            backend.launch(DistinctPairsForward(call=call, bias=bias, out=out[rows]))
        p.out.copy_(out)

    def backward(self, backend: Backend, p: _Backward) -> None:
        c = p.call
        parts = _parts(backend, c)
        if parts is None or not census.all_finite(c.x, c.weight, c.dense, c.scale):
            return _backward_without_ids(backend, p)
        grad = cast(backend, p.grad, torch.float32)
        gradients = p.dx, p.dscale, p.dweight, p.ddense
        totals = dx, dscale, dweight, ddense = tuple(map(_zeros_for, gradients))
        by_pair, width = dweight, c.x.shape[2]
        if dweight is not None and c.kind != "interaction":
            by_pair = dweight.new_zeros(count_pairs(c.x.shape[1]), width, width)
        for rows, call in parts:
            record = DistinctPairsBackward(
                call=call,
                grad=grad[rows],
                live=census.count(backend, grad[rows]).operand.counts,
                dx=None if dx is None else dx[rows],
                dscale=None if dscale is None else dscale[rows],
                dweight=by_pair,
                ddense=ddense,
            )
            backend.launch(record)
        if dweight is not None and by_pair is not None and by_pair is not dweight:
            dweight.view(-1, width, width).index_add_(0, _matrix_of_each_pair(c), by_pair)
        for gradient, total in zip(gradients, totals, strict=True):
            if gradient is not None and total is not None:
                gradient.copy_(total)  # which returns at once if they are one
        if p.dbias is not None:
            blas.sum_samples(p.dbias, p.grad)


_op = Dispatcher(_Op("distinct_pairs", ByIds, _Forward, _Backward))


def bilinear_linear_by_ids(
    x: Tensor,
    weight: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    scale: Tensor | None,
    kind: str,
) -> Tensor:
    """`bilinear_linear(x * scale[..., None], ...)`. `ids [B, F]` is negative where x has no id."""
    dtype = autocast_type(x)
    if dtype is not None and x.dtype != torch.float64:
        x, dense = x.to(dtype), dense.to(dtype)
    call = ByIds(x=x, weight=weight, dense=dense, bias=bias, ids=ids, scale=scale, kind=kind)
    return _op.run(call)[0]
