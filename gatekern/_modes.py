"""What PyTorch is doing around a call. Every use of a private PyTorch name is in this file.

A kernel writes through raw pointers, unseen by tracers and transforms. Run under one of them, it
would leave zeros or garbage in the traced program, so those calls take the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.nn import Module, Parameter

_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing  # type: ignore[attr-defined, unused-ignore]
_function_modes = torch._C._is_torch_function_mode_enabled
_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def recording() -> bool:
    """Outside torch.compile: export, ONNX, jit.trace, make_fx or another dispatch mode is on."""
    return bool(
        _dispatch_modes() or _jit_tracing() or (_function_modes() and _key_included(_PRE_DISPATCH))
    )


def transforming() -> bool:
    """Inside torch.func or forward-mode differentiation."""
    return _transforms_active() or forward_ad._current_level >= 0


def has_memory(t: Tensor) -> bool:
    """Whether data_ptr() leads to the values, unlike in meta, batched or subclass tensors."""
    if type(t) is not Tensor and type(t) is not Parameter:
        return False
    try:
        return t.data_ptr() != 0 or (t.numel() == 0 and not t.is_meta)
    except RuntimeError:
        return False


def kernels_may_run(tensors: Sequence[Tensor | None]) -> bool:
    """Whether an eager call may hand these tensors' pointers to a kernel."""
    if recording() or transforming():
        return False
    for t in tensors:  # noqa: SIM110 (a generator would double the cost)
        if t is not None and not has_memory(t):
            return False
    return True


def registered_op_may_run(tensors: Sequence[Tensor | None]) -> bool:
    """The same question while torch.compile traces."""
    if is_exporting() or transforming():
        return False
    return all(t is None or (type(t) in (Tensor, Parameter) and not t.is_meta) for t in tensors)


def in_backward() -> bool:
    return not is_dynamo_compiling() and torch._C._current_graph_task_id() != -1


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply without its Python wrapper, which only serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
