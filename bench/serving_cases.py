"""The trained models and the requests that bench/serving.py times."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import clicks
import torch
import torch.nn.functional as F
from serving_tables import MAIN
from torch import Tensor

from gatekern.models import POSO, Categorical, FiBiNET, FiBiNETPlus, MultiFS

WIDTH, HIDDEN, TOWER = 16, (400, 400, 400), (1024, 512, 256)
BATCH, LEARNING_RATE = 4096, 1e-3
KEPT = 0.5  # the share of its ids that the compact model keeps
Batch = dict[str, Tensor]


class Log(NamedTuple):
    """Impressions, and which of their fields describe the item."""

    source: str
    fields: list[Any]
    ids: Batch
    labels: Tensor
    scenario: Tensor
    items: list[str]  # the first of these is the item's own id
    code: str  # the request field that drives POSO's gates

    @property
    def request(self) -> list[str]:
        return [field.name for field in self.fields if field.name not in self.items]


@cache
def whole_log() -> Log:
    """KuaiRand's 35 fields or, without KUAIRAND_DIR, generated ones of the same sizes."""
    if folder := os.environ.get("KUAIRAND_DIR"):
        import kuairand  # only this needs pandas

        data = kuairand.load(Path(folder))
        rows, items = data.train, kuairand.ITEM_FIELDS
        scenario = rows.scenario.clamp(max=clicks.SCENARIOS - 1)
        code = "user_active_degree"
        return Log("KuaiRand", data.fields, rows.inputs, rows.click, scenario, items, code)
    made = clicks.generated()
    fields = [
        Categorical(f"f{i}", size, values=[f"v{k}" for k in range(size)], unknown="row")
        for i, size in enumerate(made.sizes)
    ]
    names = [field.name for field in fields]
    ids = dict(zip(names, made.ids.t().contiguous(), strict=True))
    return Log(made.source, fields, ids, made.labels, made.scenario, names[-7:], names[3])


def fewer_fields(count: int, items: int) -> Log:
    """`items` of the items' fields and the rest from the request's. Both ids and the code stay."""
    log = whole_log()
    sizes = {field.name: field.num_values for field in log.fields}
    request = dict.fromkeys([max(log.request, key=sizes.__getitem__), log.code, *log.request])
    kept = {*log.items[:items], *list(request)[: count - items]}
    return log._replace(fields=[f for f in log.fields if f.name in kept], items=log.items[:items])


def half_on_the_items_side() -> Log:
    """The last ten of the request's fields vary from item to item too."""
    log = whole_log()
    return log._replace(items=log.items + log.request[-10:])


def never_repeating() -> Log:
    """Each of the items' fields is another copy of the item's id."""
    log = whole_log()
    own = next(field for field in log.fields if field.name == log.items[0])
    fields = [replace(own, name=f.name) if f.name in log.items else f for f in log.fields]
    return log._replace(fields=fields, ids=log.ids | dict.fromkeys(log.items, log.ids[own.name]))


LOGS: dict[str, Callable[[], Log]] = {
    MAIN: whole_log,
    "10 fields": lambda: fewer_fields(10, 3),
    "5 fields": lambda: fewer_fields(5, 2),
    "17 item fields": half_on_the_items_side,
    "no repeats": never_repeating,
}
MODELS: dict[str, Callable[[Log], Any]] = {
    "FiBiNET": lambda log: FiBiNET(log.fields, WIDTH, HIDDEN),
    "FiBiNET++": lambda log: FiBiNETPlus(log.fields, WIDTH, HIDDEN),
    "POSO-MLP": lambda log: POSO(log.fields, WIDTH, [log.code], TOWER),
    "POSO-MMoE": lambda log: POSO(log.fields, WIDTH, [log.code], (256, 128), num_tasks=3),
    "compact MultiFS": lambda log: MultiFS(log.fields, WIDTH, clicks.SCENARIOS, "dnn", TOWER),
}


def trained(name: str, log: Log, steps: int) -> Any:
    """A model in eval mode. It must be trained, because that decides which of its units fire."""
    torch.manual_seed(0)
    model = MODELS[name](log)
    searches = isinstance(model, MultiFS)
    groups = model.parameter_groups(LEARNING_RATE) if searches else model.parameters()
    optimizer = torch.optim.Adam(groups, LEARNING_RATE, fused=True)
    for step in range(steps):
        rows = torch.randint(len(log.labels), (BATCH,))
        inputs, labels = {f.name: log.ids[f.name][rows] for f in log.fields}, log.labels[rows]
        if searches:
            model.anneal(step / steps)
            loss = model(inputs, log.scenario[rows], labels).total
        else:
            logits = model(inputs).view(BATCH, -1)  # every task learns the click
            loss = F.binary_cross_entropy_with_logits(logits, labels[:, None].expand_as(logits))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if searches:
        model.select(keep=KEPT)
        return model.compact()
    return model.eval().requires_grad_(False)


def requests(log: Log, items: int, count: int) -> list[tuple[Batch, Tensor]]:
    """Each is one impression's user and context with `items` different items, and its scenario."""
    distinct, places = log.ids[log.items[0]].unique(return_inverse=True)
    # One impression of each item.
    catalogue = torch.empty_like(distinct).scatter_(0, places, torch.arange(len(places)))
    made = []
    for row in torch.randint(len(places), (count, 1)):
        rows = catalogue[torch.randperm(len(catalogue))[:items]]
        batch = {f.name: log.ids[f.name][rows if f.name in log.items else row] for f in log.fields}
        made.append((batch, log.scenario[row]))
    return made


def spelled(log: Log, batch: Batch) -> dict[str, Any]:
    """A request as it reaches a server: a string for each request field, and lists of strings."""
    raw: dict[str, Any] = {}
    for field in log.fields:
        ids = batch[field.name].tolist()
        strings = [str(field.values[i]) if i < field.num_values else "unseen" for i in ids]
        raw[field.name] = strings if field.name in log.items else strings[0]
    return raw
