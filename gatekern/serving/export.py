"""Exported programs that take their fields by name."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn

from ..fields.encoding import keyword
from ..fields.layout import layouts_in
from ..fields.places import Place
from ..nn._edits import in_eval_mode
from .ranker import names_of_fields


def _filled(t: Tensor, place: Place | None) -> Tensor:
    """t with the field's center, or 0, for each NaN, as `encode` fills in a missing number."""
    if place is None or not t.is_floating_point():
        return t
    return torch.where(t.isnan(), t.new_tensor(place.center), t)


def _by_name(model: nn.Module, names: Sequence[str], others: Sequence[str]) -> nn.Module:
    """The model, as a module that takes each of `names` under its keyword."""
    places = {place.name: place for _, layout in layouts_in(model) for place in layout.places}

    class ByName(nn.Module):
        def forward(self, **given: Tensor) -> Tensor:
            named = {name: _filled(given[keyword(name)], places.get(name)) for name in names}
            return model(named, **{name: named[name] for name in others})

    # Export's guards must be able to name each input.
    keywords = "self", *map(keyword, names)
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in keywords]
    vars(ByName.forward)["__signature__"] = Signature(parameters)
    (wrapped := ByName()).model = model
    return wrapped


def _to_keywords(module: nn.Module, args: Any, named: dict[str, Tensor]) -> Any:
    return args, {keyword(name): t for name, t in named.items()}


def _taking_names(make_module: Any, *args: Any, **kwargs: Any) -> nn.Module:
    """A program's module, which also takes a field under a name such as "user id"."""
    module = make_module(*args, **kwargs)
    module.register_forward_pre_hook(_to_keywords, prepend=True, with_kwargs=True)
    return module


def _for_example(model: Any, example: Mapping[str, Tensor], others: Iterable[Tensor]) -> nn.Module:
    """What `export` traces: if `example` is a request, the model's ranker, and otherwise the model.

    A request has some fields of one row, and one row in each of `others`, such as `scenario`.
    """
    if not hasattr(model, "ranker") or any(len(t) != 1 for t in others):
        return model
    if request := [name for name in names_of_fields(model) if len(example.get(name, ())) == 1]:
        with suppress(RuntimeError):  # FiBiNET has an edit that only the whole model keeps
            return model.ranker(request)
    return model


def export(
    model: nn.Module, example: Mapping[str, Tensor], **others: Tensor
) -> torch.export.ExportedProgram:
    """Exports a model in eval mode as a program of plain PyTorch ops, which runs without gatekern.

    The program takes each field as a keyword argument, because AOTInductor would match a
    dictionary's values by position. It reads NaN as a missing number. `encode` is not part of it:
    `encoding_rules` describes that step for a server.

    A name such as "user id" works in `program.module()`. A saved or compiled program takes such a
    field under the `keyword` that `encoding_rules` gives.

    Args:
        model: a model or a ranker. If some fields of `example` have one row, a model is exported as
            its ranker, which does those fields' work once.
        example: a batch, as a mapping from field names to tensors. A tensor with one row must
            always have one row, and the others may later have any number.
        **others: examples of the model's further arguments, such as MultiFS's `scenario`.

    Returns:
        The program. Run it with `program.module()(**inputs)`, or pass it to `torch.onnx.export` or
        AOTInductor.

    Raises:
        ValueError: no tensor has two or more rows, or a name is in both `example` and `others`.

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
        raise ValueError(
            "example must have two rows or more in some tensor, because torch.export would fix a "
            "batch size of 1 for good"
        )
    shapes = torch.export.ShapesCollection()
    for t in named.values():
        rows = torch.export.Dim.DYNAMIC if len(t) > 1 else torch.export.Dim.STATIC
        shapes[t] = [rows, *[torch.export.Dim.AUTO] * (t.dim() - 1)]
    wrapped = _by_name(_for_example(model, example, others.values()), list(named), list(others))
    given = {keyword(name): t for name, t in named.items()}
    with in_eval_mode(wrapped):
        program = torch.export.export(wrapped, (), given, dynamic_shapes=shapes)
    if given.keys() != named.keys():
        vars(program)["module"] = partial(_taking_names, program.module)
    return program
