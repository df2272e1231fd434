"""What Triton's compiler makes of the kernels. The interpreter accepts code that it rejects."""

import json
import re
from functools import cache

import pytest
from support import ROOT, output_of, python
from tables import BENCH, LARGEST, SMALL

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("triton compiler")]

# What a block may have: A100, H100, MI300.
SHARED_BYTES = {"sm_80": 163 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
KERNELS = {
    f"{path.stem}.{function}"
    for path in (ROOT / "kernels").glob("*.py")
    for function in re.findall(
        r"@triton\.jit\(\s*do_not_specialize[^@]*?def (\w+)", path.read_text()
    )
}
# Between them they take every branch that is resolved at compile time.
BRANCHES = [
    "bilinear_interaction-each",
    "bilinear_interaction-all",
    "bilinear_interaction-wide",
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


@cache
def compiled(target, types, *names):
    process = python(ROOT / "tests/compile_triton.py", target, types, *names, TRITON_INTERPRET=None)
    return json.loads(output_of(process))


def flat(report):
    return [kernel for kernels in report.values() for kernel in kernels]


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_kernel_compiles(target):
    assert {kernel["kernel"] for kernel in flat(compiled(target, "float32", *BENCH))} == KERNELS


@pytest.mark.parametrize(
    ("target", "types", "names"),
    [
        ("sm_90", "float32", SMALL),
        ("sm_80", "bfloat16+float32", BRANCHES),
        ("gfx942", "float16", BRANCHES),
    ],
    ids=["sm_90", "sm_80", "gfx942"],
)
def test_every_option_compiles_without_tf32_or_atomics(target, types, names):
    kernels = flat(compiled(target, types, *names))
    assert {kernel["kernel"] for kernel in kernels} == KERNELS
    assert [kernel for kernel in kernels if kernel.get("tf32") or kernel.get("atomics")] == []


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_the_largest_shapes_compile_and_fit(target):
    assert (
        max(kernel["shared"] for kernel in flat(compiled(target, "float32", *LARGEST)))
        <= SHARED_BYTES[target]
    )


@pytest.mark.parametrize("types", ["float32", "bfloat16"])
def test_the_benchmarks_kernels_stream_16_bytes_at_a_time_and_do_not_spill(types):
    for name, kernels in compiled("sm_90", types, *BENCH).items():
        for kernel in kernels:
            assert kernel["spilled"] == 0, kernel
            assert kernel["shared"] <= SHARED_BYTES["sm_90"], kernel
        # The op's own forward and backward come first. They are what reads the large tensors.
        if name != "gate_penalties-bench":
            assert all(k["wide_loads"] and k["wide_stores"] for k in kernels[:2]), name
        elif types == "float32":  # a row of half-precision gates is only 8 bytes
            assert all(k["wide_loads"] for k in kernels)
            assert kernels[1]["wide_stores"]  # forward writes only sums


def test_the_range_checks_survive_compilation():
    report = compiled("sm_90", "float32", *BENCH)
    for name in ("gate_multiply-bench-groups", "masked_embedding-bench", "mask_rows-bench"):
        assert [kernel["asserts"] for kernel in report[name][:2]] == [True, True]


def test_a_new_batch_size_compiles_nothing():
    batches = (1, 2, 17, 64, 1025)
    report = compiled("sm_90", "float32", *[f"{name}@{b}" for name in BENCH for b in batches])
    for name in BENCH:
        assert (
            len({tuple(kernel["hash"] for kernel in report[f"{name}@{b}"]) for b in batches}) == 1
        ), name
