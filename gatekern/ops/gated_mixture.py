"""POSO's mixture of experts, with one gate per expert that the tasks share."""

from typing import Any

from torch import Tensor

from .. import _fx
from ..backends.base import Backend
from ..dispatch import checks
from ..reference import gated_mixture as reference
from .dispatch import Dispatcher
from .layout import empty
from .op import Op, Values


class GatedMixture(Op):
    name = "gated_mixture"
    tensors = "Tensor experts, Tensor z, Tensor? task_logits"
    options = "float scale"
    returns = "Tensor"
    reference = staticmethod(reference.gated_mixture)

    def check(self, tensors: Values, options: Values) -> None:
        experts, z, task_logits = tensors
        checks.tensor("experts", experts, checks.FLOATS)
        checks.tensor("z", z, checks.FLOATS, experts)
        if experts.dim() != 3 or experts.shape[1] == 0:
            raise checks.wrong_shape("experts", experts, "[B, E, H] with E at least 1")
        batch, count, _ = experts.shape
        checks.shape("z", z, "[B, E]", batch, count)
        if task_logits is not None:
            checks.tensor("task_logits", task_logits, checks.FLOATS, experts)
            if task_logits.dim() != 3 or task_logits.shape[::2] != (batch, count):
                raise checks.wrong_shape(
                    "task_logits", task_logits, f"[B, T, E] = [{batch}, T, {count}]"
                )

    def past_gpu_limits(self, tensors: Values) -> str | None:
        experts, _, task_logits = tensors
        if experts.shape[1] > 64 or (task_logits is not None and task_logits.shape[1] > 16):
            return "the GPU kernels take E up to 64 and T up to 16"
        return None

    def allocate(self, tensors: Values, options: Values, training: bool) -> tuple[Any, ...]:
        experts, _, task_logits = tensors
        tasks = () if task_logits is None else (task_logits.shape[1],)
        return (empty(experts, experts.shape[0], *tasks, experts.shape[2]),)

    def backward(
        self,
        backend: Backend,
        tensors: Values,
        options: Values,
        incoming: Values,
        gradients: Values,
    ) -> None:
        backend.run("gated_mixture_backward", *tensors, *options, *incoming, *gradients)


_op = Dispatcher(GatedMixture())


@_fx.leaf
def gated_mixture(
    experts: Tensor, z: Tensor, task_logits: Tensor | None = None, *, scale: float = 2.0
) -> Tensor:
    """`scale * sum_e sigmoid(z_e) * experts_e`, `[B, H]`, or one such sum per task, `[B, T, H]`.

    Args:
        experts: `[B, E, H]`.
        z: `[B, E]` logits of the personal gates.
        task_logits: `[B, T, E]`. Task t also weights expert e by `softmax(task_logits_t)_e`. The
            weights are not renormalised.
        scale: 2 makes a logit of 0 leave its expert as it is.

    Example:
        >>> experts, z = torch.randn(32, 8, 64), torch.randn(32, 8)
        >>> gatekern.gated_mixture(experts, z, torch.randn(32, 3, 8)).shape
        torch.Size([32, 3, 64])
    """
    tensors, options = (experts, z, task_logits), (checks.number("scale", scale),)
    _op.op.check(tensors, options)
    return _op.call(tensors, options)[0]
