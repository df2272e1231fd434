"""Each op on each backend, in rounds that alternate with eager PyTorch and torch.compile."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import pytest
import torch
from measuring import Sampler, Step, alternate, copy_bandwidth, fastest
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


def check(case: Case, op: Callable[..., Any], looser: float = 1) -> None:
    errors = accuracy.compare(case, *accuracy.evaluate(replace(case, op=op)))
    assert [e for e in errors if not e.relative <= looser * e.allowed] == []


def unavoidable_bytes(case: Case, backward: bool) -> int:
    """Each pass reads each input once, or a table's distinct rows, and writes each result once."""
    inputs = {name: t.nbytes for name, t in case.tensors.items()}
    if "ids" in inputs:
        rows = len(case.tensors["ids"].unique())
        inputs |= {name: rows * case.tensors[name][0].nbytes for name in ("weight", "gates")}
    one_pass = sum(inputs.values()) + sum(result.nbytes for result in case())
    gradients = sum(t.nbytes for t in case.tensors.values() if t.requires_grad)
    return 2 * one_pass + gradients if backward else one_pass


class Contest:
    """One workload's inputs, and its rivals once they have given the right answer."""

    def __init__(self, workload: Workload, device: str, dtype: torch.dtype) -> None:
        torch.compiler.reset()
        self.device = device
        self.case = workload.build(types=(dtype, dtype)).to(device).learning()
        self.formulas = {
            "eager": list(workload.formulas),
            "compiled": [
                torch.compile(f, fullgraph=True, dynamic=False) for f in workload.formulas
            ],
        }
        if dtype == torch.float32:  # in half precision they round too often to be held to this
            for formula in self.formulas["eager"] + self.formulas["compiled"]:
                check(self.case, formula, looser=10)
        self.rivals = cache(self._rivals)

    def _rivals(self, backward: bool) -> dict[str, Sampler]:
        return {
            name: fastest(
                [Sampler(step(replace(self.case, op=f), backward), self.device) for f in formulas]
            )
            for name, formulas in self.formulas.items()
        }


@pytest.fixture(scope="module")
def contest(workload: Workload, device: str, pytestconfig: pytest.Config) -> Contest:
    return Contest(workload, device, getattr(torch, pytestconfig.getoption("dtype")))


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
        check(contest.case, contest.case.op)
        ours = Sampler(step(contest.case, backward), contest.device)
        figures = alternate(benchmark, ours, rivals, pytestconfig.getoption("rounds"))

    benchmark.extra_info.update(
        workload=workload.name,
        backward=backward,
        backend=backend,
        target=workload.target if backward and backend == "cpu" else None,
        unavoidable_bytes=unavoidable_bytes(contest.case, backward),
        copy_bandwidth=copy_bandwidth(contest.device),
        **figures,
    )
