"""The kinds of input field."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ..ops.masked_embedding import padding_row
from ..runtime import checks
from ..runtime.checks import check_positive
from .values import Value, vocabulary

UNKNOWN_RATE = 0.02
FROM_DATA = "values", "center", "scale"  # a model's state holds these, and its config does not
_OPTIONS = {"pooling": ("mean", "sum"), "unknown": ("raise", "row", "hash")}


def _settle(field: "Field") -> None:
    """Makes the settings plain Python values, which a config can hold."""
    for name, value in vars(field).items():
        if name in ("num_values", "dim") and value is not None:
            check_positive(**{name: value})
            object.__setattr__(field, name, operator.index(value))
        elif isinstance(value, str):
            object.__setattr__(field, name, str.__str__(value))
        elif name == "shares" and value is not None:
            raise TypeError(f"shares must be another field's name; got {value!r}")
        if name == "unknown_rate" and not 0 <= value < 1:
            raise ValueError(f"unknown_rate must be in [0, 1); got {value}")
        if name in _OPTIONS:
            checks.option(name, value, _OPTIONS[name])
    if isinstance(field, Categorical | MultiValued) and field.values is not None:
        if field.unknown == "hash" or field.shares is not None:
            raise ValueError(f"field {field.name!r} cannot have values, as it hashes or shares")
        object.__setattr__(field, "values", vocabulary(field.values, field.num_values))


@dataclass(frozen=True)
class Categorical:
    """One id in `[0, num_values)` per sample: `[B]`.

    Args:
        dim: the width of its rows. If that is not the model's, a learned matrix projects them.
        shares: the name of a field of as many values, whose rows this one reads.
        unknown: any other id will "raise", read one extra "row", or "hash" to one of the rows.
        unknown_rate: with "row", the share of ids that training reads as unknown, to train it.
        values: the raw value of each id, for `encode` and `warm_start`.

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
    None every id counts. The later arguments are as in `Categorical`.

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

    def __post_init__(self) -> None:
        _settle(self)
        if self.padding_idx is not None:
            padding_row(self.padding_idx, self.num_values)
            object.__setattr__(self, "padding_idx", operator.index(self.padding_idx))


@dataclass(frozen=True)
class Dense:
    """A ready vector per sample, `[B, dim]`, which a learned matrix projects to the model's width.

    Example:
        >>> gatekern.models.Dense("title", 384).dim
        384
    """

    name: str
    dim: int

    def __post_init__(self) -> None:
        check_positive(dim=self.dim)
        _settle(self)


Field = Categorical | Numeric | MultiValued | Dense
