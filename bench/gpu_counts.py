"""The tables of `./run bench --gpu-counts`, in Markdown. docs/gpu-counts.md explains them."""

from collections import Counter
from typing import Any

import counting
import floor
import host_time
import ptx
import torch
import triton
from report import markdown, processor
from workloads import TINY, Workload

Row = dict[str, str]
SAMPLED_BLOCKS = 32


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f}"


def _kernel_rows(workload: Workload, launches: list[Any]) -> list[Row]:
    rows = []
    for kernel, count in Counter(launch.kernel for launch in launches).items():
        used = ptx.resources(kernel)
        rows.append(
            {
                "op": workload.name,
                "kernel": kernel.name.removesuffix("_kernel"),
                "launches": str(count),
                "registers": str(used.registers),
                "spilled bytes": str(used.spilled_bytes),
                "shared KiB": f"{used.shared_bytes / 1024:.1f}",
                "resident warps": str(used.resident_warps),
            }
        )
    return rows


def _count(workload: Workload, dtype: torch.dtype) -> tuple[Row, list[Row]]:
    case = workload.build(types=(dtype, dtype)).learning()
    # Where one kernel leaves ids for the next to follow, every block has to run.
    launches, calls = counting.fused(case, 2**30 if "ids" in case.tensors else SAMPLED_BLOCKS)
    rivals = counting.eager(workload, case)
    least = floor.traffic(floor.passes(workload, case, backward=True))
    requested = sum(launch.counts.loaded_bytes + launch.counts.stored_bytes for launch in launches)
    requested += sum(call.bytes for call in calls)
    row = {
        "op": workload.name,
        "sizes": workload.sizes,
        "launches": str(len(launches) + len(calls)),
        "of them PyTorch's": str(len(calls)),
        "eager's launches": str(min(map(len, rivals))),
        "unavoidable MB": _megabytes(least),
        "requested MB": _megabytes(requested),
        "eager's MB": _megabytes(min(sum(call.bytes for call in rival) for rival in rivals)),
    }
    return row, _kernel_rows(workload, launches)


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


def tables(workloads: list[Workload], dtype: str) -> str:
    counted = [_count(workload, getattr(torch, dtype)) for workload in workloads]
    sections = {
        "Launches and bytes": [row for row, _ in counted],
        "Registers and resident warps": [row for _, rows in counted for row in rows],
        "Host time": [_host_row(tiny) for tiny in _tiny(workloads)],
    }
    versions = f"Triton {triton.__version__}, torch {torch.__version__}"
    setup = f"Compiled for sm_90, in {dtype}, with {versions}. Host: {processor()}."
    return "\n\n".join([setup, *(f"### {k}\n\n{markdown(v)}" for k, v in sections.items())])
