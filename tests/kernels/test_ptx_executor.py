"""The executor itself: that it computes what kernels mean, and catches what is planted in them."""

import re

import ptx
import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.needs("no GPU")


@pytest.fixture(autouse=True)
def _installed():
    ptx.install()


@triton.jit(debug=True)
def copy(source, out, n, SHIFT: tl.constexpr = 0):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.device_assert(n > 0, "nothing to copy")
    tl.store(out + i + SHIFT, tl.load(source + i, i < n), i < n)


@triton.jit
def transpose(source, out):
    i = tl.arange(0, 32)
    at = i[:, None] * 32 + i
    tl.store(out + at, tl.trans(tl.load(source + at)))


@triton.jit
def product(
    a,
    b,
    out,
    depth,
    M: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    m, total = tl.arange(0, M), tl.zeros((M, M), tl.float32)
    for first in range(0, depth, K):
        k = first + tl.arange(0, K)
        if TRANSPOSED:
            left = tl.load(a + k * M + m[:, None], k < depth, 0.0)
            right = tl.load(b + m * depth + k[:, None], k[:, None] < depth, 0.0)
        else:
            left = tl.load(a + m[:, None] * depth + k, k < depth, 0.0)
            right = tl.load(b + k[:, None] * M + m, k[:, None] < depth, 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + m[:, None] * M + m, total)


@triton.jit
def functions(source, out):
    i = tl.arange(0, 128)
    x = tl.load(source + i)
    wide = x.to(tl.float64)
    results = (
        tl.sqrt(x),
        tl.rsqrt(x),
        tl.log(x),
        tl.log2(x),
        tl.exp(-x),
        tl.erf(x),
        tl.floor(x),
        ((wide + 1e9) - 1e9).to(tl.float32),
        tl.cumsum(x),
        ((-x).to(tl.int32) % (i + 1)).to(tl.float32),
        tl.sort(x),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + row * 128 + i, results[row])


@triton.jit
def mixture(weights, experts, out, E: tl.constexpr):
    """The spelling that Triton 3.6 and 3.7 turn into a TF32 dot."""
    t, e, h = tl.arange(0, 16), tl.arange(0, E), tl.arange(0, 64)
    w = tl.load(weights + t[:, None] * E + e)[:, :, None]
    x = tl.load(experts + e[:, None] * 64 + h)
    tl.store(out + t[:, None] * 64 + h, tl.sum(w * x[None], 1))


def error(got, exact):
    return float((got - exact).norm() / exact.norm())


def edited(kernel, pattern, replacement):
    """The compiled kernel, with its PTX changed."""
    text, changes = re.subn(pattern, replacement, kernel.asm["ptx"])
    assert changes
    twin = type(kernel)(kernel.src, kernel.metadata_group, kernel.hash)
    twin.asm["ptx"] = text
    return twin[1, 1, 1]


def test_functions():
    x, out = torch.rand(128) * 9 + 0.1, torch.empty(11, 128)
    functions[(1,)](x, out)
    expected = [x.sqrt(), x.rsqrt(), x.log(), x.log2(), (-x).exp(), x.erf(), x.floor(), x]
    expected += [x.cumsum(0), (-x).trunc().fmod(torch.arange(1, 129)), x.sort().values]
    torch.testing.assert_close(out, torch.stack(expected))


@pytest.mark.every_triton
@pytest.mark.parametrize(
    ("target", "dtype", "precision", "m", "k", "transposed", "instruction"),
    [
        ("sm_75", torch.float16, "ieee", 32, 16, False, "ld.shared|ldmatrix"),
        ("sm_80", torch.float16, "ieee", 32, 32, False, "cp.async"),
        ("sm_80", torch.bfloat16, "ieee", 16, 16, True, "m16n8k16"),
        ("sm_80", torch.float32, "tf32x3", 32, 16, False, "m16n8k8"),
        ("sm_90", torch.float16, "ieee", 64, 64, False, "wgmma"),
        ("sm_90", torch.bfloat16, "ieee", 128, 16, True, "wgmma"),
        ("sm_90", torch.bfloat16, "ieee", 128, 32, False, "wgmma"),
        ("sm_90", torch.float32, "tf32x3", 64, 16, False, "wgmma"),
    ],
)
def test_products(target, dtype, precision, m, k, transposed, instruction):
    a, b, out = torch.randn(m, 208).to(dtype), torch.randn(208, m).to(dtype), torch.empty(m, m)
    factors = [t.T.contiguous() if transposed else t for t in (a, b)]
    with ptx.target(target):
        kernel = product[(1,)](*factors, out, 208, m, k, precision, transposed)
    assert re.search(instruction, kernel.asm["ptx"])
    assert error(out, a.double() @ b.double()) < 2e-6


def test_plain_tf32_loses_its_digits():
    a, b, out = torch.randn(16, 16), torch.randn(16, 16), torch.empty(16, 16)
    product[(1,)](a, b, out, 16, 16, 16, "tf32", False)
    assert 1e-4 < error(out, a.double() @ b.double()) < 2e-3


@pytest.mark.every_triton
@pytest.mark.parametrize("experts", [4, 8])
def test_a_sum_of_products_that_the_compiler_gets_wrong(experts):
    w, x, out = torch.rand(16, experts), torch.randn(experts, 64), torch.empty(16, 64)
    mixture[(1,)](w, x, out, experts)
    wrong = error(out, w.double() @ x.double()) > 1e-5
    assert wrong == triton.__version__.startswith(("3.6", "3.7"))


@pytest.mark.parametrize(
    ("n", "shift", "access"), [(101, 0, "ld"), (100, 1, "st"), (100, -1, "st")]
)
def test_an_overrun_of_one_element(n, shift, access):
    source, out = torch.ones(108)[4:-4], torch.zeros(108)
    # No folder: Triton's cache may hold this kernel as another checkout compiled it.
    place = r"/test_ptx_executor\.py:\d+"
    with pytest.raises(RuntimeError, match=rf"outside every tensor.*{place}.*{access}\.global"):
        copy[(1,)](source, out[4:-4], n, shift)
    assert out[3] == out[-4] == 0


def test_a_misaligned_vector():
    source, out = torch.ones(513), torch.empty(512)
    aligned = copy[(1,)](source, out, 512)
    with pytest.raises(RuntimeError, match="misaligned access of 16 bytes"):
        aligned[1, 1, 1](source[1:], out, 512, 0)


def test_an_assert_gives_its_message():
    with pytest.raises(RuntimeError, match="copy: device-side assert: nothing to copy"):
        copy[(1,)](torch.ones(1), torch.ones(1), 0)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (r"bar.sync\s+0;", "", "race in shared memory"),
        (
            r"ret;",
            "{ .reg .pred p; setp.lt.u32 p, %tid.x, 32; @p bar.sync 0; } ret;",
            "same barrier",
        ),
        (
            r"bar.sync",
            "{ .reg .pred p; setp.lt.u32 p, %tid.x, 7; @p bar.sync 0; } //",
            "part of the warp",
        ),
        (r"global_smem;", "65536;", "outside shared memory"),
        (r"shl\.b32", "rol.b32", "unknown instruction in `rol"),
        (r"add\.s32", "add.sat.s32", "unknown modifier .sat"),
        (r"%tid\.x", "%clock", "unknown name %clock"),
    ],
)
def test_a_fault_planted_in_the_ptx(right, wrong, message):
    source, out = torch.randn(32, 32), torch.empty(32, 32)
    kernel = transpose[(1,)](source, out)
    assert torch.equal(out, source.T)
    with pytest.raises(RuntimeError, match=message):
        edited(kernel, right, wrong)(source, out)


def test_a_copy_that_is_not_waited_for_has_not_arrived():
    a, out = torch.ones(32, 64).half(), torch.empty(32, 32)
    arguments = a, a, out, 64, 32, 32, "ieee", False
    with ptx.target("sm_80"):
        edited(product[(1,)](*arguments), r"cp.async.wait_group.*", "")(*arguments)
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (r"wait_group.sync.aligned 0;", "wait_group.sync.aligned 1;", "not yet have written"),
        (r"wgmma.wait_group.sync.aligned 1;", "", "still be reading these bytes"),
        (r"wgmma.commit_group.sync.aligned;", "", "missing wait"),
    ],
    ids=["before the sum is read", "before a factor is overwritten", "for an open group"],
)
def test_a_missing_wait_after_wgmma(right, wrong, message):
    a, b, out = torch.randn(64, 512).half(), torch.randn(512, 64).half(), torch.empty(64, 64)
    arguments = a, b, out, 512, 64, 64, "ieee", False
    kernel = product[(1,)](*arguments)
    with pytest.raises(RuntimeError, match=message):
        edited(kernel, right, wrong)(*arguments)


@triton.jit
def cube(a, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    x = tl.load(a + at)
    tl.store(out + at, tl.dot(tl.dot(x, x).to(tl.float16), x))


def test_a_factor_in_registers_is_overwritten_under_a_wgmma():
    a, out = torch.ones(64, 64).half(), torch.empty(64, 64)
    kernel = cube[(1,)](a, out)
    assert (out == 64 * 64).all()
    from_registers = r"(wgmma\.mma_async[^;]*\}, \{(%\w+)[^;]*;)"
    with pytest.raises(RuntimeError, match="still be reading this register"):
        edited(kernel, from_registers, r"\1 mov.b32 \2, 0;")(a, out)


def test_each_target_has_its_own_shared_memory():
    a, out = torch.ones(64, 512).half(), torch.empty(64, 64)
    with ptx.target("sm_80"), pytest.raises(triton.OutOfResources, match=str(163 << 10)):
        product[(1,)](a, a, out, 512, 64, 256, "ieee", False, num_stages=4)
    product[(1,)](a, a, out, 512, 64, 256, "ieee", False, num_stages=3)
    assert (out == 512).all()


def test_a_dry_launch_is_logged_and_runs_nothing():
    source, out, before = torch.ones(1024), torch.zeros(1024), ptx.launch_count()
    with ptx.dry(), ptx.stream(7), ptx.recorded() as launches:
        kernel = copy[(2,)](source, out, 1024)
    assert [(x.name, x.grid, x.stream, x.kernel) for x in launches] == [
        ("copy", (2, 1, 1), 7, kernel)
    ]
    assert ptx.launch_count() == before + 1
    assert not out.any()


def test_counts():
    source, out = torch.ones(100 * 512), torch.zeros(100 * 512)
    with ptx.counted(blocks=5) as launches:
        copy[(100,)](source, out, len(source))
        assert out.sum() == 5 * 512
        transpose[(1,)](source, out)
    copied, transposed = (launch.counts for launch in launches)
    assert copied.loaded_bytes == copied.stored_bytes == source.nbytes
    assert (copied.blocks, copied.shared_wavefronts) == (100, 0)
    assert copied.barriers == 100 * launches[0].kernel.asm["ptx"].count("bar.sync")
    assert transposed.shared_wavefronts == 2 * 4096 // 128  # in and out, with no bank conflict
    assert ptx.resources(launches[0].kernel)[1:] == (0, 0, 64)
