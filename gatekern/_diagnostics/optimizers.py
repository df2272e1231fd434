"""A few steps of a table optimizer, against its formula on dense float64 tensors."""

import torch
from torch import Tensor, nn

from ..optim import RowwiseAdagrad, TableAdam
from .accuracy import TOLERANCE, Error

LR, EPS, DECAY, BETA, MAX_NORM = 0.5, 0.01, 0.1, 0.999, 3.0


def sparse(index: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """The table's gradient as a lookup leaves it: unsorted, and with duplicates."""
    index, values = index[None].to(table.device), values.to(table)
    return torch.sparse_coo_tensor(index, values, table.shape, check_invariants=False)


def measure(
    rule: type[TableAdam | RowwiseAdagrad], dtype: torch.dtype, device: str, count: int, width: int
) -> list[Error]:
    """The error of each step's table and state. A step has `count` ids, of which half are one."""
    generator, rows = torch.Generator().manual_seed(0), count
    table = nn.Parameter(torch.randn(rows, width, generator=generator).to(device, dtype))
    optimizer = rule([table], LR, eps=EPS, weight_decay=DECAY, max_grad_norm=MAX_NORM)
    v, errors = torch.zeros(rows, 1, dtype=torch.float64), []
    for t, size in enumerate((1.0, 1e-3, 0.5), 1):  # the second step is not clipped
        index = torch.randint(-rows, rows, (count,), generator=generator).clamp(min=0).add(3) % rows
        values = (size * torch.randn(count, width, generator=generator)).to(dtype)
        w = table.detach().cpu().double()
        g = torch.zeros_like(w).index_add(0, index, values.double())
        g *= min(1.0, MAX_NORM / (float(g.norm()) + 1e-6))
        if rule is TableAdam:
            v = BETA * v + (1 - BETA) * g.square()
            root = (v / (1 - BETA**t)).sqrt()
        else:
            v = v + g.square().mean(1, keepdim=True)
            root = v.sqrt()
        w[index] *= 1 - LR * DECAY
        w -= LR * g / (root + EPS)

        table.grad = sparse(index, values, table)
        optimizer.step()
        state = optimizer.state[table]["exp_avg_sq" if rule is TableAdam else "row_sum"]
        compared = ("table", table.detach(), w), ("state", state.view(rows, -1)[index], v[index])
        for name, got, expected in compared:
            relative = float((got.cpu() - expected).norm() / expected.norm())
            errors.append(Error(f"the {name} at step {t}", relative, TOLERANCE[got.dtype]))
    return errors
