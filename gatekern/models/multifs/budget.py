"""Which gates stay on when only so many ids may."""

from collections.abc import Iterable
from numbers import Integral, Real

import torch
from torch import Tensor

_CROWDS = 4  # of unseen ids: those that a warm start adds end on other logits than the older ones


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
    crowds, found = sizes[groups], torch.zeros_like(keys, dtype=torch.bool)
    for later in range(_CROWDS):
        size, row = crowds.max(0)
        # A vectorised optimizer may round the table's last few rows differently.
        slack = 1e-6 * (logits[row].abs() + abs(init_logit))
        alike = ((logits - logits[row]).abs() <= slack).all(1)
        others = int(crowds.masked_fill_(alike, 0).count_nonzero())
        by_chance = max(1, int(crowds.max()))
        # Gates that were set by hand repeat more, or leave few others.
        searched = by_chance <= 1 + (others + 50) // 100 and others >= 20 * later
        if searched and (alike.sum() if by_chance == 1 else size) > 2 * by_chance:
            found = crowds == 0
    return found


def gates_on(
    logits: Tensor, count: int, protected: Tensor, fields: Iterable[slice], init_logit: float
) -> Tensor:
    """`[V, 1+K]`: one cut through all logits, at the height that leaves `count` ids a gate.

    Under Adam a logit shows how steadily an id helps, and not in how many samples. So noise would
    drop ids of small fields, which cost few rows and are in many samples. Those that the search
    left open go before the cut, into at most a tenth of the budget.
    """
    if (needed := int(protected.sum())) > count:
        raise ValueError(f"keep leaves room for {count} ids, and protect names {needed}")
    best, seen = logits.amax(1), ~unseen(logits, init_logit)
    order = logits[:, 0].argsort(descending=True, stable=True)
    order = order[best[order].argsort(descending=True, stable=True)]
    cheap = torch.zeros_like(protected)
    for rows in fields:
        cheap[rows] = 100 * (rows.stop - rows.start) <= count
    cheap &= seen & (best > 0) & ~protected
    cheap[order[cheap[order]][count // 10 :]] = False
    tier = 3 * protected + seen + cheap
    chosen = order[tier[order].argsort(descending=True, stable=True)][needed:count]
    ranked = chosen[~cheap[chosen]]
    cut = best[ranked].min() if len(ranked) else torch.inf
    cuts = torch.where(cheap, best.clamp(max=cut), cut)
    return (logits >= cuts.unsqueeze(1)) & protected.index_fill(0, chosen, True).unsqueeze(1)
