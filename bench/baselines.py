"""Each formula as a user would write it for speed in eager PyTorch.

Where two spellings compete, both are listed. Eager and torch.compile each get their faster one.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Formula = Callable[..., Any]


def widened(formula: Formula) -> Formula:
    """In float32 from the inputs to the results, for a processor with no half-precision product."""

    @wraps(formula)
    def in_float32(**given: Any) -> Any:
        floats = {k: t for k, t in given.items() if torch.is_tensor(t) and t.is_floating_point()}
        dtype = next(iter(floats.values())).dtype
        results = formula(**given | {name: t.float() for name, t in floats.items()})
        return results.to(dtype) if torch.is_tensor(results) else (*(r.to(dtype) for r in results),)

    return in_float32


def squeeze_excite(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    gates = F.linear(F.linear(x.mean(2), w1).relu_(), w2).relu_()
    return x * gates.unsqueeze(2)


def squeeze_excite_by_sum(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    # The backward of a sum is a view. That of a mean is a tensor as large as x.
    gates = F.linear(F.linear(x.sum(2) / x.shape[2], w1).relu_(), w2).relu_()
    return x * gates.unsqueeze(2)


def gate_multiply(h: Tensor, z: Tensor, activation: str) -> Tensor:
    return (torch.sigmoid(z) * getattr(F, activation)(h)).mul_(2)


def gate_multiply_by_lookup(h: Tensor, z: Tensor, group: Tensor, activation: str) -> Tensor:
    return F.embedding(group, 2 * torch.sigmoid(z)) * getattr(F, activation)(h)


def gate_multiply_by_product(h: Tensor, z: Tensor, group: Tensor, activation: str) -> Tensor:
    one_hot = (group.unsqueeze(1) == torch.arange(len(z), device=z.device)).to(z.dtype)
    return (one_hot @ (2 * torch.sigmoid(z))) * getattr(F, activation)(h)


def straight_through(s: Tensor, threshold: Tensor) -> Tensor:
    u = torch.relu(s - threshold)
    return u + ((u > 0).to(u.dtype) - u).detach()


def _masked(rows: Tensor, s: Tensor, o: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    mask = torch.lerp(o, s, straight_through(s, threshold))
    return mask.to(rows.dtype) * rows, s.to(rows.dtype) * rows


def mask_rows_by_rows(
    rows: Tensor,
    ids: Tensor,
    scenario: Tensor,
    gates: Tensor,
    threshold: Tensor,
    squash: Formula = torch.sigmoid,
    **_: bool,
) -> tuple[Tensor, Tensor]:
    every = squash(F.embedding(ids, gates))
    own = every.gather(2, (scenario + 1).view(-1, 1, 1).expand(*ids.shape, 1))
    return _masked(rows, every[..., :1], own, threshold)


def mask_rows_by_elements(
    rows: Tensor,
    ids: Tensor,
    scenario: Tensor,
    gates: Tensor,
    threshold: Tensor,
    squash: Formula = torch.sigmoid,
    **_: bool,
) -> tuple[Tensor, Tensor]:
    first = ids * gates.shape[1]
    places = torch.stack([first, first + 1 + scenario.unsqueeze(1)])
    s, o = squash(gates.view(-1).index_select(0, places.view(-1))).view(*places.shape, 1)
    return _masked(rows, s, o, threshold)


def look_up(ids: Tensor, weight: Tensor) -> Tensor:
    """On a CPU its backward is faster than F.embedding's."""
    if not ids.is_cpu:
        return F.embedding(ids, weight)
    return weight.index_select(0, ids.flatten()).view(*ids.shape, weight.shape[1])


def masked_embedding_by_rows(ids: Tensor, weight: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    return mask_rows_by_rows(F.embedding(ids, weight), ids, **rest)


def masked_embedding_by_elements(ids: Tensor, weight: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    return mask_rows_by_elements(look_up(ids, weight), ids, **rest)


def penalties_by_columns(gates: Tensor) -> tuple[Tensor, Tensor]:
    g = torch.sigmoid(gates.float())
    _, earlier, second, *later = g.unbind(1)
    products = earlier * second
    for column in later:
        earlier, second = earlier + second, column
        products = products + earlier * column
    return g.sum(0), products.sum()


def penalties_by_product(gates: Tensor) -> tuple[Tensor, Tensor]:
    g = torch.sigmoid(gates.float())
    return g.new_ones(len(g)) @ g, (g.T @ g)[1:, 1:].triu(1).sum()


def gated_mixture(experts: Tensor, z: Tensor, task_logits: Tensor) -> Tensor:
    return torch.bmm(task_logits.softmax(2) * (2 * torch.sigmoid(z)).unsqueeze(1), experts)


def bilinear_by_pairs(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    # With the fields first, gathering them and its backward move whole [B, D] blocks.
    fields = x.transpose(0, 1).contiguous()
    i, j = torch.triu_indices(len(fields), len(fields), 1, device=x.device)
    left = (
        (fields @ weight).index_select(0, i)
        if kind == "all"
        else fields.index_select(0, i) @ weight
    )
    return (left * fields.index_select(0, j)).transpose(0, 1).contiguous()


def bilinear_by_fields(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    batch, count, width = x.shape
    if kind == "all":
        left = [t.unsqueeze(1) for t in (x @ weight).unbind(1)[:-1]]
    else:  # one product per field, with its matrices side by side
        matrices = weight.transpose(0, 1).contiguous().split(list(range(count - 1, 0, -1)), 1)
        left = [
            (v @ w.flatten(1)).view(batch, -1, width)
            for v, w in zip(x.unbind(1), matrices, strict=False)
        ]
    return torch.cat([t * x[:, i + 1 :] for i, t in enumerate(left)], 1)


def dense_by_pairs(x: Tensor, weight: Tensor, dense: Tensor, bias: Tensor, kind: str) -> Tensor:
    return F.linear(bilinear_by_pairs(x, weight, kind).flatten(1), dense, bias)


def dense_by_fields(x: Tensor, weight: Tensor, dense: Tensor, bias: Tensor, kind: str) -> Tensor:
    return F.linear(bilinear_by_fields(x, weight, kind).flatten(1), dense, bias)


def _gated_norm(x: Tensor, z: Tensor, w1: Tensor, w2: Tensor, **norm: Tensor) -> Tensor:
    gates = F.linear(F.linear(z, w1).relu_(), w2).view_as(x)
    y = torch.addcmul(x, x, gates)
    return F.layer_norm(y, x.shape[2:], norm["norm_weight"], norm["norm_bias"], 1e-6)


def squeeze_excite_plus(x: Tensor, **weights: Tensor) -> Tensor:
    parts = x.view(len(x), -1, x.shape[2] // 2)
    z = torch.cat([parts.sum(2) / parts.shape[2], parts.amax(2)], 1)
    return _gated_norm(x, z, **weights)


def squeeze_excite_plus_by_index(x: Tensor, **weights: Tensor) -> Tensor:
    # Its backward is a scatter. It gives a tie's gradient to one element, which few would mind.
    parts = x.view(len(x), -1, x.shape[2] // 2)
    z = torch.cat([parts.sum(2) / parts.shape[2], parts.max(2).values], 1)
    return _gated_norm(x, z, **weights)


def bilinear_dot(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    count = x.shape[1]
    i, j = torch.triu_indices(count, count, 1, device=x.device)
    return torch.bmm(x @ weight, x.mT).flatten(1).index_select(1, i * count + j)


def bilinear_dot_by_gather(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    count = x.shape[1]
    i, j = torch.triu_indices(count, count, 1, device=x.device)
    return torch.bmm(x @ weight, x.mT).flatten(1).gather(1, (i * count + j).expand(len(x), -1))
