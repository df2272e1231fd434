"""The eager door: a thin autograd.Function. A registered op would cost four times as much."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .. import _modes, _private
from . import passes
from .layout import in_memory, outline
from .op import AnyOp
from .runners import Runner


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Runner, Any, Any], *tensors: Tensor | None) -> tuple[Any, ...]:
        runner, run, call = job
        op, outputs = runner.op, run(call)
        saved = tensors + outputs[op.results :]
        ctx.save_for_backward(*saved)
        ctx.job = runner, call[op.tensors :], runner.outline(saved)
        if op.results == 1:
            return outputs[:1]
        ctx.set_materialize_grads(False)
        for t in outputs[op.differentiable : op.results]:
            if t is not None:
                ctx.mark_non_differentiable(t)
        return outputs[: op.results]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        runner, options, expected = ctx.job
        op, needs, saved = runner.op, ctx.needs_input_grad[1:], ctx.saved_tensors
        call = tuple.__new__(op.Call, saved[: op.tensors] + options)
        grads = grads[: op.differentiable]
        incoming = grads + saved[op.tensors :]
        traced = is_dynamo_compiling() or _modes.observed()
        fused = not (traced or is_grad_enabled())

        gradients = runner.repeat_backward(call, incoming, needs) if fused else None
        if gradients is None:
            if outline(saved) != expected:  # autograd does not notice `t.data = ...`
                raise RuntimeError(
                    f"the shape, dtype or device of an input of {op.name} changed between forward "
                    f"and backward, from {expected} to {outline(saved)}"
                )
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * (1 + op.tensors)
            if not traced and in_memory(saved + grads) and fused:
                gradients = runner.backward(call, incoming, needs)
            if gradients is None:
                return None, *passes.formula_gradients(op, call, grads, needs)
        return None, *op.finish_gradients(call, gradients)


def autograd_function(op: AnyOp) -> Callable[..., tuple[Any, ...]]:
    """apply((runner, its forward, call), *tensors), with the op's name on its graph nodes."""
    return _private.bare_apply(type(op.name.title().replace("_", ""), (_Function,), {}))
