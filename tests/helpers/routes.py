"""Which of the CPU's kernels run."""

from contextlib import contextmanager
from unittest import mock

import pytest
from support import CPU_BACKENDS

from gatekern.runtime.backends import CpuBackend

on_cpu_backends = pytest.mark.parametrize("fused_device", CPU_BACKENDS, indirect=True)


@contextmanager
def launched():
    """Gives a list, which grows by the name of each kernel that starts."""
    names, launch = [], CpuBackend.launch

    def record(backend, kernel):
        names.append(type(kernel).__name__)
        launch(backend, kernel)

    with mock.patch.object(CpuBackend, "launch", record):
        yield names
