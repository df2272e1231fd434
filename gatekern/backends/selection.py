"""Chooses the backend for a call."""

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache, partial

import torch

from .base import Backend, Unavailable
from .cpu import INSTRUCTION_SETS, CpuBackend
from .triton import TritonBackend

_LOADERS: dict[str, Callable[[], Backend]] = {
    "triton": TritonBackend,
    "cpu": CpuBackend,
    **{f"cpu:{isa}": partial(CpuBackend, isa) for isa in INSTRUCTION_SETS},
}
_PREFERENCE = {"cpu": ("cpu",), "cuda": ("triton",)}

_failures: dict[tuple[str, str], str] = {}  # (backend, op): why it did not compile
_warned: set[str] = set()


@cache
def load(name: str) -> Backend | str:
    """The backend, or why it is missing."""
    try:
        return _LOADERS[name]()
    except Unavailable as error:
        return str(error)


def usable(name: str, device: str) -> Backend | str:
    """The backend, or why it cannot run tensors on this type of device."""
    backend = load(name)
    if isinstance(backend, str):
        return backend
    if isinstance(backend, TritonBackend) and device == "cpu":
        return (
            backend if backend.interpreted else "it takes CPU tensors only with TRITON_INTERPRET=1"
        )
    expected = "cpu" if isinstance(backend, CpuBackend) else "cuda"
    return backend if device == expected else f"it takes {expected} tensors, not {device} ones"


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"gatekern: {message}", RuntimeWarning, stacklevel=2)


def choose(op: str, device: str, forced: str | None, obstacle: str | None) -> Backend | None:
    """The backend for an op, or None for the reference. `obstacle` rules out every kernel."""
    if forced == "reference":
        return None
    if forced is not None:
        backend = obstacle or usable(forced, device)
        if isinstance(backend, str):
            raise Unavailable(f"the forced backend {forced!r} cannot run {op}: {backend}")
        return backend
    if obstacle is not None:
        warn_once(f"{op} uses the slower 'reference' backend, because {obstacle}")
        return None

    chosen, causes = None, []
    for name in _PREFERENCE.get(device, ()):
        backend = _failures.get((name, op)) or usable(name, device)
        if not isinstance(backend, str):
            chosen = backend
            break
        causes.append(f"{name!r} cannot run: {backend}")
    if causes:
        warn_once(
            f"using the {chosen.name if chosen else 'reference'!r} backend. " + ". ".join(causes)
        )
    return chosen


def retire(backend: Backend, op: str, cause: Exception) -> None:
    """Stops choosing a backend for an op whose kernel it could not compile."""
    _failures.setdefault((backend.name, op), str(cause))


_cpu = load("cpu")
DEFAULT_CPU = None if isinstance(_cpu, str) else _cpu

# A constant, because torch.compile must know this without importing anything.
HAS_KERNELS = {
    "cpu": DEFAULT_CPU is not None,
    "cuda": torch.backends.cuda.is_built() and importlib.util.find_spec("triton") is not None,
}
