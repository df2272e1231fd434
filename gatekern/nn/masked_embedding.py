"""MultiFS's embedding table with its gates."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..ops.masked_embedding import masked_embedding, padding_row
from ._common import Device, check_positive


class MaskedEmbedding(nn.Module):
    """An embedding table that learns which ids each of `num_scenarios` scenarios needs.

    Every gate starts at exactly 1: soft gates are scaled by `1 / sigmoid(init_logit)`. Raise the
    temperature with `set_temperature` during the search. Then set `hard = True`, and each gate is
    0 or 1 by the sign of its logit. Both are saved in the `state_dict`.

    `gates`, `threshold` and `temperature` stay float32 when the model is cast to half precision,
    in which their small updates would round away.

    Example:
        >>> table = gatekern.nn.MaskedEmbedding(1000, 16, num_scenarios=3)
        >>> table(torch.randint(1000, (32, 39)), torch.randint(3, (32,))).shape
        torch.Size([32, 39, 16])
    """

    temperature: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        num_scenarios: int,
        *,
        init_logit: float = 0.5,
        init_threshold: float = 0.95,
        padding_idx: int | None = None,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(
            num_embeddings=num_embeddings, embedding_dim=embedding_dim, num_scenarios=num_scenarios
        )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.num_scenarios, self.sparse = num_scenarios, sparse
        self.init_logit, self.init_threshold = init_logit, init_threshold
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = nn.Parameter(
            torch.empty(num_embeddings, embedding_dim, device=device, dtype=dtype)
        )
        precise = torch.promote_types(self.weight.dtype, torch.float32)
        self.gates = nn.Parameter(
            self.weight.new_empty(num_embeddings, 1 + num_scenarios, dtype=precise)
        )
        self.threshold = nn.Parameter(self.gates.new_empty(1))
        self.register_buffer("temperature", self.gates.new_empty(1))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0
        self.gates.fill_(self.init_logit)
        self.threshold.fill_(self.init_threshold)
        self.temperature.fill_(1)
        self.hard = False
        self.scale = 1 + math.exp(-self.init_logit)

    def set_temperature(self, temperature: float) -> None:
        """Call it between steps. A new value recompiles nothing."""
        check_positive(temperature=temperature)
        self.temperature.fill_(temperature)

    def forward(self, ids: Tensor, scenario: Tensor, return_shared: bool = False) -> Any:
        """`[B, ..., D]`, or with `return_shared` also the rows masked by the shared gate alone."""
        return masked_embedding(
            ids,
            scenario,
            self.weight,
            self.gates,
            self.threshold,
            temperature=self.temperature,
            scale=1.0 if self.hard else self.scale,
            hard=self.hard,
            padding_idx=self.padding_idx,
            sparse=self.sparse,
            return_shared=return_shared,
        )

    # As a tensor, which safetensors and weights_only=True both accept.
    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.hard, self.scale], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        hard, self.scale = state.tolist()
        self.hard = bool(hard)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        precise = [
            self.gates,
            self.gates.grad,
            self.threshold,
            self.threshold.grad,
            self.temperature,
        ]

        def convert(t: Tensor) -> Tensor:
            converted = fn(t)
            if converted.element_size() < 4 and any(t is kept for kept in precise):
                return t.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call, unused-ignore]

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, num_scenarios={self.num_scenarios}, "
            f"padding_idx={self.padding_idx}, sparse={self.sparse}, hard={self.hard}"
        )
