"""A ranker's first layer, as the sum of three kinds of pair.

Each part takes the request's R fields, `[R, D]`, and the items' I fields, `[N, I, D]`, with their
gates, `[N, R]` and `[N, I]`. It gives its pairs' share of the layer, `[N, H]`. A gate is a scalar,
so a reweighted pair is the product of the plain fields, times both gates.

FiBiNET for one request and many items.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product
from math import isqrt
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..fields.layout import Inputs
from ..fields.lookup import constants
from ..io.checkpoint import Model
from ..models.embedding import FieldEmbedding
from ..nn._edits import has_plain_weight, is_plain
from ..ops import blas
from ..ops.bilinear_interaction import bilinear_interaction
from ..ops.bilinear_linear import bilinear_linear
from ..ops.common import without_autocast
from ..runtime import checks, tracing
from ..runtime.tracing import leaf

Pairs = Sequence[tuple[int, int]]


class Weights(NamedTuple):
    """The model's own. Each list has the raw branch's, then the reweighted one's."""

    bilinear: Sequence[Tensor]
    dense: Sequence[Tensor]  # [H, P * D]
    kind: str

    @property
    def fields(self) -> int:
        """F, from P = F * (F - 1) / 2."""
        return isqrt(2 * self.dense[0].shape[1] // self.bilinear[0].shape[-1]) + 1

    def _places(self, pairs: Pairs) -> list[int]:
        count = self.fields
        return [i * (2 * count - i - 1) // 2 + j - i - 1 for i, j in map(sorted, pairs)]

    def matrices(self, pairs: Pairs) -> Tensor:
        """Each pair's bilinear matrix: `[2, pairs, D, D]`."""
        both = torch.stack(list(self.bilinear))
        if self.kind == "all":
            return both.unsqueeze(1).repeat(1, len(pairs), 1, 1)
        return both[:, self._places(pairs) if self.kind == "interaction" else list(map(min, pairs))]

    def among(self, fields: Sequence[int]) -> Tensor:
        """Both branches' `weight` for `bilinear_interaction` on these fields alone."""
        if self.kind == "interaction":
            return self.matrices(list(combinations(fields, 2)))
        both = torch.stack(list(self.bilinear))
        return both if self.kind == "all" else both[:, list(fields[:-1])]

    def rows(self, pairs: Pairs, branch: int) -> Tensor:
        """What each element of each pair adds to the layer: `[pairs, D, H]`."""
        every = self.dense[branch].unflatten(1, (-1, self.bilinear[0].shape[-1]))
        return every[:, self._places(pairs)].permute(1, 2, 0).contiguous()


def _product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b`, added to `total` if given. Outside a graph it takes the fused ops' library."""
    if tracing.mode() != "eager":
        return a @ b if total is None else torch.addmm(total, a, b)
    if total is None:
        return blas.product(a, b)
    blas.add_product(a, b, total)
    return total


class RequestPairs(nn.Module):
    """The raw pairs are one bias, and each reweighted pair is one row that its gates scale."""

    bilinear: Tensor
    raw: Tensor
    reweighted: Tensor

    def __init__(self, weights: Weights, request: Sequence[int]) -> None:
        super().__init__()
        self.kind, pairs = weights.kind, list(combinations(request, 2))
        self.sides = tuple(zip(*combinations(range(len(request)), 2), strict=True))
        self.register_buffer("bilinear", weights.among(request))
        self.register_buffer("raw", weights.rows(pairs, 0).flatten(0, 1))
        self.register_buffer("reweighted", weights.rows(pairs, 1))

    def forward(self, request: Tensor, items: Tensor, gates: Tensor, item_gates: Tensor) -> Tensor:
        raw, reweighted = (
            bilinear_interaction(request.unsqueeze(0), self.bilinear[branch], kind=self.kind)
            for branch in (0, 1)
        )
        rows = (reweighted.transpose(0, 1) @ self.reweighted).squeeze(1)
        by_field = gates.t().contiguous()  # whole rows are faster to gather
        left, right = constants(self.sides, gates.device)
        scales = by_field.index_select(0, left) * by_field.index_select(0, right)
        return _product(scales.t(), rows) + raw.flatten(1) @ self.raw


class MixedPairs(nn.Module):
    """Given the request, each pair is a linear function of its item field.

    So the raw pairs add up to one matrix on the items. The reweighted ones cannot, as the request's
    gates differ from item to item. They are made an item field at a time, which the cache holds.
    """

    bilinear: Tensor  # [2, I, D, R, D]
    raw: Tensor  # [I, R * D, H]
    reweighted: Tensor

    def __init__(self, weights: Weights, request: Sequence[int], items: Sequence[int]) -> None:
        super().__init__()
        pairs, count = list(product(items, request)), len(items)
        matrices = weights.matrices(pairs).unflatten(1, (count, -1)).transpose(2, 3).contiguous()
        self.request_is_left = tuple(int(r < i) for i, r in pairs)
        self.register_buffer("bilinear", matrices)
        for branch, name in enumerate(("raw", "reweighted")):
            rows = weights.rows(pairs, branch)
            self.register_buffer(name, rows.view(count, -1, rows.shape[2]))

    def forward(self, request: Tensor, items: Tensor, gates: Tensor, item_gates: Tensor) -> Tensor:
        # Field i's R pairs are `item @ maps[branch, i]`: `(r @ W) * item`, or `(item @ W) * r`.
        projected = (request.t().unsqueeze(2) * self.bilinear).sum(2, keepdim=True)
        element = torch.arange(request.shape[1], device=request.device)
        either = projected * (element.view(-1, 1, 1) == element), self.bilinear * request
        is_left = constants((self.request_is_left,), request.device)[0] > 0
        maps = torch.where(is_left.view(-1, 1, request.shape[0], 1), *either).flatten(3)
        total = _product(items.flatten(1), (maps[0] @ self.raw).flatten(0, 1))
        scales = gates.unsqueeze(2).expand(-1, -1, items.shape[2]).flatten(1)
        fields = (item_gates.unsqueeze(2) * items).unbind(1)
        for field, own, rows in zip(
            fields, maps[1].unbind(), self.reweighted.unbind(), strict=True
        ):
            total = _product((field @ own).mul_(scales), rows, total)
        return total


class ItemPairs(nn.Module):
    """These are as in the model."""

    bilinear: Tensor
    dense: Tensor

    def __init__(self, weights: Weights, items: Sequence[int]) -> None:
        super().__init__()
        self.kind, pairs = weights.kind, list(combinations(items, 2))
        halves = [weights.rows(pairs, branch).flatten(0, 1).t() for branch in (0, 1)]
        self.register_buffer("bilinear", weights.among(items))
        self.register_buffer("dense", torch.stack(halves).contiguous())

    def forward(self, request: Tensor, items: Tensor, gates: Tensor, item_gates: Tensor) -> Tensor:
        raw, reweighted = (
            bilinear_linear(x, self.bilinear[branch], self.dense[branch], kind=self.kind)
            for branch, x in enumerate((items, item_gates.unsqueeze(2) * items))
        )
        return raw + reweighted


def pair_parts(weights: Weights, request: Sequence[int], items: Sequence[int]) -> nn.ModuleDict:
    """Those that have any pairs."""
    found = nn.ModuleDict()
    if len(request) > 1:
        found["request"] = RequestPairs(weights, request)
    if request and items:
        found["mixed"] = MixedPairs(weights, request, items)
    if len(items) > 1:
        found["item"] = ItemPairs(weights, items)
    return found


def require_foldable(name: str, module: nn.Module, *kinds: type[nn.Module]) -> None:
    """The ranker does this module's work in another order, so it must be known what that is."""
    kind: Any = parametrize.type_before_parametrizations(module)
    if not any(kind.forward is k.forward for k in kinds):
        cause = f"is a {kind.__module__}.{kind.__name__}. Merge it into the layer that it replaced"
    elif isinstance(module, nn.Linear) and not has_plain_weight(module):
        cause = f"has a {type(module.weight).__name__} for a weight. Make that a plain tensor"
    elif not is_plain(module, type(module)):
        cause = "has a hook, global or its own, or a replaced forward. Remove that"
    else:
        return
    raise RuntimeError(f"ranker() rearranges the work of {name}, which {cause} first.")


def _places(chosen: Iterable[Any], names: Sequence[Any]) -> list[int]:
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        raise TypeError(f"request_fields must be a list of fields' names; got {chosen!r}")
    places = []
    for name in chosen:
        if name not in names:
            known = ", ".join(map(str, names))
            raise ValueError(f"request field {name!r} is not one of the fields: {known}")
        if (place := names.index(name)) in places:
            raise ValueError(f"request_fields has {name!r} more than once")
        places.append(place)
    return sorted(places)


@leaf
def _embed(embedding: nn.Module, inputs: Any, names: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """All the fields, `[N, F, D]`, and the request's, `[R, D]`, which N = 0 has too."""
    by_name = isinstance(embedding, FieldEmbedding)
    if not isinstance(inputs, Mapping if by_name else Sequence):
        wanted = "map field names to tensors" if by_name else "be a list of embeddings"
        raise TypeError(
            f"a ranker's inputs must {wanted}, with one row for each request field; "
            f"got {type(inputs).__name__}"
        )
    given = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs))
    for name in names:  # the embedding refuses those that are missing
        t = given.get(name)
        if isinstance(t, Tensor) and (t.dim() == 0 or t.shape[0] != 1):
            raise checks.wrong_shape(f"request field {name!r}", t, "[1, ...], with one row")
    x = embedding(inputs)
    if not names:
        request = x.new_zeros(0, x.shape[2])
    else:
        request = embedding(inputs, names)[0] if by_name else torch.cat([inputs[i] for i in names])
    return x.detach(), request.detach()


@leaf
def _first_layer(
    pairs: nn.ModuleDict,
    bias: Tensor,
    places: tuple[tuple[int, ...], ...],
    request: Tensor,
    x: Tensor,
    gates: Tensor,
) -> Tensor:
    ours, theirs = (constants((each,), x.device)[0] for each in places)
    sides = [x.index_select(1, theirs), gates.index_select(1, ours), gates.index_select(1, theirs)]
    count, extra = x.shape[0], 0
    if tracing.mode() == "eager" and blas.keeps_code_by_shape(bias, count, len(bias)):
        extra = blas.standard_size(count) - count
        sides = [F.pad(t, (0, 0) * (t.dim() - 1) + (0, extra)) for t in sides]
    sides = [t.to(bias.dtype) for t in (request, *sides)]
    with without_autocast(bias):
        total = sum([part(*sides) for part in pairs.values()], bias)
    return total[:count] if extra else total


class Ranker(Model):
    """A frozen copy of a FiBiNET, from `FiBiNET.ranker`, that scores N items for one request.

    It takes the model's mapping, with one row for each of `request_fields` and N for the others,
    and gives the logits of the model in eval mode, `[N]`. They have no gradient.

    Example:
        >>> from gatekern.models import Categorical, FiBiNET
        >>> model = FiBiNET([Categorical(name, 100) for name in ("user", "hour", "item")], 8, [32])
        >>> ranker = model.ranker(["user", "hour"])
        >>> user, hour, items = torch.tensor([7]), torch.tensor([20]), torch.arange(50)
        >>> ranker({"user": user, "hour": hour, "item": items}).shape
        torch.Size([50])
    """

    bias: Tensor
    _ATTRIBUTES: ClassVar = {
        "senet_activation": "senet.activation",
        "request_fields": "request_fields",
    }

    def __init__(
        self, model: Any, request_fields: Iterable[str | int], weights: Weights, bias: Tensor
    ) -> None:
        super().__init__()
        config = model._config() if model._built_from.named else model._built_from  # a pickle's
        self._built_from, self._code = replace(config, model="Ranker"), model._code
        names: list[Any] = list(range(weights.fields))
        if isinstance(model.embedding, FieldEmbedding):
            names = [field.name for field in model.embedding.layout.fields]
        request = _places(request_fields, names)
        items = [i for i in range(len(names)) if i not in request]
        self.request_fields = tuple(names[i] for i in request)
        self._places = tuple(request), tuple(items)  # not buffers, which averaging would change
        self.embedding, self.senet = model.embedding, model.senet
        self.head, self.linear = model.head, model.linear
        self.pairs = pair_parts(weights, request, items)
        self.register_buffer("bias", bias.detach())
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode."""
        return super().train(False)

    def forward(self, inputs: Inputs) -> Tensor:
        x, request = _embed(self.embedding, inputs, self.request_fields)
        gates = self.senet.importances(x)
        first = _first_layer(self.pairs, self.bias, self._places, request, x, gates)
        linear = self.linear(inputs if isinstance(self.embedding, FieldEmbedding) else x)
        return linear.flatten(1).sum(1).detach() + self.head(first).squeeze(1)

    def extra_repr(self) -> str:
        return f"request_fields={list(self.request_fields)}"
