"""The time that an op cannot go under on a CPU, and the copy rate that it is held to on a GPU.

PyTorch's copy is no bound on a CPU: a kernel can bypass the cache, ask for huge pages and find its
inputs still cached. The bare loops do all of that, compute nothing, and count their best run.
"""

import ctypes
import mmap
import subprocess
import tempfile
import timeit
from functools import cache
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import torch
from measuring import Sampler, Step
from workloads import Workload

from gatekern._diagnostics.accuracy import Case
from gatekern.ops.blas import product_type

HERE = Path(__file__).resolve().parent
LINE, LINES_PER_STEP, HUGE_PAGE = 64, 12, 2**21


class Pass(NamedTuple):
    """What forward or backward cannot avoid."""

    read: int
    written: int
    operations: int


def passes(workload: Workload, case: Case, backward: bool) -> list[Pass]:
    """Each pass reads each input once, or a table's distinct rows. Each result is written once and
    its gradient read once. Each input's gradient is written whole."""
    inputs = {name: t.nbytes for name, t in case.tensors.items()}
    if "ids" in inputs:
        rows = len(case.tensors["ids"].unique())
        inputs |= {k: rows * case.tensors[k][0].nbytes for k in {"weight", "gates"} & set(inputs)}
    read, results = sum(inputs.values()), sum(result.nbytes for result in case())
    gradients = sum(t.nbytes for t in case.tensors.values() if t.requires_grad)
    both = [
        Pass(read, results, workload.operations),
        Pass(read + results, gradients, 2 * workload.operations),
    ]
    return both if backward else both[:1]


def traffic(work: list[Pass]) -> int:
    return sum(p.read + p.written for p in work)


@cache
def _bare_loops() -> ctypes.CDLL:
    flags = "-O2 -std=c++17 -march=native -fopenmp -shared -fPIC -DGK_TARGET=bare"
    with tempfile.TemporaryDirectory() as folder:
        files = [f"-I{HERE.parent / 'csrc'}", HERE / "bare_loops.cpp", "-o", f"{folder}/loops.so"]
        subprocess.run(["c++", *flags.split(), *files], check=True)
        loops = ctypes.CDLL(f"{folder}/loops.so")
    size, pointer, flag, threads = ctypes.c_int64, ctypes.c_void_p, ctypes.c_bool, ctypes.c_int
    loops.move_lines.argtypes = pointer, size, pointer, size, size, size, flag, flag, threads
    loops.multiply_add.argtypes, loops.multiply_add.restype = (size, ctypes.c_float, threads), size
    return loops


def _best_seconds(step: Step, runs: int) -> float:
    return min(timeit.repeat(step, number=1, repeat=runs))


def _on_huge_pages(size: int) -> torch.Tensor:
    memory = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % HUGE_PAGE :].fill_(1)  # untouched pages would all be one


def moving_seconds(read: int, written: int) -> float:
    """The best of several ways to read and write that much, rounded down, again and again."""
    steps = max(1, max(read, written) // (LINE * LINES_PER_STEP))
    source, target = _on_huge_pages(read), _on_huge_pages(written)
    lines = source.data_ptr(), read // LINE // steps, target.data_ptr(), written // LINE // steps
    move, backwards, threads = _bare_loops().move_lines, cycle([0, 1]), torch.get_num_threads()
    runs = 8 if read + written < 2**28 else 2
    return min(
        _best_seconds(lambda way=way: move(*lines, steps, *way, next(backwards), threads), runs)
        for way in product((1, 2, 4), (False, True))
    )


@cache
def arithmetic_rate(dtype: torch.dtype = torch.float32) -> float:
    """Operations per second: the vector units' peak, or in half precision the library's if more."""
    if dtype != torch.float32:
        a = torch.rand(2048, 2048).to(dtype)
        return max(2 * len(a) ** 3 / _best_seconds(lambda: a @ a, 10), arithmetic_rate())

    def multiply_add() -> int:
        return _bare_loops().multiply_add(200_000, 0.5, torch.get_num_threads())

    return multiply_add() / _best_seconds(multiply_add, 200)


def seconds(work: list[Pass], case: Case) -> float:
    """Each pass takes its bytes' time or its arithmetic's, whichever is longer."""
    first = next(t for t in case.tensors.values() if t.is_floating_point())
    rate = arithmetic_rate(product_type(first, first))
    return sum(max(moving_seconds(p.read, p.written), p.operations / rate) for p in work)


@cache
def gpu_copy_rate() -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the cache."""
    source = torch.rand(2**28, device="cuda")
    target = torch.empty_like(source)
    copy = Sampler(lambda: target.copy_(source), "cuda")
    return 2 * source.nbytes / min(copy.seconds() for _ in range(7))
