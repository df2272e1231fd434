"""Watching launches, and running less of them."""

import ctypes
import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from unittest.mock import patch

from triton.compiler.compiler import CompiledKernel

from .driver import SEAMS, install, loaded
from .library import library, setting


class Counts(NamedTuple):
    """A launch's work, scaled up from the blocks that ran."""

    blocks: int
    instructions: int  # of PTX, each for a whole warp
    barriers: int
    loaded_bytes: int  # of global memory, in the 32-byte sectors that each warp asks for
    stored_bytes: int
    shared_wavefronts: int  # one for a shuffle or for an access with no bank conflict


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, int, int]
    stream: int
    kernel: CompiledKernel
    counts: Counts | None


def launch_count():
    """Of all the launches that this process has made."""
    return library().ptx_launch_count()


@contextmanager
def _set(name, value):
    install()
    before, setting(name).value = setting(name).value, value
    try:
        yield
    finally:
        setting(name).value = before


def _launch(function, stream, x, y, z, *counted):
    grid, kernel = (x, y, z), loaded[function]
    counts = Counts(*(n * math.prod(grid) // counted[0] for n in counted)) if counted[0] else None
    return Launch(kernel.name, grid, stream, kernel, counts)


@contextmanager
def recorded():
    """Gives a list, which holds the block's launches once the block ends. It does not nest."""
    log, before = [], launch_count()
    assert not setting("recording").value
    try:
        with _set("recording", 1):
            yield log
    finally:
        records = (ctypes.c_uint64 * (5 + len(Counts._fields)) * (launch_count() - before))()
        log += [_launch(*record) for record in records[: library().ptx_take_records(records)]]


@contextmanager
def dry():
    """Launches are counted but not run, and nothing of the executor's is in Python's path."""
    with _set("executing", 0), ExitStack() as stack:
        for owner, method, _ in SEAMS:
            stack.enter_context(patch.object(owner, method, getattr(owner, method).__wrapped__))
        yield


@contextmanager
def counted(blocks=24):
    """Like `recorded`, with each launch's counts. Only so many blocks run, so results are wrong."""
    with _set("sample", blocks), recorded() as log:
        yield log
