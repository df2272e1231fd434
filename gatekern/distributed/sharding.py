"""A whole model across processes: its tables by rows, and the rest replicated."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.fx import Proxy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..io.checkpoint import Model
from ..models.multifs.gates import Selectable
from ..models.multifs.model import MultiFS
from ..nn.masked_embedding import MaskedEmbedding
from ..nn.mlp import BatchNorm
from . import fbgemm, private, tensors
from .fbgemm import Table, collection_for, planned
from .replicas import Tables


class Sharded(DistributedDataParallel):
    """Has the model's own attributes too, such as `encode` and `select`."""

    tables: list[Table]
    rule: type

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(traced := cast(object, args), Proxy):  # TorchRec's pipelines look inside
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
        ours = "rule" not in vars(self) or name in vars(self) or name.startswith("_")
        if ours or name not in vars(self.module):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)


def _tables(model: nn.Module) -> Iterator[tuple[Any, str]]:
    for path, holder in model.named_modules():
        for name in holder._tables if isinstance(holder, Tables) else ():
            if type(table := getattr(holder, name)) is not nn.Parameter:
                raise ValueError(f"{path}.{name} is pruned, parametrised or already sharded")
            if table.dtype != torch.float32:
                raise ValueError(f"{path}.{name} is {table.dtype}, and shard needs float32 tables")
            yield holder, name


def _by_rows(model: nn.Module) -> Iterator[tuple[Any, str]]:
    """What else has a row for each id."""
    for holder in model.modules():
        if isinstance(holder, MaskedEmbedding):
            yield holder, "gates"
            if isinstance(holder, Selectable):
                yield from ((holder.selected, "value"), (holder.seen, "value"))


def _put(holder: Any, name: str, t: Tensor) -> None:
    if isinstance(old := getattr(holder, name), nn.Parameter):
        t = t if isinstance(t, nn.Parameter) else nn.Parameter(t)
        t.requires_grad_(old.requires_grad)
    setattr(holder, name, t)


def _materialise(model: nn.Module, large: list[tuple[Any, str]], device: torch.device) -> None:
    for holder, name in large:
        _put(holder, name, getattr(holder, name).detach()[:0])
    for module in model.to_empty(device=device).modules():
        getattr(module, "reset_parameters", lambda: None)()


def _distribute(model: nn.Module, rule: Any, device: torch.device) -> list[Table]:
    places, others = list(_tables(model)), list(_by_rows(model))
    whole = [getattr(*place).detach() for place in (*places, *others)]
    collections = {f"t{i}": collection_for(f"t{i}", *whole[i].shape) for i in range(len(places))}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # for rows we overwrite
        collections, tables = planned(collections, rule, device), []
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    if is_new := whole[0].is_meta:
        _materialise(model, places + others, device)
    seed = int(torch.randint(2**62, (), device="cpu")) + dist.get_rank() if is_new else 0
    generator = torch.Generator(device).manual_seed(seed)
    for (holder, name), old, (key, own) in zip(places, whole, collections.items(), strict=False):
        tables.append(table := Table(key, own, len(old), old.shape[1], mesh))
        if is_new:
            table.weight.detach().to_local().normal_(0, holder.init_std, generator=generator)
        else:
            table.weight.detach().copy_(tensors.scattered(old, mesh))
        holder.sparse = False
        _put(holder, name, table.weight)
    for (holder, name), old in zip(others, whole[len(places) :], strict=True):
        first = holder.init_logit if name == "gates" else 0
        _put(
            holder,
            name,
            tensors.filled(old, first, mesh) if is_new else tensors.scattered(old, mesh),
        )
    return tables


def _optimizer(model: Sharded, options: dict[str, Any]) -> Optimizer:
    optimizer = model.rule(model.parameters(), **options)
    if isinstance(model.module, MultiFS):
        optimizer = model.rule(model.module.parameter_groups(optimizer.defaults["lr"]), **options)

    def group_of(table: Table) -> dict[str, Any]:
        """Loading replaces the groups."""
        return next(
            g for g in optimizer.param_groups if any(p is table.weight for p in g["params"])
        )

    def keyed() -> list[tuple[int, Table]]:
        listed = enumerate(p for group in optimizer.param_groups for p in group["params"])
        return [(key, table) for key, p in listed for table in model.tables if table.weight is p]

    def before(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.enable_grad():
            loss = closure() if (closure := [*args[1:], *kwargs.values(), None][0]) else None
        for table in model.tables:
            fbgemm.check_rule(model.rule, group_of(table))
            table.hide_gradient()
        return args[:1], {"closure": lambda: loss}

    def after(*_: object) -> None:
        for table in model.tables:
            table.step()

    def save(_: object, saved: dict[str, Any]) -> None:
        for key, table in keyed():
            saved["state"][key] = {} if table.state is None else {"row_sum": table.state}

    def load(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        state = dict(saved["state"])
        for key, table in keyed():
            if (own := state.pop(key, {})) and table.state is not None:
                tensors.assign(table.state, own["row_sum"])
        return saved | {"state": state}

    for table in model.tables:
        table.start(partial(group_of, table))
    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(load)
    return optimizer


def shard(model: nn.Module, optimizer_class: type, **options: Any) -> tuple[Any, Optimizer]:
    """Puts a model's tables on TorchRec, by rows, and gives the model and its one optimizer.

    Call it on every rank. The model changes in place, and may be on the meta device. The result
    wraps it as DDP does. Given that result, it makes only a new optimizer.

    Args:
        optimizer_class: `RowwiseAdagrad` or `torch.optim.SGD`, which `options` go to.
    """
    fbgemm.check_rule(optimizer_class, options)
    optimizer_class([nn.Parameter(torch.zeros(1, device="cpu"))], **options)  # it checks them
    if isinstance(model, Sharded):
        if optimizer_class is not model.rule:
            raise ValueError(f"the model was sharded for {model.rule.__name__}: unshard it first")
        return model, _optimizer(model, options)
    if not dist.is_initialized():
        raise RuntimeError("shard needs a process group: call init_process_group first")
    if not 0 < len(list(_tables(model))) < len(list(model.parameters())):
        raise ValueError("shard needs a model with tables of gatekern's, and other parameters")
    if (device := next(model.parameters()).device).type == "meta":
        on_gpu = "nccl" in dist.get_backend()
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
    tables = _distribute(model, fbgemm.RULES[optimizer_class], device)
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.joins_ranks = True
    named = model.named_parameters(remove_duplicate=False)
    private.hide_from_ddp(model, [name for name, p in named if tensors.is_sharded(p)])
    sharded = Sharded(model)
    sharded.tables, sharded.rule = tables, optimizer_class
    return sharded, _optimizer(sharded, options)


def unshard(model: nn.Module) -> Any:
    """A plain copy of what `shard` gave, with whole tables. Call it on every rank."""
    if not (isinstance(model, Sharded) and isinstance(model.module, Model)):
        raise TypeError("unshard takes what shard gave for one of gatekern's models")
    return model.module._whole().train(model.training)
