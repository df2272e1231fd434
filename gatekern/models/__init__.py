"""Whole models, and the fields that they take."""

from .embedding import FieldEmbedding
from .fibinet import FiBiNET
from .fields import Categorical, MultiValued, Numeric
from .multifs.compact import CompactMultiFS
from .multifs.model import MultiFS, MultiFSLoss
from .multifs.selection import Selection
from .two_tower import TwoTower

__all__ = [
    "Categorical",
    "CompactMultiFS",
    "FiBiNET",
    "FieldEmbedding",
    "MultiFS",
    "MultiFSLoss",
    "MultiValued",
    "Numeric",
    "Selection",
    "TwoTower",
]
