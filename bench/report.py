"""The figures as Markdown tables, for the terminal and for the docs."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from figures import Row, Rows
from floor import gpu_copy_rate

import gatekern

Cells = dict[str, str]
PRODUCTS_ALONE = "its dense layers' products alone"
THREE_OPS = "squeeze_excite", "gate_multiply", "masked_embedding"  # one for each method
CONTESTANTS = {"eager": "eager", "compiled": "compiled", "ours": "gatekern"}
PASSES = {"forward": "forward", "consumer": "training, with a consumer"}


def processor() -> str:
    return torch.cpu.get_capabilities()["cpu_name"]


def heading(option: Any) -> str:
    if option.device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, which copies {gpu_copy_rate() / 1e9:.0f} GB/s"
        hardware += ", replayed CUDA graphs" if option.cuda_graphs else ""
    else:
        heap = "default allocator" if option.default_allocator else "warm heap"
        hardware = (
            f"{option.processor or processor()}, {torch.backends.cpu.get_cpu_capability()}, "
            f"{torch.get_num_threads()} of {os.cpu_count()} cores, {heap}"
        )
    dtype = "bfloat16 autocast" if option.autocast else option.dtype
    return f"{hardware}; gatekern {gatekern.__version__}, torch {torch.__version__}; {dtype}"


def markdown(rows: list[Cells]) -> str:
    if not rows:
        return ""
    names = list(dict.fromkeys(name for row in rows for name in row))
    names = [name for name in names if any(row.get(name) for row in rows)]
    lines = [names, ["---"] * len(names), *([row.get(n, "") for n in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "| "
        + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        + " |"
        for line in lines
    )


def _number(value: float | None, unit: float = 1) -> str:
    """Three digits, or all that come before the point."""
    if value is None:
        return ""
    return f"{value / unit:.0f}" if value / unit >= 99.95 else f"{value / unit:#.3g}"


def _ms(seconds: float | None) -> str:
    return _number(seconds, 1e-3)


def _mib(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:.0f}"


def _ratio(value: float | None) -> str:
    return f"{value:.2f}" if value else ""


def _percent(part: float | None, whole: float) -> str:
    return "" if part is None else f"{100 * part / whole:.0f}"


def _op(row: Row) -> str:
    return row["op"] + (" without oneDNN" if row["mode"] == "without_onednn" else "")


def _model(row: Row) -> str:
    return row["model"] + (f", F {row['fields']}" if "fields" in row else "")


def _which(rows: Rows) -> Iterator[tuple[Row, Cells]]:
    """Each row, with the cells that tell it from the others."""
    passes = [PASSES.get(row["mode"], "training") for row in rows]
    backends = {row["backend"] for row in rows}
    for row, which_pass in zip(rows, passes, strict=True):
        cells = {
            "op": _op(row),
            "as in": row["label"] if row["suite"] == "shapes" else "",
            "sizes": row["sizes"],
            "pass": which_pass if len(set(passes)) > 1 else "",
            "backend": row["backend"] if len(backends) > 1 else "",
        }
        yield row, cells


def times(rows: Rows) -> str:
    rivals = {"eager": "eager", "compiled": "compiled", "float32": "our float32"}
    table = []
    for row, cells in _which(rows):
        cells |= {f"{name}, ms": _ms(row["seconds"].get(who)) for who, name in CONTESTANTS.items()}
        cells |= {f"speed-up over {n}": _ratio(row["speed_up"].get(k)) for k, n in rivals.items()}
        for name, target in zip(rivals, row.get("target", (0, 0)), strict=False):
            cells[f"target over {name}"] = _ratio(target)
        table.append(cells)
    return markdown(table)


def floors(rows: Rows) -> str:
    return markdown(
        [
            cells
            | {
                "MB to move": _number(row["bytes"], 1e6),
                "MFLOP": _number(row["operations"], 1e6),
                "floor, ms": _ms(row.get("floor_seconds")),
                "floor, % of our time": _percent(row.get("floor_seconds"), row["seconds"]["ours"]),
                "% of the copy rate": _percent(row.get("copy_seconds"), row["seconds"]["ours"]),
            }
            for row, cells in _which([r for r in rows if {"floor_seconds", "copy_seconds"} & {*r}])
        ]
    )


def memory(rows: Rows) -> str:
    return markdown(
        [
            cells
            | {f"{n}, peak MiB": _mib(row["peak_bytes"].get(who)) for who, n in CONTESTANTS.items()}
            for row, cells in _which([row for row in rows if "peak_bytes" in row])
        ]
    )


def by_batch(rows: Rows) -> str:
    table: dict[str, Cells] = {}
    for row in rows:
        cells = table.setdefault(row["op"], {"op": row["op"]})
        cells[f"speed-up at B {row['batch']}"] = _ratio(row["speed_up"]["eager"])
    return markdown(list(table.values()))


def steps(rows: Rows) -> str:
    return markdown(
        [
            {
                "step": _model(row) if who == "ours" else "",
                "run by": "gatekern" if who == "ours" else who,
                "ms": _ms(row["seconds"][who]),
                "its time over gatekern's": "" if who == "ours" else _ratio(row["speed_up"][who]),
                "peak MiB": "" if who == PRODUCTS_ALONE else _mib(row["peak_bytes"][who]),
            }
            for row in rows
            for who in dict.fromkeys(["ours", *row["seconds"]])
        ]
    )


def over_the_best(row: Row) -> float:
    return min(ratio for who, ratio in row["speed_up"].items() if _is_rival(who))


def headlines(rows: Rows) -> str:
    """Each step's speed-up over its best rival, in a column for each dtype, and its memory."""
    table: dict[str, Cells] = {}
    for row in rows:
        cells = table.setdefault(row["model"], {"step": row["model"]})
        cells[f"speed-up in {row['setup'].rpartition('; ')[2]}"] = f"{over_the_best(row):.1f}"
    for row in reversed(rows):  # so that the first dtype's memory is the one that stays
        peak = row["peak_bytes"]["ours"] / row["peak_bytes"]["compiled"]
        table[row["model"]]["our peak memory / compiled's"] = _ratio(peak)
    return markdown(list(table.values()))


def speed_ups(rows: Rows) -> str:
    """Each op's speed-ups, without its times."""
    return markdown(
        [
            {"op": f"`{row['op']}`"}
            | {
                f"speed-up over {who}": f"{row['speed_up'][who]:.1f}"
                for who in ("eager", "compiled")
            }
            for row in rows
        ]
    )


def _threads(at: Row) -> str:
    return f"{at['threads']} thread{'s' * (at['threads'] > 1)}" + ", simulated" * at["simulated"]


def leads(rows: Rows) -> str:
    """Each step's speed-up over eager, by thread count."""
    return markdown(
        [
            {"step": row["step"]} | {_threads(at): f"{at['lead']:.1f}" for at in row["by_threads"]}
            for row in rows
            if "by_threads" in row
        ]
    )


def leads_in_full(rows: Rows) -> str:
    """The same with the times, and with each kernel that has a twentieth of ours."""
    return markdown(
        [
            {
                "step": row["step"] if at is row["by_threads"][0] else "",
                "on": _threads(at),
                "gatekern, ms": _ms(at["seconds"]["ours"]),
                "eager, ms": _ms(at["seconds"]["eager"]),
                "speed-up": _ratio(at["lead"]),
                "% of the first speed-up": _percent(at["lead"], row["by_threads"][0]["lead"]),
                "% of our time": ", ".join(
                    f"{name} {100 * share:.0f}"
                    for name, share in at["shares"].items()
                    if share >= 0.05
                ),
            }
            for row in rows
            for at in row.get("by_threads", [])
        ]
    )


def curves(rows: Rows) -> dict[str, dict[int, float]]:
    """For each contest, its speed-up by the number of fields."""
    found: dict[str, dict[int, float]] = {}
    for row in rows:
        if "fields" in row:
            rivals = " and ".join(filter(_is_rival, row["speed_up"]))
            curve = found.setdefault(f"{row['model']}, over {rivals}", {})
            curve[row["fields"]] = over_the_best(row)
    return found


def by_fields(rows: Rows) -> str:
    return markdown(
        [
            {"speed-up of": name} | {f"F {count}": _ratio(ratio) for count, ratio in curve.items()}
            for name, curve in curves(rows).items()
        ]
    )


def _is_rival(who: str) -> bool:
    return who not in ("ours", "float32", PRODUCTS_ALONE) and not who.startswith("gatekern")


def _case(row: Row) -> str:
    if "model" in row:
        return _model(row) + ", under autocast" * row.get("setup", "").endswith("autocast")
    dtype = row["dtype"] != "float32" and row["dtype"]
    return ", ".join(filter(None, [_op(row), row["sizes"], PASSES.get(row["mode"]), dtype]))


def losses(rows: Rows) -> str:
    """Every contest that a rival won."""
    return markdown(
        [
            {"case": _case(row), "faster rival": who, "its time over gatekern's": _ratio(ratio)}
            for row in rows
            for who, ratio in row.get("speed_up", {}).items()
            if _is_rival(who) and round(ratio, 2) < 1
        ]
    )


def result(name: str, seconds: float, ratios: dict[str, float]) -> str:
    over = ", ".join(f"{ratio:.2f}x as fast as {who}" for who, ratio in ratios.items())
    return f"{name:<52} {_ms(seconds):>6} ms   {over}"


def line(row: Row) -> str:
    """One contest of ops or steps, as it is printed while the benchmark runs."""
    if "by_threads" in row:
        return "\n".join(
            result(f"{row['step']}, {_threads(at)}", at["seconds"]["ours"], {"eager": at["lead"]})
            for at in row["by_threads"]
        )
    name = _case(row) + f" ({row['data']})" if "data" in row else _case(row)
    rivals = {who: ratio for who, ratio in row["speed_up"].items() if _is_rival(who)}
    return result(name, row["seconds"]["ours"], rivals)


def everything(rows: Rows) -> str:
    ops, whole = ([row for row in rows if key in row] for key in ("workload", "model"))
    data = "\n".join(dict.fromkeys(f"Steps on {row['data']}." for row in rows if row.get("data")))
    tables = (
        data,
        steps(whole),
        leads_in_full(rows),
        times(ops),
        floors(ops),
        memory(ops),
    )
    return "\n\n".join(filter(None, tables))
