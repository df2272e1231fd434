"""The one reader of what earlier releases stored. It runs only while something is loaded.

`upgrade` and `add_selection` give today's keys to a `state_dict` of format 1 or 2, which record no
options. `fbgemm_states` and `unpad_sums` convert a sharded optimizer's state of release 0.2.0.
`read` opens what `torch.save` wrote: a compact model's file, or a pickled ranker or compact model.

`nn.SENet` alone reads its older default itself, because it lies below this file and must load in a
user's own model too.
"""

import io
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, pairwise, product
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from ..distributed import tensors
from ..fields.layout import FieldLayout, layouts_in
from ..fields.places import KEY, decode_json, encode_json
from ..fields.values import Vocabulary
from ..nn import _edits
from ..ops.bilinear_interaction import count_pairs, pair_number
from ..runtime.checks import warn_of_default
from .config import (
    CODE,
    FIELDS,
    MODELS,
    Config,
    Contents,
    WithinSize,
    fill,
    outline,
    plain,
)

# The defaults under formats 1 and 2. Those do not record options, so no other default may change.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "FiBiNET": {"senet_activation": "relu"},
    "Ranker": {"senet_activation": "relu"},
    "FiBiNETPlus": {"numeric_size": False},
    "TwoTower": {"temperature": 0.2},
    "MultiFS": {
        "shared_loss": 0.1,
        "shared_l1": 2e-8,
        "own_l1": 1e-9,
        "orthogonality": 1e-8,
        "lazy_penalties": False,
    },
}
_IN_FORMAT_1 = ("name", "kind", "pooling", "padding_idx", "unknown")  # taken from the model
State = dict[str, Any]


def _is_config(key: str, t: Any) -> bool:
    """Whether an entry of a `state_dict` is a model's config, which formats 1 and 2 lack.

    A config is padded to 1024. The only older extra state that long is a list of fields.
    """
    extra = key.endswith(KEY) and not key.endswith("layout." + KEY)
    return extra and isinstance(t, Tensor) and t.numel() >= 1024


def upgrade(state: State, prefix: str, model: Any, own: Config) -> Config | None:
    """Gives an older checkpoint today's keys, and returns what is known of its options.

    For a checkpoint of today's format it does nothing, and returns None.
    """
    if any(key.startswith(prefix) and _is_config(key, t) for key, t in state.items()):
        return None
    for name, layout in (layouts := layouts_in(model)):
        if f"{prefix}{name}.bounds" in state:
            _name_fields(state, f"{prefix}{name}.", layout)
    known, extra = dict[str, Any](), state.pop(prefix + KEY, None)
    if own.model == "MultiFS" and extra is not None:
        _snapshot(state, prefix + "_snapshot.", rewound=int(extra) == 2)
    elif own.model == "Ranker" and extra is not None:
        fields = decode_json(state, prefix + "embedding.layout.")
        known["request_fields"] = [fields[i]["name"] if fields else i for i in extra.tolist()]
    elif prefix + "row_of" in state:
        known = _compact(state, prefix)
    defaults = {k: v for k, v in _DEFAULTS.get(own.model, {}).items() if k not in own.named}
    for option in list(defaults):  # keep it if its layer's weights come, with no record of it
        holder = prefix + model._ATTRIBUTES[option].rpartition(".")[0]
        keys = [key for key in state if key.startswith(holder) and not key.endswith(KEY)]
        if not keys or (option == "senet_activation" and f"{holder}.{KEY}" in state):
            del defaults[option]
    changed = [name for name, value in defaults.items() if own.arguments.get(name, value) != value]
    if changed and layouts and not any(key.endswith("layout." + KEY) for key in state):
        warn_of_default(changed[0], defaults[changed[0]])
    return Config(own.model, defaults | known, list(known), format=2)


def require_names(state: State) -> None:
    """Refuses format 1 for a warm start, which matches fields by name."""
    if any(key.endswith("layout.bounds") for key in state):
        raise ValueError(
            "the checkpoint is of an older format, which does not name its fields: load it into a "
            "model with its own fields, and pass that model's state_dict"
        )


def _name_fields(state: State, prefix: str, layout: FieldLayout) -> None:
    """Format 1 has only each field's first row, and the table's end."""
    saved, bounds = [], state.pop(prefix + "bounds")
    for i, (start, end) in enumerate(pairwise(map(round, bounds.tolist()))):
        own = (layout.description[i:] or [{"name": i}])[0]
        assumed = {key: own[key] for key in _IN_FORMAT_1 if key in own}
        saved.append({"rows": end - start, "start": start} | assumed)
    state[prefix + KEY] = encode_json(saved)


def _snapshot(state: State, prefix: str, rewound: bool) -> None:
    """A snapshot's tensors were plain keys, and are now each the extra state of a `Held`."""
    size = state.pop(prefix + "size", None)
    found = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    if size is not None:
        kept = _edits.without_masks(found)
        state[prefix + KEY] = torch.tensor(
            [int(size) - len(found) + len(kept), rewound], device="cpu"
        )
        for key, t in kept.items():
            state[f"{prefix}{key.removeprefix(prefix).replace('.', '/')}.{KEY}"] = t


def _compact(state: State, prefix: str) -> dict[str, Any]:
    """Moves a compact model's maps under `held`, and returns the options that its keys imply."""
    known: dict[str, Any] = {"row_dtype": None}
    if (number := state.pop(prefix + "scenario", None)) is not None or prefix + "kept" in state:
        known["scenario"] = None if number is None else round(float(number))
    if prefix + "scale" in state:
        known["row_dtype"] = str(state[prefix + "weight"].dtype).removeprefix("torch.")
    for name in ("row_of", "kept", "weight")[: 2 + bool(known["row_dtype"])]:
        if prefix + name in state:
            state[f"{prefix}held.{name}.{KEY}"] = state.pop(prefix + name)
    return known


def add_selection(state: State, prefix: str, table: Any) -> None:
    """Adds MultiFS's `selected` and `seen` to a checkpoint that lacks them.

    `select` used to negate the logits whose gates it changed, and to mark them in `_flipped`. A
    logit of 0 is off, so it was exchanged with the smallest positive number.
    """
    flipped, gates = state.pop(prefix + "_flipped", None), prefix + "gates"
    if f"{prefix}selected.{KEY}" in state or f"{prefix}seen.{KEY}" in state:
        return
    inner = f"{prefix}parametrizations.gates."
    if parts := {k.removeprefix(inner): t for k, t in state.items() if k.startswith(inner)}:
        logits = torch.func.functional_call(table.parametrizations.gates, parts, ())
    elif (logits := _edits.masked(state, [gates]).get(gates)) is None or prefix + KEY not in state:
        return
    logits = tensors.whole(logits).detach()
    state[f"{prefix}selected.{KEY}"] = (logits > 0) & bool(state[prefix + KEY][0])
    if flipped is not None and flipped.any():
        tiny = torch.finfo(torch.float32).tiny
        mirror = (-logits).masked_fill(logits == 0, tiny).masked_fill(logits == tiny, 0)
        logits = torch.where(flipped.to(logits.device, torch.bool), mirror, logits)
        tensors.assign(searched := state[gates].clone(), logits)
        state[gates] = searched
    state[f"{prefix}seen.{KEY}"] = (~_unseen(logits, table.init_logit)).int()


def _unseen(logits: Tensor, init_logit: float) -> Tensor:
    """Which ids never appeared in a batch, judged from their `[V, 1+K]` logits.

    Only the penalties moved such ids' gates, so they all have the same row of logits. This looks
    for rows that repeat much more often than the others do by chance.
    """
    keys = torch.zeros_like(logits[:, 0], dtype=torch.float64)
    for column in logits.unbind(1):
        keys.mul_(1.37).add_(column)
    _, groups, sizes = keys.unique(return_inverse=True, return_counts=True)
    crowds, found = sizes[groups], torch.zeros_like(keys, dtype=torch.bool)
    for later in range(4):  # the unseen ids that each warm start added share another row
        size, row = crowds.max(0)
        # A vectorised optimizer may round the table's last few rows differently.
        slack = 1e-6 * (logits[row].abs() + abs(init_logit))
        alike = ((logits - logits[row]).abs() <= slack).all(1)
        others = int(crowds.masked_fill_(alike, 0).count_nonzero())
        by_chance = max(1, int(crowds.max()))
        # Gates that were set by hand repeat more, or leave few others.
        searched = by_chance <= 1 + (others + 50) // 100 and others >= 20 * later
        if searched and (alike.sum() if by_chance == 1 else size) > 2 * by_chance:
            found = crowds == 0
    return found


def fbgemm_states(states: Mapping[Any, State]) -> list[State]:
    """Those of an optimizer's states which show that release 0.2.0, which ran FBGEMM, saved them.

    A dense parameter has no "row_sum": that release wrote the int 0 there, and this one writes 0.0.
    The mark cannot have a key of its own, as `torch.distributed.checkpoint` would then refuse
    every older folder.
    """
    return [state for state in states.values() if type(state.get("row_sum")) is int]


def unpad_sums(row_sum: Tensor | None, width: int) -> None:
    """Converts a sharded table's sums from such a state, in place. FBGEMM pads a row to a multiple
    of 4, so for D = 6 it held sum(g²) / 8 where `RowwiseAdagrad` holds sum(g²) / 6."""
    if row_sum is not None and (padding := -width % 4):
        warnings.warn(
            "gatekern: this optimizer state is from release 0.2.0, and is read as a sharded "
            "optimizer's. If it is an unsharded one's, load it into an unsharded optimizer, "
            "and give that one's state_dict() to load_state_dict",
            stacklevel=2,
        )
        tensors.local(row_sum).mul_((width + padding) / width)


_COMPACT = "gatekern_compact_multifs"  # the key of a compact file's version
_DIRECTORY = 0x10  # the zip attribute for which torch.load leaves a member's tensor unfilled
_TOWER = "tower", "hidden_dims", "dropout", "activation", "batch_norm"
# Of these classes, and of the models, a pickle's attributes are only read to build new objects.
_REBUILT = "FieldLayout", "Held", "RequestPairs", "MixedPairs", "ItemPairs"


class _Record(nn.Module):
    """Holds the attributes of a pickled object whose class has since changed or gone."""

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls)


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _allowed(paths: list[str]) -> list[Any]:
    """What a pickle may use besides tensors: PyTorch's modules, and a class for each of ours.

    Ours have moved between releases, so they go by name alone. A pickle of this release, which is
    known by the path of its `Config`, gets today's classes throughout.
    """
    current = f"{Config.__module__}.Config" in paths
    bases = nn.Module, prune.BasePruningMethod
    kinds = [*FIELDS.values(), Vocabulary, *(kind for base in bases for kind in _family(base))]
    # The classes that `patch` makes are in our package too, and keep their originals' names. So a
    # patched DeepCTR-Torch `DNN` would be taken for MultiFS's tower of that name.
    kinds = [k for k in kinds if not k.__module__.startswith("gatekern.integrations.")]
    ours = {k.__name__: k for k in kinds if k.__module__.startswith("gatekern.")}
    theirs = [k for k in kinds if f"{k.__module__}.".startswith(("torch.nn.", "torch.ao.nn."))]
    allowed: list[Any] = [*theirs, torch.ScriptObject]
    for path in (path for path in paths if path.startswith("gatekern.")):
        home, _, name = path.rpartition(".")
        kind = getattr(sys.modules.get(home), name, None) if current else ours.get(name)
        if not current and (kind is None or name in (*MODELS, *_REBUILT)):
            kind = type(name, (_Record,), {"__module__": "pickled"})
        if isinstance(kind, type) and kind.__module__.startswith(("gatekern.", "pickled")):
            allowed.append((kind, path))
    return allowed


def read(data: bytes) -> Contents | nn.Module:
    """A compact model's file or a pickled model. It runs no code that the user has not allowed."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:  # torch.load checks no CRC
        members = archive.infolist()
        if sum(m.file_size for m in members) > len(data):
            raise ValueError("its parts claim more bytes than it has")
        damaged = next((m.filename for m in members if m.external_attr & _DIRECTORY), None)
        if any(m.CRC for m in members):  # all are 0 after set_crc32_options(False)
            damaged = damaged or archive.testzip()
    if damaged:
        raise ValueError(f"its part {damaged} is damaged")
    paths = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    with torch.serialization.safe_globals(_allowed(paths)):
        found = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True, mmap=False)
    if isinstance(found, nn.Module):
        with WithinSize(len(members), len(data)):
            return _rebuilt(found)
    if not isinstance(found, dict) or found.get(_COMPACT) not in (1, 2):
        raise ValueError("it was not written by a model's save")
    fields = [_field(FIELDS[kind](**settings)) for kind, settings in found["fields"]]
    contents = _compact_contents(found["state"], fields, found["scenario"], found["tower"])
    outputs = found.get("answers")
    return contents._replace(probe_outputs=None if outputs is None else torch.as_tensor(outputs))


def _field(field: Any) -> Any:
    """`padding_idx=None` was stored as -1."""
    return replace(field, padding_idx=None) if getattr(field, "padding_idx", 0) == -1 else field


def _compact_contents(state: State, fields: list[Any], scenario: Any, tower: Any) -> Contents:
    """Works out a compact model's config. `tower` has the values of `_TOWER`, or is None."""
    weight, _ = state["weight"], state["row_of"]
    arguments = dict(zip(_TOWER, tower or [CODE], strict=False)) | {
        "fields": plain(fields),
        "embedding_dim": weight.shape[1],
        "num_rows": len(weight),
        "num_towers": state["kept"].shape[1] if scenario is None else 1,
        "scenario": scenario,
        "row_dtype": str(weight.dtype).removeprefix("torch.") if "scale" in state else None,
    }
    config = Config("CompactMultiFS", arguments, list(arguments))
    return Contents(config, state, state["scale" if "scale" in state else "weight"].dtype, None)


def _rebuilt(old: Any) -> nn.Module:
    """A pickled module, with today's objects in place of the records in it.

    They are made by their constructors and from stored formats, so nothing here depends on their
    attributes. The layers that a user may have edited, such as towers, are kept as they are.
    """
    if not isinstance(old, _Record):
        for name, child in list(old.named_children()):
            setattr(old, name, _rebuilt(child))
        return old
    builders = {"Ranker": _ranker, "CompactMultiFS": _compact_model, "FieldEmbedding": _embedding}
    if (kind := type(old).__name__) not in builders:
        raise ValueError(f"it holds a pickled {kind}: save its state_dict with its own release")
    _edits.settle(old)
    new = builders[kind](old)
    vars(new).update({name: value for name, value in vars(old).items() if "_hook" in name})
    if kind != "FieldEmbedding":
        new._built_from = Config(kind, {}, [])  # nothing says how its layers were built
    return new


def _fields_of(layout: Any) -> list[Any]:
    """A pickled layout's fields. It has a description only if 0.2.0 pickled it."""
    return [f if "description" in vars(layout) else _field(f) for f in layout.fields]


def _with_state(model: Any, state: State, layout: Any) -> Any:
    """Fills a new model, whose fields then read ids by the same rule as the pickled `layout`'s."""
    saved = vars(layout).get("description") or [e | {"rule": 1} for e in model.layout.description]
    return fill(model, state | {"layout." + KEY: encode_json(saved)})


def _embedding(old: Any) -> Any:
    state = dict(old.named_parameters(recurse=False))
    width = state[(old._projections or ["weight"])[0]].shape[-1]
    model = MODELS["FieldEmbedding"](_fields_of(old.layout), width, device="meta")
    return _with_state(model, state, old.layout)


def _compact_model(old: Any) -> Any:
    found = {name: getattr(old, name, None) for name in ("weight", "scale", "row_of", "kept")}
    found |= {name: held.value for name, held in getattr(old, "held", {}).items()}
    state = {name: t for name, t in found.items() if t is not None}
    contents = _compact_contents(state, _fields_of(old.layout), old.scenario, None)
    model = _with_state(outline(contents.config, {}, contents.dtype), state, old.layout)
    model.towers = _rebuilt(old.towers)
    return model


def _ranker(old: Any) -> Any:
    """Puts the pairs' weights back where a FiBiNET has them, and makes a ranker of that."""
    (request, items), parts, hidden = old._places, old.pairs, len(old.bias)
    kind = next((part.kind for part in parts.values() if "kind" in vars(part)), "interaction")
    count, width = len(request) + len(items), next(iter(parts.values())).bilinear.shape[-1]
    layout = getattr(old.embedding, "layout", None)
    model = MODELS["FiBiNET"](
        count if layout is None else _fields_of(layout), width, [hidden], kind=kind, device="meta"
    )
    # Both branches' weights: `[2, matrices, D, D]`, and `[2, pairs, D, H]` for the first layer.
    bilinear = old.bias.new_zeros(2, *model.bilinear[0].shape)
    dense = old.bias.new_zeros(2, count_pairs(count), width, hidden)
    for name, part in parts.items():
        own = request if name == "request" else items
        pairs: list[Any] = list(
            product(items, request) if name == "mixed" else combinations(own, 2)
        )
        numbers = [pair_number(count, *pair) for pair in pairs]
        rows = part.dense.mT if name == "item" else (part.raw, part.reweighted)
        for branch in (0, 1):
            dense[branch, numbers] = rows[branch].reshape(-1, width, hidden)
        if name == "mixed":  # it has a matrix for each pair, whatever the kind
            matrices, lefts = part.bilinear.transpose(2, 3).flatten(1, 2), list(map(min, pairs))
        else:
            matrices, lefts = part.bilinear, list(own[:-1])
        if kind == "all":
            bilinear[:] = matrices[:, 0] if name == "mixed" else matrices
        else:
            bilinear[:, lefts if kind == "each" else numbers] = matrices
    halves = dense.flatten(1, 2).mT.contiguous()
    state = {f"bilinear.{i}": bilinear[i] for i in (0, 1)}
    state |= {f"dense.{i}": halves[i] for i in (0, 1)}
    model.load_state_dict(state | {"bias": old.bias}, strict=False, assign=True)
    for name in ("embedding", "senet", "linear", "head"):
        setattr(model, name, _rebuilt(getattr(old, name)))
    model.linear._auxiliary = True
    return model.ranker(old.request_fields)
