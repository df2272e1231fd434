"""Whole training steps on clicks, against plain PyTorch:  ./run bench steps.py"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any

import baselines
import plain_models
import pytest
import threads
import torch
from clicks import GROUPS, SCENARIOS, Clicks, Log, log
from measuring import Step, race, takes_onednn, without_onednn
from optimizing import (
    Loss,
    against_autocast,
    against_plain,
    check_gradients,
    click_loss,
    fused_adam,
    on_new_batches,
    training_step,
)
from report import PRODUCTS_ALONE
from torch import Tensor, nn
from torch.optim import Optimizer
from workloads import dots, senet_plus

import gatekern
from gatekern.models import POSO, FiBiNET, FiBiNETPlus, MultiFS
from gatekern.ops import blas

BATCH, WIDTH, HIDDEN, TOWER = 4096, 16, (400, 400, 400), (1024, 512, 256)
LEARNING_RATE = 1e-3
Layer = tuple[int, int, int]  # rows, inputs, outputs


def layers(rows: int, *widths: int) -> list[Layer]:
    return [(rows, inputs, outputs) for inputs, outputs in pairwise(widths)]


def products_alone(every: Sequence[Layer], device: str) -> list[Step]:
    """Each dense layer's three products, on factors that are already laid out. The ways are each
    library, with a very wide layer whole or in tiles that stay in the cache."""
    draw = partial(torch.rand, device=device)

    def way(multiply: Callable[[Tensor, Tensor], Tensor], widest: int) -> Step:
        factors = []
        for b, i, o in every:
            tiles = -(-i // widest)
            sizes = (b, i // tiles, o), (b, o, i // tiles), (o, b, i // tiles)
            factors += [(draw(m, k), draw(k, n)) for m, k, n in sizes] * tiles

        def step() -> None:
            for a, b in factors:
                multiply(a, b)

        return step

    libraries = [torch.mm, blas.by_onednn] if device == "cpu" and blas.HAS_ONEDNN else [torch.mm]
    widths = {1024, max(1024, *(inputs for _, inputs, _ in every))}
    return [way(multiply, widest) for multiply, widest in product(libraries, widths)]


class Contest:
    """One model, which every contestant trains, each step on the next batch."""

    def __init__(
        self, benchmark: Any, config: pytest.Config, log: Log, by_scenario: bool = False
    ) -> None:
        self.benchmark, self.config, self.device = benchmark, config, config.option.device
        self.clicks = Clicks(log, config.option.batch or BATCH, self.device, by_scenario)
        self.batch, self.count = self.clicks.ids.shape

    def loss(self, logits: Callable[..., Tensor], *arguments: Any) -> Loss:
        return click_loss(partial(logits, *arguments), self.clicks.labels)

    def train(self, name: str, model: nn.Module, optimizer: Optimizer, loss: Loss) -> None:
        """A new model's ReLUs have fewer zeros than they will for the rest of its training."""
        option = self.config.option
        label = f"{name}, {self.clicks.about}, {option.trained} steps.pt"
        if option.weights and (option.weights / label).exists():
            weights, state = torch.load(option.weights / label, self.device)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            return self.clicks.advance(option.trained)
        for _ in range(option.trained):
            self.clicks.advance()
            training_step(loss, optimizer)()
        if option.weights:
            option.weights.mkdir(parents=True, exist_ok=True)
            torch.save((model.state_dict(), optimizer.state_dict()), option.weights / label)

    def run_by_threads(
        self, name: str, model: nn.Module, optimizer: Optimizer, ours: Loss, plain: list[Loss]
    ) -> None:
        check_gradients(model, ours, plain)
        option, every = self.config.option, [training_step(f, optimizer) for f in (ours, *plain)]
        step, *rivals = on_new_batches({"all": every}, self.clicks)["all"]
        self.benchmark.pedantic(step)
        seconds = float(option.benchmark_max_time) / 2
        leads = [threads.lead(step, rivals, count, seconds) for count in option.threads]
        self.benchmark.extra_info.update(step=name, data=self.clicks.about, by_threads=leads)

    def run(
        self, name: str, model: nn.Module, ours: Loss, plain: list[Loss], dense: list[Layer]
    ) -> None:
        option = self.config.option
        groups = model.parameter_groups(LEARNING_RATE) if isinstance(model, MultiFS) else None
        optimizer = fused_adam(model, groups, LEARNING_RATE)
        self.train(name, model, optimizer, ours)
        if option.threads:
            return self.run_by_threads(name, model, optimizer, ours, plain)
        if option.autocast:
            steps = on_new_batches(
                against_autocast(model, ours, plain, option, optimizer), self.clicks
            )
            return race(self.benchmark, name, steps, self.config, data=self.clicks.about)
        steps = on_new_batches(against_plain(model, ours, plain, option, optimizer), self.clicks)
        if not option.quick:
            if takes_onednn(self.device):
                steps["gatekern without oneDNN"] = without_onednn(steps["gatekern"])
            steps[PRODUCTS_ALONE] = products_alone(dense, self.device)
        race(self.benchmark, name, steps, self.config, data=self.clicks.about)


def fibinet_step(c: Contest, name: str) -> None:
    model = FiBiNET(c.clicks.fields, WIDTH, HIDDEN, share_bilinear=True, device=c.device)
    plain = [
        c.loss(plain_models.fibinet, model, c.clicks.rows, bilinear)
        for bilinear in (baselines.bilinear_by_pairs, baselines.bilinear_by_fields)
    ]
    dense = layers(c.batch, c.count * (c.count - 1) * WIDTH, *HIDDEN)
    c.run(name, model, c.loss(model, c.clicks.ids), plain, dense)


def bench_fibinet(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    fibinet_step(Contest(benchmark, pytestconfig, log()), "FiBiNET")


def bench_fibinet_plus(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    c = Contest(benchmark, pytestconfig, log())
    model = FiBiNETPlus(c.clicks.fields, WIDTH, HIDDEN, device=device)
    plain = [
        c.loss(plain_models.fibinet_plus, model, c.clicks.rows, *spellings)
        for spellings in product(senet_plus(1).formulas, dots(1).formulas)
    ]
    dense = layers(c.batch, model.head[0].in_features, *HIDDEN)
    c.run("FiBiNET++", model, c.loss(model, c.clicks.ids), plain, dense)


class PosoModel(nn.Module):
    def __init__(self, ids: int, body: nn.Module, grouped: bool) -> None:
        super().__init__()
        self.table = nn.Parameter(0.01 * torch.randn(ids, WIDTH))
        self.codes = nn.Embedding(GROUPS, 8)
        self.body, self.head, self.grouped = body, nn.Linear(TOWER[-1], 1), grouped

    def forward(self, rows: Tensor, group: Tensor, run_body: Callable[..., Tensor]) -> Tensor:
        code = (self.codes.weight, group) if self.grouped else (self.codes(group),)
        x = baselines.look_up(rows, self.table).flatten(1)
        return self.head(run_body(self.body, x, *code)).flatten(1).sum(1)


LAYERS = {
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


@pytest.mark.parametrize("name", LAYERS)
def bench_poso(benchmark: Any, name: str, device: str, pytestconfig: pytest.Config) -> None:
    c = Contest(benchmark, pytestconfig, log())
    inputs, grouped = c.count * WIDTH, name.endswith("by group")
    body: nn.Module
    if name == "POSO-MMoE":
        body = gatekern.nn.POSOMMoE(inputs, TOWER[-1:], num_experts=8, num_tasks=3, code_dim=8)
        dense = layers(c.batch, inputs, 8 * TOWER[-1])
    else:
        body, dense = gatekern.nn.POSOMLP(inputs, TOWER, 8), layers(c.batch, inputs, *TOWER)
        dense += [] if grouped else [(c.batch, width, width) for width in TOWER]
    model = PosoModel(sum(c.clicks.sizes), body, grouped).to(device)
    ours, *plain = (
        c.loss(model, c.clicks.rows, c.clicks.group, run_body)
        for run_body in (nn.Module.__call__, *LAYERS[name])
    )
    c.run(name, model, ours, plain, dense)


def bench_poso_with_context(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    c = Contest(benchmark, pytestconfig, log())
    code = c.clicks.fields[0].name
    model = POSO(c.clicks.fields, WIDTH, [code], TOWER, context=True, device=device)

    def plain(rows: Tensor) -> Tensor:
        x = baselines.look_up(rows, model.embedding.weight).flatten(1)
        own = baselines.look_up(rows[:, :1], model.codes.weight).flatten(1)
        h = plain_models.poso_with_context(model.body, x, own, baselines.gate_multiply)
        return model.heads[0](h).squeeze(1)

    dense = layers(c.batch, c.count * WIDTH, *TOWER)
    dense += [layer for width in TOWER for layer in layers(c.batch, c.count * WIDTH, 32, width)]
    ours, rival = c.loss(model, c.clicks.ids), c.loss(plain, c.clicks.rows)
    c.run("POSO with context", model, ours, [rival], dense)


def bench_multifs(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    c = Contest(benchmark, pytestconfig, log(), by_scenario=True)
    model = MultiFS(c.clicks.fields, WIDTH, SCENARIOS, hidden_dims=TOWER, device=device)
    given = c.clicks.scenario, c.clicks.labels
    plain = [
        plain_models.multifs(model, c.clicks.rows, *given, masked, baselines.penalties_by_product)
        for masked in (baselines.masked_embedding_by_rows, baselines.masked_embedding_by_elements)
    ]
    dense = layers(c.batch, c.count * WIDTH, *TOWER) * (SCENARIOS + 1)
    c.run("MultiFS search", model, lambda: model(c.clicks.ids, *given).total, plain, dense)
