"""A selected MultiFS model with only the rows that it uses, which may be stored in fewer bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...fields.kinds import Field
from ...fields.layout import FieldLayout, Inputs
from ...io.config import configured, copied
from ...io.held import Held
from ...nn._edits import is_plain
from ...nn.linear import Embedded
from ...nn.mlp import Stack
from ...ops.common import compute_type
from ...runtime import checks, tracing
from ...runtime.checks import Device, Factory
from ...serving.ranker import Ranker, with_ranker
from ...serving.writer import Table
from ..field_model import FieldModel, Ids
from .ranker import MultiFSRanker
from .routing import Route, pads, route_batch, run_towers, with_scenario
from .towers import TowerFactory, build_towers, probe_outputs, run_tower

_LEVELS = 127
_CHUNK = 1 << 16  # ids in one lookup


@torch.no_grad()
def kept_rows(table: nn.Module, kept: Tensor, scenarios: Sequence[int], fields: int) -> Tensor:
    """A row of zeros, and then the rows that `kept [V, len(scenarios)]` names.

    They come from the table's forward, so that its hooks and parametrisations count. A hook that
    makes a row depend on the scenario or the field cannot be kept, and raises.
    """
    table, rows = copied(table, {id(p): p for p in table.parameters()}).eval(), []
    for ids in torch.arange(len(kept), device=kept.device).split(_CHUNK):
        # The ids are looked up in each scenario, and once more with each in the next field.
        batch = F.pad(ids, (0, -len(ids) % fields)).view(-1, fields)
        found = [
            table(each, torch.full_like(each[:, 0], k), return_shared=False, return_penalties=False)
            for k, each in [*((k, batch) for k in scenarios), (scenarios[0], batch.roll(1, 1))]
        ]
        found[-1] = found[-1].roll(-1, 1)
        *each, moved = (t.flatten(0, 1)[: len(ids)] for t in found)
        vectors = torch.zeros_like(moved)
        for t, on in zip(each, kept[ids].unbind(1), strict=True):
            vectors = torch.where(on.unsqueeze(1), t, vectors)
        for t, on in zip([*each, moved], kept[ids][:, [*range(len(each)), 0]].T, strict=True):
            if not torch.allclose(t, vectors * on.unsqueeze(1), equal_nan=True):
                raise RuntimeError(
                    "compact() needs a table that gives each kept id one row, in every scenario "
                    "and field, and each dropped id zeros. A hook or a wrapper on model.embedding "
                    "does otherwise: remove it first."
                )
        rows.append(vectors[kept[ids].any(1)])
    return torch.cat([rows[0].new_zeros(1, rows[0].shape[1]), *rows])


def pack(weight: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """The rows in `dtype`, and a scale if that is narrower. The scale keeps the model's dtype."""
    if dtype in (None, weight.dtype):
        return weight, None
    if dtype not in (torch.float16, torch.int8):
        raise ValueError(f"dtype must be torch.float16, torch.int8 or the table's; got {dtype!r}")
    if not (weight.half() if dtype == torch.float16 else weight).isfinite().all():
        raise ValueError(f"{dtype} cannot hold these rows, which reach {float(weight.abs().max())}")
    if dtype == torch.float16:
        return weight.half(), weight.new_ones(1)
    # The scale is the row's largest magnitude. A 127th of that could underflow in a float16 model.
    scale = weight.abs().amax(1, keepdim=True)
    precise = weight.to(compute_type(weight))
    return (precise / scale).nan_to_num_(0).mul_(_LEVELS).round_().to(torch.int8), scale


@tracing.leaf
def look_up_packed(rows: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """The `rows` of a table that `pack` stored, in the model's dtype.

    Only the rows looked up are widened, so an exported table stays as small.
    """
    vectors = F.embedding(rows, weight)
    if scale is None:
        return vectors
    if weight.dtype != torch.int8:
        return vectors.to(scale.dtype) * scale
    return vectors.to(scale.dtype) / _LEVELS * F.embedding(rows, scale)


@tracing.leaf
def _embed_one(
    layout: FieldLayout,
    inputs: Inputs,
    scenario: Tensor | None,
    own: int,
    row_of: Tensor,
    weight: Tensor,
    scale: Tensor | None,
) -> Embedded:
    """The fields for a model of the one scenario `own`, which any `scenario` must hold."""
    lookup = layout.locate(inputs, weight)
    if scenario is not None:
        lookup, scenario = with_scenario(lookup, scenario)
    rows = row_of[lookup.rows].long()
    if scenario is not None:
        foreign = scenario.ne(own)
        if (known := checks.readable(foreign)) is not None and known.any():
            raise IndexError(
                f"scenario holds {int(scenario[foreign][0])}, "
                f"and this model holds only scenario {own}"
            )
        rows = rows.masked_fill(foreign.unsqueeze(1), weight.shape[0])  # fails the lookup
    vectors = lookup.pool(look_up_packed(rows, weight, scale))
    return Embedded(vectors, lookup.ids())


@tracing.leaf
def _rows(ids: Tensor, scenario: Tensor, row_of: Tensor, kept: Tensor) -> Tensor:
    """Each id's row of the compact table, or row 0 where its sample's scenario dropped it."""
    rows = row_of[ids].long()
    return rows * kept[rows, scenario.unsqueeze(1)]


@with_ranker
@configured
class CompactMultiFS(FieldModel):
    """A frozen MultiFS model with only the selected rows. It still takes the original ids.

    Get one from `MultiFS.compact` or `load`, which call the constructor and fill the tensors.

    `row_of [V]` gives each original id's row of `weight`. Row 0 is zeros, and stands for all
    dropped ids. `kept [num_rows, K]` says which scenarios use each row, and a model of one scenario
    has none. Rows stored as int8 stand for `weight / 127 * scale`.

    Args:
        fields: the original model's fields.
        embedding_dim: D, the width of the rows.
        num_rows: the number of kept rows, plus one for the row of zeros.
        num_towers: K, or 1 for a model of one scenario.
        tower: "dnn", "deepfm", "dcn", or the function that built the original towers.
        hidden_dims: the widths of a built-in tower's hidden layers.
        activation: the name of those layers' activation.
        batch_norm: whether a BatchNorm comes before each activation.
        dropout: the dropout rate after each activation, which has no effect in eval mode.
        scenario: the one scenario that the model holds, or None if it holds all.
        row_dtype: "float16" or "int8", or None for rows in `dtype`.
        device: the device of the tensors.
        dtype: the dtype in which the model computes.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical("user", 100)], 8, num_scenarios=2, hidden_dims=[16])
        >>> model.embedding.gates.data[10:] = -1  # as a search might leave them
        >>> _ = model.select()
        >>> small = model.compact(dtype=torch.int8)
        >>> small.weight.shape  # ten kept rows, and the row of zeros
        torch.Size([11, 8])
        >>> small({"user": torch.tensor([3, 99])}, torch.tensor([0, 1])).shape
        torch.Size([2])
    """

    _ATTRIBUTES: ClassVar = {"scenario": "scenario", "row_dtype": "row_dtype"}

    def __init__(
        self,
        fields: Sequence[Field],
        embedding_dim: int,
        num_rows: int,
        num_towers: int,
        tower: str | TowerFactory,
        hidden_dims: Sequence[int] = (),
        *,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        scenario: int | None = None,
        row_dtype: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory = Factory(device=device, dtype=dtype)
        self.scenario, self.row_dtype = scenario, row_dtype
        self.layout = FieldLayout(fields, embedding_dim)
        index_type = torch.int32 if num_rows <= 2**31 else torch.int64
        held = {"row_of": torch.zeros(self.layout.table_rows[0], dtype=index_type, device=device)}
        if scenario is None:
            held["kept"] = torch.zeros(num_rows, num_towers, dtype=torch.bool, device=device)
        weight = torch.zeros(num_rows, embedding_dim, **factory)
        self.scale: nn.Parameter | None
        if row_dtype is None:
            self.weight, self.scale = nn.Parameter(weight), None
        else:
            held["weight"] = weight.to(getattr(torch, row_dtype))
            self.scale = nn.Parameter(weight.new_ones((num_rows, 1) if row_dtype == "int8" else 1))
        self.held = nn.ModuleDict({name: Held(t) for name, t in held.items()})
        sizes, stack = (len(fields), embedding_dim), Stack(activation, batch_norm, dropout)
        self.towers = build_towers(tower, num_towers, sizes, hidden_dims, stack, factory)
        for parameter in self.eval().parameters():
            parameter.requires_grad = False  # lazy ones refuse requires_grad_

    def __getattr__(self, name: str) -> Any:
        if name in ("row_of", "kept") or (name == "weight" and vars(self).get("row_dtype")):
            return getattr(self.held, name).value
        return super().__getattr__(name)

    def forward(self, inputs: Inputs, scenario: Tensor | None = None) -> Tensor:
        """Computes each sample's logit in its scenario.

        Args:
            inputs: a mapping from field names to tensors, such as `encode` gives. A `Categorical`
                or `Numeric` field is `[B]`, and a `MultiValued` one `[B, L]`. A field with one row
                is repeated for the whole batch, and other keys are ignored. If every field is
                `Categorical`, a tensor of ids `[B, F]` works too.
            scenario: `[B]` integers, or `[1]` for the whole batch. A model of one scenario does not
                need it.

        Returns:
            The logits, `[B]`.

        Raises:
            TypeError: the model holds every scenario, and `scenario` is not given.
            IndexError: the model does not hold a sample's scenario, or an id is out of range in a
                field with `unknown="raise"`.
        """
        if self.scenario is not None:
            return run_tower(self.towers[0], self._tower_inputs(inputs, scenario)[0])
        route, parts = self._routed(inputs, scenario, padded := pads(self.towers, scenario))
        return route.restore(run_towers(self.towers, parts, route if padded else None))

    def _routed(
        self, inputs: Inputs, scenario: Tensor | None, padded: bool
    ) -> tuple[Route, list[Embedded]]:
        count = len(self.towers)
        route = route_batch(self.layout, inputs, scenario, count, padded, True, self.weight)
        rows = _rows(route.rows, route.scenario, self.row_of, self.kept)
        return route, route.split(look_up_packed(rows, self.weight, self.scale))

    def _tower_inputs(self, inputs: Inputs, scenario: Tensor | None) -> list[Embedded]:
        """The fields of each tower's own samples."""
        if self.scenario is None:
            return self._routed(inputs, scenario, False)[1]
        table = self.row_of, self.weight, self.scale
        return [_embed_one(self.layout, inputs, scenario, self.scenario, *table)]

    def ranker(self, request_fields: Iterable[str]) -> Ranker:
        """Makes a frozen copy of the model that quickly scores many items for one request.

        Args:
            request_fields: the names of the fields that are the same for all items of a request,
                such as the user's.

        Returns:
            A `Ranker`. Call it as `ranker(inputs, scenario)`, with a `scenario` of shape `[1]`, for
            the logits `[N]` of N items. A model of one scenario needs no `scenario`.
        """
        return MultiFSRanker(self, request_fields)

    def _is_plain(self) -> bool:
        return is_plain(self, CompactMultiFS)

    def _table_of(self, scenario: int) -> tuple[Table, int]:
        """For the ranker's engine: the table as this scenario reads it, and D."""
        weight: Tensor = self.weight
        width = weight.shape[1]
        scale = self.kept[:, scenario].float() if self.scenario is None else None
        if self.scale is not None:
            own = self.scale.flatten().expand(len(weight))
            own = own / _LEVELS if weight.dtype == torch.int8 else own.contiguous()
            scale = own if scale is None else own * scale
        if weight.dtype == torch.int8:  # the engine reads four values as an int32
            weight = (F.pad(weight, (0, -width % 4)) if width % 4 else weight).view(torch.int32)
        return Table(weight, self.row_of, scale), width

    def _holders(self) -> Iterator[tuple[FieldLayout, nn.Module]]:
        yield self.layout, self

    def rows(self, name: str, ids: Ids = None) -> Tensor:
        """Reads a field's rows by their original ids.

        Args:
            name: the field's name.
            ids: `[N]`, the ids whose rows to read. By default, all `num_values` are read.

        Returns:
            A copy of the rows, `[N, D]`, in the dtype in which the model computes. A dropped id
            gives zeros.
        """
        rows = self.row_of[self._find(name, ids)[2]]
        return look_up_packed(rows, self.weight, self.scale).detach()

    def set_rows(self, *args: Any, **kwargs: Any) -> NoReturn:
        """A compact model is frozen. Change the `MultiFS` model, and call `compact` again.

        Raises:
            RuntimeError: always.
        """
        raise RuntimeError("a compact model is frozen: change the MultiFS model, and compact again")

    warm_start = set_rows

    def _probe_outputs(self) -> Tensor | None:
        if "tower" not in self._built_from.code:
            return None
        floats = self.weight if self.scale is None else self.scale
        like = floats.new_empty(0, self.weight.shape[1])
        return probe_outputs(self.towers, len(self.layout.fields), like)
