"""POSO's diagnosis: whether a trained model still notices a feature."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Batch = TypeVar("Batch")


@torch.no_grad()
def activation_shift(
    model: nn.Module, batch: Batch, layer: nn.Module, mask: Callable[[Batch], Batch]
) -> Tensor:
    """How far each neuron's mean activation moves when one feature is masked: after minus before.

    A feature that has drowned moves almost nothing. The model runs in evaluation mode, and each of
    its modules gets its own mode back.

    Args:
        model: called as `model(batch)`, or as `model(*batch)` if the batch is a plain tuple.
        batch: the samples to average over. For a rare feature, take those that have it.
        layer: a module of the model, whose result has the neurons in its last dimension.
        mask: returns the batch with the feature masked, and leaves its argument as it was.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU())
        >>> without_first = lambda x: x * torch.tensor([0.0, 1.0, 1.0])
        >>> gatekern.activation_shift(model, torch.randn(32, 3), model[1], without_first).shape
        torch.Size([8])
    """
    modes = {module: module.training for module in model.modules()}
    if layer not in modes:
        raise ValueError(f"layer must be one of the model's modules; got {type(layer).__name__}")
    seen: list[Tensor] = []

    def record(_: nn.Module, __: object, result: object) -> None:
        if not isinstance(result, Tensor) or result.dim() < 2:
            raise ValueError("layer must return one tensor of shape [B, ..., neurons]")
        seen.append(
            result.flatten(0, -2).to(torch.promote_types(result.dtype, torch.float32), copy=True)
        )

    def mean_activation(inputs: Batch) -> Tensor:
        seen.clear()
        arguments: Any = inputs if type(inputs) is tuple else (inputs,)
        model(*arguments)
        if not any(len(rows) for rows in seen):
            raise ValueError("layer must run on at least one sample when the model does")
        return torch.cat(seen).mean(0)

    with layer.register_forward_hook(record):
        try:
            model.eval()
            before = mean_activation(batch)
            return mean_activation(mask(batch)) - before
        finally:
            for module, training in modes.items():
                module.training = training
