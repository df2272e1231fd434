"""`Model`, the base of every model, which records its config in its `state_dict` and can be saved.

A file or an unsharded copy is built again from the config. `tensors_for` compares the live model
with such a one, and refuses any edit that would be lost on the way.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..distributed import tensors
from ..fields import places
from ..fields.encoding import Encoder
from ..fields.kinds import Field
from ..fields.layout import FieldLayout, layouts_in
from ..fields.places import KEY
from ..nn import _edits
from ..nn.masked_embedding import Gated
from ..runtime import private
from . import older
from .config import (
    FORMAT,
    Code,
    Config,
    Contents,
    Unknown,
    built,
    copied,
    fill,
    outline,
    plain,
    set_training_settings,
    training_settings,
    unknown_prefixes,
)
from .file import File, set_values_apart, write
from .held import Held

# Options that change no prediction, so that a run may go on with others.
_OF_TRAINING = (
    *("dropout", "sparse", "init_std", "init_logit", "init_threshold"),
    *("criterion", "shared_loss", "shared_l1", "own_l1", "orthogonality", "lazy_penalties"),
)
_ENCODERS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # kept out of copies and pickles


class Model(nn.Module):
    """A module with a config. Mark each subclass with `@configured`."""

    _built_from: Config
    _code: Code
    # The options that the model keeps in attributes, each with that attribute's path. A user may
    # set such an option later, and a checkpoint may restore the default that it was trained with.
    _ATTRIBUTES: ClassVar[Mapping[str, str]] = {}

    def _holder(self, option: str) -> tuple[nn.Module, str]:
        """The module that keeps one of `_ATTRIBUTES`, and the name of its attribute."""
        path, _, name = self._ATTRIBUTES[option].rpartition(".")
        return self.get_submodule(path), name

    def _config(self) -> Config:
        """The constructor's config, with the values that `_ATTRIBUTES` have now."""
        config = self._built_from
        arguments, named = dict(config.arguments), list(config.named)
        for option in self._ATTRIBUTES:
            value = getattr(*self._holder(option), self)  # the layer may have been replaced
            if value is not self and plain(value) != arguments.get(option):
                arguments[option], named = plain(value), [*named, option]
        return Config(config.model, arguments, list(dict.fromkeys(named)))

    def _current_code(self) -> dict[str, Any]:
        """The values that the arguments in `Config.code` have now, as far as they are known."""
        names = self._config().code
        held = {name: getattr(*self._holder(name)) for name in names if name in self._ATTRIBUTES}
        return {name: value for name, value in self._code.items() if name in names} | held

    def _dtype(self) -> torch.dtype:
        """The dtype that the model computes in.

        It is read from the last parameter, because MultiFS's gates come first and stay float32.
        """
        return [p.dtype for p in self.parameters() if p.is_floating_point()][-1]

    def get_extra_state(self) -> Tensor:
        """The config without the fields, which each `FieldLayout` records for itself.

        It is padded, because `torch.distributed.checkpoint` loads only into the shape it saved.
        """
        config = self._config()
        options = {k: v for k, v in config.arguments.items() if not _are_fields(v)}
        return places.encode_json(asdict(replace(config, arguments=options)), 1024)

    def set_extra_state(self, state: Tensor) -> None:
        """There is nothing to set, as `_load_from_state_dict` has compared the configs."""

    def _saved_config(self, state: dict[str, Any], prefix: str) -> Config | None:
        """The checkpoint's config, if it is for this class. An older `state` gets today's keys."""
        if saved := older.upgrade(state, prefix, self, self._config()):
            state[prefix + places.KEY] = self.get_extra_state()
            return saved
        found = places.decode_json(state, prefix, "config")
        if found and found["format"] > FORMAT:
            raise RuntimeError(f"the checkpoint has format {found['format']}: upgrade gatekern")
        return Config(**found) if found and found["model"] == self._built_from.model else None

    def _take_defaults(self, saved: Config, refuse: bool) -> None:
        """Takes the checkpoint's value for each option that neither program named.

        With `refuse`, any other difference that changes predictions raises. A warm start refuses
        nothing, and keeps its own options for training, because it begins a new run.
        """
        own, taken = self._config(), {}
        for name, theirs in saved.arguments.items():
            if (ours := own.arguments.get(name, theirs)) == theirs:
                continue
            if name in _OF_TRAINING and not refuse:
                continue
            if name in self._ATTRIBUTES and name not in (*own.named, *saved.named):
                taken[name] = theirs
            elif refuse and name not in _OF_TRAINING:
                raise RuntimeError(
                    f"the checkpoint is for other options: {name} is {ours!r} in the model, "
                    f"and {theirs!r} in the checkpoint"
                )
        for name, value in taken.items():
            setattr(*self._holder(name), value)
        self._built_from = replace(self._built_from, arguments=self._built_from.arguments | taken)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        """Refuses a checkpoint for other fields or options before any of it is loaded."""
        saved = self._saved_config(state, prefix)
        for name, layout in layouts_in(self):
            layout.accept(state, f"{prefix}{name}.", prefix + name[: name.rfind(".") + 1])
        if saved:
            self._take_defaults(saved, refuse=True)
        super()._load_from_state_dict(state, prefix, *others)

    def _whole(self) -> Self:
        """The model itself, or if it is sharded, `_rebuilt()`. Every rank must call it."""
        tensors.reshard(self)
        return self._rebuilt() if any(map(tensors.is_sharded, self.parameters())) else self

    def _rebuilt(self) -> Self:
        """A model with whole, plain tensors that predicts the same and shares no memory."""
        tensors.reshard(self)
        model = built(config := self._config(), self._current_code(), self._dtype())
        model._built_from, state = config, tensors_for(model, self)
        for key, t in state.items():
            whole = tensors.whole(t)  # gathering gives new memory, except for a replicated tensor
            state[key] = whole.clone() if whole.data_ptr() == tensors.local(t).data_ptr() else whole
        set_training_settings(fill(model, state), training_settings(self))
        return model.to(next(self.parameters()).device)

    def _probe_outputs(self) -> Tensor | None:
        """The outputs of the user's own towers for fixed inputs, which `load` compares."""
        return None

    @property
    def fields(self) -> list[Field]:
        """The model's fields, with their raw values. To retrain, give them to `infer_fields` as
        `known`.
        """
        found: dict[str, Field] = {}
        for field in (field for layout in self._layouts() for field in layout.fields):
            # A tower's own record of a field leaves out that it shares the other tower's rows.
            if field.name not in found or getattr(field, "shares", None):
                found[field.name] = field
        return list(found.values())

    def encode(self, frame: Any, only: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Turns raw values, such as text, prices and lists of tags, into the model's input tensors.

        `42`, `42.0`, "42" and " 42 " are one value. None, NaN, "" and "nan" are missing, and in a
        field with buckets so is any text without a digit. A time without a zone is in UTC. It warns
        if a column of 200 or more cells is wholly unknown, as after a change of format.

        Args:
            frame: a pandas or polars DataFrame, an Arrow table, or a mapping from names to arrays,
                lists or single values. Columns that are not fields are ignored.
            only: the names of the fields to encode. By default all are encoded.

        Returns:
            A tensor for each field, by name, on the model's device: `[B]` for a `Categorical` or
            `Numeric` field, `[B, L]` for a `MultiValued` one and `[B, dim]` for a `Dense` one. A
            single value gives one row, which the model repeats for the whole batch.

        Raises:
            ValueError: a column is missing, or has a cell that is ambiguous or that its field
                cannot take. The message names the column.
            TypeError: the model was built for ready embeddings, and has no fields.
        """
        like = next(p for p in self.parameters() if p.is_floating_point())
        return self._encoder()(frame, only, like)

    def _encoder(self) -> Encoder:
        """The `Encoder` of the model's fields.

        It is kept until a layout or its fields are replaced, as by loading a checkpoint.
        """
        now = [m.fields for m in self.modules() if isinstance(m, FieldLayout)]
        then, encoder = _ENCODERS.get(self, ([], None))
        if encoder is None or list(map(id, now)) != list(map(id, then)):
            encoder = Encoder([layout.fields for layout in self._layouts()])
            _ENCODERS[self] = now, encoder
        return encoder

    def _layouts(self) -> Iterator[FieldLayout]:
        for module in self.modules():
            own = module is self or not getattr(module, "_auxiliary", False)
            yield from (m for m in module.children() if own and isinstance(m, FieldLayout))

    def save(self, file: File) -> None:
        """Writes the model to one file, which `gatekern.models.load` reads.

        The file is in the safetensors format, with no pickle. It holds the weights, the
        constructor's arguments and the fields' raw values. It also records which parameters are
        frozen, each Dropout's `p` and each BatchNorm's `momentum`. Pruned and parametrised weights
        are saved as plain ones.

        Args:
            file: a path, or a binary stream, which is flushed and left open. An existing file is
                replaced only once the new one is complete, and its mode and, where permitted, its
                owner are kept.

        Raises:
            ValueError: the model has an edit that the file would lose, such as a hook or a replaced
                layer. Save the `state_dict` of such a model instead.
            OSError: a write failed.
        """
        if not self._built_from.named:
            raise ValueError("the model came from a pickle, which has no config: use torch.save")
        model = self._whole()
        config, code, dtype = model._config(), model._current_code(), model._dtype()
        expected = outline(config, code, dtype)
        if own := {prefix.partition(".")[0] for prefix in unknown_prefixes(expected)}:
            # Another thread may be training, and the probe outputs must be those of the weights
            # that are written. So the user's modules are copied, and the rest is shared.
            rest = [m for name, m in model.named_children() if name not in own]
            model = copied(model, {id(each): each for each in (*rest, *model.parameters(False))})
        usual = training_settings(expected)
        training = {k: v for k, v in training_settings(model).items() if usual.get(k, ()) != v}
        state = {key: tensors.whole(t) for key, t in tensors_for(expected, model).items()}
        values = set_values_apart(state, model)
        for name, module in expected.named_modules():  # int16 holds JSON in half the bytes
            key = f"{name}.{KEY}".lstrip(".")
            if isinstance(module, Model | FieldLayout) and key in state:
                state[key] = state[key].short()
        write(file, Contents(config, state, dtype, model._probe_outputs(), training, values), code)


def _are_fields(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


# A module's attributes that may differ from the config's, as they change no prediction or are in
# the `state_dict`.
_FREE = "training", "p", "inplace", "momentum", "sparse", "taken", "rewound", "lazy_penalties"


def _parts(module: nn.Module) -> dict[str, nn.Module]:
    """The children that are layers. Unlike `named_children`, it lists a shared one each time."""
    parts = module.named_modules(remove_duplicate=False)
    own = {name: part for name, part in parts if name and "." not in name}
    return {k: m for k, m in own.items() if k != "parametrizations" and not isinstance(m, Held)}


def _twins(built: nn.Module, live: nn.Module, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields the two models' modules in pairs. Raises if a pair differs in more than tensors."""
    if isinstance(built, Unknown):
        return
    built, live = private.unwrapped(built), private.unwrapped(live)
    settings = {k: v for k, v in vars(built).items() if isinstance(v, str | float | int)}
    free = (*_FREE, "scale") if isinstance(built, Gated) else _FREE
    changed = [k for k, v in settings.items() if k not in free and vars(live).get(k, v) != v]
    cause = _edits.why_not_plain(live, type(built), copying=True)
    if cause == "has a hook" and private.own_hooks(live) == private.own_hooks(built):
        cause = None  # the user's function puts that hook on every tower that it builds
    if changed := [name for name in changed if not name.startswith("_")]:
        cause = cause or f"has another {changed[0]}"
    if list(parts := _parts(live)) != list(_parts(built)):
        cause = cause or "has other layers"
    if cause:
        raise _edited(prefix[:-1] or "the model", cause)
    yield prefix, built, live
    for name, part in _parts(built).items():
        yield from _twins(part, parts[name], f"{prefix}{name}.")


def _edited(name: str, cause: str) -> ValueError:
    return ValueError(
        f"{name} was edited: it {cause}, which a model built from the config would lack. Undo "
        "that, or load the state_dict into a whole model with the same edits"
    )


@torch.no_grad()
def tensors_for(built: nn.Module, live: nn.Module) -> dict[str, Tensor]:
    """The state that makes `built` predict as `live` does. Pruned or parametrised weights become
    plain. The other tensors are the live ones, and may be sharded."""
    state, known = live.state_dict(), built.state_dict()
    for prefix, ours, theirs in _twins(built, live, ""):
        for name, t in ours.state_dict().items():
            if "." not in name and name != KEY and prefix + name in known:
                if prefix + name not in state:
                    for key in _edits.behind(theirs, name):
                        del state[prefix + key]
                    state[prefix + name] = _edits.current(theirs, name)
                if getattr(state[prefix + name], "shape", None) != t.shape:
                    raise _edited(prefix + name, "has another shape")
    own = unknown_prefixes(built)
    if extra := [k for k in state if not (k in known or k.startswith(own) or k.endswith(KEY))]:
        raise _edited(extra[0], "was added")
    return state
