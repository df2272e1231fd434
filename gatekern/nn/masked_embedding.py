"""MultiFS's gates, for a table of our own or of someone else's.

MultiFS's embedding table with its gates.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed import tensors
from ..distributed.replicas import Tables, for_sparse_lookup
from ..ops.gate_penalties import gate_penalties
from ..ops.masked_embedding import masked_embedding, padding_row
from ..runtime import checks, private, tracing
from ..runtime.checks import Device, Factory, check_positive
from ..runtime.tracing import leaf
from ._edits import behind


@tracing.leaf
def _refuse_if_stale(hardness: Tensor) -> None:
    message = (
        "these gates are soft, but their buffers came from a model with hard gates. An "
        "averaged copy cannot follow select() or hard = True: make a new one after it."
    )
    if (known := checks.readable(hardness)) is not None:
        if known.any():
            raise RuntimeError(message)
    elif tracing.mode() in ("eager", "compile"):
        private.assert_async(hardness == 0, message)


@tracing.leaf
def _with_penalties(results: Any, gates: Tensor, temperature: Tensor, wanted: bool) -> Any:
    if not wanted:
        return results
    spread: Any = gates if tensors.is_sharded(gates) else None
    penalties = gate_penalties(
        gates if spread is None else spread.to_local(), temperature=temperature
    )
    if spread is not None:
        penalties = tensors.with_others(penalties[0]), tensors.with_others(penalties[1])
    return *(results if isinstance(results, tuple) else [results]), *penalties


class Gated(Tables):
    temperature: Tensor  # only ever changed in place, so that a captured CUDA graph follows it
    _hardness: Tensor  # `hard` as a buffer, which is all that an averaged copy learns of it

    def __init__(
        self,
        rows: int,
        num_scenarios: int,
        init_logit: float,
        init_threshold: float,
        factory: Factory,
    ) -> None:
        super().__init__()
        check_positive(num_scenarios=num_scenarios)
        self.num_scenarios, self._hard = num_scenarios, False
        self.init_logit, self.init_threshold = init_logit, init_threshold
        precise = torch.promote_types(factory["dtype"] or torch.get_default_dtype(), torch.float32)
        self.gates = nn.Parameter(
            torch.empty(rows, 1 + num_scenarios, device=factory["device"], dtype=precise)
        )
        self.threshold = nn.Parameter(self.gates.new_empty(1))
        self.register_buffer("temperature", self.gates.new_empty(1))
        self.register_buffer("_hardness", self.gates.new_zeros(1))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.gates.fill_(self.init_logit)
        self.threshold.fill_(self.init_threshold)
        self.temperature.fill_(1)
        self.hard = False
        self.scale = 1 + math.exp(-self.init_logit)

    @property
    def hard(self) -> bool:
        """Whether each gate is 0 or 1, by the sign of its logit. Hard gates are frozen."""
        return self._hard

    @hard.setter
    def hard(self, hard: bool) -> None:
        if hard and not self._hard:
            self._choose_by_sign()
        self._harden(bool(hard))

    def _choose_by_sign(self) -> None:
        """The op itself reads the signs."""

    def _harden(self, hard: bool) -> None:
        if hard != self._hard:
            self._hard = hard
            for t in behind(self, "gates", "threshold").values():
                if isinstance(t, nn.Parameter):
                    t.requires_grad_(not hard).grad = None
        if self._hardness.is_meta:  # as load_state_dict(assign=True) leaves it
            self._hardness = torch.empty_like(self.temperature)
        self._hardness.fill_(self._hard)

    def set_temperature(self, temperature: float) -> None:
        """Call it between steps. A new value recompiles nothing."""
        check_positive(temperature=temperature)
        self.temperature.fill_(temperature)

    def _logits(self) -> Tensor:
        return self.gates

    def _penalised(self) -> Tensor:
        return self.gates

    def _gate_arguments(self) -> dict[str, Any]:
        if not self._hard:
            _refuse_if_stale(self._hardness)
        return {
            "gates": self._logits(),
            "threshold": self.threshold,
            "temperature": self.temperature,
            "scale": 1.0 if self._hard else self.scale,
            "hard": self._hard,
        }

    def _with_penalties(self, results: Any, return_penalties: bool) -> Any:
        if return_penalties is False:  # a parametrisation runs on each reading of the gates
            return results
        return _with_penalties(results, self._penalised(), self.temperature, return_penalties)

    # As a tensor, which safetensors and weights_only=True both accept.
    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.hard, self.scale], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        hard, self.scale = state.tolist()
        self._harden(bool(hard))

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        state[prefix + "_hardness"] = self._hardness  # the extra state sets it
        super()._load_from_state_dict(state, prefix, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        precise = list(behind(self, "gates", "threshold", "temperature").values())
        precise += [t.grad for t in precise if t.grad is not None]

        def convert(t: Tensor) -> Tensor:
            converted = fn(t)
            if t is self._hardness:  # to_empty must not leave garbage in it
                device = converted.device
                return torch.zeros_like(t, device=device) if t.is_meta else t.to(device)
            if converted.element_size() < 4 and any(t is kept for kept in precise):
                return t.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call, unused-ignore]


@leaf
def _masked(ids: Tensor, scenario: Tensor, weight: Tensor, gates: Tensor, **options: Any) -> Any:
    if tensors.is_sharded(weight):
        distinct, weight, places = tensors.nearby(weight, ids)
        # One more row stands for the padding, and keeps the table from being empty.
        weight, gates = (
            F.pad(t, (0, 0, 0, 1)) for t in (weight, tensors.gathered(gates, distinct))
        )
        if (padding := options["padding_idx"]) is not None:
            places = places.masked_fill(ids == padding, len(distinct))
        ids, options["padding_idx"] = places, -1
    return masked_embedding(ids, scenario, weight, gates, **options)


class MaskedEmbedding(Gated):
    """An embedding table that learns which ids each of `num_scenarios` scenarios needs.

    Every gate starts at exactly 1: soft gates are scaled by `1 / sigmoid(init_logit)`. Raise the
    temperature with `set_temperature` during the search. Then set `hard = True`, and each gate is
    0 or 1 by the sign of its logit, and frozen. Both are saved in the `state_dict`.

    `gates`, `threshold` and `temperature` stay float32 when the model is cast to half precision,
    in which their small updates would round away.

    Example:
        >>> table = gatekern.nn.MaskedEmbedding(1000, 16, num_scenarios=3)
        >>> table(torch.randint(1000, (32, 39)), torch.randint(3, (32,))).shape
        torch.Size([32, 39, 16])
    """

    _tables = ("weight",)

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        num_scenarios: int,
        *,
        init_std: float = 1.0,
        init_logit: float = 0.5,
        init_threshold: float = 0.95,
        padding_idx: int | None = None,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_positive(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        factory = Factory(device=device, dtype=dtype)
        super().__init__(num_embeddings, num_scenarios, init_logit, init_threshold, factory)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.init_std, self.sparse = init_std, sparse
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = nn.Parameter(torch.empty(num_embeddings, embedding_dim, **factory))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.weight, std=self.init_std)
        if self.padding_idx is not None:
            self.weight[self.padding_idx :][:1] = 0  # `shard` resets an empty table

    def forward(
        self,
        ids: Tensor,
        scenario: Tensor,
        return_shared: bool = False,
        *,
        return_penalties: bool = False,
    ) -> Any:
        """`[B, ..., D]`, or a tuple that goes on with what else is asked for.

        `return_shared` adds the rows masked by the shared gate alone. `return_penalties` adds the
        two results of `gate_penalties`, on unscaled sigmoids. They belong in forward because FSDP
        gathers the gates only there.
        """
        rows = _masked(
            ids,
            scenario,
            for_sparse_lookup(self.weight) if self.sparse else self.weight,
            padding_idx=self.padding_idx,
            sparse=self.sparse,
            return_shared=return_shared,
            **self._gate_arguments(),
        )
        return self._with_penalties(rows, return_penalties)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, num_scenarios={self.num_scenarios}, "
            f"padding_idx={self.padding_idx}, sparse={self.sparse}, hard={self.hard}"
        )
