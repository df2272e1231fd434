"""Whatever is done to an inner layer takes effect, even where a fused op would read its weight."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from edits import (
    Adapter,
    Tripled,
    adapted,
    given_a_forward,
    hooked,
    inner,
    parametrised,
    pruned_and_reloaded,
)
from model_cases import MODULES, module_case
from support import assert_same_function
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from gatekern.nn import POSOGate

NAMES = [name for name in MODULES if not any(s in name for s in ("MultiFS", "Embedding"))]
modules = pytest.mark.parametrize("name", NAMES)


@modules
@pytest.mark.parametrize(
    "change", [adapted, pruned_and_reloaded, parametrised, hooked, given_a_forward]
)
def test_a_changed_linear_gives_the_results_and_gradients_of_its_weight(name, change):
    plain, draw = module_case(name)
    inputs = draw(6)
    for path in inner(plain):
        module = copy.deepcopy(plain)
        weight = change(module, path, linear := module.get_submodule(path))
        same = {key: p for key, p in module.named_parameters() if not key.startswith(path + ".")}
        same[path + ".weight"] = weight
        if linear.bias is not None:
            same[path + ".bias"] = linear.bias
        expected = torch.func.functional_call(plain, same, inputs)
        assert_same_function(module, module(*inputs), expected)


@modules
def test_a_global_hook_sees_every_linear_and_gate(name):
    (module, draw), seen = module_case(name), set()
    inputs = draw(6)
    expected = module(*inputs)
    with nn.modules.module.register_module_forward_hook(lambda part, *_: seen.add(part)):
        assert_same_function(module, module(*inputs), expected)
    paths = inner(module) + inner(module, POSOGate) + ["dense"] * (name == "FiBiNET")
    assert [path for path in paths if module.get_submodule(path) not in seen] == []


@pytest.mark.parametrize(("name", "gate"), [("POSOMMoE", "gate"), ("POSOAttention", "value_gate")])
def test_a_hook_on_a_mixtures_gate(name, gate):
    module, draw = module_case(name)
    inputs = draw(6)
    expected = 3 * module(*inputs)
    getattr(module.layer, gate).register_forward_hook(lambda _, __, out: 3 * out)
    assert_same_function(module, module(*inputs), expected)


@modules
def test_dynamic_quantisation(name):
    module, draw = module_case(name)
    inputs = draw(16)
    quantised = torch.ao.quantization.quantize_dynamic(module.eval(), {nn.Linear})
    exact = module(*inputs)
    assert inner(quantised) == []
    assert 0 < (quantised(*inputs) - exact).norm() < 0.1 * exact.norm()


def test_an_empty_history_gives_zeros_though_the_values_have_a_bias():
    module, draw = module_case("POSOAttention")
    module.layer.value = nn.Linear(7, module.layer.value.out_features)
    out = module(*draw(2)[:-1], torch.tensor([[True] * 3, [False] * 3]))
    assert (out == 0).all(1).tolist() == [True, False]


@pytest.mark.parametrize(("name", "path"), [("SENet", "expand"), ("OneLayerSENet", "norm")])
def test_importances_are_the_gates_that_forward_applies(name, path):
    module, draw = module_case(name)
    module.get_submodule(path).register_forward_hook(lambda _, __, out: out + 1)
    (x,), before = draw(6), copy.deepcopy(module.state_dict())
    importances = module.importances(x)
    assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert_close(importances.unsqueeze(2) * x, module(x))


def test_a_hooked_senet_takes_activations_of_another_dtype():
    module, draw = module_case("SENet")
    x = draw(6)[0].bfloat16()
    expected = module(x)
    module.reduce.register_forward_hook(lambda *_: None)
    assert_close(module(x), expected, rtol=2e-2, atol=1e-2)


@pytest.mark.parametrize("path", ["dense", "bilinear"])
@pytest.mark.parametrize("pruned", [True, False])
def test_fibinets_own_matrices(path, pruned):
    plain, draw = module_case("FiBiNET")
    module, inputs = copy.deepcopy(plain), draw(6)
    part = module.get_submodule(path)
    if pruned:
        prune.l1_unstructured(part, "1", 0.5)
        weight = getattr(part, "1_orig").detach().mul_(2) * getattr(part, "1_mask")
    else:
        weight = parametrize.register_parametrization(part, "1", Tripled())[1]
    expected = torch.func.functional_call(plain, {path + ".1": weight}, inputs)
    for _ in range(2):
        assert_close(got := module(*inputs), expected)
        got.sum().backward()
    assert all(p.grad.any() for p in part.parameters())


def test_fibinets_first_layer_can_be_any_module():
    module, draw = module_case("FiBiNET")
    inputs, linear = draw(6), nn.Linear(2 * module.columns, 7, bias=False)
    adapter = Adapter(linear)
    halves = (linear.weight + adapter.delta).chunk(2, 1)
    expected = torch.func.functional_call(
        module, {"dense.0": halves[0], "dense.1": halves[1]}, inputs
    )
    module.dense, module.linear = adapter, nn.Sequential(module.linear)
    assert_same_function(module, module(*inputs), expected)


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize(
    ("name", "path"), [("SENet", "reduce"), ("POSOAttention", "layer.key"), ("FiBiNET", "dense")]
)
def test_hooks_run_when_compiled(name, path):
    module, draw = module_case(name)
    module.get_submodule(path).register_forward_hook(lambda _, __, out: 2 * out)
    compiled, inputs = torch.compile(module, fullgraph=True, backend="eager"), draw(6)
    assert_close(compiled(*inputs), module(*inputs))


class OnlyForLinear(torch.Tensor):
    """Like a quantised weight, it supports F.linear alone. That also rounds the input."""

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values):
        self.held = values

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return OnlyForLinear(tensors["held"])

    def __repr__(self):
        return "OnlyForLinear"

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func((8 * args[0]).round() / 8, args[1].held, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.detach.default:
            raise NotImplementedError(func)
        return OnlyForLinear(args[0].held)


def beside_an_export(module, inputs):
    """While any thread exports or compiles, `torch.compiler.is_compiling()` is true in all."""
    found = []

    class Waiting(nn.Module):
        def forward(self, x):
            with ThreadPoolExecutor() as pool:
                found.append(pool.submit(module, *inputs).result())
            return x

    torch.export.export(Waiting(), (torch.ones(2),))
    return found[0]


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("name", ["SENet", "SENetPlus", "POSOAttention", "FiBiNET"])
@pytest.mark.parametrize(
    "run",
    [
        lambda module, inputs: module(*inputs),
        lambda module, inputs: torch.compile(module, backend="eager")(*inputs),
        lambda module, inputs: torch.export.export(module, inputs).module()(*inputs),
        beside_an_export,
    ],
    ids=["eager", "compiled", "exported", "beside an export"],
)
def test_a_weight_of_a_tensor_subclass_gets_its_own_linear(name, run):
    module, draw = module_case(name)
    rounding, inputs = copy.deepcopy(module.eval().requires_grad_(False)), tuple(draw(6))
    for path in inner(module):
        linear = module.get_submodule(path)
        linear.weight = nn.Parameter(OnlyForLinear(linear.weight.detach()), requires_grad=False)
        rounding.get_submodule(path).register_forward_pre_hook(lambda _, x: (8 * x[0]).round() / 8)
    assert_close(run(module, inputs), rounding(*inputs))
