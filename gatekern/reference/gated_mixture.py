from torch import Tensor

from .common import compute_type, sigmoid, without_autocast


def gated_mixture(
    experts: Tensor, z: Tensor, task_logits: Tensor | None, scale: float
) -> tuple[Tensor]:
    dtype = compute_type(experts, z, task_logits)
    weights = scale * sigmoid(z.to(dtype)).unsqueeze(1)
    if task_logits is not None:
        weights = weights * task_logits.to(dtype).softmax(2)
    with without_autocast(experts):
        out = (weights @ experts.to(dtype)).to(experts.dtype)
    return (out.squeeze(1) if task_logits is None else out,)
