"""A GPU pass, worked out once so that a repeated call only allocates and launches.

The pass is run on stand-ins: meta tensors with the real ones' shapes, strides and dtypes, and
placeholders for the floats. So a plan can depend on nothing but those, the alignments, the device
and the options. Addresses, floats and the stream are read anew on each call.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import starmap
from operator import itemgetter
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import private
from .records import STREAM, Backend, GpuBackend, Record

Values = tuple[Any, ...]


@dataclass(frozen=True)
class Float:
    """Stands in for the float at this place among the pass's values."""

    place: int


class Bundle(NamedTuple):
    """Arguments that a launch takes as one tuple."""

    arguments: Values


def _view(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Plans that differ only in their numbers have the same source."""
    return compile(source, "<gatekern plan>", "exec")


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """itemgetter, but it returns a sequence for one place or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Recorder:
    """The Backend that a pass sees while it is planned."""

    on_gpu = True

    def __init__(self, backend: GpuBackend, device: int, values: Values) -> None:
        self.name, self._backend, self._device = backend.name, backend, device
        self.tensors: list[Tensor] = []
        self.steps: list[tuple[bool, Callable[..., object], Values]] = []
        self._slots: dict[torch.UntypedStorage, int] = {}
        self._misalignments: list[int] = []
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

    def slot(self, t: Tensor) -> int:
        """Which of `tensors` it is a view of. This fails for a tensor that PyTorch itself made."""
        return self._slots[t.untyped_storage()]

    def misalignment(self, t: Tensor) -> int:
        offset = int(t.storage_offset()) * t.element_size()
        return (self._misalignments[self.slot(t)] + offset) % 16

    def empty(
        self, like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = like.shape if shape is None else shape
        return self._adopt(torch.empty(shape, dtype=dtype or like.dtype, device="meta"), 0)

    def launch(self, record: Record) -> None:
        self._backend.prepare(record, self._device, self)

    def add_launch(self, launch: Callable[..., object], *arguments: Any) -> None:
        self.steps.append((True, launch, arguments))

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        self.steps.append((False, function, arguments))


class _Program:
    """A recorded pass as one straight Python function, which is quicker than a loop over steps:

    def run(values, tensors, stream):
        c0(c1, stream, tensors[0].data_ptr() + c2, values[3])
        return (tensors[2], c3, )
    """

    def __init__(self, recorder: _Recorder, results: Sequence[Any]) -> None:
        self._recorder = recorder
        self._constants: dict[str, Any] = {}
        lines = [
            f"{self._constant(step)}({self._list(arguments, by_address)})"
            for by_address, step, arguments in recorder.steps
        ]
        lines = ["def run(values, tensors, stream):", *lines, f"return ({self._list(results)})"]
        exec(_compiled("\n    ".join(lines)), self._constants)
        self.run: Callable[[Values, list[Tensor], int], Values] = self._constants.pop("run")

    def _constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _list(self, arguments: Sequence[Any], by_address: bool = False) -> str:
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
        slot = self._recorder.slot(argument)
        base, offset = f"tensors[{slot}]", argument.storage_offset()
        if by_address:
            shift = f" + {self._constant(offset * argument.element_size())}" if offset else ""
            return f"{base}.data_ptr(){shift}"
        if argument is self._recorder.tensors[slot]:
            return base
        if argument.dtype != self._recorder.tensors[slot].dtype:
            base += f".view({self._constant(argument.dtype)})"
        geometry = self._list([argument.shape, argument.stride(), offset])
        return f"{self._constant(_view)}({base}, {geometry})"


class Plan:
    """Calling it with values like the ones that it was made for repeats `run(backend, values)`."""

    def __init__(
        self, backend: GpuBackend, values: Values, run: Callable[[Backend, Values], Sequence[Any]]
    ) -> None:
        places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        device = values[places[0]].device
        self._index = device.index or 0
        self._switches = device.type == "cuda" and torch.cuda.device_count() > 1
        recorder = _Recorder(backend, self._index, values)
        with torch.cuda.device(self._index) if self._switches else nullcontext():
            self._run = _Program(recorder, run(recorder, recorder.values)).run
        self._stream, self._inputs = backend.stream_reader(), picker(places)
        self._allocate = private.allocator(device)
        self._new = [(tuple(t.shape), t.stride(), t.dtype) for t in recorder.tensors[len(places) :]]

    def bind(self, values: Values) -> list[Tensor]:
        """Every tensor of one call: those among its values, then new ones."""
        return [*self._inputs(values), *starmap(self._allocate, self._new)]

    def __call__(self, values: Values) -> Values:
        if self._switches and torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(values)
        return self._run(values, self.bind(values), self._stream(self._index))
