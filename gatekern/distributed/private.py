"""The private names of DDP, FSDP2 and TorchRec that gatekern uses."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves as tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without its slow import of the compiler."""
    return cast(Function, torch._compile._disable_dynamo(function))


def is_flat_shard(p: torch.Tensor) -> bool:
    """Whether FullyShardedDataParallel holds this parameter, of which a rank sees a piece."""
    return getattr(p, "_fsdp_flattened", False)


def device_of(ddp: Any) -> torch.device:
    """`ddp.device`, which a DDP under construction does not have yet."""
    return ddp._module_parameters[0].device


def has_python_reducer(ddp: Any) -> bool:
    """Whether compiled hooks on the parameters reduce the gradients, in place of DDP's buckets."""
    return ddp._use_python_reducer


def is_joining(ddp: Any) -> bool:
    """Whether ranks may have uneven inputs, so that only DDP's own collectives may run."""
    return ddp._join_config.enable


_OVERRIDDEN = (
    "_ddp_init_helper",
    "register_comm_hook",
    "_pre_forward",
    "_post_forward",
    "join_hook",
    "_match_all_reduce_for_bwd_pass",
)


class Adapter(ABC):
    """Overrides some methods of one DDP instance, from the time that it is being constructed.

    A subclass fills in the abstract methods. A copy of the DDP gets a copy of its adapter.
    """

    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)  # a cycle would delay freeing the DDP's memory
        vars(ddp).update({name: getattr(self, name) for name in _OVERRIDDEN})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ddp": self.ddp}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _ddp=weakref.ref(state["_ddp"]))

    @property
    def ddp(self) -> Any:
        return self._ddp()

    @abstractmethod
    def settings(self) -> object:
        """What the reducer depends on. When that changes, the reducer is built again."""

    @abstractmethod
    def sparse_tables(self) -> Collection[torch.Tensor]:
        """The tables with sparse gradients. By itself DDP expects those of an nn.Embedding's
        parameters alone, and it has no public way to be told of others."""

    @abstractmethod
    def reduce_sparse(self, grad: torch.Tensor) -> Any:
        """A `Future` of the mean of the ranks' sparse gradients."""

    @abstractmethod
    def after_forward(self, output: Any) -> None:
        """Runs each time that the DDP's module returns."""

    @abstractmethod
    def before_join(self, **options: Any) -> None:
        """Runs on every rank, even one with no batch, when `join` is given these options."""

    def _original(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.ddp), name)(self.ddp, *args, **kwargs)

    def _ddp_init_helper(self, parameters: list[Any], known: list[bool], *others: Any) -> None:
        """Builds the reducer, which takes only one communication hook."""
        sparse, self._built_for = self.sparse_tables(), self.settings()
        expected = [yes or p in sparse for p, yes in zip(parameters, known, strict=True)]
        self._original("_ddp_init_helper", parameters, expected, *others)
        self._has_our_hook = bool(sparse)
        register = torch.distributed._register_comm_hook  # type: ignore[attr-defined]
        if sparse:  # It stays out of `_comm_hooks`, which are the user's.
            register(self.ddp.reducer, None, self._reduce_bucket)
        elif hooks := vars(self.ddp).get("_comm_hooks"):
            register(self.ddp.reducer, *reversed(hooks[0]))

    def _reduce_bucket(self, _: None, bucket: Any) -> Any:
        """Dense buckets go to the user's hook, or else to the default one."""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        if bucket.buffer().is_sparse:
            return self.reduce_sparse(bucket.buffer())
        hook, state = [*self.ddp._comm_hooks, (allreduce_hook, self.ddp.process_group)][0]
        return hook(state, bucket)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        if self._has_our_hook and not self.ddp._comm_hooks:
            self.ddp._check_comm_hook(hook)
            self.ddp._comm_hooks.append((hook, state))
        else:  # which refuses a second hook
            self._original("register_comm_hook", state, hook)

    @torch.inference_mode(False)  # an evaluation may come first, and training writes to the buckets
    def _rebuild_reducer(self) -> None:
        """Makes DDP reduce the parameters that learn now."""
        (ddp := self.ddp)._remove_autograd_hooks()
        parameters, known = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        self._ddp_init_helper(parameters, known, names, static := ddp.static_graph)
        ddp._has_rebuilt_buckets = ddp.static_graph = False
        if static:
            ddp._set_static_graph()

    @never_compiled
    def _pre_forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        if self.settings() != self._built_for:
            self._rebuild_reducer()
        return self._original("_pre_forward", *inputs, **kwargs)

    @never_compiled
    def _post_forward(self, output: Any) -> Any:
        self.after_forward(output)
        return self._original("_post_forward", output)

    def join_hook(self, **options: Any) -> Any:
        if self.settings() != self._built_for:
            self._rebuild_reducer()
        self.before_join(**options)
        return self._original("join_hook", **options)

    def _match_all_reduce_for_bwd_pass(self) -> None:
        """Runs DDP's own method, and explains its failure with a sparse table.

        A rank that has joined sends zeros like its buckets. A sparse bucket has no tensor until a
        backward pass, and again after DDP has reordered the buckets for the second one.
        """
        try:
            self._original("_match_all_reduce_for_bwd_pass")
        except RuntimeError as error:
            if "undefined Tensor" in str(error):
                error.add_note("With a sparse table, DDP's join needs two batches on every rank")
            raise


def after_backward(output: Any, call: Callable[[], None]) -> None:
    """Runs `call` at the end of a backward pass through `output`, once for each tensor in it. By
    then DDP has launched all its collectives, so every rank has the same order."""

    def queue(_: torch.Tensor) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(call)

    for t in torch.nn.parallel.distributed._find_tensors(output):
        if t.grad_fn is not None:
            t.register_hook(queue)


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
