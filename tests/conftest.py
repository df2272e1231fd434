import importlib.util
import os
import sys
from pathlib import Path
from zlib import crc32

# Workers that each spin threads of their own would starve one another. Tests of threads set theirs.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}

import pytest
import torch

# test_sanitizers.py runs part of this suite again, on the native modules that it built there.
SANITIZED = os.environ.get("GATEKERN_TEST_MODULES")
for path in Path(SANITIZED).glob("_c*.so") if SANITIZED else []:
    spec = importlib.util.spec_from_file_location(f"gatekern.{path.name.split('.')[0]}", path)
    spec.loader.exec_module(
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    )

pytest.register_assert_rewrite("support", "reach", "resuming")

import reach  # noqa: E402
from support import BACKENDS, FUSED, GPU, device_for  # noqa: E402

import gatekern  # noqa: E402
from gatekern.runtime import plans, selection  # noqa: E402
from gatekern.runtime.plans import Plan  # noqa: E402

if SANITIZED:
    emulated = selection.load("cuda")
    assert emulated.built_for == "the tests"
    emulated.interpreted, emulated.current_stream = True, lambda _: 0


# Every machine draws the same cases. A GPU machine with no network may lack Hypothesis.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25)
    settings.register_profile("long", settings.get_profile("quick"), max_examples=600)
    settings.load_profile("quick")

# A folder and files that import the packages of `./run extras` at the top.
NEED_EXTRAS = {
    "integrations",
    *("test_multifs_onnx.py", "test_onnx.py", "test_serving.py"),
    *("test_sharding.py", "test_torchrec.py"),
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that build things")
    parser.addoption("--integrations", action="store_true", help="these need `./run extras`")
    parser.addoption("--on-backend", default="", help="run only the tests that force this backend")


def pytest_configure(config):
    config.pluginmanager.register(reach)
    config.addinivalue_line("markers", "every_triton: also runs on the older versions of Triton")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name in NEED_EXTRAS and not config.getoption("integrations")) or None


def _triton_sample(items, slow):
    """Each case, dtype and layout compiles anew. So the executor runs each case of the matrix in
    plain float32, and with --slow in one other dtype and layout, and every other test."""
    sample, others = set(), {}
    for item in sorted(items, key=lambda item: crc32(item.name.encode())):
        parameters = reach.parameters(item)
        if item.originalname != "test_small":
            if slow or item.path.name == "test_by_hand.py":
                sample.add(item)
        elif (parameters["types"], parameters["layout"]) == ("float32", "contiguous"):
            sample.add(item)
        elif slow and parameters["types"] != "float32":
            others[parameters["name"]] = item
    return sample | set(others.values())


def pytest_collection_modifyitems(config, items):
    on_triton = {item for item in items if reach.backend(item) == "triton"}
    if not GPU and os.environ.get("GATEKERN_FULL_MATRIX") != "1":
        on_triton = _triton_sample(on_triton, config.getoption("slow"))

    def wanted(item):
        if item.get_closest_marker("slow") and not config.getoption("slow"):
            return False
        if item.get_closest_marker("integration") and not config.getoption("integrations"):
            return False
        backend = reach.backend(item)
        if backend == "triton" and item not in on_triton:
            return False
        if config.getoption("markexpr") == "every_triton" and backend not in ("", "triton"):
            return False
        return reach.can_run(item) and backend.startswith(config.getoption("on_backend"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    # The longest tests go early, so that no worker is left alone with them at the end.
    items[:] = sorted(filter(wanted, items), key=lambda i: i.path.name != "test_triton_versions.py")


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

    def bind(plan, values, original=Plan.bind):
        tensors = original(plan, values)
        for t in tensors[sum(map(torch.is_tensor, values)) :]:
            t.fill_(float("nan") if t.is_floating_point() else -7)
        return tensors

    plans.clear()  # a test may have changed a constant that they read
    monkeypatch.setattr(Plan, "bind", bind)
    monkeypatch.setattr(torch, "empty", poisoned(torch.empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))


@pytest.fixture
def _fresh_compiler():
    import torch._functorch.config
    import torch._inductor.config

    torch.compiler.reset()
    # The caches do not notice a change in a registered op's Python code.
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def _threads(request):
    """Three threads, or as many as the test's indirect parameter says."""
    before = torch.get_num_threads()
    torch.set_num_threads(getattr(request, "param", 3))
    yield
    torch.set_num_threads(before)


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
