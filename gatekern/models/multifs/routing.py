"""The two ways from a mixed batch to the towers and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.tensors import is_distributed
from ...fields.layout import FieldLayout, Inputs
from ...fields.lookup import Lookup
from ...nn._edits import is_plain
from ...nn.mlp import MLP, BatchNorm, run_layers
from ...ops.common import without_wrapping
from ...runtime import checks, tracing
from .. import requests
from .towers import DCN, DNN, DeepFM, run_among, run_tower

# Layers in which no row of a batch changes another, and the BatchNorm that can leave rows out.
_ROW_WISE = (
    *(DNN, DeepFM, DCN, BatchNorm, MLP, nn.Sequential, nn.ModuleList, nn.Flatten, nn.Linear),
    *(nn.LayerNorm, nn.Dropout, nn.Identity, nn.ReLU, nn.PReLU, nn.LeakyReLU, nn.GELU, nn.SiLU),
    *(nn.Tanh, nn.Sigmoid),
)


def with_scenario(lookup: Lookup, scenario: Tensor) -> tuple[Lookup, Tensor]:
    """Both with B rows, of which either may have come with one."""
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
    """Each tower gets the whole batch, with zeros for the other scenarios' samples.

    That is more work, but no shape depends on the data, so the host reads nothing.
    """

    def __init__(self, lookup: Lookup, scenario: Tensor, every: Tensor) -> None:
        self.lookup, self.rows, self.scenario = lookup, lookup.rows, scenario
        self.own = scenario.unsqueeze(1) == every  # [B, K]
        self.counts: list[Any] = [scenario.shape[0]] * every.shape[0]

    def pool(self, vectors: Tensor) -> Tensor:
        return self.lookup.pool(vectors)

    def split(self, vectors: Tensor) -> Sequence[Tensor]:
        """Each tower's `[B, F, D]`, from the vectors of `rows`."""
        return torch.where(self.own.T[:, :, None, None], self.pool(vectors), 0).unbind()

    def in_order(self, t: Tensor) -> Tensor:
        """From the order of `rows` to the batch's own."""
        return t

    def restore(self, parts: Sequence[Tensor]) -> Tensor:
        """Each sample's result from its own tower, in the batch's order."""
        return torch.where(self.own, torch.stack(list(parts), 1), 0).sum(1).to(parts[0].dtype)


class SortedRoute(Route):
    """Each tower gets its own samples alone. Reading their counts waits for the device, once."""

    def __init__(self, lookup: Lookup, scenario: Tensor, every: Tensor) -> None:
        batch = scenario.shape[0]
        # Distinct keys make the order repeatable. ONNX has no stable sort.
        order = (scenario * batch + torch.arange(batch, device=scenario.device)).argsort()
        super().__init__(lookup.reordered(order), scenario[order], every)
        self.inverse, counts = order.argsort(), self.own.sum(0)
        # jit.trace would keep Python numbers as constants.
        self.counts = list(counts.unbind()) if tracing.mode() == "jit" else counts.tolist()

    def split(self, vectors: Tensor) -> Sequence[Tensor]:
        return self.pool(vectors).split(self.counts)

    def in_order(self, t: Tensor) -> Tensor:
        return t[self.inverse]

    def restore(self, parts: Sequence[Tensor]) -> Tensor:
        return self.in_order(torch.cat(list(parts)))


def _must_wait(scenario: object) -> bool:
    return isinstance(scenario, Tensor) and not scenario.is_cpu


def pads(towers: nn.ModuleList, scenario: object) -> bool:
    """Whether to spare the host its wait. Towers of unknown code might mix their rows."""
    return _must_wait(scenario) and all(is_plain(m, *_ROW_WISE) for m in towers.modules())


@tracing.leaf
def route_batch(
    layout: FieldLayout,
    inputs: Inputs,
    scenario: Tensor | None,
    count: int,
    padded: bool,
    table: Tensor | None = None,
) -> Route:
    if scenario is None:
        raise TypeError("scenario must be given, as this model holds every scenario")
    lookup, scenario = with_scenario(layout.locate(inputs, table), scenario)
    checks.in_range("scenario", scenario, count)
    every = torch.arange(count, device=scenario.device)
    scenario = every[without_wrapping(scenario, count)]  # fails if out of range
    return (Route if padded else SortedRoute)(lookup, scenario, every)


def run_towers(
    towers: nn.ModuleList, parts: Sequence[Tensor], padded: Route | None
) -> list[Tensor]:
    """Every tower runs, on no rows if need be, so that sharded ranks stay in step."""
    if padded is None:
        return [run_tower(tower, parts[k]) for k, tower in enumerate(towers)]
    # For the loss, the shared-masked batch comes first.
    shared = padded.own.new_ones(parts[0].shape[0] - padded.own.shape[0], len(towers))
    counted = torch.cat([shared, padded.own]).split(1, 1)
    return [run_among(tower, parts[k], counted[k]) for k, tower in enumerate(towers)]


def is_request(towers: nn.ModuleList, scenario: object) -> bool:
    """Whether the call is for one scenario, in eval mode."""
    if towers.training or not isinstance(scenario, Tensor) or tracing.mode() == "jit":
        return False
    if scenario.dim() != 1 or scenario.shape[0] != 1:
        return False
    if not _must_wait(scenario):
        return True
    return scenario.is_cuda and not (
        tracing.mode() != "eager" or torch.cuda.is_current_stream_capturing()
    )


def serve(towers: Any, x: Tensor, counts: Any, places: Sequence[int]) -> Tensor:
    """A request's logits. `counts` gives all of x to one tower, and `places` are the items' fields.

    An idle tower is left out, unless a graph or another rank may need the call.
    """
    eager, outputs = not (tracing.mode() != "eager" or is_distributed()), []
    busy = [not eager or n > 0 or x.shape[0] == 0 for n in counts]
    request, items = requests.split(x, places) if places else (x, x)
    for tower, whole, own, needed in zip(
        towers, x.split(counts), items.split(counts), busy, strict=True
    ):
        if not needed:
            continue
        if places and _starts_plainly(tower):
            first = requests.first_layer(request, own, places, tower.hidden[0])
            hidden = run_layers(list(tower.hidden)[1:], first)
            outputs.append(tower.beside(whole, tower.output(hidden)).squeeze(1))
        else:
            outputs.append(run_tower(tower, whole))
    return torch.cat(outputs)


def _starts_plainly(tower: Any) -> bool:
    plain = is_plain(tower, DNN, DeepFM, DCN) and is_plain(tower.hidden, MLP)
    return plain and is_plain(tower.hidden[0], nn.Linear)
