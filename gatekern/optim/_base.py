"""The norm of the whole model's gradient, under wrappers that hand us a part of the model too.

What the two optimizers share: the order of a step.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, register_optimizer_step_pre_hook

from ..distributed.private import is_flat_shard
from ..distributed.tensors import is_sharded, local, whole
from ..ops.common import compute_type
from ..ops.rounding import HALF_TYPES, round_into
from ..ops.table_update import TableUpdate, prepare_update, row_gradient_norm
from ..runtime import checks, private
from ..runtime.layout import in_memory
from ._state import Group, Rows, State, Stateful, rows_of, working, working_type

_wrappers: WeakKeyDictionary[Optimizer, ref[Optimizer]] = WeakKeyDictionary()


def _notice(outer: Optimizer, *_: Any) -> None:
    if isinstance(inner := getattr(outer, "optim", None), Optimizer):
        _wrappers[inner] = ref(outer)


_watch = cache(lambda: register_optimizer_step_pre_hook(_notice))


def watch_wrappers() -> None:
    """ZeroRedundancyOptimizer gives its `optim` a rank's share of the parameters, and tells it
    nothing. Each rank has all of the gradients, and the wrapper's own groups list them."""
    if dist.is_available() and dist.is_initialized():
        _watch()


def total_norm(optimizer: Optimizer, gathered: Mapping[Tensor, Tensor | Rows]) -> Tensor:
    """`gathered` has the optimizer's own gradients."""
    if private.in_backward():
        raise RuntimeError(
            "max_grad_norm needs every gradient, and this step runs inside backward, before they "
            "all exist. Step after backward, or leave max_grad_norm out"
        )
    owner = (optimizer in _wrappers and _wrappers[optimizer]()) or optimizer
    plain, shards = list[Tensor](), list[Tensor]()
    for p in (p for group in owner.param_groups for p in group["params"]):
        if is_flat_shard(p):
            raise RuntimeError(
                "max_grad_norm would see only this rank's shards under FullyShardedDataParallel. "
                "Use that class's clip_grad_norm_, or fully_shard"
            )
        if p.grad is None:
            continue
        if (grad := gathered.get(p)) is None:
            grad = rows_of(p.grad) if p.grad.is_sparse else working(p.grad)
        if isinstance(grad, Rows):
            grad = row_gradient_norm(*grad, len(p))
        (shards if is_sharded(grad) else plain).append(grad)
    if shards:
        plain.append(whole(torch.nn.utils.get_total_norm(shards)))
    return torch.nn.utils.get_total_norm(plain)


@dataclass
class _Work:
    """One group's share of a step."""

    group: Group
    dense: dict[Tensor, Tensor]  # each parameter's gradient, as the next
    tables: dict[Tensor, Rows]
    clip: Tensor | None = None

    def clip_for(self, p: Tensor) -> Tensor | None:
        return None if self.clip is None else self.clip.to(p.device, compute_type(p))

    def lr_for(self, p: Tensor) -> Tensor | float:
        """A tensor on p's device, which kernels read, or a number that they take."""
        lr = self.group["lr"]
        if not isinstance(lr, Tensor) or (lr.is_cpu and not p.is_cpu):
            return float(lr)
        return lr.reshape(()).to(p.device, compute_type(p) if p.is_cpu else torch.float32)


def _is_captured(params: Iterable[Tensor]) -> bool:
    return any(p.is_cuda for p in params) and torch.cuda.is_current_stream_capturing()


class TableOptimizer(Stateful):
    """A parameter is a table from its first sparse gradient on, whatever gradients follow."""

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        super().__init__(params, defaults)
        watch_wrappers()

    @abstractmethod
    def _dense_state(self, group: Group, p: Tensor) -> State:
        """Without the "step"."""

    @abstractmethod
    def _dense_step(
        self,
        group: Group,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[State],
        **how: Any,
    ) -> None: ...

    @abstractmethod
    def _table_state(self, group: Group, p: Tensor, dense: State | None, step: Tensor) -> State:
        """Without the "step". It takes over from the parameter's dense steps, if there were any."""

    @abstractmethod
    def _table_fields(self, group: Group, state: State) -> dict[str, Any]:
        """This rule's fields of TableUpdate."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. If anything raises, none has changed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            (torch.compiler.disable(self._update) if is_dynamo_compiling() else self._update)()
        return loss

    def _update(self) -> None:
        work = [self._gather(group) for group in self.param_groups]
        if clipped := [w for w in work if w.group["max_grad_norm"] is not None]:
            gathered = {p: grad for w in work for p, grad in (w.dense | w.tables).items()}
            norm = total_norm(self, gathered) + 1e-6
            for w in clipped:
                w.clip = (w.group["max_grad_norm"] / norm).clamp(max=1.0)
        states: dict[Tensor, State] = {}
        updates = []
        for w in work:
            for p in w.dense:
                states[p] = self._as_dense(w.group, p)
            for p in w.tables:
                states[p] = self._as_table(w.group, p)
                updates.append(prepare_update(self._table_update(w, p, states[p])))
        if _is_captured(states):
            self._check_capture(work, states)

        self.state.update(states)  # nothing has changed before this
        for update in updates:
            update()
        for w in work:
            alike = defaultdict(list)
            for p in w.dense:
                alike[p.device, self._fused(p)].append(p)
            for (_, fused), params in alike.items():
                self._step_dense(w, params, fused)
        torch.autograd.graph.increment_version(list(states))

    def _gather(self, group: Group) -> _Work:
        work = _Work(group, {}, {})
        for p in group["params"]:
            if (grad := p.grad) is None:
                continue
            if grad.shape != p.shape:  # after `p.data = ...`
                raise checks.wrong_shape("a gradient", grad, f"{list(p.shape)}, its parameter's")
            if grad.is_sparse or self._is_table(self.state.get(p, {})):
                work.tables[p] = rows_of(grad)
            else:
                work.dense[p] = working(grad, working_type(p))
        return work

    def _as_dense(self, group: Group, p: Tensor) -> State:
        """PyTorch's fused steps check neither sizes nor storage."""
        in_memory([p])
        if (state := self._state_of(p)) is None:
            return self._blank() | self._dense_state(group, p) | {"step": self._step(p, False)}
        for name in self._DENSE_KEYS:
            checks.tensor(f"the state's {name}", state[name], [working_type(p)], p)
            checks.shape(f"the state's {name}", state[name], "its parameter's", *p.shape)
        return state

    def _as_table(self, group: Group, p: Tensor) -> State:
        if (state := self._state_of(p)) is not None and self._is_table(state):
            return state
        step = self._step(p, True, 0 if state is None else state["step"])
        return self._blank() | self._table_state(group, p, state, step) | {"step": step}

    def _check_capture(self, work: list[_Work], states: dict[Tensor, State]) -> None:
        """A CUDA graph repeats what the device did, and nothing that the host did."""
        if any(state is not self.state.get(p) for p, state in states.items()):
            problem = "each replay would make the state anew. Take a step first"
        elif any(state["step"].is_cpu for state in states.values()):
            problem = "the host counts the steps of complex, sharded and CPU parameters"
        elif any(isinstance(lr := w.group["lr"], Tensor) and lr.is_cpu for w in work):
            problem = "it would keep the present value of lr, a CPU tensor. Put that on the GPU"
        else:
            return
        raise RuntimeError(f"this step cannot be captured in a CUDA graph: {problem}")

    def _table_update(self, work: _Work, p: Tensor, state: State) -> TableUpdate:
        group, (values, index), lr = work.group, work.tables[p], work.lr_for(p)
        return TableUpdate(
            weight=p.detach(),
            values=values,
            ids=index,
            step=state["step"],
            clip=work.clip_for(p),
            lr=lr if isinstance(lr, Tensor) else None,
            fixed_lr=0.0 if isinstance(lr, Tensor) else lr,
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            **self._table_fields(group, state),
        )

    def _step_dense(self, work: _Work, params: list[Tensor], fused: bool) -> None:
        copies, grads = [working(p) for p in params], [work.dense[p] for p in params]
        grads = [g if (clip := work.clip_for(g)) is None else g * clip for g in grads]
        states = [self.state[p] for p in params]
        lr = work.lr_for(params[0])
        has_complex = not fused and any(p.is_complex() for p in params)
        self._dense_step(
            work.group, copies, grads, states, lr=lr, fused=fused or None, has_complex=has_complex
        )
        for p, copy, state in zip(params, copies, states, strict=True):
            if p.dtype in HALF_TYPES:
                round_into(local(p.detach()), local(copy), state["step"])
            elif copy is not p:
                p.copy_(copy)
