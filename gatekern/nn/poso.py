"""POSO: layers multiplied by a gate that a small personalisation code drives."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.common import compute_type, look_up
from ..ops.gate_multiply import ACTIVATIONS, gate_multiply
from ..runtime import checks
from ..runtime.checks import Device, Factory, check_not_negative, check_positive, check_widths
from ..runtime.tracing import leaf
from ._edits import is_plain
from .linear import Embedded, flat, fused, fuses, through
from .mlp import Stack, leaves_rectified


@leaf
def _per_sample(batch: int, rows: Tensor, group: Tensor | None) -> Tensor:
    """`[batch, n]`: each sample's row, chosen by `group`, or broadcast if there is none."""
    if group is None:
        return rows.expand(batch, -1)
    checks.tensor("group", group, checks.INTEGERS, rows)
    checks.shape("group", group, "[B]", batch)
    checks.in_range("group", group, rows.shape[0])
    return look_up(rows, group, compute_type(rows)).to(rows.dtype)


@leaf
def _gate_input(
    batch: int,
    code: Tensor,
    group: Tensor | None,
    context: Tensor | None,
    code_dim: int,
    context_dim: int,
) -> tuple[Tensor, Tensor | None]:
    """What the gate's MLP reads, and `group` if its rows are still per group."""
    if code.dim() != 2 or code.shape[1] != code_dim:
        raise checks.wrong_shape("code", code, f"[B or groups, {code_dim}]")
    if group is None and code.shape[0] != 1 and code.shape[0] != batch:
        raise ValueError(
            f"code must have one row for each of the {batch} samples, or else pass group; "
            f"got {code.shape[0]} rows"
        )
    if isinstance(group, Tensor) and group.shape == (1,) and batch != 1:  # one user, many items
        code, group = _per_sample(1, code, group), None
    if (context is None) != (context_dim == 0):
        raise ValueError(
            f"context must be given, as the layer was built with context_dim={context_dim}"
            if context is None
            else "context must be given only to a layer that was built with a context_dim above 0"
        )
    if context is None:
        return code, group
    checks.shape("context", context, "[B, context_dim]", batch, context_dim)
    return torch.cat([_per_sample(batch, code, group), context.detach()], 1), None


@leaf
def _batch_of(h: Tensor) -> int:
    if h.dim() < 2:
        raise checks.wrong_shape("h", h, "[B, ..., features]")
    return h.shape[0]


@leaf
def _gated(h: Tensor, z: Tensor, group: Tensor | None, scale: float, activation: str) -> Tensor:
    if h.shape[-1] != z.shape[1]:
        raise checks.wrong_shape("h", h, f"[B, ..., {z.shape[1]}]")
    for _ in range(h.dim() - 2):
        z = z.unsqueeze(1)
    return gate_multiply(h, z, group=group, scale=scale, activation=activation)


class POSOGate(nn.Module):
    """Scales each hidden unit by a gate that depends on the kind of user. This is POSO's gate.

        result = scale * sigmoid(MLP(code)) * activation(h)

    The MLP has one hidden ReLU layer. Its input is the personalisation code: a few features, such
    as an embedding of "is a new user", that a model would ignore if they were mixed in with the
    rest.

    Args:
        code_dim: The width of the code.
        features: The width of h, which has one gate for each unit.
        hidden_dim: The width of the MLP's hidden layer. None means `features`.
        context_dim: The width of `context`, or 0 for none. The MLP reads it beside the code,
            without training it. That gives PEPNet's gate, whose context is the model's main
            embeddings.
        scale: The value of a gate that is fully open. With 2, a logit of 0 multiplies by 1.
        activation: "identity", "relu", "sigmoid", "tanh", "gelu" or "silu".
        device: Where to create the parameters.
        dtype: The parameters' dtype.

    Example:
        >>> gate = gatekern.nn.POSOGate(code_dim=8, features=64)
        >>> codes, is_new_user = torch.nn.Embedding(2, 8), torch.randint(2, (32,))
        >>> gate(torch.randn(32, 64), codes.weight, group=is_new_user).shape
        torch.Size([32, 64])
    """

    def __init__(
        self,
        code_dim: int,
        features: int,
        hidden_dim: int | None = None,
        *,
        context_dim: int = 0,
        scale: float = 2.0,
        activation: str = "identity",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_dim = features if hidden_dim is None else hidden_dim
        check_positive(code_dim=code_dim, features=features, hidden_dim=hidden_dim)
        checks.option("activation", activation, ACTIVATIONS)
        check_not_negative(context_dim=context_dim)
        self.code_dim, self.context_dim = code_dim, context_dim
        self.scale, self.activation = scale, activation
        factory = Factory(device=device, dtype=dtype)
        self.hidden = nn.Linear(code_dim + context_dim, hidden_dim, **factory)
        self.output = nn.Linear(hidden_dim, features, **factory)

    def _logits(
        self, batch: int, code: Tensor, group: Tensor | None, context: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gate before its sigmoid, and `group` if its rows are still per group."""
        read = _gate_input(batch, code, group, context, self.code_dim, self.context_dim)
        hidden = through(self.hidden, read[0], relu=True)
        return through(self.output, hidden, rectified=True), read[1]

    def sample_logits(
        self, batch: int, code: Tensor, group: Tensor | None = None, context: Tensor | None = None
    ) -> Tensor:
        """Computes each sample's gate before its sigmoid, to inspect it or to pass it to an op.

        Args:
            batch: The number of samples, B.
            code: The gate's input, `[B, code_dim]`, or one row for the whole batch. With `group`,
                it has one row for each group.
            group: Each sample's row of `code`, `[B]`, or `[1]` for the whole batch. Without
                `context`, the gate's MLP then runs once for each group, and not once for each
                sample.
            context: More input for the gate, `[B, context_dim]`, which gets no gradient from it. It
                is required if `context_dim` is not 0.

        Returns:
            The logits, `[B, features]`.

        Example:
            >>> gate = gatekern.nn.POSOGate(code_dim=8, features=64)
            >>> codes, is_new_user = torch.randn(2, 8), torch.randint(2, (32,))
            >>> gates = gate.scale * gate.sample_logits(32, codes, is_new_user).sigmoid()
            >>> gates.shape
            torch.Size([32, 64])
        """
        return _per_sample(batch, *self._logits(batch, code, group, context))

    def forward(
        self, h: Tensor, code: Tensor, group: Tensor | None = None, context: Tensor | None = None
    ) -> Tensor:
        """Applies the activation to h, and multiplies it by each sample's gate.

        Args:
            h: The values to gate, `[B, ..., features]`. Any middle dimensions share the sample's
                gate.
            code: The gate's input, `[B, code_dim]`, or one row for the whole batch. With `group`,
                it has one row for each group.
            group: Each sample's row of `code`, `[B]`, or `[1]` for the whole batch. Without
                `context`, the gate's MLP then runs once for each group, and not once for each
                sample.
            context: More input for the gate, `[B, context_dim]`, which gets no gradient from it. It
                is required if `context_dim` is not 0.

        Returns:
            The gated values, with the shape of h.

        Raises:
            ValueError: If `code` has the wrong shape, or `context` does not match `context_dim`.
            IndexError: If `group` names a row that `code` lacks. On a GPU this is a device
                assertion.

        Example:
            >>> gate = gatekern.nn.POSOGate(code_dim=8, features=64, context_dim=128)
            >>> h, code, embeddings = torch.randn(32, 64), torch.randn(32, 8), torch.randn(32, 128)
            >>> gate(h, code, context=embeddings).shape
            torch.Size([32, 64])
        """
        z, group = self._logits(_batch_of(h), code, group, context)
        return _gated(h, z, group, self.scale, self.activation)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, activation={self.activation!r}"


@leaf
def for_mixture(
    experts: Tensor, gate: Any, code: Tensor, group: Tensor | None, context: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`gated_mixture`'s `experts [B, E, H]` and `z [B, E]`, under a POSOGate of scale 2."""
    if is_plain(gate, POSOGate):
        return experts, gate.sample_logits(experts.shape[0], code, group, context)
    # An edited gate must be called. On ones it gives 2 * sigmoid(z), and the mixture then
    # multiplies by sigmoid(0) = 1/2 in place of sigmoid(z).
    gates = gate(torch.ones_like(experts[..., 0]), code, group, context=context)
    return experts * gates.unsqueeze(2), torch.zeros_like(gates)


class POSOMLP(nn.Module):
    """An MLP in which each layer's units are scaled by a gate that depends on the kind of user.

    Each layer has its own `POSOGate`, whose small MLP reads the personalisation code:

        x = dropout(scale * sigmoid(gate_mlp(code)) * activation(Linear(x)))

    The last layer is activated and gated like the others, so add your own Linear to get a logit.

    Args:
        in_features: The width of the input.
        hidden_dims: The width of each layer. There must be at least one.
        code_dim: The width of the personalisation code: the few features, such as an embedding of
            "is a new user", that drive the gates.
        context_dim: The width of `context`, which the gates read beside the code, or 0 for none.
        gate_hidden_dim: The hidden width of each gate's MLP. None means the width of its layer.
        scale: The value of a gate that is fully open. With 2, a logit of 0 multiplies by 1.
        activation: One of "identity", "relu", "sigmoid", "tanh", "gelu", "silu", or "prelu"
            with a learnt slope for each unit.
        batch_norm: Whether a BatchNorm comes between each Linear and its activation. Its statistics
            span all but the last dimension.
        dropout: The probability of dropping a unit, after each layer's gate.
        device: Where to create the parameters.
        dtype: The parameters' dtype.

    Example:
        >>> mlp = gatekern.nn.POSOMLP(in_features=128, hidden_dims=[64, 32], code_dim=8)
        >>> mlp(torch.randn(32, 128), code=torch.randn(32, 8)).shape
        torch.Size([32, 32])
    """

    def __init__(
        self,
        in_features: int,
        hidden_dims: Sequence[int],
        code_dim: int,
        *,
        context_dim: int = 0,
        gate_hidden_dim: int | None = None,
        scale: float = 2.0,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(in_features=in_features)
        check_widths("hidden_dims", hidden_dims)
        factory = Factory(device=device, dtype=dtype)
        in_gate = activation if activation in ACTIVATIONS else "identity"
        rest = Stack("identity" if activation == in_gate else activation, batch_norm)
        self.layers = nn.ModuleList(
            nn.Linear(a, b, **factory) for a, b in pairwise([in_features, *hidden_dims])
        )
        self.gates = nn.ModuleList(
            POSOGate(
                code_dim,
                width,
                gate_hidden_dim,
                context_dim=context_dim,
                scale=scale,
                activation=in_gate,
                **factory,
            )
            for width in hidden_dims
        )
        self.dropout = nn.Dropout(dropout)
        self.unfused = nn.ModuleList()  # each layer's BatchNorm and PReLU, which no gate kernel has
        if rest != Stack("identity"):
            self.unfused.extend(rest.nonlinearity(width, factory) for width in hidden_dims)

    def forward(
        self,
        x: Tensor | Embedded,
        code: Tensor,
        group: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        """Runs x through the gated layers.

        Args:
            x: The input, `[B, ..., in_features]`. Any middle dimensions share the sample's gates.
            code: The gates' input, `[B, code_dim]`, or one row for the whole batch. With `group`,
                it has one row for each group.
            group: Each sample's row of `code`, `[B]`, or `[1]` for the whole batch. Without
                `context`, a gate's MLP then runs once for each group, and not once for each sample.
            context: More input for the gates, `[B, context_dim]`, which gets no gradient from them.
                It is required if `context_dim` is not 0.

        Returns:
            The last layer's output, `[B, ..., hidden_dims[-1]]`.

        Raises:
            ValueError: If `code` has the wrong shape, or `context` does not match `context_dim`.
            IndexError: If `group` names a row that `code` lacks. On a GPU this is a device
                assertion.

        Example:
            >>> mlp = gatekern.nn.POSOMLP(in_features=128, hidden_dims=[64, 32], code_dim=8)
            >>> codes, is_new_user = torch.nn.Embedding(2, 8), torch.randint(2, (32,))
            >>> mlp(torch.randn(32, 128), codes.weight, group=is_new_user).shape
            torch.Size([32, 32])
        """
        rectified = False  # whether x comes straight from a gated ReLU
        layer: Any
        gate: Any
        for i, (layer, gate) in enumerate(zip(self.layers, self.gates, strict=True)):
            relu, rows = is_plain(gate, POSOGate) and gate.activation == "relu", flat(x)
            if relu and not self.unfused and fuses(layer, rows) and rows.dim() == 2:
                z, rows_of_z = gate._logits(rows.shape[0], code, group, context)
                gating = {"z": z, "group": rows_of_z, "scale": float(gate.scale)}
                h = fused(
                    x, layer.weight, layer.bias, activation="relu", rectified=rectified, **gating
                )
            else:
                h = through(layer, x, rectified=rectified) if relu else layer(rows)
                h = self._gated(i, h, code, group, context)
            x, rectified = self.dropout(h), leaves_rectified(self.dropout, relu)
        return flat(x)

    def _gated(
        self, i: int, h: Tensor, code: Tensor, group: Tensor | None, context: Tensor | None
    ) -> Tensor:
        """Layer i's result before dropout, from its product `h`."""
        if self.unfused:
            h = self.unfused[i](h.flatten(0, -2)).reshape_as(h)
        return self.gates[i](h, code, group, context=context)
