"""`FieldModel`, the base of the trainable models: it reads and writes a field's rows, and starts
from the checkpoint of a model with other fields."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import tensors
from ..fields.kinds import not_a_field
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
            raise not_a_field(name, [p.name for p, _ in every])
        if len(found) > 1:
            raise ValueError(
                f"field {name!r} is in both towers: call this method on user_tower.embedding or "
                "on item_tower.embedding"
            )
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
        """Reads a field's rows from its embedding table.

        Args:
            name: the field's name.
            ids: `[N]`, the ids whose rows to read. By default, all `num_values` are read. The id
                `num_values` is the unknown row, if the field has one. The ids of a field's buckets
                follow those of its values.

        Returns:
            A copy of the rows, `[N, dim]`, where dim is the width of the field's own rows.

        Raises:
            ValueError: there is no such field, or it is `Dense` and has no rows.
            IndexError: an id is out of range.
        """
        p, holder, index = self._find(name, ids)
        return tensors.whole(_edits.current(holder, names_of(p.width)[0])).detach()[index]

    @torch.no_grad()
    def set_rows(self, name: str, values: Tensor, ids: Ids = None) -> None:
        """Overwrites a field's rows in its embedding table, for example with pretrained vectors.

        Args:
            name: the field's name.
            values: `[N, dim]`, the new rows.
            ids: `[N]`, the ids whose rows to write. By default, all `num_values` are written. The
                id `num_values` is the unknown row, if the field has one.

        Raises:
            ValueError: there is no such field, it is `Dense`, or `values` has the wrong shape.
            IndexError: an id is out of range.
            RuntimeError: the table is pruned or parametrised.
        """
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
        """Loads the weights of an earlier model whose fields were different, as in a daily retrain.

        Fields may have been resized, reordered, added or removed. They are matched by name, and
        their rows by raw value, or by id if neither model has `values`. Call it before sharding,
        and train on with a new optimizer.

        - New ids start from the field's unknown row, if it had one.
        - A field that is left out loses its rows, and a smaller field without `values` loses those
          of its last ids. Neither needs `forget`.
        - A new field's weights in the first layer start at zero, so it changes no prediction at
          first. The exceptions are FiBiNET's shallow form and "deepfm" towers, which sum all pairs.
        - If two fields change places, the weights of their pair start again.
        - A `Numeric` field takes the checkpoint's `center` and `scale`.
        - A hashed field that grows to a multiple of its size keeps the vectors of the ids that it
          still hashes. At any other size those ids read other rows, and a warning says so.
        - MultiFS must be in its search. It takes the gates and the measured effects, and keeps its
          own temperature and snapshot.

        Args:
            state_dict: the `state_dict` of a model of the same class.
            forget: allows a field to lose trained raw values, its buckets or its kind. A new bucket
                then starts from the old bucket that holds its lower edge.

        Returns:
            A `WarmStart`, which lists what was loaded and what was not.

        Raises:
            ValueError: without `forget`, a field would lose trained raw values, its buckets or its
                kind. Or a field's rows cannot be matched: only this model knows its raw values,
                or only the checkpoint does and the sizes differ. The model is then unchanged.
            RuntimeError: the model or the checkpoint is sharded, or MultiFS has already selected.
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
                f"gatekern: the hashed ids of {', '.join(report.rehashed)} now read other rows, so "
                "they have lost their trained vectors. To keep those, make num_values a multiple "
                "of the checkpoint's."
            )
            warnings.warn(message, stacklevel=3)  # past no_grad's frame
        if saved:
            self._take_defaults(saved, refuse=False)
        return report
