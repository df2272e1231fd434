"""bilinear_linear's fused route in Triton: its results, where it applies, and its compiled code.

Each dtype, kind, D and block of units compiles anew, so the cases share a few of them.
"""

import math
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import layouts
import ptx
import pytest
import torch
import triton
from compile_triton import kernels_of, uses_atomics
from support import assert_accurate, assert_identical, on, with_batch
from tables import TYPES, pairs

import gatekern
from gatekern._diagnostics.accuracy import Truth, evaluate, random_gradients
from gatekern.ops.bilinear_interaction import count_pairs
from gatekern.ops.bilinear_linear import BilinearLinear, fused_pairs
from gatekern.runtime import selection
from gatekern.runtime.backends import launcher_of
from gatekern.runtime.op import OPS
from gatekern.runtime.records import empty

on_triton = on(["triton"])
without_a_gpu = pytest.mark.needs("no GPU")
FUSED = ["fused_forward", "fused_backward_by_samples", "fused_backward_by_pairs"]


def layer(batch, fields, width=16, hidden=136, types="bfloat16", **options):
    return pairs(batch, fields, width, hidden, **options)(types=TYPES[types])


def fused(kernels):
    return [kernel for kernel in kernels if kernel.name.startswith("fused")]


def names(kernels):
    return [kernel.name.removesuffix("_kernel") for kernel in fused(kernels)]


def compiled(case, target="sm_90"):
    with gatekern.use_backend("triton"):
        return kernels_of(lambda: evaluate(case.learning()), target)


@on_triton
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param((131, 7, 16, 280), {}, marks=pytest.mark.every_triton),
        pytest.param((35, 9, 10, 152, "float16"), {}, marks=pytest.mark.every_triton),
        ((1, 2), {}),
        ((19, 4, 32, 24), dict(kind="each", spare_matrix=True)),
        ((70, 9, 10, 7), dict(kind="all", bias=False)),
        ((5, 5, 31, 1, "float16"), dict(kind="each")),
        ((3, 2, 1, 1), {}),
    ],
    ids=str,
)
def test_results_and_gradients(fused_device, sizes, options):
    case = layer(*sizes, **options).to(fused_device).learning()
    outcome, grads = evaluate(case)
    assert_accurate(case, outcome, grads)
    # One wrong column or sample could hide in the norm of a whole tensor.
    for name, expected in Truth(case, grads).expected.items():
        assert (outcome[name].cpu() - expected).abs().max() <= 0.02 * expected.abs().max(), name


@on_triton
@pytest.mark.every_triton
@pytest.mark.parametrize(("programs", "terms"), [(1, 1 << 16), (2, 1 << 16), (1, 80)])
def test_programs_that_take_many_turns(fused_device, monkeypatch, programs, terms):
    """As in a large batch, where there are enough programs without splitting a sum far."""
    monkeypatch.setattr(fused_pairs, "PROGRAMS", programs)
    monkeypatch.setattr(fused_pairs, "LONGEST_SUM", terms)
    assert_accurate(layer(200, 10).to(fused_device).learning())


@without_a_gpu
@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.parametrize(("width", "types"), [(16, "bfloat16"), (10, "float16")])
@pytest.mark.usefixtures("_poisoned")
def test_results_on_ampere(monkeypatch, width, types):
    monkeypatch.setattr(fused_pairs, "PROGRAMS", 1)
    with ptx.target("sm_80"), gatekern.use_backend("triton"):
        assert_accurate(layer(90, 8, width, 152 if width == 10 else 136, types).learning())


@on_triton
@pytest.mark.parametrize("layout", [layouts.sliced, layouts.first_repeated])
def test_layouts_and_no_side_effects(fused_device, layout):
    case = layer(19, 6).to(fused_device).map(layout).learning()
    before = {name: t.detach().clone() for name, t in case.tensors.items()}
    outcome, grads = evaluate(case, lambda results: [layout(*random_gradients(results))])
    assert_accurate(case, outcome, grads)
    assert_identical(outcome, evaluate(case, lambda _: grads)[0])
    assert_identical(case.tensors, before)


@on_triton
@pytest.mark.parametrize("learning", ["x", "weight", "dense"])
def test_one_gradient_alone(fused_device, learning):
    case = layer(19, 6).to(fused_device)
    case.tensors[learning].requires_grad_()
    assert_accurate(case)


@on_triton
@pytest.mark.parametrize("name", ["x", "weight", "dense"])
def test_a_nan_reaches_what_it_does_in_the_formula_and_nothing_else(fused_device, name):
    case = layer(3, 6)
    case.tensors[name].view(-1)[35 if name == "x" else 16 * 16 * 7 + 3] = math.nan
    case = case.to(fused_device).learning()
    outcome, grads = evaluate(case)
    for key, expected in Truth(case, grads).expected.items():
        assert torch.equal(outcome[key].isnan().cpu(), expected.isnan()), key


@on_triton
def test_no_float16_factor_overflows(fused_device):
    """x_i W is 90,000 in sample 0, and dpairs * x_j in sample 1. Every result and gradient fits."""
    case = layer(2, 2, 10, 152, "float16", bias=False).map(torch.zeros_like)
    x, weight, dense = case.tensors.values()
    x[0, :, 0], x[1, :, 1] = torch.tensor([300, 2**-9]), torch.tensor([2**-9, 300])
    weight[0, 0, 0], weight[0, 1, 1], dense[0, 0], dense[1, 1] = 300, 2**-9, 1, 1
    grad = torch.zeros(2, 152, dtype=torch.float16)
    grad[0, 0], grad[1, 1] = 2**-9, 300
    case = case.to(fused_device).learning()
    assert_accurate(case, *evaluate(case, lambda _: [grad.to(fused_device)]))


@on_triton
@pytest.mark.parametrize("name", ["x", "weight", "dense", "grad"])
def test_offsets_past_32_bits(fused_device, name):
    """The gaps are never touched, so on a CPU they take no memory."""

    def spread(t):
        strides = (2**31 // (len(t) - 1) // 16 * 16 + 16, *t.stride()[1:])
        storage = torch.UntypedStorage(
            2 * (strides[0] * (len(t) - 1) + t[0].numel()), device=t.device
        )
        return t.new_empty(0).set_(storage, 0, t.shape, strides).copy_(t)

    case = layer(3, 3).to(fused_device)
    if name != "grad":
        case.tensors[name] = spread(case.tensors[name])
    case, layout = case.learning(), spread if name == "grad" else layouts.unchanged
    assert_accurate(case, *evaluate(case, lambda results: [layout(*random_gradients(results))]))


@without_a_gpu
@pytest.mark.slow
def test_where_it_applies():
    assert names(compiled(layer(9, 3))) == FUSED
    in_float32 = layer(9, 3, types="float32")
    under_autocast = replace(in_float32, op=torch.autocast("cpu", torch.bfloat16)(in_float32.op))
    assert names(compiled(under_autocast)) == FUSED
    triton_backend, cuda_backend = SimpleNamespace(name="triton"), SimpleNamespace(name="cuda")

    def applies(case, backend=triton_backend):
        return fused_pairs.applies(backend, BilinearLinear(**case.tensors, **case.options))

    assert applies(layer(9, 3, 32))
    assert not applies(layer(9, 3, 33))
    assert not applies(in_float32)
    assert not applies(layer(9, 3, types="bfloat16+float32"))
    assert not applies(layer(9, 3), cuda_backend)
    with ptx.target("sm_75"):
        assert not applies(layer(9, 3))


@without_a_gpu
@pytest.mark.slow
@pytest.mark.usefixtures("_poisoned")
@pytest.mark.parametrize("name", FUSED)
def test_a_kernel_that_cannot_load_falls_back(monkeypatch, name):
    ptx.install()
    failing = Mock(side_effect=triton.OutOfResources(1 << 20, 1 << 16, "shared memory"))
    monkeypatch.setattr(f"gatekern.kernels.fused_pairs.{name}_kernel.warmup", failing)
    monkeypatch.setattr(selection, "_warned", set())
    monkeypatch.setattr(selection.load("triton"), "_failures", {})
    monkeypatch.setattr(selection, "DEFAULT_CPU", None)
    monkeypatch.setitem(selection._PREFERENCE, "cpu", ("triton",))
    case = layer(9, 3).learning()
    with pytest.warns(RuntimeWarning, match=f"could not compile or load {name}"):
        outcome, grads = evaluate(case)
    assert_accurate(case, outcome, grads)


@without_a_gpu
@pytest.mark.slow
def test_a_new_batch_size_compiles_nothing():
    batches = 1, 2, 17, 256, 4096, 70_001
    case = layer(2, 3)
    assert len({tuple(k.hash for k in compiled(with_batch(case, b))) for b in batches}) == 1


@without_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("width", "types"),
    [
        pytest.param(16, "bfloat16", marks=pytest.mark.every_triton),
        (8, "bfloat16"),
        (10, "bfloat16"),
        (10, "float16"),
        (32, "bfloat16"),
    ],
)
def test_the_compiled_code(target, width, types):
    kernels = compiled(layer(9, 3, width, 400, types), target)
    assert names(kernels) == FUSED
    assert not any(map(uses_atomics, kernels))
    for kernel in fused(kernels):
        products = set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", kernel.asm["ptx"]))
        assert products == {"wgmma" if target == "sm_90" else "mma"}
        assert re.search(
            r"cp\.async\.wait_group\s+[1-9]", kernel.asm["ptx"]
        )  # loads stay in flight
        assert ptx.resources(kernel).spilled_bytes == 0, kernel.name
        assert kernel.metadata.shared <= 99 << 10  # the limit of sm_86 and sm_89


class Records:
    """A backend that keeps the records and the scratch of passes on meta tensors."""

    name, on_gpu = "triton", True

    def __init__(self, batch, fields, width):
        ptx.install()
        self.records, self.tensors = [], []
        op, shapes = OPS["bilinear_linear"], layer(1, fields, width, 400).to("meta")
        call = op.Call(*with_batch(shapes, batch).tensors.values(), "interaction")
        op.backward_pass(self, call, op.forward_pass(self, True, call), [True] * 4)

    def empty(self, *arguments, **options):
        self.tensors.append(empty(*arguments, **options))
        return self.tensors[-1]

    def launch(self, record):
        self.records.append(record)

    def call(self, *_):
        pass


@without_a_gpu
@pytest.mark.parametrize("width", [10, 16, 32])
def test_fibinets_size_fills_an_h100_and_wastes_under_a_quarter_on_padding(width):
    records = [p for p in Records(4096, 39, width).records if hasattr(p, "blocks")]
    assert len(records) == 3
    for p in records:
        (launch,) = launcher_of(type(p))(p)
        assert launch.grid[0] >= 132
        given = launch.arguments
        units = given["UNITS"] + given.get("EXTRA", 0)
        count = math.ceil(400 / units)
        # A column of a tile meets each unit, and D rows of w for each block of units or twice.
        repeats = count if "EXTRA" in given else 2
        columns = sum(fused_pairs.left_fields(p.call, p.blocks)) * given["COLUMNS"]
        padded = columns * (count * units + repeats * given["DEPTH"])
        assert count_pairs(39) * width * (400 + repeats * width) > 0.75 * padded


@without_a_gpu
@pytest.mark.parametrize("fields", [39, 200])
def test_the_scratch_of_a_large_batch_is_a_float32_copy_of_a_result(fields):
    batch = 100_000
    sizes = [t.numel() for t in Records(batch, fields, 16).tensors]
    assert max(sizes) <= max(batch * fields * 16, 2 * 400 * count_pairs(fields) * 16)
