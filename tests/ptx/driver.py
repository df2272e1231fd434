"""Puts the stand-in under Triton's real JIT and launcher."""

import ctypes
from contextlib import contextmanager
from functools import cache, wraps
from typing import NamedTuple
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler.compiler import CompiledKernel

from gatekern.runtime import plans, selection
from gatekern.runtime.plans import Plan

from .library import folder, library, setting


class Target(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # the most that a block may have
    reserved_bytes: int  # of shared memory, that the system adds to each block's
    warps: int  # the most that a multiprocessor holds
    blocks: int  # likewise


TARGETS = {
    "sm_75": Target((7, 5), 64 << 10, 0, 32, 16),
    "sm_80": Target((8, 0), 163 << 10, 1024, 64, 32),
    "sm_90": Target((9, 0), 227 << 10, 1024, 64, 32),
}
loaded = WeakValueDictionary()  # by handle. Holding a kernel would keep Triton from unloading it.


class Driver(CudaDriver):
    """Each target is a device of its own, since Triton keeps its kernels by device."""

    def __init__(self):
        super().__init__()
        self.stream = 0
        self.get_current_stream = lambda _: self.stream
        self.get_current_device = lambda: self.device
        self.get_device_capability = lambda device: list(TARGETS.values())[::-1][device].capability

    def select(self, name):
        self.target, self.device = name, list(TARGETS)[::-1].index(name)
        setting("shared_limit").value = TARGETS[name].shared_bytes
        plans.clear()


def admit(tensors):
    """Until the next call, this thread's kernels may touch these tensors and nothing else."""
    bounds = []
    for t in tensors:
        if isinstance(t, torch.Tensor) and t.numel():
            last = sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
            bounds += t.data_ptr(), t.data_ptr() + (last + 1) * t.element_size()
    library().ptx_admit((ctypes.c_uint64 * len(bounds))(*bounds), ctypes.c_size_t(len(bounds) // 2))


def _admitting_arguments(run):
    @wraps(run)
    def admitting(function, *args, **kwargs):
        if not kwargs["warmup"]:
            admit([*args, *kwargs.values()])
        return run(function, *args, **kwargs)

    return admitting


def _admitting_result(bind):
    @wraps(bind)
    def admitting(plan, values):
        admit(tensors := bind(plan, values))
        return tensors

    return admitting


# Where the tensors' bounds are learned: (class, method, its wrapper).
SEAMS = [(triton.JITFunction, "run", _admitting_arguments), (Plan, "bind", _admitting_result)]


def _defining(load):
    def define(kernel):
        if kernel.module is None:
            load(kernel)
            library().ptx_define(ctypes.c_void_p(kernel.function), kernel.asm["ptx"].encode())
            loaded[kernel.function] = kernel

    return define


@cache
def _driver():
    assert not triton.knobs.runtime.interpret, "unset TRITON_INTERPRET"
    library()
    with patch.dict("os.environ", TRITON_LIBCUDA_PATH=str(folder())):  # Triton reads it once
        driver = Driver()
    driver.select("sm_90")
    triton.runtime.driver.set_active(driver)
    CompiledKernel._init_handles = _defining(CompiledKernel._init_handles)
    return driver


def install():
    """From now on, Triton runs CPU tensors on the executor, as sm_90. Gives the driver."""
    driver = _driver()
    selection.load("triton").interpreted = True
    for owner, method, wrapper in SEAMS:  # each time, since undoing a test's patch may undo ours
        if not hasattr(getattr(owner, method), "__wrapped__"):
            setattr(owner, method, wrapper(getattr(owner, method)))
    return driver


@contextmanager
def target(name):
    """Compiles for another of TARGETS, under its limit on shared memory."""
    driver = install()
    before = driver.target
    driver.select(name)
    try:
        yield
    finally:
        driver.select(before)


def stream(handle):
    """Makes this integer the current stream inside a `with` block."""
    return patch.object(install(), "stream", handle)
