"""A plugin: what this machine cannot test is said once, and no test may skip.

`@pytest.mark.needs(name)` leaves a test out where that is missing, and so does a forced backend.
"""

import os
import platform
import shutil
from functools import cache

import pytest
import torch
from support import CPU_BACKENDS, GPU, REAL

from gatekern.runtime import selection


@cache
def missing():
    """For each need, what goes untested here and why, or else something false."""
    no_gpu = not GPU and "triton and cuda on a GPU: there is none"
    cuda = GPU and selection.usable("cuda", "cuda")
    builds = {name: selection.load(name) for name in CPU_BACKENDS}
    return {
        **{name: isinstance(why, str) and f"{name}: {why}" for name, why in builds.items()},
        "cuda": isinstance(cuda, str) and f"cuda: {cuda}",
        "GPU": no_gpu,
        "GPU or rehearsal": "GATEKERN_REHEARSAL" not in os.environ and no_gpu,
        "two GPUs": no_gpu or (torch.cuda.device_count() < 2 and "a second GPU: there is one"),
        "large GPU": no_gpu
        or (torch.cuda.mem_get_info()[0] < 30 << 30 and "2^31 elements: 30 GiB are not free"),
        "no GPU": GPU and "the simulators: they would take the place of this GPU's driver",
        "nvcc": not shutil.which("nvcc") and "compiling the cuda kernels: there is no nvcc",
        "x86": platform.machine() != "x86_64" and "flushing subnormals: this is not x86-64",
        "KuaiRand": not REAL.is_dir() and "real clicks: KUAIRAND_DIR does not hold KuaiRand-Pure",
    }


def parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def backend(item):
    return parameters(item).get("device") or parameters(item).get("fused_device") or ""


def can_run(item):
    if backend(item) == "cuda" and not (GPU or "GATEKERN_TEST_MODULES" in os.environ):
        return False  # test_sanitizers.py runs these on the emulator
    needs = [missing()[mark.args[0]] for mark in item.iter_markers("needs")]
    return not any([*needs, missing().get(backend(item))])


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(name): a key of `reach.missing`")


def _never_skipped(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"It skipped, where it should have a `needs` mark: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _never_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _never_skipped((yield))


def pytest_terminal_summary(terminalreporter, config):
    emulated = GPU or config.getoption("slow")
    for line in dict.fromkeys([*missing().values(), not emulated and "cuda, emulated: no --slow"]):
        if line:
            terminalreporter.line(f"not reached: {line}", yellow=True)
