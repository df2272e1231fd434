"""`model.save` and `gatekern.models.load`. test_compact_file.py has more on the file itself."""

import copy
import io
import json
import os

import pytest
import safetensors
import torch
import torch.nn.functional as F
from edits import adapt, cut
from model_cases import (
    FIELDS,
    MODULES,
    columns,
    module_case,
    multifs,
    multifs_batch,
    own_tower,
    scrambled,
)
from rankers import REQUEST, build, draw
from support import assert_identical, output_of, python
from torch import nn
from torch.testing import assert_close

from gatekern import models
from gatekern.models import Categorical, FiBiNET, MultiFS, MultiValued, TwoTower, load

NAMES = [name for name in MODULES if name.partition("-")[0] in models.__all__]
IN_A_NEW_PROCESS = """
import pathlib, sys, torch, gatekern
folder = pathlib.Path(sys.argv[1])
cases = torch.load(folder / "cases")
sys.addaudithook(lambda event, _: event != "pickle.find_class" or 1 / 0)
torch.load = None
for name, (inputs, expected) in cases.items():
    results = gatekern.models.load(folder / name)(*inputs)
    torch.testing.assert_close(results if torch.is_tensor(results) else tuple(results), expected)
print(len(cases))
"""


def reloaded(model, **code):
    model.save(file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()), **code)


def test_every_model_loads_in_a_new_process_with_no_arguments_and_no_pickle(tmp_path):
    every = {name: (case[0], case[1](5)) for name in NAMES for case in [module_case(name)]}
    every["Ranker"] = build(activation="tanh", batch_norm=True).ranker(REQUEST), draw(5)[:1]
    cases = {}
    for name, (model, inputs) in every.items():
        model.save(tmp_path / name)
        results = model.eval()(*inputs)
        cases[name] = inputs, results if torch.is_tensor(results) else tuple(results)
    torch.save(cases, tmp_path / "cases")
    assert output_of(python("-c", IN_A_NEW_PROCESS, tmp_path)) == f"{len(NAMES) + 1}\n"
    with safetensors.safe_open(tmp_path / "Ranker", "pt") as opened:
        config = json.loads(opened.metadata()["gatekern"])
    assert (config["format"], config["model"]) == (4, "Ranker")
    assert config["arguments"]["activation"] == "tanh"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_all_of_the_state_comes_back_and_learns_as_it_did(name, dtype):
    model = module_case(name)[0].to(dtype)
    random_state, loaded = torch.get_rng_state(), reloaded(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_identical(dict(loaded.state_dict()), dict(model.state_dict()))
    learning = [[(k, p.requires_grad) for k, p in m.named_parameters()] for m in (loaded, model)]
    assert learning[0] == learning[1]
    assert not any(t.is_meta for t in loaded.buffers())
    assert not loaded.training


def test_a_search_goes_on_from_its_file_with_the_settings_that_it_had():
    model = MultiFS(FIELDS, 3, 3, own_tower, criterion=F.mse_loss, sparse=True)
    scrambled(model)(*(batch := multifs_batch([0, 1, 2, 0])))
    model.snapshot()
    scrambled(model).anneal(0.5)
    model.shared_l1 = 0.25
    loaded = reloaded(model, tower=own_tower).train()
    assert_close(loaded(*batch), model(*batch))
    for each in (model, loaded):
        each.select(keep=7)
        each.rewind()
    assert_identical(dict(loaded.state_dict()), dict(model.state_dict()))
    assert loaded.embedding.sparse


def test_code_of_your_own_is_asked_for_and_checked():
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))
    model, batch = MultiFS(FIELDS, 3, 3, own_tower, criterion=criterion), multifs_batch([0, 1])
    code = {"tower": own_tower, "criterion": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.0))}
    assert_close(reloaded(scrambled(model), **code)(*batch), model.eval()(*batch))
    for change, message in [
        ({"criterion": None}, "has a criterion of your own"),
        ({"tower": lambda *sizes: own_tower(*sizes).append(nn.Tanh())}, "predict differently"),
        ({"tower": lambda *sizes: own_tower(*sizes)[:2]}, "does not fit"),
        ({"dropout": 0.5}, "has no dropout of your own"),
    ]:
        with pytest.raises(ValueError, match=message):
            reloaded(model, **code | change)


def test_a_table_that_towers_share_is_written_once():
    user, item = [MultiValued("seen", 10_000, shares="item")], [Categorical("item", 10_000)]
    TwoTower(user, item, 16, [2]).save(file := io.BytesIO())
    assert file.tell() < 1.1 * 10_000 * 16 * 4


@pytest.mark.parametrize("change", [cut, adapt])
@pytest.mark.parametrize("path", ["embedding.weight", "dense.1", "head.2.weight"])
def test_pruning_and_parametrisations_are_saved_as_plain_weights(change, path):
    model, (owner, _, name) = module_case("FiBiNET")[0], path.rpartition(".")
    change(model.get_submodule(owner), name)
    assert_close(reloaded(scrambled(model))(batch := columns(5)), model(batch))


class Calibrated(FiBiNET):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: setattr(m, "__class__", Calibrated), "the model was edited: it is a Calibrated"),
        (lambda m: m.senet.register_forward_hook(print), "senet was edited: it has a hook"),
        (lambda m: setattr(m.senet, "squeeze", "max"), "senet was edited: it has another squeeze"),
        (
            lambda m: setattr(m.senet, "forward", abs),
            "senet was edited: it has a forward of its own",
        ),
        (lambda m: m.head.append(nn.Sigmoid()), "head was edited: it has other layers"),
        (lambda m: setattr(m.senet, "reduce", nn.Linear(4, 1)), r"senet\.reduce\.bias was edited"),
        (lambda m: setattr(m, "bias", nn.Parameter(torch.ones(1))), "bias .* another shape"),
        (lambda m: m.embedding.layout.__init__(FIELDS[::-1], 6), "would not load.*other fields"),
        (lambda m: m.head.to("meta"), r"cannot hold head\..*meta"),
    ],
)
def test_an_edit_that_the_file_would_lose_is_refused_by_name(edit, message, tmp_path):
    edit(model := module_case("FiBiNET")[0])
    with pytest.raises(ValueError, match=message):
        model.save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_damage_anywhere_is_refused_by_name(tmp_path):
    multifs().save(path := tmp_path / "model")
    whole = path.read_bytes()
    for i in range(0, len(whole), 151):
        for contents in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(contents)
            with path.open("rb") as file, pytest.raises(ValueError, match=f"^{path} is not a read"):
                load(file if i % 2 else path)


def test_a_later_format_asks_for_an_upgrade(monkeypatch):
    multifs().save(file := io.BytesIO())
    monkeypatch.setattr("gatekern.io.file.FORMAT", 2)
    with pytest.raises(ValueError, match="format 4: upgrade gatekern"):
        load(io.BytesIO(file.getvalue()))


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    (model := module_case("FiBiNET")[0]).save(path := tmp_path / "model")
    loaded = load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(loaded(batch := columns(3)), model(batch))
    assert reloaded(model, map_location="meta").bias.is_meta


def test_a_gates_scale_is_an_edit_unless_it_is_state():
    (model := models.POSO(FIELDS, 4, ["user"], [3])).body.gates[0].scale = 1.0
    with pytest.raises(ValueError, match=r"body\.gates\.0 was edited: it has another scale"):
        model.save(io.BytesIO())
    (model := multifs()).embedding.scale = 3.0
    assert reloaded(model).embedding.scale == 3


def test_a_norms_eps_is_an_edit():
    (model := FiBiNET(FIELDS, 4, [3], batch_norm=True)).head[0].norm.eps = 0.1
    with pytest.raises(ValueError, match="has another eps"):
        model.save(io.BytesIO())


def test_a_tower_that_is_off_by_a_hundredth_is_refused():
    def scaled(*sizes):
        (tower := own_tower(*sizes)).register_forward_hook(lambda _, __, out: 1.01 * out)
        return tower

    with pytest.raises(ValueError, match="predict differently"):
        reloaded(scrambled(MultiFS(FIELDS, 3, 3, own_tower)), tower=scaled)


def test_a_weight_and_its_transpose_are_two_tensors():
    model = FiBiNET(FIELDS, 4, [3], reduction_ratio=1)
    model.senet.expand.weight = nn.Parameter(model.senet.reduce.weight.detach().T)
    assert torch.equal(reloaded(model).senet.expand.weight, model.senet.reduce.weight.T)


def test_a_deep_copy_keeps_its_own_code():
    code = {"tower": own_tower, "criterion": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))}
    model, batch = MultiFS(FIELDS, 3, 3, **code).eval(), multifs_batch([0, 1])
    assert_close(reloaded(copy.deepcopy(model), **code)(*batch), model(*batch))


def test_a_new_file_follows_the_umask_and_a_pipe_stays_one(tmp_path):
    model, before = FiBiNET(FIELDS, 2, [2]), os.umask(0o027)
    try:
        model.save(tmp_path / "file")
    finally:
        os.umask(before)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        model.save(tmp_path / "pipe")  # it fits in the pipe's buffer
        assert_identical(load(reader).state_dict(), model.state_dict())
