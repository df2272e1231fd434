"""Compiles Triton kernels for a GPU that is not there, and reads their code. Nothing is run."""

import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import ptx
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel

from gatekern.runtime import plans

SHARED_BYTES = {name: t.shared_bytes for name, t in ptx.TARGETS.items()} | {"gfx942": 64 << 10}
MI300 = SimpleNamespace(
    get_current_target=lambda: GPUTarget("hip", "gfx942", 64),
    get_current_device=lambda: len(ptx.TARGETS),
    get_current_stream=lambda _: 0,
)


@contextmanager
def _on_mi300():
    launched, nvidia = [], ptx.install()

    def load(kernel):
        kernel._run = lambda *_: launched.append(kernel)

    plans.clear()
    triton.runtime.driver.set_active(MI300)
    try:
        with patch.object(CompiledKernel, "_init_handles", load):
            yield launched
    finally:
        triton.runtime.driver.set_active(nvidia)
        plans.clear()


def kernels_of(step, target):
    """The compiled kernels that `step()` launches, in order."""
    if target == "gfx942":
        with _on_mi300() as launched:
            step()
        return launched
    with ptx.target(target), ptx.dry(), ptx.recorded() as launches:
        step()
    return [launch.kernel for launch in launches]


def uses_plain_tf32(kernel):
    if "amdgcn" in kernel.asm:
        return bool(re.search(r"\bv_mfma_\w+xf32\b", kernel.asm["amdgcn"]))
    # tf32x3 is made of the same instruction, so only an earlier stage tells them apart.
    precisions = re.findall(r"inputPrecision = (\w+) : tensor<\w+xf32>", kernel.asm["ttir"])
    return ".tf32" in kernel.asm["ptx"] and ("tf32" in precisions or "tf32x3" not in precisions)


def uses_atomics(kernel):
    if "amdgcn" in kernel.asm:
        # The kernel's own function: the one that prints a failed assert uses atomics.
        body = re.search(rf"^{kernel.name}:.*?^\.Lfunc_end", kernel.asm["amdgcn"], re.M | re.S)[0]
        return bool(re.search(r"\b(global|buffer|flat)_atomic_", body))
    return bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]))


def moves_16_bytes(kernel, access):
    return bool(re.search(rf"{access}\.global\S*\.(v4\.b32|v2\.b64)", kernel.asm["ptx"]))
