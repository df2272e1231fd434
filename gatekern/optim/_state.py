"""A parameter's gradient, in the form that its update reads.

A group's options: which values are right, and which of another optimizer's we can follow.

The optimizers' options and state, and how both are saved and loaded.

Only a gradient shows whether a parameter is a table. So every state has the keys of both kinds, and
holds the number 0 where its kind needs no tensor. Before its first step it holds nothing else.

torch.distributed.checkpoint fills a new optimizer's `state_dict`. It copies a saved tensor into the
one that it finds, and lets a saved number replace it. So there a new state offers every tensor.
"""

import math
import mmap
from abc import ABC
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..distributed.private import steps_itself
from ..distributed.tensors import is_sharded
from ..ops.table_update import empty_state
from ..runtime import checks, private
from ..runtime.layout import in_memory


class Rows(NamedTuple):
    """Position i adds `values[i]`, a flat row, to the gradient of row `ids[i]`."""

    values: Tensor
    ids: Tensor


def working_type(p: Tensor) -> torch.dtype:
    return torch.promote_types(p.dtype, torch.float32)


def working(t: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """PyTorch's fused steps read memory in order, and keep the state in their inputs' dtype."""
    return t.to(dtype or working_type(t)).contiguous()


def rows_of(grad: Tensor) -> Rows:
    """On the CPU, an index outside the table raises here."""
    width = math.prod(grad.shape[1:])
    if not grad.is_sparse or grad.sparse_dim() == 0:
        values = (grad.to(working_type(grad)).to_dense() if grad.is_sparse else grad).reshape(
            len(grad), width
        )
        return Rows(values, torch.arange(len(grad), device=grad.device))
    indices, values = private.sparse_entries(grad)
    in_memory([indices, values])
    for index, limit in zip(indices, grad.shape, strict=False):
        checks.in_range("a sparse gradient's index", index, limit)
    count = len(values)
    if len(indices) > 1:  # single elements, as from torch.gather
        place = torch.arange(count, device=grad.device), *indices[1:]
        values = values.new_zeros(count, *grad.shape[1:]).index_put_(place, values)
    return Rows(values.reshape(count, width), indices[0])


Group = dict[str, Any]

# PyTorch's options that change the result. Its others only choose an implementation.
_OTHER_RULES = "amsgrad", "maximize", "lr_decay", "momentum", "momentum_decay", "differentiable"
_OF_THE_RULE = "lr", "eps", "betas", "initial_accumulator_value"


def check_options(group: Group) -> None:
    if isinstance(group["lr"], Tensor):
        checks.one_element("lr", group["lr"])
    for name in ("lr", "eps", "weight_decay", "initial_accumulator_value"):
        value = group.get(name, 0)
        if not getattr(value, "is_meta", False) and not value >= 0:
            raise ValueError(f"{name} must be 0 or more; got {value}")
    if (limit := group["max_grad_norm"]) is not None and not limit > 0:
        raise ValueError(f"max_grad_norm must be positive or None; got {limit}")
    if len(betas := group.get("betas", (0, 0))) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1); got {betas}")


def refuse_other_rules(group: Group) -> None:
    for name in _OTHER_RULES:
        if group.get(name):
            raise ValueError(f"the table optimizers have no option {name}; got {group[name]}")


def loaded_groups(
    optimizer: torch.optim.Optimizer, loaded: dict[str, Any], keys: Collection[str]
) -> list[Group]:
    """Where another optimizer's group lacks max_grad_norm or weight_decay, ours holds."""
    groups, name = list(loaded["param_groups"]), type(optimizer).__name__
    for i, (own, group) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
        lacking = [key for key in _OF_THE_RULE if key in optimizer.defaults and key not in group]
        if "max_grad_norm" in group and not lacking:
            continue
        held = {key for p in group["params"] for key in loaded["state"].get(p, ())}
        if lacking or not held <= set(keys):
            cause = f"has no {lacking[0]}" if lacking else f"holds {min(held - set(keys))}"
            raise ValueError(f"{name} cannot go on from another rule's state: it {cause}")
        refuse_other_rules(group)
        if group.get("weight_decay") and not group.get("decoupled_weight_decay"):
            raise ValueError(
                f"the saved weight_decay of {group['weight_decay']} is added to the gradient, and "
                f"{name}'s is decoupled. To go on with that, set the saved group's "
                "decoupled_weight_decay to True"
            )
        groups[i] = {key: own[key] for key in ("weight_decay", "max_grad_norm")} | group
        check_options(groups[i])
    return groups


def keep_lr_tensors(before: list[Group], after: list[Group]) -> None:
    """The caller may hold such a tensor, to set the rate. So the loaded value goes into it."""
    filled: set[Tensor] = set()
    for old, new in zip(before, after, strict=True):
        if isinstance(lr := old["lr"], Tensor):
            value = torch.full_like(lr, float(new["lr"]))
            new["lr"] = value if lr in filled and not lr.equal(value) else lr.copy_(value)
            filled.add(lr)


State = dict[str, Any]


@dataclass
class _Uncast:
    """Hides a state from `load_state_dict`, which would give it all its parameter's dtype."""

    state: State


def _untouched_zeros(p: Tensor) -> Tensor:
    """On the CPU, in pages that take no memory until they are written."""
    dtype = working_type(p)
    pages = mmap.mmap(-1, (p.numel() + 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype)[: p.numel()].view(p.shape)


class Stateful(torch.optim.Optimizer, ABC):
    _DENSE_KEYS: tuple[str, ...]  # tensors like the parameter. A table lacks the first.
    _TABLE_KEY: str  # a number for each row, which only a table has

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        check_options(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        check_options(self.defaults | param_group)
        refuse_other_rules(param_group)
        super().add_param_group(param_group)
        if any(map(steps_itself, self.param_groups[-1]["params"])):
            del self.param_groups[-1]
            raise ValueError(
                "TorchRec steps a sharded table inside backward, so this optimizer cannot. Choose "
                "its rule with apply_optimizer_in_backward before sharding, and leave it out here"
            )
        # PyTorch's get_state_dict takes a step of zeros if it finds no state at all.
        self.state.update({p: self._blank() for p in self.param_groups[-1]["params"]})

    def _blank(self) -> State:
        return dict.fromkeys(["step", *self._DENSE_KEYS, self._TABLE_KEY], 0)

    def _is_table(self, state: State) -> bool:
        held = state.get(self._TABLE_KEY), state.get(self._DENSE_KEYS[0])
        return isinstance(held[0], Tensor) and not isinstance(held[1], Tensor)

    def _has_stepped(self, state: State) -> bool:
        held = state.get(self._TABLE_KEY), state.get(self._DENSE_KEYS[0])
        return isinstance(held[0], Tensor) != isinstance(held[1], Tensor)

    def _fused(self, p: Tensor) -> bool:
        """PyTorch's fused Adagrad step has no rule for sharded tensors."""
        return (p.is_cpu or p.is_cuda) and p.is_floating_point() and not is_sharded(p)

    def _step_form(self, p: Tensor, table: bool) -> tuple[torch.dtype, torch.device]:
        device = p.device if table or self._fused(p) else torch.device("cpu")
        return torch.int32 if table else torch.float32, device

    def _step(self, p: Tensor, table: bool, count: Any = 0) -> Tensor:
        dtype, device = self._step_form(p, table)
        step = torch.empty((), dtype=dtype, device=device)
        return step.copy_(count) if isinstance(count, Tensor) else step.fill_(count)

    def _state_of(self, p: Tensor) -> State | None:
        """None before the first step. Wrappers put states in place without `load_state_dict`."""
        if not self._has_stepped(state := self.state.get(p, {})):
            return None
        step, form = state.get("step"), self._step_form(p, self._is_table(state))
        is_ready = isinstance(step, Tensor) and (step.dtype, step.device) == form
        return state if is_ready else self._adopted(p, state)

    def _adopted(self, p: Tensor, saved: State) -> State:
        """A copy, with the dtypes and devices that a step needs."""
        state = self._blank()
        if self._has_stepped(saved):
            for name in (*self._DENSE_KEYS, self._TABLE_KEY):
                if isinstance(t := saved.get(name), Tensor):
                    dtype = torch.int32 if name == "row_step" else working_type(p)
                    state[name] = empty_state(t, dtype, p.device).copy_(t)
            state["step"] = self._step(p, self._is_table(saved), saved.get("step", 0))
        return state

    def _offered(self, p: Tensor, beside_shards: bool) -> State:
        """Room for the state of either kind. PyTorch wants it on one device with any shards."""
        state = {
            name: torch.zeros_like(p, dtype=working_type(p))
            if beside_shards
            else _untouched_zeros(p)
            for name in self._DENSE_KEYS
        }
        dtype = torch.int32 if self._TABLE_KEY == "row_step" else working_type(p)
        rows = torch.zeros(p.shape[:1], dtype=dtype, device=p.device if beside_shards else "cpu")
        return {"step": torch.zeros((), dtype=torch.float64), **state, self._TABLE_KEY: rows}

    def state_dict(self) -> dict[str, Any]:
        def complete(_: object, saved: dict[str, Any]) -> None:
            params = [p for group in self.param_groups for p in group["params"]]
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            beside_shards = any(map(is_sharded, params))
            is_new = not any(map(self._has_stepped, saved["state"].values()))
            for key, p in zip(keys, params, strict=True):
                if self._has_stepped(state := saved["state"].pop(key, {})):
                    saved["state"][key] = self._blank() | state
                elif p.requires_grad or is_new:
                    saved["state"][key] = self._offered(p, beside_shards)
                else:  # it may learn in the new model that resumes, as MultiFS's gates do
                    saved["state"][key] = self._blank()

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        before = self.param_groups

        def hide(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
            groups = loaded_groups(self, loaded, self._blank())
            states = {key: _Uncast(state) for key, state in loaded["state"].items()}
            return loaded | {"state": states, "param_groups": groups}

        def restore(_: object) -> None:
            keep_lr_tensors(before, self.param_groups)
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p] = self._adopted(p, self.state.get(p, _Uncast({})).state)

        with (
            self.register_load_state_dict_pre_hook(hide),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)
