"""The `cuda` backend: gatekern._cuda."""

from typing import Any

import torch
from torch import Tensor

from . import native
from .base import Unavailable
from .gpu import GpuBackend


def _why_not_built() -> str:
    try:
        reason = getattr(native.load("_cpu", ""), "without_cuda", None)
    except Unavailable:
        reason = None
    if reason is None:
        return "the CUDA kernels are not built for this Python; run `pip install .`"
    return f"the CUDA kernels were not built, because {reason}"


class CudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self) -> None:
        if torch.version.hip is not None:
            raise Unavailable("this PyTorch is built for AMD GPUs")
        self._module = native.load("_cuda", _why_not_built())
        self.built_for: str = self._module.built_for
        # PyTorch may have a GPU whose driver is too old for the toolkit that built these kernels.
        if torch.cuda.is_available() and (problem := self._module.driver_problem()):
            raise Unavailable(f"it was built by {self.built_for}, and CUDA says: {problem}")

    def device_and_stream(self, t: Tensor) -> tuple[int, int]:
        return t.device.index, torch.cuda.current_stream(t.device).cuda_stream

    def launch(self, kernel: str, *arguments: Any) -> None:
        getattr(self._module, kernel)(*self.device_and_stream(arguments[0]), arguments)
