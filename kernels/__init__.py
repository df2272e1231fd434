"""Triton kernels and their launchers, installed as gatekern.kernels. Internal.

A launcher takes the same arguments as the CUDA kernel of its name. In every tensor, each t[i] is
contiguous. Nothing is specialised on the batch size and nothing is autotuned, so a new batch size
compiles nothing.
"""

from .bilinear_interaction import bilinear_interaction_backward, bilinear_interaction_forward
from .gate_multiply import (
    gate_multiply_backward,
    gate_multiply_backward_by_group,
    gate_multiply_forward,
)
from .gate_penalties import gate_penalties_backward, gate_penalties_forward
from .gated_mixture import gated_mixture_backward, gated_mixture_forward
from .masked_embedding import masked_embedding_backward, masked_embedding_forward
from .squeeze_excite import squeeze_excite_backward, squeeze_excite_forward
from .sum_rows import sum_rows

__all__ = [
    "bilinear_interaction_backward",
    "bilinear_interaction_forward",
    "gate_multiply_backward",
    "gate_multiply_backward_by_group",
    "gate_multiply_forward",
    "gate_penalties_backward",
    "gate_penalties_forward",
    "gated_mixture_backward",
    "gated_mixture_forward",
    "masked_embedding_backward",
    "masked_embedding_forward",
    "squeeze_excite_backward",
    "squeeze_excite_forward",
    "sum_rows",
]
