"""MultiFS through ONNX. The TorchScript exporter keeps Python numbers as constants."""

import onnx
import onnxruntime
import pytest
import torch
from model_cases import module_case, scrambled
from torch.utils._pytree import tree_leaves

from gatekern.models import Categorical, MultiFS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["MultiFS", "MultiFS-selected", "CompactMultiFS"])
def test_the_routing_follows_the_batch(name, tmp_path):
    model, draw = module_case(name)
    inputs = draw(2)[0], torch.tensor([0, 1])
    names = [*inputs[0], "scenario"]
    options = {"input_names": names, "dynamic_axes": {name: [0] for name in names}}
    torch.onnx.export(model.eval(), inputs, path := tmp_path / "m.onnx", dynamo=False, **options)
    session = onnxruntime.InferenceSession(path)
    for scenario in ([0, 0], [2], [2, 0, 2, 1, 0]):
        batch = draw(len(scenario))[0], torch.tensor(scenario)
        feed = dict(zip(names, (t.numpy() for t in tree_leaves(batch)), strict=True))
        torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), model(*batch))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(torch.float16, onnx.TensorProto.FLOAT16), (torch.int8, onnx.TensorProto.INT8)],
)
def test_narrow_rows_stay_narrow(dtype, stored, dynamo, tmp_path):
    model = scrambled(MultiFS([Categorical("a", 100)], 7, 2, hidden_dims=[3]))
    model.select(keep=50)
    compact, inputs = (
        model.compact(dtype=dtype),
        (torch.arange(100)[:, None], torch.arange(100) % 2),
    )
    path, names = tmp_path / "m.onnx", ["ids", "scenario"]
    torch.onnx.export(compact, inputs, path, dynamo=dynamo, input_names=names)
    graph = onnx.load(path).graph
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    assert [t.data_type for t in tensors if t.dims == [51, 7]] == [stored]
    feed = {name: t.numpy() for name, t in zip(names, inputs, strict=True)}
    logits = onnxruntime.InferenceSession(path).run(None, feed)[0]
    torch.testing.assert_close(torch.from_numpy(logits), compact(*inputs))
