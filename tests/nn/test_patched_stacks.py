"""gatekern.patch on stacks of stock layers. It needs no other library."""

import copy
import io
import pickle
from collections import OrderedDict

import pytest
import torch
from stacks import fused_linears
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import gatekern
from gatekern.models import POSO, Categorical
from gatekern.ops.dense_layer import routes

WIDTH, ROWS = routes.NARROWEST, 256


@pytest.fixture(autouse=True)
def _small_products_count(monkeypatch):
    monkeypatch.setattr(routes, "SMALLEST", 1 << 14)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def stack():
    return nn.Sequential(linear(), nn.ReLU(), linear(), nn.ReLU(), nn.Linear(WIDTH, 1))


def pair(model):
    """The model patched, and a copy from before."""
    plain = copy.deepcopy(model)
    assert gatekern.patch(model).changed
    return model, plain


class Tower(nn.Sequential):
    def __init__(self, count):
        super().__init__(*(layer for _ in range(count) for layer in (linear(), nn.ReLU())))


def twice():
    return nn.Sequential(*[linear(), nn.ReLU()] * 2)


STACKS = {
    "plain": stack,
    "in place": lambda: nn.Sequential(
        nn.ReLU(True), linear(), nn.ReLU(True), nn.Dropout(0.3), linear(), nn.ReLU(True)
    ),
    "norm": lambda: nn.Sequential(
        linear(bias=False), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.3, False), linear()
    ),
    "dropout first": lambda: nn.Sequential(linear(), nn.Dropout(0.3, True), nn.ReLU(), linear()),
    "nested": lambda: nn.Sequential(OrderedDict(a=Tower(1), b=Tower(1))),
    "subclass": lambda: Tower(2),
    "one layer twice": twice,
}


@pytest.mark.parametrize("build", STACKS.values(), ids=STACKS)
def test_results_gradients_and_state_stay_the_same(build):
    x, found = torch.randn(ROWS, WIDTH), []
    for model in pair(build()):
        torch.manual_seed(0)
        given = (leaf := x.clone().requires_grad_()) * 1
        (out := model(given)).square().mean().backward()
        grads = [t.grad for t in (leaf, *model.parameters())]
        found.append((fused_linears(out), [out, given, grads, model.state_dict()]))
    assert [count for count, _ in found] == [2, 0]
    assert_close(found[0][1], found[1][1], rtol=1e-4, atol=1e-5)


def test_ids_more_dimensions_and_a_keyword():
    model, plain = pair(nn.Sequential(nn.Embedding(9, WIDTH), *stack()))
    out = model(input=(ids := torch.randint(9, (8, ROWS // 8))))
    assert fused_linears(out) == 2
    assert_close(out, plain(ids))


def test_it_is_still_a_sequential():
    (model, plain), x = pair(stack()), torch.randn(ROWS, WIDTH)
    assert (isinstance(model, nn.Sequential), repr(model)) == (True, repr(plain))
    assert_close(model[2:](model[:2](x)), plain(x))
    assert_close((model[:1] + model[1:])(x), plain(x))
    assert_close(model.insert(2, nn.Tanh())(x), plain.insert(2, nn.Tanh())(x))
    assert gatekern.patch(model).skipped == {"": "it is already patched"}


@pytest.mark.parametrize("name", ["plain", "subclass", "nested"])
def test_copies_stay_patched_until_unpatch(name):
    (model, plain), x = pair(STACKS[name]()), torch.randn(ROWS, WIDTH)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert fused_linears(clone(x)) == 2
        assert gatekern.unpatch(clone).changed
        assert list(map(type, clone.modules())) == list(map(type, plain.modules()))
        assert b"gatekern" not in pickle.dumps(clone)
        assert torch.equal(clone(x), plain(x))


def scripted(model, _):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "jit.script": scripted,
    "jit.trace": torch.jit.trace,
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "fx inside": lambda model, _: torch.fx.symbolic_trace(nn.Sequential(model)),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "quantised": lambda model, _: torch.ao.quantization.quantize_dynamic(model),
    "vmap": lambda model, _: lambda x: torch.vmap(model)(x[None])[0],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_pytorchs_tools_see_the_stock_layers(tool):
    x = torch.randn(ROWS, WIDTH)
    got, expected = (tool(model, x)(x) for model in pair(stack()))
    assert fused_linears(got) == 0
    assert torch.equal(got, expected)


def test_it_compiles_to_one_graph_for_any_batch():
    torch.compiler.reset()
    (model, plain), graphs = pair(stack()), []
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for rows in (ROWS, 7):
        assert_close(compiled(x := torch.randn(rows, WIDTH)), plain(x))
    assert [graph.code.count("gatekern.dense_layer") for graph in graphs] == [2]


EDITS = {
    "hook on a Linear": lambda model: model[0].register_forward_hook(lambda _, __, out: out + 1),
    "hook on a ReLU": lambda model: model[1].register_forward_hook(lambda _, x, out: out + x[0]),
    "hook on the stack": lambda model: model.register_forward_pre_hook(lambda _, x: -x[0]),
    "pruning": lambda model: prune.l1_unstructured(model[2], "weight", 0.5),
    "a new layer": lambda model: model.__setitem__(1, nn.GELU()),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_later_edit_takes_effect(edit):
    x, found = torch.randn(ROWS, WIDTH, requires_grad=True), []
    for model in pair(stack()):
        edit(model)
        found.append((out := model(x), torch.autograd.grad(out.sum(), [x, *model.parameters()])))
    assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_few_rows_take_the_stock_forward(monkeypatch):
    (model, plain), x = pair(stack()), torch.randn(ROWS - 1, WIDTH)
    monkeypatch.setattr("gatekern.integrations._stacks.run_layers", None)
    assert torch.equal(model(x), plain(x))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(x[:, 1:])


def test_what_cannot_gain_is_left_alone_and_reported():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    cases = {
        "under 96 inputs or outputs": nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU()),
        "next to a plain ReLU": nn.Sequential(linear(), nn.GELU(), linear()),
        "float64 on cpu": stack().double(),
        "float32 on meta": stack().to("meta"),
        "a Linear has a hook": nn.Sequential(prune.identity(linear(), "weight"), nn.ReLU()),
        "a forward of your own": Residual(linear(), nn.ReLU()),
        "Put them in an nn": nn.ModuleList([linear(), linear()]),
        "made it a LinearReLU": torch.ao.nn.intrinsic.LinearReLU(linear(), nn.ReLU()),
    }
    classes = list(map(type, (model := nn.ModuleDict(cases)).modules()))
    report = gatekern.patch(model)
    assert (report.changed, list(report.skipped)) == ({}, list(cases))
    assert [part for part, reason in report.skipped.items() if part not in reason] == []
    assert list(map(type, model.modules())) == classes


def test_our_own_models_stay_as_they_are():
    ours = POSO([Categorical("item", 5), Categorical("new", 2)], WIDTH, ["new"], [WIDTH] * 2)
    model = nn.ModuleList([ours, gatekern.nn.MLP(*stack()), stack()])
    assert str(gatekern.patch(model)) == "changed 2: dense_layer"
