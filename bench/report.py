"""The table of speed-ups, in Markdown."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from floor import arithmetic_rate, copy_bandwidth

import gatekern


def processor() -> str:
    name = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())
    return (name and name[1]) or "CPU"


def heading(option: Any) -> str:
    if option.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        heap = "default allocator" if option.default_allocator else "warm heap"
        hardware = (
            f"{processor()} ({torch.backends.cpu.get_cpu_capability()}), "
            f"{torch.get_num_threads()} of {os.cpu_count()} cores, {heap}"
        )
    return (
        f"{hardware}; copy {copy_bandwidth(option.device) / 1e9:.0f} GB/s; "
        f"{arithmetic_rate(option.device) / 1e9:.0f} GFLOP/s; gatekern {gatekern.__version__}, "
        f"torch {torch.__version__}; {option.dtype}"
    )


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.{'3g' if seconds < 0.1 else '0f'}}"


def _cells(row: dict[str, Any]) -> dict[str, str]:
    seconds, speed_up = row["seconds"], row["speed_up"]
    over, target = (speed_up["eager"], speed_up["compiled"]), ""
    if any(row["target"] or ()):
        met = all(got >= wanted for got, wanted in zip(over, row["target"], strict=True))
        target = " / ".join(f"{t:.2g}" if t else "-" for t in row["target"])
        target += "" if met else " MISSED"
    three = "eager", "compiled", "ours"
    cells = {
        "op": row["op"],
        "sizes": row["sizes"],
        "pass": "fwd+bwd" if row["backward"] else "fwd",
        "backend": row["backend"],
        "ms: eager / compiled / ours": " / ".join(_milliseconds(seconds[who]) for who in three),
        "over eager": f"{over[0]:.2f}x",
        "over compiled": f"{over[1]:.2f}x",
        "target": target,
        "MB / MFLOP": f"{row['bytes'] / 1e6:.1f} / {row['operations'] / 1e6:.0f}",
        "floor": f"{row['floor_seconds'] / seconds['ours']:.0%}",
        "peak MiB": " / ".join(f"{row['peak_bytes'][who] / 2**20:.0f}" for who in three),
    }
    if row["backend"] in ("triton", "cuda"):
        cells["of copy"] = f"{row['copy_seconds'] / seconds['ours']:.0%}"
    if "float32" in speed_up:
        cells["over our float32"] = f"{speed_up['float32']:.2f}x"
    return cells


def markdown(rows: list[dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([row.get(n, "") for n in names] for row in rows)]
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
            "run by": "gatekern" if name == "ours" else name,
            "ms": _milliseconds(seconds),
            "times ours": f"{row['speed_up'][name]:.2f}x",
            "peak MiB": f"{row['peak_bytes'][name] / 2**20:.0f}",
        }
        for name, seconds in row["seconds"].items()
    ]


def table(rows: list[dict[str, Any]]) -> str:
    ops = [_cells(row) for row in rows if "workload" in row]
    steps = [cells for row in rows if "model" in row for cells in _step_cells(row)]
    return "\n\n".join(markdown(part) for part in (ops, steps) if part)
