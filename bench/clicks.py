"""Batches for the whole steps: KuaiRand's clicks, or without KUAIRAND_DIR, generated ones."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gatekern.models import Categorical

BATCHES, GROUPS, SCENARIOS = 256, 8, 3

# KuaiRand's numbers of values, and for each field the share of the commonest one. The user's and
# the video's first fields are their ids, which decide the others.
_USER = [(18952, 0.002), (10, 0.66), (3, 0.8), (3, 0.84), (9, 0.2), (10, 0.37), (8, 0.28)]
_USER += [(9, 0.71), (3, 0.52), (8, 0.31), (48, 0.23), (1297, 0.04), (17, 0.38), (26, 0.99)]
_USER += [(4, 0.51), (98, 0.08), (431, 0.02), (8, 0.23), (6, 0.42), (5, 0.77), (4, 0.67)]
_USER += [(4, 0.94), (4, 0.87), (4, 0.96), (4, 0.93), (4, 0.97)]
_VIDEO = [(4849, 0.01), (18, 0.13), (4433, 0.01), (4, 0.99), (12, 0.45), (7, 0.91), (102, 0.19)]
_CONTEXT = [(6, 0.78), (25, 0.07)]


class Log(NamedTuple):
    source: str
    sizes: list[int]
    ids: Tensor  # [N, F], each field's from 0
    labels: Tensor
    group: Tensor  # POSO's code
    scenario: Tensor


def _starts(sizes: list[int]) -> Tensor:
    return torch.tensor([0, *sizes[:-1]]).cumsum(0)


def _skewed(values: int, commonest: float, count: int) -> Tensor:
    """By Zipf's law, with the exponent that gives the commonest value about that share."""
    odds = torch.arange(1.0, values + 1) ** -torch.linspace(0, 8, 401).unsqueeze(1)
    best = (1 / odds.sum(1) - commonest).abs().argmin()
    return torch.multinomial(odds[best], count, replacement=True)


def generated(count: int = 130_000) -> Log:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        columns = [_skewed(*field, count) for field in _CONTEXT]
        for key, *others in (_USER, _VIDEO):
            ids = _skewed(*key, count)
            columns += [ids, *(_skewed(*field, key[0])[ids] for field in others)]
        sizes, ids = [values for values, _ in _CONTEXT + _USER + _VIDEO], torch.stack(columns, 1)
        logits = torch.randn(sum(sizes))[ids + _starts(sizes)].sum(1)
        labels = torch.bernoulli(((logits - logits.mean()) / logits.std()).sigmoid())
        group = torch.randint(GROUPS, (count,))
    return Log("generated ids", sizes, ids, labels, group, ids[:, 0].clamp(max=SCENARIOS - 1))


@cache
def log() -> Log:
    if not (folder := os.environ.get("KUAIRAND_DIR")):
        return generated()
    import kuairand  # only this needs pandas

    data = kuairand.load(Path(folder))
    rows, sizes = data.train, [field.num_values + 1 for field in data.fields]
    ids = torch.stack([rows.inputs[field.name] for field in data.fields], 1)
    scenario = rows.scenario.clamp(max=SCENARIOS - 1)
    return Log("KuaiRand", sizes, ids, rows.click, rows.inputs["views"], scenario)


def _shuffled(rows: Tensor, batch: int) -> Tensor:
    """`[BATCHES, batch]`, an epoch after another."""
    epochs = [rows[torch.randperm(len(rows))] for _ in range(BATCHES * batch // len(rows) + 1)]
    return torch.cat(epochs)[: BATCHES * batch].view(BATCHES, batch)


class Clicks:
    """The current batch. `advance` writes the next into the same tensors, so a graph can hold it.

    With `by_scenario`, each batch is sorted by scenario and has the same number from each, which
    lets torch.compile take the rivals' shapes as fixed.
    """

    def __init__(self, log: Log, batch: int, device: str, by_scenario: bool = False) -> None:
        torch.manual_seed(0)
        self.about = f"{log.source}, B {batch}, F {len(log.sizes)}"
        self.sizes = log.sizes
        self.fields = [Categorical(f"f{i}", size) for i, size in enumerate(log.sizes)]
        parts = log.scenario if by_scenario else torch.zeros_like(log.scenario)
        counts = (parts.bincount().cumsum(0) * batch // len(parts)).diff(prepend=parts.new_zeros(1))
        order = [_shuffled((parts == k).nonzero()[:, 0], n) for k, n in enumerate(counts.tolist())]
        self._order, self._next = torch.cat(order, 1).to(device), parts.new_zeros(1, device=device)
        columns = log.ids, log.ids + _starts(log.sizes), log.labels, log.group, log.scenario
        self._columns = [column.to(device) for column in columns]
        self._batch = [column[self._order[0]] for column in self._columns]
        self.ids, self.rows, self.labels, self.group, self.scenario = self._batch

    def advance(self, steps: int = 1) -> None:
        chosen = self._order.index_select(0, self._next.add_(steps).remainder_(BATCHES))[0]
        for column, batch in zip(self._columns, self._batch, strict=True):
            torch.index_select(column, 0, chosen, out=batch)
