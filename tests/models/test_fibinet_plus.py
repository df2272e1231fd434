"""FiBiNET++'s ops, layer and model, against the paper's formulas written out with loops."""

from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from model_cases import GATED, RICH, rich_columns, scrambled
from support import GPU, GPU_BACKENDS, assert_accurate, assert_same_function, on
from tables import SMALL, dots, plus
from torch import nn
from torch.testing import assert_close

import gatekern
from gatekern._diagnostics.accuracy import evaluate
from gatekern.models import Categorical, Dense, FiBiNETPlus, Numeric
from gatekern.nn import SENetPlus


def senet_by_hand(x, w1, w2, norm_weight, norm_bias, groups, eps):
    parts = [part for field in x.unbind(1) for part in field.chunk(groups, 1)]
    z = torch.stack([part.mean(1) for part in parts] + [part.amax(1) for part in parts], 1)
    y = x * ((z @ w1.T).relu() @ w2.T).view_as(x) + x
    deviation = (y.var(2, correction=0, keepdim=True) + eps).sqrt()
    return (y - y.mean(2, keepdim=True)) / deviation * norm_weight + norm_bias


def dots_by_hand(x, weight, kind):
    results = []
    for pair, (i, j) in enumerate(combinations(range(x.shape[1]), 2)):
        w = weight if kind == "all" else weight[i if kind == "each" else pair]
        results.append(((x[:, i] if w is None else x[:, i] @ w) * x[:, j]).sum(1))
    return torch.stack(results, 1)


def test_the_references_are_the_formulas():
    case = plus(5, 3, 12, 7, groups=3, eps=0.1)().double()
    assert_close(case()[0], senet_by_hand(**case.tensors, **case.options))
    for kind in (None, "all", "each", "interaction"):
        case = dots(5, 4, 3, kind=kind)().double()
        assert_close(case()[0], dots_by_hand(**{"weight": None} | case.tensors, **case.options))


@pytest.mark.parametrize("name", ["squeeze_excite_plus-d10", "squeeze_excite_plus-large-weights"])
def test_ties_share_the_gradient(fused_device, name):
    case = SMALL[name]()
    case.tensors["x"].round_()
    assert_accurate(case.to(fused_device).learning())


def test_a_large_mean_does_not_cancel_the_variance(fused_device):
    case = SMALL["squeeze_excite_plus-d10"](eps=0.0)
    case.tensors["x"].add_(20)
    case.tensors["w2"].zero_()
    assert_accurate(case.to(fused_device).learning())


@pytest.mark.parametrize(
    "build",
    [
        plus(300_000, 2, 4, 3),
        plus(20_000, 2, 256, 512),
        *[dots(300_000, 3, 2, kind=kind) for kind in ("all", "each", "interaction")],
    ],
)
@pytest.mark.slow
@on(["cpu", *GPU_BACKENDS * GPU])
def test_sums_over_equal_samples_do_not_drift(fused_device, build):
    batch, *sizes = build.args
    one = build.func(1, *sizes, **build.keywords).to(fused_device)
    with gatekern.use_backend("reference"):
        expected, (grad,) = evaluate(one.double().learning())
    many = one.learning()
    many.tensors["x"] = one.tensors["x"].expand(batch, -1, -1)
    got, _ = evaluate(many, lambda r: [grad.float().expand_as(r[0])])
    for name in one.summed:
        assert (got[name] / batch - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


@pytest.mark.parametrize("kind", [None, "all", "each", "interaction"])
def test_bilinear_dot_allocates_only_its_result_and_gradients(kind):
    case = dots(100, 22, 10, kind=kind)().learning()
    grad = torch.ones(100, 231)
    with torch.profiler.profile(profile_memory=True) as profile:
        outcome, _ = evaluate(case, lambda _: [grad])
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == sum(t.nbytes for t in outcome.values())


@pytest.mark.parametrize("change", [None, "a bias", "a hooked norm", "no affine"])
def test_the_layer(change):
    layer, x = scrambled(SENetPlus(5, 9, 4, groups=3, eps=0.1)), torch.randn(6, 5, 9)
    assert layer.reduce.weight.shape == (7, 30)
    if change == "no affine":
        layer.norm = nn.LayerNorm(9, 0.1, elementwise_affine=False)
    norm = (1, 0) if change == "no affine" else (layer.norm.weight, layer.norm.bias)
    expected = senet_by_hand(x, layer.reduce.weight, layer.expand.weight, *norm, 3, 0.1)
    if change == "a hooked norm":
        layer.norm.register_forward_hook(lambda _, __, out: 2 * out)
        expected = 2 * expected
    if change == "a bias":
        layer.expand.bias = nn.Parameter(torch.ones(45))
        assert not torch.allclose(layer(x), expected, atol=1e-2)
    else:
        assert_same_function(layer, layer(x), expected)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [(RICH, "all"), (GATED, "each"), (GATED[:3], "interaction"), ([RICH[0], GATED[3]], "all")],
    ids=["interleaved", "numbers last", "only ids", "only numbers"],
)
def test_the_model(fields, kind):
    model = scrambled(FiBiNETPlus(fields, 4, [5, 6], kind=kind, bilinear_dim=3, dtype=torch.double))
    inputs = rich_columns(7)
    columns = list(model.embedding(inputs).unbind(1))
    numeric = [i for i, field in enumerate(fields) if isinstance(field, Numeric | Dense)]
    ids = [i for i in range(len(fields)) if i not in numeric]
    rows = torch.cat([columns[i] for i in ids]) if ids else None
    for i in ids:
        scaled = (columns[i] - rows.mean(0)) / (rows.var(0, correction=0) + 1e-5).sqrt()
        columns[i] = scaled * model.norm.batch.weight + model.norm.batch.bias
    for k, i in enumerate(numeric):
        columns[i] = F.layer_norm(columns[i], (4,), model.norm.weight[k])
        size = inputs[fields[i].name].view(7, -1).square().mean(1, keepdim=True) ** 0.25
        columns[i] = columns[i] * size + model.norm.bias[k]
    x, senet = torch.stack(columns, 1), model.senet
    gated = senet_by_hand(x, *senet.parameters(), 2, 1e-6)
    joined = torch.cat([model.compress(dots_by_hand(x, model.bilinear, kind)), gated.flatten(1)], 1)
    assert_same_function(model, model(inputs), model.head(joined)[:, 0])


def test_the_authors_defaults():
    model = FiBiNETPlus(39, 16)
    shapes = [tuple(p.shape) for p in model.parameters() if p.dim() == 2]
    head = [(400, 674), (400, 400), (400, 400), (1, 400)]
    assert shapes == [(16, 16), (50, 741), (52, 156), (624, 52), *head]
    assert [model(torch.randn(n, 39, 16)).shape for n in (0, 1)] == [(0,), (1,)]


@pytest.mark.parametrize("kind", ["all", "each", "interaction"])
def test_a_warm_start_with_new_fields_predicts_as_before(kind):
    old = scrambled(FiBiNETPlus(GATED, 4, [5], kind=kind))
    old(rich_columns(8))
    fields = [Numeric("n"), *GATED[:2], Categorical("c", 3), *GATED[2:]]
    model = FiBiNETPlus(fields, 4, [5], kind=kind)
    assert model.warm_start(old.state_dict()).fresh == []
    batch = rich_columns(8) | {"n": torch.randn(8), "c": torch.arange(8) % 3}
    assert_close(model.eval()(batch), old.eval()(batch), rtol=1e-4, atol=1e-4)


def test_a_sparse_model_learns_under_table_adam():
    model, inputs = FiBiNETPlus(RICH, 4, [8], sparse=True), rich_columns(32)
    optimizer, labels = gatekern.optim.TableAdam(model.parameters(), 0.02), inputs["item"] % 2
    for _ in range(40):
        optimizer.zero_grad()
        (loss := F.binary_cross_entropy_with_logits(model(inputs), labels.float())).backward()
        optimizer.step()
    assert model.embedding.weight.grad.is_sparse
    assert loss < 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FiBiNETPlus(3, 5), "groups must be a positive divisor of D = 5; got 2"),
        (lambda: FiBiNETPlus(1, 4), "at least 2"),
        (lambda: FiBiNETPlus(3, 4, []), "hidden_dims must hold one or more"),
        (lambda: FiBiNETPlus(3, 4, bilinear_dim=0), "bilinear_dim must be positive"),
        (lambda: SENetPlus(3, 4)(torch.zeros(2, 4, 4)), r"\[B, 3, 4\]; got \[2, 4, 4\]"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(ValueError, match=message):
        call()
