"""The bilinear interaction and the dense layer after it, without the tensor between them.

The pairs are made one tile at a time, and BLAS multiplies each tile by its columns of `dense`.
Backward makes the tiles again. cpu.py and gpu.py each cut the tiles for their own caches.
In half precision, Triton's kernels instead multiply the pairs as they make them (fused_pairs.py).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import checks, tracing
from ...runtime.op import Op
from ...runtime.records import Allocator, Backend, Pass, Record
from ..bilinear_interaction import check_pairs, count_pairs, pairs_formula
from ..blas import sum_samples
from ..common import autocast, compute_type, without_autocast
from . import cpu as on_cpu
from . import fused_pairs
from . import gpu as on_gpu


class BilinearLinear(NamedTuple):
    x: Tensor
    weight: Tensor
    dense: Tensor
    bias: Tensor | None
    kind: str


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


class _Op(Op[BilinearLinear]):
    def check(self, c: BilinearLinear) -> None:
        check_linear(*c)

    def formula(self, c: BilinearLinear) -> tuple[Tensor]:
        return linear_formula(c.x, c.weight, c.dense, c.bias, c.kind)

    def allocate(self, c: BilinearLinear, empty: Allocator, training: bool) -> Record:
        return self.Forward(call=c, out=empty(c.x, (c.x.shape[0], c.dense.shape[0])))

    def forward(self, backend: Backend, p: Pass[BilinearLinear]) -> None:
        if fused_pairs.applies(backend, p.call):
            return fused_pairs.forward(backend, p)
        if backend.on_gpu:
            return on_gpu.forward(backend, p)
        with without_autocast(p.out):
            on_cpu.forward(backend, p)

    def backward(self, backend: Backend, p: Pass[BilinearLinear]) -> None:
        if p.dbias is not None:
            backend.call(sum_samples, p.dbias, p.grad)
        if p.call.x.shape[1] == 1:  # no pairs
            for gradient in filter(torch.is_tensor, (p.dx, p.dweight)):
                backend.call(Tensor.zero_, gradient)
        elif fused_pairs.applies(backend, p.call):
            fused_pairs.backward(backend, p)
        elif backend.on_gpu:
            on_gpu.backward(backend, p)
        else:
            with without_autocast(p.grad):
                on_cpu.backward(backend, p)


op = _Op("bilinear_linear", BilinearLinear)


@tracing.leaf
def bilinear_linear(
    x: Tensor,
    weight: Tensor,
    dense: Tensor,
    bias: Tensor | None = None,
    *,
    kind: str = "interaction",
) -> Tensor:
    """Crosses every pair of fields and applies a Linear to the pairs, without storing them.

        result = F.linear(bilinear_interaction(x, weight, kind=kind).flatten(1), dense, bias)

    The pairs, `[B, P, D]` with P = F * (F - 1) / 2, are FiBiNET's largest tensor. Forward and
    backward each make them one tile at a time. Under autocast, x, `weight` and `dense` are cast as
    the inputs of `F.linear` are.

    Args:
        x: The field embeddings, `[B, F, D]`.
        weight: The pairs' matrices: `[D, D]` for "all", `[F - 1, D, D]` or `[F, D, D]` for "each",
            and `[P, D, D]` for "interaction".
        dense: The Linear's weight, `[H, P * D]`. It may be a column slice of a wider matrix.
        bias: The Linear's bias, `[H]`, or None.
        kind: Which pairs (i, j) share a matrix: "all" of them, those with the same i ("each"), or
            none ("interaction").

    Returns:
        The Linear's output, `[B, H]`.

    Raises:
        ValueError: If `kind` is unknown, or the weights' shapes do not fit x.

    Example:
        >>> x, weight = torch.randn(32, 5, 16), torch.randn(10, 16, 16)  # 5 fields make 10 pairs
        >>> linear = torch.nn.Linear(10 * 16, 64)
        >>> gatekern.bilinear_linear(x, weight, linear.weight, linear.bias).shape
        torch.Size([32, 64])
    """
    call = BilinearLinear(x=x, weight=weight, dense=dense, bias=bias, kind=kind)
    return op.run(autocast(op, call, "x", "weight", "dense"))[0]
