"""Selecting to a budget."""

import copy
import io
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from model_cases import MIXED, multifs, multifs_batch, scrambled, through_file, with_gates
from support import ROOT, assert_identical
from torch.testing import assert_close

from gatekern.models import Categorical, MultiFS, MultiValued, Numeric, load

pytestmark = pytest.mark.filterwarnings("ignore:gatekern. the selection")


def fresh(**options):
    return MultiFS([Categorical("a", 100), Categorical("b", 101)], 4, 2, "dnn", [8], **options)


def searched(steps, optimizer=torch.optim.Adam, model=None, **options):
    """Field a decides the label, b is noise, and ids from 80 up never come."""
    model = model or fresh(**options)
    optimizer = optimizer(model.parameter_groups(1e-3, gate_lr=1e-3), fused=True)
    for _ in range(steps):
        ids, scenario = torch.randint(80, (256, 2)), torch.randint(2, (256,))
        optimizer.zero_grad()
        model(ids, scenario, ids[:, 0] % 2).total.backward()
        optimizer.step()
    return model


def rows(selection):
    return selection.kept.any(1).nonzero().flatten().tolist()


def test_one_cut_through_all_logits():
    model = MultiFS([Categorical("a", 5)], 2, 2, hidden_dims=[2])
    logits = [[-1, -5, -3], [-9, -2, -9], [-8, -8, -4], [-7, -7, -7], [0, -9, -9]]
    model.embedding.gates.detach().copy_(torch.tensor(logits))
    selection = model.select({"a": 3}, keep=4)
    assert selection.kept.int().tolist() == [[1, 1], [1, 0], [0, 0], [1, 1], [1, 1]]
    ids, scenario = torch.arange(5).repeat_interleave(2), torch.arange(10) % 2
    expected = model.embedding.weight[ids] * selection.kept.view(10, 1)
    assert torch.equal(model.embedding(ids, scenario), expected)
    model.select()
    assert model.embedding.gates.tolist() == logits


@pytest.mark.parametrize(
    ("keep", "count"), [(0.3, 60), (np.float32(0.5), 100), (np.int64(7), 7), (2, 2), (1.0, 201)]
)
def test_the_budget_is_met_with_the_protected_ids(keep, count):
    selection = scrambled(fresh()).select({"b": [0, 5, 5]}, keep=keep)
    assert len(rows(selection)) == count
    assert selection.kept[[100, 105]].all()


def test_ties_go_by_the_shared_logit_and_then_by_row():
    assert rows(fresh().select(keep=3)) == [0, 1, 2]
    model = fresh()
    model.embedding.gates.detach()[:50, 0] = 0.4
    assert rows(model.select(keep=2)) == [50, 51]
    assert rows(with_gates(slice(10, 300), slice(0)).select(keep=2)) == [10, 11]


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"shared_l1": 0, "own_l1": 0, "orthogonality": 0}])
def test_unseen_ids_go_first(optimizer, options):
    model, seen = searched(30, optimizer, **options), [*range(80), *range(100, 180)]
    model.embedding.gates.detach()[:10] -= 1  # far below the unseen ones
    assert rows(model.select(keep=160)) == seen
    assert set(rows(model.select())) <= set(seen)
    assert rows(model.select({"b": 100}, keep=163)) == sorted([*seen, 80, 81, 200])


def test_a_warm_start_takes_the_searched_logits_and_still_knows_the_unseen_ids():
    old = searched(10)
    old.embedding.gates.detach()[:10] -= 1
    logits = old.embedding.gates.detach().clone()
    old.select(keep=0.2)
    new = MultiFS([Categorical("a", 100), Categorical("b", 140)], 4, 2, "dnn", [8])
    report = new.warm_start(old.state_dict())
    assert torch.equal(new.embedding.gates[:201], logits)
    assert "embedding.selected._extra_state" in report.partial
    assert torch.equal(new.embedding._effects()[:201], old.embedding._effects())
    assert new.phase == "search"
    assert rows(searched(10, model=new).select(keep=160)) == [*range(80), *range(100, 180)]


def test_an_id_that_came_often_goes_before_one_with_a_slightly_higher_logit():
    model = MultiFS([Categorical("a", 4)], 2, 2, hidden_dims=[2])
    model.embedding.gates.detach().fill_(-9)[:, 0] = torch.tensor([-1.0, 0.1, 0.2, 1])
    model.embedding.seen.value.copy_(torch.tensor([5, 5, 1, 1]))
    assert [rows(model.select(keep=n)) for n in (1, 2, 3)] == [[3], [1, 3], [1, 2, 3]]


def test_a_kept_id_keeps_its_open_gates():
    model = MultiFS([Categorical("a", 2)], 2, 2, hidden_dims=[2])
    model.embedding.gates.detach().copy_(torch.tensor([[-1, 3, 0.1], [-1, 2, 2]]))
    assert model.select(keep=1).kept.tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.int8])
def test_fields_that_share_rows_or_take_unknown_ids(dtype):
    fields = [
        Categorical("item", 40, unknown="row"),
        MultiValued("history", 40, shares="item"),
        Categorical("user", 18, unknown="hash"),
        Numeric("price"),
    ]
    model = scrambled(MultiFS(fields, 8, 2, hidden_dims=[8])).eval()
    model.embedding.gates.detach()[40] = -9
    selection = model.select({"item": 40, "history": 7}, keep=0.5)
    assert (len(rows(selection)), selection.kept[[7, 40]].all()) == (30, True)
    inputs = {"item": torch.arange(50), "history": torch.randint(40, (50, 3))}
    inputs |= {"user": torch.randint(10**9, (50,)), "price": torch.rand(50)}
    model.compact(dtype=dtype).save(file := io.BytesIO())
    compact = load(io.BytesIO(file.getvalue()))
    assert_close(compact.rows("item", [40]), model.rows("item", [40]), rtol=0.01, atol=0.02)
    expected = model(inputs, scenario := torch.arange(50) % 2)
    assert (compact(inputs, scenario) - expected).norm() < 0.02 * expected.norm()


def test_a_long_search_that_closed_nothing_is_not_called_short():
    model = fresh()
    model.embedding.gates.detach().uniform_(0.4, 3)
    with pytest.warns(UserWarning, match=r"shared_l1 and own_l1 are too low.*keep="):
        model.select()


def test_a_short_search_is_explained_and_keep_mends_it():
    model = searched(400)
    with pytest.warns(UserWarning, match=r"steps to reach 0.*gate_lr.*keep=") as caught:
        model.select()
    assert ("shared_l1" in str(caught[0].message), caught[0].filename) == (False, __file__)
    with warnings.catch_warnings(action="error"):
        assert model.select(keep=0.3).per_field()["a"]["kept"] >= 57


@pytest.mark.parametrize("first", [{"keep": 0.1}, {"keep": 0.95}, {"keep": None}])
@pytest.mark.parametrize("reload", [False, True])
def test_a_later_call_gives_what_a_first_would(first, reload):
    start = searched(10)
    start.embedding.gates.detach().sub_(0.5)[7] = 0
    model = copy.deepcopy(start)
    model.select({"a": [7, 90]}, **first)
    for keep in (0.5, 170, None):
        if reload:
            state, model = through_file(model.state_dict()), fresh()
            model.load_state_dict(state)
        expected = copy.deepcopy(start)
        for each in (model, expected):
            each.select({"b": 3}, keep=keep)
        assert_identical(dict(model.state_dict()), dict(expected.state_dict()))


def test_each_call_protects_its_own_ids_and_leaves_the_logits():
    model = with_gates(slice(10), slice(0))
    logits = model.embedding.gates.clone()
    model.select({"a": 50})
    assert rows(model.select({"a": 60})) == [*range(10), 60]
    model.select(keep=3)
    assert torch.equal(model.embedding.gates, logits)
    assert model.state_dict()["embedding.selected._extra_state"].any(1).sum() == 3


def test_seen_ids_are_noted_and_not_guessed():
    """Two unseen ids, with logits of their own that are the highest."""
    model = scrambled(MultiFS([Categorical("a", 6), MultiValued("b", 3)], 2, 2, hidden_dims=[2]))
    model.embedding.gates.detach()[[1, 4]] += 9
    batch = {"a": torch.tensor([0, 2, 3, 5]), "b": torch.tensor([[0, 1], [2, 0], [0, 0], [1, 1]])}
    others, scenario = batch | {"a": torch.tensor([1, 4, 1, 4])}, torch.arange(4) % 2
    with torch.no_grad():
        model(others, scenario)
    model.eval()(others, scenario)
    model.train()(batch, scenario)
    assert model.state_dict()["embedding.seen._extra_state"].tolist() == [1, 0, 1, 1, 0, 1, 0, 1, 1]
    assert rows(model.select(keep=6)) == [0, 2, 3, 5, 7, 8]


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, partial(torch.compile, backend="aot_eager", fullgraph=True)]
)
def test_a_traced_model_notes_them_too(trace):
    model = MultiFS([Categorical("a", 4)], 2, 2, hidden_dims=[2])
    trace(model)(torch.tensor([[3], [1]]), torch.arange(2), torch.ones(2)).total.backward()
    assert rows(model.select(keep=2)) == [1, 3]


def test_a_checkpoint_of_the_first_release_replaces_an_earlier_selection():
    state = torch.load(ROOT / "tests/stored/checkpoint-1.bin")["state"]
    state["_extra_state"] = torch.tensor(1)  # selected
    used, new = multifs("dcn"), multifs("dcn")
    used.select(keep=2)
    for each in (used, new):
        each.load_state_dict(state)
        each.select(keep=6)
    assert_identical(dict(used.state_dict()), dict(new.state_dict()))


def test_the_life_cycle_goes_on():
    model, batch = multifs(), multifs_batch(MIXED)[:2]
    model.snapshot()
    model.select(keep=5)
    model.rewind()
    assert len(model.compact().weight) == 6
    assert_close(model.compact()(*batch), model(*batch))
    with pytest.raises(RuntimeError, match="the selection is fixed"):
        model.select(keep=4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(({"keep": k}, ValueError, "from 1 to 13 rows") for k in (0, -0.1, 1.5, 14, float("nan"))),
        *(({"keep": k}, TypeError, "keep must be") for k in (True, "0.3")),
        ({"keep": 1, "protect": {"user": [0, 1]}}, ValueError, "room for 1 ids.*names 2"),
        ({"protect": 0.3}, TypeError, "keep="),
    ],
)
def test_a_bad_budget_changes_nothing(arguments, error, message):
    model = multifs()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        model.select(**arguments)
    assert_identical(dict(model.state_dict()), dict(before))


def test_a_budget_that_leaves_a_scenario_nothing_warns():
    with pytest.warns(UserWarning, match="nothing for scenario 0: raise keep"):
        with_gates(slice(0), slice(50)).select(keep=5)


def test_seen_counts_steps_and_new_ids_start_from_none():
    def build(size):
        return MultiFS([Categorical("a", size, unknown="row", unknown_rate=0)], 2, 1, "dnn", [2])

    old, new = build(3), build(4)
    for ids in ([0, 0, 1], [0, 9, 9]):
        old(torch.tensor(ids).unsqueeze(1), torch.zeros(3).long(), torch.ones(3))
    new.warm_start(old.state_dict())
    assert new.embedding.seen.value.tolist() == [2, 1, 0, 0, 1]


def test_a_diverged_search_and_a_late_warm_start_are_refused():
    model, diverged = searched(1), searched(1)
    model.select(keep=0.5)
    with pytest.raises(RuntimeError, match="cannot run after select"):
        model.warm_start(diverged.state_dict())
    diverged.embedding.gates.detach()[3, 1] = torch.nan
    with pytest.raises(RuntimeError, match="has diverged"):
        diverged.select(keep=0.5)
