"""The time that an op cannot go under: its bytes at the memory's rate, or its arithmetic."""

import statistics
from functools import cache

import torch
from measuring import Sampler, Step
from workloads import Workload

from gatekern._diagnostics.cases import Case
from gatekern.backends.gemm import product, product_type


def _seconds(step: Step, device: str) -> float:
    sampler = Sampler(step, device)
    return statistics.median(sampler.seconds() for _ in range(7))


@cache
def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the caches."""
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device)


def bandwidth(device: str, footprint: int) -> float:
    """The best of copying and only reading that many bytes, so caches count as they would."""
    both = torch.rand(2, max(footprint // 8, 2**16), device=device)
    source, target = both
    steps = lambda: target.copy_(source), both.sum, lambda: source.dot(target)
    return max(both.nbytes / min(_seconds(step, device) for step in steps), copy_bandwidth(device))


@cache
def arithmetic_rate(device: str, dtype: torch.dtype = torch.float32) -> float:
    """Operations per second in a large matrix product, by the faster library."""
    n = 8192 if device == "cuda" else 1536
    a, b = torch.rand(2, n, n, device=device).to(dtype)
    return 2 * n**3 / min(_seconds(lambda f=f: f(a, b), device) for f in (torch.mm, product))


def traffic(case: Case, backward: bool) -> tuple[int, int]:
    """The bytes moved, and the distinct bytes touched.

    Each pass reads each input once, or a table's distinct rows, and each result is written once
    and its gradient read once. Each input's gradient is written whole.
    """
    inputs = {name: t.nbytes for name, t in case.tensors.items()}
    if "ids" in inputs:
        rows = len(case.tensors["ids"].unique())
        inputs |= {k: rows * case.tensors[k][0].nbytes for k in {"weight", "gates"} & set(inputs)}
    results = case()
    moved = footprint = sum(inputs.values()) + sum(result.nbytes for result in results)
    if backward:
        gradients = sum(t.nbytes for t in case.tensors.values() if t.requires_grad)
        moved, footprint = 2 * moved + gradients, 2 * moved - sum(inputs.values()) + gradients
    return moved, footprint


def unavoidable(workload: Workload, case: Case, backward: bool, device: str) -> dict[str, float]:
    (moved, footprint), results = traffic(case, backward), case()
    operations = workload.operations * (3 if backward else 1)
    # Only bilinear_linear multiplies in half precision.
    dtype = product_type(results[0], results[0])
    in_half = workload.op == "bilinear_linear" and dtype != torch.float32
    rate = arithmetic_rate(device, dtype) if in_half else arithmetic_rate(device)
    return {
        "bytes": moved,
        "operations": operations,
        "floor_seconds": max(moved / bandwidth(device, footprint), operations / rate),
        "copy_seconds": moved / copy_bandwidth(device),
    }
