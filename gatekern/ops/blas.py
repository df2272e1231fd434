"""Matrix products by BLAS, for the ops and the ranker.

The first half is for a CPU: it chooses between MKL and oneDNN, and keeps oneDNN's shapes few. The
second half, from SAMPLES_PER_PRODUCT on, makes products steps of a pass, on any device.

BLAS may keep one running float32 sum, which drifts by about 1e-8 for each term of the same sign. So
a sum that is too long for the promised accuracy is cut into pieces.
"""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import private
from ..runtime.layout import copy_back, room_for
from ..runtime.records import Backend
from .sums import ceil_div

_CPU = torch.cpu.get_capabilities()
_HAS_BFLOAT16 = any(_CPU.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
_HAS_MATRIX_UNITS = any(_CPU.get(name) for name in ("amx_bf16", "bf16"))  # Intel's, or Arm's

# PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors.
# oneDNN is in its x86 wheels too. `torch.backends.mkldnn.enabled = False` keeps to MKL.
_ON_X86 = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
_onednn_linear: Any = private.onednn_linear() if _ON_X86 else None
HAS_ONEDNN = _onednn_linear is not None
_PREFERS_ONEDNN = HAS_ONEDNN and bool(_CPU.get("avx512_f")) and "Intel" not in _CPU["cpu_name"]
_LONGEST_SUM = 1 << 12  # for thin factors, MKL keeps running sums, which drift
_SMALLEST_SIDE = 64  # under it, repacking the factors costs more than oneDNN saves


def multiplies_in(dtype: torch.dtype) -> bool:
    """Whether this is a half-precision type that the CPU has products for."""
    return dtype == torch.bfloat16 and _HAS_BFLOAT16


def cost_in(dtype: torch.dtype) -> float:
    """What a CPU's BLAS pays for a multiply-add of this type, if a float32 one costs 1.

    AVX-512 does two bfloat16 ones for each float32 one. Matrix units do so many that no skipping
    in float32 could gain, and count as free.
    """
    if not multiplies_in(dtype):
        return 1.0
    return 0.0 if _HAS_MATRIX_UNITS else 0.5


def product_type(a: Tensor, b: Tensor, on_gpu: bool = False) -> torch.dtype:
    """Half-precision factors stay so where the hardware multiplies them. It sums in float32."""
    return a.dtype if (on_gpu or multiplies_in(a.dtype)) and a.dtype == b.dtype else torch.float32


def uses_onednn(a: Tensor, *sizes: int) -> bool:
    wanted = a.is_cpu and a.dtype == torch.float32 and min(sizes) >= _SMALLEST_SIDE
    return wanted and _PREFERS_ONEDNN and bool(torch.backends.mkldnn.enabled)


def keeps_code_by_shape(a: Tensor, *sizes: int) -> bool:
    """Whether products of these sizes go to oneDNN, as PyTorch's own bfloat16 ones do.

    oneDNN compiles a kernel for each shape, and keeps up to 1,024 of them, in about 400 MiB.
    """
    return uses_onednn(a, *sizes) or (a.dtype == torch.bfloat16 and min(sizes) >= _SMALLEST_SIDE)


def standard_parts(rows: int, most: int) -> list[slice]:
    """Cuts `rows`, rounded up to a multiple of 64, into powers of two no larger than `most`."""
    parts, start, end = [], 0, ceil_div(rows, _SMALLEST_SIDE) * _SMALLEST_SIDE
    while start < end:
        size = min(most, 1 << (end - start).bit_length() - 1)
        parts.append(slice(start, start + size))
        start += size
    return parts


def standard_size(rows: int) -> int:
    """Rounds `rows` up to a multiple of 64, and to one of eight sizes per power of two."""
    step = max(_SMALLEST_SIDE, 1 << rows.bit_length() >> 4)
    return ceil_div(rows, step) * step


def padded(t: Tensor, rows: int) -> Tensor:
    """t, followed by rows of zeros up to a total of `rows`, such as a `standard_size`."""
    extra = rows - t.shape[0]
    return F.pad(t, (0, 0) * (t.dim() - 1) + (0, extra)) if extra else t


def left_factor(a: Tensor) -> Tensor:
    """a in the layout that `product` needs, so that several products share one copy."""
    return a.contiguous() if uses_onednn(a, *a.shape) else a


def right_factor(b: Tensor, a: Tensor) -> Tensor:
    """b in the layout that `product(a, b)` needs, so that several products share one copy."""
    if not uses_onednn(a, *a.shape, b.shape[1]) or b.is_contiguous():
        return b
    # With a gap between a factor's rows, oneDNN falls to a scalar kernel.
    return b.t().contiguous().t() if b.stride(0) == 1 else b.contiguous()


def _in_place(a: Tensor, b: Tensor, out: Tensor) -> bool:
    return out.dtype == a.dtype and not uses_onednn(a, *a.shape, b.shape[1])


def write_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    """out[:] = a @ b, with no temporary where BLAS can do without."""
    if _in_place(a, b, out):
        torch.mm(a, b, out=out)
    else:
        out.copy_(product(a, b))


def write_rows(a: Tensor, b: Tensor, out: Tensor) -> None:
    """out[:] = a @ b for any number of rows, in parts of the few sizes of `standard_parts`."""
    if _in_place(a, b, out) and a.shape[1] <= _LONGEST_SUM:
        return write_product(a, b, out)
    done = len(a) - len(a) % _SMALLEST_SIDE if uses_onednn(a, *a.shape, b.shape[1]) else 0
    for rows in standard_parts(done, 2048):
        write_product(a[rows], b, out[rows])
    add_in_place(a[done:], b, out[done:].zero_())


def add_in_place(a: Tensor, b: Tensor, total: Tensor) -> None:
    """total += a @ b, by PyTorch's default BLAS, with a long and thin sum in pieces."""
    if a.shape[1] <= _LONGEST_SUM or min(total.shape) >= _SMALLEST_SIDE:
        total.addmm_(a, b)
        return
    for left, right in zip(a.split(_LONGEST_SUM, 1), b.split(_LONGEST_SUM), strict=True):
        total += left @ right


def add_product(a: Tensor, b: Tensor, total: Tensor) -> None:
    """total += a @ b, by oneDNN where that is faster."""
    if _in_place(a, b, total):
        add_in_place(a, b, total)
    else:
        total += product(a, b)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b."""
    return (by_onednn if uses_onednn(a, *a.shape, b.shape[1]) else torch.mm)(a, b)


def by_onednn(a: Tensor, b: Tensor) -> Tensor:
    return _onednn_linear(a.contiguous(), right_factor(b, a).t(), None, "none", [], "")


SAMPLES_PER_PRODUCT = 8192  # the longest sum over the batch that stays within 1e-4
TERMS_PER_PRODUCT = 768  # the longest float32 sum within a sample that stays within 1e-5
_MOST_IN_TURN = 4  # More pieces than this are multiplied in one batched product,
_MOST_AT_ONCE = 1 << 24  # unless its results would have more elements than this.


def _write(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None) -> None:
    """out[:] = start + a @ b, for matrices or stacks. Autocast leaves calls with `out=` alone."""
    if out.dtype != a.dtype:
        _write(part := a.new_empty(out.shape), a, b, None)
        out.copy_(part) if start is None else torch.add(start, part, out=out)
    elif start is None:
        (torch.mm if out.dim() == 2 else torch.bmm)(a, b, out=out)
    else:
        (torch.addmm if out.dim() == 2 else torch.baddbmm)(start, a, b, out=out)


def _write_in_pieces(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None, most: int) -> None:
    count = (a.shape[-1] - 1) // most  # before the last
    if out.dim() == 2 and count >= _MOST_IN_TURN and count * out.numel() <= _MOST_AT_ONCE:
        end, parts = count * most, a.new_empty((count, *out.shape))
        lefts, rights = a[:, :end].unflatten(1, (count, most)), b[:end].unflatten(0, (count, most))
        _write(parts, lefts.transpose(0, 1), rights, None)
        _write(out, a[:, end:], b[end:], start)
        out += parts.sum(0, dtype=torch.float32)
        return
    for left, right in zip(a.split(most, -1), b.split(most, -2), strict=True):
        if start is out and out.is_cpu and most == SAMPLES_PER_PRODUCT:  # MKL keeps one sum
            _write(part := torch.empty_like(out), left, right, None)
            out += part
        else:
            _write(out, left, right, start)
        start = out


def _step(
    backend: Backend, out: Tensor, a: Tensor, b: Tensor, start: Tensor | None, most: int
) -> None:
    if a.shape[-1] <= most:
        backend.call(_write, out, a, b, start)
    else:
        backend.call(_write_in_pieces, out, a, b, start, most)


def multiply(
    backend: Backend, out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None
) -> Tensor:
    """Writes a @ b, plus any `start`, into `out`, and returns it. `start` may be `out`."""
    drifts = backend.on_gpu and a.dtype == torch.float32
    _step(backend, out, a, b, start, TERMS_PER_PRODUCT if drifts else a.shape[-1])
    return out


def sum_over_batch(backend: Backend, out: Tensor, a: Tensor, b: Tensor, adds: bool = False) -> None:
    """Writes a.mT @ b into `out`, or adds it. The rows of a and b are the samples."""
    total = out if a.shape[-2] <= SAMPLES_PER_PRODUCT else room_for(backend, out, torch.float32)
    _step(backend, total, a.mT, b, out if adds else None, SAMPLES_PER_PRODUCT)
    copy_back(backend, (out, total))


def sum_samples(total: Tensor, grad: Tensor) -> None:
    """total[:] = grad.sum(0), which is added up in float32."""
    if total.dtype == grad.dtype:
        torch.sum(grad, 0, out=total)
    else:
        total.copy_(grad.sum(0, dtype=torch.float32))


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)
