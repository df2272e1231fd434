"""What every model that takes fields can do with them by name."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import checks
from . import sharding
from .layout import FieldLayout
from .places import Place, names_of
from .warm_start import Axes, WarmStart, carry

Ids = Sequence[int] | Tensor | None


class FieldModel(nn.Module):
    """Refuses a checkpoint for other fields before any of it is loaded."""

    _TABLES = ""  # where, from a layout's owner, its tables are

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        for name, module in self.named_modules(remove_duplicate=False):
            if isinstance(module, FieldLayout):
                owner = prefix + name[: name.rfind(".") + 1]
                module.accept(state_dict, f"{prefix}{name}.", owner)
        super()._load_from_state_dict(state_dict, prefix, *args, **kw)

    def _holders(self) -> Iterator[tuple[FieldLayout, nn.Module]]:
        """The layouts that `rows` reads, each with the module that holds its tables."""
        return self._holders_in(self)

    @staticmethod
    def _holders_in(part: nn.Module) -> Iterator[tuple[FieldLayout, nn.Module]]:
        for module in part.modules():
            if isinstance(module, FieldModel) and hasattr(module, "layout"):
                yield from module._holders()

    def _axes(self) -> Mapping[str, Axes]:
        """The weights that have a part for each field, by the prefix of their fields' layout."""
        return {}

    def _find(self, name: str, ids: Ids) -> tuple[Place, nn.Module, Tensor]:
        """The field, its table's holder, and the rows of `ids` in that table."""
        sharding.reshard(self)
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

        The id `num_values` stands for the unknown row, if the field has one.
        """
        p, holder, index = self._find(name, ids)
        table = getattr(holder, attribute := names_of(p.width)[0])
        if hasattr(holder, f"{attribute}_mask"):  # pruned, and stale until the next forward
            table = getattr(holder, f"{attribute}_orig") * getattr(holder, f"{attribute}_mask")
        return sharding.whole(table).detach()[index]

    @torch.no_grad()
    def set_rows(self, name: str, values: Tensor, ids: Ids = None) -> None:
        """Overwrites what `rows` reads, as with pretrained vectors."""
        p, holder, index = self._find(name, ids)
        table = getattr(holder, names_of(p.width)[0])
        if not isinstance(table, nn.Parameter):
            raise RuntimeError("set_rows cannot write to a table that is pruned or parametrised")
        checks.tensor("values", values, checks.FLOATS)
        checks.shape(f"values for field {name!r}", values, "[ids, dim]", len(index), table.shape[1])
        whole = sharding.whole(table)
        whole[index] = values.to(whole)
        if whole is not table:
            sharding.assign(table, whole)

    def _warmed(self) -> dict[str, Tensor]:
        """The part of the `state_dict` that `warm_start` may change, and the fields' records."""
        return self.state_dict()

    @torch.no_grad()
    def warm_start(self, state_dict: Mapping[str, Any]) -> WarmStart:
        """Takes what fits from a checkpoint whose fields have since grown, moved, come or gone.

        Fields are matched by name, and rows by id. The result says what was kept.
        """
        own = self._warmed()
        if any(hasattr(t, "device_mesh") for t in (*own.values(), *state_dict.values())):
            raise RuntimeError("warm_start needs whole tensors: call it before sharding")
        values, report = carry(state_dict, own, self._axes(), self._TABLES)
        for key, value in values.items():
            own[key].copy_(value)
        return report
