"""The code in the README, the docs and the docstrings runs."""

import doctest
import re

import pytest
import torch
from support import ROOT

import gatekern

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [
    getattr(module, name)
    for module in (gatekern, gatekern.nn, gatekern.models, gatekern.optim)
    for name in module.__all__
]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_a_pages_code_runs(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "public", list(filter(callable, PUBLIC)), ids=lambda public: public.__name__
)
def test_a_docstrings_example_runs(public):
    names = {"torch": torch, "gatekern": gatekern}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
