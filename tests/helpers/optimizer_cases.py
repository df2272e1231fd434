"""A small network with a table, and its training, for the table optimizers."""

import pytest
import torch
from torch import nn

from gatekern.optim import RowwiseAdagrad, TableAdam

both = pytest.mark.parametrize("rule", [TableAdam, RowwiseAdagrad])


def network(sparse=True, dtype=None):
    torch.manual_seed(0)
    table = nn.Embedding(40, 6, padding_idx=0, sparse=sparse)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(18, 4), nn.Tanh(), nn.Linear(4, 1)).to(
        dtype
    )


def batches(count, seed=0):
    return torch.randint(40, (count, 8, 3), generator=torch.Generator().manual_seed(seed))


def loss_of(model, ids):
    return (model(ids).float() - 1).square().mean()


def train(model, optimizer, all_ids):
    for ids in all_ids:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()
    return dict(model.named_parameters())
