"""The cache of GPU plans.

A call's signature holds all that its plans depend on, so a plan never meets tensors that it was not
made for. A call that is just like a recent one skips the checks too.

Quickly recognising tensors that are just like some that have passed the checks.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from . import checks, private, selection
from .layout import extent, outline
from .op import AnyOp, backward_pass, forward_pass
from .plans import Plan, Values, picker
from .records import Backend, CompileFailure, GpuBackend, field_types

CAPACITY = 1024  # signatures of one op
_BACKWARD_CAPACITY = 16  # layouts of incoming gradients, for one signature
_caches: list["Cache"] = []


def signature(tensors: Sequence[Tensor | None], rest: Hashable) -> Hashable:
    """Of tensors that have passed the checks."""
    return rest, *[
        t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15)
        for t in tensors
    ]


def _forward(op: AnyOp, training: bool, simulated: bool, backend: Backend, values: Values) -> Any:
    call = op.Call(*values)
    for index in op.indices(call) if simulated else []:  # a GPU asserts on the device
        backend.call(checks.in_range, *index)
    return forward_pass(op, backend, training, call)


class Planned:
    """The Runner of one signature on a GPU. Where Triton cannot compile a pass, the next backend
    takes that pass of this signature alone."""

    def __init__(self, op: AnyOp, forced: str | None) -> None:
        self.op, self._forced = op, forced
        self._failed: dict[str, str] = {}
        self._forwards: dict[bool, Plan | None] = {}
        self._backwards: dict[Hashable, Plan | None] = {}
        self._recent: Recent[tuple[Plan, Values]] = Recent()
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

    def forward(self, call: Any, training: bool) -> Plan | None:
        if training not in self._forwards:
            run = partial(_forward, self.op, training, call[0].is_cpu)
            self._forwards[training] = self._plan(call, run, self._failed)
        return self._forwards[training]

    def outline(self, saved: Values) -> list[object]:
        if self._outline is None:
            self._outline = outline(saved)
        return self._outline

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        found = self._recent.find(call[: self.op.tensors] + incoming)
        return None if found is None or found[1] != needs else found[0](call + incoming)

    def backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        op, fields, tensors = self.op, len(call), call[: self.op.tensors] + incoming

        def run(backend: Backend, values: Values) -> Any:
            return backward_pass(op, backend, op.Call(*values[:fields]), values[fields:], needs)

        key = signature(tensors, needs)
        plan = self._backwards.get(key, False)
        if isinstance(plan, bool):
            if len(self._backwards) >= _BACKWARD_CAPACITY:
                self._backwards.clear()
            plan = self._backwards[key] = self._plan(call + incoming, run, dict(self._failed))
        if plan is None:
            return None
        self._recent.add(tensors, (plan, needs))
        return plan(call + incoming)


class Cache:
    """One op's signatures. Those that differ only in their tensors' first dimensions are a family,
    and the largest family gives way: a flood of batch sizes pushes out only its own kind."""

    def __init__(self, op: AnyOp) -> None:
        kinds = [kind for kind, _ in field_types(op.Call).values()]
        self._op, self._lock = op, threading.Lock()
        self._options = picker([i for i, kind in enumerate(kinds) if kind not in (Tensor, float)])
        self.known: dict[Hashable, Planned] = {}
        self._recent: dict[Hashable, Recent[Planned]] = {}
        self._families: dict[Hashable, list[Hashable]] = {}
        _caches.append(self)

    def _outward(self, call: Any, forced: str | None) -> Hashable:
        return forced, self._options(call), call[0].shape, getattr(call[1], "shape", None)

    def find(self, call: Any, forced: str | None) -> Planned | None:
        """It may be given anything."""
        if not self._recent:
            return None
        try:
            return self._recent[self._outward(call, forced)].find(call)
        except (KeyError, AttributeError, RuntimeError, TypeError):  # the checks come next
            return None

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
                self.known[key] = Planned(self._op, forced)
                self._families.setdefault(family, []).append(key)
            if len(self._recent) >= 2 * CAPACITY:
                self._recent.clear()
            planned = self.known[key]
            self._recent.setdefault(self._outward(call, forced), Recent()).add(tensors, planned)
            return planned

    def clear(self) -> None:
        with self._lock:
            self.known.clear()
            self._recent.clear()
            self._families.clear()


def clear() -> None:
    """Forgets every plan, as is needed after changing a constant that plans read."""
    for cache in _caches:
        cache.clear()


Value = TypeVar("Value")


class _Guard(NamedTuple):
    present: Callable[[Values], Sequence[Any]]
    alike: Callable[..., bool]
    absent: list[int]
    memory: list[tuple[int, int, int, int]]  # place, misalignment, elements, bytes in each


def _guard(tensors: Values) -> _Guard:
    present = {place: t for place, t in enumerate(tensors) if t is not None}
    return _Guard(
        present=picker(list(present)),
        alike=private.tensor_guard(*present.values()),
        absent=[place for place, t in enumerate(tensors) if t is None],
        memory=[
            (place, t.data_ptr() & 15, extent(t), t.element_size()) for place, t in present.items()
        ],
    )


class Recent(Generic[Value]):
    """The last few values, each for tensors of the same types, dtypes, devices, shapes, strides and
    alignments as those that it was added with, whose storage is all there."""

    def __init__(self) -> None:
        self._entries: list[tuple[_Guard, Value]] = []

    def find(self, tensors: Values) -> Value | None:
        for (present, alike, absent, memory), value in self._entries:
            if not alike(*present(tensors)):
                continue
            for place, misalignment, size, item in memory:
                t = tensors[place]
                if t.data_ptr() & 15 != misalignment or (
                    t.untyped_storage().nbytes() < (t.storage_offset() + size) * item
                ):
                    break
            else:
                for place in absent:
                    if tensors[place] is not None:
                        break
                else:
                    return value
        return None

    def add(self, tensors: Values, value: Value) -> None:
        self._entries = [(_guard(tensors), value), *self._entries[:3]]
