"""Imports run one way, as docs/architecture.md says. Those inside functions count too."""

import ast
import re
from importlib.util import resolve_name

import pytest
from support import ROOT

# From the top down. A part imports from later lines alone, and so not from one beside it.
ORDER = [
    ["__main__"],
    ["_diagnostics", "__init__"],
    ["integrations"],
    ["models"],
    ["state"],
    ["tables"],
    ["nn", "optim", "_shift"],
    ["ops"],
    ["dispatch"],
    ["backends"],
    ["kernels", "reference"],
    ["records"],
    ["_fx"],
    ["_modes"],
    ["_private", "_version"],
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
        for top, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if top == "gatekern":
                yield part if part in LEVELS else "__init__"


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
        "/".join(names): upward(
            path.read_text(), ".".join(names[:-1]), names[1].removesuffix(".py")
        )
        for path, names in files.items()
    }
    assert "gatekern/kernels/sums.py" in found
    assert {name: parts for name, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from ..backends.sums import ceil_div", {"backends"}),
        ("def late():\n    from .. import ops, records", {"ops"}),
        ("import gatekern.reference.common", {"reference"}),
        ("import gatekern\nfrom gatekern import use_backend", {"__init__"}),
        ("from .common import block\nimport torch", set()),
    ],
)
def test_a_planted_import_is_found(source, expected):
    assert upward(source, "gatekern.kernels", "kernels") == expected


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
