"""The host's time for forward plus backward on each GPU backend, measured with no GPU.

The tensors are tiny and on the CPU, and launches do nothing: Triton's own launcher calls a stand-in
driver, and the CUDA binding is built over empty kernels. Eager PyTorch runs on the same tensors.
"""

import importlib.util
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pybind11
from bench_ops import step
from measuring import Sampler, fastest
from workloads import Workload

import gatekern
from gatekern.runtime import plans, selection
from gatekern.runtime.op import OPS

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))


@cache
def _install_idle_cuda() -> None:
    folders = ROOT / "csrc", ROOT / "tests/cuda_shim", pybind11.get_include()
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, "_cuda.so")
        flags = [
            "-O2",
            "-std=c++17",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            '-DGK_BUILT_FOR="nothing"',
        ]
        flags += [f"-I{path}" for path in (*folders, sysconfig.get_path("include"))]
        subprocess.run(["c++", *flags, ROOT / "bench/idle_cuda.cpp", "-o", module], check=True)
        spec = importlib.util.spec_from_file_location("gatekern._cuda", module)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    backend = selection.load("cuda")
    assert backend.built_for == "nothing", "the real CUDA module was loaded first"
    backend.interpreted, backend.current_stream = True, lambda _: 0


@contextmanager
def _idle(backend: str) -> Iterator[None]:
    if backend == "cuda":
        _install_idle_cuda()
    plans.clear()
    with importlib.import_module("ptx").dry(), ExitStack() as stack:
        for op in OPS.values():  # the host reads no ids from a GPU
            stack.enter_context(patch.object(op, "indices", lambda _: []))
        yield
    plans.clear()


def host_time(workload: Workload, backend: str, rounds: int = 15) -> tuple[float, float]:
    """Our seconds for one of TINY, and their share of eager's, from alternating rounds."""
    case = workload.build().learning()
    eager = fastest([Sampler(step(replace(case, op=f), True), "cpu") for f in workload.formulas])
    with _idle(backend), gatekern.use_backend(backend):
        ours = Sampler(step(case, True), "cpu")
        times = [(ours.seconds(), eager.seconds()) for _ in range(rounds)]
    return statistics.median(a for a, _ in times), statistics.median(a / b for a, b in times)
