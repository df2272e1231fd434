"""SENet. A program takes a few samples at a time.

Forward keeps them in registers between squeeze and reweighting when they fit (WHOLE). Larger
samples are walked in blocks, twice, and the second walk is meant to find them in the cache.
"""

from typing import Any

import triton
import triton.language as tl

from ..ops.squeeze_excite import SqueezeExcite, SqueezeExciteBackwardInBlocks
from ..runtime.records import Pass
from .common import Launch, Launches, activate, block, dot, load, row_stride, span

_HELD = 1024  # values that forward keeps in a warp's registers
_WALKED = 16  # samples in a tile that is walked, the fewest that tl.dot can sum over


@triton.jit
def _matrix(
    w: tl.tensor,
    i: tl.tensor,
    i_step: tl.tensor,
    ROWS: tl.constexpr,
    j: tl.tensor,
    j_step: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    at = i.to(tl.int64)[:, None] * i_step + j.to(tl.int64)[None, :] * j_step
    return load(w + at, (i < ROWS)[:, None] & (j < COLUMNS)[None, :])


@triton.jit
def _block(
    live: tl.tensor,
    f: tl.tensor,
    first_d: tl.tensor,
    F: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Offsets within a sample, and the mask, of a [sample, field, d] block."""
    d = (first_d + tl.arange(0, BLOCK_D))[None, None, :]
    return f[None, :, None] * D + d, live[:, None, None] & (f < F)[None, :, None] & (d < D)


@triton.jit
def _squeeze(
    z: tl.tensor, x: tl.tensor, mask: tl.tensor, D: tl.constexpr, SQUEEZE: tl.constexpr
) -> tl.tensor:
    """Updates the running sum or maximum z with one more block of x."""
    if SQUEEZE == "max":
        largest = tl.maximum(z, tl.max(tl.where(mask, x, float("-inf")), 2))
        nans = tl.sum(tl.where(x != x, x, 0.0), 2) + tl.where(z != z, z, 0.0)  # tl.max skips NaN
        z = largest + nans
    else:
        z += tl.sum(x, 2)
    return z


@triton.jit(do_not_specialize=["batch"])
def squeeze_excite_forward_kernel(
    out: tl.tensor,
    gates: tl.tensor,
    state: tl.tensor,
    b1: tl.tensor,
    b1_stride: tl.tensor,
    b2: tl.tensor,
    b2_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    w1: tl.tensor,
    w1_stride: tl.tensor,
    w2: tl.tensor,
    w2_stride: tl.tensor,
    batch: tl.int64,
    F: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    SQUEEZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SAMPLES: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    sample, r = span(tl.program_id(0), SAMPLES), tl.arange(0, BLOCK_R)
    live, b = sample < batch, sample[:, None]
    x += sample[:, None, None] * x_stride
    out += sample[:, None, None] * (F * D)

    values = tl.zeros((SAMPLES, BLOCK_F, BLOCK_D), tl.float32)
    hidden = tl.zeros((SAMPLES, BLOCK_R), tl.float32)
    for first_f in range(0, F, BLOCK_F):
        f = first_f + tl.arange(0, BLOCK_F)
        z = tl.full((SAMPLES, BLOCK_F), float("-inf") if SQUEEZE == "max" else 0.0, tl.float32)
        for first_d in range(0, D, BLOCK_D):
            at, mask = _block(live, f, first_d, F, D, BLOCK_D)
            values = load(x + at, mask)
            z = _squeeze(z, values, mask, D, SQUEEZE)
        if SQUEEZE == "mean":
            z = tl.div_rn(z, tl.full(z.shape, D, tl.float32))
        z = tl.where(live[:, None] & (f < F), z, 0.0)
        if state is not None:
            tl.store(state + b * (R + 2 * F) + R + F + f, z, live[:, None] & (f < F))
        if WHOLE:  # for so few samples, a dot would take more registers and shared memory
            hidden += tl.sum(_matrix(w1, f, 1, F, r, w1_stride, R)[None] * z[:, :, None], 1)
        else:
            hidden += dot(z, _matrix(w1, f, 1, F, r, w1_stride, R))
    if b1 is not None:
        hidden += load(b1 + r.to(tl.int64) * b1_stride, r < R)
    hidden = tl.where((hidden <= 0) | (r >= R), 0.0, hidden)
    if state is not None:
        tl.store(state + b * (R + 2 * F) + r, hidden, live[:, None] & (r < R))

    for first_f in range(0, F, BLOCK_F):
        f = first_f + tl.arange(0, BLOCK_F)
        if WHOLE:
            logit = tl.sum(_matrix(w2, f, w2_stride, F, r, 1, R)[None] * hidden[:, None, :], 2)
        else:
            logit = dot(hidden, _matrix(w2, r, 1, R, f, w2_stride, F))
        if b2 is not None:
            logit += load(b2 + f.to(tl.int64) * b2_stride, f < F)
        a = activate(logit, logit, ACTIVATION)[0]
        if state is not None:
            tl.store(state + b * (R + 2 * F) + R + f, logit, live[:, None] & (f < F))
        if gates is not None:
            tl.store(gates + b * F + f, a, live[:, None] & (f < F))
        for first_d in range(0, D, BLOCK_D):
            at, mask = _block(live, f, first_d, F, D, BLOCK_D)
            if not WHOLE:
                values = load(x + at, mask)
            tl.store(out + at, a[:, :, None] * values, mask)


@triton.jit
def _add_to(partial: tl.tensor, value: tl.tensor, mask: tl.tensor, started: tl.tensor) -> None:
    """Adds to this program's own partial sum, which its first tile overwrites."""
    value += load(partial, mask & started)
    tl.debug_barrier()  # several threads may hold one element: all read it before any writes
    tl.store(partial, value, mask)


@triton.jit(do_not_specialize=["batch"])
def squeeze_excite_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    state: tl.tensor,
    dx: tl.tensor,
    w1_partials: tl.tensor,
    w2_partials: tl.tensor,
    b1_partials: tl.tensor,
    b2_partials: tl.tensor,
    PARTIALS_STRIDE: tl.constexpr,
    x: tl.tensor,
    x_stride: tl.tensor,
    w1: tl.tensor,
    w1_stride: tl.tensor,
    w2: tl.tensor,
    w2_stride: tl.tensor,
    batch: tl.int64,
    F: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    SQUEEZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    program, r = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_R)
    own = program * PARTIALS_STRIDE
    for first in range(program * SAMPLES, batch, tl.num_programs(0) * SAMPLES):
        sample = first + tl.arange(0, SAMPLES).to(tl.int64)
        live, started = sample < batch, first != program * SAMPLES
        xs, grads = x + sample[:, None, None] * x_stride, grad + sample[:, None, None] * grad_stride
        states = state + sample[:, None] * (R + 2 * F)
        hidden = load(states + r, live[:, None] & (r < R))

        dhidden = tl.zeros((SAMPLES, BLOCK_R), tl.float32)
        for first_f in range(0, F, BLOCK_F):
            f = first_f + tl.arange(0, BLOCK_F)
            da = tl.zeros((SAMPLES, BLOCK_F), tl.float32)
            for first_d in range(0, D, BLOCK_D):
                at, mask = _block(live, f, first_d, F, D, BLOCK_D)
                da += tl.sum(load(grads + at, mask) * load(xs + at, mask), 2)
            dlogit = activate(load(states + R + f, live[:, None] & (f < F)), da, ACTIVATION)[1]
            dhidden += dot(dlogit, _matrix(w2, f, w2_stride, F, r, 1, R))
            if w2_partials is not None:
                pointers = w2_partials + own + f[:, None] * R + r
                _add_to(
                    pointers, dot(tl.trans(dlogit), hidden), (f < F)[:, None] & (r < R), started
                )
            if b2_partials is not None:
                _add_to(b2_partials + own + f, tl.sum(dlogit, 0), f < F, started)
        dhidden = tl.where(hidden <= 0, 0.0, dhidden)
        if b1_partials is not None:
            _add_to(b1_partials + own + r, tl.sum(dhidden, 0), r < R, started)

        for first_f in range(0, F, BLOCK_F):
            f = first_f + tl.arange(0, BLOCK_F)
            z = load(states + R + F + f, live[:, None] & (f < F))
            if w1_partials is not None:
                pointers = w1_partials + own + f[:, None] + r * F
                _add_to(pointers, dot(tl.trans(z), dhidden), (f < F)[:, None] & (r < R), started)
            if dx is not None:
                logit = load(states + R + f, live[:, None] & (f < F))
                a = activate(logit, logit, ACTIVATION)[0]
                dz = dot(dhidden, _matrix(w1, r, w1_stride, R, f, 1, F))
                if SQUEEZE == "mean":
                    dz *= 1.0 / D
                if SQUEEZE == "max":
                    ties = tl.zeros((SAMPLES, BLOCK_F), tl.float32)
                    for first_d in range(0, D, BLOCK_D):
                        at, mask = _block(live, f, first_d, F, D, BLOCK_D)
                        ties += tl.sum(
                            tl.where(mask & (load(xs + at, mask) == z[:, :, None]), 1.0, 0.0), 2
                        )
                    dz /= tl.where(live[:, None] & (f < F), ties, 1.0)
                for first_d in range(0, D, BLOCK_D):
                    at, mask = _block(live, f, first_d, F, D, BLOCK_D)
                    share = dz[:, :, None]
                    if SQUEEZE == "max":
                        share = share * tl.where(load(xs + at, mask) == z[:, :, None], 1.0, 0.0)
                    value = a[:, :, None] * load(grads + at, mask) + share
                    tl.store(dx + sample[:, None, None] * (F * D) + at, value, mask)
        tl.debug_barrier()  # the next tile reads the partial sums that this one wrote


def _inputs(c: SqueezeExcite) -> dict[str, Any]:
    batch, fields, width = c.x.shape
    return dict(
        x=c.x,
        x_stride=c.x.stride(0),
        w1=c.w1,
        w1_stride=c.w1.stride(0),
        w2=c.w2,
        w2_stride=c.w2.stride(0),
        batch=batch,
        F=fields,
        R=len(c.w1),
        D=width,
        SQUEEZE=c.squeeze,
        ACTIVATION=c.activation,
        num_stages=1,
    )


def squeeze_excite_forward(p: Pass[SqueezeExcite]) -> Launches:
    c = p.call
    _, fields, width = c.x.shape
    block_f, block_d, block_r = block(fields, 512), block(width, 1024), block(len(c.w1), 512)
    tile = block_f * max(block_d, block_r)
    whole = tile <= 4 * _HELD and block_f * block_r <= 2 * _HELD
    if whole:
        warps = 2 if tile <= _HELD else 4
        samples = min(8, warps * _HELD // tile)
    else:
        samples, warps = _WALKED, 16
        block_f, block_d, block_r = 16, min(block_d, 32), max(block_r, 16)
    yield Launch(
        squeeze_excite_forward_kernel,
        triton.cdiv(len(c.x), samples),
        out=p.out,
        gates=p.gates,
        state=p.state,
        b1=c.b1,
        b1_stride=row_stride(c.b1),
        b2=c.b2,
        b2_stride=row_stride(c.b2),
        **_inputs(c),
        BLOCK_R=block_r,
        BLOCK_F=block_f,
        BLOCK_D=block_d,
        SAMPLES=samples,
        WHOLE=whole,
        num_warps=warps,
    )


def squeeze_excite_backward_in_blocks(p: SqueezeExciteBackwardInBlocks) -> Launches:
    partials = p.w1_partials, p.w2_partials, p.b1_partials, p.b2_partials
    yield Launch(
        squeeze_excite_backward_kernel,
        p.blocks,
        grad=p.grad,
        grad_stride=p.grad.stride(0),
        state=p.state,
        dx=p.dx,
        w1_partials=p.w1_partials,
        w2_partials=p.w2_partials,
        b1_partials=p.b1_partials,
        b2_partials=p.b2_partials,
        PARTIALS_STRIDE=max(map(row_stride, partials)),
        **_inputs(p.call),
        BLOCK_R=block(len(p.call.w1), 512, 16),
        BLOCK_F=16,
        BLOCK_D=block(p.call.x.shape[2], 16),
        SAMPLES=_WALKED,
        num_warps=8 if len(p.call.w1) <= 16 else 16,  # to keep enough warps resident
    )
