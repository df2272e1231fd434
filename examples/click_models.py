"""The example's models. Each maps a batch of rows to click logits."""

import torch
from kuairand import FIELDS, TABS, VIEW_BUCKETS, Rows
from torch import Tensor, nn

import gatekern

WIDTH, HIDDEN = 16, (256, 128)
FLAT = len(FIELDS) * WIDTH


def embedding(num_ids: int) -> nn.Embedding:
    table = nn.Embedding(num_ids, WIDTH)
    nn.init.normal_(table.weight, std=0.01)
    return table


def tower() -> nn.Sequential:
    """[B, F, D] to [B]."""
    first, second = HIDDEN
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(FLAT, first),
        nn.ReLU(),
        nn.Linear(first, second),
        nn.ReLU(),
        nn.Linear(second, 1),
        nn.Flatten(0),
    )


class MLP(nn.Module):
    def __init__(self, num_ids: int) -> None:
        super().__init__()
        self.table, self.tower = embedding(num_ids), tower()

    def forward(self, rows: Rows) -> Tensor:
        return self.tower(self.table(rows.ids))


class SENetMLP(MLP):
    def __init__(self, num_ids: int) -> None:
        super().__init__(num_ids)
        self.senet = gatekern.nn.SENet(len(FIELDS))

    def forward(self, rows: Rows) -> Tensor:
        return self.tower(self.senet(self.table(rows.ids)))

    def importances(self, rows: Rows) -> Tensor:
        return self.senet.importances(self.table(rows.ids))


class POSOMLP(nn.Module):
    """Gated on how much the user has watched so far. The gates run once per bucket."""

    def __init__(self, num_ids: int) -> None:
        super().__init__()
        self.table = embedding(num_ids)
        self.codes = nn.Parameter(torch.randn(VIEW_BUCKETS, 8))
        self.mlp = gatekern.nn.POSOMLP(FLAT, HIDDEN, code_dim=8, gate_hidden_dim=32)
        self.head = nn.Linear(HIDDEN[-1], 1)

    def forward(self, rows: Rows) -> Tensor:
        x = self.table(rows.ids).flatten(1)
        return self.head(self.mlp(x, self.codes, group=rows.views)).flatten()


class MaskedMLP(nn.Module):
    """Each tab sees the table through its own soft mask."""

    def __init__(self, num_ids: int) -> None:
        super().__init__()
        self.table = gatekern.nn.MaskedEmbedding(num_ids, WIDTH, len(TABS), init_logit=0.1)
        nn.init.normal_(self.table.weight, std=0.01)
        self.tower = tower()

    def forward(self, rows: Rows) -> Tensor:
        return self.tower(self.table(rows.ids, rows.scenario))


MODELS = {"mlp": MLP, "senet": SENetMLP, "poso-mlp": POSOMLP, "masked": MaskedMLP}
