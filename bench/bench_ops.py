"""Each op on each backend, in rounds that alternate with eager PyTorch and torch.compile."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import baselines
import floor
import pytest
import torch
from measuring import Sampler, Step, alternate, count_rounds, fastest, peaks, without_onednn
from torch import Tensor
from workloads import Workload

import gatekern
from gatekern._diagnostics import accuracy
from gatekern._diagnostics.accuracy import Case
from gatekern.ops.blas import product_type
from gatekern.runtime.selection import forced_backend

DEFAULT_BACKEND = {"cpu": "cpu", "cuda": "triton"}
CHECKED_ELEMENTS = 2**22  # of a result, against float64
EMULATED_OPERATIONS = 10**8  # more take many seconds in half precision, without the instructions


def _read(tensors: Iterable[Tensor]) -> None:
    for t in tensors:
        t.detach().sum()


def step(
    case: Case, backward: bool, consumer: bool = False, grads: list[Tensor] | None = None
) -> Step:
    """The consumer reads each result before backward, and each gradient after it."""
    op, arguments = case.op, case.tensors | case.options
    if not backward:
        return torch.no_grad()(lambda: op(**arguments))
    leaves = [t for t in case.tensors.values() if t.requires_grad]
    grads = grads or accuracy.random_gradients(case())
    if not consumer:
        return lambda: torch.autograd.grad(op(**arguments), leaves, grads)

    def consumed() -> None:
        _read(results := case())
        _read(torch.autograd.grad(results, leaves, grads))

    return consumed


def _spellings(workload: Workload, case: Case) -> list[baselines.Formula]:
    first = next(t for t in case.tensors.values() if t.is_floating_point())
    if product_type(first, first, first.is_cuda) == first.dtype:
        return list(workload.formulas)
    as_given = workload.formulas if workload.operations < EMULATED_OPERATIONS else ()
    return [*as_given, *map(baselines.widened, workload.formulas)]


class Contest:
    """One workload's inputs and rivals, and the checks that all give the right answer."""

    def __init__(
        self, workload: Workload, device: str, dtype: torch.dtype, graphed: bool, compiled: bool
    ) -> None:
        torch.compiler.reset()
        self.batch, self.device, self.graphed = workload.batch, device, graphed
        self.case = workload.build(types=(dtype, dtype)).to(device).learning()
        self.grads = accuracy.random_gradients(self.case())
        self.in_float32 = None if dtype == torch.float32 else workload.build().to(device)
        self.formulas = {"eager": _spellings(workload, self.case)}
        if compiled:
            self.formulas["compiled"] = [
                torch.compile(f, fullgraph=True, dynamic=False) for f in self.formulas["eager"]
            ]
        self._checked: set[object] = set()

    def check_ours(self, backend: str) -> None:
        """Against float64, on the first samples of a large batch."""
        if backend in self._checked:
            return
        self._checked.add(backend)
        case = self.case
        if (size := self.grads[0].numel()) > CHECKED_ELEMENTS:
            count = self.batch * CHECKED_ELEMENTS // size
            samples = {k: t[:count] for k, t in case.tensors.items() if k not in case.summed}
            case = replace(case, tensors=case.tensors | samples).learning()
        assert [error for error in accuracy.measure(case) if not error.ok] == []

    def check_rival(self, formula: baselines.Formula) -> None:
        """Against ours, on the whole batch. In half precision a rival rounds too often for that."""
        if self.in_float32 or formula in self._checked:
            return
        self._checked.add(formula)
        cases = self.case, replace(self.case, op=formula)
        ours, theirs = (accuracy.evaluate(case, lambda _: self.grads)[0] for case in cases)
        for name, t in ours.items():
            assert torch.dist(t, theirs[name]) <= 1e-3 * t.norm(), name

    def step(self, formula: baselines.Formula, mode: str) -> Step:
        # New leaves: autograd ties a leaf to the stream that first used it.
        case = replace(self.case, op=formula).learning()
        return step(case, mode != "forward", mode == "consumer", self.grads)

    def rivals(self, mode: str) -> dict[str, Sampler]:
        rivals = {}
        for name, formulas in self.formulas.items():
            spellings = {self.sampler(self.step(f, mode)): f for f in formulas}
            rivals[name] = fastest(list(spellings))
            self.check_rival(spellings[rivals[name]])
        if self.in_float32:
            wide = step(self.in_float32.learning(), mode != "forward", mode == "consumer")
            rivals["float32"] = self.sampler(wide)
        return rivals

    def ours(self, mode: str) -> Sampler:
        ours = self.step(self.case.op, mode)
        return self.sampler(without_onednn(ours) if mode == "without_onednn" else ours)

    def sampler(self, step: Step) -> Sampler:
        return Sampler(step, self.device, self.graphed)


@contextmanager
def as_users_run(backend: str, device: str) -> Iterator[None]:
    """Nothing is forced where the default is the backend to time. Autograd keeps its threads."""
    is_default = backend == DEFAULT_BACKEND[device] and not forced_backend()
    with (
        nullcontext() if is_default else gatekern.use_backend(backend),
        torch.autograd.set_multithreading_enabled(True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "gatekern: ")  # as a fall to another backend would
        yield


_contest = lru_cache(maxsize=1)(Contest)


def bench_op(
    benchmark: Any,
    suite: str,
    workload: Workload,
    mode: str,
    backend: str,
    device: str,
    pytestconfig: pytest.Config,
) -> None:
    option = pytestconfig.option
    compiled = option.compile == "always" or (option.compile == "auto" and suite != "batches")
    contest = _contest(workload, device, getattr(torch, option.dtype), option.cuda_graphs, compiled)
    if benchmark.disabled:  # this fills the compilers' caches, and times nothing
        with as_users_run(backend, device):
            contest.check_ours(backend)
        benchmark(lambda: [contest.step(f, mode)() for f in contest.formulas.get("compiled", ())])
        return

    with as_users_run(backend, device):
        contest.check_ours(backend)
        work = floor.passes(workload, contest.case, mode != "forward")
        has_floor = device == "cpu" and mode in ("forward", "training")
        floors = [floor.seconds(work, contest.case)] if has_floor else []
        rivals, ours = contest.rivals(mode), contest.ours(mode)
        row = alternate(benchmark, ours, rivals, count_rounds([ours, *rivals.values()], option))
        if mode != "consumer":
            row["peak_bytes"] = peaks(ours, rivals)
    if has_floor:  # before the rounds and after them, in case the machine was slow at one time
        row["floor_seconds"] = min(*floors, floor.seconds(work, contest.case))
    elif device == "cuda":
        row["copy_seconds"] = floor.traffic(work) / floor.gpu_copy_rate()
    if option.targets and (mode, backend, option.dtype) == ("training", "cpu", "float32"):
        row["target"] = workload.target

    benchmark.extra_info.update(
        suite=suite,
        workload=workload.name,
        **{name: getattr(workload, name) for name in ("op", "label", "sizes", "batch")},
        mode=mode,
        backward=mode != "forward",
        backend=backend,
        dtype=option.dtype,
        bytes=floor.traffic(work),
        operations=sum(p.operations for p in work),
        **row,
    )
    assert row.get("floor_seconds", 0) < row["seconds"]["ours"], "the floor is no bound"
