"""out_t = sum over e of gate_e * softmax(task_logits_t)_e * experts_e, one sample per program."""

from typing import Any

import triton
import triton.language as tl

from ..ops.gated_mixture import GatedMixture
from ..runtime.records import Pass
from .common import Launch, Launches, block, load, row_stride, sigmoid

_STRIDES = ["z_stride", "logits_stride"]


@triton.jit
def _rows(
    matrix: tl.tensor, i: tl.tensor, ROWS: tl.constexpr, h: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    return load(matrix + i.to(tl.int64)[:, None] * H + h, (i < ROWS)[:, None] & (h < H))


@triton.jit
def _mixing(
    z: tl.tensor,
    z_stride: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    scale: tl.tensor,
    T: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sample, its tasks and experts, the scaled gates and their slopes, and the softmax."""
    b, t, e = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_E)
    gate, slope = sigmoid(load(z + b * z_stride + e, e < E))
    real = (t < T)[:, None] & (e < E)
    if logits is None:
        softmax = tl.full((BLOCK_T, BLOCK_E), 1.0, tl.float32)
    else:
        values = tl.where(
            e < E, load(logits + b * logits_stride + t[:, None] * E + e, real), float("-inf")
        )
        powers = tl.exp(values - tl.max(values, 1)[:, None])
        softmax = powers / tl.sum(powers, 1)[:, None]
    return b, t, e, scale * gate, scale * slope, tl.where(real, softmax, 0.0)


@triton.jit(do_not_specialize=_STRIDES)
def gated_mixture_forward_kernel(
    out: tl.tensor,
    experts: tl.tensor,
    experts_stride: tl.tensor,
    z: tl.tensor,
    z_stride: tl.int64,
    logits: tl.tensor,
    logits_stride: tl.int64,
    scale: tl.tensor,
    H: tl.constexpr,
    T: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    b, t, e, gate, _, softmax = _mixing(
        z, z_stride, logits, logits_stride, scale, T, E, BLOCK_T, BLOCK_E
    )
    weights = (gate * softmax)[:, :, None]
    for first in range(0, H, BLOCK_H):
        h = first + tl.arange(0, BLOCK_H)
        x = _rows(experts + b * experts_stride, e, E, h, H)
        tl.store(
            out + (b * T + t[:, None]) * H + h,
            # With the factors swapped, Triton 3.6 and 3.7 would make this a wrong TF32 dot.
            tl.sum(x[None] * weights, 1),
            (t < T)[:, None] & (h < H),
        )


@triton.jit(do_not_specialize=_STRIDES)
def gated_mixture_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    dexperts: tl.tensor,
    dz: tl.tensor,
    dlogits: tl.tensor,
    experts: tl.tensor,
    experts_stride: tl.tensor,
    z: tl.tensor,
    z_stride: tl.int64,
    logits: tl.tensor,
    logits_stride: tl.int64,
    scale: tl.tensor,
    H: tl.constexpr,
    T: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    b, t, e, gate, slope, softmax = _mixing(
        z, z_stride, logits, logits_stride, scale, T, E, BLOCK_T, BLOCK_E
    )
    real = (t < T)[:, None] & (e < E)
    grad += b * grad_stride
    # Two loops over H, since one would hold the weights and their gradients in registers together.
    if dexperts is not None:
        weights = (gate * softmax)[:, :, None]
        for first in range(0, H, BLOCK_H):
            h = first + tl.arange(0, BLOCK_H)
            value = tl.sum(_rows(grad, t, T, h, H)[:, None, :] * weights, 0)
            tl.store(dexperts + (b * E + e[:, None]) * H + h, value, (e < E)[:, None] & (h < H))
    experts += b * experts_stride
    dweights = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    if dz is not None or dlogits is not None:
        for start in range(0, H, 256 * BLOCK_H):  # a long sum has two levels, or it would drift
            sums = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
            for first in range(start, tl.minimum(start + 256 * BLOCK_H, H), BLOCK_H):
                h = first + tl.arange(0, BLOCK_H)
                g = _rows(grad, t, T, h, H)[:, None, :]
                sums += tl.sum(g * _rows(experts, e, E, h, H)[None], 2)
            dweights += sums
    dweights = tl.where(real, dweights, 0.0)
    if dz is not None:
        tl.store(dz + b * E + e, tl.sum(dweights * softmax, 0) * slope, e < E)
    if dlogits is not None:
        # The likeliest expert's dsoftmax is subtracted from all of them first. That changes no
        # result, and keeps the gradient of a saturated softmax from cancelling.
        likeliest = e == tl.argmax(tl.where(softmax > 0, softmax, 0.0), 1)[:, None]  # skips NaN
        dsoftmax = dweights * gate
        relative = dsoftmax - tl.sum(tl.where(likeliest, dsoftmax, 0.0), 1)[:, None]
        centred = relative - tl.sum(softmax * relative, 1)[:, None]
        tl.store(dlogits + (b * T + t[:, None]) * E + e, softmax * centred, real)


def _launch(kernel: Any, c: GatedMixture, **arguments: Any) -> Launch:
    batch, count, width = c.experts.shape
    tasks = 1 if c.task_logits is None else c.task_logits.shape[1]
    block_t, block_e = block(tasks, 16), block(count, 64)
    weights = block_t * block_e
    return Launch(
        kernel,
        batch,
        **arguments,
        experts=c.experts,
        experts_stride=c.experts.stride(0),
        z=c.z,
        z_stride=c.z.stride(0),
        logits=c.task_logits,
        logits_stride=row_stride(c.task_logits),
        scale=c.scale,
        H=width,
        T=tasks,
        E=count,
        BLOCK_T=block_t,
        BLOCK_E=block_e,
        BLOCK_H=block(width, min(128, max(8, 4096 // weights))),
        num_warps=1 if weights <= 32 else 4,
        num_stages=1,
    )


def gated_mixture_forward(p: Pass[GatedMixture]) -> Launches:
    yield _launch(gated_mixture_forward_kernel, p.call, out=p.out)


def gated_mixture_backward(p: Pass[GatedMixture]) -> Launches:
    yield _launch(
        gated_mixture_backward_kernel,
        p.call,
        grad=p.grad,
        grad_stride=p.grad.stride(0),
        dexperts=p.dexperts,
        dz=p.dz,
        dlogits=p.dtask_logits,
    )
