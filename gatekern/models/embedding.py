"""From a batch of fields to `[B, F, D]`: `FieldEmbedding` and its two stand-ins."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed.replicas import for_sparse_lookup, table_holder
from ..distributed.tensors import assign, is_sharded, nearby, whole
from ..fields.kinds import Field, unshared
from ..fields.layout import FieldLayout, Inputs, read
from ..fields.lookup import Group, constants
from ..fields.places import names_of
from ..io.config import configured
from ..io.warm_start import Axes, Axis, Rows
from ..nn._edits import is_plain
from ..nn.linear import Embedded
from ..ops.common import without_autocast
from ..runtime import checks, tracing
from ..runtime.checks import Device, Factory, check_positive
from ..runtime.layout import in_memory
from ..runtime.tracing import leaf
from .field_model import FieldModel


@configured
@table_holder
class FieldEmbedding(FieldModel):
    """Turns a batch of fields into `[B, F, D]` embeddings, as the first layer of your own model.

    All fields of one width share one table and one lookup. `weight` holds the rows of width D, in
    the fields' order. Rows of another width n are in `weight_n`, and `projection_n` has an `[n, D]`
    matrix for each such field. All of them can be pruned or parametrised.

    Args:
        fields: the F fields, each a `Categorical`, `Numeric`, `MultiValued` or `Dense`.
        embedding_dim: D, the width of each field's vector. A field with another `dim` is projected
            to D.
        init_std: the standard deviation of the rows' initial values.
        sparse: whether the embedding tables get sparse gradients, as in `nn.Embedding`.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Example:
        >>> from gatekern.models import Categorical, FieldEmbedding, Numeric
        >>> embed = FieldEmbedding([Categorical("user", 100), Numeric("price")], 8)
        >>> embed({"user": torch.randint(100, (32,)), "price": torch.rand(32)}).shape
        torch.Size([32, 2, 8])
    """

    weight: Tensor

    def __init__(
        self,
        fields: Sequence[Field],
        embedding_dim: int,
        *,
        init_std: float = 0.01,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.layout = FieldLayout(fields, embedding_dim)
        self.init_std, self.sparse = init_std, sparse
        tables = {
            names_of(width)[0]: (rows, width or embedding_dim)
            for width, rows in sorted(self.layout.table_rows.items())
            if rows
        }
        projections = {
            names_of(width)[1]: (count, width, embedding_dim)
            for width, count in sorted(Counter(p.width for p in self.layout.places).items())
            if width
        }
        self._tables, self._projections = tuple(tables), tuple(projections)
        for name, shape in (tables | projections).items():
            setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the tables and the projections. Every field starts with a spread of `init_std`, a
        `Dense` one too if its inputs are of unit size."""
        if next(self.parameters()).is_meta:
            return  # `load` builds on that device, where a draw makes PyTorch import its compiler
        for name in self._tables:
            nn.init.normal_(getattr(self, name), std=self.init_std)
        for name in self._projections:
            matrices = getattr(self, name)
            nn.init.normal_(matrices, std=(width := matrices.shape[1]) ** -0.5)
            kinds = [p.kind for p in self.layout.places if p.width == width]
            scale = [self.init_std if kind == "Dense" else 1.0 for kind in kinds]
            drawn = whole(matrices).detach()
            assign(matrices, drawn * drawn.new_tensor(scale).view(-1, 1, 1))

    def _holders(self) -> Iterator[tuple[FieldLayout, nn.Module]]:
        yield self.layout, self

    def _axes(self) -> Mapping[str, Axes]:
        axes: dict[str, Rows] = {}
        for width in self.layout.table_rows:
            each = Axis(0, partial(_of_width, width), reads=False)
            axes |= dict(zip(names_of(width), (Rows(width), Rows(width, each)), strict=True))
        return {"": axes}

    def forward(self, inputs: Inputs, only: Sequence[str] | None = None) -> Tensor:
        """Embeds a batch.

        Args:
            inputs: a mapping from field names to tensors, such as `encode` gives. A `Categorical`
                or `Numeric` field is `[B]`, a `MultiValued` one `[B, L]` and a `Dense` one
                `[B, dim]`. A field with one row is repeated for the whole batch, and other keys are
                ignored. If every field is `Categorical`, a tensor of ids `[B, F]` works too.
            only: the names of the fields to embed, in the order wanted. By default, all are
                embedded.

        Returns:
            The embeddings, `[B, F, D]`, or `[B, len(only), D]`.

        Raises:
            ValueError: a field is missing or has the wrong shape.
            IndexError: an id is out of range in a field with `unknown="raise"`.
        """
        return self._look_up(inputs, only).vectors

    def _look_up(
        self, inputs: Inputs, only: Sequence[str] | None = None, factored: bool = False
    ) -> Embedded:
        """`forward`, with what the lookup learnt. `embed` explains `factored`."""
        if isinstance(inputs, Mapping):  # torch.fx could not record the values of other keys
            inputs = {p.name: inputs[p.name] for p in self.layout.places if p.name in inputs}
        names = *self._tables, *self._projections
        # Each is read once, as a parametrisation may compute it.
        weights = [getattr(self, name) for name in names]
        run, sparse = _embed, self.sparse and tracing.mode() != "export"
        if sparse and tracing.mode() in tracing.COMPILED:
            sparse = torch.is_grad_enabled() and any(t.requires_grad for t in weights)
            if sparse:
                run = torch.compiler.disable(run)  # a graph cannot return a sparse gradient
        found = run(self.layout, inputs, only, sparse, factored, names, *weights)
        # Under torch.fx, `found` is a proxy.
        return found if isinstance(found, Embedded) else Embedded(found.scaled())


def embed(embedding: Any, inputs: Inputs, factored: bool = False) -> Embedded:
    """`embedding(inputs)`, with what the lookup learnt, unless a hook or a wrapper may change it.

    With `factored`, the result always has `ids`, and numeric fields' inputs stay apart as `scales`.
    Without, the vectors are final, and there are ids only where those cost nothing.
    """
    if is_plain(embedding, FieldEmbedding):
        return embedding._look_up(inputs, None, factored)
    return Embedded(embedding(inputs))


def _of_width(width: int, labels: Sequence[Any]) -> list[Any]:
    return [label for label in labels if label[2] == width]


@leaf
def _embed(
    layout: FieldLayout,
    inputs: Inputs,
    only: Sequence[str] | None,
    sparse: bool,
    factored: bool,
    names: Sequence[str],
    *tensors: Tensor,
) -> Embedded:
    """Embeds each group of fields, and joins the groups in the fields' order."""
    columns, one_row, batch = read(layout.chosen(only), inputs, tensors[0])
    grouping, weights = layout.grouping(only, one_row), dict(zip(names, tensors, strict=True))
    if len(grouping.groups) == 1:
        return _embed_groups({grouping.groups[0][0]: columns}, weights, sparse, factored)[0]
    columns = columns.unbind(1) if isinstance(columns, Tensor) else columns
    by_group = {group: [columns[i] for i in own] for group, own in grouping.groups}
    parts = _embed_groups(by_group, weights, sparse, factored)

    def joined(pieces: list[Any]) -> Tensor:
        t = torch.cat([p.expand(batch, *p.shape[1:]) for p in pieces] if one_row else pieces, 1)
        return t if grouping.order is None else reordered(t, grouping.order)

    ids = scales = None
    if factored:
        ids = joined([part.ids for part in parts])
    if any([part.scales is not None for part in parts]):
        ones = [torch.ones_like(p.vectors[:, :, 0], dtype=torch.float32) for p in parts]
        scales = joined(
            [one if p.scales is None else p.scales for p, one in zip(parts, ones, strict=True)]
        )
    return Embedded(joined([part.vectors for part in parts]), ids, scales)


@leaf
def reordered(t: Tensor, order: tuple[int, ...]) -> Tensor:
    """`t[:, order]`, for an order that is uploaded to a GPU only once."""
    return t.index_select(1, constants((order,), t.device)[0])


def _gather(table: Tensor, rows: Tensor, sparse: bool) -> Tensor:
    """`table[rows]`, by the PyTorch lookup whose gradient is the most accurate and quick."""
    if not sparse and table.is_cpu and tracing.mode() == "eager" and in_memory([table]):
        if table.element_size() < 4 and table.requires_grad and torch.is_grad_enabled():
            # A CPU would sum a row's gradient in half precision, where 256 + 1 is 256.
            distinct, rows = rows.unique(return_inverse=True)
            return _gather(F.embedding(distinct, table).float(), rows, False).to(table.dtype)
        if rows.numel() >= 1024:  # index_select's backward is then three times as fast
            return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
    return F.embedding(rows, for_sparse_lookup(table) if sparse else table, sparse=sparse)


def _gather_all(table: Tensor, rows: Sequence[Tensor], sparse: bool) -> list[Tensor]:
    """`table[each]` for each of `rows`. A sparse or sharded table is read in one lookup, because
    adding two sparse gradients may wait for a GPU, and each sharded lookup waits for the ranks."""
    sharded = is_sharded(table)
    if (len(rows) == 1 or not sparse) and not sharded:
        return [_gather(table, own, sparse) for own in rows]
    ids = torch.cat([own.flatten() for own in rows])
    flat = _gather(*(nearby(table, ids)[1:] if sharded else (table, ids)), sparse)
    parts = flat.split([own.numel() for own in rows])
    return [part.unflatten(0, own.shape) for part, own in zip(parts, rows, strict=True)]


def _embed_groups(
    groups: Mapping[Group, Any], weights: Mapping[str, Tensor], sparse: bool, factored: bool
) -> list[Embedded]:
    """Embeds each group from its columns, in the order of `groups`."""
    lookups = {group: group.locate(own) for group, own in groups.items() if not group.dense}
    found = {}
    for width in dict.fromkeys([group.width for group in lookups]):
        alike = {group: lookup for group, lookup in lookups.items() if group.width == width}
        rows = [lookup.rows for lookup in alike.values()]
        vectors = _gather_all(weights[names_of(width)[0]], rows, sparse)
        for (group, lookup), own in zip(alike.items(), vectors, strict=True):
            ids: Tensor | None
            if factored:
                scales = None if lookup.numbers is None else lookup.numbers.float()
                own, ids = lookup._replace(numbers=None).pool(own), group.ids(lookup)
            else:
                own, ids, scales = lookup.pool(own), lookup.ids(), None
            found[group] = Embedded(_projected(group, own, weights), ids, scales)
    for group in [group for group in groups if group.dense]:
        own = _projected(group, torch.stack(list(groups[group]), 1), weights)
        no_ids = own.new_full(own.shape[:2], -1, dtype=torch.int64) if factored else None
        found[group] = Embedded(own, no_ids)
    return [found[group] for group in groups]


def _projected(group: Group, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Brings vectors of another width to D, each field by its own matrix."""
    if not group.width:
        return x
    matrices, own = weights[names_of(group.width)[1]], tuple([p.matrix for p in group.places])
    if own != tuple(range(matrices.shape[0])):
        matrices = matrices.index_select(0, constants((own,), x.device)[0])
    with without_autocast(x):  # so that all fields have the table's dtype
        return (x.to(matrices.dtype).transpose(0, 1) @ matrices).transpose(0, 1).contiguous()


class SomeFields(nn.Module):
    """Embeds some of the fields of a `FieldEmbedding`, which other modules hold too."""

    def __init__(self, shared: FieldEmbedding, fields: Sequence[Field], embedding_dim: int) -> None:
        super().__init__()
        own = [unshared(field, shared.layout.fields) for field in fields]
        self.layout = FieldLayout(own, embedding_dim)  # only for checkpoints and warm starts
        self.shared, self.names = shared, tuple(field.name for field in fields)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.shared(inputs, self.names)


class ReadyEmbeddings(nn.Module):
    """Stands in for FieldEmbedding where the caller has its own tables."""

    def __init__(self, num_fields: int, embedding_dim: int) -> None:
        super().__init__()
        check_positive(fields=num_fields, embedding_dim=embedding_dim)
        self.sizes = num_fields, embedding_dim

    def forward(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs, Sequence):
            return _stacked(self.sizes, *inputs)
        return _ready(self.sizes, inputs)


@leaf
def _stacked(sizes: tuple[int, int], *fields: Tensor) -> Tensor:
    for i, t in enumerate(fields):
        if t.dim() != 2 or t.shape[1] != sizes[1]:
            raise ValueError(
                f"all fields must have the same width, as [B, {sizes[1]}]; "
                f"field {i} has shape {list(t.shape)}"
            )
    batch = next((t.shape[0] for t in fields if t.shape[0] != 1), None)
    if batch is not None:
        for i, t in enumerate(fields):
            if t.shape[0] != batch and t.shape[0] != 1:
                raise checks.wrong_shape(f"field {i}", t, "[B, D], with one B or else one row")
        fields = tuple([t.expand(batch, -1) if t.shape[0] == 1 else t for t in fields])
    return _ready(sizes, torch.stack(fields, 1))


@leaf
def _ready(sizes: tuple[int, int], inputs: Inputs) -> Tensor:
    if isinstance(inputs, Mapping):
        raise TypeError("inputs must be embeddings, as the model was built with a number of fields")
    if not isinstance(inputs, Tensor):
        return _stacked(sizes, *inputs)
    if inputs.shape[1:] != sizes:
        raise checks.wrong_shape("inputs", inputs, "[B, {}, {}]".format(*sizes))
    return inputs


def embedding_for(
    fields: Sequence[Field] | int, embedding_dim: int, sparse: bool, factory: Factory
) -> tuple[nn.Module, int]:
    """The module that gives `[B, F, D]`, and F."""
    if isinstance(fields, int):
        return ReadyEmbeddings(fields, embedding_dim), fields
    return FieldEmbedding(fields, embedding_dim, sparse=sparse, **factory), len(fields)
