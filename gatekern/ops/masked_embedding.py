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
    if sparse and mode in ("compile", "trace"):  # a compiled graph cannot return a sparse gradient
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
    """Looks up `weight[ids]` and scales each row by its scenario's mask. Returns `[B, ..., D]`.

    For id i in scenario k, the shared gate is `s = scale * sigmoid(temperature * gates[i, 0])`
    and the own gate o is the same of `gates[i, 1 + k]`. The mask is s where `s > threshold` and o
    elsewhere. That choice is a straight-through step, so the threshold learns.

    Args:
        ids: `[B, ...]`, int32 or int64.
        scenario: `[B]`, in `[0, K)`.
        weight: `[V, D]`.
        gates: `[V, 1 + K]` logits.
        threshold: one element.
        temperature: a number or a one-element tensor. It gets no gradient.
        scale: the value of a gate that is fully open.
        hard: each gate is `scale * [logit > 0]` and the mask is `max(s, o)`. Only `weight` learns.
        padding_idx: an id that gives zeros and no gradient. Negative counts from the end.
        sparse: make weight's gradient sparse, as in `nn.Embedding`. That of `gates` stays dense.
        return_shared: also return `s * weight[ids]`, from the same pass.

    Example:
        >>> ids, scenario = torch.randint(1000, (32, 39)), torch.randint(3, (32,))
        >>> weight, gates = torch.randn(1000, 16), torch.randn(1000, 4)
        >>> gatekern.masked_embedding(ids, scenario, weight, gates, torch.tensor([0.5])).shape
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
    """Scales `rows [B, ..., D]`, which belong to `ids [B, ...]`, by their scenario's masks.

    The masks, the other arguments and the results are those of `masked_embedding`.

    Example:
        >>> ids, scenario = torch.randint(1000, (32, 39)), torch.randint(3, (32,))
        >>> rows, gates = torch.nn.Embedding(1000, 16)(ids), torch.randn(1000, 4)
        >>> gatekern.mask_rows(rows, ids, scenario, gates, torch.tensor([0.5])).shape
        torch.Size([32, 39, 16])
    """
    tensors = rows, ids, scenario, gates, threshold
    options = temperature, scale, hard, padding_idx, return_shared
    return _run(*tensors, *options, looked_up=True)
