"""float32 library products as steps of a pass. A factor is a matrix or a stack of matrices."""

import torch
from torch import Tensor

from .base import Backend

SAMPLES_PER_PRODUCT = 8192  # a library may keep one running sum, and a longer one would drift


def _write(out: Tensor, a: Tensor, b: Tensor) -> None:
    (torch.mm if out.dim() == 2 else torch.bmm)(a, b, out=out)  # with `out`, autocast keeps away


def multiply(backend: Backend, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Writes a @ b into `out`, and returns it."""
    backend.call(_write, out, a, b)
    return out


def sum_over_batch(backend: Backend, out: Tensor, a: Tensor, b: Tensor) -> None:
    """Writes a.mT @ b into `out`, of any dtype. The rows of a and b are the samples."""
    total = out if out.dtype == torch.float32 else backend.empty(out, dtype=torch.float32)
    if a.shape[-2] <= SAMPLES_PER_PRODUCT:
        multiply(backend, total, a.mT, b)
    else:
        lefts, rights = a.mT.split(SAMPLES_PER_PRODUCT, -1), b.split(SAMPLES_PER_PRODUCT, -2)
        multiply(backend, total, lefts[0], rights[0])
        part = backend.empty(total)
        for left, right in zip(lefts[1:], rights[1:], strict=True):
            backend.call(Tensor.add_, total, multiply(backend, part, left, right))
    if total is not out:
        backend.call(Tensor.copy_, out, total)
