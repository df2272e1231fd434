"""FiBiNET (Huang et al., RecSys 2019)."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.kinds import Field, for_second_table
from ..fields.layout import Inputs
from ..io import warm_start
from ..io.config import configured, frozen
from ..nn import _edits
from ..nn._edits import is_plain
from ..nn.linear import Embedded, Pairs, pair_layer
from ..nn.mlp import MLP, Stack
from ..nn.senet import SENet
from ..ops.bilinear_interaction import bilinear_interaction, count_pairs, weight_shape
from ..runtime.checks import Device, Factory, check_widths
from ..runtime.tracing import leaf
from ..serving.fibinet import FiBiNETRanker
from ..serving.ranker import Ranker, with_ranker
from .embedding import FieldEmbedding, ReadyEmbeddings, embed, embedding_for
from .field_model import FieldModel


class _Matrices(nn.ParameterList):
    """A list of weights that can be called, because pruning computes them in a forward hook."""

    __call__ = nn.Module.__call__

    def forward(self) -> tuple[Tensor, ...]:
        return tuple(self)


class _Halves(_Matrices):
    """A Linear with no bias, held as the raw pairs' columns and the reweighted pairs' columns.

    As slices of one matrix, each half's gradient would be padded with zeros to the whole.
    """

    def forward(self, pairs: Tensor) -> Tensor:  # type: ignore[override]
        raw, reweighted = pairs.chunk(2, 1)
        return F.linear(raw, self[0]) + F.linear(reweighted, self[1])


@leaf
def _first_layer(
    x: Embedded, senet: Any, bilinear: Any, dense: Any, bias: Tensor, kind: str, columns: int
) -> Tensor:
    """The Linear on both sets of pairs, `[B, H]`. Only an edited `dense` gets stored pairs."""
    weights = bilinear if type(bilinear) is nn.ParameterList or is_plain(bilinear) else bilinear()
    if isinstance(dense, nn.ParameterList) and len(dense) == 0:  # the shallow form sums the pairs
        dense = [x.vectors.new_ones(1, columns)] * 2
    elif not (type(dense) is nn.ParameterList or is_plain(dense, _Halves)):
        branches = (fields := x.scaled(), weights[0]), (senet(fields), weights[-1])
        pairs = [bilinear_interaction(t, w, kind=kind).flatten(1) for t, w in branches]
        out = dense(torch.cat(pairs, 1))
        return out + bias.to(out.dtype)
    excitation = senet._excitation() if is_plain(senet, SENet) else None
    halves = Pairs(weights[0], dense[0], kind), Pairs(weights[-1], dense[1], kind)
    return pair_layer(x, senet if excitation is None else excitation, *halves, bias)


@with_ranker
@configured
class FiBiNET(FieldModel):
    """FiBiNET (Huang et al., RecSys 2019), a click model built on the products of all field pairs.

    With x the embeddings `[B, F, D]`:

        pairs(x) = (x[i] @ W) * x[j] for each pair of fields i < j
        logit = linear term + MLP([pairs(x), pairs(SENet(x))])

    The linear term is one learned weight for each id, summed over the fields.

    The pairs go straight into the MLP's first layer, and are never stored. `dense` holds that
    layer's weight as two `[hidden_dims[0], P * D]` halves for P pairs, raw and then reweighted, and
    `bias` holds its bias. The attribute `columns` is P * D.

    Args:
        fields: at least two fields. To keep your own tables, give their number F instead, and call
            the model with ready embeddings, which the linear term then reads too.
        embedding_dim: D, the width of each field's vector. A field with another `dim` is projected
            to D.
        hidden_dims: the widths of the MLP's hidden layers. `()` gives the paper's shallow form,
            which sums the pairs' elements.
        kind: which pairs share a matrix W. "all" has one matrix, "each" one for each left field,
            and "interaction" one for each pair.
        share_bilinear: whether the raw and the reweighted pairs use the same matrices, as in
            DeepCTR-Torch and Torch-RecHub.
        reduction_ratio: the SENet has `max(1, int(F / reduction_ratio))` hidden units.
        senet_activation: the activation of the SENet's gates. The paper's is "relu", with which a
            field's gate can die.
        activation: the hidden layers' activation: "relu", "prelu" (a learned slope for each unit),
            "gelu", "silu", "tanh", "sigmoid" or "identity".
        batch_norm: whether a BatchNorm comes before each activation. In training, a batch of fewer
            than two rows uses the running statistics and does not update them.
        dropout: the dropout rate after each activation.
        sparse: whether the embedding tables get sparse gradients, as in `nn.Embedding`.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Example:
        >>> from gatekern.models import Categorical, FiBiNET, Numeric
        >>> fields = [Categorical("user", 100), Categorical("item", 50), Numeric("price")]
        >>> model = FiBiNET(fields, 8, hidden_dims=[32])
        >>> logits = model(model.encode({"user": [7, 9], "item": [3, 4], "price": [0.5, 1.2]}))
        >>> logits.shape
        torch.Size([2])
        >>> clicks = torch.tensor([1.0, 0.0])
        >>> torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks).backward()
    """

    _ATTRIBUTES: ClassVar = {"senet_activation": "senet.activation"}
    _normalised = False  # whether a BatchNorm follows the first layer

    def __init__(
        self,
        fields: Sequence[Field] | int,
        embedding_dim: int,
        hidden_dims: Sequence[int] = (400, 400, 400),
        *,
        kind: str = "interaction",
        share_bilinear: bool = False,
        reduction_ratio: float = 3,
        senet_activation: str = "sigmoid",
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
        self._ready = isinstance(fields, int)
        self.kind, self.columns = kind, count_pairs(count) * embedding_dim
        self.senet = SENet(count, reduction_ratio, activation=senet_activation, **factory)
        self.linear: nn.Module
        if isinstance(fields, int):
            self.linear = nn.Sequential(
                nn.Flatten(), nn.Linear(count * embedding_dim, 1, bias=False, **factory)
            )
        else:
            own = [for_second_table(field, fields) for field in fields]
            self.linear = FieldEmbedding(own, 1, init_std=0.0, sparse=sparse, **factory)
            self.linear._auxiliary = True

        def empty(count: int, *shape: int) -> list[Tensor]:
            return [torch.empty(shape, **factory) for _ in range(count)]

        self.bilinear = _Matrices(
            empty(1 if share_bilinear else 2, *weight_shape(kind, count, embedding_dim))
        )
        self.dense: nn.Module = _Halves()
        self.head: nn.Module = nn.Identity()
        width, stack = 1, Stack(activation, batch_norm, dropout)
        if hidden_dims:
            check_widths("hidden_dims", hidden_dims)
            width, self._normalised = hidden_dims[0], bool(batch_norm)
            self.dense = _Halves(empty(2, width, self.columns))
            self.head = MLP(
                *stack.after_linear(width, factory),
                *stack.layers(hidden_dims, factory),
                nn.Linear(hidden_dims[-1], 1, **factory),
            )
        self.bias = nn.Parameter(torch.empty(width, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws this module's own matrices as nn.Linear would."""
        for weights, inputs in (
            (self.bilinear, self.bilinear[0].shape[-1]),
            (self.dense if isinstance(self.dense, nn.ParameterList) else (), 2 * self.columns),
        ):
            for weight in weights:
                nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5)
        nn.init.zeros_(self.bias)

    def _axes(self) -> Mapping[str, warm_start.Axes]:
        own = {**warm_start.senet("senet"), "dense.": None}
        for half in "01":
            own[f"dense.{half}"] = warm_start.Axis(1, warm_start.pairs)
            own |= warm_start.bilinear(f"bilinear.{half}", self.kind)
        return {"embedding.": own | {"bilinear.": None}}

    def _first_bias(self) -> Tensor:
        """The first layer's bias, with a gradient of exactly zero if BatchNorm follows.

        BatchNorm cancels a bias, so its gradient would be rounding error. Adam would follow that
        faster than the running mean can, and the model would be wrong in eval mode.
        """
        return self.bias.detach() + 0 * self.bias if self._normalised else self.bias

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
        # Only a CPU gains from the ids. Under torch.fx, `is_cpu` is a proxy.
        x = embed(self.embedding, inputs, factored=self.bias.is_cpu is True)
        weights = self.bilinear, self.dense, self._first_bias()
        first = _first_layer(x, self.senet, *weights, self.kind, self.columns)
        linear = self.linear(x.vectors if self._ready else inputs)
        return linear.flatten(1).sum(1) + self.head(first).squeeze(1)

    def ranker(self, request_fields: Iterable[str | int]) -> Ranker:
        """Makes a frozen copy of the model that quickly scores many items for one request.

        Args:
            request_fields: the names of the fields that are the same for all items of a request,
                such as the user's. For ready embeddings, give their indices in the list.

        Returns:
            A `Ranker`, which gives logits `[N]` for N items. Further training does not change it.

        Raises:
            RuntimeError: the model, or its `embedding`, `senet`, `bilinear` or `dense`, has a hook
                or another `forward`. The ranker rearranges their work, and would lose that edit.
        """
        _edits.settle(model := frozen(self._whole()))
        rearranged: dict[str, list[type[nn.Module]]] = {
            "": [FiBiNET],
            "embedding": [FieldEmbedding, ReadyEmbeddings],
            "senet": [SENet],
            "bilinear": [_Matrices, nn.ParameterList],
            "dense": [_Halves, nn.ParameterList, nn.Linear],
        }
        for name, kinds in rearranged.items():
            if edit := _edits.why_not_plain(model.get_submodule(name), *kinds, copying=True):
                raise RuntimeError(
                    f"ranker() rearranges the work of {name or 'the model'}, which {edit}. "
                    "Remove that edit first, or merge it into the layer's weights."
                )
        dense: Any = model.dense
        bias = model.bias.detach()
        if isinstance(dense, nn.Linear):
            bias = bias if dense.bias is None else bias + dense.bias
            dense = dense.weight.chunk(2, 1)
        halves = list(dense) or [bias.new_ones(1, self.columns)] * 2
        return FiBiNETRanker(model, request_fields, halves, bias)
