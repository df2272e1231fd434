"""The KuaiRand example, on the real logs where they are at hand and always on generated ones."""

import gzip
import json
import re
import sys
from itertools import islice

import diagnose_poso
import kuairand
import optimizers
import pandas as pd
import pytest
import retrain_kuairand
import retrieve_kuairand
import sweep_multifs
import torch
import train_kuairand
import training
from click_logs import LOGS, generate
from click_models import MODELS
from support import REAL, ROOT, output_of, python

import gatekern
from gatekern.fields import inferring

SCRIPT = ROOT / "examples/train_kuairand.py"
VIDEOS = "video_features_basic_pure.csv"


ON_REAL_LOGS = pytest.param("real", marks=[pytest.mark.slow, pytest.mark.needs("KuaiRand")])


@pytest.fixture(scope="module", params=[ON_REAL_LOGS, "generated"])
def source(request, tmp_path_factory):
    """A data folder, its contents and a batch size that gives an epoch over 50 steps."""
    if request.param == "generated":
        folder, batch_size = generate(tmp_path_factory.mktemp("logs"), rows=15_000), 48
    else:
        folder, batch_size = REAL, 1024
    return folder, kuairand.load(folder), batch_size


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a script's main() on a command line, and gives what it printed."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        script.main()
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("name", MODELS)
def test_model_learns_and_fused_training_follows_the_reference(source, name, command, tmp_path):
    folder, data, batch_size = source

    def losses(backend):
        torch.manual_seed(0)
        model = MODELS[name](data.fields)
        steps = training.epoch(*training.prepared(model, 1e-3), data.train, batch_size)
        with gatekern.use_backend(backend):
            return list(islice(steps, 50))

    fused = losses("cpu")
    assert len(fused) == 50
    assert fused == pytest.approx(losses("reference"), rel=1e-3)

    saved, real = tmp_path / "figures.json", folder == REAL
    options = ["--epochs", 1] if real else ["--batch-size", 128, "--epochs", 2]
    if name == "poso-mmoe" or (real and name == "senet"):  # these train until they stop
        options = options[:-2]
    printed = command(train_kuairand, "--data", folder, "--model", name, "--json", saved, *options)
    figures = json.loads(saved.read_text())
    assert figures["test_auc"] >= (0.69 if name == "two-tower" and not real else 0.71)
    rate = data.test.click.mean()
    assert figures["test_log_loss"] < torch.special.entr(torch.stack([rate, 1 - rate])).sum() - 0.03
    assert figures["calibration"] == pytest.approx(1, abs=0.15)
    assert list(figures["task_auc"]) == (["long_view", "is_like"] if name == "poso-mmoe" else [])
    assert "100%" in printed.err
    for value in (figures["test_auc"], figures["cold_user_auc"], *figures["scenario_auc"].values()):
        assert f"{value:.4f}" in printed.out
    assert f"{figures['samples_per_second']:,.0f}" in printed.out
    assert list(figures.get("field_gates", [])) == (kuairand.FIELDS if name == "senet" else [])
    if name == "multifs" and real:
        assert figures["kept_share"] == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("name", ["mlp", "fibinet", "multifs"])
def test_each_optimizer_reaches_every_table(source, name):
    """The first step of every Adam is the same, and the later ones are not."""
    _, data, batch_size = source
    found = []
    for kind in optimizers.KINDS[:3]:
        torch.manual_seed(0)
        model = MODELS[name](data.fields)
        steps = training.epoch(*training.prepared(model, 1e-3, kind), data.train, batch_size)
        found.append(list(islice(steps, 4)))
        tables = [m.weight for m in model.modules() if isinstance(m, optimizers.TABLES)]
        assert {table.grad.is_sparse for table in tables} == {kind != "adam"}
    assert [losses[1] for losses in found] == pytest.approx([found[0][1]] * 3, rel=1e-3)
    assert len({losses[-1] for losses in found}) == 3


def test_table_adam_learns_as_well_as_dense_adam(source, command, tmp_path):
    folder, saved, aucs = source[0], tmp_path / "figures.json", []
    options = ["--epochs", 3] if folder == REAL else ["--batch-size", 128, "--epochs", 2]
    options += ["--data", folder, "--model", "mlp", "--json", saved]
    for kind in ("adam", "table-adam"):
        command(train_kuairand, *options, "--optimizer", kind)
        aucs.append(json.loads(saved.read_text())["test_auc"])
    assert 0 < abs(aucs[1] - aucs[0]) <= (0.002 if folder == REAL else 0.01)


def test_several_runs_report_their_mean_and_spread(command, tmp_path):
    saved = tmp_path / "figures.json"
    printed = command(train_kuairand, "--data", generate(tmp_path), "--runs", 3, "--json", saved)
    figures = json.loads(saved.read_text())
    low, middle, high = sorted(run["test_auc"] for run in figures["runs"])
    assert low < high
    assert figures["test_auc"] == pytest.approx((low + middle + high) / 3)
    assert f"{figures['test_auc']:.4f} ({low:.4f} to {high:.4f})" in printed.out


@pytest.fixture
def under_torchrun(tmp_path, monkeypatch):
    """Runs `main` in a script under torchrun. There and in this process no ids are drawn as
    unknown, which each rank would do for itself."""
    monkeypatch.setattr(inferring, "UNKNOWN_RATE", 0)

    def run(*arguments, ranks=2, main="train_kuairand.main()"):
        (script := tmp_path / "script.py").write_text(
            f"import sys; sys.path[:0] = {[str(ROOT), str(SCRIPT.parent)]}\n"
            "import gatekern, train_kuairand\n"
            f"gatekern.fields.inferring.UNKNOWN_RATE = 0\n{main}"
        )
        launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launch += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        return output_of(python(*launch, script, *arguments, GLOO_SOCKET_IFNAME="lo"))

    return run


SEVERAL_COMMAND_LINES = """
train_kuairand.dist.init_process_group("gloo")
for sys.argv[1:] in {}:
    train_kuairand.train_as_rank(train_kuairand.parse_arguments())
train_kuairand.dist.destroy_process_group()
"""


@pytest.mark.integration
def test_three_ranks_train_and_save_what_one_process_does(command, tmp_path, under_torchrun):
    data = kuairand.load(generate(tmp_path))
    adagrad, compact = "--optimizer=rowwise-adagrad", f"--compact={tmp_path / 'compact'}"
    runs = {
        "multifs": ["--model=multifs", adagrad],
        "poso": ["--model=poso-new-user", adagrad],
        "multifs-sharded": ["--model=multifs", "--shard", compact],
        "poso-sharded": ["--model=poso-new-user", "--shard"],
        "poso-replicated": ["--model=poso-new-user", adagrad],
    }
    for name, line in runs.items():
        line += [f"--data={tmp_path}", "--batch-size=129", "--epochs=1"]
        line += [f"--json={tmp_path / name}.json", f"--save={tmp_path / name}"]
    command(train_kuairand, *runs["multifs"])
    command(train_kuairand, *runs["poso"])
    under_torchrun(ranks=3, main=SEVERAL_COMMAND_LINES.format(list(runs.values())[2:]))
    figures = {name: json.loads((tmp_path / f"{name}.json").read_text()) for name in runs}
    for name, own in figures.items():
        assert own["saved_error"] <= 1e-5
        logits = training.predict(gatekern.models.load(tmp_path / name), data.test)[:, 0]
        assert training.auc(data.test.click, logits) == pytest.approx(own["test_auc"], abs=1e-5)
        alone = figures[name.partition("-")[0]]
        assert own["test_auc"] == pytest.approx(alone["test_auc"], abs=0.002)
    assert isinstance(gatekern.models.load(tmp_path / "compact"), gatekern.models.CompactMultiFS)


def test_a_model_without_a_file_is_refused_before_training(command, tmp_path, capsys):
    with pytest.raises(SystemExit):
        command(train_kuairand, "--data", tmp_path, "--model=mlp", "--save", tmp_path / "file")
    assert "--save needs one of gatekern's models" in capsys.readouterr().err


@pytest.mark.slow
def test_multifs_under_torchrun_matches_one_process(command, tmp_path, under_torchrun):
    def arguments(name):
        files = [f"--json={tmp_path / name}.json", f"--compact={tmp_path / name}.pt"]
        options = ["--model=multifs", "--epochs=1", "--sparsity=3e-4", "--lr=5e-3"]
        options += ["--batch-size=64"]  # or hardly a gate would have the steps to close
        return "--data", tmp_path, "--plot", tmp_path / f"{name}.png", *files, *options

    generate(tmp_path)
    command(train_kuairand, *arguments("one"))
    printed = under_torchrun(*arguments("two"))
    assert printed.count("of ids kept") == 1
    one, two = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "two"))
    assert 0 < two["kept_share"] < 0.95
    assert two["test_auc"] == pytest.approx(one["test_auc"], abs=0.002)
    assert two["kept_share"] == pytest.approx(one["kept_share"], abs=0.02)
    assert (tmp_path / "two.png").read_bytes().startswith(b"\x89PNG")
    compact = gatekern.models.load(tmp_path / "two.pt")
    assert len(compact.weight) == 1 + round(two["kept_share"] * len(compact.row_of))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:gatekern. the selection")
@pytest.mark.parametrize(
    ("option", "rows"),
    [("--keep=0.3", ["keep", "1", "0.3"]), ("--sparsity=1e-4", ["sparsity", "0", "0.0001"])],
)
def test_the_sweep_draws_its_plot(command, tmp_path, option, rows):
    plot, options = tmp_path / "sweep.png", ["--runs=1", "--epochs=1", option]
    printed = command(sweep_multifs, "--data", generate(tmp_path), "--plot", plot, *options)
    assert plot.read_bytes().startswith(b"\x89PNG")
    lines = [line.split() for line in printed.out.splitlines()]
    assert [line[0] for line in lines[-3:]] == rows
    if rows[0] == "keep":
        assert float(lines[-1][1].rstrip("%")) == pytest.approx(30, abs=0.5)
    assert [line[1] for line in lines[-7:-4]] == ["torch.float32", "torch.float16", "torch.int8"]
    assert [float(line[-1]) for line in lines[-7:-4]] == pytest.approx(
        [float(lines[-1][2])] * 3, abs=0.005
    )


def test_retrieval_needs_the_correction(command, tmp_path):
    folder, saved = generate(tmp_path), tmp_path / "recall.json"
    options = "--epochs", 3, "--batch-size", 64
    printed = command(retrieve_kuairand, "--data", folder, "--json", saved, *options)
    recall = {name: row["recall@10"] for name, row in json.loads(saved.read_text()).items()}
    assert all(f"{value:.4f}" in printed.out for value in recall.values())
    data = kuairand.load(folder)
    train, test = (pd.Series(r.inputs["video_id"][r.click == 1]) for r in (data.train, data.test))
    assert recall["popularity"] == pytest.approx(test.isin(train.value_counts().index[:10]).mean())
    # Here every user likes the same videos, so popularity is all that there is to learn.
    assert recall["corrected loss"] > recall["popularity"] - 0.03
    assert recall["corrected loss"] > recall["plain negatives"] + 0.05


def test_history_holds_only_the_users_strictly_earlier_impressions():
    log = pd.DataFrame({"user_id": [7, 3, 7, 7, 3, 7], "time_ms": [1, 1, 2, 2, 5, 9]})
    history = kuairand._history(log, torch.arange(10, 16))
    assert [row[row >= 0].tolist() for row in history] == [[], [], [10], [10], [11], [13, 12, 10]]


def test_the_diagnosis_draws_its_plot(command, tmp_path):
    plot = tmp_path / "shift.png"
    printed = command(diagnose_poso, "--data", generate(tmp_path), "--plot", plot).out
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
    assert (after.test.inputs["user_id"] == after.fields[0].num_values).all()  # the unknown id


def test_a_packed_copy_of_a_log_counts_once(tmp_path):
    before = kuairand.load(generate(tmp_path))
    pd.read_csv(tmp_path / LOGS[0]).to_csv(tmp_path / f"{LOGS[0]}.gz", index=False)
    torch.testing.assert_close(kuairand.load(tmp_path).train.inputs, before.train.inputs)
    (tmp_path / LOGS[0]).unlink()
    torch.testing.assert_close(kuairand.load(tmp_path).train.inputs, before.train.inputs)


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
        (LOGS[0], lambda f: f[:0], "a header and no rows"),
        (LOGS[0], lambda f: f.assign(tab=None), "row 1: tab must be .*got an empty cell"),
        (LOGS[0], lambda f: f.assign(time_ms="1.65082E+12"), "time_ms .*spreadsheet.*1.65082E"),
        (LOGS[0], lambda f: f.assign(time_ms=1650820000000), "every time_ms .*spreadsheet"),
        (LOGS[0], lambda f: f.assign(user_id="9" * 20), "user_id must be a whole number"),
        (LOGS[0], lambda f: f.assign(date=44676), "date must be a day.*44676"),
        (LOGS[0], lambda f: f.assign(date=25042022), "date must be a day.*25042022"),
        (LOGS[0], lambda f: f.assign(hourmin=183000), "hourmin must be a time of day"),
        (LOGS[0], lambda f: pd.concat([f, f.tab], axis=1), "more than one column named tab"),
        (VIDEOS, lambda f: f.assign(author_id="7.35E+06"), "author_id .*spreadsheet"),
        (LOGS[1], lambda f: f[f.date < kuairand.TEST_FROM], "from 20220505, for testing"),
        ("user_features_pure.csv", lambda f: f.assign(user_id=3), "row 2: user_id must be unique"),
        ("user_features_pure.csv", lambda f: f[:0], "no row for any user_id"),
    ],
)
def test_bad_files_are_named(tmp_path, name, damage, message):
    path = generate(tmp_path) / name
    damage(pd.read_csv(path)).to_csv(path, index=False)
    with pytest.raises(kuairand.DataError, match=message):
        kuairand.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda packed: packed[:10] + b"\xff" * 40 + packed[50:], "is damaged.*decompressing"),
        (lambda packed: packed[:-8] + bytes(8), "is damaged.*CRC"),
        (lambda packed: packed[:2000], "is damaged or cut short"),
        (gzip.decompress, "is damaged.*Not a gzipped file"),
        (
            lambda packed: gzip.compress(gzip.decompress(packed).replace(b",tab\n", b"\n")),
            "as comma-separated.*Expected 9 fields in line 2, saw 10",
        ),
    ],
)
def test_a_damaged_archive_is_named(tmp_path, damage, cause):
    path = generate(tmp_path) / LOGS[0]
    path.with_suffix(".csv.gz").write_bytes(damage(gzip.compress(path.read_bytes())))
    path.unlink()
    with pytest.raises(kuairand.DataError, match=f"{LOGS[0]}.gz {cause}"):
        kuairand.load(tmp_path)


def test_other_exact_spellings_read_the_same(tmp_path):
    before = kuairand.load(generate(tmp_path))
    log = pd.read_csv(tmp_path / LOGS[0])
    log = log.assign(
        time_ms=log.time_ms.map("{:.12E}".format),
        user_id=log.user_id.astype(float),
        video_id=log.video_id.map(" {} ".format),
        is_click=log.is_click.astype(bool),
    )
    log.rename(columns=str.title).to_csv(tmp_path / LOGS[0], index=False, encoding="utf-8-sig")
    torch.testing.assert_close(vars(kuairand.load(tmp_path).train), vars(before.train))


def test_an_empty_folder_gives_one_line(tmp_path):
    process = python(SCRIPT, "--data", tmp_path)
    assert process.returncode == 1
    assert process.stderr == f"error: {tmp_path} holds no log_standard_*_pure.csv or .csv.gz file\n"


@pytest.mark.filterwarnings("ignore:gatekern. column")  # the generated "2,3" may be a number
def test_daily_retraining_grows_and_learns(source, command, monkeypatch):
    folder, _, batch_size = source
    if folder != REAL:
        monkeypatch.setattr(retrain_kuairand, "BATCH_SIZE", batch_size)
    days = re.findall(r"AUC (\S+) .* knows (\d+)", command(retrain_kuairand, "--data", folder).out)
    assert int(days[0][1]) < int(days[-1][1])
    assert min(float(auc) for auc, _ in days) >= 0.722
