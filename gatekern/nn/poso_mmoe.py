"""POSO's multi-gate mixture of experts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.gated_mixture import gated_mixture
from ..runtime import checks
from ..runtime.checks import Device, Factory, check_positive, check_widths
from ..runtime.tracing import leaf
from ._edits import in_features, is_plain
from .linear import Embedded, flat, fused, worth_fusing
from .mlp import MLP, Stack, run_layers
from .poso import POSOGate, for_mixture


@leaf
def _checked(x: Tensor, tasks: nn.Module) -> Tensor:
    if x.dim() != 2 or x.shape[1] != in_features(tasks, x):
        raise checks.wrong_shape("x", x, f"[B, {in_features(tasks, x)}]")
    return x


def _start_alike(experts: Sequence[Any]) -> bool:
    """Whether each starts with a stock Linear and ReLU, all plain and of one size."""
    if not all(is_plain(e, nn.Sequential, MLP) and len(e) > 1 for e in experts):
        return False
    if not all(is_plain(e[0], nn.Linear) and is_plain(e[1], nn.ReLU) for e in experts):
        return False
    return all(
        e[0].bias is not None and e[0].weight.shape == experts[0][0].weight.shape for e in experts
    )


def _at_once(experts: Sequence[Any], x: Tensor | Embedded) -> Tensor:
    """The experts' results, `[B, E, H]`, with their first layers joined into one wide product."""
    weight = torch.cat([e[0].weight for e in experts])
    bias = torch.cat([e[0].bias for e in experts])
    if worth_fusing(flat(x), weight):
        first = fused(x, weight, bias, activation="relu")
    else:
        first = F.linear(flat(x), weight, bias).relu_()
    first = first.unflatten(1, (len(experts), -1))
    rests = [list(e)[2:] for e in experts]
    if all(is_plain(m, nn.Dropout) and m.p == 0 for rest in rests for m in rest):
        return first
    parts = zip(rests, first.unbind(1), strict=True)  # cloned, as a layer may work in place
    return torch.stack([run_layers(rest, h.clone(), rectified=True) for rest, h in parts], 1)


class POSOMMoE(nn.Module):
    """A multi-task mixture of experts (MMoE), with a gate on each expert for the kind of user.

    Each expert is an MLP. Task t weights the experts by its own softmax, and all tasks share the
    gates, which a small MLP computes from the personalisation code:

        gates = scale * sigmoid(gate_mlp(code))                                 # [B, num_experts]
        result[:, t] = sum_e(gates[:, e] * softmax(W_t @ x)[:, e] * expert_e(x))

    The gated weights are not renormalised. Put each task's own tower on `result[:, t]`.

    Args:
        in_features: The width of the input.
        expert_dims: The width of each of an expert's layers. There must be at least one.
        num_experts: The number of experts.
        num_tasks: The number of tasks.
        code_dim: The width of the personalisation code: the few features, such as an embedding of
            "is a new user", that drive the gates.
        context_dim: The width of `context`, which the gates read beside the code, or 0 for none.
        gate_hidden_dim: The hidden width of the gates' MLP.
        scale: The value of a gate that is fully open. With 2, a logit of 0 multiplies by 1.
        activation: What follows each of an expert's Linears: "identity", "relu", "sigmoid", "tanh",
            "gelu", "silu", or "prelu" with a learnt slope for each unit.
        batch_norm: Whether a BatchNorm comes between each of those Linears and its activation.
        dropout: The probability of dropping a unit, after each of those activations.
        device: Where to create the parameters.
        dtype: The parameters' dtype.

    Example:
        >>> mmoe = gatekern.nn.POSOMMoE(128, [64, 32], num_experts=8, num_tasks=2, code_dim=8)
        >>> for_clicks, for_likes = mmoe(torch.randn(5, 128), code=torch.randn(5, 8)).unbind(1)
        >>> for_clicks.shape
        torch.Size([5, 32])
    """

    def __init__(
        self,
        in_features: int,
        expert_dims: Sequence[int],
        num_experts: int,
        num_tasks: int,
        code_dim: int,
        *,
        context_dim: int = 0,
        gate_hidden_dim: int = 32,
        scale: float = 2.0,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(in_features=in_features, num_experts=num_experts, num_tasks=num_tasks)
        check_widths("expert_dims", expert_dims)
        self.scale = scale
        factory = Factory(device=device, dtype=dtype)
        stack = Stack(activation, batch_norm, dropout)
        self.experts = nn.ModuleList(
            stack.layers([in_features, *expert_dims], factory) for _ in range(num_experts)
        )
        self.tasks = nn.Linear(in_features, num_tasks * num_experts, bias=False, **factory)
        self.gate = POSOGate(
            code_dim, num_experts, gate_hidden_dim, context_dim=context_dim, **factory
        )

    def forward(
        self,
        x: Tensor | Embedded,
        code: Tensor,
        group: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        """Runs the experts on x, and mixes their outputs for each task.

        Args:
            x: The input, `[B, in_features]`.
            code: The gates' input, `[B, code_dim]`, or one row for the whole batch. With `group`,
                it has one row for each group.
            group: Each sample's row of `code`, `[B]`, or `[1]` for the whole batch. Without
                `context`, a gate's MLP then runs once for each group, and not once for each sample.
            context: More input for the gates, `[B, context_dim]`, which gets no gradient from them.
                It is required if `context_dim` is not 0.

        Returns:
            Each task's mixture, `[B, num_tasks, expert_dims[-1]]`.

        Raises:
            ValueError: If `code` has the wrong shape, or `context` does not match `context_dim`.
            IndexError: If `group` names a row that `code` lacks. On a GPU this is a device
                assertion.

        Example:
            >>> mmoe = gatekern.nn.POSOMMoE(128, [64], 8, num_tasks=3, code_dim=8, context_dim=128)
            >>> codes, is_new_user = torch.nn.Embedding(2, 8), torch.randint(2, (32,))
            >>> x = torch.randn(32, 128)
            >>> mmoe(x, codes.weight, group=is_new_user, context=x).shape
            torch.Size([32, 3, 64])
        """
        rows, every = _checked(flat(x), self.tasks), list(self.experts)
        if self.training and _start_alike(every):  # in eval mode, batches are too small to gain
            experts = _at_once(every, x)
        else:
            experts = torch.stack([expert(rows) for expert in every], 1)
        return self._mixed(experts, rows, code, group, context)

    def _mixed(
        self, experts: Tensor, x: Tensor, code: Tensor, group: Tensor | None, context: Tensor | None
    ) -> Tensor:
        """Each task's mixture of the experts' results, `[B, E, H]`."""
        gated, count = for_mixture(experts, self.gate, code, group, context), len(self.experts)
        logits = self.tasks(x)
        logits = logits.reshape(logits.shape[0], logits.shape[1] // count, count)
        return gated_mixture(gated[0], gated[1], logits, scale=self.scale)
