"""The kinds of input field."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any

from ..ops.masked_embedding import padding_row
from ..runtime import checks
from ..runtime.checks import check_positive
from .values import Value, Vocabulary

UNKNOWN_RATE = 0.02
# The settings that say what a table's rows mean. A model's state holds these, and not its config.
FROM_DATA = "values", "edges", "center", "scale"
_OPTIONS = {"pooling": ("mean", "sum"), "unknown": ("raise", "row", "hash")}


def _settle(field: "Field") -> None:
    """Checks the settings, and makes them plain Python values, which a config can hold."""
    for name, value in vars(field).items():
        if name in ("num_values", "dim", "max_length") and value is not None:
            check_positive(**{name: value})
            object.__setattr__(field, name, operator.index(value))
        elif isinstance(value, str):
            object.__setattr__(field, name, str.__str__(value))
        elif name in ("shares", "separator") and value is not None:
            raise TypeError(f"{name} must be a string; got {value!r}")
        if name == "unknown_rate" and not 0 <= value < 1:
            raise ValueError(f"unknown_rate must be in [0, 1); got {value}")
        if name in _OPTIONS:
            checks.option(name, value, _OPTIONS[name])
    if isinstance(field, Categorical | MultiValued):
        _settle_values(field)
        if field.padding_idx is not None:
            padding_row(field.padding_idx, field.num_values)
            object.__setattr__(field, "padding_idx", operator.index(field.padding_idx))


def _takes_buckets(field: "Field") -> bool:
    return isinstance(field, Categorical) and field.unknown == "row" and field.padding_idx is None


def _settle_values(field: "Categorical | MultiValued") -> None:
    edges = getattr(field, "edges", None)
    if field.values is None and edges is None:
        return
    if field.unknown == "hash" or field.shares is not None:
        raise ValueError(f"field {field.name!r} cannot have values, as it hashes or shares")
    values = Vocabulary.checked(() if field.values is None else field.values)
    object.__setattr__(field, "values", values)
    buckets = 0
    if edges is not None:
        object.__setattr__(field, "edges", edges := tuple(map(float, edges)))
        if not _takes_buckets(field):
            raise ValueError(
                f'field {field.name!r} has edges, so it needs unknown="row" and no padding_idx'
            )
        if not all(a < b for a, b in pairwise((-math.inf, *edges, math.inf))):
            raise ValueError(f"field {field.name!r} needs finite edges in ascending order")
        if not (set(map(type, values)) <= {int} and list(values) == sorted(values)):  # type: ignore[type-var]
            raise ValueError(
                f"field {field.name!r} has edges, so its values must be sorted integers"
            )
        buckets = len(edges) + 1
    if len(values) + buckets != field.num_values:
        rest = f", less its {buckets} buckets" if buckets else ""
        raise ValueError(
            f"values must have one entry for each of {field.num_values} ids{rest}; "
            f"got {len(values)}"
        )


@dataclass(frozen=True)
class Categorical:
    """One id in `[0, num_values)` per sample: `[B]`.

    Args:
        dim: the width of its rows. If that is not the model's, a learned matrix projects them.
        shares: the name of a field of as many values, whose rows this one reads.
        unknown: any other id will "raise", read one extra "row", or "hash" to one of the rows.
        unknown_rate: with "row", the share of ids that training reads as unknown, to train it.
        padding_idx: an id that reads as zeros, and whose row gets no gradient.
        values: the raw value of each id, for `encode` and `warm_start`.
        edges: for a column of numbers, the bounds between its buckets. The buckets' ids follow
            those of `values`, and a number that is not in `values` has the id
            `len(values) + bisect_right(edges, number)`. If there are both, every id reads the sum
            of its own row and a second one: a value's bucket's, or else the unknown row.

    Example:
        >>> gatekern.models.Categorical("user", 1000).num_values
        1000
    """

    name: str
    num_values: int
    _: KW_ONLY
    dim: int | None = None
    shares: str | None = None
    unknown: str = "raise"
    unknown_rate: float = UNKNOWN_RATE
    values: Sequence[Value] | None = dataclasses.field(default=None, repr=False)
    edges: Sequence[float] | None = dataclasses.field(default=None, repr=False)
    padding_idx: int | None = None

    def __post_init__(self) -> None:
        _settle(self)


@dataclass(frozen=True)
class Numeric:
    """One number per sample, `[B]`. `(number - center) / scale` multiplies a learned vector.

    `dim` is as in `Categorical`.

    Example:
        >>> gatekern.models.Numeric("price").name
        'price'
    """

    name: str
    _: KW_ONLY
    dim: int | None = None
    center: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        _settle(self)
        if not (math.isfinite(self.center) and 0 < self.scale < math.inf):
            raise ValueError(f"field {self.name!r} needs a finite center and a positive scale")


@dataclass(frozen=True)
class MultiValued:
    """Ids padded to `[B, L]`. Their rows are summed or averaged, and no ids give zeros.

    A negative `padding_idx` is padding itself, and so is the id that it names from the end. With
    None every id counts. `dim`, `shares`, `unknown` and `values` are as in `Categorical`.

    Args:
        max_length: `encode` keeps the last so many items of a longer list.
        separator: `encode` splits text at it, as in "news|sport".

    Example:
        >>> gatekern.models.MultiValued("tags", 50, pooling="sum").padding_idx
        0
    """

    name: str
    num_values: int
    _: KW_ONLY
    pooling: str = "mean"
    padding_idx: int | None = 0
    dim: int | None = None
    shares: str | None = None
    unknown: str = "raise"
    unknown_rate: float = UNKNOWN_RATE
    values: Sequence[Value] | None = dataclasses.field(default=None, repr=False)
    max_length: int | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        _settle(self)


@dataclass(frozen=True)
class Dense:
    """A ready vector per sample, `[B, dim]`, which a learned matrix projects to the model's width.

    Args:
        limit: `encode` clips each number to `[-limit, limit]`.

    Example:
        >>> gatekern.models.Dense("title", 384).dim
        384
    """

    name: str
    dim: int
    _: KW_ONLY
    limit: float | None = None

    def __post_init__(self) -> None:
        check_positive(dim=self.dim)
        if self.limit is not None:
            check_positive(limit=self.limit)
            object.__setattr__(self, "limit", float(self.limit))
        _settle(self)


Field = Categorical | Numeric | MultiValued | Dense


def unshared(field: Field, fields: Sequence[Field]) -> Field:
    """The field with rows of its own, and with the raw values of the field whose rows it shared."""
    if isinstance(field, Numeric | Dense) or field.shares is None:
        return field
    owner: Any = next(other for other in fields if other.name == field.shares)
    values, edges = owner.values, getattr(owner, "edges", None)
    if field.unknown == "hash":
        return replace(field, shares=None)
    if edges is not None and isinstance(field, Categorical) and _takes_buckets(field):
        return replace(field, shares=None, values=values, edges=edges)
    if edges is not None:  # it reads the values' own rows, and never a bucket
        values = Vocabulary((*values, *[None] * (len(edges) + 1)))
    return replace(field, shares=None, values=values)
