"""The torch.compile door: torch.ops.gatekern.<op>, and <op>_backward for its gradients."""

from collections.abc import Callable
from typing import Any

import torch

from ..backends import selection
from ..backends.base import Backend, CompileFailure, Unavailable
from . import execution
from .layout import outline
from .op import Op, Values

_library = torch.library.Library("gatekern", "DEF")


def _on_kernels(op: Op, tensors: Values, forced: str | None, run: Callable[[Backend], Any]) -> Any:
    backend = execution.choose_backend(op, tensors, forced)
    while backend is not None:
        try:
            return run(backend)
        except CompileFailure as failure:
            backend = execution.replacement(op, tensors, forced, backend, failure)
    raise Unavailable(
        f"the compiled graph holds {op.name}, and no backend can run it; "
        "compile under use_backend('reference')"
    )


def has_kernels(op: Op, tensors: Values, forced: str | None) -> bool:
    """Decided while tracing, so without a warning. A forced backend fails when the graph runs."""
    if forced is not None:
        return forced != "reference"
    first = tensors[0]
    if execution.is_double(tensors) or (first.is_cuda and op.past_gpu_limits(tensors) is not None):
        return False
    return selection.HAS_KERNELS.get(first.device.type, False)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gatekern::{name}", fake, lib=_library)
    return getattr(torch.ops.gatekern, name).default


def register(op: Op) -> Callable[..., Any]:
    """Returns the operator, which takes the op's tensors, its options and the forced backend."""
    n = op.tensors.count("Tensor")
    inputs = f"{op.tensors}, {op.options}, str? backend"

    def unwrapped(outputs: tuple[Any, ...]) -> Any:
        return outputs if len(outputs) > 1 else outputs[0]

    def forward(*arguments: Any) -> Any:
        tensors, (*options, forced) = arguments[:n], arguments[n:]
        op.check(tensors, options)
        return unwrapped(
            _on_kernels(
                op, tensors, forced, lambda b: execution.forward(op, b, tensors, options, True)
            )
        )

    def fake_forward(*arguments: Any) -> Any:
        return unwrapped(op.allocate(arguments[:n], arguments[n:-1], True))

    def backward(*arguments: Any) -> Any:
        tensors, (*options, forced, incoming, needs) = arguments[:n], arguments[n:]
        op.check(tensors, options)
        outputs = op.allocate(tensors, options, True)
        expected = outline(outputs[: op.differentiable] + outputs[op.results :])
        if outline(incoming) != expected:
            raise ValueError(f"incoming must be {expected}; got {outline(incoming)}")
        gradients = _on_kernels(
            op,
            tensors,
            forced,
            lambda b: execution.backward(op, b, tensors, options, incoming, needs),
        )
        return unwrapped(tuple(gradients))

    def fake_backward(*arguments: Any) -> Any:
        return unwrapped(
            tuple(op.allocate_gradients(arguments[:n], arguments[n:-3], arguments[-1]))
        )

    forward_op = _define(op.name, f"({inputs}) -> ({op.returns})", forward, fake_forward)
    backward_op = _define(
        f"{op.name}_backward",
        f"({inputs}, Tensor?[] incoming, bool[] needs) -> ({', '.join(['Tensor?'] * n)})",
        backward,
        fake_backward,
    )

    def setup_context(ctx: Any, inputs: Values, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.save_for_backward(*inputs[:n], *outputs[op.results :])
        ctx.mark_non_differentiable(*[t for t in outputs[op.differentiable :] if t is not None])
        ctx.others = inputs[n:]

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved, needs, grads = (
            ctx.saved_tensors,
            ctx.needs_input_grad[:n],
            grads[: op.differentiable],
        )
        if torch.is_grad_enabled():
            gradients = execution.formula_gradients(op, saved[:n], ctx.others[:-1], grads, needs)
        else:
            gradients = backward_op(*saved[:n], *ctx.others, [*grads, *saved[n:]], list(needs))
        return *gradients, *[None] * len(ctx.others)

    torch.library.register_autograd(
        forward_op, differentiate, setup_context=setup_context, lib=_library
    )
    return forward_op
