"""The eager door: a thin autograd.Function. A registered op would cost four times as much."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _modes
from ..backends.base import CompileFailure
from . import execution
from .layout import outline
from .op import Op


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor | None) -> tuple[Any, ...]:
        op, backend, _, options = ctx.call = call
        outputs = execution.forward(op, backend, tensors, options, True)
        saved = tensors + outputs[op.results :]
        ctx.save_for_backward(*saved)
        ctx.outline = outline(saved)
        if op.results == 1:
            return outputs[:1]
        ctx.set_materialize_grads(not op.skips_unused_results)
        constant = outputs[op.differentiable : op.results]
        ctx.mark_non_differentiable(*[t for t in constant if t is not None])
        return outputs[: op.results]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        op, backend, forced, options = ctx.call
        needs, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        if outline(saved) != ctx.outline:  # autograd does not notice `t.data = ...`
            raise RuntimeError(
                f"the shape, type or device of an input of {op.name} changed between forward and "
                f"backward, from {ctx.outline} to {outline(saved)}"
            )
        tensors, state = saved[: len(needs)], saved[len(needs) :]
        incoming = grads = grads[: op.differentiable]
        if grads[0] is None:
            if all(grad is None for grad in grads):
                return (None,) * (1 + len(needs))
            incoming = tuple(execution.with_first_gradient(grads))

        if torch.is_grad_enabled() or is_dynamo_compiling() or not _modes.kernels_may_run(grads):
            backend = None
        while backend is not None:
            try:
                gradients = execution.backward(
                    op, backend, tensors, options, incoming + state, needs
                )
            except CompileFailure as failure:
                backend = execution.replacement(op, tensors, forced, backend, failure)
            else:
                op.finish_gradients(tensors, options, gradients)
                return None, *gradients
        return None, *execution.formula_gradients(op, tensors, options, grads, needs)


def autograd_function(op: Op) -> Callable[..., tuple[Any, ...]]:
    """apply((op, backend, forced, options), *tensors), with the op's name on its graph nodes."""
    return _modes.bare_apply(type(type(op).__name__, (_Function,), {}))
