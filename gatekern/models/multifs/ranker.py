"""The ranker of MultiFS and of its compact model. Only the request's own tower runs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...fields.layout import Inputs
from ...nn.linear import Embedded
from ...runtime import checks, tracing
from ...serving.engine import Slot
from ...serving.ranker import ModelRanker, check_request
from ...serving.writer import Unsupported, Writer, joined, stock
from .towers import DCN, DNN, DeepFM, is_built_in, run_tower


@tracing.leaf
def _one_row(scenario: Any) -> Any:
    if isinstance(scenario, Tensor) and scenario.shape != (1,):
        raise checks.wrong_shape("a ranker's scenario", scenario, "[1]")
    return scenario


def _is_one_number(scenario: Any) -> bool:
    if type(scenario) is not Tensor or not scenario.is_cpu:
        return False
    return scenario.shape == (1,) and scenario.dtype in checks.INTEGERS


def _may_choose_tower(scenario: Any) -> bool:
    """Whether the host may read `scenario`, and so run only its tower.

    On a GPU the reading waits for the device, which a compiled or captured graph cannot do.
    """
    if not isinstance(scenario, Tensor) or tracing.mode() == "jit":
        return False
    eager = scenario.is_cuda and tracing.mode() == "eager"
    return scenario.is_cpu or (eager and not tracing.is_captured(scenario))


class MultiFSRanker(ModelRanker):
    """`ranker(inputs, scenario)`, where `scenario` is `[1]`. A model of one scenario needs none.

    Both models offer `_is_plain`, `_table_of` for the engine, and `_tower_inputs` for plain ops.
    """

    def forward(self, inputs: Inputs, scenario: Tensor | None = None) -> Tensor:
        """Scores one request's items with its scenario's tower.

        Args:
            inputs: a mapping from field names to tensors, with one row for each request field and N
                rows for the others.
            scenario: `[1]`. A compact model of one scenario does not need it.

        Returns:
            The logits, `[N]`, without a gradient.
        """
        logits = None
        if scenario is None:
            logits = self._natively(inputs, getattr(self.model, "scenario", None))
        elif tracing.mode() == "eager" and _is_one_number(scenario):
            logits = self._natively(inputs, int(scenario))
        return self._in_plain_ops(inputs, scenario).detach() if logits is None else logits

    def _in_plain_ops(self, inputs: Inputs, scenario: Tensor | None = None) -> Tensor:
        model: Any = self.model
        inputs, scenario = check_request(inputs, self.request_fields, True), _one_row(scenario)
        if not ((scenario is None or _may_choose_tower(scenario)) and model._is_plain()):
            return model(inputs, scenario)
        # One tower has all of the rows. A graph cannot know which, so there the rest run on none.
        parts = list(zip(model.towers, model._tower_inputs(inputs, scenario), strict=True))
        if tracing.mode() == "eager" and len(parts) > 1:
            parts = [(tower, x) for tower, x in parts if len(x.vectors)] or parts
        return torch.cat([self._run_tower(tower, x) for tower, x in parts])

    def _run_tower(self, tower: Any, x: Embedded) -> Tensor:
        if not (isinstance(x, Embedded) and is_built_in(tower)):  # under torch.fx, x is a proxy
            return run_tower(tower, x)
        logits = tower.output(self._stack(tower.hidden, x.vectors))
        return tower.beside(x.vectors, logits).squeeze(1)

    def _scenarios(self) -> Iterable[int | None]:
        own = getattr(self.model, "scenario", None)
        return range(len(self.model.towers)) if own is None else [own]

    def _write(self, w: Writer, scenario: int | None) -> Slot:
        model = self.model
        if not model._is_plain():
            raise Unsupported
        tower = stock(model.towers[scenario if len(model.towers) > 1 else 0], DNN, DeepFM, DCN)
        table, width = model._table_of(scenario)
        x = w.fields(model.layout.places, width, {0: table}, {})
        logits = w.layers(x, [tower.hidden, tower.output])
        if isinstance(tower, DeepFM):
            logits = w.pointwise(logits, plus=w.layers(x, [tower.linear]))
            return w.pointwise(logits, plus=_write_fm(w, x))
        if isinstance(tower, DCN):
            return w.pointwise(logits, plus=_write_cross(w, tower, x))
        return logits


def _write_fm(w: Writer, x: Sequence[Slot]) -> Slot:
    """Half of the square of the fields' sum, less the sum of their squares."""
    total = w.linear(x, torch.eye(x[0].width, dtype=torch.float32).repeat(1, len(x)))
    sides = [joined([s for s in x if s.per_item == side]) for side in {s.per_item for s in x}]
    squares = [w.pointwise(s, times=s, out=w.slot(s.width, s.per_item)) for s in (total, *sides)]
    halves = torch.tensor(
        [[0.5] * total.width + [-0.5] * total.width * len(x)], dtype=torch.float32
    )
    return w.linear(squares, halves)


def _write_cross(w: Writer, tower: Any, x: Sequence[Slot]) -> Slot:
    """After l cross layers the vector is `a_l * x + c_l`, where c_l is the sum of their biases.

    So `w . vector = a_l * (w . x) + w . c_l`, which is what the next layer adds to the scalar a_l.
    """
    layers = [stock(layer, nn.Linear) for layer in (*tower.cross, tower.cross_output)]
    if any(layer.bias is not None or len(layer.weight) != 1 for layer in layers):
        raise Unsupported
    weight = torch.cat([layer.weight for layer in layers])
    biases = torch.cat([torch.zeros_like(weight[:1]), tower.cross_bias.cumsum(0)])
    dots, offsets = w.linear(x, weight), w.constant((weight * biases).sum(1))
    a = w.constant(weight.new_ones(1))
    for i in range(len(layers)):
        product = w.pointwise(dots.part(i, 1), times=a, plus=offsets.part(i, 1))
        a = w.pointwise(product, plus=a, out=w.slot(1, product.per_item))
    return product
