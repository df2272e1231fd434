"""Op x backend x type x shape x layout, results and gradients, against the formula in float64."""

import math

import pytest
import torch
from support import assert_accurate, simulated
from tables import LARGE, LARGEST, SMALL, TYPES

from gatekern._diagnostics.accuracy import evaluate, random_gradients


def amid_poison(t, strides, offset):
    """t's values at these strides, in a buffer that holds NaN (or a bad index) elsewhere."""
    size = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(t.shape, strides, strict=True))
    buffer = t.new_full((size,), math.nan if t.is_floating_point() else -7)
    return buffer.as_strided(t.shape, strides, offset).copy_(t)


def sliced(t):
    """A misaligned slice of a wider tensor, such as torch.cat's backward hands out."""
    strides = [t[:1].numel() + 3, *t.stride()[1:]] if t.dim() else []
    return amid_poison(t, strides, 1)


def scattered(t):
    """Transposed, and with a gap after every element."""
    return amid_poison(
        t, [2 * math.prod(max(n, 1) for n in t.shape[:i]) for i in range(t.dim())], 0
    )


def broadcast(t):
    """Stride 0 everywhere, as from .sum().backward()."""
    return t.new_full((), 0.75).expand(t.shape)


def unchanged(t):
    return t


LAYOUTS = {  # of the inputs, and of the incoming gradients
    "contiguous": (unchanged, unchanged),
    "sliced": (sliced, sliced),
    "scattered": (scattered, scattered),
    "summed": (unchanged, broadcast),
}


def check(build, device, types, layout):
    of_inputs, of_gradients = LAYOUTS[layout]
    case = build(types=TYPES[types]).to(device).map(of_inputs).learning()
    before = {name: t.detach().clone() for name, t in case.tensors.items()}
    outcome, grads = evaluate(case, lambda rs: [of_gradients(g) for g in random_gradients(rs)])
    assert_accurate(case, outcome, grads)
    assert all(torch.equal(t, before[name]) for name, t in case.tensors.items())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("name", SMALL)
def test_small(device, name, types, layout):
    check(SMALL[name], device, types, layout)


@pytest.mark.parametrize("name", LARGEST)
def test_largest_promised_sizes(device, name):
    check(LARGEST[name], device, "float32", "contiguous")


@pytest.mark.parametrize(
    ("types", "layout"), [("float32", "contiguous"), ("bfloat16+float32", "sliced")]
)
@pytest.mark.parametrize("name", LARGE)
def test_large(fused_device, name, types, layout):
    if simulated():
        pytest.skip("too slow without a GPU")
    check(LARGE[name], fused_device, types, layout)
