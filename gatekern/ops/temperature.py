"""The temperature of MultiFS's gates."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..dispatch import checks


def temperature_tensor(temperature: float | Tensor, beside: Tensor) -> Tensor:
    """The temperature as a tensor on the device, so that a new value recompiles nothing."""
    dtype = torch.float64 if beside.dtype == torch.float64 else torch.float32
    if isinstance(temperature, Tensor):
        checks.one_element("temperature", temperature)
        if not (temperature.is_cpu and beside.is_cuda) or is_dynamo_compiling():
            device = beside.device if temperature.is_cpu else temperature.device
            return temperature.detach().to(device, dtype)
        temperature = temperature.item()  # a copy to the GPU would wait for it
    temperature = checks.number("temperature", temperature)
    if is_dynamo_compiling():  # torch.full would make the value a constant of the graph
        return torch.ones((), dtype=dtype, device=beside.device) * temperature
    return torch.full((), temperature, dtype=dtype, device=beside.device)
