"""One user, many items: fields that came with one row do their share of a first layer once."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.layout import FieldLayout, Inputs
from ..fields.lookup import constants
from ..nn._edits import is_plain
from ..runtime import tracing
from .embedding import FieldEmbedding


def item_places(layout: FieldLayout, inputs: Inputs) -> tuple[int, ...]:
    """The fields that have a row for each item, if some others have one row. Call it on inputs
    that have been checked."""
    # A program from jit.trace also takes whole rows.
    if not isinstance(inputs, Mapping) or tracing.mode() == "jit":
        return ()
    columns = [inputs[p.name] for p in layout.places]
    if not all(isinstance(t, Tensor) for t in columns):  # as under torch.fx
        return ()
    places = tuple([i for i, t in enumerate(columns) if t.shape[0] != 1])
    return places if len(places) < len(columns) else ()


def _of_items(t: Tensor, places: Sequence[int]) -> Tensor:
    """From `[N, F, D]` to `[N, items' fields * D]`."""
    if places[-1] - places[0] == len(places) - 1:
        return t[:, places[0] : places[-1] + 1].flatten(1)
    return t.index_select(1, constants((tuple(places),), t.device)[0]).flatten(1)


def split(x: Tensor, places: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The request's one row, with zeros for the items' fields; and the items' fields."""
    request = x[:1].index_fill(1, constants((tuple(places),), x.device)[0], 0)
    return request.flatten(1), _of_items(x, places)


def first_layer(request: Tensor, items: Tensor, places: Sequence[int], linear: Any) -> Tensor:
    weight = linear.weight.unflatten(1, (-1, items.shape[1] // len(places)))
    return torch.addmm(
        F.linear(request, linear.weight, linear.bias), items, _of_items(weight, places).T
    )


def first_layer_for(embedding: Any, inputs: Inputs, x: Tensor) -> Callable[[Any], Tensor] | None:
    """A function that applies a Linear to x, if the inputs let it save work."""
    if not is_plain(embedding, FieldEmbedding) or not isinstance(x, Tensor):
        return None
    if not (places := item_places(embedding.layout, inputs)):
        return None
    shared = partial(first_layer, *split(x, places), places)
    return lambda linear: shared(linear) if is_plain(linear, nn.Linear) else linear(x.flatten(1))
