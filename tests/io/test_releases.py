"""What each release stored opens, and predicts as it did. stored/write.py wrote the samples."""

import io
import re
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from resuming import with_default
from stored import write
from stored.write_columns import LOG, REQUEST
from support import ROOT
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

from gatekern.models import FiBiNET, MultiFS, infer_fields, load

pytestmark = pytest.mark.filterwarnings("ignore:gatekern. the sel", "ignore:torch.distributed is")
FORMATS = {"6d16788": 1, "0765a3e": 2, "0.2.0": 3, "format-4": 4}
SAMPLES = {
    release: torch.load(ROOT / f"tests/stored/{release}/checkpoints.bin") for release in FORMATS
}


def assert_predicts(model, name, sample):
    assert sample["results"].std() > 0.01
    assert_close(model.eval()(*write.arguments(name, sample["inputs"])), sample["results"])


def restored(release, name):
    model = write.build(name.partition("-")[0], FORMATS[release])
    model.load_state_dict(SAMPLES[release][name]["state"])
    return model


@pytest.mark.parametrize(
    ("release", "name"),
    [(r, n) for r in FORMATS for n in SAMPLES[r] if not n.startswith(("Compact", "Ranker"))],
)
def test_checkpoints_and_their_optimizers(release, name):
    model, sample = restored(release, name), SAMPLES[release][name]
    assert_predicts(model, name, sample)
    assert [key for key, _ in model.named_parameters()] == sample["order"]
    if "optimizer" in sample:
        (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(sample["optimizer"])
        assert all(p.shape == state["exp_avg"].shape for p, state in optimizer.state.items())
    model.save(file := io.BytesIO())
    assert_predicts(load(io.BytesIO(file.getvalue())), name, sample)


@pytest.mark.parametrize("release", FORMATS)
def test_the_life_cycle_goes_on(release):
    samples, model = SAMPLES[release], restored(release, "MultiFS-retrain")
    assert model.phase == "retrain"
    model.rewind()
    for (name, p), then in zip(
        model.named_parameters(), samples["MultiFS-retrain"]["rewound"], strict=True
    ):
        assert "gates" in name or torch.equal(p, then), name
    model, searched = restored(release, "MultiFS-selected"), samples["MultiFS-selected"]
    assert model.phase == "selected"
    if "kept" in searched:  # another budget, which leaves out the ids that were never seen
        assert torch.equal(model.embedding.gates, searched["gates"])
        assert torch.equal(model.select(keep=52).kept, searched["kept"])
        (warm := write.build("MultiFS", 2)).warm_start(searched["state"])
        assert torch.equal(warm.select(keep=52).kept, searched["kept"])


@pytest.mark.parametrize("release", FORMATS)
def test_the_state_of_frozen_models(release):
    model, samples = restored(release, "MultiFS-selected"), SAMPLES[release]
    frozen = {"CompactMultiFS": model.compact()}
    if FORMATS[release] > 1:
        frozen["CompactMultiFS-int8"] = model.compact(dtype=torch.int8)
        frozen["Ranker"] = (source := write.build("FiBiNET", FORMATS[release])).ranker(["user"])
        with pytest.raises(RuntimeError, match="request_fields"):
            source.ranker(["tags"]).load_state_dict(samples["Ranker"]["state"])
        with pytest.raises(RuntimeError, match="row_dtype"):
            model.compact().load_state_dict(samples["CompactMultiFS-int8"]["state"], strict=False)
    for name, each in frozen.items():
        each.load_state_dict(samples[name]["state"])
        assert_predicts(each, name, samples[name])


def unpickled(file, **code):
    with torch.serialization.safe_globals([write.doubled, (write.doubled, "write.doubled")]):
        return load(file, **code)


FILES = [path for r in FORMATS for path in sorted(ROOT.glob(f"tests/stored/{r}/[A-Z]*.bin"))]


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_files(path):
    """The rankers and the edited model of 0765a3e are pickles."""
    code = {"tower": write.tower} if "own" in path.stem else {}
    model = unpickled(path, **code)
    assert not any(module.training for module in model.modules())
    assert_predicts(model, path.stem, sample := SAMPLES[path.parent.name][path.stem])
    if path.parent.name != "0765a3e" or not ("Ranker" in path.stem or "edited" in path.stem):
        model.save(file := io.BytesIO())
        assert_predicts(load(io.BytesIO(file.getvalue()), **code), path.stem, sample)
    else:
        with pytest.raises(ValueError, match="came from a pickle"):
            model.save(io.BytesIO())
        torch.save(model, file := io.BytesIO())
        assert_predicts(unpickled(io.BytesIO(file.getvalue())), path.stem, sample)


AGAIN = ROOT / "tests/stored/0.2.0-again"


@pytest.mark.parametrize("name", ["Ranker", "Ranker-quantised", "CompactMultiFS-edited"])
def test_pickles_that_the_next_release_loaded_and_pickled_again(name):
    assert_predicts(unpickled(AGAIN / f"{name}.bin"), name, SAMPLES["0765a3e"][name])


@pytest.mark.parametrize("name", ["Ranker-each", "Ranker-interaction", "Ranker-ready"])
def test_a_pickled_ranker_is_built_again_from_every_kind_of_pair(name):
    sample = torch.load(AGAIN / "results.bin")[name]
    assert sample["results"].std() > 0.01
    assert_close(load(AGAIN / f"{name}.bin")(sample["inputs"]), sample["results"])


@pytest.mark.parametrize("name", ["FiBiNET", "MultiFS-retrain"])
def test_distributed_checkpoints_whose_records_are_int16(name):
    model = write.build(name.partition("-")[0], 3)
    dcp.load(state := get_model_state_dict(model), checkpoint_id=AGAIN / name)
    set_model_state_dict(model, state)
    assert_predicts(model, name, SAMPLES["0.2.0"][name])


def test_a_pickle_runs_no_code_that_was_not_allowed():
    with pytest.raises(ValueError, match=r"(?s)edited\.bin is not a readable.*write\.doubled"):
        load(ROOT / "tests/stored/0765a3e/CompactMultiFS-edited.bin")


@pytest.mark.parametrize("release", ["6d16788", "0765a3e"])
def test_an_option_that_is_not_named_takes_that_releases_default(release, monkeypatch):
    assert not restored(release, "MultiFS").embedding.lazy_penalties
    with_default(monkeypatch, MultiFS, own_l1=0.5)
    sample = SAMPLES[release]["FiBiNET"]
    assert restored(release, "MultiFS").own_l1 == 1e-9
    named = FiBiNET(write.fields(FORMATS[release]), 4, [5, 3], senet_activation="sigmoid")
    named.load_state_dict(sample["state"])
    assert named.senet.activation == "sigmoid"


def test_a_warm_start_keeps_an_older_default_that_changes_predictions():
    sample = SAMPLES["0765a3e"]["FiBiNETPlus"]
    (model := write.build("FiBiNETPlus", 2)).warm_start(sample["state"])
    assert_predicts(model, "FiBiNETPlus", sample)


def test_an_older_compact_state_is_refused_by_another_scenario():
    model = restored("0765a3e", "MultiFS-selected")
    with pytest.raises(RuntimeError, match="scenario is 0 in the model, and 1 in the checkpoint"):
        model.compact(0).load_state_dict({"row_of": torch.zeros(1), "scenario": torch.tensor(1)})


def test_in_an_older_pickle_a_padding_of_minus_one_is_none():
    """It rewrites the sample's `padding_idx` from 0 to -1, in pickle's opcodes."""
    source = zipfile.ZipFile(ROOT / "tests/stored/0765a3e/Ranker.bin")
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            part = source.read(name)
            archive.writestr(name, re.sub(b"(?s)(padding_idxq.)K\0", b"\\1J\xff\xff\xff\xff", part))
    assert load(io.BytesIO(file.getvalue())).embedding.layout.fields[2].padding_idx is None


@pytest.mark.parametrize("folder", ["0.2.0-columns", "format-4"])
def test_stored_fields_encode_as_they_did_and_can_grow(folder):
    model = load(ROOT / f"tests/stored/{folder}/columns.bin")
    sample = torch.load(ROOT / f"tests/stored/{folder}/columns-results.bin")
    assert_close(model.encode(REQUEST), sample["inputs"], rtol=0, atol=0)
    assert_close(model(sample["inputs"]), sample["results"])
    model.load_state_dict(sample["state"])
    fields = infer_fields(LOG | {"user": [1000] * 120}, known=model.fields)
    (grown := FiBiNET(fields, 2, [3], activation="tanh").eval()).warm_start(sample["state"])
    assert 1000 in grown.fields[4].values
    assert_close(grown(grown.encode(REQUEST)), sample["results"])
