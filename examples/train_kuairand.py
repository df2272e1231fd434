"""Trains a click model on KuaiRand-Pure through gatekern's fused ops."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import kuairand
import torch
import training
from click_models import MODELS, SENetMLP


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="the folder of CSV files"
    )
    parser.add_argument("--model", choices=list(MODELS), default="senet")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures here")
    parser.add_argument(
        "--epochs", type=int, default=5, help="at most; validation AUC stops it sooner"
    )
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=1, help="train from this many seeds in a row")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    for name in ("epochs", "batch_size", "lr", "runs"):
        if not getattr(arguments, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists; got {arguments.json}")
    return arguments


def field_gates(model: SENetMLP, rows: kuairand.Rows) -> dict[str, dict[str, float]]:
    gates = model.importances(rows)
    columns = kuairand.FIELDS, gates.mean(0).tolist(), (gates == 0).float().mean(0).tolist()
    return {
        name: {"mean": mean, "zero_share": zeros}
        for name, mean, zeros in zip(*columns, strict=True)
    }


def show(figures: dict[str, Any]) -> None:
    aucs = {"test AUC": figures["test_auc"], "  cold users": figures["cold_user_auc"]}
    aucs |= {f"  scenario (tab) {tab}": value for tab, value in figures["scenario_auc"].items()}
    aucs |= {f"test AUC of {label}": value for label, value in figures["task_auc"].items()}
    print()
    for label, value in aucs.items():
        print(f"{label:<24}{'needs both labels' if value is None else f'{value:.4f}'}")
    print(f"{'samples per second':<24}{figures['samples_per_second']:,.0f}")
    if "field_gates" in figures:
        print(f"\n{'field':<24}{'mean gate':>10}{'zeros':>8}")
        for name, gate in figures["field_gates"].items():
            print(f"{name:<24}{gate['mean']:>10.3f}{gate['zero_share']:>8.1%}")


def run(arguments: argparse.Namespace, data: kuairand.Data, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = MODELS[arguments.model](data).to(arguments.device)
    figures: dict[str, Any] = {"model": arguments.model, "seed": seed}
    figures |= training.fit(model, data, arguments.epochs, arguments.batch_size, arguments.lr)
    figures |= training.test_figures(model, data.test)
    if isinstance(model, SENetMLP):
        figures["field_gates"] = field_gates(model, data.test)
    show(figures)
    return figures


def summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    figures = {"model": runs[0]["model"], "runs": runs}
    print(f"\nmean (lowest to highest) of {len(runs)} seeds")
    for name in ("test_auc", "cold_user_auc"):
        values = [each[name] for each in runs]
        if None not in values:
            figures |= {name: statistics.mean(values), f"{name}_range": [min(values), max(values)]}
            print(f"{name:<24}{figures[name]:.4f} ({min(values):.4f} to {max(values):.4f})")
    return figures


def main() -> None:
    arguments = parse_arguments()
    try:
        data = kuairand.load(arguments.data)
    except kuairand.DataError as error:
        raise SystemExit(f"error: {error}") from None
    splits = [rows.to(arguments.device) for rows in (data.train, data.validation, data.test)]
    data = kuairand.Data(splits[0], splits[1], splits[2], data.field_sizes)
    print(
        "{:,} training, {:,} validation and {:,} test rows".format(*map(len, splits)),
        f"over {data.num_ids:,} ids",
    )

    runs = [run(arguments, data, arguments.seed + i) for i in range(arguments.runs)]
    figures = runs[0] if len(runs) == 1 else summary(runs)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
