"""The bench suite's options, the line after each contest, and the tables that end a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import figures
import pytest
import report
import serving_tables
import torch
from measuring import keep_heap_warm, takes_onednn
from workloads import SUITES, Workload

from gatekern.runtime import selection

QUICK_START = """\
An op's time is forward plus backward. FiBiNET's is a whole training step, Adam included.
A request scores one user's items. The step and the request first train a model, for a minute.
"""
QUICK_END = """
./run bench --all    times every op and training step, and adds torch.compile (ten minutes or more).
docs/benchmarks.md has the commands for more requests, threads, autocast and other libraries."""

_rows: list[dict[str, Any]] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gatekern").addoption
    add("--suite", action="append", choices=list(SUITES), help="may be repeated (default: main)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--backend", action="append", help="may be repeated (default: all that run on the device)")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    add("--figures", type=Path, metavar="FILE", help="save the figures as JSON")
    add("--report", type=Path, metavar="DIR", help="write report.md and chart.png")
    add("--publish", action="store_true", help="remake the docs' tables and charts from figures/")
    add("--processor", metavar="NAME", help="for the heading, where a virtual machine hides it")
    add("--rounds", type=int, help="default: as many as fit in --benchmark-max-time, up to 25")
    add(
        "--compile",
        choices=["auto", "always", "never"],
        default="auto",
        help="whether torch.compile is a rival (default: not for small batches)",
    )
    add("--batch", type=int, help="another batch size for the whole steps")
    add("--trained", type=int, default=100, help="steps before the whole steps are timed")
    add("--weights", type=Path, metavar="DIR", help="keep those trained models here, to use again")
    add(
        "--threads",
        type=lambda text: [int(count) for count in text.split(",")],
        metavar="1,8,32",
        help="give each whole step's lead over eager at these counts, simulated past the cores",
    )
    add("--autocast", action="store_true", help="race the whole steps under bfloat16 autocast")
    add("--seed", type=int, default=0, help="of sweep.py's draw")
    add("--cases", type=int, default=40, help="that sweep.py draws for each op")
    add("--targets", action="store_true", help="also show the speed-ups that workloads.py aims for")
    add(
        "--quick", action="store_true", help="for quick.py: eager is the only rival of a step or op"
    )
    add(
        "--all",
        "--short",
        dest="short",
        action="store_true",
        help="every step and op, but only forward plus backward, and only fused backends",
    )
    add("--default-allocator", action="store_true", help="leave glibc's allocator as it is")
    add("--cuda-graphs", action="store_true", help="time every contestant as a graph's replay")
    add("--gpu-counts", action="store_true", help="print what can be counted with no GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if config.option.publish:
        import publish

        publish.main()
        return 0
    if not config.option.gpu_counts:
        return None
    if torch.cuda.is_available():
        raise pytest.UsageError("--gpu-counts stands in for the driver, so it needs no GPU present")
    import gpu_counts  # only this needs Triton

    print(gpu_counts.tables(_workloads(config.option), config.option.dtype))
    return 0


def _workloads(option: Any) -> list[Workload]:
    return [w for suite in option.suite or ["main"] for w in SUITES[suite]]


def pytest_configure(config: pytest.Config) -> None:
    config.option.device = config.option.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if config.option.cuda_graphs and config.option.device != "cuda":
        raise pytest.UsageError("--cuda-graphs needs a GPU, and --device cuda")
    if config.option.threads and (config.option.device != "cpu" or config.option.autocast):
        raise pytest.UsageError("--threads is for float32 steps with --device cpu")
    if config.option.quick:
        config.option.compile = "never"
    if config.option.report:
        config.option.report.mkdir(parents=True, exist_ok=True)
        config.option.suite = config.option.suite or ["main", "shapes", "batches"]
        config.option.short = True
    if not config.option.default_allocator:
        keep_heap_warm()


def _backends(option: Any) -> list[str]:
    names = option.backend or (["cpu"] if option.device == "cpu" else ["triton", "cuda"])
    usable = []
    for name in names:
        backend = None if name == "reference" else selection.usable(name, option.device)
        if getattr(backend, "interpreted", False):
            backend = "it is interpreted, and an interpreter's times mean nothing"
        if not isinstance(backend, str):
            usable.append(name)
        elif option.backend or len(names) == 1:
            raise pytest.UsageError(f"cannot time {name!r}: {backend}")
    return usable if option.backend or option.short else [*usable, "reference"]


def _modes(suite: str, workload: Workload, option: Any) -> list[str]:
    modes = ["training"] if option.short else ["forward", "training"]
    if suite in ("main", "tiny") and not option.benchmark_disable:
        modes.append("consumer")
        in_float32 = workload.op == "bilinear_linear" and option.dtype == "float32"
        modes += ["without_onednn"] if in_float32 and takes_onednn(option.device) else []
    return modes


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    if "workload" not in metafunc.fixturenames:
        return
    cases = [
        pytest.param(suite, workload, mode, backend, id=f"{workload.name}-{mode}-{backend}")
        for suite in option.suite or ["main"]
        for workload in SUITES[suite]
        for mode in _modes(suite, workload, option)
        for backend in _backends(option)
    ]
    metafunc.parametrize(("suite", "workload", "mode", "backend"), cases)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: item.path.name != "steps.py")


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> str:
    return pytestconfig.getoption("device")


def pytest_report_collectionfinish(config: pytest.Config) -> str | None:
    if config.option.collectonly:  # the heading would measure a GPU, which may not be there
        return None
    return f"{report.heading(config.option)}\n{QUICK_START * config.option.quick}"


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """A contest that ends well prints its line, and so needs no dot."""
    return ("passed", "", "PASSED") if report.when == "call" and report.passed else None


@pytest.fixture(autouse=True)
def _collect(
    benchmark: Any, request: pytest.FixtureRequest, capsys: pytest.CaptureFixture[str]
) -> Iterator[None]:
    yield
    if row := benchmark.extra_info:
        _rows.append(row)
        with capsys.disabled():
            print((serving_tables if "ranker" in row else report).line(row), flush=True)
        if path := request.config.option.figures:  # each time, as a run may be stopped
            figures.save(path, report.heading(request.config.option), _rows)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if config.option.quick:
        terminalreporter.line(QUICK_END)
    if config.option.quick or not _rows:
        return
    every = report.everything, serving_tables.times, serving_tables.other_cases
    tables = "\n\n".join(filter(None, (table(_rows) for table in every)))
    setup = report.heading(config.option)
    terminalreporter.section("speed-ups")
    terminalreporter.line(f"{setup}\n\n{tables}")
    if folder := config.option.report:
        import chart  # only this needs matplotlib

        (folder / "report.md").write_text(f"{setup}\n\n{tables}\n")
        chart.draw_ops(_rows, setup, folder / "chart.png")
