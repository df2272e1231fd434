"""The bench suite's options, and the table that ends a run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import report
import torch
from measuring import PlainBenchmark, keep_heap_warm
from workloads import SUITES, Workload

from gatekern.backends import selection

_rows: list[dict[str, Any]] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gatekern").addoption
    add("--suite", action="append", choices=list(SUITES), help="may be repeated (default: main)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--backend", action="append", help="may be repeated (default: all that run on the device)")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    add("--figures", type=Path, metavar="FILE", help="save the figures as JSON")
    add("--report", type=Path, metavar="DIR", help="write report.md and chart.png")
    add("--rounds", type=int, default=25)
    add("--short", action="store_true", help="only forward plus backward, and only fused backends")
    add("--default-allocator", action="store_true", help="leave glibc's allocator as it is")
    add("--cuda-graphs", action="store_true", help="time every contestant as a graph's replay")
    add("--gpu-counts", action="store_true", help="print what can be counted with no GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not config.option.gpu_counts:
        return None
    if torch.cuda.is_available():
        raise pytest.UsageError("--gpu-counts stands in for the driver, so it needs no GPU present")
    import gpu_counts  # only this needs Triton

    print(gpu_counts.tables(_workloads(config.option), config.option.dtype))
    return 0


def _workloads(option: Any) -> list[Workload]:
    return [w for suite in option.suite or ["main"] for w in SUITES[suite]]


class _WithoutThePlugin:
    """A GPU machine with no network may lack pytest-benchmark."""

    @pytest.fixture
    def benchmark(self) -> PlainBenchmark:
        return PlainBenchmark()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.hasplugin("benchmark"):
        config.option.benchmark_quiet = True  # its own table has rounds, not calls, and no rivals
    else:
        config.pluginmanager.register(_WithoutThePlugin())
    config.option.device = config.option.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if config.option.cuda_graphs and config.option.device != "cuda":
        raise pytest.UsageError("--cuda-graphs needs a GPU, and --device cuda")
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


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    if "workload" not in metafunc.fixturenames:
        return
    metafunc.parametrize("workload", _workloads(option), ids=lambda w: w.name, scope="module")
    passes = [True] if option.short else [False, True]
    metafunc.parametrize("backward", passes, ids=lambda both: "training" if both else "forward")
    metafunc.parametrize("backend", _backends(option))


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> str:
    return pytestconfig.getoption("device")


@pytest.fixture(autouse=True)
def _collect(benchmark: Any) -> Iterator[None]:
    yield
    if benchmark.extra_info:
        _rows.append(benchmark.extra_info)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not _rows:
        return
    setup, table = report.heading(config.option), report.table(_rows)
    setup += "; replayed CUDA graphs" if config.option.cuda_graphs else ""
    terminalreporter.section("speed-ups")
    terminalreporter.line(f"{setup}\n\n{table}")
    if path := config.option.figures:
        path.write_text(json.dumps({"setup": setup, "rows": _rows}, indent=1))
    if folder := config.option.report:
        import chart  # only this needs matplotlib

        (folder / "report.md").write_text(f"{setup}\n\n{table}\n")
        chart.draw(_rows, setup, folder / "chart.png")
