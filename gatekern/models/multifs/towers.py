"""One tower per scenario, and the routing of a mixed batch to them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _fx
from ...dispatch import checks
from ...nn._common import Factory, check_widths
from ...nn._dense import Stack
from ...reference.common import without_wrapping
from ..layout import FieldLayout, Inputs
from ..lookup import Lookup
from ..warm_start import SAME, Axes, Axis

TowerFactory = Callable[[int, int], nn.Module]  # takes F and D
CROSS_LAYERS = 3


class DNN(nn.Module):
    def __init__(self, widths: Sequence[int], stack: Stack, factory: Factory) -> None:
        super().__init__()
        self.hidden = stack.layers(widths, factory)
        self.output = nn.Linear(widths[-1], 1, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x.flatten(1)))


class DeepFM(DNN):
    """The linear term reads the masked embeddings, so a dropped id is gone from it too."""

    def __init__(self, widths: Sequence[int], stack: Stack, factory: Factory) -> None:
        super().__init__(widths, stack, factory)
        self.linear = nn.Linear(widths[0], 1, bias=False, **factory)

    def forward(self, x: Tensor) -> Tensor:
        pairs = (x.sum(1).square() - x.square().sum(1)).sum(1, keepdim=True) / 2
        return super().forward(x) + self.linear(x.flatten(1)) + pairs


class DCN(DNN):
    """Beside the MLP, cross layers `x_0 * (w . x_l) + b + x_l`."""

    def __init__(self, widths: Sequence[int], stack: Stack, factory: Factory) -> None:
        super().__init__(widths, stack, factory)
        self.cross = nn.ModuleList(
            nn.Linear(widths[0], 1, bias=False, **factory) for _ in range(CROSS_LAYERS)
        )
        self.cross_bias = nn.Parameter(torch.zeros(CROSS_LAYERS, widths[0], **factory))
        self.cross_output = nn.Linear(widths[0], 1, bias=False, **factory)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.cross_bias)

    def forward(self, x: Tensor) -> Tensor:
        first = crossed = x.flatten(1)
        biases = self.cross_bias.unbind()
        for i, layer in enumerate(self.cross):
            crossed = torch.addcmul(crossed + biases[i], first, layer(crossed))
        return super().forward(x) + self.cross_output(crossed)


_BUILT_IN = {"dnn": DNN, "deepfm": DeepFM, "dcn": DCN}


class Blueprint(NamedTuple):
    """What it takes to build a tower again."""

    tower: str | TowerFactory
    hidden_dims: Sequence[int]
    dropout: float
    activation: str = "relu"
    batch_norm: bool = False

    def stored(self) -> list[Any]:
        """Without the later settings at their defaults, so that the first release reads it."""
        return list(self[:3] if self == Blueprint(*self[:3]) else self)

    def build(self, count: int, fields: int, width: int, factory: Factory) -> nn.ModuleList:
        """`factory` is for built-in towers: a function's may hold layers that others use."""
        if isinstance(self.tower, str):
            checks.option("tower", self.tower, list(_BUILT_IN))
            check_widths("hidden_dims", self.hidden_dims)
            widths, kind = [fields * width, *self.hidden_dims], _BUILT_IN[self.tower]
            stack = Stack(self.activation, self.batch_norm, self.dropout)
            return nn.ModuleList(kind(widths, stack, factory) for _ in range(count))
        if isinstance(self.tower, nn.Module) or not callable(self.tower):
            raise TypeError(
                f"tower must be one of {', '.join(_BUILT_IN)}, or a function that takes F and D "
                f"and returns a new module; got {type(self.tower).__name__}"
            )
        return nn.ModuleList(self.tower(fields, width) for _ in range(count))


def field_axes(towers: nn.ModuleList) -> Axes:
    """The weights of built-in towers that have a part for each field."""
    readers = ["hidden.0", "linear", "cross_output", *(f"cross.{i}" for i in range(CROSS_LAYERS))]
    own: dict[str, Axis | None] = {"hidden.0.bias": SAME, "cross_bias": Axis(1)}
    for name in readers:
        own |= {f"{name}.": None, f"{name}.weight": Axis(1)}
    return {f"towers.{k}.{name}": axis for k in range(len(towers)) for name, axis in own.items()}


def run_tower(tower: nn.Module, x: Tensor) -> Tensor:
    return _flat(tower(x))


@_fx.leaf
def _flat(logits: Tensor) -> Tensor:
    if logits.shape[1:] not in ((), (1,)) or logits.dim() == 0:
        raise checks.wrong_shape("a tower's result", logits, "[B] or [B, 1]")
    return logits.squeeze(1) if logits.dim() == 2 else logits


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
    """A batch sorted by scenario. Reading the counts waits for the device, once."""

    def __init__(
        self,
        layout: FieldLayout,
        inputs: Inputs,
        scenario: Tensor,
        num_scenarios: int,
        table: Tensor | None,
    ) -> None:
        lookup, scenario = with_scenario(layout.locate(inputs, table), scenario)
        checks.in_range("scenario", scenario, num_scenarios)
        batch, device = scenario.shape[0], scenario.device
        every = torch.arange(num_scenarios, device=device)
        scenario = every[without_wrapping(scenario, num_scenarios)]  # fails if out of range
        # Distinct keys make the order repeatable. ONNX has no stable sort.
        order = (scenario * batch + torch.arange(batch, device=device)).argsort()
        self.lookup = lookup.reordered(order)
        self.rows, self.scenario, self.inverse = self.lookup.rows, scenario[order], order.argsort()
        counts = (scenario.unsqueeze(1) == every).sum(0)
        # jit.trace would keep Python numbers as constants.
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        self.counts: list[Any] = list(counts.unbind()) if tracing else counts.tolist()

    def pool(self, vectors: Tensor) -> Tensor:
        return self.lookup.pool(vectors)

    def split(self, vectors: Tensor) -> Sequence[Tensor]:
        """Each tower's `[B, F, D]`, from the vectors of `rows`."""
        return self.pool(vectors).split(self.counts)

    def restore(self, parts: Sequence[Tensor]) -> Tensor:
        """The towers' results, in the batch's own order."""
        return torch.cat(list(parts))[self.inverse]


@_fx.leaf
def route_batch(
    layout: FieldLayout,
    inputs: Inputs,
    scenario: Tensor | None,
    count: int,
    table: Tensor | None = None,
) -> Route:
    if scenario is None:
        raise TypeError("scenario must be given, as this model holds every scenario")
    return Route(layout, inputs, scenario, count, table)


def run_towers(towers: nn.ModuleList, parts: Sequence[Tensor]) -> list[Tensor]:
    """Every tower runs, on no rows if need be, so that sharded ranks stay in step."""
    return [run_tower(tower, parts[k]) for k, tower in enumerate(towers)]
