"""Whole training steps: the loss, backward and the optimizer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from clicks import Clicks
from measuring import Step
from torch import Tensor, nn

Loss = Callable[[], Tensor]


def click_loss(logits: Callable[[], Tensor], labels: Tensor) -> Loss:
    return lambda: F.binary_cross_entropy_with_logits(logits(), labels)


def fused_adam(
    model: nn.Module, groups: Iterable[Any] | None = None, lr: float = 1e-4
) -> torch.optim.Optimizer:
    """PyTorch's fastest Adam, which every contestant gets."""
    on_gpu = next(model.parameters()).is_cuda
    return torch.optim.Adam(groups or model.parameters(), lr, fused=True, capturable=on_gpu)


def training_step(loss: Loss, optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_new_batches(steps: dict[str, Any], clicks: Clicks) -> dict[str, Any]:
    def advancing(step: Step) -> Step:
        return lambda: (clicks.advance(), step())

    return {
        name: advancing(ways) if callable(ways) else list(map(advancing, ways))
        for name, ways in steps.items()
    }


def check_gradients(model: nn.Module, ours: Loss, others: Iterable[Loss]) -> None:
    names, parameters = zip(*model.named_parameters(), strict=True)
    expected = torch.autograd.grad(ours(), parameters)
    for other in others:
        found = torch.autograd.grad(other(), parameters)
        for name, a, b in zip(names, expected, found, strict=True):
            # Among millions of ReLUs, a few are within rounding of zero.
            assert torch.dist(a.double(), b) <= 1e-2 * a.double().norm(), name


def _rivals(spellings: Sequence[Loss], option: Any) -> dict[str, list[Loss]]:
    torch.compiler.reset()
    rivals = {"eager": list(spellings)}
    if option.compile != "never":
        rivals["compiled"] = [torch.compile(f, fullgraph=True, dynamic=False) for f in spellings]
    return rivals


def against_plain(
    model: nn.Module,
    ours: Loss,
    spellings: Sequence[Loss],
    option: Any,
    optimizer: torch.optim.Optimizer | None = None,
) -> dict[str, Step | list[Step]]:
    """For `race`: our step, and each plain spelling's, eager and compiled, once their gradients
    agree. All train the one model."""
    rivals = _rivals(spellings, option)
    check_gradients(model, ours, [loss for losses in rivals.values() for loss in losses])
    optimizer = optimizer or fused_adam(model)
    return {"gatekern": training_step(ours, optimizer)} | {
        name: [training_step(loss, optimizer) for loss in losses] for name, losses in rivals.items()
    }


def against_autocast(
    model: nn.Module,
    ours: Loss,
    spellings: Sequence[Loss],
    option: Any,
    optimizer: torch.optim.Optimizer,
) -> dict[str, Step | list[Step]]:
    """The same under bfloat16 autocast, and beside them our step without it."""
    device = next(model.parameters()).device.type

    def cast(loss: Loss) -> Loss:
        return torch.autocast(device, torch.bfloat16)(loss)

    check_gradients(model, ours, spellings)  # in float32, where a wrong rival stands out
    rivals = _rivals(spellings, option)
    return {
        "gatekern": training_step(cast(ours), optimizer),
        "gatekern in float32": training_step(ours, optimizer),
    } | {
        name: [training_step(cast(loss), optimizer) for loss in losses]
        for name, losses in rivals.items()
    }
