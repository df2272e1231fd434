"""From a batch of fields to `[B, F, D]`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn._common import Device, check_positive
from ..ops import checks
from .fields import Categorical, Field, MultiValued, Numeric

# Columns by field name, or [B, F] ids, or ready embeddings as [B, F, D] or as F of [B, D].
Inputs = Mapping[str, Tensor] | Tensor | Sequence[Tensor]


def _check_fields(fields: Sequence[Field], embedding_dim: int) -> None:
    check_positive(fields=len(fields), embedding_dim=embedding_dim)
    for field in fields:
        if not isinstance(field, Field):
            raise TypeError(f"fields must be Categorical, Numeric or MultiValued; got {field!r}")
        if field.dim not in (None, embedding_dim):
            raise ValueError(
                f"all fields must have the same width, embedding_dim = {embedding_dim}; "
                f"{field.name!r} has {field.dim}"
            )
    name, count = Counter(field.name for field in fields).most_common(1)[0]
    if count > 1:
        raise ValueError(f"fields must have different names; {name!r} comes {count} times")


class FieldEmbedding(nn.Module):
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
        _check_fields(fields, embedding_dim)
        self.fields, self.init_std = tuple(fields), init_std
        sizes = [1 if isinstance(field, Numeric) else field.num_values for field in fields]
        self.starts = (0, *accumulate(sizes))  # each field's first row, then the table's end
        self.weight = nn.Parameter(
            torch.empty(self.starts[-1], embedding_dim, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.init_std)

    def _columns(self, inputs: Inputs) -> list[Tensor]:
        if isinstance(inputs, Mapping):
            if missing := [field.name for field in self.fields if field.name not in inputs]:
                raise ValueError(f"inputs must hold every field; missing: {', '.join(missing)}")
            return [inputs[field.name] for field in self.fields]
        if (
            not isinstance(inputs, Tensor)
            or inputs.is_floating_point()
            or not all(isinstance(f, Categorical) for f in self.fields)
        ):
            raise TypeError(
                "inputs must map field names to tensors, or be [B, F] ids if every field is "
                "Categorical. For ready embeddings, build the model with the number of fields."
            )
        if inputs.dim() != 2 or inputs.shape[1] != len(self.fields):
            raise checks.wrong_shape("inputs", inputs, f"[B, {len(self.fields)}]")
        return list(inputs.unbind(1))

    def _rows(self, field: Field, start: int, column: Tensor, first: Tensor) -> Tensor:
        """The table's rows for one field, `[B, 1]` or `[B, L]`."""
        name, many = f"field {field.name!r}", isinstance(field, MultiValued)
        checks.tensor(
            name,
            column,
            checks.FLOATS if isinstance(field, Numeric) else checks.INTEGERS,
            self.weight,
        )
        if column.dim() != 1 + many or column.shape[0] != first.shape[0]:
            raise checks.wrong_shape(
                name, column, f"{'[B, L]' if many else '[B]'}, with one B for all fields"
            )
        ids = column if many else column.unsqueeze(1)
        if isinstance(field, Numeric):
            return torch.full_like(ids, start, dtype=torch.int64)
        checks.in_range(name, ids, field.num_values)
        # Where that could not read the ids, a bad one must fail the lookup, not hit the next field.
        return torch.where(
            (ids >= 0) & (ids < field.num_values), ids.long() + start, self.starts[-1]
        )

    def forward(self, inputs: Inputs) -> Tensor:
        columns = self._columns(inputs)
        rows = [
            self._rows(f, start, c, columns[0])
            for f, start, c in zip(self.fields, self.starts, columns, strict=False)
        ]
        vectors = F.embedding(torch.cat(rows, 1), self.weight)
        if all(isinstance(field, Categorical) for field in self.fields):
            return vectors
        parts = vectors.split([r.shape[1] for r in rows], 1)
        return torch.cat(
            [_pooled(*each) for each in zip(self.fields, columns, parts, strict=True)], 1
        )


def _pooled(field: Field, column: Tensor, vectors: Tensor) -> Tensor:
    if isinstance(field, Categorical):
        return vectors
    if isinstance(field, Numeric):
        return (column[:, None, None] * vectors).to(vectors.dtype)
    present = (column != field.padding_idx).unsqueeze(2)
    total = vectors.masked_fill(~present, 0).sum(1, keepdim=True, dtype=vectors.dtype)
    return total / present.sum(1, keepdim=True).clamp(min=1) if field.pooling == "mean" else total


class ReadyEmbeddings(nn.Module):
    """Stands in for FieldEmbedding where the caller has its own tables."""

    def __init__(self, num_fields: int, embedding_dim: int) -> None:
        super().__init__()
        check_positive(fields=num_fields, embedding_dim=embedding_dim)
        self.sizes = num_fields, embedding_dim

    def forward(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs, Mapping):
            raise TypeError(
                "inputs must be embeddings, as the model was built with a number of fields"
            )
        if not isinstance(inputs, Tensor):
            for i, t in enumerate(inputs):
                if t.dim() != 2 or t.shape[1] != self.sizes[1]:
                    raise ValueError(
                        f"all fields must have the same width, as [B, {self.sizes[1]}]; "
                        f"field {i} has shape {list(t.shape)}"
                    )
            inputs = torch.stack(list(inputs), 1)
        if inputs.shape[1:] != self.sizes:
            raise checks.wrong_shape("inputs", inputs, "[B, {}, {}]".format(*self.sizes))
        return inputs


def embedding_for(
    fields: Sequence[Field] | int, embedding_dim: int, device: Device, dtype: torch.dtype | None
) -> tuple[nn.Module, int]:
    """The module that gives `[B, F, D]`, and F."""
    if isinstance(fields, int):
        return ReadyEmbeddings(fields, embedding_dim), fields
    return FieldEmbedding(fields, embedding_dim, device=device, dtype=dtype), len(fields)
