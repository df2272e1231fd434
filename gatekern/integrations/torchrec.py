"""Tables that outgrow a device: `shard` for our models, and masks for TorchRec's own tables."""

from ..distributed.masked_collection import MaskedEmbeddingCollection
from ..distributed.sharding import shard, unshard

__all__ = ["MaskedEmbeddingCollection", "shard", "unshard"]
