"""Whole training steps of FiBiNET, FiBiNET++ and POSO:  ./run extras && ./run bench steps.py"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from typing import Any

import baselines
import plain_models
import pytest
import torch
import torch.nn.functional as F
from measuring import Step, race, takes_onednn, without_onednn
from optimizing import Loss, against_plain, fused_adam, training_step
from report import PRODUCTS_ALONE
from torch import Tensor, nn
from workloads import dots, senet_plus

import gatekern
from gatekern.backends import gemm
from gatekern.models import Categorical, FiBiNET, FiBiNETPlus

FIELDS, WIDTH, VALUES, HIDDEN = 39, 16, 1000, (400, 400, 400)
PEERS = "deepctr-torch", "torch-rechub", "fuxictr"


def clicks(batch: int, device: str, option: Any) -> tuple[Tensor, Tensor]:
    """Each field's ids, and labels."""
    torch.manual_seed(0)
    ids = torch.randint(VALUES, (option.batch or batch, FIELDS), device=device)
    return ids, torch.rand(len(ids), device=device).round()


def table_rows(ids: Tensor) -> Tensor:
    return ids + VALUES * torch.arange(FIELDS, device=ids.device)


def click_loss(logits: Callable[[], Tensor], labels: Tensor) -> Loss:
    return lambda: F.binary_cross_entropy_with_logits(logits(), labels)


def peer_step(library: str, ids: Tensor, labels: Tensor, patched: bool = False) -> Step:
    import peers  # a GPU machine with no network may lack them

    torch.manual_seed(0)
    model = peers.BUILD[library]([VALUES] * FIELDS, WIDTH, HIDDEN, "interaction").to(ids.device)
    if patched:
        expected = torch.no_grad()(peers.predict)(model, ids)
        assert gatekern.patch(model).changed
        torch.testing.assert_close(peers.predict(model, ids), expected, rtol=1e-4, atol=1e-4)
    return training_step(
        lambda: F.binary_cross_entropy(peers.predict(model, ids), labels), fused_adam(model)
    )


def products_alone(batch: int, inputs: int, device: str) -> list[Step]:
    """Each dense layer's three products, on factors that are already laid out. The ways are each
    library, with the first layer whole or in tiles that stay in the cache."""

    def way(multiply: Callable[[Tensor, Tensor], Tensor], tiles: int) -> Step:
        def factors(i: int, o: int) -> list[tuple[Tensor, Tensor]]:
            sizes = (batch, i, o), (batch, o, i), (o, batch, i)
            draw = partial(torch.rand, device=device)
            return [(draw(rows, inner), draw(inner, columns)) for rows, inner, columns in sizes]

        every = factors(inputs // tiles, HIDDEN[0]) * tiles
        every += [pair for i, o in pairwise(HIDDEN) for pair in factors(i, o)]

        def step() -> None:
            for a, b in every:
                multiply(a, b)

        return step

    libraries = [torch.mm, gemm.product] if takes_onednn(device) else [torch.mm]
    return [way(multiply, tiles) for multiply, tiles in product(libraries, (1, 26))]


def bench_fibinet(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    option = pytestconfig.option
    ids, labels = clicks(2048, device, option)
    fields, rows = [Categorical(f"f{i}", VALUES) for i in range(FIELDS)], table_rows(ids)
    model = FiBiNET(fields, WIDTH, HIDDEN, share_bilinear=True, device=device)
    plain = [
        click_loss(partial(plain_models.fibinet, model, rows, bilinear), labels)
        for bilinear in (baselines.bilinear_by_pairs, baselines.bilinear_by_fields)
    ]
    steps = against_plain(model, click_loss(partial(model, ids), labels), plain, option)
    if not option.cuda_graphs:
        steps |= {library: peer_step(library, ids, labels) for library in PEERS[:2]}
    if takes_onednn(device):
        steps["gatekern without oneDNN"] = without_onednn(steps["gatekern"])
    steps[PRODUCTS_ALONE] = products_alone(len(ids), 2 * model.columns, device)
    race(benchmark, "FiBiNET", steps, pytestconfig)


def bench_fibinet_plus(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    ids, labels = clicks(4096, device, pytestconfig.option)
    fields, rows = [Categorical(f"f{i}", VALUES) for i in range(FIELDS)], table_rows(ids)
    model, older = (kind(fields, WIDTH, HIDDEN, device=device) for kind in (FiBiNETPlus, FiBiNET))
    plain = [
        click_loss(partial(plain_models.fibinet_plus, model, rows, *spellings), labels)
        for spellings in product(senet_plus(1).formulas, dots(1).formulas)
    ]
    ours, theirs = (click_loss(partial(each, ids), labels) for each in (model, older))
    steps = against_plain(model, ours, plain, pytestconfig.option)
    steps["gatekern's FiBiNET"] = training_step(theirs, fused_adam(older))
    race(benchmark, "FiBiNET++", steps, pytestconfig)


@pytest.mark.skipif("config.option.cuda_graphs", reason="the peers were not written for capture")
@pytest.mark.parametrize("library", PEERS)
def bench_patch(benchmark: Any, library: str, device: str, pytestconfig: pytest.Config) -> None:
    step = partial(peer_step, library, *clicks(2048, device, pytestconfig.option))
    steps = {"gatekern": step(patched=True), library: step()}
    race(benchmark, f"{library}'s FiBiNET, patched", steps, pytestconfig)


class PosoModel(nn.Module):
    def __init__(self, body: nn.Module, grouped: bool) -> None:
        super().__init__()
        self.table, self.codes = nn.Embedding(FIELDS * VALUES, WIDTH), nn.Embedding(8, 8)
        self.body, self.head, self.grouped = body, nn.Linear(256, 1), grouped

    def forward(self, rows: Tensor, group: Tensor, run_body: Callable[..., Tensor]) -> Tensor:
        code = (self.codes.weight, group) if self.grouped else (self.codes(group),)
        return self.head(run_body(self.body, self.table(rows).flatten(1), *code)).flatten(1).sum(1)


POSO = {
    "POSO-MLP": [partial(plain_models.poso_mlp, gated=baselines.gate_multiply)],
    "POSO-MLP by group": [
        partial(plain_models.poso_mlp, gated=gated)
        for gated in (baselines.gate_multiply_by_lookup, baselines.gate_multiply_by_product)
    ],
    "POSO-MMoE": [
        partial(plain_models.poso_mmoe, experts=experts)
        for experts in (plain_models.experts_in_turn, plain_models.experts_at_once)
    ],
}


@pytest.mark.parametrize("name", POSO)
def bench_poso(benchmark: Any, name: str, device: str, pytestconfig: pytest.Config) -> None:
    ids, labels = clicks(4096, device, pytestconfig.option)
    body: nn.Module = gatekern.nn.POSOMLP(FIELDS * WIDTH, (1024, 512, 256), 8, gate_hidden_dim=32)
    if name == "POSO-MMoE":
        body = gatekern.nn.POSOMMoE(FIELDS * WIDTH, (256,), num_experts=8, num_tasks=3, code_dim=8)
    model = PosoModel(body, name.endswith("by group")).to(device)
    rows, group = table_rows(ids), torch.randint(8, (len(ids),), device=device)
    ours, *plain = (
        click_loss(partial(model, rows, group, run_body), labels)
        for run_body in (nn.Module.__call__, *POSO[name])
    )
    race(benchmark, name, against_plain(model, ours, plain, pytestconfig.option), pytestconfig)
