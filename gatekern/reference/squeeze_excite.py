import torch
import torch.nn.functional as F
from torch import Tensor

from .common import ACTIVATIONS, compute_type, without_autocast


def squeeze_excite(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    squeeze: str,
    activation: str,
    return_gates: bool,
) -> tuple[Tensor, Tensor | None]:
    dtype = compute_type(x, w1, w2, b1, b2)

    def linear(v: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(v, weight.to(dtype), None if bias is None else bias.to(dtype))

    with without_autocast(x):
        fields = x.to(dtype)
        if squeeze == "max":
            z = fields.amax(2)
        else:
            z = fields.mean(2) if squeeze == "mean" else fields.sum(2)
        a = ACTIVATIONS[activation](linear(torch.relu(linear(z, w1, b1)), w2, b2))
        out = a.unsqueeze(2) * fields
    return out.to(x.dtype), a.detach().to(x.dtype) if return_gates else None
