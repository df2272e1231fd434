"""Checks on the arguments of ops and of constructors. Each raises an error that names the cause.

The native modules trust what they are given, so these checks are all that guards their pointers.
"""

import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypedDict

import torch
from torch import Tensor

from . import private, tracing
from .layout import in_memory

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32)


def tensor(
    name: str, t: object, dtypes: Sequence[torch.dtype], beside: Tensor | None = None
) -> None:
    """Raises unless t is a dense tensor of one of `dtypes`, on the device of `beside`."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(t).__name__}")
    if t.dtype not in dtypes:
        expected = ", ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have one of the dtypes {expected}; got {t.dtype}")
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor; got {'nested' if t.is_nested else t.layout}"
        )
    if beside is not None and not (t.is_cpu and beside.is_cpu) and t.device != beside.device:
        raise ValueError(
            f"{name} must be on device {beside.device} with the other inputs; got {t.device}"
        )


def wrong_shape(name: str, t: Tensor, expected: str) -> ValueError:
    return ValueError(f"{name} must have shape {expected}; got {list(t.shape)}")


def shape(name: str, t: Tensor, letters: str, *sizes: int) -> None:
    if t.shape != sizes:
        raise wrong_shape(name, t, f"{letters} = {list(sizes)}")


def fields(name: str, t: Tensor) -> None:
    tensor(name, t, FLOATS)
    if t.dim() != 3 or t.shape[1] == 0 or t.shape[2] == 0:
        raise wrong_shape(name, t, "[B, F, D] with F and D at least 1")


def gates(t: Tensor, beside: Tensor | None = None) -> None:
    tensor("gates", t, FLOATS, beside)
    if t.dim() != 2 or t.shape[1] < 2:
        raise wrong_shape("gates", t, "[V, 1+K] with K at least 1")


def one_element(name: str, t: Tensor) -> None:
    if t.numel() != 1:
        raise ValueError(f"{name} must have one element; got shape {list(t.shape)}")


def option(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def number(name: str, value: Any) -> Any:
    """`value` as a float. Dynamo hides a NumPy number's value, so there it becomes a tensor."""
    if type(value) is float:
        return value
    from_numpy = hasattr(value, "dtype") and not isinstance(value, Tensor)
    if from_numpy and tracing.mode() in tracing.COMPILED:
        return torch.as_tensor(value).reshape(()).float()
    if not isinstance(value, (int, Real)):
        raise TypeError(f"{name} must be a Python number; got {type(value).__name__}")
    return float(value)


def readable(t: Tensor) -> Tensor | None:
    """t's values, if they are on the CPU and no tracer would record the reading."""
    if not t.is_cpu or tracing.mode() not in ("eager", "transform"):
        return None
    t = torch.func.debug_unwrap(t)
    return t if in_memory([t]) else None


def require(holds: Tensor, message: str, error: type[Exception] = ValueError) -> None:
    """Raises `error(message)` unless every element of `holds` is true.

    Where the host cannot read `holds`, the check becomes an assertion in the compiled or exported
    graph, or on the GPU, with no waiting. That raises RuntimeError. No assertion survives
    `jit.trace`, ONNX, or torch.func inside torch.compile.
    """
    if (known := readable(holds)) is not None:
        if not known.all():
            raise error(message)
    elif tracing.mode() == "transform":  # vmap has no rule for an assertion
        private.assert_async(torch.func.debug_unwrap(holds).all(), message)
    elif tracing.mode() != "jit" and not private.transforms_active():
        private.assert_async(holds.all(), message)


def in_range(name: str, index: Tensor | None, limit: int) -> None:
    """Raises if a readable index is outside [0, limit). GPU kernels assert that on the device."""
    if index is not None and (values := readable(index)) is not None and values.numel():
        for value in map(int, torch.aminmax(values)):
            if not 0 <= value < limit:
                raise IndexError(f"{name} holds {value}, outside the range [0, {limit})")


Device = torch.device | str | None


class Factory(TypedDict):
    device: Device
    dtype: torch.dtype | None


def check_positive(**sizes: float) -> None:
    for name, size in sizes.items():
        if not size > 0:
            raise ValueError(f"{name} must be positive; got {size}")


def check_not_negative(**values: float) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more; got {value}")


def check_widths(name: str, widths: Sequence[int]) -> None:
    if not widths or min(widths) < 1:
        raise ValueError(f"{name} must hold one or more positive widths; got {list(widths)}")


def warn_of_default(option: str, value: object) -> None:
    warnings.warn(
        f"gatekern: these weights do not say which release they are from, so they get 0.1.0's "
        f"{option}={value!r}. If they are newer, name {option} in the constructor.",
        stacklevel=2,
    )
