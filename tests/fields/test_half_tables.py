"""A half-precision table's sparse gradients are added in float32."""

import copy

import pytest
import torch
import two_processes
from model_cases import MODELS, one_user
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from gatekern.models import Categorical, FieldEmbedding
from gatekern.nn import MaskedEmbedding
from gatekern.optim import TableAdam

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
layers = pytest.mark.parametrize("masked", [False, True], ids=["fields", "masked"])


def layer_and_inputs(masked, dtype, batch):
    """Every sample reads row 0, with a factor of 1."""
    ids = torch.zeros(batch, 1, dtype=torch.int64)
    if masked:
        (layer := MaskedEmbedding(3, 2, 1, sparse=True, dtype=dtype)).hard = True
        return layer, (ids, ids[:, 0])
    return FieldEmbedding([Categorical("a", 3)], 2, sparse=True, dtype=dtype), (ids,)


@halves
@pytest.mark.parametrize("name", MODELS)
def test_one_row_fields_and_accumulation(name, dtype):
    (model, call), batch = MODELS[name](sparse=True), one_user(4)
    model, found = copy.deepcopy(model.to(dtype)), []
    for _ in range(2):
        call(model, batch).float().sum().backward()
        found.append([p.grad.to_dense() for p in model.parameters() if p.grad.is_sparse])
    assert any(grad.any() for grad in found[0])
    assert_close(found[1], [2 * grad.float() for grad in found[0]])
    tables = [p for p in model.parameters() if p.grad.is_sparse and p.grad.to_dense().any()]
    before = copy.deepcopy(tables)
    TableAdam(model.parameters(), 0.1).step()
    assert not any(map(torch.equal, before, tables))


@halves
@layers
@pytest.mark.parametrize("way", ["eager", "compiled", "fx"])
@pytest.mark.usefixtures("_fresh_compiler")
def test_a_row_accumulates_past_256(masked, dtype, way):
    layer, inputs = layer_and_inputs(masked, dtype, 1)
    run = torch.compile(layer, backend="eager") if way == "compiled" else layer
    if way == "fx":
        run = torch.fx.symbolic_trace(Calling(layer) if masked else torch.nn.Sequential(layer))
    for _ in range(300):
        run(*inputs).sum().backward()
    assert layer.weight.grad.to_dense()[0].tolist() == [300, 300]


class Calling(torch.nn.Sequential):
    def forward(self, ids, scenario):
        return self[0](ids, scenario)


@layers
def test_a_cast_to_float64_takes_the_gradient_along(masked):
    layer, inputs = layer_and_inputs(masked, torch.bfloat16, 2)
    layer(*inputs).sum().backward()
    layer.zero_grad()
    layer.double()(*inputs).sum().backward()
    assert layer.weight.grad.dtype == torch.float64


def under_ddp(rank, _):
    for masked in (False, True):
        for dtype in (torch.bfloat16, torch.float16):
            layer, inputs = layer_and_inputs(masked, dtype, 4096 + 2 * rank)
            (parallel := DistributedDataParallel(layer))(*inputs).sum().backward()
            assert_close(parallel.module.weight.grad.to_dense()[0], torch.full((2,), 4097.0))


def test_ddp_adds_them_in_float32(tmp_path, monkeypatch):
    two_processes.run(under_ddp, tmp_path, monkeypatch)
