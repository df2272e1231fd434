"""Exported programs that take their fields by name."""

from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature

import torch
from torch import Tensor, nn


def _by_name(model: nn.Module, names: Sequence[str], others: Sequence[str]) -> nn.Module:
    class ByName(nn.Module):
        def forward(self, **named: Tensor) -> Tensor:
            return model(named, **{name: named[name] for name in others})

    # Export's guards must be able to name each input.
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    vars(ByName.forward)["__signature__"] = Signature(parameters)
    (wrapped := ByName()).model = model
    return wrapped


def export(
    model: nn.Module, example: Mapping[str, Tensor], **others: Tensor
) -> torch.export.ExportedProgram:
    """`torch.export` in eval mode, to a program that takes each field as a keyword argument.

    AOTInductor matches those by name, where it takes a dictionary's values by position. Tensors
    with one row in `example` keep one row, and the others take any number. `others` are the
    model's further arguments, such as `scenario`.

    Example:
        >>> from gatekern.models import Categorical, FiBiNET, export
        >>> model = FiBiNET([Categorical("user", 100), Categorical("item", 100)], 8, [32])
        >>> program = export(model, {"user": torch.tensor([7]), "item": torch.arange(2)})
        >>> program.module()(item=torch.arange(50), user=torch.tensor([3])).shape
        torch.Size([50])
    """
    if both := example.keys() & others.keys():
        raise ValueError(f"{min(both)!r} names both a field and another argument")
    # Export would take one tensor given twice for one input.
    named = {name: t.clone() for name, t in {**example, **others}.items()}
    if all(len(t) < 2 for t in named.values()):
        raise ValueError("example must have two rows or more, as export takes 1 for a constant")
    shapes = torch.export.ShapesCollection()
    for t in named.values():
        rows = torch.export.Dim.DYNAMIC if len(t) > 1 else torch.export.Dim.STATIC
        shapes[t] = [rows, *[torch.export.Dim.AUTO] * (t.dim() - 1)]
    modes = {module: module.training for module in model.modules()}
    try:
        wrapped = _by_name(model, list(named), list(others)).eval()
        return torch.export.export(wrapped, (), named, dynamic_shapes=shapes)
    finally:
        for module, training in modes.items():
            module.training = training
