"""Every layer and model as ONNX, run at other batch sizes in a process with no gatekern."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from model_cases import MODULES, batch_is_dynamic, module_case
from support import output_of, python
from torch.utils._pytree import tree_leaves

RUN = """
import sys; sys.modules["gatekern"] = sys.modules["torch"] = None
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
for name in sys.argv[1:]:
    feed = dict(zip([i.name for i in session.get_inputs()], np.load(name).values(), strict=True))
    np.savez(name, *session.run(None, feed))
"""


@pytest.mark.parametrize("name", MODULES)
def test_onnxruntime_predicts_the_same(name, tmp_path):
    module, draw = module_case(name)
    inputs = draw(23)
    shapes = batch_is_dynamic(inputs, 23).dynamic_shapes(module, inputs)
    # The exporter takes a last argument that is a dictionary for keywords: hence the empty one.
    torch.onnx.export(module.eval(), (*inputs, {}), tmp_path / "model.onnx", dynamic_shapes=shapes)
    batches = {tmp_path / f"{size}.npz": draw(size) for size in (1, 2, 40)}
    for path, batch in batches.items():
        np.savez(path, *tree_leaves(batch))
    output_of(python("-c", RUN, *batches, cwd=tmp_path))
    for path, batch in batches.items():
        got = [torch.from_numpy(array) for array in np.load(path).values()]
        torch.testing.assert_close(got, tree_leaves(module(*batch)), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [name for name in MODULES if "MultiFS" not in name and name != "MaskedEmbedding"]
)
@pytest.mark.parametrize("hooked", [False, True])
def test_the_legacy_exporter(name, hooked):
    (module, draw), file = module_case(name), io.BytesIO()
    for part in module.modules() if hooked else []:
        part.register_forward_hook(lambda *_: None)
    inputs = draw(23)
    names = [f"input{i}" for i in range(len(tree_leaves(inputs)))]
    axes = {n: {0: "B"} for n, t in zip(names, tree_leaves(inputs), strict=True) if len(t) == 23}
    options = {"input_names": names, "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(module.eval(), (*inputs, {}), file, **options)
    session = onnxruntime.InferenceSession(file.getvalue())
    for batch in (draw(1), draw(40)):
        given = dict(zip(names, map(np.array, tree_leaves(batch)), strict=True))
        # The exporter drops the columns that nothing reads, such as the other tower's.
        (got,) = session.run(None, {i.name: given[i.name] for i in session.get_inputs()})
        torch.testing.assert_close(torch.from_numpy(got), module(*batch), rtol=1e-4, atol=1e-4)
