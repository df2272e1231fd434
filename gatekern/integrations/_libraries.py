"""Where Torch-RecHub, DeepCTR-Torch and FuxiCTR keep the parts of their layers and FiBiNETs.

Their classes are recognised by name, so no library is imported. The readers here run on every call
of a patched module, because a hook or another inner layer may have been added since the patch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn._edits import why_not_plain
from ..ops.bilinear_interaction import KINDS, count_pairs
from ..ops.squeeze_excite import Excitation
from ..runtime import checks

# From a layer's class to the attribute that holds its weights.
SENETS = {
    "fuxictr.pytorch.layers.attentions.squeeze_excitation.SqueezeExcitation": "excitation",
    "deepctr_torch.layers.interaction.SENETLayer": "excitation",
    "torch_rechub.basic.layers.SENETLayer": "mlp",
}
BILINEARS = {
    "fuxictr.pytorch.layers.interactions.bilinear_interaction.BilinearInteraction": "bilinear_W",
    "fuxictr.pytorch.layers.interactions.bilinear_interaction.BilinearInteractionV2": "bilinear_W",
    "deepctr_torch.layers.interaction.BilinearInteraction": "bilinear",
    "torch_rechub.basic.layers.BiLinearInteractionLayer": "bilinear_layer",
}
DEEPCTR_DNN = "deepctr_torch.layers.core.DNN"
_PACKAGES = "torch_rechub.", "deepctr_torch.", "fuxictr."


class Unfit(ValueError):
    """Says why gatekern cannot compute what a module does."""


def unpatched(kind: type) -> Any:
    """The class that `patch` made this one from, or else the class itself."""
    return vars(kind).get("_unpatched", kind)


def is_patched(kind: type) -> bool:
    """Whether `patch` made this class or one of its bases, as when `fully_shard` came later."""
    return hasattr(kind, "_unpatched")


def path_of(kind: type) -> str:
    return f"{unpatched(kind).__module__}.{unpatched(kind).__qualname__}"


def _is(value: object, name: str) -> bool:
    """Whether the value's class is exactly the libraries' class of that name."""
    return type(value).__name__ == name and path_of(type(value)).startswith(_PACKAGES)


def require_plain(name: str, module: Any, *kinds: type[nn.Module]) -> None:
    if reason := why_not_plain(module, *kinds):
        raise Unfit(f"{name} {reason}")


def _held(layer: nn.Module, attributes: dict[str, str]) -> Any:
    if (path := path_of(type(layer))) not in attributes:
        raise Unfit(f"{path} is not a class that gatekern knows")
    return getattr(layer, attributes[path], None)


def excitation_of(layer: nn.Module) -> Excitation:
    require_plain("SENet's MLP", mlp := _held(layer, SENETS), nn.Sequential)
    if len(mlp) != 4:
        raise Unfit("SENet's MLP does not have four layers")
    expected = (nn.Linear,), (nn.ReLU,), (nn.Linear,), (nn.ReLU, nn.Sigmoid)
    for inner, kinds in zip(mlp, expected, strict=True):
        require_plain("a layer of SENet's MLP", inner, *kinds)
    first, _, second, last = mlp
    activation = "relu" if type(last) is nn.ReLU else "sigmoid"
    return Excitation(first.weight, second.weight, first.bias, second.bias, "mean", activation)


class Bilinear(NamedTuple):
    """A bilinear layer, as `bilinear_interaction` takes it."""

    weight: Tensor
    kind: str
    pairs: int | None  # how many the layer was built for, or None if it takes any number

    def fits(self, fields: int) -> bool:
        return fields > 1 and self.pairs in (None, count_pairs(fields))


def bilinear_of(layer: Any) -> Bilinear:
    held = _held(layer, BILINEARS)
    kind = str(getattr(layer, "bilinear_type", None)).removeprefix("field_")
    if held is None or kind not in KINDS:
        raise Unfit(f"a bilinear layer has no weights, or its type is none of {', '.join(KINDS)}")
    if isinstance(held, Tensor):  # FuxiCTR's, which is applied as x @ W
        index = getattr(layer, "triu_index", None)
        if index is not None and index.is_cpu:  # on a GPU only `patch`'s comparison checks it
            every = torch.triu_indices(layer.num_fields, layer.num_fields, 1, device="cpu")
            same = index == every if index.shape == every.shape else index.new_zeros(()).bool()
            checks.require(same, "triu_index does not list every pair in order", Unfit)
        return Bilinear(held, kind, layer.interact_dim)
    linears: list[Any] = list(held) if isinstance(held, nn.ModuleList) else [held]
    for linear in linears:
        require_plain("a bilinear layer's matrix", linear, nn.Linear)
        if linear.bias is not None:
            raise Unfit("a bilinear layer's matrix has a bias")
    pairs = {"all": None, "each": count_pairs(len(linears)), "interaction": len(linears)}[kind]
    # The last field's matrix is unused. A gradient of zeros would let weight decay reach it.
    if not (used := linears[:-1] if kind == "each" else linears):
        raise Unfit("a bilinear layer has no pair of fields")
    # A Linear computes x @ W.T. Transposing after the cat makes one copy in each pass, where
    # transposing each matrix would make one for each.
    shape, flat = used[0].weight.shape, torch.cat([each.weight for each in used])
    weight = flat.view(shape if kind == "all" else (len(used), *shape))
    return Bilinear(weight.mT.contiguous(), kind, pairs)


class Parts(NamedTuple):
    """A FiBiNET's modules between its embeddings and its logit."""

    senet: Any
    bilinear: tuple[Any, Any]  # of the raw fields, and of the reweighted ones
    stack: list[Any]  # the MLP's layers in order, of which the first is a Linear
    reweighted_first: bool = False  # the order of the two sets of pairs in that Linear's input

    def matrices(self) -> tuple[Bilinear, Bilinear]:
        raw, second = bilinear_of(self.bilinear[0]), self.bilinear[1]
        return raw, raw if second is self.bilinear[0] else bilinear_of(second)

    def first_weights(self, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """The first Linear's weights for the raw pairs, the reweighted ones and other inputs."""
        weight = self.stack[0].weight
        a, b, others = weight.split([columns, columns, weight.shape[1] - 2 * columns], 1)
        return (b, a, others) if self.reweighted_first else (a, b, others)


class Lookup(NamedTuple):
    x: Tensor  # [B, F, D]
    ids: list[Tensor | None]  # [B] for each field that reads one row of an nn.Embedding
    beside: list[Tensor]  # what the first Linear reads after the pairs


class Column(NamedTuple):
    """One field of a FiBiNET, for `convert`."""

    name: str
    table: Any  # an nn.Embedding, or for a number an nn.Linear
    linear: Any = None  # the same for the linear term, if the field is part of one
    pooling: str | None = None  # of several ids
    masked: int | None = None  # the id that pooling leaves out


Draw = Callable[[str, int], Tensor]  # from a name and a length L to ids: [B, L], or [B] if L is 0


def _ids_in(table: nn.Module, ids: Tensor) -> Tensor | None:
    return ids.long().flatten() if type(table) is nn.Embedding else None


def _child(model: nn.Module, kind: str) -> Any:
    if len(found := [part for part in model.children() if _is(part, kind)]) != 1:
        raise Unfit(f"it has {len(found)} layers of class {kind}, and FiBiNET has one")
    return found[0]


class Library(ABC):
    """Reads one library's FiBiNET."""

    def parts(self, model: nn.Module) -> Parts:
        """Raises `Unfit` if the fused route would leave out a hook or a changed layer."""
        for name, inner in model.named_modules():
            if name:
                require_plain(f"its {name}", inner)
        parts = self._parts(model)
        require_plain("the layer after its pairs", parts.stack[0], nn.Linear)
        return parts

    @abstractmethod
    def _parts(self, model: Any) -> Parts: ...

    @abstractmethod
    def inputs(self, model: Any, draw: Draw) -> Any:
        """A batch for the model's forward."""

    @abstractmethod
    def embed(self, model: Any, inputs: Any) -> Lookup: ...

    @abstractmethod
    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        """What the model's forward returns, given the MLP's result `[B, 1]`."""

    @abstractmethod
    def columns(self, model: Any) -> Iterator[Column]:
        """The fields, in the order of `embed`."""

    def offset(self, model: Any) -> Tensor | None:
        """A bias of the logit, outside the MLP."""
        return None

    def gives_probabilities(self, model: Any) -> bool:
        return True

    def regulariser(self, model: Any) -> str | None:
        """The options with which the library's trainer adds a penalty to the loss, if it does."""
        return None


class RecHub(Library):
    def _parts(self, model: Any) -> Parts:
        _child(model, "EmbeddingLayer")
        stack = list(_child(model, "MLP").mlp)
        return Parts(model.senet_layer, (model.bilinear_interaction,) * 2, stack)

    def inputs(self, model: Any, draw: Draw) -> Any:
        return {f.name: draw(f.name, 2 * _is(f, "SequenceFeature")) for f in model.features}

    def _tables(self, model: Any) -> list[tuple[Any, Any]]:
        """Each feature with its table. The model's forward leaves dense features out."""
        tables = model.embedding.embed_dict
        embedded = [f for f in model.features if not _is(f, "DenseFeature")]
        return [(f, tables[f.shared_with or f.name]) for f in embedded]

    def embed(self, model: Any, inputs: Any) -> Lookup:
        ids = [
            _ids_in(table, inputs[f.name]) if _is(f, "SparseFeature") else None
            for f, table in self._tables(model)
        ]
        return Lookup(model.embedding(inputs, model.features), ids, [])

    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        return out.squeeze(1).sigmoid()

    def columns(self, model: Any) -> Iterator[Column]:
        for f, table in self._tables(model):
            if not _is(f, "SparseFeature"):
                raise Unfit(f"{f.name!r} is a {type(f).__name__}")
            yield Column(f.name, table)


def deepctr_layers(dnn: Any) -> list[Any]:
    """The modules that DeepCTR-Torch's DNN calls, in order."""
    layers = []
    for i, linear in enumerate(dnn.linears):
        norm = [dnn.bn[i]] if dnn.use_bn else []
        layers += [linear, *norm, dnn.activation_layers[i], dnn.dropout]
    return layers


class DeepCTR(Library):
    def _parts(self, model: Any) -> Parts:
        stack = [*deepctr_layers(_child(model, "DNN")), model.dnn_linear]
        return Parts(model.SE, (model.Bilinear,) * 2, stack, reweighted_first=True)

    def inputs(self, model: Any, draw: Draw) -> Any:
        places = model.feature_index.items()
        return torch.cat([draw(name, end - start).float() for name, (start, end) in places], 1)

    def _embedded(self, model: Any) -> list[Any]:
        kinds = "SparseFeat", "VarLenSparseFeat"
        return [f for kind in kinds for f in model.dnn_feature_columns if _is(f, kind)]

    def embed(self, model: Any, inputs: Any) -> Lookup:
        tables = model.embedding_dict
        rows, beside = model.input_from_feature_columns(inputs, model.dnn_feature_columns, tables)
        ids = [
            _ids_in(tables[f.embedding_name], inputs[:, model.feature_index[f.name][0]])
            if _is(f, "SparseFeat")
            else None
            for f in self._embedded(model)
        ]
        return Lookup(torch.cat(rows, 1), ids, beside)

    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        return model.out(model.linear_model(inputs) + out)

    def columns(self, model: Any) -> Iterator[Column]:
        embedded, linear = self._embedded(model), model.linear_feature_columns
        for f in (*model.dnn_feature_columns, *linear):
            if _is(f, "DenseFeat"):
                raise Unfit(f"{f.name!r} is a DenseFeat, which bypasses the pairs")
            if f.name not in [each.name for each in embedded]:
                raise Unfit(f"{f.name!r} is in the linear term alone")
        for f in embedded:
            in_linear = f.name in [each.name for each in linear]
            own = model.linear_model.embedding_dict[f.embedding_name] if in_linear else None
            table = model.embedding_dict[f.embedding_name]
            if _is(f, "SparseFeat"):
                yield Column(f.name, table, own)
            elif f.length_name is None and f.combiner in ("mean", "sum"):
                yield Column(f.name, table, own, f.combiner, masked=0)
            else:
                raise Unfit(f"{f.name!r} has a length_name, or pools by the maximum")

    def offset(self, model: Any) -> Tensor | None:
        return getattr(model.out, "bias", None)

    def gives_probabilities(self, model: Any) -> bool:
        return model.out.task == "binary"

    def regulariser(self, model: Any) -> str | None:
        used = any(weights and (l1 or l2) for weights, l1, l2 in model.regularization_weight)
        return "l2_reg_embedding, l2_reg_linear or add_regularization_weight" if used else None


class FuxiCTR(Library):
    """Reads FuxiCTR's FiBiNET.

    Its model zoo is copied into each project, so the parts are found by their classes.
    """

    def _parts(self, model: Any) -> Parts:
        kinds = "SqueezeExcitation", "MLP_Block", "FeatureEmbedding", "LogisticRegression"
        senet, mlp, *_ = [_child(model, kind) for kind in kinds]
        bilinear = [part for part in model.children() if path_of(type(part)) in BILINEARS]
        others = len(list(model.children())) - len(kinds) - len(bilinear)
        if len(bilinear) not in (1, 2) or others != 1:  # that one is the output's activation
            raise Unfit("it has other layers than FiBiNET's")
        return Parts(senet, (bilinear[0], bilinear[-1]), list(mlp.mlp))

    def _tables(self, model: Any) -> list[tuple[str, Any, Any, Any]]:
        """Each feature's name, its specification, its table, and its encoder or None."""
        held = _child(model, "FeatureEmbedding").embedding_layer
        encoders = dict(held.feature_encoders.items())
        return [
            (name, spec, held.embedding_layers[name], encoders.get(name))
            for name, spec in model.feature_map.features.items()
            if name in held.embedding_layers
        ]

    def inputs(self, model: Any, draw: Draw) -> Any:
        def length(spec: Any) -> int:
            lengths = {"sequence": spec.get("max_len", 2), "embedding": spec.get("pretrain_dim")}
            return lengths.get(spec["type"]) or 0

        return {name: draw(name, length(spec)) for name, spec, *_ in self._tables(model)}

    def embed(self, model: Any, inputs: Any) -> Lookup:
        given = model.get_inputs(inputs)
        ids = [
            _ids_in(table, given[name]) if spec["type"] == "categorical" and not encoder else None
            for name, spec, table, encoder in self._tables(model)
            if name in given
        ]
        return Lookup(_child(model, "FeatureEmbedding")(given), ids, [])

    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        linear = _child(model, "LogisticRegression")(model.get_inputs(inputs))
        return {"y_pred": model.output_activation(linear + out)}

    def columns(self, model: Any) -> Iterator[Column]:
        linear = _child(model, "LogisticRegression").embedding_layer.embedding_layer
        for name, spec, table, encoder in self._tables(model):
            summed = spec["type"] == "sequence" and _is(encoder, "MaskedSumPooling")
            if encoder is not None and not summed:
                kind = type(encoder).__name__
                raise Unfit(f"{name!r} goes through a {kind}, and its linear term does not")
            yield Column(name, table, linear.embedding_layers[name], "sum" if summed else None)

    def offset(self, model: Any) -> Tensor | None:
        return _child(model, "LogisticRegression").bias

    def gives_probabilities(self, model: Any) -> bool:
        return type(model.output_activation) is nn.Sigmoid

    def regulariser(self, model: Any) -> str | None:
        names = "embedding_regularizer", "net_regularizer"
        return " and ".join(name for name in names if getattr(model, f"_{name}", None)) or None


_BY_CLASS = {
    "torch_rechub.models.ranking.fibinet.FiBiNet": RecHub(),
    "deepctr_torch.models.fibinet.FiBiNET": DeepCTR(),
}


def library_of(kind: type) -> Library | None:
    """The reader for a class whose instances may be a FiBiNET, as any FuxiCTR model's may."""
    in_fuxi = "fuxictr.pytorch.models.rank_model.BaseModel" in map(path_of, kind.__mro__)
    return FuxiCTR() if in_fuxi else _BY_CLASS.get(path_of(kind))
