"""Reads the columns of a mapping, a pandas or polars frame, or an Arrow table, into one form.

pandas is never imported, and narwhals only for a table that is neither a mapping nor from pandas.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from .values import amount, canonical, tidy

Frame = Any  # a table, or a mapping from names to columns or single values
# An array of numbers or times, with two dimensions if its rows are vectors; or else a list.
Cells = np.ndarray | list[Any]
LISTS = list, tuple, set, frozenset, np.ndarray, Tensor
_PLAIN = {str, int, float, bool, type(None)}


def _is_polars_or_arrow(thing: object) -> bool:
    return type(thing).__module__.startswith(("polars.", "pyarrow.", "narwhals."))


def is_frame(thing: object) -> bool:
    """Whether it is one frame, rather than an iterable of them."""
    table = _is_polars_or_arrow(thing) and hasattr(thing, "columns")
    return table or isinstance(
        thing, (Mapping, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    )


def by_name(frame: Frame, wanted: Sequence[str] | None = None) -> dict[str, Any]:
    """The wanted columns, or all, as the frame holds them. A name that is no string becomes one."""
    if not is_frame(frame):
        raise TypeError(
            "a frame must be a mapping, a DataFrame of pandas or polars, or an Arrow table; "
            f"got {type(frame).__name__}"
        )
    if _is_polars_or_arrow(frame):
        names = getattr(frame, "column_names", None) or frame.columns
        pairs = [(name, name) for name in names]
    else:
        pairs = [(str(key), key) for key in frame]
    keys = dict(pairs)
    if missing := [name for name in wanted or () if name not in keys]:
        raise ValueError(f"frame must hold every field; missing: {', '.join(missing)}")
    for name, _ in pairs if len(keys) < len(pairs) else ():
        if name in (wanted or keys) and sum(other == name for other, _ in pairs) > 1:
            raise ValueError(f"frame has more than one column named {name!r}")
    return {name: frame[keys[name]] for name in wanted or keys}


def _series(column: Any) -> Any:
    """A column of polars or Arrow, behind narwhals' one interface."""
    import narwhals

    if type(column).__name__.endswith("Array") and not hasattr(column, "chunks"):
        column = sys.modules["pyarrow"].chunked_array([column])  # as in a record batch
    return narwhals.from_native(column, series_only=True)


def is_category(column: Any) -> bool:
    """Whether the column's type says that it holds categories."""
    if _is_polars_or_arrow(column):
        return type(_series(column).dtype).__name__ in ("Categorical", "Enum")
    return getattr(getattr(column, "dtype", None), "name", None) == "category"


def cells_of(column: Any) -> Cells:
    """A column of any library as a NumPy array or a list.

    A single value is a column of one cell.

    Integers with a missing cell stay a list, as an array would round the long ones to floats.
    """
    if type(column) is list:
        return column
    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        return np.array([column]) if isinstance(column, np.floating) else [column]
    if isinstance(column, Tensor):
        column = (
            column.float() if column.dtype.is_floating_point and column.itemsize < 4 else column
        ).numpy(force=True)
    elif _is_polars_or_arrow(column):
        series = _series(column)
        dtype = getattr(series.dtype, "inner", series.dtype)  # of a list's items
        flat = dtype is series.dtype or dtype == series.dtype
        timed = flat and type(dtype).__name__ in ("Datetime", "Date", "Duration")
        exact = dtype.is_float() or (flat and dtype.is_integer() and not series.null_count())
        column = series.to_numpy() if exact or timed else series.to_list()
    elif type(column).__module__.startswith("pandas"):
        column = sys.modules["pandas"].Series(column)
        dtype = getattr(column.dtype, "categories", column).dtype
        if dtype.kind == "f":
            column = column.to_numpy(getattr(dtype, "numpy_dtype", dtype), na_value=np.nan)
        elif dtype.kind in "mM":
            column = column.to_numpy(f"{dtype.kind}8[us]")  # in UTC, if it has a zone
        elif isinstance(column.dtype, np.dtype):
            column = column.to_numpy()
        else:
            column = column.astype(object).to_numpy()
    if not isinstance(column, np.ndarray):
        return list(column)
    column = np.atleast_1d(column)
    return column if column.dtype.kind in "biufmM" else column.tolist()


def distinct(cells: Cells) -> tuple[list[Any], np.ndarray]:
    """The distinct cells, and each cell's place among them."""
    if isinstance(cells, list):
        places = {cell: i for i, cell in enumerate(dict.fromkeys(cells))}
        return list(places), np.fromiter(map(places.__getitem__, cells), np.int64, len(cells))
    if cells.ndim > 1:
        raise ValueError(f"each cell must be one value; got {cells[:1].tolist()}")
    found, codes = np.unique(cells, return_inverse=True)
    if found.dtype.kind == "f" and found.itemsize < 8:  # as they print, so that 0.1 is 0.1
        return [float(v) if v.is_integer() else float(str(v)) for v in found], codes
    return list(found) if found.dtype.kind in "mM" else found.tolist(), codes


def rounded_ids(cells: Cells, values: Iterable[Any]) -> list[float]:
    """The floats among a column's `values` that are so large that each stands for several ids."""
    narrow = isinstance(cells, np.ndarray) and cells.dtype.kind == "f" and cells.itemsize < 8
    exact = 2 ** (np.finfo(cells.dtype).nmant + 1 if narrow else 53)  # type: ignore[union-attr]
    return [value for value in values if isinstance(value, float) and abs(value) >= exact]


def ambiguous(number: float) -> ValueError:
    return ValueError(
        f"{number!r} is ambiguous, as a float that large stands for several ids. Read the column "
        "as strings or nullable integers"
    )


def unreadable(cell: object) -> str:
    return f"{cell!r} is neither a plain number, such as 1200.50, nor a time, such as 2024-01-31"


def numbers_of(cells: Cells, strict: bool = True, marks: bool = True) -> np.ndarray:
    """Each cell's `amount`, as float64.

    Args:
        strict: whether a cell such as "1,200" raises. Otherwise it is NaN.
        marks: whether text with no digit, such as "?", is NaN. Otherwise it counts as such a cell.
    """
    if isinstance(cells, np.ndarray):
        if cells.ndim > 1:
            raise ValueError(f"each cell must be one number; got {cells[:1].tolist()}")
        if cells.dtype.kind not in "mM":
            return cells.astype(np.float64)
        elapsed = cells - np.datetime64(0, "s") if cells.dtype.kind == "M" else cells
        return elapsed.astype("m8[us]") / np.timedelta64(1, "s")
    if set(map(type, cells)) <= _PLAIN:
        try:
            numbers = np.array(cells, np.float64)
            if not np.isinf(numbers).any():  # the text "inf" has no digit, so it is missing
                return numbers
        except ValueError:
            pass  # some text needs the rules below
    found, codes = distinct(cells)
    amounts = list(map(amount, found))
    for i, cell in enumerate(() if marks else found):
        if isinstance(tidy(cell), str) and amounts[i] != amounts[i]:
            amounts[i] = None
    if strict and None in amounts:
        raise ValueError(unreadable(found[amounts.index(None)]))
    return np.array(amounts, np.float64)[codes]


def is_list(cell: object) -> bool:
    return isinstance(cell, LISTS) and getattr(cell, "ndim", 1) > 0


def lists_of(cells: Cells, separator: str | None = None) -> Sequence[Any]:
    """Each cell as a sequence. A missing cell is empty, and text is split at `separator`."""
    if isinstance(cells, np.ndarray):
        if cells.ndim > 1:
            return cells  # type: ignore[return-value]
        cells = list(cells)

    def listed(cell: Any) -> Any:
        if isinstance(cell, set | frozenset):
            return sorted(cell, key=str)  # the same order in every process
        if is_list(cell):
            return cell
        if separator and isinstance(cell, str) and separator in cell:
            return [part for part in cell.split(separator) if part.strip()]
        if canonical(cell.strip() if isinstance(cell, str) else cell) is None:
            return ()
        if not separator:
            raise ValueError(f"each cell must be a list; got {cell!r}")
        return (cell,)

    return [cell if type(cell) is list else listed(cell) for cell in cells]


def items_of(lists: Sequence[Any]) -> Cells:
    """The items of all the lists, one after another."""
    if isinstance(lists, np.ndarray):
        return lists.reshape(-1)
    filled = [each for each in lists if len(each)]
    if len({getattr(each, "dtype", None) for each in filled}) == 1 and hasattr(filled[0], "dtype"):
        return cells_of(np.concatenate([cells_of(each) for each in filled]))
    return list(chain.from_iterable(e.tolist() if hasattr(e, "tolist") else e for e in filled))


def lengths_of(lists: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, lists), np.int64, len(lists))
