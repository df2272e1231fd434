"""The example's training loop and metrics."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from kuairand import LABELS, TABS, Data, Rows
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from tqdm import tqdm


def adam(model: nn.Module, lr: float) -> torch.optim.Adam:
    # One threshold decides for every id, so MultiFS moves it 100 times slower.
    groups = [
        {"params": [p], "lr": lr / 100 if name.endswith("threshold") else lr}
        for name, p in model.named_parameters()
    ]
    return torch.optim.Adam(groups, fused=True)


def epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, rows: Rows, batch_size: int
) -> Iterator[float]:
    """Trains on the rows once, in random order, and yields each step's loss."""
    model.train()
    for index in torch.randperm(len(rows)).split(batch_size):
        batch = rows[index]
        logits = model(batch).view(len(batch), -1)
        loss = F.binary_cross_entropy_with_logits(logits, batch.labels[:, : logits.shape[1]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@torch.no_grad()
def predict(model: nn.Module, rows: Rows) -> Tensor:
    """One column of logits for each label that the model predicts. Clicks come first."""
    model.eval()
    batches = [model(rows[start : start + 4096]) for start in range(0, len(rows), 4096)]
    return torch.cat(batches).view(len(rows), -1)


def auc(labels: Tensor, scores: Tensor) -> float | None:
    """None unless both labels occur."""
    return float(roc_auc_score(labels.cpu(), scores.cpu())) if len(labels.unique()) == 2 else None


def fit(model: nn.Module, data: Data, epochs: int, batch_size: int, lr: float) -> dict[str, Any]:
    """Trains until the validation AUC falls, and leaves the model at its best epoch."""
    optimizer = adam(model, lr)
    best_auc, best_epoch, best_state = -1.0, 0, model.state_dict()
    seconds = samples = 0.0
    for number in range(1, epochs + 1):
        start = time.perf_counter()
        steps = epoch(model, optimizer, data.train, batch_size)
        with tqdm(steps, f"epoch {number}", total=-(-len(data.train) // batch_size)) as bar:
            for loss in bar:
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
        seconds += time.perf_counter() - start
        samples += len(data.train)
        score = auc(data.validation.click, predict(model, data.validation)[:, 0]) or 0.0
        print(f"epoch {number}: validation AUC {score:.4f}")
        if score <= best_auc:
            break
        best_auc, best_epoch, best_state = score, number, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return {
        "validation_auc": best_auc,
        "best_epoch": best_epoch,
        "samples_per_second": samples / seconds,
    }


def test_figures(model: nn.Module, rows: Rows) -> dict[str, Any]:
    scores = predict(model, rows)

    def among(chosen: Tensor) -> float | None:
        return auc(rows.click[chosen], scores[chosen, 0])

    return {
        "test_auc": auc(rows.click, scores[:, 0]),
        "task_auc": {
            LABELS[t]: auc(rows.labels[:, t], scores[:, t]) for t in range(1, scores.shape[1])
        },
        "cold_user_auc": among(rows.cold),
        "scenario_auc": {str(tab): among(rows.scenario == k) for k, tab in enumerate(TABS)},
    }
