"""What users do to a model's inner layers: pruning, adapting, hooking and averaging."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import get_ema_multi_avg_fn


def inner(module, kind=nn.Linear):
    return [name for name, part in module.named_modules() if name and type(part) is kind]


class Adapter(nn.Module):
    """As LoRA: it adds a product, and has none of a Linear's attributes."""

    def __init__(self, base):
        super().__init__()
        self.base, self.delta = base, nn.Parameter(torch.randn_like(base.weight) / 4)

    def forward(self, x):
        return self.base(x) + x @ self.delta.T


class Tripled(nn.Module):
    def forward(self, weight):
        return 3 * weight


# Each changes one Linear, and returns the weight that a plain one would need to match it.
def adapted(module, path, linear):
    module.set_submodule(path, adapter := Adapter(linear))
    return linear.weight + adapter.delta


def pruned_and_reloaded(module, path, linear):
    prune.l1_unstructured(linear, "weight", 0.3)
    linear.load_state_dict(linear.state_dict() | {"weight_orig": 2 * linear.weight_orig})
    return linear.weight_orig * linear.weight_mask


def parametrised(module, path, linear):
    return parametrize.register_parametrization(linear, "weight", Tripled()).weight


def hooked(module, path, linear):
    linear.register_forward_pre_hook(lambda _, args: 2 * args[0])
    return 2 * linear.weight


def given_a_forward(module, path, linear):
    linear.forward = lambda x: nn.Linear.forward(linear, -x)
    return -linear.weight


AVERAGES = {
    "swa": {},
    "swa-buffers": {"use_buffers": True},
    "ema-buffers": {"use_buffers": True, "multi_avg_fn": get_ema_multi_avg_fn(0.9)},
}


class Adapted(nn.Module):
    """A low-rank term, as a parametrisation."""

    def __init__(self, weight):
        super().__init__()
        self.left, self.right = (nn.Parameter(torch.randn(n, 1)) for n in weight.shape)

    def forward(self, weight):
        return weight + self.left @ self.right.T


def adapt(module, name="weight"):
    parametrize.register_parametrization(module, name, Adapted(getattr(module, name)))


def cut(module, name="weight"):
    prune.l1_unstructured(module, name, 0.3)


EDITS = {
    "pruned table": lambda m: cut(m.embedding),
    "adapted table": lambda m: adapt(m.embedding),
    "pruned gates": lambda m: cut(m.embedding, "gates"),
    "adapted gates": lambda m: adapt(m.embedding, "gates"),
    "wrapped table": lambda m: setattr(m, "embedding", checkpoint_wrapper(m.embedding)),
    "hooked table": lambda m: m.embedding.register_forward_hook(
        lambda _, __, out: out.tanh() if isinstance(out, torch.Tensor) else None
    ),
    "pruned tower": lambda m: cut(m.towers[1].output),
    "adapted tower": lambda m: adapt(m.towers[1].hidden[0]),
    "hooked tower": lambda m: m.towers[1].register_forward_hook(lambda _, __, out: 2 * out),
    "edited tower": lambda m: m.towers[1].hidden.__setitem__(1, nn.Tanh()),
    "shared layer": lambda m: setattr(m.towers[1], "output", m.towers[0].output),
}
