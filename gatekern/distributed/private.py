"""The private names of DDP, FSDP2 and TorchRec that gatekern uses."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.nn import Module

from ..runtime.private import _find


def is_flat_shard(p: torch.Tensor) -> bool:
    """Whether FullyShardedDataParallel holds this parameter, of which a rank sees a piece."""
    return getattr(p, "_fsdp_flattened", False)


def is_joining(ddp: Module) -> bool:
    """Whether ranks may have uneven inputs, so that only DDP's own collectives may run."""
    return attrgetter("_join_config.enable")(ddp)


def rebuild_ddp(ddp: Any) -> None:
    """Makes it reduce the parameters that learn now."""
    ddp._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, static := ddp.static_graph)
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    ddp._has_rebuilt_buckets = ddp.static_graph = False
    if static:
        ddp._set_static_graph()
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def wrap_ddp_hook(ddp: Any, hook: Callable[..., Any]) -> None:
    """`hook` gets the process group, the hook that DDP had and its state. DDP takes only one."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    if not ddp._comm_hooks:
        ddp.register_comm_hook((ddp.process_group, allreduce_hook, ddp.process_group), hook)
    elif ddp._comm_hooks[0][0] is not hook:
        ddp._comm_hooks = [(hook, (ddp.process_group, *ddp._comm_hooks[0]))]
        rebuild_ddp(ddp)


def hide_from_ddp(module: Module, names: list[str]) -> None:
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
    """A tensor whose class takes every op."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, dtype=like.dtype, device=like.device
    )


def steps_itself(p: torch.Tensor) -> bool:
    """Whether TorchRec's fused kernel holds this table, which then never has a gradient."""
    inside = getattr(p, "_in_backward_optimizers", ())
    return any(type(each).__module__.startswith("torchrec.") for each in inside) and (
        type(p) is not torch.nn.Parameter
    )


def tell_ddp(sparse: Callable[[Any], list[torch.Tensor]]) -> None:
    """Each new DDP asks `sparse` which parameters have sparse gradients. By itself it expects them
    of every parameter of an nn.Embedding and of no other, and has no public way to be told."""
    path = "nn.parallel.DistributedDataParallel._build_params_for_reducer"
    if build := _find(path, None, "DDP refuses sparse=True, and ranks may select other ids"):

        def told(ddp: Any) -> tuple[list[torch.Tensor], list[bool]]:
            (parameters, known), ours = build(ddp), set(sparse(ddp))
            return parameters, [yes or p in ours for p, yes in zip(parameters, known, strict=True)]

        setattr(torch.nn.parallel.DistributedDataParallel, path.rpartition(".")[2], told)
