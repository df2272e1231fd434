"""Copies of the table that give what the live one does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..copying import Module, independent

_CHUNK = 1 << 16  # ids in one lookup


def refreshed(table: Module) -> Module:
    """A copy of a `MaskedEmbedding` whose pruned tensors, which only forward updates, are new."""
    table = independent(table, own_memory=False)
    ids = torch.zeros(1, 1, dtype=torch.int64, device=next(table.parameters()).device)
    table(ids, ids[0])
    return table


class Table(NamedTuple):
    """As `CompactMultiFS` describes them."""

    weight: Tensor
    row_of: Tensor
    kept: Tensor | None
    scale: Tensor | None = None


@torch.no_grad()
def compact_table(table: nn.Module, kept: Tensor, scenarios: Sequence[int], fields: int) -> Table:
    """The rows that `kept [V, len(scenarios)]` names, as the table's forward gives them."""
    table, used, rows = independent(table, own_memory=False), kept.any(1), []
    for ids in torch.arange(len(kept), device=kept.device).split(_CHUNK):
        # In the shape of a real batch, and once more moved by a field, to show a per-field hook.
        batch = F.pad(ids, (0, -len(ids) % fields)).view(-1, fields)
        found = [
            table(each, torch.full_like(each[:, 0], k), return_shared=False, return_penalties=False)
            for k, each in [*((k, batch) for k in scenarios), (scenarios[0], batch.roll(1, 1))]
        ]
        found[-1] = found[-1].roll(-1, 1)
        *each, moved = (t.flatten(0, 1)[: len(ids)] for t in found)
        vectors = torch.zeros_like(moved)
        for t, on in zip(each, kept[ids].unbind(1), strict=True):
            vectors = torch.where(on.unsqueeze(1), t, vectors)
        for t, on in zip([*each, moved], kept[ids][:, [*range(len(each)), 0]].T, strict=True):
            if not torch.allclose(t, vectors * on.unsqueeze(1), equal_nan=True):
                raise RuntimeError(
                    "compact() needs a table that gives each kept id one row, in every scenario "
                    "and field, and each dropped id zeros. A hook, a wrapper or soft gates on "
                    "this one do otherwise."
                )
        rows.append(vectors[used[ids]])
    index_type = torch.int32 if int(used.sum()) < 2**31 else torch.int64
    return Table(
        torch.cat([rows[0].new_zeros(1, rows[0].shape[1]), *rows]),
        used.cumsum(0, dtype=index_type) * used,
        F.pad(kept[used], (0, 0, 1, 0)),
    )
