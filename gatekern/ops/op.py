"""What an op must define. dispatch.py makes a differentiable, compilable function of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..backends.base import Backend
from .layout import empty_like

# The op's tensors (None where one is absent) or its options, in the order of its schema.
Values = Sequence[Any]


class Op(ABC):
    name: str
    tensors: str  # the schema of the tensor arguments; the first is floating
    options: str  # the schema of the other arguments
    returns: str  # the schema of the results, then of any state that backward reads
    results = 1  # how many of those the reference returns
    differentiable = 1  # how many of the results take a gradient
    skips_unused_results = True  # backward gets None, not zeros, for a result that nobody used
    reference: Callable[..., tuple[Tensor | None, ...]]

    @abstractmethod
    def check(self, tensors: Values, options: Values) -> None:
        """Raises unless types, shapes, devices and options are right."""

    def indices(self, tensors: Values) -> list[tuple[str, Tensor | None, int]]:
        """The name, tensor and limit of each input that indexes another."""
        return []

    def past_gpu_limits(self, tensors: Values) -> str | None:
        """Why the GPU kernels cannot take these shapes, if so."""
        return None

    @abstractmethod
    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        """Empty results and state. This is also the op's fake implementation."""

    def forward(self, backend: Backend, tensors: Values, options: Values, outputs: Values) -> None:
        backend.run(self.name + "_forward", *tensors, *options, *outputs)

    def allocate_gradients(self, tensors: Values, options: Values, needs: Values) -> list[Any]:
        """An empty gradient for each tensor that needs one."""
        return [empty_like(t) if need else None for t, need in zip(tensors, needs, strict=True)]

    @abstractmethod
    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        """Fills `gradients`. `incoming` is the results' gradients, then the state."""

    def finish_gradients(self, tensors: Values, options: Values, gradients: list[Any]) -> None:
        """Gives the gradients their last form, outside torch.compile."""
        return
