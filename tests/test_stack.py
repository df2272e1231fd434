"""Every layer and model under PyTorch's own tools. ONNX is in integrations/."""

import copy
import io

import pytest
import torch
from model_cases import MODULES, batch_is_dynamic, module_case
from support import opcheck_calls
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gatekern

pytestmark = pytest.mark.usefixtures("_fresh_compiler")
modules = pytest.mark.parametrize("name", MODULES)


def outcome(module, call, inputs):
    results = tree_leaves(call(*inputs))
    learning = [p for p in module.parameters() if p.requires_grad]
    module.zero_grad()
    if learning:
        sum(result.float().sin().sum() for result in results).backward()
    return results, [p.grad for p in learning]


def assert_same_outcome(module, call, inputs):
    got = outcome(module, call, inputs)
    assert_close(got, outcome(module, module, inputs), rtol=1e-4, atol=1e-4)


def test_the_table_holds_every_layer_and_model():
    public = [vars(home)[name] for home in (gatekern.nn, gatekern.models) for name in home.__all__]
    expected = {kind.__name__ for kind in public if issubclass(kind, torch.nn.Module)}
    assert {name.partition("-")[0] for name in MODULES} == expected


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "aot_eager") for name in MODULES]
    + [
        pytest.param(name, "inductor", marks=pytest.mark.slow)
        for name in ("POSOAttention", "FiBiNET", "MultiFS-loss")
    ],
)
def test_one_graph_serves_every_batch_size_and_temperature(name, backend):
    module, draw = module_case(name)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    assert_same_outcome(module, compiled, draw(23))
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(12):
            for part in module.modules():
                if hasattr(part, "set_temperature"):
                    part.set_temperature(1.3**step)
            assert_same_outcome(module, compiled, draw(2 + step))


@pytest.mark.parametrize("name", [n for n in MODULES if not n.startswith(("Field", "Compact"))])
def test_opcheck(name):
    module, draw = module_case(name)
    assert opcheck_calls(module, *draw(11)) > 0


@modules
def test_autocast(name):
    module, draw = module_case(name)
    inputs = draw(64)
    got = outcome(module, torch.autocast("cpu", torch.bfloat16)(module.forward), inputs)
    for ours, exact in zip(got[0], tree_leaves(module(*inputs)), strict=True):
        assert (ours - exact).norm() <= 0.05 * exact.norm()
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in got[1])


@modules
def test_activation_checkpointing(name):
    module, draw = module_case(name)
    assert_same_outcome(
        module, lambda *inputs: checkpoint(module, *inputs, use_reentrant=False), draw(11)
    )


@modules
def test_export(name):
    module, draw = module_case(name)
    inputs = draw(23)
    program = torch.export.export(
        module.eval(), inputs, dynamic_shapes=batch_is_dynamic(inputs, 23)
    )
    assert not any("gatekern" in str(node.target) for node in program.graph.nodes)
    for inputs in (draw(2), draw(40)):
        assert_close(program.module()(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)


@modules
def test_saving_copying_and_casting(name):
    (module, draw), file = module_case(name), io.BytesIO()
    inputs = draw(11)
    expected = module.eval()(*inputs)
    torch.save(module.state_dict(), file)
    restored = copy.deepcopy(module).to("meta").to_empty(device="cpu")
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(restored(*inputs), expected, rtol=0, atol=0)
    halves = [t.bfloat16() if torch.is_tensor(t) and t.is_floating_point() else t for t in inputs]
    assert torch.bfloat16 in [t.dtype for t in tree_leaves(restored.bfloat16()(*halves))]
