"""Accepts `Dispatcher(_Op(name, Call, Forward, Backward))`. Delete it once no op is so spelled."""

from typing import Any

from torch import Tensor

from . import op as _module
from .op import OPS, Op
from .records import field_types

__all__ = ["OPS", "Dispatcher"]
_init = Op.__init__


def _with_explicit_records(self: Any, name: str, call: Any, *records: Any) -> None:
    if records:
        self.outputs, given = records[0]._fields[1:], records[1]._fields
        tensors = [field for field, (kind, _) in field_types(call).items() if kind is Tensor]
        self.constants = tuple(t for t in tensors if f"d{t}" not in given)
        self.detached = tuple(r for r in self.outputs[1:] if f"grad_{r}" not in given)
    _init(self, name, call)
    if records:
        if self.Backward._fields != records[1]._fields:
            raise TypeError(f"{records[1].__name__} must have the fields {self.Backward._fields}")
        self.Forward, self.Backward = records


def Dispatcher(op: Any) -> Any:
    return op


_class: Any = _module.Op
_class.__init__, _class.op = _with_explicit_records, property(lambda self: self)
_class.__class_getitem__ = classmethod(lambda cls, _: cls)
