"""Every model's ranker gives the model's logits, from the native engine and from plain ops."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from model_cases import GATED, RICH, own_tower, rich_columns, scrambled
from support import CPU_BACKENDS, on, on_gpu_backends, output_of, python
from torch import nn
from torch.testing import assert_close

import gatekern
from gatekern.models import (
    POSO,
    Categorical,
    FiBiNET,
    FiBiNETPlus,
    MultiFS,
    MultiValued,
    Numeric,
    Ranker,
    load,
)
from gatekern.nn.mlp import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("ignore:gatekern. the selection")
REQUEST = ["user", "tags"]
WIDE = [130, 70]  # past a table's narrowest layer and one panel, and no multiple of a vector
SCENARIO = torch.tensor([1])


def on_each_cpu(test):
    """Forces each instruction set in turn. test_sanitizers.py runs the tests that do."""
    return on(CPU_BACKENDS)(pytest.mark.usefixtures("fused_device")(test))


def prepared(model):
    """Random weights that keep the logits near 1, and running statistics that matter."""
    for name, t in scrambled(model).state_dict().items():
        if t.dim() == 2 and t.shape[1] > 20:
            t.mul_(2 * t.shape[1] ** -0.5)
        if name.endswith(("running_mean", "running_var")):
            t.uniform_(0.5, 1.5)
    return model.eval()


def multifs(tower="dnn", width=4, select=True, **options):
    model = prepared(MultiFS(GATED, width, 3, tower, WIDE, **options))
    if select:
        model.select(keep=0.7)
    return model


MODELS = {
    "FiBiNET": lambda **kw: prepared(FiBiNET(RICH, 4, WIDE, **kw)),
    "FiBiNET++": lambda **kw: prepared(FiBiNETPlus(RICH, 8, WIDE, bilinear_dim=5, **kw)),
    "POSO": lambda **kw: prepared(POSO(RICH, 4, ["user", "city"], WIDE, **kw)),
    "POSO-MMoE": lambda **kw: prepared(POSO(RICH, 4, ["user"], WIDE, num_tasks=3, **kw)),
    "MultiFS": lambda **kw: multifs("dcn", select=False, **kw),
    "compact": lambda **kw: multifs("deepfm", **kw).compact(),
}
VARIANTS = {
    "FiBiNET, shallow": lambda: prepared(FiBiNET(RICH, 3, [], kind="each")),
    "FiBiNET, D 16": lambda: prepared(FiBiNET(RICH, 16, [20], senet_activation="relu")),
    "FiBiNET, D 70": lambda: prepared(FiBiNET(GATED, 70, [20], kind="all")),
    "FiBiNET++, each": lambda: prepared(FiBiNETPlus(RICH, 16, [9], kind="each", groups=1)),
    "FiBiNET++, interaction": lambda: prepared(
        FiBiNETPlus(RICH, 18, [9], kind="interaction", groups=3, numeric_size=False)
    ),
    "POSO, context": lambda: prepared(POSO(RICH, 5, ["price", "tags"], [600, 9], context=True)),
    "POSO-MMoE, context": lambda: prepared(
        POSO(RICH, 4, ["item"], [9], num_tasks=2, num_experts=19, context=True)
    ),
    "MultiFS, selected": multifs,
    "compact, one scenario": lambda: multifs().compact(1),
    "compact, int8": lambda: multifs(width=18).compact(dtype=torch.int8),
    "compact, float16": lambda: multifs().compact(1, dtype=torch.float16),
}
EVERY = MODELS | VARIANTS


def others(model):
    return (SCENARIO,) if "MultiFS" in type(model).__name__ else ()


def names_of(model):
    return [p.name for p in next(model._layouts()).places]


def draw(count, request=REQUEST):
    return rich_columns(count) | {name: rich_columns(1)[name] for name in request}


def expected(model, inputs, *scenario):
    """The model's own forward, in float64, on whole rows."""

    def whole(t):
        t = t.expand(count, *t.shape[1:])
        return t.double() if t.is_floating_point() else t

    given = inputs if isinstance(inputs, dict) else dict(enumerate(inputs))
    count = next((len(t) for t in given.values() if len(t) != 1), 1)
    rows = {name: whole(t) for name, t in given.items()}
    with gatekern.use_backend("reference"), torch.no_grad():
        precise = copy.deepcopy(model).double()
        return precise(rows if given is inputs else list(rows.values()), *map(whole, scenario))


def natively(ranker, *arguments):
    """Fails if the ranker falls back to plain ops."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(ranker), "_in_plain_ops", None)
        return ranker(*arguments)


def assert_exact(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, torch.float32)
    assert torch.equal(got.isnan(), wanted.isnan())
    got, wanted = got.nan_to_num(), wanted.nan_to_num()
    assert (got - wanted).norm() <= 1e-5 * max(wanted.norm(), wanted.numel() ** 0.5)


def check(model, request=REQUEST, counts=(37,)):
    ranker = model.ranker(request)
    assert isinstance(ranker, Ranker)
    for count in counts:
        inputs = draw(count, request)
        arguments = {name: inputs[name] for name in names_of(model)}, *others(model)
        wanted = expected(model, *arguments)
        assert len(wanted) < 30 or "item" in request or wanted.std() > 1e-3
        assert_exact(natively(ranker, *arguments), wanted)
        with gatekern.use_backend("reference"):
            assert_exact(ranker(*arguments), wanted)


@on_each_cpu
@pytest.mark.parametrize("name", EVERY)
def test_every_kind_of_field_on_either_side(name):
    names = names_of(model := EVERY[name]())
    check(model, counts=(0, 1, 2, 7, 600))
    for request in ([n for n in names if n not in REQUEST], ["price"], [], names):
        check(model, request)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", MODELS)
def test_every_activation_with_and_without_batch_norm(name, activation):
    for batch_norm in (False, True):
        check(MODELS[name](activation=activation, batch_norm=batch_norm, dropout=0.3))


@pytest.mark.parametrize("squeeze", ["sum", "max"])
def test_another_senet(squeeze):
    model = FiBiNET(RICH, 4, [5])
    model.senet = gatekern.nn.SENet(len(RICH), 1, squeeze=squeeze, bias=True)
    check(prepared(model))


@on_each_cpu
@pytest.mark.parametrize("values", [1, 3, 30, 150, 5000])
@pytest.mark.parametrize("kind", [FiBiNET, FiBiNETPlus])
def test_items_that_repeat_or_never_do(kind, values):
    """The share of repeats chooses among the routes for FiBiNET's pairs."""
    model, vectors = prepared(kind(7, 8, [70])), torch.randn(values, 8)
    inputs = [vectors[torch.randint(values, (1 if i % 2 else 250,))] for i in range(7)]
    assert_exact(natively(model.ranker([1, 3, 5]), inputs), expected(model, inputs))


@on_each_cpu
@pytest.mark.parametrize("name", ["FiBiNET", "FiBiNET++", "POSO", "POSO-MMoE", "compact"])
def test_nan_reaches_the_logits_that_read_it(name):
    model = MODELS[name]()
    for request in (REQUEST, ["price"]):
        inputs = draw(40, request)
        inputs["price"][::7] = torch.nan
        wanted = expected(model, inputs, *others(model))
        assert wanted[0].isnan().all()
        assert_exact(natively(model.ranker(request), inputs, *others(model)), wanted)


def test_an_infinite_weight_meets_zeros_as_in_the_model():
    model, inputs = MODELS["POSO"](), draw(5)
    model.body.layers[1].weight.detach()[3] = torch.inf
    assert model.ranker(REQUEST)(inputs).isnan().all()


@on_each_cpu
@pytest.mark.parametrize("rule", [1, 2])
def test_unknown_ids_and_padding_are_read_as_the_model_reads_them(rule):
    fields = [
        Categorical("hashed", 11, unknown="hash"),
        Categorical("row", 5, unknown="row"),
        MultiValued("last", 5, padding_idx=-1, unknown="row"),
        MultiValued("none", 5, padding_idx=None, pooling="sum", unknown="hash"),
        Numeric("time", center=1.7e9, scale=50.0),
    ]
    model = prepared(POSO(fields, 4, ["row"], [130]))
    layout = model.embedding.layout
    layout.take([entry | {"rule": rule} for entry in layout.description])
    inputs = {
        "hashed": torch.tensor([-(2**63), 2**63 - 1, -1, 1 - 2**31, 3, 11, 2**40]),
        "row": torch.arange(-1, 6, dtype=torch.int32),
        "last": torch.randint(-2, 7, (3, 7)).t(),
        "none": torch.randint(-2, 7, (1, 2)),
        "time": 1.7e9 + torch.arange(7.0, dtype=torch.float64),
    }
    ranker = model.ranker([])
    assert_exact(natively(ranker, inputs), expected(model, inputs))
    inputs["last"] = inputs["last"][:, :0]
    assert_exact(natively(ranker, inputs), expected(model, inputs))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"user": torch.arange(5)}, ValueError, "request field 'user'.*one row"),
        ({"user": [1]}, TypeError, "'user'"),
        ({"user": None}, ValueError, "missing: user"),
        ({"item": torch.arange(4)}, ValueError, "'item'|'price'"),
        ({"item": torch.ones(5)}, TypeError, "'item'"),
        ({"item": torch.ones(5, 1).long()}, ValueError, "'item'"),
        ({"item": torch.arange(5) + 3}, IndexError, "'item'"),
        ({"item": torch.arange(5) - 1}, IndexError, "'item'"),
        ({"item": torch.arange(5, device="meta")}, (ValueError, RuntimeError), "'item'"),
    ],
)
def test_bad_inputs_are_named(name, change, error, message):
    model = MODELS[name]()
    inputs = {key: t for key, t in (draw(5) | change).items() if t is not None}
    with pytest.raises(error, match=message):
        model.ranker(REQUEST)(inputs, *others(model))


def test_each_scenario_has_its_tower_and_bad_ones_are_refused():
    model, inputs = multifs(), draw(9)
    for each in (model, model.compact()):
        ranker = each.ranker(REQUEST)
        for scenario in torch.arange(3).split(1):
            assert_exact(natively(ranker, inputs, scenario), expected(model, inputs, scenario))
        with pytest.raises(IndexError, match="scenario"):
            ranker(inputs, torch.tensor([3]))
        with pytest.raises(ValueError, match=r"scenario.*\[1\]"):
            ranker(inputs, torch.zeros(9).long())
        with pytest.raises(TypeError, match="scenario must be given"):
            ranker(inputs)
    one = model.compact(1).ranker(REQUEST)
    assert_exact(natively(one, inputs), expected(model, inputs, SCENARIO))
    with pytest.raises(IndexError, match="only scenario 1"):
        one(inputs, torch.tensor([0]))


@pytest.mark.parametrize("name", [*MODELS, "compact, int8"])
def test_it_saves_loads_and_copies_without_what_it_packed(name):
    model = EVERY[name]()
    ranker, arguments = model.ranker(REQUEST), (draw(9), *others(model))
    ranker.save(file := io.BytesIO())
    loaded = load(io.BytesIO(file.getvalue()))
    assert loaded._packed.engines  # before its first request
    pickled = pickle.dumps(ranker)
    assert b"Engine" not in pickled
    for each in (loaded, copy.deepcopy(ranker), pickle.loads(pickled)):
        assert torch.equal(natively(each, *arguments), ranker(*arguments))
    with pytest.raises(RuntimeError, match="request_fields"):
        model.ranker(["item"]).load_state_dict(ranker.state_dict())


def test_a_tower_of_ones_own_runs_in_plain_ops_and_is_saved():
    model, inputs = prepared(MultiFS(GATED, 4, 2, own_tower)), draw(9)
    model.ranker(REQUEST).save(file := io.BytesIO())
    ranker = load(io.BytesIO(file.getvalue()), tower=own_tower)
    assert_exact(ranker(inputs, SCENARIO), expected(model, inputs, SCENARIO))


EDITS = {
    "in place": lambda m: m.body.layers[1].weight.detach().mul_(2),
    "through .data": lambda m: m.body.layers[1].weight.data.mul_(2),
    "new data": lambda m: setattr(m.heads[0].weight, "data", -m.heads[0].weight.detach()),
    "new parameter": lambda m: setattr(m.heads[0], "weight", nn.Parameter(-m.heads[0].weight)),
    "new layer": lambda m: m.body.unfused.extend([nn.Softplus(), nn.Tanh()]),
    "setting": lambda m: setattr(m.body.gates[0], "scale", 1.0),
    "hook": lambda m: m.body.layers[0].register_forward_hook(lambda _, __, out: out.flip(0)),
    "hook on the embedding": lambda m: m.embedding.register_forward_hook(
        lambda _, __, out: out.cumsum(0)
    ),
    "hook on the model": lambda m: m.register_forward_hook(lambda _, __, out: out + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_before_and_after_the_ranker_is_made(edit):
    model, inputs = MODELS["POSO"](), draw(9)
    before = (ranker := model.ranker(REQUEST))(inputs)
    for each in (model, ranker.model):
        EDITS[edit](each)
    for each in (ranker, model.ranker(REQUEST)):
        assert_exact(got := each(inputs), expected(model, inputs))
        assert not torch.allclose(got, before)
        assert not got.requires_grad


@pytest.mark.parametrize("inference", [False, True])
def test_loading_and_moving_pack_again(inference):
    with torch.inference_mode(inference):
        first, second = (MODELS["compact"]().ranker(REQUEST) for _ in range(2))
        arguments = draw(9), SCENARIO
        wanted = first(*arguments)
        assert_close(natively(first.share_memory(), *arguments), wanted)
        assert first.double()(*arguments).dtype == torch.float64
        assert_close(natively(first.float(), *arguments), wanted)
        first, second = (MODELS["POSO"]().ranker(REQUEST) for _ in range(2))
        first.load_state_dict(second.state_dict())
        assert torch.equal(natively(first, arguments[0]), second(arguments[0]))


@pytest.mark.parametrize("name", MODELS)
def test_each_whole_weight_that_is_written_through_data_takes_effect(name):
    model = MODELS[name]()
    ranker, arguments = model.ranker(REQUEST), (draw(9), *others(model))
    for weight in ranker.parameters():
        weight.data.add_(0.01)
        assert torch.equal(natively(ranker, *arguments), copy.deepcopy(ranker)(*arguments))


@pytest.mark.parametrize("way", ["made", "loaded", "copied", "cast"])
def test_a_write_to_one_weight_takes_effect_under_inference_mode(way):
    model, inputs = MODELS["POSO"](), draw(9)
    (outside := model.ranker(REQUEST)).save(file := io.BytesIO())
    with torch.inference_mode():
        ranker = {
            "made": lambda: model.ranker(REQUEST),
            "loaded": lambda: load(io.BytesIO(file.getvalue())),
            "copied": lambda: copy.deepcopy(outside),
            "cast": lambda: outside.double().float(),
        }[way]()
        before = natively(ranker, inputs)
        for each in (model, ranker.model):
            each.body.layers[1].bias[0] += 100
        assert_exact(after := natively(ranker, inputs), expected(model, inputs))
    assert not torch.allclose(after, before)


def test_saving_and_loading_do_not_import_the_compiler(tmp_path):
    """That import takes seconds, which a server would spend before its first request."""
    kinds = [FiBiNET(RICH, 4, [5], kind=kind) for kind in ("all", "each")]
    for i, model in enumerate([*kinds, FiBiNET(RICH, 4, []), *(m() for m in MODELS.values())]):
        model.ranker(REQUEST).save(tmp_path / str(i))
    script = (
        "import io, sys; from gatekern.models import load\n"
        "for path in sys.argv[1:]: load(path).save(io.BytesIO())\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert output_of(python("-c", script, *tmp_path.iterdir())).strip() == "False"


def test_a_global_hook_sees_the_layers():
    ranker, seen = MODELS["POSO"]().ranker(REQUEST), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        ranker(draw(3))
    assert nn.Linear in seen


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("name", ["FiBiNET", "FiBiNET++"])
def test_many_threads_call_one_ranker_which_splits_large_requests(name):
    model = MODELS[name]()
    ranker, requests = model.ranker(REQUEST), [draw(count) for count in range(1, 400, 25)]
    alone = [natively(ranker, inputs) for inputs in requests]
    assert_exact(alone[-1], expected(model, requests[-1]))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(ranker, requests * 3)), alone * 3)


@on_each_cpu
@pytest.mark.parametrize("kind", ["FiBiNET", "POSO", "MultiFS", "compact"])
def test_buckets_with_values_padded_ids_and_a_history_that_shares_them(kind):
    fields = [
        Categorical("count", 6, values=[1, 2, 7], edges=[1.5, 5.0], unknown="row"),
        Categorical("item", 3, values=["a", "b", "c"], unknown="row"),
        MultiValued("history", 3, shares="item", unknown="row"),
        Categorical("padded", 4, padding_idx=2),
    ]
    if kind in ("FiBiNET", "POSO"):
        model = prepared(POSO(fields, 4, ["count"], WIDE) if kind == "POSO" else FiBiNET(fields, 4))
    else:
        (model := prepared(MultiFS(fields, 4, 2, hidden_dims=WIDE))).select(keep=0.8)
        model = model.compact() if kind == "compact" else model
    raw = {"count": [1, 2, 7, 0, 3, 9, None, 2], "item": "a", "padded": [0, 1, 2, 3] * 2}
    inputs = model.encode(raw | {"history": [["a", "b"], ["a"], [], ["z", "c"]] * 2})
    assert (inputs["history"] < -1).any()  # "a" has the id that pads the lists
    got = natively(model.ranker(["item"]), inputs, *others(model))
    assert_exact(got, expected(model, inputs, *others(model)))


@on_each_cpu
@pytest.mark.parametrize("spread", [0.02, 1.0], ids=["items fire alike", "they do not"])
@pytest.mark.parametrize("kind", ["POSO", "POSO-MMoE", "MultiFS"])
def test_the_layer_after_a_wide_one(kind, spread):
    """Where items fire alike, the engine takes the majority's units through it as one matrix."""
    options = {"hidden_dims": [530, 130], "batch_norm": True}
    if kind == "MultiFS":
        model = MultiFS(GATED, 4, 2, **options)
    else:
        model = POSO(GATED, 4, ["user"], num_tasks=1 + ("MMoE" in kind), **options)
    prepared(model).set_rows("item", spread * model.rows("item"))
    ranker = model.ranker(["user"])
    steps = ranker._engines()[1 if others(model) else None].steps
    assert "MultiplyRectified" in [type(step).__name__ for step in steps]
    for count in (5, 300, 20):
        inputs = draw(count, ["user"])
        inputs["price"] *= spread
        inputs["price"][-1] = torch.nan
        assert_exact(
            natively(ranker, inputs, *others(model)), expected(model, inputs, *others(model))
        )


def test_too_many_ready_embeddings_are_refused():
    with pytest.raises(ValueError, match=r"\[B, 3, 4\]"):
        FiBiNETPlus(3, 4, [5]).ranker([0])([torch.randn(1, 4)] * 4)


def test_a_tower_that_keeps_state_is_not_packed_again_for_each_request():
    class Tower(nn.Linear):
        def forward(self, x):
            self.last = x.numpy()
            return super().forward(x.flatten(1))

    ranker = MultiFS(GATED, 4, 2, lambda fields, width: Tower(fields * width, 1)).ranker(REQUEST)
    packed = ranker._packed
    for _ in range(3):
        ranker(draw(5), SCENARIO)
    assert ranker._packed is packed


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize(
    ("name", "way"),
    [
        *product(["FiBiNET++", "POSO", "POSO-MMoE", "compact"], ["jit", "fx"]),
        *product(["POSO", "compact"], ["compile"]),
    ],
)
def test_a_tracer_records_plain_ops(name, way):
    model = MODELS[name]()
    ranker, rest = model.ranker(REQUEST), others(model)
    if way == "compile":
        graph = torch.compile(ranker, backend="eager", fullgraph=not rest)
    elif way == "jit":
        graph = torch.jit.trace(ranker, (draw(5), *rest), check_trace=False)
    else:
        graph = torch.fx.symbolic_trace(ranker)
    inputs = draw(9)
    assert_exact(graph(inputs, *rest), expected(model, inputs, *rest))


@on_gpu_backends
@pytest.mark.parametrize("name", ["FiBiNET++", "POSO", "POSO-MMoE", "MultiFS", "compact"])
def test_on_the_gpu_backends(name, fused_device):
    with gatekern.use_backend("reference"):
        model, inputs = MODELS[name](), draw(9)
        ranker, wanted = model.ranker(REQUEST), expected(model, inputs, *others(model))
    given = {key: t.to(fused_device) for key, t in inputs.items()}
    got = ranker.to(fused_device)(given, *(t.to(fused_device) for t in others(model)))
    assert_close(got.cpu(), wanted.float(), rtol=1e-4, atol=1e-4)


@on_each_cpu
@pytest.mark.parametrize("kind", ["all", "interaction"])
def test_pairs_of_small_request_fields_are_precomputed_within_a_budget(kind):
    sizes = dict(zip("abcdefg", (2, 3, 50, 4, 2, 9, 3), strict=True))
    fields = [Categorical(name, size, unknown="row") for name, size in sizes.items()]
    model = prepared(FiBiNET(fields, 5, [150], kind=kind))
    ranker = model.ranker(list("abdefg"))
    (step,) = [s for s in ranker._engines()[None].steps if type(s).__name__ == "AddTabledPairs"]
    assert 5 < len(step.pairs) < 15
    assert len(step.table) <= model.columns
    for count in (1, 9, 100, 200):
        inputs = {k: torch.randint(n + 1, (count if k == "c" else 1,)) for k, n in sizes.items()}
        assert_exact(natively(ranker, inputs), expected(model, inputs))
