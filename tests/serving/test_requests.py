"""POSO's model, and one user with many items."""

import pytest
import torch
from model_cases import GATED, RICH, multifs, one_user, scrambled
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gatekern
from gatekern.models import POSO, Categorical, MultiFS, Numeric, export

FIELDS = [Categorical("item", 50), Categorical("new", 2), Categorical("tab", 3), Numeric("age")]


def batch(size=200):
    ids = {f.name: torch.randint(f.num_values, (size,)) for f in FIELDS[:3]}
    return ids | {"age": torch.randint(3, (size,)) / 4}


def by_formula(model, inputs):
    x, code = model.embedding(inputs).flatten(1), model.codes(inputs).flatten(1)
    h = model.body(x, code, context=x if model.context else None)
    if len(model.heads) > 1:
        return torch.cat([head(own) for head, own in zip(model.heads, h.unbind(1), strict=True)], 1)
    return model.heads[0](h).squeeze(1)


def with_gradients(model, logits):
    return logits, torch.autograd.grad(logits.sin().sum(), list(model.parameters()))


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize(
    ("code", "compiled", "rows"),
    [(["new"], False, 2), (["tab", "age"], False, 9), (["new", "tab"], True, 6)],
)
def test_the_gates_run_once_for_each_distinct_code(code, compiled, rows):
    model, inputs, sizes = scrambled(POSO(FIELDS, 4, code, [6, 5])).double(), batch(), []
    expected = with_gradients(model, by_formula(model, inputs))
    model.body.gates[1].hidden.register_forward_hook(lambda _, x, __: sizes.append(len(x[0])))
    run = torch.compile(model, backend="aot_eager") if compiled else model
    assert_close(with_gradients(model, run(inputs)), expected)
    assert sizes == [rows]


def test_the_context_trains_no_table():
    model, inputs = scrambled(POSO(FIELDS, 4, ["new"], [6], context=True)), batch()
    assert_close(model(inputs), by_formula(model, inputs))
    model.body.layers[0].weight.detach().zero_()
    model(inputs).sum().backward()
    assert not model.embedding.weight.grad.any()
    assert model.body.gates[0].hidden.weight.grad[:, 8:].any()


def test_ids_by_position_several_tasks_and_bad_codes():
    model, inputs = scrambled(POSO(FIELDS[:3], 4, ["tab"], [6], num_tasks=3)), batch()
    ids = torch.stack([inputs[f.name] for f in FIELDS[:3]], 1)
    assert model(ids).shape == (200, 3)
    assert_close(model(ids), by_formula(model, inputs))
    with pytest.raises(ValueError, match="'old' is not one of the fields"):
        POSO(FIELDS, 4, ["old"])
    with pytest.raises(ValueError, match="code_fields must be a list"):
        POSO(FIELDS, 4, "new")


def test_a_layer_takes_a_group_of_one_row():
    mlp, x, codes = gatekern.nn.POSOMLP(5, [6], 4), torch.randn(9, 5), torch.randn(3, 4)
    assert_close(mlp(x, codes, torch.tensor([2])), mlp(x, codes, torch.full((9,), 2)))
    with pytest.raises(IndexError, match="3"):
        mlp(x, codes, torch.tensor([3]))


def whole(inputs, count):
    return {name: t.expand(count, *t.shape[1:]).clone() for name, t in inputs.items()}


def selected(tower):
    model = multifs(tower, GATED)
    model.select(keep=0.8)
    return model


SERVED = {
    "POSO": lambda: scrambled(POSO(RICH, 4, ["user", "city"], [6, 5])),
    "POSO with BatchNorm": lambda: scrambled(POSO(RICH, 4, ["item"], [6], batch_norm=True)),
    "POSO with tasks": lambda: scrambled(POSO(RICH, 4, ["user"], [6], num_tasks=2, context=True)),
    "MultiFS": lambda: multifs("dcn", GATED),
    "compact": lambda: selected("deepfm").compact(),
    "compact for one": lambda: selected("dnn").compact(2),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_request_gives_what_whole_rows_do(name):
    model = SERVED[name]().eval()
    others = {} if "POSO" in name else {"scenario": torch.tensor([2])}
    program = export(model, one_user(4), **others).module()
    for count in (0, 2, 70):
        inputs = one_user(max(count, 1))
        inputs = {k: t if k in ("tags", "user", "city") else t[:count] for k, t in inputs.items()}
        expected = model(whole(inputs, count), **whole(others, count))
        assert_close(model(inputs, **others), expected)
        if count:
            assert_close(program(**inputs, **others), expected)
    if "compact" not in name:
        results = model(inputs, **others), model(whole(inputs, 70), **whole(others, 70))
        first = [model.embedding.weight]
        assert_close(*(torch.autograd.grad(t.sum(), first) for t in results), rtol=1e-4, atol=1e-4)


class Products(TorchDispatchMode):
    terms = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.terms += len(args[-2]) * args[-1].numel()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("kind", ["POSO", "MultiFS"])
def test_the_requests_fields_meet_the_first_layer_once(kind, exported):
    fields = [Categorical(name, 5) for name in "abcd"]
    inputs = {name: torch.randint(5, (100 if name == "c" else 1,)) for name in "abcd"}
    others = {} if kind == "POSO" else {"scenario": torch.tensor([1])}
    model = POSO(fields, 32, ["a"], [16]) if kind == "POSO" else MultiFS(fields, 32, 3, "dnn", [16])
    ranker = model.ranker(list("abd"))
    program = export(model, inputs, **others).module()
    with Products() as counter:  # under which the ranker runs in plain ops
        program(**inputs, **others) if exported else ranker(inputs, **others)
    assert 1 < counter.terms / (100 * 32 * 16) < 1.2  # of 4 on whole rows


def test_a_request_runs_its_own_tower_alone():
    calls = []

    class Tower(torch.nn.Linear):
        def forward(self, x):
            calls.append(self)
            return super().forward(x.flatten(1))

    model = MultiFS(FIELDS, 4, 3, lambda fields, width: Tower(fields * width, 1)).eval()
    ranker = model.ranker([])
    ranker(batch(), torch.tensor([1]))
    assert calls == [ranker.model.towers[1]]


@pytest.mark.parametrize("options", [{}, {"context": True}, {"context": True, "num_tasks": 2}])
def test_a_warm_start_with_another_field_predicts_the_same(options):
    lists = FIELDS[:3], FIELDS[::-1]
    old, new = (scrambled(POSO(each, 4, ["new", "tab"], [6], **options)) for each in lists)
    new.warm_start(old.state_dict())
    assert_close(new(inputs := batch()), old(inputs))
    swapped = POSO(FIELDS[:3], 4, ["tab", "new"], [6], **options)
    fresh = swapped.warm_start(old.state_dict()).fresh
    assert any(key.endswith("hidden.weight") for key in fresh) == bool(options)


def test_each_sample_gets_its_own_gradient_of_a_numeric_code():
    model, inputs = scrambled(POSO(FIELDS, 4, ["age"], [6])).double(), batch()
    inputs["age"] = inputs["age"].double().requires_grad_()
    results = model(inputs), by_formula(model, inputs)
    assert_close(*(torch.autograd.grad(t.sum(), inputs["age"]) for t in results))


@pytest.mark.usefixtures("_fresh_compiler")
def test_an_unknown_id_is_a_code_of_its_own_in_a_graph():
    fields = [Categorical("a", 2), Categorical("b", 2, unknown="row")]
    model = scrambled(POSO(fields, 4, ["a", "b"], [6], activation="tanh")).eval()
    inputs = {"a": torch.tensor([0, 1, 0]), "b": torch.tensor([7, 0, 1])}
    assert_close(torch.compile(model, backend="eager")(inputs), by_formula(model, inputs))


def test_export_is_in_eval_mode_and_leaves_the_model_training():
    model, inputs = scrambled(POSO(FIELDS, 4, ["new"], [6], dropout=0.5)), batch()
    program = export(model, inputs).module()
    assert all(module.training for module in model.modules())
    assert_close(program(**inputs), model.eval()(inputs))


@pytest.mark.parametrize("path", ["embedding", "towers.2.hidden.0"])
def test_a_hook_takes_effect_on_a_request(path):
    model, inputs, scenario = multifs("dnn", GATED).eval(), one_user(5), torch.tensor([2])
    model.get_submodule(path).register_forward_hook(
        lambda _, __, out: out + torch.linspace(0, 1, out.numel()).view_as(out)
    )
    assert_close(model(inputs, scenario), model(whole(inputs, 5), scenario.expand(5)))
