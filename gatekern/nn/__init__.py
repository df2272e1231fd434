"""Layers for your own model. Each holds the parameters of a fused op, and calls it.

- `SENet`, `OneLayerSENet` and `SENetPlus` reweight a sample's field embeddings, as in FiBiNET.
- `POSOGate`, `POSOMLP`, `POSOMMoE` and `POSOAttention` scale hidden units by a gate that depends on
  the kind of user, so that a small group such as new users is not drowned out by the rest.
- `MaskedEmbedding` is a table that learns which ids each scenario needs, as in MultiFS.
- `MLP` is an `nn.Sequential` that skips a ReLU's zeros on a CPU.

In the shapes, B is the batch size, F the number of fields and D the embedding width.
"""

from .masked_embedding import MaskedEmbedding
from .mlp import MLP
from .poso import POSOMLP, POSOGate
from .poso_attention import POSOAttention
from .poso_mmoe import POSOMMoE
from .senet import OneLayerSENet, SENet, SENetPlus

__all__ = [
    "MLP",
    "POSOMLP",
    "MaskedEmbedding",
    "OneLayerSENet",
    "POSOAttention",
    "POSOGate",
    "POSOMMoE",
    "SENet",
    "SENetPlus",
]
