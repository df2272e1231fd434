"""MultiFS's embedding lookup, masked per scenario by straight-through gates."""

import operator
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from .. import _fx
from ..backends.base import Backend
from ..dispatch import checks
from ..reference import masked_embedding as reference
from .dispatch import Dispatcher
from .layout import empty
from .op import Op, Values
from .temperature import temperature_tensor

_PADDING, _SPARSE, _RETURN_SHARED = 2, 3, 4  # places in the options


def _empty_rows(weight: Tensor, ids: Tensor) -> Tensor:
    return empty(weight, *ids.shape, weight.shape[-1])


class MaskedEmbedding(Op):
    name = "masked_embedding"
    tensors = (
        "Tensor weight, Tensor ids, Tensor scenario, "
        "Tensor gates, Tensor threshold, Tensor temperature"
    )
    options = "float scale, bool hard, SymInt padding, bool sparse, bool return_shared"
    returns = "Tensor out, Tensor? shared"
    results = differentiable = 2
    reference = staticmethod(reference.masked_embedding)
    looked_up = False  # whether the first tensor has a row per position of ids, not per id

    def check(self, tensors: Values, options: Values) -> None:
        weight, ids, scenario, gates, threshold, temperature = tensors
        name = "rows" if self.looked_up else "weight"
        checks.tensor(name, weight, checks.FLOATS)
        checks.tensor("ids", ids, checks.INTEGERS, weight)
        checks.tensor("scenario", scenario, checks.INTEGERS, weight)
        checks.gates(gates, weight)
        checks.tensor("threshold", threshold, checks.FLOATS, weight)
        checks.tensor("temperature", temperature, checks.FLOATS, weight)
        if ids.dim() == 0:
            raise checks.wrong_shape("ids", ids, "[B, ...]")
        checks.shape("scenario", scenario, "[B]", ids.shape[0])
        if self.looked_up:
            if weight.shape[:-1] != ids.shape:
                raise checks.wrong_shape(name, weight, f"that of ids, {list(ids.shape)}, then D")
        elif weight.dim() != 2:
            raise checks.wrong_shape(name, weight, "[V, D]")
        elif gates.shape[0] != weight.shape[0]:
            raise checks.wrong_shape("gates", gates, f"[V, 1+K] with V = {weight.shape[0]}")
        checks.one_element("threshold", threshold)
        checks.one_element("temperature", temperature)

    def indices(self, tensors: Values) -> list[tuple[str, Tensor | None, int]]:
        _, ids, scenario, gates = tensors[:4]
        return [("ids", ids, gates.shape[0]), ("scenario", scenario, gates.shape[1] - 1)]

    def past_gpu_limits(self, tensors: Values) -> str | None:
        return "the GPU kernels take D up to 1024" if tensors[0].shape[-1] > 1024 else None

    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        weight, ids = tensors[:2]
        shared = _empty_rows(weight, ids) if options[_RETURN_SHARED] else None
        return _empty_rows(weight, ids), shared

    def forward(self, backend: Backend, tensors: Values, options: Values, outputs: Values) -> None:
        backend.run(
            "masked_embedding_forward", *tensors, *options[:_SPARSE], self.looked_up, *outputs
        )

    def allocate_gradients(self, tensors: Values, options: Values, needs: Values) -> list[Any]:
        sparse = options[_SPARSE] and needs[0]
        gradients = super().allocate_gradients(
            tensors, options, [needs[0] and not sparse, *needs[1:]]
        )
        if sparse:
            gradients[0] = _empty_rows(*tensors[:2])
        return gradients

    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        dweight, _, _, dgates, dthreshold, _ = gradients
        dense_or_rows = (None, dweight) if options[_SPARSE] or self.looked_up else (dweight, None)
        backend.run(
            "masked_embedding_backward",
            *tensors,
            *options[:_SPARSE],
            self.looked_up,
            *incoming,
            *dense_or_rows,
            dgates,
            dthreshold,
        )

    def finish_gradients(self, tensors: Values, options: Values, gradients: list[Any]) -> None:
        if not options[_SPARSE] or gradients[0] is None:
            return
        weight, ids = tensors[:2]
        index, values = ids.reshape(-1).to(torch.int64, copy=True), gradients[0].flatten(0, -2)
        # On a GPU the padding's rows of zeros stay: counting them would wait for the device.
        if options[_PADDING] >= 0 and index.is_cpu:
            kept = index != options[_PADDING]
            index, values = index[kept], values[kept]
        gradients[0] = torch.sparse_coo_tensor(
            index[None], values, weight.shape, check_invariants=False
        )


_op = Dispatcher(MaskedEmbedding())


def padding_row(padding_idx: int | None, rows: int) -> int:
    """The row that padding_idx names, or -1 for none."""
    if padding_idx is None:
        return -1
    if not hasattr(padding_idx, "__index__"):
        raise TypeError(f"padding_idx must be an integer or None; got {padding_idx!r}")
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx must be in [{-rows}, {rows}); got {padding_idx}")
    return operator.index(padding_idx) % rows


def call_masked(
    op: Dispatcher,
    tensors: Values,
    temperature: float | Tensor,
    scale: float,
    hard: bool,
    padding_idx: int | None,
    sparse: bool,
    return_shared: bool,
) -> Any:
    """The body of masked_embedding and of mask_rows."""
    weight, ids, scenario, gates, threshold = tensors
    temperature = temperature_tensor(temperature, weight)
    op.op.check((*tensors, temperature), ())
    if hard:
        gates, threshold = gates.detach(), threshold.detach()
    sparse = bool(sparse) and weight.requires_grad and torch.is_grad_enabled()
    padding = padding_row(padding_idx, gates.shape[0])
    options = (checks.number("scale", scale), bool(hard), padding, sparse, bool(return_shared))
    call = op.call
    if sparse and is_dynamo_compiling() and not is_exporting():
        call = torch.compiler.disable(call)  # a compiled graph cannot return a sparse gradient
    results = call((weight, ids, scenario, gates, threshold, temperature), options)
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
@_fx.leaf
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
    checks.tensor("weight", weight, checks.FLOATS)
    tensors = weight, ids, scenario, gates, threshold
    return call_masked(_op, tensors, temperature, scale, hard, padding_idx, sparse, return_shared)
