"""Carries what it can from a checkpoint of other fields, matched by name."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _record
from ._record import Record
from .places import names_of

_LAYOUT = "layout."
_LINEAR = "linear."  # FiBiNET's linear term has the same fields again, which the report leaves out


@dataclass(frozen=True)
class WarmStart:
    """What `warm_start` kept.

    Attributes:
        rows: for each field with rows, how many came from the checkpoint and how many it has.
        added: the fields that the checkpoint lacks, or has in another kind or width.
        dropped: the checkpoint's fields of which the same holds in the model.
        loaded: the `state_dict` keys whose every value came from the checkpoint.
        partial: those with some values from it.
        fresh: those that were left as they were.
        unused: the checkpoint's keys of which nothing was taken.

    Example:
        >>> from gatekern.models import Categorical, FieldEmbedding
        >>> old, new = (FieldEmbedding([Categorical("user", n)], 8) for n in (100, 120))
        >>> new.warm_start(old.state_dict()).rows
        {'user': (100, 120)}
    """

    rows: dict[str, tuple[int, int]]
    added: list[str]
    dropped: list[str]
    loaded: list[str]
    partial: list[str]
    fresh: list[str]
    unused: list[str]


class Axis(NamedTuple):
    """A dimension of a weight that is cut into equal parts, one for each label of the fields."""

    dim: int
    labels: Callable[[Sequence[Hashable]], Sequence[Hashable]] = list
    reads: bool = True  # a layer's input: new parts start at zero, so that they change nothing
    resizes: bool = False  # the other dimension follows the number of fields too


SAME = Axis(0, lambda fields: [None])  # does not depend on the fields

# By key. With None, every other key that starts so depends on the fields in an unknown way.
Axes = Mapping[str, Axis | None]
Carried = tuple[Tensor, bool]  # the new value, and whether all of it is the checkpoint's


def senet_axes(prefix: str) -> dict[str, Axis | None]:
    return {
        prefix: None,
        f"{prefix}reduce.weight": Axis(1, resizes=True),
        f"{prefix}expand.weight": Axis(0, reads=False, resizes=True),
    }


def _label(entry: Mapping[str, Any]) -> tuple[str, str, int]:
    kind = "Categorical" if entry["kind"] == "MultiValued" else entry["kind"]
    return entry["name"], kind, entry.get("dim", 0)


def _along(axis: Axis, old: Tensor, own: Tensor, saved: Record, record: Record) -> Carried | None:
    theirs, ours = (axis.labels([_label(e) for e in r]) for r in (saved, record))
    position = {label: i for i, label in enumerate(theirs)}
    kept = [i for i, label in enumerate(ours) if label in position]
    part = own.shape[axis.dim] // len(ours)
    if not kept or old.dim() != own.dim() or old.shape[axis.dim] != part * len(theirs):
        return None
    new = own.clone()
    source, target = (t.movedim(axis.dim, 0).unflatten(0, (-1, part)) for t in (old.to(own), new))
    whole = source.shape[1:] == target.shape[1:]
    if axis.resizes:
        common = min(source.shape[-1], target.shape[-1])
        if not axis.reads:
            target[kept] = 0  # new hidden units change nothing at first
        whole = common == target.shape[-1]
        source, target = source[..., :common], target[..., :common]
    elif not whole:
        return None
    if axis.reads:
        target.zero_()
    target[kept] = source[[position[ours[i]] for i in kept]]
    return new, whole and len(kept) == len(ours)


class _Source(NamedTuple):
    """A tensor of the checkpoint, and the fields of its layout."""

    key: str
    tensor: Tensor
    record: Record


def _table(
    width: int, sources: Sequence[_Source], own: Tensor, record: Record, rows: dict[str, int]
) -> Carried | None:
    """Notes each field's kept rows in `rows`. Shared ones follow their owner, if that was there."""
    theirs = {
        _label(entry): (entry, old)
        for _, old, saved in sources
        if len(old) == _record.table_rows(saved).get(width)
        for entry in saved
    }
    new, blocks = own.clone(), {}
    entries = [e for e in record if e["rows"] and e.get("dim", 0) == width]
    for entry in sorted(entries, key=lambda e: "shares" in e):
        start = entry["start"]
        if _label(entry) in theirs and start not in blocks:
            found, old = theirs[_label(entry)]
            spare = [int(e.get("unknown_row", 0)) for e in (entry, found)]
            count = min(entry["rows"] - spare[0], found["rows"] - spare[1])
            new[start : start + count] = old[found["start"] : found["start"] + count]
            if all(spare):
                new[start + entry["rows"] - 1] = old[found["start"] + found["rows"] - 1]
            blocks[start] = count + all(spare)
    for entry in entries:
        rows.setdefault(entry["name"], blocks.get(entry["start"], 0))
    return (new, sum(blocks.values()) == len(new)) if blocks else None


def _projection(
    width: int, sources: Sequence[_Source], own: Tensor, record: Record
) -> Carried | None:
    def of_width(labels: Sequence[Any]) -> Sequence[Hashable]:
        return [label for label in labels if label[2] == width]

    old = torch.cat([source.tensor.to(own) for source in sources])
    saved = [entry for source in sources for entry in source.record]
    return _along(Axis(0, of_width, reads=False), old, own, saved, record)


def _records(state: Mapping[str, Any]) -> dict[str, Record]:
    """Each layout's fields, by the prefix of its owner."""
    ending = _LAYOUT + _record.KEY
    owners = [key.removesuffix(ending) for key in state if key.endswith(ending)]
    return {owner: _record.read(state, owner + _LAYOUT) or [] for owner in owners}


def _sources(
    state: Mapping[str, Any],
    saved: Mapping[str, Record],
    owner: str,
    name: str,
    own: Tensor,
    record: Record,
) -> list[_Source]:
    """Where the checkpoint has these fields' tensor `name`. A field may have changed towers, and
    the owner's own comes last, so that it wins."""
    wanted, sources = set(map(_label, record)), []
    for other in sorted(saved, key=lambda other: other != owner):
        tensor, held = state.get(other + name), wanted.intersection(map(_label, saved[other]))
        fits = isinstance(tensor, Tensor) and tensor.shape[1:] == own.shape[1:]
        if held and fits and (other == _LINEAR) == (owner == _LINEAR):
            sources.append(_Source(other + name, state[other + name], saved[other]))
            wanted -= held
    return sources[::-1]


def carry(
    state: Mapping[str, Any], own: Mapping[str, Tensor], axes: Mapping[str, Axes], tables: str
) -> tuple[dict[str, Tensor], WarmStart]:
    """New values for `own`. `axes` is by the layouts' owners, whose `tables` hold the rows."""
    if any(key.endswith(_LAYOUT + _record.OLD_KEY) for key in state):
        raise ValueError(
            "the checkpoint is of an older format, which does not name its fields: load it into a "
            "model with its own fields, and pass that model's state_dict"
        )
    records, saved_records = _records(own), _records(state)
    if records and not records.keys() & saved_records.keys():
        missing = next(iter(records)) + _LAYOUT + _record.KEY
        raise ValueError(
            f"the checkpoint has no list of fields under {missing!r}: "
            "pass the state_dict of a model of this class, with no prefix on its keys"
        )
    keys = [key for key in own if not key.endswith(_record.KEY)]
    both = [key for key in keys if isinstance(state.get(key), Tensor)]
    done: dict[str, Carried | None] = {}
    unsure: list[str] = []
    kept: dict[str, int] = {}
    used: set[str] = set()
    for owner, record in records.items():
        saved, rules, prefix = saved_records.get(owner, []), axes.get(owner, {}), owner + tables
        for width in _record.table_rows(record):
            table, projection = names_of(width)
            for name in (table, "gates", projection):
                if (key := prefix + name) not in own:
                    continue
                sources = _sources(state, saved_records, owner, tables + name, own[key], record)
                if name == projection:
                    done[key] = _projection(width, sources, own[key], record) if sources else None
                else:
                    rows = kept if name == table and owner != _LINEAR else {}
                    done[key] = _table(width, sources, own[key], record, rows)
                used.update(source.key for source in sources if done[key])
        for key, axis in rules.items():
            if axis is not None and key in both:
                done[key] = _along(axis, state[key], own[key], saved, record)
        if saved != record:
            unsure += [key for key in both if key.startswith(prefix) and "threshold" not in key]
        if list(map(_label, saved)) != list(map(_label, record)):
            unsure += [key for key in both if key.startswith(tuple(rules))]
    for key in both:
        if key not in done and key not in unsure and state[key].shape == own[key].shape:
            done[key] = state[key], True
    found = {key: result for key in keys if (result := done.get(key))}
    theirs, ours = (
        {_label(e): e for owner, record in each.items() if owner != _LINEAR for e in record}
        for each in (saved_records, records)
    )
    used.update(found)
    return {key: value for key, (value, _) in found.items()}, WarmStart(
        {e["name"]: (kept.get(e["name"], 0), e["rows"]) for e in ours.values() if e["rows"]},
        list(dict.fromkeys(label[0] for label in ours if label not in theirs)),
        list(dict.fromkeys(label[0] for label in theirs if label not in ours)),
        [key for key, (_, whole) in found.items() if whole],
        [key for key, (_, whole) in found.items() if not whole],
        [key for key in keys if key not in found],
        [key for key in state if key not in used and not key.endswith(_record.KEY)],
    )
