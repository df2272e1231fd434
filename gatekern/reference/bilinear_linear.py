import torch.nn.functional as F
from torch import Tensor

from .bilinear_interaction import bilinear_interaction
from .common import compute_type, without_autocast


def bilinear_linear(
    x: Tensor, weight: Tensor, dense: Tensor, bias: Tensor | None, kind: str
) -> tuple[Tensor]:
    dtype = compute_type(x, weight, dense, bias)
    (pairs,) = bilinear_interaction(x.to(dtype), weight, kind)
    with without_autocast(x):
        out = F.linear(pairs.flatten(1), dense.to(dtype), None if bias is None else bias.to(dtype))
    return (out.to(x.dtype),)
