"""Every layer and model under PyTorch's own tools. ONNX is in serving/."""

import copy
import io
import pickle

import pytest
import torch
from model_cases import MODULES, WithKeywords, batch_is_dynamic, longer, module_case
from support import opcheck_calls
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gatekern
from gatekern import models

pytestmark = pytest.mark.usefixtures("_fresh_compiler")
modules = pytest.mark.parametrize("name", MODULES)
OURS = [name for name in MODULES if "MultiFS" not in name and name != "MaskedEmbedding"]


def symbolic_trace(module, draw):
    if isinstance(module, WithKeywords):
        return torch.fx.symbolic_trace(module, (torch.fx.PH,) * len(draw(1)))
    return torch.fx.symbolic_trace(module)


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
    expected = {
        kind.__name__
        for kind in public
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module)
    }
    # A ranker's inputs and results are unlike the others', and test_ranker.py has it to itself.
    # A small MLP runs no op, so test_mlp.py has large ones.
    assert {name.partition("-")[0] for name in MODULES} == expected - {"Ranker", "MLP"}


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


@pytest.mark.parametrize("name", OURS)
def test_fx(name):
    module, draw = module_case(name)
    graph = symbolic_trace(module, draw)
    assert_same_outcome(module, graph, draw(11))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    inputs = draw(5)
    assert_close(pickle.loads(pickle.dumps(graph))(*inputs), module(*inputs))


@pytest.mark.parametrize("name", ["POSOGate", "POSOMLP", "POSOAttention", "POSOMMoE"])
def test_fx_leaves_optional_arguments_open(name):
    module, draw = module_case(name)
    layer, (*inputs, last) = getattr(module, "layer", module), draw(2)
    graph, named = torch.fx.symbolic_trace(layer), dict.fromkeys(getattr(module, "names", []), last)
    inputs = inputs if named else [*inputs, last]
    for given in (inputs, inputs if name == "POSOGate" else inputs[:-1]):  # with no group
        assert_close(graph(*given, **named), layer(*given, **named))


def test_fx_sees_through_a_dictionary_or_a_list_built_in_forward():
    class Caller(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = models.TwoTower([models.Categorical("a", 5)], 2, 3, [4])

        def forward(self, ids, x):
            return self.model({"a": ids}, [x, 2 * x])

    caller, inputs = Caller(), (torch.tensor([4, 1]), torch.randn(2, 3))
    graph = torch.fx.symbolic_trace(caller)
    assert_close(graph(*inputs), caller(*inputs))
    with pytest.raises(IndexError, match="field 'a' holds 5"):
        graph(inputs[0] + 1, inputs[1])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("batch", [1, 2])
def test_jit_trace_serves_other_batches_and_lengths(name, batch):
    module, draw = module_case(name)
    batch += name.endswith("-rich")  # a batch of one would not show which fields are broadcast
    traced = torch.jit.trace(module.eval(), draw(batch), check_trace=False)
    torch.jit.save(traced, file := io.BytesIO())
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    for inputs in (draw(1), longer(draw(9))):
        assert_close(traced(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OURS)
def test_jit_script_refuses(name):
    module, _ = module_case(name)
    with pytest.raises(
        (RuntimeError, AssertionError, TypeError, OSError, torch.jit.frontend.FrontendError)
    ):
        torch.jit.script(getattr(module, "layer", module))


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
