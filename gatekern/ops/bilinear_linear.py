"""The bilinear interaction and the dense layer after it, without the tensor between them.

The pairs are made a few left fields at a time, for the whole batch. Each such tile meets its own
columns of `dense` in a library product, and backward makes it again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _fx
from ..backends.base import Backend
from ..backends.gemm import add_product, product, product_type, uses_onednn, write_product
from ..dispatch import checks
from ..reference import bilinear_linear as reference
from ..reference.common import autocast_type, without_autocast
from .bilinear_interaction import as_matrices, check_pairs, count_pairs
from .dispatch import Dispatcher
from .layout import empty, empty_like
from .op import Op, Values

# Elements in a tile. On a CPU it should stay in the last-level cache. On a GPU, launches cost more.
_TILE = {"cpu": 1 << 21, "cuda": 1 << 23}


class _Tile(NamedTuple):
    first: int  # its first left field
    left: int  # how many left fields it has
    matrices: slice
    columns: slice  # of dense


def _tiles(x: Tensor, kind: str) -> Iterator[_Tile]:
    """Each has at least one left field, which makes it as large as x."""
    batch, fields, width = x.shape
    most = min(_TILE[x.device.type] // (batch * width), 2 * count_pairs(fields) // 3)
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


def _pairs(backend: Backend, x: Tensor, weight: Tensor, kind: str, tile: _Tile) -> Tensor:
    out = empty(x, len(x), tile.columns.stop - tile.columns.start)
    backend.run(
        "bilinear_interaction_forward",
        x[:, tile.first :],
        weight[tile.matrices],
        kind,
        tile.left,
        out,
    )
    return out


def _running_sum(gradient: Tensor | None) -> Tensor | None:
    """float32 zeros: the gradient itself, if that is its type."""
    if gradient is None or gradient.dtype == torch.float32:
        return gradient if gradient is None else gradient.zero_()
    return torch.zeros_like(gradient, dtype=torch.float32)


class BilinearLinear(Op):
    name = "bilinear_linear"
    tensors = "Tensor x, Tensor weight, Tensor dense, Tensor? bias"
    options = "str kind"
    returns = "Tensor"
    reference = staticmethod(reference.bilinear_linear)

    def check(self, tensors: Values, options: Values) -> None:
        x, weight, dense, bias = tensors
        check_pairs(x, weight, options[0])
        checks.tensor("dense", dense, checks.FLOATS, x)
        columns = count_pairs(x.shape[1]) * x.shape[2]
        if dense.dim() != 2 or dense.shape[1] != columns:
            raise checks.wrong_shape("dense", dense, f"[H, P*D] with P*D = {columns}")
        if bias is not None:
            checks.tensor("bias", bias, checks.FLOATS, x)
            checks.shape("bias", bias, "[H]", dense.shape[0])

    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        x, _, dense, _ = tensors
        return (empty(x, x.shape[0], dense.shape[0]),)

    def forward(self, backend: Backend, tensors: Values, options: Values, outputs: Values) -> None:
        (x, weight, dense, bias), (kind,), (out,) = tensors, options, outputs
        dtype = product_type(x, dense)
        x, weight = x.to(dtype), as_matrices(weight)
        total = out if out.dtype == torch.float32 else empty(out, *out.shape, dtype=torch.float32)
        total[:] = 0 if bias is None else bias
        with without_autocast(x):
            for tile in _tiles(x, kind):
                columns = dense[:, tile.columns].to(dtype)
                add_product(_pairs(backend, x, weight, kind, tile), columns.t(), total)
        out.copy_(total)

    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        (x, weight, dense, _), (kind,), (grad,) = tensors, options, incoming
        dx, dweight, ddense, dbias = gradients
        if dbias is not None:
            dbias.copy_(grad.sum(0, dtype=torch.float32))
        dtype = product_type(x, dense)
        x, weight, grad = x.to(dtype), as_matrices(weight), grad.to(dtype).contiguous()
        # oneDNN would otherwise copy it for every tile.
        grad_t = grad.t().contiguous() if uses_onednn(grad, *grad.shape) else grad.t()
        dx_sum = _running_sum(dx)
        # With "all", every tile adds to one matrix. Otherwise each writes its own.
        dweight_sum = _running_sum(dweight) if kind == "all" else None
        if dweight is not None and kind == "each":
            dweight[x.shape[1] - 1 :].zero_()
        with without_autocast(x):
            for tile in _tiles(x, kind):
                if ddense is not None:
                    write_product(
                        grad_t, _pairs(backend, x, weight, kind, tile), ddense[:, tile.columns]
                    )
                if dx is None and dweight is None:
                    continue
                fields, matrices = x[:, tile.first :], weight[tile.matrices]
                dfields = None if dx is None else empty_like(fields)
                dmatrices: Any = None if dweight is None else as_matrices(dweight)[tile.matrices]
                if dweight_sum is not None:
                    dmatrices = empty(x, *matrices.shape, dtype=torch.float32)
                dpairs = product(grad, dense[:, tile.columns].to(dtype))
                backend.run(
                    "bilinear_interaction_backward",
                    *(fields, matrices, kind, tile.left),
                    *(dpairs, dfields, dmatrices),
                )
                if dx_sum is not None and dfields is not None:
                    dx_sum[:, tile.first :].add_(dfields)
                if dweight_sum is not None:
                    dweight_sum += dmatrices[0]
        for gradient, total in ((dx, dx_sum), (dweight, dweight_sum)):
            if total is not None and total is not gradient:
                gradient.copy_(total)


_op = Dispatcher(BilinearLinear())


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
    _op.op.check((x, weight, dense, bias), (kind,))
    dtype = autocast_type(x)
    if dtype is not None and x.dtype != torch.float64:
        x, dense = x.to(dtype), dense.to(dtype)
    return _op.call((x, weight, dense, bias), (kind,))[0]
