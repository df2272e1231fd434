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
    """A retrieval model that scores a user and an item by the cosine of two vectors.

        tower(x) = normalise(MLP(flatten(SENet(embeddings of x))))
        score = user_tower(user) . item_tower(item) / temperature

    `user_tower` and `item_tower` are modules that give unit vectors `[B, hidden_dims[-1]]` from
    their own fields alone, so the items can be indexed ahead of time.

    Args:
        user_fields: the user's fields, or their number if you will pass ready embeddings. A field
            may share the rows of a field in the other tower.
        item_fields: the item's fields, or their number if you will pass ready embeddings.
        embedding_dim: D, the width of each field's vector. A field with another `dim` is projected
            to D.
        hidden_dims: the widths of each tower's layers. The last is a bare Linear, which gives the
            tower's vector.
        temperature: the number that divides the cosine.
        reduction_ratio: the SENet of a tower with F fields has `max(1, int(F / reduction_ratio))`
            hidden units.
        senet_activation: the activation of the SENets' gates, such as "sigmoid" or "relu".
        activation: the hidden layers' activation: "relu", "prelu" (a learned slope for each unit),
            "gelu", "silu", "tanh", "sigmoid" or "identity".
        batch_norm: whether a BatchNorm comes before each activation. In training, a batch of fewer
            than two rows uses the running statistics and does not update them.
        dropout: the dropout rate after each activation.
        sparse: whether the embedding tables get sparse gradients, as in `nn.Embedding`.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Example:
        >>> from gatekern.models import Categorical, TwoTower
        >>> model = TwoTower([Categorical("user", 100)], [Categorical("item", 50)], 8, [16, 4])
        >>> clicks = {"user": torch.randint(100, (32,)), "item": torch.randint(50, (32,))}
        >>> counts = clicks["item"].bincount()  # in real use, over all training clicks
        >>> model(clicks, clicks, clicks["item"], counts[clicks["item"]]).backward()
        >>> model.item_tower({"item": torch.arange(50)}).shape  # the vectors to index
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
        """Scores (user, item) pairs, or computes the retrieval loss of B positive pairs.

        The loss is the mean cross-entropy of each user's own item among the batch's items:

            logits[i, j] = score(user i, item j) - log(item_frequency[j])

        Popular items are negatives more often, and the logarithm corrects for that. Retrieve by the
        uncorrected score.

        Args:
            user: the user fields of B samples, or of one user for all items, as a mapping from
                field names to tensors. Other keys are ignored. A tower built with a number of
                fields takes ready embeddings, `[B, F, D]`.
            item: the item fields of B samples, in the same form.
            item_ids: `[B]` integers, for the loss. Other rows with a sample's own item id do not
                count as its negatives.
            item_frequency: `[B]`, for the loss: each item's count among all training pairs, or its
                share of them.

        Returns:
            The scores, `[B]`. With `item_ids` and `item_frequency`, the loss instead, as a scalar
            of at least float32.

        Raises:
            TypeError: only one of `item_ids` and `item_frequency` is given.
            ValueError: a frequency is not positive and finite.
        """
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
