"""Op x backend x type x shape x layout, results and gradients, against the formula in float64.

GATEKERN_FULL_MATRIX=1 runs the whole product, where the default is a sample.
"""

import os
from itertools import product

import pytest
import torch
from layouts import broadcast, scattered, sliced, unchanged
from support import AT_FULL_SPEED, assert_accurate, on
from tables import LARGE, LARGEST, SMALL, TYPES

from gatekern._diagnostics.accuracy import evaluate, random_gradients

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


def sample(in_every_dtype):
    """Each case meets every layout and every dtype. Outside the given layouts they go in pairs,
    which shift from one case to the next."""
    for (c, name), (t, types), (k, layout) in product(*map(enumerate, (SMALL, TYPES, LAYOUTS))):
        turn = (t + c) % len(TYPES)
        paired = k == (turn if in_every_dtype else turn % len(LAYOUTS))
        if layout in in_every_dtype or paired or os.environ.get("GATEKERN_FULL_MATRIX") == "1":
            yield name, types, layout


# Python copies the other layouts before a kernel sees them.
@pytest.mark.parametrize(("name", "types", "layout"), list(sample(["contiguous", "sliced"])))
def test_small(fused_device, name, types, layout):
    check(SMALL[name], fused_device, types, layout)


@pytest.mark.parametrize(("name", "types", "layout"), list(sample([])))
@pytest.mark.parametrize("device", ["reference"], indirect=True)
def test_the_reference_keeps_its_precision(device, name, types, layout):
    check(SMALL[name], device, types, layout)


@pytest.mark.parametrize("name", LARGEST)
def test_largest_promised_sizes(device, name):
    check(LARGEST[name], device, "float32", "contiguous")


@pytest.mark.parametrize(
    ("types", "layout"), [("float32", "contiguous"), ("bfloat16+float32", "sliced")]
)
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.slow
@pytest.mark.usefixtures("_threads")
@on(AT_FULL_SPEED)
def test_large(fused_device, name, types, layout):
    check(LARGE[name], fused_device, types, layout)
