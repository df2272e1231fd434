"""What a checkpoint says about its fields. It is compared with the model's own, never adopted.

The record is a JSON list with one object per field. Each has its own `start`, so fields may
overlap, and a new setting is a new key.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor

from .fields import Field, MultiValued
from .places import Place

Record = list[dict[str, Any]]
KEY, OLD_KEY = "_extra_state", "bounds"
_CAUSES = ("kind", "dim", "shares", "unknown")  # named before the rows that they move
_UNRECORDED = ("name", "kind", "pooling", "padding_idx", "unknown")
_OF_THE_TABLE = ("rows", "padding_idx", "start", "unknown", "unknown_row")


def describe(fields: Sequence[Field], places: Sequence[Place]) -> Record:
    record = []
    for field, p in zip(fields, places, strict=True):
        entry = {"rows": p.rows, "start": p.start, "name": str(p.name), "kind": p.kind}
        if isinstance(field, MultiValued):
            entry |= {"pooling": field.pooling, "padding_idx": field.padding_idx}
        unusual = {
            "dim": p.width,
            "shares": getattr(field, "shares", None),
            "unknown": p.unknown != "raise" and p.unknown,
            "unknown_row": p.rows > p.values,
        }
        record.append(entry | {key: value for key, value in unusual.items() if value})
    return record


def table_rows(record: Record) -> dict[int, int]:
    """The length of each width's table."""
    ends = sorted((entry["start"] + entry["rows"], entry.get("dim", 0)) for entry in record)
    return {width: end for end, width in ends}


def _spans(starts: Sequence[int]) -> Record:
    return [{"rows": end - start, "start": start} for start, end in pairwise(starts)]


def encode(record: Record) -> Tensor:
    """A tensor, which every kind of checkpoint file can hold.

    A character c is 2c + 1: exact in bfloat16, and still c if an average falls just short.
    """
    text = json.dumps(record, separators=(",", ":")).encode()
    return 2 * torch.tensor(list(text), dtype=torch.int32, device="cpu") + 1


def read(state: Mapping[str, Any], prefix: str) -> Record | None:
    """The first format has only each field's first row, and the table's end."""
    stored = state.get(prefix + KEY, state.get(prefix + OLD_KEY))
    if stored is None or stored.is_meta:
        return None
    if prefix + KEY not in state:
        return _spans([round(start) for start in stored.tolist()])
    try:
        return json.loads(bytes(int(code) // 2 for code in stored.tolist()))
    except (ValueError, OverflowError) as error:
        raise RuntimeError(f"{prefix}{KEY}, the checkpoint's list of fields, is damaged") from error


def difference(saved: Record, own: Record, with_table: bool) -> str | None:
    """The first one, in words. Without the table, a field's size does not matter."""
    for i, (theirs, ours) in enumerate(zip_longest(saved, own)):
        if theirs is None:
            return f"field {ours['name']!r} is not in the checkpoint"
        if ours is None:
            return f"the checkpoint's field {theirs.get('name', i)!r} is not in the model"
        if theirs.get("name", ours["name"]) != ours["name"]:
            return f"field {ours['name']!r} stands where the checkpoint has {theirs['name']!r}"
        # The first format had no names, and none of the later settings.
        keys = [key for key in theirs | ours if "name" in theirs or key not in _UNRECORDED]
        for key in sorted(keys, key=lambda key: key not in _CAUSES):
            if theirs.get(key) != ours.get(key) and (with_table or key not in _OF_THE_TABLE):
                return (
                    f"field {ours['name']!r} has {key} = {ours.get(key)!r} in the model, "
                    f"and {theirs.get(key)!r} in the checkpoint"
                )
    return None
