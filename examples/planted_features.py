"""MultiFS on generated data, where it is known which features each scenario needs."""

import argparse
import statistics
from typing import Any

import torch
from torch import Tensor

from gatekern.models import Categorical, MultiFS, Selection

SCENARIOS, VALUES, ROWS = 3, 20, 60_000
SHARED, NOISE = -1, -2
OWNERS = torch.tensor([SHARED] * 3 + [0, 0, 1, 1, 2, 2] + [NOISE] * 6)  # of each field
SETTINGS = "balanced", "skewed ids", "unequal scenarios"
EPOCHS, BATCH_SIZE = 5, 512


def generate(setting: str) -> tuple[Tensor, Tensor, Tensor]:
    """Each value of a field adds +1 or -1 to the logit, in the scenarios that use the field."""
    id_odds = torch.arange(1.0, VALUES + 1) ** (-1.2 if setting == "skewed ids" else 0)
    scenario_odds = torch.tensor([7.0, 2, 1] if setting == "unequal scenarios" else [1.0, 1, 1])
    ids = id_odds.multinomial(ROWS * len(OWNERS), replacement=True).view(ROWS, -1)
    scenario = scenario_odds.multinomial(ROWS, replacement=True)
    effects = torch.stack([torch.randperm(VALUES) % 2 * 2.0 - 1 for _ in OWNERS], 1)
    used = (OWNERS == SHARED) | (scenario.unsqueeze(1) == OWNERS)
    return ids, scenario, (effects.gather(0, ids) * used).sum(1).sigmoid().bernoulli()


def search(ids: Tensor, scenario: Tensor, labels: Tensor, **penalties: Any) -> Selection:
    fields = [Categorical(f"field {i}", VALUES) for i in range(len(OWNERS))]
    model = MultiFS(fields, 8, SCENARIOS, hidden_dims=[32], **penalties)
    optimizer = torch.optim.Adam(model.parameter_groups(3e-3), fused=True)
    for epoch in range(EPOCHS):
        model.anneal(epoch / (EPOCHS - 1))
        for batch in torch.randperm(ROWS).split(BATCH_SIZE):
            optimizer.zero_grad()
            model(ids[batch], scenario[batch], labels[batch]).total.backward()
            optimizer.step()
    return model.select()


def score(selection: Selection) -> dict[str, float]:
    owner = OWNERS.repeat_interleave(VALUES)
    planted_own = owner.unsqueeze(1) == torch.arange(SCENARIOS)
    found_own = selection.own & ~selection.shared.unsqueeze(1)
    needed = planted_own | (owner == SHARED).unsqueeze(1)

    def share(flags: Tensor) -> float:
        return int(flags.sum()) / max(len(flags), 1)

    return {
        "recall": share(selection.kept[needed]),
        "precision": share(needed[selection.kept]),
        "shared recall": share(selection.shared[owner == SHARED]),
        "shared precision": share((owner == SHARED)[selection.shared]),
        "scenario-only recall": share(found_own[planted_own]),
        "scenario-only precision": share(planted_own[found_own]),
        "noise dropped": share(~selection.kept.any(1)[owner == NOISE]),
    }


def evaluate(setting: str, seeds: list[int], **penalties: Any) -> dict[str, list[float]]:
    runs = []
    for seed in seeds:
        torch.manual_seed(seed)
        runs.append(score(search(*generate(setting), **penalties)))
    return {name: [run[name] for run in runs] for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    seeds = parser.parse_args().seeds
    for setting in SETTINGS:
        print(f"{setting}: mean (lowest to highest) of {len(seeds)} seeds")
        for name, values in evaluate(setting, seeds).items():
            mean = statistics.mean(values)
            print(f"  {name:<25}{mean:.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
