"""Stacks of Linears and ReLUs in any model: which ones gain by `gatekern.nn.MLP`'s route."""

from typing import Any

from torch import Tensor, nn

from ..nn._edits import why_not_plain
from ..nn.linear import may_skip
from ..nn.mlp import is_beside_relu, leaves_rectified, run_layers
from ..ops.dense_layer import routes
from ..runtime import tracing
from ._libraries import DEEPCTR_DNN, Unfit, deepctr_layers, path_of


def is_stack(kind: type) -> bool:
    """Whether the class's forward only calls a list of modules in turn."""
    is_sequential = getattr(kind, "forward", None) is nn.Sequential.forward
    return is_sequential or path_of(kind) == DEEPCTR_DNN


def _layers(stack: Any) -> list[Any]:
    return list(stack) if isinstance(stack, nn.Sequential) else deepctr_layers(stack)


def run_stack(stack: nn.Module, x: Any) -> Any:
    return run_layers(_layers(stack), x)


def is_too_small(x: Any) -> bool:
    """A quick test for an input on which no layer can gain: a few rows, or any on a GPU."""
    # Under torch.compile, a branch on the number of rows would recompile.
    if type(x) is not Tensor or tracing.mode() != "eager" or x.is_nested or x.dim() == 0:
        return False
    values_per_row = x.shape[-1] if x.is_floating_point() else 1  # an id may become a row
    return not x.is_cpu or x.numel() < routes.FEWEST_ROWS * values_per_row


def _is_wide(linear: nn.Linear) -> bool:
    return min(linear.in_features, linear.out_features) >= routes.NARROWEST


def holds_linears(module: nn.Module) -> bool:
    """Whether the report should name the module: a stack with Linears, or a holder of wide ones."""
    linears = [m for m in module.children() if isinstance(m, nn.Linear)]
    if is_stack(type(module)):
        return bool(linears) or not isinstance(module, nn.Sequential)
    is_ours = any(path_of(base).startswith("gatekern.") for base in type(module).__mro__)
    return not is_ours and any(map(_is_wide, linears))


def check_stack(stack: nn.Module) -> None:
    """Raises `Unfit` unless `run_layers` would fuse one of its Linears in a large batch."""
    if not is_stack(kind := type(stack)):
        raise Unfit("a forward of your own calls its Linears. Put them in an nn.Sequential")
    if kind is not nn.Sequential and kind.__module__.startswith("torch."):
        # Quantisation and fully_shard look at the exact classes that they made.
        raise Unfit(f"PyTorch has made it a {kind.__name__}")
    layers, rectified, reasons = _layers(stack), False, []
    for i, layer in enumerate(layers):
        if isinstance(layer, nn.Linear) and is_beside_relu(layers, i, rectified):
            if (reason := _why_no_gain(layer)) is None:
                return
            reasons.append(reason)
        rectified = leaves_rectified(layer, rectified)
    raise Unfit(reasons[0] if reasons else "no Linear is next to a plain ReLU, whose zeros we skip")


def _why_no_gain(linear: nn.Linear) -> str | None:
    if reason := why_not_plain(linear, nn.Linear):
        return f"a Linear {reason}"
    if not _is_wide(linear):
        return f"its Linears have under {routes.NARROWEST} inputs or outputs, too few to gain"
    if not may_skip(routes.SMALLEST, weight := linear.weight, weight.dtype):
        return f"it is {weight.dtype} on {weight.device}, and only a CPU's products gain"
    return None
