"""Memory stays flat as batch sizes come and go, and as threads are added. Each is a new process."""

import pytest
from suite import python_path
from support import output_of, python

pytestmark = pytest.mark.slow

PRELUDE = """
import ctypes, re, torch, gatekern
from gatekern.ops import blas
blas._PREFERS_ONEDNN = blas.HAS_ONEDNN  # as on AMD's processors

def mebibytes(field):
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]
"""


STEPS = {
    "bilinear_linear": """
def step(batch):
    inputs = leaves((batch, 12, 16), (66, 16, 16), (64, 66 * 16))
    gatekern.bilinear_linear(*inputs).sum().backward()
""",
    "ranker": """
ranker = gatekern.models.FiBiNET(12, 16, [64]).ranker(range(8))
def step(batch):
    ranker([torch.randn(1 if i < 8 else batch, 16) for i in range(12)])
for batch in range(64, 2433, 64):  # it pads to these, or to fewer
    step(batch)
""",
}


@pytest.mark.parametrize("name", STEPS)
def test_new_batch_sizes_leave_nothing_behind(name):
    script = """
step(4096 - 64)
before = mebibytes("VmRSS")
for batch in range(70, 2370, 23):
    step(batch)
print(mebibytes("VmRSS") - before)
"""
    assert float(output_of(python("-c", PRELUDE + STEPS[name] + script))) < 15


@pytest.mark.parametrize(
    ("kind", "shape"), [("interaction", (741, 64, 64)), ("each", (38, 64, 64))]
)
def test_more_threads_take_little_more(kind, shape):
    script = f"""
x, weight = leaves((256, 39, 64), {shape})
out = gatekern.bilinear_interaction(x, weight, kind={kind!r})
grad = torch.ones_like(out)
for threads in (1, 64):
    torch.set_num_threads(threads)
    before = mebibytes("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")  # resets the high-water mark
    torch.autograd.grad(out, [x, weight], grad, retain_graph=True)
    print(mebibytes("VmHWM") - before)
"""
    process = python("-c", PRELUDE + script, OMP_WAIT_POLICY="passive")
    one, many = map(float, output_of(process).split())
    assert many < one + 50


ROUTES = {
    "zeros": """
x, weight = torch.randn(4096, 1200).sub(1).relu().requires_grad_(), *leaves((512, 1200))
run, kernel = lambda: gatekern.dense_layer(x, weight), "SkippingSum"
""",
    "repeats": """
x = torch.randn(900, 1200)[torch.randint(900, (4096,))].requires_grad_()
(weight,) = leaves((512, 1200))
routes = gatekern.ops.dense_layer.routes
routes._route_factors = lambda _: routes.RouteFactors(blas=1, repeats=0)
x.data[:128] = x.data[0].clone()
run, kernel = lambda: gatekern.dense_layer(x, weight), "RepeatsSum"
""",
    "distinct pairs": """
from gatekern.ops.distinct_pairs import number_ids, pairs_by_ids
ids = torch.stack([torch.randint(n, (4096,)) for n in [3000] + [2, 5, 9, 20] * 5], 1)
x, weight, dense, scale = leaves((4096, 21, 16), (210, 16, 16), (200, 210 * 16), (4096, 21))
numbering, kernel = number_ids(ids, 16, 200), "DistinctPairsBackward"
run = lambda: pairs_by_ids(x, weight, dense, None, scale, numbering, "interaction")
""",
}


@pytest.mark.parametrize("name", ROUTES)
def test_a_routes_scratch_does_not_follow_the_threads(name):
    script = """
from routes import launched
for threads in (1, 64):
    torch.set_num_threads(threads)
    for _ in range(2):  # the first starts the threads
        before = mebibytes("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")
        with launched() as kernels:
            torch.autograd.grad(run().sum(), [x, weight])
    assert kernel in kernels, kernels
    print(mebibytes("VmHWM") - before)
"""
    # Each thread's own heap would keep what that thread has freed.
    environment = {"OMP_WAIT_POLICY": "passive", "MALLOC_ARENA_MAX": "1"}
    process = python("-c", PRELUDE + ROUTES[name] + script, PYTHONPATH=python_path(), **environment)
    one, many = map(float, output_of(process).split())
    assert many < one + 32
