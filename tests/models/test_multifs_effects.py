"""A budget ranks ids by their measured effect on the loss, and signs drop a mere bias."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from model_cases import scrambled
from torch.testing import assert_close

from gatekern.models import Categorical, MultiFS, MultiValued, Numeric, load

pytestmark = pytest.mark.filterwarnings("ignore:gatekern. the selection")
EFFECTS = "embedding.selected._extra_state"


def small(**options):
    torch.manual_seed(0)
    fields = [Categorical("a", 8), Categorical("b", 4)]
    model = scrambled(MultiFS(fields, 3, 2, hidden_dims=[6], **options))
    return model, (torch.randint(4, (16, 2)), torch.arange(16) % 2, torch.rand(16).round())


def sums(model):
    return model.state_dict()[EFFECTS]


def searched(sizes, scenarios, draw, steps, lr, anneals=False):
    fields = [Categorical(f"f{i}", n) for i, n in enumerate(sizes)]
    model = MultiFS(fields, 8, scenarios, hidden_dims=[32])
    optimizer = torch.optim.Adam(model.parameter_groups(lr), fused=True)
    for step in range(steps):
        model.anneal(anneals * step / steps)
        optimizer.zero_grad()
        model(*draw()).total.backward()
        optimizer.step()
    return model


def test_the_sums_are_the_manuals_formula():
    model, (ids, scenario, labels) = small(shared_loss=0)
    table, rows = model.embedding, ids + torch.tensor([0, 8])
    x = table(rows, scenario).detach().requires_grad_()
    logits = torch.cat([model.towers[k](x[i, None]).flatten() for i, k in enumerate(scenario)])
    F.binary_cross_entropy_with_logits(logits, labels).backward()
    means = torch.stack([table.weight[:8].mean(0), table.weight[8:].mean(0)])
    masks = x[..., :1] / table.weight[rows, :1]
    effects, expected = (x.grad * (x - masks * means)).sum(2).abs().detach(), torch.zeros(12, 3)
    expected[:, 0] = rows.flatten().bincount(minlength=12) / 16
    expected.index_put_((rows, 1 + scenario[:, None]), effects, accumulate=True)
    model(ids, scenario, labels).total.backward()
    assert expected[:, 1:].max() > 1e-4
    assert_close(sums(model), expected, atol=1e-8, rtol=1e-3)


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("way", ["scaled", "compiled", "fx"])
def test_loss_scaling_and_tracing_change_neither_sums_nor_gradients(way):
    (model, batch), (other, _) = small(), small()
    run, scale = other, 65536.0 if way == "scaled" else 1.0
    if way == "compiled":
        run = torch.compile(other, backend="aot_eager", fullgraph=True)
    elif way == "fx":
        run = torch.fx.symbolic_trace(other)
    for _ in range(2):
        model(*batch).total.backward()
        (run(*batch).total * scale).backward()
    assert sums(model)[:, 1:].any()
    assert_close(sums(other), sums(model), atol=1e-8, rtol=1e-4)
    assert_close(other.embedding.gates.grad / scale, model.embedding.gates.grad)


def test_only_the_backward_of_a_training_loss_is_measured():
    model, batch = small()
    model(*batch)
    model(*batch).logits.sum().backward()
    model(*batch[:2]).sum().backward()
    model.eval()(*batch).total.backward()
    assert not sums(model).any()
    (model.train()(*batch).total * torch.inf).backward()  # as when a scaled loss overflows
    assert not sums(model)[:, 1:].any()


def test_padding_has_no_effect_and_a_number_has_one():
    model = scrambled(
        MultiFS([MultiValued("a", 3, padding_idx=0), Numeric("n")], 2, 1, "deepfm", [4])
    )
    inputs = {"a": torch.tensor([[1, 0], [0, 0]]), "n": torch.tensor([1.0, 2])}
    model(inputs, torch.zeros(2).long(), torch.ones(2)).total.backward()
    assert (sums(model) > 0).tolist() == [[each] * 2 for each in (False, True, False, True)]


def test_the_score_is_the_share_of_the_effect_and_half_that_of_the_use():
    model = MultiFS([Categorical("a", 4)], 2, 2, hidden_dims=[2])
    # Shares of .6 + .1 / 2, 0 + .7 / 2, .25 + .1 / 2 and .15 + .1 / 2.
    sums(model).copy_(torch.tensor([[1.0, 6, 6], [7, 0, 0], [1, 5, 0], [1, 0, 3]]))
    model.embedding.gates.detach()[3] = 9
    for count in (3, 1, 2):
        assert model.select(keep=count).shared.tolist() == [i < count for i in range(4)]


def test_a_scenario_loses_an_id_only_if_gates_effects_and_samples_agree():
    model = MultiFS([Categorical("a", 5), Categorical("b", 2)], 2, 2, hidden_dims=[2])
    sums(model).copy_(torch.tensor([1.0, 9, 0]))[[2, 4], 2] = torch.tensor([9.0, 54])
    model.embedding.gates.detach().copy_(torch.tensor([-1.0, 1, -1]))[1, 2] = 1
    model.embedding.seen.value.copy_(torch.tensor([99, 99, 99, 40, 99, 40, 3]))
    # Id 3 is as id 5, but the second scenario needs its field.
    selection = model.select(keep=7)
    assert selection.shared.tolist() == [False, True, True, True, True, False, True]
    assert selection.kept[[0, 5]].tolist() == [[True, False]] * 2


def test_a_search_resumes_with_its_effects_and_softened_gates_go_on_measuring():
    model, batch = small()
    model(*batch).total.backward()
    first = sums(model).clone()
    model.select(keep=3)
    model.save(file := io.BytesIO())
    model = load(io.BytesIO(file.getvalue())).train()
    model.embedding.hard = False
    model(*batch).total.backward()
    assert_close(sums(model), 2 * first, atol=1e-8, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_earlier_releases_search_goes_on_by_its_logits(tmp_path):
    (model, batch), (paper, _) = small(), small(lazy_penalties=False)
    state = copy.deepcopy(model.state_dict())
    state[EFFECTS], state["embedding._extra_state"][0] = state[EFFECTS].half(), 0
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
    model.load_state_dict(state)
    for each in (model, paper):
        each(*batch).own.backward()
    assert torch.equal(model.embedding.gates.grad, paper.embedding.gates.grad)
    assert not sums(model).any()
    model.embedding.gates.detach()[2] = 9
    assert model.select(keep=1).kept[2].all()


@pytest.mark.parametrize("anneals", [False, True])
def test_noise_that_serves_as_the_towers_bias_is_dropped(anneals):
    """A sixth of the samples are clicks. Ranking and signs must both find the first field."""

    def draw():
        ids = torch.randint(100, (256, 3))
        return ids, torch.randint(2, (256,)), (ids[:, 0] % 2 * 2.0 - 3).sigmoid().bernoulli()

    torch.manual_seed(0)
    model = searched([100] * 3, 2, draw, 1000, 1e-3, anneals)
    kept = model.select().kept.any(1)
    assert kept[100:].sum() <= 10
    assert kept[1:100:2].all() or kept[:100:2].all()  # either half tells the two apart
    assert model.select(keep=100).kept.any(1)[:100].sum() >= 80  # by chance, 33


def test_frequent_users_are_kept_though_only_pairs_predict():
    """Each user clicks five items of their own. The other samples have a random item."""
    torch.manual_seed(0)
    users, items = torch.arange(1.0, 101) ** -0.8, torch.arange(1.0, 1001) ** -1.1
    own = items.expand(100, -1).multinomial(5)

    def draw():
        user, click = users.multinomial(256, True), torch.rand(256) < 0.33
        item = torch.where(click, own[user, torch.randint(5, (256,))], torch.randint(1000, (256,)))
        return torch.stack([user, item], 1), (torch.rand(256) < 0.2).long(), click

    kept = searched([100, 1000], 2, draw, 300, 1e-3, True).select(keep=0.3).kept.all(1)
    assert users[kept[:100]].sum() > 0.9 * users.sum()
