"""Every argument of a model's constructor, as plain data.

A model from a config and tensors, or as a copy of another.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial, wraps
from numbers import Integral, Real
from typing import Any, TypeVar, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.kinds import FROM_DATA, Field
from ..nn import _edits

FORMAT = 3
CODE = {"code": True}  # stands for a function or a module of the user's
_FIELDS = {kind.__name__: kind for kind in get_args(Field)}
_MODELS: dict[str, Any] = {}
Class = TypeVar("Class", bound=type[nn.Module])


def plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return str.__str__(value) if isinstance(value, str) else value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Field):
        kind = next(kind for kind in _FIELDS.values() if isinstance(value, kind))
        names = [each.name for each in fields(kind) if each.name not in FROM_DATA]
        settings = {name: plain(getattr(value, name)) for name in names}
        return {"field": kind.__name__, "settings": settings}
    if callable(value):
        name = getattr(value, "__name__", "")
        return {"loss": name} if vars(F).get(name) is value else CODE
    if isinstance(value, Iterable) and not isinstance(value, torch.Tensor):
        return [plain(each) for each in value]
    return plain(value.tolist())  # a tensor, or NumPy's bool


def _revived(value: Any) -> Any:
    if isinstance(value, list):
        return [_revived(each) for each in value]
    if not isinstance(value, dict):
        return value
    return (
        vars(F)[value["loss"]] if "loss" in value else _FIELDS[value["field"]](**value["settings"])
    )


@dataclass(frozen=True)
class Config:
    """`device` and `dtype` are not among the `arguments`, as they belong to the tensors."""

    model: str
    arguments: dict[str, Any]
    named: list[str]  # the others are the defaults of some release
    format: int = FORMAT

    @property
    def code(self) -> list[str]:
        return [name for name, value in self.arguments.items() if value == CODE]

    def build(self, code: Mapping[str, Any], **factory: Any) -> Any:
        """It leaves the random numbers of a run that saves as they were."""
        data = {k: _revived(v) for k, v in self.arguments.items() if k not in self.code}
        with torch.random.fork_rng([]):
            return _MODELS[self.model](**data, **code, **factory)


class Code(dict[str, Any]):
    """The arguments that a config cannot hold. A lambda would keep its model from being pickled."""

    def __reduce__(self) -> Any:
        return Code, ()

    def __deepcopy__(self, memo: Any) -> "Code":
        return Code(self)


def register(name: str, build: Callable[..., nn.Module]) -> None:
    _MODELS[name] = build


def configured(kind: Class) -> Class:
    """Makes a `Model`'s constructor record its arguments."""
    construct: Any = kind.__init__

    @wraps(construct)
    def recording(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        bound = inspect.signature(construct).bind(self, *args, **kwargs)
        named = set(bound.arguments)
        bound.apply_defaults()
        given = {k: v for k, v in bound.arguments.items() if k not in ("self", "device", "dtype")}
        for name in self._ATTRIBUTES.keys() & given.keys():
            if given[name] is None:  # the constructor has worked it out
                given[name] = getattr(*self._holder(name))
        arguments = {name: plain(value) for name, value in given.items()}
        self._built_from = Config(kind.__name__, arguments, [k for k in given if k in named])
        self._code = Code({name: given[name] for name in self._built_from.code})

    kind.__init__ = recording  # type: ignore[method-assign]
    register(kind.__name__, kind)
    return kind


Module = TypeVar("Module", bound=nn.Module)


def copied(root: Module, memo: dict[int, Any] | None = None) -> Module:
    """A deep copy of a module, with its edits and hooks.

    `memo` maps the `id` of an object to what the copy holds in its place, as in `copy.deepcopy`.
    That function alone refuses the weights that pruning has computed, as they are not leaves.
    """
    memo = {} if memo is None else memo
    for t in (t for module in root.modules() for t in vars(module).values()):
        if isinstance(t, Tensor) and not t.is_leaf:
            memo[id(t)] = t.detach().clone()
    return copy.deepcopy(root, memo)


def frozen(root: Module) -> Module:
    """A copy for inference, with the original's edits and hooks."""
    root = copied(root).eval()
    for parameter in root.parameters():
        parameter.requires_grad = False  # lazy ones refuse requires_grad_
    return root


class Unknown(nn.Module):
    """Stands for what a function of the user's builds."""

    def __init__(self, *_: object) -> None:
        super().__init__()


def outline(config: Config, code: Mapping[str, Any]) -> Any:
    """The model's modules, with no memory, and with no call of the user's functions."""
    own = {name: code.get(name) for name in config.code}
    code = {k: copied(v) if isinstance(v, nn.Module) else Unknown for k, v in own.items()}
    return config.build(code, device="meta")


def float_type(model: nn.Module) -> torch.dtype:
    """Gates stay float32, and come first."""
    return [p.dtype for p in model.parameters() if p.is_floating_point()][-1]


def built(config: Config, code: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Ready to be filled. What the user's functions build is copied, as others may use it."""

    def call(function: Callable[..., Any], memo: dict[int, Any], *args: Any) -> Any:
        return copied(made, memo) if isinstance(made := function(*args), nn.Module) else made

    code = {k: partial(call, v, {}) if k == "tower" else v for k, v in code.items()}
    return config.build(code, device="cpu" if code else "meta", dtype=dtype)


def fill(model: Module, state: Mapping[str, Tensor]) -> Module:
    model.load_state_dict(_edits.masked(state, model.state_dict()), assign=True)
    return model
