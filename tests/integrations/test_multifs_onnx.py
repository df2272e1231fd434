"""MultiFS through the TorchScript exporter, which keeps Python numbers as constants."""

import onnxruntime
import pytest
import torch
from model_cases import module_case
from torch.utils._pytree import tree_leaves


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
