"""What a search keeps.

Which gates stay on when only so many ids may.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """Which rows of the table each scenario uses. Printing it gives a table by field and scenario.

    Attributes:
        shared: `[V]`, whether a row's shared gate is on.
        own: `[V, K]`, whether its gate for each scenario is on.
        fields: each field's rows. Its id i is row `fields[name].start + i`.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> selection = MultiFS([Categorical("user", 100)], 8, num_scenarios=2).selection()
        >>> selection.kept.shape, selection.share
        (torch.Size([100, 2]), 1.0)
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
        """How many rows each scenario uses."""
        return self.kept.sum(0).tolist()

    def per_field(self) -> dict[str, dict[str, int]]:
        """For each field, how many "values" it has, and how many are "kept" by some scenario,
        "shared", and used by "scenario 0", "scenario 1" and so on."""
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


Total = Callable[[Tensor], Tensor]  # the sum of a number over the ranks that share the ids


def count_of(keep: float, rows: int) -> int:
    if isinstance(keep, bool) or not isinstance(keep, Real):
        raise TypeError(f"keep must be a float share or an int number of rows; got {keep!r}")
    whole = isinstance(keep, Integral)
    if not 0 < keep <= (rows if whole else 1):
        raise ValueError(
            f"keep must be a float share in (0, 1], or an int from 1 to {rows} rows; got {keep}"
        )
    return int(keep) if whole else max(1, round(float(keep) * rows))


def _ordinal(t: Tensor) -> Tensor:
    """Integers in the order of the floats."""
    bits = (t.float() + 0.0).view(torch.int32)
    return torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _cut(key: Tensor, count: int, total: Total) -> int:
    """The largest number that `count` of the keys reach. Bisecting moves no key between ranks."""
    low, high = torch.iinfo(key.dtype).min, torch.iinfo(key.dtype).max
    while low < high:
        middle = (low + high + 1) // 2
        enough = total((key >= middle).count_nonzero()) >= count
        low, high = (middle, high) if enough else (low, middle - 1)
    return low


def _best(keys: Sequence[Tensor], count: int, total: Total) -> Tensor:
    """Marks `count` ids, by the first key, and among equals by the next."""
    tied = ~(chosen := torch.zeros_like(keys[0], dtype=torch.bool))
    for key in keys:
        cut = _cut(key[tied], count, total)
        chosen |= (above := tied & (key > cut))
        tied &= key == cut
        count -= int(total(above.count_nonzero()))
    return chosen | tied


def gates_on(
    logits: Tensor,
    temperature: Tensor,
    count: int,
    protected: Tensor,
    steps: Tensor,
    rows: Tensor,
    total: Total,
) -> Tensor:
    """For these `rows`: one cut through all gates' scores, which leaves `count` ids a gate.

    Under Adam a logit shows how steadily an id helps, and not in how many samples. So the score
    also has the log of the gate's use: its value times the `steps` in which the id came. An id that
    stays keeps its open gates.
    """
    if (needed := int(total(protected.sum()))) > count:
        raise ValueError(f"keep leaves room for {count} ids, and protect names {needed}")
    largest = logits.amax(1)[seen := steps > 0].nan_to_num(0, 0, 0).double()
    mean = total(largest.sum()) / (size := total(seen.sum()))
    spread = float((total((largest - mean).square().sum()) / size).sqrt())
    use = steps.clamp(min=1).log().unsqueeze(1) + F.logsigmoid(temperature * logits)
    scores = (logits + use * (spread / 4 or 1)).float()
    best, tier = _ordinal(scores.amax(1)), (2 * protected + seen).to(torch.uint8)
    chosen = _best([tier, best, _ordinal(logits[:, 0]), -rows], count, total) & ~protected
    cut = _cut(best[chosen], count - needed, total)
    return ((_ordinal(scores) >= cut) | (logits > 0)) & (chosen | protected).unsqueeze(1)
