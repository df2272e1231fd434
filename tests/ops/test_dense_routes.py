"""dense_layer's routes on a CPU, which leave out zeros or repeats, against float64."""

import math
from dataclasses import replace

import pytest
import torch
from layouts import broadcast, scattered, sliced
from routes import launched, on_cpu_backends, prefer
from support import assert_accurate, assert_identical
from tables import TYPES, layer

import gatekern
from gatekern._diagnostics.accuracy import evaluate, random_gradients
from gatekern.ops import blas
from gatekern.ops.dense_layer import routes

KERNELS = {
    "zeros": {"SkippingProduct", "SkippingSum"},
    "repeats": {"RepeatsProduct", "SkippingProduct", "RepeatsSum"},
}
ALL = KERNELS["zeros"] | KERNELS["repeats"]


@pytest.fixture(params=KERNELS)
def route(request, monkeypatch):
    """Takes the route at any size. Gives its kernels."""
    monkeypatch.setattr(routes, "is_large", lambda *_: True)
    prefer(request.param, monkeypatch)
    return KERNELS[request.param]


@pytest.fixture(params=[False, True], ids=["widened", "read as it is"])
def _bfloat16(request, monkeypatch):
    """Where BLAS multiplies bfloat16, the routes get it too. Elsewhere it is widened first."""
    monkeypatch.setattr(blas, "_HAS_BFLOAT16", request.param)
    monkeypatch.setattr(blas, "_HAS_MATRIX_UNITS", False)


def embedded(case, width=16):
    """Fields of 1, 3, 9, ... ids, so the later ones do not repeat. A third of the units die."""
    x, generator = case.tensors["x"], torch.Generator().manual_seed(0)
    for f, field in enumerate(x.split(width, 1)):
        field.copy_(field[torch.randint(min(3**f, len(x)), (len(x),), generator=generator)])
    if "bias" in case.tensors and case.options.get("activation", "relu") == "relu":
        case.tensors["bias"][::3] = -30
        h = torch.nn.functional.linear(*(case.tensors[k].double() for k in ("x", "weight", "bias")))
        x[(h.abs() < 1e-4).any(1)] = 0
    return case


CASES = {
    "odd": layer(203, 131, 197),
    "whole blocks": layer(256, 128, 192),
    "one sample and input": layer(1, 1, 2, activation="identity"),
    "narrow": layer(70, 7, 33),
    "two tiles": layer(530, 70, 9, activation="identity", bias=False),
    "gated": layer(67, 40, 100, 67),
    "by group": layer(67, 40, 100, 4, grouped=True, activation="tanh"),
}


@on_cpu_backends
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("_threads")
def test_a_route_gives_the_formula(fused_device, route, name):
    with launched() as kernels:
        assert_accurate(embedded(CASES[name](), 10 if name == "odd" else 16).learning())
    assert {*kernels} & ALL == route


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("layout", [sliced, scattered, broadcast])
@pytest.mark.usefixtures("_poisoned", "_bfloat16")
def test_types_and_layouts(route, types, layout):
    case = embedded(layer(75, 50, 41)(types=TYPES[types]))
    case = (case if layout is broadcast else case.map(layout)).learning()
    with launched() as kernels:
        assert_accurate(case, *evaluate(case, lambda rs: [*map(layout, random_gradients(rs))]))
    assert {*kernels} & ALL == route


@on_cpu_backends
@pytest.mark.parametrize("share", [0, 0.02, 0.97])
def test_from_no_values_to_nearly_all(fused_device, route, share):
    case = layer(90, 150, 110, activation="identity")()
    case.tensors["x"].normal_().mul_(torch.rand(90, 150) < share)
    case, grad = case.learning(), torch.randn(90, 110) * (torch.rand(90, 110) < share)
    assert_accurate(case, *evaluate(case, lambda _: [grad]))


def test_equal_terms_do_not_drift(route):
    case = layer(300_000, 17, 9, activation="identity")().map(lambda t: t.fill_(0.3)).learning()
    with launched() as kernels:
        assert_accurate(case, *evaluate(case, lambda rs: [torch.full_like(rs[0], 0.7)]))
    assert {*kernels} & ALL == route


def test_a_batch_in_parts(route, monkeypatch):
    monkeypatch.setattr(routes, "ROWS", 50)
    assert_accurate(embedded(layer(131, 70, 45)()).learning())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("name", "place"),
    [("weight", (0, 2)), ("weight", (1, 2)), ("x", (5, 2)), ("bias", 0), ("grad", (5, 1))],
)
def test_what_is_not_finite_reaches_all_that_it_would(route, name, place, bad):
    """Unit 0 never fires, and column 2 of x is all zeros."""
    case, grad = embedded(layer(40, 35, 20)()), torch.randn(40, 20)
    case.tensors["bias"][1] = 30
    assert not case.tensors["x"][:, 2].any()
    (case.tensors | {"grad": grad})[name][place] = bad
    got, _ = evaluate(case.learning(), lambda _: [grad])
    with gatekern.use_backend("reference"):
        expected, _ = evaluate(case.learning(), lambda _: [grad])
    assert not all(t.isfinite().all() for t in expected.values())
    torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "z"])
def test_one_gradient_alone(route, name):
    case = embedded(CASES["gated"]())
    case.tensors[name].requires_grad_()
    assert_accurate(case)


def dense(case):
    return replace(case, tensors=case.tensors | {"x": torch.randn_like(case.tensors["x"])})


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (layer(2048, 256, 256), KERNELS["zeros"]),
        (lambda: embedded(dense(layer(2048, 96, 576)())), KERNELS["repeats"]),
        (lambda: dense(layer(2048, 256, 256, activation="gelu")()), set()),
        (layer(16, 256, 256), set()),
    ],
    ids=["after a ReLU", "embeddings", "nothing to skip", "a small batch"],
)
@pytest.mark.parametrize("_threads", [1, 64], indirect=True)
@pytest.mark.usefixtures("_threads")
def test_the_batch_chooses_the_route(build, expected):
    case = build().learning()
    with launched() as kernels:
        assert_accurate(case)
    assert {*kernels} & ALL == expected


@pytest.mark.parametrize("rows", [63, 64, 2300])
def test_onednn_takes_any_number_of_rows(monkeypatch, rows):
    monkeypatch.setattr(blas, "_PREFERS_ONEDNN", blas.HAS_ONEDNN)
    assert_accurate(dense(layer(rows, 70, 65, activation="gelu")()).learning())


@pytest.mark.parametrize("native", [True, False])
def test_under_autocast_it_is_like_linear(monkeypatch, native):
    monkeypatch.setattr(blas, "_HAS_BFLOAT16", native)
    case = layer(70, 40, 65, 70, activation="tanh")().learning()
    exact, grads = evaluate(case)
    under_autocast = replace(case, op=torch.autocast("cpu", torch.bfloat16)(case.op))
    outcome, _ = evaluate(under_autocast, lambda _: [grads[0].bfloat16()])
    for name, expected in exact.items():
        assert outcome[name].dtype == (torch.bfloat16 if name == "result 0" else torch.float32)
        assert (outcome[name] - expected).norm() <= 1.6e-2 * expected.norm()


# Each shape makes the kernels cut the batch, the result or the blocks, and leaves uneven parts.
@pytest.mark.parametrize("_threads", [5, 64], indirect=True)
@pytest.mark.parametrize("sizes", [(2100, 131, 197), (1500, 500, 40), (300, 230, 700)], ids=str)
@pytest.mark.usefixtures("_threads", "_poisoned")
def test_many_threads_give_the_formula_and_repeat_exactly(route, sizes):
    case = embedded(layer(*sizes)()).learning()
    with launched() as kernels:
        outcome, grads = evaluate(case)
    assert {*kernels} & ALL == route
    assert_accurate(case, outcome, grads)
    assert_identical(evaluate(case)[0], outcome)


@pytest.mark.parametrize("_threads", [1, 16], indirect=True)
@pytest.mark.parametrize("types", ["float32", "bfloat16"])
@pytest.mark.usefixtures("_threads", "_poisoned", "_bfloat16")
def test_more_distinct_rows_than_one_table_holds(route, types):
    case = layer(2048, 200, 70, activation="identity")(types=TYPES[types])
    case.tensors["x"].copy_(torch.randn(1000, 200)[torch.arange(2048) // 2 % 1000])
    with launched() as kernels:
        assert_accurate(case.learning())
    assert {*kernels} & ALL == route


@pytest.mark.parametrize("sparse", ["x", "grad"])
@pytest.mark.parametrize("_threads", [1, 12], indirect=True)
@pytest.mark.usefixtures("_threads", "_poisoned")
def test_the_sum_over_the_batch_skips_either_factors_zeros(route, sparse):
    case, grad = dense(layer(1100, 150, 110, activation="identity")()), torch.randn(1100, 110)
    t = case.tensors["x"] if sparse == "x" else grad
    t.mul_(torch.rand_like(t) < 0.1)[:, 20:70] = 0
    assert_accurate(case := case.learning(), *evaluate(case, lambda _: [grad]))


@on_cpu_backends
@pytest.mark.parametrize("activation", ["identity", "relu", "tanh"])
@pytest.mark.parametrize("types", ["float32", "bfloat16"])
@pytest.mark.usefixtures("_threads", "_poisoned")
def test_a_layer_of_one_unit(fused_device, monkeypatch, activation, types):
    monkeypatch.setattr(blas, "_HAS_MATRIX_UNITS", False)
    with launched() as kernels:
        assert_accurate(layer(2001, 203, 1, activation=activation)(types=TYPES[types]).learning())
    assert {"OneUnitProduct", "OneUnitSum"} <= {*kernels}


@pytest.mark.parametrize(("share", "skips"), [(0.1, True), (0.5, False)])
def test_bfloat16_skips_only_where_that_beats_its_faster_blas(monkeypatch, share, skips):
    monkeypatch.setattr(blas, "_HAS_BFLOAT16", True)
    monkeypatch.setattr(blas, "_HAS_MATRIX_UNITS", False)
    x, weight = torch.randn(1024, 400) * (torch.rand(1024, 400) < share), torch.randn(400, 400)
    for autocast in (False, True):
        with launched() as kernels, torch.autocast("cpu", torch.bfloat16, autocast):
            gatekern.dense_layer(x, weight)
        assert ("SkippingProduct" in kernels) == (skips or not autocast)
