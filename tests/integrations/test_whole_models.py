"""Other libraries' whole FiBiNETs, patched and converted."""

import copy
import doctest
import io

import peers
import pytest
import torch
from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat
from deepctr_torch.layers import DNN
from deepctr_torch.models import FiBiNET as DeepCTR
from peer_models import libraries, small
from routes import launched
from stacks import fused_linears
from stored import write
from support import ROOT
from torch.testing import assert_close
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import FiBiNet as RecHub

import gatekern
from gatekern.models.multifs import towers
from gatekern.ops.dense_layer import routes

pytestmark = pytest.mark.filterwarnings("ignore:gatekern. the converted model")
kinds = pytest.mark.parametrize("kind", ["all", "each", "interaction"])


def randomised(model):
    for name, t in model.state_dict().items():
        if t.is_floating_point():
            t.uniform_(0.5, 2) if name.endswith("running_var") else t.normal_(std=0.4)
    return model


def assert_same_step(patched, plain, run):
    got, expected = run(patched), run(plain)
    assert_close(got, expected, rtol=1e-4, atol=1e-5)
    (got.square().mean() + expected.square().mean()).backward()
    assert_close(
        *([p.grad for p in m.parameters()] for m in (patched, plain)), rtol=1e-3, atol=1e-5
    )
    assert_close(patched.state_dict(), plain.state_dict())


@libraries
@kinds
def test_a_patched_model_multiplies_each_distinct_pair_once(library, kind, monkeypatch):
    monkeypatch.setattr(routes, "SMALLEST", 1 << 12)
    model = randomised(peers.BUILD.get(library, peers.FuxiFiBiNET)([3] * 5, 8, [64, 8], kind))
    plain, ids = copy.deepcopy(model), torch.randint(3, (600, 5))
    assert gatekern.patch(model).changed[""] == "bilinear_linear"
    assert (isinstance(model, type(plain)), type(model).__name__) == (True, type(plain).__name__)
    with launched() as kernels:
        assert_same_step(model, plain, lambda m: peers.predict(m, ids))
    assert kernels.count("DistinctPairsBackward") == 2


def deepctr_with_everything(dense=True, **options):
    columns = [SparseFeat("a", 5, 4), VarLenSparseFeat(SparseFeat("b", 6, 4), 3, **options)]
    columns += [SparseFeat("c", 4, 4), *[DenseFeat("d", 2)] * dense]
    inputs = torch.cat([torch.randint(4, (300, 5)), torch.randn(300, 2 * dense)], 1)
    return randomised(DeepCTR(columns[:2], columns, dnn_hidden_units=[64])), inputs


def test_dense_and_pooled_features(monkeypatch):
    monkeypatch.setattr(routes, "SMALLEST", 1 << 12)
    model, inputs = deepctr_with_everything()
    plain = copy.deepcopy(model)
    assert "" in gatekern.patch(model).changed
    assert_same_step(model, plain, lambda m: m(inputs))


def test_a_model_with_another_forward_keeps_it():
    class Variant(peers.FuxiFiBiNET):
        def forward(self, inputs):
            return {"y_pred": super().forward(inputs)["y_pred"] ** (1 + self.training)}

    model = Variant([7] * 6, 4, [8], "all")
    assert "another formula" in gatekern.patch(model).skipped[""]
    with pytest.raises(ValueError, match="another formula"):
        gatekern.convert(model)


@libraries
def test_a_later_hook_on_the_first_layer_takes_effect(library):
    model, ids = small(library)
    plain = copy.deepcopy(model)
    gatekern.patch(model)
    for each in (model, plain):
        first = next(m for m in each.modules() if getattr(m, "in_features", 0) == 120)
        first.register_forward_pre_hook(lambda _, x: (x[0].abs(),))
    assert_close(peers.predict(model, ids), peers.predict(plain, ids))


def assert_converted(model, ids, **options):
    ours = gatekern.convert(model, **options)
    for training in (False, True):
        expected = peers.predict(model.train(training), ids)
        assert_close(ours.train(training)(peers.by_name(ids)).sigmoid(), expected)
    return ours


@libraries
@kinds
@pytest.mark.parametrize("patched", [False, True])
def test_a_converted_model_predicts_the_same(library, kind, patched):
    model, ids = small(library, kind)
    randomised(model)
    if patched:
        gatekern.patch(model)
    ours = assert_converted(model, ids, sparse=True).eval()
    ours.save(file := io.BytesIO())
    ranker = gatekern.models.load(io.BytesIO(file.getvalue())).ranker([])
    assert_close(ranker(peers.by_name(ids)).sigmoid(), peers.predict(model.eval(), ids))
    assert not {*ours.parameters()} & {*model.parameters()}


def rechub(**mlp):
    features = [SparseFeature(name, 7, 4) for name in peers.names(3)]
    return randomised(RecHub(features, mlp, reduction_ratio=1.5))


@pytest.mark.parametrize(
    "mlp", [{}, *({"dims": [5, 4], "activation": a} for a in ("prelu", "leakyrelu", "sigmoid"))]
)
def test_other_stacks_convert(mlp):
    assert_converted(rechub(**mlp), torch.randint(7, (9, 3)))


def test_pooled_fields_and_a_partial_linear_term_convert():
    model, inputs = deepctr_with_everything(dense=False)
    columns = {"a": inputs[:, 0], "b": inputs[:, 1:4], "c": inputs[:, 4]}
    logits = gatekern.convert(model)({name: t.long() for name, t in columns.items()})
    assert_close(logits.sigmoid(), model(inputs).flatten())


def test_fuxictrs_numeric_and_shared_fields():
    specs = {"f1": {"type": "numeric"}, "f2": {"share_embedding": "f0"}}
    model = randomised(peers.FuxiFiBiNET([5] * 3, 4, [6], "all", specs=specs))
    plain, ids = copy.deepcopy(model), torch.randint(5, (9, 3))
    logits = gatekern.convert(model)(peers.by_name(ids) | {"f1": ids[:, 1].float()})
    assert_close(logits.sigmoid(), peers.predict(model, ids))
    assert "" in gatekern.patch(model).changed
    assert_same_step(model, plain, lambda m: peers.predict(m, ids))


def hooked():
    (model := rechub(dims=[4])).mlp.mlp[2].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rechub(dims=[4], activation="dice"), "holds a Dice"),
        (lambda: deepctr_with_everything()[0], "'d' is a DenseFeat"),
        (lambda: deepctr_with_everything(False, combiner="max")[0], "'b'.*maximum"),
        (hooked, "mlp.mlp.2 has a hook"),
    ],
)
def test_what_cannot_be_converted_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        gatekern.convert(build())


def test_rechubs_unused_dense_features_are_left_out():
    features = [*(SparseFeature(name, 7, 4) for name in "ab"), DenseFeature("c")]
    ours = gatekern.convert(RecHub(features, {"dims": [4]}))
    assert [field.name for field in ours.embedding.layout.fields] == ["a", "b"]


def trained(model, run):
    """Four steps, with the same dropout in any model."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(4):
        torch.manual_seed(step)
        optimizer.zero_grad()
        run(model).square().mean().backward()
        optimizer.step()
    return run(model.eval())


def uneven_layers(model):
    layers = model.mlp.mlp
    layers[1].eps, layers[1].momentum, layers[5].momentum = 0.5, 0.7, None
    layers[3].p, layers[7].p = 0.5, 0.25


def padded(model):
    (table := model.embedding.embed_dict["f1"]).padding_idx = 2
    table.weight.data[2] = 0


SETTINGS = {
    "none": lambda model: None,
    "frozen tables": lambda model: model.embedding.requires_grad_(False),
    "frozen pairs": lambda model: model.bilinear_interaction.requires_grad_(False),
    "frozen SENet": lambda model: model.senet_layer.requires_grad_(False),
    "frozen layers": lambda model: model.mlp.mlp[:6].requires_grad_(False),
    "a norm in eval mode": lambda model: model.mlp.mlp[5].eval(),
    "uneven layers": uneven_layers,
    "padding": padded,
}


@pytest.mark.parametrize("change", SETTINGS.values(), ids=SETTINGS)
def test_a_converted_model_trains_as_its_source_does(change):
    """Torch-RecHub has no linear term, and its LeakyReLU's slope is a constant."""
    change(model := rechub(dims=[5, 4], activation="leakyrelu"))
    ids = torch.randint(7, (32, 3))
    with torch.inference_mode():
        ours = gatekern.convert(model)
    got = trained(ours, lambda m: m(ids).sigmoid())
    assert_close(got, trained(model, lambda m: peers.predict(m, ids)), rtol=1e-4, atol=1e-5)


def test_converted_settings_survive_a_file():
    uneven_layers(model := rechub(dims=[5, 4], activation="leakyrelu"))
    model.mlp.mlp[1].eps, ids = 1e-5, torch.randint(7, (32, 3))
    model.embedding.requires_grad_(False)
    gatekern.convert(model).save(file := io.BytesIO())
    loaded = gatekern.models.load(io.BytesIO(file.getvalue())).train()
    got = trained(loaded, lambda m: m(ids).sigmoid())
    assert_close(got, trained(model, lambda m: peers.predict(m, ids)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, table: table.requires_grad_(False), r"tables, only some are frozen \(f1\)"),
        (lambda m, _: m.bilinear_interaction.bilinear_layer[1].requires_grad_(False), "layer.1"),
        (lambda m, table: setattr(table, "padding_idx", 2), "padding_idx of 'f1' is not zero"),
        (lambda m, table: setattr(table, "max_norm", 1.0), "'f1' has max_norm"),
        (lambda m, table: setattr(table, "scale_grad_by_freq", True), "'f1' has scale_grad_by"),
        (lambda m, _: m.mlp.mlp.insert(1, m.mlp.mlp.pop(3)), "BatchNorm1d after a Dropout"),
    ],
)
def test_a_setting_that_ours_lacks_is_refused_by_name(change, message):
    change(model := rechub(dims=[4]), model.embedding.embed_dict["f1"])
    with pytest.raises(ValueError, match=message):
        gatekern.convert(model)


def test_fuxictrs_padding_rows_stay_zero_in_a_saved_model():
    specs = {name: {"padding_idx": 0} for name in peers.names(3)}
    model = peers.FuxiFiBiNET([5] * 3, 4, [6], "all", specs=specs)
    gatekern.convert(model).save(file := io.BytesIO())
    ours, ids = gatekern.models.load(io.BytesIO(file.getvalue())).train(), torch.randint(5, (32, 3))
    got = trained(ours, lambda m: m(ids).sigmoid())
    assert_close(got, trained(model, lambda m: peers.predict(m, ids)), rtol=1e-4, atol=1e-5)
    assert not ours.rows("f1", [0]).any()


def test_sparse_tables_stay_sparse():
    (model := rechub(dims=[4])).embedding.embed_dict["f0"].sparse = True
    assert gatekern.convert(model).embedding.sparse
    assert not gatekern.convert(model, sparse=False).embedding.sparse


def test_a_warning_names_what_the_librarys_trainer_would_have_done():
    (model := small("fuxictr")[0])._net_regularizer = 0.1
    with pytest.warns(UserWarning, match="penalty of net_regularizer"):
        gatekern.convert(model)
    with pytest.warns(UserWarning, match="PReLU's one slope"):
        gatekern.convert(rechub(dims=[4], activation="prelu"))
    with pytest.warns(UserWarning, match="l2_reg_embedding.*every field joins the linear term"):
        gatekern.convert(deepctr_with_everything(dense=False)[0])


@pytest.mark.parametrize(("library", "name"), peers.WITH_MLP)
def test_other_models_mlps_are_patched(library, name, monkeypatch):
    monkeypatch.setattr(routes, "SMALLEST", 1 << 12)
    model = peers.WITH_MLP[library, name]([3] * 6, 16, [96, 96])
    plain, ids = copy.deepcopy(model), torch.randint(3, (256, 6))
    stacks = 3 if name == "MMoE" else 1
    assert list(gatekern.patch(model).changed.values()) == ["dense_layer"] * stacks
    assert fused_linears(peers.predict(copy.deepcopy(model), ids)) == 2 * stacks
    assert_same_step(model, plain, lambda m: peers.predict(m, ids))
    assert len(gatekern.unpatch(model).changed) == stacks


def test_a_dnn_that_computes_something_else_is_left_alone(monkeypatch):
    monkeypatch.setattr(DNN, "forward", lambda self, x: self.linears[0](x))
    assert "another formula" in gatekern.patch(DNN(96, [96], init_std=1e-9)).skipped[""]


def test_the_example_in_converts_docstring_runs():
    text, names = gatekern.convert.__doc__.replace("+SKIP", "-SKIP"), globals().copy()
    example = doctest.DocTestParser().get_doctest(text, names, "convert", None, 0)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 7)


def test_a_pickled_tower_is_not_mistaken_for_a_patched_class_of_its_name():
    assert gatekern.patch(DNN(400, [400, 400], init_std=0.05)).changed
    with torch.serialization.safe_globals([write.doubled, (write.doubled, "write.doubled")]):
        model = gatekern.models.load(ROOT / "tests/stored/0765a3e/CompactMultiFS-edited.bin")
    assert {type(tower) for tower in model.towers} == {towers.DNN}
