"""What every backend offers to the ops."""

from typing import Any, Protocol


class Backend(Protocol):
    name: str

    def run(self, kernel: str, *arguments: Any) -> None:
        """Runs "<op>_forward" or "<op>_backward", with the arguments listed in csrc/params.h."""


class Unavailable(RuntimeError):
    """A backend cannot run. The message says why."""


class CompileFailure(Unavailable):
    """Triton could not turn a kernel into code for this GPU."""
