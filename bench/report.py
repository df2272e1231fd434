"""The table of speed-ups, in Markdown."""

from typing import Any

import torch
from measuring import copy_bandwidth


def heading(option: Any) -> str:
    if option.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        heap = "default allocator" if option.default_allocator else "warm heap"
        capability = torch.backends.cpu.get_cpu_capability()
        hardware = f"CPU, {capability}, {torch.get_num_threads()} threads, {heap}"
    return (
        f"{hardware}; copy {copy_bandwidth(option.device) / 1e9:.0f} GB/s; "
        f"torch {torch.__version__}; {option.dtype}; medians of {option.rounds} rounds\n"
    )


def _cells(row: dict[str, Any]) -> dict[str, str]:
    ms = {name: f"{1e3 * seconds:.3g}" for name, seconds in row["seconds"].items()}
    over = row["speed_up"]["eager"], row["speed_up"]["compiled"]
    target = ""
    if row["target"]:
        met = all(got >= wanted for got, wanted in zip(over, row["target"], strict=True))
        target = " / ".join(f"{t:.2g}" if t else "-" for t in row["target"]) + (
            "" if met else " MISSED"
        )
    bandwidth = row["unavoidable_bytes"] / row["seconds"]["ours"]
    peaks = (row["peak_bytes"][name] / 2**20 for name in ("eager", "compiled", "ours"))
    return {
        "op": row["workload"],
        "pass": "fwd+bwd" if row["backward"] else "fwd",
        "backend": row["backend"],
        "eager ms": ms["eager"],
        "compiled ms": ms["compiled"],
        "ours ms": ms["ours"],
        "over eager": f"{over[0]:.2f}x",
        "over compiled": f"{over[1]:.2f}x",
        "target": target,
        "of copy": f"{bandwidth / row['copy_bandwidth']:.0%}",
        "peak MiB: eager / compiled / ours": " / ".join(f"{peak:.0f}" for peak in peaks),
    }


def markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "| "
        + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        + " |"
        for line in lines
    )


def _step_cells(row: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "model": row["model"],
            "run by": name,
            "ms": f"{1e3 * seconds:.0f}",
            "times ours": f"{row['speed_up'][name]:.2f}x",
            "peak MiB": f"{row['peak_bytes'][name] / 2**20:.0f}",
        }
        for name, seconds in row["seconds"].items()
    ]


def table(rows: list[dict[str, Any]]) -> str:
    ops = [_cells(row) for row in rows if "workload" in row]
    steps = [cells for row in rows if "model" in row for cells in _step_cells(row)]
    return "\n\n".join(markdown(part) for part in (ops, steps) if part)
