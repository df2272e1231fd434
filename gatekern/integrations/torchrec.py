"""Tables that outgrow a device: `shard` for our models, and masks for TorchRec's own tables."""

from typing import TYPE_CHECKING

from ..distributed.sharding import shard, unshard

if TYPE_CHECKING:
    from ..distributed.masked_collection import MaskedEmbeddingCollection

__all__ = ["MaskedEmbeddingCollection", "shard", "unshard"]


def __getattr__(name: str) -> type:
    """Imports TorchRec when the masks are asked for, so that `shard` works without it."""
    if name != "MaskedEmbeddingCollection":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..distributed.masked_collection import MaskedEmbeddingCollection

    return MaskedEmbeddingCollection
