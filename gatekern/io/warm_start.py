"""Carries a checkpoint's weights over to a model whose fields have changed.

A model declares, by key, how each tensor depends on its fields: `Rows` for a table, and `Axis` for
a weight with a part for each field or pair. `carry` then matches the fields by name.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fields.places import KEY, Description, decode_fields, table_rows
from ..fields.values import Vocabulary

Carried = tuple[Tensor, bool]  # the new value, and whether all of it is the checkpoint's
Labels = Callable[[Sequence[Any]], Sequence[Hashable]]  # from the fields' labels to the parts'


def label(entry: Mapping[str, Any]) -> tuple[str, str, int]:
    """A field's name, kind and width. If one of them changes, it is another field."""
    kind = "Categorical" if entry["kind"] == "MultiValued" else entry["kind"]
    return entry["name"], kind, entry.get("dim", 0)


class Axis(NamedTuple):
    """A dimension of a weight that is cut into equal parts, which follow the fields.

    For example, a Linear on flattened `[B, F, D]` has `Axis(1)`: D columns for each field. With
    `labels=pairs` it has a part for each pair of fields.
    """

    dim: int
    labels: Labels = list
    reads: bool = True  # it is a layer's input, so new parts start at zero and change nothing
    resizes: bool = False  # the other dimension grows with the number of fields, as in SENet

    def carry(self, old: Tensor, own: Tensor, *fields: Description) -> Carried | None:
        """`own` with the matching parts of `old`. `fields` are the checkpoint's and the model's."""
        theirs, ours = (self.labels(list(map(label, each))) for each in fields)
        position = {name: i for i, name in enumerate(theirs)}
        kept = [i for i, name in enumerate(ours) if name in position]
        part = own.shape[self.dim] // len(ours)
        if not kept or old.dim() != own.dim() or old.shape[self.dim] != part * len(theirs):
            return None
        new = own.clone()
        source, target = (t.movedim(self.dim, 0).unflatten(0, (-1, part)) for t in (old, new))
        whole = source.shape[1:] == target.shape[1:]
        if self.resizes:
            common = min(source.shape[-1], target.shape[-1])
            if not self.reads:
                target[kept] = 0  # new hidden units change nothing at first
            whole = common == target.shape[-1]
            source, target = source[..., :common], target[..., :common]
        elif not whole:
            return None
        if self.reads:
            target.zero_()
        target[kept] = source[[position[ours[i]] for i in kept]].to(own)
        return new, whole and len(kept) == len(ours)


class Rows(NamedTuple):
    """A table of the fields of one width, or with `axis`, their projections."""

    width: int = 0
    axis: Axis | None = None
    of_unknown: bool = True  # whether new ids start from the unknown row


# The rule for each key. None marks a prefix: other keys under it depend on the fields in an unknown
# way, so they are carried only if the fields are unchanged.
Axes = Mapping[str, Axis | Rows | None]
SAME = Axis(0, lambda fields: [None])  # does not depend on the fields


def pairs(fields: Sequence[Any]) -> list[Any]:
    """The labels of a weight that has a part for each pair of fields.

    A pair whose fields changed places is a new one, as its product is not symmetric.
    """
    return list(combinations(fields, 2))


def linear(name: str, inputs: Labels = list) -> Axes:
    return {f"{name}.": None, f"{name}.weight": Axis(1, inputs), f"{name}.bias": SAME}


def bilinear(name: str, kind: str) -> Axes:
    labels = {"interaction": pairs, "each": lambda fields: fields[:-1]}.get(kind, SAME.labels)
    return {name: Axis(0, labels, reads=False)}


def senet(name: str, inputs: Labels = list) -> Axes:
    return {
        f"{name}.": None,
        f"{name}.reduce.weight": Axis(1, inputs, resizes=True),
        f"{name}.expand.weight": Axis(0, reads=False, resizes=True),
        **dict.fromkeys([f"{name}.norm.weight", f"{name}.norm.bias"], SAME),
    }


_LAYOUT = "layout."


@dataclass(frozen=True)
class WarmStart:
    """The report of a model's `warm_start`: what it took from the checkpoint, and what it did not.

    Attributes:
        rows: for each field with rows, how many of them came from the checkpoint, and how many it
            has.
        added: the model's fields that the checkpoint lacks, or has with another kind or width.
        dropped: the checkpoint's fields that the model lacks, or has with another kind or width.
        loaded: the model's `state_dict` keys that took all of their values from the checkpoint.
        partial: the keys that took some of their values from it.
        fresh: the keys that took nothing, and keep the values that they had.
        unused: the checkpoint's keys of which nothing was taken.
        rehashed: the hashed fields whose new size is no multiple of the old one, so that their
            hashed ids now read other rows.
        forgotten: with `forget=True`, what each field lost: trained values, its buckets or its
            kind.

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
    rehashed: list[str]
    forgotten: dict[str, str]


def descriptions(state: Mapping[str, Any]) -> dict[str, Description]:
    """Each layout's fields, by the prefix of its owner."""
    owners = [key.removesuffix(_LAYOUT + KEY) for key in state if key.endswith(_LAYOUT + KEY)]
    return {owner: decode_fields(state, owner + _LAYOUT) for owner in owners}


def _sources(
    state: Mapping[str, Any], saved: Mapping[str, Description], owner: str, name: str, own: Any
) -> dict[str, Description]:
    """The keys of the checkpoint's tables called `name` that hold any of the fields `own`.

    A field may have moved, as from one tower to the other. The table of the same `owner` comes
    last, so that it wins.
    """
    wanted, sources = {entry["name"] for entry in own}, {}
    for other in sorted(saved, key=lambda other: other != owner):
        held = wanted.intersection(entry["name"] for entry in saved[other])
        if held and other + name in state:
            sources[other + name] = saved[other]
            wanted -= held
    return dict(reversed(sources.items()))


def _values(entry: Mapping[str, Any]) -> int:
    return entry["rows"] - entry.get("unknown_row", 0)


def _with_raw_values(entry: Mapping[str, Any], fields: Description) -> Mapping[str, Any] | None:
    """The entry, or that of the field whose rows it shares, if that has raw values or buckets."""
    owner = next(each for each in fields if each["name"] == entry.get("shares", entry["name"]))
    return owner if "values" in owner or "edges" in owner else None


def _matched(old: Mapping[str, Any], new: Mapping[str, Any], lost: dict[str, str]) -> Tensor:
    """For each id of a field, the checkpoint's id of the same raw value or bucket, or -1. It notes
    in `lost` what the checkpoint has and the field lacks."""
    known, wanted = (each.get("values", Vocabulary()) for each in (old, new))
    ids, edges = known.places_of(wanted), old.get("edges")
    kept = set(ids)
    if edges is not None and edges != new.get("edges"):
        lost[new["name"]] = "its buckets, as it has other edges"
    elif gone := [v for i, v in enumerate(known) if i not in kept and v is not None]:
        lost[new["name"]] = f"{len(gone)} trained values, such as {gone[0]!r}"
    for lower in [-math.inf, *new["edges"]] if "edges" in new else ():
        ids.append(-1 if edges is None else len(known) + bisect_right(edges, lower))
    return torch.tensor(ids, device="cpu")


def _table(
    rule: Rows,
    sources: Sequence[tuple[Tensor, Description]],
    own: Tensor,
    fields: Description,
    rows: dict[str, int],
    lost: dict[str, str],
) -> Carried | None:
    """`own` with the rows that `sources` have for its fields. It counts each field's in `rows`.

    Rows that several fields share come from their owner, if the checkpoint has that field.
    """
    theirs = {
        label(entry): (entry, old, saved)
        for old, saved in sources
        if old.shape == (table_rows(saved).get(rule.width), *own.shape[1:])
        for entry in saved
    }
    new, blocks = own.clone(), {}
    entries = [e for e in fields if e["rows"] and e.get("dim", 0) == rule.width]
    for entry in sorted(entries, key=lambda e: "shares" in e):
        start = entry["start"]
        if label(entry) in theirs and start not in blocks:
            found, old, saved = theirs[label(entry)]
            size, before = _values(entry), _values(found)
            source = torch.arange(entry["rows"], device="cpu")  # each row's old id, or -1
            block = [e for e in entries if e["start"] == start]
            known, wanted = _with_raw_values(found, saved), _with_raw_values(entry, fields)
            otherwise = before if found.get("unknown_row") and rule.of_unknown else -1
            if known and wanted:
                matched = _matched(known, wanted, lost)
                source[:size] = matched.masked_fill(matched < 0, otherwise)
            elif wanted or (known and size != before):
                raise ValueError(
                    f"field {entry['name']!r} has raw values only in the "
                    f"{'model' if wanted else 'checkpoint'}, so its rows cannot be matched. Give "
                    "it values in both. If the ids are the values, that is values=range(num_values)"
                )
            elif size % before == 0 and any(e.get("unknown") == "hash" for e in block):
                source[:size] %= before  # where the ids that now hash to it were
            else:
                source[before:] = otherwise
            source[size:] = before if found.get("unknown_row") else -1
            (kept,) = (source >= 0).nonzero(as_tuple=True)
            new[start + kept] = old[found["start"] + source[kept]].to(new)
            blocks[start] = len(kept)
    for entry in entries:
        rows.setdefault(entry["name"], blocks.get(entry["start"], 0))
    return (new, sum(blocks.values()) == len(new)) if blocks else None


def carry(
    state: Mapping[str, Any], own: Mapping[str, Tensor], axes: Mapping[str, Axes], declared: bool
) -> tuple[dict[str, Tensor], WarmStart]:
    """New values for the model's state `own`, from the checkpoint `state`, and the report.

    Args:
        axes: the rules, by the prefix of the module whose layout they follow.
        declared: whether the model gave rules for its own layers. If it did not, a tensor that
            keeps its shape may still depend on the order of the fields.
    """
    ours, theirs = descriptions(own), descriptions(state)
    if ours and not ours.keys() & theirs.keys():
        raise ValueError(
            f"the checkpoint has no list of fields under {next(iter(ours)) + _LAYOUT + KEY!r}: "
            "pass the state_dict of a model of this class, with no prefix on its keys"
        )
    ruled = {key for rules in axes.values() for key in rules}
    keys = [key for key in own if key in ruled or not key.endswith(KEY)]
    both = [key for key in keys if isinstance(state.get(key), Tensor)]
    done: dict[str, Carried | None] = {}
    kept: dict[str, int] = {}
    lost: dict[str, str] = {}
    used: set[str] = set()  # the checkpoint's tables that gave rows
    unsure: list[str] = []  # under these prefixes, only a rule may carry a tensor
    tables = []  # the owners that hold their fields' rows
    for owner, fields in ours.items():
        saved = theirs.get(owner, [])
        moved = list(map(label, saved)) != list(map(label, fields))
        if moved and len(saved) == len(fields) and not declared:
            unsure.append("")
        for key, rule in axes.get(owner, {}).items():
            if isinstance(rule, Rows):
                tables.append(owner)
                if saved != fields:
                    unsure.append(key[: key.rfind(".") + 1])
            elif moved:
                unsure.append(key)
            if isinstance(rule, Axis) and key in both:
                done[key] = rule.carry(state[key], own[key], saved, fields)
            elif isinstance(rule, Rows) and key in own:
                sources = _sources(state, theirs, owner, key.removeprefix(owner), fields)
                found = [(state[source], held) for source, held in sources.items()]
                if rule.axis is None:
                    done[key] = _table(rule, found, own[key], fields, kept, lost)
                elif found := [each for each in found if each[0].shape[1:] == own[key].shape[1:]]:
                    joined = torch.cat([t.to(own[key]) for t, _ in found])
                    held = [entry for _, each in found for entry in each]
                    done[key] = rule.axis.carry(joined, own[key], held, fields)
                used.update(sources if done.get(key) else ())
    for owner, rules in axes.items():
        if list(map(label, theirs.get(owner, []))) != list(map(label, ours.get(owner, []))):
            done |= {key: None for key, rule in rules.items() if rule is None and key in done}
    for key in both:
        if key not in done and not key.startswith(tuple(unsure)):
            done[key] = (state[key], True) if state[key].shape == own[key].shape else None
    taken = {key: result for key in keys if (result := done.get(key))}
    # Several layouts may list a field. The report describes it as its first table does.
    order = [*tables, *ours, *theirs]
    new, old = (_by_name([each.get(owner, []) for owner in order]) for each in (ours, theirs))
    common = {name for name in new.keys() & old.keys() if label(new[name]) == label(old[name])}
    for name in new.keys() & old.keys():
        if (before := label(old[name])[1]) != (after := label(new[name])[1]):
            lost[name] = f"its kind, as it was {before} and is now {after}"
    hashed = [name for name in new if name in common and new[name].get("unknown") == "hash"]
    return {key: value for key, (value, _) in taken.items()}, WarmStart(
        {name: (kept.get(name, 0), e["rows"]) for name, e in new.items() if e["rows"]},
        [name for name in new if name not in common],
        [name for name in old if name not in common],
        [key for key, (_, whole) in taken.items() if whole],
        [key for key, (_, whole) in taken.items() if not whole],
        [key for key in keys if key not in taken],
        [key for key in state if key not in {*used, *taken} and not key.endswith(KEY)],
        [name for name in hashed if _values(new[name]) % _values(old[name])],
        dict(sorted(lost.items())),
    )


def _by_name(layouts: Sequence[Description]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for fields in layouts:
        for entry in fields:
            found.setdefault(entry["name"], entry)
    return found
