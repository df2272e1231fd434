"""The one layout that kernels read, and the one that they write."""

from collections.abc import Sequence

import torch
from torch import Tensor


def packed(t: Tensor) -> Tensor:
    """t with each t[i] contiguous. The first dimension keeps any stride, at no cost."""
    if t.is_neg():
        t = t.resolve_neg()
    if t.is_contiguous() or t[0].is_contiguous():
        return t
    if t.stride(0) == 0:  # the gradient of a sum: one sample is enough
        return t[:1].contiguous().expand(t.shape)
    return t.contiguous()


def all_packed(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [
        t if t is None or (t.is_contiguous() and not t.is_neg()) else packed(t) for t in tensors
    ]


def outline(tensors: Sequence[Tensor | None]) -> list[object]:
    """All that the checks of an op's arguments depend on."""
    return [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]


def empty_like(t: Tensor) -> Tensor:
    return torch.empty_like(t, memory_format=torch.contiguous_format)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device)
