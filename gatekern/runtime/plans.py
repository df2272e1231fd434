"""GPU plans: a pass is worked out once, so that a repeated call only allocates and launches.

To make a `Plan`, the op's pass runs against a `Recorder`, on stand-ins: meta tensors with the real
ones' shapes, strides and dtypes, and placeholders for the floats. So a plan can depend only on
those, the alignments, the device and the options, which together are the call's signature.
Addresses, floats and the stream are read anew on each call.

Each op has a `Cache` from signatures to their plans. A call whose tensors are just like a recent
call's is recognised at once, and skips the op's checks too.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import starmap
from operator import itemgetter
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import checks, private, selection
from .backends import STREAM, Bundle, CompileFailure, Float, GpuBackend
from .layout import extent, outline
from .records import Backend, Record, Values, field_types

if TYPE_CHECKING:
    from .op import Op

CAPACITY = 1024  # signatures of one op
_BACKWARD_CAPACITY = 16  # layouts of incoming gradients, for one signature
_caches: list["Cache"] = []


def _view(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Plans that differ only in their constants have the same source, and share its code."""
    return compile(source, "<gatekern plan>", "exec")


def _picker(places: Sequence[int]) -> Callable[[Values], Values]:
    """itemgetter, but it returns a sequence for one place or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Recorder:
    """The Backend that a pass sees while it is planned.

    It writes the steps down as one straight Python function, which is quicker than a loop over
    them. `c0`, `c1`... are the plan's constants, and `tensors` are its inputs and allocations:

        def run(values, tensors, stream):
            c0(c1, stream, tensors[0].data_ptr() + c2, values[3])
            return (tensors[2], c3, )
    """

    on_gpu = True

    def __init__(self, backend: GpuBackend, device: int, values: Values) -> None:
        self.name, self._backend, self._device = backend.name, backend, device
        self.tensors: list[Tensor] = []
        self._slots: dict[torch.UntypedStorage, int] = {}  # where each storage is in `tensors`
        self._misalignments: list[int] = []
        self._lines = ["def run(values, tensors, stream):"]
        self._constants: dict[str, Any] = {}
        self.values = tuple(self._stand_in(place, value) for place, value in enumerate(values))

    def _stand_in(self, place: int, value: Any) -> Any:
        if isinstance(value, Tensor):
            t = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return self._adopt(t, value.data_ptr() % 16)
        return Float(place) if isinstance(value, float) else value

    def _adopt(self, t: Tensor, misalignment: int) -> Tensor:
        self._slots[t.untyped_storage()] = len(self.tensors)
        self.tensors.append(t)
        self._misalignments.append(misalignment)
        return t

    def misalignment(self, t: Tensor) -> int:
        """The address that this stand-in will have, modulo 16."""
        offset = int(t.storage_offset()) * t.element_size()
        return (self._misalignments[self._slots[t.untyped_storage()]] + offset) % 16

    def empty(
        self, like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = like.shape if shape is None else shape
        return self._adopt(torch.empty(shape, dtype=dtype or like.dtype, device="meta"), 0)

    def launch(self, record: Record) -> None:
        self._backend.prepare(record, self._device, self)

    def add_launch(self, launch: Callable[..., object], *arguments: Any) -> None:
        """Like `call`, but `launch` gets an address for each tensor and the stream for STREAM."""
        self._lines.append(f"{self._constant(launch)}({self._list(arguments, by_address=True)})")

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        self._lines.append(f"{self._constant(function)}({self._list(arguments)})")

    def finish(self, results: Values) -> Callable[[Values, list[Tensor], int], Record]:
        """Returns the function `run`."""
        self._lines.append(f"return ({self._list(results)})")
        exec(_compiled("\n    ".join(self._lines)), self._constants)
        return self._constants.pop("run")

    def _constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _list(self, arguments: Values, by_address: bool = False) -> str:
        return "".join(f"{self._expression(argument, by_address)}, " for argument in arguments)

    def _expression(self, argument: Any, by_address: bool) -> str:
        if argument is STREAM:
            return "stream"
        if isinstance(argument, Float):
            return f"values[{argument.place}]"
        if isinstance(argument, Bundle):
            return f"({self._list(argument.arguments, by_address)})"
        if not isinstance(argument, Tensor):
            return self._constant(argument)
        slot = self._slots[argument.untyped_storage()]  # fails if the pass let PyTorch allocate
        base, offset = f"tensors[{slot}]", argument.storage_offset()
        if by_address:
            shift = f" + {self._constant(offset * argument.element_size())}" if offset else ""
            return f"{base}.data_ptr(){shift}"
        if argument is self.tensors[slot]:
            return base
        if argument.dtype != self.tensors[slot].dtype:
            base += f".view({self._constant(argument.dtype)})"
        geometry = self._list([argument.shape, argument.stride(), offset])
        return f"{self._constant(_view)}({base}, {geometry})"


_Run = Callable[[Backend, Values], Values]


class Plan:
    """Called with values of the signature that it was made for, repeats `run(backend, values)`."""

    def __init__(self, backend: GpuBackend, values: Values, run: _Run) -> None:
        places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        device = values[places[0]].device
        self._index = device.index or 0
        self._switches = device.type == "cuda" and torch.cuda.device_count() > 1
        recorder = Recorder(backend, self._index, values)
        with torch.cuda.device(self._index) if self._switches else nullcontext():
            self._run = recorder.finish(run(recorder, recorder.values))
        self._stream, self._inputs = backend.stream_reader(), _picker(places)
        self._allocate = private.allocator(device)
        self._new = [(tuple(t.shape), t.stride(), t.dtype) for t in recorder.tensors[len(places) :]]

    def bind(self, values: Values) -> list[Tensor]:
        """Every tensor of one call: those among its values, then newly allocated ones."""
        return [*self._inputs(values), *starmap(self._allocate, self._new)]

    def __call__(self, values: Values) -> Record:
        if self._switches and torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(values)
        return self._run(values, self.bind(values), self._stream(self._index))


def signature(tensors: Values, rest: Hashable) -> Hashable:
    """All that a plan depends on. The tensors must have passed the op's checks."""
    return rest, *[
        t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15)
        for t in tensors
    ]


class Recent:
    """Remembers a value for each of the last four lists of tensors that passed the checks.

    `find` returns the value of a list with the same types, dtypes, devices, shapes, strides and
    alignments, provided that no storage has shrunk. That is much quicker than a `signature`.
    """

    def __init__(self) -> None:
        self._entries: list[Record] = []

    def add(self, tensors: Values, value: Any) -> None:
        present = {place: t for place, t in enumerate(tensors) if t is not None}
        absent = [place for place, t in enumerate(tensors) if t is None]
        memory = [(i, t.data_ptr() & 15, extent(t), t.element_size()) for i, t in present.items()]
        alike = private.tensor_guard(*present.values())
        self._entries = [(_picker(list(present)), alike, absent, memory, value), *self._entries[:3]]

    def find(self, tensors: Values) -> Any:
        for present, alike, absent, memory, value in self._entries:
            if not alike(*present(tensors)):
                continue
            for place, misalignment, elements, bytes_each in memory:
                t = tensors[place]
                if t.data_ptr() & 15 != misalignment or (
                    t.untyped_storage().nbytes() < (t.storage_offset() + elements) * bytes_each
                ):
                    break
            else:
                for place in absent:
                    if tensors[place] is not None:
                        break
                else:
                    return value
        return None


class Planned:
    """The plans of one signature, each made when it is first needed.

    If Triton cannot compile a pass, the next backend takes that pass, for this signature alone.
    If no backend can, the methods return None, and the caller uses the formula.
    """

    def __init__(self, op: "Op[Any]", forced: str | None) -> None:
        self.op, self._forced = op, forced
        self._failed: dict[str, str] = {}  # why each backend could not compile the forward pass
        self._forwards: dict[bool, Plan | None] = {}
        self._backwards: dict[Hashable, Plan | None] = {}
        self._recent = Recent()
        self._outline: list[object] | None = None

    def _plan(self, values: Values, run: _Run, failed: dict[str, str]) -> Plan | None:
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
        """The function from this call to its outputs."""
        if training not in self._forwards:
            self._forwards[training] = self._plan_forward(call, training)
        return self._forwards[training]

    def _plan_forward(self, call: Any, training: bool) -> Plan | None:
        def run(backend: Backend, values: Values) -> Values:
            stand_in = self.op.Call(*values)
            # A real GPU asserts on the device. A simulated one has CPU tensors, which we can read.
            for index in self.op.indices(stand_in) if call[0].is_cpu else []:
                backend.call(checks.in_range, *index)
            return self.op.forward_pass(backend, training, stand_in)

        return self._plan(call, run, self._failed)

    def outline(self, saved: Values) -> list[object]:
        """`layout.outline` of what forward saves, which is the same for every call."""
        if self._outline is None:
            self._outline = outline(saved)
        return self._outline

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        """The gradients, if `backward` has lately had just such tensors. They need no check."""
        found = self._recent.find(call[: self.op.tensors] + incoming)
        return None if found is None or found[1] != needs else found[0](call + incoming)

    def backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        """The gradients, for tensors that the caller has checked."""
        op, fields, tensors = self.op, len(call), call[: self.op.tensors] + incoming

        def run(backend: Backend, values: Values) -> Values:
            return op.backward_pass(backend, op.Call(*values[:fields]), values[fields:], needs)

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
    """One op's `Planned` for each signature, up to CAPACITY of them.

    Signatures that differ only in their tensors' first dimensions are a family. A full cache drops
    the oldest of the largest family, so a flood of batch sizes pushes out no other layer's plans.
    """

    def __init__(self, op: "Op[Any]") -> None:
        kinds = [kind for kind, _ in field_types(op.Call).values()]
        self._op, self._lock = op, threading.Lock()
        self._options = _picker([i for i, kind in enumerate(kinds) if kind not in (Tensor, float)])
        self.known: dict[Hashable, Planned] = {}
        self._recent: dict[Hashable, Recent] = {}
        self._families: dict[Hashable, list[Hashable]] = {}
        _caches.append(self)

    def _quick_key(self, call: Any, forced: str | None) -> Hashable:
        return forced, self._options(call), call[0].shape, getattr(call[1], "shape", None)

    def find(self, call: Any, forced: str | None) -> Planned | None:
        """The plans of a recent call that was just like this one, which is not yet checked."""
        if not self._recent:
            return None
        try:
            return self._recent[self._quick_key(call, forced)].find(call)
        except (KeyError, AttributeError, RuntimeError, TypeError):  # the op's checks come next
            return None

    def add(self, call: Any, forced: str | None) -> Planned:
        """The plans of a call that has passed the op's checks."""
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
            self._recent.setdefault(self._quick_key(call, forced), Recent()).add(tensors, planned)
            return planned


def clear() -> None:
    """Forgets every plan, as is needed after changing a constant that passes read."""
    for cache in _caches:
        with cache._lock:
            for table in cache.known, cache._recent, cache._families:
                table.clear()
