"""A checkpoint records its model's options, and PyTorch's recipe resumes from it."""

import copy
import inspect
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from model_cases import FIELDS, RICH, columns, rich_columns, scrambled
from resuming import BUILD, PHASES, Plain, call, resumed, with_default
from support import assert_identical
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
)
from torch.testing import assert_close

from gatekern import models
from gatekern.io.held import Held
from gatekern.models import FiBiNET
from gatekern.optim import RowwiseAdagrad, TableAdam

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:gatekern. the sel")


@pytest.mark.parametrize("name", BUILD)
def test_a_config_holds_every_argument_as_plain_data(name):
    config = BUILD[name](sparse=True)._config()
    parameters = inspect.signature(getattr(models, name)).parameters
    assert [*config.arguments, "device", "dtype"] == list(parameters)
    assert json.loads(json.dumps(config.arguments)) == config.arguments
    assert (config.format, config.arguments["sparse"]) == (4, True)
    assert config.build({})._config().arguments == config.arguments


def selected(**options):
    (model := BUILD["MultiFS"](**options)).select(keep=1.0)
    return model


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("build", "option", "value"),
    [
        *((BUILD[name], "activation", "tanh") for name in list(BUILD)[1:]),
        (BUILD["FiBiNET"], "senet_activation", "identity"),
        (BUILD["FiBiNET"], "kind", "each"),
        (BUILD["FiBiNETPlus"], "groups", 4),
        (BUILD["TwoTower"], "senet_activation", "relu"),
        (BUILD["TwoTower"], "temperature", 0.05),
        (BUILD["MultiFS"], "tower", "deepfm"),
        (lambda **kw: BUILD["FiBiNET"](**kw).ranker(["user"]), "activation", "gelu"),
        (lambda **kw: selected(**kw).compact(), "activation", "gelu"),
        (lambda **kw: nn.ModuleList([FiBiNET(3, 4, [5], **kw)]), "activation", "tanh"),
    ],
)
def test_other_options_are_refused_by_name_and_nothing_is_loaded(build, option, value, strict):
    for source, model in (build(**{option: value}), build()), (build(), build(**{option: value})):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(RuntimeError, match=f"{option} is .*{value}"):
            model.load_state_dict(source.state_dict(), strict=strict)
        assert_identical(dict(model.state_dict()), dict(before))


def test_a_run_may_go_on_with_other_training_options(tmp_path):
    options = {"dropout": 0.25, "sparse": True, "own_l1": 0.125, "criterion": nn.functional.l1_loss}
    model, other = BUILD["MultiFS"](**options), scrambled(BUILD["MultiFS"]())
    dcp.save(get_model_state_dict(other), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(model), checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    assert (model.own_l1, torch.equal(model.rows("item"), other.rows("item"))) == (0.125, True)


@pytest.mark.parametrize("load", ["load_state_dict", "warm_start"])
def test_an_option_that_nobody_named_keeps_the_default_it_was_trained_with(load, monkeypatch):
    old, batch = scrambled(BUILD["FiBiNET"]()), rich_columns(6)
    with_default(monkeypatch, FiBiNET, senet_activation="identity")
    for _ in range(2):  # and passes it on
        model = BUILD["FiBiNET"]()
        assert model.senet.activation == "identity"
        getattr(model, load)(old.state_dict())
        assert torch.equal(model(batch), old(batch))
        old = model
    with pytest.raises(RuntimeError, match="senet_activation is 'identity'"):
        BUILD["FiBiNET"](senet_activation="identity").load_state_dict(old.state_dict())


def test_a_damaged_or_later_config_is_refused():
    state = (model := BUILD["FiBiNET"]()).state_dict()
    later = state["_extra_state"].clone()
    later[(later == 2 * ord("4") + 1).nonzero()[-1]] += 2
    for config, message in ((later, "format 5: upgrade"), (0 * later, "config, is damaged")):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state | {"_extra_state": config})


@pytest.mark.parametrize(("name", "phase"), PHASES)
@pytest.mark.parametrize(
    ("rule", "sparse"), [(TableAdam, True), (RowwiseAdagrad, True), (TableAdam, False)]
)
def test_pytorchs_recipe_resumes_exactly(name, phase, rule, sparse, tmp_path):
    first, second = resumed(name, phase, rule, tmp_path, sparse=sparse)
    assert_identical(dict(second.state_dict()), dict(first.state_dict()))
    if phase:
        assert second.phase == first.phase
        for each in (first, second):
            each.select(keep=0.4) if phase != "retrain" else None
            each.rewind()
        assert_identical(dict(second.state_dict()), dict(first.state_dict()))


@pytest.mark.parametrize("name", list(BUILD))
def test_it_does_with_pytorchs_adam_too(name, tmp_path):
    first, second = resumed(name, "snapshot" * (name == "MultiFS"), torch.optim.Adam, tmp_path)
    assert_identical(dict(second.state_dict()), dict(first.state_dict()))


def test_pytorchs_adam_resumes_a_retraining_once_the_model_is_loaded(tmp_path):
    (model := selected()).snapshot()
    model.rewind()
    call(model, rich_columns(4), "MultiFS").backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    dcp.load(
        state := {"m": get_model_state_dict(other := BUILD["MultiFS"]())}, checkpoint_id=tmp_path
    )
    set_model_state_dict(other, state["m"])
    new = torch.optim.Adam(other.parameters())
    dcp.load(state := {"o": get_state_dict(other, new)[1]}, checkpoint_id=tmp_path)
    assert_identical(state["o"]["state"], get_state_dict(model, optimizer)[1]["state"])


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: scrambled(BUILD["FiBiNET"]()).ranker(["user"]),
        lambda: scrambled(selected()).compact(dtype=torch.int8),
        lambda: scrambled(selected()).compact(1),
    ],
)
def test_a_frozen_model_loads_by_the_recipe(build, wrap, tmp_path):
    first, second = build(), build()
    for held in (m for m in second.modules() if isinstance(m, Held)):
        held.value.zero_()
    dcp.save(get_model_state_dict(wrap(first)), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(wrap(second)), checkpoint_id=tmp_path)
    set_model_state_dict(wrap(second), state)
    assert_identical(dict(second.state_dict()), dict(first.state_dict()))


def test_a_new_model_saves_and_starts_warm_with_no_code_of_its_own(tmp_path):
    old, batch = scrambled(Plain(FIELDS, 3)), columns(5)
    old.save(tmp_path / "model")
    assert torch.equal(models.load(tmp_path / "model")(batch), old(batch))
    grown, turned = Plain([*FIELDS, RICH[1]], 3), Plain(FIELDS[::-1], 3)
    assert "last.weight" in grown.warm_start(old.state_dict()).loaded
    assert "first.weight" in turned.warm_start(old.state_dict()).fresh  # though its shape fits
    for model in (grown, turned):
        assert_close(model.rows("tags"), old.rows("tags"))
    with pytest.raises(RuntimeError, match="hidden is 7"):
        Plain(FIELDS, 3, 7).load_state_dict(old.state_dict())
