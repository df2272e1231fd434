"""Fused PyTorch kernels for the gates in recommender models: FiBiNET, POSO and MultiFS."""

from . import nn
from ._version import __version__
from .backends.forcing import use_backend
from .ops.gate_multiply import gate_multiply
from .ops.masked_embedding import masked_embedding
from .ops.squeeze_excite import squeeze_excite

__all__ = [
    "__version__",
    "gate_multiply",
    "masked_embedding",
    "nn",
    "squeeze_excite",
    "use_backend",
]
