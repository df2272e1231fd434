"""The three backends that have kernels: C++ on the CPU, and CUDA and Triton on a GPU.

A constructor loads its backend, or raises Unavailable with the reason. selection.py calls them.
"""

import importlib
import importlib.metadata
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from . import private
from .records import Record, attach, empty, leaves

if TYPE_CHECKING:
    from .plans import Recorder

_PACKAGE = Path(__file__).resolve().parents[1]


class Unavailable(RuntimeError):
    """A backend cannot run. The message says why."""


class CompileFailure(Unavailable):
    """Triton could not turn a kernel into code that this GPU can load."""


def load_native(name: str, when_missing: str) -> ModuleType:
    try:
        return importlib.import_module(f"gatekern.{name}")
    except ModuleNotFoundError:
        raise Unavailable(_shadowed(name) or when_missing) from None
    except ImportError as error:
        raise Unavailable(f"gatekern.{name} was built but does not load: {error}") from error


def _shadowed(name: str) -> str | None:
    """What to tell a user who has installed the module, but imports a checkout without it."""
    for distribution in importlib.metadata.distributions(name="gatekern"):
        installed = Path(str(distribution.locate_file("gatekern"))).resolve()
        if installed != _PACKAGE and any(installed.glob(f"{name}.*")):
            return (
                f"the unbuilt checkout {_PACKAGE} shadows the build installed at {installed}; "
                "run Python from another folder, or build the checkout with `pip install -e .`"
            )
    return None


INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # in the order of csrc/cpu/entry.h


class CpuBackend:
    """gatekern._cpu, held to one instruction set: by default, the widest that runs here."""

    on_gpu = False
    empty = staticmethod(empty)

    def __init__(self, instruction_set: str | None = None) -> None:
        module = load_native(
            "_cpu", "the C++ kernels are not built for this Python; run `pip install .`"
        )
        attach("cpu", module)
        supported = module.instruction_sets()
        instruction_set = instruction_set or supported[-1]
        if instruction_set not in supported:
            raise Unavailable(f"this processor runs {', '.join(supported)}, not {instruction_set}")
        self.name = f"cpu:{instruction_set}"
        self.threaded: bool = module.openmp
        self._isa = INSTRUCTION_SETS.index(instruction_set)
        self._kernels = vars(module)

    def launch(self, record: Record) -> None:
        # The count is read on every call: a cached one would hang forked DataLoader workers.
        self._kernels[type(record).__name__](self._isa, get_num_threads(), record)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        function(*arguments)


STREAM = object()  # among a planned launch's arguments, stands for the current stream


@dataclass(frozen=True)
class Float:
    """While a pass is planned, stands for the float at this place among the call's values."""

    place: int


class Bundle(NamedTuple):
    """Arguments that a planned launch takes as one tuple."""

    arguments: Record


class GpuBackend(ABC):
    """A GPU backend runs nothing itself. It adds launches to the plan that is being recorded."""

    name: str
    interpreted = False  # the kernels are simulated on the CPU, and take CPU tensors

    @abstractmethod
    def stream_reader(self) -> Callable[[int], int]:
        """A function from a device's index to its current stream."""

    @abstractmethod
    def prepare(self, record: Record, device: int, steps: "Recorder") -> None:
        """Adds the launches of the record's kernel to `steps`, or raises CompileFailure."""


def _why_not_built() -> str:
    try:
        reason = getattr(load_native("_cpu", ""), "without_cuda", None)
    except Unavailable:
        reason = None
    if reason is None:
        return "the CUDA kernels are not built for this Python; run `pip install .`"
    return f"the CUDA kernels were not built, because {reason}"


class CudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self) -> None:
        if torch.version.hip is not None:
            raise Unavailable("this PyTorch is built for AMD GPUs")
        self._module = load_native("_cuda", _why_not_built())
        attach("gpu", self._module)
        self.current_stream = private.stream_reader()
        self.built_for: str = self._module.built_for
        # PyTorch may have a GPU whose driver is too old for the toolkit that built these kernels.
        if torch.cuda.is_available() and (problem := self._module.driver_problem()):
            raise Unavailable(f"it was built by {self.built_for}, and CUDA says: {problem}")

    def stream_reader(self) -> Callable[[int], int]:
        return self.current_stream

    def prepare(self, record: Record, device: int, steps: "Recorder") -> None:
        launch = getattr(self._module, type(record).__name__)(device, record)
        varying = [v for v in leaves(record) if isinstance(v, (Tensor, Float, float))]
        steps.add_launch(launch, STREAM, *varying)


# A compiled kernel's own entry point is no public interface. Other versions go through the JIT.
TESTED_VERSIONS = ("3.6", "3.7", "3.8")


class _Pointer:
    """Stands for a tensor in Triton's compiler, which may see only its dtype and alignment."""

    def __init__(self, dtype: torch.dtype, misalignment: int) -> None:
        self.dtype, self.data_ptr = dtype, lambda: 16 + misalignment


def _through_the_jit(launch: Any, *values: Any) -> None:
    launch.kernel[launch.grid](**dict(zip(launch.arguments, values, strict=True)))


@cache
def launcher_of(record: type) -> Callable[[Any], Any]:
    """For the record `AddUp` of ops/sums.py, the function `add_up` of kernels/sums.py."""
    module = importlib.import_module(f"gatekern.kernels.{record.__module__.rpartition('.')[2]}")
    return getattr(module, re.sub(r"(?<!^)(?=[A-Z])", "_", record.__name__).lower())


class TritonBackend(GpuBackend):
    name = "triton"

    def __init__(self) -> None:
        try:
            triton = importlib.import_module("triton")
        except Exception as error:
            raise Unavailable(f"Triton cannot be imported: {error}") from error
        self._triton = triton
        self.interpreted = self._interpreter = triton.knobs.runtime.interpret
        self.version = ".".join(triton.__version__.split(".")[:2])
        self._started = False
        self._failures: dict[object, str] = {}  # kept, so that no new batch size retries one

    def stream_reader(self) -> Callable[[int], int]:
        if self._interpreter or not self._started:
            return lambda _: 0  # no launch will read it
        return self._triton.runtime.driver.active.get_current_stream

    def _compile(self, launch: Any, device: int, steps: "Recorder") -> Any:
        """Compiles and loads a launch's kernel. Arguments in capitals are its constants."""
        arguments, variant = dict(launch.arguments), [launch.kernel, device]
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                arguments[name] = _Pointer(value.dtype, steps.misalignment(value))
                variant.append((value.dtype, steps.misalignment(value)))
            elif isinstance(value, Float):
                arguments[name] = 0.0
            elif name.isupper() or value is None:
                variant.append((name, value))
        if (failure := self._failures.get(tuple(variant))) is not None:
            raise CompileFailure(failure)
        try:  # This starts the driver, writes to the cache and loads the kernel. It runs nothing.
            compiled = launch.kernel.warmup(grid=launch.grid, **arguments)
            compiled[launch.grid]
        except Exception as error:
            failure = f"Triton could not compile or load {launch.kernel.__name__}: {error}"
            self._failures[tuple(variant)] = failure
            raise CompileFailure(failure) from error
        # Triton unloads a kernel that its cache drops, as when two threads compile it at once. A
        # plan or a CUDA graph may still launch it, so it lives as long as that cache does.
        vars(launch.kernel).setdefault("gatekern_loaded", set()).add(compiled)
        self._started = True
        return compiled

    def prepare(self, record: Record, device: int, steps: "Recorder") -> None:
        for launch in launcher_of(type(record))(record):
            compiled = None if self._interpreter else self._compile(launch, device, steps)
            if compiled is None or self.version not in TESTED_VERSIONS:
                steps.call(partial(_through_the_jit, launch), *launch.arguments.values())
            else:
                steps.add_launch(*self._entry(compiled, launch))

    def _entry(self, compiled: Any, launch: Any) -> tuple[Any, ...]:
        """The function that launches a compiled kernel, then its arguments."""
        launcher = compiled.run
        head: tuple[Any, ...] = (*launch.grid, STREAM, compiled.function)
        middle = compiled.packed_metadata, None, None, None  # the last three are for profilers
        values = tuple(launch.arguments[name] for name in launch.kernel.arg_names)
        metadata = compiled.metadata
        if (
            metadata.target.backend != "cuda"
            or metadata.instrumentation_mode
            or metadata.global_scratch_size
        ):
            return launcher, *head, *middle, *values
        # The launcher's Python layer only finds scratch memory, and takes twice as long as its C.
        head += launcher.launch_cooperative_grid, launcher.launch_pdl
        if self.version == "3.6":
            return launcher.launch, *head, None, None, *middle, *values
        types = launcher.arg_annotations, launcher.kernel_signature
        return launcher.launch, *head, *middle, None, None, *types, Bundle(values)
