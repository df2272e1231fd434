import torch
from torch import Tensor

from .common import compute_type, look_up, scalar, sigmoid, without_wrapping


def straight_through_step(u: Tensor) -> Tensor:
    """[u > 0] forward, the identity backward."""
    return (u > 0).to(u.dtype) + (u - u.detach())


def mask_rows(
    rows: Tensor,
    ids: Tensor,
    scenario: Tensor,
    gates: Tensor,
    threshold: Tensor,
    temperature: Tensor | float,
    scale: float,
    hard: bool,
    padding: int,
    return_shared: bool,
) -> tuple[Tensor, Tensor | None]:
    dtype = compute_type(rows, gates, threshold)

    def unpadded(t: Tensor) -> Tensor:
        return t if padding < 0 else t.masked_fill((ids == padding).unsqueeze(-1), 0)

    values = unpadded(rows.to(dtype))
    logits = unpadded(look_up(gates, ids, dtype))
    column = 1 + without_wrapping(scenario, gates.shape[1] - 1)
    column = column.reshape(-1, *[1] * ids.dim()).expand(*ids.shape, 1)
    shared_logit, own_logit = logits[..., :1], logits.gather(-1, column)

    if hard:
        s, o = scale * (shared_logit > 0).to(dtype), scale * (own_logit > 0).to(dtype)
        mask = torch.maximum(s, o)
    else:
        t = scalar(temperature, dtype)
        s, o = scale * sigmoid(t * shared_logit), scale * sigmoid(t * own_logit)
        q = straight_through_step(torch.relu(s - threshold.to(dtype).reshape(())))
        mask = q * s + (1 - q) * o

    shared = unpadded(s * values).to(rows.dtype) if return_shared else None
    return unpadded(mask * values).to(rows.dtype), shared
