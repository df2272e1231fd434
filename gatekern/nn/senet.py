"""Field reweighting: FiBiNET's SENet, and the one-layer form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..dispatch import checks
from ..ops.gate_multiply import gate_multiply
from ..ops.squeeze_excite import ACTIVATIONS, SQUEEZES, squeeze_excite
from ._common import Device, Factory, check_positive


class SENet(nn.Module):
    """FiBiNET's squeeze-excite layer, `[B, F, D]` to `[B, F, D]`.

    The hidden width is `max(1, int(num_fields / reduction_ratio))`, and the ratio may be under 1.
    The defaults are the paper's. Its ReLU gates can die and zero a field for good;
    `activation="sigmoid"` cannot.

    Example:
        >>> senet = gatekern.nn.SENet(num_fields=39)
        >>> senet.importances(torch.randn(32, 39, 16)).shape
        torch.Size([32, 39])
    """

    def __init__(
        self,
        num_fields: int,
        reduction_ratio: float = 3,
        *,
        squeeze: str = "mean",
        activation: str = "relu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(num_fields=num_fields, reduction_ratio=reduction_ratio)
        checks.option("squeeze", squeeze, SQUEEZES)
        checks.option("activation", activation, ACTIVATIONS)
        self.squeeze, self.activation = squeeze, activation
        reduced = max(1, int(num_fields / reduction_ratio))
        factory = Factory(device=device, dtype=dtype)
        self.reduce = nn.Linear(num_fields, reduced, bias, **factory)
        self.expand = nn.Linear(reduced, num_fields, bias, **factory)

    def _reweight(self, x: Tensor, return_gates: bool) -> Any:
        reduce, expand = self.reduce, self.expand
        if x.dim() != 3 or x.shape[1] != reduce.in_features:
            raise checks.wrong_shape("x", x, f"[B, {reduce.in_features}, D]")
        weights = reduce.weight, expand.weight, reduce.bias, expand.bias
        return squeeze_excite(
            x, *weights, squeeze=self.squeeze, activation=self.activation, return_gates=return_gates
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._reweight(x, return_gates=False)

    @torch.no_grad()
    def importances(self, x: Tensor) -> Tensor:
        """The gate on each field of each sample, `[B, F]`."""
        return self._reweight(x, return_gates=True)[1]

    def extra_repr(self) -> str:
        return f"squeeze={self.squeeze!r}, activation={self.activation!r}"


class OneLayerSENet(nn.Module):
    """Reweights each field by `sigmoid(BatchNorm(Linear(flatten(x))))`, `[B, F, D]` to the same.

    Example:
        >>> gatekern.nn.OneLayerSENet(39, 16)(torch.randn(32, 39, 16)).shape
        torch.Size([32, 39, 16])
    """

    def __init__(
        self,
        num_fields: int,
        embedding_dim: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(num_fields=num_fields, embedding_dim=embedding_dim)
        self.num_fields, self.embedding_dim = num_fields, embedding_dim
        factory = Factory(device=device, dtype=dtype)
        # BatchNorm would subtract a bias.
        self.linear = nn.Linear(num_fields * embedding_dim, num_fields, bias=False, **factory)
        self.norm = nn.BatchNorm1d(num_fields, **factory)

    def _scores(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.num_fields, self.embedding_dim):
            raise checks.wrong_shape("x", x, f"[B, {self.num_fields}, {self.embedding_dim}]")
        return self.linear(x.flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        return gate_multiply(x, self.norm(self._scores(x)).unsqueeze(2), scale=1.0)

    @torch.no_grad()
    def importances(self, x: Tensor) -> Tensor:
        """The gates that `forward` would apply, `[B, F]`. The running statistics do not move."""
        norm = self.norm
        mean, variance = (None, None) if norm.training else (norm.running_mean, norm.running_var)
        logits = F.batch_norm(
            self._scores(x), mean, variance, norm.weight, norm.bias, norm.training, eps=norm.eps
        )
        return torch.sigmoid(logits)
