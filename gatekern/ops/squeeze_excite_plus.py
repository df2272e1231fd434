"""FiBiNET++'s SENet: one gate per element, a skip connection and a LayerNorm.

A CPU fuses all of it in one kernel while the weights fit in its cache. Otherwise, and on a GPU, it
runs in steps: BLAS does the matrix products, between three smaller kernels.
"""

import operator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.layout import cast, reshaped
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, Pass, Record, kernel
from . import sums
from .blas import multiply, sum_over_batch
from .common import compute_type, without_autocast
from .sums import AddUp


class SqueezeExcitePlus(NamedTuple):
    x: Tensor
    w1: Tensor
    w2: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    groups: int
    eps: float


@kernel("cpu", "gpu")
class SqueezeExcitePlusParts(NamedTuple):
    call: SqueezeExcitePlus
    z: Tensor


@kernel("cpu", "gpu")
class SqueezeExcitePlusNorm(NamedTuple):
    call: SqueezeExcitePlus
    gates: Tensor
    out: Tensor


@kernel("cpu", "gpu")
class SqueezeExcitePlusNormBackward(NamedTuple):
    """It runs twice: for `dgates` and the sums, and once the products have given `dz`, for `dx`.

    On a GPU each block leaves a float32 row of partial sums. A CPU writes the totals.
    """

    call: SqueezeExcitePlus
    grad: Tensor
    gates: Tensor
    blocks: int
    dgates: Tensor | None = None
    weight_sums: Tensor | None = None
    bias_sums: Tensor | None = None
    dz: Tensor | None = None
    dx: Tensor | None = None


def squeezed(x: Tensor, groups: int) -> Tensor:
    """Every part's mean, then every part's maximum."""
    parts = x.unflatten(2, (groups, x.shape[2] // groups))
    return torch.cat([parts.mean(3).flatten(1), parts.amax(3).flatten(1)], 1)


def _layer_norm(
    y: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Tensor | float
) -> Tensor:
    width = y.shape[2]
    # torch.compile cannot take jvp through layer_norm, and would spell it out itself.
    if width > 2 and not (isinstance(eps, Tensor) or tracing.mode() in tracing.COMPILED):
        return F.layer_norm(y, (int(width),), weight, bias, eps)
    # The norm of one or two values is constant but for eps, so its gradient is a difference of
    # nearly equal terms. Two values need float64 for that.
    wide = y.double() if width == 2 else y
    centred = wide - wide.mean(2, keepdim=True)
    out = (centred * torch.rsqrt(centred.square().mean(2, keepdim=True) + eps)).to(y.dtype)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


MOST_FUSED_WEIGHTS = 1 << 18  # elements


def _is_fused(backend: Backend, c: SqueezeExcitePlus) -> bool:
    """Whether one CPU kernel does the whole pass.

    The fused kernels copy the weights first, so a batch under 16 has a lower limit on them.
    """
    most = MOST_FUSED_WEIGHTS // (1 if c.x.shape[0] >= 16 else 4)
    small = c.w1.numel() + c.w2.numel() <= most and c.w2.shape[0] <= 4096
    return small and not backend.on_gpu


def _state_shape(c: SqueezeExcitePlus) -> tuple[int, int]:
    return c.x.shape[0], c.w2.shape[0] + c.w1.shape[1] + c.w1.shape[0]


def _product_type(backend: Backend, c: SqueezeExcitePlus) -> torch.dtype:
    """The dtype of the steps' products: bfloat16 on a GPU if every input has it, else float32.

    float16 might not hold the gates, and a norm over fewer than 8 values magnifies their rounding.
    """
    tensors = c.x, c.w1, c.w2, c.norm_weight, c.norm_bias
    all_narrow = all(t is None or t.dtype == torch.bfloat16 for t in tensors)
    narrow = backend.on_gpu and all_narrow and c.x.shape[2] >= 8
    return torch.bfloat16 if narrow else torch.float32


def _layers(backend: Backend, c: SqueezeExcitePlus, state: Tensor) -> list[Tensor]:
    """Splits the state into the gates, z and the hidden layer, in the products' dtype."""
    batch, widths = len(state), (c.w2.shape[0], c.w1.shape[1], c.w1.shape[0])
    sizes, flat = [batch * n for n in widths], reshaped(backend, state, (state.numel(),))
    parts = flat.view(_product_type(backend, c))[: sum(sizes)].split(sizes)
    return [part.view(batch, -1) for part in parts]


def _through_relu(grad: Tensor, hidden: Tensor) -> None:
    torch.ops.aten.threshold_backward.grad_input(grad, hidden, 0, grad_input=grad)


def _forward_in_steps(backend: Backend, p: Pass[SqueezeExcitePlus]) -> None:
    c = p.call
    state = backend.empty(c.x, _state_shape(c), torch.float32) if p.state is None else p.state
    gates, z, hidden = _layers(backend, c, state)
    # This product is always in float32: rounded means would flip ReLUs, and so whole gradients.
    narrow = gates.dtype != torch.float32
    exact, logits = (backend.empty(t, dtype=torch.float32) if narrow else t for t in (z, hidden))
    backend.launch(SqueezeExcitePlusParts(call=c, z=exact))
    multiply(backend, logits, exact, cast(backend, c.w1, torch.float32).t())
    backend.call(Tensor.relu_, logits)
    if narrow:
        backend.call(Tensor.copy_, hidden, logits)
    if narrow and p.state is not None:
        backend.call(Tensor.copy_, z, exact)
    multiply(backend, gates, hidden, cast(backend, c.w2, gates.dtype).t())
    backend.launch(SqueezeExcitePlusNorm(call=c, gates=gates, out=p.out))


def _backward_in_steps(backend: Backend, p: Pass[SqueezeExcitePlus]) -> None:
    c = p.call
    gates, z, hidden = _layers(backend, c, p.state)
    blocks = sums.count_blocks(c.x.numel(), 2048, 2 * c.x.shape[2])
    norm = SqueezeExcitePlusNormBackward(call=c, grad=p.grad, gates=gates, blocks=blocks)
    needs_hidden = p.dx is not None or p.dw1 is not None
    dgates = backend.empty(gates) if needs_hidden or p.dw2 is not None else None
    totals, partials = [p.dnorm_weight, p.dnorm_bias], None
    if backend.on_gpu and any(widths := [0 if t is None else len(t) for t in totals]):
        partials, totals = sums.side_by_side(backend, c.x, blocks, widths)
    backend.launch(norm._replace(dgates=dgates, weight_sums=totals[0], bias_sums=totals[1]))
    if partials is not None:
        backend.launch(AddUp(partials=partials, first=p.dnorm_weight, second=p.dnorm_bias))
    if dgates is None:
        return
    if p.dw2 is not None:
        sum_over_batch(backend, p.dw2, dgates, hidden)
    if not needs_hidden:
        return
    dhidden = multiply(backend, backend.empty(hidden), dgates, cast(backend, c.w2, z.dtype))
    backend.call(_through_relu, dhidden, hidden)
    if p.dw1 is not None:
        sum_over_batch(backend, p.dw1, dhidden, z)
    if p.dx is not None:
        dz = multiply(backend, backend.empty(z), dhidden, cast(backend, c.w1, z.dtype))
        backend.launch(norm._replace(dz=dz, dx=p.dx))


def check_groups(groups: int, width: int) -> None:
    if groups < 1 or width % groups:
        raise ValueError(f"groups must be a positive divisor of D = {width}; got {groups}")


class _Op(Op[SqueezeExcitePlus]):
    # The state is float32 [B, FD + 2gF + R]: the gates, z and the hidden layer. The fused kernels
    # and the steps each lay it out in their own way.
    outputs = "out", "state"
    forward_kernels = backward_kernels = ("cpu",)

    def check(self, c: SqueezeExcitePlus) -> None:
        x, w1 = c.x, c.w1
        checks.fields("x", x)
        checks.tensor("w1", w1, checks.FLOATS, x)
        checks.tensor("w2", c.w2, checks.FLOATS, x)
        _, fields, width = x.shape
        check_groups(c.groups, width)
        squeezed = 2 * c.groups * fields
        if w1.dim() != 2 or w1.shape[0] == 0 or w1.shape[1] != squeezed:
            expected = f"[R, 2*groups*F] with R at least 1 and 2*groups*F = {squeezed}"
            raise checks.wrong_shape("w1", w1, expected)
        checks.shape("w2", c.w2, "[F*D, R]", fields * width, w1.shape[0])
        for name, t in (("norm_weight", c.norm_weight), ("norm_bias", c.norm_bias)):
            if t is not None:
                checks.tensor(name, t, checks.FLOATS, x)
                checks.shape(name, t, "[D]", width)

    def past_gpu_limits(self, c: SqueezeExcitePlus) -> str | None:
        return "the GPU kernels take D up to 512" if c.x.shape[2] > 512 else None

    def formula(self, c: SqueezeExcitePlus) -> tuple[Tensor]:
        dtype = compute_type(c.x, c.w1, c.w2, c.norm_weight, c.norm_bias)
        weight, bias = (t if t is None else t.to(dtype) for t in (c.norm_weight, c.norm_bias))
        with without_autocast(c.x):
            x = c.x.to(dtype)
            hidden = torch.relu(F.linear(squeezed(x, c.groups), c.w1.to(dtype)))
            a = F.linear(hidden, c.w2.to(dtype)).unflatten(1, x.shape[1:])
            return (_layer_norm(x * a + x, weight, bias, c.eps).to(c.x.dtype),)

    def allocate(self, c: SqueezeExcitePlus, empty: Allocator, training: bool) -> Record:
        state = empty(c.x, _state_shape(c), torch.float32) if training else None
        return self.Forward(call=c, out=empty(c.x), state=state)

    def forward(self, backend: Backend, p: Pass[SqueezeExcitePlus]) -> None:
        if _is_fused(backend, p.call):
            return backend.launch(p)
        _forward_in_steps(backend, p)

    def backward(self, backend: Backend, p: Pass[SqueezeExcitePlus]) -> None:
        if _is_fused(backend, p.call):
            return backend.launch(p._replace(state=reshaped(backend, p.state, (p.state.numel(),))))
        _backward_in_steps(backend, p)


op = _Op("squeeze_excite_plus", SqueezeExcitePlus)


@tracing.leaf
def squeeze_excite_plus(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    groups: int = 2,
    eps: float = 1e-6,
) -> Tensor:
    """Gates each element of each embedding, adds the embedding back, and normalises the sum.

    This is FiBiNET++'s SENet. Each embedding is cut into `groups` equal parts. The vector z holds
    every part's mean, field by field, and then every part's maximum:

        a = w2 @ relu(w1 @ z)               # [B, F * D], read as [B, F, D]
        result = layer_norm(x * a + x)      # over D

    Values that tie for a maximum share its gradient, as in `torch.amax`. `gatekern.nn.SENetPlus` is
    the layer that holds the weights.

    Args:
        x: The field embeddings, `[B, F, D]`.
        w1: The first layer's weight, `[R, 2 * groups * F]` as in `nn.Linear`, for any width R.
        w2: The second layer's weight, `[F * D, R]`.
        norm_weight: The LayerNorm's weight, `[D]`, or None.
        norm_bias: The LayerNorm's bias, `[D]`, or None.
        groups: The number of parts in each embedding. It must divide D.
        eps: What the LayerNorm adds to the variance.

    Returns:
        The reweighted embeddings, `[B, F, D]`.

    Raises:
        ValueError: If the weights' shapes do not fit x, `groups` does not divide D, or `eps` is
            negative.

    Example:
        >>> x = torch.randn(32, 39, 16)
        >>> w1, w2 = torch.randn(52, 2 * 2 * 39), torch.randn(39 * 16, 52)
        >>> gatekern.squeeze_excite_plus(x, w1, w2, groups=2).shape
        torch.Size([32, 39, 16])
    """
    if not isinstance(groups, int):
        if not hasattr(groups, "__index__"):
            raise TypeError(f"groups must be an integer; got {groups!r}")
        groups = operator.index(groups)
    eps = checks.number("eps", eps)
    if isinstance(eps, float) and not eps >= 0:
        raise ValueError(f"eps must be 0 or more; got {eps}")
    call = SqueezeExcitePlus(
        x=x, w1=w1, w2=w2, norm_weight=norm_weight, norm_bias=norm_bias, groups=groups, eps=eps
    )
    return op.run(call)[0]
