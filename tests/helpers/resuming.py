"""Models with recorded options, and runs that resume from PyTorch's checkpoints."""

import torch
import torch.distributed.checkpoint as dcp
from model_cases import GATED, RICH, rich_columns, scrambled
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from gatekern.io.config import configured
from gatekern.models import FiBiNET, FiBiNETPlus, FieldEmbedding, MultiFS, TwoTower
from gatekern.models.field_model import FieldModel

BUILD = {
    "FieldEmbedding": lambda **kw: FieldEmbedding(RICH, 4, **kw),
    "FiBiNET": lambda **kw: FiBiNET(RICH, 4, [5], **kw),
    "FiBiNETPlus": lambda **kw: FiBiNETPlus(RICH, 4, [5], **kw),
    "TwoTower": lambda **kw: TwoTower(RICH[:3], RICH[3:], 4, [5, 3], **kw),
    "MultiFS": lambda **kw: MultiFS(GATED, 4, 2, hidden_dims=[5], **kw),
}


def call(model, batch, name):
    if name == "MultiFS":
        return model(batch, torch.arange(len(batch["item"])) % 2, batch["item"] % 2).total
    return model(*[batch] * (1 + (name == "TwoTower"))).sin().mean()


def with_default(monkeypatch, kind, **defaults):
    for name, value in defaults.items():
        monkeypatch.setitem(kind.__init__.__wrapped__.__kwdefaults__, name, value)


def shapes(model):
    return {key: (t.shape, t.dtype) for key, t in model.state_dict().items()}


PHASES = [
    *((name, None) for name in BUILD),
    *(("MultiFS", phase) for phase in ("snapshot", "selected", "retrain")),
]


def same(value):
    return value


def resumed(name, phase, rule, folder, sparse=False, shard=same, wrap=same, part=same):
    """A run that went on, and one that resumed from its checkpoint, each after more steps."""

    def train(parallel, optimizer):
        for batch in map(rich_columns, (4, 6)):
            call(parallel, part(batch), name).backward()
            optimizer.step()
            optimizer.zero_grad()
        return parallel, optimizer

    def start(model):
        return wrap(model), rule(model.parameters(), 0.01)

    model = shard(scrambled(BUILD[name](sparse=sparse)))
    new, first = shapes(model), train(*start(model))
    if phase:
        model.snapshot()
        model.anneal(0.5)
        train(*first)
    if phase in ("selected", "retrain"):
        model.select(keep=0.6)
    if phase == "retrain":
        model.rewind()
        first = train(*start(model))
    assert shapes(model) == new
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)

    second = start(other := shard(BUILD[name](sparse=sparse)))
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    for run in (first, second):
        torch.manual_seed(1)
        train(*run)
    return model, other


@configured
class Plain(FieldModel):
    """All that a new model takes."""

    def __init__(self, fields, width, hidden=6, *, device=None, dtype=None):
        super().__init__()
        factory = {"device": device, "dtype": dtype}
        self.embedding = FieldEmbedding(fields, width, **factory)
        self.first = nn.Linear(len(fields) * width, hidden, **factory)
        self.last = nn.Linear(hidden, 1, **factory)

    def forward(self, inputs):
        return self.last(self.first(self.embedding(inputs).flatten(1)).relu())[:, 0]
