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
    """Adam for a whole model, which updates only those rows of a table that the batch used.

    A parameter counts as a table from its first sparse gradient on. All others get PyTorch's AdamW
    step. Let g be a row's gradient, summed over its uses in the batch. Let t count all the steps,
    and k the steps since the row's last update. The row is updated by:

        v = beta2**k * v + (1 - beta2) * g**2
        w -= lr * g / (sqrt(v / (1 - beta2**t)) + eps)

    Without weight decay, that equals `torch.optim.Adam(betas=(0, beta2))` on the dense gradient. A
    rare row moves at once as far as Adam's momentum would move it over time, whereas `SparseAdam`
    moves it a tenth as far. A table's state is v, and the step of each row's last update.

    For half-precision weights, the state and the update are float32, and the weights are rounded
    stochastically, so that small updates add up. The random bits follow the step count, so runs and
    replicas repeat exactly. If a half-precision table is your own `nn.Embedding`, set its
    `weight.grad_dtype = torch.float32`, or else PyTorch cannot add its sparse gradients on a CPU.

    Parameter groups, schedulers, gradient accumulation and `GradScaler` work as usual.
    `load_state_dict` also takes the state of `Adam`, `AdamW` or `SparseAdam`. It raises ValueError
    if that run used `amsgrad`, `maximize`, or weight decay that was added to the gradient.

    Args:
        params: The parameters or parameter groups of the whole model, tables and dense ones
            together.
        lr: The learning rate. To change it between replays of a CUDA graph, pass a one-element
            tensor on the GPU.
        betas: The decay rates of the averages of the gradient and of its square. Tables have no
            momentum, so they ignore the first.
        eps: What is added to the square root in the denominator.
        weight_decay: Decoupled weight decay, as in AdamW: `w *= 1 - lr * weight_decay`. In a table
            it shrinks only the batch's rows whose g is not zero.
        max_grad_norm: If it is given, the step scales all gradients, sparse ones included, so that
            their joint 2-norm is at most this. It leaves each `grad` as it is. That also works
            under `ZeroRedundancyOptimizer` and `fully_shard`. Under `FullyShardedDataParallel`, use
            that wrapper's own `clip_grad_norm_`.

    Raises:
        ValueError: If an option is out of range, or a parameter is a table that TorchRec has
            sharded and updates itself.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.EmbeddingBag(100_000, 16, sparse=True), nn.Linear(16, 1))
        >>> optimizer = gatekern.optim.TableAdam(model.parameters(), max_grad_norm=1.0)
        >>> ids, clicks = torch.randint(100_000, (32, 39)), torch.rand(32, 1).round()
        >>> nn.functional.binary_cross_entropy_with_logits(model(ids), clicks).backward()
        >>> optimizer.step()  # updates the Linear, and at most 32 * 39 rows of the table
        >>> optimizer.zero_grad()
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
    """Adagrad for a whole model, which keeps only one number of state for each row of a table.

    It is for tables that leave no room for `TableAdam`'s state, which is as large as the table. A
    parameter counts as a table from its first sparse gradient on. All others get PyTorch's Adagrad
    step. In a table, only the rows that the batch used are updated. Let g be a row's gradient,
    summed over its uses in the batch:

        s += mean(g**2)
        w -= lr * g / (sqrt(s) + eps)

    For half-precision weights, the state and the update are float32, and the weights are rounded
    stochastically, so that small updates add up. The random bits follow the step count, so runs and
    replicas repeat exactly. If a half-precision table is your own `nn.Embedding`, set its
    `weight.grad_dtype = torch.float32`, or else PyTorch cannot add its sparse gradients on a CPU.

    Parameter groups, schedulers, gradient accumulation and `GradScaler` work as usual.
    `load_state_dict` also takes the state of `torch.optim.Adagrad`. It raises ValueError if that
    run used `lr_decay`, `maximize`, or weight decay that was added to the gradient.

    Args:
        params: The parameters or parameter groups of the whole model, tables and dense ones
            together.
        lr: The learning rate. To change it between replays of a CUDA graph, pass a one-element
            tensor on the GPU.
        eps: What is added to the square root in the denominator.
        weight_decay: Decoupled weight decay, as in AdamW: `w *= 1 - lr * weight_decay`. In a table
            it shrinks only the batch's rows whose g is not zero.
        initial_accumulator_value: The value of s before the first step.
        max_grad_norm: If it is given, the step scales all gradients, sparse ones included, so that
            their joint 2-norm is at most this. It leaves each `grad` as it is. That also works
            under `ZeroRedundancyOptimizer` and `fully_shard`. Under `FullyShardedDataParallel`, use
            that wrapper's own `clip_grad_norm_`.

    Raises:
        ValueError: If an option is out of range, or a parameter is a table that TorchRec has
            sharded and updates itself.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.EmbeddingBag(100_000, 16, sparse=True), nn.Linear(16, 1))
        >>> optimizer = gatekern.optim.RowwiseAdagrad(model.parameters(), max_grad_norm=1.0)
        >>> ids, clicks = torch.randint(100_000, (32, 39)), torch.rand(32, 1).round()
        >>> nn.functional.binary_cross_entropy_with_logits(model(ids), clicks).backward()
        >>> optimizer.step()  # updates the Linear, and at most 32 * 39 rows of the table
        >>> optimizer.zero_grad()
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
