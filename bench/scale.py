"""MultiFS's search step, and how it grows with the table:  ./run bench scale.py"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import baselines
import pytest
import torch
import torch.nn.functional as F
from measuring import Step, race
from torch import Tensor, nn

import gatekern
from gatekern._diagnostics.cases import masked_embedding_case, zipf_ids
from gatekern.models import Categorical, MultiFS

BATCH, FIELDS, WIDTH, SCENARIOS = 4096, 39, 16, 3
Batch = tuple[Tensor, Tensor, Tensor]


class NoTower(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1).sum(1)


def build(rows: int, towers: bool, device: str, sparse: bool = False) -> tuple[MultiFS, Batch]:
    torch.manual_seed(0)
    size = rows // FIELDS
    fields = [Categorical(f"f{i}", size) for i in range(FIELDS)]
    tower: Any = "dnn" if towers else lambda *_: NoTower()
    model = MultiFS(fields, WIDTH, SCENARIOS, tower, sparse=sparse, device=device)
    nn.init.normal_(model.embedding.gates, 0.5)
    ids = zipf_ids(BATCH, FIELDS, rows, torch.default_generator) % size
    scenario, labels = torch.randint(SCENARIOS, (BATCH,)), torch.rand(BATCH).round()
    return model, (ids.to(device), scenario.to(device), labels.to(device))


def fused_loss(model: MultiFS, *batch: Tensor) -> Tensor:
    return model(*batch).total


def plain_loss(model: MultiFS, ids: Tensor, scenario: Tensor, labels: Tensor) -> Tensor:
    """Every scenario's mask and tower for every sample, as MultiFS's authors run it."""
    table, ids = model.embedding, ids + model.layout.bounds[:-1]
    rows = F.embedding(ids, table.weight)
    gates = table.scale * torch.sigmoid(table.temperature * F.embedding(ids, table.gates))
    s, *own = gates.split(1, 2)
    step = baselines.straight_through(s, table.threshold)
    every = [
        t(torch.lerp(o, s, step) * rows).flatten() for t, o in zip(model.towers, own, strict=True)
    ]
    logits, shared_rows = torch.stack(every, 1).gather(1, scenario[:, None]).flatten(), s * rows
    shared = sum(model.criterion(tower(shared_rows).flatten(), labels) for tower in model.towers)
    norms, products = baselines.penalties_by_product(table.temperature * table.gates)
    return (
        model.criterion(logits, labels)
        + model.shared_loss * shared / len(own)
        + model.shared_l1 * norms[0]
        + model.own_l1 * norms[1:].sum()
        + model.orthogonality * products
    )


def search_step(
    model: MultiFS, batch: Batch, loss: Callable[..., Tensor] = fused_loss, backend: str = ""
) -> Step:
    optimizer = torch.optim.Adam(model.parameter_groups(1e-4), fused=True)

    def step() -> None:
        with gatekern.use_backend(backend) if backend else nullcontext():
            loss(model, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("towers", [True, False])
def bench_search(benchmark: Any, towers: bool, pytestconfig: pytest.Config, device: str) -> None:
    model, batch = build(10**6, towers, device)
    parameters = list(model.parameters())
    gradients = (
        torch.autograd.grad(f(model, *batch), parameters) for f in (fused_loss, plain_loss)
    )
    for ours, plain in zip(*gradients, strict=True):  # a few ReLUs are within rounding of zero
        assert (ours - plain).norm() <= 5e-3 * plain.norm()
    steps = {
        "gatekern": search_step(model, batch),
        "reference": search_step(copy.deepcopy(model), batch, backend="reference"),
        "the plain way": search_step(copy.deepcopy(model), batch, plain_loss),
    }
    name = "MultiFS search step" + ("" if towers else ", outside the towers")
    race(benchmark, name, steps, pytestconfig, 15)


@pytest.mark.parametrize("towers", [True, False])
def bench_growth(benchmark: Any, towers: bool, pytestconfig: pytest.Config, device: str) -> None:
    steps = {
        "gatekern": search_step(*build(10**6, towers, device)),
        "gatekern, V 10^7": search_step(*build(10**7, towers, device)),
    }
    name = "MultiFS search step" + ("" if towers else ", outside the towers")
    race(benchmark, name, steps, pytestconfig, 7)


def bench_selected_lookup(benchmark: Any, pytestconfig: pytest.Config, device: str) -> None:
    def step(batch: int, rows: int) -> Step:
        sizes = (batch, FIELDS), rows, WIDTH, SCENARIOS
        case = (
            masked_embedding_case(*sizes, zipf=True, hard=True, sparse=True).to(device).learning()
        )
        grad = torch.randn_like(case()[0])
        return lambda: torch.autograd.grad(case(), case.tensors["weight"], grad)

    steps = {
        "gatekern": step(BATCH, 10**6),
        "gatekern, V 10^7": step(BATCH, 10**7),
        "gatekern, B 16384": step(4 * BATCH, 10**6),
    }
    race(benchmark, "hard, sparse lookup", steps, pytestconfig, 25)
