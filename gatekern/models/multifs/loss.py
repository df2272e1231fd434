"""MultiFS's loss.

torch.fx cannot tell whether labels will be given, so each step that asks is one node of its graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy, Tracer

from ...nn.linear import Embedded
from ...ops.common import compute_type
from ...runtime import checks, tracing
from .routing import Route

Criterion = Callable[..., Tensor]
_NUMBERS = *checks.FLOATS, *checks.INTEGERS, torch.bool


class MultiFSLoss(NamedTuple):
    """What `MultiFS` returns when it is given labels. Call `total.backward()`.

    Each term is a scalar that has already been multiplied by its weight.

    Attributes:
        total: the sum of the next four terms.
        own: the mean loss of each sample in its own scenario's tower.
        shared: the mean loss of every tower on the whole batch, masked by the shared gates alone.
        l1: the penalty on the sum of all gates. It is 0 after `select`.
        orthogonality: the penalty on the products of different scenarios' gates. It is 0 after
            `select`.
        logits: `[B]`, each sample's logit from its own scenario's tower.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical("user", 100)], 8, num_scenarios=2, hidden_dims=[16])
        >>> loss = model(torch.randint(100, (32, 1)), torch.randint(2, (32,)), torch.ones(32))
        >>> bool(loss.total == loss.own + loss.shared + loss.l1 + loss.orthogonality)
        True
    """

    total: Tensor
    own: Tensor
    shared: Tensor
    l1: Tensor
    orthogonality: Tensor
    logits: Tensor


class _Held(nn.Module):
    def __init__(self, function: Criterion) -> None:
        super().__init__()
        self.function = function


def traceable(criterion: Criterion, beside: object) -> Criterion:
    """Under torch.fx, wraps a function in a module, as a graph can refer only to modules."""
    if not isinstance(beside, Proxy) or isinstance(criterion, nn.Module):
        return criterion
    tracer = cast(Tracer, beside.tracer)
    tracer.root.add_module(tracer.get_fresh_qualname("_criterion"), held := _Held(criterion))
    return held


@tracing.leaf
def wanted(scenario: Tensor, labels: Tensor | None, sample_weight: Tensor | None) -> bool:
    """Whether the call asks for the loss."""
    if labels is None and sample_weight is not None:
        raise TypeError("sample_weight weighs the loss, so labels must be given too")
    for name, t in (("labels", labels), ("sample_weight", sample_weight)):
        if t is not None:
            checks.tensor(name, t, _NUMBERS, scenario)
            checks.shape(name, t, "[B]", scenario.shape[0])
    return labels is not None


@tracing.leaf
def either(with_loss: bool, normalises: bool) -> bool:
    return with_loss or normalises


@tracing.leaf
def tower_inputs(route: Route, embedded: Any, with_shared: bool) -> Sequence[Embedded]:
    return route.with_shared(embedded[0], embedded[1]) if with_shared else route.split(embedded)


def _mean_loss(criterion: Criterion, logits: Tensor, labels: Tensor, weight: Any) -> Tensor:
    dtype = compute_type(logits)
    logits, labels = logits.to(dtype), labels.to(dtype)
    if weight is not None and criterion is F.binary_cross_entropy_with_logits:
        return (criterion(logits, labels, reduction="none") * weight.to(dtype)).mean()
    losses = criterion(logits, labels)
    if weight is None:
        return losses.mean() if losses.dim() else losses
    if not losses.dim():  # the criterion reduces, so give it each sample as a batch of one
        losses = torch.vmap(criterion)(logits.unsqueeze(1), labels.unsqueeze(1))
    if losses.shape != logits.shape:
        raise ValueError(
            f"criterion must give one loss, or one per sample; it gave shape {list(losses.shape)}"
        )
    return (losses * weight.to(dtype)).mean()


@tracing.leaf
def result(
    route: Route,
    outputs: Sequence[Tensor],
    embedded: Any,
    labels: Tensor | None,
    sample_weight: Tensor | None,
    criterion: Criterion,
    weights: Sequence[float],
    zero: Tensor | None,
) -> Tensor | MultiFSLoss:
    """The logits or the loss, from the towers' results on `tower_inputs`.

    `zero` is that of `effects.measured`.
    """
    if isinstance(embedded, Tensor):
        return route.restore(outputs)
    criterion = criterion.function if isinstance(criterion, _Held) else criterion
    shared_loss, shared_l1, own_l1, orthogonality = weights
    batch = route.scenario.shape[0]
    parts = [both.split([batch, n]) for both, n in zip(outputs, route.counts, strict=True)]
    logits = route.restore([for_own for _, for_own in parts])
    if labels is None:
        return logits
    own, *each = (
        _mean_loss(criterion, t, labels, sample_weight)
        for t in (logits, *(route.in_order(for_all) for for_all, _ in parts))
    )
    own = own if zero is None else own + zero
    shared = shared_loss * torch.stack(each).mean()
    l1 = overlap = own.new_zeros(())
    if penalties := embedded[2:]:
        norms, products = penalties
        l1 = shared_l1 * norms[0] + own_l1 * norms[1:].sum()
        overlap = orthogonality * products
    return MultiFSLoss(own + shared + l1 + overlap, own, shared, l1, overlap, logits)
