"""POSO: layers multiplied by a gate that a small personalisation code drives."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..ops import checks
from ..ops.gate_multiply import ACTIVATIONS, gate_multiply
from ._common import Device, Factory, check_positive


class POSOGate(nn.Module):
    """`scale * sigmoid(MLP(code)) * activation(h)`, where the MLP has one hidden ReLU layer.

    `h` is `[B, ..., features]`, and its middle dimensions share the gate. `code` is
    `[B, code_dim]`. With `group [B]` it is `[G, code_dim]`, one row per user group, and the MLP
    runs G times, not B. `hidden_dim` defaults to `features`.

    Example:
        >>> gate = gatekern.nn.POSOGate(code_dim=8, features=64)
        >>> codes, is_new_user = torch.randn(2, 8), torch.randint(2, (32,))
        >>> gate(torch.randn(32, 64), codes, group=is_new_user).shape
        torch.Size([32, 64])
    """

    def __init__(
        self,
        code_dim: int,
        features: int,
        hidden_dim: int | None = None,
        *,
        scale: float = 2.0,
        activation: str = "identity",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_dim = features if hidden_dim is None else hidden_dim
        check_positive(code_dim=code_dim, features=features, hidden_dim=hidden_dim)
        checks.option("activation", activation, ACTIVATIONS)
        self.scale, self.activation = scale, activation
        factory = Factory(device=device, dtype=dtype)
        self.hidden = nn.Linear(code_dim, hidden_dim, **factory)
        self.output = nn.Linear(hidden_dim, features, **factory)

    def logits(self, code: Tensor) -> Tensor:
        """The gate before its sigmoid, one row for each row of `code`."""
        if code.dim() != 2 or code.shape[1] != self.hidden.in_features:
            raise checks.wrong_shape("code", code, f"[B or groups, {self.hidden.in_features}]")
        return self.output(torch.relu(self.hidden(code)))

    def forward(self, h: Tensor, code: Tensor, group: Tensor | None = None) -> Tensor:
        z = self.logits(code)
        if h.dim() < 2 or h.shape[-1] != z.shape[1]:
            raise checks.wrong_shape("h", h, f"[B, ..., {z.shape[1]}]")
        if group is None and z.shape[0] != 1 and z.shape[0] != h.shape[0]:
            raise ValueError(
                f"code must have one row for each of the {h.shape[0]} samples, or else pass group; "
                f"got {z.shape[0]} rows"
            )
        for _ in range(h.dim() - 2):
            z = z.unsqueeze(1)
        return gate_multiply(h, z, group=group, scale=self.scale, activation=self.activation)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, activation={self.activation!r}"


class POSOMLP(nn.Module):
    """An MLP whose every layer is `scale * gate(code) * activation(W x + b)`, with its own gate.

    `code` and `group` are as in `POSOGate`. The result is `[B, ..., hidden_dims[-1]]`.

    Example:
        >>> mlp = gatekern.nn.POSOMLP(in_features=128, hidden_dims=[64, 32], code_dim=8)
        >>> mlp(torch.randn(32, 128), torch.randn(32, 8)).shape
        torch.Size([32, 32])
    """

    def __init__(
        self,
        in_features: int,
        hidden_dims: Sequence[int],
        code_dim: int,
        *,
        gate_hidden_dim: int | None = None,
        scale: float = 2.0,
        activation: str = "relu",
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not hidden_dims:
            raise ValueError("hidden_dims must hold at least one width; got none")
        check_positive(in_features=in_features, hidden_dims=min(hidden_dims))
        factory = Factory(device=device, dtype=dtype)
        self.layers = nn.ModuleList(
            nn.Linear(a, b, **factory) for a, b in pairwise([in_features, *hidden_dims])
        )
        self.gates = nn.ModuleList(
            POSOGate(
                code_dim, width, gate_hidden_dim, scale=scale, activation=activation, **factory
            )
            for width in hidden_dims
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, code: Tensor, group: Tensor | None = None) -> Tensor:
        for layer, gate in zip(self.layers, self.gates, strict=True):
            x = self.dropout(gate(layer(x), code, group))
        return x
