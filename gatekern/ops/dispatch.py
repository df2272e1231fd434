"""Sends each call through one of three doors: the registered op, the reference or eager kernels."""

from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .. import _modes
from ..backends.base import CompileFailure
from ..backends.forcing import forced_backend
from . import eager, execution, registered
from .op import Op, Values


class Dispatcher:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.operator = registered.register(op)
        self.apply = eager.autograd_function(op)

    def call(self, tensors: Values, options: Values) -> tuple[Any, ...]:
        """The op's results, possibly followed by its state. The arguments have passed op.check."""
        op, forced = self.op, forced_backend()
        if is_dynamo_compiling():
            if _modes.registered_op_may_run(tensors) and registered.has_kernels(
                op, tensors, forced
            ):
                outputs = self.operator(*tensors, *options, forced)
                return outputs if isinstance(outputs, tuple) else (outputs,)
        elif _modes.kernels_may_run(tensors):
            backend = execution.choose_backend(op, tensors, forced)
            while backend is not None:
                try:
                    if is_grad_enabled():
                        for t in tensors:
                            if t is not None and t.requires_grad:
                                return self.apply((op, backend, forced, options), *tensors)
                    return execution.forward(op, backend, tensors, options, False)
                except CompileFailure as failure:
                    backend = execution.replacement(op, tensors, forced, backend, failure)
        return execution.formula(op, tensors, options)
