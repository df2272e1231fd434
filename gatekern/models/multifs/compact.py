"""A selected MultiFS model with only the rows that it uses, and its file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ... import _fx
from ...dispatch import checks
from ...nn._common import Device
from .. import _record
from ..field_model import FieldModel, Ids
from ..fields import Field
from ..layout import FieldLayout, Inputs
from . import archive, packing, stored
from .archive import File
from .copying import Table
from .towers import Blueprint, TowerFactory, route_batch, run_tower, run_towers, with_scenario


@_fx.leaf
def _embed_one(
    layout: FieldLayout,
    inputs: Inputs,
    scenario: Tensor | None,
    own: int,
    row_of: Tensor,
    weight: Tensor,
    scale: Tensor | None,
) -> Tensor:
    lookup = layout.locate(inputs, weight)
    if scenario is not None:
        lookup, scenario = with_scenario(lookup, scenario)
    rows = row_of[lookup.rows].long()
    if scenario is not None:
        foreign = scenario.ne(own)
        if (known := checks.readable(foreign)) is not None and known.any():
            raise IndexError(
                f"scenario holds {int(scenario[foreign][0])}, "
                f"and this model holds only scenario {own}"
            )
        rows = rows.masked_fill(foreign.unsqueeze(1), weight.shape[0])  # fails the lookup
    return lookup.pool(packing.look_up(rows, weight, scale))


@_fx.leaf
def _rows(ids: Tensor, scenario: Tensor, row_of: Tensor, kept: Tensor) -> Tensor:
    rows = row_of[ids].long()
    return rows * kept[rows, scenario.unsqueeze(1)]


class CompactMultiFS(FieldModel):
    """An inference model, from `MultiFS.compact` or `load`. It takes the original ids.

    `row_of [V]` leads from each id to its row of `weight`, whose row 0 is zeros and stands for all
    that were dropped. `kept [rows, K]` says which scenarios use a row. A model of one scenario has
    no `kept`, and needs no `scenario` argument. Rows stored as int8 stand for
    `weight / 127 * scale`.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical("user", 100)], 8, num_scenarios=2, hidden_dims=[16])
        >>> model.embedding.gates.data[10:] = -1  # as a search might leave them
        >>> _ = model.select()
        >>> model.compact().weight.shape
        torch.Size([11, 8])
    """

    # These are in the state_dict but are not buffers, which averaging and casting would change.
    row_of: Tensor
    kept: Tensor
    weight: Tensor  # if it has a scale, and otherwise a parameter
    scale: nn.Parameter | None

    def __init__(
        self,
        fields: Sequence[Field],
        blueprint: Blueprint,
        scenario: int | None,
        state: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        table = Table(state["weight"], state["row_of"], state.get("kept"), state.get("scale"))
        count = state["kept"].shape[1] if scenario is None else 1
        like = state.get("scale", table.weight).new_empty(0, table.weight.shape[1])
        towers = stored.build(blueprint, count, len(fields), like)
        built_in = isinstance(blueprint.tower, str)
        self._hold(fields, table, towers, scenario, blueprint if built_in else None)
        self.load_state_dict(stored.unmasked(state, towers), assign=True)
        self.requires_grad_(False)

    @classmethod
    def _from_towers(
        cls,
        fields: Sequence[Field],
        table: Table,
        towers: nn.ModuleList,
        scenario: int | None,
        blueprint: Blueprint | None,
    ) -> Self:
        """Takes the towers as they are, where the constructor builds new ones."""
        model = cls.__new__(cls)
        FieldModel.__init__(model)
        model._hold(fields, table, towers, scenario, blueprint)
        return model

    def _hold(
        self,
        fields: Sequence[Field],
        table: Table,
        towers: nn.ModuleList,
        scenario: int | None,
        blueprint: Blueprint | None,
    ) -> None:
        self.scenario, self._blueprint = scenario, blueprint
        self.layout = FieldLayout(fields, table.weight.shape[1])
        if table.scale is None:
            self.weight, self.scale = nn.Parameter(table.weight, requires_grad=False), None
        else:
            self.scale = nn.Parameter(table.scale, requires_grad=False)
        self.towers = towers
        for name in self._maps:
            setattr(self, name, getattr(table, name))
        self.eval()

    @property
    def _maps(self) -> tuple[str, ...]:
        maps = ("row_of", "kept") if self.scenario is None else ("row_of",)
        return maps if self.scale is None else (*maps, "weight")

    @property
    def _floats(self) -> Tensor:
        """The parameter whose device and dtype the model follows."""
        return self.weight if self.scale is None else self.scale

    @property
    def _like(self) -> Tensor:
        """No rows, of the width, device and dtype that the towers take."""
        return self._floats.new_empty(0, self.weight.shape[1])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold the maps as buffers, and the blueprint as a list."""
        super().__setstate__(state)
        self.scale = getattr(self, "scale", None)
        for name, t in list(self.named_buffers(recurse=False)):
            if name in self._maps:
                delattr(self, name)
                setattr(self, name, t)
        self._blueprint = self._blueprint and Blueprint(*self._blueprint)

    def forward(self, inputs: Inputs, scenario: Tensor | None = None) -> Tensor:
        table = self.weight, self.scale
        if self.scenario is not None:
            x = _embed_one(self.layout, inputs, scenario, self.scenario, self.row_of, *table)
            return run_tower(self.towers[0], x)
        route = route_batch(self.layout, inputs, scenario, len(self.towers), self.weight)
        rows = _rows(route.rows, route.scenario, self.row_of, self.kept)
        return route.restore(run_towers(self.towers, route.split(packing.look_up(rows, *table))))

    def _holders(self) -> Iterator[tuple[FieldLayout, nn.Module]]:
        yield self.layout, self

    def rows(self, name: str, ids: Ids = None) -> Tensor:
        """As in the other models, with zeros for the ids that were dropped."""
        rows = self.row_of[self._find(name, ids)[2]]
        return packing.look_up(rows, self.weight, self.scale).detach()

    def set_rows(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("a compact model is frozen: change the MultiFS model, and compact again")

    warm_start = set_rows

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._maps:
            converted = fn(t := getattr(self, name))
            setattr(self, name, converted if converted.dtype == t.dtype else t.to(converted.device))
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._maps:  # as copies, because some averagers write into a state_dict
            t = getattr(self, name)
            destination[prefix + name] = t if keep_vars else t.clone()
        if self.scenario is not None:  # a float, which averaging does not truncate
            destination[prefix + "scenario"] = torch.tensor(float(self.scenario), device="cpu")

    def _check_kind(self, state_dict: Any, prefix: str) -> None:
        """Raises if tensors that may fit in shape mean something else."""
        number, weight = (
            state_dict.pop(prefix + "scenario", None),
            state_dict.get(prefix + "weight"),
        )
        saved = self.scenario if number is None else round(float(number))
        if (saved := None if prefix + "kept" in state_dict else saved) != self.scenario:
            theirs, ours = (
                "every scenario" if k is None else f"scenario {k}" for k in (saved, self.scenario)
            )
            raise RuntimeError(f"the checkpoint is for {theirs}, and this model holds {ours}")
        if weight is not None and (weight.dtype == torch.int8) != (self.weight.dtype == torch.int8):
            raise RuntimeError(
                f"the checkpoint's rows are {weight.dtype}, and this model's {self.weight.dtype}"
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        _, _, missing_keys, _, error_msgs = others
        self._check_kind(state_dict, prefix)
        found = {name: state_dict.pop(prefix + name, None) for name in self._maps}
        super()._load_from_state_dict(state_dict, prefix, *others)
        for name, new in found.items():
            old = getattr(self, name)
            if new is None:
                missing_keys.append(prefix + name)
            elif (new.shape, new.dtype) != (old.shape, old.dtype):
                error_msgs.append(
                    f"{prefix}{name} must be {old.dtype} of shape {list(old.shape)}; "
                    f"got {new.dtype} of shape {list(new.shape)}"
                )
            elif old.device == self._floats.device:
                old.copy_(new)
            else:
                setattr(self, name, new.to(self._floats.device))

    def save(self, file: File) -> None:
        """Writes the model with its fields and settings, as plain data for `torch.load`.

        A file that is already at the path stays whole until the new one is.
        """
        towers, count, like = self.towers, len(self.layout.fields), self._like
        if self._blueprint is not None:
            towers = stored.as_built(towers, self._blueprint, count, like)
        state = towers.state_dict(prefix="towers.")
        fields = [stored.describe(field) for field in self.layout.fields]
        recipe = None if self._blueprint is None else self._blueprint.stored()
        if later_fields := any(stored.LATER.keys() & settings for _, settings in fields):
            state[f"layout.{_record.KEY}"] = self.layout.get_extra_state()
        else:  # which the first release reads too
            state["layout.bounds"] = self.layout.bounds
        later = later_fields or self.scale is not None or len(recipe or ()) > 3
        contents = {
            stored.FORMAT_KEY: 2 if later else 1,  # the oldest that can hold it
            "fields": fields,
            "tower": recipe,
            "scenario": self.scenario,
            "answers": stored.fingerprint(towers, count, like),
            "state": state,
        }
        stored.check_plain(contents)
        state.update({"weight" if self.scale is None else "scale": self._floats.detach()})
        state.update({name: getattr(self, name) for name in self._maps})
        archive.write(contents, file)

    @classmethod
    def load(
        cls, file: File, *, tower: TowerFactory | None = None, map_location: Device = "cpu"
    ) -> Self:
        """Reads what `save` wrote. With towers of your own, pass their function again."""
        contents, name = archive.read(file, map_location), archive.name(file)
        if not isinstance(contents, dict) or not isinstance(contents.get(stored.FORMAT_KEY), int):
            raise ValueError(f"{name} was not written by CompactMultiFS.save")
        if contents[stored.FORMAT_KEY] > stored.FORMAT:
            raise ValueError(
                f"{name} has format {contents[stored.FORMAT_KEY]}, and this gatekern reads up to "
                f"{stored.FORMAT}: upgrade gatekern"
            )
        try:
            state, scenario, recipe = contents["state"], contents["scenario"], contents["tower"]
            fields = [stored.field_from(*field) for field in contents["fields"]]
            needed = {"weight", "row_of", "kept"} if scenario is None else {"weight", "row_of"}
            if missing := needed - set(state):
                raise KeyError(*sorted(missing))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a readable compact model: {error!r}") from error
        if tower is None and recipe is None:
            raise ValueError(f"{name} has towers of your own: pass their function as tower")
        blueprint = Blueprint(*recipe) if tower is None else Blueprint(tower, (), 0.0)
        try:
            model = cls(fields, blueprint, scenario, state)
        except RuntimeError as error:
            raise ValueError(f"{name} does not fit the model built for it: {error}") from error
        if not stored.matches(model.towers, contents.get("answers"), len(fields), model._like):
            raise ValueError(
                f"{name} was saved with towers that predict differently from these: pass a "
                "function that builds them as they were, with any edits and hooks"
            )
        return model
