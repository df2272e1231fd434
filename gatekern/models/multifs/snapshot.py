"""The early weights that MultiFS rewinds to."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import sharding


class Snapshot(nn.Module):
    """Its tensors are in the state_dict but are not buffers, which DDP would send on every step."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[str, Tensor] = {}

    def take(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = {name: t.detach().clone() for name, t in tensors.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        if not self.tensors:
            raise RuntimeError("there is no snapshot: call snapshot() early in the search")
        tensors = dict(tensors)
        for name in self.tensors.keys() - tensors.keys():  # pruned since: the mask stays
            if {f"{name}_orig", f"{name}_mask"} <= tensors.keys():
                tensors[name], _ = tensors.pop(f"{name}_orig"), tensors.pop(f"{name}_mask")
        saved, live = ({(k, t.shape) for k, t in d.items()} for d in (self.tensors, tensors))
        if saved != live:
            raise RuntimeError(
                f"the snapshot does not fit the model, at {min(saved ^ live)[0]}: "
                "add wrappers and parametrisations before snapshot()"
            )
        for name, t in tensors.items():
            sharding.assign(t, self.tensors[name])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "size"] = torch.tensor(len(self.tensors), device="cpu")
        destination.update({prefix + name: t for name, t in self.tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        found = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        if (size := found.pop("size", None)) is None:
            missing_keys.append(prefix + "size")
        elif int(size) != len(found):
            error_msgs.append(
                f"the snapshot was saved with {int(size)} tensors, and {len(found)} came. If the "
                "loader fills the model's own state_dict, call snapshot() before loading."
            )
        else:
            self.take(found)
