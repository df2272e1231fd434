"""`convert`: from another library's FiBiNET to ours, with its weights and training settings."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..fields.kinds import Categorical, Field, MultiValued, Numeric
from ..models.fibinet import FiBiNET
from ..nn.mlp import WITHOUT_WEIGHTS
from ._libraries import Column, Library, Unfit, excitation_of, library_of, require_plain
from ._patching import PROBE_BATCH, check_formula, copy_with, seeded


class _Layer(NamedTuple):
    """A hidden layer's modules, in the order in which they run."""

    linear: nn.Linear
    norm: Any = None
    activation: str = "identity"
    slope: Any = None  # a PReLU's weight, or a LeakyReLU's number
    dropout: Any = None


def _hidden_layers(stack: Sequence[Any]) -> list[_Layer]:
    activations: dict[Any, str] = {kind: name for name, kind in WITHOUT_WEIGHTS.items()}
    layers: list[_Layer] = []
    for module in stack:
        if (kind := type(module)) is nn.Linear:
            layers.append(_Layer(module))
            continue
        linear = layers[-1].activation == "identity"  # no activation has come yet
        if kind is nn.Dropout and layers[-1].dropout is None:
            found: dict[str, Any] = {"dropout": module}
        elif linear and kind is nn.BatchNorm1d and module.affine and module.track_running_stats:
            found = {"norm": module}
        elif linear and kind in (nn.PReLU, nn.LeakyReLU):
            slope = module.weight if kind is nn.PReLU else module.negative_slope
            found = {"activation": "prelu", "slope": slope}
        elif linear and (kind in activations or kind.__name__ == "Identity"):
            found = {"activation": activations.get(kind, "identity")}
        else:
            raise Unfit(f"its MLP holds a {kind.__name__} where gatekern's cannot")
        if layers[-1].dropout is not None:
            raise Unfit(f"its MLP has a {kind.__name__} after a Dropout")
        layers[-1] = layers[-1]._replace(**found)
    *hidden, last = layers
    if last.linear.out_features != 1 or last != _Layer(last.linear):
        raise Unfit("its MLP does not end in a Linear with one output")
    if len({(layer.norm is None, layer.activation) for layer in hidden}) > 1:
        raise Unfit("its MLP's layers differ in their activation or BatchNorm")
    return hidden


def _field(column: Column, columns: Sequence[Column]) -> Field:
    name, table, linear, pooling, masked = column
    if type(table) is nn.Linear:
        return Numeric(name)
    tables = [table] if linear is None else [table, linear]
    for each in tables:
        require_plain(f"the table of {name!r}", each, nn.Embedding)
        for option in ("max_norm", "scale_grad_by_freq"):
            if getattr(each, option):
                raise Unfit(f"the table of {name!r} has {option}")
        if each.padding_idx is not None and each.weight[each.padding_idx].any():
            raise Unfit(f"the row at the padding_idx of {name!r} is not zero, as ours would be")
    padding, *others = {masked if t.padding_idx is None else t.padding_idx for t in tables}
    if others or masked not in (None, padding):
        raise Unfit(f"{name!r} has more than one padding_idx")
    owner = next(other.name for other in columns if other.table is table)
    size, shares = len(table.weight), None if owner == name else owner
    if pooling:
        return MultiValued(name, size, pooling=pooling, padding_idx=padding, shares=shares)
    return Categorical(name, size, padding_idx=padding, shares=shares)


def _learns(what: str, parts: Iterable[tuple[str, Tensor]]) -> bool:
    """Whether named tensors that become one parameter learn. They must agree."""
    learning = {name: t.requires_grad for name, t in parts if t.is_floating_point()}
    if any(learning.values()) and (frozen := [name for name in learning if not learning[name]]):
        raise Unfit(
            f"of its {what}, only some are frozen ({', '.join(frozen)}), and gatekern holds them "
            "in one parameter. Give them all the same requires_grad"
        )
    return any(learning.values())


def _take(target: Tensor, source: Tensor | float | None) -> None:
    """Copies a weight, and whether it learns. A number, or None for 0, is a frozen constant."""
    source = torch.as_tensor(0.0 if source is None else source)
    target.requires_grad_(source.requires_grad).detach().copy_(source.detach())


def _fill_tables(ours: Any, what: str, tables: dict[str, Any]) -> None:
    for name, table in tables.items():
        ours.set_rows(name, table.weight.T if type(table) is nn.Linear else table.weight)
    ours.requires_grad_(_learns(what, [(name, table.weight) for name, table in tables.items()]))


def _fill_head(head: Any, hidden: Sequence[_Layer]) -> None:
    """Our head is `nonlinearity, dropout, Linear` for each layer. The first Linear is outside."""
    for i, layer in enumerate(hidden):
        activation, dropout = head[3 * i], head[3 * i + 1]
        if i:
            _take(head[3 * i - 1].weight, layer.linear.weight)
            _take(head[3 * i - 1].bias, layer.linear.bias)
        if layer.norm is not None:
            norm, activation = activation
            norm.load_state_dict(layer.norm.state_dict())
            _take(norm.weight, layer.norm.weight)
            _take(norm.bias, layer.norm.bias)
            for setting in ("eps", "momentum", "training"):
                setattr(norm, setting, getattr(layer.norm, setting))
        if layer.slope is not None:
            _take(activation.weight, layer.slope)
        dropout.p = getattr(layer.dropout, "p", 0.0)
        dropout.training = getattr(layer.dropout, "training", dropout.training)


def _built(library: Library, model: nn.Module, sparse: bool | None) -> FiBiNET:
    parts, columns = library.parts(model), list(library.columns(model))
    fields = [_field(column, columns) for column in columns]
    hidden, last = _hidden_layers(parts.stack), parts.stack[-1]
    if not hidden:  # our shallow form has no weights, so its Linear is a hidden layer of one unit
        hidden, last = [_Layer(last)], None
    matrices, senet = parts.matrices(), excitation_of(parts.senet)
    if matrices[0].kind != matrices[1].kind or senet.b1 is not None or senet.b2 is not None:
        raise Unfit("its bilinear layers are of two kinds, or its SENet has a bias")
    ours: Any = FiBiNET(
        fields,
        matrices[0].weight.shape[-1],
        [layer.linear.out_features for layer in hidden],
        kind=matrices[0].kind,
        share_bilinear=matrices[0] is matrices[1],
        reduction_ratio=len(fields) / (len(senet.w1) + 0.5),  # the width is rounded down
        senet_activation=senet.activation,
        activation=hidden[0].activation,
        batch_norm=hidden[0].norm is not None,
        dropout=getattr(hidden[0].dropout, "p", 0.0),
        sparse=any(getattr(c.table, "sparse", 0) for c in columns) if sparse is None else sparse,
        device=senet.w1.device,
        dtype=senet.w1.dtype,
    ).train(model.training)
    _fill_tables(ours.embedding, "tables", {c.name: c.table for c in columns})
    _fill_tables(ours.linear, "linear tables", {c.name: c.linear for c in columns if c.linear})
    for target, source, layer in zip(ours.bilinear, matrices, parts.bilinear, strict=False):
        _take(target, source.weight[: len(target)])  # "each" may have one more, which is unused
        target.requires_grad_(_learns("bilinear matrices", layer.named_parameters()))
    for target, half in zip(ours.dense, parts.first_weights(ours.columns), strict=False):
        _take(target, half)
    _take(ours.senet.reduce.weight, senet.w1)
    _take(ours.senet.expand.weight, senet.w2)
    _take(ours.bias, hidden[0].linear.bias)
    _fill_head(ours.head, hidden)
    biases = getattr(last, "bias", None), library.offset(model)
    _take(ours.head[-1].weight, getattr(last, "weight", 1.0))
    _take(ours.head[-1].bias, sum(bias for bias in biases if bias is not None))
    return ours


def _differences(library: Library, model: nn.Module) -> Iterator[str]:
    """How ours would train otherwise, where the cause is a library's default and not a choice."""
    if options := library.regulariser(model):
        yield f"add the penalty of {options} to your own loss"
    if any(type(m) is nn.PReLU and m.num_parameters == 1 for m in model.modules()):
        yield "a PReLU's one slope becomes a separately learned slope for each unit"
    linear = [column.linear for column in library.columns(model)]
    if any(linear) and None in linear:
        yield "every field joins the linear term, with weights that start at zero"


@torch.no_grad()
def _check_predictions(library: Library, model: nn.Module, ours: Any) -> None:
    fields, like = {field.name: field for field in ours.embedding.layout.fields}, ours.bias
    drawn: dict[str, Tensor] = {}

    def draw(name: str, length: int) -> Tensor:
        field, shape = fields.get(name), (PROBE_BATCH, length)[: 1 + bool(length)]
        t = torch.randint(min(getattr(field, "num_values", 2), 1000), shape, device=like.device)
        drawn[name] = t if isinstance(field, MultiValued) else t.flatten()
        drawn[name] = drawn[name].to(like.dtype) if isinstance(field, Numeric) else drawn[name]
        return t

    model, ours = (copy_with(each, lambda _, t: t).eval() for each in (model, ours))
    theirs = model(library.inputs(model, draw))
    theirs, logits = theirs["y_pred"] if isinstance(theirs, dict) else theirs, ours(drawn)
    expected = logits.sigmoid() if library.gives_probabilities(model) else logits
    tolerance = 1e-3 if like.element_size() >= 4 else 5e-2
    if not torch.allclose(theirs.flatten(), expected, tolerance, tolerance):
        raise Unfit("gatekern's FiBiNET predicts something else from the same weights")


def convert(model: nn.Module, *, sparse: bool | None = None) -> FiBiNET:
    """Copies a FiBiNET of Torch-RecHub, DeepCTR-Torch or FuxiCTR into `gatekern.models.FiBiNET`.

    The copy can use gatekern's ranker, files and sparse tables. Its predictions are checked against
    the original's on a small batch. It keeps which weights are frozen, `padding_idx`, each layer's
    dropout, and BatchNorm's statistics, `eps` and `momentum`. A constant, such as a LeakyReLU's
    slope or a missing bias, becomes a frozen parameter.

    Three things make the copy train differently, though it predicts the same, and a warning names
    them. A regulariser belongs to the library's trainer, so add it to your own loss. A PReLU with
    one slope gets a slope for each unit. A linear term over only some fields gets the other fields
    too, starting at zero.

    Args:
        model: the library's model, patched or not. It is not changed.
        sparse: whether the tables get sparse gradients. By default they do if any of `model`'s do.

    Returns:
        A `FiBiNET` that takes a mapping from column names to tensors. It gives logits `[B]`, and
        not probabilities.

    Raises:
        TypeError: `model` is not a FiBiNET of one of those libraries.
        ValueError: the model has something that gatekern's lacks, such as a hook, a Dice activation
            or DeepCTR-Torch's `DenseFeat`. The message names it.

    Example:
        >>> ids = {name: torch.randint(100, (32,)) for name in "abc"}
        >>> from torch_rechub.basic.features import SparseFeature  # doctest: +SKIP
        >>> from torch_rechub.models.ranking import FiBiNet  # doctest: +SKIP
        >>> features = [SparseFeature(name, 100, 8) for name in ids]  # doctest: +SKIP
        >>> theirs = FiBiNet(features, {"dims": [16]}).eval()  # doctest: +SKIP
        >>> ours = gatekern.convert(theirs)  # doctest: +SKIP
        >>> torch.allclose(ours(ids).sigmoid(), theirs(ids))  # doctest: +SKIP
        True
    """
    if (library := library_of(type(model))) is None:
        raise TypeError(
            "model must be a FiBiNET of Torch-RecHub, DeepCTR-Torch or FuxiCTR; "
            f"got {type(model).__name__}"
        )
    try:
        require_plain("it", model)
        check_formula(model)
        # With gradients on, a slice or a sum of weights shows whether they learn.
        device = next(model.parameters()).device
        with seeded(device), torch.inference_mode(False), torch.enable_grad():
            _check_predictions(library, model, ours := _built(library, model, sparse))
    except Unfit as error:
        raise ValueError(f"the model cannot be converted: {error}") from error
    if differences := "; ".join(_differences(library, model)):
        message = f"gatekern: the converted model predicts the same, but in training: {differences}"
        warnings.warn(message, stacklevel=2)
    return ours
