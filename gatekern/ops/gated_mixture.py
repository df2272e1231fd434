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
    scale = checks.number("scale", scale)
    return op.run(GatedMixture(experts=experts, z=z, task_logits=task_logits, scale=scale))[0]
