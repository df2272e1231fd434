import torch
from torch import Tensor

from .common import compute_type, without_autocast


def pair_indices(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair's left and right field."""
    tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
    # The legacy ONNX exporter refuses triu_indices, and torch 2.11's export would fix the count.
    if not (tracing or torch.compiler.is_exporting()):
        left, right = torch.triu_indices(count, count, 1, device=device).unbind()
        return left, right
    cells = torch.arange(count * count, device=device)
    upper = torch.where(cells // count < cells % count, cells, count * count)
    pairs = upper.sort().values[: count * (count - 1) // 2]
    return pairs // count, pairs % count


def _with_own_matrices(x: Tensor, weight: Tensor) -> Tensor:
    """Each field meets all of its pairs' matrices in one product, so nothing is gathered."""
    batch, count, width = x.shape
    sizes = [later * width for later in range(count - 1, 0, -1)] or [0]
    side_by_side, flat = weight.transpose(0, 1).flatten(1).split(sizes, 1), x.flatten(1)
    pairs = [
        (left @ matrices) * flat[:, (i + 1) * width :]
        for i, (left, matrices) in enumerate(zip(x.unbind(1), side_by_side, strict=False))
    ]
    return torch.cat(pairs, 1).view(batch, weight.shape[0], width)


def _with_shared_matrices(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    left, count = x[:, :-1], x.shape[1]
    if kind == "each":
        projected = torch.einsum("bfd,fde->bfe", left, weight[: count - 1])
    else:
        projected = left @ weight
    i, j = pair_indices(count, x.device)
    return projected.index_select(1, i) * x.index_select(1, j)


def bilinear_interaction(x: Tensor, weight: Tensor, kind: str) -> tuple[Tensor]:
    dtype = compute_type(x, weight)
    with without_autocast(x):
        if kind == "interaction":
            pairs = _with_own_matrices(x.to(dtype), weight.to(dtype))
        else:
            pairs = _with_shared_matrices(x.to(dtype), weight.to(dtype), kind)
    return (pairs.to(x.dtype),)
