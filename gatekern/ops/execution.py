"""Runs one pass of an op, on a backend's kernels or through its formula."""

from typing import Any

import torch
from torch import Tensor

from ..backends import selection
from ..backends.base import Backend, CompileFailure
from ..backends.cpu import CpuBackend
from ..dispatch import checks
from .layout import all_packed
from .op import Op, Values


def is_double(tensors: Values) -> bool:
    for t in tensors:  # noqa: SIM110 (a generator would double the cost)
        if t is not None and t.dtype is torch.float64:
            return True
    return False


def choose_backend(op: Op, tensors: Values, forced: str | None) -> Backend | None:
    first = tensors[0]
    if is_double(tensors):
        return selection.choose(op.name, "", forced, "no kernel takes float64") if forced else None
    if forced is None and first.is_cpu and selection.DEFAULT_CPU is not None:
        return selection.DEFAULT_CPU
    on_gpu_kernels = first.is_cuda or forced in ("triton", "cuda")
    obstacle = op.past_gpu_limits(tensors) if on_gpu_kernels else None
    return selection.choose(op.name, first.device.type, forced, obstacle)


def replacement(
    op: Op, tensors: Values, forced: str | None, failed: Backend, failure: CompileFailure
) -> Backend | None:
    """The backend that takes over from one that could not compile."""
    if forced is not None:
        raise failure
    selection.retire(failed, op.name, failure)
    return choose_backend(op, tensors, None)


def _check_indices(op: Op, tensors: Values) -> None:
    for name, index, limit in op.indices(tensors):
        checks.in_range(name, index, limit)


def formula(op: Op, tensors: Values, options: Values) -> tuple[Any, ...]:
    _check_indices(op, tensors)
    return op.reference(*tensors, *options)


def formula_gradients(
    op: Op, tensors: Values, options: Values, grads: Values, needs: Values
) -> list[Any]:
    """Gradients by autograd on the reference. They can be differentiated again, or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart two inputs of which one is, or was computed from, the other.
        inputs = [t.view_as(t) if need else t for t, need in zip(tensors, needs, strict=True)]
        results: Values = op.reference(*inputs, *options)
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


def forward(
    op: Op, backend: Backend, tensors: Values, options: Values, training: bool
) -> tuple[Any, ...]:
    outputs = op.allocate(tensors, options, training)
    empty = outputs[0].numel() == 0
    if empty or type(backend) is not CpuBackend:  # its kernels check for themselves
        _check_indices(op, tensors)
    if not empty:
        op.forward(backend, all_packed(tensors), options, outputs)
    return outputs


def backward(
    op: Op, backend: Backend, tensors: Values, options: Values, incoming: Values, needs: Values
) -> list[Any]:
    gradients = op.allocate_gradients(tensors, options, needs)
    if incoming[0].numel() == 0:
        return [g if g is None else g.zero_() for g in gradients]
    op.backward(backend, all_packed(tensors), options, all_packed(incoming), gradients)
    return gradients


def with_first_gradient(grads: Values) -> list[Tensor | None]:
    """Kernels always read the first result's gradient: zeros, if only the second has one."""
    first, *others = grads
    return [others[0].new_zeros(()).expand(others[0].shape) if first is None else first, *others]
