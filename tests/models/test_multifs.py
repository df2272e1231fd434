"""MultiFS against its equations, through its life cycle, and compacted."""

import copy
import statistics
from dataclasses import replace

import numpy as np
import planted_features
import pytest
import torch
import torch.nn.functional as F
from model_cases import (
    FIELDS,
    LOSS_WEIGHTS,
    multifs,
    multifs_batch,
    own_tower,
    scrambled,
    through_file,
    with_gates,
)
from support import ROOT, assert_identical, assert_same_function
from torch import nn
from torch.testing import assert_close

from gatekern.models import Categorical, MultiFS, load

SCENARIOS = {"mixed": [2, 0, 2, 1, 0], "one and none": [2, 2, 0, 2, 2], "single sample": [1]}


def pooled(table, inputs):
    """FIELDS, sample by sample and value by value."""
    samples = []
    for user, price, tags, seen in zip(*(inputs[field.name] for field in FIELDS), strict=True):
        tag_rows = [table[6 + tag] for tag in tags if tag != 0]
        seen_rows = [table[10 + video] for video in seen if video != 2]
        mean = sum(tag_rows, 0 * table[0]) / max(len(tag_rows), 1)
        total = sum(seen_rows, 0 * table[0])
        samples.append(torch.stack([table[user], price * table[5], mean, total]))
    return torch.stack(samples)


def plain_loss(model, inputs, scenario, labels):
    """Every scenario's masked table and tower on every sample."""
    table, count = model.embedding, len(model.towers)
    g = torch.sigmoid(table.temperature * table.gates)
    gates = (table.gates > 0).float() if table.hard else table.scale * g
    s, u = gates[:, :1], torch.relu(gates[:, :1] - table.threshold)
    q = u + ((u > 0).float() - u).detach()
    masks = torch.maximum(s, gates[:, 1:]) if table.hard else q * s + (1 - q) * gates[:, 1:]

    def logits(k, mask):
        return model.towers[k](pooled(mask * table.weight, inputs)).flatten()

    own = sum((scenario == k) * logits(k, masks[:, k, None]) for k in range(count))
    shared = sum(F.binary_cross_entropy_with_logits(logits(k, s), labels) for k in range(count))
    parts = [F.binary_cross_entropy_with_logits(own, labels), 0.3 * shared / count]
    products = sum((g[:, p] * g[:, r]).sum() for r in range(1, count + 1) for p in range(1, r))
    penalties = [0.01 * g[:, 0].sum() + 0.02 * g[:, 1:].sum(), 0.03 * products]
    parts += [torch.zeros(())] * 2 if table.hard else penalties
    return sum(parts), *parts, own


@pytest.mark.parametrize("selected", [False, True])
@pytest.mark.parametrize("scenarios", SCENARIOS)
@pytest.mark.parametrize("tower", ["dnn", "deepfm", "dcn"])
def test_the_loss_and_its_gradients(tower, scenarios, selected):
    model, batch = multifs(tower), multifs_batch(SCENARIOS[scenarios])
    model.anneal(0.25, 16)
    assert model.embedding.temperature == 2
    if selected:
        model.select()
    got, expected = model(*batch), plain_loss(model, *batch)
    assert_close(tuple(got), expected)
    assert_close(model(*batch[:2]), got.logits)
    learning = [p for p in model.parameters() if p.requires_grad]
    assert len(learning) == len(list(model.parameters())) - 2 * selected
    assert_close(*(torch.autograd.grad(t, learning) for t in (got.total, expected[0])))


def test_the_built_in_towers():
    x = torch.randn(6, 4, 3)
    flat = x.flatten(1)

    def mlp(tower):
        return tower.output(tower.hidden[0](flat).relu())

    fm = multifs("deepfm").towers[0]
    pairs = sum((x[:, i] * x[:, j]).sum(1, keepdim=True) for j in range(4) for i in range(j))
    assert_same_function(fm, fm(x), mlp(fm) + flat @ fm.linear.weight.T + pairs)
    dcn, crossed = multifs("dcn").towers[0], flat
    for layer, bias in zip(dcn.cross, dcn.cross_bias, strict=True):
        crossed = flat * (crossed @ layer.weight.T) + bias + crossed
    assert_close(dcn(x), mlp(dcn) + dcn.cross_output(crossed), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [1, 3, 7])
def test_towers_see_k_plus_one_batches_in_training_and_one_in_inference(count):
    model, seen = MultiFS(FIELDS, 3, count, own_tower), []
    for tower in model.towers:
        tower.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    inputs, scenario, labels = multifs_batch([0, 0, 0, 0, count - 1])
    model(inputs, scenario, labels).total.backward()
    assert (len(seen), sum(seen)) == (count, (count + 1) * 5)
    assert all(p.grad is not None for p in model.parameters())
    seen.clear()
    model.eval()(inputs, scenario)
    assert seen == scenario.bincount(minlength=count).tolist()


def test_parameter_groups():
    model = multifs()
    optimizer = torch.optim.AdamW(model.parameter_groups(0.1, gate_lr=0.5), weight_decay=0.2)
    assert {g["name"]: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups} == {
        "table": (0.1, 0.2),
        "towers": (0.1, 0.2),
        "gates": (0.5, 0),
        "threshold": (0.005, 0),
    }
    assert {p for g in optimizer.param_groups for p in g["params"]} == set(model.parameters())
    assert model.embedding.threshold.shape == (1,)


def life(stop=None):
    """Twelve steps through every phase. At `stop` it goes on from a checkpoint, in a new model."""
    torch.manual_seed(0)
    model, batches = multifs(own_tower), [multifs_batch([0, 1, 2, 1, 0]) for _ in range(12)]
    optimizer = torch.optim.Adam(model.parameter_groups(0.05))
    for step, batch in enumerate(batches):
        if step == stop:
            saved = through_file([model.state_dict(), optimizer.state_dict()])
            model = MultiFS(FIELDS, 3, 3, own_tower, **LOSS_WEIGHTS)
            model.load_state_dict(saved[0])
            optimizer = torch.optim.Adam(model.parameter_groups(0.05))
            optimizer.load_state_dict(saved[1])
        assert model.phase == ("search" if step <= 6 else "selected" if step <= 8 else "retrain")
        assert model.embedding.gates.requires_grad == (step <= 6)
        optimizer.zero_grad()
        model(*batch).total.backward()
        optimizer.step()
        if step < 6:
            model.anneal(step / 5, 10)
        if step == 2:
            model.snapshot()
        if step == 6:
            model.select()
        if step == 8:
            model.rewind()
            optimizer = torch.optim.Adam(model.parameter_groups(0.05))
    return model.state_dict()


@pytest.mark.parametrize("stop", [1, 4, 7, 9, 11])
def test_a_run_resumes_bit_for_bit(stop):
    assert_identical(dict(life(stop)), dict(life()))


def test_rewind_restores_all_but_the_gates():
    model = multifs(own_tower)
    early = copy.deepcopy(model.state_dict())
    model.snapshot()
    scrambled(model)(*multifs_batch([0, 1, 2])).total.backward()
    model.embedding.gates.detach()[0] = -1
    gates = model.embedding.gates.clone()
    model.select()
    model.rewind()
    assert torch.equal(model.embedding.gates, gates)
    assert all(p.grad is None for p in model.parameters())
    for name, value in early.items():
        if name.startswith(("towers", "embedding.weight")):
            assert torch.equal(model.state_dict()[name], value), name


def test_a_partial_checkpoint_leaves_the_snapshot_and_a_cut_one_is_refused():
    model = multifs()
    model.snapshot()
    whole = model.state_dict()
    model.load_state_dict({"embedding.weight": whole["embedding.weight"]}, strict=False)
    assert model.state_dict().keys() == whole.keys()
    del whole["_snapshot.embedding/weight._extra_state"]
    with pytest.raises(RuntimeError, match="saved with 13 tensors, and has 12"):
        model.load_state_dict(whole)


def test_the_report_and_protected_ids():
    model = with_gates(slice(0, 10), slice(5, 150))
    selection = model.select(protect={"b": [0, 199], "a": 3})
    assert (selection.kept.shape, selection.kept.dtype) == ((300, 2), torch.bool)
    assert selection.kept[:, 0].nonzero().flatten().tolist() == [*range(10), 100, 299]
    assert (selection.share, selection.per_scenario()) == (151 / 300, [12, 151])
    assert selection.per_field()["b"] == {
        "values": 200,
        "kept": 51,
        "shared": 2,
        "scenario 0": 2,
        "scenario 1": 51,
    }
    assert str(selection).splitlines()[-1].split()[2:] == ["300", "151", "12", "12", "151"]


@pytest.mark.parametrize(
    ("shared", "own", "message"),
    [(290, 0, "nearly everything"), (2, 0, "nearly nothing"), (0, 50, "nothing for scenario 0")],
)
def test_a_degenerate_selection_warns(shared, own, message):
    with pytest.warns(UserWarning, match=message):
        with_gates(slice(shared), slice(own)).select()


@pytest.mark.parametrize("tower", ["dnn", "dcn", own_tower])
@pytest.mark.parametrize("only", [None, 0, 2])
def test_a_compact_model_predicts_the_same_and_reloads(tower, only, tmp_path):
    model = multifs(tower).eval()
    model.snapshot()
    kept = model.select().kept
    inputs, scenario, _ = multifs_batch([0, 1, 2] * 20 if only is None else [only] * 60)
    expected, random_state = model(inputs, scenario), torch.get_rng_state()
    compact = model.compact(only)
    assert torch.equal(torch.get_rng_state(), random_state)
    scrambled(model)  # it shares nothing
    assert_close(compact(inputs, scenario), expected)
    assert len(compact.weight) == 1 + (kept.any(1) if only is None else kept[:, only]).sum()
    assert len(compact.towers) == (3 if only is None else 1)
    assert not any("gates" in name or "snapshot" in name for name in compact.state_dict())

    compact.save(tmp_path / "model.pt")
    own = {"tower": tower} if callable(tower) else {}
    loaded = load(tmp_path / "model.pt", **own)
    assert_close(loaded(inputs, scenario if only is None else None), expected)
    if own:
        with pytest.raises(ValueError, match="tower of your own"):
            load(tmp_path / "model.pt")


def test_a_compact_file_is_smaller_by_the_dropped_share_less_its_id_map(tmp_path):
    rows = np.int64(100_000)
    model = MultiFS([Categorical("id", rows)], 16, 3, hidden_dims=[np.int64(4)])
    model.embedding.gates.detach()[rows // 4 :] = -1
    model.select()
    model.compact().save(path := tmp_path / "model.pt")
    assert path.stat().st_size < rows // 4 * (16 * 4 + 3) + 4 * rows + 10_000
    assert load(path).weight.shape == (rows // 4 + 1, 16)


def test_format_1_opens():
    """The file was written by `save`, with the predictions of the model that it came from."""
    compact = load(ROOT / "tests/stored/compact-1.bin")
    stored = torch.load(ROOT / "tests/stored/checkpoint-1.bin", weights_only=True)
    model = multifs("dcn")
    model.load_state_dict(stored["state"])
    for each in (compact, model):
        assert_close(each(*stored["inputs"]), stored["logits"])
    model.rewind()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not a readable model"),
        (b"some text", "not a readable model"),
        ({"weight": torch.zeros(1)}, "not written by a model's save"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, contents, message):
    path = tmp_path / "model.pt"
    path.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, path)
    with pytest.raises(ValueError, match=f"model.pt.*{message}"):
        load(path)


def selected():
    model = multifs()
    model.select()
    return model


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: multifs().rewind(), RuntimeError, r"call select\(\) first"),
        (lambda: multifs().compact(), RuntimeError, r"call select\(\) first"),
        (lambda: selected().rewind(), RuntimeError, "no snapshot"),
        (lambda: selected().compact(3), IndexError, r"scenario holds 3.*\[0, 3\)"),
        (lambda: selected().compact()(multifs_batch([0])[0]), TypeError, "scenario must be given"),
        (lambda: selected().compact(1)(*multifs_batch([2])[:2]), IndexError, "only scenario 1"),
        (lambda: multifs().select({"nobody": 0}), ValueError, "one of user, .*'nobody'"),
        (lambda: multifs().select({"user": [5]}), IndexError, r"protect\['user'\] holds 5"),
        (lambda: multifs().anneal(2), ValueError, "from 0 to 1"),
        (lambda: multifs()(*multifs_batch([0, -1])), IndexError, "scenario holds -1"),
        (lambda: multifs()(*multifs_batch([0])[:2], torch.ones(2)), ValueError, "labels must"),
        (lambda: multifs(lambda *_: nn.Flatten())(*multifs_batch([0])), ValueError, "a tower's"),
        (lambda: multifs("mlp"), ValueError, "tower must be one of dnn"),
        (lambda: multifs(nn.Flatten()), TypeError, "returns a new module"),
        (lambda: MultiFS(4, 3, 2), TypeError, "list of fields"),
        (lambda: MultiFS([replace(FIELDS[0], dim=4)], 3, 2), ValueError, "same width"),
        (lambda: MultiFS(FIELDS, 3, 2, own_l1=-1), ValueError, "own_l1 must be 0 or more"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_planted_features_are_recovered():
    """With penalties that were tuned on seed 0, the right kind of gate keeps each planted id."""
    tuned = {"shared_l1": 1.2e-4, "own_l1": 3e-5, "orthogonality": 1e-4}
    for name, values in planted_features.evaluate("balanced", [1, 2, 3], **tuned).items():
        assert statistics.mean(values) >= (0.75 if "precision" in name else 0.85), name


@pytest.mark.slow
def test_at_the_defaults_each_scenario_keeps_the_ids_planted_for_it():
    found = planted_features.evaluate("balanced", [1, 2, 3])
    for name in ("recall", "precision", "scenario-only recall", "noise dropped"):
        assert min(found[name]) >= 0.95, name
