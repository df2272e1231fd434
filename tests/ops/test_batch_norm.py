"""BatchNorm's kernels, and the layer that calls them, against float64."""

import copy

import pytest
import torch
from layouts import scattered, sliced
from routes import launched, on_cpu_backends
from support import assert_accurate, assert_identical, opcheck_calls
from torch import nn

import gatekern
from gatekern._diagnostics.accuracy import Case, evaluate
from gatekern.models import Categorical, FiBiNETPlus
from gatekern.nn.mlp import BatchNorm
from gatekern.ops.batch_norm import batch_norm


def normalised(x, weight, bias):
    return batch_norm(x, weight, bias, 1e-5)[0]


def case_of(rows, width, dtype=torch.float32):
    x = (torch.randn(rows, width) * 3 + 2).to(dtype)
    tensors = {"x": x, "weight": torch.randn(width), "bias": torch.randn(width)}
    return Case(normalised, tensors, {}, ("weight", "bias"))


@on_cpu_backends
@pytest.mark.parametrize(("rows", "width"), [(5, 1), (67, 10), (9001, 16), (700, 101)])
@pytest.mark.usefixtures("_threads", "_poisoned")
def test_the_formula(fused_device, rows, width):
    case = case_of(rows, width).learning()
    with launched() as kernels:
        outcome, grads = evaluate(case)
    assert kernels == ["BatchNormForward", "BatchNormBackward"]
    assert_accurate(case, outcome, grads)
    assert_identical(evaluate(case)[0], outcome)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [sliced, scattered])
def test_types_and_layouts(dtype, layout):
    assert_accurate(case_of(75, 21, dtype).map(layout).learning())


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_one_gradient_alone(name):
    case = case_of(40, 7)
    case.tensors[name].requires_grad_()
    assert_accurate(case)


@pytest.mark.usefixtures("_fresh_compiler")
def test_the_registered_op():
    assert opcheck_calls(normalised, **case_of(9, 5).learning().tensors) == 1


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_layer_is_the_stock_one_without_its_drift(backend, training, momentum):
    """Embeddings repeat, so the errors of a running sum add up instead of cancelling."""
    x, grad = (torch.randn(5, 16)[torch.randint(5, (100_000,))] + 1 for _ in range(2))
    ours = BatchNorm(16, momentum=momentum).train(training)
    stock = nn.BatchNorm1d(16, momentum=momentum, dtype=torch.float64).train(training)
    found = []
    for layer, t in ((ours, x.requires_grad_()), (stock, x.detach().double().requires_grad_())):
        with gatekern.use_backend(backend):
            layer(t[:100].detach())
            out = layer(t)
        grads = torch.autograd.grad(out, [t, *layer.parameters()], grad.to(t.dtype))
        found.append([out, *grads, *layer.buffers()])
    for i, (got, expected) in enumerate(zip(*found, strict=True)):
        bound = 1e-4 if i in (2, 3) else 1e-5  # the parameters' gradients are sums over the batch
        assert (got - expected).double().norm() <= bound * expected.double().norm()


def test_statistics_that_are_not_tracked_stay():
    layer = BatchNorm(3)
    layer.track_running_stats, before = False, copy.deepcopy(layer.state_dict())
    layer(torch.randn(8, 3))
    assert_identical(layer.state_dict(), before)


def test_fibinet_plus_has_an_accurate_gradient_at_a_large_batch():
    model = FiBiNETPlus([Categorical(f"f{i}", 4) for i in range(35)], 16, [8], activation="tanh")
    ids, labels = torch.randint(4, (4096, 35)), torch.rand(4096).round()
    grads = []
    for own in (model, copy.deepcopy(model).double()):
        logits = own(ids)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
        grads += torch.autograd.grad(loss, own.embedding.weight)
    assert (grads[0] - grads[1]).norm() <= 1e-4 * grads[1].norm()
