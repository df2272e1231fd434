"""`shard` and `unshard`: a model's tables divided among the ranks by rows, the rest replicated."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.fx import Proxy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer

from ..io import older
from ..io.checkpoint import Model
from ..models.multifs.model import MultiFS
from ..nn.masked_embedding import MaskedEmbedding
from ..nn.mlp import BatchNorm
from ..optim import RowwiseAdagrad
from . import private, replicas, tensors
from .sharded_table import UNSUPPORTED_OPTIONS, ShardedTable

Attribute = tuple[Any, str]  # a module, and the name of one of its tensors

_HOW_TO_SAVE = "Use torch.distributed.checkpoint on every rank, or unshard(model).save(file)"


class Sharded(DistributedDataParallel):
    """What `shard` returns. It has the model's attributes too, such as `encode` and `select`."""

    tables: list[ShardedTable]
    rule: type  # the optimizer's class

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(traced := cast(object, args), Proxy):  # TorchRec's pipelines trace with fx
            return self.module(traced[0])  # type: ignore[index]
        return super().forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        for_wrapper = "rule" not in vars(self) or name in vars(self) or name.startswith("_")
        if for_wrapper or name not in vars(self.module):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Refuses a move or a cast, and skips one that changes nothing.

        `to` rebuilds every DTensor in any case, which would detach the tables from the optimizer.
        """
        if fn(probe := self.tables[0].shard.new_empty(0)) is not probe:
            raise RuntimeError("a sharded model cannot be moved or cast: do that before shard")
        return self


def _tables(model: nn.Module) -> Iterator[Attribute]:
    for path, holder in replicas.holders(model):
        for name in holder._tables:
            if type(table := getattr(holder, name)) is not nn.Parameter:
                raise ValueError(f"{path}.{name} is pruned, parametrised or already sharded")
            if table.dtype != torch.float32:
                raise ValueError(f"{path}.{name} is {table.dtype}, and shard needs float32 tables")
            yield holder, name


def _per_id_state(model: nn.Module) -> Iterator[Attribute]:
    """The other tensors that have a row for each id: gates, and what MultiFS notes about them."""
    for holder in model.modules():
        if isinstance(holder, MaskedEmbedding):
            yield holder, "gates"
            if holder._selects:
                yield from ((holder.selected, "value"), (holder.seen, "value"))


def _replace(holder: Any, name: str, t: Tensor) -> None:
    """Sets the attribute. A parameter stays one, and stays frozen if it was."""
    if isinstance(old := getattr(holder, name), nn.Parameter):
        t = t if isinstance(t, nn.Parameter) else nn.Parameter(t)
        t.requires_grad_(old.requires_grad)
    setattr(holder, name, t)


def _mesh_and_device(device: torch.device) -> tuple[DeviceMesh, torch.device]:
    """Where a model on `device` will train. From "meta" it goes to a GPU if NCCL is in use."""
    backends = dist.get_backend_config()  # such as "cpu:gloo,cuda:nccl", even if none was named
    if device.type != "meta" and f"{device.type}:" not in backends:
        raise ValueError(f"the model is on {device}, but the process group has only {backends}")
    if (kind := device.type) == "meta":
        kind = "cuda" if "cuda:nccl" in backends else "cpu"
    # This comes first, because it selects the GPU of LOCAL_RANK if the program has chosen none.
    mesh = init_device_mesh(kind, (dist.get_world_size(),))
    if device.type == "meta":
        device = torch.device(f"cuda:{torch.cuda.current_device()}" if kind == "cuda" else "cpu")
    return mesh, device


def _distribute(model: nn.Module, mesh: DeviceMesh, device: torch.device) -> list[ShardedTable]:
    """Divides each tensor with a row per id. It takes rank 0's values, or new ones on "meta"."""
    attributes = [*_tables(model), *_per_id_state(model)]
    whole = [getattr(*attribute).detach() for attribute in attributes]
    if is_new := whole[0].is_meta:
        for attribute, t in zip(attributes, whole, strict=True):
            _replace(*attribute, t[:0])  # so that `to_empty` allocates no whole table
        for module in model.to_empty(device=device).modules():
            getattr(module, "reset_parameters", lambda: None)()
        seed = int(torch.randint(2**62, (), device="cpu")) + dist.get_rank()
        generator = torch.Generator(device).manual_seed(seed)
    tables = []
    for (holder, name), old in zip(attributes, whole, strict=True):
        first = holder.init_logit if name == "gates" else 0
        new = tensors.filled(old, first, mesh) if is_new else tensors.scattered(old, mesh)
        if name in getattr(holder, "_tables", ()):
            if is_new:
                new.to_local().normal_(0, holder.init_std, generator=generator)
            tables.append(ShardedTable(new))
            new, holder.sparse = tables[-1].weight, False  # the fetched rows' gradient is dense
        _replace(holder, name, new)
    return tables


class _Unsavable:
    """An attribute of each DTensor in a `state_dict`, which makes `torch.save` raise.

    Otherwise the usual `if rank == 0: torch.save(...)` would drop the other ranks' rows. A deep
    copy loses it, because `torch.distributed.checkpoint` may send its own copies to a process.
    """

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(f"torch.save would keep only this rank's rows. {_HOW_TO_SAVE}")

    def __deepcopy__(self, memo: Any) -> None:
        return None


def _mark_shards(_: object, state: dict[Any, Any], *others: Any) -> None:
    """A hook after the model's or the optimizer's `state_dict`."""
    for key, value in state.items():
        if isinstance(value, dict):  # an optimizer's inner dictionaries are its live state
            state[key] = copy.copy(value)
            _mark_shards(_, state[key])
        elif tensors.is_sharded(value) and not isinstance(value, nn.Parameter):
            state[key] = value.detach()
            state[key]._gatekern_unsavable = _Unsavable()


def _refuse_foreign_shards(_: object, state: dict[str, Any], *others: Any) -> None:
    """A hook before `load_state_dict`. A pickled DTensor remembers which rank saved it."""
    own = dist.get_rank(), dist.get_world_size()
    for mesh in (t.device_mesh for t in private.tree_leaves(state) if tensors.is_sharded(t)):
        if (saved := (mesh.get_coordinate()[0], mesh.size())) != own:
            found = "the state holds only the rows of rank {} of {}, and this is rank {} of {}"
            raise RuntimeError(f"{found.format(*saved, *own)}. {_HOW_TO_SAVE}")


def _check_options(options: Mapping[str, Any]) -> None:
    for name in UNSUPPORTED_OPTIONS:
        if options.get(name):
            raise ValueError(f"shard cannot run {name} on a sharded table. Leave it out")


def _optimizer(model: Sharded, options: dict[str, Any]) -> Optimizer:
    """An ordinary optimizer of all parameters, whose hooks hand the tables to `ShardedTable`."""
    optimizer: Optimizer = model.rule(model.parameters(), **options)
    if isinstance(model.module, MultiFS):
        optimizer = model.rule(model.module.parameter_groups(optimizer.defaults["lr"]), **options)

    def tables() -> list[tuple[ShardedTable, int, dict[str, Any]]]:
        """Each table with its key in the `state_dict` and its group, which loading replaces."""
        listed = enumerate((p, group) for group in optimizer.param_groups for p in group["params"])
        return [
            (t, key, group) for key, (p, group) in listed for t in model.tables if t.weight is p
        ]

    lent: list[dict[str, Any]] = []  # the last `state_dict`, which holds the live sums

    def convert_if_filled() -> None:
        """Converts the live sums if `dcp.load` has filled them, which it may do with no
        `load_state_dict` afterwards.
        """
        if not lent:
            return
        marked = older.fbgemm_states(lent.pop().get("state", {}))
        for table, _, group in tables():
            table.start_unstepped_sums(group)
            if marked:
                older.unpad_sums(table.row_sum, table.weight.shape[1])
        for state in marked:
            state["row_sum"] = 0.0

    def before_step(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        convert_if_filled()
        with torch.enable_grad():  # the closure's gradients must exist before they are hidden
            loss = closure() if (closure := [*args[1:], *kwargs.values(), None][0]) else None
        for table, _, group in tables():
            _check_options(group)
            table.hide_gradient()
        for group in optimizer.param_groups if model.rule is SGD else ():
            # On a GPU, SGD would put sharded gates and plain tensors in one call, which fails.
            if any(tensors.is_sharded(p.grad) for p in group["params"]):
                group.update(foreach=False, fused=False)
        return args[:1], {"closure": lambda: loss}

    def after_step(*_: object) -> None:
        for table, _key, group in tables():
            table.step(group)

    def save(_: object, saved: dict[str, Any]) -> None:
        convert_if_filled()
        for table, key, _ in tables():
            optimizer.state.pop(table.weight, None)  # a placeholder as large as the shard
            saved["state"][key] = {} if table.row_sum is None else {"row_sum": table.row_sum}
        lent.append(saved)

    def load(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        convert_if_filled()
        state, is_older = dict(saved["state"]), older.fbgemm_states(saved["state"])
        # The saved keys are positions, or the parameters' names after `set_optimizer_state_dict`.
        keys = dict(enumerate(key for group in saved["param_groups"] for key in group["params"]))
        for table, position, group in tables():
            key = keys.get(position)
            # dcp.load copies a saved tensor into state[0], but puts a saved number in state["0"].
            own = state.pop(key, {}) | state.pop(str(key), {})
            if own and table.row_sum is not None:
                table.load(own, group)
                if is_older and "step" not in own:  # only an unsharded optimizer counts its steps
                    older.unpad_sums(table.row_sum, table.weight.shape[1])
        return saved | {"state": state}

    for table, _, group in tables():
        table.start(model.rule, group)
    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(after_step)
    optimizer.register_state_dict_post_hook(save)
    optimizer.register_state_dict_post_hook(_mark_shards)
    optimizer.register_load_state_dict_pre_hook(_refuse_foreign_shards)
    optimizer.register_load_state_dict_pre_hook(load)
    return optimizer


def shard(model: nn.Module, optimizer_class: type, **options: Any) -> tuple[Any, Optimizer]:
    """Divides the rows of a model's embedding tables among the ranks, for tables that are too
    large for one device. The other weights are replicated, as under DDP.

    A lookup fetches the batch's distinct rows from the ranks that own them, and the optimizer's
    step sends their gradients back. The result takes the same inputs as the model, and trains as
    one process would with `sparse=True` on all the ranks' batches together, BatchNorm included.
    Gradient accumulation and learning rate schedulers work as usual.

    Call `shard` on every rank. After that, every rank must make each call of the model, in
    evaluation too, if need be with a batch of no samples. The same holds for `unshard` and for
    the model's `compact`, `ranker`, `rows` and `selection`, which all return copies.

    No rank ever holds a table's whole gradient. So `GradScaler` and `clip_grad_norm_` raise, and so
    does a loss that reads a whole table: use bfloat16 autocast, and penalise the rows that a lookup
    returns. TorchRec's `TrainPipelineSparseDist` works, but cannot exchange ids ahead of a step,
    because the model derives them inside `forward`.

    Save checkpoints with `torch.distributed.checkpoint` and its `get_state_dict`. They resume on
    any number of ranks, and the checkpoint of an unsharded run with `sparse=True` resumes here too.
    To go on without sharding, take `get_state_dict` with `full_state_dict=True`. An ordinary
    `state_dict` holds only this rank's rows, so `torch.save` refuses it, and `load_state_dict`
    refuses another rank's.

    MultiFS's gates are divided as its rows are, and its optimizer has the model's
    `parameter_groups`. A `Selection` is whole on each rank, at 1 + K bytes for each id.

    Args:
        model: one of gatekern's models, or your own module that holds such a model, a
            `FieldEmbedding` or a `MaskedEmbedding`. Its tables must be float32, and it is changed
            in place, starting from rank 0's values. Build it with `device="meta"` so that no rank
            ever holds a whole table. It is then initialised on the rank's current GPU if the
            process group has NCCL, and otherwise on the CPU. Any other model stays where it is, and
            cannot be moved or cast afterwards. Each rank's rows must fit in its device's memory.
            Given an earlier result of `shard`, only a new optimizer is made, as MultiFS needs for
            its retraining.
        optimizer_class: `gatekern.optim.RowwiseAdagrad` or `torch.optim.SGD`.
        **options: the optimizer's arguments, such as `lr`. `weight_decay`, `momentum`, `maximize`
            and `max_grad_norm` are not supported.

    Returns:
        The model in a `DistributedDataParallel` wrapper, and the one optimizer of all its
        parameters. The wrapper also has the model's attributes, such as `encode` and `select`. Each
        table is now a `[V, D]` DTensor, of which a rank holds about `V / ranks` rows.

    Raises:
        ValueError: for another optimizer or an unsupported option; if a table is not float32, or is
            pruned or parametrised; if the model has no table of gatekern's, or no other parameter;
            if the process group has no backend for the model's device; or if the ranks' fields
            differ.
        RuntimeError: if `init_process_group` has not been called.

    Example:
        This runs in one process. Under `torchrun`, `init_process_group()` needs no arguments.

        >>> import torch.distributed as dist
        >>> import torch.nn.functional as F
        >>> from gatekern.integrations.torchrec import shard
        >>> from gatekern.models import Categorical, FiBiNET
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> fields = [Categorical("user", 1000), Categorical("item", 1000)]
        >>> model = FiBiNET(fields, 16, [32], device="meta")
        >>> model, optimizer = shard(model, gatekern.optim.RowwiseAdagrad, lr=0.01)
        >>> ids, clicks = torch.randint(1000, (32, 2)), torch.rand(32).round()  # this rank's batch
        >>> F.binary_cross_entropy_with_logits(model(ids), clicks).backward()
        >>> _ = optimizer.step()
        >>> optimizer.zero_grad()
        >>> model(ids).shape
        torch.Size([32])
        >>> dist.destroy_process_group()
    """
    if optimizer_class not in (RowwiseAdagrad, SGD):
        name = getattr(optimizer_class, "__name__", type(optimizer_class).__name__)
        raise ValueError(f"shard cannot run {name} on a sharded table. Use RowwiseAdagrad or SGD")
    _check_options(options)
    # A trial optimizer refuses any other bad option before the model has changed.
    optimizer_class([nn.Parameter(torch.zeros(1, device="cpu"))], **options)
    if isinstance(model, Sharded):
        if optimizer_class is not model.rule:
            raise ValueError(f"the model was sharded for {model.rule.__name__}: unshard it first")
        return model, _optimizer(model, options)
    if not dist.is_initialized():
        raise RuntimeError("shard needs a process group: call init_process_group first")
    if not 0 < len(list(_tables(model))) < len(list(model.parameters())):
        raise ValueError("shard needs a model with tables of gatekern's, and other parameters")
    mesh, device = _mesh_and_device(next(model.parameters()).device)
    replicas.require_same_fields(model, device)
    tables = _distribute(model, mesh, device)
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.joins_ranks = True
    model.register_state_dict_post_hook(_mark_shards)
    model.register_load_state_dict_pre_hook(_refuse_foreign_shards)
    named = model.named_parameters(remove_duplicate=False)
    private.hide_from_ddp(model, [name for name, p in named if tensors.is_sharded(p)])
    sharded = Sharded(model)
    sharded.tables, sharded.rule = tables, optimizer_class
    return sharded, _optimizer(sharded, options)


def unshard(model: nn.Module) -> Any:
    """Gathers a sharded model into a plain one, which can be saved, exported or served.

    Call it on every rank. Each rank gets the whole model, so the tables must fit in its device's
    memory. The sharded model stays as it is, and can go on training.

    Args:
        model: what `shard` returned for one of gatekern's models.

    Returns:
        A model of the original class with whole `[V, D]` tables, in the same training or evaluation
        mode. It shares no memory with `model`, so further training leaves it alone.

    Raises:
        TypeError: if `model` is not a result of `shard`, or if it wraps a module of your own. Save
            such a module with `torch.distributed.checkpoint`.
        ValueError: if the model has a hook or a replaced layer, which the copy would lose.

    Example:
        This runs in one process. Under `torchrun`, `init_process_group()` needs no arguments.

        >>> import tempfile
        >>> import torch.distributed as dist
        >>> from gatekern.integrations.torchrec import shard, unshard
        >>> from gatekern.models import Categorical, FiBiNET
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> fields = [Categorical("user", 1000), Categorical("item", 1000)]
        >>> model, optimizer = shard(FiBiNET(fields, 16, [32], device="meta"), torch.optim.SGD)
        >>> plain, folder = unshard(model), tempfile.TemporaryDirectory()
        >>> if dist.get_rank() == 0:
        ...     plain.save(f"{folder.name}/model.safetensors")
        >>> dist.destroy_process_group()
        >>> gatekern.models.load(f"{folder.name}/model.safetensors").rows("user").shape
        torch.Size([1000, 16])
        >>> folder.cleanup()
    """
    if not (isinstance(model, Sharded) and isinstance(model.module, Model)):
        raise TypeError("unshard takes what shard gave for one of gatekern's models")
    return model.module._rebuilt().train(model.training)
