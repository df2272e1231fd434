"""Two-tower retrieval, with a SENet over each tower's fields."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._fx import leaf
from ..nn._common import Device, Factory, check_positive, check_widths, relu_stack
from ..nn.senet import SENet
from .embedding import embedding_for
from .fields import Field
from .layout import FieldModel, Inputs


class _Normalise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1, eps=1e-6)  # the default eps is 0 in float16


@leaf
def _cosines(users: Tensor, items: Tensor) -> Tensor:
    if users.shape[0] != items.shape[0] and users.shape[0] != 1:
        raise ValueError(
            f"user must have one row, or one for each of the {items.shape[0]} items; "
            f"got {users.shape[0]}"
        )
    return (users * items).sum(1)


class TwoTower(FieldModel):
    """Scores each (user, item) row by the cosine of its towers' vectors over `temperature`: `[B]`.

    `user_tower` and `item_tower` are modules of their own, which give unit vectors
    `[B, hidden_dims[-1]]` from their own fields alone. So items can be indexed ahead of time.

    Args:
        user_fields: as in `FiBiNET`: fields, or a number of ready embeddings.
        item_fields: the same.
        embedding_dim: D.
        hidden_dims: each tower's MLP. Its last layer is linear.
        temperature: divides the cosine.
        reduction_ratio: as in `SENet`.
        senet_activation: the gates' activation.
        dropout: after each layer but the last.

    Example:
        >>> from gatekern.models import Categorical, TwoTower
        >>> model = TwoTower([Categorical("user", 100)], [Categorical("item", 50)], 8, [16, 4])
        >>> model.item_tower({"item": torch.arange(50)}).shape
        torch.Size([50, 4])
    """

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
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_widths("hidden_dims", hidden_dims)
        check_positive(temperature=temperature)
        self.temperature = temperature
        factory = Factory(device=device, dtype=dtype)

        def tower(fields: Sequence[Field] | int) -> nn.Sequential:
            embedding, count = embedding_for(fields, embedding_dim, **factory)
            senet = SENet(count, reduction_ratio, activation=senet_activation, **factory)
            *widths, last = count * embedding_dim, *hidden_dims
            mlp = nn.Sequential(
                nn.Flatten(),
                *relu_stack(widths, dropout, factory),
                nn.Linear(widths[-1], last, **factory),
            )
            return nn.Sequential(
                OrderedDict(embedding=embedding, senet=senet, mlp=mlp, normalise=_Normalise())
            )

        self.user_tower, self.item_tower = tower(user_fields), tower(item_fields)

    def forward(self, user: Inputs, item: Inputs) -> Tensor:
        return _cosines(self.user_tower(user), self.item_tower(item)) / self.temperature
