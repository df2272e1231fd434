"""From a log's columns to fields.

Each column is summed up in a `_Tally`, one frame at a time, and its field is chosen from that. The
hard case is whole numbers, which may be ids or amounts, and no label is at hand to tell. So they
get both: a row for each frequent value, and one for each quantile bucket.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from itertools import islice
from typing import Any

import numpy as np

from ..runtime.checks import check_positive
from . import columns
from .columns import Cells, Frame
from .encoding import vectors_of
from .kinds import UNKNOWN_RATE, Categorical, Dense, Field, MultiValued, Numeric, kind_of
from .values import Vocabulary, amount, canonical, number_in, tidy

FEW = 32  # so many distinct whole numbers learn well enough as categories, with no buckets
AMOUNT_COUNT = 50  # in an evident amount, a rarer value's own row would only learn noise
LEAST_MAX_LENGTH = 64
_SKETCH = 1 << 16  # the most distinct fractions or times of a column that are kept
_ID_NAME = re.compile(r"(^|[\W_])(?i:ids?)$|[a-z]I[dD]s?$")  # "id", "user_id" or "itemId"
_AMOUNT_NAME = re.compile(  # "price_cents", "duration_ms" or "viewCount"
    r"((^|[\W_])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:price|cents|cost|amount|count|age|days|duration|seconds|ms|time|timestamp)(?![a-z])"
)
_DATE_AND_TIME = re.compile(r"\s*[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]")
_ZERO_PADDED = re.compile(r"0[0-9]+")
_COMMA_LIST = re.compile(r"[0-9]+(,[0-9]+)*")
_FORMATTED = re.compile(r"[-+]?[$€£¥]? ?(\d{1,3}([,.' ]\d{3})+|\d+)([.,]\d+)? ?[$€£¥%]?")
Notes = list[str]  # warnings for the caller of `infer_fields`


def _merged(*parts: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Numbers and their counts, as distinct finite numbers in ascending order and their counts."""
    numbers, counts = (np.concatenate(each) for each in zip(*parts, strict=True))
    finite = np.isfinite(numbers)
    found, codes = np.unique(numbers[finite], return_inverse=True)
    return found, np.bincount(codes, counts[finite], len(found))


def _at_quantiles(counts: np.ndarray, parts: int) -> np.ndarray:
    """The places at which the running count reaches each of `parts` equal shares of the total."""
    running = counts.cumsum()
    return np.unique(running.searchsorted(running[-1] * (np.arange(1, parts + 1) / parts)))


def _edges(numbers: np.ndarray, counts: np.ndarray) -> tuple[float, ...]:
    """16 to 64 buckets of about equal counts. A number that fills a share has a bucket to itself.

    An edge lies halfway between two numbers, so rounding to float32 moves neither of them across.
    """
    if not len(numbers):
        return ()
    parts = int(np.clip(counts.sum() // 256, 16, 64))
    heavy = (counts * parts >= counts.sum()).nonzero()[0]
    last = np.unique(np.concatenate([_at_quantiles(counts, parts), heavy - 1]))
    last = np.arange(len(numbers)) if len(numbers) <= parts else last  # of each bucket
    last = last[(last >= 0) & (last < len(numbers) - 1)]
    below, above = numbers[last], numbers[last + 1]
    apart = above / 2 - below / 2 > 1e-13 * np.abs(above)  # 0.1 + 0.2 and 0.3 are one number
    return tuple((below / 2 + above / 2)[apart].tolist())


def _is_amount(numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Whether whole numbers are spread as only an amount is: along a smooth hump or slope.

    Ids are handed out in one of three ways. If their order says nothing of their popularity, the
    counts of neighbours differ by more than chance. If they are equally popular, the counts are
    level. If they are ranks, the counts fall steeply from the first.
    """
    gaps = np.diff(numbers)
    adjacent = gaps == gaps.min()
    # Each count beside its right neighbour's, and those with no left neighbour beside a 0.
    alone = counts[1:][~adjacent]
    a = np.concatenate([counts[:-1], alone])
    b = np.concatenate([counts[1:] * adjacent, 0 * alone])
    # By chance alone (a - b)² / (a + b) averages 1. It is capped, or one spike would decide.
    scatter = ((a - b) ** 2 / (a + b)).clip(max=10)[a + b > 1]
    if len(scatter) and not 0.6 < scatter.mean() < 1.25:  # ids sorted by count differ by less
        return False
    is_time = any(1.2e9 * u < numbers[0] < numbers[-1] < 2.2e9 * u for u in (1, 1e3, 1e6, 1e9))
    if is_time and counts.mean() < 2:
        return True  # Unix times, which are level, and repeat only by chance
    # The repeats in each tenth of the distinct numbers, but for spikes such as a guest's id.
    repeats = [
        part.sum() for part in np.array_split(counts.clip(max=np.quantile(counts, 0.95)) - 1, 10)
    ]
    level = max(repeats) < 4 * min(repeats) + 30
    ranked = counts[1:4].mean() > 2 * counts[20:FEW].mean() and counts[:4].max() == counts.max()
    return not (level or ranked)


class _Tally:
    """What the frames hold in one column. Its size follows the distinct values, and not the rows.

    `kind` is a field's class, `float` for amounts, or None while the cells are to decide.
    """

    def __init__(self, kind: Any, separator: str | None) -> None:
        self.kind, self.separator, self.rows = kind, separator, 0
        self.cells: Counter[Any] = Counter()  # as they came
        self.items: Counter[Any] = Counter()  # of lists
        self.lengths: Counter[int] = Counter()
        self.sketch = np.zeros(0), np.zeros(0)  # fractions or times, and their counts
        self.moments: list[tuple[int, float, float]] = []  # count, mean and variance, by frame
        self.rounded: set[float] = set()
        self.dim, self.limit = 0, 0.0  # of vectors

    def add(self, column: Any) -> None:
        cells = columns.cells_of(column)
        self.rows += len(cells)
        first = next((c for c in cells if columns.is_list(c) or canonical(c) is not None), None)
        if first is None:
            return
        if self.kind in (None, MultiValued, Dense) and columns.is_list(first):
            return self._add_lists(cells)
        if self.kind is Dense:
            raise ValueError(f"each cell must be a list; got {first!r}")
        if isinstance(cells, list) and set(map(type, cells)) <= {float, type(None)}:
            cells = np.array(cells, np.float64)
        if self.kind is None:
            self.kind = _evident_kind(column, cells, first)
        if self.kind in (float, Numeric):
            return self._add_numbers(columns.numbers_of(cells, marks=self.kind is float))
        self.cells.update(self._counted(cells))
        self._split_cells()

    def _counted(self, cells: Cells) -> Mapping[Any, int]:
        found, codes = columns.distinct(cells)
        self.rounded.update(columns.rounded_ids(cells, found))
        return dict(zip(found, np.bincount(codes).tolist(), strict=True))

    def _add_numbers(self, numbers: np.ndarray) -> None:
        if len(numbers := np.sort(numbers[np.isfinite(numbers)])) and self.kind is Numeric:
            self.moments.append((len(numbers), numbers.mean(), numbers.var()))
        found, counts = self.sketch = _merged(self.sketch, (numbers, np.ones(len(numbers))))
        if len(found) > _SKETCH:  # the last of each run of numbers stands for the run
            last = _at_quantiles(counts, _SKETCH // 2)
            self.sketch = found[last], np.diff(counts.cumsum()[last], prepend=0)

    def _add_lists(self, cells: Cells) -> None:
        lists = columns.lists_of(cells, self.separator)
        lengths = columns.lengths_of(lists)
        if self.kind is None and lengths.any():
            one_length = len(set(lengths.tolist()) - {0}) == 1
            self.kind = Dense if one_length and any(map(_has_fractions, lists)) else MultiValued
        if self.kind is Dense and lengths.any():
            self.dim = self.dim or int(lengths.max())
            vectors = vectors_of(cells, self.dim, np.float32)
            self.limit = max(self.limit, float(vectors.max()), -float(vectors.min()))
        else:
            self.items.update(self._counted(columns.items_of(lists)))
            self.lengths.update(lengths.tolist())

    def _split_cells(self) -> None:
        """Once text turns out to hold lists, such as "a|b", it is counted by item."""
        if self.kind in (None, MultiValued) and not self.separator:
            # Only the first so many, or each frame would cost as much as all before it.
            self.separator = _separator(islice(self.cells, 10_000), self.kind is MultiValued)
        if self.separator:
            self.kind, cells = MultiValued, list(self.cells)
            for cell, items in zip(cells, columns.lists_of(cells, self.separator), strict=True):
                self.lengths[len(items)] += self.cells[cell]
                for item in items:
                    self.items[item] += self.cells[cell]
            self.cells.clear()

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct numbers, in ascending order, and their counts."""
        counts = np.array(list(self.cells.values()), np.float64)
        return _merged(self.sketch, (columns.numbers_of(list(self.cells)), counts))


def _has_fractions(cells: Any) -> bool:
    numbers = np.asarray(cells)
    if numbers.dtype == object:  # with a None among them
        numbers = np.asarray([cell for cell in cells if isinstance(cell, float)])
    return numbers.dtype.kind == "f" and bool((np.floor(numbers) < numbers).any())


def _evident_kind(column: Any, cells: Cells, first: object) -> type | None:
    """The kind that a column's type shows, with no need to count its values."""
    if columns.is_category(column):
        return Categorical
    if isinstance(first, date | np.datetime64 | np.timedelta64):
        return float
    if isinstance(first, str) and _DATE_AND_TIME.match(first) and amount(first) is not None:
        return float
    return float if isinstance(cells, np.ndarray) and _has_fractions(cells) else None


def _separator(cells: Iterable[Any], are_lists: bool) -> str | None:
    """The mark at which a column's texts are lists, or None.

    It is a bar if a tenth of the distinct texts have one, or a comma if no number has such commas,
    as in "4,17,23".
    """
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    bars, commas = (sum(mark in text for text in texts) for mark in "|,")
    if are_lists:
        return "," if commas > bars else "|"
    if bars and 10 * bars >= len(texts):
        return "|"
    if commas and all(map(_COMMA_LIST.fullmatch, texts)):
        return None if all(map(_FORMATTED.fullmatch, texts)) else ","
    return None


def _kind_of_cells(name: str, tally: _Tally, min_count: int, notes: Notes) -> type:
    """`Categorical`, `float` for amounts, or `int` for whole numbers that may be ids too."""
    names = sum(isinstance(cell, str) and cell[:1].isalpha() for cell in islice(tally.cells, 1000))
    if _ID_NAME.search(name) or names > 500:  # with no need to read a million of them as numbers
        return Categorical
    values = set(map(tidy, tally.cells)) - {None}
    texts = sorted(value for value in values if isinstance(value, str))
    if any(map(_ZERO_PADDED.fullmatch, texts)):
        return Categorical
    amounts = {value: amount(value) for value in values}
    odd = [text for text in texts if amounts[text] is None]  # with digits, but no number
    numbers = [number for number in amounts.values() if number is not None and number == number]
    words = len(values) - len(odd) - len(numbers)
    fractions = any(number % 1 > 0 for number in numbers)
    advice = f"Clean the column, or pass kinds={{{name!r}: Categorical}} or MultiValued"
    if odd and (all(map(_FORMATTED.fullmatch, odd)) or (fractions and len(numbers) > 9 * len(odd))):
        # "39,68" may be two tags, and "5%" one of a few categories.
        if len(values) > FEW and (fractions or not all(map(_COMMA_LIST.fullmatch, odd))):
            raise ValueError(f"{columns.unreadable(odd[0])}. {advice}")
        notes.append(f"it is taken as categories, as {columns.unreadable(odd[0])}. {advice}")
    if odd or words >= len(numbers):
        return Categorical
    if fractions:
        if len(set(numbers)) == len(numbers):
            return float
        if len(values) > FEW:  # "1.1" and "1.10" are two versions
            by_amount = Counter(numbers)
            cell = next(text for text in texts if by_amount[amounts[text]] > 1)  # type: ignore[index]
            notes.append(f"it is taken as categories, as {cell!r} has another spelling. {advice}")
        return Categorical
    # Several words make it a column of names, and a few numbers that repeat are categories.
    if words > 3 or (len(numbers) <= FEW and max(tally.cells.values()) >= min_count):
        return Categorical
    times = any(number_in(text) is None and amounts[text] == amounts[text] for text in texts)
    return float if times else int


def _unknown_rate(known: float, total: int) -> float:
    """What tops up the share of cells that read the unknown row anyway, to `UNKNOWN_RATE`."""
    return max(0.0, UNKNOWN_RATE - (1 - known / max(total, 1)))


def _new_values(cells: Counter[Any], known: Vocabulary, min_count: int) -> dict[Any, int]:
    """The frequent values that `known` lacks, in order, with their counts."""
    counts: Counter[Any] = Counter()
    for cell, count in cells.items():
        if (value := tidy(cell)) is None:
            continue
        # "007" finds 7 only while all values are numbers, so it needs an entry of its own.
        padded = isinstance(value, str) and not known.texts
        if padded or not known or known.find(cell) < 0:
            counts[value] += count
    frequent = [value for value, count in counts.items() if count >= min_count]
    return {v: counts[v] for v in sorted(frequent, key=lambda v: (isinstance(v, str), v))}


def _with_values(field: Any, new: bool, tally: _Tally, min_count: int, notes: Notes) -> Field:
    """A field of ids, with the tally's frequent values after those that it has."""
    if tally.rounded:
        raise columns.ambiguous(min(tally.rounded))
    known, cells = Vocabulary.checked(field.values), tally.cells + tally.items
    counts = _new_values(cells, known, 1 if field.unknown == "raise" else min_count)
    if not new:
        fraction = next((v for v in map(tidy, cells) if isinstance(v, float)), None)
        if fraction is not None and set(map(type, known)) == {int}:
            notes.append(
                f"it now holds {fraction!r}, and its known field has no buckets. If it is an "
                f"amount, pass kinds={{{field.name!r}: float}}"
            )
        padding = getattr(field, "padding_idx", None) or 0
        at = padding if padding < 0 else len(known)  # a negative one counts from the end
        values = Vocabulary((*known[:at], *counts, *known[at:]))
        return replace(field, num_values=len(values), values=values)
    if not counts:
        notes.append(
            f"no value comes {min_count} times, so the model cannot learn from it. Leave the "
            "column out, or lower min_count"
        )
    padded = isinstance(field, MultiValued) or not counts
    values = Vocabulary((None, *counts) if padded else counts)
    total = cells.total() if tally.items else tally.rows
    rate = _unknown_rate(sum(counts.values()), total)
    return replace(field, num_values=len(values), values=values, unknown_rate=rate)


def _with_buckets(name: str, known: Any, tally: _Tally, min_count: int) -> Categorical:
    """A field of quantile buckets, in which frequent whole numbers also have rows of their own."""
    numbers, counts = tally.numbers()
    own: Counter[int] = Counter()
    if tally.kind is int:
        if len(tally.rounded) > 1:  # one alone is a stand-in for "missing", such as 2^31 - 1
            raise columns.ambiguous(min(tally.rounded))
        for cell, count in tally.cells.items():
            value = tidy(cell)
            value = canonical(number_in(value)) if isinstance(value, str) else value
            if isinstance(value, int) and cell not in tally.rounded:
                own[value] += count
        if len(numbers) > FEW and (_AMOUNT_NAME.search(name) or _is_amount(numbers, counts)):
            min_count = max(min_count, AMOUNT_COUNT)
    values = {value for value, count in own.items() if count >= min_count}
    if known is None:
        with_a_row = sum(own[value] for value in values) if values else counts.sum()
        edges, rate = _edges(numbers, counts), _unknown_rate(float(with_a_row), tally.rows)
        known = Categorical(name, len(edges) + 1, unknown="row", unknown_rate=rate, edges=edges)
    grown = Vocabulary(sorted(values.union(known.values)))
    return replace(known, num_values=len(grown) + len(known.edges) + 1, values=grown)


def _numeric(name: str, tally: _Tally) -> Numeric:
    if not tally.moments:
        return Numeric(name)
    counts, means, variances = np.array(tally.moments).T
    mean = float(np.average(means, weights=counts))
    spread = math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
    if not math.isfinite(spread):
        raise ValueError("it holds a number that is too large for float32")
    # A column that is constant but for rounding has no scale.
    return Numeric(name, center=mean, scale=spread if spread > 1e-12 * abs(mean) else 1.0)


def _max_length(lengths: Counter[int]) -> int:
    """The `max_length` for lists with these counts by length.

    It holds 99% of them whole, so that a few long ones do not pad all of the others.
    """
    sizes = np.array(sorted(lengths) or [0])
    running = np.cumsum([lengths[size] for size in sizes.tolist()])
    return max(LEAST_MAX_LENGTH, int(sizes[running.searchsorted(0.99 * running[-1])]))


def _field(name: str, known: Any, tally: _Tally, min_count: int, notes: Notes) -> Field:
    """The known field, grown by what the tally holds, or else a new one."""
    if known is not None:
        if getattr(known, "edges", None) is not None:
            return _with_buckets(name, known, tally, min_count)
        if getattr(known, "values", None) is None:
            return known
        return _with_values(known, False, tally, min_count, notes)
    kind = tally.kind = tally.kind or _kind_of_cells(name, tally, min_count, notes)
    if kind in (int, float):
        return _with_buckets(name, None, tally, min_count)
    if kind is Numeric:
        return _numeric(name, tally)
    if kind is Dense:
        return Dense(name, tally.dim, limit=tally.limit or None)
    field = kind(name, 1, unknown="row", values=[None])
    if kind is MultiValued:
        field = replace(field, max_length=_max_length(tally.lengths), separator=tally.separator)
    return _with_values(field, True, tally, min_count, notes)


def _kind_of_known(field: Field) -> type:
    """A field's kind as `_Tally` has it: with buckets, `int` if it has values too, or `float`."""
    if getattr(field, "edges", None) is not None:
        return int if field.values else float  # type: ignore[union-attr]
    return kind_of(field)


@contextmanager
def _naming(column: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"column {column!r}: {error}") from error


def infer_fields(
    frame: Frame | Iterable[Frame],
    *,
    min_count: int = 2,
    known: Sequence[Field] = (),
    kinds: Mapping[str, type | Field] = {},
    shares: Mapping[str, str] = {},
) -> list[Field]:
    """Chooses a field for each column of a training log. Leave the labels out of the frame.

    - Text, flags and `category` columns become `Categorical`, with a row for each value. So do
      whole numbers if at most 32 are distinct, or if the column has a name like `user_id`.
    - Fractions and times become `Categorical`, with a row for each of up to 64 quantile buckets.
      They need no scaling.
    - Other whole numbers may be ids or amounts, so they get buckets, and each frequent value also
      gets a row of its own. If the column is evidently an amount, by a name like `price` or by its
      smooth distribution, a value needs 50 cells for that.
    - Lists, and tags such as "news|sport" or "4,17,23", become `MultiValued`. Its `max_length` is
      64, or more if that is needed to hold 99% of the lists whole.
    - Vectors of one length with fractions become `Dense`, limited to the log's largest magnitude.

    Args:
        frame: a pandas or polars DataFrame, an Arrow table, or a mapping from names to arrays or
            lists. For a log that does not fit in memory, pass an iterable of frames, which is read
            once.
        min_count: how often a value must occur to get a row of its own. Rarer values read the
            field's unknown row, as do missing and new ones.
        known: earlier fields to extend, such as yesterday's `model.fields`. Each keeps its kind,
            settings, buckets and values, and gains the new values, so `warm_start` loses nothing.
        kinds: overrules the choice for the columns that it names. Give a field's class, `float` for
            buckets alone, or a whole field, as in `{"shop": Categorical, "cents": float}`. A known
            field that is given another kind is inferred afresh.
        shares: maps a column to the column whose rows it reads, as in `{"history": "item"}`. The
            values of both are counted together.

    Returns:
        The known fields in their order, and then the new fields sorted by name.

    Raises:
        ValueError: a cell is ambiguous, such as "1,200.50" among numbers or a float that is too
            large to be one id. The message names the column and the cell. A column with at most
            32 distinct texts becomes categories instead, with a warning.

    Example:
        >>> from gatekern.models import infer_fields
        >>> log = {"city": ["Oslo", "Lima", "Oslo"], "price": [1.5, 4.5, None]}
        >>> city, price = infer_fields(log)
        >>> city.values, price.edges
        (('Oslo',), (3.0,))
        >>> infer_fields({"city": ["Bern", "Bern"]}, known=[city])[0].values
        ('Oslo', 'Bern')
    """
    check_positive(min_count=min_count)
    fields: dict[str, Any] = {field.name: field for field in known}
    order, given = list(fields), {}
    for name, kind in kinds.items():
        if isinstance(kind, Field) and kind.name == name:
            fields[name] = given[name] = kind
        elif kind not in (Categorical, MultiValued, Numeric, Dense, float):
            raise ValueError(
                f"column {name!r}: its kind must be a field of that name, a field's class or "
                f"float; got {kind!r}"
            )
        elif name in fields and _kind_of_known(fields[name]) is not kind:
            del fields[name]
    owners = {name: f.shares for name, f in fields.items() if getattr(f, "shares", None)}
    owners.update(shares)

    def start(name: str) -> _Tally:
        field = fields.get(name)
        kind = _kind_of_known(field) if field else kinds.get(name)
        kind = kind or (Categorical if name in owners.values() else None)
        return _Tally(kind, getattr(field, "separator", None))

    tallies: dict[str, _Tally] = {}
    several = isinstance(frame, Iterable) and not (
        columns.is_frame(frame) or isinstance(frame, str)
    )
    for part in frame if several else [frame]:
        for name, column in columns.by_name(part).items():
            tally = tallies[name] = tallies.get(name) or start(name)
            # A field with no values has nothing to learn, unless it adds to its owner's.
            fixed = name in given or (
                name in fields and getattr(fields[name], "values", None) is None
            )
            if name in owners or not fixed:
                with _naming(name):
                    tally.add(column)
    for argument, names in (("kinds", kinds), ("shares", [*shares, *shares.values()])):
        if others := [name for name in names if name not in tallies and name not in order]:
            raise ValueError(f"{argument} names {others[0]!r}, which is not a column")
    for name, owner in owners.items():
        if name in tallies and owner in tallies:
            tallies[owner].cells.update(tallies[name].cells + tallies[name].items)
            tallies[owner].rows += tallies[name].cells.total() + tallies[name].items.total()
    for name in sorted(tallies.keys() - given.keys() - owners.keys()):
        notes: Notes = []
        with _naming(name):
            fields[name] = _field(name, fields.get(name), tallies[name], min_count, notes)
        for note in notes:
            warnings.warn(f"gatekern: column {name!r}: {note}", stacklevel=2)
    for name, owner in owners.items():
        with _naming(name):
            fields[name] = _sharing(name, fields.get(name), tallies.get(name), fields.get(owner))
    return [fields[name] for name in [*order, *sorted(fields.keys() - {*order})] if name in fields]


def _sharing(name: str, known: Any, tally: Any, owner: Any) -> Field:
    """The field that reads the rows of `owner`, however many those are now."""
    if not isinstance(owner, Categorical | MultiValued):
        raise ValueError("the field whose rows it shares must be a field of ids")
    field = known or Categorical(name, 1, unknown="row")
    if known is None and tally.kind is MultiValued:
        most = _max_length(tally.lengths)
        field = MultiValued(name, 1, unknown="row", max_length=most, separator=tally.separator)
    return replace(field, num_values=owner.num_values, shares=owner.name, values=None)
