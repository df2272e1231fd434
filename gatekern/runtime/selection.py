"""Which backend takes a call.

One that `use_backend` or GATEKERN_BACKEND forces must run, or the call raises. Otherwise the first
of the device's backends that can run takes the call, with one warning if it is not the best.
"""

import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial

import torch

from .backends import (
    INSTRUCTION_SETS,
    CpuBackend,
    CudaBackend,
    GpuBackend,
    TritonBackend,
    Unavailable,
)

Loaded = CpuBackend | GpuBackend

_LOADERS: dict[str, Callable[[], Loaded]] = {
    "triton": TritonBackend,
    "cuda": CudaBackend,
    "cpu": CpuBackend,
    **{f"cpu:{isa}": partial(CpuBackend, isa) for isa in INSTRUCTION_SETS},
}
NAMES = (*_LOADERS, "reference")
_PREFERENCE = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}

_warned: set[str] = set()


@cache
def load(name: str) -> Loaded | str:
    """The backend, or why it is missing."""
    try:
        return _LOADERS[name]()
    except Unavailable as error:
        return str(error)


def usable(name: str, device: str) -> Loaded | str:
    """The backend, or why it cannot run tensors on this type of device."""
    backend = load(name)
    if isinstance(backend, str):
        return backend
    if isinstance(backend, GpuBackend) and backend.interpreted and device == "cpu":
        return backend
    expected = "cuda" if isinstance(backend, GpuBackend) else "cpu"
    if device == expected:
        return backend
    hint = " (TRITON_INTERPRET=1 simulates it on the CPU)" if name == "triton" else ""
    return f"it takes {expected} tensors, not {device} ones{hint}"


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"gatekern: {message}", RuntimeWarning, stacklevel=2)


def choose(
    op: str, device: str, forced: str | None, obstacle: str | None, failed: Mapping[str, str] = {}
) -> Loaded | None:
    """The backend for a call, or None for the reference.

    `obstacle` is a reason why no kernel can take the call. `failed` holds, by backend, the reason
    why that backend could not compile it.
    """
    if forced == "reference":
        return None
    if forced is not None:
        backend = obstacle or usable(forced, device)
        if isinstance(backend, str):
            raise Unavailable(f"the forced backend {forced!r} cannot run {op}: {backend}")
        return backend
    if obstacle is not None:
        _warn_once(op, f"{op} uses the slower 'reference' backend, because {obstacle}")
        return None

    chosen, causes = None, []
    for name in _PREFERENCE.get(device, ()):
        backend = failed.get(name) or usable(name, device)
        if not isinstance(backend, str):
            chosen = backend
            break
        causes.append(f"{name!r} cannot run: {backend}")
    if causes:
        name = chosen.name if chosen else "reference"
        _warn_once(f"{device} to {name}", f"using the {name!r} backend. " + ". ".join(causes))
    return chosen


_cpu = load("cpu")
DEFAULT_CPU = _cpu if isinstance(_cpu, CpuBackend) else None

# By device type. It is a constant, because Dynamo cannot trace the import of a backend.
HAS_KERNELS = {
    "cpu": DEFAULT_CPU is not None,
    "cuda": any(importlib.util.find_spec(name) for name in ("triton", "gatekern._cuda")),
}


def _checked_name(source: str, name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}; got {name!r}")
    return name


_default = os.environ.get("GATEKERN_BACKEND") or None
if _default is not None:
    _checked_name("GATEKERN_BACKEND", _default)


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = _default


_forced = _Forced()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces one backend for the ops that this thread calls inside a `with` block.

    Without it, each op takes the best backend that can run. Force one to compare results or
    timings. The environment variable GATEKERN_BACKEND does the same for a whole process.

    Backward uses the backend of its forward, and inside the block it runs on the calling thread.
    Activation checkpointing runs forward again, so with it the block must enclose backward too.
    Tensor subclasses, export, `jit.trace` and `torch.func` take "reference" whatever is forced.

    Args:
        name: "triton" or "cuda" for the GPU kernels, "cpu" for the C++ kernels, or "reference" for
            the op's formula in plain PyTorch. "cpu:avx512", "cpu:avx2" and "cpu:portable" hold the
            C++ kernels to one instruction set.

    Returns:
        A context manager, which restores the earlier choice when its block ends.

    Raises:
        ValueError: On entering the block, if the name is unknown.
        RuntimeError: From an op inside the block, if the backend cannot run it. The message says
            why.

    Example:
        >>> h, z = torch.randn(4, 8), torch.randn(4, 8)
        >>> with gatekern.use_backend("reference"):
        ...     expected = gatekern.gate_multiply(h, z)
        >>> torch.allclose(gatekern.gate_multiply(h, z), expected)
        True
    """
    outer, _forced.name = _forced.name, _checked_name("backend", name)
    try:
        # On a GPU, checkpointing would recompute in autograd's own thread, which has no block.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _forced.name = outer


def forced_backend() -> str | None:
    return _forced.name


def allows_cpu_kernels() -> bool:
    """Whether a route that only the CPU's kernels have may be taken, as no other is forced."""
    return (_forced.name or "cpu").startswith("cpu")
