"""Which optimizers FBGEMM runs exactly. TorchRec leaves a sharded table's update to it.

One of a model's tables, by rows on TorchRec.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import embedding, embeddingbag, utils
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingEnv

from ..optim import RowwiseAdagrad, TableAdam
from . import private, tensors

RULES = {
    RowwiseAdagrad: EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    torch.optim.SGD: EmbOptimType.EXACT_SGD,
}


def check_rule(optimizer_class: Any, options: Mapping[str, Any], *others: str) -> None:
    if optimizer_class not in RULES:
        name = getattr(optimizer_class, "__name__", type(optimizer_class).__name__)
        raise ValueError(
            f"TorchRec cannot run {name} exactly on a sharded table. Use RowwiseAdagrad or SGD"
        )
    for name in ("weight_decay", "max_grad_norm", "momentum", "maximize", *others):
        if options.get(name):
            raise ValueError(f"TorchRec cannot run {name} exactly on a sharded table. Leave it out")


def _merged(shared: Any = None, own: Any = None) -> dict[str, Any]:
    """A table's options for FBGEMM, from those given to `apply_optimizer_in_backward`."""
    if own and own.get("optimizer") in (RowwiseAdagrad, TableAdam):
        check_rule(own["optimizer"], own, "initial_accumulator_value")
        rule = {"learning_rate": own.get("lr", 1e-2), "eps": own.get("eps", 1e-8)}
        own = rule | {"optimizer": RULES[RowwiseAdagrad]}
    return utils.merge_fused_params(shared, own)


def unchosen(collection: Any) -> list[str]:
    """The sharded tables that FBGEMM would step by its own default."""
    return [
        name
        for sharding in getattr(collection, "_sharding_type_to_sharding", {}).values()
        for groups in sharding._grouped_embedding_configs_per_rank
        for group in groups
        for name in group.table_names()
        if group.compute_kernel.value != "dense"
        and not {"optimizer", "learning_rate"} & {*(group.fused_params or ())}
    ]


# TorchRec has no public way to learn of another optimizer.
utils._OPTIMIZER_CLASS_TO_EMB_OPT_TYPE.update({kind: kind for kind in (RowwiseAdagrad, TableAdam)})
embedding.merge_fused_params = embeddingbag.merge_fused_params = _merged


_ALIGNMENT = 4  # of FBGEMM's widths


def collection_for(name: str, rows: int, width: int) -> EmbeddingCollection:
    padded = width + -width % _ALIGNMENT
    config = EmbeddingConfig(num_embeddings=rows, embedding_dim=padded, name=name)
    return EmbeddingCollection([config], torch.device("meta"))


def planned(collections: Mapping[str, Any], rule: Any, device: torch.device) -> dict[str, Any]:
    """Each table is cut by rows, as any other way would change the rule or leave it whole."""
    sharder = EmbeddingCollectionSharder({"optimizer": rule})
    allowed = {"sharding_types": ["row_wise"], "compute_kernels": ["fused", "fused_uvm"]}
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), device.type, local_world_size=dist.get_world_size()),
        batch_size=1,
        constraints={name: ParameterConstraints(**allowed) for name in collections},
    )
    plan = planner.collective_plan(nn.ModuleDict(collections), [sharder], dist.group.WORLD)
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    return {
        name: sharder.shard(collection, plan.get_plan_for_module(name), env, device)
        for name, collection in collections.items()
    }


class _Waiting(Tensor):
    """A table's `grad` while its gradient is spread over the ranks. It can only be dropped."""

    waiting: list[Any]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.zero_.default:
            raise RuntimeError(
                "a sharded table's gradient cannot be read or scaled, so GradScaler and clipping "
                "do not work with shard. Use bfloat16 autocast, which needs no scaler"
            )
        args[0].waiting.clear()
        return args[0]


class Table:
    """FBGEMM steps inside backward. So a lookup's gradient waits here until the optimizer's step,
    which sums all that have come, as a gradient of any other parameter is."""

    def __init__(self, name: str, collection: Any, rows: int, width: int, mesh: Any) -> None:
        self.name, self.collection, self.width = name, collection, width
        self.kernel = next(
            module
            for module in collection._lookups[0].modules()
            if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen)
        )
        (memory,) = self.kernel.split_embedding_weights()
        self.padded = memory.shape[1]
        self.weight: Any = nn.Parameter(tensors.of_shard(memory.zero_()[:, :width], rows, mesh))
        (state,) = self.kernel.split_optimizer_states() or [[]]
        self.state = tensors.of_shard(state[0], rows, mesh) if state else None
        self.waiting: list[tuple[Any, ...]] = []  # ids, their rows, the rule and the gradient
        tensors.fetch_with(self.weight, self.fetch)

    def start(self, group: Callable[[], Mapping[str, Any]]) -> None:
        """For a new optimizer. `group` gives the table's options as they are at that time."""
        self.group = group
        self.waiting.clear()
        if self.state is not None:
            first = group()["initial_accumulator_value"] * self.width / self.padded
            self.state.to_local().fill_(first)

    def _rule(self) -> tuple[float, float]:
        """The padding's zeros lower a row's mean square, and the factor undoes that."""
        factor = 1.0 if self.state is None else (self.width / self.padded) ** 0.5
        return factor * float(self.group()["lr"]), factor * self.group().get("eps", 0.0)

    def _looked_up(self, ids: Tensor) -> Tensor:
        """Backward will step by the options that forward saw."""
        lr, eps = self._rule()
        self.kernel.set_learning_rate(lr)
        self.kernel.optimizer_args = self.kernel.optimizer_args._replace(eps=eps)
        features = KeyedJaggedTensor([self.name], ids, lengths=ids.new_full([1], len(ids)))
        return self.collection(features)[self.name].values()

    def fetch(self, ids: Tensor) -> Tensor:
        lookup = ids, self._looked_up(ids), self._rule()
        rows = lookup[1].detach()[:, : self.width].contiguous()
        if torch.is_grad_enabled() and self.weight.requires_grad:
            rows.requires_grad_().register_hook(partial(self._receive, lookup))
        return rows

    def _receive(self, lookup: tuple[Any, ...], grad: Tensor) -> None:
        self.hide_gradient()
        self.waiting.append((*lookup, grad))
        self.weight.grad = private.without_values(_Waiting, self.weight)
        self.weight.grad.waiting = self.waiting

    def hide_gradient(self) -> None:
        """If `zero_grad` has dropped it, what waited goes too."""
        if self.weight.grad is None:
            self.waiting.clear()
        self.weight.grad = None

    @torch.enable_grad()
    def step(self) -> None:
        if self.waiting:
            ids, found, rules, gradients = zip(*self.waiting, strict=True)
            self.waiting.clear()
            rows = found[0] if rules == (self._rule(),) else self._looked_up(torch.cat(ids))
            rows.backward(F.pad(torch.cat(gradients), (0, self.padded - self.width)))
