"""`help()` is enough: each public name lists its arguments and results, and its example runs."""

import ast
import dataclasses
import doctest
import inspect
import re
from importlib import import_module
from typing import NoReturn

import pytest
import torch
from support import ROOT
from torch import nn

import gatekern

# Overrides of PyTorch's own methods, which PyTorch documents.
PLUMBING = {*dir(nn.Module), *dir(torch.optim.Optimizer), "reset_parameters"} - {"forward", "step"}


def public_names():
    for module in (gatekern, gatekern.nn, gatekern.models, gatekern.optim):
        for name in module.__all__:
            if callable(getattr(module, name)):
                yield pytest.param(module.__name__, name, id=name)
    # Read and not imported, as TorchRec may be missing.
    source = (ROOT / "gatekern/integrations/torchrec.py").read_text()
    for name in ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.M | re.S)[1]):
        marks = pytest.mark.integration
        yield pytest.param("gatekern.integrations.torchrec", name, id=name, marks=marks)


each_public_name = pytest.mark.parametrize(("module", "name"), list(public_names()))


def with_members(module, name):
    """A public function or class, then the public methods and properties that we gave it."""
    public = getattr(import_module(module), name)
    found = {name: public}
    for member in inspect.classify_class_attrs(public) if inspect.isclass(public) else ():
        ours = member.defining_class.__module__.startswith("gatekern.")
        value, hidden = getattr(public, member.name), member.name.startswith("_")
        if ours and not hidden and member.name not in PLUMBING and member.kind != "data":
            found[f"{name}.{member.name}"] = value
    return found


def section(text, title):
    """The indented lines under `title:`, or None if the docstring has no such section."""
    found = re.search(rf"^{title}:\n((?:    .*(?:\n|$)|\n)+)", text, re.M)
    return found and found[1]


def entries(text, title):
    return re.findall(r"^    \*{0,2}(\w+):", section(text, title) or "", re.M)


def faults(public):
    """What the docstring of a function, class or property lacks."""
    text = inspect.cleandoc(public.__doc__ or "")
    if not text:
        return ["has no docstring"]
    if isinstance(public, property):
        return []
    signature, found = inspect.signature(public), []
    parameters = [name for name in signature.parameters if name != "self"]
    if signature.return_annotation is NoReturn:
        return [] if section(text, "Raises") else ["has no Raises"]
    named = entries(text, "Args")
    if inspect.isclass(public) and (dataclasses.is_dataclass(public) or issubclass(public, tuple)):
        named = named or entries(text, "Attributes")
    if sorted(named) != sorted(parameters):
        found.append(f"documents the arguments {named}, and takes {parameters}")
    returns = not inspect.isclass(public) and signature.return_annotation not in (None, "None")
    if returns and not section(text, "Returns"):
        found.append("has no Returns")
    return found


def examples(public, name):
    names = {"torch": torch, "gatekern": gatekern}
    return doctest.DocTestParser().get_doctest(public.__doc__ or "", names, name, None, 0)


@each_public_name
def test_a_docstring_lists_its_arguments_and_results(module, name):
    found = {label: faults(public) for label, public in with_members(module, name).items()}
    assert [f"{label} {fault}" for label in found for fault in found[label]] == []


@each_public_name
def test_a_docstring_has_an_example_of_real_use(module, name):
    lines = examples(getattr(import_module(module), name), name).examples
    assert lines
    assert any(line.want and not line.exc_msg for line in lines) or not lines[-1].exc_msg


@each_public_name
def test_a_docstrings_example_runs(module, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # an example may save a file
    for label, public in with_members(module, name).items():
        assert not doctest.DocTestRunner().run(examples(public, label)).failed, label


@pytest.mark.parametrize("inner", ["", ".nn", ".models", ".optim"])
def test_a_package_has_a_docstring_whose_example_runs(inner):
    package = import_module(f"gatekern{inner}")
    assert package.__doc__
    assert not doctest.DocTestRunner().run(examples(package, package.__name__)).failed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Args:\n    x: one.\n        y: not an entry.\n    *rest: more.\n\nReturns:\n    x.", []),
        ("Args:\n    x: one.\n\nReturns:\n    rest: more.", ["documents"]),
        ("Args:\n    x: one.\n    rest: more.\n    old: gone.\n\nReturns:\n    x.", ["documents"]),
        ("Args:\n    x: one.\n    rest: more.", ["has"]),
    ],
)
def test_a_planted_fault_is_found(text, expected):
    def function(x, *rest) -> int: ...

    function.__doc__ = f"A summary.\n\n{text}"
    assert [fault.split()[0] for fault in faults(function)] == expected
