"""A model's fields are its constructor's, whatever is loaded, averaged or cast."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from model_cases import FIELDS, module_case, scrambled
from support import ROOT
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import set_model_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from gatekern.models import (
    Categorical,
    FiBiNET,
    FieldEmbedding,
    MultiValued,
    Numeric,
    TwoTower,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
with_fields = pytest.mark.parametrize("name", ["FieldEmbedding", "FiBiNET", "TwoTower"])
builders = pytest.mark.parametrize(
    "build",
    [
        lambda fields: FieldEmbedding(fields, 3),
        lambda fields: FiBiNET(fields, 3, [4]),
        lambda fields: TwoTower(2, fields, 3, [4]),
    ],
    ids=["FieldEmbedding", "FiBiNET", "TwoTower"],
)
A, B, TAGS = Categorical("a", 10), Categorical("b", 20), MultiValued("tags", 4)


def stored(version, name):
    """Format 1 is the first release's, and format 2 has the record of the fields."""
    return torch.load(ROOT / f"tests/stored/fields-{version}.bin", weights_only=True)[name]


@with_fields
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("assign", [False, True])
def test_stored_checkpoints_load_strictly(name, version, assign):
    with torch.device("meta" if assign else "cpu"):
        model, _ = module_case(name)
    sample = stored(version, name)
    model.load_state_dict(sample["state"], assign=assign)
    assert_close(model(*sample["inputs"]), sample["results"])
    assert [key for key, _ in model.named_parameters()] == sample["order"]


@builders
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        ([A, B], [B, A], "'b' stands where the checkpoint has 'a'"),
        ([A, replace(A, name="c")], [replace(A, name="c"), A], "'c' stands where"),
        ([A, B], [Categorical("a", 11), Categorical("b", 19)], "'a' has rows = 11 .* 10"),
        ([A, B], [A, B, TAGS], "'tags' is not in the checkpoint"),
        ([A, B, TAGS], [A, B], "'tags' is not in the model"),
        ([A, Numeric("n")], [A, Categorical("n", 1)], "'n' has kind"),
        ([A, TAGS], [A, replace(TAGS, padding_idx=None)], "'tags' has padding_idx"),
        ([A, TAGS], [A, replace(TAGS, pooling="sum")], "'tags' has pooling"),
    ],
)
def test_other_fields_are_refused_by_name_and_nothing_is_loaded(build, strict, saved, own, message):
    state, model = dict(scrambled(build(saved)).state_dict()), build(own)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, strict=strict)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_format_1_is_refused_for_other_sizes():
    with pytest.raises(RuntimeError, match="'seen' has rows = 3 in the model, and 5"):
        FieldEmbedding(FIELDS[::-1], 5).load_state_dict(stored(1, "FieldEmbedding")["state"])


def test_a_missing_or_damaged_record():
    model = FieldEmbedding([A], 3)
    state = model.state_dict()
    with pytest.raises(RuntimeError, match=r"Missing key.*layout"):
        model.load_state_dict({"weight": state["weight"]})
    state["layout._extra_state"].zero_()
    with pytest.raises(RuntimeError, match="list of fields, is damaged"):
        model.load_state_dict(state)


@pytest.mark.parametrize("version", [1, 2])
def test_all_but_the_tables_loads_into_grown_fields(version):
    model = FiBiNET([replace(FIELDS[0], num_values=7), *FIELDS[1:]], 6, [7, 8])
    sample = stored(version, "FiBiNET")
    state = {
        k: t for k, t in sample["state"].items() if k not in ("embedding.weight", "linear.weight")
    }
    assert len(model.load_state_dict(state, strict=False).missing_keys) == 2
    assert torch.equal(model.dense[0], state["dense.0"])
    batch = sample["inputs"][0] | {"user": torch.full((4,), 6), "price": torch.ones(4)}
    assert torch.equal(model.embedding(batch)[0, :2], model.embedding.weight[6:8])


@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize("average", [None, get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"])
def test_an_averaged_model_reads_the_same_rows(use_buffers, average):
    model = FieldEmbedding([Categorical("a", 3), Categorical("b", 9)], 2)
    averaged = AveragedModel(model, multi_avg_fn=average, use_buffers=use_buffers)
    for _ in range(3):
        averaged.update_parameters(model)
    assert_close(averaged(torch.tensor([[0, 1]]))[0], model.weight[[0, 4]])


@with_fields
@pytest.mark.parametrize(
    "change",
    [
        lambda t: (t + t + t) / 3,
        lambda t: (0.9 * t + 0.1 * t).to(t.dtype),
        lambda t: t if t.is_floating_point() else t.bfloat16(),
    ],
    ids=["mean", "truncated", "cast"],
)
def test_arithmetic_on_a_whole_state_dict(name, change):
    (model, draw), (other, _) = module_case(name), module_case(name)
    other.load_state_dict({key: change(t) for key, t in model.state_dict().items()})
    inputs = draw(5)
    assert_close(other(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


@with_fields
def test_to_empty_and_casting_every_tensor(name):
    model, draw = module_case(name)
    with torch.device("meta"):
        empty, _ = module_case(name)
    empty.to_empty(device="cpu").type(torch.float32)
    for ours, theirs in zip(empty.parameters(), model.parameters(), strict=True):
        ours.detach().copy_(theirs)
    inputs = draw(5)
    assert torch.equal(empty(*inputs), model(*inputs))


@pytest.mark.parametrize("version", [1, 2])
def test_distributed_checkpoints(version, tmp_path):
    sample, (model, _) = stored(version, "FiBiNET"), module_case("FiBiNET")
    dcp.save(sample["state"], checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")
    set_model_state_dict(model, state)
    assert_close(model(*sample["inputs"]), sample["results"])


def test_no_padding_stays_no_padding():
    field = MultiValued("tags", 3, pooling="sum", padding_idx=None)
    model = scrambled(FiBiNET([A, copy.deepcopy(field)], 2, [4]))
    for table in (model.embedding, model.linear):
        rows = table({"a": torch.tensor([0]), "tags": torch.tensor([[0, 2]])})
        assert_close(rows[0, 1], table.weight[10] + table.weight[12])
