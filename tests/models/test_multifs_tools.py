"""MultiFS and its gates under averaging, pruning, wrappers, copying and tracing."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from edits import AVERAGES, EDITS, adapt, cut
from model_cases import FIELDS, MIXED, columns, module_case, multifs, multifs_batch, scrambled
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from gatekern.models import Categorical, MultiFS
from gatekern.nn import MaskedEmbedding


@pytest.mark.parametrize("options", AVERAGES.values(), ids=AVERAGES)
def test_an_averaged_copy_follows_the_model_or_refuses(options):
    model, batch = multifs(), multifs_batch(MIXED)[:2]

    def averaged(source, copy=None):
        copy = copy or AveragedModel(source, **options)
        for _ in range(3):
            copy.update_parameters(source)
        return copy

    early = averaged(model)
    assert_close(early(*batch), model(*batch))
    model.select()
    with pytest.raises(RuntimeError, match=r"averaged copy cannot follow select\(\)"):
        averaged(model, early).double()(*batch)
    early.float().module.load_state_dict(model.state_dict())
    for each in (early, averaged(model), averaged(model.compact())):
        assert_close(each(*batch), model(*batch))


def test_a_copy_that_is_averaged_through_its_state_dict_refuses_too():
    model, batch = multifs(), multifs_batch(MIXED)[:2]
    early = copy.deepcopy(model)
    model.select()
    for ours, theirs in zip(*(m.state_dict().values() for m in (early, model)), strict=True):
        ours.copy_(0.9 * ours + 0.1 * theirs)
    with pytest.raises(RuntimeError, match="averaged copy cannot follow"):
        early(*batch)


def test_a_compact_models_maps_survive_averaging_and_casting():
    model = scrambled(MultiFS([Categorical("a", 5000)], 2, 2, hidden_dims=[2]))
    model.select()
    compact = model.compact()
    other = AveragedModel(compact, **AVERAGES["ema-buffers"])
    for _ in range(3):
        other.update_parameters(compact)
    other.module.state_dict()["held.row_of._extra_state"].zero_()
    other.type(torch.float16)
    assert_close((other.module.row_of, other.module.kept), (compact.row_of, compact.kept))
    with pytest.raises(RuntimeError, match=r"row_of must be torch\.int32"):
        compact.load_state_dict(
            {k: t.half() for k, t in compact.state_dict().items() if "_of" in k}
        )
    empty = copy.deepcopy(compact).to("meta").to_empty(device="cpu")
    empty.load_state_dict(compact.state_dict())
    assert_close((empty.row_of, empty.kept), (compact.row_of, compact.kept))


@pytest.mark.parametrize("assign", [False, True])
def test_gates_come_back_from_the_meta_device(assign):
    table, inputs = MaskedEmbedding(4, 2, 2), (torch.arange(4), torch.arange(4) % 2)
    other = MaskedEmbedding(4, 2, 2, device="meta")
    other = other if assign else other.to_empty(device="cpu")
    other.load_state_dict(table.state_dict(), assign=assign)
    assert not any(t.is_meta for t in other.buffers())
    assert_close(other(*inputs), table(*inputs))


def test_the_temperature_changes_in_place():
    """A captured CUDA graph reads it at one address."""
    model = multifs()
    buffer, state = dict(model.named_buffers())["embedding.temperature"], multifs().state_dict()
    model.half().float().load_state_dict(state)
    model.embedding.reset_parameters()
    model.anneal(0.5, 16)
    assert buffer is model.embedding.temperature
    assert buffer == 4


@pytest.mark.parametrize("edit", EDITS)
def test_the_life_cycle_of_an_edited_model(edit):
    model, batch = multifs(), multifs_batch(MIXED * 5)
    EDITS[edit](model)

    def step():
        groups = model.parameter_groups(0.1, gate_lr=50)
        assert {p for group in groups for p in group["params"]} == set(model.parameters())
        model(*batch).total.backward()
        torch.optim.SGD(groups).step()

    def weights():
        named = model.named_parameters()
        return {k: p.clone() for k, p in named if "gates" not in k and "threshold" not in k}

    early = weights()
    model.snapshot()
    step()
    assert all(not torch.equal(t, early[k]) for k, t in weights().items() if "embedding" in k)
    kept = model.select().kept
    model.rewind()
    assert_close(weights(), early, rtol=0, atol=0)
    step()
    assert torch.equal(model.selection().kept, kept)
    learning = [p.requires_grad for p in model.parameters()]
    compact = model.compact()
    assert [p.requires_grad for p in model.parameters()] == learning
    assert all(module.training for module in model.modules())
    expected = model(*batch[:2])
    scrambled(model)
    assert_close(compact(*batch[:2]), expected)


def test_pruning_after_the_snapshot_rewinds_under_the_mask():
    model = multifs()
    early = model.embedding.weight.clone()
    model.snapshot()
    cut(scrambled(model).embedding)
    model.select()
    model.rewind()
    assert torch.equal(model.embedding.weight_orig, early)
    assert not model.embedding.weight_mask.all()
    adapt(model.towers[0].output)
    with pytest.raises(RuntimeError, match=r"does not fit the model, at towers\.0\.output"):
        model.rewind()


@pytest.mark.parametrize("change", [lambda t: t + 1, lambda t: t * torch.arange(4.0)[:, None]])
def test_a_hook_that_no_compact_table_can_hold_is_refused(change):
    model = multifs()
    model.select()
    model.embedding.register_forward_hook(lambda _, __, out: change(out))
    with pytest.raises(RuntimeError, match="one row, in every scenario and field"):
        model.compact()


def test_gates_that_are_pruned_can_be_protected_and_budgeted():
    cut((model := multifs()).embedding, "gates")
    kept, batch = model.select({"user": 1}, keep=4).kept, multifs_batch(MIXED)[:2]
    assert (kept[1].all(), kept.any(1).sum()) == (True, 4)
    assert_close(model.compact()(*batch), model(*batch))


def test_a_lambdas_towers_pickle_and_keep_their_shared_layer():
    shared = nn.Linear(12, 4)
    model = multifs(lambda *_: nn.Sequential(nn.Flatten(), shared, nn.Linear(4, 1)))
    model.select()
    compact, batch = model.compact(), multifs_batch(MIXED)[:2]
    assert shared.weight.requires_grad
    assert compact.towers[0][1] is compact.towers[2][1] is not shared
    for each in (model, compact):
        assert_close(pickle.loads(pickle.dumps(each))(*batch), model(*batch))


ROUTED = ["MultiFS", "MultiFS-loss", "MultiFS-selected", "CompactMultiFS"]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* deprecated")
@pytest.mark.parametrize("name", ROUTED)
def test_jit_trace_routes_by_the_batch(name):
    model, draw = module_case(name)

    def batch(scenario):
        inputs, _, *labels = draw(len(scenario))
        return inputs, torch.tensor(scenario), *labels

    traced = torch.jit.trace(model, batch([0, 1]))
    for inputs in map(batch, ([0, 0], [2, 1], MIXED, [2])):
        assert_close(traced(*inputs), model(*inputs))


@pytest.mark.parametrize("name", [*ROUTED, "CompactMultiFS-one"])
def test_fx(name):
    model, draw = module_case(name)
    traced = torch.fx.symbolic_trace(model)
    for each in (traced, pickle.loads(pickle.dumps(traced))):
        assert_close(each(*(inputs := draw(7))), model(*inputs))


def test_an_fx_graph_keeps_the_optional_arguments():
    model, batch = multifs("deepfm"), (*multifs_batch(MIXED), torch.rand(6))
    traced = torch.fx.symbolic_trace(model)
    for count in (2, 3, 4):
        assert_close(traced(*batch[:count]), model(*batch[:count]))
    gradients = (torch.autograd.grad(m(*batch).total, model.parameters()) for m in (traced, model))
    assert_close(*gradients)
    table, inputs = torch.fx.symbolic_trace(model.embedding), (torch.arange(6), batch[1])
    for options in ({}, {"return_shared": True}, {"return_penalties": True}):
        assert_close(table(*inputs, **options), model.embedding(*inputs, **options))


BCE = F.binary_cross_entropy_with_logits


@pytest.mark.parametrize(
    "criterion",
    [
        BCE,
        partial(BCE),
        lambda x, y: BCE(x, y),
        nn.BCEWithLogitsLoss(),
        lambda x, y: BCE(x, y, reduction="none"),
    ],
)
def test_sample_weights(criterion):
    """Whole weights are repeated samples."""
    model, (inputs, scenario, labels) = multifs(), multifs_batch(MIXED)
    weight = torch.tensor([3, 0, 1, 0, 2, 0])
    rows = torch.arange(6).repeat_interleave(weight)
    expected = model({k: t[rows] for k, t in inputs.items()}, scenario[rows], labels[rows])
    model.criterion = criterion
    torch.compiler.reset()
    for each in (model, torch.compile(model, fullgraph=True, backend="eager")):
        assert_close(each(inputs, scenario, labels, sample_weight=weight)[:5], expected[:5])
    del model.criterion
    model.criterion = partial(BCE, weight=weight.float())  # it sees the batch's own order
    assert_close(model(inputs, scenario, labels)[:5], expected[:5])
    assert getattr(criterion, "reduction", "mean") == "mean"


def test_bad_sample_weights():
    model = MultiFS(
        FIELDS, 3, 3, hidden_dims=[2], criterion=lambda x, y: BCE(x, y, reduction="none")[:2]
    )
    inputs, scenario, ones = columns(6), torch.tensor(MIXED), torch.ones(6)
    with pytest.raises(TypeError, match="labels must be given"):
        model(inputs, scenario, sample_weight=ones)
    with pytest.raises(ValueError, match="sample_weight must have shape"):
        model(inputs, scenario, ones, ones[:, None])
    with pytest.raises(ValueError, match="one per sample"):
        model(inputs, scenario, ones, ones)
