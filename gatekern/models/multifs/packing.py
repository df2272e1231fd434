"""A compact table's rows in fewer bytes. Its `scale` has the dtype in which they are used."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _fx
from .copying import Table

_LEVELS = 127


def pack(table: Table, dtype: torch.dtype | None) -> Table:
    weight = table.weight
    if dtype in (None, weight.dtype):
        return table
    if dtype not in (torch.float16, torch.int8):
        raise ValueError(f"dtype must be torch.float16, torch.int8 or the table's; got {dtype!r}")
    if not (weight.half() if dtype == torch.float16 else weight).isfinite().all():
        raise ValueError(f"{dtype} cannot hold these rows, which reach {float(weight.abs().max())}")
    if dtype == torch.float16:
        return table._replace(weight=weight.half(), scale=weight.new_ones(1))
    # The largest magnitude itself: a 127th of it would lose its digits in a float16 model.
    scale = weight.abs().amax(1, keepdim=True)
    precise = weight.to(torch.promote_types(weight.dtype, torch.float32))
    levels = (precise / scale).nan_to_num_(0).mul_(_LEVELS).round_()
    return table._replace(weight=levels.to(torch.int8), scale=scale)


@_fx.leaf
def look_up(rows: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """Only the rows looked up are widened, so an exported table stays as small."""
    vectors = F.embedding(rows, weight)
    if scale is None:
        return vectors
    if weight.dtype != torch.int8:
        return vectors.to(scale.dtype) * scale
    return vectors.to(scale.dtype) / _LEVELS * F.embedding(rows, scale)
