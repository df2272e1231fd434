"""What several ops share: dtypes and autocast, pieces of formulas, and MultiFS's temperature."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.layout import in_memory
from ..runtime.op import Call, Op


def compute_type(*tensors: Tensor | None) -> torch.dtype:
    """float32, or float64 if any input is."""
    double = any(t is not None and t.dtype == torch.float64 for t in tensors)
    return torch.float64 if double else torch.float32


def autocast_type(like: Tensor) -> torch.dtype | None:
    """The type that autocast gives products on this tensor's device, if it is on."""
    device = like.device.type
    # torch.compile 2.11 cannot trace the second test.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    if available and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def autocast(op: Op[Call], call: Any, *factors: str) -> Call:
    """The call with the named tensors cast as autocast would cast the factors of `F.linear`."""
    dtype = autocast_type(call[0]) if isinstance(call[0], Tensor) else None
    if dtype is None or call[0].dtype == torch.float64:
        return call
    op.check(call)  # the cast would hide a wrong dtype,
    tensors = {name: getattr(call, name) for name in factors}
    if tracing.mode() == "eager":
        in_memory(list(tensors.values()))  # and would read a freed storage
    return call._replace(**{name: t.to(dtype) for name, t in tensors.items()})


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    if autocast_type(like) is None:
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def sigmoid(u: Tensor) -> Tensor:
    """The sigmoid, with a derivative that keeps its digits at large u.

    Autograd takes s * (1 - s), which is accurate only where s is the smaller factor.
    """
    upper = u > 0
    lower_half = torch.sigmoid(torch.where(upper, -u, u))
    return torch.where(upper, 1 - lower_half, lower_half)


ACTIVATION_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "sigmoid": sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "silu": F.silu,
}


def without_wrapping(index: Tensor, limit: int) -> Tensor:
    """Moves negative indices past the end: compiled code and ONNX would count them from it."""
    index = index.long()
    return torch.where(index < 0, limit, index)


def look_up(
    table: Tensor, index: Tensor, dtype: torch.dtype, padding: int = -1, sparse: bool = False
) -> Tensor:
    """table[index] as `dtype`. A dense gradient is summed in `dtype` and rounded once."""
    if table.requires_grad and not sparse:
        table = table.to(dtype)
    index = without_wrapping(index, table.shape[0])
    # To leave the padding out of a sparse gradient, a GPU would have to count it.
    skipped = padding if padding >= 0 and (table.is_cpu or not sparse) else None
    return F.embedding(index, table, skipped, sparse=sparse).to(dtype)


def add_at(total: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    """Adds `terms[i]` to `total[index[i]]` in a fixed order, so that a run repeats exactly.

    PyTorch's `index_add_` uses atomics on a GPU, and its `index_put_` does on a CPU.
    """
    if not total.is_cpu:
        return total.index_put_((index,), terms, accumulate=True)
    # For single numbers, scatter_add_ takes about 60% of the time.
    return (total.scatter_add_ if total.dim() == 1 else total.index_add_)(0, index, terms)


def split_temperature(
    value: float | Tensor, name: str, beside: Tensor, mode: str
) -> tuple[Tensor | None, float]:
    """A call's `temperature` and `fixed_temperature`, under this `tracing.mode()`.

    They are (a tensor on the device of `beside`, 0.0) or (None, a number). Under torch.compile,
    with or without torch.func, a number becomes a tensor, so that a new value recompiles nothing.
    """
    if not isinstance(value, Tensor) and mode not in tracing.COMPILED:
        return None, checks.number("temperature", value)
    checks.tensor(name, beside, checks.FLOATS)
    dtype = torch.float64 if beside.dtype == torch.float64 else torch.float32
    if not isinstance(value, Tensor):
        # torch.full would make the value a constant of the graph.
        number = checks.number("temperature", value)
        return torch.ones((), dtype=dtype, device=beside.device) * number, 0.0
    checks.one_element("temperature", value)
    moves = value.is_cpu and not beside.is_cpu
    if not moves and value.dtype == dtype and not value.requires_grad:
        return value, 0.0
    if mode == "eager":
        in_memory([value])
    if not moves:
        return value.detach().to(dtype), 0.0
    if mode != "eager" or not beside.is_cuda:  # a product takes a CPU scalar by value: no copy
        return torch.ones((), dtype=dtype, device=beside.device) * value.detach().reshape(()), 0.0
    if tracing.is_captured(beside):
        raise ValueError(
            f"temperature must be on {beside.device} while a CUDA graph is captured, or the graph "
            "would keep its present value for good; got a CPU tensor"
        )
    return None, float(value.detach())


def temperature_of(c: Any, dtype: torch.dtype) -> Tensor | float:
    """Undoes `split_temperature`, for a formula that computes in `dtype`."""
    return c.fixed_temperature if c.temperature is None else c.temperature.to(dtype).reshape(())


def check_temperature(temperature: Tensor | None, beside: Tensor) -> None:
    if temperature is not None:
        checks.tensor("temperature", temperature, checks.FLOATS, beside)
        checks.one_element("temperature", temperature)
