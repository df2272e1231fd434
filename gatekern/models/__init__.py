"""Whole models, and the fields that they take."""

from ..fields.encoding import encoding_rules
from ..fields.inferring import infer_fields
from ..fields.kinds import Categorical, Dense, MultiValued, Numeric
from ..io.file import load
from ..io.warm_start import WarmStart
from ..serving.export import export
from ..serving.ranker import Ranker
from .embedding import FieldEmbedding
from .fibinet import FiBiNET
from .fibinet_plus import FiBiNETPlus
from .multifs.compact import CompactMultiFS
from .multifs.loss import MultiFSLoss
from .multifs.model import MultiFS
from .multifs.selection import Selection
from .poso import POSO
from .two_tower import TwoTower

__all__ = [
    "POSO",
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
    "encoding_rules",
    "export",
    "infer_fields",
    "load",
]
