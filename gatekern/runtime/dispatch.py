"""Which kernels take a call: the CPU's at once, or a GPU's by a plan.

The eager door: a thin autograd.Function. A registered op would cost four times as much.

The torch.compile door: torch.ops.gatekern.<op>, and <op>_backward for its gradients.

Sends each call through one of three doors: the registered op, the reference or eager kernels.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Generic, Protocol

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import private, selection, tracing
from .backends import CpuBackend
from .layout import in_memory, outline
from .op import (
    AnyOp,
    Call,
    Op,
    allocate_gradients,
    backward_pass,
    formula_gradients,
    formula_pass,
    forward_pass,
)
from .plan_cache import Cache
from .plans import Values
from .records import Unavailable, empty, field_types
from .selection import forced_backend


class Runner(Protocol):
    op: AnyOp

    def forward(self, call: Any, training: bool) -> Callable[[Any], Any] | None:
        """What takes this call to its results and state, or None if there are no kernels."""

    def outline(self, saved: Values) -> list[object]: ...

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        """The gradients, if just such tensors have passed the checks before. Otherwise None."""

    def backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        """The gradients for tensors that have been checked, or None if there are no kernels."""


class _Direct:
    outline = staticmethod(outline)

    def __init__(self, op: AnyOp, backend: CpuBackend) -> None:
        self.op, self._backend = op, backend
        self._forwards = [
            partial(forward_pass, op, backend, training) for training in (False, True)
        ]

    def forward(self, call: Any, training: bool) -> Callable[[Any], Any]:
        return self._forwards[training]

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> None:
        return None

    def backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        return backward_pass(self.op, self._backend, call, incoming, needs)


def is_double(tensors: Values) -> bool:
    for t in tensors:  # noqa: SIM110 (a generator would double the cost)
        if t is not None and t.dtype is torch.float64:
            return True
    return False


class Runners:
    def __init__(self, op: AnyOp) -> None:
        self._op, self.cache = op, Cache(op)
        self._on_cpu = cache(partial(_Direct, op))

    def choose(self, call: Any, forced: str | None, obstacle: str | None = None) -> Runner | None:
        """For an eager call. None means the reference. An `obstacle` rules out every kernel."""
        if tracing.mode() != "eager":
            self._op.check(call)
            return None
        return self.cache.find(call, forced) or self.for_call(call, forced, obstacle)

    def prepare(self, call: Any, obstacle: str | None = None) -> Callable[[], Any]:
        """For an op with no backward: does all that can fail, and gives the pass to run."""
        runner = self.choose(call, forced_backend(), obstacle)
        return partial((runner and runner.forward(call, False)) or self._op.formula, call)

    def for_call(self, call: Any, forced: str | None, obstacle: str | None = None) -> Runner | None:
        """Checks the arguments, and asks no cache."""
        op, first, tensors = self._op, call[0], call[: self._op.tensors]
        op.check(call)
        if not in_memory(tensors):
            return None
        if is_double(tensors):
            if forced is None:
                return None
            obstacle = "no kernel takes float64"
        elif obstacle is None:
            if forced is None and first.is_cpu and selection.DEFAULT_CPU is not None:
                return self._on_cpu(selection.DEFAULT_CPU)
            if first.is_cuda or forced in ("triton", "cuda"):
                obstacle = op.past_gpu_limits(call)
        backend = selection.choose(op.name, first.device.type, forced, obstacle)
        if isinstance(backend, CpuBackend):
            return self._on_cpu(backend)
        return None if backend is None else self.cache.add(call, forced)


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
        traced = tracing.mode() != "eager"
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
                return None, *formula_gradients(op, call, grads, needs)
        return None, *op.finish_gradients(call, gradients)


def autograd_function(op: AnyOp) -> Callable[..., tuple[Any, ...]]:
    """apply((runner, its forward, call), *tensors), with the op's name on its graph nodes."""
    return private.bare_apply(type(op.name.title().replace("_", ""), (_Function,), {}))


_library = torch.library.Library("gatekern", "DEF")


def has_kernels(op: AnyOp, call: Any, forced: str | None) -> bool:
    """Decided while tracing, so without a warning. A forced backend fails when the graph runs."""
    first, tensors = call[0], call[: op.tensors]
    if tracing.mode() != "compile":
        return False
    if any(
        t is not None and (type(t) not in (Tensor, torch.nn.Parameter) or t.is_meta)
        for t in tensors
    ):
        return False
    if any(isinstance(option, Tensor) for option in call[op.tensors :]):  # see checks.number
        return False
    if forced is not None:
        return forced != "reference"
    if is_double(tensors) or (first.is_cuda and op.past_gpu_limits(call) is not None):
        return False
    return selection.HAS_KERNELS.get(first.device.type, False)


def _schema(record: type) -> str:
    return ", ".join(
        f"{'SymInt' if kind is int else kind.__name__}{'?' * optional} {name}"
        for name, (kind, optional) in field_types(record).items()
        if name != "call"
    )


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gatekern::{name}", fake, lib=_library)
    return getattr(torch.ops.gatekern, name).default


def _unwrapped(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _on_meta(
    like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    shape = like.shape if shape is None else shape
    return torch.empty(shape, dtype=dtype or like.dtype, device="meta")


def _check_incoming(op: AnyOp, call: Any, incoming: Sequence[Tensor | None]) -> None:
    outputs = op.allocate(call, _on_meta, True)[1:]
    expected = [
        t if t is None else (t.shape, t.dtype, call[0].device)
        for t in outputs[: op.differentiable] + outputs[op.results :]
    ]
    if outline(incoming) != expected or not in_memory(incoming):
        raise ValueError(f"incoming must be {expected}; got {outline(incoming)}")


def register(op: AnyOp, runners: Runners) -> Callable[..., Any]:
    """Returns the operator, which takes the fields of the op's call and the forced backend."""
    n, fields = op.tensors, len(op.Call._fields)
    inputs = f"{_schema(op.Call)}, str? backend"
    stranded = (
        f"the compiled graph holds {op.name}, and no backend can run it; "
        "compile under use_backend('reference')"
    )

    def runner_for(call: Any, forced: str | None) -> Runner:
        runner = runners.cache.find(call, forced) or runners.for_call(call, forced)
        if runner is None:
            raise Unavailable(stranded)
        return runner

    def forward(*arguments: Any) -> Any:
        call = op.Call._make(arguments[:fields])
        runner = runner_for(call, arguments[fields])
        if (run := runner.forward(call, True)) is None:
            raise Unavailable(stranded)
        return _unwrapped(run(call))

    def fake_forward(*arguments: Any) -> Any:
        return _unwrapped(op.allocate(op.Call._make(arguments[:fields]), empty, True)[1:])

    def backward(*arguments: Any) -> Any:
        call, (forced, incoming, needs) = op.Call._make(arguments[:fields]), arguments[fields:]
        incoming, needs = tuple(incoming), tuple(needs)
        runner, gradients = runner_for(call, forced), None
        if len(incoming) == op.incoming:
            gradients = runner.repeat_backward(call, incoming, needs)
        if gradients is None:
            _check_incoming(op, call, incoming)
            gradients = runner.backward(call, incoming, needs)
        if gradients is None:
            raise Unavailable(stranded)
        return _unwrapped(gradients)

    def fake_backward(*arguments: Any) -> Any:
        call = op.Call._make(arguments[:fields])
        return _unwrapped(allocate_gradients(op, call, arguments[-1], empty))

    forward_op = _define(op.name, f"({inputs}) -> ({_schema(op.Forward)})", forward, fake_forward)
    backward_op = _define(
        f"{op.name}_backward",
        f"({inputs}, Tensor?[] incoming, bool[] needs) -> ({', '.join(['Tensor?'] * n)})",
        backward,
        fake_backward,
    )

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.save_for_backward(*inputs[:n], *outputs[op.results :])
        ctx.mark_non_differentiable(*[t for t in outputs[op.differentiable :] if t is not None])
        ctx.others = inputs[n:]

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:n]
        grads = grads[: op.differentiable]
        if torch.is_grad_enabled():
            call = op.Call(*saved[:n], *ctx.others[:-1])
            gradients = formula_gradients(op, call, grads, needs)
        else:
            gradients = backward_op(*saved[:n], *ctx.others, [*grads, *saved[n:]], list(needs))
        return *gradients, *[None] * len(ctx.others)

    torch.library.register_autograd(
        forward_op, differentiate, setup_context=setup_context, lib=_library
    )
    return forward_op


OPS: dict[str, "Dispatcher[Any]"] = {}


class Dispatcher(Generic[Call]):
    def __init__(self, op: Op[Call, Any, Any]) -> None:
        self.op, self.runners = op, Runners(op)
        self.operator = register(op, self.runners)
        self._apply, self._choose = autograd_function(op), self.runners.choose
        OPS[op.name] = self

    def run(self, call: Call) -> Any:
        """Checks the arguments, and gives the op's results, possibly followed by its state."""
        op, forced = self.op, forced_backend()
        if is_dynamo_compiling():
            op.check(call)
            if has_kernels(op, call, forced):
                outputs = self.operator(*call, forced)
                return outputs if isinstance(outputs, tuple) else (outputs,)
        elif runner := self._choose(call, forced):
            tensors, training = call[: op.tensors], False
            for t in tensors:
                if t is not None and t.requires_grad:
                    training = is_grad_enabled()
                    break
            if run := runner.forward(call, training):
                return self._apply((runner, run, call), *tensors) if training else run(call)
        return formula_pass(op, call)
