"""A DataFrame's columns, whatever their types. Each function imports pandas, which is optional.

From raw values to the tensors that a model takes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .kinds import Categorical, Dense, Field, MultiValued, Numeric
from .layout import FieldLayout
from .values import Value, canonical, number_in

Frame = Any  # a DataFrame, or a mapping from names to arrays, lists or single values
LISTS = list, tuple, set, frozenset, np.ndarray, Tensor


@contextmanager
def naming(column: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {column!r}: {error}") from error


def by_name(frame: Frame, wanted: Sequence[str] | None = None) -> dict[str, Any]:
    import pandas as pd

    if not isinstance(frame, Mapping | pd.DataFrame):
        raise TypeError(f"frame must be a DataFrame or a mapping; got {type(frame).__name__}")
    keys, found = list(frame), {}
    names = list(map(str, keys))
    if missing := [name for name in wanted or () if name not in names]:
        raise ValueError(f"frame must hold every field; missing: {', '.join(missing)}")
    for name in wanted or names:
        if names.count(name) > 1:
            raise ValueError(f"frame has more than one column named {name!r}")
        column = frame[keys[names.index(name)]]
        column = column.numpy(force=True) if isinstance(column, Tensor) else column
        if not pd.api.types.is_list_like(column):
            column = [column.item() if isinstance(column, np.ndarray) else column]
        found[name] = column
    return found


def series(column: Any) -> Any:
    """A list stays objects, or one missing cell would turn its long integers into floats."""
    import pandas as pd

    if isinstance(column, np.ndarray) and column.ndim > 1:
        column = list(column)
    return pd.Series(column, dtype=None if hasattr(column, "dtype") else object)


def distinct_values(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Each cell's place among the distinct values, or -1 if it is missing; and those values."""
    import pandas as pd

    codes, uniques = pd.factorize(series(column))
    values = uniques.tolist()
    dtype = getattr(uniques.dtype, "categories", uniques).dtype
    if dtype.kind not in "iub":
        exact = 2 ** {2: 11, 4: 24}.get(dtype.itemsize if dtype.kind == "f" else 8, 53)
        if big := [v for v in values if isinstance(v, float) and abs(v) >= exact]:
            raise ValueError(
                f"{big[0]!r} is ambiguous, as a float that large stands for several ids. Read the "
                "column as strings or nullable integers"
            )
    if dtype.kind == "f" and dtype.itemsize < 8:  # as they print, so that 0.1 is 0.1
        values = [
            v if v % 1 == 0 else float(str(np.dtype(f"f{dtype.itemsize}").type(v))) for v in values
        ]
    return codes, values


def flattened(column: Any) -> tuple[list[Any], np.ndarray]:
    """All values of a column of lists, and each list's length. A missing cell is empty."""
    cells = series(column)
    present = cells.notna().to_numpy()
    if others := [c for c in cells[present] if not isinstance(c, LISTS)]:
        raise ValueError(f"each cell must be a list; got {others[0]!r}")
    lists = [c.tolist() if isinstance(c, np.ndarray | Tensor) else c for c in cells[present]]
    lengths = np.zeros(len(cells), np.int64)
    lengths[present] = list(map(len, lists))
    return list(chain.from_iterable(lists)), lengths


def as_numbers(column: Any) -> np.ndarray:
    """NaN where one is missing."""
    import pandas as pd

    if (cells := series(column)).dtype.kind in "mM":
        raise ValueError("it holds times. Derive a column such as the hour or the age in days")
    if cells.dtype.kind not in "fiub":
        codes, uniques = pd.factorize(cells)
        known = [v if (v := canonical(u)) is None else float(v) for u in uniques.tolist()]
        cells = pd.Series(np.array([*known, None], float)[codes])
    numbers = cells.to_numpy(float, na_value=np.nan)
    if (np.abs(numbers) > np.finfo(np.float32).max).any():
        raise ValueError("it holds an infinite number, or one too large for float32")
    return numbers


class Vocabulary:
    """Finds the ids of raw values."""

    def __init__(self, values: Sequence[Value]) -> None:
        import pandas as pd

        self.values = values
        self.ids = np.array([i for i, value in enumerate(values) if value is not None] + [-1])
        self.index = pd.Index([value for value in values if value is not None], dtype=object)

    @cached_property
    def _spelled(self) -> dict[Any, list[str]]:
        """Its strings, by the number that each reads as, or None."""
        found: dict[Any, list[str]] = {}
        for value in self.values:
            if isinstance(value, str):
                found.setdefault(number_in(value), []).append(value)
        return found

    def _key(self, raw: object) -> Value:
        """A reader of numbers drops the zeros of "007", on one day and not on another."""
        value = canonical(raw)
        if isinstance(value, str):
            return value if self._spelled else number_in(value)
        if value is None or isinstance(raw, str) or value not in self._spelled:
            return value
        if len(alike := self._spelled[value] + [str(value)] * (value in self.index)) > 1:
            raise ValueError(
                f"{raw!r} is ambiguous, as it may be {alike[0]!r} or {alike[1]!r}. Read the column "
                "as strings"
            )
        return alike[0]

    def find(self, distinct: list[Any]) -> np.ndarray:
        """-1 for a value that it lacks."""
        import pandas as pd

        keys = pd.Index(list(map(self._key, distinct)), dtype=object)
        return self.ids[self.index.get_indexer(keys)]


_VOCABULARIES: WeakKeyDictionary[FieldLayout, Any] = WeakKeyDictionary()  # out of any pickle


def _vocabularies(layout: FieldLayout) -> list[tuple[Field, Vocabulary | None]]:
    if _VOCABULARIES.get(layout, [None])[0] is not layout.fields:
        each = [(field, layout.values_of(field)) for field in layout.fields]
        _VOCABULARIES[layout] = layout.fields, [(f, v and Vocabulary(v)) for f, v in each]
    return _VOCABULARIES[layout][1]


def _ids(field: Categorical | MultiValued, known: Vocabulary | None, column: Any) -> np.ndarray:
    """Without a vocabulary, the values are the ids."""
    codes, distinct = distinct_values(column)
    if known is not None:
        ids = np.append(known.find(distinct), -1)
        lacking = ids < 0
    else:
        given = [*map(canonical, distinct), None]
        if others := [value for value in given if isinstance(value, str | float)]:
            raise ValueError(f"the field has no values, so it takes ids; got {others[0]!r}")
        ids = np.array([value or 0 for value in given], np.int64)
        lacking = np.array([value is None for value in given])
    if field.unknown == "raise" and (bad := codes[lacking[codes]]).size:
        got = "a missing value" if bad[0] < 0 else repr(distinct[bad[0]])
        raise ValueError(f"it holds {got}, and the field has no unknown row")
    return np.where(lacking, field.num_values, ids)[codes]


def _encoded(field: Field, known: Vocabulary | None, column: Any) -> np.ndarray:
    if isinstance(field, Categorical):
        return _ids(field, known, column)
    if isinstance(field, Numeric):
        return np.nan_to_num(as_numbers(column), nan=field.center)
    values, lengths = flattened(column)
    if isinstance(field, Dense):
        if len(others := lengths[(lengths != field.dim) & (lengths != 0)]):
            raise ValueError(f"each vector must have {field.dim} numbers; got {others[0]}")
        padded, flat = np.zeros((len(lengths), field.dim)), np.nan_to_num(as_numbers(values))
    else:
        if field.padding_idx is None and len(set(lengths) | {lengths.max(initial=1)}) > 1:
            raise ValueError("its lists differ in length, and the field has no padding_idx")
        longest = lengths.max(initial=1 + (field.padding_idx is not None))  # export would fix a 1
        padding = (field.padding_idx or 0) % field.num_values  # rule 1 would read -1 as unknown
        padded = np.full((len(lengths), longest), padding, np.int64)
        flat = _ids(field, known, values)
        if known and field.padding_idx is not None and known.values[field.padding_idx] is not None:
            raise ValueError("its values, or those that it shares, must have None at padding_idx")
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = flat
    return padded


def encode(
    layouts: Sequence[FieldLayout], frame: Frame, only: Sequence[str] | None, like: Tensor
) -> dict[str, Tensor]:
    fields: dict[str, tuple[Field, Vocabulary | None]] = {}
    for field, known in chain.from_iterable(map(_vocabularies, layouts)):
        first = fields.setdefault(field.name, (field, known))[1]
        if first is not known and (first and first.values) != (known and known.values):
            raise ValueError(f"two fields named {field.name!r} have different values")
    if not fields:
        raise TypeError("encode needs a model with fields, and this one takes embeddings")
    if others := [name for name in only or () if name not in fields]:
        raise ValueError(f"{others[0]!r} is not one of the fields: {', '.join(fields)}")
    floats, tensors = torch.promote_types(like.dtype, torch.float32), {}
    for name, column in by_name(frame, list(only or fields)).items():
        with naming(name):
            t = torch.from_numpy(_encoded(*fields[name], column))
        field = fields[name][0]  # float32 would blur numbers that lie close, such as times
        exact = isinstance(field, Numeric) and abs(field.center) > 1000 * field.scale
        tensors[name] = t.to(
            like.device, floats if t.is_floating_point() and not exact else t.dtype
        )
    return tensors
