"""MultiFS's masks on TorchRec's embedding tables, sharded or not."""

from collections.abc import Mapping
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torchrec import EmbeddingCollection, JaggedTensor, KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad as FusedAdagrad

from ..models.multifs import selection
from ..models.multifs.selection import Ids, Selection
from ..nn.masked_embedding import Gated
from ..ops.masked_embedding import mask_rows
from ..optim import RowwiseAdagrad
from ..runtime import checks, tracing
from ..runtime.checks import Device, Factory
from .sharded_table import UNSUPPORTED_OPTIONS

Outputs = dict[str, tuple[str, slice]]  # the collection's keys, each with its feature and gate rows


def _translate_optimizers(collection: nn.Module, *_: Any) -> None:
    """Rewrites `apply_optimizer_in_backward(RowwiseAdagrad, ...)` as TorchRec's class for the same
    formula, in the attributes from which TorchRec configures FBGEMM.

    This is a hook on the collection's `state_dict`, which TorchRec calls just before it reads
    them, so the rule may be applied after wrapping, and no other collection is affected. The hook
    also runs for unsharded tables, and must not raise. For an option that FBGEMM would ignore, it
    leaves a description in place of the class, which TorchRec quotes in its ValueError.
    """
    for table in collection.parameters():
        if (found := vars(table)).get("_optimizer_classes") == [RowwiseAdagrad]:
            (options,), rule = found["_optimizer_kwargs"], FusedAdagrad
            for name in (*UNSUPPORTED_OPTIONS, "initial_accumulator_value"):
                if options.get(name):
                    rule = f"RowwiseAdagrad with {name}, which FBGEMM cannot run exactly,"
            options = {"lr": options.get("lr", 1e-2), "eps": options.get("eps", 1e-8)}
            found.update(_optimizer_classes=[rule], _optimizer_kwargs=[options])


def _require_optimizers(collection: nn.Module) -> None:
    """Refuses a sharded table for which neither the user nor the sharder has chosen a rule."""
    for sharding in getattr(collection, "_sharding_type_to_sharding", {}).values():
        for group in chain.from_iterable(sharding._grouped_embedding_configs_per_rank):
            chosen = {"optimizer", "learning_rate"} & {*(group.fused_params or ())}
            if not chosen and group.compute_kernel.value != "dense":
                raise RuntimeError(
                    f"TorchRec would step the table {group.table_names()[0]!r} by its own default, "
                    "SGD at 0.01. Before sharding, choose a rule with apply_optimizer_in_backward"
                )


@tracing.leaf
def _positions(
    features: KeyedJaggedTensor, scenario: Tensor, outputs: Outputs, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """For each id, its row of the gates and its sample's scenario, one output after another.

    Where the host cannot check ids, a bad one gets the row `len(gates)`, which the op rejects.
    """
    checks.tensor("scenario", scenario, checks.INTEGERS, gates)
    checks.shape("scenario", scenario, "[B]", features.stride())
    checks.in_range("scenario", scenario, gates.shape[1] - 1)
    inputs = features.to_dict()
    if missing := {feature for feature, _ in outputs.values()} - inputs.keys():
        raise ValueError(f"features must hold every feature; missing: {sorted(missing)}")
    ids, scenarios = [], []
    for feature, rows in outputs.values():
        values, lengths = inputs[feature].values(), inputs[feature].lengths()
        checks.in_range(f"feature {feature!r}", values, size := rows.stop - rows.start)
        valid = (values >= 0) & (values < size)
        ids.append(torch.where(valid, values.long() + rows.start, len(gates)))
        scenarios.append(scenario.repeat_interleave(lengths, output_size=len(values)))
    return torch.cat(ids), torch.cat(scenarios)


@tracing.leaf
def _masked(
    found: dict[str, JaggedTensor], names: list[str], *positions: Tensor, **options: Any
) -> Any:
    jagged = [found[name] for name in names]
    values = [each.values() for each in jagged]
    # One call for all features, because each call has a gradient as large as the gates.
    masked = mask_rows(torch.cat(values), *positions, **options)

    def by_name(rows: Tensor) -> dict[str, JaggedTensor]:
        parts = rows.split([len(each) for each in values])
        return {
            name: JaggedTensor(part, weights=each.weights_or_none(), lengths=each.lengths())
            for name, each, part in zip(names, jagged, parts, strict=True)
        }

    return tuple(map(by_name, masked)) if isinstance(masked, tuple) else by_name(masked)


def _unpacked(results: Proxy, names: list[str], dictionaries: int, penalties: int) -> Any:
    """Real dictionaries of proxies, so that a traced model can iterate over them."""
    if dictionaries + penalties == 1:
        return {name: results[name] for name in names}  # type: ignore[index]
    parts = [results[i] for i in range(dictionaries + penalties)]  # type: ignore[index]
    return *(_unpacked(part, names, 1, 0) for part in parts[:dictionaries]), *parts[dictionaries:]


class MaskedEmbeddingCollection(Gated):
    """Masks each row that an `EmbeddingCollection` looks up, by its sample's scenario.

    Wrap the collection before `DistributedModelParallel`, which shards its tables and replicates
    the gates. The gates have a row for each row of each table, one table after another.

    Args:
        collection: an `EmbeddingCollection` that is not sharded yet.
        num_scenarios: K. It, `init_logit`, `init_threshold`, `hard` and `set_temperature` are as
            in `gatekern.nn.MaskedEmbedding`.
        device: where the gates are. From "meta", `DistributedModelParallel` initialises them.
    """

    def __init__(
        self,
        collection: EmbeddingCollection,
        num_scenarios: int,
        *,
        init_logit: float = 0.5,
        init_threshold: float = 0.95,
        device: Device = None,
    ) -> None:
        if not isinstance(collection, EmbeddingCollection):
            raise TypeError(
                "collection must be an EmbeddingCollection that is not sharded yet; "
                f"got {type(collection).__name__}"
            )
        tables = collection.embedding_configs()
        starts = 0, *accumulate(table.num_embeddings for table in tables)
        factory = Factory(device=device, dtype=torch.float32)
        super().__init__(starts[-1], num_scenarios, init_logit, init_threshold, factory)
        selection.attach(self)
        self.collection = collection
        collection.register_state_dict_pre_hook(_translate_optimizers)
        self._rows = {t.name: slice(*s) for t, s in zip(tables, pairwise(starts), strict=True)}
        # A feature that two tables read comes back twice, as "feature@table".
        self._outputs = {
            output: (feature, self._rows[table.name])
            for table, outputs in zip(tables, collection.embedding_names_by_table(), strict=True)
            for feature, output in zip(table.feature_names, outputs, strict=True)
        }
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """`DistributedModelParallel` calls this once it has allocated parameters and buffers."""
        for held in (self.selected, self.seen):  # these are neither
            if held.value.is_meta:
                held.to_empty(device=self.gates.device)
        super().reset_parameters()

    def forward(
        self,
        features: KeyedJaggedTensor,
        scenario: Tensor,
        return_shared: bool = False,
        *,
        return_penalties: bool = False,
    ) -> Any:
        """The collection's dictionary of `JaggedTensor`s, masked. `scenario` is this rank's `[B]`.

        `return_shared` adds a second dictionary, and `return_penalties` the two penalties.
        """
        if self.training and torch.is_grad_enabled():
            _require_optimizers(self.collection)
        options = self._gate_arguments()
        rows = _positions(features, scenario, self._outputs, options["gates"])
        positions = self._mark_seen(rows[0]), rows[1]
        # TorchRec's pipelines overlap this call only if `features` reaches it untouched.
        found, names = self.collection(features), list(self._outputs)
        results = _masked(found, names, *positions, return_shared=return_shared, **options)
        results = self._with_penalties(results, return_penalties)
        if isinstance(results, Proxy) and type(return_shared) is type(return_penalties) is bool:
            return _unpacked(results, names, 1 + return_shared, 2 * return_penalties)
        return results

    def selection(self) -> Selection:
        """The ids that hard gates keep. The `Selection` has one field for each table."""
        return selection.current(self, self._rows)

    def select(self, protect: Mapping[str, Ids] = {}, *, keep: float | None = None) -> Selection:
        """Makes the gates hard, as `MultiFS.select` does. `protect` names tables.

        Call it on every rank.
        """
        return selection.select(self, self._rows, protect, keep)
