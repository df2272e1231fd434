"""Whether PyTorch is running a call or recording it.

A kernel writes through raw pointers, which no tracer or transform can see. Run under one of them,
it would leave zeros or garbage in the traced program, so such calls take the plain formula.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Literal, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import has_torch_function_variadic

from .private import (
    PRE_DISPATCH,
    dispatch_modes,
    function_modes,
    in_forward_mode,
    is_exporting,
    jit_tracing,
    key_included,
    transforms_active,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Mode = Literal["eager", "transform", "compile", "compiled transform", "export", "jit", "trace"]

COMPILED = "compile", "compiled transform"  # the modes under torch.compile
SYMBOLIC = *COMPILED, "export"  # the modes in which a size may be a symbol, and not a number


def mode() -> Mode:
    """What PyTorch is doing around the current call, in this thread.

    `torch.compiler.is_compiling()` cannot say that: it is true in every thread while one compiles.

    - "eager": nothing. Kernels may run, and the host may read a CPU tensor's values.
    - "transform": torch.func or forward-mode differentiation. Values are real, but wrapped.
    - "compile": torch.compile, whose graph may hold our registered ops.
    - "compiled transform": torch.func or forward-mode differentiation, inside torch.compile.
    - "export": torch.export, which the ONNX exporter uses too.
    - "jit": torch.jit.trace, which the legacy ONNX exporter uses too.
    - "trace": any other recording, such as make_fx or another dispatch mode.
    """
    if is_dynamo_compiling():
        if is_exporting():
            return "export"
        return "compiled transform" if transforms_active() or in_forward_mode() else "compile"
    if jit_tracing():
        return "jit"
    if dispatch_modes() > 0 or (function_modes() and key_included(PRE_DISPATCH)):
        return "export" if is_exporting() else "trace"
    return "transform" if transforms_active() or in_forward_mode() else "eager"


def is_captured(*tensors: torch.Tensor) -> bool:
    """Whether work on any of these tensors is being recorded into a CUDA graph, and not run."""
    return any(t.is_cuda for t in tensors) and torch.cuda.is_current_stream_capturing()


def is_certain(condition: bool) -> bool:
    """Whether a condition on sizes holds for every value of their symbols. Unlike a branch on the
    condition itself, this does not tie the graph to the present sizes."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def leaf(function: Function) -> Function:
    """Makes a call with a proxy among its arguments one node, which runs when the graph does.

    `torch.fx.wrap` would do so only for callers in the function's own module.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function_variadic(*args, *kwargs.values()):  # as every proxy has
            for value in (*args, *kwargs.values()):
                if isinstance(value, Proxy):
                    return value.tracer.create_proxy("call_function", call, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile counts recompilations by code object, so each function gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, update_wrapper(call, function))
