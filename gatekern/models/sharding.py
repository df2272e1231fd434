"""Reading and writing parameters that FSDP2 may have sharded. Every rank must make each call."""

from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard")


def unsharded_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's dictionaries that hold FSDP's hooks or state, each without those."""

    def ours(value: object) -> bool:
        home = getattr(value, "__module__", None) or ""
        return isinstance(value, (Tensor, nn.Module)) or not home.startswith("torch.distributed")

    return {
        name: type(value)((k, v) for k, v in value.items() if ours(v))
        for name, value in vars(module).items()
        if isinstance(value, dict) and not all(map(ours, value.values()))
    }


def reshard(model: nn.Module) -> None:
    """A forward with no backward leaves gathered copies in place, and writes to them are lost."""
    for module in model.modules():
        if is_sharded(module):
            module.reshard()  # type: ignore[operator]


def whole(t: Tensor) -> Tensor:
    return t.detach().full_tensor() if hasattr(t, "full_tensor") else t  # type: ignore[attr-defined]


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    if hasattr(target, "device_mesh") and not hasattr(value, "device_mesh"):
        from torch.distributed.tensor import DTensor, distribute_tensor  # slow to import

        assert isinstance(target, DTensor)
        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)
