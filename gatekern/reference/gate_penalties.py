from torch import Tensor

from .common import compute_type, scalar, sigmoid, without_autocast


def gate_penalties(
    gates: Tensor, temperature: Tensor | float, scale: float
) -> tuple[Tensor, Tensor]:
    dtype = compute_type(gates)
    with without_autocast(gates):
        g = sigmoid(scalar(temperature, dtype) * gates.to(dtype))
        # By running sums: (sum g)^2 - sum g^2 cancels once one gate dwarfs the others.
        products = g[:, 2:] * g[:, 1:-1].cumsum(1)
        return abs(scale) * g.sum(0), scale * scale * products.sum()
