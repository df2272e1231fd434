"""`FieldModel`, the base of the trainable models: it reads and writes a field's rows, and starts
from the checkpoint of a model with other fields."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import tensors
from ..fields.layout import FieldLayout
from ..fields.places import Place, names_of
from ..io import older
from ..io.checkpoint import Model
from ..io.warm_start import Axes, WarmStart, carry, descriptions
from ..nn import _edits
from ..runtime import checks

Ids = Sequence[int] | Tensor | None


class FieldModel(Model):
    # True for a second table of fields that the model already has, such as FiBiNET's linear term.
    _auxiliary = False

    def _holders(self) -> Iterator[tuple[FieldLayout, nn.Module]]:
        """The layouts that `rows` reads, each with the module that holds its tables."""
        for module in self.modules():
            if module is not self and isinstance(module, FieldModel) and not module._auxiliary:
                yield from module._holders()

    def _axes(self) -> Mapping[str, Axes]:
        """For `warm_start`, how the model's own weights depend on its fields. The rules are
        grouped by the prefix of the module that holds those fields' layout."""
        return {}

    def _find(self, name: str, ids: Ids) -> tuple[Place, nn.Module, Tensor]:
        """The field, its table's holder, and the rows of `ids` in that table."""
        tensors.reshard(self)
        every = [(p, holder) for layout, holder in self._holders() for p in layout.places]
        found = [(p, holder) for p, holder in every if p.name == name]
        if not found:
            names = ", ".join(p.name for p, _ in every)
            raise ValueError(f"{name!r} is not one of the fields: {names}")
        if len(found) > 1:
            raise ValueError(f"field {name!r} is in both towers: ask one tower's embedding")
        p, holder = found[0]
        if not p.rows:
            raise ValueError(f"field {name!r} is Dense, and has no rows")
        index = (
            torch.arange(p.values, device="cpu")
            if ids is None
            else torch.as_tensor(ids, device="cpu")
        )
        if index.numel():
            checks.tensor("ids", index, checks.INTEGERS)
        if index.dim() != 1:
            raise checks.wrong_shape("ids", index, "[N]")
        checks.in_range(f"ids for field {name!r}", index, p.rows)
        return p, holder, index.long() + p.start

    def rows(self, name: str, ids: Ids = None) -> Tensor:
        """A copy of a field's rows, `[num_values, dim]`, or of those of `ids`.

        The id `num_values` stands for the unknown row, if the field has one. The rows of a field's
        buckets follow those of its values.
        """
        p, holder, index = self._find(name, ids)
        return tensors.whole(_edits.current(holder, names_of(p.width)[0])).detach()[index]

    @torch.no_grad()
    def set_rows(self, name: str, values: Tensor, ids: Ids = None) -> None:
        """Overwrites what `rows` reads, as with pretrained vectors."""
        p, holder, index = self._find(name, ids)
        table = getattr(holder, names_of(p.width)[0])
        if not isinstance(table, nn.Parameter):
            raise RuntimeError("set_rows cannot write to a table that is pruned or parametrised")
        checks.tensor("values", values, checks.FLOATS)
        checks.shape(f"values for field {name!r}", values, "[ids, dim]", len(index), table.shape[1])
        whole = tensors.whole(table)
        whole[index] = values.to(whole)
        if whole is not table:
            tensors.assign(table, whole)

    def _warmed(self, state: dict[str, Any]) -> dict[str, Tensor]:
        """The part of the `state_dict` that a warm start from `state` may change."""
        return self.state_dict()

    @torch.no_grad()
    def warm_start(self, state_dict: Mapping[str, Any], forget: bool = False) -> WarmStart:
        """Takes what fits from a checkpoint whose fields have since grown, moved, come or gone.

        Fields are matched by name, and rows by their raw value, or else by id.

        Args:
            state_dict: that of a model of this class.
            forget: lets a field lose trained values, its buckets or its kind.

        Returns:
            A report of what was kept.

        Raises:
            ValueError: a field would lose one of those. The model is then unchanged.
        """
        older.require_names(state := dict(state_dict))
        tensors.reshard(self)
        if any(tensors.is_sharded(t) for t in (*self.parameters(), *state.values())):
            raise RuntimeError("warm_start needs whole tensors: call it before sharding")
        saved, own = self._saved_config(state, ""), self._warmed(state)
        axes: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, module in self.named_modules(remove_duplicate=False):
            prefix = name and name + "."
            for owner, rules in module._axes().items() if isinstance(module, FieldModel) else ():
                axes[prefix + owner] |= {prefix + key: rule for key, rule in rules.items()}
        values, report = carry(state, own, axes, declared=bool(self._axes()))
        for name, what in () if forget else report.forgotten.items():
            raise ValueError(
                f"field {name!r} would lose {what}. Make the fields with infer_fields(frame, "
                "known=old_model.fields), or pass forget=True"
            )
        for key, value in values.items():
            own[key].copy_(value)
        theirs = descriptions(state)
        for name, layout in self.named_modules():
            if isinstance(layout, FieldLayout):  # a field may have moved; its own layout wins
                owners = [*reversed(theirs), name.removesuffix("layout")]
                layout.take([entry for owner in owners for entry in theirs.get(owner, ())])
        if report.rehashed:
            message = (
                f"gatekern: the hashed ids of {', '.join(report.rehashed)} now read other rows. "
                "They keep their vectors if num_values becomes a multiple of what it was."
            )
            warnings.warn(message, stacklevel=3)  # past no_grad's frame
        if saved:
            self._take_defaults(saved, refuse=False)
        return report
