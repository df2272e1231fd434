"""MultiFS's life cycle on KuaiRand, up to the retraining, and a plot of what it kept."""

import warnings
from pathlib import Path

import torch
import training
from kuairand import FIELDS, TABS, Data
from matplotlib.figure import Figure

from gatekern.models import MultiFS, Selection

KEEP = 0.5
SNAPSHOT_AT = 0.05  # of the search


def search(
    model: MultiFS, data: Data, batch_size: int, lr: float, kind: str = "adam", sign: bool = False
) -> None:
    """A budget needs only a ranking: one epoch is enough for it. Signs need annealed gates."""
    epochs = 2 if sign else 1
    parallel, optimizer = training.prepared(model, lr, kind)
    step, steps = 0, epochs * -(-len(data.train) // batch_size)
    for number in range(1, epochs + 1):
        for _ in training.epoch(parallel, optimizer, data.train, batch_size, f"search {number}"):
            if step == int(SNAPSHOT_AT * steps):
                model.snapshot()
            step += 1
            if sign:
                model.anneal(step / steps)


def _unknown_ids(data: Data) -> dict[str, int]:
    return {field.name: field.num_values for field in data.fields}


def keep_best(model: MultiFS, data: Data, keep: float | None) -> Selection:
    """Selects after a search, and rewinds."""
    selection = model.select(protect=_unknown_ids(data), keep=keep)
    model.rewind()
    return selection


def keep_by_penalty(
    model: MultiFS, data: Data, sparsity: float, batch_size: int, lr: float, kind: str = "adam"
) -> Selection:
    """The paper's way, in which the gates' signs decide. A sparsity of 0 keeps every id."""
    if sparsity == 0:
        return keep_most_frequent(model, data, 1.0)
    factor, model.shared_l1 = sparsity / model.shared_l1, sparsity
    model.own_l1, model.orthogonality = factor * model.own_l1, factor * model.orthogonality
    search(model, data, batch_size, lr, kind, sign=True)
    return keep_best(model, data, None)


def keep_most_frequent(model: MultiFS, data: Data, share: float) -> Selection:
    """The plain alternative to a search. Every scenario keeps the same ids."""
    each = [data.train.inputs[f.name].bincount(minlength=f.num_values + 1) for f in data.fields]
    for counts in each:
        counts[-1] = len(data.train)  # the unknown id stays
    order = torch.cat(each).argsort(descending=True, stable=True)
    model.embedding.gates.detach().fill_(-1)[order[: round(share * len(order))], 0] = 1
    with warnings.catch_warnings(action="ignore"):  # that it keeps everything
        return model.select(protect=_unknown_ids(data))


def plot(selection: Selection, path: Path) -> None:
    counts = torch.tensor([list(field.values()) for field in selection.per_field().values()])
    figure = Figure(figsize=(6.5, 8), layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(counts[:, 1:] / counts[:, :1], vmin=0, vmax=1, aspect="auto", cmap="Blues")
    panel.set_xticks(range(2 + len(TABS)), ["any", "shared", *(f"tab {tab}" for tab in TABS)])
    labels = [
        f"{name} ({size:,})" for name, size in zip(FIELDS, counts[:, 0].tolist(), strict=True)
    ]
    panel.set_yticks(range(len(FIELDS)), labels, fontsize=8)
    panel.set_title(f"{selection.share:.0%} of {len(selection.shared):,} ids kept")
    figure.colorbar(image, label="share of the field's ids kept")
    figure.savefig(path, dpi=90)
