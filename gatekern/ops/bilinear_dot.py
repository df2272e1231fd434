"""FiBiNET++'s bilinear interaction, with one number for each pair of fields.

Where the pairs of a left field share a matrix, a sample's dots are one small product. The kernels
multiply by small matrices themselves. For larger ones the pass runs in steps, and BLAS multiplies.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.layout import cast
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, Pass, Record, kernel
from . import sums
from .bilinear_interaction import (
    KINDS,
    Bilinear,
    all_pairs,
    check_pairs,
    count_pairs,
    pair_indices,
    pairs_formula,
    project,
    used_matrices,
)
from .bilinear_interaction.bilinear_wide import matrices_for_blas
from .blas import multiply, sum_over_batch, sum_samples
from .common import compute_type, without_autocast
from .sums import AddUp


@kernel("cpu", "gpu")
class BilinearDotForward(NamedTuple):
    """The dots of t_i and x_j, where t_i is x_i W, or `projected[i]`, or else x_i."""

    x: Tensor
    out: Tensor
    weight: Tensor | None = None  # [1, D, D], or on a CPU also [F-1, D, D]
    projected: Tensor | None = None  # float32 [F-1, B, D]


@kernel("cpu", "gpu")
class BilinearDotBackward(NamedTuple):
    """A pass in steps launches this twice: for `dprojected`, and then, given `dleft`, for `dx`.

    On a GPU `weight_sums` is float32 partial sums, a matrix for each block. On a CPU it is totals.
    """

    x: Tensor
    grad: Tensor
    weight: Tensor | None = None
    weight_sums: Tensor | None = None
    projected: Tensor | None = None
    dprojected: Tensor | None = None
    dleft: Tensor | None = None  # dprojected, taken back through the matrices
    dx: Tensor | None = None


@kernel("cpu", "gpu")
class BilinearDotByPairForward(NamedTuple):
    call: Bilinear
    out: Tensor


@kernel("cpu", "gpu")
class BilinearDotByPairBackward(NamedTuple):
    """On a GPU each part of the batch leaves a float32 row of `weight_sums`."""

    call: Bilinear
    grad: Tensor
    dx: Tensor | None
    weight_sums: Tensor | None


WIDEST_ON_GPU = 32  # the largest D at which a GPU kernel multiplies by the matrix of "all"
MOST_ON_CPU = 1 << 16  # the most elements of weight that a CPU kernel multiplies by


class BilinearDot(NamedTuple):
    x: Tensor
    weight: Tensor | None
    kind: str


def _pairs(backend: Backend, x: Tensor, weight: Tensor, kind: str) -> Bilinear:
    c = all_pairs(backend, x, weight, kind)
    return c._replace(weight=c.weight[: c.left]) if kind == "each" else c


def _is_fused(backend: Backend, c: Bilinear) -> bool:
    if c.kind == "interaction":
        return True
    if backend.on_gpu:
        return c.kind == "all" and c.x.shape[2] <= WIDEST_ON_GPU
    return c.weight.numel() <= MOST_ON_CPU


def _factors(backend: Backend, c: Bilinear) -> tuple[Tensor, Tensor]:
    """The left fields as `[F-1, B, D]`, and a matrix for each."""
    left = cast(backend, c.x[:, :-1], torch.float32).transpose(0, 1)
    return left, matrices_for_blas(backend, c.x, c.weight, by_pair=False)


def _backward_in_steps(backend: Backend, c: Bilinear, p: Any, dweight: Tensor | None) -> None:
    left, matrices = _factors(backend, c)
    dprojected = backend.empty(left)
    backend.launch(BilinearDotBackward(x=c.x, grad=p.grad, dprojected=dprojected))
    if dweight is not None and c.kind == "each":
        sum_over_batch(backend, dweight, left, dprojected)
    elif dweight is not None:
        by_field = backend.empty(matrices)
        sum_over_batch(backend, by_field, left, dprojected)
        backend.call(sum_samples, dweight[0], by_field)
    if p.dx is not None:
        dleft = multiply(backend, backend.empty(left), dprojected, matrices.mT)
        projected = multiply(backend, dprojected, left, matrices)
        backend.launch(
            BilinearDotBackward(x=c.x, grad=p.grad, projected=projected, dleft=dleft, dx=p.dx)
        )


def _partials(backend: Backend, c: Bilinear, dweight: Tensor) -> Tensor:
    samples = 256 if c.kind == "interaction" else 4
    blocks = sums.count_blocks(len(c.x), samples, dweight.numel())
    blocks *= 1 if c.kind == "interaction" else min(4, sums.ceil_div(c.x.shape[1], 16))
    return backend.empty(dweight, (blocks, dweight.numel()), torch.float32)


class _Op(Op[BilinearDot]):
    def check(self, c: BilinearDot) -> None:
        if c.weight is not None:
            return check_pairs(c.x, c.weight, c.kind)
        checks.fields("x", c.x)
        checks.option("kind", c.kind, KINDS)

    def past_gpu_limits(self, c: BilinearDot) -> str | None:
        if c.x.shape[1] > 32768 or c.x.shape[2] > 1024:
            return "the GPU kernels take F up to 32,768 and D up to 1,024"
        return None

    def formula(self, c: BilinearDot) -> tuple[Tensor]:
        x, weight, kind = c
        dtype, count = compute_type(x, weight), x.shape[1] - 1
        fields = x.to(dtype)
        if weight is not None and kind == "interaction":
            return (pairs_formula(fields, weight, kind)[0].sum(2).to(x.dtype),)
        with without_autocast(x):
            left = fields[:, :-1] if weight is None else project(fields, weight.to(dtype), kind)
            dots = left @ fields[:, 1:].transpose(1, 2)  # the pair (i, j) is at [i, j - 1]
        i, j = pair_indices(count + 1, x.device)
        return (dots.flatten(1).index_select(1, i * count + j - 1).to(x.dtype),)

    def allocate(self, c: BilinearDot, empty: Allocator, training: bool) -> Record:
        return self.Forward(call=c, out=empty(c.x, (c.x.shape[0], count_pairs(c.x.shape[1]))))

    def forward(self, backend: Backend, p: Pass[BilinearDot]) -> None:
        x, weight, kind = p.call
        if weight is None:
            return backend.launch(BilinearDotForward(x=x, out=p.out))
        c = _pairs(backend, x, weight, kind)
        if kind == "interaction":
            backend.launch(BilinearDotByPairForward(call=c, out=p.out))
        elif _is_fused(backend, c):
            backend.launch(BilinearDotForward(x=x, out=p.out, weight=c.weight))
        else:
            left, matrices = _factors(backend, c)
            projected = multiply(backend, backend.empty(left), left, matrices)
            backend.launch(BilinearDotForward(x=x, out=p.out, projected=projected))

    def backward(self, backend: Backend, p: Pass[BilinearDot]) -> None:
        x, weight, kind = p.call
        if weight is None:
            return backend.launch(BilinearDotBackward(x=x, grad=p.grad, dx=p.dx))
        c = _pairs(backend, x, weight, kind)
        dweight = total = used_matrices(backend, c, p.dweight)
        if not _is_fused(backend, c):
            return _backward_in_steps(backend, c, p, dweight)
        if backend.on_gpu and dweight is not None:
            total = _partials(backend, c, dweight)
        backend.launch(
            BilinearDotByPairBackward(call=c, grad=p.grad, dx=p.dx, weight_sums=total)
            if kind == "interaction"
            else BilinearDotBackward(x=x, grad=p.grad, weight=c.weight, weight_sums=total, dx=p.dx)
        )
        if total is not None and total is not dweight:
            backend.launch(AddUp(partials=total, first=dweight))


op = _Op("bilinear_dot", BilinearDot)


@tracing.leaf
def bilinear_dot(x: Tensor, weight: Tensor | None = None, *, kind: str = "all") -> Tensor:
    """Scores every pair of fields with one number. This is FiBiNET++'s bilinear interaction.

        result[:, p] = dot(x[:, i] @ W, x[:, j])

    Here (i, j) is the p-th of the P = F * (F - 1) / 2 pairs with i < j, in the order (0, 1),
    (0, 2), ..., (1, 2), ... The result equals `bilinear_interaction(x, weight, kind=kind).sum(-1)`,
    but the kernels make no `[B, P, D]` tensor.

    Args:
        x: The field embeddings, `[B, F, D]`.
        weight: The matrices W: `[D, D]` for "all", `[F - 1, D, D]` or `[F, D, D]` for "each", and
            `[P, D, D]` for "interaction". None gives each pair's plain dot product, as in DLRM.
        kind: Which pairs (i, j) share a matrix: "all" of them, those with the same i ("each"), or
            none ("interaction").

    Returns:
        One number for each pair, `[B, P]`.

    Raises:
        ValueError: If `kind` is unknown, or the shape of `weight` does not fit it.

    Example:
        >>> x = torch.randn(32, 5, 16)  # 5 fields make 10 pairs
        >>> gatekern.bilinear_dot(x, torch.randn(16, 16)).shape
        torch.Size([32, 10])
        >>> gatekern.bilinear_dot(torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]))
        tensor([[11.]])
    """
    return op.run(BilinearDot(x=x, weight=weight, kind=kind))[0]
