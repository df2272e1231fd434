"""What the layers' constructors share."""

from typing import TypedDict

import torch

Device = torch.device | str | None


class Factory(TypedDict):
    device: Device
    dtype: torch.dtype | None


def check_positive(**sizes: float) -> None:
    for name, size in sizes.items():
        if not size > 0:
            raise ValueError(f"{name} must be positive; got {size}")
