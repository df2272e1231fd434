"""Where each field's values lie in one table, and how their rows become `[B, F, D]`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _modes
from .._fx import leaf
from ..dispatch import checks
from ..nn._common import Device, check_positive
from . import _record
from .fields import Categorical, Field, MultiValued, Numeric

# Columns by field name, or [B, F] ids, or ready embeddings as [B, F, D] or as F of [B, D].
Inputs = Mapping[str, Tensor] | Tensor | Sequence[Tensor]

# Never evicted, as a captured CUDA graph may still read one.
_BOUNDS: dict[tuple[tuple[int, ...], torch.device], Tensor] = {}


def _bounds_on(device: torch.device, starts: tuple[int, ...]) -> Tensor:
    if torch.compiler.is_compiling() or _modes.observed():
        return torch.tensor(starts, device=device)  # a constant of the traced program
    if (starts, device) not in _BOUNDS:
        return _BOUNDS.setdefault((starts, device), torch.tensor(starts, device=device))
    return _BOUNDS[starts, device]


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
    present = (column != (-1 if field.padding_idx is None else field.padding_idx)).unsqueeze(2)
    total = vectors.masked_fill(~present, 0).sum(1, keepdim=True, dtype=vectors.dtype)
    return total / present.sum(1, keepdim=True).clamp(min=1) if field.pooling == "mean" else total


class Lookup(NamedTuple):
    rows: Tensor  # [B, N] rows of the table: one for each field, or L for a multi-valued one
    columns: list[Tensor]  # each field's input as [B, 1] or [B, L], if any field needs pooling

    def reordered(self, order: Tensor) -> "Lookup":
        return Lookup(self.rows[order], [column[order] for column in self.columns])


class FieldLayout(nn.Module):
    """The fields' rows follow one another, and a numeric field has one.

    It holds no tensor for loading, averaging or casting to change, and works on its inputs' device.
    """

    def __init__(self, fields: Sequence[Field], embedding_dim: int, device: Device = None) -> None:
        super().__init__()
        _check_fields(fields, embedding_dim)
        self.fields = tuple(fields)
        self.categorical = all(isinstance(field, Categorical) for field in fields)
        sizes = [1 if isinstance(field, Numeric) else field.num_values for field in fields]
        self.starts = (0, *accumulate(sizes))  # each field's first row, then the table's end

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if _record.OLD_KEY in dict(self.named_buffers()):
            delattr(self, _record.OLD_KEY)

    @property
    def bounds(self) -> Tensor:
        """A copy of `starts`, on the CPU."""
        return torch.tensor(self.starts, device="cpu")

    def get_extra_state(self) -> Tensor:
        return _record.encode(_record.describe(self.fields, self.starts))

    def set_extra_state(self, state: Tensor) -> None:
        """`accept` has seen it."""

    def accept(self, state: dict[str, Any], prefix: str, owner: str | None = None) -> None:
        """Raises if `state` was saved for other fields, or else puts our own record in it.

        Sizes may differ if no table comes among the keys that start with `owner`.
        """
        if saved := _record.read(state, prefix):
            rows = max(entry["start"] + entry["rows"] for entry in saved)
            with_table = owner is None or any(
                key.startswith(owner) and not key.startswith(prefix) and t.shape[:1] == (rows,)
                for key, t in state.items()
                if isinstance(t, Tensor)
            )
            if why := _record.difference(
                saved, _record.describe(self.fields, self.starts), with_table
            ):
                raise RuntimeError(f"the checkpoint's {prefix[:-1]} is for other fields: {why}")
        if state.pop(prefix + _record.OLD_KEY, state.get(prefix + _record.KEY)) is not None:
            state[prefix + _record.KEY] = self.get_extra_state()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        self.accept(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kw)

    def _columns(self, inputs: Mapping[str, Tensor], table: Tensor | None) -> list[Tensor]:
        if missing := [field.name for field in self.fields if field.name not in inputs]:
            raise ValueError(f"inputs must hold every field; missing: {', '.join(missing)}")
        columns = []
        for field in self.fields:
            name, many = f"field {field.name!r}", isinstance(field, MultiValued)
            column, first = inputs[field.name], inputs[self.fields[0].name]
            types = checks.FLOATS if isinstance(field, Numeric) else checks.INTEGERS
            checks.tensor(name, column, types, first if table is None else table)
            if column.dim() != 1 + many or column.shape[0] != first.shape[0]:
                expected = f"{'[B, L]' if many else '[B]'}, with one B for all fields"
                raise checks.wrong_shape(name, column, expected)
            columns.append(column if many else column.unsqueeze(1))
        return columns

    def _ids(self, inputs: Inputs, table: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Every field's ids side by side, and the columns that pooling needs."""
        if isinstance(inputs, Mapping):
            columns = self._columns(inputs, table)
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
        checks.tensor("inputs", inputs, checks.INTEGERS, table)
        if inputs.dim() != 2 or inputs.shape[1] != len(self.fields):
            raise checks.wrong_shape("inputs", inputs, f"[B, {len(self.fields)}]")
        return inputs, []

    def locate(self, inputs: Inputs, table: Tensor | None = None) -> Lookup:
        """With `table`, the inputs must be on its device."""
        if isinstance(inputs, Mapping):
            given = {
                field.name: inputs[field.name] for field in self.fields if field.name in inputs
            }
            found = _locate_columns(self, table, tuple(given), *given.values())
        else:
            found = _locate(self, table, inputs)
        count = 0 if self.categorical else len(self.fields)
        return Lookup(found[0], [found[1][i] for i in range(count)])

    def _lookup(self, inputs: Inputs, table: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        ids, columns = self._ids(inputs, table)
        lengths = [column.shape[1] for column in columns] or [1] * len(self.fields)
        bounds = _bounds_on(ids.device, self.starts)
        start, end = (
            torch.cat([t[i].expand(n) for i, n in enumerate(lengths)]) if columns else t
            for t in (bounds[:-1], bounds[1:])
        )
        valid = (ids >= 0) & (ids < end - start)
        if (known := checks.readable(valid)) is not None and not known.all():
            for i, part in enumerate(ids.split(lengths, 1)):
                size = self.starts[i + 1] - self.starts[i]
                checks.in_range(f"field {self.fields[i].name!r}", part, size)
        # Where the ids could not be read, a bad one must fail the lookup, not hit the next field.
        return torch.where(valid, ids + start, self.starts[-1]), columns

    def pool(self, lookup: Lookup, vectors: Tensor) -> Tensor:
        """`[B, N, D]` to `[B, F, D]`."""
        if self.categorical:
            return vectors
        parts = vectors.split([column.shape[1] for column in lookup.columns], 1)
        fields = enumerate(zip(self.fields, lookup.columns, strict=True))
        return torch.cat([_pooled(field, column, parts[i]) for i, (field, column) in fields], 1)


@leaf
def _locate(layout: FieldLayout, table: Tensor | None, inputs: Inputs) -> Any:
    return layout._lookup(inputs, table)


@leaf
def _locate_columns(
    layout: FieldLayout, table: Tensor | None, names: Sequence[str], *columns: Tensor
) -> Any:
    """A dictionary would hide its proxies from `leaf`."""
    return layout._lookup(dict(zip(names, columns, strict=True)), table)


class FieldModel(nn.Module):
    """Refuses a checkpoint for other fields before any of it is loaded."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        for name, module in self.named_modules(remove_duplicate=False):
            if isinstance(module, FieldLayout):
                owner = prefix + name[: name.rfind(".") + 1]
                module.accept(state_dict, f"{prefix}{name}.", owner)
        super()._load_from_state_dict(state_dict, prefix, *args, **kw)
