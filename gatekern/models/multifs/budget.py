"""Which gates stay on when only so many ids may."""

from numbers import Integral, Real

import torch
from torch import Tensor


def count_of(keep: float, rows: int) -> int:
    if isinstance(keep, bool) or not isinstance(keep, Real):
        raise TypeError(f"keep must be a float share or an int number of rows; got {keep!r}")
    whole = isinstance(keep, Integral)
    if not 0 < keep <= (rows if whole else 1):
        raise ValueError(
            f"keep must be a float share in (0, 1], or an int from 1 to {rows} rows; got {keep}"
        )
    return int(keep) if whole else max(1, round(float(keep) * rows))


def unseen(logits: Tensor, init_logit: float) -> Tensor:
    """`[V]`: the ids that no sample has given a gradient.

    Only the penalties have moved their gates, so they all end on one row of logits, where every
    other id has its own. Unlike a count of lookups, that is the same on every rank, is in every
    checkpoint, and costs the search nothing.
    """
    keys = torch.zeros_like(logits[:, 0], dtype=torch.float64)
    for column in logits.unbind(1):
        keys.mul_(1.37).add_(column)
    _, groups, sizes = keys.unique(return_inverse=True, return_counts=True)
    crowds = sizes[groups]
    common = logits[crowds.argmax()]
    # A vectorised optimizer may round the table's last few rows differently.
    alike = ((logits - common).abs() <= 1e-6 * (common.abs() + abs(init_logit))).all(1)
    others = crowds[~alike]
    by_chance = int(others.max()) if len(others) else 1
    searched = by_chance <= 1 + (len(others) + 50) // 100  # gates set by hand repeat more
    return alike & (searched and int(alike.sum()) > 2 * by_chance)


def gates_on(logits: Tensor, count: int, protected: Tensor, init_logit: float) -> Tensor:
    """`[V, 1+K]`: one cut through all logits, at the height that leaves `count` ids a gate."""
    if (needed := int(protected.sum())) > count:
        raise ValueError(f"keep leaves room for {count} ids, and protect names {needed}")
    best = logits.amax(1)
    tier = torch.where(protected, 2, (~unseen(logits, init_logit)).long())
    order = torch.arange(len(logits), device=logits.device)
    for key in (logits[:, 0], best, tier):  # each settles the ties of the next
        order = order[key[order].argsort(descending=True, stable=True)]
    chosen = order[needed:count]
    cut = best[chosen].min() if len(chosen) else torch.inf
    kept = protected.index_fill(0, chosen, True)
    return (logits >= cut) & kept.unsqueeze(1)
