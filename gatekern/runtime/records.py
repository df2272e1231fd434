"""Each kernel takes one NamedTuple. Its C++ twin in csrc/params has the same name and fields.

Build records by keyword. The native modules read them by position, which is safe because the two
lists of fields are compared as soon as both exist.

What every backend offers to the ops.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, NoneType
from typing import Any, Protocol, TypeVar, get_args, get_type_hints

import torch
from torch import Tensor

Record = tuple[Any, ...]
RecordType = TypeVar("RecordType", bound=type[Record])

KERNELS: dict[str, dict[str, type[Record]]] = {"cpu": {}, "gpu": {}}  # by the record's name
_modules: dict[str, ModuleType] = {}


def field_types(record: type) -> dict[str, tuple[type, bool]]:
    """Each field's type, and whether it may be None."""
    hints = {name: get_args(hint) or (hint,) for name, hint in get_type_hints(record).items()}
    return {name: (types[0], NoneType in types) for name, types in hints.items()}


def _describe(record: type) -> list[tuple[str, object]]:
    return [
        (name, _describe(kind) if issubclass(kind, tuple) else kind.__name__)
        for name, (kind, _) in field_types(record).items()
    ]


def _compare(record: type, module: ModuleType) -> None:
    built = vars(module).get("records", {}).get(record.__name__)
    if built != _describe(record):
        raise ImportError(
            f"{module.__name__} does not match the Python code; run `pip install .` again. "
            f"{record.__name__} is {built} there, and {_describe(record)} in Python"
        )


def kernel(*devices: str) -> Callable[[RecordType], RecordType]:
    """Marks a record as that of a kernel for "cpu", "gpu" or both."""

    def register(record: RecordType) -> RecordType:
        for device in devices:
            KERNELS[device][record.__name__] = record
            if device in _modules:
                _compare(record, _modules[device])
        return record

    return register


def attach(device: str, module: ModuleType) -> None:
    """Holds a native module to this device's records, those yet to be defined included."""
    for record in KERNELS[device].values():
        _compare(record, module)
    _modules[device] = module


def leaves(record: Record) -> Iterator[Any]:
    """Its values in order, with those of any record inside it."""
    for value in record:
        yield from leaves(value) if isinstance(value, tuple) else [value]


class Allocator(Protocol):
    def __call__(
        self, like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """A contiguous tensor on the device of `like`, by default with its shape and dtype."""


def empty(
    like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if shape is None:
        return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device)


class Backend(Protocol):
    """The three things that a pass may do, besides taking views.

    The CPU does them at once. A GPU writes them down, on tensors that have no values, and repeats
    them on each call. So on a GPU a pass may neither call PyTorch itself nor compute with a float.
    """

    name: str
    on_gpu: bool

    @property
    def empty(self) -> Allocator: ...

    def launch(self, record: Record) -> None:
        """Runs the record's kernel."""

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Runs a function that writes into some of its arguments."""


class Steps(Protocol):
    """The plan that a GPU backend adds a kernel's launches to."""

    def add_launch(self, launch: Callable[..., object], *arguments: Any) -> None:
        """It is called with an address for each tensor, and the stream for `STREAM`."""

    def call(self, function: Callable[..., object], *arguments: Any) -> None: ...

    def misalignment(self, t: Tensor) -> int:
        """The tensor's address, modulo 16."""


STREAM = object()


class GpuBackend(ABC):
    name: str
    interpreted = False  # the kernels are simulated on the CPU, and take CPU tensors

    @abstractmethod
    def stream_reader(self) -> Callable[[int], int]:
        """A function from a device's index to its current stream."""

    @abstractmethod
    def prepare(self, record: Record, device: int, steps: Steps) -> None:
        """Adds the launches of the record's kernel, or raises CompileFailure."""


class Unavailable(RuntimeError):
    """A backend cannot run. The message says why."""


class CompileFailure(Unavailable):
    """Triton could not turn a kernel into code that this GPU can load."""
