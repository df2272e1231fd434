"""From a batch's columns to rows of a table, and from those rows to one vector for each field.

The columns stand side by side as `[B, N]`, so that each step is one call for all of the fields. N
is F, unless multi-valued fields take several columns each. A field with both values and buckets
reads a second row, and those columns come after all of the others.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.common import add_at, compute_type
from ..runtime import checks, tracing
from .places import RATE_BASE, VALUE_AT_PADDING, Place

# Small tables of integers, each uploaded to a device once. None is ever evicted, as a captured CUDA
# graph may still read it. Those that follow a batch's lengths could pile up, so they are capped.
_CONSTANTS: dict[Any, Sequence[Tensor]] = {}
_MOST_CONSTANTS = 256


def symbolic(lengths: Sequence[int]) -> bool:
    """Whether a tracer may leave the lengths of the multi-valued fields open."""
    return tracing.mode() in tracing.SYMBOLIC or any(type(n) is not int for n in lengths)


def _repeated(t: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    """`t.repeat_interleave(lengths, 1)` by rows, without uploading `lengths` to the device."""
    runs = [(n, len(list(run))) for n, run in groupby(lengths)]
    parts = zip(t.split([count for _, count in runs], 1), runs, strict=True)
    return torch.cat(
        [p if n == 1 else p.repeat_interleave(n, 1) for p, (n, _) in parts], 1
    ).unbind()


def constants(
    table: tuple[tuple[int, ...], ...], device: torch.device, lengths: tuple[int, ...] = ()
) -> Sequence[Tensor]:
    """Each row of `table` as a tensor, with its element i repeated `lengths[i]` times."""
    if symbolic(lengths):
        t = torch.tensor(table, dtype=torch.int64, device=device)
        if lengths:
            t = torch.cat([t[:, i, None].expand(-1, n) for i, n in enumerate(lengths)], 1)
        return t.unbind()
    key, eager = (table, device, lengths), tracing.mode() == "eager"
    if eager and (found := _CONSTANTS.get(key)):
        return found
    with torch.inference_mode(False):  # a later backward may save these tensors
        if lengths:  # made on the device, from what was uploaded once
            found = _repeated(torch.stack(list(constants(table, device))), lengths)
            has_room = len(_CONSTANTS) < _MOST_CONSTANTS
            # While a CUDA graph is captured nothing is computed, so there is nothing to keep.
            eager = eager and has_room and not tracing.is_captured(found[0])
        else:
            found = torch.tensor(table, dtype=torch.int64, device=device).unbind()
    return _CONSTANTS.setdefault(key, found) if eager else found


# A stored model's hashed ids depend on these. No product overflows int64.
_PRIME, _MULTIPLIER = 2**31 - 1, 1_583_458_089
_HIGH, _MIXER = 950_706_376, 1_226_874_159


def _hash(ids: Tensor, rule: int) -> Tensor:
    low = ids % _PRIME * _MULTIPLIER
    if rule == 1:
        return low % _PRIME
    # Each ONNX exporter sends one of these two spellings through floats, which loses digits.
    high = ids.div(_PRIME, rounding_mode="floor") if tracing.mode() == "jit" else ids // _PRIME
    # The square keeps a grid of ids from falling on a lattice of rows.
    mixed = (low + high % _PRIME * _HIGH) % _PRIME
    return mixed * (mixed + _MIXER) % _PRIME


class Lookup(NamedTuple):
    """Which rows a batch reads, and how they become its fields' vectors."""

    rows: Tensor  # [B, N] rows of the table: one for each field, or L for a multi-valued one
    numbers: Tensor | None  # [B, F]: a numeric field's input, and elsewhere 1
    present: Tensor | None  # [B, N]: not padding. None without lists or padding.
    lengths: tuple[int, ...]  # each field's number of columns, if there are multi-valued fields
    field: Tensor  # [N]: the field of each column
    mean: Tensor  # [N]: whether that field takes the mean of its rows, and not their sum
    paired: tuple[int, ...] = ()  # the fields that have a second row

    def reordered(self, order: Tensor) -> "Lookup":
        numbers, present = (t if t is None else t[order] for t in (self.numbers, self.present))
        return Lookup(self.rows[order], numbers, present, *self[3:])

    def _sums(self, present: Tensor, *tensors: Tensor) -> list[Tensor]:
        """Sums each `[B, N, n]` tensor by field, to `[B, F, n]`, and leaves out the padding."""
        batch, count = present.shape[0], len(self.lengths)
        if symbolic(self.lengths):  # compilers and ONNX do better without a scatter
            absent = ~present.unsqueeze(2)
            parts = [t.masked_fill(absent, 0).split(list(self.lengths), 1) for t in tensors]
            return [torch.stack([own[i].sum(1) for i in range(count)], 1) for own in parts]
        # Each sample's padding goes to one more field, which is cut off.
        first = torch.arange(0, batch * (count + 1), count + 1, device=present.device)
        slot = (torch.where(present, self.field, count) + first.unsqueeze(1)).flatten()
        sums = []
        for t in tensors:
            total = add_at(t.new_zeros(batch * (count + 1), t.shape[2]), slot, t.flatten(0, 1))
            sums.append(total.view(batch, count + 1, t.shape[2])[:, :count])
        return sums

    def ids(self) -> Tensor | None:
        """`Embedded.ids` for the result of `pool`, if one row decides each field's vector."""
        return self.first(self.rows) if self.present is None and self.numbers is None else None

    def first(self, t: Tensor) -> Tensor:
        """`[B, N, ...]` without the columns of the second rows."""
        return t[:, : -len(self.paired)] if self.paired else t

    def pool(self, vectors: Tensor) -> Tensor:
        """From the vectors of `rows`, `[B, N, D]`, to one for each field, `[B, F, D]`."""
        dtype, scale = vectors.dtype, None if self.numbers is None else self.numbers.unsqueeze(2)
        if count := len(self.paired):
            vectors, second = vectors.split([vectors.shape[1] - count, count], 1)
        if self.present is not None:
            vectors, present = vectors.to(compute_type(vectors)), self.first(self.present)
            counted = (self.mean * present).unsqueeze(2).to(vectors.dtype)
            vectors, counts = self._sums(present, vectors, counted)
            scale = (1 if scale is None else scale) / counts.clamp(min=1)
        if self.paired:
            paired = constants((self.paired,), vectors.device)[0]
            vectors = vectors.index_add(1, paired, second.to(vectors.dtype))
        return vectors if scale is None else (vectors * scale).to(dtype)


class Group:
    """Fields of one width that are embedded together: either all have rows, or all are `Dense`."""

    def __init__(self, places: Sequence[Place], table_rows: int, training: bool) -> None:
        # Whether some ids are dropped to the unknown row. A pickled ranker holds this name.
        self.forgets = training and any(p.drop_rate for p in places)
        self.places, self.table_rows = tuple(places), table_rows
        kinds, ways = [p.kind for p in places], [p.unknown for p in places]
        self.width, self.dense = places[0].width, "Dense" in kinds
        self.numeric = [i for i, kind in enumerate(kinds) if kind == "Numeric"]
        self.pooled = "MultiValued" in kinds or any(p.padding >= 0 for p in places)
        self.rules = sorted({p.rule for p in places if p.unknown == "hash"})
        self.negative = any(p.negative for p in places)
        self.lenient = "hash" in ways or "row" in ways
        numbered = accumulate(int(kind == "Numeric") for kind in kinds)
        self.number = tuple(n if kinds[i] == "Numeric" else 0 for i, n in enumerate(numbered))
        self.alias = any(p.alias for p in places)
        self.paired = tuple(i for i, p in enumerate(places) if p.firsts)
        # Those fields' `firsts` as rows of the table, filled up to one length with a row past it.
        most = max(len(p.firsts) for p in places)
        self.firsts = tuple(
            places[i].start + places[i].firsts[k] if k < len(places[i].firsts) else table_rows
            for i in self.paired
            for k in range(most)
        )
        self.buckets = tuple(places[i].start + places[i].firsts[-1] for i in self.paired)
        # One row for each setting and one column for each field. `locate` names the rows.
        self.table = (
            tuple(p.start for p in places),
            tuple(p.values for p in places),
            tuple({"raise": 0, "row": 1, "hash": 1 + p.rule}[p.unknown] for p in places),
            tuple(p.padding for p in places),
            tuple(range(len(places))),
            tuple(int(p.mean) for p in places),
            tuple(p.negative * (p.rule != 1) for p in places),
            tuple(p.drop_rate for p in places),
            tuple(int(p.alias) for p in places),
        )

    def locate(self, columns: Sequence[Tensor] | Tensor) -> Lookup:
        """Finds the rows of a batch, which comes as a tensor for each field or as `[B, F]` ids."""
        lengths: tuple[int, ...] = ()
        numbers = None
        if isinstance(columns, Tensor):
            ids, lengths = columns, (1,) * len(self.places) if self.pooled else ()
        elif not (self.numeric or self.pooled):
            ids = torch.stack(list(columns), 1)
        else:
            wide = [c if c.dim() == 2 else c.unsqueeze(1) for c in columns]
            if self.numeric:
                numbers = F.pad(torch.cat([wide[i] for i in self.numeric], 1), (1, 0), value=1.0)
                numbers = numbers.index_select(1, constants((self.number,), numbers.device)[0])
                zeros = torch.zeros_like(wide[self.numeric[0]], dtype=torch.int64)
                for i in self.numeric:
                    wide[i] = zeros
            ids = torch.cat(wide, 1)
            lengths = tuple([c.shape[1] for c in wide]) if self.pooled else ()
        *known, field, mean, negative, drop_rate, alias = constants(self.table, ids.device, lengths)
        start, values, way, padding = known
        if self.negative:
            ids = torch.where((ids == negative) & (negative < 0), padding, ids)
        present = (ids != padding) | (padding < 0) if self.pooled else None
        if self.alias:
            ids = torch.where((ids == VALUE_AT_PADDING) & (alias == 1), padding, ids)
        rows = self._rows(ids, start, values, way, lengths)
        if self.forgets and tracing.mode() in ("eager", "compile"):
            # Draw with gradients off too, as checkpointing needs the same numbers in both runs.
            drawn = torch.randint(RATE_BASE, rows.shape, device=rows.device)
            if torch.is_grad_enabled():
                dropped = drawn < drop_rate if present is None else (drawn < drop_rate) & present
                rows = torch.where(dropped, start + values, rows)
        lookup = Lookup(rows, numbers, present, lengths, field, mean)
        return self._with_second_rows(lookup) if self.paired else lookup

    def _with_second_rows(self, lookup: Lookup) -> Lookup:
        """Appends `Place.second_ids` of the batch's ids, found by a search and not in a table."""
        paired, buckets = constants((self.paired, self.buckets), lookup.rows.device)
        firsts = constants((self.firsts,), paired.device)[0].view(len(self.paired), -1)
        rows = self.ids(lookup).index_select(1, paired)
        if tracing.mode() == "eager":
            passed = torch.searchsorted(firsts, rows.T.contiguous(), right=True).T
        else:  # ONNX has no such search
            passed = (rows.unsqueeze(2) >= firsts).sum(2)
        rows, present = torch.cat([lookup.rows, buckets + passed], 1), lookup.present
        if present is not None:
            present = torch.cat([present, passed >= 0], 1)
        return lookup._replace(rows=rows, present=present, paired=self.paired)

    def ids(self, lookup: Lookup) -> Tensor:
        """`[B, F]`: each field's one row, or -1 for a field that pools several."""
        first = lookup.first(lookup.rows)
        if not self.pooled:
            return first
        parts = zip(self.places, first.split(list(lookup.lengths), 1), strict=True)
        none = lookup.rows.new_full((lookup.rows.shape[0], 1), -1)
        return torch.cat([none if p.kind == "MultiValued" else rows for p, rows in parts], 1)

    def _rows(
        self, ids: Tensor, start: Tensor, values: Tensor, way: Tensor, lengths: Sequence[int]
    ) -> Tensor:
        valid = (ids >= 0) & (ids < values)
        if self.lenient:
            other = values
            for rule in self.rules:
                other = torch.where(way == 1 + rule, _hash(ids.long(), rule) % values, other)
            ids, valid = torch.where(valid | (way == 0), ids, other), valid | (way != 0)
        if (known := checks.readable(valid)) is None:
            # The ids cannot be read, so a bad one must fail the lookup, not hit the next field.
            return torch.where(valid, ids + start, self.table_rows)
        if not known.all():
            for p, part in zip(self.places, ids.split(list(lengths) or 1, 1), strict=True):
                if p.unknown == "raise":
                    checks.in_range(f"field {p.name!r}", part, p.values)
        return ids + start
