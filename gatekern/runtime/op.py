"""`Op`: what an op must define, and how a call of it runs.

`Op.run` sends each call down one of three routes, according to `tracing.mode()`:

- Eager: the kernels, inside a thin autograd.Function if a gradient is needed. A registered op would
  cost the host four times as much. A CPU runs the op's pass directly, and a GPU replays a plan.
- Under torch.compile: the registered ops torch.ops.gatekern.<op> and <op>_backward, which run the
  same passes when the graph runs.
- Under any other tracer or transform, or where no kernel can take the call: the op's formula.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from . import checks, private, selection, tracing
from .backends import CpuBackend, Unavailable
from .layout import in_memory, outline, packed
from .plans import Cache, Planned
from .records import Allocator, Backend, Record, Values, empty, field_types, kernel
from .selection import forced_backend

Call = TypeVar("Call", bound=Record)

OPS: dict[str, "Op[Any]"] = {}  # the registered ops, by name
_library = torch.library.Library("gatekern", "DEF")
_new = tuple.__new__  # builds a record by position, which is quicker than its constructor


class Op(ABC, Generic[Call]):
    """A subclass gives an op's checks, formula and passes, and an instance of it is the op.

    `Call` is a NamedTuple of the op's tensors, the first of them floating, and then its options.
    The torch schema and the records of the two passes follow from it. For the call
    `Layer(x, group, scale)` with `outputs = "out", "state"` and `constants = ("group",)`, they are

        LayerForward(call, out, state)
        LayerBackward(call, grad, state, dx)

    The gradient of any result but `out` is called `grad_<result>`.
    """

    outputs: tuple[str, ...] = ("out",)  # the results, then "state" if backward reads more
    detached: tuple[str, ...] = ()  # the last results, if they take no gradient
    constants: tuple[str, ...] = ()  # the tensors of the call that get no gradient
    forward_kernels: tuple[str, ...] = ()  # "cpu", "gpu": which have a kernel for `Forward` itself
    backward_kernels: tuple[str, ...] = ()  # the same for `Backward`
    eager_only = False  # True for the optimizers' ops: no backward, and no registered op

    def __init__(self, name: str, call: type[Call]) -> None:
        fields = field_types(call)
        tensors = [field for field, (kind, _) in fields.items() if kind is Tensor]
        if tensors != list(fields)[: len(tensors)]:
            raise TypeError(f"{call.__name__} must have its tensors first")
        results = [output for output in self.outputs if output != "state"]
        grads = ["grad" if r == "out" else f"grad_{r}" for r in results if r not in self.detached]
        incoming = [*grads, *self.outputs[len(results) :]]
        self.learning = [(i, t) for i, t in enumerate(tensors) if t not in self.constants]
        self.tensors, self.results = len(tensors), len(results)
        self.differentiable, self.incoming = len(grads), len(incoming)

        gradients = [f"d{tensor}" for _, tensor in self.learning]
        self.name, self.Call = name, call
        self.Forward = _derive(call, "Forward", self.outputs, self.forward_kernels)
        self.Backward = _derive(call, "Backward", incoming + gradients, self.backward_kernels)
        self.plans, self._on_cpu = Cache(self), cache(partial(_OnCpu, self))
        if not self.eager_only:
            # A subclass for each op puts the op's name on its nodes in the autograd graph.
            function = type(name.title().replace("_", ""), (_Function,), {})
            self._apply, self.operator = private.bare_apply(function), _register(self)
            OPS[name] = self

    # What a subclass defines.

    @abstractmethod
    def check(self, c: Call) -> None:
        """Raises unless the dtypes, shapes, devices and options are right.

        It must not test a float option: a GPU plan is reused for any float, with no new check.
        """

    def indices(self, c: Call) -> list[tuple[str, Tensor, int]]:
        """The name, tensor and exclusive upper limit of each input that indexes another."""
        return []

    def past_gpu_limits(self, c: Call) -> str | None:
        """Why the GPU kernels cannot take these shapes, or None if they can."""
        return None

    @abstractmethod
    def formula(self, c: Call) -> tuple[Tensor | None, ...]:
        """The results, in plain PyTorch. This is the "reference" backend."""

    @abstractmethod
    def allocate(self, c: Call, empty: Allocator, training: bool) -> Record:
        """A `self.Forward` with empty outputs. This is also the op's fake implementation."""

    def forward(self, backend: Backend, p: Any) -> None:
        """Fills the outputs in `p`, a `self.Forward`. It is skipped if the first one is empty."""
        backend.launch(p)

    def allocate_gradient(self, c: Call, name: str, empty: Allocator) -> Tensor:
        return empty(getattr(c, name))

    def backward(self, backend: Backend, p: Any) -> None:
        """Fills the gradients in `p`, a `self.Backward`. Those that nobody needs are None.

        Where there are several results, all but one of their gradients may be None too.
        """
        backend.launch(p)

    def finish_gradients(self, c: Call, gradients: Values) -> Values:
        """Converts what `backward` wrote, say to a sparse tensor. torch.compile skips this."""
        return gradients

    # The choice of route and backend.

    def run(self, call: Call, mode: str | None = None) -> Any:
        """Checks the arguments, and returns a tuple that starts with the op's results.

        A caller that has already asked `tracing.mode()` passes the answer as `mode`.
        """
        forced, mode = forced_backend(), mode or tracing.mode()
        if mode != "eager":
            self.check(call)
            if mode == "compile" and self._compiles_to_kernels(call, forced):
                outputs = self.operator(*call, forced)
                return outputs if isinstance(outputs, tuple) else (outputs,)
        elif runner := self.plans.find(call, forced) or self.choose(call, forced):
            tensors, training = call[: self.tensors], False
            for t in tensors:
                if t is not None and t.requires_grad:
                    training = is_grad_enabled()
                    break
            if run := runner.forward(call, training):
                return self._apply((runner, run, call), *tensors) if training else run(call)
        return self.formula_pass(call)

    def prepare(self, call: Call, obstacle: str | None = None) -> Callable[[], Any]:
        """`run` in two steps, for an eager-only op: does all that can fail, and returns the rest.

        An `obstacle` is the caller's reason why no kernel can take this call.
        """
        forced, runner = forced_backend(), None
        if tracing.mode() == "eager":
            runner = self.plans.find(call, forced) or self.choose(call, forced, obstacle)
        else:
            self.check(call)
        return partial((runner and runner.forward(call, False)) or self.formula, call)

    def choose(
        self, call: Call, forced: str | None, obstacle: str | None = None
    ) -> "_OnCpu | Planned | None":
        """Checks the arguments, and returns what runs their kernels, or None for the formula."""
        first, tensors = call[0], call[: self.tensors]
        self.check(call)
        if not in_memory(tensors):
            return None
        if _has_float64(tensors):
            if forced is None:
                return None
            obstacle = "no kernel takes float64"
        elif obstacle is None:
            if forced is None and first.is_cpu and selection.DEFAULT_CPU is not None:
                return self._on_cpu(selection.DEFAULT_CPU)
            if first.is_cuda or forced in ("triton", "cuda"):
                obstacle = self.past_gpu_limits(call)
        backend = selection.choose(self.name, first.device.type, forced, obstacle)
        if isinstance(backend, CpuBackend):
            return self._on_cpu(backend)
        return None if backend is None else self.plans.add(call, forced)

    def _compiles_to_kernels(self, call: Call, forced: str | None) -> bool:
        """`choose`, as far as Dynamo can trace it. A forced backend fails when the graph runs."""
        first, tensors = call[0], call[: self.tensors]
        plain = Tensor, torch.nn.Parameter
        if any(t is not None and (type(t) not in plain or t.is_meta) for t in tensors):
            return False
        if any(isinstance(option, Tensor) for option in call[self.tensors :]):  # see checks.number
            return False
        if forced is not None:
            return forced != "reference"
        if _has_float64(tensors) or (first.is_cuda and self.past_gpu_limits(call) is not None):
            return False
        return selection.HAS_KERNELS.get(first.device.type, False)

    # The passes. `incoming` is the results' gradients and then any state, and `needs` says which of
    # the call's tensors need a gradient.

    def forward_pass(self, backend: Backend, training: bool, call: Call) -> Record:
        """Allocates and fills the outputs."""
        record = self.allocate(_packed(backend, call, self.tensors), backend.empty, training)
        if record[1].numel():
            self.forward(backend, record)
        else:  # no kernel runs, so none checks the indices
            for index in self.indices(call):
                backend.call(checks.in_range, *index)
        return record[1:]

    def allocate_gradients(self, call: Call, needs: Values, empty: Allocator) -> list[Any]:
        gradients: list[Any] = [None] * self.tensors
        for place, name in self.learning:
            if needs[place]:
                gradients[place] = self.allocate_gradient(call, name, empty)
        return gradients

    def backward_pass(self, backend: Backend, call: Call, incoming: Values, needs: Values) -> Any:
        """Returns a gradient, or None, for each of the call's tensors."""
        gradients = self.allocate_gradients(call, needs, backend.empty)
        if next(filter(torch.is_tensor, incoming)).numel():
            fields = [_packed(backend, call, self.tensors)]
            fields += _packed(backend, tuple(incoming), len(incoming))
            for place, _ in self.learning:
                fields.append(gradients[place])
            self.backward(backend, _new(self.Backward, fields))
        else:
            for gradient in filter(torch.is_tensor, gradients):
                backend.call(Tensor.zero_, gradient)
        return gradients

    def formula_pass(self, call: Call) -> Record:
        for name, index, limit in self.indices(call):
            checks.in_range(name, index, limit)
        return self.formula(call)

    def formula_gradients(self, call: Call, grads: Values, needs: Values) -> list[Any]:
        """Gradients by autograd on the formula. They can be differentiated again, or batched."""
        create_graph = is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep apart two inputs of which one is, or was computed from, the other.
            inputs = [t.view_as(t) if need else t for t, need in zip(call, needs, strict=False)]
            results: Values = self.formula(self.Call(*inputs, *call[self.tensors :]))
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


def _derive(call: type, suffix: str, tensors: Sequence[str], devices: Sequence[str]) -> Any:
    """The record of a pass: the call, then these tensors. All but the first may be None."""
    fields = [("call", call), (tensors[0], Tensor), *[(t, Tensor | None) for t in tensors[1:]]]
    record = NamedTuple(call.__name__ + suffix, fields)  # type: ignore[misc]
    record.__module__ = call.__module__  # which tells the Triton backend where its launcher is
    return kernel(*devices)(record)


def _has_float64(tensors: Values) -> bool:
    for t in tensors:  # noqa: SIM110 (a generator would double the cost)
        if t is not None and t.dtype is torch.float64:
            return True
    return False


def _packed(backend: Backend, values: Any, tensors: int) -> Any:
    """The tuple `values`, with each of its leading `tensors` in the layout that kernels read."""
    for t in values[:tensors]:
        if t is not None and not t.is_contiguous():
            inputs = [t if t is None else packed(backend, t) for t in values[:tensors]]
            return _new(type(values), (*inputs, *values[tensors:]))
    return values


class _OnCpu:
    """Runs an op's passes directly. It has the same methods as a GPU's `plans.Planned`."""

    outline = staticmethod(outline)

    def __init__(self, op: Op[Any], backend: CpuBackend) -> None:
        self.op, self.backward = op, partial(op.backward_pass, backend)
        self._forwards = [partial(op.forward_pass, backend, training) for training in (False, True)]

    def forward(self, call: Any, training: bool) -> Callable[[Any], Any]:
        return self._forwards[training]

    def repeat_backward(self, call: Any, incoming: Values, needs: Values) -> Any:
        return None


class _Function(torch.autograd.Function):
    """The eager route. Its first argument is (the runner, the runner's forward pass, the call)."""

    @staticmethod
    def forward(ctx: Any, job: Record, *tensors: Tensor | None) -> Record:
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
    def backward(ctx: Any, *grads: Any) -> Record:
        runner, options, expected = ctx.job
        op, needs, saved = runner.op, ctx.needs_input_grad[1:], ctx.saved_tensors
        call = _new(op.Call, saved[: op.tensors] + options)
        grads = grads[: op.differentiable]
        incoming = grads + saved[op.tensors :]
        eager = tracing.mode() == "eager"
        fused = eager and not is_grad_enabled()  # a kernel's gradient has no gradient of its own

        gradients = runner.repeat_backward(call, incoming, needs) if fused else None
        if gradients is None:
            if outline(saved) != expected:  # autograd does not notice `t.data = ...`
                raise RuntimeError(
                    f"the shape, dtype or device of an input of {op.name} changed between forward "
                    f"and backward, from {expected} to {outline(saved)}"
                )
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * (1 + op.tensors)
            if eager and in_memory(saved + grads) and fused:
                gradients = runner.backward(call, incoming, needs)
            if gradients is None:
                return None, *op.formula_gradients(call, grads, needs)
        return None, *op.finish_gradients(call, gradients)


def _schema(record: type) -> str:
    return ", ".join(
        f"{'SymInt' if kind is int else kind.__name__}{'?' * optional} {name}"
        for name, (kind, optional) in field_types(record).items()
        if name != "call"
    )


def _check_incoming(op: Op[Any], call: Any, incoming: Values) -> None:
    """Raises unless the incoming tensors have the shapes and dtypes that forward would have made.

    Anyone can call the registered <op>_backward, with any tensors.
    """

    def on_meta(like: Tensor, shape: Any = None, dtype: Any = None) -> Tensor:
        shape = like.shape if shape is None else shape
        return torch.empty(shape, dtype=dtype or like.dtype, device="meta")

    outputs = op.allocate(call, on_meta, True)[1:]
    expected = [
        t if t is None else (t.shape, t.dtype, call[0].device)
        for t in outputs[: op.differentiable] + outputs[op.results :]
    ]
    if outline(incoming) != expected or not in_memory(incoming):
        raise ValueError(f"incoming must be {expected}; got {outline(incoming)}")


def _register(op: Op[Any]) -> Callable[..., Any]:
    """Defines the two registered ops, and returns the forward one.

    Both take the fields of the op's call and then the name of the forced backend.
    """
    n, fields = op.tensors, len(op.Call._fields)

    def define(name: str, signature: str, real: Any, fake: Any) -> Any:
        def with_call(function: Any, *arguments: Any) -> Any:
            outputs = function(op.Call._make(arguments[:fields]), *arguments[fields:])
            return tuple(outputs) if len(outputs) > 1 else outputs[0]

        schema = f"{name}({_schema(op.Call)}, str? backend{signature}"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, lambda *a: with_call(real, *a), "CompositeExplicitAutograd")
        torch.library.register_fake(
            f"gatekern::{name}", lambda *a: with_call(fake, *a), lib=_library
        )
        return getattr(torch.ops.gatekern, name).default

    def required(found: Any) -> Any:
        if found is None:  # the graph is already compiled, so it is too late for the formula
            raise Unavailable(
                f"the compiled graph holds {op.name}, and no backend can run it; "
                "compile under use_backend('reference')"
            )
        return found

    def forward(call: Any, forced: str | None) -> Any:
        runner = required(op.plans.find(call, forced) or op.choose(call, forced))
        return required(runner.forward(call, True))(call)

    def backward(call: Any, forced: str | None, incoming: Values, needs: Values) -> Any:
        runner = required(op.plans.find(call, forced) or op.choose(call, forced))
        incoming, needs = tuple(incoming), tuple(needs)
        if len(incoming) == op.incoming and (done := runner.repeat_backward(call, incoming, needs)):
            return done
        _check_incoming(op, call, incoming)
        return required(runner.backward(call, incoming, needs))

    forward_op = define(
        op.name,
        f") -> ({_schema(op.Forward)})",
        forward,
        lambda call, _: op.allocate(call, empty, True)[1:],
    )
    backward_op = define(
        f"{op.name}_backward",
        f", Tensor?[] incoming, bool[] needs) -> ({', '.join(['Tensor?'] * n)})",
        backward,
        lambda call, _forced, _incoming, needs: op.allocate_gradients(call, needs, empty),
    )

    def setup_context(ctx: Any, inputs: Values, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.save_for_backward(*inputs[:n], *outputs[op.results :])
        ctx.mark_non_differentiable(*[t for t in outputs[op.differentiable :] if t is not None])
        ctx.others = inputs[n:]  # the options, then the backend

    def differentiate(ctx: Any, *grads: Any) -> Record:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:n]
        grads = grads[: op.differentiable]
        if is_grad_enabled():
            gradients = op.formula_gradients(op.Call(*saved[:n], *ctx.others[:-1]), grads, needs)
        else:
            gradients = backward_op(*saved[:n], *ctx.others, [*grads, *saved[n:]], list(needs))
        return *gradients, *[None] * len(ctx.others)

    torch.library.register_autograd(
        forward_op, differentiate, setup_context=setup_context, lib=_library
    )
    return forward_op
