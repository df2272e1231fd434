"""From a batch of fields to `[B, F, D]`."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._fx import leaf
from ..dispatch import checks
from ..nn._common import Device, check_positive
from .fields import Field
from .layout import FieldLayout, FieldModel, Inputs


class FieldEmbedding(FieldModel):
    """Embeds every field from one table, with one lookup, and returns `[B, F, D]`.

    It takes a mapping from field names to tensors, in which other keys are ignored. If every field
    is `Categorical`, it also takes `[B, F]` ids. Each field's ids start at 0.

    Example:
        >>> from gatekern.models import Categorical, FieldEmbedding, Numeric
        >>> embed = FieldEmbedding([Categorical("user", 100), Numeric("price")], 8)
        >>> embed({"user": torch.randint(100, (32,)), "price": torch.rand(32)}).shape
        torch.Size([32, 2, 8])
    """

    def __init__(
        self,
        fields: Sequence[Field],
        embedding_dim: int,
        *,
        init_std: float = 0.01,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.layout, self.init_std = FieldLayout(fields, embedding_dim), init_std
        self.weight = nn.Parameter(
            torch.empty(self.layout.starts[-1], embedding_dim, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.init_std)

    def forward(self, inputs: Inputs) -> Tensor:
        weight = self.weight  # once, as a parametrisation may compute it
        lookup = self.layout.locate(inputs, weight)
        return self.layout.pool(lookup, F.embedding(lookup.rows, weight))


class ReadyEmbeddings(nn.Module):
    """Stands in for FieldEmbedding where the caller has its own tables."""

    def __init__(self, num_fields: int, embedding_dim: int) -> None:
        super().__init__()
        check_positive(fields=num_fields, embedding_dim=embedding_dim)
        self.sizes = num_fields, embedding_dim

    def forward(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs, Sequence):
            return _stacked(self.sizes, *inputs)
        return _ready(self.sizes, inputs)


@leaf
def _stacked(sizes: tuple[int, int], *fields: Tensor) -> Tensor:
    for i, t in enumerate(fields):
        if t.dim() != 2 or t.shape[1] != sizes[1]:
            raise ValueError(
                f"all fields must have the same width, as [B, {sizes[1]}]; "
                f"field {i} has shape {list(t.shape)}"
            )
    return _ready(sizes, torch.stack(fields, 1))


@leaf
def _ready(sizes: tuple[int, int], inputs: Inputs) -> Tensor:
    if isinstance(inputs, Mapping):
        raise TypeError("inputs must be embeddings, as the model was built with a number of fields")
    if not isinstance(inputs, Tensor):
        return _stacked(sizes, *inputs)
    if inputs.shape[1:] != sizes:
        raise checks.wrong_shape("inputs", inputs, "[B, {}, {}]".format(*sizes))
    return inputs


def embedding_for(
    fields: Sequence[Field] | int, embedding_dim: int, device: Device, dtype: torch.dtype | None
) -> tuple[nn.Module, int]:
    """The module that gives `[B, F, D]`, and F."""
    if isinstance(fields, int):
        return ReadyEmbeddings(fields, embedding_dim), fields
    return FieldEmbedding(fields, embedding_dim, device=device, dtype=dtype), len(fields)
