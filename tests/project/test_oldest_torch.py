"""This checkout on torch 2.11 and its Triton, which `./run extras` puts beside the newest."""

import re

import pytest
from suite import file_of, python_path
from support import ROOT, output_of, python

pytestmark = pytest.mark.integration


def oldest(*arguments, **environment):
    path = python_path(ROOT / ".venv/torch-2.11", ROOT / ".venv/triton-3.6")
    return output_of(python(*arguments, cwd=ROOT, PYTHONPATH=path, **environment))


def test_selfcheck():
    script = "import torch, triton; print(torch.__version__, triton.__version__)"
    assert re.match(r"2\.11\.\S+ 3\.6\.", oldest("-c", script))
    assert oldest("-m", "gatekern", "selfcheck", TRITON_INTERPRET=None).endswith("all passed\n")


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ("matrix by_hand numerics autograd bad_input", "--one-in 10"),
        ("layers models multifs optimizers docs", "--one-in 2"),
        ("tracing stack", "--one-in 10 --slow"),
    ],
    ids=["ops", "layers, models and stored files", "tracing"],
)
def test_a_sample_of_the_suite(files, options):
    files = [file_of(name) for name in files.split()]
    plugins = "-p", "one_in", "-p", "no:cacheprovider"
    # The kernels are the same under every torch, and Triton 3.6 has tests of its own. Inductor
    # is slow, and compiles only ops here.
    selected = "not triton and not cpu:avx and not inductor"
    printed = oldest("-m", "pytest", "-q", *plugins, "-k", selected, *options.split(), *files)
    assert int(re.search(r"(\d+) passed", printed)[1]) > 10
