"""Whole models, and the fields that they take."""

from .embedding import FieldEmbedding
from .fibinet import FiBiNET
from .fibinet_plus import FiBiNETPlus
from .fields import Categorical, Dense, MultiValued, Numeric
from .multifs.compact import CompactMultiFS
from .multifs.model import MultiFS, MultiFSLoss
from .multifs.selection import Selection
from .ranker import Ranker
from .two_tower import TwoTower
from .warm_start import WarmStart

__all__ = [
    "Categorical",
    "CompactMultiFS",
    "Dense",
    "FiBiNET",
    "FiBiNETPlus",
    "FieldEmbedding",
    "MultiFS",
    "MultiFSLoss",
    "MultiValued",
    "Numeric",
    "Ranker",
    "Selection",
    "TwoTower",
    "WarmStart",
]
