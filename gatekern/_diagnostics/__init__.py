"""The commands of `python -m gatekern`. This file is `info`: versions, and each backend's state."""

import importlib.metadata
import platform
from pathlib import Path

import torch

from .._version import __version__
from ..runtime import selection
from ..runtime.backends import INSTRUCTION_SETS, CpuBackend, CudaBackend, TritonBackend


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
        "forced backend": selection.forced_backend() or "none",
        **{f"backend {name}": _state(name) for name in ("triton", "cuda", "cpu")},
        "backend reference": "ready",
    }
    return "\n".join(f"{label:<18} {text}" for label, text in rows.items())
