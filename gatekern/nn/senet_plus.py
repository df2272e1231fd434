"""FiBiNET++'s SENet."""

from typing import Any

import torch
from torch import Tensor, nn

from .._fx import leaf
from ..dispatch import checks
from ..ops.squeeze_excite_plus import check_groups, squeeze_excite_plus
from ..reference.squeeze_excite_plus import squeezed
from ._common import Device, Factory, check_not_negative, check_positive
from ._inner import as_input_of, is_plain, is_plain_linear


@leaf
def _reweight(
    x: Tensor, reduce: Any, expand: Any, norm: Any, sizes: tuple[int, int], groups: int
) -> Tensor:
    if x.shape[1:] != sizes:
        raise checks.wrong_shape("x", x, f"[B, {sizes[0]}, {sizes[1]}]")
    plain = all(is_plain_linear(linear) and linear.bias is None for linear in (reduce, expand))
    if plain and is_plain(norm, nn.LayerNorm) and norm.normalized_shape == sizes[1:]:
        weights = reduce.weight, expand.weight, norm.weight, norm.bias
        return squeeze_excite_plus(x, *weights, groups=groups, eps=norm.eps)
    fields = as_input_of(reduce, x)
    gates = expand(torch.relu(reduce(squeezed(fields, groups)))).unflatten(1, sizes)
    return norm(fields * gates + fields).to(x.dtype)


class SENetPlus(nn.Module):
    """FiBiNET++'s squeeze-excite layer, `[B, F, D]` to `[B, F, D]`: see `squeeze_excite_plus`.

    The hidden width is `max(1, int(2 * groups * num_fields / reduction_ratio))`. The defaults are
    the paper's.

    Example:
        >>> gatekern.nn.SENetPlus(39, 16)(torch.randn(32, 39, 16)).shape
        torch.Size([32, 39, 16])
    """

    def __init__(
        self,
        num_fields: int,
        embedding_dim: int,
        reduction_ratio: float = 3,
        *,
        groups: int = 2,
        eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(
            num_fields=num_fields, embedding_dim=embedding_dim, reduction_ratio=reduction_ratio
        )
        check_groups(groups, embedding_dim)
        check_not_negative(eps=eps)
        self.sizes, self.groups = (int(num_fields), int(embedding_dim)), int(groups)
        inputs, factory = 2 * groups * num_fields, Factory(device=device, dtype=dtype)
        reduced = max(1, int(inputs / reduction_ratio))
        self.reduce = nn.Linear(inputs, reduced, bias=False, **factory)
        self.expand = nn.Linear(reduced, num_fields * embedding_dim, bias=False, **factory)
        self.norm = nn.LayerNorm(self.sizes[1], float(eps), **factory)

    def forward(self, x: Tensor) -> Tensor:
        return _reweight(x, self.reduce, self.expand, self.norm, self.sizes, self.groups)

    def extra_repr(self) -> str:
        return f"groups={self.groups}"
