"""The native engine that scores a request on a CPU: the records of its steps, and its call.

A ranker writes its formula once as a list of these steps, with `Writer`. csrc/params/ranker.h says
what each step computes. The steps hold the addresses of the packed weights, so a request costs one
native call, which releases the GIL.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fields.layout import standardised
from ..fields.places import Place
from ..runtime import backends, checks
from ..runtime.layout import in_memory
from ..runtime.records import Record, kernel


class Slot(NamedTuple):
    """`width` floats of scratch: in each item's row, or in the request's one row."""

    offset: int
    width: int
    per_item: bool

    def part(self, first: int, width: int) -> "Slot":
        return Slot(self.offset + first, width, self.per_item)

    @property
    def place(self) -> int:
        """`offset` and `per_item` in one number, as the engine's tables of pairs hold them."""
        return 2 * self.offset + self.per_item


ABSENT = Slot(0, 0, False)


@kernel("cpu")
class ReadNumbers(NamedTuple):
    column: int
    out: Slot


@kernel("cpu")
class ReadRows(NamedTuple):
    column: int
    values: int
    unknown: str
    padding: int
    negative: int
    alias: int
    mean: bool
    table: Tensor
    row_of: Tensor | None
    scale: Tensor | None
    second: Tensor | None
    id: Slot
    out: Slot


@kernel("cpu")
class AddRows(NamedTuple):
    table: Tensor
    ids: Tensor
    start: Slot
    out: Slot


@kernel("cpu")
class Multiply(NamedTuple):
    x: Slot
    rectify: bool
    weight: Tensor
    start: Slot
    out: Slot


@kernel("cpu")
class MultiplyRectified(NamedTuple):
    index: int  # type: ignore[assignment]
    z: Slot
    gate: Slot
    weight: Tensor
    start: Slot
    x: Slot
    first: Tensor
    z_start: Slot
    out: Slot


@kernel("cpu")
class Pointwise(NamedTuple):
    x: Slot
    activation: str
    slopes: Slot
    times: Slot
    plus: Slot
    out: Slot


@kernel("cpu")
class ByGroup(NamedTuple):
    x: Slot
    size: int
    rule: str
    eps: float
    out: Slot


@kernel("cpu")
class DotPairs(NamedTuple):
    pairs: Tensor
    size: int
    out: Slot


@kernel("cpu")
class NumberVectors(NamedTuple):
    x: Slot
    out: Slot


@kernel("cpu")
class AddPairs(NamedTuple):
    pairs: Tensor
    matrices: Tensor
    weight: Tensor
    size: int
    gates: Slot
    first: Slot
    second: Slot
    out: Slot


@kernel("cpu")
class AddTabledPairs(NamedTuple):
    pairs: Tensor
    table: Tensor
    gates: Slot
    out: Slot


class Program(NamedTuple):
    steps: Tensor
    constants: Tensor
    item_width: int
    tile: int
    result: Slot


@kernel("cpu")
class RankRequest(NamedTuple):
    program: Program
    ids: Tensor
    numbers: Tensor
    columns: Tensor
    out: Tensor


def compiled(steps: Sequence[Record]) -> Tensor:
    """`Program.steps`. It holds the addresses of the steps' tensors, which must outlive it."""
    module = backends.load_native("_cpu", "")
    data = bytearray().join(getattr(module, type(step).__name__)(step) for step in steps)
    return torch.frombuffer(data, dtype=torch.int64).view(len(steps), -1).clone()


class Column(NamedTuple):
    """One of the tensors that a call brings."""

    key: Any  # in the inputs: a field's name, or a ready embedding's index
    per_item: bool
    holds_ids: bool
    shape: tuple[int | None, ...]  # after the first dimension; None takes any length
    numeric: Place | None = None  # a Numeric field's, whose numbers must be standardised


def _arrange(columns: Sequence[Column], signature: Sequence[Any]) -> tuple[int, Tensor] | None:
    """N and `RankRequest.columns` for tensors of these shapes and dtypes, if they are right."""
    for column, (shape, dtype) in zip(columns, signature, strict=True):
        if dtype not in (checks.INTEGERS if column.holds_ids else checks.FLOATS):
            return None
        if len(shape) != 1 + len(column.shape) or (shape[0] != 1 and not column.per_item):
            return None
        if column.shape not in (shape[1:], (None,)):
            return None
    if len(counts := {shape[0] for shape, _ in signature} - {1}) > 1:
        return None
    ends, table = [0, 0], []  # ids and numbers are joined separately
    for column, (shape, _) in zip(columns, signature, strict=True):
        length = shape[1:].numel()
        table.append([ends[column.holds_ids], length, length * (shape[0] != 1)])
        ends[column.holds_ids] += shape.numel()
    return max(counts, default=1), torch.tensor(table, device="cpu")


_SIGNATURE = attrgetter("shape", "dtype")


class Engine:
    """A finished program. `steps` are kept because they own the packed weights."""

    def __init__(
        self, program: Program, steps: Sequence[Record], columns: Sequence[Column]
    ) -> None:
        self.program, self.steps, self.columns = program, steps, columns
        self._keys = [column.key for column in columns]
        self._is_list = isinstance(self._keys[0], int)  # of ready embeddings
        self._arrange = lru_cache(1024)(partial(_arrange, columns))
        self._ids = [i for i, column in enumerate(columns) if column.holds_ids]
        self._numbers = [i for i, column in enumerate(columns) if not column.holds_ids]
        self._reshaped = [(i, c.numeric) for i, c in enumerate(columns) if c.shape or c.numeric]
        self._nothing = torch.empty(0, dtype=torch.float32, device="cpu")

    def __call__(self, backend: backends.CpuBackend, inputs: Any) -> Tensor | None:
        """The logits, or None if the inputs are wrong or are not plain CPU tensors. The ranker
        then runs in plain ops, which take them or say what is wrong."""
        if self._is_list and (isinstance(inputs, Mapping) or len(inputs) != len(self._keys)):
            return None
        try:
            given = [inputs[key] for key in self._keys]
            if not (arranged := self._arrange(tuple(map(_SIGNATURE, given)))):
                return None
            for i, place in self._reshaped:
                given[i] = standardised(place, given[i]) if place else given[i].flatten()
            ids = numbers = self._nothing
            if self._ids:
                ids = torch.cat([given[i] for i in self._ids]).long()
            if self._numbers:
                numbers = torch.cat([given[i] for i in self._numbers]).float()
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            return None
        if not (in_memory([ids, numbers]) and ids.is_cpu and numbers.is_cpu):
            return None
        (count, columns), width = arranged, self.program.result.width
        out = self._nothing.new_empty((count,) if width == 1 else (count, width))
        call = RankRequest(program=self.program, ids=ids, numbers=numbers, columns=columns, out=out)
        try:
            backend.launch(call)
        except IndexError:  # an id is out of range
            return None
        return out
