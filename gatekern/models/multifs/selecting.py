"""Ending a search, for a table of our own or of someone else's."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch import checks
from ...nn._gates import Gated
from .. import sharding
from . import budget
from .selection import Selection

Ids = int | Sequence[int] | Tensor
Protected = Mapping[str, Ids]


def by_sign(logits: Tensor, fields: dict[str, slice]) -> Selection:
    on = logits > 0
    return Selection(on[:, 0], on[:, 1:], fields)


def _protected_rows(protect: Protected, fields: dict[str, slice], logits: Tensor) -> Tensor:
    if not isinstance(protect, Mapping):
        raise TypeError(f"protect must map field names to ids; got {protect!r}. A budget is keep=")
    rows = torch.zeros_like(logits[:, 0], dtype=torch.bool)
    for name, values in protect.items():
        checks.option("a protected field", name, list(fields))
        own, ids = rows[fields[name]], torch.as_tensor(values, device="cpu")
        if ids.numel():
            checks.tensor(f"protect[{name!r}]", ids, checks.INTEGERS)
            checks.in_range(f"protect[{name!r}]", ids, len(own))
            own[ids] = True
    return rows


def _sign_problem(found: Selection, logits: Tensor, init_logit: float) -> str | None:
    share, advice = found.share, "Pass keep, as in select(keep=0.3), to choose the share."
    if share > 0.95:
        problem = f"keeps nearly everything ({share:.1%} of ids)"
        short = (logits - init_logit).abs().max() < 2 * init_logit
        if short and int((logits <= 0).sum()) < 0.05 * logits.numel():
            return (
                f"{problem}, because hardly any gate has had the steps to reach 0. Their logits "
                f"start at {init_logit:g}, and the median is now {float(logits.median()):.2g}. "
                "Under Adam a logit moves about gate_lr a step, however large the penalty, so "
                f"selecting by sign takes well over init_logit / gate_lr steps. {advice}"
            )
        return f"{problem}: for so long a search, shared_l1 and own_l1 are too low. {advice}"
    if share < 0.01:
        problem = f"keeps nearly nothing ({share:.1%} of ids)"
    elif 0 in (counts := found.per_scenario()):
        problem = f"keeps nothing for scenario {counts.index(0)}"
    else:
        return None
    return f"{problem}: shared_l1 and own_l1 are too high. {advice}"


def _mirrored(logits: Tensor, flipped: Tensor) -> Tensor:
    """Its own inverse. 0 is off, so the smallest positive number stands for its mirror image."""
    tiny = torch.finfo(torch.float32).tiny
    mirror = (-logits).masked_fill(logits == 0, tiny).masked_fill(logits == tiny, 0)
    return torch.where(flipped, mirror, logits)


def as_searched(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """A checkpoint with the logits that its search left."""
    state, key = dict(state), f"{prefix}gates"
    flipped = state.pop(f"{prefix}_flipped", None)
    if flipped is not None and key in state and flipped.any():
        gates = sharding.whole(state[key])
        state[key] = _mirrored(gates, flipped.to(gates.device, torch.bool))
    return state


@torch.no_grad()
def select(
    table: Gated, logits: Tensor, fields: dict[str, slice], protect: Protected, keep: float | None
) -> None:
    """Hard gates are read by their signs, so this mirrors the logits that are on the wrong side of
    0, and notes which, for the next call to undo. `logits` are the table's gates, whole."""
    if logits.isnan().any():
        raise RuntimeError("the gates hold NaN: the search has diverged")
    protected, searched = _protected_rows(protect, fields, logits), logits
    if table._flipped is not None:
        searched = _mirrored(logits, table._flipped.to(logits.device))
    elif table._budgeted:
        raise RuntimeError(
            "the checkpoint came without the signs that select(keep=...) changed. If the loader "
            "fills the model's own state_dict, call select(keep=1.0) before loading."
        )
    if keep is None:
        start = searched if table._budgeted else logits  # in which earlier protected ids stay
        on, problem = start > 0, _sign_problem(by_sign(start, fields), start, table.init_logit)
        on[:, 0] |= protected
    else:
        count = budget.count_of(keep, len(logits))
        on = budget.gates_on(searched, count, protected, fields.values(), table.init_logit)
        on[:, 0] |= protected
        counts, problem = Selection(on[:, 0], on[:, 1:], fields).per_scenario(), None
        if 0 in counts:
            problem = f"keeps nothing for scenario {counts.index(0)}: raise keep, or protect ids"
    flipped = on != (searched > 0)
    if not isinstance(table.gates, nn.Parameter) and flipped.any():
        argument = "protect" if keep is None else "keep"
        raise RuntimeError(f"{argument} cannot write to gates that are pruned or parametrised")
    if problem:
        warnings.warn(f"gatekern: the selection {problem}", stacklevel=4)  # past no_grad's frame
    if isinstance(table.gates, nn.Parameter):
        sharding.assign(table.gates, _mirrored(searched, flipped))
    table.hard = True
    table._flipped, table._budgeted = flipped.cpu(), keep is not None
