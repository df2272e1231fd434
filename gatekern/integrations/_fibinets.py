"""Where other libraries' FiBiNETs keep their parts.

Another library's FiBiNET, with its pairs fused into its first dense layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.kinds import Categorical, Field, MultiValued, Numeric
from ..nn.mlp import may_skip, run_layers
from ..ops.bilinear_interaction import count_pairs
from ..ops.bilinear_linear import bilinear_linear
from ..ops.distinct_pairs import bilinear_linear_by_ids
from ..ops.squeeze_excite import gates_formula
from ..runtime import private
from ..runtime.selection import use_backend
from ._layers import RECIPES, Bilinear, Excitation, excitation_of, matrices_of, path_of

Draw = Callable[[str, int], Tensor]  # a column by its name: [B], or with a length, [B, length]


class Unfit(ValueError):
    """Says why a model is not what its library builds, or not what gatekern can."""


class Parts(NamedTuple):
    senet: Any
    bilinear: tuple[Any, Any]  # of the raw fields, and of the reweighted ones
    stack: list[Any]  # from the pairs to one number. The first is a Linear.
    reweighted_first: bool = False

    def halves(self, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """The first layer's weights for the raw pairs, the reweighted ones and any other inputs."""
        weight = self.stack[0].weight
        a, b, others = weight.split([columns, columns, weight.shape[1] - 2 * columns], 1)
        return (b, a, others) if self.reweighted_first else (a, b, others)


class Embedded(NamedTuple):
    x: Tensor
    ids: list[Tensor | None]  # for each field that is one row of a stock table
    beside: list[Tensor]  # what the first layer reads after the pairs


class Column(NamedTuple):
    field: Field
    rows: Tensor
    linear: Tensor | None


def _is(module: object, name: str) -> bool:
    """By a class's own name, as a patched layer's is a subclass of that name."""
    kind = vars(type(module)).get("_unpatched", type(module))
    return kind.__name__ == name and kind.__module__.startswith(_LIBRARIES)


def _require(model: nn.Module, **kinds: str) -> None:
    for name, kind in kinds.items():
        if not _is(part := getattr(model, name, None), kind):
            raise Unfit(f"its {name} is a {type(part).__name__} in place of a {kind}")


def _if_stock(table: nn.Module, ids: Tensor) -> Tensor | None:
    return ids.long().flatten() if type(table) is nn.Embedding else None


def _weight(name: str, table: Any) -> Tensor:
    if type(table) is not nn.Embedding or table.max_norm is not None:
        raise Unfit(f"the table of {name!r} is not a plain nn.Embedding")
    return table.weight


class Library(ABC):
    def parts(self, model: nn.Module) -> Parts:
        """Raises `Unfit` unless the fused route would run all that the model's forward does."""
        for name, inner in model.named_modules():
            if name and (private.has_hooks(inner) or "forward" in vars(inner)):
                raise Unfit(f"its {name} has hooks or a forward of its own")
        parts = self._parts(model)
        for layer, kind in {
            parts.senet: Excitation,
            **dict.fromkeys(parts.bilinear, Bilinear),
        }.items():
            if not isinstance(recipe := RECIPES.get(path_of(type(layer))), kind):
                raise Unfit(f"it holds a {type(layer).__name__}, which gatekern does not know")
            if reason := recipe.obstacle(layer):
                raise Unfit(reason)
        first = parts.stack[0]
        if type(first) is not nn.Linear or type(first.weight) not in (nn.Parameter, Tensor):
            raise Unfit(f"its pairs go into a {type(first).__name__}, not a plain Linear")
        return parts

    @abstractmethod
    def _parts(self, model: Any) -> Parts: ...

    @abstractmethod
    def inputs(self, model: Any, draw: Draw) -> Any:
        """A batch for the model's forward."""

    @abstractmethod
    def embed(self, model: Any, inputs: Any) -> Embedded: ...

    @abstractmethod
    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        """What forward returns, from the stack's result."""

    @abstractmethod
    def columns(self, model: Any) -> Iterator[Column]:
        """Its fields as ours, in the order of `embed`."""

    def offset(self, model: Any) -> Tensor | None:
        """A bias of the logit, outside the stack."""
        return None

    def squashes(self, model: Any) -> bool:
        return True


class RecHub(Library):
    def _parts(self, model: Any) -> Parts:
        _require(model, embedding="EmbeddingLayer", mlp="MLP")
        return Parts(model.senet_layer, (model.bilinear_interaction,) * 2, list(model.mlp.mlp))

    def inputs(self, model: Any, draw: Draw) -> Any:
        return {f.name: draw(f.name, 2 * _is(f, "SequenceFeature")) for f in model.features}

    def _tables(self, model: Any) -> list[tuple[Any, Any]]:
        """Its forward leaves dense features out."""
        tables = model.embedding.embed_dict
        embedded = [f for f in model.features if not _is(f, "DenseFeature")]
        return [(f, tables[f.shared_with or f.name]) for f in embedded]

    def embed(self, model: Any, inputs: Any) -> Embedded:
        ids = [
            _if_stock(table, inputs[f.name]) if _is(f, "SparseFeature") else None
            for f, table in self._tables(model)
        ]
        return Embedded(model.embedding(inputs, model.features), ids, [])

    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        return out.squeeze(1).sigmoid()

    def columns(self, model: Any) -> Iterator[Column]:
        for f, table in self._tables(model):
            if not _is(f, "SparseFeature"):
                raise Unfit(f"{f.name!r} is a {type(f).__name__}")
            rows = _weight(f.name, table)
            yield Column(Categorical(f.name, len(rows), shares=f.shared_with), rows, None)


class DeepCTR(Library):
    def _parts(self, model: Any) -> Parts:
        _require(model, dnn="DNN")
        dnn, stack = model.dnn, []
        for i, linear in enumerate(dnn.linears):
            norm = [dnn.bn[i]] if dnn.use_bn else []
            stack += [linear, *norm, dnn.activation_layers[i], dnn.dropout]
        return Parts(model.SE, (model.Bilinear,) * 2, [*stack, model.dnn_linear], True)

    def inputs(self, model: Any, draw: Draw) -> Any:
        places = model.feature_index.items()
        return torch.cat([draw(name, end - start).float() for name, (start, end) in places], 1)

    def _embedded(self, model: Any) -> list[Any]:
        kinds = "SparseFeat", "VarLenSparseFeat"
        return [f for kind in kinds for f in model.dnn_feature_columns if _is(f, kind)]

    def embed(self, model: Any, inputs: Any) -> Embedded:
        tables = model.embedding_dict
        rows, beside = model.input_from_feature_columns(inputs, model.dnn_feature_columns, tables)
        ids = [
            _if_stock(tables[f.embedding_name], inputs[:, model.feature_index[f.name][0]])
            if _is(f, "SparseFeat")
            else None
            for f in self._embedded(model)
        ]
        return Embedded(torch.cat(rows, 1), ids, beside)

    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        return model.out(model.linear_model(inputs) + out)

    def columns(self, model: Any) -> Iterator[Column]:
        embedded, linear = self._embedded(model), model.linear_feature_columns
        for f in (*model.dnn_feature_columns, *linear):
            if _is(f, "DenseFeat"):
                raise Unfit(f"{f.name!r} is a DenseFeat, which goes round the pairs")
            if f.name not in [each.name for each in embedded]:
                raise Unfit(f"{f.name!r} is in the linear term alone")
        for f in embedded:
            rows = _weight(f.name, model.embedding_dict[f.embedding_name])
            field: Field = Categorical(f.name, len(rows))
            if _is(f, "VarLenSparseFeat"):
                if f.length_name is not None or f.combiner not in ("mean", "sum"):
                    raise Unfit(f"{f.name!r} has a length_name, or pools by the maximum")
                field = MultiValued(f.name, len(rows), pooling=f.combiner)
            own = None
            if f.name in [each.name for each in linear]:
                own = _weight(f.name, model.linear_model.embedding_dict[f.embedding_name])
            yield Column(field, rows, own)

    def offset(self, model: Any) -> Tensor | None:
        return getattr(model.out, "bias", None)

    def squashes(self, model: Any) -> bool:
        return model.out.task == "binary"


class FuxiCTR(Library):
    """Its model zoo is copied into each project, so the parts are known by their classes."""

    @staticmethod
    def children(model: nn.Module, *kinds: str) -> list[Any]:
        return [part for part in model.children() if any(_is(part, kind) for kind in kinds)]

    def _one(self, model: nn.Module, kind: str) -> Any:
        if len(found := self.children(model, kind)) != 1:
            raise Unfit(f"it has {len(found)} layers of class {kind}, and FiBiNET has one")
        return found[0]

    def _parts(self, model: Any) -> Parts:
        kinds = "SqueezeExcitation", "MLP_Block", "FeatureEmbedding", "LogisticRegression"
        senet, mlp, *_ = [self._one(model, kind) for kind in kinds]
        bilinear = self.children(model, "BilinearInteraction", "BilinearInteractionV2")
        if not bilinear or len(list(model.children())) != len(kinds) + len(bilinear[:2]) + 1:
            raise Unfit("it has other layers than FiBiNET's")
        return Parts(senet, (bilinear[0], bilinear[-1]), list(mlp.mlp))

    def _tables(self, model: Any) -> list[tuple[str, Any, Any, Any]]:
        held = self._one(model, "FeatureEmbedding").embedding_layer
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

    def embed(self, model: Any, inputs: Any) -> Embedded:
        given = model.get_inputs(inputs)
        ids = [
            _if_stock(table, given[name]) if spec["type"] == "categorical" and not encoder else None
            for name, spec, table, encoder in self._tables(model)
            if name in given
        ]
        return Embedded(self._one(model, "FeatureEmbedding")(given), ids, [])

    def finish(self, model: Any, inputs: Any, out: Tensor) -> Any:
        linear = self._one(model, "LogisticRegression")(model.get_inputs(inputs))
        return {"y_pred": model.output_activation(linear + out)}

    def columns(self, model: Any) -> Iterator[Column]:
        linear = self._one(model, "LogisticRegression").embedding_layer.embedding_layer
        owners: dict[nn.Module, str] = {}
        for name, spec, table, encoder in self._tables(model):
            own, kind = linear.embedding_layers[name], spec["type"]
            if kind == "numeric" and encoder is None:
                yield Column(Numeric(name), table.weight.T, own.weight.T)
                continue
            rows, shares = _weight(name, table), owners.get(table)
            owners.setdefault(table, name)
            field: Field = Categorical(name, len(rows), shares=shares)
            if kind == "sequence" and _is(encoder, "MaskedSumPooling"):
                padding = table.padding_idx
                field = MultiValued(
                    name, len(rows), pooling="sum", padding_idx=padding, shares=shares
                )
            elif encoder is not None:
                raise Unfit(
                    f"{name!r} goes through a {type(encoder).__name__}, and its linear term "
                    "does not"
                )
            yield Column(field, rows, _weight(name, own))

    def offset(self, model: Any) -> Tensor | None:
        return self._one(model, "LogisticRegression").bias

    def squashes(self, model: Any) -> bool:
        return type(model.output_activation) is nn.Sigmoid


_LIBRARIES = "torch_rechub.", "deepctr_torch.", "fuxictr."
_BY_CLASS = {
    "torch_rechub.models.ranking.fibinet.FiBiNet": RecHub(),
    "deepctr_torch.models.fibinet.FiBiNET": DeepCTR(),
}
_FUXI = FuxiCTR()


def library_of(kind: type) -> Library | None:
    """For a class whose instances may be a FiBiNET."""
    in_fuxi = "fuxictr.pytorch.models.rank_model.BaseModel" in map(path_of, kind.__mro__)
    return _FUXI if in_fuxi else _BY_CLASS.get(path_of(kind))


PROBE_BATCH, _PROBE_IDS = 8, 4


def matrices(parts: Parts, fields: int) -> tuple[tuple[Tensor, str], tuple[Tensor, str]]:
    """Each half's weight and kind."""
    raw = matrices_of(parts.bilinear[0], fields)
    shared = parts.bilinear[0] is parts.bilinear[1]
    reweighted = raw if shared else matrices_of(parts.bilinear[1], fields)
    if raw is None or reweighted is None:
        raise Unfit(f"its bilinear layers are not for {fields} fields")
    return raw, reweighted


def fused_forward(library: Library, model: nn.Module, inputs: Any) -> Any:
    parts = library.parts(model)
    x, columns, beside = library.embed(model, inputs)
    (raw, kind), (reweighted, second_kind) = matrices(parts, x.shape[1])
    *dense, others = parts.halves(count_pairs(x.shape[1]) * x.shape[2])
    bias = parts.stack[0].bias
    if len(columns) == x.shape[1] and may_skip(x.shape[0], dense[0], x.dtype):
        none = x.new_full(x.shape[:1], -1, dtype=torch.int64)
        ids = torch.stack([none if column is None else column for column in columns], 1)
        w1, w2, b1, b2, activation = excitation_of(parts.senet)
        scale = gates_formula(x, w1, w2, b1, b2, "mean", activation)
        out = bilinear_linear_by_ids(x, raw, dense[0], bias, ids, None, kind)
        out = out + bilinear_linear_by_ids(x, reweighted, dense[1], None, ids, scale, second_kind)
    else:
        out = bilinear_linear(x, raw, dense[0], bias, kind=kind)
        out = out + bilinear_linear(parts.senet(x), reweighted, dense[1], kind=second_kind)
    if beside:
        out = out + F.linear(torch.cat(beside, 1), others)
    return library.finish(model, inputs, run_layers(parts.stack[1:], out))


def _stand_in(holder: nn.Module, t: Tensor) -> Tensor:
    """Weights at which every layer shows in the result, with tables of a few rows."""
    if not (isinstance(t, nn.Parameter) and t.is_floating_point()):
        return t.to(torch.float32 if t.is_floating_point() else t.dtype, copy=True)
    shape, spread = list(t.shape), max(1, t.shape[-1]) ** -0.5 if t.dim() > 1 else 0.5
    if isinstance(holder, nn.Embedding):
        shape[0] = max(_PROBE_IDS, (holder.padding_idx or 0) + 1)
        spread = 1.0 if shape[1] > 1 else 0.1
    return spread * torch.randn(shape, device=t.device)


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(0)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield


def check_formula(library: Library, model: nn.Module) -> None:
    """Raises `Unfit` unless the model's own forward gives what ours does, in both modes."""
    library.parts(model)
    kind: Any = type(model)
    forwards = vars(kind).get("_unpatched", kind).forward, partial(fused_forward, library)
    device = next(model.parameters()).device

    def draw(_: str, length: int) -> Tensor:
        return torch.randint(_PROBE_IDS, (PROBE_BATCH, length)[: 1 + bool(length)], device=device)

    def result(forward: Any, training: bool) -> Any:
        with seeded(device), torch.no_grad(), use_backend("reference"):
            twin = private.replica(model, _stand_in).train(training)
            return forward(twin, library.inputs(twin, draw))

    try:
        for training in (False, True):
            results = [result(forward, training) for forward in forwards]
            torch.testing.assert_close(*results, rtol=0, atol=1e-3)
    except (AssertionError, AttributeError, LookupError, TypeError, RuntimeError) as error:
        raise Unfit("its forward computes another formula than FiBiNET's") from error
