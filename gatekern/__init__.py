"""Fused PyTorch kernels for the gates in recommender models: FiBiNET, POSO and MultiFS.

The ops are differentiable functions to call in your own model:

- FiBiNET: `squeeze_excite`, `squeeze_excite_plus`, `bilinear_interaction`, `bilinear_linear` and
  `bilinear_dot` reweight a sample's field embeddings and cross them in pairs.
- POSO: `gate_multiply`, `dense_layer` and `gated_mixture` scale hidden units by a sigmoid gate.
- MultiFS: `masked_embedding`, `mask_rows` and `gate_penalties` learn which ids each scenario needs.

`gatekern.nn` has layers that hold the ops' parameters, `gatekern.models` has whole models, and
`gatekern.optim` has optimizers for large tables. `patch` speeds up a model that you already have.

The docstrings name sizes by letter: B samples, F fields, P = F * (F - 1) / 2 pairs of fields,
embedding width D, hidden width H, E experts, T tasks, V table rows and K scenarios.

An op's floating inputs may be float32, float16 or bfloat16, and may differ. It sums in at least
float32, and its result has the dtype of its first floating input, unless its docstring says
otherwise. float64 works too, in plain PyTorch. A wrong type or dtype raises TypeError, and a wrong
shape, device or option raises ValueError. An index out of range raises IndexError on a CPU, and is
a device assertion on a GPU.

Example:
    >>> import torch, gatekern
    >>> fields = torch.randn(32, 39, 16)  # 32 samples, with 39 embeddings each
    >>> gatekern.nn.SENet(num_fields=39)(fields).shape
    torch.Size([32, 39, 16])
"""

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
