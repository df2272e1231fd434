import torch
from torch import Tensor

from .bilinear_interaction import bilinear_interaction, pair_indices
from .common import compute_type, without_autocast


def bilinear_dot(x: Tensor, weight: Tensor | None, kind: str) -> tuple[Tensor]:
    dtype, count = compute_type(x, weight), x.shape[1] - 1
    fields = x.to(dtype)
    if weight is not None and kind == "interaction":
        return (bilinear_interaction(fields, weight, kind)[0].sum(2).to(x.dtype),)
    with without_autocast(x):
        left = fields[:, :-1]
        if weight is not None and kind == "each":
            left = torch.einsum("bfd,fde->bfe", left, weight[:count].to(dtype))
        elif weight is not None:
            left = left @ weight.to(dtype)
        dots = left @ fields[:, 1:].transpose(1, 2)  # the pair (i, j) is at [i, j - 1]
    i, j = pair_indices(count + 1, x.device)
    return (dots.flatten(1).index_select(1, i * count + j - 1).to(x.dtype),)
