"""The cache of GPU plans.

A call's signature holds all that its checks and its plans depend on. So a call whose signature is
known skips both, and a plan never meets tensors that it was not made for.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ..backends import selection
from ..backends.base import Backend, CompileFailure, GpuBackend
from ..backends.plans import Plan, Values, picker
from ..backends.records import field_types
from . import checks, passes
from .layout import extent, outline
from .op import AnyOp

CAPACITY = 1024  # signatures of one op
_BACKWARD_CAPACITY = 16  # layouts of incoming gradients, for one signature
_caches: list["Cache"] = []


def signature(tensors: Sequence[Any], rest: Hashable) -> Hashable:
    """It raises for most things that are no plain tensor, and never matches the others."""
    key: list[Any] = [rest]
    for t in tensors:
        if t is None:
            key.append(None)
        else:
            address = t.data_ptr()
            alignment = address & 15 if address else None
            key += type(t), t.shape, t.stride(), t.dtype, t.device, alignment, t.is_neg()
    return tuple(key)


class _Extents:
    """The storage that each tensor of a signature needs, which the signature cannot show."""

    def __init__(self, tensors: Values) -> None:
        self._needs = [
            (place, extent(t), t.element_size())
            for place, t in enumerate(tensors)
            if t is not None and t.numel()
        ]

    def fit(self, tensors: Values) -> bool:
        for place, size, item in self._needs:
            t = tensors[place]
            if t.untyped_storage().nbytes() < (t.storage_offset() + size) * item:
                return False
        return True


class Planned:
    """The Runner of one signature on a GPU. Where Triton cannot compile a pass, the next backend
    takes that pass of this signature alone."""

    def __init__(self, op: AnyOp, call: Any, forced: str | None) -> None:
        self.op, self._forced, self.extents = op, forced, _Extents(call[: op.tensors])
        self._failed: dict[str, str] = {}
        self._forwards: dict[bool, Any] = {}
        self._backwards: dict[Hashable, tuple[Plan | None, _Extents]] = {}
        self._outline: list[object] | None = None

    def _plan(
        self, values: Values, run: Callable[[Backend, Values], Any], failed: dict[str, str]
    ) -> Plan | None:
        choice = self.op.name, values[0].device.type, self._forced, None, failed
        while isinstance(backend := selection.choose(*choice), GpuBackend):
            try:
                return Plan(backend, values, run)
            except CompileFailure as failure:
                if self._forced is not None:
                    raise
                failed[backend.name] = str(failure)
        return None

    def prepare(self, call: Any, training: bool) -> bool:
        if training not in self._forwards:
            op, simulated = self.op, call[0].is_cpu

            def run(backend: Backend, values: Values) -> Any:
                stand_in = op.Call(*values)
                for index in op.indices(stand_in) if simulated else []:  # a GPU asserts instead
                    backend.call(checks.in_range, *index)
                return passes.forward(op, backend, stand_in, training)

            self._forwards[training] = self._plan(call, run, self._failed)
        return self._forwards[training] is not None

    def forward(self, call: Any, training: bool) -> Any:
        return self._forwards[training](call)

    def outline(self, saved: Values) -> list[object]:
        if self._outline is None:
            self._outline = outline(saved)
        return self._outline

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        tensors = call[: self.op.tensors] + incoming
        try:
            plan, extents = self._backwards[signature(tensors, needs)]
        except (KeyError, RuntimeError):
            return None
        return plan(call + incoming) if plan is not None and extents.fit(tensors) else None

    def backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        op, fields, tensors = self.op, len(call), call[: self.op.tensors] + incoming

        def run(backend: Backend, values: Values) -> Any:
            return passes.backward(op, backend, op.Call(*values[:fields]), values[fields:], needs)

        key = signature(tensors, needs)
        if (found := self._backwards.get(key)) is None:
            if len(self._backwards) >= _BACKWARD_CAPACITY:
                self._backwards.clear()
            found = self._plan(call + incoming, run, dict(self._failed)), _Extents(tensors)
            self._backwards[key] = found
        return found[0] and found[0](call + incoming)


class Cache:
    """One op's signatures. Those that differ only in their tensors' first dimensions are a family,
    and the largest family gives way: a flood of batch sizes pushes out only its own kind."""

    def __init__(self, op: AnyOp) -> None:
        kinds = [kind for kind, _ in field_types(op.Call).values()]
        self._op, self._lock = op, threading.Lock()
        self._options = picker([i for i, kind in enumerate(kinds) if kind not in (Tensor, float)])
        self.known: dict[Hashable, Planned] = {}
        self._families: dict[Hashable, list[Hashable]] = {}
        _caches.append(self)

    def find(self, call: Any, forced: str | None) -> Planned | None:
        tensors = call[: self._op.tensors]
        try:
            planned = self.known[signature(tensors, (forced, self._options(call)))]
        except (KeyError, AttributeError, RuntimeError, TypeError):  # the checks come next
            return None
        return planned if planned.extents.fit(tensors) else None

    def add(self, call: Any, forced: str | None) -> Planned:
        tensors, options = call[: self._op.tensors], self._options(call)
        key = signature(tensors, (forced, options))
        family = options, *[t if t is None else (t.shape[1:], t.dtype) for t in tensors]
        with self._lock:
            if key not in self.known:
                if len(self.known) >= CAPACITY:
                    largest = max(self._families, key=lambda name: len(self._families[name]))
                    del self.known[self._families[largest].pop(0)]
                    if not self._families[largest]:
                        del self._families[largest]
                self.known[key] = Planned(self._op, call, forced)
                self._families.setdefault(family, []).append(key)
            return self.known[key]

    def clear(self) -> None:
        with self._lock:
            self.known.clear()
            self._families.clear()


def clear() -> None:
    """Forgets every plan, as is needed after changing a constant that plans read."""
    for cache in _caches:
        cache.clear()
