"""The SENet and bilinear layers of other libraries, and the op that each one amounts to."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..nn._edits import has_plain_weight
from ..ops.bilinear_interaction import KINDS, bilinear_interaction, count_pairs
from ..ops.squeeze_excite import squeeze_excite
from ..runtime import checks, private

PROBE_SHAPE = (3, 6, 4)  # B, F and D of the input on which a class shows its formula


def path_of(kind: type) -> str:
    """A patched class goes by the library's."""
    kind = vars(kind).get("_unpatched", kind)
    return f"{kind.__module__}.{kind.__qualname__}"


def _inner_obstacle(inner: Any, kinds: tuple[type, ...]) -> str | None:
    """The fused op reads an inner layer's weight and never calls it."""
    if type(inner) not in kinds:
        return f"it holds a {type(inner).__name__} in place of a {kinds[0].__name__}"
    if private.has_hooks(inner) or "forward" in inner.__dict__:
        return "an inner layer has hooks or a forward of its own, which would no longer run"
    if type(inner) is nn.Linear and not has_plain_weight(inner):
        return f"an inner Linear's weight is a {type(inner.weight).__name__}"
    return None


class Recipe(ABC):
    op: str

    @abstractmethod
    def obstacle(self, layer: Any) -> str | None:
        """Why this instance is not what its class builds. It is asked on every call."""

    @abstractmethod
    def twin(self, kind: type, layer: Any) -> nn.Module:
        """A new, small layer of this class, with the options of `layer`."""

    @abstractmethod
    def fused(self, layer: Any, x: Tensor) -> Tensor | None:
        """The layer's result on `[B, F, D]`, or None if the layer was not built for these sizes."""


@dataclass(frozen=True)
class Excitation(Recipe):
    attribute: str  # of Sequential(Linear, ReLU, Linear, ReLU or Sigmoid)
    op = "squeeze_excite"

    def obstacle(self, layer: Any) -> str | None:
        mlp = getattr(layer, self.attribute, None)
        if type(mlp) is not nn.Sequential or len(mlp) != 4:
            return f"its {self.attribute} is not a Sequential of four layers"
        expected = (nn.Sequential,), (nn.Linear,), (nn.ReLU,), (nn.Linear,), (nn.ReLU, nn.Sigmoid)
        for inner, kinds in zip([mlp, *mlp], expected, strict=True):
            if reason := _inner_obstacle(inner, kinds):
                return reason
        return None

    def twin(self, kind: type, layer: Any) -> nn.Module:
        twin = kind(PROBE_SHAPE[1], 1)
        getattr(twin, self.attribute)[3] = type(getattr(layer, self.attribute)[3])()
        return twin

    def arguments(self, layer: Any) -> tuple[Tensor, Tensor, Any, Any, str]:
        first, _, second, last = getattr(layer, self.attribute)
        activation = "relu" if type(last) is nn.ReLU else "sigmoid"
        return first.weight, second.weight, first.bias, second.bias, activation

    def fused(self, layer: Any, x: Tensor) -> Tensor | None:
        w1, w2, b1, b2, activation = self.arguments(layer)
        if not x.shape[1] == w1.shape[1] == w2.shape[0]:
            return None
        return squeeze_excite(x, w1, w2, b1, b2, activation=activation)


def _kind(layer: Any) -> str:
    return str(getattr(layer, "bilinear_type", None)).removeprefix("field_")


def _matrices_for(kind: str, fields: int) -> int:
    return {"all": 1, "each": fields, "interaction": count_pairs(fields)}[kind]


@dataclass(frozen=True)
class Bilinear(Recipe):
    attribute: str
    arguments: Callable[[int, int], tuple[int, int]] = lambda fields, width: (fields, width)
    op = "bilinear_interaction"

    def obstacle(self, layer: Any) -> str | None:
        if _kind(layer) not in KINDS or not hasattr(layer, self.attribute):
            return f"it lacks {self.attribute}, or its bilinear_type is none of {', '.join(KINDS)}"
        return None

    def twin(self, kind: type, layer: Any) -> nn.Module:
        return kind(*self.arguments(*PROBE_SHAPE[1:]), layer.bilinear_type)

    @abstractmethod
    def weight(self, layer: Any, fields: int) -> Tensor | None:
        """As our ops take it, or None if the layer was not built for so many fields."""

    def fused(self, layer: Any, x: Tensor) -> Tensor | None:
        weight = self.weight(layer, x.shape[1])
        return None if weight is None else bilinear_interaction(x, weight, kind=_kind(layer))


class StackedBilinear(Bilinear):
    """One weight, applied as `x @ W`. FuxiCTR's second form also lists its pairs."""

    def obstacle(self, layer: Any) -> str | None:
        index = getattr(layer, "triu_index", None)
        if index is not None and (pairs := checks.readable(index)) is not None:
            count = layer.num_fields
            if not torch.equal(pairs, torch.triu_indices(count, count, 1, device="cpu")):
                return "its triu_index does not list every pair in order"
        return super().obstacle(layer)

    def weight(self, layer: Any, fields: int) -> Tensor | None:
        pairs = layer.triu_index.shape[1] if hasattr(layer, "triu_index") else layer.interact_dim
        return getattr(layer, self.attribute) if pairs == count_pairs(fields) else None


class LinearBilinear(Bilinear):
    """A Linear for each matrix, applied as `x @ W.T`."""

    def _linears(self, layer: Any) -> list[Any]:
        held = getattr(layer, self.attribute)
        return list(held) if isinstance(held, nn.ModuleList) else [held]

    def obstacle(self, layer: Any) -> str | None:
        if reason := super().obstacle(layer):
            return reason
        for linear in self._linears(layer):
            if reason := _inner_obstacle(linear, (nn.Linear,)):
                return reason
            if linear.bias is not None:
                return "an inner Linear has a bias"
        return None

    def weight(self, layer: Any, fields: int) -> Tensor | None:
        linears, kind = self._linears(layer), _kind(layer)
        if fields < 2 or len(linears) != _matrices_for(kind, fields):
            return None
        # The last field's matrix is unused. A gradient of zeros would let weight decay reach it.
        used = linears[:-1] if kind == "each" else linears
        # The flat tensor's gradient is made contiguous once, so each Linear takes its slice of it
        # as it is. Transposed slices would be copied one by one.
        shape = used[0].weight.shape
        flat = torch.cat([each.weight for each in used])
        weight = flat.view(shape if kind == "all" else (len(used), *shape))
        return weight.mT.contiguous()


_FUXI = "fuxictr.pytorch.layers"
RECIPES: dict[str, Any] = {
    f"{_FUXI}.attentions.squeeze_excitation.SqueezeExcitation": Excitation("excitation"),
    f"{_FUXI}.interactions.bilinear_interaction.BilinearInteraction": StackedBilinear("bilinear_W"),
    f"{_FUXI}.interactions.bilinear_interaction.BilinearInteractionV2": StackedBilinear(
        "bilinear_W"
    ),
    "deepctr_torch.layers.interaction.SENETLayer": Excitation("excitation"),
    "deepctr_torch.layers.interaction.BilinearInteraction": LinearBilinear("bilinear"),
    "torch_rechub.basic.layers.SENETLayer": Excitation("mlp"),
    "torch_rechub.basic.layers.BiLinearInteractionLayer": LinearBilinear(
        "bilinear_layer", lambda fields, width: (width, fields)
    ),
}


def excitation_of(layer: nn.Module) -> tuple[Tensor, Tensor, Any, Any, str]:
    """A SENet layer's two weights, their biases and its last activation."""
    return RECIPES[path_of(type(layer))].arguments(layer)


def matrices_of(layer: nn.Module, fields: int) -> tuple[Tensor, str] | None:
    weight = RECIPES[path_of(type(layer))].weight(layer, fields)
    return None if weight is None else (weight, _kind(layer))
