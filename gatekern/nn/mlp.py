"""The stacks of dense layers in every model: `MLP`, its BatchNorm, and how a stack is built."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined, unused-ignore]

from ..distributed import tensors
from ..ops.batch_norm import batch_norm
from ..ops.blas import SAMPLES_PER_PRODUCT
from ..ops.common import compute_type
from ..runtime import checks, tracing
from ..runtime.checks import Factory
from ..runtime.selection import forced_backend
from ..runtime.tracing import leaf
from ._edits import is_plain
from .linear import flat, fuses, through


def leaves_rectified(module: Any, rectified: bool) -> bool:
    """Whether the module's result comes straight from a ReLU, given whether its input does."""
    if is_plain(module, nn.Sequential, MLP):
        for inner in module:
            rectified = leaves_rectified(inner, rectified)
        return rectified
    return is_plain(module, nn.ReLU) or (rectified and is_plain(module, nn.Dropout, nn.Identity))


def is_beside_relu(modules: Sequence[Any], i: int, rectified: bool) -> bool:
    """Whether module i meets a ReLU's zeros: in its input if that is `rectified`, or in its
    gradient if a ReLU follows it, with at most one module between, such as a BatchNorm."""
    return rectified or any(leaves_rectified(m, False) for m in modules[i + 1 : i + 3])


def run_layers(modules: Sequence[Any], x: Any, rectified: bool = False) -> Tensor:
    """Applies the modules in turn to a tensor or an `Embedded`.

    A Linear with a ReLU on either side becomes a `dense_layer`, which also does a ReLU that follows
    it directly. Any other Linear meets no zeros, and is left to PyTorch.
    """
    done = False  # whether the Linear before this module has done its work
    for i, module in enumerate(modules):
        if done:
            done = False
        elif fuses(module, flat(x)) and is_beside_relu(modules, i, rectified):
            done = i + 1 < len(modules) and is_plain(modules[i + 1], nn.ReLU)
            x, rectified = through(module, x, done, rectified), done
        else:
            x, rectified = module(flat(x)), leaves_rectified(module, rectified)
    return x


class MLP(nn.Sequential):
    """An `nn.Sequential` that is faster on a CPU, because it skips the zeros that a ReLU makes.

    Each `nn.Linear` next to an `nn.ReLU` runs as a `gatekern.dense_layer`. The results are those of
    `nn.Sequential`, up to rounding, and the `state_dict` has the same keys. To convert a stack that
    you have, write `MLP(*stack)`, which shares its modules.

    Every other module is called as usual. So is a Linear that has a hook or is of a subclass, and
    any Linear that would gain nothing: on a GPU, in an exported graph, or with under 256 rows, 96
    inputs, 96 outputs or 10^8 multiply-adds. A Linear with one output, which PyTorch would run on
    one thread, needs only 2^18 multiply-adds, except under `torch.compile`.

    Args:
        *args: The modules, in order, or one `OrderedDict` of them.

    Example:
        >>> from torch import nn
        >>> stack = nn.Sequential(nn.Linear(624, 400), nn.ReLU(), nn.Linear(400, 1))
        >>> mlp, x = gatekern.nn.MLP(*stack), torch.randn(512, 624)
        >>> torch.allclose(mlp(x), stack(x), atol=1e-5)
        True
    """

    def forward(self, input: Tensor) -> Tensor:
        """Applies the modules in turn.

        Args:
            input: What the first module takes, such as `[B, ..., in_features]` for a Linear.

        Returns:
            The last module's output, such as `[B, ..., out_features]` for a Linear.
        """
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
    """BatchNorm of `[B, H]` that also trains on a batch of one row or none.

    Such a batch has no variance, so it is normalised by the running statistics, which stay as they
    are. A rare scenario of MultiFS often has one. On a CPU, its sums over a batch of any size do
    not drift, as those of `nn.BatchNorm1d` do.
    """

    joins_ranks = False  # whether the batch is that of all processes together

    def forward(self, input: Tensor) -> Tensor:
        return _normalise(self, input)

    def among(self, x: Tensor, counted: Tensor) -> Tensor:
        """As `forward`, where only the rows that `counted [B, 1]` marks are in the batch."""
        return _normalise_any_rows(self, x, counted)


def _drifts(x: Tensor) -> bool:
    """Whether to replace PyTorch's CPU BatchNorm, whose long float32 sums drift, by ours.

    An export or a trace keeps PyTorch's op.
    """
    on_cpu = x.is_cpu and forced_backend() not in ("triton", "cuda")
    return on_cpu and x.dim() == 2 and tracing.mode() in ("eager", "compile")


def _track(norm: Any, mean: Tensor, unbiased: Tensor, counts: Tensor | bool) -> None:
    """Moves the running statistics towards a batch's, as `nn.BatchNorm1d` does."""
    if not norm.track_running_stats:
        return
    with torch.no_grad():
        steps = norm.num_batches_tracked.add_(counts)
        rate = 1 / steps.clamp(min=1) if norm.momentum is None else norm.momentum
        norm.running_mean.add_(rate * (mean - norm.running_mean))
        norm.running_var.add_(rate * (unbiased - norm.running_var))


@leaf
def _normalise(norm: Any, x: Tensor) -> Tensor:
    if norm.joins_ranks:
        return _normalise_any_rows(norm, x)
    enough = x.shape[0] > 1
    if tracing.mode() in tracing.SYMBOLIC and not tracing.is_certain(enough):
        return _normalise_any_rows(norm, x)
    if enough and _drifts(x):
        if norm.training:
            out, (mean, variance) = batch_norm(x, norm.weight, norm.bias, norm.eps)
            _track(norm, mean, variance * (x.shape[0] / (x.shape[0] - 1)), True)
            return out
        learns = torch.is_grad_enabled() and tracing.mode() == "eager"
        if learns and x.shape[0] > SAMPLES_PER_PRODUCT:
            return _normalise_any_rows(norm, x)  # the gradients of weight and bias are sums too
    if enough or not norm.training:
        return nn.BatchNorm1d.forward(norm, x)
    # They are copied because backward reads them, and another batch may update them before that.
    mean, variance = norm.running_mean.clone(), norm.running_var.clone()
    return F.batch_norm(x, mean, variance, norm.weight, norm.bias, eps=norm.eps)


def _normalise_any_rows(norm: Any, x: Tensor, counted: Tensor | None = None) -> Tensor:
    """BatchNorm with no branch on the number of rows, which a graph or a GPU cannot tell us."""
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
        _track(norm, mean, unbiased, enough)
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
        """The activation, after BatchNorm if there is one. They count as one module, so that the
        Linears have the same keys under any options."""
        prelu = self.activation == "prelu"
        activation = nn.PReLU(width, **factory) if prelu else WITHOUT_WEIGHTS[self.activation]()
        if not self.batch_norm:
            return activation
        return nn.Sequential(OrderedDict(norm=BatchNorm(width, **factory), activation=activation))

    def after_linear(self, width: int, factory: Factory) -> list[nn.Module]:
        """A hidden layer without its Linear, for a caller that computes the product itself."""
        return [self.nonlinearity(width, factory), nn.Dropout(self.dropout)]

    def layers(self, widths: Sequence[int], factory: Factory) -> MLP:
        """One hidden layer from each of `widths` to the next."""
        stack = MLP()
        for a, b in pairwise(widths):
            stack.extend([nn.Linear(a, b, **factory), *self.after_linear(b, factory)])
        return stack
