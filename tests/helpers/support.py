"""What several test files share."""

import importlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gatekern._diagnostics import accuracy
from gatekern.runtime import selection
from gatekern.runtime.selection import forced_backend

ROOT = Path(__file__).resolve().parents[2]
GPU = torch.cuda.is_available()
CPU_BACKENDS = ["cpu:portable", "cpu:avx2", "cpu:avx512"]
FUSED = [*CPU_BACKENDS, "triton", "cuda"]
BACKENDS = [*FUSED, "reference"]
GPU_BACKENDS = ["triton", "cuda"]
AT_FULL_SPEED = FUSED if GPU else CPU_BACKENDS  # the simulators are too slow for large cases
ON_THE_HOST = [*CPU_BACKENDS, "reference"] if GPU else BACKENDS
REAL = Path(os.environ.get("KUAIRAND_DIR", ROOT.parent / "shared/data/kuairand_pure"))


def on(backends, fixture="fused_device"):
    return pytest.mark.parametrize(fixture, backends, indirect=True)


on_gpu_backends = on(GPU_BACKENDS)


def device_for(backend):
    """Where this backend's tensors go."""
    if backend == "reference":
        return "cpu"
    assert selection.DEFAULT_CPU is not None, selection.load("cpu")
    device = "cuda" if GPU and not backend.startswith("cpu") else "cpu"
    if backend == "triton" and not GPU:
        importlib.import_module("ptx").install()
    return device


def simulated():
    """Whether the forced backend's GPU kernels are running on the CPU, slowly."""
    return not GPU and forced_backend() in ("triton", "cuda")


def assert_accurate(case, outcome=None, grads=None):
    if outcome is None:
        outcome, grads = accuracy.evaluate(case)
    errors = accuracy.Truth(case, grads).errors(outcome)
    assert errors
    assert [error for error in errors if not error.ok] == []


def assert_identical(first, second):
    assert first.keys() == second.keys()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def python(*arguments, cwd=None, timeout=900, executable=sys.executable, **environment):
    """Runs another Python. An environment variable given as None is removed."""
    env = {name: value for name, value in (os.environ | environment).items() if value is not None}
    command = [str(executable), *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=env, timeout=timeout, capture_output=True, text=True
    )


def output_of(process):
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    return process.stdout


def with_batch(case, batch):
    """The case with another batch size, its samples repeated as far as needed."""
    first = next(iter(case.tensors.values()))
    per_sample = {"x", "h", "z", "group", "rows", "ids", "scenario", "experts", "task_logits"}
    # For gate_penalties, the table's length stands in for the batch size.
    per_sample = (per_sample | {"gates"}) - set(case.summed)
    index = torch.arange(batch, device=first.device) % len(first)
    return replace(
        case, tensors={k: t[index] if k in per_sample else t for k, t in case.tensors.items()}
    )


def assert_same_function(layer, got, expected):
    torch.testing.assert_close(got, expected)
    grad, parameters = torch.randn_like(got), list(layer.parameters())
    gradients = [torch.autograd.grad(out, parameters, grad) for out in (got, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def opcheck_calls(function, *args, **kwargs):
    """Runs opcheck on each registered op that the compiled function calls, and counts them."""
    calls = []

    def leaf(t):
        return t.detach().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("gatekern."):
                calls.append((target, tuple(map(leaf, args))))
            return super().call_function(target, args, kwargs)

    torch.compile(function, fullgraph=True, backend=lambda g, _: Recorder(g).run)(*args, **kwargs)
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    return len(calls)
