"""masked_embedding for rows that someone else looked up. It runs the same kernels."""

from typing import Any

from torch import Tensor

from .. import _fx
from ..dispatch.dispatcher import Dispatcher
from .masked_embedding import MaskingOp, run_masked

_op = Dispatcher(MaskingOp("mask_rows"))


@_fx.leaf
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
    return run_masked(_op, *tensors, *options, looked_up=True)
