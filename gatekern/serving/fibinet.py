"""FiBiNET's ranker, whose first layer is the sum of three parts: the pairs of two request fields,
of a request field and an item field, and of two item fields.

In plain ops each part takes the request's R fields, `[R, D]`, and the items' I fields, `[N, I, D]`,
with their gates, `[N, R]` and `[N, I]`. It gives its pairs' share of the layer, `[N, H]`. A gate is
a scalar, so a reweighted pair is the product of the plain fields, times both gates. For the native
engine, each part lists its pairs in `blocks`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..fields.layout import Inputs
from ..fields.lookup import constants
from ..models.embedding import FieldEmbedding
from ..nn.senet import SENet
from ..ops import blas
from ..ops.bilinear_interaction import bilinear_interaction, matrix_number, pair_number
from ..ops.bilinear_linear import bilinear_linear
from ..ops.common import without_autocast
from ..runtime import tracing
from ..runtime.tracing import leaf
from . import engine
from .engine import ABSENT, Slot
from .ranker import Ranker, check_request
from .writer import NARROWEST_TABLE, Unsupported, Writer, in_panels, padded, stock

Pairs = Sequence[tuple[int, int]]
TILE = 512  # items that the engine takes together: the more, the more of them have the same ids


class Block(NamedTuple):
    """M pairs that involve the same item fields. Each tensor has the raw branch, then the other."""

    pairs: Pairs
    matrices: Tensor  # [2, M, D, D]
    dense: Tensor  # [2, M, D, H]


# `load` and `save` build a ranker on the meta device, where stacking or indexing makes PyTorch
# import its compiler. That takes seconds, so there the next two functions only work out the shape.


def _stack(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    return first.new_empty(len(tensors), *first.shape) if first.is_meta else torch.stack(tensors)


def _pick(t: Tensor, indices: list[int]) -> Tensor:
    """`t[:, indices]`."""
    return t.new_empty(len(t), len(indices), *t.shape[2:]) if t.is_meta else t[:, indices]


def _of_pairs(bilinear: Tensor, kind: str, fields: int, pairs: Pairs | None = None) -> Tensor:
    """Both branches' matrix for each of `pairs`, or else for every pair: `[2, pairs, D, D]`."""
    pairs = list(combinations(range(fields), 2)) if pairs is None else pairs
    matrices = bilinear.unsqueeze(1) if kind == "all" else bilinear
    return _pick(matrices, [matrix_number(kind, fields, *pair) for pair in pairs])


class Weights(NamedTuple):
    """The model's own weights, for the raw branch and then for the reweighted one."""

    bilinear: Tensor  # [2, ...]
    dense: Sequence[Tensor]  # two of [H, P * D]
    kind: str
    fields: int

    def matrices(self, pairs: Pairs) -> Tensor:
        return _of_pairs(self.bilinear, self.kind, self.fields, pairs)

    def among(self, fields: Sequence[int]) -> Tensor:
        """Both branches' `weight` for `bilinear_interaction` on these fields alone."""
        if self.kind == "interaction":
            return self.matrices(list(combinations(fields, 2)))
        return self.bilinear.clone() if self.kind == "all" else _pick(self.bilinear, [*fields[:-1]])

    def rows(self, pairs: Pairs, branch: int) -> Tensor:
        """What each element of each pair adds to the layer: `[pairs, D, H]`."""
        every = self.dense[branch].unflatten(1, (-1, self.bilinear.shape[-1]))
        numbers = [pair_number(self.fields, *pair) for pair in pairs]
        return _pick(every, numbers).permute(1, 2, 0).contiguous()


def _product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b`, added to `total` if given. Outside a graph it takes the same BLAS as the ops."""
    if tracing.mode() != "eager":
        return a @ b if total is None else torch.addmm(total, a, b)
    if total is None:
        return blas.product(a, b)
    blas.add_product(a, b, total)
    return total


class RequestPairs(nn.Module):
    """The pairs of two request fields.

    The raw pairs are one bias, and each reweighted pair is one row that its gates scale.
    """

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

    def blocks(self, request: Sequence[int], items: Sequence[int]) -> Iterator[Block]:
        matrices = _of_pairs(self.bilinear, self.kind, len(request))
        dense = torch.stack([self.raw.view_as(self.reweighted), self.reweighted])
        yield Block(list(combinations(request, 2)), matrices, dense)


class MixedPairs(nn.Module):
    """The pairs of a request field and an item field.

    Given the request, each pair is a linear function of its item field.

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

    def blocks(self, request: Sequence[int], items: Sequence[int]) -> Iterator[Block]:
        for i, item in enumerate(items):
            pairs = [(min(item, other), max(item, other)) for other in request]
            dense = torch.stack([self.raw[i], self.reweighted[i]]).unflatten(1, (len(request), -1))
            yield Block(pairs, self.bilinear[:, i].transpose(1, 2), dense)


class ItemPairs(nn.Module):
    """The pairs of two item fields.

    They share nothing with the request, so they are computed as in the model.
    """

    bilinear: Tensor
    dense: Tensor

    def __init__(self, weights: Weights, items: Sequence[int]) -> None:
        super().__init__()
        self.kind, pairs = weights.kind, list(combinations(items, 2))
        halves = [weights.rows(pairs, branch).flatten(0, 1).t() for branch in (0, 1)]
        self.register_buffer("bilinear", weights.among(items))
        self.register_buffer("dense", _stack(halves).contiguous())

    def forward(self, request: Tensor, items: Tensor, gates: Tensor, item_gates: Tensor) -> Tensor:
        raw, reweighted = (
            bilinear_linear(x, self.bilinear[branch], self.dense[branch], kind=self.kind)
            for branch, x in enumerate((items, item_gates.unsqueeze(2) * items))
        )
        return raw + reweighted

    def blocks(self, request: Sequence[int], items: Sequence[int]) -> Iterator[Block]:
        matrices = _of_pairs(self.bilinear, self.kind, len(items))
        dense = self.dense.transpose(1, 2).unflatten(1, (matrices.shape[1], -1))
        for p, pair in enumerate(combinations(items, 2)):
            yield Block([pair], matrices[:, p, None], dense[:, p, None])


@leaf
def _embed(embedding: nn.Module, inputs: Any, names: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """All the fields, `[N, F, D]`, and the request's, `[R, D]`, which N = 0 has too."""
    check_request(inputs, names, by_name := isinstance(embedding, FieldEmbedding))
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
    """The parts' sum and the bias, `[N, H]`. N is padded where BLAS keeps code for each shape."""
    ours, theirs = (constants((each,), x.device)[0] for each in places)
    sides = [x.index_select(1, theirs), gates.index_select(1, ours), gates.index_select(1, theirs)]
    count = x.shape[0]
    if pads := tracing.mode() == "eager" and blas.keeps_code_by_shape(bias, count, len(bias)):
        sides = [blas.padded(t, blas.standard_size(count)) for t in sides]
    sides = [t.to(bias.dtype) for t in (request, *sides)]
    with without_autocast(bias):
        total = sum([part(*sides) for part in pairs.values()], bias)
    return total[:count] if pads else total


def _write_tables(
    w: Writer, x: Sequence[Slot], block: Block, budget: int, gates: Slot, out: Slot
) -> Block:
    """Precomputes the request's pairs that have the fewest values, and returns the others.

    A request then reads one row of the layer for such a pair in place of D, and a small request's
    time goes into that reading. The table has at most `budget` rows, as many as the layer itself.
    """
    small = {i: w.small[slot] for i, slot in enumerate(x) if slot in w.small}
    sizes = {
        p: len(small[i].vectors) * len(small[j].vectors)
        for p, (i, j) in enumerate(block.pairs)
        if i in small and j in small
    }
    tabled: dict[int, list[int]] = {}
    tables, rows = [], 0
    for p in sorted(sizes, key=sizes.__getitem__):
        if rows + sizes[p] > budget:
            break
        i, j = block.pairs[p]
        # In float64, which no setting of the matmul precision affects.
        left, right = small[i].vectors.double(), small[j].vectors.double()
        pairs = ((left @ block.matrices[:, p].double()).unsqueeze(2) * right).flatten(1, 2)
        tables.append(padded((pairs @ block.dense[:, p].double()).float()).transpose(0, 1))
        tabled[p] = [small[i].id.offset, small[j].id.offset, i, j, rows, len(right)]
        rows += sizes[p]
    if tabled:
        places, table = torch.tensor(list(tabled.values())), torch.cat(tables).contiguous()
        w.steps.append(engine.AddTabledPairs(pairs=places, table=table, gates=gates, out=out))
    others = [p for p in range(len(block.pairs)) if p not in tabled]
    return Block(
        [block.pairs[p] for p in others], block.matrices[:, others], block.dense[:, others]
    )


class FiBiNETRanker(Ranker):
    """FiBiNET's ranker.

    It holds the model's layers by their own names, except that `pairs` takes the place of
    `bilinear` and `dense`.
    """

    bias: Tensor
    _ATTRIBUTES: ClassVar = Ranker._ATTRIBUTES | {"senet_activation": "senet.activation"}

    def __init__(
        self, model: Any, request_fields: Iterable[str | int], dense: Sequence[Tensor], bias: Tensor
    ) -> None:
        super().__init__(model, request_fields)
        self.embedding, self.senet = model.embedding, model.senet
        self.head, self.linear = model.head, model.linear
        request, items = self._places
        bilinear = _stack([model.bilinear[0], model.bilinear[-1]])
        weights = Weights(bilinear, dense, model.kind, len(request) + len(items))
        self.pairs = nn.ModuleDict()
        if len(request) > 1:
            self.pairs["request"] = RequestPairs(weights, request)
        if request and items:
            self.pairs["mixed"] = MixedPairs(weights, request, items)
        if len(items) > 1:
            self.pairs["item"] = ItemPairs(weights, items)
        self.register_buffer("bias", bias.detach())
        self.eval()

    def _in_plain_ops(self, inputs: Inputs) -> Tensor:
        x, request = _embed(self.embedding, inputs, self.request_fields)
        gates = self.senet.importances(x)
        first = _first_layer(self.pairs, self.bias, self._places, request, x, gates)
        linear = self.linear(inputs if isinstance(self.embedding, FieldEmbedding) else x)
        return linear.flatten(1).sum(1) + self.head(first).squeeze(1)

    def _write(self, w: Writer, scenario: int | None) -> Slot:
        x, w.tile = w.embedded(self.embedding), TILE
        gates = self._write_gates(w, x)
        first = w.pointwise(w.constant(self.bias), out=w.slot(len(self.bias), True))
        self._write_pairs(w, x, gates, first)
        if isinstance(self.linear, FieldEmbedding):
            terms = w.embedded(self.linear)
            linear = w.linear(terms, torch.ones(1, len(terms), dtype=torch.float32))
        else:
            flatten, *layers = stock(self.linear, nn.Sequential)
            stock(flatten, nn.Flatten)
            linear = w.layers(x, layers)
        return w.pointwise(w.layers([first], [self.head]), plus=linear)

    def _write_pairs(self, w: Writer, x: Sequence[Slot], gates: Slot, out: Slot) -> None:
        (request, items), width = self._places, x[0].width
        blocks: list[Block] = []
        for part in stock(self.pairs, nn.ModuleDict).values():
            own: Any = stock(part, RequestPairs, MixedPairs, ItemPairs)
            blocks += own.blocks(request, items)
        for block in blocks:
            count = len(block.pairs)
            shapes = (2, count, width, width), (2, count, width, out.width)
            if (block.matrices.shape, block.dense.shape) != shapes:
                raise Unsupported
        if "request" in self.pairs and out.width >= NARROWEST_TABLE:  # its block comes first
            budget = width * sum(len(block.pairs) for block in blocks)
            blocks[0] = _write_tables(w, x, blocks[0], budget, gates, out)
        numbers = dict(zip(items, w.side_by_side(1, [True] * len(items)), strict=True))
        w.steps += [engine.NumberVectors(x=x[i], out=numbers[i]) for i in items]
        for block in (block for block in blocks if block.pairs):
            first, second, *_ = *(numbers[i] for i in block.pairs[0] if i in items), ABSENT, ABSENT
            step = engine.AddPairs(
                pairs=torch.tensor([[x[i].place, x[j].place, i, j] for i, j in block.pairs]),
                matrices=in_panels(block.matrices.flatten(0, 1)),
                weight=in_panels(block.dense.flatten(0, 2)),
                size=width,
                gates=gates,
                first=first,
                second=second,
                out=out,
            )
            w.steps.append(step)

    def _write_gates(self, w: Writer, x: Sequence[Slot]) -> Slot:
        senet, width = stock(self.senet, SENet), x[0].width
        reduce = stock(senet.reduce, nn.Linear)
        if senet.squeeze == "max":
            hidden = w.linear(w.by_field(x, width, "max"), reduce.weight, reduce.bias)
        else:  # a sum or a mean is linear too
            weight = reduce.weight / (width if senet.squeeze == "mean" else 1)
            hidden = w.linear(x, weight.repeat_interleave(width, 1), reduce.bias)
        logits = w.layers([w.pointwise(hidden, "relu")], [senet.expand])
        gates = w.pointwise(logits, senet.activation)
        if gates.width != len(x):
            raise Unsupported
        return gates
