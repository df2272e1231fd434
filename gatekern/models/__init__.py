"""Whole models, and the fields that they take."""

from .embedding import FieldEmbedding
from .fibinet import FiBiNET
from .fields import Categorical, MultiValued, Numeric
from .two_tower import TwoTower

__all__ = ["Categorical", "FiBiNET", "FieldEmbedding", "MultiValued", "Numeric", "TwoTower"]
