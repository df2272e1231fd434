"""PyTorch's private names stand in one file, and losing any of them costs only speed."""

import re

import pytest
from support import ROOT, output_of, python

SOURCE = ROOT / "gatekern/runtime/private.py"

WITHOUT_EACH = """
import importlib, re, sys, warnings, operator
from unittest.mock import patch
import torch

def forget():
    for name in [name for name in sys.modules if re.match(r"gatekern(?!\\._c(pu|uda))", name)]:
        del sys.modules[name]

x, lookup = torch.randn(70, 5, 16, requires_grad=True), operator.attrgetter
weight, dense = torch.randn(16, 16), torch.randn(64, 160)
expected = None
for path in [None, *sys.argv[1:]]:
    def attrgetter(*names):
        return lookup("missing") if names == (path,) else lookup(*names)
    forget()
    with patch("operator.attrgetter", attrgetter), patch("torch.library.Library"), \\
         patch("torch.library.register_fake"), patch("torch.library.register_autograd"), \\
         patch.object(torch.ops, "gatekern", create=True), \\
         warnings.catch_warnings(record=True, action="always") as caught:
        gatekern = importlib.import_module("gatekern")
        private = gatekern.runtime.private
        private.tensor_guard(x)(x), private.stream_reader(), private.onednn_linear()
        assert private.allocator(x.device)((2, 3), (3, 1), x.dtype).shape == (2, 3)
        out = gatekern.bilinear_linear(x, weight, dense, kind="all")
        got = out, *torch.autograd.grad(out.sum(), x)
    torch.testing.assert_close(got, expected := expected or got, rtol=1e-4, atol=1e-3)
    said = [str(w.message) for w in caught if "gatekern" in str(w.message)]
    assert len(said) == bool(path) and all(path in text for text in said), (path, said)
print("ok")
"""


def test_no_other_file_has_one():
    pattern = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_[a-zA-Z]")
    files = [*(ROOT / "gatekern").rglob("*.py"), *(ROOT / "kernels").glob("*.py")]
    assert {path.name for path in files if pattern.search(path.read_text())} == {"private.py"}


@pytest.mark.slow
def test_a_missing_name_warns_once_and_changes_no_result():
    import torch

    paths = re.findall(r'_find\(\s*"([\w.]+)"', SOURCE.read_text())
    paths = [p for p in paths if "_cuda" not in p or torch.backends.cuda.is_built()]
    assert len(paths) > 10
    paths.append("_C._dynamo.guards._empty_strided_cpu")
    assert output_of(python("-c", WITHOUT_EACH, *paths)) == "ok\n"
