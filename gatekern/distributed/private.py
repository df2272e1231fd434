"""The private names of DDP, FSDP2 and TorchRec that gatekern uses."""

import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves as tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without its slow import of the compiler."""
    return cast(Function, torch._compile._disable_dynamo(function))


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_flat_shard(p: torch.Tensor) -> bool:
    """Whether FullyShardedDataParallel holds this parameter, of which a rank sees a piece."""
    return getattr(p, "_fsdp_flattened", False)


def active_ddp() -> Any:
    """The DDP whose forward is running, or None."""
    return DistributedDataParallel._active_ddp_module


def is_joining(ddp: Any) -> bool:
    """Whether ranks may have uneven inputs, so that only DDP's own collectives may run."""
    return ddp._join_config.enable


def reduces_other_parameters(ddp: Any) -> bool:
    """Whether the number of parameters that learn has changed since DDP built its reducer."""
    built_for = ddp._get_ddp_logging_data()["num_parameter_tensors"]
    return built_for != len(ddp._build_params_for_reducer()[0])


@torch.inference_mode(False)  # an evaluation may come first, and training writes to the buckets
def rebuild_reducer(ddp: Any, sparse: Collection[torch.Tensor], hook: Callable[..., Any]) -> None:
    """Makes DDP reduce the parameters that learn now. It may be called inside DDP's forward.

    Args:
        sparse: the tables with sparse gradients. By itself DDP expects those of an nn.Embedding's
            parameters alone, and it has no public way to be told of others.
        hook: the communication hook to use if there are such tables. DDP takes only one, so its
            state is the process group, the user's hook and that hook's state.
    """
    from torch._C._distributed_c10d import _register_comm_hook
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    ddp._remove_autograd_hooks()
    parameters, known = ddp._build_params_for_reducer()
    expected = [yes or p in sparse for p, yes in zip(parameters, known, strict=True)]
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, expected, names, static := ddp.static_graph)
    ddp._has_rebuilt_buckets = ddp.static_graph = False
    if static:
        ddp._set_static_graph()
    if active_ddp() is ddp and ddp.require_backward_grad_sync:  # as the old reducer was told
        ddp.reducer.prepare_for_forward()
    # Ours stays out of `_comm_hooks`, which deepcopy copies: a process group cannot be copied.
    inner, state = ddp._comm_hooks[0] if ddp._comm_hooks else (allreduce_hook, ddp.process_group)
    if sparse:
        _register_comm_hook(ddp.reducer, (ddp.process_group, inner, state), hook)
    elif ddp._comm_hooks:
        _register_comm_hook(ddp.reducer, state, inner)


def after_this_forward(ddp: Any, call: Callable[[Any], None]) -> None:
    """Runs `call(ddp)` once, when DDP's module returns. A forward hook would miss a forward that
    has already begun."""

    def once(output: Any) -> Any:
        del ddp._post_forward
        call(ddp)
        return ddp._post_forward(output)

    ddp._post_forward = never_compiled(once)


def hide_from_ddp(module: Module, names: list[str]) -> None:
    """A DDP around `module` will neither broadcast nor reduce these parameters."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names


def fully_sharded() -> list[tuple[Module, Any]]:
    """Each module that `fully_shard` has wrapped, with its mesh."""
    registry = sys.modules.get("torch.distributed._composable_state")
    found = []
    for module, reference in registry._module_state_mapping.items() if registry else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        if group := groups[0] if groups else getattr(state, "_fsdp_param_group", None):
            found.append((module, group.mesh_info.mesh))
    return found


def without_values(kind: Any, like: torch.Tensor) -> Any:
    """A tensor of the subclass `kind` with no storage, so that its class must handle every op."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, dtype=like.dtype, device=like.device
    )


def steps_itself(p: torch.Tensor) -> bool:
    """Whether TorchRec's fused kernel holds this table, which then never has a gradient."""
    inside = getattr(p, "_in_backward_optimizers", ())
    return any(type(each).__module__.startswith("torchrec.") for each in inside) and (
        type(p) is not torch.nn.Parameter
    )
