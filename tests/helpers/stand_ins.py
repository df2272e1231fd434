"""A GPU backend that runs the CPU's kernels."""

from gatekern.runtime import records
from gatekern.runtime.backends import CompileFailure, CpuBackend, GpuBackend


class StandIn(GpuBackend):
    """Runs the CPU's kernel for a record, if it has one. It cannot compile those that `fails`."""

    def __init__(self, name, fails=lambda record: False, error=CompileFailure):
        self.name, self.fails, self.error, self.ran = name, fails, error, []

    def stream_reader(self):
        return lambda _: 0

    def prepare(self, record, device, steps):
        if self.fails(record):
            raise self.error("planted")

        def launch(*values):
            self.ran.append("forward" if is_forward(record) else "backward")
            if fields := len(getattr(record, "call", ())):
                values = [values[:fields], *values[fields:]]
            CpuBackend().launch(record._make(values))

        if type(record).__name__ in records.KERNELS["cpu"]:
            steps.call(launch, *records.leaves(record))


def is_forward(record):
    return "Forward" in type(record).__name__
