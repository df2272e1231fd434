"""`use_backend` and GATEKERN_BACKEND."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .. import _modes
from .cpu import INSTRUCTION_SETS

NAMES = ("triton", "cuda", "cpu", *(f"cpu:{isa}" for isa in INSTRUCTION_SETS), "reference")


def _checked(source: str, name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}; got {name!r}")
    return name


_default = os.environ.get("GATEKERN_BACKEND") or None
if _default is not None:
    _checked("GATEKERN_BACKEND", _default)


class _Block(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_own = _Block()
_open: list[str] = []  # the blocks of all threads, oldest first


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces a backend for the ops that this thread calls inside the block.

    `name` is "triton", "cuda", "cpu" or "reference", or "cpu:avx512", "cpu:avx2" or
    "cpu:portable" for one instruction set. An op that the backend cannot run raises RuntimeError.
    Backward uses its forward's backend. Activation checkpointing runs forward again, so there the
    block must enclose backward too.

    Example:
        >>> with gatekern.use_backend("reference"):
        ...     out = gatekern.gate_multiply(torch.randn(4, 8), torch.randn(4, 8))
    """
    outer, _own.name = _own.name, _checked("backend", name)
    _open.append(name)
    try:
        yield
    finally:
        _open.remove(name)
        _own.name = outer


def forced_backend() -> str | None:
    if _own.name is not None:
        return _own.name
    # On a GPU, checkpointing recomputes in autograd's thread, which has no block of its own.
    if _modes.in_backward():
        for name in _open[-1:]:
            return name
    return _default
