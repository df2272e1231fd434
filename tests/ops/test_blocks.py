"""Shapes at the edges of the kernels' blocks, and loops that only a large batch would enter."""

import pytest
from support import assert_accurate, on_gpu_backends
from tables import EDGES, TYPES, dots, gate, masked, pairs, penalties, plus, rows, se

from gatekern.ops import blas, sums
from gatekern.runtime import plans

pytestmark = pytest.mark.every_triton


@pytest.mark.parametrize(
    ("name", "types"),
    [(name, "float32") for name in EDGES]
    + [(name, "bfloat16+float32") for name in EDGES if name.endswith("-16")]
    + [("bilinear_interaction-15", "float16"), ("bilinear_interaction-65", "bfloat16")]
    + [("squeeze_excite-15", "float16"), ("gate_multiply-17", "float16")],
)
def test_both_sides_of_16(fused_device, name, types):
    assert_accurate(EDGES[name](types=TYPES[types]).to(fused_device).learning())


@pytest.fixture
def _shrunk(monkeypatch):
    monkeypatch.setattr(sums, "MAX_BLOCKS", 2)
    monkeypatch.setattr(sums, "SORTED_CHUNK", 4)
    monkeypatch.setattr(blas, "SAMPLES_PER_PRODUCT", 32)
    plans.clear()
    yield
    plans.clear()


# Two blocks take several tiles each, the last one partly. Equal ids span far more than 4 chunks.
LOOPS = {
    "squeeze_excite": se(83, 15, 15, 15, bias=True),
    "squeeze_excite-max": se(83, 17, 17, 17, squeeze="max", activation="sigmoid"),
    "bilinear_interaction": pairs(229, 3, 15),
    "bilinear_interaction-all": pairs(229, 3, 17, kind="all"),
    "bilinear_linear": pairs(299, 3, 15, 17),
    "squeeze_excite_plus": plus(83, 15, 15, 15, groups=1),
    "bilinear_dot": dots(83, 15, 15),
    "bilinear_dot-each": dots(83, 4, 8, kind="each"),
    "bilinear_dot-by-pair": dots(529, 3, 17, kind="interaction"),
    "gate_multiply-few-groups": gate((299, 17), (8, 17), grouped=True),
    "gate_multiply-sorted-groups": gate((699, 17), (17, 17), grouped=True),
    "masked_embedding": masked((299,), 2, 8, 7),
    "masked_embedding-sparse": masked((299,), 3, 8, 7, sparse=True, padding_idx=1),
    "mask_rows": rows((299,), 2, 16, 15),
    "gate_penalties": penalties(2999, 7),
}


@on_gpu_backends
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.usefixtures("_shrunk")
def test_sums_across_tiles_and_chunks(fused_device, name):
    assert_accurate(LOOPS[name]().to(fused_device).learning())
