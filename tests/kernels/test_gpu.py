"""What only a GPU can show. ./run-gpu runs these."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from on_gpu import DEVICE, backend, never_rehearsed, or_rehearsed  # noqa: F401
from suite import python_path
from support import GPU, assert_accurate, assert_identical, python
from tables import ALL, LARGE, ONE_PER_OP, SMALL, TYPES, pairs
from torch.utils.checkpoint import checkpoint

import gatekern
from gatekern._diagnostics import accuracy
from gatekern._diagnostics.accuracy import TOLERANCE, Case, evaluate, random_gradients
from gatekern.ops.bilinear_linear import fused_pairs, gpu
from gatekern.optim import RowwiseAdagrad, TableAdam
from gatekern.runtime import plans
from gatekern.runtime.selection import forced_backend

pytestmark = or_rehearsed
quick = pytest.mark.quick
TYPICAL = [*ONE_PER_OP, "gate_multiply-group-keys", "masked_embedding-sparse"]
typical = pytest.mark.parametrize("name", TYPICAL)
both_rules = pytest.mark.parametrize("rule", [TableAdam, RowwiseAdagrad])
# With the optimizers, these launch every kernel.
OTHER_KERNELS = [
    "bilinear_interaction-all",
    "bilinear_interaction-65",
    "bilinear_dot-interaction",
    "gate_multiply-groups",
    "gate_multiply-keys",
]


@quick
@pytest.mark.parametrize("types", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", dict.fromkeys(TYPICAL + OTHER_KERNELS))
def test_each_op(name, types):
    assert_accurate(ALL[name](types=TYPES[types]).to(DEVICE).learning())


@quick
@pytest.mark.parametrize("types", ["float32", "bfloat16"])
def test_each_tile_of_bilinear_linear(types, monkeypatch):
    monkeypatch.setattr(gpu, "TILE_BYTES", 1)
    monkeypatch.setattr(fused_pairs, "WIDEST", 0)
    plans.clear()
    assert_accurate(pairs(19, 4, 16, 3)(types=TYPES[types]).to(DEVICE).learning())


@quick
@pytest.mark.parametrize(("width", "types"), [(16, "bfloat16"), (10, "float16")])
def test_each_set_of_blocks_of_the_fused_pairs(width, types):
    """On a GPU this is FiBiNET's real size, where a race between warps has time to show."""
    sizes = (1024, 39) if DEVICE == "cuda" else (9, 3)
    case = pairs(*sizes, width, 400)(types=TYPES[types]).to(DEVICE).learning()
    outcome, grads = accuracy.evaluate(case)
    assert_identical(outcome, accuracy.evaluate(case)[0])
    assert_accurate(case, outcome, grads)


@quick
@both_rules
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_optimizer(rule, dtype):
    errors = accuracy.measure_optimizer(rule, dtype, DEVICE, 150, 16)
    assert errors
    assert [error for error in errors if not error.ok] == []
    start, grads, found = torch.randn(7, 9).to(dtype), torch.randn(3, 7, 9).to(dtype), []
    for device, lr in ((DEVICE, torch.tensor(0.1, device=DEVICE)), ("cpu", 0.1)):
        dense = start.to(device, torch.float64 if found else dtype, copy=True).requires_grad_()
        optimizer = rule([dense], lr, weight_decay=0.1)
        for grad in grads:
            dense.grad = grad.to(dense)
            with gatekern.use_backend("reference") if found else nullcontext():
                optimizer.step()
        found.append(dense.detach().cpu().double())
    assert torch.dist(*found) <= TOLERANCE[dtype] * found[1].norm()


@quick
@typical
def test_backward_and_a_checkpoints_second_forward_on_autograds_thread(backend, name):  # noqa: F811
    def op(**arguments):
        threads.add(threading.get_ident())
        return case.op(**arguments)

    case, threads = SMALL[name]().to(DEVICE).learning(), set()
    outcome, grads = evaluate(replace(case, op=partial(checkpoint, op, use_reentrant=False)))
    assert_accurate(case, outcome, grads)
    assert forced_backend() == backend
    assert len(threads) == (2 if GPU and backend is None else 1)


def prepared(name):
    """A case on the GPU with its kernels compiled, and a step that uses only the GPU."""
    case = SMALL[name]().to(DEVICE).learning()
    _, grads = evaluate(case)
    return case, grads, lambda: evaluate(case, lambda _: grads)[0]


def overwrite(case, other):
    for key, t in case.tensors.items():
        t.detach().copy_(other.tensors[key])


@quick
@typical
def test_a_side_stream(name):
    case, grads, step = prepared(name)
    other, stream = SMALL[name](seed=1).to(DEVICE), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the old inputs
        overwrite(case, other)
        outcome = step()
    stream.synchronize()
    assert_accurate(case, outcome, grads)


@quick
@typical
def test_cuda_graph_replay(name):
    case, grads, step = prepared(name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outcome = step()
    for seed in (1, 2):
        overwrite(case, SMALL[name](seed=seed))
        graph.replay()
        assert_accurate(case, outcome, grads)


@quick
@typical
def test_nothing_waits_for_the_device(name):
    case, grads, step = prepared(name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcome = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_accurate(case, outcome, grads)


@quick
@both_rules
def test_no_optimizer_step_waits_for_the_device(rule):
    model = torch.nn.Sequential(torch.nn.Embedding(99, 10, sparse=True), torch.nn.Linear(10, 1))
    model.to(DEVICE)(torch.randint(99, (300,), device=DEVICE)).sum().backward()
    optimizer = rule(model.parameters(), max_grad_norm=1.0)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@never_rehearsed
@pytest.mark.parametrize("name", [name for name in LARGE if "sparse" not in name])
@pytest.mark.parametrize("deterministic", [False, True])
def test_results_repeat_bit_for_bit(name, deterministic):
    case = LARGE[name]().to("cuda").learning()
    grads = random_gradients(case())
    torch.use_deterministic_algorithms(deterministic)
    try:
        first, *others = [evaluate(case, lambda _: grads)[0] for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(False)
    for other in others:
        assert_identical(other, first)


@pytest.mark.needs("two GPUs")
@typical
def test_the_tensors_device_is_used_and_the_current_one_is_kept(name):
    assert_accurate(SMALL[name]().to("cuda:1").learning())
    assert torch.cuda.current_device() == 0


def past_2_31(*sample_shape):
    """A bfloat16 tensor whose last samples lie wholly past element 2^31."""
    batch = 2**31 // torch.Size(sample_shape).numel() + 64
    return torch.randn(batch, *sample_shape, dtype=torch.bfloat16, device="cuda")


@pytest.fixture
def _freed():
    yield
    torch.cuda.empty_cache()


@pytest.mark.needs("large GPU")
@pytest.mark.usefixtures("_freed")
@pytest.mark.parametrize(
    "name",
    [
        "squeeze_excite-criteo",
        "bilinear_interaction-spare-matrix",
        "gated_mixture-tasks",
        "gate_multiply-wide",
        "gate_multiply-fields-d16",
        "gate_multiply-groups",
        "squeeze_excite_plus-d10",
        "bilinear_dot-plain",
    ],
)
def test_more_than_2_31_elements(name):
    """The small case is the end of a huge batch, whose other samples get no gradient."""
    small = SMALL[name](types=(torch.bfloat16, torch.bfloat16)).to("cuda").learning()
    key, first = next(iter(small.tensors.items()))
    n, huge = min(len(first), 64), {key: past_2_31(*first.shape[1:])}
    for other in {"z", "group", "task_logits"} & small.tensors.keys() - set(small.summed):
        t = small.tensors[other]
        huge[other] = t.new_zeros(len(huge[key]), *t.shape[1:])
    small = Case(
        small.op,
        {k: t[:n] if k in huge else t for k, t in small.tensors.items()},
        small.options,
        small.summed,
    ).learning()
    for k, t in huge.items():
        t[-n:] = small.tensors[k].detach()
    (grad,) = grads = random_gradients(small())
    huge_grad = grad.new_zeros(len(huge[key]), *grad.shape[1:])
    huge_grad[-n:] = grad
    whole = Case(small.op, small.tensors | huge, small.options, small.summed).learning()
    outcome, _ = evaluate(whole, lambda _: [huge_grad])
    assert_accurate(
        small, {k: t if k in small.summed else t[-n:] for k, t in outcome.items()}, grads
    )


@pytest.mark.needs("large GPU")
@pytest.mark.usefixtures("_freed")
def test_a_table_of_more_than_2_31_elements():
    small = (
        SMALL["masked_embedding-both"](types=(torch.bfloat16, torch.float32)).to("cuda").learning()
    )
    weight, n = past_2_31(16), len(small.tensors["weight"])
    gates = torch.zeros(len(weight), 4, device="cuda")
    weight[-n:], gates[-n:] = small.tensors["weight"].detach(), small.tensors["gates"].detach()
    huge = {"weight": weight, "gates": gates, "ids": small.tensors["ids"] + len(weight) - n}
    outcome, grads = evaluate(
        Case(small.op, small.tensors | huge, small.options, small.summed).learning()
    )
    assert not outcome["weight"][:-n].any()
    assert_accurate(small, {k: t[-n:] if k in huge else t for k, t in outcome.items()}, grads)


BAD_INDICES = {
    "fed('masked_embedding-both', 'ids', 50)": "id out of range",
    "fed('masked_embedding-both', 'ids', -1)": "id out of range",
    "fed('masked_embedding-both', 'scenario', 3)": "scenario out of range",
    "fed('gate_multiply-groups', 'group', 2**32)": "group out of range",
    "stepped(5)": "index is out of range",
}
FEEDING = """
import tables, torch, gatekern
from gatekern._diagnostics.accuracy import sparse
from on_gpu import DEVICE
if DEVICE == "cpu":
    import gpu_run.rehearsal
    gatekern.runtime.checks.readable = lambda _: None

def fed(name, argument, value):
    case = tables.SMALL[name]().to(DEVICE)
    case.tensors[argument].view(-1)[3] = value
    case()

def stepped(row):
    table = torch.ones(5, 16, device=DEVICE)
    table.grad = sparse(torch.tensor([row]), torch.ones(1, 16), table)
    gatekern.optim.TableAdam([table]).step()
"""


@quick
@pytest.mark.parametrize("call", BAD_INDICES)
def test_a_bad_index_is_a_device_assertion(backend, call):  # noqa: F811
    script = f"{FEEDING}\n{call}\ntorch.cuda.synchronize()"
    process = python("-c", script, PYTHONPATH=python_path(), timeout=120, GATEKERN_BACKEND=backend)
    assert process.returncode != 0
    assert ("device-side assert" if GPU else "assert") in process.stderr
    assert BAD_INDICES[call] in process.stdout + process.stderr
