"""What the rankers of all models share.

A ranker computes its model's formula in two ways. On a CPU in float32, the native engine runs a
program that `_write` wrote. Anywhere else, under a tracer, or after an edit that the engine does
not know, `_in_plain_ops` runs. The program is derived from the ranker's tensors, and is not stored.
"""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.kinds import not_a_field
from ..fields.layout import FieldLayout, Inputs
from ..fields.lookup import constants
from ..io.checkpoint import Model
from ..io.config import Class, Config, frozen, register
from ..io.held import Held
from ..models.embedding import ReadyEmbeddings
from ..nn import _edits
from ..nn.mlp import run_layers
from ..runtime import checks, private, selection, tracing
from ..runtime.backends import CpuBackend
from ..runtime.layout import in_memory
from ..runtime.tracing import leaf
from .engine import Engine, Slot
from .writer import Unsupported, Writer


class _Packed:
    """A ranker's engines, by scenario, and a record of the ranker that they were derived from.

    `fits` runs before each request. It notices another layer, tensor, hook or setting, a tensor
    that has moved, and one that was changed in place. PyTorch does not count writes through `.data`
    or NumPy, and comparing all the weights would take longer than the request. So `fits` compares
    a few values of each tensor, which shows such a write if it covers the tensor, as `copy_` does.
    """

    def __init__(self, ranker: "Ranker") -> None:
        # A layout changes only when a state is loaded, and the ranker's own settings never do.
        inner = [m for m in ranker.modules() if m is not ranker and not isinstance(m, FieldLayout)]
        self.owner = id(ranker)
        self.dicts = [d for module in (ranker, *inner) for d in private.contents(module)]
        self.dicts += [vars(module) for module in inner if _may_be_stock(module)]
        _replace_inference_tensors(self.dicts)
        self.copies = [dict(d) for d in self.dicts]
        weights = [*ranker.parameters(), *ranker.buffers()]
        every = weights + [module.value for module in inner if isinstance(module, Held)]
        self.tensors = [t for t in every if in_memory([t])]
        self.storages = [t.detach() for t in self.tensors]  # so that no new one takes an address
        self.versioned = [t for t in self.tensors if not t.is_inference()]
        self.stamp = self._stamp()
        self.windows = [_window(t) for t in self.tensors if t.is_cpu and t.numel()]
        self.sample = b"".join(self.windows)
        self.engines: dict[int | None, Engine] = {}
        on_cpu = sum(t.is_cpu for t in self.tensors) == len(every)
        if not (on_cpu and all(map(_is_finite_float32, weights))):
            return
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for scenario in ranker._scenarios():
                with suppress(Unsupported):
                    writer = Writer(ranker.request_fields)
                    self.engines[scenario] = writer.finished(ranker._write(writer, scenario))

    def _stamp(self) -> list[int]:
        return [*map(Tensor.data_ptr, self.tensors), *map(private.version, self.versioned)]

    def fits(self, ranker: "Ranker") -> bool:
        try:
            same = self.owner == id(ranker) and self.copies == self.dicts
        except (RuntimeError, ValueError):  # an array was replaced, so == compared its values
            return False
        # The stamp comes first, as it shows that the windows' addresses are still the tensors'.
        return same and self.stamp == self._stamp() and self.sample == b"".join(self.windows)


def _window(t: Tensor) -> memoryview:
    """A live view of up to four values from the middle of a CPU tensor."""
    first, count = (t.numel() // 2, min(4, (t.numel() + 1) // 2)) if t.is_contiguous() else (0, 1)
    kind = ctypes.c_char * (count * t.itemsize)
    return memoryview(kind.from_address(t.data_ptr() + first * t.itemsize))


def _replace_inference_tensors(dicts: Iterable[dict[Any, Any]]) -> None:
    """Replaces each tensor that was made under `torch.inference_mode` by an ordinary one on the
    same memory.

    PyTorch counts only an ordinary tensor's writes, and `fits` reads that count.
    """
    slots = [(d, name, t) for d in dicts for name, t in list(d.items()) if isinstance(t, Tensor)]
    ordinary: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    with torch.inference_mode(False):
        for d, name, t in slots:
            if in_memory([t]) and t.is_cpu and t.is_inference():
                new = torch.empty(0, dtype=t.dtype, device="cpu")
                new.set_(t.untyped_storage(), t.storage_offset(), t.shape, t.stride())
                new = nn.Parameter(new, t.requires_grad) if isinstance(t, nn.Parameter) else new
                d[name] = ordinary.setdefault(t, new)


def _may_be_stock(module: nn.Module) -> bool:
    """Whether the engine may have copied this module's settings.

    Those of any other module do not matter to it, and may change in every call.
    """
    is_known = type(module).__module__.startswith(("torch.nn.", "gatekern."))
    return is_known and _edits.is_plain(module)


def _is_finite_float32(t: Tensor) -> bool:
    """Whether the engine can take a weight.

    The engine skips products with zero, which is exact only for finite weights: 0 * inf is NaN.
    """
    if not t.is_floating_point() or not t.numel():
        return True
    return t.dtype == torch.float32 and bool(torch.stack(t.detach().aminmax()).isfinite().all())


def _cpu_backend() -> CpuBackend | None:
    """The backend for this call, if the engine may take it."""
    if torch.is_autocast_enabled("cpu") or private.has_global_hooks():
        return None
    if (forced := selection.forced_backend()) is None:
        return selection.DEFAULT_CPU
    backend = selection.load(forced) if selection.allows_cpu_kernels() else None
    return backend if isinstance(backend, CpuBackend) else None


def names_of_fields(model: Any) -> Sequence[Any]:
    """The names of a model's fields, or for a model of ready embeddings their indices."""
    if layout := next(model._layouts(), None):
        return [p.name for p in layout.places]
    return range(next(m for m in model.modules() if isinstance(m, ReadyEmbeddings)).sizes[0])


def _indices(chosen: Iterable[Any], names: Sequence[Any]) -> list[int]:
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        raise TypeError(f"request_fields must be a list of fields' names; got {chosen!r}")
    indices = []
    for name in chosen:
        if name not in names:
            raise ValueError(f"request field {not_a_field(name, names)}")
        if (index := names.index(name)) in indices:
            raise ValueError(f"request_fields has {name!r} more than once")
        indices.append(index)
    return sorted(indices)


@leaf
def check_request(inputs: Any, names: Sequence[Any], by_name: bool) -> Any:
    """Returns the inputs, if the request fields that they hold have one row."""
    if not isinstance(inputs, Mapping if by_name else Sequence):
        wanted = "map field names to tensors" if by_name else "be a list of embeddings"
        raise TypeError(
            f"a ranker's inputs must {wanted}, with one row for each request field; "
            f"got {type(inputs).__name__}"
        )
    given = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs))
    for name in names:  # the embedding refuses those that are missing
        t = given.get(name)
        if isinstance(t, Tensor) and (t.dim() == 0 or t.shape[0] != 1):
            raise checks.wrong_shape(f"request field {name!r}", t, "[1, ...], with one row")
    return inputs


class Ranker(Model):
    """A frozen copy of a model that scores N candidate items for one request.

    Get one from a model's `ranker` method, or from `load`. It gives the model's logits in eval
    mode, up to rounding, but does the work for the request's own fields only once. Any number of
    threads may call it at once.

    On a CPU in float32, a request is one native call on a packed copy of the weights. On a GPU, in
    another dtype, under autocast or a tracer, or with hooks or layers of your own, it runs PyTorch
    ops. It packs its weights again when you edit it, move it or load a `state_dict` into it. To
    change only a part of a weight, write under `torch.no_grad()` and not through `.data` or NumPy,
    because PyTorch keeps no record of those writes.

    Args:
        model: the model to copy, which its `ranker` method passes.
        request_fields: the names of the fields that are the same for all items of a request, or for
            ready embeddings their indices.

    Example:
        >>> from gatekern.models import Categorical, FiBiNET
        >>> model = FiBiNET([Categorical(name, 100) for name in ("user", "hour", "item")], 8, [32])
        >>> ranker = model.ranker(["user", "hour"])
        >>> request = ranker.encode({"user": 7, "hour": 20, "item": [3, 14, 15]})
        >>> ranker(request).shape
        torch.Size([3])
    """

    _ATTRIBUTES: ClassVar[dict[str, str]] = {"request_fields": "request_fields"}
    _packed: _Packed | None = None

    def __init__(self, model: Any, request_fields: Iterable[str | int]) -> None:
        """Records the config and the request's fields.

        A subclass then takes what it needs from the frozen `model`, and calls `eval`.
        """
        super().__init__()
        config = model._config() if model._built_from.named else model._built_from  # a pickle's
        self._built_from, self._code = replace(config, model=_name(config.model)), model._code
        names = names_of_fields(model)
        request = _indices(request_fields, names)
        self.request_fields = tuple(names[i] for i in request)
        # The request's fields and the items', by index. Averaging would change a buffer.
        self._places = tuple(request), tuple(i for i in range(len(names)) if i not in request)

    def _in_plain_ops(self, inputs: Inputs, *others: Any) -> Tensor:
        raise NotImplementedError

    def _write(self, w: Writer, scenario: int | None) -> Slot:
        """Writes the formula for the engine and returns the logits' slot, or raises Unsupported."""
        raise NotImplementedError

    def _scenarios(self) -> Iterable[int | None]:
        """The scenarios that each need their own program, or [None] for a model without any."""
        return [None]

    def _engines(self) -> dict[int | None, Engine]:
        """The engine for each scenario.

        They are packed again if the ranker was edited, moved or loaded into since the last call.
        """
        if (packed := self._packed) is None or not packed.fits(self):
            with private.without_function_modes():  # such as a default device
                packed = self._packed = _Packed(self)
        return packed.engines

    def _natively(self, inputs: Inputs, scenario: int | None = None) -> Tensor | None:
        """The logits from the engine, or None if this call must run in plain ops."""
        if tracing.mode() != "eager" or not isinstance(inputs, Mapping | list | tuple):
            return None
        if not (backend := _cpu_backend()) or not (engine := self._engines().get(scenario)):
            return None
        return engine(backend, inputs)

    def forward(self, inputs: Inputs) -> Tensor:
        """Scores one request's items. A ranker of MultiFS also takes a `scenario` of shape `[1]`.

        Args:
            inputs: a mapping from field names to tensors, such as `encode` gives, with one row for
                each request field and N rows for the others. For ready embeddings, a list of
                `[1, D]` and `[N, D]` tensors.

        Returns:
            The logits, `[N]` or `[N, num_tasks]`, without a gradient.

        Raises:
            ValueError: a field is missing or has the wrong shape, or a request field does not have
                exactly one row.
            IndexError: an id is out of range in a field with `unknown="raise"`.
        """
        logits = self._natively(inputs)
        return self._in_plain_ops(inputs).detach() if logits is None else logits

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode. `load` ends with this call, which packs before any request."""
        super().train(False)
        if tracing.mode() == "eager" and selection.DEFAULT_CPU:
            self._engines()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._packed = None
        super()._load_from_state_dict(*arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_packed"}

    def extra_repr(self) -> str:
        return f"request_fields={list(self.request_fields)}"


class ModelRanker(Ranker):
    """A ranker that holds the whole frozen model, as `model`."""

    def __init__(self, model: Model, request_fields: Iterable[str | int]) -> None:
        _edits.settle(own := frozen(model._whole()))
        super().__init__(own, request_fields)
        self.model: Any = own
        self.eval()

    def _config(self) -> Config:
        config, own = self.model._config(), super()._config()
        request = {"request_fields": own.arguments["request_fields"]}
        return Config(own.model, config.arguments | request, [*config.named, *request])

    def _current_code(self) -> dict[str, Any]:
        return self.model._current_code()

    def _probe_outputs(self) -> Tensor | None:
        return self.model._probe_outputs()

    def _first_layer(self, linear: Any, x: Tensor) -> Tensor:
        """`linear(x.flatten(1))` for `x [N, F, D]`, which multiplies the request's fields once."""
        if not (all(self._places) and _edits.is_plain(linear, nn.Linear)):
            return linear(x.flatten(1))
        return _split_linear(x, linear.weight, linear.bias, self._places[1])

    def _stack(self, layers: Any, x: Tensor) -> Tensor:
        """An MLP on `x [N, F, D]`, which starts with `_first_layer`."""
        first, *others = layers
        return run_layers(others, self._first_layer(first, x))


@leaf
def _split_linear(x: Tensor, weight: Tensor, bias: Tensor | None, items: tuple[int, ...]) -> Tensor:
    index = constants((items,), x.device)[0]

    def of_items(t: Tensor) -> Tensor:
        if items[-1] - items[0] == len(items) - 1:
            return t[:, items[0] : items[-1] + 1].flatten(1)
        return t.index_select(1, index).flatten(1)

    request = x[:1].sum(0, keepdim=True).index_fill(1, index, 0)  # one row, even with no items
    once = F.linear(request.flatten(1), weight, bias)
    return torch.addmm(once, of_items(x), of_items(weight.unflatten(1, x.shape[1:])).T)


def _name(model: str) -> str:
    """A ranker's `Config.model`. FiBiNET's was the first, and files know it by the short name."""
    return "Ranker" if model == "FiBiNET" else f"{model}.ranker"


def with_ranker(kind: Class) -> Class:
    """Lets `load` build the ranker of this class of model from its config."""

    def build(request_fields: Sequence[Any], **others: Any) -> Any:
        return cast(Any, kind)(**others).ranker(request_fields)

    register(_name(kind.__name__), build)
    return kind
