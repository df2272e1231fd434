"""A model is a config, which holds its constructor's arguments as plain data, plus tensors.

`built` makes a model from a config, and `fill` gives it its tensors. A config knows nothing of
edits or hooks, so a copy that must keep those comes from `copied`.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from numbers import Integral, Real
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..fields.kinds import FROM_DATA, Field, kind_of
from ..nn import _edits

FORMAT = 4
CODE = {"code": True}  # in a config, this stands for a function or a module of the user's
FIELDS = {kind.__name__: kind for kind in get_args(Field)}
MODELS: dict[str, Any] = {}  # by `Config.model`, the function that builds such a model
Class = TypeVar("Class", bound=type[nn.Module])
Module = TypeVar("Module", bound=nn.Module)


def plain(value: Any) -> Any:
    """A constructor's argument as data that JSON can hold."""
    if value is None or isinstance(value, bool | str):
        return str.__str__(value) if isinstance(value, str) else value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Field):
        kind = kind_of(value)
        names = [each.name for each in fields(kind) if each.name not in FROM_DATA]
        settings = {name: plain(getattr(value, name)) for name in names}
        return {"field": kind.__name__, "settings": settings}
    if callable(value):
        name = getattr(value, "__name__", "")
        return {"loss": name} if vars(F).get(name) is value else CODE
    if isinstance(value, Iterable) and not isinstance(value, torch.Tensor):
        return [plain(each) for each in value]
    return plain(value.tolist())  # a tensor, or NumPy's bool


def _from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "loss" in value:
        return vars(F)[value["loss"]]
    return FIELDS[value["field"]](**value["settings"])


@dataclass(frozen=True)
class Config:
    """How a model was built. `device` and `dtype` are left out, as they belong to the tensors."""

    model: str
    arguments: dict[str, Any]
    named: list[str]  # the arguments that the caller gave; the others are some release's defaults
    format: int = FORMAT

    @property
    def code(self) -> list[str]:
        """The arguments that are the user's own functions or modules."""
        return [name for name, value in self.arguments.items() if value == CODE]

    def build(self, code: Mapping[str, Any], **factory: Any) -> Any:
        data = {k: _from_plain(v) for k, v in self.arguments.items() if v != CODE}
        return MODELS[self.model](**data, **code, **factory)


class Contents(NamedTuple):
    """What a model's file holds. Keys that are one tensor in the model are one tensor here."""

    config: Config
    state: dict[str, Any]
    dtype: torch.dtype
    probe_outputs: Tensor | None  # what the user's own towers give for fixed inputs
    training: Mapping[str, Any] = {}  # from `training_settings`
    values: Mapping[str, Any] = {}  # the fields' raw values, which `state` then lacks


class Code(dict[str, Any]):
    """The values of `Config.code`. They are not pickled, because a lambda cannot be."""

    def __reduce__(self) -> Any:
        return Code, ()

    def __deepcopy__(self, memo: Any) -> "Code":
        return Code(self)


def register(name: str, build: Callable[..., nn.Module]) -> None:
    MODELS[name] = build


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
    """What `copied` gives, in eval mode and with no parameter that requires a gradient."""
    root = copied(root).eval()
    for parameter in root.parameters():
        parameter.requires_grad = False  # lazy parameters refuse requires_grad_()
    return root


class WithinSize(TorchFunctionMode):
    """Stops a constructor as soon as it has asked for much more than a file holds.

    An absurd count in a config makes either one very large tensor or very many tensors, and every
    tensor of a true config is in the file. So this knows no model's options.
    """

    # A tensor takes a few calls to create and initialise, and more where a ranker rearranges it.
    CALLS_PER_TENSOR = 50

    def __init__(self, tensors: int, nbytes: int) -> None:
        super().__init__()
        self.calls_left, self.nbytes = self.CALLS_PER_TENSOR * tensors, nbytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := func(*args, **kwargs or {}), Tensor):
            self.calls_left -= 1
            if result.numel() > self.nbytes:
                raise ValueError(f"its config asks for a {list(result.shape)} tensor that it lacks")
            if self.calls_left < 0:
                raise ValueError("its config asks for many more layers than it has tensors for")
        return result


class Unknown(nn.Module):
    """Stands for a module of the user's, whose layers no config describes."""

    def __init__(self, *_: object) -> None:
        super().__init__()
        torch.empty(0, device="meta")  # so that `WithinSize` counts it


def outline(config: Config, code: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """The model on the meta device, with `Unknown` for the user's modules and functions."""
    unknown = {k: Unknown() if isinstance(code.get(k), nn.Module) else Unknown for k in config.code}
    return config.build(unknown, device="meta", dtype=dtype)


def unknown_prefixes(model: nn.Module) -> tuple[str, ...]:
    return tuple(name + "." for name, m in model.named_modules() if isinstance(m, Unknown))


def built(config: Config, code: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """A model that is ready for `fill`. It draws none of the caller's random numbers.

    The user's modules, and those that their `tower` returns, may be in use elsewhere. So the model
    has copies, in which a layer that several towers share is still shared. They are not built on
    the meta device, because they may hold tensors that are in no `state_dict`.
    """
    if not config.code:
        return outline(config, code, dtype)
    memo: dict[int, Any] = {}

    def own(value: Any) -> Any:
        return copied(value, memo) if isinstance(value, nn.Module) else value

    given = {name: own(value) for name, value in code.items()}
    if callable(tower := code.get("tower")) and not isinstance(tower, nn.Module):
        given["tower"] = lambda *sizes: own(tower(*sizes))
    with torch.random.fork_rng([]):
        model = config.build(given, device="cpu", dtype=dtype)
    model._code = Code(code)
    return model


def fill(model: Module, state: Mapping[str, Tensor]) -> Module:
    """Gives the model these very tensors, which it must need all of. Pruned ones become plain."""
    model.load_state_dict(_edits.masked(state, model.state_dict()), assign=True)
    return model


def training_settings(model: nn.Module) -> dict[str, Any]:
    """What a user may set on single layers, and neither a config nor a `state_dict` holds.

    For example, `{"head.0.norm.momentum": 0.3, "head.1.p": 0.2, "bias.requires_grad": False}`.
    """
    found = {f"{name}.requires_grad": p.requires_grad for name, p in model.named_parameters()}
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            found[f"{name}.p"] = plain(module.p)
        elif isinstance(module, nn.BatchNorm1d):
            found[f"{name}.momentum"] = plain(module.momentum)
    return found


def set_training_settings(model: nn.Module, settings: Mapping[str, Any]) -> None:
    for key in settings.keys() & training_settings(model).keys():
        path, _, name = key.rpartition(".")
        setattr(attrgetter(path)(model), name, settings[key])


def checked_outline(contents: Contents, code: Mapping[str, Any]) -> Any:
    """The `outline` for a file. Its time follows the size of the file, whatever the config says."""
    # A pickled tensor may claim any shape over a small storage, or over none on the meta device.
    storages = [t.untyped_storage() for t in contents.state.values() if not t.is_meta]
    nbytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    for name, value in contents.config.arguments.items():
        # A constructor may loop over a number of ready embeddings before it makes any tensor.
        if name.endswith("fields") and isinstance(value, int) and value > nbytes:
            raise ValueError(f"its config asks for {value} {name}, and it has {nbytes} bytes")
    with WithinSize(len(contents.state), nbytes):
        return outline(contents.config, code, contents.dtype)


def check_fit(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Raises what `fill` would for an outline's known modules, but takes none of the weights."""
    known, unknown = model.state_dict(), unknown_prefixes(model)
    state = {key: t for key, t in state.items() if not key.startswith(unknown)}
    fill(
        model, {k: t.to("meta") if k in known and known[k].is_meta else t for k, t in state.items()}
    )
