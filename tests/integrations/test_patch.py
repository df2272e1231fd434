"""gatekern.patch on the real FuxiCTR, DeepCTR-Torch and Torch-RecHub."""

import copy
import io
import pickle
import re

import kuairand
import onnxruntime
import peers
import pytest
import torch
import torch.nn.functional as F
from click_logs import generate
from peer_models import BUILD, libraries, small
from support import REAL, ROOT, assert_identical
from torch import nn
from torch.testing import assert_close
from torch_rechub.basic.layers import BiLinearInteractionLayer, SENETLayer
from torch_rechub.trainers import CTRTrainer

import gatekern


def fused_ops(result):
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return sorted(n.name() for n in seen if n.name().startswith(("SqueezeExcite", "Bilinear")))


ALL_FUSED = ["BilinearLinearBackward"] * 2 + ["SqueezeExciteBackward"]
LAYERS_FUSED = ["BilinearInteractionBackward"] * 2 + ["SqueezeExciteBackward"]


@pytest.mark.parametrize("page", ["README.md", "docs/your-model.md"])
def test_a_pages_example_prints_what_it_says(page, capsys):
    code = re.search(r"```py\n(.*?)```", (ROOT / page).read_text(), re.S)[1]
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (changed .*)", code, re.M)


@libraries
@pytest.mark.parametrize("kind", ["all", "each", "interaction"])
def test_results_and_gradients_stay_the_same(library, kind):
    model, ids = small(library, kind)
    plain, random_state = copy.deepcopy(model), torch.get_rng_state()
    report = gatekern.patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert set(report.changed.values()) == {
        "bilinear_linear",
        "squeeze_excite",
        "bilinear_interaction",
    }
    assert report.skipped == {}
    got, expected = peers.predict(model, ids), peers.predict(plain, ids)
    assert (fused_ops(got), fused_ops(expected)) == (ALL_FUSED, [])
    assert_close(got, expected)
    (got.square().sum() + expected.square().sum()).backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)), rtol=1e-4, atol=1e-5)


@libraries
def test_everything_around_the_layers_stays_valid(library):
    model, ids = small(library)
    before = list(model.named_parameters()), copy.deepcopy(model.state_dict()), repr(model)
    classes, calls = [type(module) for module in model.modules()], []
    changed = gatekern.patch(model).changed
    assert gatekern.patch(model).changed == {}
    assert (list(model.named_parameters()), repr(model)) == (before[0], before[2])
    assert_identical(model.state_dict(), before[1])

    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        result = peers.predict(clone, ids)
        assert fused_ops(result) == ALL_FUSED
        result.sum().backward()
        assert all(p.grad is None for p in model.parameters())
        assert gatekern.unpatch(clone).changed == changed
        assert [type(module) for module in clone.modules()] == classes
        assert b"gatekern" not in pickle.dumps(clone)

    for name in changed:
        model.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    assert fused_ops(peers.predict(model, ids)) == LAYERS_FUSED
    assert len(calls) == 3 + 1


@libraries
def test_a_patched_model_compiles_and_takes_autocast(library):
    torch.compiler.reset()
    model, ids = small(library)
    expected = peers.predict(model, ids)
    for name in gatekern.patch(model).changed:
        module = model.get_submodule(name)  # FuxiCTR's models have a compile of their own
        nn.Module.compile(module, fullgraph=bool(name), backend="aot_eager")
    assert_close(peers.predict(model, ids), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert (peers.predict(model, ids) - expected).abs().max() < 0.1


def test_sigmoid_gates_a_keyword_and_a_replica():
    layer, x = peers.fuxi.SqueezeExcitation(6, 2, "Sigmoid"), torch.randn(3, 6, 4)
    expected = layer(x)
    assert str(gatekern.patch(layer)) == "changed the model: squeeze_excite"
    assert_close(layer(feature_emb=x), expected)
    replica = layer._replicate_for_data_parallel()
    replica.excitation = peers.fuxi.SqueezeExcitation(6, 2, "Sigmoid").excitation
    assert_close(replica(x), x * replica.excitation(x.mean(2)).unsqueeze(2))


def test_variants_are_left_alone_and_reported(monkeypatch):
    class Subclass(SENETLayer):
        pass

    lookalike = type("SENETLayer", (nn.Identity,), {})
    model = nn.ModuleDict(
        {name: SENETLayer(6) for name in ("tanh", "hooked", "own_forward", "normed")}
        | {"subclass": Subclass(6), "lookalike": lookalike(), "ours": gatekern.nn.SENet(6)}
        | {"biased": BiLinearInteractionLayer(4, 6), "rewritten": BiLinearInteractionLayer(4, 6)}
        | {"some_pairs": peers.fuxi.BilinearInteractionV2(6, 4, "field_all")}
    )
    model.tanh.mlp[3] = nn.Tanh()
    model.hooked.mlp[3].register_forward_hook(lambda *_: None)
    model.own_forward.forward = lambda x: x
    nn.utils.parametrizations.weight_norm(model.normed.mlp[0])
    model.biased.bilinear_layer[2] = nn.Linear(4, 4)
    model.some_pairs.triu_index[0, 0] = 3
    forward = BiLinearInteractionLayer.forward
    monkeypatch.setattr(BiLinearInteractionLayer, "forward", lambda s, x: forward(s, x).relu())
    reasons = {
        "tanh": "Tanh in place of",
        "hooked": "has a hook",
        "own_forward": "forward of its own",
        "normed": "ParametrizedLinear",
        "subclass": "Subclass is not a class",
        "lookalike": "SENETLayer is not a class",
        "biased": "bias",
        "rewritten": "another formula",
        "some_pairs": "triu_index",
    }
    report = gatekern.patch(model)
    assert (report.changed, list(report.skipped)) == ({}, list(reasons))
    assert [name for name, part in reasons.items() if part not in report.skipped[name]] == []


def test_a_later_inner_hook_and_other_sizes_take_the_librarys_own_path():
    layer, x = BiLinearInteractionLayer(4, 6, "field_each"), torch.randn(3, 6, 4)
    fewer = layer(x[:, :4])
    gatekern.patch(layer)
    assert torch.equal(layer(x[:, :4]), fewer)
    with layer.bilinear_layer[0].register_forward_hook(lambda _, __, out: 0 * out):
        assert (layer(x)[:, :5] == 0).all()
    assert fused_ops(layer(x))


def through_onnx(layer, x):
    axes, file = {"x": {0: "B"}}, io.BytesIO()
    torch.onnx.export(layer, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


ROUTES = {
    "fx": lambda layer, _: torch.fx.symbolic_trace(layer),
    "fx inside": lambda layer, _: torch.fx.symbolic_trace(nn.Sequential(layer)),
    "jit.script": lambda layer, _: torch.jit.script(layer),
    "jit.trace": torch.jit.trace,
    "legacy ONNX": through_onnx,
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "quantised": lambda layer, _: torch.ao.quantization.quantize_dynamic(layer),
}


@libraries
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["all", "each", "interaction"])
def test_patch_takes_no_route_away(library, kind):
    model, _ = small(library, kind)
    plain, (example, x), worked = copy.deepcopy(model), torch.randn(2, 3, 6, 4), set()
    for name in gatekern.patch(model).changed:
        for route, convert in ROUTES.items():
            try:
                expected = convert(plain.get_submodule(name), example)(x)
            except Exception:
                continue
            assert_close(convert(model.get_submodule(name), example)(x), expected)
            worked.add(route)
    assert worked >= {"jit.trace", "legacy ONNX", "export", "quantised"}


def test_a_global_hook_sees_a_patched_layers_linears():
    layer, seen = BiLinearInteractionLayer(4, 3), []
    gatekern.patch(layer)
    with nn.modules.module.register_module_forward_hook(lambda part, *_: seen.append(part)):
        layer(torch.randn(2, 3, 4))
    assert seen == [*layer.bilinear_layer, layer]


@pytest.mark.parametrize("library", ["deepctr-torch", "torch-rechub"])
@pytest.mark.parametrize("kind", ["each", "interaction"])
def test_the_copies_do_not_grow_with_the_fields(library, kind):
    def kernels(fields):
        model = BUILD[library]([7] * fields, 4, [8], kind)
        (name,) = (n for n, op in gatekern.patch(model).changed.items() if "interaction" in op)
        x, grad = torch.randn(3, fields, 4), torch.randn(3, fields * (fields - 1) // 2, 4)
        with torch.profiler.profile() as profile:
            model.get_submodule(name)(x).backward(grad)
        views = "view", "narrow", "slice", "as_strided", "detach", "transpose", "mT", "empty"
        names = [event.name for event in profile.events() if event.name.startswith("aten::")]
        return [name for name in names if not any(view in name for view in views)]

    few, many = kernels(4), kernels(39)
    assert few == many
    assert many.count("aten::cat") + many.count("aten::copy_") <= 3


def train_deepctr(model, ids, labels, _):
    model.fit(list(ids.numpy().T), labels.numpy(), batch_size=256, verbose=0, shuffle=False)


def train_rechub(trainer, ids, labels, _):
    trainer.fit(
        [(peers.by_name(i), y) for i, y in zip(ids.split(256), labels.split(256), strict=True)]
    )


def train_fuxi(model, ids, labels, folder):
    model.checkpoint = str(folder / "model")
    batches = [
        peers.by_name(i) | {"label": y}
        for i, y in zip(ids.split(256), labels.split(256), strict=True)
    ]
    model.fit(batches, validation_data=batches[:2])


@pytest.fixture(scope="module", params=["real" if REAL.is_dir() else "generated"])
def clicks(request, tmp_path_factory):
    data = kuairand.load(
        REAL if request.param == "real" else generate(tmp_path_factory.mktemp("logs"), 16_000)
    )
    rows = data.train[: 30 * 256]
    ids = torch.stack([rows.inputs[field.name] for field in data.fields], 1)
    return [field.num_values + 1 for field in data.fields], ids, rows.click


@pytest.mark.parametrize("library", peers.BUILD)
def test_their_own_trainers_see_the_same_losses(library, clicks, tmp_path, monkeypatch):
    sizes, ids, labels = clicks
    losses, criterion = [], F.binary_cross_entropy

    def watched(*args, **kwargs):
        losses.append((loss := criterion(*args, **kwargs)).item())
        return loss

    monkeypatch.setattr(F, "binary_cross_entropy", watched)
    for patched in (False, True):
        torch.manual_seed(0)
        trainer = model = BUILD[library](sizes, 8, [32], "interaction")
        if library == "deepctr-torch":
            model.compile("adam", "binary_crossentropy")
        elif library == "torch-rechub":
            trainer = CTRTrainer(model, n_epoch=1, model_path=tmp_path)
        if patched:  # after the optimizer has taken the parameters
            assert gatekern.patch(model).changed
        train = {"deepctr-torch": train_deepctr, "torch-rechub": train_rechub}
        train.get(library, train_fuxi)(trainer, ids, labels, tmp_path)
    plain, fused = losses[:30], losses[30:]
    assert fused == pytest.approx(plain, rel=1e-3)
    assert sum(plain[-5:]) < sum(plain[:5])
