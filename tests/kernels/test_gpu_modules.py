"""Every layer and model on the GPU backends, against the same one on the reference."""

import copy

import pytest
import torch
from model_cases import MODULES, module_case
from support import on_gpu_backends
from torch.utils._pytree import tree_leaves, tree_map

import gatekern
from gatekern._diagnostics.accuracy import random_gradients


def results_and_gradients(module, inputs, device):
    module = copy.deepcopy(module).to(device)
    inputs = tree_map(
        lambda t: t.to(device, copy=True).requires_grad_(t.is_floating_point()), inputs
    )
    results = [t for t in tree_leaves(module(*inputs)) if t is not None]
    torch.autograd.backward([t for t in results if t.requires_grad], random_gradients(results))
    return results, [t.grad for t in (*module.parameters(), *tree_leaves(inputs))]


@on_gpu_backends
@pytest.mark.parametrize("name", MODULES)
def test_results_and_gradients(fused_device, name):
    module, draw = module_case(name)
    inputs = draw(19)
    got = results_and_gradients(module, inputs, fused_device)
    with gatekern.use_backend("reference"):
        expected = results_and_gradients(module, inputs, "cpu")
    assert any(grad is not None and grad.any() for grad in expected[1])
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_device=False)
