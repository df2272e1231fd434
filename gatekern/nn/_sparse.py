"""Lets DistributedDataParallel know which of a module's gradients are sparse.

It expects one only where the first of `named_modules()` to list the parameter is an nn.Embedding,
and offers no other way to say so. Our tables share their modules with dense parameters.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn


class _Listing(nn.Embedding):
    """Lists a table without owning it, so that no name, order or `state_dict` changes."""

    def __init__(self, name: str, table: nn.Parameter) -> None:
        super().__init__(table.shape[0], table.shape[1], sparse=True, _weight=table.detach())
        del self.weight
        vars(self).update(weight=table, _listed=(name, table))

    def __setattr__(self, name: str, value: Any) -> None:
        if "_listed" in vars(self) and isinstance(value, nn.Parameter):
            raise RuntimeError(
                "a table with sparse=True cannot be replaced through modules(). FSDP2 does that, "
                "and cannot reduce sparse gradients: use sparse=False, or its ignored_params"
            )
        super().__setattr__(name, value)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[Any]:
        yield self._listed


class SparseTables(nn.Module):
    sparse: bool
    _tables: tuple[str, ...] = ("weight",)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        for name in self._tables if self.sparse and self not in (memo or ()) else ():
            if (table := self._parameters.get(name)) is not None:
                yield prefix, _Listing(name, table)
        yield from super().named_modules(memo, prefix, remove_duplicate)
