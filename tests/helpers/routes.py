"""Which of the CPU's kernels run."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
from support import CPU_BACKENDS

from gatekern.ops.dense_layer import routes
from gatekern.runtime.backends import CpuBackend

on_cpu_backends = pytest.mark.parametrize("fused_device", CPU_BACKENDS, indirect=True)


@contextmanager
def launched():
    """Gives a list, which grows by the name of each kernel, and of each routine in it."""
    names, launch = [], CpuBackend.launch

    def record(backend, kernel):
        names.append(type(kernel).__name__)
        launch(backend, kernel)
        names.extend(routes.routines(kernel))

    with mock.patch.object(CpuBackend, "launch", record):
        yield names


def prefer(route, monkeypatch):
    """Has dense_layer skip "zeros" or multiply "repeats" once wherever it can, at any cost."""
    repeats = 0 if route == "repeats" else math.inf
    factors = routes.RouteFactors(blas=math.inf, repeats=repeats)
    monkeypatch.setattr(routes, "_route_factors", lambda _: factors)
