"""Fused PyTorch kernels for the gates in recommender models: FiBiNET, POSO and MultiFS."""

from . import models, nn, optim
from ._version import __version__
from .integrations._converting import convert
from .integrations._patching import PatchReport, patch, unpatch
from .models.diagnosis import activation_shift
from .ops.bilinear_dot import bilinear_dot
from .ops.bilinear_interaction import bilinear_interaction
from .ops.bilinear_linear import bilinear_linear
from .ops.dense_layer import dense_layer
from .ops.gate_multiply import gate_multiply
from .ops.gate_penalties import gate_penalties
from .ops.gated_mixture import gated_mixture
from .ops.masked_embedding import mask_rows, masked_embedding
from .ops.squeeze_excite import squeeze_excite
from .ops.squeeze_excite_plus import squeeze_excite_plus
from .runtime.selection import use_backend

__all__ = [
    "PatchReport",
    "__version__",
    "activation_shift",
    "bilinear_dot",
    "bilinear_interaction",
    "bilinear_linear",
    "convert",
    "dense_layer",
    "gate_multiply",
    "gate_penalties",
    "gated_mixture",
    "mask_rows",
    "masked_embedding",
    "models",
    "nn",
    "optim",
    "patch",
    "squeeze_excite",
    "squeeze_excite_plus",
    "unpatch",
    "use_backend",
]
