"""`FiBiNET.ranker` gives the model's logits, from a copy of its own."""

import copy
import io
from itertools import combinations

import pytest
import torch
from edits import (
    Adapter,
    Tripled,
    adapted,
    given_a_forward,
    hooked,
    inner,
    parametrised,
    pruned_and_reloaded,
)
from model_cases import RICH, rich_columns
from rankers import REQUEST, assert_ranks, build, draw
from support import on_gpu_backends
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gatekern
from gatekern.models import Categorical, FiBiNET
from gatekern.ops import blas
from gatekern.ops.bilinear_interaction import KINDS

NAMES = [field.name for field in RICH]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hidden", [(7, 8), ()], ids=["deep", "shallow"])
def test_every_choice_of_request_fields(kind, hidden):
    model = build(5, hidden, 3, kind=kind, dtype=torch.float64)
    for request in (c for size in range(6) for c in combinations(range(5), size)):
        fields = [torch.randn(1 if i in request else 6, 3).double() for i in range(5)]
        assert_close(model.ranker(request[::-1])(fields), model(fields))


@pytest.mark.parametrize("count", [0, 1, 2, 70])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hidden", [(64, 8), ()], ids=["deep", "shallow"])
def test_every_kind_of_field_on_either_side(count, kind, hidden):
    model = build(hidden=hidden, width=8, kind=kind)
    for request in (REQUEST, [name for name in NAMES if name not in REQUEST], ["price"]):
        assert_ranks(model.ranker(request), model, count, request)


@pytest.mark.parametrize(
    "options",
    [
        {"share_bilinear": True},
        {"senet_activation": "relu", "reduction_ratio": 1},
        {"dropout": 0.5, "sparse": True},
        {"batch_norm": True, "activation": "prelu"},
        {"batch_norm": True, "activation": "gelu", "hidden": [5]},
    ],
    ids=str,
)
def test_options(options):
    model = build(**options)
    model(rich_columns(50))  # moves the running statistics
    ranker = model.ranker(REQUEST)
    assert model.training
    assert_ranks(ranker.train(), model)
    assert_ranks(ranker, model, 1)


def test_it_does_far_fewer_operations():
    model = FiBiNET([Categorical(f"f{i}", 3) for i in range(39)], 16, device="meta")
    ranker = model.ranker([f"f{i}" for i in range(39) if i % 3])
    ids = torch.zeros(2000, dtype=torch.int64, device="meta")
    batch = {f"f{i}": ids[:1] if i % 3 else ids for i in range(39)}
    counts = []
    for module in (model, ranker):
        with FlopCounterMode(display=False) as counter:
            module(batch)
        counts.append(counter.get_total_flops())
    assert counts[0] > 2.6 * counts[1]


def test_it_is_a_frozen_copy():
    model = build(batch_norm=True)
    before, ranker = copy.deepcopy(model), model.ranker(REQUEST)
    for t in model.state_dict().values():
        t.add_(t.is_floating_point())
    assert_ranks(ranker, before)
    assert all(p.requires_grad for p in model.parameters())
    batch = draw(5)[0]
    for name in ("title", "price"):
        batch[name].requires_grad_()
    assert not ranker(batch).requires_grad


def test_it_saves_and_loads():
    model, file = build(), io.BytesIO()
    torch.save(ranker := model.ranker(REQUEST), file)
    assert_ranks(torch.load(io.BytesIO(file.getvalue()), weights_only=False), model)
    torch.save(ranker.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    for device in ("cpu", "meta"):
        other = build(device=device).ranker(REQUEST)
        other.load_state_dict(state, assign=device == "meta")
        assert_ranks(other, model)
    with pytest.raises(RuntimeError, match=r"request_fields is .*item"):
        model.ranker(["user", "title", "item"]).load_state_dict(state, strict=False)


def test_an_averaged_copy_predicts_the_same():
    model = build(39, width=2)
    ranker = model.ranker(request := [i for i in range(39) if i % 3])
    averaged = AveragedModel(ranker, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(ranker)
    fields = [torch.randn(1 if i in request else 6, 2) for i in range(39)]
    assert_close(averaged(fields), ranker(fields))


@pytest.mark.parametrize("count", [64, 70, 1100])
def test_padding_for_onednn_changes_nothing(count, monkeypatch):
    monkeypatch.setattr(blas, "_PREFERS_ONEDNN", blas.HAS_ONEDNN)
    model = build(hidden=(64,), width=32)
    assert_ranks(model.ranker(REQUEST), model, count)


@on_gpu_backends
def test_on_the_gpu_backends(fused_device):
    model, (batch, repeated) = build().eval(), draw(9)
    got = model.ranker(REQUEST).to(fused_device)({k: t.to(fused_device) for k, t in batch.items()})
    with gatekern.use_backend("reference"):
        assert_close(got.cpu(), model(repeated), rtol=1e-4, atol=1e-4)


def test_other_dtypes_and_autocast():
    model, (batch, _) = build(hidden=(64,)), draw(70)
    ranker, expected = model.ranker(REQUEST), model(batch)
    with torch.autocast("cpu"):
        results = [ranker(batch)]
    results += [ranker.bfloat16()(batch), model.half().ranker(REQUEST)(batch)]
    assert [t.dtype for t in results[1:]] == [torch.bfloat16, torch.float16]
    for got in results:
        assert (got - expected).norm() < 0.05 * expected.norm()


def exported(ranker, batch, strict=False):
    shapes = {n: None if n in REQUEST else {0: torch.export.Dim.DYNAMIC} for n in batch}
    program = torch.export.export(ranker, (batch,), dynamic_shapes=(shapes,), strict=strict)
    assert not any("gatekern" in str(node.target) for node in program.graph.nodes)
    return program.module()


def compiled(ranker, _):
    return torch.compile(ranker, fullgraph=True, dynamic=True, backend="eager")


def traced(ranker, batch):
    return torch.jit.trace(ranker, (batch,), check_trace=False)


def symbolic(ranker, _):
    return torch.fx.symbolic_trace(ranker)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
@pytest.mark.parametrize("record", [exported, compiled, traced, symbolic])
def test_a_graph_takes_any_number_of_items(record):
    model = build(hidden=(64,), width=16)
    graph = record(model.ranker(REQUEST), draw(70)[0])
    for count in (3, 80) if record is compiled else (0, 1, 80):
        assert_ranks(graph, model, count)


@pytest.mark.parametrize(
    ("request_fields", "error", "message"),
    [
        ("user", TypeError, "must be a list"),
        (None, TypeError, "must be a list"),
        (["user", "usr"], ValueError, "'usr' is not one of the fields: title, city"),
        ([0], ValueError, "0 is not one of the fields"),
        (["user", "user"], ValueError, "'user' more than once"),
    ],
)
def test_bad_request_fields(request_fields, error, message):
    with pytest.raises(error, match=message):
        build().ranker(request_fields)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"user": torch.arange(5)}, ValueError, "request field 'user'.*one row"),
        ({"user": torch.arange(0)}, ValueError, "request field 'user'.*one row"),
        ({"user": torch.tensor(1)}, ValueError, "request field 'user'.*one row"),
        ({"user": [1]}, TypeError, "'user'"),
        ({"user": None}, ValueError, "missing: user"),
        ({"item": torch.arange(4)}, ValueError, "'item'"),
        ({"item": torch.arange(5) + 9}, IndexError, "'item'"),
    ],
)
def test_bad_inputs(change, error, message):
    batch = {name: t for name, t in (draw(5)[0] | change).items() if t is not None}
    with pytest.raises(error, match=message):
        build().ranker(REQUEST)(batch)


def test_bad_ready_embeddings():
    ranker, one, many = build(3).ranker([2]), torch.randn(1, 4), torch.randn(5, 4)
    with pytest.raises(TypeError, match="list of embeddings"):
        ranker(torch.randn(5, 3, 4))
    with pytest.raises(ValueError, match=r"request field 2.*one row"):
        ranker([one, many, many])
    with pytest.raises(ValueError, match=r"\[B, 3, 4\]"):
        ranker([one, many])


def with_a_linear(model):
    model.dense = nn.Linear(2 * model.columns, 7)
    return model


@pytest.mark.parametrize(
    "change", [adapted, pruned_and_reloaded, parametrised, hooked, given_a_forward]
)
def test_a_changed_linear_takes_effect_or_is_refused(change):
    for path in inner(with_a_linear(build())):
        model = with_a_linear(build())
        change(model, path, model.get_submodule(path))
        if path == "dense" and change not in (pruned_and_reloaded, parametrised):
            with pytest.raises(RuntimeError, match="work of dense"):
                model.ranker(REQUEST)
        else:
            assert_ranks(model.ranker(REQUEST), model)


def prune_and_move(module, name):
    prune.l1_unstructured(module, name, 0.5)
    getattr(module, f"{name}_orig").detach().mul_(2)  # the pruned tensor is now stale


def triple(module, name):
    parametrize.register_parametrization(module, name, Tripled())


@pytest.mark.parametrize("change", [prune_and_move, triple])
@pytest.mark.parametrize("path", ["bias", "dense.1", "bilinear.0", "embedding.weight"])
def test_a_pruned_or_parametrised_weight_takes_effect(change, path):
    model, (owner, _, name) = build(), path.rpartition(".")
    change(model.get_submodule(owner), name)
    keys = list(model.state_dict())
    assert_ranks(model.ranker(REQUEST), model)
    assert list(model.state_dict()) == keys


@pytest.mark.filterwarnings("ignore")
def test_quantised_layers_take_effect():
    model = torch.ao.quantization.quantize_dynamic(build().eval(), {"senet.reduce", "senet.expand"})
    assert inner(model.senet) == []
    assert_ranks(model.ranker(REQUEST), model)


@pytest.mark.parametrize("path", ["", "embedding", "senet", "bilinear", "dense"])
def test_a_hook_on_what_is_rearranged_is_refused(path):
    model = build()
    model.get_submodule(path).register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=f"work of {path or 'the model'}, which has a hook"):
        model.ranker(REQUEST)


def test_another_forward_is_refused():
    class Calibrated(FiBiNET):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    with pytest.raises(RuntimeError, match="Calibrated"):
        Calibrated(RICH, 4).ranker(REQUEST)
    model = with_a_linear(build())
    model.dense = Adapter(model.dense)
    with pytest.raises(RuntimeError, match="Adapter"):
        model.ranker(REQUEST)
