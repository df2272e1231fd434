"""What the layers' constructors share."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import TypedDict

import torch
from torch import nn

Device = torch.device | str | None


class Factory(TypedDict):
    device: Device
    dtype: torch.dtype | None


def check_positive(**sizes: float) -> None:
    for name, size in sizes.items():
        if not size > 0:
            raise ValueError(f"{name} must be positive; got {size}")


def check_not_negative(**values: float) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more; got {value}")


def check_widths(name: str, widths: Sequence[int]) -> None:
    if not widths or min(widths) < 1:
        raise ValueError(f"{name} must hold one or more positive widths; got {list(widths)}")


def relu_stack(widths: Sequence[int], dropout: float, factory: Factory) -> nn.Sequential:
    """Linear, ReLU and dropout from each width to the next."""
    layers = [
        (nn.Linear(a, b, **factory), nn.ReLU(), nn.Dropout(dropout)) for a, b in pairwise(widths)
    ]
    return nn.Sequential(*chain(*layers))
