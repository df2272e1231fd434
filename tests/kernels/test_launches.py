"""How many launches a forward and a backward pass take, on both GPU backends."""

import ctypes
import importlib

import counting
import pytest
import torch
from support import on_gpu_backends
from tables import BENCH, TYPES

from gatekern.runtime.selection import forced_backend

pytestmark = pytest.mark.needs("no GPU")

# PyTorch's own launches are included, and a sort is left out.
LAUNCHES = {
    "squeeze_excite-bench": 3,
    "gate_multiply-bench": 2,
    "gate_multiply-bench-groups": 3,
    "gated_mixture-bench": 2,
    "masked_embedding-bench": 7,
    "mask_rows-bench": 6,
    "gate_penalties-bench": 3,
    "bilinear_dot-bench": 3,
    "squeeze_excite_plus-bench": 13,
}


@pytest.fixture
def _poisoned():
    """Not here: filling the new tensors would count as launches."""


def launches_so_far():
    if forced_backend() == "triton":
        return importlib.import_module("ptx").launch_count()
    emulator = ctypes.CDLL(importlib.import_module("gatekern._cuda").__file__)
    return ctypes.c_uint.in_dll(emulator, "emulated_launches").value


@on_gpu_backends
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_forward_plus_backward(fused_device, name, dtype):
    step = counting.training_step(BENCH[name](types=TYPES[dtype]).learning())
    before = launches_so_far()
    with counting.pytorch_calls() as calls:
        step()
    own, names = launches_so_far() - before, [call.name for call in calls]
    assert names.count("sort") == name.startswith("mask")
    casts = 3 * (name == "squeeze_excite_plus-bench" and dtype != "float32")  # around one product
    assert own + len(names) - names.count("sort") == LAUNCHES[name] + casts, (own, names)


@on_gpu_backends
def test_bfloat16_gates_are_multiplied_in_bfloat16(fused_device):
    """But for the product that decides the ReLUs, which is a fifteenth of the work."""
    case = BENCH["squeeze_excite_plus-bench"](types=TYPES["bfloat16"]).learning()
    step = counting.training_step(case)
    with counting.pytorch_calls() as calls:
        step()
    factors = [call.inputs[0].dtype for call in calls if call.name == "mm"]
    assert factors == [torch.float32] + 5 * [torch.bfloat16]
