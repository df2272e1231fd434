"""FiBiNET as deepctr-torch and torch-rechub build it. They come with the `peers` extra."""

import importlib
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace

from torch import Tensor, nn

Contender = tuple[nn.Module, Callable[[], Tensor]]  # a model, and its predictions for the batch


def deepctr(ids: Tensor, values: int, width: int, hidden: Sequence[int]) -> Contender:
    # Importing it would ask the internet for its latest version.
    offline = SimpleNamespace(check_version=lambda _: None)
    sys.modules.setdefault("deepctr_torch.utils", offline)
    inputs, models = (
        importlib.import_module(f"deepctr_torch.{name}") for name in ("inputs", "models")
    )
    columns = [inputs.SparseFeat(f"f{i}", values, width) for i in range(ids.shape[1])]
    model = models.FiBiNET(
        columns, columns, dnn_hidden_units=hidden, init_std=0.01, device=str(ids.device)
    )
    batch = ids.float()
    return model, lambda: model(batch).flatten()


def rechub(ids: Tensor, values: int, width: int, hidden: Sequence[int]) -> Contender:
    features, ranking = (
        importlib.import_module(f"torch_rechub.{name}")
        for name in ("basic.features", "models.ranking")
    )
    batch = {f"f{i}": column for i, column in enumerate(ids.unbind(1))}
    columns = [features.SparseFeature(name, values, width) for name in batch]
    model = ranking.FiBiNet(columns, {"dims": list(hidden)}).to(ids.device)
    return model, lambda: model(batch)
