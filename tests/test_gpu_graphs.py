"""Whole training steps in CUDA graphs. `./run-gpu graphs` runs these."""

import re
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from measuring import captured
from model_cases import CAPTURABLE, module_case, training_step
from support import GPU, ROOT
from tables import SMALL
from torch.utils._pytree import tree_leaves, tree_map

import gatekern
from gatekern._diagnostics.accuracy import evaluate

pytestmark = pytest.mark.skipif(not GPU, reason="no GPU")


@pytest.fixture(params=["triton", "cuda"], autouse=True)
def _backend(request):
    with gatekern.use_backend(request.param):
        yield


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_captured_training_step_trains_as_an_eager_one(name):
    module, draw = module_case(name)
    inputs = tree_map(lambda t: t.to("cuda"), draw(8))
    step = training_step(module.to("cuda"), inputs)
    replay = captured(step)
    twin = deepcopy(module)
    eager_step = training_step(twin, inputs)
    for temperature in (1.0, 2.0, 3.0):
        for held, new in zip(tree_leaves(inputs), tree_leaves(draw(8)), strict=True):
            held.copy_(new)
        for layer in (*module.modules(), *twin.modules()):
            if hasattr(layer, "set_temperature"):
                layer.set_temperature(temperature)
        torch.testing.assert_close(replay(), eager_step())
        gradients = [[p.grad for p in m.parameters()] for m in (module, twin)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


def test_the_manuals_captured_step_learns():
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/cuda-graphs.md").read_text(), re.S)
    exec(code, names := {})
    assert names["loss"] < 0.5  # guessing gives 0.69


tempered = pytest.mark.parametrize(
    "name", ["masked_embedding-both", "mask_rows-both", "gate_penalties-k5"]
)


def step_at(name, temperature):
    case = SMALL[name]().to("cuda")
    case = replace(case, options=case.options | {"temperature": temperature})
    _, grads = evaluate(case.learning())
    return lambda: evaluate(case.learning(), lambda _: grads)[0]


@tempered
def test_a_replay_follows_a_temperature_on_the_device(name):
    temperature = torch.ones((), device="cuda")
    step = step_at(name, temperature)
    replay = captured(step)
    for value in (2.0, 5.0):
        temperature.fill_(value)
        torch.testing.assert_close(replay(), step_at(name, value)())


@tempered
def test_a_temperature_on_the_cpu_is_refused_during_capture(name):
    step, work = step_at(name, torch.tensor(2.0)), torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        work += 1  # an empty graph warns
        with pytest.raises(ValueError, match="while a CUDA graph is captured"):
            step()
    torch.testing.assert_close(step(), step_at(name, 2.0)())
