"""The library products inside bilinear_linear."""

import platform

import torch
from torch import Tensor

# PyTorch sends float32 products to MKL, which is slower than oneDNN on AMD processors. Both are in
# its x86 wheels. `torch.backends.mkldnn.enabled = False` switches this off.
_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_SMALLEST_SIDE = 64  # under it, repacking the factors costs more than oneDNN saves


def uses_onednn(a: Tensor, *sizes: int) -> bool:
    wanted = a.is_cpu and a.dtype == torch.float32 and min(sizes) >= _SMALLEST_SIDE
    return wanted and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)


def write_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    """out[:] = a @ b, with no temporary where the library can do without."""
    if out.dtype == a.dtype and not uses_onednn(a, *a.shape, b.shape[1]):
        torch.mm(a, b, out=out)
    else:
        out.copy_(product(a, b))


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b."""
    if not uses_onednn(a, *a.shape, b.shape[1]):
        return torch.mm(a, b)
    # With a gap between a factor's rows, oneDNN falls to a scalar kernel.
    if not b.is_contiguous():
        b = b.t().contiguous().t() if b.stride(0) == 1 else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.t(), None, "none", [], "")
