"""The bilinear interaction and the dense layer after it, without the tensor between them.

The pairs are made a tile at a time. Each tile meets `dense` in a library product, and backward
makes it again. A CPU's tile is a few left fields for the whole batch. A GPU's is part of the batch.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _fx
from ..backends import sums
from ..backends.base import Allocator, Backend
from ..backends.gemm import add_product, product, product_type, uses_onednn, write_product
from ..dispatch import checks
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.layout import cast, in_memory
from ..dispatch.op import Op
from ..reference import bilinear_linear as reference
from ..reference.common import autocast_type, without_autocast
from .bilinear_interaction import (
    Bilinear,
    BilinearBackward,
    BilinearBackwardInParts,
    BilinearForward,
    all_pairs,
    check_pairs,
    count_pairs,
    used_matrices,
    weight_partials,
)

CPU_TILE = 1 << 21  # elements. It should stay in the last-level cache.
GPU_TILE = 1 << 25  # Launches cost more there, and so do thin products.


class BilinearLinear(NamedTuple):
    x: Tensor
    weight: Tensor
    dense: Tensor
    bias: Tensor | None
    kind: str


class _Forward(NamedTuple):
    call: BilinearLinear
    out: Tensor


class _Backward(NamedTuple):
    call: BilinearLinear
    grad: Tensor
    dx: Tensor | None
    dweight: Tensor | None
    ddense: Tensor | None
    dbias: Tensor | None


class _Tile(NamedTuple):
    first: int  # its first left field
    left: int  # how many left fields it has
    matrices: slice
    columns: slice  # of dense


def _tiles(x: Tensor, kind: str) -> Iterator[_Tile]:
    """Each has at least one left field, which makes it as large as x."""
    batch, fields, width = x.shape
    most = min(CPU_TILE // (batch * width), 2 * count_pairs(fields) // 3)
    first = start = 0
    while first < fields - 1:
        last, end = first + 1, start + fields - 1 - first
        while last < fields - 1 and end + fields - 1 - last - start <= most:
            last, end = last + 1, end + fields - 1 - last
        matrices = {
            "all": slice(None),
            "each": slice(first, last),
            "interaction": slice(start, end),
        }
        yield _Tile(first, last - first, matrices[kind], slice(start * width, end * width))
        first, start = last, end


def _part(whole: Bilinear, tile: _Tile) -> Bilinear:
    x, weight = whole.x[:, tile.first :], whole.weight[tile.matrices]
    return Bilinear(x=x, weight=weight, kind=whole.kind, left=tile.left)


def _pairs(backend: Backend, whole: Bilinear, tile: _Tile) -> Tensor:
    out = backend.empty(whole.x, (whole.x.shape[0], tile.columns.stop - tile.columns.start))
    backend.launch(BilinearForward(call=_part(whole, tile), out=out))
    return out


def _running_sum(gradient: Tensor | None) -> Tensor | None:
    """float32 zeros: the gradient itself, if that is its type."""
    if gradient is None or gradient.dtype == torch.float32:
        return gradient if gradient is None else gradient.zero_()
    return torch.zeros_like(gradient, dtype=torch.float32)


def _forward_on_cpu(backend: Backend, p: _Forward) -> None:
    c, out = p.call, p.out
    dtype = product_type(c.x, c.dense)
    whole = all_pairs(backend, c.x.to(dtype), c.weight, c.kind)
    total = out if out.dtype == torch.float32 else backend.empty(out, dtype=torch.float32)
    total[:] = 0 if c.bias is None else c.bias
    for tile in _tiles(c.x, c.kind):
        add_product(_pairs(backend, whole, tile), c.dense[:, tile.columns].to(dtype).t(), total)
    out.copy_(total)


def _backward_on_cpu(backend: Backend, p: _Backward) -> None:
    c = p.call
    dtype = product_type(c.x, c.dense)
    whole, grad = all_pairs(backend, c.x.to(dtype), c.weight, c.kind), p.grad.to(dtype).contiguous()
    # oneDNN would otherwise copy it for every tile.
    grad_t = grad.t().contiguous() if uses_onednn(grad, *grad.shape) else grad.t()
    dweight, dx_sum = used_matrices(backend, whole, p.dweight), _running_sum(p.dx)
    # With "all", every tile adds to one matrix. Otherwise each writes its own.
    dweight_sum = _running_sum(dweight) if c.kind == "all" else None
    for tile in _tiles(c.x, c.kind):
        if p.ddense is not None:
            write_product(grad_t, _pairs(backend, whole, tile), p.ddense[:, tile.columns])
        if p.dx is None and dweight is None:
            continue
        part = _part(whole, tile)
        dfields = None if p.dx is None else backend.empty(part.x)
        dmatrices: Any = None if dweight is None else dweight[tile.matrices]
        if dweight_sum is not None:
            dmatrices = backend.empty(dweight_sum)
        dpairs = product(grad, c.dense[:, tile.columns].to(dtype))
        backend.launch(BilinearBackward(call=part, grad=dpairs, dx=dfields, dweight=dmatrices))
        if dx_sum is not None and dfields is not None:
            dx_sum[:, tile.first :].add_(dfields)
        if dweight_sum is not None:
            dweight_sum += dmatrices
    for gradient, total in ((p.dx, dx_sum), (dweight, dweight_sum)):
        if gradient is not None and total is not None and total is not gradient:
            gradient.copy_(total)


def _samples(x: Tensor, columns: int) -> list[slice]:
    """At least two tiles, if there are two samples."""
    count = max(2, sums.ceil_div(len(x) * columns, GPU_TILE))
    rows = sums.ceil_div(len(x), count)
    rows = 8 * sums.ceil_div(rows, 8) if rows > 8 else rows
    return [slice(first, min(first + rows, len(x))) for first in range(0, len(x), rows)]


def _product_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    result = out if out.dtype == a.dtype else a.new_empty(out.shape)
    if bias is None:
        torch.mm(a, b, out=result)
    else:
        torch.addmm(bias, a, b, out=result)
    if result is not out:
        out.copy_(result)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    if first:
        _product_into(total, a, b, None)
    else:
        add_product(a, b, total)


def _sum_samples(total: Tensor, grad: Tensor) -> None:
    if total.dtype == grad.dtype:
        torch.sum(grad, 0, out=total)
    else:
        total.copy_(grad.sum(0, dtype=torch.float32))


def _forward_on_gpu(backend: Backend, p: _Forward) -> None:
    c = p.call
    dtype = product_type(c.x, c.dense, on_gpu=True)
    whole = all_pairs(backend, cast(backend, c.x, dtype), c.weight, c.kind)
    dense = cast(backend, c.dense, dtype)
    bias = None if c.bias is None else cast(backend, c.bias, dtype)
    tiles = _samples(c.x, dense.shape[1])
    scratch = backend.empty(whole.x, (tiles[0].stop, dense.shape[1]))
    for rows in tiles:
        pairs = scratch[: rows.stop - rows.start]
        if whole.left:
            backend.launch(BilinearForward(call=whole._replace(x=whole.x[rows]), out=pairs))
        backend.call(_product_into, p.out[rows], pairs, dense.t(), bias)


def _backward_on_gpu(backend: Backend, p: _Backward) -> None:
    c = p.call
    dtype = product_type(c.x, c.dense, on_gpu=True)
    whole = all_pairs(backend, cast(backend, c.x, dtype), c.weight, c.kind)
    dense, grad = cast(backend, c.dense, dtype), cast(backend, p.grad, dtype)
    tiles = _samples(c.x, dense.shape[1])
    scratch = backend.empty(whole.x, (tiles[0].stop, dense.shape[1]))
    dweight = used_matrices(backend, whole, p.dweight)
    dx, ddense, partials = p.dx, p.ddense, None
    if dx is not None and dx.dtype != dtype:
        dx = backend.empty(whole.x)
    if ddense is not None and ddense.dtype != torch.float32:
        ddense = backend.empty(ddense, dtype=torch.float32)
    if dweight is not None:
        partials = weight_partials(backend, whole, dweight)
        if len(partials) < len(tiles):
            partials = backend.empty(partials, (len(tiles), partials.shape[1]))
    for i, rows in enumerate(tiles):
        part, pairs = whole._replace(x=whole.x[rows]), scratch[: rows.stop - rows.start]
        if ddense is not None:
            backend.launch(BilinearForward(call=part, out=pairs))
            backend.call(_add_product, ddense, grad[rows].t(), pairs, i == 0)
        if dx is not None or partials is not None:
            backend.call(_product_into, pairs, grad[rows], dense, None)
            backend.launch(
                BilinearBackwardInParts(
                    call=part,
                    grad=pairs,
                    dx=None if dx is None else dx[rows],
                    partials=None if partials is None else partials.tensor_split(len(tiles))[i],
                )
            )
    if dweight is not None and partials is not None:
        backend.launch(sums.AddUp(partials=partials.view(-1, dweight.numel()), first=dweight))
    for gradient, total in ((p.dx, dx), (p.ddense, ddense)):
        if total is not gradient:
            backend.call(Tensor.copy_, gradient, total)


class _Op(Op[BilinearLinear, _Forward, _Backward]):
    def check(self, c: BilinearLinear) -> None:
        check_pairs(c.x, c.weight, c.kind)
        checks.tensor("dense", c.dense, checks.FLOATS, c.x)
        columns = count_pairs(c.x.shape[1]) * c.x.shape[2]
        if c.dense.dim() != 2 or c.dense.shape[1] != columns:
            raise checks.wrong_shape("dense", c.dense, f"[H, P*D] with P*D = {columns}")
        if c.bias is not None:
            checks.tensor("bias", c.bias, checks.FLOATS, c.x)
            checks.shape("bias", c.bias, "[H]", c.dense.shape[0])

    def formula(self, c: BilinearLinear) -> tuple[Tensor]:
        return reference.bilinear_linear(c.x, c.weight, c.dense, c.bias, c.kind)

    def allocate(self, c: BilinearLinear, empty: Allocator, training: bool) -> _Forward:
        return _Forward(call=c, out=empty(c.x, (c.x.shape[0], c.dense.shape[0])))

    def forward(self, backend: Backend, p: _Forward) -> None:
        if backend.on_gpu:
            return _forward_on_gpu(backend, p)
        with without_autocast(p.out):
            _forward_on_cpu(backend, p)

    def backward(self, backend: Backend, p: _Backward) -> None:
        if p.dbias is not None:
            backend.call(_sum_samples, p.dbias, p.grad)
        if p.call.x.shape[1] == 1:  # no pairs
            for gradient in filter(torch.is_tensor, (p.dx, p.dweight)):
                backend.call(Tensor.zero_, gradient)
        elif backend.on_gpu:
            _backward_on_gpu(backend, p)
        else:
            with without_autocast(p.grad):
                _backward_on_cpu(backend, p)


_op = Dispatcher(_Op("bilinear_linear", BilinearLinear, _Forward, _Backward))


@_fx.leaf
def bilinear_linear(
    x: Tensor,
    weight: Tensor,
    dense: Tensor,
    bias: Tensor | None = None,
    *,
    kind: str = "interaction",
) -> Tensor:
    """`F.linear(bilinear_interaction(x, weight).flatten(1), dense, bias)`: `[B, H]`.

    Neither pass holds the whole `[B, P, D]` tensor. Under autocast it behaves as `F.linear` does.

    Args:
        x: `[B, F, D]`.
        weight: as in `bilinear_interaction`.
        dense: `[H, P * D]`. It may be a column slice of a wider matrix.
        bias: `[H]`.
        kind: "all", "each" or "interaction".

    Example:
        >>> x, weight, dense = torch.randn(32, 5, 16), torch.randn(16, 16), torch.randn(64, 160)
        >>> gatekern.bilinear_linear(x, weight, dense, kind="all").shape
        torch.Size([32, 64])
    """
    call = BilinearLinear(x=x, weight=weight, dense=dense, bias=bias, kind=kind)
    dtype = autocast_type(x) if isinstance(x, Tensor) else None
    if dtype is not None and x.dtype != torch.float64:
        _op.op.check(call)
        if not is_dynamo_compiling():
            in_memory([x, dense])
        call = BilinearLinear(
            x=x.to(dtype), weight=weight, dense=dense.to(dtype), bias=bias, kind=kind
        )
    return _op.run(call)[0]
