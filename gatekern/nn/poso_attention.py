"""POSO's multi-head attention over a user's history."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..dispatch import checks
from ..ops.gated_mixture import gated_mixture
from ._common import Device, Factory, check_positive
from .poso import POSOGate


class POSOAttention(nn.Module):
    """Per head, `scale * softmax(Q (G_k * K)^T / sqrt(d)) sum_i g_i V_i`. Gives `[B, embed_dim]`.

    Q projects `query [B, query_dim]` and is not gated. K and the `num_values` V_i project
    `history [B, L, history_dim]`. The key gate G_k is element-wise and the same along the history.
    Each head has one scalar gate g_i per value projection. `padding_mask [B, L]` is True where the
    history is padding, and an empty history gives zeros. `code`, `group` and `context` are as in
    `POSOGate`.

    Example:
        >>> attention = gatekern.nn.POSOAttention(24, 16, embed_dim=32, num_heads=4, code_dim=8)
        >>> attention(torch.randn(5, 24), torch.randn(5, 20, 16), torch.randn(5, 8)).shape
        torch.Size([5, 32])
    """

    def __init__(
        self,
        query_dim: int,
        history_dim: int,
        embed_dim: int,
        num_heads: int,
        code_dim: int,
        *,
        num_values: int = 4,
        context_dim: int = 0,
        gate_hidden_dim: int | None = None,
        scale: float = 2.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(
            query_dim=query_dim,
            history_dim=history_dim,
            embed_dim=embed_dim,
            num_heads=num_heads,
            num_values=num_values,
        )
        if embed_dim % num_heads:
            raise ValueError(
                f"embed_dim must be a multiple of num_heads = {num_heads}; got {embed_dim}"
            )
        self.num_heads, self.num_values, self.scale = num_heads, num_values, scale
        factory = Factory(device=device, dtype=dtype)
        self.query = nn.Linear(query_dim, embed_dim, **factory)
        self.key = nn.Linear(history_dim, embed_dim, bias=False, **factory)
        # Its outputs are ordered [head, value projection, d].
        self.value = nn.Linear(history_dim, num_values * embed_dim, bias=False, **factory)
        hidden = embed_dim if gate_hidden_dim is None else gate_hidden_dim
        self.key_gate = POSOGate(
            code_dim, embed_dim, hidden, context_dim=context_dim, scale=1.0, **factory
        )
        self.value_gate = POSOGate(
            code_dim, num_heads * num_values, hidden, context_dim=context_dim, **factory
        )

    def _check(self, query: Tensor, history: Tensor, padding_mask: Tensor | None) -> None:
        if query.dim() != 2 or query.shape[1] != self.query.in_features:
            raise checks.wrong_shape("query", query, f"[B, {self.query.in_features}]")
        if history.dim() != 3 or history.shape[::2] != (query.shape[0], self.key.in_features):
            raise checks.wrong_shape(
                "history", history, f"[{query.shape[0]}, L, {self.key.in_features}]"
            )
        if padding_mask is not None:
            checks.tensor("padding_mask", padding_mask, (torch.bool,), history)
            checks.shape("padding_mask", padding_mask, "[B, L]", *history.shape[:2])

    def forward(
        self,
        query: Tensor,
        history: Tensor,
        code: Tensor,
        group: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        self._check(query, history, padding_mask)
        heads, d = self.num_heads, self.key.out_features // self.num_heads
        allowed = None
        if padding_mask is not None:
            # An empty history attends to its own zeros, so no softmax is over nothing.
            history = history.masked_fill(padding_mask.unsqueeze(2), 0)
            allowed = (~padding_mask | padding_mask.all(1, keepdim=True))[:, None, None]

        # The gate and K's projection move onto the query, and V's projections follow the attention.
        # The history is then never projected, and the heads are the queries of one attention.
        q = self.key_gate(self.query(query), code, group, context=context).unflatten(1, (heads, d))
        q = torch.einsum("bhd,hdk->bhk", q, self.key.weight.unflatten(0, (heads, d)))
        history = history.unsqueeze(1)
        attended = F.scaled_dot_product_attention(
            q.unsqueeze(1), history, history, allowed, scale=d**-0.5
        )
        values = torch.einsum(
            "bhk,hvk->bhv", attended.squeeze(1), self.value.weight.unflatten(0, (heads, -1))
        )

        z = self.value_gate.sample_logits(query.shape[0], code, group, context)
        mixed = gated_mixture(
            values.reshape(-1, self.num_values, d), z.reshape(-1, self.num_values), scale=self.scale
        )
        return mixed.reshape(-1, heads * d)
