"""TwoTower's in-batch softmax loss."""

import pytest
import torch
from model_cases import FIELDS, columns, scrambled
from support import assert_same_function
from torch.testing import assert_close

from gatekern.models import TwoTower

IDS, COUNTS = torch.tensor([7, 3, 7, 9, 7]), torch.tensor([50, 2, 50, 11, 50])


def towers(**options):
    return scrambled(TwoTower(FIELDS[:2], FIELDS[2:], 3, [6, 4], temperature=0.1, **options))


def test_the_loss_by_hand():
    model, batch = towers(dtype=torch.float64), columns(5)
    scores = model.user_tower(batch) @ model.item_tower(batch).T / 0.1
    odds = scores.exp() / (COUNTS / 1000).double()
    rivals = [[1, 3], [0, 2, 3, 4], [1, 3], [0, 1, 2, 4], [1, 3]]
    losses = [(1 + odds[i, own].sum() / odds[i, i]).log() for i, own in enumerate(rivals)]
    assert_same_function(model, model(batch, batch, IDS, COUNTS), sum(losses) / 5)
    assert_close(model(batch, batch, IDS, COUNTS / 1000), sum(losses) / 5)


def test_a_batch_of_one_item_has_nothing_to_learn():
    model, batch = towers(), columns(5)
    (loss := model(batch, batch, 0 * IDS, COUNTS)).backward()
    assert loss == 0
    assert not any(p.grad.any() for p in model.parameters())


def test_one_user_and_half_precision():
    model, one, batch = towers(), columns(1), columns(5)
    expected = model(
        {name: t.expand(5, *t.shape[1:]) for name, t in one.items()}, batch, IDS, COUNTS
    )
    assert_close(model(one, batch, IDS, COUNTS), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(one, batch, IDS, COUNTS), expected, rtol=0.05, atol=0.05)
    assert_close(model.half()(one, batch, IDS, 10**6 * COUNTS), expected, rtol=0.01, atol=0.01)


@pytest.mark.usefixtures("_fresh_compiler")
def test_the_loss_traces_and_compiles():
    model = TwoTower(1, 1, 3, [4])
    inputs = torch.randn(5, 1, 3), torch.randn(5, 1, 3), IDS, COUNTS
    graph = torch.fx.symbolic_trace(model)
    assert_close(graph(*inputs[:2]), model(*inputs[:2]))
    for each in (graph, torch.compile(model, fullgraph=True, backend="eager")):
        assert_same_function(model, each(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("ids", "frequency", "error", "message"),
    [
        (IDS, None, TypeError, "needs both item_ids and item_frequency"),
        (None, COUNTS, TypeError, "needs both"),
        (IDS.float(), COUNTS, TypeError, "item_ids must"),
        (IDS[:, None], COUNTS, ValueError, r"item_ids .*\[B\]"),
        (IDS, COUNTS[:3], ValueError, r"item_frequency .*\[B\]"),
        (IDS, COUNTS - 2, ValueError, "must be positive"),
        (IDS, (COUNTS / 1000).log(), ValueError, "not a logarithm"),
    ],
)
def test_bad_input(ids, frequency, error, message):
    with pytest.raises(error, match=message):
        towers()(columns(5), columns(5), ids, frequency)
