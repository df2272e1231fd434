"""What a MultiFS search measures besides its gates: each id's effect on the loss.

A logit is a poor measure of an id. Under Adam it moves at one speed whether the id is in every
sample or in one, and the penalties close it before a row that matters only together with another
row has learned anything. So a budget ranks by the first-order change of each sample's loss if the
id were dropped from it, summed over the search:

    effect = |<gradient, mask * (row - mean row of the field)>|

The mean row is left out because retraining restores it: all dropped ids of a field read the same
zeros, and the towers learn what those stand for. Otherwise a thousand rare items that are never
clicked would each rank high, for saying the same thing.
"""

from typing import Any

import torch
from torch import Tensor

from ...distributed import replicas, tensors
from ...fields.lookup import constants
from ...runtime import tracing
from ...runtime.layout import in_memory

_SAMPLED_ROWS = 64
# A mask under this has no effect that counts, and its products could be subnormal, which is slow.
_CLOSED = 2.0**-40


class _Measure(torch.autograd.Function):
    """Passes the masked rows on, and in backward adds their effects to `sums [V, 1+K]`.

    The second result is a zero, to be added to the loss. Its gradient is the factor by which the
    caller has scaled the loss, which is divided out.
    """

    @staticmethod
    def forward(ctx: Any, masked: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        ctx.sums, ctx.groups, *batch = others
        ctx.save_for_backward(masked, *batch)
        return masked.view_as(masked), masked.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, loss_scale: Tensor) -> Any:
        if tracing.mode() == "compile" or in_memory([grad]):  # not under is_grads_batched
            _add(ctx.sums, grad.detach(), loss_scale.detach(), *ctx.saved_tensors)
            replicas.average_effects(ctx.sums, ctx.groups)
        return grad, *[None] * 7


def _add(sums: Tensor, grad: Tensor, loss_scale: Tensor, *batch: Any) -> None:
    """Adds one batch's use and effect of each id to `sums`.

    Both sums are means over a batch, so the mean of the ranks' sums is one process's.
    """
    masked, masks, means, rows, scenario, present = batch
    is_open = (masks > _CLOSED).float()
    products = (masked.detach() * is_open).addcmul_(masks * is_open, means, value=-1).mul_(grad)
    effect = products.sum(2).div_(loss_scale)
    use = (loss_scale != 0) / max(rows.shape[0], 1) * (1 if present is None else present)
    # A scaled loss may overflow, and a backward from the logits alone has a loss scale of 0.
    effect, use = effect.abs_().nan_to_num_(0, 0).flatten(), use.expand_as(rows).flatten()
    first = rows.long() * sums.shape[1]
    cells = first.flatten(), (first + 1 + scenario.unsqueeze(1)).flatten()
    for index, terms in zip(cells, (use, effect), strict=True):
        tensors.add_mean_at(sums, index, terms.to(sums.dtype))


@tracing.leaf
def measured(
    embedded: Any, masks: Tensor | None, means: Tensor, sums: Tensor, route: Any, groups: Any
) -> tuple[Any, Tensor | None]:
    """Makes the backward pass of a search's loss add this batch's effects to `sums`.

    Args:
        embedded: what the table gave for `route`, of which the first is the masked rows.
        masks: their masks, `[B, N, 1]`, or None if the call is not for a search's loss.
        means: from `mean_rows`.
        groups: the process groups of FSDP2, whose ranks average their sums.

    Returns:
        `embedded`, to be used in its place, and a zero that must be added to the loss, or None.
    """
    if masks is None or tracing.mode() not in ("eager", "compile") or not embedded[0].requires_grad:
        return embedded, None
    batch = route.rows, route.scenario, route.lookup.present
    masked, zero = _Measure.apply(embedded[0], sums, groups, masks, means, *batch)
    return (masked, *embedded[1:]), zero


@tracing.leaf
def mean_rows(blocks: tuple[tuple[int, ...], ...], weight: Tensor, ids: Tensor) -> Tensor | None:
    """`[1, N, D]`: for each column of `ids [B, N]`, the mean of 64 evenly spaced rows of its field.

    A field of one row, such as a number, gets zeros: that row is all that the field says.

    Args:
        blocks: the fields' first rows in rising order, and their numbers of rows.
    """
    if ids.dim() != 2:  # the caller is not MultiFS, and the ids are in no known field's column
        return None
    starts, sizes = constants(blocks, ids.device)
    steps = torch.arange(_SAMPLED_ROWS, device=ids.device)
    sampled = starts.unsqueeze(1) + steps * sizes.unsqueeze(1) // _SAMPLED_ROWS
    means = tensors.rows_at(weight.detach(), sampled).mean(1) * (sizes > 1).unsqueeze(1)
    return means[(ids[:1].unsqueeze(2) >= starts).sum(2) - 1]
