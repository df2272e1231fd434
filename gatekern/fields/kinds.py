"""The kinds of input field."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, get_args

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
        raise ValueError(
            f'field {field.name!r} cannot have values or edges together with unknown="hash" or '
            "shares. A hashed field needs none, and a sharing field uses those of the other field"
        )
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
    """A field with one id per sample. Its input is `[B]` integers, and its vector is the id's row.

    Args:
        name: the field's key in a batch, and its column in a frame.
        num_values: the number of ids, which run from 0 to `num_values - 1`. With `edges` it must be
            `len(values) + len(edges) + 1`.
        dim: the width of the field's rows, by default the model's `embedding_dim`. Rows of another
            width are projected to the model's by a learned matrix.
        shares: the name of another field, whose rows this one reads. It must have the same
            `num_values`.
        unknown: what an id outside `[0, num_values)` does. "raise" raises an `IndexError`, "row"
            reads one extra row, and "hash" reads one of the field's rows, the same one in every
            process. With "hash", `encode` also takes text and integers of any size.
        unknown_rate: with `unknown="row"`, the share of ids that are randomly read as unknown in
            training, so that the extra row learns.
        values: the raw value of each id, or None for an id that has none. `encode` turns these
            values into ids, and `warm_start` matches rows by them. Without `values` and `edges`,
            `encode` takes the ids themselves.
        edges: for a column of numbers, the ascending bounds between its buckets. It needs
            `unknown="row"`. A number that is not in `values` gets the id
            `len(values) + bisect_right(edges, number)`. If there are `values` too, they must be
            sorted integers, and each id reads the sum of two rows: a value adds its bucket's row,
            and any other id adds the unknown row.
        padding_idx: an id that reads as zeros, and whose row gets no gradient.

    Example:
        >>> from gatekern.models import Categorical, FieldEmbedding
        >>> city = Categorical("city", 2, values=["Lima", "Oslo"], unknown="row")
        >>> price = Categorical("price", 3, edges=[10, 100], unknown="row")
        >>> embed = FieldEmbedding([city, price], 8)
        >>> embed.encode({"city": ["Oslo", "Bern"], "price": [4.5, 25]})  # Bern is unknown
        {'city': tensor([1, 2]), 'price': tensor([0, 1])}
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
    """A field with one number per sample. Its input is `[B]` floats.

    Its vector is `(number - center) / scale` times a learned vector. `encode` turns a missing
    number into `center`, which gives zeros.

    Args:
        name: the field's key in a batch, and its column in a frame.
        dim: the width of the learned vector, by default the model's `embedding_dim`. Another width
            is projected to the model's by a learned matrix.
        center: what is subtracted from each number, such as the column's mean.
        scale: the positive number that then divides it, such as the column's standard deviation.

    Example:
        >>> from gatekern.models import FieldEmbedding, Numeric
        >>> embed = FieldEmbedding([Numeric("age", center=40, scale=15)], 8)
        >>> inputs = embed.encode({"age": [25, None]})
        >>> inputs
        {'age': tensor([25., 40.])}
        >>> embed(inputs).shape
        torch.Size([2, 1, 8])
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
    """A field with a list of ids per sample, such as tags. Its input is `[B, L]` padded ids.

    Its vector is the mean or the sum of the ids' rows. An empty list gives zeros.

    Args:
        name: the field's key in a batch, and its column in a frame.
        num_values: the number of ids, including the padding id.
        pooling: "mean" or "sum".
        padding_idx: the id that fills short lists, and is left out of the pooling. With None, every
            id counts. With -1, both -1 and the last id are padding.
        dim: the width of the field's rows, by default the model's `embedding_dim`. Rows of another
            width are projected to the model's by a learned matrix.
        shares: the name of another field, whose rows this one reads. It must have the same
            `num_values`.
        unknown: what an id outside `[0, num_values)` does. "raise" raises an `IndexError`, "row"
            reads one extra row, and "hash" reads one of the field's rows, the same one in every
            process. With "hash", `encode` also takes text and integers of any size.
        unknown_rate: with `unknown="row"`, the share of ids that are randomly read as unknown in
            training, so that the extra row learns.
        values: the raw value of each id, or None for an id that has none, such as the padding.
            `encode` turns these values into ids, and `warm_start` matches rows by them. Without
            `values`, `encode` takes the ids themselves.
        max_length: `encode` keeps only the last `max_length` items of a longer list.
        separator: `encode` splits text at this string, such as "|" for "news|sport".

    Example:
        >>> from gatekern.models import FieldEmbedding, MultiValued
        >>> tags = MultiValued("tags", 3, values=[None, "news", "sport"], separator="|")
        >>> FieldEmbedding([tags], 8).encode({"tags": ["news|sport", "sport"]})["tags"]
        tensor([[1, 2],
                [2, 0]])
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
    """A field with a ready vector per sample, such as a text embedding. Its input is `[B, dim]`.

    A learned matrix projects the vector to the model's `embedding_dim`. `encode` turns missing
    vectors and numbers into zeros.

    Args:
        name: the field's key in a batch, and its column in a frame.
        dim: the length of the input vectors.
        limit: if given, `encode` clips each number to `[-limit, limit]`.

    Example:
        >>> from gatekern.models import Dense, FieldEmbedding
        >>> FieldEmbedding([Dense("title", 384)], 8)({"title": torch.randn(32, 384)}).shape
        torch.Size([32, 1, 8])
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


def kind_of(field: Field) -> type[Field]:
    """Which of the four classes the field is, also if it is of a user's subclass."""
    return next(kind for kind in get_args(Field) if isinstance(field, kind))


def not_a_field(name: object, names: Iterable[object]) -> ValueError:
    return ValueError(f"{name!r} is not one of the fields: {', '.join(map(str, names))}")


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


def for_second_table(field: Field, fields: Sequence[Field]) -> Field:
    """The field for another table, such as a linear term's, with its own rows of that width."""
    own = unshared(field, fields)
    return own if isinstance(own, Dense) else replace(own, dim=None)
