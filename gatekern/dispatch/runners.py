"""Which kernels take a call: the CPU's at once, or a GPU's by a plan."""

from typing import Any, Protocol

import torch

from ..backends import selection
from ..backends.cpu import CpuBackend
from ..backends.plans import Values
from . import passes
from .layout import in_memory, outline
from .op import AnyOp
from .plans import Cache


class Runner(Protocol):
    op: AnyOp

    def prepare(self, call: Any, training: bool) -> bool:
        """Whether forward has kernels. It must come before forward."""

    def forward(self, call: Any, training: bool) -> Any:
        """The results, then the state."""

    def outline(self, saved: Values) -> list[object]: ...

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        """The gradients, if just such tensors have passed the checks before. Otherwise None."""

    def backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        """The gradients for tensors that have been checked, or None if there are no kernels."""


class _Direct:
    outline = staticmethod(outline)

    def __init__(self, op: AnyOp, backend: CpuBackend) -> None:
        self.op, self._backend = op, backend

    def prepare(self, call: Any, training: bool) -> bool:
        return True

    def forward(self, call: Any, training: bool) -> Any:
        return passes.forward(self.op, self._backend, call, training)

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> None:
        return None

    def backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        return passes.backward(self.op, self._backend, call, incoming, needs)


def is_double(tensors: Values) -> bool:
    for t in tensors:  # noqa: SIM110 (a generator would double the cost)
        if t is not None and t.dtype is torch.float64:
            return True
    return False


class Runners:
    def __init__(self, op: AnyOp) -> None:
        self._op, self.cache, cpu = op, Cache(op), selection.DEFAULT_CPU
        self._default = None if cpu is None else _Direct(op, cpu)

    def for_call(self, call: Any, forced: str | None) -> Runner | None:
        """Checks the arguments. None means the reference."""
        if self.cache.known and (planned := self.cache.find(call, forced)):
            return planned
        op, first, tensors = self._op, call[0], call[: self._op.tensors]
        op.check(call)
        if not in_memory(tensors):
            return None
        if is_double(tensors):
            if forced is None:
                return None
            obstacle: str | None = "no kernel takes float64"
        elif forced is None and first.is_cpu and selection.DEFAULT_CPU is not None:
            return self._default
        else:
            on_gpu_kernels = first.is_cuda or forced in ("triton", "cuda")
            obstacle = op.past_gpu_limits(call) if on_gpu_kernels else None
        backend = selection.choose(op.name, first.device.type, forced, obstacle)
        if isinstance(backend, CpuBackend):
            return _Direct(op, backend)
        return None if backend is None else self.cache.add(call, forced)
