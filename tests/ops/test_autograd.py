"""What the ops promise autograd: no side effects, only needed gradients, and higher orders."""

import re
from itertools import combinations

import pytest
import torch
from support import assert_accurate, assert_identical
from tables import SMALL, TYPICAL
from torch.utils.checkpoint import checkpoint

import gatekern
from gatekern._diagnostics.accuracy import evaluate, random_gradients
from gatekern.runtime import selection

typical = pytest.mark.parametrize("name", TYPICAL)


def leaves(case):
    names = {"weight", "rows"} & set(case.tensors) if case.options.get("hard") else case.tensors
    return [case.tensors[name] for name in names if case.tensors[name].requires_grad]


def learning(results):
    return [r for r in results if r.requires_grad]


@typical
def test_backward_twice_agrees_and_writes_no_incoming_gradient(device, name):
    case = TYPICAL[name]().to(device).learning()
    results = learning(case())
    grads = random_gradients(results)
    first, second = (
        torch.autograd.grad(results, leaves(case), grads, retain_graph=True) for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(grads, random_gradients(results), rtol=0, atol=0)


@typical
def test_an_input_changed_before_backward_raises(fused_device, name):
    for key in TYPICAL[name]().tensors:
        case = TYPICAL[name]().to(fused_device).learning()
        out = case()[0]
        case.tensors[key].detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@typical
def test_a_result_may_be_changed_in_place(fused_device, name):
    case = TYPICAL[name]().to(fused_device).learning()
    expected = torch.autograd.grad((case()[0] * 2).sum(), leaves(case))
    torch.testing.assert_close(torch.autograd.grad(case()[0].mul_(2).sum(), leaves(case)), expected)


@pytest.mark.parametrize("name", [*TYPICAL, "masked_embedding-sparse", "gate_multiply-alternating"])
def test_any_subset_of_gradients(fused_device, name):
    build = SMALL[name]
    floating = [key for key, t in build().tensors.items() if t.is_floating_point()]
    for wanted in [(), *combinations(floating, 1), *combinations(floating, len(floating) - 1)]:
        case = build().to(fused_device)
        for key in wanted:
            case.tensors[key].requires_grad_()
        assert_accurate(case)


def test_unneeded_gradients_reach_the_kernel_as_none(monkeypatch):
    records, launch = [], selection.DEFAULT_CPU.launch
    monkeypatch.setattr(selection.DEFAULT_CPU, "launch", lambda p: records.append(p) or launch(p))
    case = SMALL["masked_embedding-both"]()
    case.tensors["threshold"].requires_grad_()
    evaluate(case)
    p = records[-1]
    assert [t is None for t in (p.dweight, p.drows, p.dgates, p.dthreshold)] == [True] * 3 + [False]


def test_a_sparse_gradient_is_like_nn_embeddings():
    case = SMALL["masked_embedding-sparse"]().learning()
    ids, weight = case.tensors["ids"], case.tensors["weight"]
    case()[0].sum().backward()
    looked_up = ids[ids != case.options["padding_idx"]]
    ids.zero_()  # a loader may reuse its buffer
    assert torch.equal(weight.grad.coalesce().indices()[0], looked_up.unique())
    before = weight.detach().clone()
    torch.optim.SparseAdam([weight]).step()
    assert torch.equal((weight != before).any(1).nonzero()[:, 0], looked_up.unique())


@typical
def test_second_derivatives(fused_device, name):
    def second(case):
        loss = sum(r.square().sum() for r in learning(case()))
        firsts = torch.autograd.grad(loss, leaves(case), create_graph=True)
        seconds = torch.autograd.grad(sum(g.square().sum() for g in firsts), leaves(case))
        return [g.double().cpu() for g in seconds]

    got = second(TYPICAL[name]().to(fused_device).learning())
    with gatekern.use_backend("reference"):
        expected = second(TYPICAL[name]().double().learning())
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() <= 1e-4 * b.norm()


@pytest.mark.parametrize("name", ["squeeze_excite-d4", "gate_multiply-group-alternating"])
def test_the_reference_against_finite_differences(name):
    case = SMALL[name]().double().learning()

    def function(*tensors):
        return case.op(**dict(zip(case.tensors, tensors, strict=True)), **case.options)

    assert torch.autograd.gradcheck(function, tuple(case.tensors.values()), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tuple(case.tensors.values()), fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_inputs_that_depend_on_each_other(create_graph):
    h = torch.randn(3, 4, requires_grad=True)
    for z in (h, h * 3):
        (got,) = torch.autograd.grad(
            gatekern.gate_multiply(h, z).sum(), h, create_graph=create_graph, retain_graph=True
        )
        torch.testing.assert_close(got, torch.autograd.grad((2 * z.sigmoid() * h).sum(), h)[0])


@typical
def test_batched_incoming_gradients(name):
    case = TYPICAL[name]().learning()
    out = case()[0]
    grads = torch.randn(3, *out.shape)
    got = torch.autograd.grad(out, leaves(case), grads, is_grads_batched=True, retain_graph=True)
    for i, grad in enumerate(grads):
        expected = torch.autograd.grad(out, leaves(case), grad, retain_graph=True)
        torch.testing.assert_close([g[i] for g in got], list(expected), rtol=1e-4, atol=1e-4)


def test_tensors_whose_memory_is_not_their_values():
    z = torch.randn(3, 1, requires_grad=True)
    negated = torch.randn(1, 1, dtype=torch.complex64).conj().imag.expand(3, 1)
    assert negated.is_neg()
    torch.testing.assert_close(gatekern.gate_multiply(negated, z), 2 * z.sigmoid() * negated)
    gatekern.gate_multiply(negated, z).sgn().sum().backward()  # sends zeros that have no memory
    assert (z.grad == 0).all()


@typical
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(fused_device, name, reentrant):
    def gradients(wrap):
        case = TYPICAL[name]().to(fused_device).learning()
        wrap(lambda *_: case()[0], *leaves(case)).square().sum().backward()
        return {key: t.grad for key, t in case.tensors.items()}

    checkpointed = gradients(lambda f, *inputs: checkpoint(f, *inputs, use_reentrant=reentrant))
    assert_identical(checkpointed, gradients(lambda f, *inputs: f()))


@pytest.mark.parametrize("name", [name for name in TYPICAL if not re.search("linear|dense", name)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(device, name, dtype):
    case = TYPICAL[name](types=(dtype, torch.float32)).to(device).learning()
    with torch.autocast(device, torch.bfloat16):
        inside = case()
    torch.testing.assert_close(inside, case(), rtol=0, atol=0)


@pytest.mark.parametrize(("scale", "steps"), [(8.0, True), (2.0**40, False)])
def test_grad_scaler_steps_or_sees_the_overflow(device, scale, steps):
    linear, senet = (
        torch.nn.Linear(8, 8).to(device),
        gatekern.nn.SENet(6, activation="sigmoid").to(device),
    )
    optimizer = torch.optim.SGD(senet.parameters(), lr=0.1)
    scaler, before = torch.amp.GradScaler(device, init_scale=scale), senet.expand.weight.clone()
    with torch.autocast(device, torch.float16):
        loss = senet(linear(torch.randn(5, 6, 8, device=device))).float().square().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert torch.equal(senet.expand.weight, before) != steps
