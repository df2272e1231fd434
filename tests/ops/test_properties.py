"""Drawn shapes, strides, types, options and needed gradients, against float64.

`--hypothesis-profile long` draws many more.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from layouts import broadcast, first_repeated, scattered, sliced, unchanged
from support import simulated
from tables import dots, gate, masked, mixture, pairs, penalties, plus, rows, se

from gatekern._diagnostics.accuracy import Truth, evaluate, random_gradients
from gatekern.ops import gate_multiply, squeeze_excite
from gatekern.ops.bilinear_interaction import KINDS

one_of, flag = st.sampled_from, st.booleans()
few = st.integers(1, 5)
# Around the widths of vectors, tiles and warps.
size = st.integers(1, 9) | one_of([10, 15, 16, 17, 31, 32, 33, 39, 48, 63, 64, 65, 97, 129])
batch = st.just(0) | size | size
scale = one_of([1.0, 2.0, 0.3, -1.5])
dtype = one_of([torch.float32, torch.float32, torch.bfloat16, torch.float16])


@st.composite
def gates(draw):
    h = [draw(batch), *draw(st.lists(few, max_size=2)), draw(size)][draw(st.integers(0, 1)) :]
    z = [n if draw(flag) else 1 for n in h]
    grouped = draw(flag)
    z = [draw(size), *z[1:]] if grouped else z[draw(st.integers(0, len(z))) :]
    activation = draw(one_of(gate_multiply.ACTIVATIONS))
    return gate(tuple(h), tuple(z), grouped=grouped, scale=draw(scale), activation=activation)


@st.composite
def lookups(draw, make):
    ids, table = (draw(batch), *draw(st.lists(few, max_size=2))), draw(size)
    options = {"hard": flag, "return_shared": flag} | ({"sparse": flag} if make is masked else {})
    options |= {
        "scale": scale,
        "temperature": one_of([1.0, 7.5, 200.0]),
        "padding_idx": st.none() | st.integers(-table, table - 1),
        "index_type": one_of([torch.int32, torch.int64]),
    }
    return make(ids, table, draw(size), draw(few), **draw(st.fixed_dictionaries(options)))


@st.composite
def senets_plus(draw):
    # With no norm_weight, a constant gradient gives zeros, to which no error is relative.
    groups, norm = draw(few), ["norm_weight", "norm_bias"][: draw(st.integers(1, 2))]
    sizes = draw(batch), draw(size), groups * draw(size.filter(lambda n: n < 40)), draw(size)
    return plus(*sizes, groups=groups, norm=norm, eps=draw(one_of([1e-6, 0.1])))


OPS = {
    "squeeze_excite": st.builds(
        se,
        *(batch, size, size, size),
        bias=flag,
        squeeze=one_of(list(squeeze_excite.SQUEEZES)),
        activation=one_of(squeeze_excite.ACTIVATIONS),
        return_gates=flag,
    ),
    "squeeze_excite_plus": senets_plus(),
    "bilinear_dot": st.builds(dots, batch, st.integers(1, 20), size, kind=one_of([None, *KINDS])),
    "bilinear_interaction": st.builds(pairs, batch, few, size, kind=one_of(KINDS)),
    "bilinear_linear": st.builds(pairs, batch, few, size, size, kind=one_of(KINDS), bias=flag),
    "gate_multiply": gates(),
    "gated_mixture": st.builds(
        mixture, batch, st.integers(1, 33), size, st.none() | few, scale=scale
    ),
    "masked_embedding": lookups(masked),
    "mask_rows": lookups(rows),
    "gate_penalties": st.builds(
        penalties, st.integers(0, 700), size, scale=scale, temperature=one_of([1.0, 200.0])
    ),
}


def cancels(case, grads, truth, names):
    """Whether rounding the inputs once would use up much of the tolerance, as in a sum of a few
    terms that nearly cancel. No arithmetic in float32 meets a relative bound there."""
    first = next(iter(case.tensors.values()))
    in_half = case.op.__name__ == "bilinear_linear" and first.element_size() == 2
    rounding = torch.finfo(first.dtype if in_half else torch.float32).eps

    def shaken(t):
        if not t.is_floating_point():
            return t
        noise = 1 + rounding * torch.randn(t.shape, dtype=torch.float64)
        return (t.detach().cpu().double() * noise).requires_grad_(t.requires_grad)

    worst = dict.fromkeys(names, 0.0)
    for _ in range(4):
        moved = Truth(case.map(shaken), [shaken(g) for g in grads]).expected
        for name in names:
            a, b = moved[name].to_dense(), truth.expected[name].to_dense()
            worst[name] = max(worst[name], float((a - b).norm() / b.norm()))
    return worst


@pytest.mark.parametrize("op", OPS)
def test_any_case_matches_float64(device, op):
    examples = settings().max_examples // (5 if simulated() else 1)

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(OPS[op], st.tuples(dtype, dtype), st.integers(0, 999), st.data())
    def check(build, types, seed, data):
        case = partial(build, types=types, seed=seed)().to(device)
        of_input = one_of([unchanged, unchanged, sliced, scattered])
        tensors = {}
        for name, t in case.tensors.items():
            # Kinks were drawn away from the others' values, which repeating a weight would change.
            repeatable = name in ("x", "h", "ids", "scenario", "group", "experts", "rows", "dense")
            layouts = of_input | st.just(first_repeated) if repeatable else of_input
            layout = data.draw(layouts, label=name)
            needs = t.is_floating_point() and data.draw(flag, label=f"{name} needs a gradient")
            tensors[name] = layout(t).requires_grad_(needs)
        case = replace(case, tensors=tensors)
        of_grad = of_input | one_of([broadcast, first_repeated])
        outcome, grads = evaluate(
            case, lambda results: [data.draw(of_grad)(g) for g in random_gradients(results)]
        )
        truth = Truth(case, grads)
        wrong = [error for error in truth.errors(outcome) if not error.ok]
        if wrong and all(error.relative < 1 for error in wrong):
            moves = cancels(case, grads, truth, [error.name for error in wrong])
            assume(any(error.relative > 4 * moves[error.name] for error in wrong))
        assert wrong == []

    check()
