"""The tables of requests, from the figures that serving.py writes."""

from statistics import median

from figures import Row, Rows
from report import _ms, _ratio, markdown, result

MAIN = "headline"
OURS, FROM_RAW, RIVALS = "gatekern", "gatekern, from strings", ("ONNX Runtime", "OpenVINO")


def speed_ups(row: Row) -> dict[str, float]:
    """Each rival's time over ours: the median of that ratio in each round."""
    ours = row["rounds"][OURS]
    return {
        who: median(a / b for a, b in zip(theirs, ours, strict=True))
        for who, theirs in row["rounds"].items()
        if who in RIVALS
    }


def lead(row: Row) -> float:
    """Our speed-up over the faster rival."""
    return min(speed_ups(row).values())


def line(row: Row) -> str:
    """One contest, as it is printed while the benchmark runs."""
    case = f", {row['case']}" * (row["case"] != MAIN)
    name = f"{row['ranker']} request, {row['items']} items, 1 thread{case}"
    return result(name, row["seconds"][OURS], speed_ups(row))


def _of(rows: Rows, main: bool) -> Rows:
    return [row for row in rows if "ranker" in row and (row["case"] == MAIN) == main]


def headlines(rows: Rows) -> str:
    """For each model and number of items, our time and our lead."""
    lines: dict[str, dict[str, str]] = {}
    for row in _of(rows, main=True):
        cells = lines.setdefault(row["ranker"], {"request": row["ranker"]})
        cells[f"{row['items']} items"] = (
            f"{_ms(row['seconds'][OURS])} ms, {lead(row):.1f}\N{MULTIPLICATION SIGN}"
        )
    return markdown(list(lines.values()))


def times(rows: Rows) -> str:
    """Each contestant's median and 99th percentile, in ms."""
    return markdown(
        [
            {"model": row["ranker"], "items": str(row["items"])}
            | {
                who: f"{_ms(seconds)} / {_ms(row['percentile_99'][who])}"
                for who, seconds in row["seconds"].items()
            }
            | {"lead": _ratio(lead(row))}
            for row in _of(rows, main=True)
        ]
    )


def other_cases(rows: Rows) -> str:
    """For each case and model, the lead at each number of items."""
    leads: dict[str, dict[str, list[str]]] = {}
    for row in _of(rows, main=False):
        leads.setdefault(row["case"], {}).setdefault(row["ranker"], []).append(f"{lead(row):.1f}")
    return markdown(
        [
            {"case": case} | {name: " / ".join(each) for name, each in models.items()}
            for case, models in leads.items()
        ]
    )
