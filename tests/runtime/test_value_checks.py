"""Bad values that eager mode refuses also fail in a compiled or exported graph."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import gatekern
from gatekern.models import Categorical, FieldEmbedding, MultiFS, TwoTower
from gatekern.runtime import checks

FIELDS = [Categorical("a", 3), Categorical("b", 3)]
IDS, PAIR = torch.tensor([[0, 1], [2, 0]]), torch.tensor([0, 1])


def frequency():
    model = TwoTower(FIELDS[:1], FIELDS[1:], 2, [2])
    return model, (IDS[:, :1], IDS[:, 1:], PAIR), PAIR + 1, [PAIR, -1 - PAIR]


def ids():
    """Neither bad id leaves the table: each would read the other field's rows."""
    bad = torch.tensor([[[3, 0], [0, 0]], [[0, -1], [0, 0]]])
    return FieldEmbedding(FIELDS, 2), (), IDS, bad.unbind()


def group():
    gate = gatekern.nn.POSOGate(code_dim=2, features=2)
    return gate, (torch.ones(2, 2), torch.ones(2, 2)), PAIR, [PAIR + 1, PAIR - 1]


def masked_scenario():
    return gatekern.nn.MaskedEmbedding(3, 2, 2), (IDS,), PAIR, [PAIR + 1, PAIR - 1]


def routed_scenario():
    return MultiFS(FIELDS, 2, 2, hidden_dims=[2]), (IDS,), PAIR, [PAIR + 1, PAIR - 1]


def foreign_scenario():
    (model := MultiFS(FIELDS, 2, 2, hidden_dims=[2])).select()
    return model.compact(scenario=1), (IDS,), PAIR * 0 + 1, [PAIR]


def compiled(model, _):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def exported(model, inputs):
    return torch.export.export(model, inputs).module()


@pytest.mark.parametrize("graph_of", [compiled, exported])
@pytest.mark.parametrize(
    "case", [frequency, ids, group, masked_scenario, routed_scenario, foreign_scenario]
)
@torch.no_grad()
def test_a_graph_refuses_what_eager_mode_does(case, graph_of):
    model, others, good, bad_values = case()
    graph = graph_of(model.eval(), (*others, good.clone()))
    torch.testing.assert_close(graph(*others, good), model(*others, good))
    for bad in bad_values:
        with pytest.raises((ValueError, IndexError)):
            model(*others, bad)
        with pytest.raises((RuntimeError, IndexError), match=r"frequency|range|bounds|scenario"):
            graph(*others, bad)


def test_an_exported_averaged_copy_does_not_go_on_with_soft_gates():
    averaged = AveragedModel(table := gatekern.nn.MaskedEmbedding(3, 2, 2))
    table.hard = True
    averaged.update_parameters(table)
    with pytest.raises(RuntimeError, match="averaged copy cannot follow"):
        exported(averaged.module, (IDS, PAIR))(IDS, PAIR)


class Root(nn.Module):
    def forward(self, x):
        checks.require(x >= 0, "x is negative")
        return x.sqrt()


def test_a_requirement_holds_under_vmap():
    root, x = torch.vmap(Root()), torch.tensor([4.0, 9.0])
    assert root(x).tolist() == compiled(root, None)(x).tolist() == [2, 3]
    with pytest.raises(ValueError, match="x is negative"):
        root(x - 5)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_loss_refuses_a_frequency_of_zero():
    model, others, good, _ = frequency()
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.jit.trace(model, (*others, good))(*others, PAIR)


def test_a_requirement_on_a_device_reads_nothing_on_the_host():
    assert torch.vmap(Root())(Root()(torch.ones(2, device="meta"))).is_meta
