"""The private PyTorch names that gatekern uses, apart from those of torch.distributed.

Where a version of PyTorch lacks one, we warn once and take a slower way that gives the same result.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import Module

_NO_KERNELS = "every op uses the slower 'reference' backend"


@cache
def _find(path: str, fallback: Any, cost: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        message = f"gatekern: torch {torch.__version__} has no torch.{path}, so {cost}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return fallback


def _maybe(*_: object) -> bool:
    """Stands in for a missing test of tracing or hooks. True selects the safe, slower route."""
    return True


transforms_active = _find("_C._are_functorch_transforms_active", _maybe, _NO_KERNELS)
dispatch_modes = _find("_C._len_torch_dispatch_stack", _maybe, _NO_KERNELS)
jit_tracing = _find("_C._is_tracing", _maybe, _NO_KERNELS)
function_modes = _find("_C._is_torch_function_mode_enabled", _maybe, "each call takes longer")
key_included = _find("_C._dispatch_tls_is_dispatch_key_included", _maybe, _NO_KERNELS)
PRE_DISPATCH = _find("_C.DispatchKey.PreDispatch", None, _NO_KERNELS)
if PRE_DISPATCH is None:
    key_included = _maybe
has_global_hooks = _find(
    "nn.modules.module._has_any_global_hook", _maybe, "layers call their inner layers one by one"
)
_HAS_FLAG = _find("compiler._is_exporting_flag", None, "compiled ops may be slower") is not None
_HAS_LEVELS = _find("autograd.forward_ad._current_level", None, _NO_KERNELS) is not None


def is_exporting() -> bool:
    """Whether torch.export is tracing.

    Under torch.compile 2.11, the public function always says yes.
    """
    return torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting()


def in_forward_mode() -> bool:
    return not _HAS_LEVELS or forward_ad._current_level >= 0


_graph_task = _find(
    "_C._current_graph_task_id", None, "max_grad_norm cannot refuse a step inside backward"
)


def in_backward() -> bool:
    return _graph_task is not None and _graph_task() != -1


def has_hooks(module: Module) -> bool:
    names = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, name, True) for name in names)


def contents(module: Module) -> list[dict[Any, Any]]:
    """The live dictionaries of a module's own tensors, children and forward hooks."""
    names = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
    return [getattr(module, name) for name in names]


without_function_modes = _find(
    "_C.DisableTorchFunction", partial(torch.device, "cpu"), "a ranker takes longer to pack"
)
version = attrgetter("_version")  # of a tensor, which counts the changes made to it in place


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply without its Python wrapper, which only serves torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def stream_reader() -> Callable[[int], int]:
    """A function from a CUDA device's index to its current stream."""

    def public(index: int) -> int:
        return torch.cuda.current_stream(index).cuda_stream

    if not torch.backends.cuda.is_built():
        return public
    return _find("_C._cuda_getCurrentRawStream", None, "each call takes longer") or public


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """(shape, strides, dtype) to an empty tensor, three times as fast as `torch.empty`.

    A GPU must be the current device.
    """

    def public(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    path = f"_C._dynamo.guards._empty_strided_{device.type}"
    return _find(path, None, "each call takes longer") or public


def tensor_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test for tensors of these types, layouts, dtypes, devices, shapes and strides. It may also
    refuse some that pass, as it does one tensor given twice."""
    guards = _find("_C._dynamo.guards.TensorGuards", None, "each call takes longer")
    if guards is None:
        return lambda *_: False
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


_indices = _find("Tensor._indices", None, "tables take longer to update")
_values = _find("Tensor._values", None, "tables take longer to update")


def sparse_entries(t: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values as they are stored, duplicates included."""
    if _indices and _values:
        return _indices(t), _values(t)
    t = t.coalesce()
    return t.indices(), t.values()


def onednn_linear() -> Any:
    """oneDNN's `a @ b.T`, with a bias and an activation that we leave out, or None."""
    return _find("ops.mkldnn._linear_pointwise", None, "products on AMD's CPUs may be slower")


def assert_async(holds: torch.Tensor, message: str) -> None:
    """Works in a compiled graph, and on a GPU with no waiting."""
    torch._assert_async(holds, message)


def own_hooks(module: Module) -> int:
    """How many forward hooks the module has, besides those of pruning and of sharding."""
    names, homes = ("_forward_hooks", "_forward_pre_hooks"), ("torch.nn.utils.prune", "torch.dist")
    hooks = [hook for name in names for hook in getattr(module, name, {}).values()]
    return sum(not str(getattr(hook, "__module__", "")).startswith(homes) for hook in hooks)


def unwrapped(module: Module) -> Module:
    """The module inside an activation-checkpointing wrapper, or else the module itself."""
    return getattr(module, "_checkpoint_wrapped_module", module)
