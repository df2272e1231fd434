"""MultiFS's embedding lookup, masked per scenario by straight-through gates.

`masked_embedding` looks the rows up and masks them. `mask_rows` masks rows that the caller has
looked up. They are one class of op, and run the same kernels.
"""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.op import Op
from ..runtime.records import Allocator, Backend, Pass, Record, kernel
from . import sums
from .common import (
    check_temperature,
    compute_type,
    look_up,
    sigmoid,
    split_temperature,
    temperature_of,
    without_wrapping,
)
from .sums import AddUp


class MaskedEmbedding(NamedTuple):
    weight: Tensor
    ids: Tensor
    scenario: Tensor
    gates: Tensor
    threshold: Tensor
    temperature: Tensor | None
    fixed_temperature: float  # where `temperature` is None
    scale: float
    hard: bool
    padding: int  # -1 for none
    sparse: bool
    return_shared: bool
    looked_up: bool  # for mask_rows: `weight` is [B, ..., D], with a row per position of ids


@kernel("cpu")
class MaskedEmbeddingBackward(NamedTuple):
    """The table's gradient comes either dense, or as `drows`: one row per position of ids."""

    call: MaskedEmbedding
    grad: Tensor
    grad_shared: Tensor | None
    dweight: Tensor | None
    drows: Tensor | None
    dgates: Tensor | None
    dthreshold: Tensor | None


@kernel("gpu")
class MaskedEmbeddingBackwardByPosition(NamedTuple):
    """Writes each position's terms of the gradients, for `sums` to add up by id.

    `drows`, `gate_terms` and `keys` have a row per position. The key is the id, or -1 where there
    is nothing to add. Each `block` positions, a power of two, leave one threshold partial.
    """

    call: MaskedEmbedding
    grad: Tensor
    grad_shared: Tensor | None
    drows: Tensor | None
    gate_terms: Tensor | None
    keys: Tensor | None
    threshold_partials: Tensor | None
    block: int


def positions_per_block(width: int) -> int:
    return min(128, 1024 >> (width - 1).bit_length())


def straight_through_step(u: Tensor) -> Tensor:
    """[u > 0] forward, the identity backward."""
    return (u > 0).to(u.dtype) + (u - u.detach())


def _backward_on_gpu(backend: Backend, p: MaskedEmbeddingBackward) -> None:
    c, positions, width = p.call, p.call.ids.numel(), p.call.weight.shape[-1]
    tables = [t for t in (p.dweight, p.dgates) if t is not None]
    widths = [0 if t is None else t.shape[1] for t in (p.dweight, p.dgates)]
    terms, (row_terms, gate_terms) = sums.side_by_side(backend, c.gates, positions, widths)
    keys = backend.empty(c.ids, (positions,), sums.key_type(len(c.gates))) if tables else None
    block, partials = positions_per_block(width), None
    if p.dthreshold is not None:
        partials = backend.empty(terms, (sums.ceil_div(positions, block), 1))
    backend.launch(
        MaskedEmbeddingBackwardByPosition(
            call=c,
            grad=p.grad,
            grad_shared=p.grad_shared,
            drows=row_terms if p.drows is None else p.drows.view(positions, width),
            gate_terms=gate_terms,
            keys=keys,
            threshold_partials=partials,
            block=block,
        )
    )
    if keys is not None:
        sums.sum_rows(backend, terms, keys, tables)
    if partials is not None:
        backend.launch(AddUp(partials=partials, first=p.dthreshold))


def _empty_rows(c: MaskedEmbedding, empty: Allocator) -> Tensor:
    return empty(c.weight, (*c.ids.shape, c.weight.shape[-1]))


class _Op(Op[MaskedEmbedding]):
    outputs, constants = ("out", "shared"), ("ids", "scenario", "temperature")
    forward_kernels = "cpu", "gpu"

    def check(self, c: MaskedEmbedding) -> None:
        weight, ids, scenario, gates, threshold = c.weight, c.ids, c.scenario, c.gates, c.threshold
        name = "rows" if c.looked_up else "weight"
        checks.tensor(name, weight, checks.FLOATS)
        checks.tensor("ids", ids, checks.INTEGERS, weight)
        checks.tensor("scenario", scenario, checks.INTEGERS, weight)
        checks.gates(gates, weight)
        checks.tensor("threshold", threshold, checks.FLOATS, weight)
        if ids.dim() == 0:
            raise checks.wrong_shape("ids", ids, "[B, ...]")
        checks.shape("scenario", scenario, "[B]", ids.shape[0])
        if c.looked_up:
            if weight.shape[:-1] != ids.shape:
                raise checks.wrong_shape(name, weight, f"that of ids, {list(ids.shape)}, then D")
        elif weight.dim() != 2:
            raise checks.wrong_shape(name, weight, "[V, D]")
        elif gates.shape[0] != weight.shape[0]:
            raise checks.wrong_shape("gates", gates, f"[V, 1+K] with V = {weight.shape[0]}")
        checks.one_element("threshold", threshold)
        check_temperature(c.temperature, weight)

    def indices(self, c: MaskedEmbedding) -> list[tuple[str, Tensor, int]]:
        rows, columns = c.gates.shape
        return [("ids", c.ids, rows), ("scenario", c.scenario, columns - 1)]

    def past_gpu_limits(self, c: MaskedEmbedding) -> str | None:
        return "the GPU kernels take D up to 1024" if c.weight.shape[-1] > 1024 else None

    def formula(self, c: MaskedEmbedding) -> tuple[Tensor, Tensor | None]:
        def unpadded(t: Tensor) -> Tensor:
            return t if c.padding < 0 else t.masked_fill((c.ids == c.padding).unsqueeze(-1), 0)

        dtype = compute_type(c.weight, c.gates, c.threshold)
        rows = c.weight if c.looked_up else look_up(c.weight, c.ids, dtype, c.padding, c.sparse)
        rows, logits = unpadded(rows.to(dtype)), unpadded(look_up(c.gates, c.ids, dtype))
        column = 1 + without_wrapping(c.scenario, c.gates.shape[1] - 1)
        column = column.reshape(-1, *[1] * c.ids.dim()).expand(*c.ids.shape, 1)
        shared_logit, own_logit = logits[..., :1], logits.gather(-1, column)

        if c.hard:
            s, o = c.scale * (shared_logit > 0).to(dtype), c.scale * (own_logit > 0).to(dtype)
            mask = torch.maximum(s, o)
        else:
            t = temperature_of(c, dtype)
            s, o = c.scale * sigmoid(t * shared_logit), c.scale * sigmoid(t * own_logit)
            q = straight_through_step(torch.relu(s - c.threshold.to(dtype).reshape(())))
            mask = q * s + (1 - q) * o

        shared = unpadded(s * rows).to(c.weight.dtype) if c.return_shared else None
        return unpadded(mask * rows).to(c.weight.dtype), shared

    def allocate(self, c: MaskedEmbedding, empty: Allocator, training: bool) -> Record:
        shared = _empty_rows(c, empty) if c.return_shared else None
        return self.Forward(call=c, out=_empty_rows(c, empty), shared=shared)

    def allocate_gradient(self, c: MaskedEmbedding, name: str, empty: Allocator) -> Tensor:
        # A sparse gradient starts as its values, which `finish_gradients` pairs with the ids.
        return _empty_rows(c, empty) if c.sparse and name == "weight" else empty(getattr(c, name))

    def backward(self, backend: Backend, p: Pass[MaskedEmbedding]) -> None:
        c, grad, by_position = p.call, p.grad, p.call.sparse or p.call.looked_up
        if grad is None:  # only the second result was used
            zeros = backend.empty(c.weight, (1, *c.ids.shape[1:], c.weight.shape[-1]))
            backend.call(Tensor.zero_, zeros)
            grad = zeros.expand(len(c.ids), *zeros.shape[1:])
        record = MaskedEmbeddingBackward(
            call=c,
            grad=grad,
            grad_shared=p.grad_shared,
            dweight=None if by_position else p.dweight,
            drows=p.dweight if by_position else None,
            dgates=p.dgates,
            dthreshold=p.dthreshold,
        )
        if backend.on_gpu:
            _backward_on_gpu(backend, record)
        else:
            backend.launch(record)

    def finish_gradients(self, c: MaskedEmbedding, gradients: Sequence[Any]) -> Sequence[Any]:
        if not c.sparse or gradients[0] is None:
            return gradients
        index, values = c.ids.reshape(-1).to(torch.int64, copy=True), gradients[0].flatten(0, -2)
        # On a GPU the padding's rows of zeros stay: counting them would wait for the device.
        if c.padding >= 0 and checks.readable(index) is not None:
            kept = index != c.padding
            index, values = index[kept], values[kept]
        sparse = torch.sparse_coo_tensor(
            index[None], values, c.weight.shape, check_invariants=False
        )
        return sparse, *gradients[1:]


op, rows_op = _Op("masked_embedding", MaskedEmbedding), _Op("mask_rows", MaskedEmbedding)


def padding_row(padding_idx: int | None, rows: int) -> int:
    """The row that padding_idx names, or -1 for none."""
    if padding_idx is None:
        return -1
    if not hasattr(padding_idx, "__index__"):
        raise TypeError(f"padding_idx must be an integer or None; got {padding_idx!r}")
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx must be in [{-rows}, {rows}); got {padding_idx}")
    index = operator.index(padding_idx)
    return index if index >= 0 else index + rows


def _run(
    weight: Tensor,
    ids: Tensor,
    scenario: Tensor,
    gates: Tensor,
    threshold: Tensor,
    temperature: float | Tensor,
    scale: float,
    hard: bool,
    padding_idx: int | None,
    return_shared: bool,
    *,
    sparse: bool = False,
    looked_up: bool = False,
) -> Any:
    """Turns the arguments of masked_embedding or of mask_rows into a call, and runs it."""
    mode = tracing.mode()
    held, fixed = split_temperature(temperature, "rows" if looked_up else "weight", weight, mode)
    padding = -1
    if hard or padding_idx is not None:
        checks.gates(gates)
        padding = padding_row(padding_idx, gates.shape[0])
    if hard:
        checks.tensor("threshold", threshold, checks.FLOATS)
        gates, threshold = gates.detach(), threshold.detach()
    sparse = bool(sparse) and getattr(weight, "requires_grad", False) and torch.is_grad_enabled()
    call = MaskedEmbedding(
        weight=weight,
        ids=ids,
        scenario=scenario,
        gates=gates,
        threshold=threshold,
        temperature=held,
        fixed_temperature=fixed,
        scale=checks.number("scale", scale),
        hard=bool(hard),
        padding=padding,
        sparse=sparse,
        return_shared=bool(return_shared),
        looked_up=looked_up,
    )
    if sparse and mode in tracing.COMPILED:  # a compiled graph cannot return a sparse gradient
        results = torch.compiler.disable(op.run)(call)
    else:
        results = (rows_op if looked_up else op).run(call, mode)
    return (results[0], results[1]) if return_shared else results[0]


@overload
def masked_embedding(
    ids: Tensor,
    scenario: Tensor,
    weight: Tensor,
    gates: Tensor,
    threshold: Tensor,
    *,
    temperature: float | Tensor = ...,
    scale: float = ...,
    hard: bool = ...,
    padding_idx: int | None = ...,
    sparse: bool = ...,
    return_shared: Literal[False] = ...,
) -> Tensor: ...
@overload
def masked_embedding(
    ids: Tensor,
    scenario: Tensor,
    weight: Tensor,
    gates: Tensor,
    threshold: Tensor,
    *,
    temperature: float | Tensor = ...,
    scale: float = ...,
    hard: bool = ...,
    padding_idx: int | None = ...,
    sparse: bool = ...,
    return_shared: bool,
) -> Any: ...
@tracing.leaf
def masked_embedding(
    ids: Tensor,
    scenario: Tensor,
    weight: Tensor,
    gates: Tensor,
    threshold: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    scale: float = 1.0,
    hard: bool = False,
    padding_idx: int | None = None,
    sparse: bool = False,
    return_shared: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Looks up embeddings, and multiplies each by a learnt mask for its id and scenario.

    This is MultiFS's lookup, which learns which ids each of K scenarios needs. Every id has a gate
    s that the scenarios share, and a gate o for each scenario. For id i in a sample of scenario k:

        s = scale * sigmoid(temperature * gates[i, 0])
        o = scale * sigmoid(temperature * gates[i, 1 + k])
        mask = s if s > threshold else o
        result = mask * weight[i]

    The choice between s and o has a straight-through gradient, so that the threshold learns. Let dm
    be the mask's gradient. Where `s > threshold`, s receives `dm * (1 + s - o)` and the threshold
    receives `-dm * (s - o)`. Elsewhere o receives dm.

    `gatekern.nn.MaskedEmbedding` is the layer that holds the table and the gates.

    Args:
        ids: The rows to look up, `[B, ...]`, int32 or int64, in `[0, V)`.
        scenario: Each sample's scenario, `[B]`, int32 or int64, in `[0, K)`.
        weight: The embedding table, `[V, D]`.
        gates: The gates' logits, `[V, 1 + K]`. Column 0 is shared, and column 1 + k belongs to
            scenario k.
        threshold: A tensor of one element, which may be learnt. A shared gate that exceeds it is
            used in place of the scenario's own gate.
        temperature: A factor on the logits, as a number or a one-element tensor. Raising it pushes
            each gate towards 0 or `scale`. It gets no gradient. To change it between replays of a
            CUDA graph, pass a tensor on the GPU.
        scale: The value of a gate that is fully open.
        hard: Whether to use the finished selection. Each gate is then `scale` if its logit is
            positive and otherwise 0, the mask is `max(s, o)`, and `gates` and `threshold` get no
            gradient.
        padding_idx: An id that gives zeros and no gradient, or None. A negative one counts from V.
        sparse: Whether the gradient of `weight` is sparse, as in `nn.Embedding`. On a GPU it then
            has a row of zeros for each padded position. The gradient of `gates` is always dense.
        return_shared: Whether to return `s * weight[i]` too, which comes from the same pass.

    Returns:
        The masked embeddings, `[B, ..., D]`. With `return_shared`, a tuple of those and the
        embeddings masked by the shared gate alone, which have the same shape.

    Raises:
        ValueError: If the shapes do not fit, or `padding_idx` is outside the table.
        IndexError: If an id or a scenario is out of range. On a GPU this is a device assertion.

    Example:
        >>> ids, scenario = torch.randint(1000, (32, 39)), torch.randint(3, (32,))
        >>> weight, gates = torch.randn(1000, 16), torch.randn(1000, 1 + 3)
        >>> threshold = torch.tensor([0.5])
        >>> gatekern.masked_embedding(ids, scenario, weight, gates, threshold).shape
        torch.Size([32, 39, 16])
    """
    tensors = weight, ids, scenario, gates, threshold
    options = temperature, scale, hard, padding_idx, return_shared
    return _run(*tensors, *options, sparse=sparse)


@tracing.leaf
def mask_rows(
    rows: Tensor,
    ids: Tensor,
    scenario: Tensor,
    gates: Tensor,
    threshold: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    scale: float = 1.0,
    hard: bool = False,
    padding_idx: int | None = None,
    return_shared: bool = False,
) -> Any:
    """Applies the masks of `masked_embedding` to embeddings that are already looked up.

    Use it when something else holds the table, such as an `nn.Embedding` or a sharded table. For
    the row of id i in a sample of scenario k:

        s = scale * sigmoid(temperature * gates[i, 0])          # the shared gate
        o = scale * sigmoid(temperature * gates[i, 1 + k])      # the scenario's own gate
        result = (s if s > threshold else o) * row

    The choice between s and o has the same straight-through gradient as in `masked_embedding`.

    Args:
        rows: The embeddings of `ids`, `[B, ..., D]`.
        ids: The id of each row, `[B, ...]`, int32 or int64, in `[0, V)`.
        scenario: Each sample's scenario, `[B]`, int32 or int64, in `[0, K)`.
        gates: The gates' logits, `[V, 1 + K]`. Column 0 is shared, and column 1 + k belongs to
            scenario k.
        threshold: A tensor of one element, which may be learnt. A shared gate that exceeds it is
            used in place of the scenario's own gate.
        temperature: A factor on the logits, as a number or a one-element tensor. Raising it pushes
            each gate towards 0 or `scale`. It gets no gradient. To change it between replays of a
            CUDA graph, pass a tensor on the GPU.
        scale: The value of a gate that is fully open.
        hard: Whether to use the finished selection. Each gate is then `scale` if its logit is
            positive and otherwise 0, the mask is `max(s, o)`, and `gates` and `threshold` get no
            gradient.
        padding_idx: An id that gives zeros and no gradient, or None. A negative one counts from V.
        return_shared: Whether to return `s * row` too, which comes from the same pass.

    Returns:
        The masked rows, `[B, ..., D]`. With `return_shared`, a tuple of those and the rows masked
        by the shared gate alone, which have the same shape.

    Raises:
        ValueError: If the shapes do not fit, or `padding_idx` is outside the table.
        IndexError: If an id or a scenario is out of range. On a GPU this is a device assertion.

    Example:
        >>> ids, scenario = torch.randint(1000, (32, 39)), torch.randint(3, (32,))
        >>> table, gates = torch.nn.Embedding(1000, 16), torch.randn(1000, 1 + 3)
        >>> gatekern.mask_rows(table(ids), ids, scenario, gates, torch.tensor([0.5])).shape
        torch.Size([32, 39, 16])
    """
    tensors = rows, ids, scenario, gates, threshold
    options = temperature, scale, hard, padding_idx, return_shared
    return _run(*tensors, *options, looked_up=True)
