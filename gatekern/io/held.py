"""Tensors that are in a `state_dict` but are neither parameters nor buffers.

`Held` is one such tensor. `Snapshot` is a set of them: the early weights that MultiFS rewinds to.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..distributed.tensors import assign
from ..fields.places import KEY


class Held(nn.Module):
    """A tensor that DDP does not send at every step, and that no averaging or casting changes.

    It is a module's extra state, because `torch.distributed.checkpoint` knows no other kind of key.
    """

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def beside(self, other: Tensor) -> Tensor:
        """The value, moved to `other`'s device, as FSDP2 moves only parameters and buffers."""
        if self.value.device != other.device:
            self.value = self.value.to(other.device)
        return self.value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        new = fn(self.value)
        self.value = new if new.dtype == self.value.dtype else self.value.to(new.device)
        return self

    def get_extra_state(self) -> Tensor:
        """The value, for a `state_dict`.

        Integers are copied, as some averagers write into a `state_dict` and would round them.
        """
        return self.value if self.value.is_floating_point() else self.value.clone()

    def set_extra_state(self, state: Tensor) -> None:
        assign(self.value, state)  # in place, for a captured CUDA graph

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        old, new = self.value, state.get(prefix + KEY, self.value)
        integers = old.dtype.is_signed and not old.is_floating_point()
        if new.shape != old.shape or (integers and new.dtype != old.dtype):
            return others[-1].append(
                f"{prefix[:-1]} must be {old.dtype} of shape {list(old.shape)}; "
                f"got {new.dtype} of shape {list(new.shape)}"
            )
        if metadata.get("assign_to_params_buffers"):
            self.value = new.to(old.dtype)
        super()._load_from_state_dict(state, prefix, metadata, *others)


class Snapshot(nn.ModuleDict):
    """One `Held` for each weight, by its name with "/" for ".". Until `take`, they are empty."""

    taken = rewound = False

    def _hold(self, tensors: Mapping[str, Tensor]) -> None:
        self.clear()
        self.update({name.replace(".", "/"): Held(t) for name, t in tensors.items()})

    def take(self, tensors: Mapping[str, Tensor]) -> None:
        self._hold({name: t.detach().clone() for name, t in tensors.items()})
        self.taken = True

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        """Creates the keys for these weights, with no memory."""
        self._hold(dict.fromkeys(tensors, torch.empty(0, device="cpu")))

    @contextmanager
    def at_full_size(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Holds zeros while a `state_dict` is made before `take`, so that
        `torch.distributed.checkpoint` finds room in it for a stored snapshot."""
        if not self.taken:
            known = {name: t for name, t in tensors.items() if not nn.parameter.is_lazy(t)}
            # On the meta device there is nothing to fill, and `zeros_like` would import sympy.
            self._hold(
                {k: t.detach() if t.is_meta else torch.zeros_like(t) for k, t in known.items()}
            )
        try:
            yield
        finally:
            if not self.taken:
                self.reserve(tensors)

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        if not self.taken:
            raise RuntimeError("there is no snapshot: call snapshot() early in the search")
        held: dict[str, Any] = {name.replace("/", "."): each.value for name, each in self.items()}
        saved, live = ({(k, t.shape) for k, t in d.items()} for d in (held, tensors))
        if saved != live:
            raise RuntimeError(
                f"the snapshot does not fit the model, at {min(saved ^ live)[0]}: "
                "add wrappers and parametrisations before snapshot()"
            )
        for name, t in tensors.items():
            assign(t, held[name])
        self.rewound = True

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.taken * len(self), self.rewound], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.taken, self.rewound = map(bool, state.tolist())

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        if prefix + KEY in state:
            keys = [key for key in state if key.startswith(prefix) and key != prefix + KEY]
            found = {key[len(prefix) : -len(KEY) - 1]: state[key] for key in keys}
            if (size := round(float(state[prefix + KEY][0]))) not in (0, len(found)):
                message = f"the snapshot was saved with {size} tensors, and has {len(found)}"
                return others[-1].append(message)
            self.take(found) if size else self.reserve(found)
            state.update({f"{prefix}{name}.{KEY}": each.value for name, each in self.items()})
        super()._load_from_state_dict(state, prefix, *others)
