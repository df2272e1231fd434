"""At their defaults, the models predict what a new user would expect."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from model_cases import GATED, longer, one_user, selected_multifs

from gatekern.models import (
    Categorical,
    Dense,
    FiBiNET,
    FiBiNETPlus,
    FieldEmbedding,
    MultiFS,
    MultiValued,
    Numeric,
    TwoTower,
    export,
)
from gatekern.nn import MaskedEmbedding, SENet

TEN = [Categorical(f"f{i}", 100) for i in range(10)]


def trained(model, draw, steps=300):
    """Its logits in eval mode for a new batch, and that batch's labels."""
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        *inputs, labels = draw(256)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(*inputs), labels).backward()
        optimizer.step()
    *inputs, labels = draw(4000)
    return model.eval()(*inputs).detach(), labels


@pytest.mark.parametrize(
    ("seed", "build", "arrange"),
    [
        *((s, lambda **kw: FiBiNET(TEN, 16, **kw), lambda ids: [ids]) for s in range(3)),
        (0, lambda **kw: TwoTower(TEN[:5], TEN[5:], 16, **kw), lambda ids: ids.chunk(2, 1)),
        (0, lambda **kw: MultiFS(TEN, 16, 2, **kw), lambda ids: [ids, ids[:, 0] % 2]),
    ],
)
def test_batch_norm_is_calibrated_in_eval_mode(seed, build, arrange):
    torch.manual_seed(seed)
    effects = torch.randn(10, 100) / 2

    def draw(batch):
        ids = torch.randint(100, (batch, 10))
        return *arrange(ids), (effects[range(10), ids].sum(1) - 1).sigmoid().bernoulli()

    logits, labels = trained(build(hidden_dims=[64, 32], batch_norm=True), draw)
    assert abs(logits.sigmoid().mean() - labels.mean()) < 0.04
    assert F.binary_cross_entropy_with_logits(logits, labels) < 0.58  # the rate alone gives 0.65


@pytest.mark.parametrize(("low", "high", "cut"), [(18, 80, 49), (0, 5000, 1000), (-3, 3, 1)])
@pytest.mark.parametrize("field", [Numeric("age"), Dense("age", 1)])
def test_fibinet_plus_sees_a_numbers_size(field, low, high, cut):
    def draw(batch):
        age = low + (high - low) * torch.rand(batch)
        inputs = {"f0": torch.randint(100, (batch,)), "f1": torch.randint(100, (batch,))}
        return inputs | {"age": age[:, None] if field.dim else age}, (age > cut).float()

    logits, labels = trained(FiBiNETPlus([*TEN[:2], field], 16, [64, 32]), draw, 200)
    assert ((logits > 0) == labels).float().mean() > 0.95


def test_no_field_starts_with_a_dead_gate():
    model, ids = FiBiNET(TEN[:3], 16, [8]), torch.randint(100, (512, 3))
    for senet in (model.senet, SENet(3)):
        senet.expand.weight.detach().fill_(-1)  # the draw that would kill every ReLU gate
        assert senet.importances(model.embedding(ids)).min() > 0.4


def test_a_senet_keeps_the_gates_that_it_was_trained_with():
    old, x = SENet(4, 1, activation="relu"), torch.randn(9, 4, 3)
    del (state := old.state_dict())["_extra_state"]
    state._metadata[""]["version"] = 1  # as 0.1.0 wrote it
    first, second, bare, named = (
        SENet(4, 1),
        SENet(4, 1),
        SENet(4, 1),
        SENet(4, 1, activation="identity"),
    )
    with warnings.catch_warnings(action="error"):
        first.load_state_dict(state)
        second.load_state_dict(first.state_dict())
        named.load_state_dict(state)
    with pytest.warns(UserWarning, match=r"get 0.1.0's activation='relu'"):
        bare.load_state_dict(dict(state))
    assert [torch.equal(each(x), old(x)) for each in (first, second, bare, named)] == [1, 1, 1, 0]
    with pytest.raises(RuntimeError, match="activation is 'sigmoid' in the model, and 'relu'"):
        SENet(4, 1).load_state_dict(old.state_dict())


@pytest.mark.parametrize("fields", [TEN, 10])
def test_part_of_a_new_checkpoint_is_not_taken_for_an_old_one(fields):
    state = (model := FiBiNET(fields, 2, [4])).state_dict()
    for dropped in ("_extra_state", ("_extra_state", "senet.", "embedding.", "linear.")):
        part = {key: t for key, t in state.items() if not key.startswith(dropped)}
        model.load_state_dict(part, strict=False)
        assert model.senet.activation == "sigmoid"
    if fields is TEN:
        with pytest.warns(UserWarning, match="name senet_activation in the constructor"):
            model.load_state_dict(dict(model.named_parameters()), strict=False)


@pytest.mark.parametrize("kind", [Categorical, MultiValued])
def test_a_new_user_is_predicted_at_the_click_rate(kind):
    def draw(batch, users=None):
        users = torch.randint(1, 50, (batch,)) if users is None else users
        inputs = {"user": users if kind is Categorical else users[:, None]}
        inputs["f0"] = torch.randint(100, (batch,))
        return inputs, torch.where(users % 5 == 0, 0.7, 0.06).bernoulli()

    model = FiBiNET([kind("user", 50, unknown="row"), TEN[0]], 8, [32])
    labels = trained(model, draw, 600)[1]
    new = model(draw(500, torch.full((500,), 77))[0]).sigmoid().mean()
    assert abs(new - labels.mean()) < 0.05


@pytest.mark.usefixtures("_fresh_compiler")
def test_only_training_reads_known_ids_as_unknown():
    embed = FieldEmbedding([TEN[0], Categorical("a", 3, unknown="row", unknown_rate=0.25)], 1)
    embed.weight.detach().zero_()[103] = 1
    ids = torch.zeros(4000, 2).long()
    for call in (embed, torch.compile(embed, fullgraph=True, backend="eager")):
        embed.train()
        assert call(ids).mean(0).flatten().tolist() == [0, pytest.approx(0.25, abs=0.03)]
        with torch.no_grad():
            assert not call(ids).any()
        embed.eval()
        assert not call(ids).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("batch", [500, 4096])
@pytest.mark.parametrize("masked", [False, True])
def test_a_half_precision_rows_gradient_is_summed_in_float32(masked, batch, sparse, dtype):
    if masked:
        table, ids = MaskedEmbedding(1, 2, 1, sparse=sparse, dtype=dtype), torch.zeros(batch).long()
        table(ids, ids).sum().backward()
    else:
        table = FieldEmbedding([Numeric("n")], 2, sparse=sparse, dtype=dtype)
        table({"n": torch.ones(batch)}).sum().backward()
    grad = table.weight.grad.coalesce().values() if sparse else table.weight.grad
    assert grad.tolist() == [[batch, batch]]


def test_an_exported_program_takes_its_fields_in_any_order():
    compact = selected_multifs(GATED).compact()
    program = export(compact, one_user(3), scenario=torch.arange(3)).module()
    batch, scenario = longer([one_user(7)])[0], torch.arange(7) % 3
    got = program(scenario=scenario, **dict(reversed(batch.items())))
    torch.testing.assert_close(got, compact(batch, scenario))


def test_a_budget_with_no_search_warns():
    with pytest.warns(UserWarning, match="no search has ranked the ids"):
        MultiFS(TEN, 2, 2, hidden_dims=[2]).select(keep=0.5)


def test_compact_does_not_drop_a_hook_on_the_model():
    (model := selected_multifs()).register_forward_hook(lambda _, __, logits: 2 * logits)
    with pytest.raises(RuntimeError, match="would lose a hook on the model"):
        model.compact()


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_compiled_averaged_copy_does_not_go_on_with_soft_gates():
    averaged = torch.optim.swa_utils.AveragedModel(table := MaskedEmbedding(3, 2, 2))
    compiled, ids = torch.compile(averaged, fullgraph=True, backend="aot_eager"), torch.arange(2)
    compiled(ids, ids)
    table.hard = True
    averaged.update_parameters(table)
    with pytest.raises(RuntimeError, match="averaged copy cannot follow"):
        compiled(ids, ids)
