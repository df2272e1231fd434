"""Models as other libraries build them, for the benchmarks and the tests: `./run extras`."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# Importing deepctr-torch would ask the internet for its latest version.
sys.modules.setdefault("deepctr_torch.utils", SimpleNamespace(check_version=lambda _: None))

import deepctr_torch
import torch_rechub.basic.features
import torch_rechub.models.multi_task
import torch_rechub.models.ranking
from fuxictr.features import FeatureMap
from fuxictr.pytorch import layers as fuxi
from fuxictr.pytorch.models import BaseModel


def names(count: int) -> list[str]:
    return [f"f{i}" for i in range(count)]


def by_name(ids: Tensor) -> dict[str, Tensor]:
    return dict(zip(names(ids.shape[1]), ids.unbind(1), strict=True))


def deepctr_columns(sizes: Sequence[int], width: int) -> list[Any]:
    named = zip(names(len(sizes)), sizes, strict=True)
    return [deepctr_torch.inputs.SparseFeat(name, size, width) for name, size in named]


def rechub_features(sizes: Sequence[int], width: int) -> list[Any]:
    normal = torch_rechub.basic.initializers.RandomNormal(0, 0.05)
    return [
        torch_rechub.basic.features.SparseFeature(name, size, width, initializer=normal)
        for name, size in zip(names(len(sizes)), sizes, strict=True)
    ]


def deepctr(sizes: Sequence[int], width: int, hidden: Sequence[int], kind: str) -> nn.Module:
    columns = deepctr_columns(sizes, width)
    return deepctr_torch.models.FiBiNET(
        columns, columns, kind, dnn_hidden_units=hidden, init_std=0.05
    )


def rechub(sizes: Sequence[int], width: int, hidden: Sequence[int], kind: str) -> nn.Module:
    return torch_rechub.models.ranking.FiBiNet(
        rechub_features(sizes, width), {"dims": list(hidden)}, bilinear_type=f"field_{kind}"
    )


class Fuxi(BaseModel):
    """FuxiCTR's package has the layers and the trainer, but not its model zoo."""

    def __init__(
        self, sizes: Sequence[int], width: int, specs: Mapping[str, dict[str, Any]] = {}
    ) -> None:
        features = FeatureMap("bench", folder := tempfile.gettempdir())
        features.labels = ["label"]
        for name, size in zip(names(len(sizes)), sizes, strict=True):
            features.features[name] = {"type": "categorical", "source": "", "vocab_size": size}
            features.features[name] |= specs.get(name, {})
        super().__init__(features, verbose=0, model_root=folder, metrics=["AUC"])
        self.embedding = fuxi.FeatureEmbedding(
            features, width, embedding_initializer="partial(nn.init.normal_, std=0.05)"
        )


class FuxiFiBiNET(Fuxi):
    def __init__(
        self,
        sizes: Sequence[int],
        width: int,
        hidden: Sequence[int],
        kind: str,
        bilinear: type = fuxi.BilinearInteractionV2,
        specs: Mapping[str, dict[str, Any]] = {},
    ) -> None:
        super().__init__(sizes, width, specs)
        count, features = len(sizes), self.feature_map
        self.senet = fuxi.SqueezeExcitation(count)
        self.raw, self.reweighted = (bilinear(count, width, f"field_{kind}") for _ in range(2))
        self.linear = fuxi.LogisticRegression(features, use_bias=False)
        self.mlp = fuxi.MLP_Block(count * (count - 1) * width, list(hidden), output_dim=1)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        columns = self.get_inputs(inputs)
        x = self.embedding(columns)
        pairs = torch.cat([self.raw(x), self.reweighted(self.senet(x))], 1).flatten(1)
        return {"y_pred": self.output_activation(self.linear(columns) + self.mlp(pairs))}


BUILD = {"deepctr-torch": deepctr, "torch-rechub": rechub, "fuxictr": FuxiFiBiNET}


class FuxiDeepFM(Fuxi):
    def __init__(self, sizes: Sequence[int], width: int, hidden: Sequence[int]) -> None:
        super().__init__(sizes, width)
        self.feature_map.num_fields = len(sizes)
        self.fm = fuxi.FactorizationMachine(self.feature_map)
        self.mlp = fuxi.MLP_Block(len(sizes) * width, list(hidden), output_dim=1)
        self.reset_parameters()

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        x = self.embedding(columns := self.get_inputs(inputs))
        return {"y_pred": self.output_activation(self.fm(columns, x) + self.mlp(x.flatten(1)))}


class Handwritten(nn.Module):
    """One table and an nn.Sequential, as a user might write them."""

    def __init__(self, sizes: Sequence[int], width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("starts", torch.tensor([0, *sizes[:-1]]).cumsum(0))
        self.table = nn.Embedding.from_pretrained(0.05 * torch.randn(sum(sizes), width), False)
        widths = pairwise([len(sizes) * width, *hidden])
        layers = [layer for a, b in widths for layer in (nn.Linear(a, b), nn.ReLU())]
        self.mlp = nn.Sequential(*layers, nn.Linear(hidden[-1], 1))

    def forward(self, ids: Tensor) -> Tensor:
        return self.mlp(self.table(ids + self.starts).flatten(1)).sigmoid()


def deepctr_model(name: str, sizes: Sequence[int], width: int, hidden: Sequence[int]) -> nn.Module:
    columns, models = deepctr_columns(sizes, width), deepctr_torch.models
    if name == "MMoE":
        return models.MMOE(columns, expert_dnn_hidden_units=hidden, init_std=0.05)
    return getattr(models, name)(columns, columns, dnn_hidden_units=hidden, init_std=0.05)


def rechub_model(name: str, sizes: Sequence[int], width: int, hidden: Sequence[int]) -> nn.Module:
    features, mlp, models = rechub_features(sizes, width), {"dims": hidden}, torch_rechub.models
    if name == "MMoE":
        return models.multi_task.MMOE(
            features, ["classification"] * 2, 3, mlp, [{"dims": [64]}] * 2
        )
    if name == "DCN":
        return models.ranking.DCN(features, 2, mlp)
    return models.ranking.DeepFM(features, features, mlp)


# Models whose only part that gatekern can speed up is an MLP, by their library and their name.
WITH_MLP = {
    ("torch.nn", "Sequential"): Handwritten,
    **{
        (library, name): partial(build, name)
        for library, build in (("deepctr-torch", deepctr_model), ("torch-rechub", rechub_model))
        for name in ("DeepFM", "DCN", "MMoE")
    },
    ("fuxictr", "DeepFM"): FuxiDeepFM,
}


def predict(model: nn.Module, ids: Tensor) -> Tensor:
    """Click probabilities `[B]` for `[B, F]` ids. Those of several tasks are averaged."""
    if isinstance(model, Fuxi):
        model.device = ids.device
        out = model(by_name(ids))["y_pred"]
    elif isinstance(model, deepctr_torch.models.basemodel.BaseModel):
        out = model(ids.float())
    else:
        out = model(ids if isinstance(model, Handwritten) else by_name(ids))
    return out.mean(1) if out.dim() == 2 and out.shape[1] > 1 else out.flatten()
