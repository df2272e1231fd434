"""The bilinear ops on a GPU: their products, launches, memory and compiled code."""

import re
from functools import partial
from itertools import product

import ptx
import pytest
import torch
from compile_triton import SHARED_BYTES, kernels_of, uses_atomics, uses_plain_tf32
from counting import pytorch_calls
from support import assert_accurate, assert_identical, on_gpu_backends, with_batch
from tables import EDGES, TYPES, pairs

import gatekern
from gatekern._diagnostics.accuracy import evaluate
from gatekern.ops.bilinear_interaction import KINDS, count_pairs, weight_shape
from gatekern.runtime.backends import launcher_of
from gatekern.runtime.op import OPS
from gatekern.runtime.records import empty

without_a_gpu = pytest.mark.needs("no GPU")
REAL_SHAPES = [(39, 10), (39, 16), (22, 10), (24, 40), (13, 128), (17, 16)]  # F and D


class Counter:
    """A backend that runs both passes on meta tensors. Each of PyTorch's calls is one launch."""

    on_gpu = True

    def __init__(self, name, batch, fields, width, hidden=None, kind="interaction", half=False):
        self.name, self._calls, self._records, self.tiles, self.scratch = name, [], [], [], []
        dtype = torch.bfloat16 if half else torch.float32  # a float32 weight keeps the tiles
        tensors = [((batch, fields, width), dtype), (weight_shape(kind, fields, width), None)]
        if hidden:
            tensors += [((hidden, count_pairs(fields) * width), dtype), ((hidden,), None)]
        op = OPS["bilinear_linear" if hidden else "bilinear_interaction"]
        call = op.Call(*(torch.empty(s, dtype=t, device="meta") for s, t in tensors), kind)
        results = op.forward_pass(self, True, call)
        self.scratch.clear()  # backward needs more
        gradients = op.backward_pass(self, call, results, [True] * len(tensors))
        self.scratch = [t for t in self.scratch if not any(t is g for g in gradients)]

    def empty(self, *arguments, **options):
        self.scratch.append(empty(*arguments, **options))
        return self.scratch[-1]

    def launch(self, record):
        self.tiles += [record.out] if hasattr(record, "out") else []
        self._records.append(record)

    def call(self, function, *arguments):
        self._calls.append(partial(function, *arguments))

    @property
    def launches(self):
        with pytorch_calls() as calls:
            for function in self._calls:
                function()
        kernels = [launch for p in self._records for launch in launcher_of(type(p))(p)]
        return [launch.kernel.__name__ for launch in kernels] + [call.name for call in calls]


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("batch", [4096, 10_000])
def test_bilinear_linears_tiles_fit_the_cache_and_their_products_are_large(backend, batch):
    for shape, kind, half in product([*REAL_SHAPES, (79, 16)], KINDS, [False, True]):
        counted = Counter(backend, batch, *shape, 400, kind, half)
        tiles = counted.tiles[: len(counted.tiles) // 2]  # backward makes each again
        assert sum(t.numel() for t in tiles) == batch * count_pairs(shape[0]) * shape[1]
        assert min(map(len, tiles)) >= 2048
        if half or shape not in [(13, 128), (79, 16)]:  # there x and dx alone would fill it
            assert max(t.nbytes for t in tiles) <= 24 << 20
        assert len(tiles) <= 5 + sum(t.nbytes for t in tiles) / (16 << 20)
        pieces = 0 if half else sum(t.shape[1] // 768 for t in tiles)
        assert len(counted.launches) <= 9 * len(tiles) + pieces + 6


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("batch", [4096, 10_000, 100_000])
def test_bilinear_linears_scratch_is_bounded(backend, batch):
    for (fields, width), kind in product([(39, 16), (13, 128), (200, 16)], ["interaction", "all"]):
        size = sum(t.numel() for t in Counter(backend, batch, fields, width, 400, kind).scratch)
        whole = batch * count_pairs(fields) * width
        assert size <= min(whole * 0.5 + 2**24 + 2**22, 2**27 + 2**24 + 2**22)


@pytest.mark.parametrize(
    ("backend", "width", "half", "products"),
    [
        ("triton", 64, False, 0),
        ("triton", 65, False, 4),
        ("triton", 128, True, 0),
        ("cuda", 32, False, 0),
        ("cuda", 33, False, 4),
        ("cuda", 33, True, 4),
    ],
)
def test_wide_fields_go_to_the_library(backend, width, half, products):
    assert Counter(backend, 4096, 13, width, half=half).launches.count("bmm") == products


@on_gpu_backends
@pytest.mark.parametrize("frozen", ["x", "weight"])
@pytest.mark.parametrize("name", ["bilinear_interaction-65", "bilinear_interaction-17"])
def test_one_gradient_alone(fused_device, name, frozen):
    case = EDGES[name]().to(fused_device).learning()
    case.tensors[frozen].requires_grad_(False)
    assert_accurate(case)


@on_gpu_backends
def test_autocast_leaves_the_librarys_products_in_float32(fused_device):
    case = EDGES["bilinear_interaction-65"]().to(fused_device).learning()
    with torch.autocast(fused_device, torch.bfloat16):
        outcome, _ = evaluate(case)
    assert_identical(outcome, evaluate(case)[0])


@on_gpu_backends
def test_no_float16_factor_overflows(fused_device):
    """x_i W and grad * x_j are 90,000 here, and every result and gradient fits."""
    x = torch.tensor([[[300.0, 0], [2**-9, 0]], [[0, 2**-9], [0, 300]]])
    weight, grad = torch.tensor([[300, 0], [0, 2**-9]]), torch.tensor([[[2**-9, 0]], [[0, 300]]])
    case = pairs(2, 2, 2, kind="all")()
    case.tensors.update(x=x.half(), weight=weight.half())
    case = case.to(fused_device).learning()
    assert_accurate(case, *evaluate(case, lambda _: [grad.half().to(fused_device)]))


@on_gpu_backends
def test_a_half_precision_sum_over_many_tiles(fused_device, monkeypatch):
    monkeypatch.setattr("gatekern.ops.bilinear_linear.gpu.LARGEST_TILE", 1)
    monkeypatch.setattr("gatekern.ops.bilinear_linear.gpu.TILE_BYTES", 1)
    monkeypatch.setattr("gatekern.ops.bilinear_linear.fused_pairs.WIDEST", 0)
    case = pairs(8 * 5 + 1, 7, 16, 2)(types=TYPES["bfloat16"]).to(fused_device).learning()
    assert_accurate(case)


@on_gpu_backends
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("width", "types"), [(10, "float32"), (16, "float16"), (10, "bfloat16+float32")]
)
def test_tiles_of_some_left_fields(fused_device, monkeypatch, kind, width, types):
    monkeypatch.setattr("gatekern.ops.bilinear_linear.gpu.TILE_BYTES", 16 * 11 * width * 4)
    monkeypatch.setattr("gatekern.ops.blas.TERMS_PER_PRODUCT", 24)
    monkeypatch.setattr("gatekern.ops.bilinear_linear.fused_pairs.WIDEST", 0)
    case = pairs(19, 9, width, 3, kind=kind)(types=TYPES[types])
    assert_accurate(case.to(fused_device).learning())


def compiled(case, target="sm_90"):
    with gatekern.use_backend("triton"):
        return kernels_of(lambda: evaluate(case.learning()), target)


@without_a_gpu
@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.parametrize(
    ("types", "factors"), [("float32", "tf32"), ("float16", "f16"), ("bfloat16", "bf16")]
)
def test_every_product_is_on_tensor_cores(types, factors):
    forward, *backward, _ = compiled(EDGES["bilinear_interaction-15"](types=TYPES[types]))
    # In backward a factor is itself a product, which float16 might not hold.
    expected = [factors] + [factors.replace("f16", "bf16") if types == "float16" else factors] * 2
    assert len(backward) == 2
    for kernel, name in zip([forward, *backward], expected, strict=True):
        assert re.search(rf"mma\S+\.f32\.{name}\.{name}", kernel.asm["ptx"])
        assert not uses_plain_tf32(kernel)


@without_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "types"), [("sm_75", "float32"), ("sm_75", "float16"), ("gfx942", "bfloat16")]
)
def test_gpus_without_tf32x3(target, types):
    case = EDGES["bilinear_interaction-33"](types=TYPES[types])
    for kernel in compiled(case, target):
        assert not uses_plain_tf32(kernel)
        assert not uses_atomics(kernel)
        assert kernel.metadata.shared <= SHARED_BYTES[target]
    if target == "sm_75":
        with ptx.target(target), gatekern.use_backend("triton"):
            assert_accurate(case.learning())


@without_a_gpu
@pytest.mark.slow
def test_a_new_batch_size_compiles_nothing_for_bilinear_linear():
    case = pairs(8, 39, 10, 1)()
    batches = 2, 9, 256, 1001, 4096, 10_000
    assert len({frozenset(k.hash for k in compiled(with_batch(case, b))) for b in batches}) == 1


@without_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "width", "kind", "types", "with_scalar_dots"),
    [
        (39, 10, "interaction", "float32", 40_822),
        (39, 16, "interaction", "float32", 53_551),
        (39, 16, "interaction", "bfloat16", 42_568),
        (22, 10, "all", "float32", 2_762),
        (24, 40, "interaction", "float32", 220_118),
        (13, 128, "interaction", "bfloat16", 264_672),
    ],
)
def test_shared_memory_traffic(fields, width, kind, types, with_scalar_dots):
    """Wavefronts per sample, against those measured with `input_precision="ieee"` kernels."""
    case = pairs(256, fields, width, kind=kind)(types=TYPES[types]).learning()
    ptx.install()
    with gatekern.use_backend("triton"), ptx.counted(29) as launches:
        evaluate(case, lambda results: [torch.zeros_like(results[0])])
    ours = [launch.counts for launch in launches if launch.name.startswith("bilinear")]
    assert 0 < sum(counts.shared_wavefronts for counts in ours) / 256 <= with_scalar_dots / 3
