"""Where each field's rows lie, and how a checkpoint records that.

There is one table for each width, which holds its fields' rows in the fields' order. The record,
or description, is a JSON list with one object per field. A new setting is a new key, and a usual
value is left out, so that older descriptions stay equal to today's.
"""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import check_positive
from .kinds import Categorical, Dense, Field, MultiValued, Numeric, kind_of
from .values import Vocabulary

RATE_BASE = 1 << 24
# A list's id for the value whose own id is the list's `padding_idx`. It reads that row, and counts.
VALUE_AT_PADDING = -(2**31)


class Place(NamedTuple):
    """One field's rows in its table, and how its inputs become row numbers."""

    name: str
    kind: str  # the name of the field's class
    width: int  # of its rows or its dense vector, or 0 if that is D and needs no projection
    matrix: int  # the index of its projection among those of that width
    start: int  # its first row
    values: int  # the number of ids: 1 for a numeric field, and 0 for a dense one
    rows: int  # `values`, plus 1 if there is an unknown row
    unknown: str  # what an id outside the range does: "raise", "row" or "hash"
    padding: int  # the id that pads a list or reads as zeros, or -1
    mean: bool  # whether a list's rows are averaged, and not summed
    negative: int  # `padding_idx` as it was given, if that is negative, and otherwise 0
    # The version of the rule for ids outside the range, or 0 if all versions read this field alike.
    # Today's is 2. Under 1, which a stored model may have, the hash is weaker and the id
    # `negative` is unknown and not padding.
    rule: int
    drop_rate: int  # training drops an id to the unknown row with probability drop_rate / RATE_BASE
    center: float = 0.0  # a numeric value x is read as (x - center) / scale
    scale: float = 1.0
    # For a field with both `values` and `edges`, the first id after each bucket's values. With
    # (2, 5), ids 0 and 1 are the values in one bucket, 2 to 4 in the next, and 5 and 6 the buckets.
    firsts: tuple[int, ...] = ()
    alias: bool = False  # whether its lists may hold `VALUE_AT_PADDING`

    def second_ids(self) -> Tensor:
        """`[rows]`: with `firsts`, the id of the row that each id reads besides its own."""
        firsts, ids = torch.tensor(self.firsts, device="cpu"), torch.arange(self.rows, device="cpu")
        return self.firsts[-1] + torch.searchsorted(firsts, ids, right=True)


def names_of(width: int) -> tuple[str, str]:
    """The attributes that hold a width's table and its projections."""
    return f"weight_{width}" if width else "weight", f"projection_{width}"


def _check(fields: Sequence[Field], embedding_dim: int) -> None:
    if not isinstance(fields, Sequence):
        raise TypeError(f"fields must be a list of fields; got {fields!r}")
    check_positive(fields=len(fields), embedding_dim=embedding_dim)
    for field in fields:
        if not isinstance(field, Field):
            raise TypeError(
                f"fields must be Dense, Categorical, Numeric or MultiValued; got {field!r}"
            )
    name, count = Counter(field.name for field in fields).most_common(1)[0]
    if count > 1:
        raise ValueError(f"fields must have different names; {name!r} comes {count} times")


def _owner(field: Field, by_name: Mapping[str, Field], embedding_dim: int) -> Field:
    """The field whose rows this one reads, which is itself unless it `shares` another's."""
    if isinstance(field, Numeric | Dense) or field.shares is None:
        return field
    owner = by_name.get(field.shares)
    claim = f"field {field.name!r} shares the rows of {field.shares!r}"
    if not isinstance(owner, Categorical | MultiValued) or owner.shares is not None:
        raise ValueError(f"{claim}, which must be a field of ids with rows of its own")
    if owner.num_values != field.num_values:
        raise ValueError(f"{claim}, so its num_values must be {owner.num_values}")
    if field.dim not in (None, width := owner.dim or embedding_dim):
        raise ValueError(f"{claim}, so its dim must be {width}")
    return owner


def place(fields: Sequence[Field], embedding_dim: int) -> tuple[Place, ...]:
    """Checks the fields, and gives each its rows."""
    _check(fields, embedding_dim)
    by_name = {field.name: field for field in fields}
    owners = [_owner(field, by_name, embedding_dim) for field in fields]
    unknown = [getattr(field, "unknown", "raise") for field in fields]
    spare = {owner.name for owner, way in zip(owners, unknown, strict=True) if way == "row"}
    ends, matrices, blocks, places = Counter[int](), Counter[int](), {}, []
    for field, owner in zip(fields, owners, strict=True):
        if field is owner:
            dense = isinstance(field, Dense)
            width = field.dim or 0 if dense or field.dim != embedding_dim else 0
            values = getattr(field, "num_values", int(not dense))
            rows = values + (field.name in spare)
            blocks[field.name] = width, ends[width], values, rows
            ends[width] += rows
    for field, owner, way in zip(fields, owners, unknown, strict=True):
        width, start, values, rows = blocks[owner.name]
        kind = kind_of(field)
        padding = getattr(field, "padding_idx", None)
        negative = min(padding or 0, 0)
        rule = 2 if way == "hash" or (negative and way == "row") else 0
        drop_rate = round(RATE_BASE * getattr(field, "unknown_rate", 0)) * (way == "row")
        pooling = (
            -1 if padding is None else padding % values,
            getattr(field, "pooling", "") == "mean",
        )
        where = width, matrices[width], start, values, rows
        p = Place(field.name, kind.__name__, *where, way, *pooling, negative, rule, drop_rate)
        if isinstance(field, Numeric):
            p = p._replace(center=float(field.center), scale=float(field.scale))
        raw: Any = getattr(owner, "values", None) or ()
        edges = getattr(owner, "edges", None)
        if raw and edges is not None and kind is Categorical and way == "row" and p.padding < 0:
            p = p._replace(firsts=(*[bisect_left(raw, edge) for edge in edges], len(raw)))
        if kind is MultiValued and 0 <= p.padding < len(raw) and raw[p.padding] is not None:
            p = p._replace(alias=way != "hash")
        places.append(p)
        matrices[width] += 1
    return tuple(places)


Description = list[dict[str, Any]]
KEY = "_extra_state"
TAKEN = "rule", "values", "edges", "scale"  # the settings that a model takes from a checkpoint
_CAUSES = "kind", "dim", "shares", "unknown"  # an error names these before the sizes they change
_OF_THE_TABLE = "rows", "padding_idx", "start", "unknown", "unknown_row"


def describe(fields: Sequence[Field], places: Sequence[Place]) -> Description:
    entries = []
    for field, p in zip(fields, places, strict=True):
        entry = {"rows": p.rows, "start": p.start, "name": str(p.name), "kind": p.kind}
        if isinstance(field, MultiValued):
            entry |= {"pooling": field.pooling, "padding_idx": None if p.padding < 0 else p.padding}
        unusual = {
            "dim": p.width,
            "shares": getattr(field, "shares", None),
            "unknown": p.unknown != "raise" and p.unknown,
            "unknown_row": p.rows > p.values,
            "rule": p.rule,
            "values": getattr(field, "values", None),
            # A fixed length, as torch.distributed.checkpoint loads only into the shape it saved.
            "scale": (p.center, p.scale) != (0, 1) and f"{p.center:+25.16e} {p.scale:25.16e}",
        }
        if isinstance(field, Categorical) and p.padding >= 0:
            entry["padding_idx"] = p.padding
        if isinstance(field, Categorical) and field.edges is not None:
            entry["edges"] = list(field.edges)
        entries.append(entry | {key: value for key, value in unusual.items() if value})
    return entries


def table_rows(entries: Description) -> dict[int, int]:
    """The length of each width's table."""
    ends = sorted((entry["start"] + entry["rows"], entry.get("dim", 0)) for entry in entries)
    return {width: end for end, width in ends}


def encode_json(data: object, multiple: int = 1) -> Tensor:
    """JSON as a tensor, which every kind of checkpoint file can hold.

    A character c is stored as 2c + 1. That is exact in bfloat16, and still reads as c if an average
    of equal checkpoints falls just short. The dtype is int32, as neither NCCL nor gloo can send
    int16, and a sum of uint8 would overflow. The length is padded to a `multiple`.
    """
    text = bytearray(json.dumps(data, separators=(",", ":")).encode())
    text += b" " * (-len(text) % multiple)
    return 2 * torch.frombuffer(text, dtype=torch.uint8).to(torch.int32) + 1


def decode_json(state: Mapping[str, Any], prefix: str, what: str = "list of fields") -> Any:
    """What `encode_json` stored as a module's extra state, in any dtype, or None without one."""
    if (stored := state.get(prefix + KEY)) is None or stored.is_meta:
        return None
    try:
        return json.loads((stored.int() // 2).to(torch.uint8).numpy(force=True).tobytes())
    except ValueError as error:
        raise RuntimeError(f"{prefix}{KEY}, the checkpoint's {what}, is damaged") from error


def decode_fields(state: Mapping[str, Any], prefix: str) -> Description:
    """A layout's description in a checkpoint, or [] without one. It may be decoded already."""
    if isinstance(stored := state.get(prefix + KEY), list):
        return stored
    return [
        entry | {"values": Vocabulary(entry["values"])} if "values" in entry else entry
        for entry in decode_json(state, prefix) or ()
    ]


def difference(saved: Description, own: Description, with_table: bool) -> str | None:
    """The first difference between two descriptions, in words, or None.

    Unless the checkpoint comes `with_table`, the fields' sizes and values may differ.
    """
    for theirs, ours in zip_longest(saved, own):
        if theirs is None:
            return f"field {ours['name']!r} is not in the checkpoint"
        if ours is None:
            return f"the checkpoint's field {theirs['name']!r} is not in the model"
        if theirs["name"] != ours["name"]:
            return f"field {ours['name']!r} stands where the checkpoint has {theirs['name']!r}"
        raw, other = ([each.get("values"), each.get("edges")] for each in (ours, theirs))
        if (
            with_table
            and raw != [None, None]
            and (other != [None, None] or "edges" in ours)
            and raw != other
        ):
            return f"field {ours['name']!r} has other values. warm_start matches them"
        if with_table and "scale" in ours and "scale" not in theirs:
            return f"field {ours['name']!r} has a center and a scale, and in the checkpoint none"
        for key in sorted(
            [key for key in theirs | ours if key not in TAKEN], key=lambda key: key not in _CAUSES
        ):
            if theirs.get(key) != ours.get(key) and (with_table or key not in _OF_THE_TABLE):
                return (
                    f"field {ours['name']!r} has {key} = {ours.get(key)!r} in the model, "
                    f"and {theirs.get(key)!r} in the checkpoint"
                )
    return None
