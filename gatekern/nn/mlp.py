"""A stack of stock layers whose products go through `dense_layer`.

The dense stacks of every layer and model.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined, unused-ignore]

from ..distributed import tensors
from ..ops import blas, dense_layer
from ..ops.common import autocast_type, compute_type
from ..ops.dense_layer import routes
from ..runtime import checks, tracing
from ..runtime.checks import Factory
from ..runtime.tracing import leaf
from ._edits import is_plain


def may_skip(rows: int, weight: Tensor, dtype: torch.dtype) -> bool:
    """For a product with rows of this dtype. Only a CPU's float32 products can leave anything out,
    and only large ones gain by it."""
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        # A branch on the number of rows would recompile.
        small = statically_known_true(rows * weight.numel() < routes.SMALLEST)
        if small or weight.numel() < routes.SMALLEST >> 13 or tracing.mode() == "export":
            return False
    elif tracing.mode() != "eager" or not routes.is_large(rows, weight):
        return False
    cast = autocast_type(weight)
    if not weight.is_cpu or dtype == torch.float64 or not (cast or dtype == weight.dtype):
        return False
    return not blas.multiplies_in(cast or dtype)


def worth_fusing(x: Tensor, weight: Tensor) -> bool:
    """What a Linear would refuse is left for it to."""
    if not (isinstance(x, Tensor) and x.is_cpu and x.layout == torch.strided) or x.is_nested:
        return False
    if min(weight.shape) < routes.NARROWEST or x.dim() < 2 or x.shape[-1] != weight.shape[1]:
        return False
    return x.is_floating_point() and may_skip(x.numel() // weight.shape[1], weight, x.dtype)


def fuses(linear: Any, x: Tensor) -> bool:
    if type(linear) is not nn.Linear or not isinstance(x, Tensor) or tracing.mode() == "jit":
        return False
    return worth_fusing(x, linear.weight) and is_plain(linear, nn.Linear)


def fused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str = "identity",
    rectified: bool = False,
    gate: tuple[Tensor | None, Tensor | None, float] = (None, None, 2.0),
) -> Tensor:
    """`rectified` says that x is a ReLU's result, of whose gradient nothing else takes notice."""
    call = dense_layer.DenseLayer(
        x=x.flatten(0, -2),
        weight=weight,
        bias=bias,
        z=gate[0],
        group=gate[1],
        scale=float(gate[2]),
        activation=activation,
        rectified=rectified,
    )
    return (
        dense_layer.run(call) if x.dim() == 2 else dense_layer.run(call).unflatten(0, x.shape[:-1])
    )


def through(linear: Any, x: Tensor, relu: bool = False, rectified: bool = False) -> Tensor:
    """`linear(x)` for any module, and then a ReLU if asked."""
    if fuses(linear, x):
        return fused(x, linear.weight, linear.bias, "relu" if relu else "identity", rectified)
    return torch.relu(linear(x)) if relu else linear(x)


def leaves_rectified(module: Any, rectified: bool) -> bool:
    """Whether the module's result is a ReLU's, given whether its input is."""
    if is_plain(module, nn.Sequential, MLP):
        for inner in module:
            rectified = leaves_rectified(inner, rectified)
        return rectified
    return is_plain(module, nn.ReLU) or (rectified and is_plain(module, nn.Dropout, nn.Identity))


def run_layers(modules: Sequence[Any], x: Tensor, rectified: bool = False) -> Tensor:
    """A layer with no ReLU on either side has no zeros, and is left to PyTorch."""
    absorbed = False
    for i, module in enumerate(modules):
        following = modules[i + 1 : i + 3]
        if absorbed:
            absorbed = False
        elif fuses(module, x) and (rectified or any(leaves_rectified(m, False) for m in following)):
            rectified, before = bool(following) and is_plain(following[0], nn.ReLU), rectified
            x, absorbed = through(module, x, rectified, before), rectified
        else:
            x, rectified = module(x), leaves_rectified(module, rectified)
    return x


class MLP(nn.Sequential):
    """An `nn.Sequential` that runs each `nn.Linear` next to a ReLU as a `dense_layer`.

    It takes any modules, and has the keys that `nn.Sequential` would. A module with a hook, or any
    but the stock one, is called as usual. So is every module where nothing could be skipped: on a
    GPU, or in a small batch.

    Example:
        >>> from torch import nn
        >>> mlp = gatekern.nn.MLP(nn.Linear(100, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
        >>> mlp(torch.randn(32, 100)).shape
        torch.Size([32, 1])
    """

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return run_layers(list(self), input)
        for module in self:
            input = module(input)
        return input


WITHOUT_WEIGHTS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
ACTIVATIONS = *WITHOUT_WEIGHTS, "prelu"


class BatchNorm(nn.BatchNorm1d):
    """For `[B, H]`. With under two rows it uses its running statistics, and leaves them alone."""

    joins_ranks = False  # whether the batch is that of all processes together

    def forward(self, input: Tensor) -> Tensor:
        return _normalise(self, input)

    def among(self, x: Tensor, counted: Tensor) -> Tensor:
        return _normalise_any_rows(self, x, counted)


@leaf
def _normalise(norm: Any, x: Tensor) -> Tensor:
    if norm.joins_ranks:
        return _normalise_any_rows(norm, x)
    enough = x.shape[0] > 1
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        if not statically_known_true(enough):
            return _normalise_any_rows(norm, x)
    if enough or not norm.training:
        return nn.BatchNorm1d.forward(norm, x)
    # Backward reads these, and another batch may have updated them by then.
    mean, variance = norm.running_mean.clone(), norm.running_var.clone()
    return F.batch_norm(x, mean, variance, norm.weight, norm.bias, eps=norm.eps)


def _normalise_any_rows(norm: Any, x: Tensor, counted: Tensor | None = None) -> Tensor:
    """The same with no branch on the number of rows, which under MultiFS depends on the data.

    Only the rows that `counted [B, 1]` marks are part of the batch.
    """
    wide = x.to(compute_type(x))
    mean, variance = norm.running_mean.to(wide.dtype), norm.running_var.to(wide.dtype)

    def total(t: Tensor) -> Tensor:
        t = (t if counted is None else torch.where(counted, t, 0)).sum(0)
        return tensors.summed(t) if norm.joins_ranks else t

    if counted is not None:
        wide = torch.where(counted, wide, 0)
    if norm.training:
        count = total(wide.new_ones(x.shape[0], 1)).squeeze(0)
        enough, count = count > 1, count.clamp(min=2)
        own_mean = total(wide) / count
        squares = total((wide - own_mean).square())
        mean = torch.where(enough, own_mean, mean)
        unbiased = torch.where(enough, squares / (count - 1), variance)
        variance = torch.where(enough, squares / count, variance)
        with torch.no_grad():
            steps = norm.num_batches_tracked.add_(enough)
            rate = 1 / steps.clamp(min=1) if norm.momentum is None else norm.momentum
            norm.running_mean.add_(rate * (mean - norm.running_mean))
            norm.running_var.add_(rate * (unbiased - norm.running_var))
    centred = wide - mean if counted is None else torch.where(counted, wide - mean, 0)
    return (centred * (variance + norm.eps).rsqrt() * norm.weight + norm.bias).to(x.dtype)


@dataclass(frozen=True)
class Stack:
    """Builds hidden layers. Each is three modules: a Linear, `nonlinearity` and dropout."""

    activation: str = "relu"
    batch_norm: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        checks.option("activation", self.activation, ACTIVATIONS)

    def nonlinearity(self, width: int, factory: Factory) -> nn.Module:
        """One module with or without BatchNorm, so that no option renames a Linear's keys."""
        prelu = self.activation == "prelu"
        activation = nn.PReLU(width, **factory) if prelu else WITHOUT_WEIGHTS[self.activation]()
        if not self.batch_norm:
            return activation
        return nn.Sequential(OrderedDict(norm=BatchNorm(width, **factory), activation=activation))

    def after_linear(self, width: int, factory: Factory) -> list[nn.Module]:
        """For a first layer whose product the caller computes."""
        return [self.nonlinearity(width, factory), nn.Dropout(self.dropout)]

    def layers(self, widths: Sequence[int], factory: Factory) -> MLP:
        """From each width to the next."""
        stack = MLP()
        for a, b in pairwise(widths):
            stack.extend([nn.Linear(a, b, **factory), *self.after_linear(b, factory)])
        return stack
