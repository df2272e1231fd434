"""The base of every model: its checkpoints record its config, and are checked against it.

Compares a model with one built from its config, so that no edit is lost without a word.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..distributed import tensors
from ..fields import encoding, places
from ..fields.layout import FieldLayout
from ..fields.places import KEY
from ..nn import _edits
from ..nn.masked_embedding import Gated
from ..runtime import private
from . import older
from .config import FORMAT, Code, Config, Unknown, built, fill, float_type, outline, plain
from .file import Contents, File, write
from .held import Held

# Options that change no prediction, so that a run may go on with others.
_OF_TRAINING = (
    *("dropout", "sparse", "init_std", "init_logit", "init_threshold"),
    *("criterion", "shared_loss", "shared_l1", "own_l1", "orthogonality", "lazy_penalties"),
)


class Model(nn.Module):
    """Mark a subclass with `@configured`."""

    _built_from: Config
    _code: Code
    # The options that live on in attributes, where users may set them and older defaults can go.
    _ATTRIBUTES: ClassVar[Mapping[str, str]] = {}

    def _holder(self, option: str) -> tuple[nn.Module, str]:
        path, _, name = self._ATTRIBUTES[option].rpartition(".")
        return self.get_submodule(path), name

    def _config(self) -> Config:
        config = self._built_from
        arguments, named = dict(config.arguments), list(config.named)
        for option in self._ATTRIBUTES:
            value = getattr(*self._holder(option), self)  # the layer may have been replaced
            if value is not self and plain(value) != arguments.get(option):
                arguments[option], named = plain(value), [*named, option]
        return Config(config.model, arguments, list(dict.fromkeys(named)))

    def get_extra_state(self) -> Tensor:
        """The layouts hold the fields. The rest is padded, as some loaders insist on one shape."""
        config = self._config()
        options = {k: v for k, v in config.arguments.items() if not _are_fields(v)}
        return places.encode_json(asdict(replace(config, arguments=options)), 1024)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has seen it."""

    def _saved_config(self, state: dict[str, Any], prefix: str) -> Config | None:
        if saved := older.upgrade(state, prefix, self, self._config()):
            state[prefix + places.KEY] = self.get_extra_state()
            return saved
        found = places.decode_json(state, prefix, "config")
        if found and found["format"] > FORMAT:
            raise RuntimeError(f"the checkpoint has format {found['format']}: upgrade gatekern")
        return Config(**found) if found and found["model"] == self._built_from.model else None

    def _take_defaults(self, saved: Config, refuse: bool) -> None:
        """An option that nobody named keeps the default that the checkpoint was trained with. A
        warm start refuses nothing, and begins a new run with its own options for training."""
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
        for name, module in self.named_modules(remove_duplicate=False):
            if isinstance(module, FieldLayout):
                module.accept(state, f"{prefix}{name}.", prefix + name[: name.rfind(".") + 1])
        if saved:
            self._take_defaults(saved, refuse=True)
        super()._load_from_state_dict(state, prefix, *others)

    def _whole(self) -> Self:
        """The model, or if it is sharded a whole one that predicts the same."""
        tensors.reshard(self)
        if not (shards := [p for p in self.parameters() if tensors.is_sharded(p)]):
            return self
        model = built(config := self._config(), self._code, float_type(self))
        model._built_from = config
        return fill(model, tensors_for(model, self)).to(shards[0].device)

    def _answers(self) -> Tensor | None:
        """What the user's own modules give for fixed inputs, by which others are told from them."""
        return None

    def encode(self, frame: Any, only: Sequence[str] | None = None) -> dict[str, Tensor]:
        """The model's inputs, from a DataFrame or a mapping of arrays, lists or single values.

        It needs pandas. Other columns are ignored, and with `only`, so are the other fields.
        """
        like = next(p for p in self.parameters() if p.is_floating_point())
        return encoding.encode(list(self._layouts()), frame, only, like)

    def _layouts(self) -> Iterator[FieldLayout]:
        for module in self.modules():
            own = module is self or not getattr(module, "_auxiliary", False)
            yield from (m for m in module.children() if own and isinstance(m, FieldLayout))

    def save(self, file: File) -> None:
        """Writes one safetensors file for `gatekern.models.load`, to a path or a stream.

        A file that is already at the path stays whole until the new one is.
        """
        if not self._built_from.named:
            raise ValueError("the model came from a pickle, which has no config: use torch.save")
        model = self._whole()
        config, answers = model._config(), model._answers()
        state = tensors_for(outline(config, model._code), model)
        write(file, Contents(config, state, float_type(model), answers))


def _are_fields(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


# Settings that change no prediction, or that are state.
_FREE = "training", "p", "inplace", "momentum", "sparse", "taken", "rewound", "lazy_penalties"


def _parts(module: nn.Module) -> dict[str, nn.Module]:
    parts = module.named_modules(remove_duplicate=False)
    own = {name: part for name, part in parts if name and "." not in name}
    return {k: m for k, m in own.items() if k != "parametrizations" and not isinstance(m, Held)}


def _twins(built: nn.Module, live: nn.Module, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Their modules side by side. It raises at the first that differs in more than tensors."""
    if isinstance(built, Unknown):
        return
    live, parts = private.unwrapped(live), _parts(private.unwrapped(live))
    settings = {k: v for k, v in vars(built).items() if isinstance(v, str | float | int)}
    free = (*_FREE, "scale") if isinstance(built, Gated) else _FREE
    changed = [k for k, v in settings.items() if k not in free and vars(live).get(k, v) != v]
    if type(live).forward is not type(built).forward or "forward" in vars(live):
        cause = f"is a {type(live).__name__} with another forward"
    elif private.own_hooks(live) != private.own_hooks(built):
        cause = "has a hook"
    elif changed := [name for name in changed if not name.startswith("_")]:
        cause = f"has another {changed[0]}"
    elif list(parts) != list(_parts(built := private.unwrapped(built))):
        cause = "has other layers"
    else:
        yield prefix, built, live
        for name, part in _parts(built).items():
            yield from _twins(part, parts[name], f"{prefix}{name}.")
        return
    raise _edited(prefix[:-1] or "the model", cause)


def _edited(name: str, cause: str) -> ValueError:
    return ValueError(
        f"{name} was edited: it {cause}, which a model built from the config would lack. Undo "
        "that, or load the state_dict into a whole model with the same edits"
    )


@torch.no_grad()
def tensors_for(built: nn.Module, live: nn.Module) -> dict[str, Tensor]:
    """The state that makes `built` predict as `live` does: whole, and with no pruning."""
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
    own = tuple(name + "." for name, m in built.named_modules() if isinstance(m, Unknown))
    if extra := [k for k in state if not (k in known or k.startswith(own) or k.endswith(KEY))]:
        raise _edited(extra[0], "was added")
    return {key: tensors.whole(t) for key, t in state.items()}
