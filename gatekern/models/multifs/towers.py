"""MultiFS's towers, one for each scenario, which each take `[B, F, D]` to `[B]` logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...io import warm_start
from ...io.config import frozen
from ...nn._edits import is_plain
from ...nn.linear import Embedded, through
from ...nn.mlp import MLP, BatchNorm, Stack, run_layers
from ...ops.common import without_autocast
from ...runtime import checks, tracing
from ...runtime.checks import Factory, check_widths

TowerFactory = Callable[[int, int], nn.Module]  # takes F and D
CROSS_LAYERS = 3


class DNN(nn.Module):
    def __init__(self, widths: Sequence[int], stack: Stack, factory: Factory) -> None:
        super().__init__()
        self.hidden = stack.layers(widths, factory)
        self.output = nn.Linear(widths[-1], 1, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.beside(x, self.output(self.hidden(x.flatten(1))))

    def beside(self, x: Tensor, logits: Tensor) -> Tensor:
        """Adds to the MLP's logits the terms that read x directly. A plain DNN has none."""
        return logits


class DeepFM(DNN):
    """The linear term reads the masked embeddings, so a dropped id is gone from it too."""

    def __init__(self, widths: Sequence[int], stack: Stack, factory: Factory) -> None:
        super().__init__(widths, stack, factory)
        self.linear = nn.Linear(widths[0], 1, bias=False, **factory)

    def beside(self, x: Tensor, logits: Tensor) -> Tensor:
        pairs = (x.sum(1).square() - x.square().sum(1)).sum(1, keepdim=True) / 2
        return logits + self.linear(x.flatten(1)) + pairs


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

    def beside(self, x: Tensor, logits: Tensor) -> Tensor:
        first = crossed = x.flatten(1)
        biases = self.cross_bias.unbind()
        for i, layer in enumerate(self.cross):
            crossed = torch.addcmul(crossed + biases[i], first, layer(crossed))
        return logits + self.cross_output(crossed)


_BUILT_IN = {"dnn": DNN, "deepfm": DeepFM, "dcn": DCN}


def build_towers(
    tower: str | TowerFactory,
    count: int,
    sizes: tuple[int, int],
    hidden_dims: Sequence[int],
    stack: Stack,
    factory: Factory,
) -> nn.ModuleList:
    if isinstance(tower, str):
        checks.option("tower", tower, list(_BUILT_IN))
        check_widths("hidden_dims", widths := [int(n) for n in hidden_dims])
        widths.insert(0, sizes[0] * sizes[1])
        return nn.ModuleList(_BUILT_IN[tower](widths, stack, factory) for _ in range(count))
    if isinstance(tower, nn.Module) or not callable(tower):
        raise TypeError(
            f"tower must be one of {', '.join(_BUILT_IN)}, or a function that takes F and D "
            f"and returns a new module; got {type(tower).__name__}"
        )
    if stack.batch_norm or stack.activation != "relu":
        raise ValueError(
            "activation and batch_norm are for built-in towers: leave them out, and put those "
            "layers in the module that your tower function returns"
        )
    return nn.ModuleList(tower(*sizes) for _ in range(count)).to(**factory)


def tower_axes(towers: nn.ModuleList) -> warm_start.Axes:
    readers = ["hidden.0", "linear", "cross_output", *(f"cross.{i}" for i in range(CROSS_LAYERS))]
    own = {k: axis for name in readers for k, axis in warm_start.linear(name).items()}
    own["cross_bias"] = warm_start.Axis(1)
    return {
        f"towers.{k}.{key}": axis
        for k, tower in enumerate(towers)
        for key, axis in (own if isinstance(tower, DNN) else {"": None}).items()
    }


@torch.no_grad()
def probe_outputs(towers: nn.ModuleList, fields: int, like: Tensor) -> Tensor | None:
    """The towers' logits for four fixed samples, or None if those are random even in eval mode.

    A file stores them, to check that the user's own towers are built again as they were saved.
    """
    x = torch.arange(4 * fields * like.shape[1], dtype=torch.float64, device="cpu")
    x = x.square().sin().view(4, fields, -1) * x.new_tensor([0.03, 0.1, 0.3, 1]).view(4, 1, 1)
    x = x.to(next((p for p in towers.parameters() if p.is_floating_point()), like))
    with torch.random.fork_rng([x.device] if x.is_cuda else []), without_autocast(x):
        twice = [_flat(t(x.clone())).float().cpu() for t in [*frozen(towers)] * 2]
    first, second = torch.stack(twice).chunk(2)
    return first if torch.equal(first, second) and first.isfinite().all() else None


def normalises(towers: nn.Module) -> bool:
    """Whether they hold a BatchNorm that is using its batch's statistics."""
    return any(
        m.training and isinstance(m, (nn.BatchNorm1d, nn.SyncBatchNorm)) for m in towers.modules()
    )


def _among(layer: nn.Module, x: Tensor, counted: Tensor) -> Tensor:
    if isinstance(layer, nn.Sequential):
        for inner in layer:
            x = _among(inner, x, counted)
        return x
    return layer.among(x, counted) if isinstance(layer, BatchNorm) else layer(x)


def run_among(tower: nn.Module, x: Tensor, counted: Tensor) -> Tensor:
    """A tower's logits, where BatchNorm counts only the rows that `counted [B, 1]` marks."""
    if not normalises(tower):
        return _flat(tower(x))
    if not isinstance(tower, DNN):
        return _flat(_among(tower, x, counted))
    return _flat(tower.beside(x, tower.output(_among(tower.hidden, x.flatten(1), counted))))


def is_built_in(tower: Any) -> bool:
    """Whether the tower is one of ours with no edit, so that its layers may run one by one."""
    return is_plain(tower, DNN, DeepFM, DCN) and is_plain(tower.hidden, MLP)


def run_tower(tower: Any, x: Embedded) -> Tensor:
    """A tower's logits, `[B]`. A built-in one's first layer uses what the lookup learnt."""
    if isinstance(x, Embedded) and is_built_in(tower):
        logits = through(tower.output, run_layers(list(tower.hidden), x))
        return _flat(tower.beside(x.vectors, logits))
    return _flat(tower(x.vectors))  # under torch.fx, x is a proxy


@tracing.leaf
def _flat(logits: Tensor) -> Tensor:
    if logits.shape[1:] not in ((), (1,)) or logits.dim() == 0:
        raise checks.wrong_shape("a tower's result", logits, "[B] or [B, 1]")
    return logits.squeeze(1) if logits.dim() == 2 else logits
