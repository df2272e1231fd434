"""What bilinear_linear adds to bilinear_interaction: tiles, library products and autocast."""

from dataclasses import replace

import pytest
import torch
from support import assert_accurate
from tables import pairs

from gatekern._diagnostics.accuracy import evaluate
from gatekern.ops import blas
from gatekern.ops.bilinear_linear import cpu, gpu


@pytest.fixture(autouse=True)
def _in_tiles(monkeypatch):
    monkeypatch.setattr(cpu, "SMALL", 0)


@pytest.mark.parametrize("kind", ["all", "each", "interaction"])
@pytest.mark.parametrize("elements", [1, 200, 10**6])
def test_any_tiling(fused_device, monkeypatch, kind, elements):
    monkeypatch.setattr(cpu, "TILE", elements)
    monkeypatch.setattr(cpu, "ROWS", 2 if elements < 10**6 else 2048)
    monkeypatch.setattr(gpu, "LARGEST_TILE", elements)
    assert_accurate(pairs(19, 7, 4, 3, kind=kind)().to(fused_device).learning())


def test_no_pass_holds_a_quarter_of_the_pairs():
    case = pairs(1024, 39, 16, 8)().learning()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        case()[0].sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 1024 * 741 * 16 * 4 / 4


@pytest.mark.parametrize("onednn", [True, False])
def test_a_column_slice_on_either_library(onednn, monkeypatch):
    monkeypatch.setattr(blas, "_PREFERS_ONEDNN", blas.HAS_ONEDNN)
    case = pairs(70, 6, 16, 65)().learning()
    wide = torch.cat([torch.full((65, 3), torch.nan), case.tensors["dense"].detach()], 1)
    case.tensors["dense"] = wide[:, 3:].requires_grad_()
    with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
        assert blas.uses_onednn(wide, 70) == (onednn and blas.HAS_ONEDNN)
        assert_accurate(case)


@pytest.mark.parametrize("native", [True, False])
def test_bfloat16_with_or_without_its_instructions(native, monkeypatch):
    monkeypatch.setattr(blas, "_HAS_BFLOAT16", native)
    case = pairs(70, 6, 16, 65)(types=(torch.bfloat16, torch.bfloat16)).learning()
    factors = case.tensors["x"], case.tensors["dense"]
    assert blas.product_type(*factors) == (torch.bfloat16 if native else torch.float32)
    assert_accurate(case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_it_is_like_linear(device, dtype):
    case = pairs(9, 5, 10, 7)().to(device).learning()
    exact, grads = evaluate(case)
    under_autocast = replace(case, op=torch.autocast(device, dtype)(case.op))
    outcome, _ = evaluate(under_autocast, lambda _: [grads[0].to(dtype)])
    for name, expected in exact.items():
        assert outcome[name].dtype == (dtype if name == "result 0" else torch.float32)
        assert (outcome[name] - expected).norm() <= (
            2e-3 if dtype == torch.float16 else 1.6e-2
        ) * expected.norm()
