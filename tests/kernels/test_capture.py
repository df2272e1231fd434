"""What would break the capture of a CUDA graph. test_gpu_graphs.py captures them on a GPU.

A meta tensor stands in for a GPU's: it is not on the CPU, and the host cannot read it.
"""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from counting import eager, pytorch_calls
from model_cases import (
    FIELDS,
    columns,
    module_case,
    multifs_batch,
    scrambled,
    training_step,
)
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from training_steps import Trainer, every_step
from workloads import TINY

from gatekern._diagnostics.accuracy import sparse
from gatekern.fields import lookup
from gatekern.models import FieldEmbedding, MultiFS
from gatekern.ops.common import split_temperature
from gatekern.optim import RowwiseAdagrad, TableAdam


def on_meta(inputs):
    return tree_map(lambda t: t.to("meta"), inputs)


def on_the_host(calls):
    assert calls
    return [c.name for c in calls if any(t.is_cpu for t in c.inputs + c.results)]


def assert_leaves_the_host_out(step):
    step()
    with patch("torch.tensor", wraps=torch.tensor) as uploads, pytorch_calls() as calls:
        step()
    assert on_the_host(calls) == []
    assert not uploads.called


@pytest.fixture
def _fused_on_meta(monkeypatch):
    """PyTorch's fused steps, as on a GPU. They have no meta kernels, so they are only listed."""

    def listed(*lists, lr, **_):
        torch.cat([t.flatten() for ts in (*lists, [lr]) for t in ts])

    monkeypatch.setattr("gatekern.optim._state.Stateful._fused", lambda *_: True)
    for name in ("_fused_adamw_", "_fused_adagrad_"):
        monkeypatch.setattr(torch, name, listed)


@every_step
@pytest.mark.usefixtures("_fused_on_meta")
def test_a_warm_training_step_leaves_the_host_out(name, rule):
    assert_leaves_the_host_out(Trainer(name, rule, "meta"))


@pytest.mark.parametrize("rule", [TableAdam, RowwiseAdagrad])
@pytest.mark.parametrize(
    ("warm", "lr", "dtype", "problem"),
    [
        (False, 0.1, torch.float32, "Take a step first"),
        (True, torch.tensor(0.1), torch.float32, "lr, a CPU tensor"),
        (True, 0.1, torch.complex64, "the host counts the steps"),
    ],
)
def test_a_step_that_would_replay_wrongly_is_refused(rule, warm, lr, dtype, problem, monkeypatch):
    p = torch.ones(3, 2, dtype=dtype, device="meta")
    p.grad = p.clone() if p.is_complex() else sparse(torch.tensor([1]), torch.ones(1, 2), p)
    optimizer = rule([p], lr)
    if warm:
        optimizer.step()
    monkeypatch.setattr("gatekern.runtime.tracing.is_captured", lambda *_: True)
    with pytest.raises(RuntimeError, match=f"cannot be captured.*{problem}"):
        optimizer.step()


@pytest.mark.parametrize("workload", TINY, ids=lambda workload: workload.name)
def test_so_do_the_benchmarks_rivals(workload):
    for calls in eager(workload, workload.build()):
        assert on_the_host(calls) == []


def test_a_cpu_temperature_is_refused_only_during_capture(monkeypatch):
    temperature = torch.tensor(2.0)
    with FakeTensorMode():
        gates = torch.empty(3, 2, device="cuda")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert split_temperature(temperature, "gates", gates, "eager") == (None, 2.0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match="while a CUDA graph is captured"):
        split_temperature(temperature, "gates", gates, "eager")


@pytest.mark.parametrize("name", ["CompactMultiFS", "CompactMultiFS-rich", "CompactMultiFS-one"])
def test_so_does_a_compact_model(name):
    module, draw = module_case(name)
    assert_leaves_the_host_out(partial(module.to("meta"), *on_meta(draw(8))))


@pytest.mark.parametrize("labels", [True, False])
def test_so_does_multifs_with_batch_norm(labels):
    model = MultiFS(FIELDS, 3, 3, "dcn", [4], batch_norm=True, activation="prelu", device="meta")
    batch = on_meta(multifs_batch([0, 2, 0]))
    assert_leaves_the_host_out(training_step(model, (*batch, batch[2]) if labels else batch[:2]))


def test_new_lengths_upload_nothing_however_many_came_before(monkeypatch):
    monkeypatch.setattr(lookup, "_CONSTANTS", {})
    embed, batch = scrambled(FieldEmbedding(FIELDS, 3)), columns(4)
    expected = embed(batch)
    with patch("torch.tensor") as uploads, patch.object(torch.Tensor, "new_tensor", uploads):
        for padding in range(300):
            assert_close(embed(batch | {"tags": F.pad(batch["tags"], (0, padding))}), expected)
    assert not uploads.called
    assert len(lookup._CONSTANTS) == 256
