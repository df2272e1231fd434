"""MultiFS finds planted features at its defaults."""

import pytest
import torch

from gatekern.models import Categorical, MultiFS

SHARED, NOISE, STEPS = -1, -2, 700
OWNERS = torch.tensor([SHARED] * 2 + [0, 0, 1, 1, 2, 2] + [NOISE] * 4)


def searched(values, batch, anneals, in_time_order=False):
    fields = [Categorical(f"f{i}", values) for i in range(len(OWNERS))]
    model, effects = MultiFS(fields, 8, 3, hidden_dims=[32]), torch.randint(2, (values, 12)) * 2 - 1
    optimizer = torch.optim.Adam(model.parameter_groups(3e-3), fused=True)
    for step in range(STEPS):
        model.anneal(anneals * step / STEPS)
        ids, scenario = torch.randint(values, (batch, 12)), torch.randint(3, (batch,))
        if in_time_order:  # each fifth of the log has new ids in the shared fields
            ids[:, :2] = ids[:, :2] % (values // 5) + 5 * step // STEPS * (values // 5)
        used = (OWNERS == SHARED) | (scenario.unsqueeze(1) == OWNERS)
        labels = (effects.gather(0, ids) * used).sum(1).sigmoid().bernoulli()
        optimizer.zero_grad()
        model(ids, scenario, labels).total.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("values", "batch", "anneals"),
    [(50, 512, False), (50, 512, True), pytest.param(2500, 2048, False, marks=pytest.mark.slow)],
)
def test_each_scenario_keeps_its_own_ids(values, batch, anneals):
    model, owner = searched(values, batch, anneals), OWNERS.repeat_interleave(values)
    own = owner.unsqueeze(1) == torch.arange(3)
    for keep in (None, 8 * values):
        kept = model.select(keep=keep).kept.float()
        assert kept[owner == SHARED].mean() > 0.9
        assert kept[own].mean() > 0.95
        assert kept[(owner >= 0).unsqueeze(1) & ~own].mean() < 0.1
        assert kept[owner == NOISE].amax(1).mean() < 0.06


@pytest.mark.parametrize("anneals", [False, True])
def test_the_newest_ids_of_a_log_in_time_order_are_kept(anneals):
    kept = searched(250, 512, anneals, True).select(keep=2 / 3).kept.any(1).view(12, 250).float()
    assert kept[:2, 200:].mean() > 0.95
    assert kept[OWNERS == NOISE].mean() < 0.05


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_the_penalties_wait_for_an_id_to_come(compiled):
    model = MultiFS([Categorical("a", 4)], 2, 2, hidden_dims=[2])
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for ids, moved in (([1, 1], [0, 1, 0, 0]), ([3, 3], [0, 1, 0, 1])):
        loss = run(torch.tensor(ids).unsqueeze(1), torch.arange(2), torch.ones(2))
        (grad,) = torch.autograd.grad(loss.l1 + loss.orthogonality, model.embedding.gates)
        assert (grad > 0).all(1).tolist() == (grad != 0).any(1).tolist() == moved


def test_a_resumed_search_keeps_its_penalties_and_a_warm_start_does_not():
    old, new, same = (MultiFS([Categorical("a", n)], 2, 2, hidden_dims=[2]) for n in (4, 8, 4))
    new.warm_start(old.state_dict())
    assert old.shared_l1 == 2 * new.shared_l1
    (state := old.state_dict())["_extra_state"] = new.get_extra_state()  # with another default
    same.load_state_dict(state)
    assert same.shared_l1 == new.shared_l1
