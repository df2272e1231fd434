"""SENet on a CPU by library products, for weights that outweigh the fields."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.common import without_autocast

if TYPE_CHECKING:
    from .squeeze_excite import SqueezeExcite, SqueezeExciteBackward, SqueezeExciteForward


def is_faster(c: "SqueezeExcite") -> bool:
    """The kernel lays the weights out on each call, and each thread sums their gradients apart.
    That takes enough elements of x to repay. The constants are fitted to measurements."""
    batch, _, width = c.x.shape
    return c.w1.numel() >= 1 << 13 and len(c.w1) * (batch + 64) > 16 * batch * width


def _linear(v: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(v, weight.float(), None if bias is None else bias.float())


def _gates(logits: Tensor, activation: str) -> Tensor:
    return logits if activation == "identity" else getattr(torch, activation)(logits)


def forward(p: "SqueezeExciteForward") -> None:
    c, x = p.call, p.call.x.float()
    z = x.amax(2) if c.squeeze == "max" else getattr(x, c.squeeze)(2)
    with without_autocast(x):
        hidden = _linear(z, c.w1, c.b1).relu_()
        logits = _linear(hidden, c.w2, c.b2)
    gates = _gates(logits, c.activation)
    torch.mul(x, gates.unsqueeze(2), out=p.out)
    if p.gates is not None:
        p.gates.copy_(gates)
    if p.state is not None:
        torch.cat([hidden, logits, z], 1, out=p.state)


def _write_gradients(dweight: Tensor | None, dbias: Tensor | None, grad: Tensor, v: Tensor) -> None:
    if dweight is not None and dweight.dtype == torch.float32:
        torch.mm(grad.t(), v, out=dweight)
    elif dweight is not None:
        dweight.copy_(grad.t() @ v)
    if dbias is not None:
        dbias.copy_(grad.sum(0))


def backward(p: "SqueezeExciteBackward") -> None:
    c, x, grad = p.call, p.call.x.float(), p.grad.float()
    _, fields, width = x.shape
    hidden, logits, z = p.state.split_with_sizes([len(c.w1), fields, fields], 1)
    gates = _gates(logits, c.activation)
    dx = torch.mul(grad, x, out=p.dx if p.dx is not None and p.dx.dtype == x.dtype else None)
    dlogits = dx.sum(2)
    if c.activation == "relu":
        dlogits = torch.ops.aten.threshold_backward(dlogits, logits, 0)
    elif c.activation == "sigmoid":
        dlogits.mul_(gates).mul_(logits.neg().sigmoid_())
    with without_autocast(x):
        dhidden = torch.ops.aten.threshold_backward(dlogits @ c.w2.float(), hidden, 0)
        _write_gradients(p.dw2, p.db2, dlogits, hidden)
        _write_gradients(p.dw1, p.db1, dhidden, z)
        if p.dx is None:
            return
        dz = (dhidden @ c.w1.float()).unsqueeze(2)
    if c.squeeze == "max":
        torch.eq(x, z.unsqueeze(2), out=dx)
        dz = dx.mul_(dz.div_(dx.sum(2, keepdim=True)))
    elif c.squeeze == "mean":
        dz.div_(width)
    torch.addcmul(dz, grad, gates.unsqueeze(2), out=p.dx)
