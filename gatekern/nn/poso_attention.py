"""POSO's multi-head attention over a user's history."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.gated_mixture import gated_mixture
from ..runtime import checks
from ..runtime.checks import Device, Factory, check_positive
from ..runtime.tracing import leaf
from ._edits import in_features, is_plain
from .poso import POSOGate, for_mixture


@leaf
def _checked(
    query: Tensor, history: Tensor, padding_mask: Tensor | None, to_query: nn.Module, key: nn.Module
) -> Tensor:
    if query.dim() != 2 or query.shape[1] != in_features(to_query, query):
        raise checks.wrong_shape("query", query, f"[B, {in_features(to_query, query)}]")
    width = in_features(key, history)
    if history.dim() != 3 or history.shape[::2] != (query.shape[0], width):
        raise checks.wrong_shape("history", history, f"[{query.shape[0]}, L, {width}]")
    if padding_mask is not None:
        checks.tensor("padding_mask", padding_mask, (torch.bool,), history)
        checks.shape("padding_mask", padding_mask, "[B, L]", *history.shape[:2])
    return query


def _by_head(t: Tensor, heads: int) -> Tensor:
    """`[..., heads * d]` to `[..., heads, d]`. With `unflatten`, legacy ONNX would fix B."""
    return t.reshape(*t.shape[:-1], heads, t.shape[-1] // heads)


@leaf
def _attend(
    q: Tensor, history: Tensor, padding_mask: Tensor | None, key: Any, value: Any, heads: int
) -> Tensor:
    """Each head's attention over all its value projections, `[B, heads, num_values * d]`."""
    allowed = empty = None
    if padding_mask is not None:
        # An empty history attends to its own zeros, so no softmax is over nothing.
        history = history.masked_fill(padding_mask.unsqueeze(2), 0)
        empty = padding_mask.all(1, keepdim=True)
        allowed = (~padding_mask | empty)[:, None, None]
    q = _by_head(q, heads)

    if not all(is_plain(each, nn.Linear) and each.bias is None for each in (key, value)):
        k, v = (_by_head(each(history), heads).transpose(1, 2) for each in (key, value))
        values = F.scaled_dot_product_attention(q.unsqueeze(2), k, v, allowed).squeeze(2)
        return values if empty is None else values.masked_fill(empty.unsqueeze(2), 0)

    # As q . (W_k h) = (W_k^T q) . h and sum_l a_l W_v h_l = W_v sum_l a_l h_l, the history is never
    # projected. All heads then attend to the same keys and values, as the queries of one call.
    d, width = key.out_features // heads, key.in_features
    q = torch.einsum("bhd,hdk->bhk", q, key.weight.reshape(heads, d, width))
    history = history.unsqueeze(1)
    attended = F.scaled_dot_product_attention(
        q.unsqueeze(1), history, history, allowed, scale=d**-0.5
    )
    return torch.einsum("bhk,hvk->bhv", attended.squeeze(1), value.weight.reshape(heads, -1, width))


class POSOAttention(nn.Module):
    """Multi-head attention of one query over a user's history, gated by the kind of user.

    Q is a projection of the query. K and the `num_values` values V_i are projections of the
    history. Two small MLPs compute gates from the personalisation code. For each head of width d:

        key_gate = sigmoid(key_mlp(code))           # one for each of the d units
        g = scale * sigmoid(value_mlp(code))        # one for each V_i
        result = softmax(Q @ (key_gate * K).T / sqrt(d)) @ sum_i(g[i] * V_i)

    The heads' results are joined, with no output projection. The layer applies the key and value
    weights to the query and to the attention's result, so it never projects the whole history.

    Args:
        query_dim: The width of the query, such as the candidate item's embedding.
        history_dim: The width of each item in the history.
        embed_dim: The width of the result, which is `num_heads * d`.
        num_heads: The number of heads.
        code_dim: The width of the personalisation code: the few features, such as an embedding of
            "is a new user", that drive the gates.
        num_values: The number of value projections that each head mixes.
        context_dim: The width of `context`, which the gates read beside the code, or 0 for none.
        gate_hidden_dim: The hidden width of the gates' two MLPs. None means `embed_dim`.
        scale: The value of a fully open gate on a V_i. The key gate has no scale.
        device: Where to create the parameters.
        dtype: The parameters' dtype.

    Raises:
        ValueError: If `num_heads` does not divide `embed_dim`.

    Example:
        >>> attention = gatekern.nn.POSOAttention(24, 16, embed_dim=32, num_heads=4, code_dim=8)
        >>> item, history, code = torch.randn(5, 24), torch.randn(5, 20, 16), torch.randn(5, 8)
        >>> attention(item, history, code).shape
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

    def forward(
        self,
        query: Tensor,
        history: Tensor,
        code: Tensor,
        group: Tensor | None = None,
        padding_mask: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        """Summarises each sample's history, by attention from its query.

        Args:
            query: One query for each sample, `[B, query_dim]`.
            history: Each sample's L items, `[B, L, history_dim]`.
            code: The gates' input, `[B, code_dim]`, or one row for the whole batch. With `group`,
                it has one row for each group.
            group: Each sample's row of `code`, `[B]`, or `[1]` for the whole batch. Without
                `context`, a gate's MLP then runs once for each group, and not once for each sample.
            padding_mask: A bool tensor, `[B, L]`, that is True where the history is padding.
            context: More input for the gates, `[B, context_dim]`, which gets no gradient from them.
                It is required if `context_dim` is not 0.

        Returns:
            The summaries, `[B, embed_dim]`. A history that is all padding gives zeros.

        Raises:
            ValueError: If an input has the wrong shape, or `context` does not match `context_dim`.
            IndexError: If `group` names a row that `code` lacks. On a GPU this is a device
                assertion.

        Example:
            >>> attention = gatekern.nn.POSOAttention(24, 16, embed_dim=32, num_heads=4, code_dim=8)
            >>> item, history, code = torch.randn(3, 24), torch.randn(3, 20, 16), torch.randn(3, 8)
            >>> padding = torch.arange(20) >= torch.tensor([[20], [7], [0]])  # the three lengths
            >>> attention(item, history, code, padding_mask=padding).any(1)
            tensor([ True,  True, False])
        """
        query, heads = _checked(query, history, padding_mask, self.query, self.key), self.num_heads
        q = self.key_gate(self.query(query), code, group, context=context)
        values = _attend(q, history, padding_mask, self.key, self.value, heads)
        d = q.shape[1] // heads
        values = values.reshape(q.shape[0], heads * self.num_values, d)
        gated = for_mixture(values, self.value_gate, code, group, context)
        mixed = gated_mixture(
            gated[0].reshape(-1, self.num_values, d),
            gated[1].reshape(-1, self.num_values),
            scale=self.scale,
        )
        return mixed.reshape(-1, q.shape[1])
