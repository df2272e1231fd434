"""When two raw cells are the same value, and the vocabulary that finds a value's id.

The same column comes as integers from one reader and as strings or floats from another, so a value
is compared by its text: 42, 42.0 and "42" are all "42". These rules serve `infer_fields`, `encode`
and `warm_start` alike.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

Value = str | int | float | None  # None is a missing value
_WORDS: dict[str, Value] = {"": None, "nan": None, "<NA>": None}
_WORDS |= {
    spell(str(flag)): int(flag) for flag in (False, True) for spell in (str, str.lower, str.upper)
}
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,30})(\.0)?")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_ISO_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T].+)?")
_DIGIT = re.compile(r"\d")


def number_in(text: str) -> int | float | None:
    """What a reader of numbers would make of a text such as "007" or "1.50"."""
    if len(text) > 300 or not _NUMBER.fullmatch(text):  # a longer one may not fit a float
        return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def canonical(cell: object) -> Value:
    """The form in which a field keeps a value: 42.0 and "42" are 42, and a date is its text."""
    if isinstance(cell, str):
        if whole := _WHOLE.fullmatch(cell):
            return int(whole[1])
        if "." in cell and (number := number_in(cell)) is not None and repr(number) == cell:
            return number
        return _WORDS.get(cell, str.__str__(cell))
    if cell is None or type(cell) is int:
        return cell
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return canonical(cell.astype(f"{cell.dtype.kind}8[us]").item())
    if isinstance(cell, Integral | np.bool_):
        return int(cell)
    if isinstance(cell, Real):
        real = float(cell)
        return None if math.isnan(real) else int(real) if real.is_integer() else real
    if isinstance(cell, Decimal):
        return int(cell) if cell.is_finite() and cell == int(cell) else canonical(float(cell))
    if isinstance(cell, bytes):
        return canonical(cell.decode())
    if (name := type(cell).__name__) in ("NAType", "NaTType", "Interval", "UUID"):
        return str(cell) if name in ("Interval", "UUID") else None  # with no import of pandas
    if isinstance(cell, datetime):
        utc = cell.astimezone(UTC).replace(tzinfo=None) if cell.tzinfo else cell
        return str(utc).removesuffix(" 00:00:00")
    if isinstance(cell, date | time):
        return str(cell)
    if isinstance(cell, timedelta):
        return canonical(cell.total_seconds())
    if getattr(cell, "shape", None) == ():  # a tensor or an array of one number
        return canonical(cell.item())  # type: ignore[attr-defined]
    raise TypeError(f"a value must be a string, a number or a time; got {cell!r}")


def tidy(cell: object) -> Value:
    """The canonical form, in Unicode's normal form KC and with no surrounding spaces."""
    value = canonical(cell)
    if isinstance(value, str) and (text := unicodedata.normalize("NFKC", value).strip()) != value:
        return canonical(text)
    return value


def amount(cell: object) -> float | None:
    """The number that a cell stands for, or None if it has digits but is no number, as "1,200".

    A time is its seconds since 1970, in UTC unless it has a zone. Text with no digit, such as "?"
    or "NULL", is a missing number, NaN.
    """
    if not isinstance(value := tidy(cell), str):
        return math.nan if value is None else float(value)
    if (number := number_in(value)) is not None:
        return float(number)
    try:
        if _ISO_TIME.fullmatch(value):
            moment = datetime.fromisoformat(value)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:  # such as the 30th of February
        return None
    return None if _DIGIT.search(value) else math.nan


class _SmallIndex(dict[Any, int]):
    def get_all(self, keys: Sequence[Any]) -> np.ndarray:
        """The id of each key, or -1."""
        return np.fromiter(map(self.get, keys, repeat(-1)), np.int64, len(keys))


def _hash(key: Any) -> int:
    """A key's 64-bit hash, taken over UTF-8 for text.

    Python's own hashes a string's bytes in memory, which are the same for "ab" and for the one
    character U+6261.
    """
    return hash(key.encode(errors="surrogatepass") if isinstance(key, str) else key)


def _hashes(keys: Sequence[Any]) -> np.ndarray:
    try:
        is_ascii = "".join(keys).isascii()  # and then `hash` is `_hash`, only quicker
    except TypeError:
        is_ascii = False
    return np.fromiter(map(hash if is_ascii else _hash, keys), np.int64, len(keys))


class _LargeIndex:
    """A hash table from text to id, in two arrays, for a vocabulary that outgrows the CPU's cache.

    A dict of a million strings takes a second to build, and waits for memory four times in a row
    for each key. Here NumPy reads all of a column's slots at once, so those waits overlap. A text
    is known by its 64-bit hash alone: among a million, a new one is mistaken once in 10^13 lookups.
    """

    def __init__(self, texts: Iterable[str], ids: np.ndarray) -> None:
        hashes = _hashes(list(texts))
        order, bits = hashes.argsort(), len(ids).bit_length() + 1  # at most half of the slots fill
        self.shift, self.middle = 64 - bits, 1 << (bits - 1)
        # A hash belongs in the slot of its top bits, or else in the first free one after that.
        home, rank = (hashes[order] >> self.shift) + self.middle, np.arange(len(ids))
        slots = np.maximum.accumulate(home - rank) + rank
        self.reach = int((slots - home).max()) + 1
        self.hashes = np.full((1 << bits) + self.reach, -1, np.int64)  # no hash is ever -1
        self.ids = np.zeros(len(self.hashes), np.int32)
        self.hashes[slots], self.ids[slots] = hashes[order], ids[order]
        self.windows = np.lib.stride_tricks.sliding_window_view(self.hashes, self.reach)

    def get(self, key: Any, default: int) -> int:
        home = ((hashed := _hash(key)) >> self.shift) + self.middle
        window = self.windows[home].tolist()
        return int(self.ids[home + window.index(hashed)]) if hashed in window else default

    def get_all(self, keys: Sequence[Any]) -> np.ndarray:
        """The id of each key, or -1."""
        hashes = _hashes(keys)
        slots = (hashes >> self.shift) + self.middle
        (later,) = (self.hashes.take(slots) < hashes).nonzero()  # a smaller hash took the slot
        slots[later] += (self.windows[slots[later]] == hashes[later, None]).argmax(1)
        return np.where(self.hashes.take(slots) == hashes, self.ids.take(slots), np.int64(-1))


class Vocabulary(tuple[Value, ...]):
    """A field's canonical values, in the order of their ids, and the index that finds them.

    Fields and copies of a model share one vocabulary, so its index is built once.
    """

    @classmethod
    def checked(cls, values: Iterable[object]) -> Self:
        """A vocabulary of the values that a user gave, which may not repeat."""
        if isinstance(values, cls):
            return values
        found = cls(map(canonical, values))
        if len(set(found) - {None}) != len(found) - found.count(None):
            twice = Counter(value for value in found if value is not None).most_common(1)[0][0]
            raise ValueError(f"values has {twice!r} twice")
        return found

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return Vocabulary, (tuple(self),)  # without the index

    @cached_property
    def texts(self) -> list[str]:
        """The values that are not numbers."""
        return [value for value in self if type(value) is str]

    def spellings(self) -> tuple[Iterable[str], np.ndarray]:
        """Each value's text, and their ids. A value such as " a" also has "a", if that is free."""
        ids = np.delete(np.arange(len(self)), [i for i, v in enumerate(self) if v is None])
        texts = map(str, self if len(ids) == len(self) else (v for v in self if v is not None))
        odd = (text for text in self.texts if not text.isascii() or text != text.strip())
        if untidy := {str(v): t for t in odd if (v := tidy(t)) != t and v is not None}:
            exact = dict(zip(texts, ids.tolist(), strict=True))
            exact = {text: exact[given] for text, given in untidy.items()} | exact
            return exact, np.array(list(exact.values()))
        return texts, ids

    @cached_property
    def lookup(self) -> _SmallIndex | _LargeIndex:
        """From `spellings` to ids."""
        texts, ids = self.spellings()
        if len(ids) > 2000:
            return _LargeIndex(texts, ids)
        return _SmallIndex(zip(texts, ids.tolist(), strict=True))

    @cached_property
    def padded_numbers(self) -> dict[Any, list[str]]:
        """The texts that a reader of numbers would change, by the result: `{7: ["007"]}`."""
        found: dict[Any, list[str]] = {}
        for text in filter(_NUMBER.fullmatch, self.texts):
            found.setdefault(number_in(text), []).append(text)
        return found

    def are_plain(self, cells: list[Any]) -> bool:
        """A quick test that `find` would look all of the cells up only as they are, as most ids."""
        try:
            text = "".join(cells)
        except TypeError:
            return False
        if not self.texts:
            return text.isascii() and text.isdigit() and min(cells) >= "1"  # no leading zero
        visible = text.isascii() and text.isprintable() and " " not in text
        return visible and "." not in text and _WORDS.keys().isdisjoint(cells)

    def find(self, cell: object) -> int:
        """The id of a cell's value, or -1. An exact match comes first, and then the tidy form.

        A column may be read as text on one day and as numbers on another, which drops the zeros of
        "007". So the number 7 finds "007", and "007" finds 7 if all of the values are numbers.

        Raises:
            ValueError: if a number could be either of two values, such as "7" and "007".
        """
        if (value := canonical(cell)) is None:
            return -1
        found = self.lookup.get(str(value), -1)
        if isinstance(value, str):
            if found >= 0:
                return found
            if isinstance(value := tidy(value), str) and not self.texts:
                value = canonical(number_in(value))
            return -1 if value is None else self.lookup.get(str(value), -1)
        if isinstance(cell, str) or value not in self.padded_numbers:
            return found
        alike = list(dict.fromkeys(self.padded_numbers[value] + [str(value)] * (found >= 0)))
        if len(alike) > 1:
            raise ValueError(
                f"{cell!r} is ambiguous, as it may be {alike[0]!r} or {alike[1]!r}. Read the "
                "column as strings"
            )
        return self.lookup.get(alike[0], -1)

    def places_of(self, other: "Vocabulary") -> list[int]:
        """The id here of each value of another vocabulary, or -1. The padding finds the padding."""
        places: list[int] = self.lookup.get_all(list(map(str, other))).tolist()
        padding = self.index(None) if None in self else -1
        for i, value in enumerate(other):
            if value is None:
                places[i] = padding
            elif places[i] < 0:
                # If the other has text, it was not read as numbers, and its 7 is not "007".
                padded = not other.texts and self.padded_numbers.get(value)
                places[i] = self.find(padded[0] if padded else str(value))
        return places
