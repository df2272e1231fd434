"""FiBiNET++ (Zhang et al., CIKM 2023)."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations, compress, groupby, product
from operator import itemgetter
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.kinds import Dense, Field, Numeric
from ..fields.layout import FieldLayout, Inputs, standardised
from ..io import warm_start
from ..io.config import configured
from ..nn.mlp import BatchNorm, Stack
from ..nn.senet import SENetPlus
from ..ops.bilinear_dot import bilinear_dot
from ..ops.bilinear_interaction import count_pairs, matrix_number, weight_shape
from ..runtime.checks import Device, Factory, check_positive, check_widths
from ..runtime.tracing import leaf
from ..serving.engine import DotPairs, Slot
from ..serving.ranker import ModelRanker, Ranker, check_request, names_of_fields, with_ranker
from ..serving.writer import Unsupported, Writer, joined, scale_and_shift, stock
from .embedding import embedding_for, reordered
from .field_model import FieldModel


@leaf
def _sizes(*columns: Tensor) -> Tensor:
    """`[B, fields, 1]`: the square root of each input's magnitude, or of a vector's root mean
    square. The root keeps a large count from dominating the other fields."""
    squares = [c.float().square() for c in columns]
    squares = [t.mean(1) if t.dim() == 2 else t for t in squares]
    return (torch.stack(torch.broadcast_tensors(*squares), 1).unsqueeze(2) + 1e-30) ** 0.25


class _FieldNorm(nn.Module):
    """One BatchNorm over D for all fields of ids, and a LayerNorm for each numeric field."""

    def __init__(self, numeric: Sequence[bool], width: int, factory: Factory) -> None:
        super().__init__()
        # `order` brings each kind's fields together, and `inverse` puts them back.
        self.numeric_first, count = numeric[0], sum(numeric)
        self.order = tuple(sorted(range(len(numeric)), key=lambda i: numeric[i] != numeric[0]))
        self.inverse = tuple(sorted(range(len(numeric)), key=self.order.__getitem__))
        self.numeric, self.width = count, width
        self.batch = BatchNorm(width, **factory) if count < len(numeric) else None
        if count:
            self.weight = nn.Parameter(torch.empty(count, width, **factory))
            self.bias = nn.Parameter(torch.empty(count, width, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.numeric:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def _of_numbers(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        unit = F.layer_norm(x, (self.width,))
        unit = unit if sizes is None else unit * sizes
        return torch.addcmul(self.bias, unit, self.weight).to(x.dtype)

    def _of_ids(self, x: Tensor) -> Tensor:
        assert self.batch is not None
        return self.batch(x.flatten(0, 1)).view_as(x)

    def forward(self, x: Tensor, sizes: Tensor | None = None) -> Tensor:
        of_numbers = partial(self._of_numbers, sizes=sizes)
        if self.batch is None or not self.numeric:
            return of_numbers(x) if self.numeric else self._of_ids(x)
        counts = [self.numeric, len(self.order) - self.numeric]
        norms: list[Any] = [of_numbers, self._of_ids]
        step = 1 if self.numeric_first else -1
        together = self.order == tuple(range(len(self.order)))
        parts = (x if together else reordered(x, self.order)).split(counts[::step], 1)
        x = torch.cat([norm(parts[i]) for i, norm in enumerate(norms[::step])], 1)
        return x if together else reordered(x, self.inverse)


@with_ranker
@configured
class FiBiNETPlus(FieldModel):
    """FiBiNET++ (Zhang et al., CIKM 2023), a much smaller FiBiNET with one number for each pair.

    With x the normalised embeddings `[B, F, D]`:

        dots = (x[i] @ W) . x[j] for each pair of fields i < j
        logit = MLP([Linear(dots), flatten(SENetPlus(x))])

    Fields of ids share one BatchNorm over D, so call `eval()` before you predict. Each `Numeric` or
    `Dense` field has its own LayerNorm. There is no linear term.

    Args:
        fields: at least two fields. To keep your own tables, give their number F instead, and call
            the model with ready embeddings, which all go through the BatchNorm.
        embedding_dim: D, the width of each field's vector. A field with another `dim` is projected
            to D.
        hidden_dims: the widths of the MLP's hidden layers, at least one.
        kind: which pairs share a matrix W. "all" has one matrix, "each" one for each left field,
            and "interaction" one for each pair.
        bilinear_dim: the width to which the Linear compresses the dots.
        groups: SENetPlus cuts each vector into this many groups, and reads the mean and the maximum
            of each. It must divide D.
        reduction_ratio: SENetPlus has `max(1, int(2 * groups * F / reduction_ratio))` hidden units.
        numeric_size: whether a `Numeric` or `Dense` field's normalised vector is multiplied by the
            square root of its input's magnitude, which the LayerNorm would otherwise cancel. False
            is the paper's form.
        activation: the hidden layers' activation: "relu", "prelu" (a learned slope for each unit),
            "gelu", "silu", "tanh", "sigmoid" or "identity".
        batch_norm: whether a BatchNorm comes before each activation. In training, a batch of fewer
            than two rows uses the running statistics and does not update them.
        dropout: the dropout rate after each activation.
        sparse: whether the embedding tables get sparse gradients, as in `nn.Embedding`.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Example:
        >>> from gatekern.models import Categorical, FiBiNETPlus
        >>> model = FiBiNETPlus([Categorical(name, 100) for name in "abcde"], 8, hidden_dims=[32])
        >>> model(torch.randint(100, (32, 5))).shape
        torch.Size([32])
    """

    _ATTRIBUTES: ClassVar = {"numeric_size": "numeric_size"}

    def __init__(
        self,
        fields: Sequence[Field] | int,
        embedding_dim: int,
        hidden_dims: Sequence[int] = (400, 400, 400),
        *,
        kind: str = "all",
        bilinear_dim: int = 50,
        groups: int = 2,
        reduction_ratio: float = 3,
        numeric_size: bool = True,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory = Factory(device=device, dtype=dtype)
        self.embedding, count = embedding_for(fields, embedding_dim, sparse, factory)
        if count < 2:
            raise ValueError(f"fields must number at least 2, to make a pair; got {count}")
        check_positive(bilinear_dim=bilinear_dim)
        check_widths("hidden_dims", hidden_dims)
        self.kind, self.bilinear_dim, self.embedding_dim = kind, bilinear_dim, embedding_dim
        known: Sequence[Any] = range(fields) if isinstance(fields, int) else fields
        numeric = [isinstance(field, Numeric | Dense) for field in known]
        self.numeric_size = numeric_size
        self._numeric = tuple(field.name for field in compress(known, numeric))
        self.norm = _FieldNorm(numeric, embedding_dim, factory)
        self.bilinear = nn.Parameter(
            torch.empty(weight_shape(kind, count, embedding_dim), **factory)
        )
        self.compress = nn.Linear(count_pairs(count), bilinear_dim, **factory)
        self.senet = SENetPlus(count, embedding_dim, reduction_ratio, groups=groups, **factory)
        widths = [bilinear_dim + count * embedding_dim, *hidden_dims]
        self.head = Stack(activation, batch_norm, dropout).layers(widths, factory)
        self.head.append(nn.Linear(widths[-1], 1, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the bilinear matrices as nn.Linear would."""
        nn.init.uniform_(self.bilinear, -(self.embedding_dim**-0.5), self.embedding_dim**-0.5)

    def _axes(self) -> Mapping[str, warm_start.Axes]:
        def numeric(fields: Sequence[Any]) -> list[Any]:
            return [field for field in fields if field[1] != "Categorical"]

        def joined(fields: Sequence[Any]) -> list[Any]:
            return [*range(self.bilinear_dim), *product(fields, range(self.embedding_dim))]

        own = {
            **dict.fromkeys(("norm.weight", "norm.bias"), warm_start.Axis(0, numeric, reads=False)),
            **warm_start.bilinear("bilinear", self.kind),
            **warm_start.linear("compress", warm_start.pairs),
            **warm_start.senet("senet", lambda fields: list(product(("mean", "max"), fields))),
            **warm_start.linear("head.0", joined),
        }
        return {"embedding.": own}

    def forward(self, inputs: Inputs) -> Tensor:
        """Computes each sample's logit.

        Args:
            inputs: a mapping from field names to tensors, such as `encode` gives. A `Categorical`
                or `Numeric` field is `[B]`, a `MultiValued` one `[B, L]` and a `Dense` one
                `[B, dim]`. A field with one row is repeated for the whole batch, and other keys are
                ignored. If every field is `Categorical`, a tensor of ids `[B, F]` works too. A
                model built with a number of fields takes ready embeddings, as `[B, F, D]` or a list
                of F tensors `[B, D]`.

        Returns:
            The logits, `[B]`. Their sigmoid is the probability of a click.

        Raises:
            ValueError: a field is missing or has the wrong shape.
            IndexError: an id is out of range in a field with `unknown="raise"`.
        """
        x, sizes = self.embedding(inputs), None
        if self.numeric_size and self._numeric:
            layout = next(m for m in self.embedding.modules() if isinstance(m, FieldLayout))
            numeric = layout.chosen(self._numeric)
            sizes = _sizes(*[standardised(p, cast(Any, inputs)[p.name]) for p in numeric])
        x = self.norm(x, sizes)
        pairs = self.compress(bilinear_dot(x, self.bilinear, kind=self.kind))
        return self.head(torch.cat([pairs, self.senet(x).flatten(1).type_as(pairs)], 1)).squeeze(1)

    def ranker(self, request_fields: Iterable[str | int]) -> Ranker:
        """Makes a frozen copy of the model that quickly scores many items for one request.

        Args:
            request_fields: the names of the fields that are the same for all items of a request,
                such as the user's. For ready embeddings, give their indices in the list.

        Returns:
            A `Ranker`, which gives logits `[N]` for N items. Further training does not change it.
        """
        return FiBiNETPlusRanker(self, request_fields)


class FiBiNETPlusRanker(ModelRanker):
    """FiBiNET++'s ranker.

    SENetPlus computes even the request's gates from the items' fields, so only the request's norms
    and dots are computed once.
    """

    def _in_plain_ops(self, inputs: Inputs) -> Tensor:
        by_name = next(self._layouts(), None) is not None
        return self.model(check_request(inputs, self.request_fields, by_name))

    def _write(self, w: Writer, scenario: int | None) -> Slot:
        model = stock(self.model, FiBiNETPlus)
        x = self._write_norm(w, w.embedded(model.embedding))
        dots, columns = self._write_dots(w, x)
        compress = stock(model.compress, nn.Linear)
        pairs = w.linear(dots, compress.weight[:, columns], compress.bias)
        return w.layers([pairs, *self._write_senet(w, x)], [model.head])

    def _write_norm(self, w: Writer, x: Sequence[Slot]) -> list[Slot]:
        norm, width = stock(self.model.norm, _FieldNorm), x[0].width
        results = w.side_by_side(width, [slot.per_item for slot in x])
        for name, slot, out in zip(names_of_fields(self.model), x, results, strict=True):
            if name in self.model._numeric:
                slot = w.by_group(slot, width, "normalise", 1e-5)
                if self.model.numeric_size:
                    size = w.by_group(w.numbers[name], w.numbers[name].width, "size", 1e-30)
                    w.pointwise(slot, times=w.linear([size], norm.weight.new_ones(width, 1)))
                index = self.model._numeric.index(name)
                scale, shift = norm.weight[index], norm.bias[index]
            else:
                scale, shift = scale_and_shift(norm.batch)
            w.pointwise(slot, times=w.constant(scale), plus=w.constant(shift), out=out)
        return results

    def _write_dots(self, w: Writer, x: Sequence[Slot]) -> tuple[list[Slot], list[int]]:
        """The pairs' dots, the request's first, and which of the model's pairs they are.

        `(a @ W) . b` is also `a . (b @ W.T)`, so a request field takes W wherever there is one.
        """
        width, pairs = x[0].width, list(combinations(range(len(x)), 2))
        matrices = self.model.bilinear.reshape(-1, width, width)
        # For each pair: (the field that takes W, which W, whether that is b), and the other field.
        uses = []
        for a, b in pairs:
            matrix = matrix_number(self.model.kind, len(x), a, b)
            flipped = x[a].per_item and not x[b].per_item
            uses.append(((b, matrix, True), a) if flipped else ((a, matrix, False), b))
        projected: dict[tuple[int, int, bool], Slot] = {}
        for field, group in groupby(sorted({use for use, _ in uses}), itemgetter(0)):
            own = list(group)
            weight = torch.cat([matrices[m] if flipped else matrices[m].T for _, m, flipped in own])
            every = w.linear([x[field]], weight)
            projected |= {use: every.part(i * width, width) for i, use in enumerate(own)}
        dots, columns = [], []
        for side in (False, True):
            if mine := [
                p for p, (a, b) in enumerate(pairs) if (x[a].per_item or x[b].per_item) == side
            ]:
                places = torch.tensor(
                    [[projected[uses[p][0]].place, x[uses[p][1]].place] for p in mine]
                )
                dots.append(out := w.slot(len(mine), side))
                w.steps.append(DotPairs(pairs=places, size=width, out=out))
                columns += mine
        return dots, columns

    def _write_senet(self, w: Writer, x: Sequence[Slot]) -> list[Slot]:
        senet, width = stock(self.model.senet, SENetPlus), x[0].width
        reduce, expand = stock(senet.reduce, nn.Linear), stock(senet.expand, nn.Linear)
        norm, size = stock(senet.norm, nn.LayerNorm), width // senet.groups
        if expand.bias is not None or norm.bias is None or norm.normalized_shape != (width,):
            raise Unsupported
        of_means, of_maxima = reduce.weight.chunk(2, 1)
        weight = torch.cat([of_means.repeat_interleave(size, 1) / size, of_maxima], 1)
        hidden = w.linear([*x, *w.by_field(x, size, "max")], weight, reduce.bias)
        w.pointwise(hidden, "relu")
        # x * gate + x is x * (gate + 1). It holds the request's fields, and then the items'.
        order = [*self._places[0], *self._places[1]]
        weight = expand.weight.unflatten(0, (len(x), width))[order].flatten(0, 1)
        gated, first = w.linear([hidden], weight, weight.new_ones(len(weight))), 0
        for side in filter(None, self._places):
            fields = joined([x[i] for i in side])
            w.pointwise(gated.part(first, fields.width), times=fields)
            first += fields.width
        out = w.by_group(gated, width, "normalise", norm.eps)
        scale, shift = (w.constant(t.repeat(len(x))) for t in (norm.weight, norm.bias))
        w.pointwise(out, times=scale, plus=shift)
        return [out.part(order.index(i) * width, width) for i in range(len(x))]
