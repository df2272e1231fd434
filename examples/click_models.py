"""The example's models, and how each is called on a batch of rows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from kuairand import ITEM_FIELDS, LABELS, TABS, VIEW_BUCKETS, Rows
from torch import Tensor, nn

import gatekern
from gatekern.models import (
    POSO,
    Categorical,
    FiBiNET,
    FiBiNETPlus,
    FieldEmbedding,
    MultiFS,
    TwoTower,
)

WIDTH, HIDDEN = 16, (256, 128)
VIEWS = Categorical("views", VIEW_BUCKETS)  # how much the user has watched so far
NEW_USER = Categorical("new_user", 2)  # the paper's code
Fields = list[Any]


def tower(inputs: int) -> nn.Sequential:
    """[B, F, D] to [B]."""
    first, second = HIDDEN
    layers = nn.Linear(inputs, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()
    return gatekern.nn.MLP(nn.Flatten(), *layers, nn.Linear(second, 1), nn.Flatten(0))


def mlp(fields: Fields, *between: nn.Module) -> nn.Sequential:
    return nn.Sequential(FieldEmbedding(fields, WIDTH), *between, tower(len(fields) * WIDTH))


def two_tower(fields: Fields) -> TwoTower:
    """The user's tower also has the context: the tab and the hour."""
    user, video = ([f for f in fields if (f.name in ITEM_FIELDS) == own] for own in (False, True))
    return TwoTower(user, video, WIDTH, HIDDEN)


def multifs(fields: Fields) -> MultiFS:
    """Each tab is a scenario."""
    return MultiFS(fields, WIDTH, len(TABS), hidden_dims=HIDDEN)


class POSOAttention(nn.Module):
    """The MLP also reads an attention over the videos that the user was last shown."""

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self.embedding, flat = FieldEmbedding(fields, WIDTH), len(fields) * WIDTH
        self.codes = nn.Parameter(torch.randn(VIEW_BUCKETS, 8))
        self.attention = gatekern.nn.POSOAttention(flat, WIDTH, 32, num_heads=2, code_dim=8)
        self.tower = tower(flat + 32)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x, ids = self.embedding(inputs).flatten(1), inputs["history"]
        history = self.embedding({"video_id": ids.clamp(min=0).flatten()}, ["video_id"])
        history = history.view(*ids.shape, WIDTH)
        seen = self.attention(x, history, self.codes, inputs["views"], padding_mask=ids < 0)
        return self.tower(torch.cat([x, seen], 1))


MODELS: dict[str, Callable[[Fields], Any]] = {
    "mlp": mlp,
    "senet": lambda fields: mlp(fields, gatekern.nn.SENet(len(fields))),
    "fibinet": lambda fields: FiBiNET(fields, WIDTH, HIDDEN, kind="each"),
    "fibinet-plus": lambda fields: FiBiNETPlus(fields, WIDTH, HIDDEN),
    "two-tower": two_tower,
    "poso-mlp": lambda fields: POSO([*fields, VIEWS], WIDTH, ["views"], HIDDEN),
    "poso-new-user": lambda fields: POSO([*fields, NEW_USER], WIDTH, ["new_user"], HIDDEN),
    "poso-attention": POSOAttention,
    "poso-mmoe": lambda fields: POSO(
        [*fields, VIEWS], WIDTH, ["views"], (128, 64), num_tasks=len(LABELS)
    ),
    "multifs": multifs,
}
WITHOUT_SAVE = "mlp", "senet", "poso-attention"  # plain modules, built from gatekern's layers


def run(model: nn.Module, rows: Rows) -> Any:
    """Click logits, or one logit per label. In training, MultiFS gives its own loss."""
    inner = getattr(model, "module", model)
    if isinstance(inner, MultiFS):
        return model(rows.inputs, rows.scenario, rows.click if model.training else None)
    return model(rows.inputs, rows.inputs) if isinstance(inner, TwoTower) else model(rows.inputs)
