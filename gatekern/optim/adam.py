"""AdamW for dense parameters, and Adam without momentum for tables."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ..ops.table_update import empty_state
from ._base import Group, State, TableOptimizer
from ._gradients import working_type


def _zeros(p: Tensor) -> Tensor:
    return empty_state(p, working_type(p), p.device).zero_()


class TableAdam(TableOptimizer):
    """AdamW for a whole model, in which a table with sparse gradients costs only its batch's rows.

    With g a row's summed gradient, k the steps since the row's last update and t all the steps,
    `v = β2^k v + (1 - β2) g²` and `w -= lr g / (sqrt(v / (1 - β2^t)) + eps)`. That is
    `torch.optim.Adam(betas=(0, β2))` on the dense gradient, so no row is ever stale.

    Args:
        params: parameters or groups of them, dense and sparse together.
        betas: tables ignore the first.
        weight_decay: decoupled. On a table it shrinks only the rows that have a gradient.
        max_grad_norm: clips the norm of all the gradients together, sparse ones included.

    Example:
        >>> table = torch.nn.Embedding(1000, 16, sparse=True)
        >>> optimizer = gatekern.optim.TableAdam(table.parameters())
        >>> table(torch.randint(1000, (32, 39))).square().mean().backward()
        >>> optimizer.step()
    """

    _TABLE_KEY, _FUSED_ON = "row_step", ("cpu", "cuda")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
        )
        self._check_group(defaults)
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1); got {group['betas']}")

    def _dense_state(self, group: Group, p: Tensor) -> State:
        return {"exp_avg": _zeros(p), "exp_avg_sq": _zeros(p)}

    def _dense_step(
        self,
        group: Group,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[State],
        **how: Any,
    ) -> None:
        first, second, steps = ([s[k] for s in states] for k in ("exp_avg", "exp_avg_sq", "step"))
        beta1, beta2 = map(float, group["betas"])
        how |= {name: group[name] for name in ("lr", "eps", "weight_decay")}
        how |= {"beta1": beta1, "beta2": beta2, "amsgrad": False, "maximize": False}
        adamw(params, grads, first, second, [], steps, **how)

    def _table_state(self, group: Group, p: Tensor, dense: State) -> State:
        step = torch.as_tensor(dense.get("step", 0)).to(p.device, torch.int32, non_blocking=True)
        squares = dense["exp_avg_sq"] if dense else _zeros(p)
        row_step = empty_state(step.expand(len(p)), torch.int32, p.device).copy_(step)
        return {"step": step, "exp_avg_sq": squares, "row_step": row_step}

    def _table_fields(self, group: Group, state: State) -> dict[str, Any]:
        squares, beta = state["exp_avg_sq"], group["betas"][1]
        return {
            "squares": squares.view(len(squares), math.prod(squares.shape[1:])),
            "row_step": state["row_step"],
            "step": state["step"],
            "log_beta": math.log(beta) if beta else -1e3,
        }
