"""The older versions of Triton, which `./run extras` installs, and Triton's interpreter."""

import re
import sys
from pathlib import Path

import pytest
from suite import python_path
from support import ROOT, output_of, python


@pytest.mark.integration
@pytest.mark.needs("no GPU")
@pytest.mark.parametrize("version", ["3.6", "3.7"])
def test_the_marked_tests_pass(version):
    def older(*arguments):
        folder = Path(sys.prefix, f"triton-{version}")
        return output_of(python(*arguments, cwd=ROOT, PYTHONPATH=str(folder)))

    assert older("-c", "import triton; print(triton.__version__)").startswith(f"{version}.")
    files = [
        p for p in ROOT.glob("tests/*/test_*.py") if re.search(r"mark\.every_triton", p.read_text())
    ]
    options = "-q", "--slow", "-m", "every_triton", "-p", "no:cacheprovider"
    printed = older("-m", "pytest", *options, *sorted(files))
    assert int(re.search(r"(\d+) passed", printed)[1]) > 40


@pytest.mark.slow
def test_the_interpreter_runs_every_op_on_cpu_tensors():
    script = """
import gatekern, support, tables
with gatekern.use_backend("triton"):
    for build in tables.TYPICAL.values():
        support.assert_accurate(build().learning())
"""
    output_of(python("-c", script, PYTHONPATH=python_path(), TRITON_INTERPRET="1"))
