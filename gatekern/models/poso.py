"""POSO (Dai et al., arXiv 2108.04690): a model whose layers are gated by a code of a few fields."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.kinds import Field, for_second_table
from ..fields.layout import Inputs
from ..fields.places import Place
from ..io import warm_start
from ..io.config import configured
from ..nn._edits import is_plain
from ..nn.linear import Embedded, flat, through
from ..nn.mlp import MLP
from ..nn.poso import POSOMLP, POSOGate
from ..nn.poso_mmoe import POSOMMoE
from ..runtime import tracing
from ..runtime.checks import Device, Factory, check_positive
from ..runtime.tracing import leaf
from ..serving.engine import Slot
from ..serving.ranker import ModelRanker, Ranker, check_request, with_ranker
from ..serving.writer import Unsupported, Writer, stock
from .embedding import FieldEmbedding, embed, reordered
from .field_model import FieldModel

FEWEST_SAMPLES = 64  # In a smaller batch, finding the distinct codes costs more than it saves.
MOST_LISTED = 256  # Where the host cannot see the batch, the gates run for up to so many codes.


@leaf
def _columns(inputs: Inputs, places: tuple[int, ...]) -> Any:
    """The code's fields out of `[B, F]` ids. A mapping may keep its other fields."""
    return reordered(inputs, places) if isinstance(inputs, Tensor) else inputs


def _groups(x: Embedded, places: Sequence[Place]) -> tuple[Tensor, int] | None:
    """A number for each sample's code, `[B]`, and how many codes there are. None if too many."""
    kinds, batch = {p.kind for p in places}, x.vectors.shape[0]
    if x.ids is None or (x.scales is not None and x.scales.requires_grad):
        return None
    group = torch.zeros_like(x.ids[:, 0], dtype=torch.int64)
    if not (x.ids.is_cpu and tracing.mode() == "eager"):  # so number every possible code
        count = math.prod([p.rows for p in places])
        if kinds != {"Categorical"} or count > MOST_LISTED or batch == 1:
            return None
        for p, rows in zip(places, x.ids.unbind(1), strict=True):
            group = group * p.rows + (rows - p.start)
        return group, count
    if not kinds <= {"Categorical", "Numeric"} or batch < FEWEST_SAMPLES:
        return None
    for key in (*x.ids.T, *([] if x.scales is None else x.scales.T)):
        values = key.unique(return_inverse=True)[1]
        distinct, group = (group * batch + values).unique(return_inverse=True)
    return (group, len(distinct)) if 4 * len(distinct) <= 3 * batch else None


def _codes(embedding: Any, inputs: Inputs, grouped: bool) -> tuple[Tensor, Tensor | None]:
    """`code` and `group` for POSO's layers, so that the gates run once for each distinct code."""
    x = embed(embedding, inputs, factored=grouped)
    found = _groups(x, embedding.layout.places) if grouped and x.ids is not None else None
    if found is None:
        return flat(x), None
    # The last sample of each code stands for it, and takes the gradient of them all. A code that no
    # sample has reads a row of zeros, which comes first.
    group, count = found
    numbers = torch.arange(1, group.shape[0] + 1, device=group.device)
    last = group.new_zeros(count).scatter_reduce(0, group, numbers, "amax")
    return F.pad(flat(x), (0, 0, 1, 0))[last], group


def _code_and_fields(code: int, width: int, fields: Sequence[Any]) -> list[Any]:
    """Labels for the inputs of a gate with context: the code, and then each field's elements."""
    return [*range(code), *product(fields, range(width))]


@with_ranker
@configured
class POSO(FieldModel):
    """POSO (Dai et al., arXiv 2108.04690), a click model for rare groups, such as new users.

    A plain MLP learns to ignore a rare feature such as is-new-user. POSO embeds such fields as a
    personalisation code, and multiplies each hidden layer by gates that it computes from that code:

        h = activation(Linear(h)) * 2 * sigmoid(gate(code))

    With several tasks it is a mixture of experts (MMoE), in which the code gates each expert's
    result.

    Args:
        fields: all of the model's fields, including the code's.
        embedding_dim: D, the width of each field's vector. A field with another `dim` is projected
            to D.
        code_fields: the names of the fields that drive the gates. Choose few and coarse ones,
            because the gates run once for each distinct code.
        hidden_dims: the widths of the MLP's hidden layers, or with several tasks of each expert's.
        num_tasks: the number of logits for each sample.
        num_experts: the number of experts. It is used only with several tasks.
        code_dim: the width of each code field's vector in the code, which has its own table.
        gate_hidden_dim: the width of each gate's hidden layer.
        context: whether the gates also read all fields' embeddings, detached, as in PEPNet. They
            then run once for each sample.
        activation: the hidden layers' activation: "relu", "prelu" (a learned slope for each unit),
            "gelu", "silu", "tanh", "sigmoid" or "identity".
        batch_norm: whether a BatchNorm comes before each activation. In training, a batch of fewer
            than two rows uses the running statistics and does not update them.
        dropout: the dropout rate after each activation.
        sparse: whether the embedding tables get sparse gradients, as in `nn.Embedding`.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Example:
        >>> from gatekern.models import POSO, Categorical
        >>> fields = [Categorical("item", 100), Categorical("is_new", 2)]
        >>> model = POSO(fields, 8, code_fields=["is_new"], hidden_dims=[32])
        >>> model({"item": torch.randint(100, (50,)), "is_new": torch.randint(2, (50,))}).shape
        torch.Size([50])
    """

    def __init__(
        self,
        fields: Sequence[Field],
        embedding_dim: int,
        code_fields: Sequence[str],
        hidden_dims: Sequence[int] = (256, 128),
        *,
        num_tasks: int = 1,
        num_experts: int = 4,
        code_dim: int = 8,
        gate_hidden_dim: int = 32,
        context: bool = False,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(num_tasks=num_tasks, code_dim=code_dim)
        factory = Factory(device=device, dtype=dtype)
        self.embedding = FieldEmbedding(fields, embedding_dim, sparse=sparse, **factory)
        if isinstance(code_fields, str) or not code_fields:
            raise ValueError(f"code_fields must be a list of names; got {code_fields!r}")
        names = [p.name for p in self.embedding.layout.places]
        self._code_places = tuple(
            names.index(p.name) for p in self.embedding.layout.chosen(code_fields)
        )
        own = [for_second_table(fields[i], fields) for i in self._code_places]
        self.codes = FieldEmbedding(own, code_dim, init_std=1.0, sparse=sparse, **factory)
        self.codes._auxiliary, self.context = True, context
        width, code_width = len(fields) * embedding_dim, len(own) * code_dim
        self._sizes = code_width, embedding_dim
        options: dict[str, Any] = {
            "context_dim": width if context else 0,
            "gate_hidden_dim": gate_hidden_dim,
            "activation": activation,
            "batch_norm": batch_norm,
            "dropout": dropout,
            **factory,
        }
        self.body: Any = (
            POSOMLP(width, hidden_dims, code_width, **options)
            if num_tasks == 1
            else POSOMMoE(width, hidden_dims, num_experts, num_tasks, code_width, **options)
        )
        self.heads = nn.ModuleList(
            nn.Linear(hidden_dims[-1], 1, **factory) for _ in range(num_tasks)
        )

    def _axes(self) -> Mapping[str, warm_start.Axes]:
        first = [
            name
            for name, _ in self.named_modules()
            if name in ("body.layers.0", "body.tasks")
            or (name.startswith("body.experts.") and name.split(".")[3:] == ["0"])
        ]
        gates = [name for name, _ in self.named_modules() if name.endswith(".hidden")]
        of_fields = {k: axis for name in first for k, axis in warm_start.linear(name).items()}
        of_code = {k: axis for name in gates for k, axis in warm_start.linear(name).items()}
        if self.context:  # the gates read the code, and then the fields
            of_code = {f"{name}.weight": None for name in gates}
            for name in gates:
                of_fields |= warm_start.linear(name, partial(_code_and_fields, *self._sizes))
        return {"embedding.": of_fields, "codes.": of_code}

    def forward(self, inputs: Inputs) -> Tensor:
        """Computes each sample's logit for each task.

        Args:
            inputs: a mapping from field names to tensors, such as `encode` gives. A `Categorical`
                or `Numeric` field is `[B]`, a `MultiValued` one `[B, L]` and a `Dense` one
                `[B, dim]`. A field with one row is repeated for the whole batch, and other keys are
                ignored. If every field is `Categorical`, a tensor of ids `[B, F]` works too.

        Returns:
            The logits: `[B]` for one task, and `[B, num_tasks]` for several.

        Raises:
            ValueError: a field is missing or has the wrong shape.
            IndexError: an id is out of range in a field with `unknown="raise"`.
        """
        x = embed(self.embedding, inputs)
        code, group = _codes(self.codes, _columns(inputs, self._code_places), not self.context)
        rows = flat(x)  # what a hook on the body expects
        given = x if is_plain(self.body, POSOMLP, POSOMMoE) else rows
        return self._logits(self.body(given, code, group, rows if self.context else None))

    def _logits(self, h: Tensor) -> Tensor:
        if len(self.heads) == 1:
            return through(self.heads[0], h).squeeze(1)
        return torch.cat([through(head, h[:, t]) for t, head in enumerate(self.heads)], 1)

    def ranker(self, request_fields: Iterable[str]) -> Ranker:
        """Makes a frozen copy of the model that quickly scores many items for one request.

        Args:
            request_fields: the names of the fields that are the same for all items of a request,
                such as the user's.

        Returns:
            A `Ranker`, which gives logits `[N]` or `[N, num_tasks]` for N items. Further training
            does not change it.
        """
        return POSORanker(self, request_fields)


class POSORanker(ModelRanker):
    """POSO's ranker.

    The request's fields pass the first layer once, and its code passes each gate once.
    """

    def _in_plain_ops(self, inputs: Inputs) -> Tensor:
        model, inputs = self.model, check_request(inputs, self.request_fields, True)
        body = model.body
        if not (is_plain(model, POSO) and is_plain(model.embedding, FieldEmbedding)):
            return model(inputs)
        x = model.embedding(inputs)
        code, group = _codes(model.codes, inputs, not model.context)
        given = code, group, x.flatten(1) if model.context else None
        if is_plain(body, POSOMLP):
            h = x
            for i, layer in enumerate(body.layers):
                h = layer(h) if i else self._first_layer(layer, x)
                h = body.dropout(body._gated(i, h, *given))
        elif is_plain(body, POSOMMoE) and all(is_plain(expert, MLP) for expert in body.experts):
            experts = [self._stack(expert, x) for expert in body.experts]
            h = body._mixed(torch.stack(experts, 1), x.flatten(1), *given)
        else:
            h = body(x.flatten(1), *given)
        return model._logits(h)

    def _write(self, w: Writer, scenario: int | None) -> Slot:
        model = stock(self.model, POSO)
        x = w.embedded(model.embedding)
        code = w.embedded(model.codes) + (x if model.context else [])
        heads = [stock(head, nn.Linear) for head in model.heads]
        if isinstance(model.body, POSOMMoE):
            return _write_mixture(w, stock(model.body, POSOMMoE), x, code, heads)
        body: Any = stock(model.body, POSOMLP)
        for i, (layer, gate) in enumerate(zip(body.layers, body.gates, strict=True)):
            h = w.layers(x, [layer, *body.unfused[i : i + 1], body.dropout])
            x = [w.pointwise(h, gate.activation, times=_write_gate(w, gate, code, gate.scale))]
        return w.layers(x, heads[:1])


def _write_gate(w: Writer, gate: Any, code: Sequence[Slot], scale: float) -> Slot:
    hidden = w.pointwise(w.layers(code, [stock(gate, POSOGate).hidden]), "relu")
    logits = w.layers([hidden], [gate.output])
    return w.pointwise(
        logits, "sigmoid", times=w.constant(torch.full([logits.width], scale, dtype=torch.float32))
    )


def _write_mixture(
    w: Writer, body: POSOMMoE, x: Sequence[Slot], code: Sequence[Slot], heads: Sequence[nn.Linear]
) -> Slot:
    """Writes POSOMMoE and its T heads.

    A head is linear, so it can read each of the E experts before they are mixed. Each task then
    mixes E numbers, and not E vectors of H.
    """
    count, tasks = len(body.experts), len(heads)
    if any(head.bias is None or head.weight.shape != (1, heads[0].in_features) for head in heads):
        raise Unsupported
    *experts, logits = w.branches(x, [*body.experts, body.tasks])
    each = torch.eye(count, dtype=torch.float32)
    read = w.linear(experts, torch.cat([torch.kron(each, head.weight) for head in heads]))
    gates = w.linear([_write_gate(w, body.gate, code, body.scale)], each.repeat(tasks, 1))
    shares = w.by_group(logits, count, "softmax")
    mixed = w.pointwise(w.pointwise(read, times=gates), times=shares)
    sums = torch.eye(tasks, dtype=torch.float32).repeat_interleave(count, 1)
    return w.linear([mixed], sums, torch.cat([head.bias for head in heads]))
