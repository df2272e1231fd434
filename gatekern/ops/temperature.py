"""The temperature of MultiFS's gates."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..dispatch import checks
from ..dispatch.layout import in_memory


def split_temperature(
    value: float | Tensor, name: str, beside: Tensor
) -> tuple[Tensor | None, float]:
    """A tensor on the device of `beside`, which kernels read, or None and a number that they take.

    Under torch.compile it is always a tensor, so that a new value recompiles nothing.
    """
    compiling = is_dynamo_compiling()
    if not compiling and not isinstance(value, Tensor):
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
    if not compiling:
        in_memory([value])
    if not moves:
        return value.detach().to(dtype), 0.0
    if compiling or not beside.is_cuda:  # a CPU scalar reaches a product by value, with no copy
        return torch.ones((), dtype=dtype, device=beside.device) * value.detach().reshape(()), 0.0
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"temperature must be on {beside.device} while a CUDA graph is captured, or the graph "
            "would keep its present value for good; got a CPU tensor"
        )
    return None, float(value.detach())


def check_temperature(temperature: Tensor | None, beside: Tensor) -> None:
    if temperature is not None:
        checks.tensor("temperature", temperature, checks.FLOATS, beside)
        checks.one_element("temperature", temperature)
