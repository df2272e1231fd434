"""POSO (Dai et al., arXiv 2108.04690).

The distinct codes in a batch, so that POSO's gates run once for each.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..fields.kinds import Dense, Field
from ..fields.layout import Inputs
from ..fields.lookup import constants
from ..io import warm_start
from ..io.config import configured
from ..nn._edits import is_plain
from ..nn.poso import POSOMLP
from ..nn.poso_mmoe import POSOMMoE
from ..runtime import tracing
from ..runtime.checks import Device, Factory, check_positive
from ..runtime.tracing import leaf
from .embedding import FieldEmbedding, unshared
from .field_model import FieldModel
from .requests import first_layer_for

_BODIES = POSOMLP, POSOMMoE


def _code_and_fields(code: int, width: int, fields: Sequence[Any]) -> list[Any]:
    return [*range(code), *product(fields, range(width))]


@configured
class POSO(FieldModel):
    """An MLP on all fields, whose every layer is gated by a code of a few: logits `[B]`.

    With several tasks it is a mixture of such experts, and gives `[B, num_tasks]`. The gates run
    once for each distinct code.

    Args:
        fields: as in `FieldEmbedding`.
        embedding_dim: D.
        code_fields: the names of the fields that drive the gates, such as is-new-user. For that,
            each has a second table, of width `code_dim`.
        hidden_dims: the widths of the MLP, or of each expert.
        num_experts: with several tasks.
        gate_hidden_dim: as in `POSOMLP` and `POSOMMoE`.
        context: the gates also read all fields, detached, as in PEPNet. They then run per sample.
        activation: as in `FiBiNET`, and so are the next three.

    Example:
        >>> from gatekern.models import POSO, Categorical
        >>> model = POSO([Categorical("item", 100), Categorical("new", 2)], 8, ["new"], [32])
        >>> model({"item": torch.arange(50), "new": torch.tensor([1])}).shape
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
        own = [unshared(fields[i], fields) for i in self._code_places]
        own = [f if isinstance(f, Dense) else replace(f, dim=None) for f in own]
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
        if self.context:  # they read the code, and then the fields
            of_code = {f"{name}.weight": None for name in gates}
            for name in gates:
                of_fields |= warm_start.linear(name, partial(_code_and_fields, *self._sizes))
        return {"embedding.": of_fields, "codes.": of_code}

    def forward(self, inputs: Inputs) -> Tensor:
        x = self.embedding(inputs)
        code, group = codes_of(self.codes, inputs, self._code_places, not self.context)
        first = (
            first_layer_for(self.embedding, inputs, x) if is_plain(self.body, *_BODIES) else None
        )
        x = x.flatten(1)
        given = x, code, group, x if self.context else None
        h = self.body(*given) if first is None else self.body._run(*given, first)
        if len(self.heads) == 1:
            return self.heads[0](h).squeeze(1)
        return torch.cat([head(h[:, t]) for t, head in enumerate(self.heads)], 1)


FEWEST_SAMPLES = 64  # under this, finding the codes costs more than it saves
MOST_LISTED = 256  # codes, where the host cannot see which ones came


@leaf
def _columns(inputs: Inputs, places: tuple[int, ...]) -> Any:
    if isinstance(inputs, Tensor):
        return inputs.index_select(1, constants((places,), inputs.device)[0])
    return inputs


def _found(keys: Sequence[Tensor]) -> tuple[Tensor, int]:
    group = torch.zeros_like(keys[0], dtype=torch.int64)
    for key in keys:
        distinct, group = (group * len(key) + key.unique(return_inverse=True)[1]).unique(
            return_inverse=True
        )
    return group, len(distinct)


def _listed(rows: Tensor, places: Sequence[Any]) -> tuple[Tensor, int]:
    group = torch.zeros_like(rows[:, 0])
    for p, column in zip(places, rows.unbind(1), strict=True):
        group = group * p.rows + (column - p.start)
    return group, math.prod([p.rows for p in places])


def codes_of(
    embedding: Any, inputs: Inputs, places: tuple[int, ...], grouped: bool
) -> tuple[Tensor, Tensor | None]:
    """`code` and `group` for POSO's layers. `places` are the code's among `[B, F]` ids."""
    inputs = _columns(inputs, places)
    if not (
        grouped and is_plain(embedding, FieldEmbedding) and isinstance(inputs, Mapping | Tensor)
    ):
        return embedding(inputs).flatten(1), None
    own = embedding.layout.places
    columns: list[Any] = [inputs] if isinstance(inputs, Tensor) else [inputs[p.name] for p in own]
    kinds = {p.kind for p in own}
    if not all(isinstance(t, Tensor) and not t.requires_grad for t in columns):
        return embedding(inputs).flatten(1), None
    visible = columns[0].is_cpu and tracing.mode() == "eager"
    if visible:
        possible = kinds <= {"Categorical", "Numeric"} and max(map(len, columns)) >= FEWEST_SAMPLES
    else:
        possible = kinds == {"Categorical"} and math.prod([p.rows for p in own]) <= MOST_LISTED
        possible = possible and any([t.shape[0] != 1 for t in columns])
    if not possible:
        return embedding(inputs).flatten(1), None
    x, rows, numbers = embedding._factors(inputs)
    if numbers is not None:
        x = (x * numbers.unsqueeze(2)).to(x.dtype)
    if visible:
        keys = [(numbers if p.kind == "Numeric" else rows)[:, i] for i, p in enumerate(own)]
        group, count = _found(keys)
        if 4 * count > 3 * len(group):
            return x.flatten(1), None
    else:
        group, count = _listed(rows, own)
    # One sample stands for each code, and takes the gradient of them all. An absent code is zeros.
    order = torch.arange(1, group.shape[0] + 1, device=group.device)
    chosen = group.new_zeros(count).scatter_reduce(0, group, order, "amax")
    return torch.cat([x.new_zeros(1, *x.shape[1:]), x]).flatten(1)[chosen], group
