"""What a two-tower model gives from its towers' vectors: scores, or the in-batch softmax loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._fx import leaf
from ..dispatch import checks
from ..reference.common import compute_type, without_autocast


@leaf
def scores_or_loss(
    users: Tensor,
    items: Tensor,
    temperature: float,
    item_ids: Tensor | None,
    item_frequency: Tensor | None,
) -> Tensor:
    if users.shape[0] != items.shape[0] and users.shape[0] != 1 and items.shape[0] != 1:
        raise ValueError(
            f"user must have one row, or one for each of the {items.shape[0]} items; "
            f"got {users.shape[0]}"
        )
    if item_ids is None and item_frequency is None:
        return (users * items).sum(1) / temperature
    if item_ids is None or item_frequency is None:
        raise TypeError(
            "the loss needs both item_ids and item_frequency: without the frequencies, in-batch "
            "negatives teach the model to avoid popular items"
        )
    users, items = torch.broadcast_tensors(users, items)
    return _in_batch_softmax(users, items, temperature, item_ids, item_frequency)


def _in_batch_softmax(
    users: Tensor, items: Tensor, temperature: float, ids: Tensor, frequency: Tensor
) -> Tensor:
    checks.tensor("item_ids", ids, checks.INTEGERS, items)
    checks.shape("item_ids", ids, "[B]", items.shape[0])
    checks.tensor("item_frequency", frequency, (*checks.FLOATS, *checks.INTEGERS), items)
    checks.shape("item_frequency", frequency, "[B]", items.shape[0])
    dtype = compute_type(users)
    log_q = frequency.to(dtype).log()
    if (known := checks.readable(log_q)) is not None and not known.isfinite().all():
        raise ValueError("item_frequency must be positive and finite, and not a logarithm")
    with without_autocast(users):
        logits = torch.addmm(-log_q, users.to(dtype) / temperature, items.to(dtype).T)
    own = torch.arange(ids.shape[0], device=ids.device)
    copies = (ids == ids.unsqueeze(1)) & (own != own.unsqueeze(1))
    return F.cross_entropy(logits.masked_fill(copies, -torch.inf), own)
