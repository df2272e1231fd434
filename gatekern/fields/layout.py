"""`FieldLayout`, which knows a model's fields and their rows, and `read`, which checks a batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..runtime import checks, tracing
from .kinds import Categorical, Field, MultiValued, Numeric, not_a_field
from .lookup import Group, Lookup
from .places import (
    KEY,
    TAKEN,
    Description,
    Place,
    decode_fields,
    describe,
    difference,
    encode_json,
    place,
    table_rows,
)

# Columns by field name, or [B, F] ids, or ready embeddings as [B, F, D] or as F of [B, D].
Inputs = Mapping[str, Tensor] | Tensor | Sequence[Tensor]

_RECORD = "layout." + KEY
# For each kind of field: its column's dtypes, its number of dimensions, and its shape for errors.
_COLUMNS = {
    "Categorical": (checks.INTEGERS, 1, "[B]"),
    "Numeric": (checks.FLOATS, 1, "[B]"),
    "MultiValued": (checks.INTEGERS, 2, "[B, L]"),
    "Dense": (checks.FLOATS, 2, "[B, {}]"),
}


class Grouping:
    """Splits fields into the groups that one lookup can embed together.

    The fields of a group have the same width, and either all or none are marked in `single` as
    coming with one row. `groups` pairs each group with its fields' indices. `order` takes the
    groups' joined results back to the fields' order, and is None if they are in it already.
    """

    def __init__(
        self,
        places: Sequence[Place],
        single: Sequence[bool],
        table_rows: Mapping[int, int],
        training: bool,
    ) -> None:
        members: dict[tuple[bool, int, bool], list[int]] = {}
        for i, p in enumerate(places):
            members.setdefault((single[i], p.width, p.kind == "Dense"), []).append(i)
        self.groups = [
            (Group([places[i] for i in own], table_rows[key[1]], training), own)
            for key, own in members.items()
        ]
        joined = [i for own in members.values() for i in own]
        position = {i: at for at, i in enumerate(joined)}
        order = tuple([position[i] for i in range(len(places))])
        self.order = None if joined == list(range(len(places))) else order


class FieldLayout(nn.Module):
    """Places the fields in their tables.

    It holds no tensor for loading, averaging or casting to change, and works on its inputs' device.
    """

    def __init__(self, fields: Sequence[Field], embedding_dim: int) -> None:
        super().__init__()
        self._embedding_dim = embedding_dim
        self._arrange(fields, place(fields, embedding_dim))

    def _arrange(self, fields: Sequence[Field], places: Sequence[Place]) -> None:
        self.fields, self.places = tuple(fields), tuple(places)
        self.description = describe(self.fields, self.places)
        self.table_rows = table_rows(self.description)  # by `Place.width`
        single = [False] * len(places)
        self._whole = [Grouping(places, single, self.table_rows, mode) for mode in (False, True)]
        self._groupings: dict[Any, Grouping] = {}

    def get_extra_state(self) -> Tensor:
        return encode_json(self.description)

    def set_extra_state(self, state: Tensor | Description) -> None:
        if saved := decode_fields({KEY: state}, ""):
            self.take(saved)

    def take(self, saved: Description) -> None:
        """Takes raw values, scales and rules from a checkpoint's description, by field name, so
        that a stored model goes on reading its inputs as it was trained to."""
        entries = {(e["name"], e.get("kind")): e for e in saved}
        fields, rules = [], []
        for field, p in zip(self.fields, self.places, strict=True):
            entry = entries.get((p.name, p.kind), {})
            if isinstance(field, Numeric) and entry:
                center, scale = map(float, entry.get("scale", "0 1").split())
                field = replace(field, center=center, scale=scale)
            elif isinstance(field, Categorical | MultiValued) and field.values is None:
                raw = {key: entry[key] for key in ("values", "edges") if key in entry}
                with suppress(ValueError):  # they do not fit a field that has grown or hashes
                    field = replace(field, **raw)
            fields.append(field)
            rules.append(entry.get("rule", 1) if entry.get("unknown") == p.unknown else p.rule)
        places = zip(place(fields, self._embedding_dim), rules, strict=True)
        self._arrange(fields, [p._replace(rule=p.rule and rule) for p, rule in places])

    def accept(self, state: dict[str, Any], prefix: str, owner: str | None = None) -> None:
        """Raises if `state` was saved for other fields.

        The fields' sizes may differ if no key that starts with `owner` holds one of their tables.
        """
        if saved := decode_fields(state, prefix):
            sizes = [(rows,) for rows in table_rows(saved).values() if rows]
            # A description or a config may be as long as a table by chance.
            owners = [key.removesuffix(_RECORD) for key in state if key.endswith(_RECORD)]
            records = {each + name for each in owners for name in (_RECORD, KEY)}
            with_table = owner is None or any(
                key.startswith(owner) and key not in records and t.shape[:1] in sizes
                for key, t in state.items()
                if isinstance(t, Tensor)
            )
            if why := difference(saved, self.description, with_table):
                raise RuntimeError(f"the checkpoint's {prefix[:-1]} is for other fields: {why}")
            # A model calls this before it loads anything. The layout's own call comes later and
            # cannot see the tables, so it is left a description with the layout's own sizes.
            taken = TAKEN if with_table else ("rule",)
            fitted = [
                own | {"rule": 1} | {key: theirs[key] for key in taken if key in theirs}
                for own, theirs in zip(self.description, saved, strict=True)
            ]
            state[prefix + KEY] = fitted  # and it need not decode a million values again

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        self.accept(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kw)

    def chosen(self, only: Sequence[str] | None) -> Sequence[Place]:
        """The places of the fields that `only` names, in that order, or with None of all."""
        if only is None:
            return self.places
        if isinstance(only, str) or not only:
            raise ValueError(f"only must be a list of one or more names; got {only!r}")
        by_name = {p.name: p for p in self.places}
        if others := [name for name in only if name not in by_name]:
            raise not_a_field(others[0], by_name)
        return [by_name[name] for name in only]

    def grouping(self, only: Sequence[str] | None, single: tuple[bool, ...]) -> Grouping:
        if only is None and not single:
            return self._whole[int(self.training)]
        places = self.chosen(only)
        single = single or (False,) * len(places)
        if tracing.mode() in tracing.SYMBOLIC:
            return Grouping(places, single, self.table_rows, self.training)
        if (key := (only and tuple(only), single, self.training)) not in self._groupings:
            self._groupings[key] = Grouping(places, single, self.table_rows, self.training)
        return self._groupings[key]

    def locate(self, inputs: Inputs, table: Tensor | None = None) -> Lookup:
        """Every sample's rows, in a layout of one table. The inputs must be on `table`'s device."""
        columns, single, batch = read(self.places, inputs, table)
        if single:
            columns = [c.expand(batch, *c.shape[1:]) for c in columns]
        return self._whole[int(self.training)].groups[0][0].locate(columns)


def layouts_in(model: nn.Module) -> list[tuple[str, FieldLayout]]:
    """Each layout in the model, with its path. One that two towers share comes under both paths."""
    modules = model.named_modules(remove_duplicate=False)
    return [(path, module) for path, module in modules if isinstance(module, FieldLayout)]


def standardised(p: Place, column: Tensor) -> Tensor:
    if p.center == 0 and p.scale == 1:
        return column
    # ONNX's exporter rounds a Python number to float32, which would move a time by minutes.
    center = column.new_tensor(p.center) if tracing.mode() == "export" else p.center
    return (column - center) / p.scale


def read(
    places: Sequence[Place], inputs: Inputs, table: Tensor | None
) -> tuple[Sequence[Tensor] | Tensor, tuple[bool, ...], int]:
    """Checks a batch, and standardises its numeric columns.

    Returns:
        The columns in the order of `places`, or the `[B, F]` ids if the inputs are those; whether
        each column has one row, or () if all or none do; and B.
    """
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
    columns = [standardised(p, column) for p, column in zip(places, columns, strict=True)]
    if not full:
        return columns, (), columns[0].shape[0]
    return columns, tuple(single) if True in single else (), batch
