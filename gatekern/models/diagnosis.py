"""POSO's diagnosis: whether a trained model still notices a feature."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..nn._edits import in_eval_mode
from ..ops.common import compute_type

Batch = TypeVar("Batch")


@torch.no_grad()
def activation_shift(
    model: nn.Module, batch: Batch, layer: nn.Module, mask: Callable[[Batch], Batch]
) -> Tensor:
    """Measures whether a trained model still notices a feature, as the POSO paper does.

        shift = mean activation with the feature masked - mean activation with the feature

    If the model ignores the feature, the shift is near zero. Compare it with the shift of a feature
    that the model surely uses. The model runs in eval mode, and is put back as it was.

    Args:
        model: any module. It is called as `model(batch)`, or as `model(*batch)` if the batch is a
            plain tuple.
        batch: the samples to average over. For a rare feature, take samples that have it.
        layer: the module of `model` to watch. It must return one tensor, `[B, ..., neurons]`.
        mask: a function that returns the batch with the feature masked. It must not change its
            argument.

    Returns:
        The shift of each neuron, `[neurons]`.

    Raises:
        ValueError: `layer` is not part of the model, does not run, or returns something else.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU())
        >>> without_first = lambda x: x * torch.tensor([0.0, 1.0, 1.0])
        >>> gatekern.activation_shift(model, torch.randn(32, 3), model[1], without_first).shape
        torch.Size([8])
    """
    if layer not in model.modules():
        raise ValueError(f"layer must be one of the model's modules; got {type(layer).__name__}")
    seen: list[Tensor] = []

    def record(_: nn.Module, __: object, result: object) -> None:
        if not isinstance(result, Tensor) or result.dim() < 2:
            raise ValueError("layer must return one tensor of shape [B, ..., neurons]")
        seen.append(result.flatten(0, -2).to(compute_type(result), copy=True))

    def mean_activation(inputs: Batch) -> Tensor:
        seen.clear()
        arguments: Any = inputs if type(inputs) is tuple else (inputs,)
        model(*arguments)
        if not any(len(rows) for rows in seen):
            raise ValueError("layer must run on at least one sample when the model does")
        return torch.cat(seen).mean(0)

    with layer.register_forward_hook(record), in_eval_mode(model):
        before = mean_activation(batch)
        return mean_activation(mask(batch)) - before
