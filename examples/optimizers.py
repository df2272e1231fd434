"""The optimizers that the example can train with."""

import torch
from torch import nn

import gatekern
from gatekern.models import FieldEmbedding, MultiFS

KINDS = "adam", "table-adam", "sparse-adam", "rowwise-adagrad"
TABLES = FieldEmbedding, gatekern.nn.MaskedEmbedding


class TwoAdams:
    """SparseAdam takes nothing but tables, so the other parameters need a second optimizer."""

    def __init__(self, sparse: torch.optim.SparseAdam, dense: torch.optim.Adam) -> None:
        self.parts = sparse, dense

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()

    def step(self) -> None:
        for part in self.parts:
            part.step()


Optimizer = torch.optim.Optimizer | TwoAdams


def build(model: nn.Module, lr: float, kind: str = "adam") -> Optimizer:
    """It also gives the tables the gradients that it needs, so call it before wrapping in DDP."""
    holders = [module for module in model.modules() if isinstance(module, TABLES)]
    for holder in holders:
        holder.sparse = kind != "adam"
    groups = [{"params": list(model.parameters())}]
    if isinstance(model, MultiFS):
        groups = model.parameter_groups(lr)
    if kind == "table-adam":
        return gatekern.optim.TableAdam(groups, lr)
    if kind == "rowwise-adagrad":
        return gatekern.optim.RowwiseAdagrad(groups, lr)
    if kind == "adam":
        return torch.optim.Adam(groups, lr, fused=True)
    tables = dict.fromkeys(holder.weight for holder in holders)
    rest = [group | {"params": [p for p in group["params"] if p not in tables]} for group in groups]
    sparse = torch.optim.SparseAdam(list(tables), lr)
    return TwoAdams(sparse, torch.optim.Adam(rest, lr, fused=True))
