"""What Triton's compiler makes of the kernels, for each GPU."""

import re
from functools import partial

import ptx
import pytest
import torch
import triton
import triton.language as tl
from compile_triton import (
    SHARED_BYTES,
    kernels_of,
    moves_16_bytes,
    uses_atomics,
    uses_plain_tf32,
)
from support import ROOT, with_batch
from tables import ALL, BENCH, EDGES, LARGEST, SMALL, TYPES

import gatekern
from gatekern._diagnostics import accuracy
from gatekern._diagnostics.accuracy import evaluate
from gatekern.ops.rounding import round_into
from gatekern.optim import RowwiseAdagrad, TableAdam

pytestmark = [pytest.mark.slow, pytest.mark.needs("no GPU")]

KERNELS = {
    name
    for path in (ROOT / "kernels").glob("*.py")
    for name in re.findall(r"def (\w+_kernel)\(", path.read_text())
}
NVIDIA_ONLY = {name for name in KERNELS if name.startswith(("fused_", "sum_parts"))}
# Between them they take every branch that is resolved at compile time.
BRANCHES = [
    "bilinear_interaction-each",
    "bilinear_interaction-all",
    "bilinear_interaction-wide",
    "bilinear_dot-d10",
    "bilinear_dot-each",
    "bilinear_dot-interaction",
    "squeeze_excite_plus-d10",
    "gated_mixture-plain",
    "gated_mixture-many",
    "squeeze_excite-d10",
    "squeeze_excite-max",
    "squeeze_excite-ones",
    "gate_multiply-tanh",
    "gate_multiply-keys",
    "gate_multiply-per-sample",
    "gate_multiply-one-row",
    "gate_multiply-group-fields",
    "gate_multiply-ones",
    "masked_embedding-d10",
    "masked_embedding-sparse-hard",
    "masked_embedding-ones",
    "mask_rows-bags",
    "gate_penalties-k2",
    "gate_penalties-ones",
]


def compiled(target, types, names, batch=None):
    def step():
        for name in names:
            case = ALL[name](types=TYPES[types])
            evaluate((with_batch(case, batch) if batch else case).learning())

    with gatekern.use_backend("triton"):
        return kernels_of(step, target)


def compiled_update(target, types, rule, count=300, width=16):
    step = partial(accuracy.measure_optimizer, rule, TYPES[types][0], "cpu", count, width)
    with gatekern.use_backend("triton"):
        return kernels_of(step, target)


def forbidden(kernels):
    return [kernel.name for kernel in kernels if uses_plain_tf32(kernel) or uses_atomics(kernel)]


@pytest.mark.parametrize(
    ("target", "types", "names"),
    [
        ("sm_90", "float32", [*SMALL, *BENCH]),
        ("sm_80", "bfloat16+float32", BRANCHES),
        ("gfx942", "float32+float16", BRANCHES),
    ],
    ids=["sm_90", "sm_80", "gfx942"],
)
def test_every_option_compiles_without_plain_tf32_or_atomics(target, types, names):
    kernels = compiled(target, types, names) + compiled_update(target, types, TableAdam)
    kernels += compiled_update(target, types, RowwiseAdagrad, width=131)
    with gatekern.use_backend("triton"):
        values, step = torch.ones(16), torch.ones((), dtype=torch.int32)
        kernels += kernels_of(partial(round_into, values.half(), values, step), target)
    kernels += compiled(target, "float32", ["bilinear_interaction-65"])  # half never goes that way
    kernels += compiled(target, "bfloat16", ["bilinear_linear-interaction"])
    missing = KERNELS ^ {kernel.name for kernel in kernels}
    assert missing == (NVIDIA_ONLY if target == "gfx942" else set())
    assert forbidden(kernels) == []


@pytest.mark.every_triton
@pytest.mark.parametrize(
    ("target", "names"),
    [("sm_90", EDGES), ("gfx942", ["gated_mixture-12-tasks", "gated_mixture-16"])],
    ids=["sm_90", "gfx942"],
)
def test_no_sum_of_products_becomes_a_tf32_dot(target, names):
    assert forbidden(compiled(target, "float32", names)) == []


@triton.jit
def planted(x, out, PRECISION: tl.constexpr, ATOMIC: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    square = tl.dot(tl.load(x + at), tl.load(x + at), input_precision=PRECISION)
    if ATOMIC:
        tl.atomic_add(out + at, square)
    else:
        tl.store(out + at, square)


@pytest.mark.every_triton
@pytest.mark.parametrize(("target", "precise"), [("sm_90", "tf32x3"), ("gfx942", "ieee")])
def test_planted_tf32_and_atomics_are_found(target, precise):
    def found(dtype, *options):
        x, out = torch.ones(32, 32, dtype=dtype), torch.ones(32, 32)
        (kernel,) = kernels_of(partial(planted[(1,)], x, out, *options), target)
        return uses_plain_tf32(kernel), uses_atomics(kernel)

    assert found(torch.float32, "tf32", False) == (True, False)
    assert found(torch.float32, precise, True) == (False, True)
    assert found(torch.float16, None, False) == (False, False)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_the_largest_shapes_compile_and_fit(target):
    kernels = compiled(target, "float32", LARGEST)
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_BYTES[target]


@pytest.mark.parametrize("types", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BENCH)
def test_the_benchmarks_kernels_stream_16_bytes_at_a_time_and_do_not_spill(name, types):
    kernels = compiled("sm_90", types, [name])
    assert [kernel.name for kernel in kernels if ptx.resources(kernel).spilled_bytes] == []
    # The op's own forward and backward come first. They are what reads the large tensors.
    small_results = "add_up_kernel", "squeeze_excite_plus_parts_kernel"
    forward, backward, *_ = [kernel for kernel in kernels if kernel.name not in small_results]
    accesses = [(forward, "ld"), (backward, "ld"), (backward, "st"), (forward, "st")]
    if name == "bilinear_dot-bench":  # a field's pairs start anywhere in a row of the result
        accesses = accesses[:3]
    if name == "gate_penalties-bench":
        # Forward writes only sums, and a row of half-precision gates is only 8 bytes.
        accesses = accesses[:3] if types == "float32" else []
    assert [(k.name, access) for k, access in accesses if not moves_16_bytes(k, access)] == []


@pytest.mark.parametrize(
    "name", ["gate_multiply-bench-groups", "masked_embedding-bench", "mask_rows-bench"]
)
def test_the_range_checks_survive_compilation(name):
    forward, backward, *_ = compiled("sm_90", "float32", [name])
    assert "__assertfail" in forward.asm["ptx"]
    assert "__assertfail" in backward.asm["ptx"]


@pytest.mark.parametrize("name", BENCH)
def test_a_new_batch_size_compiles_nothing(name):
    variants = {
        tuple(kernel.hash for kernel in compiled("sm_90", "float32", [name], batch))
        for batch in (1, 2, 17, 64, 1025)
    }
    assert len(variants) == 1


def test_the_table_update_checks_its_index_spills_nothing_and_compiles_once():
    first, *others = (compiled_update("sm_90", "float32", TableAdam, n) for n in (300, 1, 64, 1025))
    assert "__assertfail" in first[0].asm["ptx"]
    assert [kernel.name for kernel in first if ptx.resources(kernel).spilled_bytes] == []
    assert all([k.hash for k in kernels] == [k.hash for k in first] for kernels in others)
