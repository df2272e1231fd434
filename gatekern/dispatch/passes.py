"""One pass of an op, on a backend's kernels or through its formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Allocator, Backend
from . import checks
from .layout import packed
from .op import AnyOp

Values = Sequence[Any]
_new = tuple.__new__  # Op has checked the order of the fields


def formula(op: AnyOp, call: Any) -> tuple[Any, ...]:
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


def forward(op: AnyOp, backend: Backend, training: bool, call: Any) -> tuple[Any, ...]:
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


def backward(op: AnyOp, backend: Backend, call: Any, incoming: Values, needs: Values) -> list[Any]:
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
