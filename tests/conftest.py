import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# test_sanitizers.py runs part of this suite again, on the native modules that it built there.
SANITIZED = os.environ.get("GATEKERN_TEST_MODULES")
for path in Path(SANITIZED).glob("_c*.so") if SANITIZED else []:
    spec = importlib.util.spec_from_file_location(f"gatekern.{path.name.split('.')[0]}", path)
    spec.loader.exec_module(
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    )

pytest.register_assert_rewrite("support")

from support import BACKENDS, FUSED, device_for  # noqa: E402

import gatekern  # noqa: E402
from gatekern.backends import selection  # noqa: E402

if SANITIZED:
    emulated = selection.load("cuda")
    assert emulated.built_for == "the tests"
    emulated.interpreted, emulated.device_and_stream = True, lambda _: (0, 0)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that build things")
    parser.addoption("--on-backend", default="", help="run only the tests that force this backend")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if item.get_closest_marker("slow") and not config.getoption("slow"):
            return False
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        backend = parameters.get("device") or parameters.get("fused_device") or ""
        if backend == "cuda" and not (SANITIZED or torch.cuda.is_available()):
            return False  # test_sanitizers.py runs these on the emulator
        return backend.startswith(config.getoption("on_backend"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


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
