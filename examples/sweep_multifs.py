"""Sweeps MultiFS's sparsity weight on KuaiRand-Pure. Plots test AUC against the share of ids kept,
beside keeping as many of the most frequent ids."""

import statistics
from pathlib import Path
from typing import NamedTuple

import command_line
import feature_search
import torch
import training
from click_models import MultiFS
from kuairand import Data
from matplotlib.figure import Figure


class Run(NamedTuple):
    share: float
    auc: float


def run(data: Data, seed: int, sparsity: float = 0.0, share: float = 1.0) -> Run:
    torch.manual_seed(seed)
    model = MultiFS(data)
    if sparsity:
        selection = feature_search.search(model, data, sparsity, training.BATCH_SIZE, training.LR)
    else:
        selection = feature_search.keep_most_frequent(model, data, share)
    training.fit(model, data)
    return Run(selection.share, training.test_figures(model, data.test)["test_auc"])


def summary(runs: list[Run]) -> tuple[float, float, float, float]:
    """The mean share, and the mean, lowest and highest AUC."""
    shares, aucs = zip(*runs, strict=True)
    return statistics.mean(shares), statistics.mean(aucs), min(aucs), max(aucs)


def main() -> None:
    parser = command_line.parser(__doc__)
    weights = [feature_search.SPARSITY * factor for factor in (0.5, 1, 4)]
    parser.add_argument("--sparsity", type=command_line.not_negative, nargs="+", default=weights)
    parser.add_argument("--runs", type=command_line.count, default=3, help="seeds for each point")
    parser.add_argument("--plot", type=command_line.picture_file, default=Path("multifs-sweep.png"))
    arguments = parser.parse_args()
    data = command_line.load(arguments.data)
    seeds = range(arguments.seed, arguments.seed + arguments.runs)

    everything = summary([run(data, seed) for seed in seeds])
    curves = {"MultiFS": [everything], "most frequent ids": [everything]}
    for sparsity in sorted(arguments.sparsity):
        searched = [run(data, seed, sparsity) for seed in seeds]
        frequent = [run(data, s, share=r.share) for s, r in zip(seeds, searched, strict=True)]
        for points, runs in zip(curves.values(), (searched, frequent), strict=True):
            points.append(summary(runs))

    print(f"\n{'sparsity':<10}{'kept':>7}" + "".join(f"{name:>28}" for name in curves))
    for sparsity, *both in zip([0, *sorted(arguments.sparsity)], *curves.values(), strict=True):
        cells = ["{:.4f} ({:.4f} to {:.4f})".format(*point[1:]) for point in both]
        print(f"{sparsity:<10.2g}{both[0][0]:>7.1%}" + "".join(f"{cell:>28}" for cell in cells))

    figure = Figure(figsize=(6, 4), layout="constrained")
    panel = figure.subplots()
    for name, points in curves.items():
        share, mean, low, high = zip(*points, strict=True)
        panel.plot(share, mean, marker="o", label=name)
        panel.fill_between(share, low, high, alpha=0.2)
    panel.set(xlabel="share of ids kept", ylabel=f"test AUC: mean and range of {len(seeds)} seeds")
    panel.legend()
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    main()
