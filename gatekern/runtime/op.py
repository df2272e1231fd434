"""What an op must define. dispatcher.py makes a differentiable, compilable function of it.

One pass of an op, on a backend's kernels or through its formula.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import checks
from .layout import packed
from .records import Allocator, Backend, Record, field_types

Call = TypeVar("Call", bound=Record)
Forward = TypeVar("Forward", bound=Record)
Backward = TypeVar("Backward", bound=Record)


class NoBackward(NamedTuple):
    """The Backward of an op that only the optimizers call."""

    call: object


class Op(ABC, Generic[Call, Forward, Backward]):
    """Three records describe an op. Their names are checked here, and give its torch schema.

    - Call: the tensors, of which the first is floating, and then the options.
    - Forward: `call`, the results, and then the `state` that backward reads, if any.
    - Backward: `call`; `grad` for the result `out` and `grad_<name>` for each other result that
      takes a gradient; `state`, if any; and `d<name>` for each tensor that can get a gradient.
    """

    def __init__(
        self, name: str, call: type[Call], forward: type[Forward], backward: type[Backward]
    ) -> None:
        self.name, self.Call, self.Forward, self.Backward = name, call, forward, backward
        kinds = field_types(call)
        tensors = [name for name, (kind, _) in kinds.items() if kind is Tensor]
        outputs, found = list(field_types(forward))[1:], list(field_types(backward))
        results = [name for name in outputs if name != "state"]
        grads = ["grad" if name == "out" else f"grad_{name}" for name in results]
        grads = grads[: sum(grad in found for grad in grads)]
        learning = [name for name in tensors if f"d{name}" in found]
        expected = ["call", *grads, *outputs[len(results) :], *[f"d{name}" for name in learning]]
        if found != expected:
            raise TypeError(f"{backward.__name__} must have the fields {expected}; got {found}")
        if tensors != list(kinds)[: len(tensors)]:
            raise TypeError(f"{call.__name__} must have its tensors first")
        self.tensors, self.results, self.differentiable = len(tensors), len(results), len(grads)
        self.incoming = len(grads) + len(outputs) - len(results)
        self.learning = [(tensors.index(name), name) for name in learning]

    @abstractmethod
    def check(self, c: Call) -> None:
        """Raises unless dtypes, shapes, devices and options are right. It reads no float."""

    def indices(self, c: Call) -> list[tuple[str, Tensor, int]]:
        """The name, tensor and limit of each input that indexes another."""
        return []

    def past_gpu_limits(self, c: Call) -> str | None:
        """Why the GPU kernels cannot take these shapes, if so."""
        return None

    @abstractmethod
    def formula(self, c: Call) -> tuple[Tensor | None, ...]:
        """The results, from gatekern.reference."""

    @abstractmethod
    def allocate(self, c: Call, empty: Allocator, training: bool) -> Forward:
        """Empty results and state. This is also the op's fake implementation."""

    def forward(self, backend: Backend, p: Forward) -> None:
        """Fills the results and the state. The first result has elements."""
        backend.launch(p)

    def allocate_gradient(self, c: Call, name: str, empty: Allocator) -> Tensor:
        return empty(getattr(c, name))

    def backward(self, backend: Backend, p: Backward) -> None:
        """Fills the gradients that are not None. Of several results' gradients, any may be None."""
        backend.launch(p)

    def finish_gradients(self, c: Call, gradients: Sequence[Any]) -> Sequence[Any]:
        """Gives the tensors' gradients their last form, outside torch.compile."""
        return gradients


AnyOp = Op[Any, Any, Any]


Values = Sequence[Any]
_new = tuple.__new__  # Op has checked the order of the fields


def formula_pass(op: AnyOp, call: Any) -> tuple[Any, ...]:
    for name, index, limit in op.indices(call):
        checks.in_range(name, index, limit)
    return op.formula(call)


def formula_gradients(op: AnyOp, call: Any, grads: Values, needs: Values) -> list[Any]:
    """Gradients by autograd on the reference. They can be differentiated again, or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart two inputs of which one is, or was computed from, the other.
        inputs = [t.view_as(t) if need else t for t, need in zip(call, needs, strict=False)]
        results: Values = op.formula(op.Call(*inputs, *call[op.tensors :]))
    used = [i for i, grad in enumerate(grads) if grad is not None]
    found = iter(
        torch.autograd.grad(
            [results[i] for i in used],
            [t for t, need in zip(inputs, needs, strict=True) if need],
            [grads[i] for i in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needs]


def _all_packed(backend: Backend, values: Any, tensors: int) -> Any:
    for t in values[:tensors]:
        if t is not None and not t.is_contiguous():
            inputs = [t if t is None else packed(backend, t) for t in values[:tensors]]
            return _new(type(values), (*inputs, *values[tensors:]))
    return values


def forward_pass(op: AnyOp, backend: Backend, training: bool, call: Any) -> tuple[Any, ...]:
    """The results, then the state."""
    record = op.allocate(_all_packed(backend, call, op.tensors), backend.empty, training)
    if record[1].numel():
        op.forward(backend, record)
    else:  # no kernel is there to check them
        for index in op.indices(call):
            backend.call(checks.in_range, *index)
    return record[1:]


def allocate_gradients(op: AnyOp, call: Any, needs: Values, empty: Allocator) -> list[Any]:
    gradients: list[Any] = [None] * op.tensors
    for place, name in op.learning:
        if needs[place]:
            gradients[place] = op.allocate_gradient(call, name, empty)
    return gradients


def backward_pass(
    op: AnyOp, backend: Backend, call: Any, incoming: Values, needs: Values
) -> list[Any]:
    """A gradient or None for each tensor. `incoming` is the results' gradients, then the state."""
    gradients = allocate_gradients(op, call, needs, backend.empty)
    if next(filter(torch.is_tensor, incoming)).numel():
        fields = [_all_packed(backend, call, op.tensors)]
        fields += _all_packed(backend, tuple(incoming), len(incoming))
        for place, _ in op.learning:
            fields.append(gradients[place])
        op.backward(backend, _new(op.Backward, fields))
    else:
        for gradient in filter(torch.is_tensor, gradients):
            backend.call(Tensor.zero_, gradient)
    return gradients
