"""Layers: parameters, and one call of an op."""

from .masked_embedding import MaskedEmbedding
from .poso import POSOMLP, POSOGate
from .senet import OneLayerSENet, SENet

__all__ = ["POSOMLP", "MaskedEmbedding", "OneLayerSENet", "POSOGate", "SENet"]
