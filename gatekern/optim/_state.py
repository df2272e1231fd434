"""The optimizers' options and state, and how both are checked, saved and loaded.

Only a gradient shows whether a parameter is a table. So every state has the keys of both kinds, and
holds the number 0 where its kind needs no tensor. Before the first step it holds only numbers.

`torch.distributed.checkpoint` loads in place: it copies each saved tensor into the one that it
finds in `state_dict()`. So `state_dict` gives a parameter that has not stepped a placeholder, with
the tensors of both kinds, and keeps it as the live state. Which of them a load has filled tells the
kind, whether or not `load_state_dict` follows.
"""

import mmap
from abc import ABC
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..distributed.private import steps_itself
from ..distributed.tensors import is_sharded
from ..ops.table_update import empty_state
from ..runtime import checks

Group = dict[str, Any]
State = dict[str, Any]

# PyTorch's options that change the result. Its others only choose an implementation.
_OTHER_RULES = "amsgrad", "maximize", "lr_decay", "momentum", "momentum_decay", "differentiable"
_OF_THE_RULE = "lr", "eps", "betas", "initial_accumulator_value"  # a loaded group must have ours
_UNFILLED = -1  # in a placeholder's rows. A row's sum of squares or last step is never negative.


def working_type(p: Tensor) -> torch.dtype:
    return torch.promote_types(p.dtype, torch.float32)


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
            raise ValueError(
                f"TableAdam and RowwiseAdagrad have no option {name}; got {name}={group[name]}"
            )


def loaded_groups(
    optimizer: torch.optim.Optimizer, loaded: dict[str, Any], keys: Collection[str]
) -> list[Group]:
    """The saved groups, if we can follow their rule. Options that they lack keep our values."""
    groups, name = list(loaded["param_groups"]), type(optimizer).__name__
    for i, (own, group) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
        lacking = [key for key in _OF_THE_RULE if key in optimizer.defaults and key not in group]
        if "max_grad_norm" in group and not lacking:
            continue
        held = {key for p in group["params"] for key in loaded["state"].get(p, ())}
        if lacking or not held <= set(keys):
            cause = f"has no {lacking[0]}" if lacking else f"holds {min(held - set(keys))}"
            raise ValueError(
                f"{name} cannot load this state, which is from another kind of optimizer: it "
                f"{cause}. Load only the model's weights, and start with a new optimizer"
            )
        refuse_other_rules(group)
        if group.get("weight_decay") and not group.get("decoupled_weight_decay"):
            raise ValueError(
                f"the saved weight_decay of {group['weight_decay']} is added to the gradient, and "
                f"{name}'s is decoupled, as in AdamW. To accept that change, set "
                "decoupled_weight_decay to True in the saved state's param_groups"
            )
        groups[i] = {key: own[key] for key in ("weight_decay", "max_grad_norm")} | group
        check_options(groups[i])
    return groups


def keep_lr_tensors(before: list[Group], after: list[Group]) -> None:
    """Copies each loaded lr into the group's lr tensor, which a scheduler or graph may hold."""
    filled: set[Tensor] = set()
    for old, new in zip(before, after, strict=True):
        if isinstance(lr := old["lr"], Tensor):
            value = torch.full_like(lr, float(new["lr"]))
            new["lr"] = value if lr in filled and not lr.equal(value) else lr.copy_(value)
            filled.add(lr)


@dataclass
class _Uncast:
    """Hides a state from `load_state_dict`, which would give it all its parameter's dtype."""

    state: State


def _lazy_zeros(p: Tensor) -> Tensor:
    """Zeros of p's shape on the CPU, in pages that take no memory until they are written."""
    dtype = working_type(p)
    pages = mmap.mmap(-1, (p.numel() + 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype)[: p.numel()].view(p.shape)


class Stateful(torch.optim.Optimizer, ABC):
    _DENSE_KEYS: tuple[str, ...]  # tensors of the parameter's shape. A table lacks the first.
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
        # Release 0.2.0 wrote an int for the last key, by which `shard` knows its checkpoints.
        return {"step": 0, **dict.fromkeys(self._DENSE_KEYS, 0), self._TABLE_KEY: 0.0}

    def _is_placeholder(self, state: State) -> bool:
        return all(torch.is_tensor(state.get(k)) for k in (self._TABLE_KEY, self._DENSE_KEYS[0]))

    def _kind(self, state: State) -> Literal["table", "dense"] | None:
        """None if the parameter has not stepped, here or in a checkpoint that filled `state`."""
        is_dense = isinstance(state.get(self._DENSE_KEYS[0]), Tensor)
        if not isinstance(rows := state.get(self._TABLE_KEY), Tensor):
            return "dense" if is_dense else None
        if not is_dense:
            return "table"
        if not state["step"]:  # a placeholder that no load has filled
            return None
        return "dense" if (rows == _UNFILLED).any() else "table"

    def _fused(self, p: Tensor) -> bool:
        """Whether PyTorch's fused step takes p. Adagrad's has no rule for sharded tensors."""
        return (p.is_cpu or p.is_cuda) and p.is_floating_point() and not is_sharded(p)

    def _step_form(self, p: Tensor, table: bool) -> tuple[torch.dtype, torch.device]:
        """The dtype and device in which p's update counts its steps."""
        device = p.device if table or self._fused(p) else torch.device("cpu")
        return torch.int32 if table else torch.float32, device

    def _step(self, p: Tensor, table: bool, count: Any = 0) -> Tensor:
        dtype, device = self._step_form(p, table)
        step = torch.empty((), dtype=dtype, device=device)
        return step.copy_(count) if isinstance(count, Tensor) else step.fill_(count)

    def _state_of(self, p: Tensor) -> State | None:
        """p's state as a step needs it, or None before its first step.

        ZeRO and an in-place load put a state there without `load_state_dict`. Its "step" then has
        another dtype or device, and the result is a converted copy.
        """
        if (kind := self._kind(state := self.state.get(p, {}))) is None:
            return None
        step, form = state.get("step"), self._step_form(p, kind == "table")
        is_ready = isinstance(step, Tensor) and (step.dtype, step.device) == form
        return state if is_ready else self._converted(p, state)

    def _converted(self, p: Tensor, saved: State) -> State:
        """A copy of the tensors of its kind, with the dtypes and devices that a step needs."""
        if (kind := self._kind(saved)) is None:
            return self._blank()
        state = self._blank() | {"step": self._step(p, kind == "table", saved.get("step", 0))}
        names = (*self._DENSE_KEYS[1:], self._TABLE_KEY) if kind == "table" else self._DENSE_KEYS
        for name in names:
            dtype = torch.int32 if name == "row_step" else working_type(p)
            state[name] = empty_state(saved[name], dtype, p.device).copy_(saved[name])
        return state

    def _placeholder(self, p: Tensor, beside_shards: bool) -> State:
        """Room for a state of either kind. PyTorch wants it on the device of any sharded state."""
        if not self._is_placeholder(state := self.state.get(p, {})):
            dtype, device = working_type(p), p.device if beside_shards else "cpu"
            state = {"step": torch.zeros((), dtype=torch.float64, device="cpu")}
            for name in self._DENSE_KEYS:
                state[name] = torch.zeros_like(p, dtype=dtype) if beside_shards else _lazy_zeros(p)
            dtype = torch.int32 if self._TABLE_KEY == "row_step" else dtype
            state[self._TABLE_KEY] = torch.empty(p.shape[:1], dtype=dtype, device=device)
        state[self._TABLE_KEY].fill_(_UNFILLED)
        return state

    def _free_placeholder(self, p: Tensor) -> None:
        """Frees the placeholder of a parameter with no gradient, as no update will replace it."""
        if self._is_placeholder(state := self.state.get(p, {})):
            self.state[p] = self._converted(p, state)

    def state_dict(self) -> dict[str, Any]:
        states = {p: self._state_of(p) for group in self.param_groups for p in group["params"]}
        beside_shards, is_new = any(map(is_sharded, states)), not any(states.values())
        for p, state in states.items():
            # A new optimizer may load a run in which a frozen parameter learnt, as MultiFS's gates.
            if state is None and (p.requires_grad or is_new):
                self.state[p] = self._placeholder(p, beside_shards)
            else:
                self.state[p] = self._blank() | (state or {})
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        before = self.param_groups

        def hide(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
            groups = loaded_groups(self, loaded, self._blank())
            # dcp.load copies a saved tensor into state[0], but puts a saved number in state["0"].
            saved, keys = loaded["state"], [key for group in groups for key in group["params"]]
            states = {k: _Uncast({**saved.get(k, {}), **saved.get(str(k), {})}) for k in keys}
            return loaded | {"state": states, "param_groups": groups}

        def restore(_: object) -> None:
            keep_lr_tensors(before, self.param_groups)
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p] = self._converted(p, self.state[p].state)

        with (
            self.register_load_state_dict_pre_hook(hide),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)
