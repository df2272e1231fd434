"""torch.compile, export, torch.func and the other ways in which PyTorch looks inside a call."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import GPU, assert_accurate, opcheck_calls, with_batch
from tables import ONE_PER_OP, SMALL, TYPICAL
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import gatekern
from gatekern._diagnostics.accuracy import evaluate

pytestmark = pytest.mark.usefixtures("_fresh_compiler")
DEVICE = "cuda" if GPU else "cpu"
typical = pytest.mark.parametrize("name", TYPICAL)
one_per_op = pytest.mark.parametrize("name", ONE_PER_OP)


class Wrapped(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.op, self.names, self.options = case.op, list(case.tensors), case.options

    def forward(self, *tensors):
        return self.op(**dict(zip(self.names, tensors, strict=True)), **self.options)


def by_position(case, function):
    return replace(case, op=lambda **tensors: function(*tensors.values()), options={})


def first_floating(case):
    """The first result as a function of the first floating input, and that input."""
    key = next(key for key, t in case.tensors.items() if t.is_floating_point())
    op, arguments = case.op, case.tensors | case.options

    def function(t):
        results = op(**arguments | {key: t})
        return results[0] if isinstance(results, tuple) else results

    return function, case.tensors[key]


@typical
@pytest.mark.slow
def test_compile_is_one_fused_graph_for_every_batch_size(name):
    counter = CompileCounterWithBackend("inductor")
    whole = TYPICAL[name]().to(DEVICE)
    compiled = torch.compile(whole.op, fullgraph=True, dynamic=True, backend=counter)
    # PyTorch assumes that sizes which are equal in the first call stay equal.
    for batch in (211, 2, 3, 40):
        case = with_batch(whole, batch).learning()
        with torch.compiler.set_stance("default" if batch == 211 else "fail_on_recompile"):
            assert_accurate(case, *evaluate(replace(case, op=compiled)))
    assert f"gatekern.{whole.op.__name__}" in counter.graphs[-1].code


@pytest.mark.slow
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("name", "dynamic"),
    [("masked_embedding-both", True), ("mask_rows-both", None), ("gate_penalties-k2", True)],
)
def test_a_new_temperature_does_not_recompile(as_tensor, name, dynamic):
    case = SMALL[name]().to(DEVICE).learning()
    compiled = torch.compile(case.op, fullgraph=True, dynamic=dynamic)
    # Without dynamic=True, PyTorch treats any float as a constant until it first changes.
    compiling_steps = 1 if as_tensor or dynamic else 2
    for step in range(12):
        temperature = 1.5 + step
        case.options["temperature"] = torch.tensor([temperature]) if as_tensor else temperature
        with torch.compiler.set_stance(
            "default" if step < compiling_steps else "fail_on_recompile"
        ):
            torch.testing.assert_close(compiled(**case.tensors, **case.options), case())


@pytest.mark.parametrize("number", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("option", ["temperature", "scale"])
@pytest.mark.parametrize("name", ["masked_embedding-both", "gate_penalties-k2"])
def test_numpy_numbers_compile(name, option, number):
    case = SMALL[name]().to(DEVICE)
    compiled = torch.compile(case.op, fullgraph=True, backend="aot_eager")
    for value in (2, 3):
        case.options[option] = number(value)
        torch.testing.assert_close(compiled(**case.tensors, **case.options), case())


def test_an_export_reads_a_numpy_number_whole_and_checks_it():
    class Gate(torch.nn.Module):
        def forward(self, x):
            return gatekern.gate_multiply(x, x, scale=np.float64(0.1))

    class NegativeEps(torch.nn.Module):
        def forward(self, x):
            w1, w2 = x.new_ones(3, 8), x.new_ones(8, 3)
            return gatekern.squeeze_excite_plus(x, w1, w2, eps=np.float64(-1))

    x = torch.randn(3, 2, 4, dtype=torch.float64)
    assert torch.equal(torch.export.export(Gate(), (x,)).module()(x), Gate()(x))
    with pytest.raises(ValueError, match="eps must be 0 or more"):
        torch.export.export(NegativeEps(), (x,))


@pytest.mark.parametrize("name", ["bilinear_interaction-d10", "squeeze_excite-d10"])
def test_the_compiled_backward_allocates_only_gradients(name):
    case = with_batch(SMALL[name](), 500).learning()
    out = torch.compile(case.op, fullgraph=True, backend="aot_eager")(**case.tensors)
    grad, leaves = torch.ones_like(out), list(case.tensors.values())
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        gradients = torch.autograd.grad(out, leaves, grad)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == sum(gradient.nbytes for gradient in gradients)


@typical
def test_fx_holds_the_op_as_one_node(name):
    case = TYPICAL[name]().learning()
    graph = torch.fx.symbolic_trace(
        lambda tensors: case.op(**{key: tensors[key] for key in case.tensors}, **case.options)
    )
    assert [node.target for node in graph.graph.nodes].count(case.op) == 1
    assert_accurate(case, *evaluate(replace(case, op=lambda **tensors: graph(tensors), options={})))


def test_compile_follows_the_forced_backend():
    counter = CompileCounterWithBackend("eager")
    case = SMALL["gate_multiply-relu"]()
    compiled = torch.compile(case.op, fullgraph=True, backend=counter)
    for backend in ("cpu:portable", "reference"):
        with gatekern.use_backend(backend):
            compiled(**case.tensors)
    assert ["cpu:portable" in graph.code for graph in counter.graphs] == [True, False]
    assert "gatekern" not in counter.graphs[1].code


def test_sparse_gradients_run_outside_the_compiled_graph():
    case = SMALL["masked_embedding-sparse"]().learning()
    assert_accurate(case, *evaluate(replace(case, op=torch.compile(case.op, backend="aot_eager"))))


@pytest.mark.parametrize("name", [*TYPICAL, "gate_multiply-alternating", "squeeze_excite-empty"])
def test_opcheck(name):
    case = SMALL[name]().to(DEVICE).learning()
    assert opcheck_calls(case.op, **case.tensors, **case.options) == 1


@typical
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_pytorch_ops(name, strict):
    case = with_batch(TYPICAL[name](), 211)
    batch = torch.export.Dim("batch", min=2)
    shapes = [{0: batch} if len(t) == 211 else None for t in case.tensors.values()]
    program = torch.export.export(
        Wrapped(case), tuple(case.tensors.values()), dynamic_shapes=(tuple(shapes),), strict=strict
    )
    assert not any("gatekern" in str(node.target) for node in program.graph.nodes)
    other = with_batch(TYPICAL[name](seed=1), 7)
    assert_accurate(other, *evaluate(by_position(other, program.module())))


def test_an_export_with_one_bilinear_matrix_takes_any_number_of_fields():
    class Pairs(torch.nn.Module):
        def forward(self, x, weight):
            return gatekern.bilinear_interaction(x, weight, kind="all")

    weight, size = torch.randn(4, 4), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        Pairs(), (torch.randn(3, 5, 4), weight), dynamic_shapes=({0: size, 1: size}, None)
    )
    x = torch.randn(6, 9, 4)
    torch.testing.assert_close(program.module()(x, weight), Pairs()(x, weight))


@one_per_op
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module, inputs: make_fx(module)(*inputs),
        lambda module, inputs: make_fx(module, pre_dispatch=True)(*inputs),
        torch.jit.trace,
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
def test_a_trace_computes_on_new_inputs(name, trace):
    case, other = TYPICAL[name](), TYPICAL[name](seed=1)
    traced = trace(Wrapped(case), tuple(case.tensors.values()))
    assert_accurate(other, *evaluate(by_position(other, traced)))


@typical
def test_meta_and_fake_tensors(name):
    def layouts(case):
        results = case()
        results[0].sum().backward()
        return [(r.shape, r.dtype) for r in results]

    expected = layouts(TYPICAL[name]().learning())
    assert layouts(TYPICAL[name]().to("meta").learning()) == expected
    case = TYPICAL[name]()
    with FakeTensorMode() as mode:
        assert layouts(case.map(mode.from_tensor).learning()) == expected


@one_per_op
@pytest.mark.parametrize("compiled", [False, True])
def test_torch_func(name, compiled):
    function, x = first_floating(TYPICAL[name]())
    tangent = torch.randn_like(x)

    def transformed(x):
        return (
            torch.func.grad(lambda t: function(t).square().sum())(x),
            torch.func.jvp(function, (x,), (tangent,))[1],
            torch.func.vmap(function)(torch.stack([x, tangent]))[1],
        )

    got = (
        torch.compile(transformed, fullgraph=True, backend="aot_eager") if compiled else transformed
    )(x)
    leaf = x.clone().requires_grad_()
    expected = (
        torch.autograd.grad(function(leaf).square().sum(), leaf)[0],
        torch.autograd.functional.jvp(function, x, tangent)[1],
        function(tangent),
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@one_per_op
@pytest.mark.parametrize("compiled", [False, True])
def test_forward_mode(name, compiled):
    function, x = first_floating(TYPICAL[name]())
    tangent = torch.randn_like(x)

    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent

    got = (torch.compile(derivative, fullgraph=True, backend="eager") if compiled else derivative)(
        x
    )
    torch.testing.assert_close(
        got, torch.autograd.functional.jvp(function, x, tangent)[1], rtol=1e-4, atol=1e-4
    )


def test_a_subclass_sees_the_formula():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    gatekern.gate_multiply(torch.randn(2, 3), torch.randn(2, 3).as_subclass(Watched))
    assert torch.sigmoid in seen


def test_a_dispatch_mode_around_backward_alone_sees_the_formula():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    loss = SMALL["gate_multiply-relu"]().learning()()[0].sum()
    with Watching():
        loss.backward()
    assert torch.ops.aten.sigmoid_backward.default in seen


def test_a_default_device_and_inference_mode_keep_the_kernels():
    case = SMALL["squeeze_excite-d10"]().learning()
    with torch.device("meta"):
        out = case()[0]
    assert type(out.grad_fn).__name__ == "SqueezeExciteBackward"
    with torch.inference_mode():
        assert torch.equal(case()[0], out)
