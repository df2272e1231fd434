"""The end of MultiFS's search: which gates stay on, and the `Selection` that reports it.

The functions take the gates of MultiFS or of `MaskedEmbeddingCollection`. Under `shard`, each rank
works on its own ids, and the ranks exchange only sums until the result is known.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...distributed import replicas, tensors
from ...io import older
from ...io.held import Held
from ...nn.masked_embedding import Gated
from ...ops.common import add_at
from ...runtime import checks

Ids = int | Sequence[int] | Tensor
Total = Callable[[Tensor], Tensor]  # from a sum over this rank's ids to the sum over all ids


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """Which of the V rows of a MultiFS table each of the K scenarios uses.

    `MultiFS.select` returns one. Printing it gives a table of counts by field and scenario.

    Attributes:
        shared: `[V]` booleans, whether a row's shared gate is on, so that every scenario uses it.
        own: `[V, K]` booleans, whether a row's gate for each scenario is on.
        fields: each field's rows, as a slice. A field's id i is row `fields[name].start + i`.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical("user", 100)], 8, num_scenarios=2, hidden_dims=[16])
        >>> model.embedding.gates.data[10:] = -1  # as a search might leave them
        >>> selection = model.select()
        >>> selection.share, selection.per_scenario()
        (0.1, [10, 10])
    """

    shared: Tensor
    own: Tensor
    fields: dict[str, slice]

    @property
    def kept(self) -> Tensor:
        """`[V, K]`: whether scenario k uses row i, through either gate."""
        return self.shared.unsqueeze(1) | self.own

    @property
    def share(self) -> float:
        """The share of rows that some scenario uses."""
        return int(self.kept.any(1).sum()) / len(self.shared)

    def per_scenario(self) -> list[int]:
        """Counts the kept rows by scenario.

        Returns:
            K numbers: how many rows each scenario uses.
        """
        return self.kept.sum(0).tolist()

    def per_field(self) -> dict[str, dict[str, int]]:
        """Counts the kept rows by field.

        Returns:
            A dictionary of counts for each field's name. "values" counts all of its rows, "kept"
            those that some scenario uses, and "shared" those whose shared gate is on. "scenario 0",
            "scenario 1" and so on count those that each scenario uses.
        """
        kept = self.kept
        names = ["values", "kept", "shared", *(f"scenario {k}" for k in range(kept.shape[1]))]
        flags = torch.column_stack([torch.ones_like(self.shared), kept.any(1), self.shared, kept])
        return {
            field: dict(zip(names, flags[rows].sum(0).tolist(), strict=True))
            for field, rows in self.fields.items()
        }

    def __repr__(self) -> str:
        fields = self.per_field()
        names = list(next(iter(fields.values())))
        # Rows that fields share count once.
        blocks = {self.fields[field].start: counts for field, counts in fields.items()}
        total = {name: sum(counts[name] for counts in blocks.values()) for name in names}
        width = max(map(len, [*fields, "all fields"]))
        lines = ["field".ljust(width) + "".join(f"{name:>13}" for name in names)]
        for label, counts in [*fields.items(), ("all fields", total)]:
            lines.append(label.ljust(width) + "".join(f"{n:>13,}" for n in counts.values()))
        return "\n".join(lines)


def attach(table: Gated, *layouts: nn.Module) -> None:
    """Makes new gates end in a selection, by adding `selected` and `seen`, as `Gated` describes.

    Args:
        layouts: those of the table's fields, which the ranks compare if FSDP2 shards the table.
    """
    table.selected = Held(table.gates.new_zeros(table.gates.shape, dtype=torch.float32))
    table.seen = Held(table.gates.new_zeros(len(table.gates), dtype=torch.int32))
    vars(table).update(_selects=True, _outer_layouts=layouts)
    table.register_load_state_dict_pre_hook(_read_older)


def _read_older(table: Gated, state: Any, prefix: str, *_: object) -> None:
    older.add_selection(state, prefix, table)


def current(table: Gated, fields: dict[str, slice]) -> Selection:
    """What hard gates keep, or what soft ones would keep by their signs."""
    if table.hard:
        on = tensors.whole(table._logits() > 0)
    else:
        on = tensors.joined(table._open(), table.seen.value)
    return Selection(on[:, 0], on[:, 1:], fields)


def select(
    table: Gated, fields: dict[str, slice], protect: Mapping[str, Ids], keep: float | None
) -> Selection:
    """Chooses the gates that stay on, and hardens them. `MultiFS.select` describes the options."""
    replicas.share_pending(table)
    (logits, steps), total, problem = table._searched(), table._total, None
    rows, size = tensors.own_rows(table.seen.value), len(table.seen.value)
    if total(logits.isnan().sum()):
        raise RuntimeError("the gates hold NaN: the search has diverged. Lower the learning rates")
    protected = _protected_rows(protect, fields, rows)
    if keep is None:
        on, problem = table._open(), _sign_problem(logits[steps > 0], table.init_logit, total)
    else:
        count = _count_of(keep, size)
        if (needed := int(total(protected.sum()))) > count:
            raise ValueError(f"keep leaves room for {count} ids, and protect names {needed}")
        sums = table._effects().to(logits.device)
        if total(sums[:, 1:].count_nonzero()):
            starts = rows.new_tensor(sorted({each.start for each in fields.values()}))
            field = torch.bucketize(rows, starts, right=True) - 1
            on = _hierarchy(logits, sums[:, 1:], steps, field, len(starts), total)
            on &= _by_effect(sums, count, protected, steps, rows, total).unsqueeze(1)
        else:
            on = _by_logit(logits, table.temperature, count, protected, steps, rows, total)
    on[:, 0] |= protected
    whole = tensors.joined(on, table.seen.value)
    found = Selection(whole[:, 0], whole[:, 1:], fields)
    if keep is not None and 0 in (counts := found.per_scenario()):
        problem = f"keeps nothing for scenario {counts.index(0)}: raise keep, or protect ids"
    if keep is not None and count < size and not total((logits != table.init_logit).sum()):
        problem = "keeps the first rows, as no search has ranked the ids: train before select()"
    if problem:
        warnings.warn(f"gatekern: the selection {problem}", stacklevel=3)
    table._keep(on)
    table._harden(True)
    return found


def _protected_rows(protect: Mapping[str, Ids], fields: dict[str, slice], rows: Tensor) -> Tensor:
    """For each of the table's `rows`, whether `protect` names it."""
    if not isinstance(protect, Mapping):
        raise TypeError(
            f"protect must map field names to ids; got {protect!r}. To keep a share of the ids, "
            "call select(keep=0.3)"
        )
    named = [rows[:0]]
    for name, values in protect.items():
        checks.option("a protected field", name, list(fields))
        own, ids = fields[name], torch.as_tensor(values, device="cpu")
        if ids.numel():
            checks.tensor(f"protect[{name!r}]", ids, checks.INTEGERS)
            checks.in_range(f"protect[{name!r}]", ids, own.stop - own.start)
            named.append(own.start + ids.flatten().to(rows))
    return torch.isin(rows, torch.cat(named))


def _sign_problem(logits: Tensor, init_logit: float, total: Total) -> str | None:
    """What is wrong with selecting by sign, if anything. `logits` are those of the seen ids."""
    kept = (logits[:, :1] > 0) | (logits[:, 1:] > 0)
    ids = int(total(torch.tensor(len(logits), device=logits.device)))
    share = int(total(kept.any(1).sum())) / ids
    advice = "Pass keep, as in select(keep=0.3), to choose the share."
    if share > 0.95:
        problem = f"keeps nearly everything ({share:.1%} of ids)"
        far = total(((logits - init_logit).abs() >= 2 * init_logit).sum())
        if not far and total((logits <= 0).sum()) < 0.05 * ids * logits.shape[1]:
            return (
                f"{problem}, because hardly any gate has had the steps to reach 0. Their logits "
                f"start at {init_logit:g}. Under Adam a logit moves about gate_lr a step, however "
                "large the penalty, so selecting by sign takes well over init_logit / gate_lr "
                f"steps. {advice}"
            )
        return f"{problem}: for so long a search, shared_l1 and own_l1 are too low. {advice}"
    if share < 0.01:
        problem = f"keeps nearly nothing ({share:.1%} of ids)"
    elif 0 in (counts := total(kept.sum(0)).tolist()):
        problem = f"keeps nothing for scenario {counts.index(0)}"
    else:
        return None
    return f"{problem}: shared_l1 and own_l1 are too high. {advice}"


def _count_of(keep: float, rows: int) -> int:
    if isinstance(keep, bool) or not isinstance(keep, Real):
        raise TypeError(f"keep must be a float share or an int number of rows; got {keep!r}")
    whole = isinstance(keep, Integral)
    if not 0 < keep <= (rows if whole else 1):
        raise ValueError(
            f"keep must be a float share in (0, 1], or an int from 1 to {rows} rows; got {keep}"
        )
    return int(keep) if whole else max(1, round(float(keep) * rows))


def _ordinal(t: Tensor) -> Tensor:
    """Maps floats to int32s in the same order, which `_cut` can bisect. -0.0 counts as 0.0."""
    bits = (t.float() + 0.0).view(torch.int32)
    return torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _cut(key: Tensor, count: int, total: Total) -> int:
    """The `count`-th largest of the keys. It bisects, so that ranks exchange counts and no keys."""
    low, high = torch.iinfo(key.dtype).min, torch.iinfo(key.dtype).max
    while low < high:
        middle = (low + high + 1) // 2
        enough = total((key >= middle).count_nonzero()) >= count
        low, high = (middle, high) if enough else (low, middle - 1)
    return low


def _best(keys: Sequence[Tensor], count: int, total: Total) -> Tensor:
    """Marks the `count` ids with the largest first key. Each later key breaks the ties left."""
    tied = ~(chosen := torch.zeros_like(keys[0], dtype=torch.bool))
    for key in keys:
        cut = _cut(key[tied], count, total)
        chosen |= (above := tied & (key > cut))
        tied &= key == cut
        count -= int(total(above.count_nonzero()))
    return chosen | tied


def _by_effect(
    sums: Tensor, count: int, protected: Tensor, steps: Tensor, rows: Tensor, total: Total
) -> Tensor:
    """Which of these `rows` are among the best `count` ids of the whole table.

    `sums` has each id's use and its effect in each scenario, as `effects` measures them.

        score = effect / total effect + use / total use / 2

    The second term is for rows that have not learned yet, or whose gates closed before they did.
    Protected ids stay, then seen ids by their score.
    """
    totals = total(sums.sum(0, dtype=torch.float64))
    scores = sums[:, 1:].sum(1) / totals[1:].sum() + sums[:, 0] / totals[0] / 2
    tier = (2 * protected + (steps > 0)).to(torch.uint8)
    return _best([tier, _ordinal(scores), steps, -rows], count, total)


def _hierarchy(
    logits: Tensor, effect: Tensor, steps: Tensor, field: Tensor, fields: int, total: Total
) -> Tensor:
    """`[V, 1+K]`: the gates that each id has on if it stays. `field [V]` numbers the ids' fields.

    An id is shared, unless its gates say that only some scenarios need it and the effects agree.
    The gates of a rare id or a rare scenario close by chance, and following them would cost
    accuracy and save no row.
    """
    by_field = effect.new_zeros(fields, effect.shape[1], dtype=torch.float64)
    by_field = total(add_at(by_field, field, effect.double()))
    usual = (by_field.sum(0) / by_field.sum()).float()  # each scenario's part of all effects

    def little(t: Tensor) -> Tensor:
        return t < usual * t.sum(1, keepdim=True) / 4

    shared, own = (logits > 0).split([1, effect.shape[1]], 1)
    unneeded = ~shared & ~own & own.any(1, keepdim=True) & little(effect)
    unneeded &= steps.unsqueeze(1) * usual >= 10
    in_most_steps = 2 * steps >= _cut(steps, 1, total)
    unneeded &= little(by_field)[field] | in_most_steps.unsqueeze(1)
    shared = ~unneeded.any(1, keepdim=True)
    return torch.cat([shared, ~unneeded & (own | ~shared)], 1)


def _by_logit(
    logits: Tensor,
    temperature: Tensor,
    count: int,
    protected: Tensor,
    steps: Tensor,
    rows: Tensor,
    total: Total,
) -> Tensor:
    """The gates of these `rows` that stay on if `count` ids of the whole table may keep any, after
    a search that measured no effects, such as an earlier release's.

    Under Adam a logit shows how steadily an id helps, and not in how many samples. So a gate's
    score also has the log of its use:

        score = logit + std / 4 * log(steps * sigmoid(temperature * logit))

    where std is the standard deviation of the seen ids' largest logits. Protected ids stay, then
    seen ids by their best score. An id that stays keeps each gate that has a positive logit, or
    that scores as high as the last id to stay.
    """
    largest = logits.amax(1)[seen := steps > 0].nan_to_num(0, 0, 0).double()
    mean = total(largest.sum()) / (size := total(seen.sum()))
    std = float((total((largest - mean).square().sum()) / size).sqrt())
    use = steps.clamp(min=1).log().unsqueeze(1) + F.logsigmoid(temperature.to(logits) * logits)
    scores = (logits + use * (std / 4 or 1)).float()
    best, tier = _ordinal(scores.amax(1)), (2 * protected + seen).to(torch.uint8)
    chosen = _best([tier, best, _ordinal(logits[:, 0]), -rows], count, total) & ~protected
    cut = _cut(best[chosen], count - int(total(protected.sum())), total)
    return ((_ordinal(scores) >= cut) | (logits > 0)) & (chosen | protected).unsqueeze(1)
