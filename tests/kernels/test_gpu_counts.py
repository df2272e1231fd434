"""What a GPU step costs, as far as it can be counted with no GPU."""

import re
from types import SimpleNamespace
from unittest.mock import patch

import counting
import ptx
import pytest
import torch
from compile_triton import kernels_of
from suite import python_path
from support import ROOT, output_of, python
from tables import BENCH, TYPES, gate
from workloads import MAIN, REAL_SHAPES

import gatekern
from gatekern._diagnostics.accuracy import measure_optimizer
from gatekern.kernels.sums import add_up
from gatekern.ops.sums import AddUp
from gatekern.optim import RowwiseAdagrad, TableAdam
from gatekern.runtime.op import OPS
from gatekern.runtime.records import empty

pytestmark = [pytest.mark.slow, pytest.mark.needs("no GPU")]
dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def shrunk(size):
    """A size this large is a batch's or a table's, and no kernel is compiled for those."""
    return 256 if size >= 4096 else size


MEMORY_BOUND = {
    name: build
    for name, build in {
        **{w.name: w.resized(shrunk).build for w in (*MAIN, *REAL_SHAPES)},
        **BENCH,
        "gate_multiply-16-groups": gate((64, 1024), (16, 1024), grouped=True, activation="relu"),
    }.items()
    if not name.startswith(("bilinear_interaction", "bilinear_linear"))
}
ON_EVERY_TRITON = "gate_multiply-16-groups", *(w.name for w in MAIN)


def crowded(kernels):
    used = {kernel.name: ptx.resources(kernel) for kernel in kernels}
    assert used
    return {name: r for name, r in used.items() if r.resident_warps < 16 or r.spilled_bytes}


def fused(name, dtype):
    return counting.fused(MEMORY_BOUND[name](types=TYPES[dtype]).learning())


@dtypes
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.every_triton] * (name in ON_EVERY_TRITON))
        for name in MEMORY_BOUND
    ],
)
def test_16_warps_are_resident_and_nothing_spills(name, dtype):
    assert crowded([launch.kernel for launch in fused(name, dtype)[0]]) == {}


@pytest.mark.every_triton
@pytest.mark.parametrize("width", [16, 128])
@pytest.mark.parametrize("rule", [TableAdam, RowwiseAdagrad])
def test_nor_does_a_tables_update_crowd_out_warps(rule, width):
    with gatekern.use_backend("triton"):
        kernels = kernels_of(
            lambda: measure_optimizer(rule, torch.float32, "cpu", 300, width), "sm_90"
        )
    assert crowded(kernels) == {}


@pytest.mark.parametrize("name", [n for n in MEMORY_BOUND if re.match(r"squeeze_excite\b", n)])
def test_senets_forward_loads_x_once(name):
    (forward, *_), _ = fused(name, "float32")
    code = forward.kernel.asm["ttir"]
    assert len(re.findall(r"tt\.load .* tensor<\d+x\d+x\d+x!tt\.ptr", code)) == 1
    assert "scf.for" not in code


@pytest.mark.parametrize("workload", MAIN, ids=lambda workload: workload.name)
def test_the_last_sum_is_spread_out(workload):
    """No program of add_up walks down more than eight tiles."""
    case, sums = workload.build().to("meta"), []
    op = OPS[workload.op.removesuffix("-groups")]
    backend = SimpleNamespace(name="triton", on_gpu=True, empty=empty, launch=sums.append)
    backend.call = lambda *_: None
    with patch.object(op, "formula_pass", lambda call: sums.append(call) or op.formula(call)):
        case()
    call = sums.pop()
    results = op.forward_pass(backend, True, call)
    incoming = results[: op.differentiable] + results[op.results :]
    op.backward_pass(backend, call, incoming, [t is not None for t in call[: op.tensors]])
    for record in (record for record in sums if isinstance(record, AddUp)):
        (launch,) = add_up(record)
        assert len(record.partials) <= 8 * launch.arguments["BLOCK_R"]


def test_the_tables_hold_a_gates_counts():
    # In a process of its own, as it stands in for the CUDA module, which this one may have loaded.
    script = "from gpu_counts import *; from workloads import gate\n"
    script += "print(tables([gate(64, 1024)], 'float32', (4, 2, 16, 100)))"
    printed = output_of(python("-c", script, cwd=ROOT / "bench", PYTHONPATH=python_path(ROOT)))
    tables = printed.replace(" ", "")
    assert "|gate_multiply|B64,H1024,relu|2|0|9|2.1|2.1|" in tables
    assert re.search(r"\|gate_multiply\|\d+\|\d\.\d\d\|\d+\|\d\.\d\d\|", tables)  # host time
    assert "|TableAdam|B4,F2,D16,V100|5|2|" in tables
    assert "|RowwiseAdagrad|table_update|1|" in tables


def test_pytorchs_calls_and_their_bytes():
    table, ids = torch.ones(100, 4), torch.zeros(5, dtype=torch.int64)
    with counting.pytorch_calls() as calls:
        rows = table.index_select(0, ids).view(20)
        torch.empty(20).copy_(rows * table[0, :1].expand(20))
    found = [(call.name, call.bytes) for call in calls]
    assert found == [("index_select", 80 + 40 + 80), ("mul", 80 + 4 + 80), ("copy", 80 + 80)]
