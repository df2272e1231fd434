"""Memory stays flat as batch sizes come and go, and as threads are added. Each is a new process."""

import pytest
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
