"""How a batch of mixed scenarios reaches the towers, and how their logits get back into its order.

A CPU sorts the batch by scenario. A GPU would have to wait for the counts, so it gives each tower
the whole batch, with zeros in place of the other scenarios' samples.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...fields.layout import FieldLayout, Inputs
from ...fields.lookup import Lookup
from ...nn._edits import is_plain
from ...nn.linear import Embedded
from ...nn.mlp import MLP, BatchNorm
from ...ops.common import without_wrapping
from ...runtime import checks, tracing
from .towers import DCN, DNN, DeepFM, run_among, run_tower

# Layers in which no row of a batch changes another. Our BatchNorm can be told to leave rows out.
_ROW_WISE = (
    *(DNN, DeepFM, DCN, BatchNorm, MLP, nn.Sequential, nn.ModuleList, nn.Flatten, nn.Linear),
    *(nn.LayerNorm, nn.Dropout, nn.Identity, nn.ReLU, nn.PReLU, nn.LeakyReLU, nn.GELU, nn.SiLU),
    *(nn.Tanh, nn.Sigmoid),
)


def with_scenario(lookup: Lookup, scenario: Tensor) -> tuple[Lookup, Tensor]:
    """The lookup and the scenario with B rows each. Either may have come with one row for all."""
    rows = lookup.rows
    checks.tensor("scenario", scenario, checks.INTEGERS, rows)
    if scenario.dim() == 1 and scenario.shape[0] != rows.shape[0]:
        if scenario.shape[0] == 1:
            scenario = scenario.expand(rows.shape[0])
        elif rows.shape[0] == 1:
            lookup = lookup.reordered(torch.zeros_like(scenario))
    checks.shape("scenario", scenario, "[B]", lookup.rows.shape[0])
    return lookup, scenario


class Route:
    """Gives each tower the whole batch, with zeros for the other scenarios' samples.

    That is more work, but no shape depends on the data, so the host reads nothing.
    """

    ids: Tensor | None = None  # of the samples in the order of `rows`, as in `Embedded`

    def __init__(self, lookup: Lookup, scenario: Tensor, every: Tensor) -> None:
        self.lookup, self.rows, self.scenario = lookup, lookup.rows, scenario
        self.own = scenario.unsqueeze(1) == every  # [B, K]: whether a sample is in a scenario
        self.counts: list[Any] = [scenario.shape[0]] * every.shape[0]

    def split(self, vectors: Tensor) -> list[Embedded]:
        """Each tower's input, from the masked vectors of `rows`."""
        parts = torch.where(self.own.T[:, :, None, None], self.lookup.pool(vectors), 0)
        return [Embedded(part) for part in parts.unbind()]

    def with_shared(self, vectors: Tensor, shared: Tensor) -> list[Embedded]:
        """Each tower's input for the loss: the whole shared-masked batch, and then its own part.

        They go through the tower in one call, so that BatchNorm has one set of statistics.
        """
        whole, parts = self.lookup.pool(shared), self.split(vectors)
        ids: list[Any] = [None] * len(parts)
        if self.ids is not None:  # an id has a second vector where its scenario's own gate masks it
            distance = (vectors.detach() - shared.detach()).abs_().sum(2)  # faster than `any`
            own_ids = 2 * self.ids + (distance != 0)
            ids = [torch.cat([2 * self.ids, own]) for own in own_ids.split(self.counts)]
        return [Embedded(torch.cat([whole, x.vectors]), ids[k]) for k, x in enumerate(parts)]

    def in_order(self, t: Tensor) -> Tensor:
        """Puts results for the samples of `rows` into the batch's order."""
        return t

    def restore(self, parts: Sequence[Tensor]) -> Tensor:
        """Each sample's result from its own tower, in the batch's order."""
        return torch.where(self.own, torch.stack(list(parts), 1), 0).sum(1).to(parts[0].dtype)


class SortedRoute(Route):
    """Gives each tower its own samples alone. Reading their counts waits for the device, once.

    `plain` says that the table gives one vector for each id and scenario, with no hook to change
    it. What the lookup learnt then holds for the towers' inputs too.
    """

    def __init__(self, lookup: Lookup, scenario: Tensor, every: Tensor, plain: bool) -> None:
        batch = scenario.shape[0]
        # Distinct keys make the order repeatable. ONNX has no stable sort.
        order = (scenario * batch + torch.arange(batch, device=scenario.device)).argsort()
        super().__init__(lookup.reordered(order), scenario[order], every)
        self.inverse, counts = order.argsort(), self.own.sum(0)
        # jit.trace would keep Python numbers as constants.
        self.counts = list(counts.unbind()) if tracing.mode() == "jit" else counts.tolist()
        if plain and scenario.is_cpu and tracing.mode() in ("eager", "compile"):
            self.ids = self.lookup.ids()

    def split(self, vectors: Tensor) -> list[Embedded]:
        parts = self.lookup.pool(vectors).split(self.counts)
        ids: Any = [None] * len(parts) if self.ids is None else self.ids.split(self.counts)
        return [Embedded(x, ids[k]) for k, x in enumerate(parts)]

    def in_order(self, t: Tensor) -> Tensor:
        return t[self.inverse]

    def restore(self, parts: Sequence[Tensor]) -> Tensor:
        return self.in_order(torch.cat(list(parts)))


def _must_wait(scenario: object) -> bool:
    return isinstance(scenario, Tensor) and not scenario.is_cpu


def pads(towers: nn.ModuleList, scenario: object) -> bool:
    """Whether to take `Route` and spare the host its wait. That needs towers that treat each row
    alone, as the rows of zeros would otherwise change the others."""
    return _must_wait(scenario) and all(is_plain(m, *_ROW_WISE) for m in towers.modules())


@tracing.leaf
def route_batch(
    layout: FieldLayout,
    inputs: Inputs,
    scenario: Tensor | None,
    count: int,
    padded: bool,
    plain: bool,
    table: Tensor | None = None,
) -> Route:
    """Checks a batch for `count` scenarios, and finds its rows and its way to the towers."""
    if scenario is None:
        raise TypeError("scenario must be given, as this model holds every scenario")
    lookup, scenario = with_scenario(layout.locate(inputs, table), scenario)
    checks.in_range("scenario", scenario, count)
    every = torch.arange(count, device=scenario.device)
    scenario = every[without_wrapping(scenario, count)]  # this fails where in_range cannot read
    return Route(lookup, scenario, every) if padded else SortedRoute(lookup, scenario, every, plain)


def run_towers(
    towers: nn.ModuleList, parts: Sequence[Embedded], padded: Route | None
) -> list[Tensor]:
    """Each tower's logits. All run, on no rows if need be, to keep sharded ranks in step."""
    if padded is None:
        return [run_tower(tower, parts[k]) for k, tower in enumerate(towers)]
    # BatchNorm counts a tower's own samples, and for the loss the shared-masked batch before them.
    shared = padded.own.new_ones(parts[0].vectors.shape[0] - padded.own.shape[0], len(towers))
    counted = torch.cat([shared, padded.own]).split(1, 1)
    return [run_among(tower, parts[k].vectors, counted[k]) for k, tower in enumerate(towers)]
