"""From another library's FiBiNET to ours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..fields.kinds import MultiValued, Numeric
from ..models.fibinet import FiBiNET
from ..nn.mlp import WITHOUT_WEIGHTS
from ..runtime import private
from ._fibinets import PROBE_BATCH, Library, Unfit, check_formula, library_of, matrices, seeded
from ._layers import excitation_of


class _Layer(NamedTuple):
    linear: nn.Linear
    norm: Any = None
    activation: str = "identity"
    slope: Any = None
    dropout: float = 0.0


def _hidden_layers(stack: Sequence[Any]) -> list[_Layer]:
    activations: dict[Any, str] = {kind: name for name, kind in WITHOUT_WEIGHTS.items()}
    layers: list[_Layer] = []
    for module in stack:
        kind = type(module)
        if kind is nn.Linear:
            layers.append(_Layer(module))
            continue
        plain = layers[-1].activation == "identity"
        if kind is nn.Dropout:
            found: dict[str, Any] = {"dropout": module.p}
        elif plain and kind is nn.BatchNorm1d and module.affine and module.track_running_stats:
            found = {"norm": module}
        elif plain and kind in (nn.PReLU, nn.LeakyReLU):
            slope = module.weight if kind is nn.PReLU else module.negative_slope
            found = {"activation": "prelu", "slope": slope}
        elif plain and (kind in activations or kind.__name__ == "Identity"):
            found = {"activation": activations.get(kind, "identity")}
        else:
            raise Unfit(f"its MLP holds a {kind.__name__}")
        layers[-1] = layers[-1]._replace(**found)
    *hidden, last = layers
    if last.linear.out_features != 1 or last != _Layer(last.linear):
        raise Unfit("its MLP does not end in a Linear with one output")
    if len({(layer.norm is None, layer.activation) for layer in hidden}) > 1:
        raise Unfit("its MLP's layers differ in their activation or BatchNorm")
    return hidden


def _copy(target: Tensor, value: Tensor | float | None) -> None:
    target.copy_(torch.as_tensor(0.0 if value is None else value))


def _fill_head(ours: Any, hidden: Sequence[_Layer], last: nn.Linear | None) -> None:
    """Each hidden layer is a Linear, a nonlinearity and dropout. The first Linear is not here."""
    for i, layer in enumerate(hidden):
        if i:
            _copy(ours.head[3 * i - 1].weight, layer.linear.weight)
            _copy(ours.head[3 * i - 1].bias, layer.linear.bias)
        after, ours.head[3 * i + 1].p = ours.head[3 * i], layer.dropout
        if layer.norm is not None:
            after.norm.load_state_dict(layer.norm.state_dict())
            after.norm.running_var += layer.norm.eps - after.norm.eps
            after = after.activation
        if layer.slope is not None:
            _copy(after.weight, layer.slope)
    _copy(ours.head[-1].weight, 1.0 if last is None else last.weight)
    _copy(ours.head[-1].bias, None if last is None else last.bias)


def _built(library: Library, model: nn.Module, sparse: bool) -> FiBiNET:
    parts, columns = library.parts(model), list(library.columns(model))
    hidden, last, count = _hidden_layers(parts.stack), parts.stack[-1], len(columns)
    if not hidden:  # our shallow form has no weights, so its Linear is a hidden layer of one unit
        hidden, last = [_Layer(last)], None
    (raw, kind), (reweighted, second_kind) = matrices(parts, count)
    reduce, expand, *biases, activation = excitation_of(parts.senet)
    if kind != second_kind or any(bias is not None for bias in biases):
        raise Unfit("its bilinear layers are of two kinds, or its SENet has a bias")
    ours: Any = FiBiNET(
        [column.field for column in columns],
        columns[0].rows.shape[1],
        [layer.linear.out_features for layer in hidden],
        kind=kind,
        share_bilinear=raw is reweighted,
        reduction_ratio=count / (len(reduce) + 0.5),
        senet_activation=activation,
        activation=hidden[0].activation,
        batch_norm=hidden[0].norm is not None,
        dropout=hidden[0].dropout,
        sparse=sparse,
        device=reduce.device,
        dtype=reduce.dtype,
    )
    for field, rows, linear in columns:
        ours.embedding.set_rows(field.name, rows)
        if linear is not None:
            ours.linear.set_rows(field.name, linear)
    for target, weight in zip(ours.bilinear, (raw, reweighted), strict=False):
        _copy(target, weight[: len(target)])  # "each" may have one more, which is unused
    for target, half in zip(ours.dense, parts.halves(ours.columns), strict=False):
        _copy(target, half)
    _copy(ours.senet.reduce.weight, reduce)
    _copy(ours.senet.expand.weight, expand)
    _copy(ours.bias, hidden[0].linear.bias)
    _fill_head(ours, hidden, last)
    if (offset := library.offset(model)) is not None:
        ours.head[-1].bias += offset
    return ours


def _check_predictions(library: Library, model: nn.Module, ours: Any) -> None:
    fields, like = {field.name: field for field in ours.embedding.layout.fields}, ours.bias
    drawn: dict[str, Tensor] = {}

    def draw(name: str, length: int) -> Tensor:
        field, shape = fields.get(name), (PROBE_BATCH, length)[: 1 + bool(length)]
        t = torch.randint(min(getattr(field, "num_values", 2), 1000), shape, device=like.device)
        drawn[name] = t if isinstance(field, MultiValued) else t.flatten()
        drawn[name] = drawn[name].to(like.dtype) if isinstance(field, Numeric) else drawn[name]
        return t

    theirs = model(library.inputs(model, draw))
    theirs, logits = theirs["y_pred"] if isinstance(theirs, dict) else theirs, ours(drawn)
    expected = logits.sigmoid() if library.squashes(model) else logits
    tolerance = 1e-3 if like.element_size() >= 4 else 5e-2
    if not torch.allclose(theirs.flatten(), expected, tolerance, tolerance):
        raise Unfit("it predicts otherwise than its weights do in gatekern's FiBiNET")


@torch.no_grad()
def convert(model: nn.Module, *, sparse: bool = False) -> FiBiNET:
    """A `gatekern.models.FiBiNET` with a copy of the weights of another library's.

    It knows those of Torch-RecHub, DeepCTR-Torch and FuxiCTR. The result takes columns by name, and
    gives logits where they give probabilities. What it could not compute raises `ValueError`.

    Example:
        >>> gatekern.convert(torch.nn.Linear(4, 4))
        Traceback (most recent call last):
        TypeError: model must be a FiBiNET of Torch-RecHub, DeepCTR-Torch or FuxiCTR; got Linear
    """
    if (library := library_of(type(model))) is None:
        raise TypeError(
            "model must be a FiBiNET of Torch-RecHub, DeepCTR-Torch or FuxiCTR; "
            f"got {type(model).__name__}"
        )
    try:
        if private.has_hooks(model) or "forward" in vars(model):
            raise Unfit("it has hooks or a forward of its own")
        check_formula(library, model)
        with seeded(next(model.parameters()).device):
            ours = _built(library, model, sparse).eval()
            _check_predictions(library, private.replica(model, lambda _, t: t).eval(), ours)
    except Unfit as error:
        raise ValueError(f"the model cannot be converted: {error}") from error
    return ours.train(model.training)
