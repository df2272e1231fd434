"""What would break the capture of a CUDA graph. test_gpu_graphs.py captures them on a GPU.

A meta tensor stands in for a GPU's: it is not on the CPU, and the host cannot read it.
"""

from unittest.mock import patch

import pytest
import torch
from counting import eager, pytorch_calls
from model_cases import CAPTURABLE, module_case, training_step
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map
from workloads import TINY

from gatekern.ops.temperature import split_temperature


def step_on_meta(name):
    module, draw = module_case(name)
    return training_step(module.to("meta"), tree_map(lambda t: t.to("meta"), draw(8)))


def on_the_host(calls):
    assert calls
    return [c.name for c in calls if any(t.is_cpu for t in c.inputs + c.results)]


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_warm_training_step_leaves_the_host_out(name):
    step = step_on_meta(name)
    step()
    with patch("torch.tensor", wraps=torch.tensor) as uploads, pytorch_calls() as calls:
        step()
    assert on_the_host(calls) == []
    assert not uploads.called


@pytest.mark.parametrize("workload", TINY, ids=lambda workload: workload.name)
def test_so_do_the_benchmarks_rivals(workload):
    for calls in eager(workload, workload.build()):
        assert on_the_host(calls) == []


def test_a_cpu_temperature_is_refused_only_during_capture(monkeypatch):
    temperature = torch.tensor(2.0)
    with FakeTensorMode():
        gates = torch.empty(3, 2, device="cuda")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert split_temperature(temperature, "gates", gates) == (None, 2.0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match="while a CUDA graph is captured"):
        split_temperature(temperature, "gates", gates)


def test_multifs_reads_its_scenarios_counts():
    with pytest.raises(NotImplementedError, match="meta tensor"):
        step_on_meta("MultiFS")()
