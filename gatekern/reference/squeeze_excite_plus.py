import torch
import torch.nn.functional as F
from torch import Tensor

from .common import compute_type, without_autocast


def squeezed(x: Tensor, groups: int) -> Tensor:
    """Every part's mean, then every part's maximum."""
    parts = x.unflatten(2, (groups, x.shape[2] // groups))
    return torch.cat([parts.mean(3).flatten(1), parts.amax(3).flatten(1)], 1)


def _layer_norm(
    y: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Tensor | float
) -> Tensor:
    width = y.shape[2]
    # torch.compile cannot take jvp through layer_norm, and would spell it out itself.
    if width > 2 and not (isinstance(eps, Tensor) or torch.compiler.is_dynamo_compiling()):
        return F.layer_norm(y, (int(width),), weight, bias, eps)
    # Of the gradient of one or two values only eps's share is left, and the rest must cancel.
    wide = y.double() if width == 2 else y
    centred = wide - wide.mean(2, keepdim=True)
    out = (centred * torch.rsqrt(centred.square().mean(2, keepdim=True) + eps)).to(y.dtype)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def squeeze_excite_plus(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    groups: int,
    eps: Tensor | float,
) -> tuple[Tensor]:
    dtype = compute_type(x, w1, w2, norm_weight, norm_bias)
    weight, bias = (t if t is None else t.to(dtype) for t in (norm_weight, norm_bias))
    with without_autocast(x):
        fields = x.to(dtype)
        hidden = torch.relu(F.linear(squeezed(fields, groups), w1.to(dtype)))
        a = F.linear(hidden, w2.to(dtype)).unflatten(1, x.shape[1:])
        return (_layer_norm(fields * a + fields, weight, bias, eps).to(x.dtype),)
