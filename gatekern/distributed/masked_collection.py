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
    """Puts MultiFS's masks on your own TorchRec tables, to learn which ids each scenario needs.

    Each row that the collection looks up is multiplied by a learnt mask, which depends on the id
    and on its sample's scenario. You write the towers, the loss and the rewinding. During the
    search, add the penalties that `forward` returns to the loss, and raise the temperature with
    `set_temperature`. Then call `select`, which makes each gate 0 or 1, and retrain.

    Wrap the collection before `DistributedModelParallel`, which shards the tables and replicates
    the gates. `gates` is `[V, 1 + K]`, where V counts the rows of all tables, one table after
    another. Under Adam the gates take `16 * (1 + K)` bytes for each id on every rank, and a quarter
    of that is all-reduced at each step. Past a few hundred million rows, use `shard`, which divides
    the gates too.

    TorchRec updates a sharded table inside backward, by the rule that you give to
    `apply_optimizer_in_backward` or to the sharder. gatekern's `RowwiseAdagrad` there becomes
    FBGEMM's row-wise Adagrad, which has only `lr` and `eps`, so sharding refuses its other options,
    and `TableAdam`. Give your ordinary optimizer only the gates and the other dense parameters:
    gatekern's optimizers refuse a table that TorchRec updates.

    Args:
        collection: an `EmbeddingCollection` that is not sharded yet. It may be on the meta device.
        num_scenarios: K, the number of scenarios. Each id has one shared gate and K of its own.
        init_logit: the first value of every gate's logit. Soft gates are scaled by
            `1 / sigmoid(init_logit)`, so each starts at exactly 1.
        init_threshold: the first value of the learnt threshold. Where an id's shared gate is above
            it, all scenarios use that gate in place of their own, as in
            `gatekern.nn.MaskedEmbedding`.
        device: where the gates are. From "meta", `DistributedModelParallel` initialises them.

    Raises:
        TypeError: if `collection` is not an `EmbeddingCollection`, or is already sharded.
        ValueError: if `num_scenarios` is not positive.

    Example:
        >>> from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
        >>> from gatekern.integrations.torchrec import MaskedEmbeddingCollection
        >>> videos = EmbeddingConfig(100, 8, name="videos", feature_names=["watched"])
        >>> masked = MaskedEmbeddingCollection(EmbeddingCollection([videos]), num_scenarios=3)
        >>> optimizer = torch.optim.Adam(masked.parameters(), lr=0.01)
        >>> ids, lengths = torch.tensor([7, 7, 42]), torch.tensor([1, 2])  # two samples
        >>> features = KeyedJaggedTensor.from_lengths_sync(["watched"], ids, lengths)
        >>> rows, l1, products = masked(features, torch.tensor([0, 2]), return_penalties=True)
        >>> rows["watched"].values().shape
        torch.Size([3, 8])
        >>> loss = rows["watched"].values().square().mean()  # in place of your towers' loss
        >>> (loss + 1e-4 * (l1.sum() + products)).backward()
        >>> optimizer.step()
        >>> masked.select(keep=2).kept.any(1).nonzero().flatten().tolist()
        [7, 42]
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
        """Looks up a batch in the collection, and masks each row for its sample's scenario.

        TorchRec's `TrainPipelineSparseDist` overlaps the exchange of ids with other work if
        `features` comes straight from the batch.

        Args:
            features: the ids of this rank's B samples, with a key for every feature that the
                collection reads.
            scenario: `[B]` integers from 0 to K - 1, one for each of those samples.
            return_shared: whether to return the rows masked by the shared gate alone as well.
            return_penalties: whether to return the two penalties on the gates as well.

        Returns:
            A dictionary with the collection's keys, of `JaggedTensor`s whose values are `[N, D]`
            for a feature with N ids in the batch. With either option, the result is a tuple that
            starts with this dictionary. `return_shared` adds a second dictionary of the same form.
            `return_penalties` then adds the two results of `gatekern.gate_penalties`: `l1 [1 + K]`,
            the sum of the shared gates and of each scenario's, and the scalar `products`, which
            grows when two scenarios' own gates are open for the same id.

        Raises:
            ValueError: if `features` lacks a feature, or `scenario` is not `[B]`.
            IndexError: if an id or a scenario is out of range. On a GPU it is a device assertion.
            RuntimeError: in training, if a sharded table was given no rule, because TorchRec would
                update it by its own default, SGD at 0.01.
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
        """Reports which ids are kept, and changes nothing. Call it on every rank.

        Returns:
            A `Selection` with one field for each table. Its `kept [V, K]` says whether each
            scenario uses each row. During the search, it is what `select()` would keep now.
        """
        return selection.current(self, self._rows)

    def select(self, protect: Mapping[str, Ids] = {}, *, keep: float | None = None) -> Selection:
        """Ends the search: each gate becomes 0 or 1, and is frozen.

        Call it on every rank, between steps. It may be called again with another budget.

        Args:
            protect: ids, by the name of their table, that every scenario keeps whatever the search
                found, such as out-of-vocabulary rows.
            keep: a float share of all the tables' ids, or an int number of them, protected ones
                included. Ids are ranked by their gates' logits and by how many steps they appeared
                in, and those that never appeared are dropped first. Without `keep`, a gate stays on
                if its logit is positive, so the penalties set the share.

        Returns:
            A `Selection` with one field for each table. Its `kept [V, K]` says whether each
            scenario uses each row.

        Raises:
            ValueError: if `protect` names an unknown table or more ids than `keep` allows, or if
                `keep` is out of range.
            IndexError: if a protected id is outside its table.
            RuntimeError: if the gates hold NaN, because the search has diverged.
        """
        return selection.select(self, self._rows, protect, keep)
