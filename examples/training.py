"""The example's training loop and metrics."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from click_models import run
from kuairand import LABELS, TABS, Data, Rows
from optimizers import Optimizer, build
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from tqdm import tqdm

from gatekern.models import MultiFSLoss
from gatekern.optim import RowwiseAdagrad

EPOCHS, BATCH_SIZE, LR = 5, 1024, 1e-3
SHARDED, ADAGRAD_LR = "sharded-adagrad", 1e-2
_sharded: dict[nn.Module, Any] = {}


def place() -> tuple[int, int]:
    """This process's rank, and how many there are under torchrun."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def prepared(model: nn.Module, lr: float, kind: str = "adam") -> tuple[nn.Module, Optimizer]:
    """What a step calls, and a new optimizer."""
    if kind == SHARDED:
        from gatekern.integrations.torchrec import shard  # an optional dependency

        _sharded[model], own = shard(_sharded.get(model, model), RowwiseAdagrad, lr=lr)
        return _sharded[model], own
    optimizer = build(model, lr, kind)
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model, optimizer


def whole(model: nn.Module) -> Any:
    """The model, or a plain copy of it if `prepared` has sharded it. Call it on every rank."""
    if model not in _sharded:
        return model
    from gatekern.integrations.torchrec import unshard

    return unshard(_sharded[model])


def loss_of(model: nn.Module, batch: Rows) -> Tensor:
    result = run(model, batch)
    if isinstance(result, MultiFSLoss):
        return result.total
    logits = result if result.dim() == 2 else result.unsqueeze(1)
    return F.binary_cross_entropy_with_logits(logits, batch.labels[:, : logits.shape[1]])


def epoch(
    model: nn.Module, optimizer: Optimizer, rows: Rows, batch_size: int, title: str = ""
) -> Iterator[float]:
    """Trains on the rows once, in random order, and yields each step's loss.

    Every process has the same order, and takes its own part of each batch.
    """
    model.train()
    rank, processes = place()
    order = torch.randperm(len(rows))
    if processes > 1:  # their generators drift apart, as each draws for its own samples
        dist.broadcast(order := order.to(rows.labels.device), 0)
    with tqdm(order.split(batch_size), title, disable=rank > 0) as bar:
        for index in bar:
            loss = loss_of(model, rows[index[rank::processes]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
            yield loss.item()


@torch.no_grad()
def predict(model: nn.Module, rows: Rows) -> Tensor:
    """One column of logits for each label that the model predicts. Clicks come first."""
    model.eval()
    batches = [run(model, rows[start : start + 4096]) for start in range(0, len(rows), 4096)]
    return torch.cat(batches).view(len(rows), -1)


def auc(labels: Tensor, scores: Tensor) -> float | None:
    """None unless both labels occur."""
    return float(roc_auc_score(labels.cpu(), scores.cpu())) if len(labels.unique()) == 2 else None


def fit(
    model: nn.Module,
    data: Data,
    epochs: int = EPOCHS,
    batch_size: int = BATCH_SIZE,
    lr: float = LR,
    kind: str = "adam",
) -> dict[str, Any]:
    """Trains until the validation AUC falls, and leaves the model at its best epoch."""
    parallel, optimizer = prepared(model, lr, kind)
    best_auc, best_epoch, best_state = -1.0, 0, model.state_dict()
    seconds = samples = 0.0
    for number in range(1, epochs + 1):
        start = time.perf_counter()
        list(epoch(parallel, optimizer, data.train, batch_size, f"epoch {number}"))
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
        "test_log_loss": float(F.binary_cross_entropy_with_logits(scores[:, 0], rows.click)),
        "calibration": float(scores[:, 0].sigmoid().mean() / rows.click.mean().clamp(min=1e-9)),
        "task_auc": {
            LABELS[t]: auc(rows.labels[:, t], scores[:, t]) for t in range(1, scores.shape[1])
        },
        "cold_user_auc": among(rows.cold),
        "scenario_auc": {str(tab): among(rows.scenario == k) for k, tab in enumerate(TABS)},
    }
