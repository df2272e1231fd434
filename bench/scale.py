"""MultiFS's search step, and how it grows with the table:  ./run bench scale.py"""

from functools import partial
from itertools import product
from typing import Any

import baselines
import plain_models
import pytest
import torch
from measuring import Step, race
from op_cases import masked_embedding_case, zipf_ids
from optimizing import against_plain, fused_adam, training_step
from torch import Tensor, nn

from gatekern.models import Categorical, MultiFS

BATCH, FIELDS, WIDTH, SCENARIOS = 4096, 39, 16, 3
Batch = tuple[Tensor, Tensor, Tensor]
SPELLINGS = list(
    product(
        (baselines.masked_embedding_by_rows, baselines.masked_embedding_by_elements),
        (baselines.penalties_by_columns, baselines.penalties_by_product),
    )
)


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


def search_step(model: MultiFS, batch: Batch) -> Step:
    optimizer = fused_adam(model, model.parameter_groups(1e-4))
    return training_step(partial(fused_loss, model, *batch), optimizer)


def bench_search(benchmark: Any, pytestconfig: pytest.Config) -> None:
    option = pytestconfig.option
    model, batch = build(10**6, False, option.device)
    order = batch[1][: option.batch].argsort()
    ids, *others = batch = [t[order] for t in batch]
    rows = ids + 10**6 // FIELDS * torch.arange(FIELDS, device=ids.device)
    plain = [plain_models.multifs(model, rows, *others, *spelling) for spelling in SPELLINGS]
    optimizer = fused_adam(model, model.parameter_groups(1e-4))
    steps = against_plain(model, partial(fused_loss, model, *batch), plain, option, optimizer)
    race(benchmark, "MultiFS search step, outside the towers", steps, pytestconfig)


@pytest.mark.parametrize("towers", [True, False])
def bench_growth(benchmark: Any, towers: bool, pytestconfig: pytest.Config, device: str) -> None:
    steps = {
        "gatekern": search_step(*build(10**6, towers, device)),
        "gatekern, V 10^7": search_step(*build(10**7, towers, device)),
    }
    name = "MultiFS search step" + ("" if towers else ", outside the towers")
    race(benchmark, f"{name}, by table size", steps, pytestconfig)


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
    race(benchmark, "hard, sparse lookup", steps, pytestconfig)
