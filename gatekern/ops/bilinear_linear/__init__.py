"""The bilinear interaction and the dense layer after it, without the tensor between them.

The pairs are made a tile at a time. Each tile meets `dense` in a library product, and backward
makes it again.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...runtime import checks, tracing
from ...runtime.dispatch import Dispatcher
from ...runtime.layout import in_memory
from ...runtime.op import Op
from ...runtime.records import Allocator, Backend
from ..bilinear_interaction import check_pairs, count_pairs, pairs_formula
from ..blas import sum_samples
from ..common import autocast_type, compute_type, without_autocast
from . import cpu as on_cpu
from . import gpu as on_gpu
from .records import Backward, BilinearLinear, Forward


def linear_formula(
    x: Tensor, weight: Tensor, dense: Tensor, bias: Tensor | None, kind: str
) -> tuple[Tensor]:
    dtype = compute_type(x, weight, dense, bias)
    (pairs,) = pairs_formula(x.to(dtype), weight, kind)
    with without_autocast(x):
        out = F.linear(pairs.flatten(1), dense.to(dtype), None if bias is None else bias.to(dtype))
    return (out.to(x.dtype),)


def check_linear(x: Tensor, weight: Tensor, dense: Tensor, bias: Tensor | None, kind: str) -> None:
    check_pairs(x, weight, kind)
    checks.tensor("dense", dense, checks.FLOATS, x)
    columns = count_pairs(x.shape[1]) * x.shape[2]
    if dense.dim() != 2 or dense.shape[1] != columns:
        raise checks.wrong_shape("dense", dense, f"[H, P*D] with P*D = {columns}")
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, x)
        checks.shape("bias", bias, "[H]", dense.shape[0])


class _Op(Op[BilinearLinear, Forward, Backward]):
    def check(self, c: BilinearLinear) -> None:
        check_linear(*c)

    def formula(self, c: BilinearLinear) -> tuple[Tensor]:
        return linear_formula(c.x, c.weight, c.dense, c.bias, c.kind)

    def allocate(self, c: BilinearLinear, empty: Allocator, training: bool) -> Forward:
        return Forward(call=c, out=empty(c.x, (c.x.shape[0], c.dense.shape[0])))

    def forward(self, backend: Backend, p: Forward) -> None:
        if backend.on_gpu:
            return on_gpu.forward(backend, p)
        with without_autocast(p.out):
            on_cpu.forward(backend, p)

    def backward(self, backend: Backend, p: Backward) -> None:
        if p.dbias is not None:
            backend.call(sum_samples, p.dbias, p.grad)
        if p.call.x.shape[1] == 1:  # no pairs
            for gradient in filter(torch.is_tensor, (p.dx, p.dweight)):
                backend.call(Tensor.zero_, gradient)
        elif backend.on_gpu:
            on_gpu.backward(backend, p)
        else:
            with without_autocast(p.grad):
                on_cpu.backward(backend, p)


_op = Dispatcher(_Op("bilinear_linear", BilinearLinear, Forward, Backward))


@tracing.leaf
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
