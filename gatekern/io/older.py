"""Reads checkpoints of formats 1 and 2, which record no options.

Reads MultiFS's selection from checkpoints of formats 1 and 2, which kept it in the logits.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..distributed import tensors
from ..fields.layout import FieldLayout
from ..fields.places import KEY, decode_json, encode_json
from ..nn import _edits
from ..runtime.checks import warn_of_default
from .config import Config

# What an option was unless it was named. No other option's default may change.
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
_IN_FORMAT_1 = ("name", "kind", "pooling", "padding_idx", "unknown")  # assumed, as it lacks them
State = dict[str, Any]


def _is_config(key: str, t: Any) -> bool:
    """No older extra state is as long, but for a list of fields."""
    extra = key.endswith(KEY) and not key.endswith("layout." + KEY)
    return extra and isinstance(t, Tensor) and t.numel() >= 1024


def upgrade(state: State, prefix: str, model: Any, own: Config) -> Config | None:
    """Gives an older checkpoint today's keys, and returns what is known of its options."""
    if any(key.startswith(prefix) and _is_config(key, t) for key, t in state.items()):
        return None
    for name, layout in model.named_modules(remove_duplicate=False):
        if isinstance(layout, FieldLayout) and f"{prefix}{name}.bounds" in state:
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
    for option in list(defaults):  # only for the layers whose weights come, and do not say
        holder = prefix + model._ATTRIBUTES[option].rpartition(".")[0]
        keys = [key for key in state if key.startswith(holder) and not key.endswith(KEY)]
        if not keys or (option == "senet_activation" and f"{holder}.{KEY}" in state):
            del defaults[option]
    changed = [name for name, value in defaults.items() if own.arguments.get(name, value) != value]
    has_fields = any(isinstance(module, FieldLayout) for module in model.modules())
    if changed and has_fields and not any(key.endswith("layout." + KEY) for key in state):
        warn_of_default(changed[0], defaults[changed[0]])
    return Config(own.model, defaults | known, list(known), format=2)


def require_names(state: State) -> None:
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
    size = state.pop(prefix + "size", None)
    found = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    if size is not None:
        kept = _edits.without_masks(found)
        state[prefix + KEY] = torch.tensor([int(size) - len(found) + len(kept), rewound])
        for key, t in kept.items():
            state[f"{prefix}{key.removeprefix(prefix).replace('.', '/')}.{KEY}"] = t


def _compact(state: State, prefix: str) -> dict[str, Any]:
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
    """Adds `selected` and `seen`. The gates' signs held the selection, and `_flipped` says which
    of them it had changed. 0 is off, so the smallest positive number was its mirror image."""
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
    """Only the penalties moved the gates of ids that never came, so they share a row of logits."""
    keys = torch.zeros_like(logits[:, 0], dtype=torch.float64)
    for column in logits.unbind(1):
        keys.mul_(1.37).add_(column)
    _, groups, sizes = keys.unique(return_inverse=True, return_counts=True)
    crowds, found = sizes[groups], torch.zeros_like(keys, dtype=torch.bool)
    for later in range(4):  # those that a warm start added end on other logits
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
