"""From a DataFrame's columns to fields."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..runtime.checks import check_positive
from .encoding import LISTS, Frame, as_numbers, by_name, distinct_values, flattened, naming, series
from .kinds import UNKNOWN_RATE, Categorical, Dense, Field, MultiValued, Numeric
from .values import Value, canonical


def _kind(column: Any) -> type:
    cells = series(column).dropna()
    if len(cells) and isinstance(cells.iloc[0], LISTS):
        values, lengths = flattened(cells)
        return Dense if len(set(lengths) - {0}) == 1 and _kind(values) is Numeric else MultiValued
    if cells.dtype.kind in "iub":
        return Categorical
    try:
        numbers = as_numbers(cells := cells.drop_duplicates())
    except ValueError:
        return Numeric if cells.dtype.kind in "fmM" else Categorical
    # "1.1" and "1.10" are versions.
    alike = isinstance(next(iter(cells), 0), str) and len(np.unique(numbers)) < len(
        set(map(canonical, cells))
    )
    return Numeric if (numbers % 1 > 0).any() and not alike else Categorical


def _inferred(name: str, kind: type, column: Any, min_count: int) -> Field:
    if kind is Dense:
        return Dense(name, int(flattened(column)[1].max(initial=0)))
    if kind is Numeric:
        numbers = np.sort((numbers := as_numbers(column))[~np.isnan(numbers)])  # for any row order
        if not len(numbers):
            return Numeric(name)
        spread = numbers.std() if numbers[0] < numbers[-1] else 1.0
        return Numeric(name, center=float(numbers.mean()), scale=float(spread))
    if kind not in (Categorical, MultiValued):
        raise TypeError(f"its kind must be a field, or a field's class; got {kind!r}")
    codes, distinct = distinct_values(flattened(column)[0] if kind is MultiValued else column)
    counts: dict[Any, int] = {}
    for value, count in zip(distinct, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[value] = counts.get(value := canonical(value), 0) + count
    common = [v for v, count in counts.items() if count >= min_count and v is not None]
    values: list[Value] = [*sorted(common, key=lambda v: (isinstance(v, str), v))]
    unknown = 1 - sum(counts[value] for value in values) / max(len(codes), 1)
    if not values:
        message = f"no value of {name!r} comes {min_count} times, so the model cannot learn from it"
        warnings.warn(f"gatekern: {message}. If it holds amounts, name it in kinds", stacklevel=3)
    if kind is MultiValued or not values:
        values.insert(0, None)  # for padding
    rate = max(0.0, UNKNOWN_RATE - unknown)
    return kind(name, len(values), values=values, unknown="row", unknown_rate=rate)


def infer_fields(
    frame: Frame, *, min_count: int = 2, kinds: Mapping[str, type | Field] = {}
) -> list[Field]:
    """A field for each column of a DataFrame, in order of name. Leave the labels out.

    Numbers with fractions become `Numeric`, with their mean and spread. Other values become
    `Categorical`, and lists `MultiValued`, or `Dense` if they are vectors of such numbers.

    Args:
        min_count: a rarer value reads the unknown row, as do missing and new ones.
        kinds: overrules columns by name, with a class such as `Numeric`, or with a whole field.

    Example:
        >>> from gatekern.models import Numeric, infer_fields
        >>> frame = {"city": ["Oslo", "Lima", "Oslo"], "age": [20, 40, None]}
        >>> age, city = infer_fields(frame, kinds={"age": Numeric})
        >>> age.center, city.values
        (30.0, ('Oslo',))
    """
    check_positive(min_count=min_count)
    columns, fields = by_name(frame), []
    if others := [name for name in kinds if name not in columns]:
        raise ValueError(f"kinds names {others[0]!r}, which is not a column")
    for name in sorted(columns):
        with naming(name):
            if not isinstance(kind := kinds.get(name) or _kind(columns[name]), Field):
                kind = _inferred(name, kind, columns[name], min_count)
            elif kind.name != name:
                raise ValueError(f"its field is named {kind.name!r}")
            fields.append(kind)
    return fields
