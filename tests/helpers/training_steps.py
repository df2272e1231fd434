"""A training step of each layer and model, under each kind of optimizer, for the capture tests."""

import pytest
import torch
from model_cases import CAPTURABLE, module_case
from torch.utils._pytree import tree_leaves, tree_map

from gatekern.optim import RowwiseAdagrad, TableAdam

RULES = {
    "SGD": lambda params, lr: torch.optim.SGD(params, 1e-3),
    "TableAdam": lambda params, lr: TableAdam(params, lr, eps=1e-3, max_grad_norm=1.0),
    "RowwiseAdagrad": lambda params, lr: RowwiseAdagrad(params, lr, 1e-3, weight_decay=0.1),
}


def _tables(module):
    return [layer for layer in module.modules() if hasattr(layer, "sparse")]


# Under a table optimizer, every table is sparse.
every_step = pytest.mark.parametrize(
    ("name", "rule"),
    [
        (name, rule)
        for name in CAPTURABLE
        for rule in (RULES if _tables(module_case(name)[0]) else ["SGD"])
    ],
)


class Trainer:
    """Calling it takes a step on whatever `inputs` and `lr` then hold, and gives the loss."""

    def __init__(self, name, rule, device):
        module, self.draw = module_case(name)
        for layer in _tables(module):
            layer.sparse = rule != "SGD"
        self.module, self.lr = module.to(device), torch.tensor(1e-2, device=device)
        # Many lookups beside the tables' sizes, but for towers that share them: see gpu.md.
        self.batch = 8 if name == "TwoTower-shared" else 64
        self.inputs = tree_map(lambda t: t.to(device), self.draw(self.batch))
        self.optimizer = RULES[rule](module.parameters(), self.lr)

    def __call__(self):
        self.optimizer.zero_grad()
        loss = sum(t.sin().mean() for t in tree_leaves(self.module(*self.inputs)))
        loss.backward()
        self.optimizer.step()
        return loss.detach()
