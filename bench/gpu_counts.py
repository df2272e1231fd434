"""The tables of `./run bench --gpu-counts`, in Markdown. docs/gpu.md explains them."""

from collections import Counter
from typing import Any

import counting
import floor
import host_time
import ptx
import torch
import triton
from op_cases import zipf_ids
from report import markdown, processor
from workloads import TINY, Workload, pairs_into_dense

from gatekern._diagnostics.accuracy import sparse
from gatekern.optim import RowwiseAdagrad, TableAdam

Row = dict[str, str]
Calls = list[counting.Call]
Table = tuple[int, int, int, int]  # B, F, D and V
SAMPLED_BLOCKS, EVERY_BLOCK = 32, 2**30


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f}"


def _kernel_rows(name: str, launches: list[Any]) -> list[Row]:
    rows = []
    for kernel, count in Counter(launch.kernel for launch in launches).items():
        used = ptx.resources(kernel)
        rows.append(
            {
                "op": name,
                "kernel": kernel.name.removesuffix("_kernel"),
                "launches": str(count),
                "registers": str(used.registers),
                "spilled bytes": str(used.spilled_bytes),
                "shared KiB": f"{used.shared_bytes / 1024:.1f}",
                "resident warps": str(used.resident_warps),
            }
        )
    return rows


def _rows(
    name: str, sizes: str, launches: list[Any], calls: Calls, rivals: list[Calls], least: int
) -> tuple[Row, list[Row]]:
    requested = sum(launch.counts.loaded_bytes + launch.counts.stored_bytes for launch in launches)
    requested += sum(call.bytes for call in calls)
    row = {
        "op": name,
        "sizes": sizes,
        "launches": str(len(launches) + len(calls)),
        "of them PyTorch's": str(len(calls)),
        "eager's launches": str(min(map(len, rivals))),
        "unavoidable MB": _megabytes(least),
        "requested MB": _megabytes(requested),
        "eager's MB": _megabytes(min(sum(call.bytes for call in rival) for rival in rivals)),
    }
    return row, _kernel_rows(name, launches)


def _count(workload: Workload, dtype: torch.dtype) -> tuple[Row, list[Row]]:
    case = workload.build(types=(dtype, dtype)).learning()
    # Where one kernel leaves ids for the next to follow, every block has to run.
    ours = counting.fused(case, EVERY_BLOCK if "ids" in case.tensors else SAMPLED_BLOCKS)
    least = floor.traffic(floor.passes(workload, case, backward=True))
    return _rows(workload.name, workload.sizes, *ours, counting.eager(workload, case), least)


def _count_update(rule: type, dtype: torch.dtype, table: Table) -> tuple[Row, list[Row]]:
    """Eager is PyTorch's optimizer for sparse gradients."""
    batch, fields, width, rows = table
    ids = zipf_ids(batch, fields, rows, torch.manual_seed(0)).flatten()
    weight = torch.zeros(rows, width, dtype=dtype)
    weight.grad = sparse(ids, torch.randn(len(ids), width), weight)
    ours = counting.of_step(lambda: rule([weight]).step, EVERY_BLOCK)
    rival = (torch.optim.SparseAdam if rule is TableAdam else torch.optim.Adagrad)([weight])
    rival.step()
    with counting.pytorch_calls() as calls:
        rival.step()
    row = width * weight.element_size() + 4 + (4 * width if rule is TableAdam else 0)
    least = ids.nbytes + len(ids) * width * weight.element_size() + 2 * len(ids.unique()) * row
    return _rows(
        rule.__name__, f"B {batch}, F {fields}, D {width}, V {rows:,}", *ours, [calls], least
    )


def first_layer(dtype: torch.dtype) -> list[Row]:
    """Each launch of `bilinear_linear` at FiBiNET's size."""
    case = pairs_into_dense(4096).build(types=(dtype, dtype)).learning()
    return [
        {
            "kernel": launch.name.removesuffix("_kernel"),
            "programs": f"{launch.grid[0]:,}",
            "registers": str(ptx.resources(launch.kernel).registers),
            "shared KiB": f"{launch.kernel.metadata.shared / 1024:.0f}",
            "requested MB": _megabytes(launch.counts.loaded_bytes + launch.counts.stored_bytes),
            "million PTX instructions of warps": f"{launch.counts.instructions / 1e6:.1f}",
        }
        for launch in counting.fused(case, SAMPLED_BLOCKS)[0]
    ]


def _tiny(workloads: list[Workload]) -> list[Workload]:
    """One for each op: its row of TINY, or else its workload with no size above 4."""
    tiny = {w.op: w.resized(lambda size: min(size, 4)) for w in workloads}
    return list((tiny | {w.op: w for w in TINY if w.op in tiny}).values())


def _host_row(tiny: Workload) -> Row:
    row = {"op": tiny.op}
    for backend in ("triton", "cuda"):
        seconds, share = host_time.host_time(tiny, backend)
        row |= {
            f"µs on {backend}": f"{seconds * 1e6:.0f}",
            f"share of eager's on {backend}": f"{share:.2f}",
        }
    return row


def tables(workloads: list[Workload], dtype: str, table: Table = (4096, 39, 16, 10**6)) -> str:
    counted = [_count(workload, getattr(torch, dtype)) for workload in workloads]
    counted += [
        _count_update(rule, getattr(torch, dtype), table) for rule in (TableAdam, RowwiseAdagrad)
    ]
    sections = {
        "Launches and bytes": [row for row, _ in counted],
        "Registers and resident warps": [row for _, rows in counted for row in rows],
        "Host time": [_host_row(tiny) for tiny in _tiny(workloads)],
    }
    if dtype != "float32" and any(w.op == "bilinear_linear" for w in workloads):
        sections["FiBiNET's first layer"] = first_layer(getattr(torch, dtype))
    versions = f"Triton {triton.__version__}, torch {torch.__version__}"
    setup = f"Compiled for sm_90, in {dtype}, with {versions}. Host: {processor()}."
    return "\n\n".join([setup, *(f"### {k}\n\n{markdown(v)}" for k, v in sections.items())])
