"""MultiFS's masks on TorchRec's embedding tables, sharded or not."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torchrec import EmbeddingCollection, JaggedTensor, KeyedJaggedTensor

from ..models.multifs.gates import Ids, Selectable
from ..models.multifs.selection import Selection
from ..ops.masked_embedding import mask_rows
from ..runtime import checks, tracing
from ..runtime.checks import Device, Factory
from . import fbgemm

Outputs = dict[str, tuple[str, slice]]  # the collection's keys, each with its feature and gate rows


@tracing.leaf
def _positions(
    features: KeyedJaggedTensor, scenario: Tensor, outputs: Outputs, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """The gates' row and the scenario of each id, one output after another."""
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


class MaskedEmbeddingCollection(Selectable):
    """Masks each row that an `EmbeddingCollection` looks up, by its sample's scenario.

    Wrap the collection before `DistributedModelParallel`, which shards its tables and replicates
    the gates. The gates' rows are the tables', one table after another. `hard`, `set_temperature`
    and the other arguments are those of `gatekern.nn.MaskedEmbedding`. `device` is the gates'.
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
        self.collection = collection
        self._rows = {t.name: slice(*s) for t, s in zip(tables, pairwise(starts), strict=True)}
        # A feature that two tables read comes back twice, as "feature@table".
        self._outputs = {
            output: (feature, self._rows[table.name])
            for table, outputs in zip(tables, collection.embedding_names_by_table(), strict=True)
            for feature, output in zip(table.feature_names, outputs, strict=True)
        }
        self.reset_parameters()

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
        if (
            self.training
            and torch.is_grad_enabled()
            and (tables := fbgemm.unchosen(self.collection))
        ):
            raise RuntimeError(
                f"TorchRec would step the table {tables[0]!r} by its own default, SGD at 0.01. "
                "Before sharding, choose a rule with apply_optimizer_in_backward"
            )
        options = self._gate_arguments()
        rows = _positions(features, scenario, self._outputs, options["gates"])
        positions = self._noted(rows[0]), rows[1]
        # TorchRec's pipelines overlap this call only if `features` reaches it untouched.
        found, names = self.collection(features), list(self._outputs)
        results = _masked(found, names, *positions, return_shared=return_shared, **options)
        results = self._with_penalties(results, return_penalties)
        if isinstance(results, Proxy) and type(return_shared) is type(return_penalties) is bool:
            return _unpacked(results, names, 1 + return_shared, 2 * return_penalties)
        return results

    def selection(self) -> Selection:
        """What hard gates keep. Its "fields" are the tables."""
        return self._selection(self._rows)

    def select(self, protect: Mapping[str, Ids] = {}, *, keep: float | None = None) -> Selection:
        """Makes the gates hard, as `MultiFS.select` does. `protect` names tables.

        Call it on every rank.
        """
        return self._select(self._rows, protect, keep)
