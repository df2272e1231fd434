"""Every dense stack takes the fused route, and gives what its stock layers would."""

import copy
import ctypes

import pytest
import torch
from routes import launched, prefer
from torch import nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import gatekern
from gatekern.models import POSO, Categorical, FiBiNET, FiBiNETPlus, MultiFS, TwoTower
from gatekern.nn import MLP, POSOMLP, POSOMMoE
from gatekern.ops import blas, dense_layer
from gatekern.ops.dense_layer import routes

B, FIELDS, HIDDEN = 512, [Categorical(name, 5) for name in "abcdef"], [192, 128, 64]


@pytest.fixture(autouse=True)
def _at_small_sizes(monkeypatch):
    monkeypatch.setattr(routes, "SMALLEST", 1 << 16)
    monkeypatch.setattr(routes, "NARROWEST", 8)


def ids(batch=B, fields=6):
    return torch.randint(5, (batch, fields))


def coded(batch=B, groups=None):
    x = torch.randn(5, 16)[ids(batch)].flatten(1).requires_grad_()
    if groups is None:
        return x, torch.randn(batch, 8)
    return x, torch.randn(groups, 8), torch.randint(groups, (batch,))


STACKS = {
    "FiBiNET": (lambda **kw: FiBiNET(FIELDS, 16, HIDDEN, **kw), lambda b=B: (ids(b),)),
    "FiBiNET++": (lambda **kw: FiBiNETPlus(FIELDS, 16, HIDDEN, **kw), lambda b=B: (ids(b),)),
    "TwoTower": (
        lambda **kw: TwoTower(FIELDS[:3], FIELDS[3:], 16, HIDDEN, **kw),
        lambda: (ids(B, 3), ids(B, 3)),
    ),
    "POSOMLP": (lambda **kw: POSOMLP(96, HIDDEN, 8, **kw), coded),
    "POSOMLP by group": (
        lambda **kw: POSOMLP(96, HIDDEN, 8, scale=1.5, **kw),
        lambda b=B: coded(b, 4),
    ),
    "POSOMMoE": (lambda **kw: POSOMMoE(96, HIDDEN[:2], 2, 2, 8, **kw), coded),
    "MultiFS": (
        lambda **kw: MultiFS(FIELDS, 16, 2, hidden_dims=HIDDEN, **kw),
        lambda b=B: (ids(b), torch.randint(2, (b,))),
    ),
}


def as_trained(model):
    """With embeddings of a useful size, and every other unit dead."""
    for name, t in model.named_parameters():
        if name.endswith("embedding.weight"):
            nn.init.normal_(t)
        elif name.endswith("bias") and t.dim() == 1 and len(t) >= 64:
            t.data[::2] -= 9
    return model


def outcome(model, inputs, call=None):
    torch.manual_seed(1)  # for dropout
    out = (model if call is None else call)(*inputs)
    leaves = [t for t in (*model.parameters(), *inputs) if t.requires_grad]
    grad = torch.linspace(-1, 2, out.numel()).view_as(out).cos()
    return [out, *torch.autograd.grad(out, leaves, grad.to(out), materialize_grads=True)]


class Kinks(TorchFunctionMode):
    """Notes a ReLU whose argument is within rounding of zero, where either branch is right."""

    met = False

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if "relu" in function.__name__:
            size = args[0].detach().abs()
            self.met |= bool(((size > 0) & (size < 2e-6 * size.mean())).any())
        return function(*args, **kwargs or {})


def in_float64(t):
    return t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t


def assert_like_float64(model, draw, call=None):
    """Gives the kernels that ran."""
    for seed in range(100):
        torch.manual_seed(seed)
        inputs = draw()
        with Kinks() as kinks:
            expected = outcome(copy.deepcopy(model).double(), [*map(in_float64, inputs)])
        if not kinks.met:
            break
    with launched() as kernels:
        got = outcome(model, inputs, call)
    largest = max(t.norm() for t in expected[1:])  # a bias before BatchNorm has no gradient
    for a, b in zip(got, expected, strict=True):
        scale = b.norm() if b.norm() > 1e-9 * largest else largest
        assert torch.dist(a.double(), b) <= 1e-4 * scale + 1e-6 * largest
    return set(kernels)


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.3}, {"batch_norm": True}, {"activation": "gelu"}], ids=str
)
def test_a_stack_gives_its_stock_layers_results(name, options):
    build, draw = STACKS[name]
    kernels = assert_like_float64(as_trained(build(**options)), draw)
    gates_have_relus = name == "POSOMLP"
    assert ("SkippingProduct" in kernels) == ("activation" not in options or gates_have_relus)


@pytest.mark.parametrize("name", ["FiBiNET", "POSOMLP by group", "POSOMMoE", "MultiFS"])
@pytest.mark.usefixtures("_fresh_compiler")
def test_a_compiled_stack_keeps_its_routes_at_any_batch_size(name):
    build, draw = STACKS[name]
    model = as_trained(build())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert assert_like_float64(model, draw, compiled) >= assert_like_float64(model, draw)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_float64(model, lambda: draw(7), compiled)


@pytest.mark.parametrize("width", [16, 32])
@pytest.mark.parametrize("kind", ["POSO", "POSO with tasks", "MultiFS"])
def test_a_first_layer_finds_its_repeats_from_the_ids_and_hashes_no_vector(
    monkeypatch, kind, width
):
    prefer("repeats", monkeypatch)
    monkeypatch.setattr(routes, "FEWEST_ROWS", 1)
    if kind == "MultiFS":
        model, draw = (
            MultiFS(FIELDS, width, 2, hidden_dims=HIDDEN, batch_norm=True),
            STACKS[kind][1],
        )
        nn.init.normal_(model.embedding.gates)  # so that an id's vector differs between scenarios
    else:
        model = POSO(FIELDS, width, ["a"], [192], num_tasks=1 + kind.endswith("tasks"))
        draw = STACKS["FiBiNET"][1]
    assert "RepeatsSum" in assert_like_float64(as_trained(model), draw)
    with launched() as kernels:
        outcome(model, draw())
    assert kernels.count("NumberPairs") == kernels.count("RepeatsProduct") > 0
    assert "NumberBlocks" not in kernels


def stock():
    return nn.Sequential(
        *(nn.Linear(96, 128), nn.ReLU(True), nn.Dropout(0.2)),
        *(nn.Linear(128, 128), nn.GELU("tanh"), nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()),
        *(nn.Linear(128, 64, bias=False), nn.SiLU(), nn.Linear(64, 1)),
    )


@pytest.mark.parametrize("shape", [(B, 96), (32, 16, 96), (3, 96), (96,), (0, 96)])
def test_a_users_own_stack(shape):
    theirs, x = stock(), torch.randn(shape, requires_grad=True)
    ours = MLP(*theirs)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    with launched() as kernels:
        assert_close(outcome(ours, [x]), outcome(theirs, [x]), rtol=1e-4, atol=1e-4)
    assert ("SkippingProduct" in kernels) == (x.numel() == B * 96)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "convert",
    [
        torch.fx.symbolic_trace,
        torch.jit.script,
        lambda mlp: torch.export.export(mlp, (torch.randn(B, 96),)).module(),
    ],
    ids=["fx", "script", "export"],
)
def test_a_graph_holds_the_stock_layers(convert):
    mlp, x = MLP(*stock()).eval(), torch.randn(B, 96)
    graph = convert(mlp)
    with launched() as kernels:
        got = graph(x)
    assert kernels == []
    assert_close(got, mlp(x))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("FiBiNET++", kind) for kind in (nn.Linear, nn.ReLU, nn.Dropout)),
        *(("POSOMLP", kind) for kind in (nn.Linear, nn.Dropout, gatekern.nn.POSOGate)),
        *(("POSOMMoE", kind) for kind in (nn.Linear, nn.ReLU, nn.Dropout, gatekern.nn.POSOGate)),
    ],
)
def test_a_hook_takes_effect_and_gets_whole_gradients(name, kind):
    """It makes the gradient at a zero count, which a layer after a ReLU would have left out."""
    build, draw = STACKS[name]
    model = as_trained(build())
    parts = [m for m in model.modules() if type(m) is kind]
    assert parts
    for part in parts:
        part.register_forward_hook(lambda _, args, out: out + (args[0] - args[0].detach()).mean())
    assert_like_float64(model, draw)


def test_a_pruned_layer_is_called():
    mlp, x = MLP(*stock()).eval(), torch.randn(B, 96)
    prune.l1_unstructured(mlp[3], "weight", 0.5)
    mlp[3].weight_orig.data *= 2
    assert_close(mlp(x), nn.Sequential.forward(mlp, x))


def test_an_input_that_happens_to_be_zero_gets_its_gradient():
    def draw():
        return [(torch.randn(B, 96).relu() * (torch.arange(96) % 2)).requires_grad_()]

    assert "SkippingProduct" in assert_like_float64(as_trained(MLP(*stock())), draw)


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(B, 95), "cannot be multiplied"), (torch.ones(B, 96).half(), "dtype")],
)
def test_bad_input_fails_as_in_a_linear(x, message):
    with pytest.raises(RuntimeError, match=message):
        MLP(*stock())(x)


def test_what_has_nothing_to_gain_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(dense_layer, "run", None)
    monkeypatch.setattr(blas, "_HAS_BFLOAT16", True)
    monkeypatch.setattr(blas, "_HAS_MATRIX_UNITS", True)
    assert MLP(*stock()).to("meta")(torch.ones(B, 96, device="meta")).shape == (B, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert MLP(*stock())(torch.ones(B, 96)).dtype == torch.bfloat16


@pytest.mark.needs("x86")
@pytest.mark.parametrize("_threads", [1], indirect=True)
@pytest.mark.usefixtures("_threads")
def test_late_in_a_search_no_product_meets_a_subnormal(monkeypatch):
    """Intel processors take a hundred times as long over each. Every x86 one sets a flag."""
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()

    def met_one():
        libm.fegetenv(environment)
        flag, environment[7] = environment[7] & 2, environment[7] & ~2
        libm.fesetenv(environment)
        return bool(flag)

    def step():
        met_one()
        model(*batch).total.backward()
        return met_one()

    model = MultiFS(FIELDS, 16, 2, hidden_dims=HIDDEN)
    batch = ids(), torch.randint(2, (B,)), torch.rand(B).round()
    model.anneal(1.0)
    model.embedding.gates.data.uniform_(-0.9, -0.7)  # gates of 1e-39 to 1e-30
    model.embedding.gates.data[-5:] = 1
    assert not step()
    assert not torch.tensor(1e-30).mul(1e-10).eq(0), "the caller's own arithmetic is left alone"
    monkeypatch.setattr(routes, "is_large", lambda *_: False)
    assert step()
