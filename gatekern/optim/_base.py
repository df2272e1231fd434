"""The step that both optimizers share: read the gradients, clip them, check everything, update.

Tables go to the `table_update` kernel, and dense parameters to PyTorch's own fused steps.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..distributed import clipping
from ..distributed.tensors import local
from ..ops.common import compute_type
from ..ops.rounding import HALF_TYPES, round_into
from ..ops.table_update import TableUpdate, prepare_update, row_gradient_norm
from ..runtime import checks, private, tracing
from ..runtime.layout import in_memory
from ._state import Group, State, Stateful, working_type


class Rows(NamedTuple):
    """A table's gradient: `values [N, width]`, of which row i is added to row `ids[i]`."""

    values: Tensor
    ids: Tensor


def _working(t: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """t as PyTorch's fused steps need it: contiguous, and in the dtype of the state."""
    return t.to(dtype or working_type(t)).contiguous()


def _rows_of(grad: Tensor) -> Rows:
    """Any gradient as `Rows`. On the CPU, an index outside the table raises here."""
    width = math.prod(grad.shape[1:])
    if not grad.is_sparse or grad.sparse_dim() == 0:
        values = grad.to(working_type(grad)).to_dense() if grad.is_sparse else grad
        return Rows(values.reshape(len(grad), width), torch.arange(len(grad), device=grad.device))
    indices, values = private.sparse_entries(grad)
    in_memory([indices, values])
    for index, limit in zip(indices, grad.shape, strict=False):
        checks.in_range("a sparse gradient's index", index, limit)
    count = len(values)
    if len(indices) > 1:  # single elements, as from torch.gather
        place = torch.arange(count, device=grad.device), *indices[1:]
        values = values.new_zeros(count, *grad.shape[1:]).index_put_(place, values)
    return Rows(values.reshape(count, width), indices[0])


class Dense(NamedTuple):
    """Dense parameters that one call of PyTorch's step updates."""

    params: list[Tensor]
    grads: list[Tensor]
    state: dict[str, list[Tensor]]  # for each key of the state, each parameter's tensor


@dataclass
class _Work:
    """One group's share of a step."""

    group: Group
    dense: dict[Tensor, Tensor]  # from each parameter to its gradient
    tables: dict[Tensor, Rows]
    clip: Tensor | None = None  # the factor by which clipping scales the gradients

    def clip_for(self, p: Tensor) -> Tensor | None:
        return None if self.clip is None else self.clip.to(p.device, compute_type(p))

    def lr_for(self, p: Tensor) -> Tensor | float:
        """The learning rate: a tensor on p's device, or a number that is passed by value."""
        lr = self.group["lr"]
        if not isinstance(lr, Tensor) or (lr.is_cpu and not p.is_cpu):
            return float(lr)
        return lr.reshape(()).to(p.device, compute_type(p) if p.is_cpu else torch.float32)


class TableOptimizer(Stateful):
    """The base of both optimizers.

    A parameter is a table from its first sparse gradient on, whatever gradients follow.
    """

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        super().__init__(params, defaults)
        clipping.watch_wrappers()

    @abstractmethod
    def _dense_state(self, group: Group, p: Tensor) -> State:
        """A dense parameter's first state, without its "step"."""

    @abstractmethod
    def _dense_step(self, group: Group, dense: Dense, **options: Any) -> None:
        """Runs PyTorch's functional step, to which `options` go."""

    @abstractmethod
    def _table_state(self, group: Group, p: Tensor, dense: State | None, step: Tensor) -> State:
        """A table's first state, without its "step". It continues `dense`, if there is one."""

    @abstractmethod
    def _table_fields(self, group: Group, state: State) -> dict[str, Any]:
        """This rule's fields of TableUpdate."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. If it raises, no parameter has changed.

        Args:
            closure: A function that computes the loss and its gradients, and returns the loss. It
                is optional, and is called before the update.

        Returns:
            What `closure` returned, or None.

        Raises:
            IndexError: If a sparse gradient names a row outside its table. On a GPU this is a
                device assertion.
            RuntimeError: If `max_grad_norm` is set and the step cannot see every gradient: inside
                backward, or under `FullyShardedDataParallel`. Also if a CUDA graph is being
                captured and could not replay this step, such as the optimizer's first.

        Example:
            >>> table = torch.nn.Embedding(1000, 16, sparse=True)
            >>> optimizer = gatekern.optim.TableAdam(table.parameters())
            >>> before = table.weight.clone()
            >>> table(torch.tensor([3, 7, 3])).sum().backward()
            >>> optimizer.step()
            >>> (table.weight != before).any(1).nonzero().flatten()  # the rows that moved
            tensor([3, 7])
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        compiled = tracing.mode() in tracing.COMPILED
        with torch.no_grad():
            (torch.compiler.disable(self._update) if compiled else self._update)()
        return loss

    def _update(self) -> None:
        work = [self._gather(group) for group in self.param_groups]
        if clipped := [w for w in work if w.group["max_grad_norm"] is not None]:
            norm = self._gradient_norm(work) + 1e-6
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
        if tracing.is_captured(*states):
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

    def _gradient_norm(self, work: list[_Work]) -> Tensor:
        """The 2-norm of all the model's gradients. Under ZeRO, `work` holds only some of them."""
        if private.in_backward():
            raise RuntimeError(
                "max_grad_norm needs every gradient, and this step runs inside backward, before "
                "they all exist. Step after backward, or leave max_grad_norm out"
            )
        gathered, parts = {p: g for w in work for p, g in (w.dense | w.tables).items()}, []
        for p in clipping.all_parameters(self):
            if p.grad is None:
                continue
            if (grad := gathered.get(p)) is None:
                grad = _rows_of(p.grad) if p.grad.is_sparse else _working(p.grad)
            parts.append(row_gradient_norm(*grad, len(p)) if isinstance(grad, Rows) else grad)
        return clipping.total_norm(parts)

    def _gather(self, group: Group) -> _Work:
        work = _Work(group, {}, {})
        for p in group["params"]:
            if (grad := p.grad) is None:
                self._free_placeholder(p)
                continue
            if grad.shape != p.shape:  # after `p.data = ...`
                raise checks.wrong_shape("a gradient", grad, f"{list(p.shape)}, its parameter's")
            if grad.is_sparse or self._kind(self.state.get(p, {})) == "table":
                work.tables[p] = _rows_of(grad)
            else:
                work.dense[p] = _working(grad, working_type(p))
        return work

    def _as_dense(self, group: Group, p: Tensor) -> State:
        """p's dense state, new if need be. PyTorch's fused steps check no size, so this does."""
        in_memory([p])
        if (state := self._state_of(p)) is None:
            return self._blank() | self._dense_state(group, p) | {"step": self._step(p, False)}
        for name in self._DENSE_KEYS:
            checks.tensor(f"the state's {name}", state[name], [working_type(p)], p)
            checks.shape(f"the state's {name}", state[name], "its parameter's", *p.shape)
        return state

    def _as_table(self, group: Group, p: Tensor) -> State:
        if (state := self._state_of(p)) is not None and self._kind(state) == "table":
            return state
        step = self._step(p, True, 0 if state is None else state["step"])
        return self._blank() | self._table_state(group, p, state, step) | {"step": step}

    def _check_capture(self, work: list[_Work], states: dict[Tensor, State]) -> None:
        """Raises if a CUDA graph could not replay this step.

        A CUDA graph repeats what the device did, and nothing that the host did.
        """
        if any(state is not self.state.get(p) for p, state in states.items()):
            problem = "each replay would reset the optimizer's state. Take a step first"
        elif any(state["step"].is_cpu for state in states.values()):
            problem = (
                "the host counts the steps of complex, sharded and CPU parameters, and a replay "
                "would not advance that count. Step outside the graph"
            )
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
        copies, grads = [_working(p) for p in params], [work.dense[p] for p in params]
        grads = [g if (clip := work.clip_for(g)) is None else g * clip for g in grads]
        state = {k: [self.state[p][k] for p in params] for k in ("step", *self._DENSE_KEYS)}
        has_complex = not fused and any(p.is_complex() for p in params)
        options = dict(lr=work.lr_for(params[0]), fused=fused or None, has_complex=has_complex)
        self._dense_step(work.group, Dense(copies, grads, state), maximize=False, **options)
        for p, copy, step in zip(params, copies, state["step"], strict=True):
            if p.dtype in HALF_TYPES:
                round_into(local(p.detach()), local(copy), step)
            elif copy is not p:
                p.copy_(copy)
