"""The `cpu` backend: gatekern._cpu, held to one instruction set."""

from typing import Any

from torch import get_num_threads

from . import native
from .base import Unavailable

INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # in the order of csrc/cpu/kernels.h


class CpuBackend:
    def __init__(self, instruction_set: str | None = None) -> None:
        module = native.load(
            "_cpu", "the C++ kernels are not built for this Python; run `pip install .`"
        )
        supported = module.instruction_sets()
        instruction_set = instruction_set or supported[-1]
        if instruction_set not in supported:
            raise Unavailable(f"this processor runs {', '.join(supported)}, not {instruction_set}")
        self.name = f"cpu:{instruction_set}"
        self.threaded: bool = module.openmp
        self._isa = INSTRUCTION_SETS.index(instruction_set)
        self._kernels = vars(module)

    def run(self, kernel: str, *arguments: Any) -> None:
        # The count is read on every call: a cached one would hang forked DataLoader workers.
        self._kernels[kernel](self._isa, get_num_threads(), arguments)
