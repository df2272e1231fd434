"""The code in the README and the docs runs, and the index is complete."""

import ast
import re

import pytest
import torch
from model_cases import FIELDS, columns, scrambled
from support import ROOT, assert_same_function

from gatekern.models import load

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the pages' code writes files


def run(page):
    """The names that the page's code defines."""
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), names)
    return names


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_a_pages_code_runs(page):
    run(page)


def test_the_tutorial_learns_serves_and_keeps_yesterdays_users():
    guide = run(ROOT / "docs/tutorial.md")
    monday, tuesday = load("monday.safetensors"), load("tuesday.safetensors")
    auc, validation = guide["auc"], guide["validation"]
    true_odds = guide["odds"][-len(validation) :]  # from which the page drew these clicks
    best = guide["roc_auc_score"](validation.click, true_odds)
    assert auc(tuesday, validation) > best - 0.02 > auc(monday, validation)
    with torch.no_grad():
        expected = monday(monday.encode(guide["request"])).sigmoid()
    torch.testing.assert_close(guide["probabilities"], expected)
    assert expected[1] > 0.6 > 0.3 > expected[0]  # the user likes sport, and not news
    users = [next(f.values for f in m.fields if f.name == "user_id") for m in (monday, tuesday)]
    assert list(map(len, users)) == [200, 250]


def test_the_pepnet_recipe_is_the_papers_formula_and_learns():
    guide = run(ROOT / "docs/models.md")
    model = scrambled(guide["PEPNet"](FIELDS, FIELDS[:1], 3, 2, 4, [16, 8]).double())
    batch, domain = columns(256), torch.randint(3, (256,))

    def gate(network, code, context):
        hidden = network.hidden(torch.cat([code, context.detach()], 1)).relu()
        return 2 * network.output(hidden).sigmoid()

    x, code, logits = model.embedding(batch).flatten(1), model.ids(batch).flatten(1), []
    x = gate(model.epnet, model.domains.weight[domain], x) * x
    for ppnet, head in zip(model.ppnets, model.heads, strict=True):
        h = x
        for layer, network in zip(ppnet.layers, ppnet.gates, strict=True):
            h = gate(network, code, x) * layer(h).relu()
        logits.append(head(h))
    assert_same_function(model, model(batch, domain), torch.cat(logits, 1))

    # The first task turns round in one domain, which only EPNet can see.
    labels = torch.stack([(batch["user"] < 2) ^ (domain == 1), batch["price"] > 0], 1)
    model = guide["PEPNet"](FIELDS, FIELDS[:1], 3, 2, 4, [16, 8])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(120):
        optimizer.zero_grad()
        logits = model(batch, domain)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float()).backward()
        optimizer.step()
    assert ((logits > 0) == labels).float().mean(0).min() > 0.97


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_a_pages_anchors_are_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [
        (to, at) for to, at in links if at not in anchors(page.parent / (to or page.name))
    ] == []


@pytest.mark.parametrize("inner", ["", ".nn", ".models", ".optim", ".integrations.torchrec"])
def test_the_index_lists_every_public_name(inner):
    # Read and not imported, as TorchRec may be missing.
    path = ROOT / f"gatekern{inner}".replace(".", "/")
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    public = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.M | re.S)[1])
    index = (ROOT / "docs/api.md").read_text()
    section = index.partition(f"## `gatekern{inner}`\n")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| \[`(\w+)`\]\(", section, re.M)) == sorted(public)
