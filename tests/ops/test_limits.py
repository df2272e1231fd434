"""Sizes past 32 bits, long runs, and inputs that try to lead a kernel outside its tensors."""

import math
import re

import pytest
import torch
from suite import python_path
from support import assert_accurate, assert_identical, output_of, python, with_batch
from tables import BENCH, ONE_PER_OP, TYPICAL

import gatekern
from gatekern._diagnostics.accuracy import evaluate

typical = pytest.mark.parametrize("name", TYPICAL)
HALF = torch.bfloat16


@typical
def test_rows_more_than_2_to_the_31_elements_apart(name):
    case = TYPICAL[name](types=(HALF, HALF))
    expected, _ = evaluate(case.learning())
    for key, t in case.tensors.items():
        if t.dim() > 1 and t.is_floating_point():  # pages that nobody touches cost nothing
            strides = 2**31 // (len(t) - 1) + 16, *t.stride()[1:]
            case.tensors[key] = torch.empty_strided(t.shape, strides, dtype=HALF).copy_(t)
    assert_identical(evaluate(case.learning())[0], expected)


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_past_2_to_the_31_elements(sparse):
    rows = 2**31 // 256 + 9
    ids = torch.tensor([[rows - 1, 0], [rows - 1, rows - 5]], dtype=torch.int32)
    weight, gates = torch.empty(rows, 256, dtype=HALF), torch.ones(rows, 2)
    weight[ids] = values = torch.tensor([[3.0, 1], [3, 2]], dtype=HALF).unsqueeze(2)
    arguments = ids, torch.zeros(2).long(), weight.requires_grad_(), gates, torch.zeros(1)
    out = gatekern.masked_embedding(*arguments, hard=True, sparse=sparse)
    assert (out == values).all()
    out.sum().backward()
    touched = weight.grad.coalesce().values() if sparse else weight.grad[[0, rows - 5, rows - 1]]
    assert touched.sum(1).tolist() == [256, 256, 512]
    assert sparse or weight.grad.view(torch.int64).count_nonzero() == 3 * 64


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_gates_and_a_result_past_2_to_the_31_elements():
    rows = 2**31 // 4 + 3
    gates = gatekern.gate_multiply(
        torch.ones(1, 1, dtype=HALF).expand(2**21 + 1, 1024), torch.zeros(1)
    )
    assert gates[-1].tolist() == [1] * 1024
    gates = gates.view(-1, 4)[:rows].sub_(1e4)
    gates[-1] = 1e4
    l1, products = gatekern.gate_penalties(gates)
    assert (l1.tolist(), products) == ([1] * 4, 3)


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("name", BENCH)
def test_ten_times_the_usual_batch(name):
    assert_accurate(with_batch(BENCH[name](), 10240 if "bilinear" in name else 40960).learning())


LONG_RUN = """
from tables import TYPICAL

cases = [build().learning() for build in TYPICAL.values()]
for steps in (500, 10_000):
    for _ in range(steps):
        sum(case()[0].sum() for case in cases).backward()
    print(open("/proc/self/status").read())
"""


@pytest.mark.slow
def test_memory_stays_flat_over_10_000_steps():
    # In a process of its own: in a heap that other tests have used, resident pages come and go.
    printed = output_of(python("-c", LONG_RUN, PYTHONPATH=python_path()))
    before, after = map(int, re.findall(r"VmRSS:\s+(\d+) kB", printed))
    assert after - before < 2048  # 16 bytes a call


@typical
@pytest.mark.parametrize("change", [lambda t: t[:0], torch.Tensor.half], ids=["shape", "type"])
def test_data_swapped_before_backward_raises(fused_device, name, change):
    for key in TYPICAL[name]().tensors:
        case = TYPICAL[name]().to(fused_device).learning()
        out, t = case()[0], case.tensors[key]
        if not (case.options.get("hard") and key in ("gates", "threshold")):  # those are detached
            t.data = change(t.data)
            with pytest.raises(RuntimeError, match="changed between forward and backward"):
                out.sum().backward()


def test_a_saved_tensor_hook_that_returns_something_else():
    case = TYPICAL["squeeze_excite-d10"]().learning()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t[:1]):
        out = case()[0]
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        out.sum().backward()


@pytest.mark.parametrize("kept_bytes", [0, 64, 4 * 99 * 8 + 28])
@pytest.mark.parametrize("rows", [slice(1, None), slice(None), (slice(None), slice(None, None, 2))])
def test_a_tensor_whose_storage_has_shrunk(device, kept_bytes, rows):
    h, z = torch.randn(100, 8, device=device)[rows], torch.randn(1, 1, device=device)
    z.requires_grad_()
    gatekern.gate_multiply(h, z).sum().backward()  # so that a GPU has its plans
    out = gatekern.gate_multiply(h, z)
    h.untyped_storage().resize_(min(kept_bytes, 4 * (99 * 8 + 6)))
    calls = [lambda: gatekern.gate_multiply(h, z)]
    if type(out.grad_fn).__name__ == "GateMultiplyBackward":
        calls.append(out.sum().backward)
    for call in calls:
        with pytest.raises((ValueError, RuntimeError), match=r"storage|not allocated"):
            call()


@pytest.mark.parametrize("name", ONE_PER_OP)
@pytest.mark.parametrize("how", ["plain", "float64", "autocast"])
def test_any_freed_input_raises(name, how):
    def build():
        case = TYPICAL[name]().double() if how == "float64" else TYPICAL[name]()
        if "gates" in case.tensors:
            case.options.pop("temperature", None)
            case.tensors["temperature"] = torch.ones(1, dtype=HALF)
        return case

    for key in build().tensors:
        case = build()
        case.tensors[key].untyped_storage().resize_(0)
        with (
            torch.autocast("cpu", enabled=how == "autocast"),
            pytest.raises(ValueError, match="has been freed or shrunk"),
        ):
            case()


def test_the_registered_backward_checks_what_comes_in():
    h = torch.zeros(400, 8)
    for incoming in ([h[:2]], [h.half()], [None], []):
        with pytest.raises(ValueError, match="incoming"):
            torch.ops.gatekern.gate_multiply_backward(
                h, h, None, 2.0, "relu", None, incoming, [True, True, False]
            )


def test_a_size_that_no_memory_could_hold():
    weight, gates = torch.ones(1, 4).expand(2**45, 4), torch.ones(1, 2).expand(2**45, 2)
    ids, scenario = torch.tensor([2**45 - 1]), torch.tensor([0])
    gates.requires_grad_()
    out = gatekern.masked_embedding(ids, scenario, weight, gates, torch.zeros(1))
    assert out[0].tolist() == pytest.approx([1 / (1 + math.exp(-1))] * 4)
    with pytest.raises((MemoryError, RuntimeError), match="alloc"):
        out.sum().backward()
    with pytest.raises((MemoryError, RuntimeError), match="alloc"):
        gatekern.bilinear_interaction(weight[None, : 2**24], torch.ones(4, 4), kind="all")
