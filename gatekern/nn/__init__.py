"""Layers: parameters, and one call of an op."""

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
