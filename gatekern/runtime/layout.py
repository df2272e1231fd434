"""The one layout that kernels read, and whether a tensor's memory is all there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .records import Backend


def copy(backend: Backend, t: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy."""
    result = backend.empty(t, dtype=dtype)
    backend.call(Tensor.copy_, result, t)
    return result


def cast(backend: Backend, t: Tensor, dtype: torch.dtype) -> Tensor:
    return t if t.dtype == dtype else copy(backend, t, dtype)


def packed(backend: Backend, t: Tensor) -> Tensor:
    """t with each t[i] contiguous. The first dimension keeps any stride, at no cost."""
    if t.is_contiguous() or t[0].is_contiguous():
        return t
    if t.stride(0) == 0:  # the gradient of a sum: one sample is enough
        return copy(backend, t[:1]).expand(t.shape)
    return copy(backend, t)


def reshaped(backend: Backend, t: Tensor, shape: Sequence[int]) -> Tensor:
    """For a packed t. The result is packed too."""
    if not t.is_contiguous() and t.shape[0] != shape[0]:
        t = copy(backend, t)
    return t.view(shape)


def outline(tensors: Sequence[Tensor | None]) -> list[object]:
    """All that the checks of an op's arguments depend on."""
    return [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]


def extent(t: Tensor) -> int:
    """The elements from a tensor's first to its last."""
    if t.is_contiguous():
        return t.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))


def has_storage(t: Tensor) -> bool:
    """False for meta, batched and subclass tensors."""
    if type(t) is not Tensor and type(t) is not torch.nn.Parameter:
        return False
    try:
        t.data_ptr()
    except RuntimeError:
        return False
    return not t.is_meta


def has_memory(t: Tensor) -> bool:
    """Whether data_ptr() leads to the values. PyTorch also has implicit zeros and negations."""
    return has_storage(t) and (t.data_ptr() != 0 or t.numel() == 0) and not t.is_neg()


def in_memory(tensors: Sequence[Tensor | None]) -> bool:
    """Whether kernels may take these tensors' pointers.

    A storage can be shrunk under its tensors, as FSDP does to free them. That raises here, because
    PyTorch's own ops would read past its end too.
    """
    plain = True
    for t in tensors:
        if t is None:
            continue
        if not has_memory(t):
            plain = False
            if not has_storage(t):
                continue
        size = extent(t)
        if size and t.untyped_storage().nbytes() < (t.storage_offset() + size) * t.element_size():
            raise ValueError(
                f"the storage of a tensor of shape {list(t.shape)} has been freed or shrunk"
            )
    return plain
