"""A GPU pass, worked out once so that a repeated call only allocates and launches.

The pass is run on stand-ins: meta tensors with the real ones' shapes, strides and dtypes, and
placeholders for the floats. So a plan can depend on nothing but those, the alignments, the device
and the options. Addresses, floats and the stream are read anew on each call.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _private
from .base import STREAM, Backend, GpuBackend
from .records import Record

Values = tuple[Any, ...]
_address = Tensor.data_ptr


@dataclass(frozen=True)
class Float:
    """Stands in for the float at this place among the pass's values."""

    place: int


class _View(NamedTuple):
    slot: int  # among the tensors that Plan.bind gives
    geometry: tuple[Sequence[int], Sequence[int], int] | None  # None for that tensor as it is

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        base = tensors[self.slot]
        if self.geometry is None:
            return base
        shape, strides, offset = self.geometry
        return base.as_strided(shape, strides, base.storage_offset() + offset)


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

    def view(self, t: Tensor) -> _View:
        slot = self._slots[t.untyped_storage()]  # fails for a tensor that PyTorch itself made
        whole = t is self.tensors[slot]
        return _View(slot, None if whole else (t.shape, t.stride(), int(t.storage_offset())))

    def misalignment(self, t: Tensor) -> int:
        offset = int(t.storage_offset()) * t.element_size()
        return (self._misalignments[self.view(t).slot] + offset) % 16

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


class Plan:
    """Calling it with values like the ones that it was made for repeats `run(backend, values)`.

    Each call lays out one table, from which every step picks its arguments: the values, the stream,
    the tensors, their addresses, and then whatever else the steps need.
    """

    def __init__(
        self, backend: GpuBackend, values: Values, run: Callable[[Backend, Values], Sequence[Any]]
    ) -> None:
        places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        self._device: torch.device = values[places[0]].device
        self._index = self._device.index or 0
        self._switches = self._device.type == "cuda" and torch.cuda.device_count() > 1
        recorder = _Recorder(backend, self._index, values)
        with torch.cuda.device(self._index) if self._switches else nullcontext():
            results = run(recorder, recorder.values)

        self._stream = backend.stream_reader()
        self._inputs = picker(places)
        self._allocate = _private.allocator(self._device)
        self._new = [(tuple(t.shape), t.stride(), t.dtype) for t in recorder.tensors[len(places) :]]
        self._rest: list[Any] = []
        self._offsets: list[tuple[int, int, int]] = []  # its place, its base's place, bytes
        self._views: list[tuple[int, _View]] = []
        self._first_tensor, self._count = len(values) + 1, len(recorder.tensors)
        self._steps = [
            (step, picker([self._place(recorder, a, by_address) for a in arguments]))
            for by_address, step, arguments in recorder.steps
        ]
        self._results = picker([self._place(recorder, result, False) for result in results])

    def _place(self, recorder: _Recorder, argument: Any, by_address: bool) -> int:
        if argument is STREAM:
            return self._first_tensor - 1
        if isinstance(argument, Float):
            return argument.place
        place = self._first_tensor + 2 * self._count + len(self._rest)
        if isinstance(argument, Tensor):
            view = recorder.view(argument)
            base = self._first_tensor + view.slot + (self._count if by_address else 0)
            offset = int(argument.storage_offset()) * argument.element_size()
            if view.geometry is None or (by_address and offset == 0):
                return base
            if by_address:
                self._offsets.append((place, base, offset))
            else:
                self._views.append((place, view))
            argument = None
        self._rest.append(argument)
        return place

    def bind(self, values: Values) -> list[Tensor]:
        """Every tensor of one call: those among its values, then new ones."""
        return [*self._inputs(values), *starmap(self._allocate, self._new)]

    def __call__(self, values: Values) -> Sequence[Any]:
        if self._switches and torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(values)
        tensors, stream = self.bind(values), self._stream(self._index)
        table = [*values, stream, *tensors, *map(_address, tensors), *self._rest]
        for place, base, offset in self._offsets:
            table[place] = table[base] + offset
        for place, view in self._views:
            table[place] = view.of(tensors)
        for step, pick in self._steps:
            step(*pick(table))
        return self._results(table)
