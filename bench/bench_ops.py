"""Each op on each backend, in rounds that alternate with eager PyTorch and torch.compile."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import floor
import pytest
import torch
from measuring import Sampler, Step, alternate, fastest
from workloads import Workload

import gatekern
from gatekern._diagnostics import accuracy
from gatekern._diagnostics.cases import Case


def step(case: Case, backward: bool) -> Step:
    op, arguments = case.op, case.tensors | case.options
    if not backward:
        return torch.no_grad()(lambda: op(**arguments))
    leaves = [t for t in case.tensors.values() if t.requires_grad]
    grads = accuracy.random_gradients(case())
    return lambda: torch.autograd.grad(op(**arguments), leaves, grads)


class Contest:
    """One workload's inputs, and its rivals once they have given the right answer."""

    def __init__(self, workload: Workload, device: str, dtype: torch.dtype, graphed: bool) -> None:
        torch.compiler.reset()
        self.device, self.graphed, self.in_float32 = device, graphed, None
        self.case = workload.build(types=(dtype, dtype)).to(device).learning()
        self.grads = accuracy.random_gradients(self.case())
        self.truth = accuracy.Truth(self.case, self.grads)
        compiled = [torch.compile(f, fullgraph=True, dynamic=False) for f in workload.formulas]
        self.formulas = {"eager": list(workload.formulas), "compiled": compiled}
        if dtype != torch.float32:
            self.in_float32 = workload.build().to(device).learning()
        self.rivals = cache(self._rivals)

    def check(self, op: Callable[..., Any], looser: float = 1) -> None:
        outcome, _ = accuracy.evaluate(replace(self.case, op=op), lambda _: self.grads)
        errors = self.truth.errors(outcome)
        assert [e for e in errors if not e.relative <= looser * e.allowed] == []

    def sampler(self, case: Case, backward: bool) -> Sampler:
        # New leaves: autograd ties a leaf to the stream that first used it.
        return Sampler(step(case.learning(), backward), self.device, self.graphed)

    def _rivals(self, backward: bool) -> dict[str, Sampler]:
        rivals = {}
        for name, formulas in self.formulas.items():
            samplers = [self.sampler(replace(self.case, op=f), backward) for f in formulas]
            rivals[name] = fastest(samplers)
            if self.in_float32 is None:  # in half precision they round too often to be held to this
                self.check(formulas[samplers.index(rivals[name])], looser=10)
        return rivals


@pytest.fixture(scope="module")
def contest(workload: Workload, device: str, pytestconfig: pytest.Config) -> Contest:
    option = pytestconfig.option
    return Contest(workload, device, getattr(torch, option.dtype), option.cuda_graphs)


def bench_op(
    benchmark: Any,
    contest: Contest,
    workload: Workload,
    backward: bool,
    backend: str,
    pytestconfig: pytest.Config,
) -> None:
    rivals = contest.rivals(backward)
    with gatekern.use_backend(backend):
        contest.check(contest.case.op)
        if contest.in_float32:
            rivals = rivals | {"float32": contest.sampler(contest.in_float32, backward)}
        ours = contest.sampler(contest.case, backward)
        figures = alternate(benchmark, ours, rivals, pytestconfig.getoption("rounds"))

    benchmark.extra_info.update(
        workload=workload.name,
        **{name: getattr(workload, name) for name in ("op", "label", "sizes", "batch")},
        backward=backward,
        backend=backend,
        target=workload.target if backward and backend == "cpu" else None,
        **floor.unavoidable(workload, contest.case, backward, contest.device),
        **figures,
    )
