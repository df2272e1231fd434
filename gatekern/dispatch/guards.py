"""Quickly recognising tensors that are just like some that have passed the checks."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from .. import _private
from ..backends.plans import Values, picker
from .layout import extent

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
        alike=_private.tensor_guard(*present.values()),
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
