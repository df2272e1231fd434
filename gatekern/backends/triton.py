"""The `triton` backend. Triton is imported when the backend is first needed."""

import importlib
import traceback
from typing import Any

from .base import CompileFailure, Unavailable
from .gpu import GpuBackend

# An error that passed through one of these came from compiling a kernel or its launcher.
_COMPILER_FRAMES = {("triton.compiler.compiler", "compile"), ("triton.runtime.build", "_build")}


class TritonBackend(GpuBackend):
    name = "triton"

    def __init__(self) -> None:
        try:
            triton = importlib.import_module("triton")
        except ImportError as error:
            raise Unavailable(f"Triton cannot be imported: {error}") from error
        self.interpreted = triton.knobs.runtime.interpret
        self._out_of_resources = triton.OutOfResources
        self._launchers = importlib.import_module("gatekern.kernels")

    def launch(self, kernel: str, *arguments: Any) -> None:
        try:
            getattr(self._launchers, kernel)(*arguments)
        except Exception as error:
            frames = {
                (frame.f_globals.get("__name__"), frame.f_code.co_name)
                for frame, _ in traceback.walk_tb(error.__traceback__)
            }
            if isinstance(error, self._out_of_resources) or frames & _COMPILER_FRAMES:
                raise CompileFailure(f"Triton could not compile {kernel}: {error}") from error
            raise
