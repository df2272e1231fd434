"""Every reduction on constant inputs, where the roundings of a running sum all lean one way."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from support import (
    AT_FULL_SPEED,
    CPU_BACKENDS,
    FUSED,
    assert_accurate,
    on,
    on_gpu_backends,
)
from tables import dots, gate, layer, masked, mixture, pairs, plus, rows, se
from torch.utils._python_dispatch import TorchDispatchMode

import gatekern
from gatekern._diagnostics.accuracy import evaluate

# What is summed over, and how. A simulated GPU takes those within one sample.
WITHIN_A_SAMPLE = {
    "one gate": gate((1, 512, 1024), (1, 1, 1)),
    "a gate's line": gate((2, 2, 100_000), (2, 2, 1)),
    "a sequence": gate((2, 30_000, 3), (2, 1, 3)),
    "an expert": mixture(1, 2, 200_000),
    "a field": se(2, 3, 1024, 2, activation="sigmoid"),
    "a row": masked((2, 1), 2, 1024, 1, return_shared=True),
}
LONGER = {
    "a scalar gate": gate((3_000_000,), ()),
    "a long line": gate((2, 1_500_000), (2, 1)),
    "a long sequence": gate((2, 2_000_000, 2), (2, 1, 2)),
    "a pattern that does not fold": gate((2, 300, 2, 400), (2, 1, 2, 1)),
    "a gate's batch": gate((300_000, 3), (1, 3)),
    "a group": gate((6_000_000, 1), (1, 1), grouped=True),
    "one of many groups": gate((400_000, 2), (20, 2), grouped=True),
    "a long expert": mixture(1, 2, 1_500_000),
    "SENet's batch": se(300_000, 2, 2, 2, bias=True, activation="sigmoid"),
    "a hot row": masked((300_000,), 1, 3, 1, return_shared=True),
    "a hot gate": rows((300_000,), 1, 3, 1),
    "a matrix's batch": pairs(300_000, 3, 2),
    "a shared matrix's batch": pairs(300_000, 3, 2, kind="all"),
    "a wide matrix's batch": pairs(20_000, 4, 48),
    "a field's partners": pairs(2, 512, 4),
    "dense's batch": pairs(300_000, 3, 2, 2),
    "a layer's batch": layer(300_000, 3, 2, activation="identity"),
    "a layer's inputs": layer(2, 100_000, 2, activation="identity"),
    "dense's columns": pairs(2, 100, 16, 2),
}
WIDE_PAIRS = "a long projection's pairs"
# The GPU kernels take D up to 1024.
ON_A_CPU = {
    "a long field": se(2, 2, 300_000, 2, activation="sigmoid"),
    "a long row": rows((2, 1), 2, 300_000, 1, return_shared=True),
    "a long dot": dots(2, 3, 300_000, kind=None),
    "a long projection": dots(2, 2, 3000, kind="interaction"),
    WIDE_PAIRS: pairs(2, 2, 3000),
}
CASES = [
    *product(FUSED, WITHIN_A_SAMPLE),
    *product(AT_FULL_SPEED, LONGER),
    *product(CPU_BACKENDS, ON_A_CPU),
]
CASES.remove(("cpu:portable", WIDE_PAIRS))  # that build hands wide products to PyTorch


@pytest.mark.parametrize(("fused_device", "name"), CASES, indirect=["fused_device"])
def test_equal_terms_do_not_drift(fused_device, name):
    case = (WITHIN_A_SAMPLE | LONGER | ON_A_CPU)[name]()
    constants = {
        key: torch.full_like(t, 0.3)
        for key, t in case.tensors.items()
        if key in ("h", "x", "experts", "rows", "weight", "dense")
    }
    case = replace(case, tensors=case.tensors | constants).to(fused_device).learning()
    outcome = evaluate(case, lambda results: [torch.full_like(r, 0.7) for r in results])
    assert_accurate(case, *outcome)


class RunningSums(TorchDispatchMode):
    """The worst that a GPU's library may do: one float32 sum for each element of a product."""

    longest = 0

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        if func.overloadpacket.__name__.rstrip("_") not in ("mm", "bmm", "addmm", "baddbmm"):
            return func(*args, **kwargs or {})
        *start, a, b = args
        self.longest = max(self.longest, a.shape[-1])
        terms = (a.unsqueeze(-1) * b.unsqueeze(-3)).numpy()
        total = torch.from_numpy(terms.cumsum(-2, terms.dtype)[..., -1, :])
        return kwargs["out"].copy_(total + sum(start))


@pytest.mark.needs("no GPU")
@on_gpu_backends
@pytest.mark.parametrize(
    "build",
    [pairs(40_000, 2, 2, 2), pairs(2, 40, 16, 2), pairs(2, 2, 2, 20_000), plus(2, 400, 16, 2)],
    ids=["dense's batch", "dense's columns", "dense's rows", "the gates"],
)
def test_the_library_gets_no_sum_that_would_drift(fused_device, monkeypatch, build):
    case = build()
    for key in {"x", "weight", "dense"} & case.tensors.keys() - {
        "x" if "w1" in case.tensors else ""
    }:
        case.tensors[key].fill_(0.3)
    monkeypatch.setattr("gatekern.runtime.tracing.dispatch_modes", lambda: 0)
    with RunningSums() as library:
        outcome = evaluate(case := case.learning(), lambda r: [torch.full_like(r[0], 0.7)])
    assert 0 < library.longest <= (8192 if len(case.tensors["x"]) > 8192 else 768)
    assert_accurate(case, *outcome)


@pytest.mark.parametrize("width", [4096, 300_000])
@on(CPU_BACKENDS)  # past the GPU kernels' limits
def test_a_long_norm_does_not_drift(fused_device, width):
    case = plus(2, 1, width, 2, norm=[])()
    case.tensors["x"].fill_(0.3)[..., ::2] = 0.7
    case.tensors["w2"].zero_()
    assert_accurate(case.learning())


def test_the_sum_of_half_a_million_terms_by_hand(device):
    z = torch.zeros(1, 1, 1, device=device, requires_grad=True)
    gatekern.gate_multiply(torch.full((1, 512, 1024), 0.3, device=device), z).sum().backward()
    assert z.grad.item() == pytest.approx(78643.2, rel=1e-5)
