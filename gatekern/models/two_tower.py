"""Two-tower retrieval, with a SENet over each tower's fields, and its in-batch softmax loss."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.kinds import Field
from ..fields.layout import Inputs
from ..io import warm_start
from ..io.config import configured
from ..nn.mlp import MLP, Stack
from ..nn.senet import SENet
from ..ops.common import compute_type, without_autocast
from ..runtime import checks
from ..runtime.checks import Device, Factory, check_positive, check_widths
from ..runtime.tracing import leaf
from .embedding import FieldEmbedding, SomeFields, embedding_for
from .field_model import FieldModel

# Where fields share rows across the towers, both hold one FieldEmbedding, under these prefixes.
_IN_USER, _IN_ITEM = (f"{tower}_tower.embedding.shared." for tower in ("user", "item"))


class _Normalise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1, eps=1e-6)  # the default eps is 0 in float16


def _borrows(fields: Sequence[Field]) -> bool:
    """Whether a field shares rows with one that is not in the list."""
    own = [None, *(getattr(field, "name", None) for field in fields)]
    return any(getattr(field, "shares", None) not in own for field in fields)


@configured
class TwoTower(FieldModel):
    """Scores each (user, item) row by the cosine of its towers' vectors over `temperature`: `[B]`.

    `user_tower` and `item_tower` are modules of their own, which give unit vectors
    `[B, hidden_dims[-1]]` from their own fields alone. So items can be indexed ahead of time.
    A field may share rows with one of the other tower.

    `model(user, item, item_ids, item_frequency)` gives the retrieval loss of B positive pairs: a
    softmax over the batch's items, with the log of `item_frequency [B]` taken from their scores,
    and without the other rows that have the same `item_ids [B]`. A frequency is the item's count
    among the training pairs, or its share of them.

    Args:
        user_fields: as in `FiBiNET`: fields, or a number of ready embeddings.
        item_fields: the same.
        embedding_dim: D.
        hidden_dims: each tower's MLP. Its last layer is linear.
        temperature: divides the cosine.
        reduction_ratio: as in `SENet`.
        senet_activation: the gates' activation.
        activation: as in `FiBiNET`, for each layer but the last. So are the next two.
        batch_norm: before the activation.
        dropout: after it.
        sparse: as in `FieldEmbedding`.

    Example:
        >>> from gatekern.models import Categorical, TwoTower
        >>> model = TwoTower([Categorical("user", 100)], [Categorical("item", 50)], 8, [16, 4])
        >>> model.item_tower({"item": torch.arange(50)}).shape
        torch.Size([50, 4])
    """

    _ATTRIBUTES: ClassVar = {"temperature": "temperature"}

    def __init__(
        self,
        user_fields: Sequence[Field] | int,
        item_fields: Sequence[Field] | int,
        embedding_dim: int,
        hidden_dims: Sequence[int] = (256, 128),
        *,
        temperature: float = 0.2,
        reduction_ratio: float = 3,
        senet_activation: str = "sigmoid",
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_widths("hidden_dims", hidden_dims)
        check_positive(temperature=temperature)
        self.temperature = temperature
        factory = Factory(device=device, dtype=dtype)
        shared, stack = None, Stack(activation, batch_norm, dropout)
        if isinstance(user_fields, Sequence) and isinstance(item_fields, Sequence):
            both = [*user_fields, *item_fields]
            if _borrows(user_fields) or _borrows(item_fields):
                shared = FieldEmbedding(both, embedding_dim, sparse=sparse, **factory)

        def tower(fields: Sequence[Field] | int) -> nn.Sequential:
            if shared is None or isinstance(fields, int):
                embedding, count = embedding_for(fields, embedding_dim, sparse, factory)
            else:
                embedding, count = SomeFields(shared, fields, embedding_dim), len(fields)
            senet = SENet(count, reduction_ratio, activation=senet_activation, **factory)
            *widths, last = count * embedding_dim, *hidden_dims
            mlp = MLP(
                nn.Flatten(),
                *stack.layers(widths, factory),
                nn.Linear(widths[-1], last, **factory),
            )
            return nn.Sequential(
                OrderedDict(embedding=embedding, senet=senet, mlp=mlp, normalise=_Normalise())
            )

        self.user_tower, self.item_tower = tower(user_fields), tower(item_fields)

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        """Lists a shared table once, as `torch.distributed.checkpoint` visits a module once."""
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        for key in [key for key in state if key.startswith(prefix + _IN_ITEM)]:
            del state[key]
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        for key in [key for key in state if key.startswith(prefix + _IN_USER)]:
            state[key.replace(prefix + _IN_USER, prefix + _IN_ITEM)] = state[key]
        super()._load_from_state_dict(state, prefix, *others)

    def _axes(self) -> Mapping[str, warm_start.Axes]:
        return {
            f"{tower}.embedding.": {
                **warm_start.senet(f"{tower}.senet"),
                **warm_start.linear(f"{tower}.mlp.1"),
            }
            for tower in ("user_tower", "item_tower")
        }

    def forward(
        self,
        user: Inputs,
        item: Inputs,
        item_ids: Tensor | None = None,
        item_frequency: Tensor | None = None,
    ) -> Tensor:
        vectors = self.user_tower(user), self.item_tower(item)
        return scores_or_loss(*vectors, self.temperature, item_ids, item_frequency)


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
    """Cross-entropy over `logits[i, j] = users[i] @ items[j] / temperature - log(frequency[j])`."""
    checks.tensor("item_ids", ids, checks.INTEGERS, items)
    checks.shape("item_ids", ids, "[B]", items.shape[0])
    checks.tensor("item_frequency", frequency, (*checks.FLOATS, *checks.INTEGERS), items)
    checks.shape("item_frequency", frequency, "[B]", items.shape[0])
    dtype = compute_type(users)
    log_q = frequency.to(dtype).log()
    valid = log_q.isfinite()
    checks.require(valid, "item_frequency must be positive and finite, and not a logarithm")
    with without_autocast(users):
        logits = torch.addmm(-log_q, users.to(dtype) / temperature, items.to(dtype).T)
    own = torch.arange(ids.shape[0], device=ids.device)
    copies = (ids == ids.unsqueeze(1)) & (own != own.unsqueeze(1))
    target = torch.where(valid, own, ids.shape[0])  # out of range, for graphs with no assertions
    return F.cross_entropy(logits.masked_fill(copies, -torch.inf), target)
