"""Other libraries' models, against ours and patched:  ./run extras && ./run bench libraries.py"""

from functools import partial
from typing import Any

import peers
import pytest
import torch
import torch.nn.functional as F
from clicks import Clicks, Log, log
from measuring import Step, race
from optimizing import click_loss, fused_adam, on_new_batches, training_step
from steps import HIDDEN, LEARNING_RATE, WIDTH

import gatekern
from gatekern.models import FiBiNET

BATCH = 2048


def with_39_fields() -> Log:
    """Four of the fields come a second time, from other rows of the log."""
    given, again = log(), [0, 1, 5, 30]
    ids = torch.cat([given.ids, given.ids[:, again].roll(len(given.ids) // 2, 0)], 1)
    return given._replace(sizes=given.sizes + [given.sizes[i] for i in again], ids=ids)


def peer_step(library: str, clicks: Clicks, patched: bool = False, name: str = "FiBiNET") -> Step:
    torch.manual_seed(0)
    ids = clicks.ids
    build = peers.WITH_MLP.get((library, name)) or partial(peers.BUILD[library], kind="interaction")
    model = build(clicks.sizes, WIDTH, HIDDEN).to(ids.device)
    if patched:
        expected = torch.no_grad()(peers.predict)(model, ids)
        assert gatekern.patch(model).changed or not ids.is_cpu  # an MLP gains only on a CPU
        torch.testing.assert_close(peers.predict(model, ids), expected, rtol=1e-4, atol=1e-4)
    return training_step(
        lambda: F.binary_cross_entropy(peers.predict(model, ids), clicks.labels),
        fused_adam(model, lr=LEARNING_RATE),
    )


def bench_ours(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    clicks = Clicks(with_39_fields(), pytestconfig.option.batch or BATCH, device)
    model = FiBiNET(clicks.fields, WIDTH, HIDDEN, share_bilinear=True, device=device)
    loss = click_loss(partial(model, clicks.ids), clicks.labels)
    steps = {"gatekern": training_step(loss, fused_adam(model, lr=LEARNING_RATE))}
    steps |= {library: peer_step(library, clicks) for library in ("deepctr-torch", "torch-rechub")}
    steps = on_new_batches(steps, clicks)
    for _ in range(pytestconfig.option.trained):  # the others' time does not depend on their values
        steps["gatekern"]()
    race(benchmark, "FiBiNET", steps, pytestconfig, data=clicks.about)


def race_patched(benchmark: Any, name: str, library: str, clicks: Clicks, config: Any) -> None:
    steps = {"gatekern": peer_step(library, clicks, True), library: peer_step(library, clicks)}
    steps = on_new_batches(steps, clicks)
    for _ in range(config.option.trained):
        steps["gatekern"]()
    race(benchmark, name, steps, config, data=clicks.about)


@pytest.mark.parametrize("library", peers.BUILD)
def bench_patch(benchmark: Any, library: str, device: str, pytestconfig: pytest.Config) -> None:
    clicks = Clicks(with_39_fields(), pytestconfig.option.batch or BATCH, device)
    race_patched(benchmark, f"{library}'s FiBiNET, patched", library, clicks, pytestconfig)


@pytest.mark.parametrize(("library", "name"), peers.WITH_MLP)
def bench_patched_mlp(
    benchmark: Any, library: str, name: str, device: str, pytestconfig: pytest.Config
) -> None:
    clicks = Clicks(with_39_fields(), pytestconfig.option.batch or BATCH, device)
    steps = {
        "gatekern": peer_step(library, clicks, True, name),
        library: peer_step(library, clicks, False, name),
    }
    steps = on_new_batches(steps, clicks)
    for _ in range(pytestconfig.option.trained):  # training decides how many ReLUs give zero
        steps["gatekern"]()
    race(benchmark, f"{library}'s {name}, patched", steps, pytestconfig, data=clicks.about)
