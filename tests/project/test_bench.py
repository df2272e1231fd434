"""The bench suite runs, its rivals compute what we do, and the docs show its raw figures."""

import json
import os
import re
import subprocess
import sys
from itertools import combinations
from types import SimpleNamespace

import baselines
import clicks
import figures
import floor
import plain_models
import publish
import pytest
import report
import scale
import steps
import threads
import torch
import workloads
from bench_ops import Contest
from measuring import count_rounds
from optimizing import check_gradients
from routes import launched
from support import ROOT, output_of, python

import gatekern
from gatekern import __version__
from gatekern.models import Categorical, MultiFS
from gatekern.ops.dense_layer import routes

PUBLISHED = figures.load(publish.FIGURES)


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_a_pages_tables_are_made_from_the_raw_figures(page):
    assert publish.filled(page.read_text(), PUBLISHED) == page.read_text(), "./run bench --publish"


@pytest.mark.parametrize("chart", publish.CHARTS, ids=lambda chart: chart.name)
def test_a_chart_is_made_from_the_raw_figures(chart):
    assert publish.digest(PUBLISHED).encode() in chart.read_bytes()


def test_every_figure_is_of_this_release():
    assert {row["setup"].split("gatekern ")[1].split(",")[0] for row in PUBLISHED} == {__version__}


def test_a_headline_is_the_ratio_to_the_better_rival():
    ratios = {"ours": 1, "eager": 3, "compiled": 2, "gatekern without oneDNN": 1.1}
    row = {"model": "M", "speed_up": ratios, "peak_bytes": {"ours": 1, "compiled": 4}}
    rows = [row | {"setup": "A; float32", "source": "steps.json"}]
    cast = {"speed_up": ratios | {"eager": 1.5}, "peak_bytes": {"ours": 1, "compiled": 1}}
    rows += [row | cast | {"setup": "A; bfloat16 autocast", "source": "steps_autocast.json"}]
    page = publish.filled("<!-- figures: headlines -->\n<!-- end -->", rows)
    assert "|M|2.0|1.5|0.25|" in page.replace(" ", "")


def test_no_published_time_is_under_its_floor():
    main = [row for row in PUBLISHED if "floor_seconds" in row]
    assert {row["op"] for row in main} == {workload.op for workload in workloads.SUITES["main"]}
    assert [row for row in main if min(row["seconds"].values()) < row["floor_seconds"]] == []


def test_only_a_rivals_win_is_listed_as_a_loss():
    ratios = {"ours": 1, "eager": 1.2, "compiled": 0.9, "gatekern, V 10^7": 0.5}
    rows = [{"model": "M", "speed_up": ratios | {steps.PRODUCTS_ALONE: 0.8}}]
    page = publish.filled("a\n<!-- figures: losses -->\nstale\n<!-- end -->\nb", rows)
    table = [line.replace(" ", "") for line in page.splitlines()]
    assert table[5:] == ["|M|compiled|0.90|", "", "<!--end-->", "b"]


@pytest.mark.needs("no GPU")
def test_the_suite_writes_figures_a_report_and_a_chart(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # or pytest-benchmark times nothing
    options = "-c bench/pytest.ini bench --suite tiny --compile never --rounds 2 -k bilinear_linear"
    files = ["--report", tmp_path, "--figures", tmp_path / "ops.json"]
    subprocess.run([sys.executable, "-m", "pytest", *options.split(), *files], cwd=ROOT, check=True)
    rows = {row["mode"]: row for row in figures.load(tmp_path)}
    assert {len(times) for times in rows["consumer"]["rounds"].values()} == {2}
    assert rows["training"]["floor_seconds"] > 0
    assert str(ROOT) not in json.dumps(rows)
    assert "target" not in (tmp_path / "report.md").read_text()
    assert (tmp_path / "chart.png").exists()


@pytest.mark.needs("no GPU")
def test_the_quick_run_prints_a_line_for_each_contest_and_names_the_long_one(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    options = "-c bench/pytest.ini bench/quick.py --quick --batch 64 --trained 1 --rounds 1"
    lines = output_of(python("-m", "pytest", *options.split(), cwd=ROOT)).splitlines()
    results = [re.fullmatch(r"(\S+?),? .* ms +[\d.]+x as fast as (.*)", line) for line in lines]
    assert [found.groups() for found in results if found] == [
        *((name, "eager") for name in (*report.THREE_OPS, "FiBiNET")),
        ("POSO-MLP", "ONNX Runtime"),
    ]
    assert any(line.startswith("./run bench --all") for line in lines)


@pytest.mark.parametrize(("seconds", "rounds"), [(0.01, 25), (0.1, 10), (3, 5)])
def test_rounds_fill_the_time_given(seconds, rounds):
    option = SimpleNamespace(rounds=None, benchmark_max_time="2", benchmark_min_rounds=5)
    assert count_rounds([SimpleNamespace(calls=1, estimate=seconds)] * 2, option) == rounds


def test_the_floor_counts_each_byte_once_in_each_pass():
    gate = workloads.gate(4, 8)
    tensor, work = 4 * 8 * 4, floor.passes(gate, gate.build().learning(), backward=True)
    assert [p[:2] for p in work] == [(2 * tensor, tensor), (3 * tensor, 2 * tensor)]


@pytest.mark.parametrize("workload", workloads.TINY, ids=lambda workload: workload.name)
def test_every_spelling_of_an_op_agrees_with_it(workload):
    contest = Contest(workload, "cpu", torch.float32, graphed=False, compiled=False)
    for formula in (*workload.formulas, *map(baselines.widened, workload.formulas)):
        contest.check_rival(formula)


def test_a_wrong_rival_is_refused():
    contest = Contest(workloads.gate(4, 8), "cpu", torch.float32, graphed=False, compiled=False)
    with pytest.raises(AssertionError, match=r"^z"):
        contest.check_rival(lambda h, z, **o: baselines.gate_multiply(h, 2 * z - z.detach(), **o))
    model = torch.nn.Linear(2, 1)
    with pytest.raises(AssertionError, match=r"^bias"):
        check_gradients(
            model, lambda: model(torch.ones(2)), [lambda: model(torch.ones(2)) + model.bias]
        )


@pytest.mark.parametrize(
    ("bench", "names"),
    [
        (steps.bench_fibinet, ()),
        (steps.bench_fibinet_plus, ()),
        *((steps.bench_poso, (name,)) for name in steps.LAYERS),
        (steps.bench_poso_with_context, ()),
        (steps.bench_multifs, ()),
    ],
)
def test_a_plain_model_has_our_gradients_and_none_of_our_kernels(monkeypatch, bench, names):
    def race(_, name, contestants, config, data):
        assert data == "generated ids, B 256, F 35"
        for who in ("gatekern", "eager"):
            ways = contestants[who]
            with launched() as kernels:
                [way() for way in ([ways] if callable(ways) else ways)]
            assert "DenseGradients" in kernels if who == "gatekern" else kernels == []
        raced.append(name)

    raced, option = [], SimpleNamespace(device="cpu", batch=256, trained=2, compile="never")
    option.weights = option.threads = option.autocast = option.quick = None
    monkeypatch.setattr(routes, "SMALLEST", 1 << 16)
    monkeypatch.setattr(routes, "NARROWEST", 8)
    monkeypatch.setattr(steps, "HIDDEN", (32, 32))
    monkeypatch.setattr(steps, "TOWER", (32, 32))
    monkeypatch.setattr(steps, "log", lambda: clicks.generated(2000))
    monkeypatch.setattr(steps, "race", race)
    bench(None, *names, "cpu", SimpleNamespace(option=option))  # it compares the gradients
    assert len(raced) == 1


@pytest.mark.parametrize("cores", [2, 3])
def test_threads_past_the_cores_are_simulated_and_say_so(monkeypatch, cores):
    assert 0 < threads.user_clock()[os.getpid()] <= threads.cpu_clock()[os.getpid()]
    monkeypatch.setattr(threads, "user_clock", threads.cpu_clock)  # a short round may have no tick
    monkeypatch.setattr(threads, "cores", lambda: cores)
    h, before = torch.randn(1024, 1024), torch.get_num_threads()
    ours, rival = (
        lambda f=f: f(h, h, activation="gelu")
        for f in (gatekern.gate_multiply, baselines.gate_multiply)
    )
    at = threads.lead(ours, [rival], 3, 0.01)
    assert torch.get_num_threads() == before
    assert at["shares"].keys() == {"GateMultiplyForward", threads.REST}
    assert sum(at["shares"].values()) == pytest.approx(1)
    rows = [{"step": "S", "by_threads": [at], "source": "threads.json", "setup": "A; float32"}]
    for table in ("leads", "threads"):
        page = publish.filled(f"<!-- figures: {table} -->\n<!-- end -->", rows)
        assert ("3 threads, simulated" in page) == (cores == 2)


def test_a_simulated_step_takes_as_long_as_its_busiest_thread():
    readings = iter([{1: 1.0, 2: 5.0, 3: 2.0, 4: 9.0}, {1: 1.5, 2: 5.25, 3: 4.0, 5: 1.0}])
    assert threads.busiest(lambda: None, lambda: next(readings), 0) == 2


def test_each_step_gets_a_new_batch_with_kuairands_repeats():
    batch = clicks.Clicks(clicks.generated(), 4096, "cpu", by_scenario=True)
    ids, scenario = batch.ids.clone(), batch.scenario.clone()
    batch.advance()
    assert (batch.ids != ids).any(1).float().mean() > 0.9
    assert torch.equal(batch.scenario, scenario.sort().values)
    distinct = [len((i * 10**6 + j).unique()) / 4096 for i, j in combinations(ids.T, 2)]
    assert 0.16 < sum(distinct) / len(distinct) < 0.24  # between KuaiRand's and Criteo's


def test_plain_multifs_has_our_gradients():
    fields, ids = [Categorical(name, 7) for name in "abcdef"], torch.randint(7, (32, 6))
    penalties = {"shared_l1": 1e-3, "own_l1": 2e-3, "orthogonality": 3e-3}
    model = MultiFS(fields, 4, 3, hidden_dims=[8], **penalties)
    rows, given = ids + 7 * torch.arange(6), (torch.arange(32) // 11, torch.rand(32).round())
    torch.nn.init.normal_(model.embedding.gates, 0.5)
    torch.nn.init.normal_(model.embedding.weight)
    model.anneal(0.2)
    plain = [plain_models.multifs(model, rows, *given, *s) for s in scale.SPELLINGS]
    check_gradients(model, lambda: model(ids, *given).total, plain)
