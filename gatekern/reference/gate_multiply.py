from torch import Tensor

from .common import ACTIVATIONS, compute_type, look_up, sigmoid


def gate_multiply(
    h: Tensor, z: Tensor, group: Tensor | None, scale: float, activation: str
) -> tuple[Tensor]:
    dtype = compute_type(h, z)
    gate = scale * sigmoid(z.to(dtype))
    if group is not None:
        rows = look_up(gate.unsqueeze(-1).flatten(1), group, dtype)
        gate = rows.reshape(group.shape[0], *z.shape[1:])
    return ((gate * ACTIVATIONS[activation](h.to(dtype))).to(h.dtype),)
