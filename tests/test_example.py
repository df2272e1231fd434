"""The KuaiRand example, on the real logs where they are at hand and always on generated ones."""

import json
import os
from itertools import islice
from pathlib import Path

import kuairand
import numpy as np
import pandas as pd
import pytest
import torch
import training
from click_models import MODELS
from support import ROOT, output_of, python

import gatekern

REAL = Path(os.environ.get("KUAIRAND_DIR", ROOT.parent / "shared/data/kuairand_pure"))
SCRIPT = ROOT / "examples/train_kuairand.py"
LOGS = "log_standard_4_08_to_4_21_pure.csv", "log_standard_4_22_to_5_08_pure.csv"


def generate(folder, rows=6000):
    """Files named as in the official download. Clicks depend on the user and the video."""
    random = np.random.default_rng(0)
    for name, key, count, fields in (
        ("user_features_pure.csv", "user_id", 400, kuairand.USER_FIELDS),
        ("video_features_basic_pure.csv", "video_id", 40, kuairand.VIDEO_FIELDS),
    ):
        columns = {field: random.choice(["1", "2,3", ""], count) for field in fields}
        pd.DataFrame({key: range(count), **columns}).to_csv(folder / name, index=False)
    user, video = (400 * random.random(rows) ** 4).astype(int), random.integers(40, size=rows)
    odds = np.exp(random.normal(size=400)[user] + 2 * random.normal(size=40)[video])
    date = np.sort(random.choice([20220410, 20220420, 20220430, 20220503, 20220506], rows))
    log = pd.DataFrame(
        {
            "user_id": user,
            "video_id": video,
            "date": date,
            "hourmin": 100 * random.integers(24, size=rows),
            "time_ms": np.arange(rows) // 3,
            "is_click": (random.random(rows) < odds / (1 + odds)).astype(int),
            "long_view": video % 2,
            "is_like": (random.random(rows) < 0.1).astype(int),
            "duration_ms": 1000 * video,
            "tab": random.choice([0, 1, 2, 4, 6, 9], rows),
        }
    )
    log[date <= 20220421].to_csv(folder / LOGS[0], index=False)
    log[date > 20220421].to_csv(folder / LOGS[1], index=False)
    return folder


@pytest.fixture(scope="module", params=[pytest.param("real", marks=pytest.mark.slow), "generated"])
def source(request, tmp_path_factory):
    """A data folder, its contents and a batch size that gives an epoch over 50 steps."""
    if request.param == "generated":
        folder, batch_size = generate(tmp_path_factory.mktemp("logs")), 48
    elif REAL.is_dir():
        folder, batch_size = REAL, 1024
    else:
        pytest.skip(
            f"no KuaiRand-Pure at {REAL}: download it from kuairand.com and set KUAIRAND_DIR"
        )
    return folder, kuairand.load(folder), batch_size


@pytest.mark.parametrize("name", MODELS)
def test_model_learns_and_fused_training_follows_the_reference(source, name, tmp_path):
    folder, data, batch_size = source

    def losses(backend):
        torch.manual_seed(0)
        model = MODELS[name](data)
        with gatekern.use_backend(backend):
            return list(
                islice(
                    training.epoch(model, training.adam(model, 1e-3), data.train, batch_size), 50
                )
            )

    fused = losses("cpu")
    assert len(fused) == 50
    assert fused == pytest.approx(losses("reference"), rel=1e-3)

    saved = tmp_path / "figures.json"
    process = python(
        SCRIPT, "--data", folder, "--model", name, "--json", saved, "--batch-size", batch_size
    )
    printed, figures = output_of(process), json.loads(saved.read_text())
    assert figures["test_auc"] >= (
        0.69 if name == "two-tower" else 0.71
    )  # retrieval has no crosses
    assert list(figures["task_auc"]) == (["long_view", "is_like"] if name == "poso-mmoe" else [])
    assert "100%" in process.stderr
    for value in (figures["test_auc"], figures["cold_user_auc"], *figures["scenario_auc"].values()):
        assert f"{value:.4f}" in printed
    assert f"{figures['samples_per_second']:,.0f}" in printed
    assert list(figures.get("field_gates", [])) == (kuairand.FIELDS if name == "senet" else [])


def test_several_runs_report_their_mean_and_spread(tmp_path):
    saved = tmp_path / "figures.json"
    printed = output_of(python(SCRIPT, "--data", generate(tmp_path), "--runs", 3, "--json", saved))
    figures = json.loads(saved.read_text())
    low, middle, high = sorted(run["test_auc"] for run in figures["runs"])
    assert low < high
    assert figures["test_auc"] == pytest.approx((low + middle + high) / 3)
    assert f"{figures['test_auc']:.4f} ({low:.4f} to {high:.4f})" in printed


def test_history_holds_only_the_users_strictly_earlier_impressions():
    log = pd.DataFrame({"user_id": [7, 3, 7, 7, 3, 7], "time_ms": [1, 1, 2, 2, 5, 9]})
    history = kuairand._history(log, torch.arange(10, 16))
    assert [row[row >= 0].tolist() for row in history] == [[], [], [10], [10], [11], [13, 12, 10]]


def test_the_diagnosis_draws_its_plot(tmp_path):
    plot = tmp_path / "shift.png"
    printed = output_of(
        python(ROOT / "examples/diagnose_poso.py", "--data", generate(tmp_path), "--plot", plot)
    )
    assert plot.read_bytes().startswith(b"\x89PNG")
    shifts = [float(line.split()[-1]) for line in printed.splitlines() if "mean shift" in line]
    assert len(shifts) == 4
    assert min(shifts) > 0


def test_later_days_do_not_leak_into_training(tmp_path):
    before = kuairand.load(generate(tmp_path))
    log = pd.read_csv(tmp_path / LOGS[1])
    log.loc[log.date >= kuairand.VALIDATION_FROM, ["user_id", "video_id"]] += 1000
    log.to_csv(tmp_path / LOGS[1], index=False)
    after = kuairand.load(tmp_path)
    torch.testing.assert_close(vars(after.train), vars(before.train))
    assert after.test.cold.all()
    assert (after.test.ids[:, 0] == 0).all()  # unseen users share their field's first id


def test_a_packed_copy_of_a_log_counts_once(tmp_path):
    before = kuairand.load(generate(tmp_path))
    pd.read_csv(tmp_path / LOGS[0]).to_csv(tmp_path / f"{LOGS[0]}.gz", index=False)
    assert torch.equal(kuairand.load(tmp_path).train.ids, before.train.ids)
    (tmp_path / LOGS[0]).unlink()
    assert torch.equal(kuairand.load(tmp_path).train.ids, before.train.ids)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (LOGS[0], lambda f: f.drop(columns="tab"), "lacks tab"),
        (
            LOGS[0],
            lambda f: f.assign(is_click="yes"),
            "row 1: is_click must be a whole number.*yes",
        ),
        (LOGS[0], lambda f: f.assign(is_click=2), "is_click must be 0 or 1"),
        (LOGS[1], lambda f: f[f.date < kuairand.TEST_FROM], "from 20220505, for testing"),
        ("user_features_pure.csv", lambda f: f.assign(user_id=3), "row 2: user_id must be unique"),
    ],
)
def test_bad_files_are_named(tmp_path, name, damage, message):
    path = generate(tmp_path) / name
    damage(pd.read_csv(path)).to_csv(path, index=False)
    with pytest.raises(kuairand.DataError, match=message):
        kuairand.load(tmp_path)


def test_an_empty_folder_gives_one_line(tmp_path):
    process = python(SCRIPT, "--data", tmp_path)
    assert process.returncode == 1
    assert process.stderr == f"error: {tmp_path} holds no log_standard_*_pure.csv or .csv.gz file\n"
