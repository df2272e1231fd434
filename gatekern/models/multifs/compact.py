"""A selected MultiFS model with only the rows that it uses, and its file."""

import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import IO, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...dispatch import checks
from ...nn._common import Device, Factory
from ..fields import Categorical, Field, MultiValued, Numeric
from ..layout import FieldLayout, Inputs
from .towers import Blueprint, Route, TowerFactory, run_tower

File = str | os.PathLike[str] | IO[bytes]
_FORMAT_KEY, _FORMAT = "gatekern_compact_multifs", 1
_FIELDS = {kind.__name__: kind for kind in (Categorical, Numeric, MultiValued)}


class CompactMultiFS(nn.Module):
    """An inference model, from `MultiFS.compact` or `load`. It takes the original ids.

    `row_of [V]` leads from each id to its row of `weight`, whose row 0 is zeros and stands for all
    that were dropped. `kept [rows, K]` says which scenarios use a row. A model of one scenario has
    no `kept`, and needs no `scenario` argument.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical("user", 100)], 8, num_scenarios=2, hidden_dims=[16])
        >>> model.embedding.gates.data[10:] = -1  # as a search might leave them
        >>> _ = model.select()
        >>> model.compact().weight.shape
        torch.Size([11, 8])
    """

    row_of: Tensor
    kept: Tensor

    def __init__(
        self,
        fields: Sequence[Field],
        blueprint: Blueprint,
        scenario: int | None,
        state: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        weight, self.scenario = state["weight"], scenario
        self.layout = FieldLayout(fields, weight.shape[1], weight.device)
        self.weight = nn.Parameter(weight)
        self.register_buffer("row_of", state["row_of"])
        if scenario is None:
            self.register_buffer("kept", state["kept"])
        count = self.kept.shape[1] if scenario is None else 1
        factory = Factory(device=weight.device, dtype=weight.dtype)
        # Building draws random numbers, which would change a run that compacts along the way.
        with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
            self.towers = blueprint.build(count, len(fields), weight.shape[1], factory)
        self._blueprint = list(blueprint) if isinstance(blueprint.tower, str) else None
        self.load_state_dict(state, assign=True)
        self.requires_grad_(False).eval()

    def forward(self, inputs: Inputs, scenario: Tensor | None = None) -> Tensor:
        lookup = self.layout.locate(inputs)
        if self.scenario is not None:
            rows = self._rows(lookup.rows)
            if scenario is not None:
                rows = self._only(self.scenario, rows, scenario)
            x = self.layout.pool(lookup, F.embedding(rows, self.weight))
            return run_tower(self.towers[0], x)
        if scenario is None:
            raise TypeError("scenario must be given, as this model holds every scenario")
        route = Route(scenario, lookup.rows, len(self.towers))
        lookup = lookup.reordered(route.order)
        rows = self._rows(lookup.rows)
        rows = rows * self.kept[rows, route.scenario.unsqueeze(1)]
        return route.through(self.towers, self.layout.pool(lookup, F.embedding(rows, self.weight)))

    def _rows(self, ids: Tensor) -> Tensor:
        return self.row_of[ids].long()

    def _only(self, own: int, rows: Tensor, scenario: Tensor) -> Tensor:
        checks.tensor("scenario", scenario, checks.INTEGERS, rows)
        checks.shape("scenario", scenario, "[B]", rows.shape[0])
        foreign = scenario.ne(own)
        if (known := checks.readable(foreign)) is not None and known.any():
            raise IndexError(
                f"scenario holds {int(scenario[foreign][0])}, "
                f"and this model holds only scenario {own}"
            )
        return rows.masked_fill(foreign.unsqueeze(1), self.weight.shape[0])  # fails the lookup

    def save(self, file: File) -> None:
        """Writes the model with its fields and settings, as plain data for `torch.load`."""
        contents = {
            _FORMAT_KEY: _FORMAT,
            "fields": [(type(field).__name__, asdict(field)) for field in self.layout.fields],
            "tower": self._blueprint,
            "scenario": self.scenario,
            "state": self.state_dict(),
        }
        torch.save(contents, file)

    @classmethod
    def load(
        cls, file: File, *, tower: TowerFactory | None = None, map_location: Device = "cpu"
    ) -> Self:
        """Reads what `save` wrote. With towers of your own, pass their function again."""
        try:
            contents: Any = torch.load(file, map_location=map_location, weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise ValueError(f"{file} is not a readable compact model: {error}") from error
        if not isinstance(contents, dict) or _FORMAT_KEY not in contents:
            raise ValueError(f"{file} was not written by CompactMultiFS.save")
        if contents[_FORMAT_KEY] > _FORMAT:
            raise ValueError(
                f"{file} has format {contents[_FORMAT_KEY]}, and this gatekern reads up to "
                f"{_FORMAT}: upgrade gatekern"
            )
        if tower is None and contents["tower"] is None:
            raise ValueError(f"{file} has towers of your own: pass their function as tower")
        blueprint = Blueprint(*contents["tower"]) if tower is None else Blueprint(tower, (), 0.0)
        fields = [_FIELDS[kind](**settings) for kind, settings in contents["fields"]]
        return cls(fields, blueprint, contents["scenario"], contents["state"])


def compact_table(weight: Tensor, kept: Tensor) -> dict[str, Tensor]:
    """CompactMultiFS's `weight`, `row_of` and `kept`, from a whole table and its selection."""
    used = kept.any(1)
    index_type = torch.int32 if int(used.sum()) < 2**31 else torch.int64
    return {
        "weight": F.pad(weight[used], (0, 0, 1, 0)),
        "row_of": used.cumsum(0, dtype=index_type) * used,
        "kept": F.pad(kept[used], (0, 0, 1, 0)),
    }
