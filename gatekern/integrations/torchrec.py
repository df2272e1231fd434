"""Tables that outgrow a device, on TorchRec."""

from ..distributed.masked_collection import MaskedEmbeddingCollection
from ..distributed.sharding import shard, unshard

__all__ = ["MaskedEmbeddingCollection", "shard", "unshard"]
