"""Where each field's values lie in one table, and how their rows become `[B, F, D]`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch import checks
from ..nn._common import Device, check_positive
from .fields import Categorical, Field, MultiValued, Numeric

# Columns by field name, or [B, F] ids, or ready embeddings as [B, F, D] or as F of [B, D].
Inputs = Mapping[str, Tensor] | Tensor | Sequence[Tensor]


def _check_fields(fields: Sequence[Field], embedding_dim: int) -> None:
    if not isinstance(fields, Sequence):
        raise TypeError(f"fields must be a list of fields; got {fields!r}")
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


def _pooled(field: Field, column: Tensor, vectors: Tensor) -> Tensor:
    if isinstance(field, Categorical):
        return vectors
    if isinstance(field, Numeric):
        return (column.unsqueeze(2) * vectors).to(vectors.dtype)
    present = (column != field.padding_idx).unsqueeze(2)
    total = vectors.masked_fill(~present, 0).sum(1, keepdim=True, dtype=vectors.dtype)
    return total / present.sum(1, keepdim=True).clamp(min=1) if field.pooling == "mean" else total


class Lookup(NamedTuple):
    rows: Tensor  # [B, N] rows of the table: one for each field, or L for a multi-valued one
    columns: list[Tensor]  # each field's input as [B, 1] or [B, L], if any field needs pooling

    def reordered(self, order: Tensor) -> "Lookup":
        return Lookup(self.rows[order], [column[order] for column in self.columns])


class FieldLayout(nn.Module):
    """The fields' rows follow one another, and a numeric field has one."""

    bounds: Tensor  # `starts`, on the device

    def __init__(self, fields: Sequence[Field], embedding_dim: int, device: Device) -> None:
        super().__init__()
        _check_fields(fields, embedding_dim)
        self.fields = tuple(fields)
        self.categorical = all(isinstance(field, Categorical) for field in fields)
        sizes = [1 if isinstance(field, Numeric) else field.num_values for field in fields]
        self.starts = (0, *accumulate(sizes))  # each field's first row, then the table's end
        self.register_buffer("bounds", torch.tensor(self.starts, device=device))

    def reset_parameters(self) -> None:
        self.bounds.copy_(torch.tensor(self.starts, device="cpu"))

    def _columns(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        if missing := [field.name for field in self.fields if field.name not in inputs]:
            raise ValueError(f"inputs must hold every field; missing: {', '.join(missing)}")
        columns = []
        for field in self.fields:
            name, many = f"field {field.name!r}", isinstance(field, MultiValued)
            column, first = inputs[field.name], inputs[self.fields[0].name]
            types = checks.FLOATS if isinstance(field, Numeric) else checks.INTEGERS
            checks.tensor(name, column, types, self.bounds)
            if column.dim() != 1 + many or column.shape[0] != first.shape[0]:
                expected = f"{'[B, L]' if many else '[B]'}, with one B for all fields"
                raise checks.wrong_shape(name, column, expected)
            columns.append(column if many else column.unsqueeze(1))
        return columns

    def _ids(self, inputs: Inputs) -> tuple[Tensor, list[Tensor]]:
        """Every field's ids side by side, and the columns that pooling needs."""
        if isinstance(inputs, Mapping):
            columns = self._columns(inputs)
            ids = [
                torch.zeros_like(c, dtype=torch.int64) if c.is_floating_point() else c
                for c in columns
            ]
            return torch.cat(ids, 1), [] if self.categorical else columns
        if not (isinstance(inputs, Tensor) and self.categorical) or inputs.is_floating_point():
            raise TypeError(
                "inputs must map field names to tensors, or be [B, F] ids if every field is "
                "Categorical. Ready embeddings need a model built with the number of fields."
            )
        checks.tensor("inputs", inputs, checks.INTEGERS, self.bounds)
        if inputs.dim() != 2 or inputs.shape[1] != len(self.fields):
            raise checks.wrong_shape("inputs", inputs, f"[B, {len(self.fields)}]")
        return inputs, []

    def locate(self, inputs: Inputs) -> Lookup:
        ids, columns = self._ids(inputs)
        lengths = [column.shape[1] for column in columns] or [1] * len(self.fields)
        bounds = self.bounds[:-1], self.bounds[1:]
        start, end = (
            torch.cat([t[i].expand(n) for i, n in enumerate(lengths)]) if columns else t
            for t in bounds
        )
        valid = (ids >= 0) & (ids < end - start)
        if (known := checks.readable(valid)) is not None and not known.all():
            for i, part in enumerate(ids.split(lengths, 1)):
                size = self.starts[i + 1] - self.starts[i]
                checks.in_range(f"field {self.fields[i].name!r}", part, size)
        # Where the ids could not be read, a bad one must fail the lookup, not hit the next field.
        return Lookup(torch.where(valid, ids + start, self.starts[-1]), columns)

    def pool(self, lookup: Lookup, vectors: Tensor) -> Tensor:
        """`[B, N, D]` to `[B, F, D]`."""
        if self.categorical:
            return vectors
        parts = vectors.split([column.shape[1] for column in lookup.columns], 1)
        fields = zip(self.fields, lookup.columns, parts, strict=True)
        return torch.cat([_pooled(*each) for each in fields], 1)
