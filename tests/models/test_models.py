"""The models against their papers' equations, and POSO's diagnosis."""

from itertools import combinations

import pytest
import torch
from model_cases import FIELDS, scrambled
from support import assert_same_function
from torch import nn
from torch.testing import assert_close

import gatekern
from gatekern.models import Categorical, FiBiNET, FieldEmbedding, MultiValued, Numeric, TwoTower


def batch():
    return {
        "user": torch.tensor([4, 0, 2], dtype=torch.int32),
        "price": torch.tensor([0.5, -2.0, 0.0]),
        "tags": torch.tensor([[1, 3, 0], [0, 0, 0], [0, 2, 0]]),
        "seen": torch.tensor([[0, 0], [2, 1], [2, 2]]),
        "label": torch.ones(3),
    }


def embedded_by_hand(w):
    nothing = 0 * w[0]
    samples = [
        [w[4], 0.5 * w[5], (w[7] + w[9]) / 2, 2 * w[10]],
        [w[0], -2 * w[5], nothing, w[11]],
        [w[2], nothing, w[8], nothing],
    ]
    return torch.stack([torch.stack(sample) for sample in samples])


def test_every_kind_of_field():
    embed = scrambled(FieldEmbedding(FIELDS, 3))
    assert_same_function(embed, embed(batch()), embedded_by_hand(embed.weight))
    assert (embed(batch() | {"tags": torch.zeros(3, 0).long()})[:, 2] == 0).all()
    assert embed({name: column[:0] for name, column in batch().items()}).shape == (0, 4, 3)


def test_ids_as_one_tensor():
    embed, ids = (
        FieldEmbedding([Categorical("a", 2), Categorical("b", 3)], 4),
        torch.tensor([[1, 2], [0, 0]]),
    )
    assert torch.equal(embed(ids), embed.weight[ids + torch.tensor([0, 2])])


def reweighted(senet, x):
    gates = getattr(torch, senet.activation)(senet.expand(senet.reduce(x.mean(2)).relu()))
    return gates[..., None] * x


@pytest.mark.parametrize("kind", ["all", "each", "interaction"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("hidden", [(), (6, 5)], ids=["shallow", "deep"])
@pytest.mark.parametrize("ready", [False, True])
def test_fibinet(kind, shared, hidden, ready):
    model = scrambled(
        FiBiNET(
            4 if ready else FIELDS, 3, hidden, kind=kind, share_bilinear=shared, reduction_ratio=0.5
        )
    )
    assert len(model.bilinear) == (1 if shared else 2)
    inputs = torch.randn(3, 4, 3) if ready else batch()
    x = inputs if ready else embedded_by_hand(model.embedding.weight)
    linear = (
        x.flatten(1) @ model.linear[1].weight[0]
        if ready
        else embedded_by_hand(model.linear.weight).sum((1, 2))
    )

    def pairs(x, w):
        for p, (i, j) in enumerate(combinations(range(4), 2)):
            yield (x[:, i] @ (w if kind == "all" else w[i if kind == "each" else p])) * x[:, j]

    joined = torch.cat(
        [*pairs(x, model.bilinear[0]), *pairs(reweighted(model.senet, x), model.bilinear[-1])], 1
    )
    if hidden:
        second, last = (module for module in model.head if isinstance(module, nn.Linear))
        head = last(
            second((joined @ torch.cat(list(model.dense), 1).T + model.bias).relu()).relu()
        )[:, 0]
    else:
        head = joined.sum(1) + model.bias
    assert_same_function(model, model(inputs), linear + head)


def test_ready_embeddings_as_a_list():
    model, x = FiBiNET(4, 3, [5]), torch.randn(2, 4, 3)
    assert torch.equal(model(list(x.unbind(1))), model(x))


def test_two_towers_together_and_apart():
    model, items = scrambled(TwoTower(FIELDS, 5, 3, [6, 4], temperature=0.5)), torch.randn(3, 5, 3)

    def by_hand(tower, x):
        first, last = (module for module in tower.mlp if isinstance(module, nn.Linear))
        vector = last(first(reweighted(tower.senet, x).flatten(1)).relu())
        return vector / vector.norm(dim=1, keepdim=True)

    users = by_hand(model.user_tower, embedded_by_hand(model.user_tower.embedding.weight))
    vectors = by_hand(model.item_tower, items)
    assert_close((model.user_tower(batch()), model.item_tower(items)), (users, vectors))
    assert_same_function(model, model(batch(), items), (users * vectors).sum(1) / 0.5)


def test_a_bad_id_never_reads_the_next_field_when_compiled():
    torch.compiler.reset()
    compiled = torch.compile(FieldEmbedding(FIELDS, 3), fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError):
        compiled(batch() | {"user": torch.tensor([5, 0, 0])})


def changed(**columns):
    return lambda: FiBiNET(FIELDS, 3, [4])(batch() | columns)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: FiBiNET(2, 3)([torch.zeros(1, 3), torch.zeros(1, 4)]),
            ValueError,
            r"same width.*field 1 has shape \[1, 4\]",
        ),
        (lambda: FiBiNET(2, 3)(torch.zeros(1, 2, 4)), ValueError, r"\[B, 2, 3\]; got \[1, 2, 4\]"),
        (lambda: FiBiNET(1, 3), ValueError, "at least 2"),
        (lambda: FiBiNET([Numeric("a"), Numeric("a")], 3), ValueError, "'a' comes 2 times"),
        (lambda: FiBiNET([3, 4], 3), TypeError, "Categorical, Numeric or MultiValued; got 3"),
        (lambda: MultiValued("a", 3, pooling="max"), ValueError, "pooling must be one of"),
        (
            lambda: FiBiNET(FIELDS, 3)({"user": torch.zeros(1)}),
            ValueError,
            "missing: price, tags, seen",
        ),
        (lambda: FiBiNET(FIELDS, 3)(torch.zeros(1, 4, 3)), TypeError, "number of fields"),
        (
            changed(user=torch.tensor([0, 5, 0])),
            IndexError,
            r"field 'user' holds 5, outside the range \[0, 5\)",
        ),
        (changed(user=torch.zeros(3)), TypeError, "field 'user' must have one of the dtypes"),
        (changed(tags=torch.zeros(3).long()), ValueError, r"field 'tags' must have shape \[B, L\]"),
        (changed(price=torch.zeros(2)), ValueError, "field 'price' .* one B for all fields"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_activation_shift():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(inplace=True), nn.Dropout(0.9))
    model[0].weight.data = torch.tensor([[1.0, 10.0], [-3.0, 0.0]])
    model[1].eval()
    x = torch.tensor([[1.0, 1.0], [3.0, 0.0]])

    def shift(layer):
        return gatekern.activation_shift(
            model, x, layer, lambda x: x * torch.tensor([0.0, 1.0])
        ).tolist()

    assert shift(model[0]) == [-2, 6]
    assert shift(model[2]) == [-2, 0]
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert not model[0]._forward_hooks
    with pytest.raises(ValueError, match="one of the model's modules"):
        shift(nn.ReLU())
