"""FiBiNET's first layer, with each distinct pair of ids multiplied once, against float64."""

import copy
import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from layouts import scattered, sliced
from op_cases import squeeze_excite_case
from routes import launched, on_cpu_backends
from support import assert_accurate, assert_identical, opcheck_calls
from tables import TYPES, pairs
from torch.nn.utils import prune

import gatekern
from gatekern._diagnostics.accuracy import evaluate, random_gradients
from gatekern.models import Categorical, Dense, FiBiNET, MultiValued, Numeric
from gatekern.ops import blas, distinct_pairs
from gatekern.ops.bilinear_linear import cpu
from gatekern.ops.dense_layer import routes
from gatekern.ops.squeeze_excite import Excitation

KERNELS = {"DistinctPairsForward", "DistinctPairsBackward"}


@pytest.fixture
def _always(monkeypatch):
    monkeypatch.setattr(distinct_pairs, "_pays", lambda *_: True)


always = pytest.mark.usefixtures("_always")


def looked_up(x, weight, dense, ids, kind, bias=None, scale=None):
    """x is a table. A field without ids reads each sample's own row."""
    rows = torch.where(ids < 0, torch.arange(len(ids), device=ids.device)[:, None], ids)
    vectors = x.gather(0, rows[..., None].expand_as(x))
    numbering = distinct_pairs.number_ids(ids, x.shape[2], dense.shape[0])
    return distinct_pairs.pairs_by_ids(vectors, weight, dense, bias, scale, numbering, kind)


def by_ids(batch, values, width, hidden, scaled=True, **options):
    """`values` has each field's number of ids, or 0 for none."""
    case = pairs(batch, len(values), width, hidden, **options)()
    ids = [torch.randint(n, (batch,)) if n else torch.full((batch,), -1) for n in values]
    tensors = case.tensors | {"ids": torch.stack(ids, 1)}
    if scaled:
        tensors["scale"] = (torch.randn(batch, len(values)) + 1).relu().to(tensors["x"].dtype)
    return replace(case, op=looked_up, tensors=tensors, summed=("x", *case.summed))


def after_a_relu(results):
    (grad,) = random_gradients(results)
    grad[:, ::2] = 0
    return [grad.relu()]


SHAPES = {
    "mixed": (150, [2, 150, 1, 9, 0, 40], 16, 83),
    "width 10": (67, [0, 3, 67, 5], 10, 20),
    "wide": (41, [3, 0, 4], 140, 9),
    "ones": (1, [1, 1], 1, 1),
    "several groups": (900, [2] * 8 + [200, 200], 3, 5),
    "no repeats": (33, [0] * 7, 8, 160),
}


@always
@on_cpu_backends
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.usefixtures("_threads")
def test_the_formula(fused_device, name, scaled):
    case = by_ids(*SHAPES[name], scaled).learning()
    with launched() as kernels:
        assert_accurate(case, *evaluate(case, after_a_relu if scaled else random_gradients))
    assert {*kernels} >= KERNELS


@always
@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize(
    ("options", "layout"),
    [({"kind": "all", "bias": False}, sliced), ({"kind": "each", "spare_matrix": True}, scattered)],
)
@pytest.mark.usefixtures("_poisoned")
def test_kinds_types_and_layouts_in_parts(monkeypatch, types, options, layout):
    monkeypatch.setattr(routes, "ROWS", 30)
    monkeypatch.setattr(blas, "_HAS_BFLOAT16", False)
    case = by_ids(*SHAPES["width 10"], types=TYPES[types], **options).map(layout).learning()
    with launched() as kernels:
        assert_accurate(case, *evaluate(case, lambda rs: [*map(layout, after_a_relu(rs))]))
    assert kernels.count("DistinctPairsBackward") == 3


@pytest.mark.parametrize("pays", [False, True])
@pytest.mark.parametrize("name", ["x", "weight", "dense", "bias", "scale"])
def test_one_gradient_alone(monkeypatch, name, pays):
    monkeypatch.setattr(distinct_pairs, "_pays", lambda *_: pays)
    case = by_ids(*SHAPES["mixed"])
    case.tensors[name].requires_grad_()
    assert_accurate(case)


@always
def test_equal_terms_do_not_drift():
    case = by_ids(3 * routes.ROWS, [1, 0, 1, 0, 1], 2, 2)
    case = case.map(lambda t: t.fill_(0.3) if t.is_floating_point() else t).learning()
    assert_accurate(case, *evaluate(case, lambda rs: [torch.full_like(rs[0], 0.7)]))


@always
@pytest.mark.parametrize("_threads", [3, 16, 64], indirect=True)
@pytest.mark.parametrize(("width", "hidden"), [(16, 250), (10, 21)])
@pytest.mark.usefixtures("_threads", "_poisoned")
def test_many_threads_give_the_formula_and_repeat_exactly(width, hidden):
    """The tasks cut the samples, the columns and the pairs, and renumber their own samples."""
    case = by_ids(1101, [2, 300, 1, 9, 0, 40, 3, 25, 2], width, hidden).learning()
    outcome, grads = evaluate(case, after_a_relu)
    assert_accurate(case, outcome, grads)
    assert_identical(evaluate(case, after_a_relu)[0], outcome)


@pytest.mark.parametrize(("values", "expected"), [([4] * 5, KERNELS), ([512] * 5, set())])
def test_the_batch_chooses_the_route(values, expected):
    with launched() as kernels:
        assert_accurate(by_ids(512, values, 16, 128).learning())
    assert {*kernels} & KERNELS == expected


def gates_alone(x, w1, w2, b1, b2, squeeze, activation):
    return Excitation(w1, w2, b1, b2, squeeze, activation).gates(x)


@on_cpu_backends
@pytest.mark.parametrize("sizes", [(70, 35, 16, 11), (9, 5, 10, 7), (3, 70, 3, 40)])
@pytest.mark.parametrize(("squeeze", "activation"), [("mean", "sigmoid"), ("max", "relu")])
def test_senets_gates_alone(fused_device, sizes, squeeze, activation):
    case = squeeze_excite_case(*sizes, bias=True, squeeze=squeeze, activation=activation)
    with launched() as kernels:
        assert_accurate(replace(case, op=gates_alone).learning())
    assert kernels == ["FieldGatesForward", "FieldGatesBackward"]


@always
@pytest.mark.usefixtures("_fresh_compiler")
def test_opcheck():
    case = by_ids(9, [0, 0, 0], 4, 7).learning()
    assert opcheck_calls(case.op, **case.tensors, **case.options) == 2


@pytest.fixture
def _dead_units_left_out(monkeypatch):
    monkeypatch.setattr(cpu, "SMALL", 0)
    monkeypatch.setattr(cpu, "_FEWEST_TO_SKIP", 0)


@pytest.mark.parametrize("types", ["float32", "bfloat16+float32"])
@pytest.mark.usefixtures("_dead_units_left_out", "_poisoned")
def test_bilinear_linear_leaves_out_dead_units(monkeypatch, types):
    widths, tiled = [], cpu._tiled_backward
    monkeypatch.setattr(
        cpu, "_tiled_backward", lambda b, p: (widths.append(p.grad.shape[1]), tiled(b, p))
    )
    case = pairs(70, 5, 10, 83)(types=TYPES[types]).learning()
    assert_accurate(case, *evaluate(case, after_a_relu))
    assert widths == [48]


@always
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("name", "with_ids"), [*product(["dense", "weight", "x"], [False, True]), ("scale", True)]
)
@pytest.mark.usefixtures("_dead_units_left_out")
def test_what_is_not_finite_passes_through_dead_units(name, bad, with_ids):
    case = by_ids(40, [2, 3, 0], 4, 64) if with_ids else pairs(40, 3, 4, 64)()
    case.tensors[name].view(-1)[0] = bad
    got, grads = evaluate(case.learning(), after_a_relu)
    with gatekern.use_backend("reference"):
        expected, _ = evaluate(case.learning(), lambda _: grads)
    assert not expected["x"].isfinite().all()
    for key, t in expected.items():
        assert torch.equal(got[key].isfinite(), t.isfinite()), key
        torch.testing.assert_close(got[key][t.isfinite()], t[t.isfinite()], rtol=1e-4, atol=1e-4)


EVERY_KIND = [
    Categorical("user", 6),
    Numeric("price"),
    MultiValued("tags", 5),
    Categorical("item", 4, dim=3, unknown="hash"),
    Dense("image", 5),
    Categorical("seller", 6, shares="user"),
]


def fibinet(monkeypatch, fields=EVERY_KIND, **options):
    monkeypatch.setattr(routes, "SMALLEST", 1)
    model = FiBiNET(fields, 4, [24], activation="tanh", **options)
    for t in model.parameters():
        torch.nn.init.normal_(t, std=0.4)
    model.embedding.weight.data[1] = model.embedding.weight.data[0]  # still two ids
    return model


def batch(users=300):
    ids = {name: torch.randint(n, (300,)) for name, n in (("item", 99), ("seller", 6))}
    return ids | {
        "user": torch.randint(6, (users,)),
        "price": torch.randn(300).relu().requires_grad_(),
        "tags": torch.randint(5, (300, 3)),
        "image": torch.randn(300, 5, requires_grad=True),
    }


def assert_like_float64(model, inputs, call):
    """Gives the kernels that ran."""

    def outcome(call, model, inputs):
        out = call(inputs)
        leaves = [*model.parameters(), inputs["price"], inputs["image"]]
        found = torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)
        return [out, *(t.to_dense() for t in found)]

    exact = copy.deepcopy(model).double()
    wide = {k: t.double() if t.is_floating_point() else t for k, t in inputs.items()}
    expected = outcome(exact, exact, wide)
    with launched() as kernels:
        for a, b in zip(outcome(call, model, inputs), expected, strict=True):
            assert torch.dist(a.double(), b) <= 1e-4 * b.norm()
    return set(kernels)


@always
@pytest.mark.parametrize("fields", [EVERY_KIND, EVERY_KIND[::5]], ids=["every kind", "ids alone"])
@pytest.mark.parametrize("users", [1, 300])
@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "each", "share_bilinear": True, "sparse": True, "senet_activation": "relu"}],
)
def test_fibinet_takes_the_route(monkeypatch, fields, users, options):
    model = fibinet(monkeypatch, fields, **options)
    assert assert_like_float64(model, batch(users), model) >= KERNELS


@always
def test_a_step_numbers_its_ids_once_and_takes_its_gates_from_the_kernel(monkeypatch):
    model = fibinet(monkeypatch)
    with launched() as kernels:
        model(batch()).sum().backward()
    counts = [kernels.count(k) for k in ("NumberPairs", "FieldGatesBackward", *sorted(KERNELS))]
    assert counts == [1, 1, 2, 2]


@always
def test_a_forced_backend_gives_the_same_logits(monkeypatch, device):
    model, inputs = fibinet(monkeypatch, EVERY_KIND[::5]).to(device), batch()
    inputs = {name: inputs[name].to(device) for name in ("user", "seller")}
    with torch.no_grad(), gatekern.use_backend("reference"):
        expected = model(inputs)
    torch.testing.assert_close(torch.no_grad()(model)(inputs), expected, rtol=1e-4, atol=1e-4)


@always
@pytest.mark.usefixtures("_fresh_compiler")
def test_a_compiled_fibinet_takes_the_route(monkeypatch):
    model = fibinet(monkeypatch)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert assert_like_float64(model, batch(), compiled) >= KERNELS


@always
@pytest.mark.parametrize("path", ["embedding", "senet", "senet.expand", "dense"])
def test_a_hook_that_tells_samples_apart_takes_effect(monkeypatch, path):
    model = fibinet(monkeypatch)
    model.get_submodule(path).register_forward_hook(
        lambda _, __, out: out * torch.linspace(0, 1, out.numel(), dtype=out.dtype).view_as(out)
    )
    assert not assert_like_float64(model, batch(), model) & KERNELS


@always
def test_pruned_matrices_are_computed_anew(monkeypatch):
    model, inputs = fibinet(monkeypatch), batch()
    prune.l1_unstructured(model.bilinear, "0", 0.5)
    getattr(model.bilinear, "0_orig").data *= 2
    got = model(inputs)
    monkeypatch.setattr(routes, "SMALLEST", math.inf)
    torch.testing.assert_close(got, model(inputs), rtol=1e-4, atol=1e-4)
