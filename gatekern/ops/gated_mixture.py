"""POSO's mixture of experts, with one gate per expert that the tasks share."""

from typing import NamedTuple

from torch import Tensor

from ..runtime import checks, tracing
from ..runtime.op import Op
from ..runtime.records import Allocator, Record
from .common import compute_type, sigmoid, without_autocast


class GatedMixture(NamedTuple):
    experts: Tensor
    z: Tensor
    task_logits: Tensor | None
    scale: float


class _Op(Op[GatedMixture]):
    forward_kernels = backward_kernels = "cpu", "gpu"

    def check(self, c: GatedMixture) -> None:
        experts, z, task_logits = c.experts, c.z, c.task_logits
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

    def past_gpu_limits(self, c: GatedMixture) -> str | None:
        if c.experts.shape[1] > 64 or (c.task_logits is not None and c.task_logits.shape[1] > 16):
            return "the GPU kernels take E up to 64 and T up to 16"
        return None

    def formula(self, c: GatedMixture) -> tuple[Tensor]:
        dtype = compute_type(c.experts, c.z, c.task_logits)
        weights = c.scale * sigmoid(c.z.to(dtype)).unsqueeze(1)
        if c.task_logits is not None:
            weights = weights * c.task_logits.to(dtype).softmax(2)
        with without_autocast(c.experts):  # [B, T, E] @ [B, E, H]
            out = (weights @ c.experts.to(dtype)).to(c.experts.dtype)
        return (out.squeeze(1) if c.task_logits is None else out,)

    def allocate(self, c: GatedMixture, empty: Allocator, training: bool) -> Record:
        batch, _, width = c.experts.shape
        tasks = () if c.task_logits is None else (c.task_logits.shape[1],)
        return self.Forward(call=c, out=empty(c.experts, (batch, *tasks, width)))


op = _Op("gated_mixture", GatedMixture)


@tracing.leaf
def gated_mixture(
    experts: Tensor, z: Tensor, task_logits: Tensor | None = None, *, scale: float = 2.0
) -> Tensor:
    """Adds up the outputs of several experts, each times a sigmoid gate. This is POSO's mixture.

        result = scale * sum_e(sigmoid(z[:, e]) * experts[:, e])

    With `task_logits`, each task t gets its own sum, in which expert e is also weighted by
    `softmax(task_logits[:, t])[:, e]`, as in MMoE. The gated weights are not renormalised.
    `gatekern.nn.POSOMMoE` is the layer that holds the experts and the gates.

    Args:
        experts: The outputs of E experts, `[B, E, H]`.
        z: The logits of the experts' gates, `[B, E]`. All tasks share them.
        task_logits: Each of T tasks' logits over the experts, `[B, T, E]`, or None.
        scale: The value of a gate that is fully open. With 2, a logit of 0 multiplies by 1.

    Returns:
        The mixture, `[B, H]`, or with `task_logits` one for each task, `[B, T, H]`.

    Raises:
        ValueError: If the shapes do not agree on B and E.

    Example:
        >>> experts, z = torch.randn(32, 8, 64), torch.randn(32, 8)
        >>> gatekern.gated_mixture(experts, z).shape
        torch.Size([32, 64])
        >>> gatekern.gated_mixture(experts, z, task_logits=torch.randn(32, 3, 8)).shape
        torch.Size([32, 3, 64])
    """
    scale = checks.number("scale", scale)
    return op.run(GatedMixture(experts=experts, z=z, task_logits=task_logits, scale=scale))[0]
