"""The two update rules. Each has one form for dense parameters and one for tables."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ..ops.table_update import empty_state
from ._base import Dense, TableOptimizer
from ._state import Group, State, working_type


def _zeros(p: Tensor) -> Tensor:
    return empty_state(p, working_type(p), p.device).zero_()


class TableAdam(TableOptimizer):
    """AdamW for a whole model, in which a table with sparse gradients costs only its batch's rows.

    With g a row's summed gradient, k the steps since the row's last update and t all the steps,
    `v = β2^k v + (1 - β2) g²` and `w -= lr g / (sqrt(v / (1 - β2^t)) + eps)`. That is
    `torch.optim.Adam(betas=(0, β2))` on the dense gradient, so no row is ever stale.

    Args:
        params: parameters or groups of them, dense and sparse together.
        lr: a number, or a tensor on the GPU, which a CUDA graph reads at each replay.
        betas: tables ignore the first.
        weight_decay: decoupled. On a table it shrinks only the rows that have a gradient.
        max_grad_norm: clips the norm of all the gradients together, sparse ones included.

    Example:
        >>> table = torch.nn.Embedding(1000, 16, sparse=True)
        >>> optimizer = gatekern.optim.TableAdam(table.parameters())
        >>> table(torch.randint(1000, (32, 39))).square().mean().backward()
        >>> optimizer.step()
    """

    _DENSE_KEYS, _TABLE_KEY = ("exp_avg", "exp_avg_sq"), "row_step"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
        )
        super().__init__(params, defaults)

    def _dense_state(self, group: Group, p: Tensor) -> State:
        return {"exp_avg": _zeros(p), "exp_avg_sq": _zeros(p)}

    def _dense_step(self, group: Group, dense: Dense, **options: Any) -> None:
        first, second, steps = (dense.state[key] for key in ("exp_avg", "exp_avg_sq", "step"))
        options["beta1"], options["beta2"] = map(float, group["betas"])
        options |= {"eps": group["eps"], "weight_decay": group["weight_decay"], "amsgrad": False}
        adamw(dense.params, dense.grads, first, second, [], steps, **options)

    def _table_state(self, group: Group, p: Tensor, dense: State | None, step: Tensor) -> State:
        squares = dense["exp_avg_sq"] if dense else _zeros(p)
        row_step = empty_state(step.expand(len(p)), torch.int32, p.device).copy_(step)
        return {"exp_avg_sq": squares, "row_step": row_step}

    def _table_fields(self, group: Group, state: State) -> dict[str, Any]:
        squares, beta = state["exp_avg_sq"], group["betas"][1]
        return {
            "squares": squares.view(len(squares), math.prod(squares.shape[1:])),
            "row_step": state["row_step"],
            "log_beta": math.log(beta) if beta else -1e3,
        }


class RowwiseAdagrad(TableOptimizer):
    """Adagrad for a whole model, in which a table with sparse gradients keeps one number per row.

    With g a row's summed gradient, `s += mean(g²)` and `w -= lr g / (sqrt(s) + eps)`.

    Args:
        params: parameters or groups of them, dense and sparse together.
        lr: a number, or a tensor on the GPU, which a CUDA graph reads at each replay.
        weight_decay: decoupled. On a table it shrinks only the rows that have a gradient.
        initial_accumulator_value: s before the first step.
        max_grad_norm: clips the norm of all the gradients together, sparse ones included.

    Example:
        >>> table = torch.nn.Embedding(1000, 16, sparse=True)
        >>> optimizer = gatekern.optim.RowwiseAdagrad(table.parameters())
        >>> table(torch.randint(1000, (32, 39))).square().mean().backward()
        >>> optimizer.step()
    """

    _DENSE_KEYS, _TABLE_KEY = ("sum",), "row_sum"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        initial_accumulator_value: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            max_grad_norm=max_grad_norm,
        )
        super().__init__(params, defaults)

    def _dense_state(self, group: Group, p: Tensor) -> State:
        value = group["initial_accumulator_value"] * (1 + 1j if p.is_complex() else 1)
        return {"sum": empty_state(p, working_type(p), p.device).fill_(value)}

    def _dense_step(self, group: Group, dense: Dense, **options: Any) -> None:
        if group["weight_decay"]:  # PyTorch's is not decoupled
            for p in dense.params:
                p.mul_(1 - options["lr"] * group["weight_decay"])
        options |= {"eps": group["eps"], "weight_decay": 0.0, "lr_decay": 0.0}
        adagrad(dense.params, dense.grads, dense.state["sum"], dense.state["step"], **options)

    def _table_state(self, group: Group, p: Tensor, dense: State | None, step: Tensor) -> State:
        if dense:
            return {"row_sum": dense["sum"].unsqueeze(-1).flatten(1).mean(1)}
        sums = empty_state(p.new_empty(()).expand(len(p)), working_type(p), p.device)
        return {"row_sum": sums.fill_(group["initial_accumulator_value"])}

    def _table_fields(self, group: Group, state: State) -> dict[str, Any]:
        return {"squares": state["row_sum"], "row_step": None, "log_beta": 0.0}
