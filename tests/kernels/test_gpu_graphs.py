"""Whole training steps in CUDA graphs. `./run-gpu graphs` runs these."""

import re
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from measuring import captured
from on_gpu import DEVICE, backend, never_rehearsed, or_rehearsed  # noqa: F401
from support import ROOT
from tables import SMALL
from torch.utils._pytree import tree_leaves
from training_steps import Trainer, every_step

from gatekern._diagnostics.accuracy import evaluate

pytestmark = [or_rehearsed, pytest.mark.quick]


@every_step
def test_a_captured_training_step_trains_as_an_eager_one(name, rule):
    replay = captured(graphed := Trainer(name, rule, DEVICE))
    eager = deepcopy(graphed)
    for step in (1.0, 2.0, 3.0):
        batch = tree_leaves(graphed.draw(graphed.batch))
        for trainer in (graphed, eager):
            trainer.lr.fill_(0.02 / step)
            for held, new in zip(tree_leaves(trainer.inputs), batch, strict=True):
                held.copy_(new)
            for layer in trainer.module.modules():
                if hasattr(layer, "set_temperature"):
                    layer.set_temperature(step)
        torch.testing.assert_close(replay(), eager())
        gradients = [
            [p.grad if p.grad is None else p.grad.to_dense() for p in trainer.module.parameters()]
            for trainer in (graphed, eager)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(graphed.module.state_dict(), eager.module.state_dict())
    torch.testing.assert_close(*(t.optimizer.state_dict()["state"] for t in (graphed, eager)))


def test_the_manuals_captured_step_learns():
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/gpu.md").read_text(), re.S)
    if DEVICE == "cpu":  # as much as the executor can do in seconds
        code = (
            code.replace('"cuda"', '"cpu"')
            .replace("4096", "32")
            .replace("ids[:, 0]", "0 * ids[:, 0]")
            .replace("range(100)", "range(5)")
        )
    exec(code, names := {})
    assert names["loss"] < 0.5  # guessing gives 0.69


tempered = pytest.mark.parametrize(
    "name", ["masked_embedding-both", "mask_rows-both", "gate_penalties-k5"]
)


def step_at(name, temperature):
    case = SMALL[name]().to(DEVICE)
    case = replace(case, options=case.options | {"temperature": temperature})
    _, grads = evaluate(case.learning())
    return lambda: evaluate(case.learning(), lambda _: grads)[0]


@tempered
def test_a_replay_follows_a_temperature_on_the_device(name):
    temperature = torch.ones((), device=DEVICE)
    step = step_at(name, temperature)
    replay = captured(step)
    for value in (2.0, 5.0):
        temperature.fill_(value)
        torch.testing.assert_close(replay(), step_at(name, value)())


@never_rehearsed
@tempered
def test_a_temperature_on_the_cpu_is_refused_during_capture(name):
    step, work = step_at(name, torch.tensor(2.0)), torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        work += 1  # an empty graph warns
        with pytest.raises(ValueError, match="while a CUDA graph is captured"):
            step()
    torch.testing.assert_close(step(), step_at(name, 2.0)())
