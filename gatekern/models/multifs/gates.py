"""The old names of what selection.py and `Gated` now do."""

from typing import Any

from ...distributed import tensors
from ...nn.masked_embedding import Gated, MaskedEmbedding
from . import selection
from .selection import Ids

__all__ = ["Ids", "Selectable", "SelectableEmbedding"]


class Selectable(Gated):
    _noted, _select, _selection = Gated._mark_seen, selection.select, selection.current

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        selection.attach(self)

    @property
    def _spread(self) -> bool:
        return tensors.is_sharded(self.seen.value)


class SelectableEmbedding(MaskedEmbedding, Selectable):
    pass
