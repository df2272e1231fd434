"""MultiFS's masks on TorchRec's embedding tables, sharded or not."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torchrec import EmbeddingCollection, JaggedTensor, KeyedJaggedTensor

from ..dispatch import checks
from ..models.multifs.selection import Selection
from ..nn._common import Device, Factory
from ..nn._gates import Gated
from ..ops.mask_rows import mask_rows

__all__ = ["MaskedEmbeddingCollection"]


class MaskedEmbeddingCollection(Gated):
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
        self._tables = {t.name: slice(*s) for t, s in zip(tables, pairwise(starts), strict=True)}
        # A feature that two tables read comes back twice, as "feature@table".
        self._outputs = {
            output: (feature, self._tables[table.name])
            for table, outputs in zip(tables, collection.embedding_names_by_table(), strict=True)
            for feature, output in zip(table.feature_names, outputs, strict=True)
        }
        self.reset_parameters()

    def _gate_rows(self, feature: str, ids: Tensor, rows: slice) -> Tensor:
        size = rows.stop - rows.start
        checks.in_range(f"feature {feature!r}", ids, size)
        return torch.where((ids >= 0) & (ids < size), ids.long() + rows.start, len(self.gates))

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
        checks.tensor("scenario", scenario, checks.INTEGERS, self.gates)
        checks.shape("scenario", scenario, "[B]", features.stride())
        checks.in_range("scenario", scenario, self.num_scenarios)
        inputs = features.to_dict()
        if missing := {feature for feature, _ in self._outputs.values()} - inputs.keys():
            raise ValueError(f"features must hold every feature; missing: {sorted(missing)}")
        ids, scenarios = [], []
        for feature, rows in self._outputs.values():
            values, lengths = inputs[feature].values(), inputs[feature].lengths()
            ids.append(self._gate_rows(feature, values, rows))
            scenarios.append(scenario.repeat_interleave(lengths, output_size=len(values)))

        found = self.collection(features)
        jagged = [found[name] for name in self._outputs]
        # One call for all features, because each call has a gradient as large as the gates.
        masked = mask_rows(
            torch.cat([each.values() for each in jagged]),
            torch.cat(ids),
            torch.cat(scenarios),
            return_shared=return_shared,
            **self._gate_arguments(),
        )

        def by_name(rows: Tensor) -> dict[str, JaggedTensor]:
            parts = rows.split([len(each) for each in ids])
            return {
                name: JaggedTensor(part, weights=each.weights_or_none(), lengths=each.lengths())
                for name, each, part in zip(self._outputs, jagged, parts, strict=True)
            }

        results = tuple(map(by_name, masked)) if return_shared else by_name(masked)
        return self._with_penalties(results, return_penalties)

    def selection(self) -> Selection:
        """What hard gates keep. Its "fields" are the tables."""
        on = self.gates > 0
        return Selection(on[:, 0], on[:, 1:], self._tables)
