"""`use_backend` and GATEKERN_BACKEND."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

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
        self.name: str | None = _default


_own = _Block()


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
    try:
        # On a GPU, checkpointing would recompute in autograd's own thread, which has no block.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _own.name = outer


def forced_backend() -> str | None:
    return _own.name
