"""From raw values to the tensors that a model takes.

A frame of a million rows and a request of one go the same way. Text is first looked up as it is, in
the field's index, and only the distinct cells that miss go through the rules in values.py.
"""

import warnings
from collections.abc import Sequence
from keyword import iskeyword
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from . import columns
from .columns import Cells, Frame
from .kinds import Categorical, Dense, Field, MultiValued, Numeric, kind_of, not_a_field, unshared
from .places import VALUE_AT_PADDING
from .values import Vocabulary, tidy

LARGE_BATCH = 200  # from so many cells up, a column that is unknown throughout is no accident
_FIRST_HASH = 2**32  # hashed text gets an id from here up, which is past the end of any field
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _Ids:
    """Encodes the cells of a `Categorical` field, or the items of a `MultiValued` one."""

    def __init__(self, field: Categorical | MultiValued) -> None:
        self.field, edges = field, getattr(field, "edges", None)
        self.values = Vocabulary.checked(field.values or ())
        self.edges = None if edges is None else np.array(edges, np.float64)
        # Whether any value that it does not list simply reads the unknown row.
        self.only_listed = field.values is not None and edges is None and field.unknown == "row"
        # Both indexes are built here, so that the first request does not wait for them.
        self.lookup, self.by_digits = self.values.lookup, not self.values.padded_numbers

    def __call__(self, cells: Cells) -> np.ndarray:
        if len(cells) == 1 and type(cell := cells[0]) in (str, int):  # most of a request's fields
            found = self.lookup.get(str(cell) if self.by_digits else cell, -1)
            if found >= 0:
                return np.array([found], np.int64)
        if self.edges is not None and not self.values:
            ids = self._buckets(numbers := columns.numbers_of(cells))
            if len(ids) >= LARGE_BATCH and self._in_another_unit(numbers):
                self._warn("is far outside its buckets", f"numbers near {self.edges[0]:.3g}", 5)
        else:
            ids = self._listed(cells)
        if len(ids) >= LARGE_BATCH:
            self._warn_if_all_unknown(ids, cells)
        return ids

    def _buckets(self, numbers: np.ndarray) -> np.ndarray:
        assert self.edges is not None
        ids = self.edges.searchsorted(numbers, "right") + len(self.values)
        ids[np.isnan(numbers)] = self.field.num_values
        return ids

    def _in_another_unit(self, numbers: np.ndarray) -> bool:
        """Whether a column seems to hold times in another unit than in training, such as
        milliseconds for seconds.

        All of its cells would then read the first or the last bucket.
        """
        edges: Any = self.edges
        if len(edges) < 2 or not 0 < edges[-1] < 2 * edges[0]:
            return False
        return bool((numbers < edges[0] / 10).all() or (numbers > 10 * edges[-1]).all())

    def _listed(self, cells: Cells) -> np.ndarray:
        if isinstance(cells, np.ndarray):
            if self.field.values is None and cells.dtype.kind == "i" and cells.ndim == 1:
                return cells.astype(np.int64)  # they are the ids
            if cells.dtype.kind not in "iu" or cells.ndim > 1 or len(cells) > 1000:
                found, codes = columns.distinct(cells)
                self._refuse_rounded(cells, found)
                return self._listed(found)[codes]
            cells = cells.tolist()
        keys: Any = cells
        if self.by_digits and cells and type(cells[0]) is int:
            keys = [str(cell) if type(cell) is int else cell for cell in cells]
        ids = self.lookup.get_all(keys)
        if len(missed := (ids < 0).nonzero()[0]):
            others = [cells[i] for i in missed.tolist()]
            if self.only_listed and self.values.are_plain(others):
                ids[missed] = self.field.num_values
            else:
                found, codes = columns.distinct(others)
                self._refuse_rounded(cells, found)
                ids[missed] = self._by_the_rules(found)[codes]
        return ids

    def _refuse_rounded(self, cells: Cells, found: list[Any]) -> None:
        """Raises if a float is so large that it stands for several ids.

        In a field with buckets, a float beyond all of the field's values is only a large amount,
        and passes.
        """
        known: Any = self.values
        for number in columns.rounded_ids(cells, found):
            if self.edges is None or abs(number) <= 1.001 * max(-known[0], known[-1]):
                raise columns.ambiguous(number)

    def _by_the_rules(self, cells: list[Any]) -> np.ndarray:
        if self.field.values is None:
            return np.array(list(map(self._given_id, cells)), np.int64)
        plain = self.values.are_plain(cells)
        ids = np.array([-1] * len(cells) if plain else list(map(self.values.find, cells)), np.int64)
        if self.edges is not None:
            return np.where(ids < 0, self._buckets(columns.numbers_of(cells, strict=False)), ids)
        if self.field.unknown == "raise" and ids.min() < 0:
            raise self._no_row_for(cells[ids.argmin()])
        return np.where(ids < 0, self.field.num_values, ids)

    def _given_id(self, cell: object) -> int:
        """The id of a cell in a field with no values.

        That is the cell itself, or in a hashed field the hash of any cell that is no int64.
        """
        if (value := tidy(cell)) is None:
            if self.field.unknown == "raise":
                raise self._no_row_for(cell)
            return self.field.num_values
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return value
        if self.field.unknown != "hash":
            raise ValueError(
                f'the field has no values, so it takes ids; got {value!r}. With unknown="hash" '
                "it takes any value"
            )
        return _FIRST_HASH + crc32(str(value).encode())

    def _no_row_for(self, cell: object) -> ValueError:
        got = "a missing value" if tidy(cell) is None else repr(cell)
        return ValueError(
            f"it holds {got}, and the field has no unknown row. To accept such cells, build the "
            'field with unknown="row"'
        )

    def _warn_if_all_unknown(self, ids: np.ndarray, cells: Cells) -> None:
        """Warns if no cell of a column has a row of its own, as after a change of format.

        `infer_fields` leaves `unknown_rate` above 0 only if nearly all cells of the log were known.
        Other fields may well have a batch of missing cells, or of numbers with no row of their own.
        """
        field, usually_known = self.field, self.field.unknown_rate > 0
        first_unknown = len(self.values) if self.values and usually_known else field.num_values
        if ids[0] < first_unknown or ids.min() < first_unknown:
            return
        example = next((value for value in self.values if value is not None), None)
        if example is None and self.edges is None:  # it has no value that it could know
            return
        if usually_known or any(tidy(cell) is not None for cell in cells):
            known = "numbers" if example is None else f"values such as {example!r}"
            self._warn("reads the unknown row", known, 6)

    def _warn(self, what: str, known: str, stacklevel: int) -> None:
        warnings.warn(
            f"gatekern: every cell of column {self.field.name!r} {what}. In training it held "
            f"{known}: has its format changed?",
            stacklevel=stacklevel + isinstance(self.field, MultiValued),  # the caller of `encode`
        )


class _Lists:
    """Encodes a `MultiValued` field as `[B, L]`, where L is the longest list that is kept."""

    def __init__(self, field: MultiValued) -> None:
        self.field, self.ids = field, _Ids(field)
        # The id from 0, as a model of rule 1 would read a negative one as unknown.
        self.padding = (field.padding_idx or 0) % field.num_values
        padded = field.padding_idx is not None
        self.value_at_padding = padded and field.values and field.values[self.padding] is not None

    def __call__(self, cells: Cells) -> np.ndarray:
        field = self.field
        lists = columns.lists_of(cells, field.separator)
        lengths = columns.lengths_of(lists)
        if (most := field.max_length) and lengths.max(initial=0) > most:
            lists = [each[-most:] if len(each) > most else each for each in lists]
            lengths = lengths.clip(max=most)
        # Padded lists get two columns at least, as export would take a size of 1 for a constant.
        longest = lengths.max(initial=1 if field.padding_idx is None else 2)
        if field.padding_idx is None and (lengths != longest).any():
            raise ValueError("its lists differ in length, and the field has no padding_idx")
        ids = self.ids(columns.items_of(lists))
        if self.value_at_padding:
            ids[ids == self.padding] = VALUE_AT_PADDING
        padded = np.full((len(lengths), longest), self.padding, np.int64)
        padded[np.arange(longest) < lengths[:, None]] = ids
        return padded


def vectors_of(cells: Cells, dim: int, dtype: Any) -> np.ndarray:
    """A new array of `[B, dim]`, with zeros for missing vectors and numbers."""
    lists = columns.lists_of(cells)
    lengths = columns.lengths_of(lists)
    if len(others := lengths[(lengths != dim) & (lengths != 0)]):
        raise ValueError(f"each vector must have {dim} numbers; got {others[0]}")
    filled = lists if lengths.all() else [each for each in lists if len(each)]
    with np.errstate(over="ignore"):  # the infinity is refused below
        vectors = np.array(filled, dtype).reshape(-1, dim)
    if not -_FLOAT32_MAX <= vectors.min(initial=0) <= vectors.max(initial=0) <= _FLOAT32_MAX:
        vectors = _finite(vectors, missing=0)
    if len(vectors) == len(lengths):
        return vectors
    (every := np.zeros((len(lengths), dim), dtype))[lengths > 0] = vectors
    return every


def _finite(numbers: np.ndarray, missing: float) -> np.ndarray:
    if (np.abs(numbers) > _FLOAT32_MAX).any():
        raise ValueError("it holds an infinite number, or one too large for float32")
    return np.where(np.isnan(numbers), missing, numbers)


def _needs_float64(field: Numeric) -> bool:
    """Whether a field's input must be float64.

    float32 would blur numbers that lie close together and far from 0, such as times.
    """
    return abs(field.center) > 1000 * field.scale


class Encoder:
    """Encodes frames for some fields. All that does not depend on the frame is worked out once."""

    def __init__(self, layouts: Sequence[Sequence[Field]]) -> None:
        self.fields: dict[str, Field] = {}
        for fields in layouts:
            for field in (unshared(each, fields) for each in fields):
                first = self.fields.setdefault(field.name, field)
                if any(getattr(first, k, 0) != getattr(field, k, 0) for k in ("values", "edges")):
                    raise ValueError(f"two fields named {field.name!r} have different values")
        self.of_ids = {
            name: _Ids(field) if isinstance(field, Categorical) else _Lists(field)
            for name, field in self.fields.items()
            if isinstance(field, Categorical | MultiValued)
        }

    def _of_numbers(self, name: str, cells: Cells, dtype: Any) -> np.ndarray:
        field: Any = self.fields[name]
        if isinstance(field, Numeric):
            numbers = _finite(columns.numbers_of(cells, marks=False), field.center)
            return numbers if _needs_float64(field) else numbers.astype(dtype)
        vectors = vectors_of(cells, field.dim, dtype)
        return vectors.clip(-field.limit, field.limit, vectors) if field.limit else vectors

    def __call__(self, frame: Frame, only: Sequence[str] | None, like: Tensor) -> dict[str, Tensor]:
        """The tensors are on the device of `like`, and float64 if it is, or else float32."""
        if not self.fields:
            raise TypeError("encode needs a model with fields, and this one takes embeddings")
        if others := [name for name in only or () if name not in self.fields]:
            raise not_a_field(others[0], self.fields)
        dtype, tensors = np.float64 if like.dtype == torch.float64 else np.float32, {}
        for name, column in columns.by_name(frame, list(only or self.fields)).items():
            try:
                cells, encode = columns.cells_of(column), self.of_ids.get(name)
                array = encode(cells) if encode else self._of_numbers(name, cells, dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(f"column {name!r}: {error}") from error
            tensors[name] = torch.from_numpy(array)
        return tensors if like.is_cpu else {name: t.to(like.device) for name, t in tensors.items()}


def keyword(name: str) -> str:
    """The keyword under which an exported program takes a field: its name, if that can be an
    argument in generated Python, and otherwise "field_" and the CRC-32 of that name."""
    taken = "self", "torch", "pytree", "fx_pytree"  # the generated code's own
    usable = name.isascii() and name.isidentifier() and not iskeyword(name) and name not in taken
    return name if usable else f"field_{crc32(name.encode())}"


def encoding_rules(fields: Sequence[Field]) -> dict[str, dict[str, Any]]:
    """Describes `encode` as plain data, so that a server without gatekern can make the same inputs.

    A server applies a rule according to its `kind`:

    - "Categorical": look the cell's text up in `ids`, first as it is, and then in Unicode's form
      NFKC without surrounding spaces. Write whole numbers without ".0", and flags as "0" and "1".
      If it is not there and the rule has `edges`, a number's id is `first_bucket` plus the count of
      edges that are at most that number, in float64. A time counts as its seconds since 1970.
      Anything else gets the id `unknown`, or is an error if that is None.
    - "Categorical" with `ids` None: the cell is the id. If the rule is `hashed`, text and integers
      beyond int64 become 2^32 plus the CRC-32 of their UTF-8.
    - "MultiValued": split text at `separator`, keep the last `max_length` items, find each item's
      id as above, and fill the lists to one length with `padding`.
    - "Numeric": pass the number unscaled. An exported model reads NaN as a missing number.
    - "Dense": pass the `dim` numbers, clipped to `[-limit, limit]`, with zeros for missing ones.

    Args:
        fields: a model's `fields`.

    Returns:
        A rule for each field, by name, ready for `json.dump`. Besides the keys above, each rule has
        the `dtype` of the field's input, and the `keyword` under which an exported program takes
        it.

    Example:
        >>> from gatekern.models import encoding_rules, infer_fields
        >>> encoding_rules(infer_fields({"tab": [39, 7, 39, 7]}))["tab"]["ids"]
        {'7': 0, '39': 1}
    """
    encoder, rules = Encoder([fields]), {}
    for name, field in encoder.fields.items():
        rule: dict[str, Any] = {"kind": kind_of(field).__name__, "dtype": "int64"}
        rule["keyword"] = keyword(name)
        if isinstance(field, Numeric):
            rule["dtype"] = "float64" if _needs_float64(field) else "float32"
        elif isinstance(field, Dense):
            rule |= {"dtype": "float32", "dim": field.dim, "limit": field.limit}
        else:
            texts, places = Vocabulary.checked(field.values or ()).spellings()
            ids = None if field.values is None else dict(zip(texts, places.tolist(), strict=True))
            unknown = None if field.unknown == "raise" else field.num_values
            rule |= {"ids": ids, "unknown": unknown, "hashed": field.unknown == "hash"}
        if isinstance(field, Categorical) and field.edges is not None:
            rule |= {"edges": list(field.edges), "first_bucket": len(field.values or ())}
        if isinstance(lists := encoder.of_ids.get(name), _Lists):
            if lists.value_at_padding:
                ids = rule["ids"].items()
                rule["ids"] = {k: VALUE_AT_PADDING if i == lists.padding else i for k, i in ids}
            rule |= {key: getattr(field, key) for key in ("max_length", "separator")}
            rule["padding"] = lists.padding
        rules[name] = rule
    return rules
