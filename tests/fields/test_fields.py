"""Shared, projected, dense and lenient fields, broadcasting, sparse gradients and warm starts."""

import copy
import io
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from model_cases import GATED, MODELS, RICH, module_case, one_user, rich_columns, scrambled
from model_cases import selected_multifs as selected
from support import ROOT, assert_same_function
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gatekern.models import (
    Categorical,
    Dense,
    FiBiNET,
    FieldEmbedding,
    MultiFS,
    MultiValued,
    Numeric,
    TwoTower,
    load,
)
from gatekern.runtime import tracing

A, B, C = (
    Categorical("a", 3),
    Categorical("b", 4, unknown="row", unknown_rate=0),
    Categorical("c", 2, dim=5),
)


every_model = pytest.mark.parametrize("name", MODELS)


def test_every_option_by_hand():
    embed = scrambled(FieldEmbedding(RICH, 4).double())
    batch = {
        "title": torch.randn(2, 2, dtype=torch.float64),
        "city": torch.tensor([2, 0]),
        "tags": torch.tensor([[3, 0, 99], [-1, 6, 6]]),
        "item": torch.tensor([3, 0]),
        "user": torch.tensor([2, -(2**62) - 5]),  # a stored model depends on where this goes
        "price": torch.tensor([0.5, -2.0]),
        "seen": torch.tensor([[1, 2], [0, 0]]),
    }
    w, (title, city), (seen,) = embed.weight, embed.projection_2, embed.projection_9
    high, low = divmod(-(2**62) - 5, prime := 2**31 - 1)
    mixed = low * 1_583_458_089 + high * 950_706_376
    hashed = mixed * (mixed + 1_226_874_159) % prime % 4
    fields = [
        batch["title"] @ title,
        embed.weight_2[[2, 0]] @ city,
        torch.stack([(w[3] + w[7]) / 2, (w[7] + 2 * w[6]) / 3]),
        w[[3, 0]],
        w[[10, 8 + hashed]],
        batch["price"][:, None] * w[12],
        torch.stack([embed.weight_9[1:].mean(0) @ seen, 0 * w[0]]),
    ]
    assert_same_function(embed, embed(batch), torch.stack(fields, 1))
    some = {name: batch[name] for name in ("seen", "item", "city")}
    assert_close(embed(some, list(some)), embed(batch)[:, [6, 3, 1]])
    assert embed({name: t[:0] for name, t in batch.items()}).shape == (0, 7, 4)
    with pytest.raises(IndexError, match="field 'item' holds 7"):  # though there is such a row
        embed(batch | {"item": torch.tensor([7, 0])})
    on_meta = {name: t.to("meta") for name, t in batch.items()}
    assert embed.to("meta")(on_meta).shape == (2, 7, 4)


def test_hashing_spreads_ids_with_a_common_step():
    embed = FieldEmbedding([Categorical("a", 64, unknown="hash")], 1)
    assert len(embed(torch.arange(1, 1000)[:, None] << 20).unique()) == 64


@pytest.mark.parametrize("shift", [8, 16, 31, 32, 33, 48, 56])
def test_packed_ids_spread_as_random_ones_would(shift):
    """10,000 random ids take about 9,950 of a million rows."""
    layout = FieldEmbedding([Categorical("a", 10**6, unknown="hash")], 1, device="meta").layout
    ids = (torch.arange(100)[:, None] << shift | torch.arange(100)).view(-1, 1) + 2**21
    assert len(layout.locate(ids).rows.unique()) > 9_900


@pytest.mark.parametrize("unknown", ["raise", "row", "hash"])
@pytest.mark.parametrize(("pooling", "expected"), [("sum", [1, 0, 2]), ("mean", [1, 0, 1])])
def test_a_negative_padding_idx_is_padding(unknown, pooling, expected):
    field = MultiValued("a", 5, pooling=pooling, padding_idx=-1, unknown=unknown)
    embed = FieldEmbedding([field], 1).eval()
    embed.weight.detach().fill_(1)
    ids = torch.tensor([[1, -1, -1], [-1, -1, -1], [0, 4, 3]], dtype=torch.int32)
    assert embed({"a": ids}).flatten().tolist() == expected


def test_a_stored_model_goes_on_pooling_what_it_was_trained_to():
    """It cannot say whether its padding was given as 4 or as -1."""
    field = MultiValued("a", 5, pooling="sum", padding_idx=4, unknown="row")
    old, new = (FieldEmbedding([replace(field, padding_idx=i)], 2).eval() for i in (4, -1))
    new.load_state_dict(old.state_dict())
    assert torch.equal(new(ids := {"a": torch.tensor([[1, -1, 4]])}), old(ids))


@pytest.mark.parametrize("model", ["FiBiNET", "MultiFS"])
def test_new_and_hashed_ids_predict_after_a_warm_start_as_they_did(model):
    def build(rows, hashed):
        fields = [replace(B, num_values=rows), Categorical("h", hashed, unknown="hash")]
        return FiBiNET(fields, 3, [4]) if model == "FiBiNET" else MultiFS(fields, 3, 1, "dnn", [4])

    old, new = scrambled(build(4, 10)).eval(), build(9, 30).eval()
    ids = torch.stack([torch.arange(200) % 12, torch.randint(30, 2**62, (200,))], 1)
    inputs = [ids] if model == "FiBiNET" else [ids, 0 * ids[:, 0]]
    report = new.warm_start(old.state_dict())
    assert (report.rows, report.rehashed) == ({"b": (10, 10), "h": (30, 30)}, [])
    assert_close(new(*inputs), old(*inputs))
    with pytest.warns(UserWarning, match="hashed ids of h now read other rows") as caught:
        assert build(4, 15).warm_start(old.state_dict()).rehashed == ["h"]
    assert caught[0].filename == __file__


def test_ids_as_one_tensor_with_several_widths():
    embed, ids = FieldEmbedding([A, C, B], 4), torch.tensor([[2, 1, 9], [0, 0, 1]]).int()
    assert torch.equal(embed(ids), embed(dict(zip("acb", ids.T, strict=True))))


def test_a_first_call_in_inference_mode_does_not_spoil_training():
    embed, batch = FieldEmbedding([MultiValued("a", 977), C], 3), {"a": torch.ones(2, 5).long()}
    with torch.inference_mode():
        embed(batch, ["a"])
    embed(batch, ["a"]).sum().backward()
    assert_close(embed.weight.grad[1], torch.full((3,), 2.0))


@every_model
@pytest.mark.parametrize("batch", [0, 6])
def test_a_field_with_one_row_is_broadcast(name, batch):
    model, call = MODELS[name]()
    given = rich_columns(batch) | {k: t for k, t in one_user(2).items() if len(t) == 1}
    whole = {key: t.expand(batch, *t.shape[1:]) for key, t in given.items()}
    assert_same_function(scrambled(model), call(model, given), call(model, whole))


def test_other_inputs_with_one_row():
    model, x = FiBiNET(2, 3, [4]), torch.randn(4, 3)
    assert torch.equal(model([x[:1], x]), model([x[:1].expand(4, 3), x]))
    model, many, one = selected(GATED), rich_columns(3), rich_columns(1)
    thrice, scenario = {k: t.expand(3, *t.shape[1:]) for k, t in one.items()}, torch.arange(3)
    for each in (model, model.compact()):
        assert_close(each(one, scenario), model(thrice, scenario))
    for each in (model, model.compact(), model.compact(1)):
        assert_close(each(many, torch.tensor([1])), model(many, torch.ones(3).long()))


@every_model
def test_sparse_gradients_are_the_dense_ones(name):
    (dense, call), (sparse, _), batch = MODELS[name](), MODELS[name](sparse=True), one_user(9)
    sparse.load_state_dict(scrambled(dense).state_dict())
    for model in (dense, sparse):
        call(model, batch).sin().sum().backward()
    for (key, ours), theirs in zip(sparse.named_parameters(), dense.parameters(), strict=True):
        *owners, attribute = key.split(".")
        table = owners[-1:] in ([], ["embedding"], ["shared"]) or owners == ["linear"]
        if theirs.grad is not None:
            assert ours.grad.is_sparse == (table and attribute.startswith("weight")), key
            assert_close(ours.grad.to_dense(), theirs.grad)


@pytest.mark.usefixtures("_fresh_compiler")
def test_sparse_gradients_under_compile():
    embed, ids = FieldEmbedding([A], 2, sparse=True), torch.tensor([[1], [1]])
    torch.compile(embed, backend="aot_eager")(ids).sum().backward()
    assert embed.weight.grad.is_sparse
    assert embed.weight.grad.to_dense().tolist() == [[0, 0], [2, 2], [0, 0]]
    with torch.no_grad():
        assert_close(torch.compile(embed, fullgraph=True, backend="eager")(ids), embed(ids))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, args))
        return func(*args, **kwargs or {})


def test_calls_do_not_grow_with_the_fields_and_one_row_is_looked_up_once():
    def calls(copies):
        own = [replace(f, shares=None) if f.name == "tags" else f for f in RICH]
        fields = [replace(f, name=f"{f.name} {i}") for i in range(copies) for f in own]
        embed, drawn = FieldEmbedding(fields, 4), one_user(6)
        batch = {f.name: drawn[f.name.split()[0]] for f in fields}
        embed(batch)
        with Calls() as mode, patch.object(tracing, "dispatch_modes", lambda: 0):
            embed(batch).sum().backward()
        ids = [args[1] for func, args in mode.seen if func == torch.ops.aten.embedding.default]
        assert sum(t.numel() for t in ids) == copies * (5 + 6 * 4)
        return sum(func != torch.ops.aten.unsqueeze.default for func, _ in mode.seen)

    assert calls(2) == calls(9)


@every_model
def test_rows_by_name(name):
    (model, call), batch, vectors = MODELS[name](), rich_columns(6), torch.randn(7, 4)
    before, others = call(scrambled(model), batch), model.rows("user")
    model.set_rows("item", vectors.double())
    model.set_rows("tags", torch.ones(2, 4), ids=[7, 2])
    vectors[2] = 1
    assert torch.equal(model.rows("tags"), vectors)
    assert torch.equal(model.rows("item", [7]), torch.ones(1, 4))
    assert torch.equal(model.rows("user"), others)
    assert not torch.equal(call(model, batch), before)


def test_pruned_projections_and_tables_take_effect():
    embed = FieldEmbedding([C, A], 3)
    for name in ("projection_5", "weight"):
        prune.custom_from_mask(embed, name, torch.zeros_like(getattr(embed, name)))
    assert not embed(torch.ones(2, 2).long()).any()
    assert not embed.rows("a").any()
    with pytest.raises(RuntimeError, match="pruned or parametrised"):
        embed.set_rows("a", torch.ones(3, 3))


def test_a_compact_file_keeps_every_option():
    model, file, inputs = selected(GATED), io.BytesIO(), (rich_columns(9), torch.arange(9) % 3)
    model.compact().save(file)
    loaded = load(io.BytesIO(file.getvalue()))
    assert list(loaded.layout.fields) == GATED
    assert_close(loaded(*inputs), model(*inputs))
    kept = model.selection().kept.any(1)[:7, None]
    assert torch.equal(loaded.rows("tags"), model.rows("item") * kept)
    assert str(model.selection()).splitlines()[-1].split()[2] == "13"


@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        ([B], [replace(B, unknown="hash", num_values=5)], "'b' has unknown"),
        ([A, replace(A, name="z")], [A, replace(A, name="z", shares="a")], "'z' has shares"),
        ([A, C], [A, replace(C, dim=6)], "'c' has dim"),
        ([Dense("x", 2), Dense("y", 2)], [Dense("y", 2), Dense("x", 2)], "'y' stands where"),
    ],
)
def test_other_options_are_refused_by_name(saved, own, message):
    with pytest.raises(RuntimeError, match=message):
        FieldEmbedding(own, 3).load_state_dict(FieldEmbedding(saved, 3).state_dict())


def test_a_field_that_changed_towers_is_refused():
    state = TwoTower(RICH[1:3], [RICH[0], *RICH[3:]], 4, [5]).state_dict()
    with pytest.raises(RuntimeError, match="'title' stands where the checkpoint has 'city'"):
        TwoTower(RICH[:3], RICH[3:], 4, [5]).load_state_dict(state)


@pytest.mark.parametrize("change", ["towers share rows", "towers stop sharing", "a field moves"])
def test_a_warm_start_follows_fields_between_towers(change):
    user, item, city = Categorical("user", 5), Categorical("item", 3), Categorical("city", 4, dim=2)
    apart, shared = (
        ([user, city], [item]),
        ([user, city, MultiValued("seen", 3, shares="item")], [item]),
    )
    towers = {
        "towers share rows": (apart, shared),
        "towers stop sharing": (shared, apart),
        "a field moves": (apart, ([user], [city, item])),
    }
    old, new = (scrambled(TwoTower(*fields, 4, [5])) for fields in towers[change])
    report = new.warm_start(old.state_dict())
    for field in (user, item, city):
        assert report.rows[field.name] == (field.num_values,) * 2
        assert torch.equal(new.rows(field.name), old.rows(field.name))
    projections = [[p for n, p in m.named_parameters() if "projection" in n] for m in (old, new)]
    torch.testing.assert_close(*projections)


@pytest.mark.parametrize(
    ("before", "after"), [((None, 8), (4, 8)), ((4, 8), (None, 8)), ((None, 8), (None, 16))]
)
def test_a_warm_start_does_not_report_rows_of_another_width(before, after):
    old, new = (
        FiBiNET([Categorical("a", 10, dim=dim), Categorical("b", 10)], width, [8])
        for dim, width in (before, after)
    )
    report = new.warm_start(old.state_dict())
    assert report.rows["a"] == (0, 10)
    assert report.added == report.dropped == ["a"] * (before[0] != after[0])


def test_a_warm_start_matches_rows_by_name():
    old = scrambled(FiBiNET([A, B, C, Numeric("gone"), Dense("d", 5)], 3, [4]))
    fields = [Dense("d", 5), Numeric("new"), replace(B, num_values=6), C, replace(A, num_values=2)]
    model = FiBiNET(fields, 3, [4])
    fresh, report = copy.deepcopy(model), model.warm_start(old.state_dict())
    assert report.rows == {"new": (0, 1), "b": (7, 7), "c": (2, 2), "a": (2, 2)}
    assert (report.added, report.dropped, report.fresh) == (["new"], ["gone"], [])
    assert {"embedding.weight", "dense.0", "bilinear.1"} < set(report.partial)
    ids = {"a": torch.tensor([1, 0]), "b": torch.tensor([3, 9]), "c": torch.tensor([1, 0])}
    ids["d"] = torch.randn(2, 5)
    for part in ("embedding", "linear"):
        assert_close(*(getattr(m, part)(ids, ["a", "b", "c", "d"]) for m in (model, old)))
    assert torch.equal(model.rows("b", [4, 5]), old.rows("b", [4, 4]))
    assert torch.equal(model.bilinear[0][7], old.bilinear[0][4])  # b with c
    assert torch.equal(model.bilinear[0][8], fresh.bilinear[0][8])  # a with b, now b with a
    assert torch.equal(model.senet.expand.weight[4], old.senet.expand.weight[0])


@pytest.mark.parametrize(
    "build",
    [
        *(
            lambda f, k=kind: FiBiNET(f, 3, [4, 4], kind=k)
            for kind in ("all", "each", "interaction")
        ),
        lambda fields: TwoTower(fields[::-1] if len(fields) > 4 else fields, [A], 3, [4, 4]),
        lambda fields: MultiFS(fields[::-1] if len(fields) > 4 else fields, 3, 2, "dnn", [4]),
    ],
)
def test_a_warm_start_with_grown_and_new_fields_predicts_as_before(build):
    old = scrambled(build(GATED))
    grown = [replace(f, num_values=9) if f.name in ("tags", "item") else f for f in GATED]
    model = build([A, *grown[:2], B, *grown[2:]])
    report = model.warm_start(old.state_dict())
    assert (set(report.added), report.dropped) == ({"b"} if "Two" in repr(old) else {"a", "b"}, [])
    batch = rich_columns(8) | dict.fromkeys("ab", torch.arange(8) % 3)
    batch["tags"] = batch["tags"].clamp(max=6)
    rest = {FiBiNET: [], TwoTower: [batch], MultiFS: [torch.arange(8) % 2]}[type(old)]
    assert_close(model(batch, *rest), old(batch, *rest), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["FiBiNET-rich", "TwoTower-shared", "MultiFS"])
def test_a_warm_start_from_the_same_fields_takes_everything(name):
    (old, draw), (model, _) = module_case(name), module_case(name)
    report, inputs = model.warm_start(old.state_dict()), draw(5)
    assert report.partial == report.fresh == report.added == report.dropped == []
    assert torch.equal(model(*inputs), old(*inputs))


def first_format():
    return torch.load(ROOT / "tests/stored/fields-1.bin")["FieldEmbedding"]["state"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Categorical("a", 3, unknown="zero"), "unknown must be one of raise, row, hash"),
        (lambda: FieldEmbedding([replace(A, shares="z")], 3), "'a' shares the rows of 'z', which"),
        (lambda: FieldEmbedding([A, replace(B, shares="a")], 3), "num_values must be 3"),
        (lambda: FieldEmbedding([C, replace(C, name="z", dim=3, shares="c")], 3), "dim must be 5"),
        (lambda: MultiFS([A, C], 3, 2), "cannot gate field 'c', which has dim = 5"),
        (lambda: MultiFS([A, Dense("d", 3)], 3, 2), "cannot gate field 'd', which is Dense"),
        (lambda: FieldEmbedding([Dense("d", 2)], 3)({"d": torch.ones(4, 3)}), r"'d' .* \[B, 2\]"),
        (lambda: FieldEmbedding([A], 3).rows("z"), "'z' is not one of the fields: a"),
        (lambda: FieldEmbedding([A], 3).set_rows("a", torch.ones(1, 3)), r"'a' .* \[3, 3\]"),
        (lambda: TwoTower([A], [A], 3).rows("a"), "in both towers"),
        (lambda: FieldEmbedding([A], 3).warm_start(first_format()), "older format"),
        (lambda: FieldEmbedding([A], 3).warm_start({}), "no list of fields"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("batch", [3, 700])
def test_a_large_batch_has_nn_embeddings_result_and_gradient(batch):
    embed = FieldEmbedding([Categorical("a", 5), Categorical("b", 7)], 4)
    ids, grad = torch.randint(5, (batch, 2)), torch.randn(batch, 2, 4)
    got, expected = (
        embed(ids),
        torch.nn.functional.embedding(ids + torch.tensor([0, 5]), embed.weight),
    )
    assert torch.equal(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(t, embed.weight, grad) for t in (got, expected))
    )
    with pytest.raises(IndexError, match="'b'"):
        embed(ids + torch.tensor([0, 7]))


def test_a_warm_start_leaves_a_new_unknown_row_and_lists_what_it_did_not_use():
    old = FiBiNET([Categorical("a", 3), Categorical("b", 2)], 2, [2])
    new = FiBiNET([Categorical("a", 3, unknown="row"), Categorical("b", 2)], 2, [3])
    before, report = new.rows("a", [3]), new.warm_start(old.state_dict())
    assert torch.equal(new.rows("a", [3]), before)
    assert report.rows["a"] == (3, 4)
    assert "bias" in report.unused
