"""Reading and writing parameters that FSDP2 may have sharded. Every rank must make each call."""

import torch
from torch import Tensor, nn


def reshard(model: nn.Module) -> None:
    """A forward with no backward leaves gathered copies in place, and writes to them are lost."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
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
