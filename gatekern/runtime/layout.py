"""The memory layout that kernels read, and whether a tensor's memory is safe to hand to one.

Kernels take "packed" tensors: each t[i] is contiguous, and the first dimension has any stride. So
a column slice, or a gradient that torch.cat split off, needs no copy.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .records import Backend

Result = TypeVar("Result", bound=Tensor | None)
_PLAIN_TYPES = Tensor, torch.nn.Parameter


def copy(backend: Backend, t: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy."""
    result = backend.empty(t, dtype=dtype)
    backend.call(Tensor.copy_, result, t)
    return result


def cast(backend: Backend, t: Tensor, dtype: torch.dtype) -> Tensor:
    return t if t.dtype == dtype else copy(backend, t, dtype)


def room_for(backend: Backend, result: Result, dtype: torch.dtype, rows: int = 0) -> Result:
    """Where to compute `result` in `dtype`: the result itself, or else scratch for `copy_back`.

    A gradient that nobody needs is None, and stays so. `rows` is the size of a padded batch.
    """
    if result is None or (result.dtype == dtype and rows <= result.shape[0]):
        return result
    shape = max(rows, result.shape[0]), *result.shape[1:]
    return backend.empty(result, shape, dtype)  # type: ignore[return-value]


def zeros_for(backend: Backend, result: Result, rows: int = 0) -> Result:
    """`room_for` the result in float32, filled with zeros, for a sum that a pass adds to."""
    if (room := room_for(backend, result, torch.float32, rows)) is not None:
        backend.call(Tensor.zero_, room)
    return room


def copy_back(backend: Backend, *pairs: tuple[Tensor | None, Tensor | None]) -> None:
    """For each (result, its `room_for`), fills the result, unless it was computed in place."""
    for result, room in pairs:
        if room is not result and room is not None and result is not None:
            padded = room.shape[0] > result.shape[0]
            backend.call(Tensor.copy_, result, room[: result.shape[0]] if padded else room)


def packed(backend: Backend, t: Tensor) -> Tensor:
    """t itself if it is packed, and otherwise a packed copy."""
    if t.is_contiguous() or t[0].is_contiguous():
        return t
    if t.stride(0) == 0:  # the gradient of a sum: one sample is enough
        return copy(backend, t[:1]).expand(t.shape)
    return copy(backend, t)


def reshaped(backend: Backend, t: Tensor, shape: Sequence[int]) -> Tensor:
    """`t.reshape(shape)` for a packed t. The result is packed too."""
    if not t.is_contiguous() and t.shape[0] != shape[0]:
        t = copy(backend, t)
    return t.view(shape)


def outline(tensors: Sequence[Tensor | None]) -> list[object]:
    """Each tensor's shape, dtype and device, which are all that an op's `check` reads."""
    return [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]


def extent(t: Tensor) -> int:
    """How many elements of storage a tensor spans, gaps included."""
    if t.is_contiguous():
        return t.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))


def in_memory(tensors: Sequence[Tensor | None]) -> bool:
    """Whether each tensor's data_ptr() leads to its values, so that kernels may take it.

    It does not for subclasses, nor for meta and batched tensors, nor for PyTorch's implicit zeros
    and negations. Raises ValueError if a storage has been shrunk under its tensor, as FSDP does to
    free it, because PyTorch's own ops would read past its end too.
    """
    plain = True
    for t in tensors:
        if t is None:
            continue
        try:
            address = t.data_ptr() if type(t) in _PLAIN_TYPES and not t.is_meta else None
        except RuntimeError:  # it has no storage
            address = None
        if address is None:
            plain = False
            continue
        size = extent(t)
        if size and t.untyped_storage().nbytes() < (t.storage_offset() + size) * t.element_size():
            raise ValueError(
                f"the storage of a tensor of shape {list(t.shape)} has been freed or shrunk"
            )
        if (size and not address) or t.is_neg():
            plain = False
    return plain
