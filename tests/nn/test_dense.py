"""The activations and BatchNorm of the dense stacks."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from model_cases import FIELDS, batch_is_dynamic, columns, multifs_batch, scrambled
from support import assert_same_function
from torch import nn
from torch.testing import assert_close

from gatekern.models import FiBiNET, MultiFS, TwoTower, load
from gatekern.nn import POSOMLP, POSOMMoE
from gatekern.nn.mlp import BatchNorm, _normalise_any_rows

BOTH = {"activation": "prelu", "batch_norm": True}
ACTIVATIONS = {"identity": lambda t: t, "prelu": None} | {
    name: getattr(F, name) for name in ("relu", "sigmoid", "tanh", "gelu", "silu")
}


def coded(batch):
    return torch.randn(batch, 5), torch.randn(batch, 2)


# How to build each, its number of hidden layers, and how to draw its inputs.
STACKS = {
    "FiBiNET": (lambda **kw: FiBiNET(FIELDS, 3, [4, 6], **kw), 2, lambda n: (columns(n),)),
    "TwoTower": (
        lambda **kw: TwoTower(FIELDS[:2], FIELDS[2:], 3, [4, 6], **kw),
        2,
        lambda n: (columns(n), columns(n)),
    ),
    "POSOMLP": (lambda **kw: POSOMLP(5, [4, 6], 2, **kw), 2, coded),
    "POSOMMoE": (lambda **kw: POSOMMoE(5, [4, 6], 3, 2, 2, **kw), 6, coded),
    "MultiFS": (
        lambda **kw: MultiFS(FIELDS, 3, 3, "dcn", [4], **kw),
        3,
        lambda n: (columns(n), torch.arange(n) % 3),
    ),
}
stacks = pytest.mark.parametrize("name", STACKS)


def parts(module, kind):
    return [part for part in module.modules() if isinstance(part, kind)]


@stacks
def test_every_hidden_layer_takes_the_options_and_keeps_its_keys(name):
    build, layers, draw = STACKS[name]
    model, plain = scrambled(build(**BOTH, dtype=torch.float64)).float(), build()
    assert len(parts(model, nn.BatchNorm1d)) == len(parts(model, nn.PReLU)) == layers
    assert {t.dtype for t in build(**BOTH, dtype=torch.float64).parameters()} == {torch.float64}
    tensors = {key: t for key, t in scrambled(plain).state_dict().items() if key != "_extra_state"}
    assert not model.load_state_dict(tensors, strict=False).unexpected_keys
    inputs = draw(12)
    for prelu in parts(model, nn.PReLU):
        nn.init.zeros_(prelu.weight)
    for norm in parts(model, nn.BatchNorm1d):
        norm.reset_parameters()
        norm.running_var -= norm.eps
    assert_close(model.eval()(*inputs), plain(*inputs), rtol=1e-4, atol=1e-4)
    model.train()(*inputs).sin().sum().backward()
    assert all(p.weight.grad.any() for p in parts(model, (nn.BatchNorm1d, nn.PReLU)))
    with pytest.raises(ValueError, match=r"activation must be one of .*prelu; got 'dice'"):
        build(activation="dice")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("batch_norm", [False, True])
def test_the_formula(activation, batch_norm):
    def by_hand(module, h):
        for norm in parts(module, nn.BatchNorm1d):
            variance, mean = torch.var_mean(h.flatten(0, -2), 0, correction=0)
            h = (h - mean) / (variance + 1e-5).sqrt() * norm.weight + norm.bias
        if activation == "prelu":
            return torch.where(h > 0, h, h * parts(module, nn.PReLU)[0].weight)
        return ACTIVATIONS[activation](h)

    options = {"activation": activation, "batch_norm": batch_norm, "dtype": torch.float64}
    x, code = torch.randn(7, 4, 5).double(), torch.randn(7, 2).double()  # as long as it is wide
    mlp = scrambled(POSOMLP(5, [4], 2, **options))
    gate = 2 * mlp.gates[0].sample_logits(7, code).sigmoid()[:, None]
    assert_same_function(mlp, mlp(x, code), gate * by_hand(mlp, mlp.layers[0](x)))
    expert = scrambled(POSOMMoE(5, [4], 1, 1, 2, **options)).experts[0]
    assert_same_function(expert, expert(x[0]), by_hand(expert, expert[0](x[0])))
    assert len(parts(mlp, nn.BatchNorm1d)) == len(parts(expert, nn.BatchNorm1d)) == batch_norm


@pytest.mark.parametrize("call", [BatchNorm.__call__, _normalise_any_rows])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_too_few_rows_use_the_running_statistics_and_leave_them(call, momentum):
    ours = scrambled(BatchNorm(3, momentum=momentum))
    (theirs := nn.BatchNorm1d(3, momentum=momentum)).load_state_dict(ours.state_dict())
    for rows, training in ((1, True), (5, True), (0, True), (1, True), (2, True), (4, False)):
        x = torch.randn(rows, 3, requires_grad=True)
        got, expected = call(ours.train(training), x), theirs.train(training and rows > 1)(x)
        grad = torch.randn_like(got)
        gradients = [
            torch.autograd.grad(out, [x, *norm.parameters()], grad)
            for out, norm in ((got, ours), (expected, theirs))
        ]
        assert_close((got, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)
        assert_close(ours.state_dict(), theirs.state_dict())


def test_a_later_batch_does_not_change_one_rows_gradient():
    norm, x = BatchNorm(2, eps=1e-12), torch.ones(1, 2, requires_grad=True)
    y = norm(x)
    norm(9 * torch.randn(4, 2))
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.ones(1, 2))


@stacks
def test_fx_and_export(name):
    build, _, draw = STACKS[name]
    model, inputs = scrambled(build(**BOTH)), draw(23)
    twin = copy.deepcopy(model)
    assert_close(torch.fx.symbolic_trace(model)(*inputs), twin(*inputs))
    assert_close(model.state_dict(), twin.state_dict())
    if name in ("POSOMLP", "MultiFS"):  # the others have nothing of their own
        shapes = batch_is_dynamic(inputs, 23)
        program = torch.export.export(model.eval(), inputs, dynamic_shapes=shapes).module()
        for inputs in (draw(2), draw(9)):
            assert_close(program(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scenario", [[0, 0, 0, 2], [1], []])
def test_multifs_with_a_scenario_of_one_sample_or_none(scenario):
    model = scrambled(MultiFS(FIELDS, 3, 3, "deepfm", [4], **BOTH))
    inputs, _, labels = multifs_batch(scenario)
    scenario, norms = torch.tensor(scenario).long(), parts(model, BatchNorm)
    (logits := model(inputs, scenario)).sum().backward()
    tracked = {4: [1, 1, 1], 1: [0, 1, 0], 0: [0, 0, 0]}[len(labels)]
    assert [int(n.num_batches_tracked) for n in norms] == tracked
    if len(labels):
        assert_close(model(inputs, scenario, labels).logits, logits)
        model(inputs, scenario, labels).total.backward()
    assert all(p.grad.isfinite().all() for p in model.towers.parameters())
    assert all(t.isfinite().all() for t in model.buffers())


def test_multifs_predicts_with_the_statistics_that_it_trained_with():
    model = scrambled(MultiFS(FIELDS, 3, 3, hidden_dims=[4], **BOTH))
    for norm in parts(model, BatchNorm):
        norm.momentum = 1.0
    batch = multifs_batch([0] * 4000 + [2])
    trained = model(*batch).logits
    assert_close(model.eval()(*batch[:2]), trained, rtol=2e-3, atol=2e-3)


@pytest.mark.usefixtures("_fresh_compiler")
def test_one_compiled_graph_serves_scenarios_of_any_size():
    model = scrambled(MultiFS(FIELDS[:1], 3, 2, hidden_dims=[4], **BOTH))
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for scenario in ([0] * 7, [0] * 6 + [1], [0, 1, 0, 1, 1, 1, 0]):
        ids, scenario = torch.arange(7)[:, None] % 5, torch.tensor(scenario)
        for each in (compiled, twin):
            each(ids, scenario).sin().sum().backward()
        assert_close(model.state_dict(), twin.state_dict())
        gradients = ([p.grad for p in each.parameters()] for each in (model, twin))
        assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_statistics_rewind_and_reach_the_compact_file():
    model = scrambled(MultiFS(FIELDS, 3, 3, "dcn", [4], **BOTH))
    batch, file = multifs_batch([0, 0, 2, 0, 1]), io.BytesIO()
    model(*batch)
    model.snapshot()
    early = copy.deepcopy(model.towers.state_dict())
    model(*batch)
    model.select(keep=0.8)
    model.rewind()
    assert_close(model.towers.state_dict(), early, rtol=0, atol=0)
    model.compact().save(file)
    assert_close(model.towers.state_dict(), early, rtol=0, atol=0)
    loaded = load(io.BytesIO(file.getvalue()))
    assert_close(loaded(*batch[:2]), model.eval()(*batch[:2]))


def test_towers_of_your_own_refuse_the_options():
    with pytest.raises(ValueError, match="for built-in towers"):
        MultiFS(FIELDS, 3, 2, lambda *_: nn.Identity(), batch_norm=True)
