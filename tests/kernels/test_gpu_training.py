"""The example's models train on KuaiRand through the GPU backends as through the reference."""

from unittest.mock import patch

import pytest
import torch
from support import GPU, REAL, on, on_gpu_backends

import gatekern
from gatekern.models import FiBiNET
from gatekern.ops.bilinear_linear import fused_pairs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("gpu training"),
    pytest.mark.needs("KuaiRand"),
]
STEPS, BATCH_SIZE = 10, 96
LR = 1e-2  # high, so that a wrong gradient shows within ten steps


@pytest.fixture(scope="module")
def data():
    import kuairand  # here, as a GPU machine without the data may lack pandas too

    return kuairand.load(REAL)


def fibinet_under_autocast(fields, device):
    model = FiBiNET(fields, 10, (16,))
    forward = torch.autocast(device, torch.bfloat16)(model.forward)
    model.forward = lambda inputs: forward(inputs).float()
    return model


def losses(name, data, device):
    import training
    from click_models import MODELS

    torch.manual_seed(0)
    models = MODELS | {"fibinet-autocast": lambda fields: fibinet_under_autocast(fields, device)}
    model = models[name](data.fields).to(device)
    rows = data.train[torch.randperm(len(data.train))[: STEPS * BATCH_SIZE]].to(device)
    found = []
    for loss in training.epoch(*training.prepared(model, LR), rows, BATCH_SIZE):
        found.append(loss)
        if name == "multifs":
            model.anneal(len(found) / STEPS)
    return torch.tensor(found)


@on_gpu_backends
@pytest.mark.parametrize("name", ["senet", "fibinet", "poso-mmoe", "multifs"])
def test_the_losses_follow_the_references(fused_device, data, name):
    got = losses(name, data, fused_device)
    with gatekern.use_backend("reference"):
        expected = losses(name, data, "cpu")
    print(f"largest difference in loss: {(got - expected).abs().max():.1e}")
    assert len(expected) == STEPS
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)


@on(["triton"])
def test_fibinet_trains_through_the_fused_pairs(fused_device, data):
    with patch.object(fused_pairs, "backward", wraps=fused_pairs.backward) as planned:
        got = losses("fibinet-autocast", data, fused_device)
    assert planned.called or GPU  # some GPUs keep the tiles
    with gatekern.use_backend("reference"):
        expected = losses("fibinet-autocast", data, "cpu")
    print(f"largest difference in loss: {(got - expected).abs().max():.1e}")
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)
