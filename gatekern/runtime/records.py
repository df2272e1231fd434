"""Records, which are the kernels' arguments, and the `Backend` that a pass hands them to.

Each kernel takes one NamedTuple. Its C++ struct in csrc/params has the same name and fields. Python
builds records by keyword. The native modules read them by position, which is safe because the two
lists of fields are compared as soon as both exist.
"""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, NoneType
from typing import Any, Generic, Protocol, TypeVar, get_args, get_type_hints

import torch
from torch import Tensor

Record = tuple[Any, ...]
Values = Sequence[Any]
Call = TypeVar("Call")
RecordType = TypeVar("RecordType", bound=type[Record])

KERNELS: dict[str, dict[str, type[Record]]] = {"cpu": {}, "gpu": {}}  # by the record's name
_modules: dict[str, ModuleType] = {}


class Pass(Record, Generic[Call]):
    """For annotations: a record that `Op` derives. It has `call`, and tensors by their names."""

    call: Call

    def __getattr__(self, name: str) -> Any: ...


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
    """Compares a native module with this device's records, now and as more are defined."""
    for record in KERNELS[device].values():
        _compare(record, module)
    _modules[device] = module


def leaves(record: Record) -> Iterator[Any]:
    """A record's values in order, with those of any record inside it."""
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

    `CpuBackend` does them at once. For a GPU, `plans.Recorder` writes them down, on tensors that
    have no values. So on a GPU a pass may neither call PyTorch itself nor compute with a float.
    """

    name: str
    on_gpu: bool

    @property
    def empty(self) -> Allocator: ...

    def launch(self, record: Record) -> None:
        """Runs the record's kernel."""

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Runs a function that writes into some of its arguments."""
