"""Makes the docs' tables and charts from the raw figures:  ./run bench --publish

In any page, the text between `<!-- figures: NAME -->` and `<!-- end -->` is replaced. NAME is a
key of TABLES, or a file of figures such as `steps.json` for its whole steps.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import figures
import report
import serving_tables
from figures import Rows

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ROOT / "bench/figures"
CHARTS = ROOT / "docs/figures/steps.png", ROOT / "docs/figures/ops.png"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_MARKED = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.S)


def _ops(rows: Rows, suite: str, *modes: str, dtype: str = "float32") -> Rows:
    wanted = [(suite, mode, dtype) for mode in modes or ["training"]]
    return [row for row in rows if (row.get("suite"), row.get("mode"), row.get("dtype")) in wanted]


def _of(rows: Rows, *sources: str) -> Rows:
    return [row for source in sources for row in rows if row["source"] == source]


def _setups(rows: Rows) -> list[str]:
    """Without the dtype, which the tables give."""
    return sorted({row["setup"].rpartition(";")[0] for row in rows})


def _with_setup(table: str, rows: Rows) -> str:
    about = [*dict.fromkeys(row["data"] for row in rows if "data" in row), *_setups(rows)]
    return "\n\n".join(filter(None, [table, *["> " + "; ".join(about)] * bool(about)]))


TABLES: dict[str, Callable[[Rows], str]] = {
    "headlines": lambda rows: report.headlines(_of(rows, "steps.json", "steps_autocast.json")),
    "three_ops": lambda rows: report.speed_ups(
        [row for row in _ops(rows, "main") if row["op"] in report.THREE_OPS]
    ),
    "avx2": lambda rows: _with_setup(report.headlines(own := _of(rows, "steps_avx2.json")), own),
    "leads": lambda rows: report.leads(_of(rows, "threads.json")),
    "threads": lambda rows: _with_setup(report.leads_in_full(rows), _of(rows, "threads.json")),
    "fields": lambda rows: _with_setup(
        report.by_fields(rows), [{"setup": row["setup"]} for row in _of(rows, "by_fields.json")]
    ),
    "setup": lambda rows: _with_setup("", [row for row in rows if "workload" in row]),
    "main": lambda rows: report.times(_ops(rows, "main", "training", "without_onednn")),
    "consumer": lambda rows: report.times(_ops(rows, "main", "consumer")),
    "floor": lambda rows: report.floors(_ops(rows, "main")),
    "memory": lambda rows: report.memory(_ops(rows, "main")),
    "shapes": lambda rows: report.times(_ops(rows, "shapes")),
    "batches": lambda rows: report.by_batch(_ops(rows, "batches")),
    "bfloat16": lambda rows: report.times(_ops(rows, "main", dtype="bfloat16")),
    "requests": serving_tables.headlines,
    "request_times": lambda rows: _with_setup(
        serving_tables.times(rows), _of(rows, "serving.json")
    ),
    "request_cases": serving_tables.other_cases,
    "losses": lambda rows: report.losses(rows) or ("No rival won a contest." if rows else ""),
}


def filled(page: str, rows: Rows) -> str:
    def table(name: str) -> str:
        if name.endswith(".json"):
            return _with_setup(report.steps(own := _of(rows, name)), own)
        return TABLES[name](rows)

    return _MARKED.sub(lambda m: f"{m[1]}\n{table(m[2]) or 'Not measured.'}\n\n{m[3]}", page)


def digest(rows: Rows) -> str:
    """Each chart carries it, so that a test can tell which figures it shows."""
    return hashlib.sha256(repr(rows).encode()).hexdigest()


def main() -> None:
    import chart  # only this needs matplotlib

    rows = figures.load(FIGURES)
    for page in PAGES:
        page.write_text(filled(page.read_text(), rows))
    steps, ops = _of(rows, "steps.json"), _of(rows, "ops.json")
    chart.draw_steps(steps, rows, *_setups(steps), CHARTS[0], Comment=digest(rows))
    chart.draw_ops(ops, *_setups(ops), CHARTS[1], Comment=digest(rows))
