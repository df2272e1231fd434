"""A green run says what it left out, and hides no skip."""

import pytest
from suite import python_path
from support import python

PLANTED = """
import pytest

@pytest.mark.needs("nvcc")
def test_compiles():
    assert False

@pytest.mark.parametrize("device", ["cpu:portable", "cpu:avx512"], indirect=True)
def test_builds(device):
    pass

def test_skips():
    pytest.skip("quietly")
"""
LACKING = """
import sys, pytest
from gatekern.runtime import selection
load = selection.load
selection.load = lambda name: "planted" if name == "cpu:avx512" else load(name)
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_what_is_missing_is_named_and_a_skip_fails(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED)
    (tmp_path / "test_whole.py").write_text("import pytest; pytest.importorskip('no_such_thing')")
    options = "-q", "-p", "conftest", "--continue-on-collection-errors"
    run = python("-c", LACKING, *options, cwd=tmp_path, PYTHONPATH=python_path(), PATH="")
    assert run.returncode == 1
    assert "1 failed, 1 passed, 2 deselected, 1 error" in run.stdout
    assert run.stdout.count("not reached: cpu:avx512: planted\n") == 1
    assert run.stdout.count("there is no nvcc\n") == 1
