"""Training a table of up to ten million rows:  ./run extras && ./run bench large_tables.py"""

from collections.abc import Callable
from functools import cache, partial
from itertools import cycle
from typing import Any

import pytest
import torch
from measuring import Step, race
from op_cases import zipf_ids
from scale import BATCH, FIELDS, WIDTH, build
from torch import Tensor, nn

from gatekern.optim import RowwiseAdagrad, TableAdam

BATCHES = 16  # taken in turn, so that a step does not find the last one's rare rows in the cache
LR, EPS = 1e-3, 1e-8
DENSE = partial(torch.optim.Adam, fused=True)
Lookup = Callable[[Tensor], Tensor]


@cache
def batches(rows: int, device: str) -> tuple[Tensor, ...]:
    ids = zipf_ids(BATCHES * BATCH, FIELDS, rows, torch.Generator().manual_seed(0))
    return ids.to(device).split(BATCH)


def table_step(lookup: Lookup, optimizer: Any, rows: int, device: str) -> Step:
    generator = torch.Generator().manual_seed(0)
    grad = torch.randn(BATCH, FIELDS, WIDTH, generator=generator).to(device)
    ids = cycle(batches(rows, device))

    def step() -> None:
        lookup(next(ids)).backward(grad)
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return step


def plain(rule: Any, rows: int, device: str) -> tuple[Step, Tensor]:
    """A step on an nn.Embedding that starts at zero, and its weight."""
    zeros = torch.zeros(rows, WIDTH, device=device)
    table = nn.Embedding.from_pretrained(zeros, freeze=False, sparse=rule is not DENSE)
    return table_step(table, rule(table.parameters(), LR, eps=EPS), rows, device), table.weight


def fbgemm(rows: int, device: str) -> tuple[Step, Tensor]:
    """The same with FBGEMM's row-wise Adagrad, which updates inside backward. A bag has one id."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    if device == "cuda":
        place = tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, WIDTH, *place)],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
    )
    offsets = torch.arange(BATCH * FIELDS + 1, device=device)

    def lookup(ids: Tensor) -> Tensor:
        return table(ids.flatten(), offsets).view(BATCH, FIELDS, WIDTH)

    return table_step(lookup, None, rows, device), table.split_embedding_weights()[0].zero_()


@pytest.mark.parametrize("exponent", [6, 7])
def bench_update(benchmark: Any, exponent: int, pytestconfig: pytest.Config, device: str) -> None:
    rows = 10**exponent
    made = {
        "gatekern": plain(TableAdam, rows, device),
        "gatekern's RowwiseAdagrad": plain(RowwiseAdagrad, rows, device),
        "Adam(fused=True), dense": plain(DENSE, rows, device),
        "SparseAdam": plain(torch.optim.SparseAdam, rows, device),
        "Adagrad, sparse": plain(torch.optim.Adagrad, rows, device),
        "FBGEMM's row-wise Adagrad": fbgemm(rows, device),
    }
    for step, _ in made.values():
        step()
    adam, rowwise, dense, _, _, theirs = (weight.detach() for _, weight in made.values())
    assert torch.dist(adam, dense) <= 1e-3 * dense.norm()  # a few sums are within rounding of zero
    assert torch.dist(rowwise, theirs) <= 1e-4 * theirs.norm()
    steps = {name: step for name, (step, _) in made.items()}
    race(benchmark, f"TableAdam, V 10^{exponent}", steps, pytestconfig, 15)


def multifs_step(rule: Any, phase: str, device: str) -> Step:
    model, (_, scenario, labels) = build(10**7, False, device, sparse=rule is not DENSE)
    if phase == "after selection":
        model.select()
    optimizer, size = rule(model.parameter_groups(1e-4)), 10**7 // FIELDS
    ids = cycle([ids % size for ids in batches(10**7, device)])

    def step() -> None:
        model(next(ids), scenario, labels).total.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("phase", ["during the search", "after selection"])
def bench_multifs(benchmark: Any, phase: str, pytestconfig: pytest.Config, device: str) -> None:
    steps = {
        "gatekern": multifs_step(TableAdam, phase, device),
        "Adam(fused=True), dense": multifs_step(DENSE, phase, device),
    }
    race(benchmark, f"MultiFS {phase}, outside the towers", steps, pytestconfig, 11)
