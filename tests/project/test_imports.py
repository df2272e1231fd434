"""Imports run one way, as docs/architecture.md says. Those inside functions count too."""

import ast
import re
from importlib.util import resolve_name

import pytest
from support import ROOT, output_of, python

# From the top down. A part imports from later lines alone, and so not from one beside it. A module
# belongs to the longest of these names that its own starts with.
ORDER = [
    ["__main__"],
    ["_diagnostics", "__init__"],
    ["integrations"],
    ["distributed.sharding", "distributed.masked_collection"],
    ["distributed.sharded_table"],
    ["models"],
    ["serving"],
    ["models.embedding"],
    ["models.field_model"],
    ["io"],
    ["fields"],
    ["nn", "optim"],
    ["distributed", "kernels"],
    ["ops"],
    ["runtime"],
    ["_version"],
]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}


def imported_parts(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (part_of(name) for name in names if name.partition(".")[0] == "gatekern")


def part_of(module):
    parts = [part for part in LEVELS if f"{module}.".startswith(f"gatekern.{part}.")]
    return max(parts, key=len, default="__init__")


def upward(source, package, part):
    return {
        other
        for other in imported_parts(source, package)
        if other != part and LEVELS[other] <= LEVELS[part]
    }


def test_imports_run_one_way():
    files = {path: path.relative_to(ROOT).parts for path in (ROOT / "gatekern").rglob("*.py")}
    files |= {path: ("gatekern", "kernels", path.name) for path in ROOT.glob("kernels/*.py")}
    found = {
        "/".join(names): upward(path.read_text(), ".".join(names[:-1]), part_of(".".join(names)))
        for path, names in files.items()
    }
    assert "gatekern/kernels/sums.py" in found
    assert {name: parts for name, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from ..nn.mlp import MLP", {"nn"}),
        ("def late():\n    from .. import optim, runtime", {"optim"}),
        ("import gatekern.distributed.tensors", {"distributed"}),
        ("import gatekern\nfrom gatekern import use_backend", {"__init__"}),
        ("from .common import block\nimport torch", set()),
    ],
)
def test_a_planted_import_is_found(source, expected):
    assert upward(source, "gatekern.kernels", "kernels") == expected


@pytest.mark.parametrize(
    ("spelling", "home"),
    [
        (r"is_(dynamo_)?compiling\b|is_current_stream_capturing", "runtime/tracing.py"),
        (r"statically_known_true", "runtime/tracing.py"),
        (r'"DTensor"|isinstance\(\w+, DTensor|full_tensor', "distributed/tensors.py"),
        (r"accumulate=True|scatter_add", "ops/common.py"),
        (r"deepcopy\(", "io/config.py"),
    ],
)
def test_a_question_is_answered_in_one_file(spelling, home):
    """docs/architecture.md names the function to call in place of each of these."""
    package = ROOT / "gatekern"
    found = [path for path in package.rglob("*.py") if re.search(spelling, path.read_text())]
    assert found == [package / home]


def test_no_test_file_is_imported():
    """What two of them share goes in tests/helpers. Scripts in strings count too."""
    statement = re.compile(r"\b(?:from|import) (?:[\w.]+, )*(?:\w*\.)*(test_\w+)")
    found = {
        str(path.relative_to(ROOT)): statement.findall(path.read_text())
        for path in (ROOT / "tests").rglob("*.py")
    }
    assert "tests/helpers/support.py" in found
    assert {name: modules for name, modules in found.items() if modules} == {}


def test_no_two_cpu_headers_declare_one_class():
    """The linker would keep one destructor for both."""
    headers = "\n".join(path.read_text() for path in (ROOT / "csrc/cpu").glob("*.h"))
    names = re.findall(r"^(?:struct|class) (\w+)(?: :[^{]*)? \{", headers, re.M)
    assert "Fields" in names
    assert sorted(names) == sorted(set(names))


def test_shard_is_imported_without_torchrec():
    script = """
import sys
from gatekern.integrations.torchrec import shard, unshard
print("torchrec" in sys.modules)
"""
    assert output_of(python("-c", script)).split() == ["False"]
