"""Which backend runs, what it says when it cannot, and the two commands that report on them."""

import importlib
import shutil
import sys
import warnings

import pytest
import torch
from stand_ins import StandIn, is_forward
from suite import python_path
from support import GPU, ROOT, assert_accurate, output_of, python
from tables import SMALL, TYPICAL, se

import gatekern
from gatekern._diagnostics import selfcheck
from gatekern._diagnostics.accuracy import near_kink
from gatekern.runtime import plans, selection
from gatekern.runtime.backends import CompileFailure, CpuBackend, CudaBackend, TritonBackend
from gatekern.runtime.op import Op

USE = (
    "import torch, gatekern; x = torch.ones(2, 2, requires_grad=True)\n"
    + 2 * "print(type(gatekern.gate_multiply(x, x).grad_fn).__name__)\n"
)


@pytest.fixture
def ran(monkeypatch):
    """The (backend, record's name) of each kernel run or planned. The reference may not run."""
    calls = []
    for kind, name in (CpuBackend, "launch"), (TritonBackend, "prepare"), (CudaBackend, "prepare"):
        original = getattr(kind, name)

        def spy(self, record, *rest, original=original):
            calls.append((self.name, type(record).__name__))
            original(self, record, *rest)

        monkeypatch.setattr(kind, name, spy)

    def only_in_float64(op, call, original=Op.formula_pass):  # as cases do, to look for kinks
        assert call[0].dtype == torch.float64
        return original(op, call)

    monkeypatch.setattr(Op, "formula_pass", only_in_float64)
    monkeypatch.delattr(Op, "formula_gradients")
    plans.clear()
    return calls


@pytest.mark.parametrize("name", TYPICAL)
def test_both_passes_run_the_forced_backends_kernels(fused_device, ran, request, name):
    out = TYPICAL[name]().to(fused_device).learning()()[0]
    forward = len(ran)
    with gatekern.use_backend("reference"):
        out.sum().backward()
    assert {backend for backend, _ in ran} == {request.node.callspec.params["fused_device"]}
    assert forward
    assert not any("Backward" in kernel for _, kernel in ran[:forward])
    # Without a gate, a CPU's dense layer has the same kernels for both passes.
    assert any("Backward" in kernel or name == "dense_layer-relu" for _, kernel in ran[forward:])


def test_the_default_is_the_widest_instruction_set(ran):
    SMALL["gate_multiply-relu"]()()
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(
        torch.backends.cpu.get_cpu_capability(), "portable"
    )
    assert ran == [(f"cpu:{expected}", "GateMultiplyForward")]


def test_float64_takes_the_reference_without_a_word():
    with warnings.catch_warnings(action="error"):
        assert SMALL["gate_multiply-relu"]().double()()[0].dtype == torch.float64


@pytest.mark.parametrize(
    ("backend", "case", "why"),
    [
        ("cpu", SMALL["gate_multiply-relu"]().double(), "float64"),
        ("cuda", SMALL["gate_multiply-relu"](), "cuda tensors, not cpu|not built"),
        ("triton", se(1, 513, 1, 1)(), "F and R up to 512"),
    ],
)
def test_a_forced_backend_that_cannot_run_says_why(backend, case, why):
    with (
        gatekern.use_backend(backend),
        pytest.raises(RuntimeError, match=f"'{backend}' cannot run.*({why})"),
    ):
        case()


def test_an_unknown_backend():
    with (
        pytest.raises(ValueError, match=r"must be one of triton.*got 'fast'"),
        gatekern.use_backend("fast"),
    ):
        pass
    assert "GATEKERN_BACKEND must be one of" in python("-c", USE, GATEKERN_BACKEND="fast").stderr


def test_the_environment_forces_a_backend_and_triton_is_imported_on_first_use():
    script = USE + "import sys; print('triton' in sys.modules)"
    assert output_of(python("-c", script)).split() == [*["GateMultiplyBackward"] * 2, "False"]
    assert (
        output_of(python("-c", USE, GATEKERN_BACKEND="reference")).split() == ["MulBackward0"] * 2
    )


def test_without_a_build_it_warns_once_and_info_says_why(tmp_path):
    shutil.copytree(ROOT / "gatekern", tmp_path / "gatekern", ignore=shutil.ignore_patterns("*.so"))
    # An editable install's finder would supply the checkout's modules.
    hide = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in str(f)]\n"
    script = hide + USE + "from gatekern._diagnostics import report; print(report())"
    process = python("-W", "always", "-c", script, cwd=tmp_path, PYTHONPATH=None)
    assert output_of(process).count("MulBackward0") == 2
    assert process.stderr.count("using the 'reference' backend. 'cpu' cannot run: the C++") == 1
    assert "missing: the C++ kernels are not built" in process.stdout


@pytest.fixture
def gpu_backends(monkeypatch):
    """Gives CPU tensors the GPU's order of preference, over the backends that the test supplies."""
    backends = {}
    monkeypatch.setattr(selection, "DEFAULT_CPU", None)
    monkeypatch.setitem(selection._PREFERENCE, "cpu", selection._PREFERENCE["cuda"])
    monkeypatch.setattr(selection, "usable", lambda name, _: backends[name])
    monkeypatch.setattr(selection, "_warned", set())
    plans.clear()
    yield backends
    plans.clear()


@pytest.mark.parametrize(
    ("triton", "cuda_runs"),
    [
        ("Triton cannot be imported", ["forward", "backward"] * 2),
        (StandIn("triton", is_forward), ["forward", "backward"] * 2),
        (StandIn("triton", lambda p: not is_forward(p)), ["backward"] * 2),
    ],
)
@pytest.mark.parametrize("cuda_built", [True, False])
def test_without_triton_the_next_backend_takes_over_with_one_warning(
    gpu_backends, triton, cuda_runs, cuda_built
):
    cuda = StandIn("cuda")
    gpu_backends.update(triton=triton, cuda=cuda if cuda_built else "not built")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_accurate(SMALL["gated_mixture-tasks"]().learning())
    (warning,) = caught
    assert (
        f"using the '{'cuda' if cuda_built else 'reference'}' backend. 'triton' cannot run"
        in str(warning.message)
    )
    assert cuda.ran == (cuda_runs if cuda_built else [])


def test_a_shape_that_triton_cannot_compile_leaves_it_the_others(gpu_backends):
    triton, cuda = StandIn("triton", lambda p: p.call.z.shape[1] > 8), StandIn("cuda")
    gpu_backends.update(triton=triton, cuda=cuda)
    with pytest.warns(RuntimeWarning, match="using the 'cuda' backend"):
        assert_accurate(SMALL["gated_mixture-many"]().learning())
    assert_accurate(SMALL["gated_mixture-tasks"]().learning())
    assert triton.ran == cuda.ran == ["forward", "backward"]


def test_a_triton_that_compiles_nothing_warns_once_for_all_ops(gpu_backends):
    gpu_backends.update(triton=StandIn("triton", is_forward), cuda=StandIn("cuda"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for build in TYPICAL.values():
            build()()
    assert len(caught) == 1


def test_other_errors_and_forced_backends_do_not_fall_back(gpu_backends):
    gpu_backends.update(triton=StandIn("triton", is_forward, RuntimeError), cuda=StandIn("cuda"))
    with pytest.raises(RuntimeError, match="planted"):
        SMALL["gate_multiply-relu"]()()
    gpu_backends["triton"].error = CompileFailure
    with gatekern.use_backend("triton"), pytest.raises(CompileFailure, match="planted"):
        SMALL["gate_multiply-relu"]()()
    assert gpu_backends["cuda"].ran == []


def test_a_shape_past_the_gpu_limits_warns_once(gpu_backends):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [selection.choose("op", "cuda", None, "F is large") for _ in range(2)] == [
            None,
            None,
        ]
    assert ["F is large" in str(warning.message) for warning in caught] == [True]


def test_a_missing_triton_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton cannot be imported" in selection.load.__wrapped__("triton")


def test_info():
    lines = output_of(python("-m", "gatekern", "info", TRITON_INTERPRET=None)).splitlines()
    rows = {line[:18].strip(): line[19:] for line in lines}
    assert rows["torch"] == torch.__version__
    assert rows["backend cpu"].startswith(f"ready: {selection.DEFAULT_CPU.name[4:]}")
    for name in ("triton", "cuda"):
        assert rows[f"backend {name}"].startswith(("missing: ", "ready" if GPU else "idle: "))


@pytest.mark.parametrize("op", ["squeeze_excite", "squeeze_excite_plus", "dense_layer"])
def test_a_sample_near_a_kink_is_found(op):
    given = next(given for name, given in selfcheck.samples(4) if name == op)
    case = selfcheck.draw(op, given)
    assert not near_kink(case).any()
    case.tensors.pop("bias", None)
    case.tensors["x"][2] *= 1e-7
    assert near_kink(case).tolist() == [False, False, True, False]


def test_selfcheck_passes():
    printed = output_of(python("-m", "gatekern", "selfcheck", TRITON_INTERPRET=None))
    assert f"{selection.DEFAULT_CPU.name:<14}cpu     masked_embedding      ok" in printed
    assert printed.endswith("all passed\n")


def test_selfcheck_fails_on_a_gradient_or_an_update_that_is_slightly_off(monkeypatch, capsys):
    def launch(self, p, original=CpuBackend.launch):
        original(self, p)
        if (self.name, type(p).__name__) == ("cpu:portable", "GateMultiplyBackward"):
            p.dz.mul_(1.0005)
        if (self.name, type(p).__name__) == ("cpu:portable", "TableUpdateInPlace"):
            p.out.mul_(1.0005)

    def load(name, original=selection.load):  # another test may have put Triton on the executor
        return "left out" if name == "triton" else original(name)

    monkeypatch.setattr(selection, "load", load)
    monkeypatch.setattr(CpuBackend, "launch", launch)
    monkeypatch.setattr(selfcheck, "TYPES", (torch.float32,))
    monkeypatch.setattr(sys, "argv", ["gatekern", "selfcheck"])
    assert importlib.import_module("gatekern.__main__").main() == 1
    printed = capsys.readouterr().out
    assert "cpu:portable, gate_multiply, torch.float32: z is off by 0.0005" in printed
    for rule in ("TableAdam", "RowwiseAdagrad"):
        assert f"cpu:portable, {rule}, torch.float32: the table at step 1 is off" in printed
    assert "cpu:portable, dense_layer, torch.float32: z is off by 0.0005" in printed
    assert printed.endswith("\n4 failed\n")


CANNOT_START = """
import sys, warnings, torch, gatekern
from gatekern.runtime import selection
from stand_ins import StandIn
from support import assert_accurate
from tables import SMALL

if sys.argv[1] == "cache":
    import ptx; ptx.install()
elif sys.argv[1] == "libcuda":  # as on a machine with a GPU, whose libcuda ldconfig does not list
    torch.cuda.is_available = lambda: True
    from triton.backends.nvidia.driver import CudaDriver
    CudaDriver.is_active = staticmethod(lambda: True)
backends = {"triton": selection.load("triton"), "cuda": StandIn("cuda")}
selection.DEFAULT_CPU, selection.usable = None, lambda name, _: backends[name]
selection._PREFERENCE["cpu"] = selection._PREFERENCE["cuda"]
if sys.argv[1] == "cache":
    import triton; triton.knobs.cache.dir = "/dev/null/cache"
with warnings.catch_warnings(record=True, action="always") as caught:
    for name in ("tasks", "plain", "tasks"):
        assert_accurate(SMALL[f"gated_mixture-{name}"]().learning())
ours = [w.message for w in caught if "gatekern" in str(w.message)]
print(len(backends["cuda"].ran), *ours, sep="\\n*")
"""


@pytest.mark.slow
@pytest.mark.needs("no GPU")
@pytest.mark.parametrize(("fault", "cause"), [("libcuda", "libcuda"), ("cache", "Not a directory")])
def test_a_triton_that_cannot_start_gives_way_with_one_warning(fault, cause):
    printed = output_of(python("-c", CANNOT_START, fault, PYTHONPATH=python_path()))
    passes, warning = printed.split("\n*")
    assert passes == "6"
    assert "using the 'cuda' backend. 'triton' cannot run" in warning
    assert cause in warning
