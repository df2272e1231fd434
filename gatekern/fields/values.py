"""One spelling for each raw value, whatever type its column came in."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Integral, Real

Value = str | int | float | None
_WORDS: dict[str, Value] = {"": None, "nan": None, "<NA>": None}
_WORDS |= {
    spell(str(flag)): int(flag) for flag in (False, True) for spell in (str, str.lower, str.upper)
}
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,30})(\.0)?")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def number_in(text: str) -> int | float | None:
    """What a reader of numbers would make of a text such as "007" or "1.50"."""
    if not _NUMBER.fullmatch(text):
        return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def canonical(value: object) -> Value:
    """42, 42.0, "42" and "42.0" are 42. None is a missing value."""
    if isinstance(value, str):
        if whole := _WHOLE.fullmatch(value):
            return int(whole[1])
        if "." in value and (number := number_in(value)) is not None and repr(number) == value:
            return number
        return _WORDS.get(value, str.__str__(value))
    if value is None or type(value) is int:
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, bytes | Decimal) or type(value).__name__ == "Interval":
        text = value.decode() if isinstance(value, bytes) else str(value)
        return canonical(number_in(text) if isinstance(value, Decimal) else text)
    if isinstance(value, Real):
        real = float(value)
        return None if math.isnan(real) else int(real) if real.is_integer() else real
    if hasattr(value, "dtype") and value.dtype == bool:
        return int(bool(value))
    raise TypeError(f"a value must be a string or a number; got {value!r}")


def vocabulary(values: Iterable[object], count: int) -> tuple[Value, ...]:
    found = tuple(map(canonical, values))
    if len(found) != count:
        raise ValueError(f"values must have one entry for each of {count} ids; got {len(found)}")
    if len(set(found) - {None}) != count - found.count(None):
        seen: set[Value] = set()
        for value in found:
            if value is not None and value in seen:
                raise ValueError(f"values has {value!r} twice")
            seen.add(value)
    return found


def matched(known: Sequence[Value], wanted: Sequence[Value], otherwise: int) -> list[int]:
    """Each wanted value's place. One of the lists may have been read as numbers, without the zeros
    of "007"."""
    places = {value: i for i, value in enumerate(known)}
    texts = [[v for v in values if isinstance(v, str)] for values in (known, wanted)]
    for value in texts[0] if not texts[1] else ():
        if (number := number_in(value)) is not None:
            places.setdefault(number, places[value])
    for value in texts[1] if not texts[0] else ():
        if (number := number_in(value)) is not None:
            places[value] = places.get(number, otherwise)
    return [places.get(value, otherwise) for value in wanted]
