"""Small models with every kind of field, and batches for them."""

import io

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from gatekern import models
from gatekern import nn as layers
from gatekern.models import (
    Categorical,
    Dense,
    FiBiNET,
    FiBiNETPlus,
    FieldEmbedding,
    MultiFS,
    MultiValued,
    Numeric,
    TwoTower,
)

# Rows 0-4 are the user's, 5 is the price's, 6-9 are the tags' and 10-12 are seen's.
FIELDS = [
    Categorical("user", 5),
    Numeric("price"),
    MultiValued("tags", 4),
    MultiValued("seen", 3, pooling="sum", padding_idx=-1),
]
# Rows 0-6 are the item's, 7 is its unknown row, 8-11 are the user's and 12 is the price's.
GATED = [
    MultiValued("tags", 7, shares="item", unknown="row", unknown_rate=0),
    Categorical("item", 7),
    Categorical("user", 4, unknown="hash"),
    Numeric("price"),
]
RICH = [Dense("title", 2), Categorical("city", 3, dim=2), *GATED, MultiValued("seen", 3, dim=9)]
LOSS_WEIGHTS = {"shared_loss": 0.3, "shared_l1": 0.01, "own_l1": 0.02, "orthogonality": 0.03}


def scrambled(model):
    for name, parameter in model.named_parameters():
        if not name.endswith("threshold"):
            nn.init.normal_(parameter, std=0.5)
    return model


def columns(batch):
    return {
        "user": torch.randint(5, (batch,)),
        "price": torch.randn(batch),
        "tags": torch.randint(4, (batch, 3)),
        "seen": torch.randint(3, (batch, 2)),
    }


def rich_columns(batch):
    """With unknown ids."""
    return columns(batch) | {
        "title": torch.randn(batch, 2),
        "city": torch.randint(3, (batch,)),
        "tags": torch.randint(-2, 9, (batch, 3)),
        "item": torch.randint(7, (batch,)),
        "user": torch.randint(-(2**62), 2**62, (batch,)),
    }


def one_user(batch):
    drawn = rich_columns(batch)
    return drawn | {name: drawn[name][:1].clone() for name in ("tags", "user", "city")}


def multifs(tower="dnn", fields=FIELDS):
    model = scrambled(MultiFS(fields, 3, 3, tower, [5], **LOSS_WEIGHTS))
    model.embedding.gates.detach()[[1, 8]] = -1  # no scenario keeps these
    return model


def multifs_batch(scenario):
    return columns(len(scenario)), torch.tensor(scenario), torch.rand(len(scenario)).round()


def randn(*shape):
    return lambda batch: torch.randn(batch, *shape)


def below(limit, *shape):
    return lambda batch: torch.randint(limit, (batch, *shape))


def codes(_):
    return torch.randn(2, 4)


def selected_multifs(fields=FIELDS):
    model = multifs("deepfm", fields)
    model.select()
    return model


class WithKeywords(nn.Module):
    """Passes a layer's last inputs by name, and further options."""

    def __init__(self, layer, *names, **options):
        super().__init__()
        self.layer, self.names, self.options = layer, names, options

    def forward(self, *inputs):
        split = len(inputs) - len(self.names)
        named = dict(zip(self.names, inputs[split:], strict=True))
        return self.layer(*inputs[:split], **named, **self.options)


# Every public layer and model: how to build it, and how to draw each input for a batch size.
MODULES = {
    "SENet": (lambda: layers.SENet(6, 2, bias=True), randn(6, 4)),
    "OneLayerSENet": (lambda: layers.OneLayerSENet(6, 4), randn(6, 4)),
    "SENetPlus": (lambda: layers.SENetPlus(3, 8), randn(3, 8)),
    "POSOGate": (lambda: layers.POSOGate(4, 6, activation="gelu"), randn(3, 6), randn(4)),
    "POSOMLP": (lambda: layers.POSOMLP(5, [7, 6], 4), randn(5), codes, below(2)),
    "POSOAttention": (
        lambda: WithKeywords(layers.POSOAttention(5, 7, 6, 2, 4), "padding_mask"),
        *(randn(5), randn(3, 7), codes, below(2), lambda batch: torch.rand(batch, 3) < 0.6),
    ),
    "POSOMMoE": (
        lambda: WithKeywords(layers.POSOMMoE(5, [6], 3, 2, 4, context_dim=7), "context"),
        *(randn(5), codes, below(2), randn(7)),
    ),
    "MaskedEmbedding": (
        lambda: WithKeywords(
            layers.MaskedEmbedding(9, 5, 3, padding_idx=0),
            return_shared=True,
            return_penalties=True,
        ),
        *(below(9, 6), below(3)),
    ),
    "FieldEmbedding": (lambda: models.FieldEmbedding(FIELDS, 5), columns),
    "FiBiNET": (lambda: models.FiBiNET(FIELDS, 6, [7, 8], senet_activation="sigmoid"), columns),
    "FiBiNET-shallow": (lambda: models.FiBiNET(5, 6, [], kind="each"), randn(5, 6)),
    "FiBiNETPlus": (lambda: models.FiBiNETPlus(RICH, 8, [5], bilinear_dim=3), rich_columns),
    "TwoTower": (lambda: models.TwoTower(FIELDS, 5, 6, [7, 8]), columns, randn(5, 6)),
    "FiBiNET-rich": (lambda: models.FiBiNET(RICH, 4, [5], senet_activation="sigmoid"), one_user),
    "TwoTower-shared": (lambda: models.TwoTower(RICH[:3], RICH[3:], 4, [5]), *[rich_columns] * 2),
    "POSO": (lambda: models.POSO(FIELDS, 4, ["user"], [7, 6]), columns),
    "POSO-rich": (lambda: models.POSO(RICH, 4, ["user", "city"], [5], num_tasks=2), one_user),
    "POSO-context": (lambda: models.POSO(FIELDS, 4, ["price", "tags"], [7], context=True), columns),
    "MultiFS": (lambda: multifs("dcn"), columns, below(3)),
    "MultiFS-loss": (multifs, columns, below(3), lambda batch: torch.rand(batch).round()),
    "MultiFS-selected": (selected_multifs, columns, below(3)),
    "CompactMultiFS": (lambda: selected_multifs().compact(), columns, below(3)),
    "CompactMultiFS-rich": (lambda: selected_multifs(GATED).compact(), one_user, below(3)),
    "CompactMultiFS-one": (lambda: selected_multifs().compact(1), columns),
}


def module_case(name):
    """The module, and a function from a batch size to its inputs."""
    build, *inputs = MODULES[name]
    module = build() if "MultiFS" in name else scrambled(build())
    return module, lambda batch: tuple(draw(batch) for draw in inputs)


def batch_is_dynamic(inputs, batch):
    shapes, size = torch.export.ShapesCollection(), torch.export.Dim.DYNAMIC
    for t in tree_leaves(inputs):
        if len(t) == batch:
            shapes[t] = {0: size}
    return shapes


def longer(inputs):
    """The same inputs, with a multi-valued field of another length."""
    return tuple(t | {"tags": t["tags"].repeat(1, 2)} if type(t) is dict else t for t in inputs)


# A compact model has nothing to train.
CAPTURABLE = [name for name in MODULES if "Compact" not in name]


def training_step(module, inputs):
    """Forward, backward and an update, on whatever `inputs` then hold. The step gives the loss."""
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        loss = sum(t.sin().mean() for t in tree_leaves(module(*inputs)))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def own_tower(fields, width):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(fields * width), nn.Linear(fields * width, 1))


def through_file(contents):
    torch.save(contents, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def with_gates(shared, own):
    model = MultiFS([Categorical("a", 100), Categorical("b", 200)], 2, 2, hidden_dims=[2])
    gates = model.embedding.gates.detach().fill_(-0.1)
    gates[shared, 0], gates[own, 2] = 0.1, 0.1
    return model


def row_wise(fields, width):
    return nn.Sequential(nn.Flatten(), nn.Linear(fields * width, 4), nn.Tanh(), nn.Linear(4, 1))


MIXED = [2, 0, 2, 1, 0, 1]


MODELS = {
    "FieldEmbedding": lambda **kw: (FieldEmbedding(RICH, 4, **kw), lambda m, x: m(x)),
    "FiBiNET": lambda **kw: (FiBiNET(RICH, 4, [5], **kw), lambda m, x: m(x)),
    "FiBiNETPlus": lambda **kw: (FiBiNETPlus(RICH, 4, [5], **kw).eval(), lambda m, x: m(x)),
    "TwoTower": lambda **kw: (TwoTower(RICH[:3], RICH[3:], 4, [5], **kw), lambda m, x: m(x, x)),
    "MultiFS": lambda **kw: (
        MultiFS(GATED, 4, 2, "dcn", [5], **kw),
        lambda m, x: m(x, torch.arange(len(x["item"])) % 2),
    ),
}
