"""MultiFS's gates, for a table of our own or of someone else's."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..ops.gate_penalties import gate_penalties
from ._common import Factory, check_positive


class Gated(nn.Module):
    temperature: Tensor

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
        if bool(hard) != self._hard:
            self._hard = bool(hard)
            for parameter in (self.gates, self.threshold):
                parameter.requires_grad_(not hard).grad = None

    def set_temperature(self, temperature: float) -> None:
        """Call it between steps. A new value recompiles nothing."""
        check_positive(temperature=temperature)
        self.temperature.fill_(temperature)

    def _gate_arguments(self) -> dict[str, Any]:
        return {
            "gates": self.gates,
            "threshold": self.threshold,
            "temperature": self.temperature,
            "scale": 1.0 if self._hard else self.scale,
            "hard": self._hard,
        }

    def _with_penalties(self, results: Any, return_penalties: bool) -> Any:
        if not return_penalties:
            return results
        penalties = gate_penalties(self.gates, temperature=self.temperature)
        return *(results if isinstance(results, tuple) else [results]), *penalties

    # As a tensor, which safetensors and weights_only=True both accept.
    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.hard, self.scale], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.hard, self.scale = state.tolist()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        gates, threshold = self.gates, self.threshold
        precise = gates, gates.grad, threshold, threshold.grad, self.temperature

        def convert(t: Tensor) -> Tensor:
            converted = fn(t)
            if converted.element_size() < 4 and any(t is kept for kept in precise):
                return t.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call, unused-ignore]
