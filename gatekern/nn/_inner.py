"""When a fused op may read an inner layer's weights in place of calling it."""

import torch
from torch import Tensor, nn

from .. import _private


def is_plain(module: nn.Module, *kinds: type) -> bool:
    """Whether a call would run the forward of one of `kinds`, and nothing else."""
    return (
        type(module) in kinds
        and "forward" not in module.__dict__
        and not (_private.has_hooks(module) or _private.has_global_hooks())
    )


def has_plain_weight(linear: nn.Module) -> bool:
    """A subclass, such as a quantised weight, may serve only F.linear. Export's are fake."""
    return type(linear.weight) in (nn.Parameter, Tensor) or torch.compiler.is_compiling()


def is_plain_linear(module: nn.Module) -> bool:
    return is_plain(module, nn.Linear) and has_plain_weight(module)


def in_features(linear: nn.Module, t: Tensor) -> int:
    """The width that `linear` takes. A wrapper need not say, and then t's last will do."""
    return getattr(linear, "in_features", None) or (t.shape[-1] if t.dim() else 0)


def as_input_of(linear: nn.Module, t: Tensor) -> Tensor:
    """A fused op takes another dtype than the weights'. Quantised layers take float32."""
    dtypes = [p.dtype for p in linear.parameters() if p.is_floating_point()]
    return t.to(dtypes[0] if dtypes else torch.float32)
