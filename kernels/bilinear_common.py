"""What the bilinear kernels share."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq, is_hip

from .common import dot, row_stride

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter misreads bfloat16


@triton.jit
def product(a: tl.tensor, b: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """a @ b in float32, for an x of dtype X. No factor is rounded to a narrower dtype.

    Unless both have one half-precision dtype, each is split in two, and three products are added.
    That keeps float32's range, and 16 bits with bf16x3 or 22 with tf32x3.
    """
    in_half: tl.constexpr = tl.float32 != X and a.dtype == X and b.dtype == X
    if _COMPILED and in_half and (cuda_capability_geq(8) or is_hip()):
        t = tl.dot(a, b)
    elif _COMPILED and cuda_capability_geq(8):
        SPLIT: tl.constexpr = "tf32x3" if tl.float32 == X else "bf16x3"
        t = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision=SPLIT)
    else:
        t = dot(a.to(tl.float32), b.to(tl.float32))
    return t


@triton.jit
def first_pair(i: tl.tensor, fields: tl.tensor) -> tl.tensor:
    return i * (2 * fields - i - 1) // 2


@triton.jit
def place(items: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Splits the program's id into (outer index, item, block of columns), the last fastest."""
    BLOCKS: tl.constexpr = (D + BLOCK - 1) // BLOCK
    rest = (tl.program_id(0) // BLOCKS).to(tl.int64)
    return rest // items, rest % items, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def rows_of(t: tl.tensor, sample: tl.tensor, stride: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Tells Triton that STEP divides the stride. By itself it learns only whether 16 does."""
    return t + sample * (stride // STEP) * STEP


@triton.jit
def field(
    rows: tl.tensor, live: tl.tensor, f: tl.tensor, d: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Columns d of field or pair f, for the samples whose pointers are `rows`, in their dtype."""
    return tl.load(rows[:, None] + f * D + d, live[:, None] & (d < D), other=0.0)


@triton.jit
def partner_terms(
    xs: tl.tensor,
    grads: tl.tensor,
    live: tl.tensor,
    pair: tl.tensor,
    j: tl.tensor,
    run: tl.tensor,
    e: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """Columns e of the sum of grad * x_j over `run` >= 1 pairs, starting at `pair`."""
    u = field(grads, live, pair, e, D).to(tl.float32) * field(xs, live, j, e, D)
    for k in range(1, run):
        u += field(grads, live, pair + k, e, D).to(tl.float32) * field(xs, live, j + k, e, D)
    return u


def strided(width: int, **tensors: Tensor | None) -> dict[str, Any]:
    """Kernel arguments: the tensors, their first strides, and a STEP that divides the strides."""
    strides = {f"{name}_stride": row_stride(t) for name, t in tensors.items()}
    return tensors | strides | {"D": width, "STEP": math.gcd(8, width, *strides.values())}
