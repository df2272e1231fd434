"""MultiFS's route for a GPU, forced on a CPU, against the one that sorts the batch."""

import copy
from unittest.mock import patch

import pytest
import torch
from model_cases import FIELDS, LOSS_WEIGHTS, multifs_batch, own_tower, row_wise, scrambled
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from gatekern.models import MultiFS
from gatekern.models.multifs import routing

SCENARIOS = [[2, 0, 2, 1, 0, 1, 1], [2, 2, 0, 2, 2], [1], [0, 0]]


def as_on_a_gpu():
    return patch.object(routing, "_must_wait", lambda _: True)


def build(tower, **options):
    model = MultiFS(FIELDS, 3, 3, tower, [5, 4], **LOSS_WEIGHTS, **options)
    return scrambled(model).double()


def outcome(model, batch):
    model.zero_grad()
    results = tree_leaves(model(*batch))
    results[0].sin().sum().backward()
    gradients = [0 * p if p.grad is None else p.grad for p in model.parameters()]  # idle towers
    return results, gradients, model.state_dict()


@pytest.mark.parametrize("inputs", [2, 3, 4], ids=["logits", "loss", "weighted"])
@pytest.mark.parametrize(
    ("tower", "batch_norm"),
    [("dnn", False), ("dnn", True), ("deepfm", True), ("dcn", True), (row_wise, False)],
)
def test_both_routes_give_the_same_results_gradients_and_statistics(tower, batch_norm, inputs):
    twin = copy.deepcopy(model := build(tower, batch_norm=batch_norm))
    for stage in ("train", "eval", "select"):
        for each in (model, twin):
            getattr(each, stage)()
        for scenario in SCENARIOS:
            batch = (*multifs_batch(scenario), torch.rand(len(scenario)))[:inputs]
            with as_on_a_gpu(), patch.object(routing, "SortedRoute", None):
                got = outcome(model, batch)
            assert_close(got, outcome(twin, batch))
    with as_on_a_gpu(), patch.object(routing, "SortedRoute", None):
        got = model.compact()(*batch[:2])
    assert_close(got, twin(*batch[:2]))


@pytest.mark.usefixtures("_fresh_compiler")
def test_it_compiles_to_one_graph():
    twin = copy.deepcopy(model := build("dcn", batch_norm=True))
    batch = multifs_batch(SCENARIOS[1])
    with patch.object(routing, "_must_wait", lambda _: True):
        got = outcome(torch.compile(model, fullgraph=True, backend="aot_eager"), batch)
    assert_close(got[:2], outcome(twin, batch)[:2])


def test_towers_that_might_mix_rows_get_only_their_own():
    hooked = build("dnn")
    hooked.towers[1].register_forward_hook(lambda _, __, out: out - out.mean())
    for model in (build(own_tower), hooked):
        batch = multifs_batch(SCENARIOS[0])[:2]
        with as_on_a_gpu():
            got = model(*batch)
        assert_close(got, model(*batch))
