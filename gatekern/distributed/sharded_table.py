"""One embedding table whose rows are divided among the ranks: its lookup and its update.

A lookup sends each id to the rank that owns its row, and gets the row back. Backward only records
the gradient of those rows. The optimizer's step sends the recorded gradients to the owners, and
each owner updates its shard with an ordinary sparse optimizer.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..optim import RowwiseAdagrad
from . import private, tensors

# Optimizer options that are not implemented for sharded tables, and so are refused.
UNSUPPORTED_OPTIONS = "weight_decay", "max_grad_norm", "momentum", "maximize"


class _PendingGradient(Tensor):
    """A table's `grad` between backward and the step, when no rank has its values yet.

    It lets `zero_grad` discard the recorded gradients, and refuses every other use.
    """

    recorded: list[Any]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.zero_.default:
            raise RuntimeError(
                "a sharded table's gradient cannot be read or scaled, so GradScaler and clipping "
                "do not work with shard. Use bfloat16 autocast, which needs no scaler"
            )
        args[0].recorded.clear()
        return args[0]


def _refuse_dense_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "the loss reads a sharded table directly, as a penalty on all of it does, but shard "
        "trains a table only through its lookups. Penalise the rows that the lookup returns"
    )


class ShardedTable:
    """`weight [V, D]` is the DTensor that the model holds. Every rank must call each method."""

    def __init__(self, values: Tensor) -> None:
        self.weight: Any = nn.Parameter(values)
        self.weight.register_hook(_refuse_dense_gradient)
        tensors.fetch_with(self.weight, self.fetch)
        self.shard = nn.Parameter(tensors.local(values))  # the same memory
        self.recorded: list[tuple[Tensor, list[int], list[int], Tensor]] = []

    def start(self, rule: type, group: Mapping[str, Any]) -> None:
        """Begins a new run of the optimizer class `rule`, with the table's parameter group."""
        self.recorded.clear()
        self.row_sum, self.optimizer = None, rule([self.shard])
        if rule is RowwiseAdagrad:
            self._update(self.shard.new_empty(0).long(), self.shard.detach()[:0])  # makes the state
            sums = self.optimizer.state[self.shard]["row_sum"]
            sums.fill_(group["initial_accumulator_value"])
            self.row_sum = tensors.of_shard(sums, len(self.weight), self.weight.device_mesh)

    def load(self, state: Mapping[str, Any], group: Mapping[str, Any]) -> None:
        """Takes `row_sum` from the table's state in a sharded or an unsharded optimizer.

        Args:
            group: the table's parameter group, which gives the sums if it had not stepped.
        """
        sums = state.get("row_sum")
        if "step" in state and not state["step"]:
            sums = None
        elif isinstance(state.get("sum"), Tensor):  # the table had dense gradients
            sums = state["sum"].mean(1)
        elif not isinstance(sums, Tensor) and self.weight.requires_grad:
            raise ValueError(
                "the checkpoint has no sum for each row of a table, which was frozen or trained "
                "with sparse=False. Load it into an unsharded optimizer, and give that one's "
                "state_dict() to load_state_dict"
            )
        if isinstance(sums, Tensor):
            tensors.assign(self.row_sum, sums)
            self.start_unstepped_sums(group)
        else:
            tensors.local(self.row_sum).fill_(group["initial_accumulator_value"])

    def start_unstepped_sums(self, group: Mapping[str, Any]) -> None:
        """Replaces the negative sums that an unsharded optimizer saves before its first step."""
        if self.row_sum is not None:
            own = tensors.local(self.row_sum)
            own.masked_fill_(own < 0, group["initial_accumulator_value"])

    def fetch(self, ids: Tensor) -> Tensor:
        """The rows `[N, D]` of `ids [N]`, which are distinct and ascending."""
        own, per_reader, per_owner = tensors.at_owners(self.weight, ids)
        rows = tensors.exchanged(self.shard.detach().index_select(0, own), per_reader, per_owner)
        if torch.is_grad_enabled() and self.weight.requires_grad:
            rows.requires_grad_().register_hook(partial(self._record, own, per_owner, per_reader))
        return rows

    def _record(self, own: Tensor, sent: list[int], received: list[int], grad: Tensor) -> None:
        self.hide_gradient()
        self.recorded.append((own, sent, received, grad))
        self.weight.grad = private.without_values(_PendingGradient, self.weight)
        self.weight.grad.recorded = self.recorded

    def hide_gradient(self) -> None:
        """Sets `weight.grad` to None. If `zero_grad` already has, the recorded gradients go too."""
        if self.weight.grad is None:
            self.recorded.clear()
        self.weight.grad = None

    @torch.no_grad()
    def step(self, group: Mapping[str, Any]) -> None:
        """Applies the recorded gradients, averaged over the ranks, with the group's options."""
        if not self.recorded:
            return
        ids = torch.cat([own for own, *_ in self.recorded])
        grads = [tensors.exchanged(grad, *counts) for _, *counts, grad in self.recorded]
        self.recorded.clear()
        self.optimizer.param_groups[0].update(lr=group["lr"], eps=group.get("eps", 0))
        self._update(ids, torch.cat(grads).div_(dist.get_world_size()))

    def _update(self, ids: Tensor, grads: Tensor) -> None:
        shape = self.shard.shape
        self.shard.grad = torch.sparse_coo_tensor(ids[None], grads, shape, check_invariants=False)
        self.optimizer.step()
        self.shard.grad = None
