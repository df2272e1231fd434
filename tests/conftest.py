import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

pytest.register_assert_rewrite("support")

from support import BACKENDS, FUSED, device_for  # noqa: E402

import gatekern  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _poisoned(monkeypatch):
    """Fills new tensors with NaN, so that an element that a kernel never wrote shows."""

    def poisoned(allocate):
        def allocate_nan(*args, **kwargs):
            t = allocate(*args, **kwargs)
            if t.is_floating_point() and not t.requires_grad:
                t.fill_(float("nan"))
            return t

        return allocate_nan

    monkeypatch.setattr(torch, "empty", poisoned(torch.empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))


def _forced(request):
    device = device_for(request.param)
    with gatekern.use_backend(request.param):
        yield device


@pytest.fixture(params=BACKENDS)
def device(request, _poisoned):
    """Forces each backend in turn, and gives the device for its tensors."""
    yield from _forced(request)


@pytest.fixture(params=FUSED)
def fused_device(request, _poisoned):
    """The same, without the reference."""
    yield from _forced(request)
