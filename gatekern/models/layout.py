"""A model's fields: where their rows lie, and the checks on a batch of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import checks
from ..nn._common import Device
from . import _record
from .fields import Field
from .lookup import Group, Lookup
from .places import Place, place

# Columns by field name, or [B, F] ids, or ready embeddings as [B, F, D] or as F of [B, D].
Inputs = Mapping[str, Tensor] | Tensor | Sequence[Tensor]

# Each kind's dtypes, rank and shape.
_COLUMNS = {
    "Categorical": (checks.INTEGERS, 1, "[B]"),
    "Numeric": (checks.FLOATS, 1, "[B]"),
    "MultiValued": (checks.INTEGERS, 2, "[B, L]"),
    "Dense": (checks.FLOATS, 2, "[B, {}]"),
}


class Plan:
    """How to embed some fields, of which those marked in `single` come with one row."""

    def __init__(
        self, places: Sequence[Place], single: Sequence[bool], table_rows: Mapping[int, int]
    ) -> None:
        members: dict[tuple[bool, int, bool], list[int]] = {}
        for i, p in enumerate(places):
            members.setdefault((single[i], p.width, p.kind == "Dense"), []).append(i)
        self.groups = [
            (Group([places[i] for i in own], table_rows[key[1]]), own)
            for key, own in members.items()
        ]
        joined = [i for own in members.values() for i in own]
        order = tuple([joined.index(i) for i in range(len(places))])
        self.order = None if joined == list(range(len(places))) else order


class FieldLayout(nn.Module):
    """Places the fields in their tables.

    It holds no tensor for loading, averaging or casting to change, and works on its inputs' device.
    """

    def __init__(self, fields: Sequence[Field], embedding_dim: int, device: Device = None) -> None:
        super().__init__()
        self._arrange(fields, embedding_dim)

    def _arrange(self, fields: Sequence[Field], embedding_dim: int) -> None:
        self.places, self.fields = place(fields, embedding_dim), tuple(fields)
        self.categorical = all(p.kind == "Categorical" for p in self.places)
        self.table_rows = _record.table_rows(self.record)  # by `Place.width`
        ends = {p.start + p.rows for p in self.places if not p.width}
        self.starts = (0, *sorted(ends))  # in `weight`: each block's first row, then the end
        self._plan = Plan(self.places, [False] * len(fields), self.table_rows)
        self._plans: dict[Any, Plan] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if _record.OLD_KEY in dict(self.named_buffers()):
            delattr(self, _record.OLD_KEY)
        if "places" not in state:  # an older pickle, in which every `dim` is the model's
            self._arrange(self.fields, max(field.dim or 1 for field in self.fields))

    @property
    def bounds(self) -> Tensor:
        """A copy of `starts`, on the CPU."""
        return torch.tensor(self.starts, device="cpu")

    @property
    def record(self) -> _record.Record:
        return _record.describe(self.fields, self.places)

    def get_extra_state(self) -> Tensor:
        return _record.encode(self.record)

    def set_extra_state(self, state: Tensor) -> None:
        """`accept` has seen it."""

    def accept(self, state: dict[str, Any], prefix: str, owner: str | None = None) -> None:
        """Raises if `state` was saved for other fields, or else puts our own record in it.

        Sizes may differ if no table comes among the keys that start with `owner`.
        """
        if saved := _record.read(state, prefix):
            sizes = [(rows,) for rows in _record.table_rows(saved).values() if rows]
            with_table = owner is None or any(
                key.startswith(owner) and not key.startswith(prefix) and t.shape[:1] in sizes
                for key, t in state.items()
                if isinstance(t, Tensor)
            )
            if why := _record.difference(saved, self.record, with_table):
                raise RuntimeError(f"the checkpoint's {prefix[:-1]} is for other fields: {why}")
        if state.pop(prefix + _record.OLD_KEY, state.get(prefix + _record.KEY)) is not None:
            state[prefix + _record.KEY] = self.get_extra_state()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        self.accept(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kw)

    def chosen(self, only: Sequence[str] | None) -> Sequence[Place]:
        if only is None:
            return self.places
        if isinstance(only, str) or not only:
            raise ValueError(f"only must be a list of one or more names; got {only!r}")
        by_name = {p.name: p for p in self.places}
        if others := [name for name in only if name not in by_name]:
            raise ValueError(f"{others[0]!r} is not one of the fields: {', '.join(by_name)}")
        return [by_name[name] for name in only]

    def plan(self, only: Sequence[str] | None, single: tuple[bool, ...]) -> Plan:
        if only is None and not single:
            return self._plan
        places = self.chosen(only)
        single = single or (False,) * len(places)
        if torch.compiler.is_compiling():
            return Plan(places, single, self.table_rows)
        if (key := (only and tuple(only), single)) not in self._plans:
            self._plans[key] = Plan(places, single, self.table_rows)
        return self._plans[key]

    def locate(self, inputs: Inputs, table: Tensor | None = None) -> Lookup:
        """Every sample's rows, in a layout of one table. The inputs must be on `table`'s device."""
        columns, single, batch = read(self.places, inputs, table)
        if single:
            columns = [c.expand(batch, *c.shape[1:]) for c in columns]
        return self._plan.groups[0][0].locate(columns)


def read(
    places: Sequence[Place], inputs: Inputs, table: Tensor | None
) -> tuple[Sequence[Tensor] | Tensor, tuple[bool, ...], int]:
    """The checked columns or `[B, F]` ids; which have one row, if only some do; and B."""
    if not isinstance(inputs, Mapping):
        categorical = all(p.kind == "Categorical" for p in places)
        if not (isinstance(inputs, Tensor) and categorical) or inputs.is_floating_point():
            raise TypeError(
                "inputs must map field names to tensors, or be [B, F] ids if every field is "
                "Categorical. Ready embeddings need a model built with the number of fields."
            )
        checks.tensor("inputs", inputs, checks.INTEGERS, table)
        if inputs.dim() != 2 or inputs.shape[1] != len(places):
            raise checks.wrong_shape("inputs", inputs, f"[B, {len(places)}]")
        return inputs, (), inputs.shape[0]
    if missing := [p.name for p in places if p.name not in inputs]:
        raise ValueError(f"inputs must hold every field; missing: {', '.join(missing)}")
    columns, single = [inputs[p.name] for p in places], []
    batch, full, beside = 1, False, columns[0] if table is None else table
    for p, column in zip(places, columns, strict=True):
        dtypes, rank, letters = _COLUMNS[p.kind]
        checks.tensor(name := f"field {p.name!r}", column, dtypes, beside)
        shape = column.shape
        fits = len(shape) == rank and (p.kind != "Dense" or shape[1] == p.width)
        if fits and shape[0] == 1:
            single.append(True)
            continue
        if not fits or (full and shape[0] != batch):
            expected = f"{letters.format(p.width)}, with one B for all fields or else one row"
            raise checks.wrong_shape(name, column, expected)
        single.append(False)
        batch, full = shape[0], True
    if not full:
        return columns, (), columns[0].shape[0]
    return columns, tuple(single) if True in single else (), batch
