"""The report's chart."""

import textwrap
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = list[dict[str, Any]]
COLOURS = {"eager": "#9aa5b1", "compiled": "#e8a33d", "ours": "#2b6cb0"}


def _bars(panel: Axes, title: str, series: dict[str, tuple[str, list[float]]], style: str) -> None:
    height = 0.8 / len(series)
    for i, (who, (label, values)) in enumerate(series.items()):
        places = [row - 0.4 + height * (i + 0.5) for row in range(len(values))]
        bars = panel.barh(places, values, height, label=label, color=COLOURS[who])
        panel.bar_label(bars, fmt=style, fontsize=7, padding=2)
    panel.set_title(title, fontsize=10)
    panel.margins(x=0.12)
    if len(series) > 1:
        panel.legend(fontsize=8)


def _by_batch(panel: Axes, rows: Rows, rival: str, title: str) -> None:
    for op in dict.fromkeys(row["op"] for row in rows):
        points = sorted((row["batch"], row["speed_up"][rival]) for row in rows if row["op"] == op)
        panel.loglog(*zip(*points, strict=True), marker=".", label=op)
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
    panel.minorticks_off()
    panel.set_xlabel("batch size")
    panel.set_title(title, fontsize=10)


def draw(rows: Rows, setup: str, path: Path) -> None:
    """Forward plus backward on the first backend: the main workloads, and their smaller batches."""
    rows = [r for r in rows if r.get("backward") and r["backend"] == rows[0]["backend"]]
    main = [row for row in rows if not row["label"]] or rows
    figure = Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle("\n".join(["Forward plus backward", *textwrap.wrap(setup, 140)]), fontsize=9)
    top, bottom = figure.subfigures(2, height_ratios=[3, 2.2])
    speed, floor, memory = top.subplots(1, 3, sharey=True, width_ratios=[3, 1.6, 2.4])
    speed.set_yticks(range(len(main)), [row["workload"] for row in main])
    speed.invert_yaxis()
    speed.axvline(1, color="black", linewidth=0.8)
    names = {"eager": "eager", "compiled": "torch.compile", "ours": "gatekern"}
    over = {k: (f"over {names[k]}", [r["speed_up"][k] for r in main]) for k in list(names)[:2]}
    _bars(speed, "speed-up", over, "%.1fx")
    shares = [100 * row["floor_seconds"] / row["seconds"]["ours"] for row in main]
    _bars(floor, "floor as % of our time", {"ours": ("", shares)}, "%.0f")
    peaks = {k: (names[k], [row["peak_bytes"][k] / 2**20 for row in main]) for k in names}
    _bars(memory, "peak memory, MiB", peaks, "%.0f")

    batches = [r for r in rows if r["batch"] and r["label"] in ("", f"b{r['batch']}")]
    for panel, rival in zip(bottom.subplots(1, 2, sharey=True), over, strict=True):
        _by_batch(panel, batches, rival, f"speed-up over {names[rival]}")
    if batches:
        panel.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=90)
