"""The kinds of input field. `dim`, if given, must be the model's embedding width."""

import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..dispatch import checks
from ..nn._common import check_positive
from ..ops.masked_embedding import padding_row


def _settle(field: "Field") -> None:
    """Makes the settings plain Python values: `weights_only=True` refuses NumPy's."""
    if isinstance(field.name, str):
        object.__setattr__(field, "name", str(field.name))
    for name in ("num_values", "dim"):
        if (value := getattr(field, name, None)) is not None:
            check_positive(**{name: value})
            object.__setattr__(field, name, operator.index(value))


@dataclass(frozen=True)
class Categorical:
    """One id in `[0, num_values)` per sample: `[B]`.

    Example:
        >>> gatekern.models.Categorical("user", 1000).num_values
        1000
    """

    name: str
    num_values: int
    _: KW_ONLY
    dim: int | None = None

    def __post_init__(self) -> None:
        _settle(self)


@dataclass(frozen=True)
class Numeric:
    """One number per sample, `[B]`, which scales a learned vector.

    Example:
        >>> gatekern.models.Numeric("price").name
        'price'
    """

    name: str
    _: KW_ONLY
    dim: int | None = None

    def __post_init__(self) -> None:
        _settle(self)


@dataclass(frozen=True)
class MultiValued:
    """Ids padded to `[B, L]`. Their rows are summed or averaged, and no ids give zeros.

    With `padding_idx=None` every id counts.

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

    def __post_init__(self) -> None:
        _settle(self)
        checks.option("pooling", self.pooling, ("mean", "sum"))
        object.__setattr__(self, "pooling", str(self.pooling))
        if self.padding_idx is not None:
            object.__setattr__(self, "padding_idx", padding_row(self.padding_idx, self.num_values))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold -1 for no padding."""
        vars(self).update(state, **{"padding_idx": None} if state["padding_idx"] == -1 else {})


Field = Categorical | Numeric | MultiValued
