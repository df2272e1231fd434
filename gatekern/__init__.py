"""Fused PyTorch kernels for the gates in recommender models: FiBiNET, POSO and MultiFS."""

from . import models, nn
from ._shift import activation_shift
from ._version import __version__
from .backends.forcing import use_backend
from .ops.bilinear_interaction import bilinear_interaction
from .ops.bilinear_linear import bilinear_linear
from .ops.gate_multiply import gate_multiply
from .ops.gated_mixture import gated_mixture
from .ops.masked_embedding import masked_embedding
from .ops.squeeze_excite import squeeze_excite

__all__ = [
    "__version__",
    "activation_shift",
    "bilinear_interaction",
    "bilinear_linear",
    "gate_multiply",
    "gated_mixture",
    "masked_embedding",
    "models",
    "nn",
    "squeeze_excite",
    "use_backend",
]
