"""A compact model's file: it loads as it was saved, or says why not."""

import copy
import io
import os
import resource
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from edits import AVERAGES, EDITS, cut
from model_cases import FIELDS, MIXED, multifs, multifs_batch, scrambled, selected_multifs
from support import ROOT
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch.utils.serialization import config

from gatekern.models import Categorical, MultiFS, MultiValued, load

STORED = ROOT / "tests/stored"


def reloaded(compact, **options):
    compact.save(file := io.BytesIO())
    file.seek(0)
    return load(file, **options)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    compact, path = selected_multifs().compact(), tmp_path / "model.pt"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            compact.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(p, p.read_bytes()) for p in tmp_path.iterdir()] == [(path, b"old")]


def test_saving_keeps_a_link(tmp_path):
    path, link = tmp_path / "model.pt", tmp_path / "link.pt"
    path.touch()
    link.symlink_to(path)
    selected_multifs().compact(1).save(os.fspath(link))
    assert link.is_symlink()
    assert load(path).scenario == 1
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "none.pt")


@pytest.mark.parametrize("sample", ["compact-1.bin", "compact-1-answers.bin"])
def test_damage_is_named_or_harmless(sample, tmp_path):
    whole, path = (STORED / sample).read_bytes(), tmp_path / "model.pt"
    expected = torch.load(STORED / "checkpoint-1.bin", weights_only=True)
    attributes = whole.rindex(b"PK\1\2", 0, whole.rindex(b"/data/0")) + 38
    files = [whole, whole[:attributes] + b"\x10" + whole[attributes + 1 :]]
    for i in range(0, len(whole), 301):
        files += [whole[:i], whole[:i] + bytes(512) + whole[i + 512 :]]
        files.append(whole[:i] + bytes([whole[i] ^ 16]) + whole[i + 1 :])
    refusals = []
    for contents in files:
        path.write_bytes(contents)
        try:
            assert_close(load(path)(*expected["inputs"]), expected["logits"])
        except ValueError as error:
            assert contents is not whole
            refusals.append(str(error))
    assert len(refusals) > len(files) * 2 / 3
    assert all(message.startswith(f"{path} is not a readable") for message in refusals)


def test_switching_checksums_off_neither_loses_a_file_nor_hides_damage(tmp_path):
    compact, path = selected_multifs().compact(), tmp_path / "model.pt"
    with config.patch({"save.compute_crc32": False}):
        torch.save(torch.load(STORED / "compact-1.bin"), path)
        assert len(load(path).towers) == 3
        compact.save(path)
    path.write_bytes(path.read_bytes().replace(compact.weight[1].numpy().tobytes(), bytes(12)))
    with pytest.raises(ValueError, match="its part weight is damaged"):
        load(path)


@dataclass(frozen=True)
class Described(Categorical):
    meaning: str = ""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_unusual_settings_come_back(dtype):
    tags = MultiValued(np.str_("tags"), 4, pooling=np.str_("sum"), padding_idx=None)
    model = MultiFS([tags, Described("a", 3)], np.int64(3), 2, np.str_("dcn"), np.array([4]))
    scrambled(model).to(dtype).select({"tags": 3})
    batch = {"tags": torch.tensor([[3, 3], [0, 1]]), "a": torch.arange(2)}, torch.arange(2)
    assert_close(reloaded(model.compact())(*batch), model(*batch))


@pytest.mark.parametrize("key", ["weight", "row_of", "kept"])
def test_a_missing_part_of_the_table_is_named(key):
    contents = torch.load(STORED / "compact-1.bin")
    del contents["state"][key]
    torch.save(contents, file := io.BytesIO())
    file.seek(0)
    with pytest.raises(ValueError, match=f"not a readable model.*{key}"):
        load(file)


def test_an_earlier_file_with_no_padding():
    contents = torch.load(STORED / "compact-1.bin")
    contents["fields"][2][1]["padding_idx"] = -1  # as it was written for None
    torch.save(contents, file := io.BytesIO())
    file.seek(0)
    assert load(file).layout.fields[2] == MultiValued("tags", 4, padding_idx=None)


def test_what_would_not_load_is_not_saved():
    class Noting(nn.Linear):
        def get_extra_state(self):
            return {"note": np.int64(0)}

    model = multifs(lambda *_: nn.Sequential(nn.Flatten(), Noting(12, 1)))
    with pytest.raises(ValueError, match=r"only tensors, and towers\.0\.1\._extra_state is a dict"):
        model.save(io.BytesIO())


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_loads_the_same_or_is_not_saved(edit, tmp_path):
    model, batch = multifs(), multifs_batch(MIXED)[:2]
    EDITS[edit](model)
    model.select()
    if edit in ("hooked tower", "edited tower"):
        with pytest.raises(ValueError, match=r"towers\.1\S* was edited"):
            model.compact().save(tmp_path / "model.pt")
        assert not any(tmp_path.iterdir())
    else:
        assert_close(reloaded(model.compact())(*batch), model(*batch))


def test_own_towers_that_are_lazy_and_then_pruned():
    def tower(*_):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(1))

    model, batch = MultiFS(FIELDS, 3, 3, tower), multifs_batch(MIXED)[:2]
    model(*batch)
    cut(scrambled(model).towers[1][1])
    model.select()
    loaded = reloaded(model.compact(), tower=tower)
    assert_close(loaded(*batch), model(*batch))
    assert not any(p.requires_grad for p in loaded.parameters())


def test_loading_checks_the_towers_and_leaves_their_functions_layers_alone():
    shared, batch = nn.Linear(12, 4), multifs_batch(MIXED)[:2]

    def towers(activation):
        return lambda *_: nn.Sequential(nn.Flatten(), shared, activation(), nn.Linear(4, 1))

    model = multifs(towers(nn.ReLU))
    model.select()
    compact, weight = model.compact(), nn.init.ones_(shared.weight)
    random_state = torch.get_rng_state()
    assert_close(reloaded(compact, tower=towers(nn.ReLU))(*batch), compact(*batch))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (shared.weight is weight, weight.requires_grad, weight.min()) == (True, True, 1)
    with pytest.raises(ValueError, match="towers that predict differently"):
        reloaded(compact, tower=towers(nn.Tanh))


def test_a_state_dict_of_another_kind_is_refused():
    model = multifs()
    model.embedding.gates.detach()[:, 1:] = -1  # so that all shapes match
    model.select()
    state, other = model.compact(0).state_dict(), model.compact(1)
    before = copy.deepcopy(other.state_dict())
    for strict in (True, False):
        with pytest.raises(RuntimeError, match="scenario is 1 in the model, and 0"):
            other.load_state_dict(state, strict=strict)
    for source, target, message in [
        (model.compact(), other, "num_towers is 1 in the model, and 3"),
        (other, model.compact(), "num_towers is 3 in the model, and 1"),
        (model.compact(1, dtype=torch.int8), other, "row_dtype is None in the model, and 'int8'"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(source.state_dict(), strict=False)
    assert_close(other.state_dict(), before)


@pytest.mark.parametrize("only", [None, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("own", [torch.float32, torch.bfloat16])
def test_narrow_rows_predict_as_the_rounded_table_does(own, dtype, only):
    model, batch = selected_multifs().to(own), multifs_batch(MIXED if only is None else [1] * 6)[:2]
    weight = model.embedding.weight.detach()
    weight[3], weight[4] = 0, weight[4] / 1000
    compact = model.compact(only, dtype=dtype)
    if dtype == torch.int8:
        peak = weight.abs().amax(1, keepdim=True)
        weight.copy_((weight.float() / peak * 127).nan_to_num().round().to(own) / 127 * peak)
    else:
        weight.copy_(weight.half())
    averaged = AveragedModel(compact, **AVERAGES["ema-buffers"])
    for _ in range(3):
        averaged.update_parameters(compact)
    empty = copy.deepcopy(compact).to("meta").to_empty(device="cpu")
    empty.load_state_dict(compact.state_dict())
    for each in (compact, reloaded(compact), empty, averaged.module):
        assert each.weight.dtype == dtype
        assert_close(each(*batch), model(*batch))
    assert_close(torch.fx.symbolic_trace(compact)(*batch), model(*batch))
    assert (compact.double()(*batch).dtype, compact.weight.dtype) == (torch.float64, dtype)


@pytest.mark.parametrize(("dtype", "row"), [(torch.float16, 32), (torch.int8, 16 + 4)])
def test_narrow_rows_make_a_smaller_file(dtype, row):
    model = MultiFS([Categorical("id", 10_000)], 16, 1, hidden_dims=[2])
    model.select(keep=0.5)
    model.compact(dtype=dtype).save(file := io.BytesIO())
    assert file.tell() < 5_000 * (row + 1) + 4 * 10_000 + 6_000


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(1e5, torch.float16, "reach 100000"), (0, torch.uint8, "dtype must be"), (0, "int8", "must")],
)
def test_rows_that_a_dtype_cannot_hold(value, dtype, message):
    model = selected_multifs()
    model.embedding.weight.detach().fill_(value)
    with pytest.raises(ValueError, match=message):
        model.compact(dtype=dtype)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_format_2_opens(dtype):
    """Both files hold the model of the format 1 sample."""
    compact = load(STORED / f"compact-2-{dtype}.bin")
    sample, model = torch.load(STORED / "checkpoint-1.bin"), multifs("dcn")
    model.load_state_dict(sample["state"])
    logits = compact(*sample["inputs"])
    assert_close(logits, model.compact(dtype=getattr(torch, dtype))(*sample["inputs"]))
    assert (logits - sample["logits"]).norm() < 0.02 * sample["logits"].norm()
