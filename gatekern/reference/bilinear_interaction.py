import torch
from torch import Tensor

from .common import compute_type, without_autocast


def bilinear_interaction(x: Tensor, weight: Tensor, kind: str) -> tuple[Tensor]:
    dtype, count = compute_type(x, weight), x.shape[1]
    i, j = torch.triu_indices(count, count, 1, device=x.device).unbind()
    fields, w = x.to(dtype), weight.to(dtype)
    with without_autocast(x):
        if kind == "interaction":
            projected = torch.einsum("bpd,pde->bpe", fields.index_select(1, i), w)
        elif kind == "each":
            projected = torch.einsum("bfd,fde->bfe", fields[:, :-1], w[: count - 1]).index_select(
                1, i
            )
        else:
            projected = (fields[:, :-1] @ w).index_select(1, i)
    return ((projected * fields.index_select(1, j)).to(x.dtype),)
