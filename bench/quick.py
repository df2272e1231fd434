"""What `./run bench` times when it has no argument: three ops, a training step and a request.

The contests are those of the longer benchmarks, without the rivals that take minutes to compile.
"""

from pathlib import Path
from typing import Any

import bench_ops
import pytest
import serving
import steps
from report import THREE_OPS
from serving_tables import MAIN
from workloads import SUITES


@pytest.mark.parametrize("op", THREE_OPS)
def bench_op(benchmark: Any, op: str, device: str, pytestconfig: pytest.Config) -> None:
    sizes = next(workload for workload in SUITES["main"] if workload.op == op)
    backend = bench_ops.DEFAULT_BACKEND[device]
    bench_ops.bench_op(benchmark, "main", sizes, "training", backend, device, pytestconfig)


def bench_step(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    steps.bench_fibinet(benchmark, device, pytestconfig)


def bench_request(benchmark: Any, tmp_path: Path, pytestconfig: pytest.Config) -> None:
    served = serving.serve(
        "POSO-MLP", MAIN, pytestconfig.option.trained, tmp_path, ["ONNX Runtime"]
    )
    serving.bench_request(benchmark, MAIN, served, 100, pytestconfig)
