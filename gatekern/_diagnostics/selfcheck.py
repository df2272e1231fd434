"""`python -m gatekern info`.

`python -m gatekern selfcheck`: the default and each backend that runs here, against float64.
"""

import importlib.metadata
import platform
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from .._version import __version__
from ..optim import RowwiseAdagrad, TableAdam
from ..runtime import selection
from ..runtime.backends import INSTRUCTION_SETS, CpuBackend, CudaBackend, TritonBackend
from ..runtime.selection import forced_backend, use_backend
from . import accuracy
from .cases import Case, samples


def no_gpu() -> str | None:
    """Why PyTorch has no GPU to offer, if so."""
    if not torch.backends.cuda.is_built():
        return "this PyTorch is a CPU build"
    return None if torch.cuda.is_available() else "PyTorch finds no GPU or no driver"


def _state(name: str) -> str:
    backend = selection.load(name)
    if isinstance(backend, str):
        return f"missing: {backend}"
    if isinstance(backend, CpuBackend):
        sets = [
            isa for isa in INSTRUCTION_SETS if not isinstance(selection.load(f"cpu:{isa}"), str)
        ]
        threads = (
            f"{torch.get_num_threads()} threads"
            if backend.threaded
            else "1 thread (built without OpenMP)"
        )
        return f"ready: {sets[-1]} (of {', '.join(sets)}), {threads}"
    if isinstance(backend, TritonBackend) and backend.interpreted:
        return "ready: interpreted, because TRITON_INTERPRET is set"
    origin = f"built by {backend.built_for}" if isinstance(backend, CudaBackend) else "installed"
    return f"idle: {origin}, but {reason}" if (reason := no_gpu()) else f"ready: {origin}"


def report() -> str:
    triton = [d.version for d in importlib.metadata.distributions(name="triton")]
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    rows = {
        "gatekern": f"{__version__} at {Path(__file__).resolve().parents[1]}",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "triton": triton[0] if triton else "not installed",
        "gpu": ", ".join(gpus) or "none",
        "forced backend": forced_backend() or "none",
        **{f"backend {name}": _state(name) for name in ("triton", "cuda", "cpu")},
        "backend reference": "ready",
    }
    return "\n".join(f"{label:<18} {text}" for label, text in rows.items())


TYPES = (torch.float32, torch.float16, torch.bfloat16)
Measure = Callable[[torch.dtype, str], list[accuracy.Error]]


def _where(name: str) -> tuple[str, int] | str:
    """A backend's device and batch size, or why it cannot run."""
    if name in ("default", "reference"):
        return "cpu" if no_gpu() else "cuda", 1031
    backend = selection.load(name)
    if isinstance(backend, str):
        return backend
    if getattr(backend, "interpreted", False):
        return "cpu", 19
    return ("cpu", 1031) if name.startswith("cpu") else no_gpu() or ("cuda", 1031)


def _measure(build: Callable[..., Case], dtype: torch.dtype, device: str) -> list[accuracy.Error]:
    return accuracy.measure(build(types=(dtype, dtype)).to(device).learning())


def _rows(batch: int) -> dict[str, Sequence[Measure]]:
    rows: dict[str, Sequence[Measure]] = {
        op: [partial(_measure, build) for build in builders]
        for op, builders in samples(batch).items()
    }
    for rule in (TableAdam, RowwiseAdagrad):
        rows[rule.__name__] = [
            partial(accuracy.measure_optimizer, rule, count=8 * batch, width=width)
            for width in (10, 16)
        ]
    return rows


def _check(measures: Sequence[Measure], dtype: torch.dtype, device: str) -> tuple[str, str]:
    """The worst error as a share of its tolerance, and what is wrong, if anything."""
    errors = []
    try:
        for measure in measures:
            errors += measure(dtype, device)
    except Exception as error:  # a kernel that cannot run is a finding, and the others still run
        return "FAILED", f"{type(error).__name__}: {error}"
    if wrong := [e for e in errors if not e.ok]:
        return "MISMATCH", ", ".join(
            f"{e.name} is off by {e.relative:.2g} (allowed {e.allowed:g})" for e in wrong
        )
    return f"ok {max(e.relative / e.allowed for e in errors):.0%}", ""


def run() -> bool:
    """Prints the table. Returns whether all is well."""
    print("Results and gradients against float64: the worst error, as a share of its tolerance.\n")
    print(f"{'backend':<14}{'device':<8}{'op':<22}" + "".join(f"{str(t)[6:]:<10}" for t in TYPES))
    faults = [] if selection.DEFAULT_CPU else [f"cpu: {selection.load('cpu')}"]
    cpus = [f"cpu:{isa}" for isa in INSTRUCTION_SETS[::-1]]
    for name in ("default", "triton", "cuda", *cpus, "reference"):
        if isinstance(where := _where(name), str):
            print(f"{name:<14}not checked: {where}")
            continue
        device, batch = where
        for op, measures in _rows(batch).items():
            with nullcontext() if name == "default" else use_backend(name):
                found = {dtype: _check(measures, dtype, device) for dtype in TYPES}
            cells = "".join(f"{cell:<10}" for cell, _ in found.values())
            print(f"{name:<14}{device:<8}{op:<22}{cells}".rstrip(), flush=True)
            faults += [f"{name}, {op}, {dtype}: {why}" for dtype, (_, why) in found.items() if why]
    print("", *faults, f"{len(faults)} failed" if faults else "all passed", sep="\n")
    return not faults
