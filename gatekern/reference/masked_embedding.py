from torch import Tensor

from .common import compute_type, look_up
from .mask_rows import mask_rows


def masked_embedding(
    weight: Tensor,
    ids: Tensor,
    scenario: Tensor,
    gates: Tensor,
    threshold: Tensor,
    temperature: Tensor | float,
    scale: float,
    hard: bool,
    padding: int,
    return_shared: bool,
    *,
    sparse: bool,
) -> tuple[Tensor, Tensor | None]:
    rows = look_up(weight, ids, compute_type(weight, gates, threshold), padding, sparse)
    options = scale, hard, padding, return_shared
    out, shared = mask_rows(rows, ids, scenario, gates, threshold, temperature, *options)
    return out.to(weight.dtype), None if shared is None else shared.to(weight.dtype)
