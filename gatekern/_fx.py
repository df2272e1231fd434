"""Symbolic tracing with torch.fx, whose proxies have no shape or dtype to check."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from torch.fx import Proxy
from torch.overrides import has_torch_function_variadic

Function = TypeVar("Function", bound=Callable[..., Any])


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
