"""FiBiNET (Huang et al., RecSys 2019)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..nn._common import Device, Factory, check_widths, relu_stack
from ..nn.senet import SENet
from ..ops.bilinear_interaction import count_pairs, weight_shape
from ..ops.bilinear_linear import bilinear_linear
from .embedding import FieldEmbedding, embedding_for
from .fields import Field
from .layout import FieldModel, Inputs


class FiBiNET(FieldModel):
    """Gives one logit per sample, `[B]`: a linear term, plus a head on two sets of bilinear pairs.

    One set comes from the raw embeddings and one from those that SENet reweighted. The head is an
    MLP, or with `hidden_dims=()` the sum of all their elements: the paper's shallow form. The pairs
    go straight into the head's first layer and are never held whole.

    Args:
        fields: the fields to embed, or the number of ready embeddings that the model will be given.
            The linear term is then a linear function of those embeddings.
        embedding_dim: D, the same for every field.
        hidden_dims: the MLP's widths.
        kind: "all", "each" or "interaction", as in `bilinear_interaction`.
        share_bilinear: both sets of pairs use the same matrices.
        reduction_ratio: as in `SENet`.
        senet_activation: the gates' activation.
        dropout: after each hidden layer.

    Example:
        >>> from gatekern.models import Categorical, FiBiNET
        >>> model = FiBiNET([Categorical(name, 100) for name in "abcde"], 8, hidden_dims=[32])
        >>> model(torch.randint(100, (32, 5))).shape
        torch.Size([32])
    """

    def __init__(
        self,
        fields: Sequence[Field] | int,
        embedding_dim: int,
        hidden_dims: Sequence[int] = (400, 400, 400),
        *,
        kind: str = "interaction",
        share_bilinear: bool = False,
        reduction_ratio: float = 3,
        senet_activation: str = "relu",
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory = Factory(device=device, dtype=dtype)
        self.embedding, count = embedding_for(fields, embedding_dim, **factory)
        if count < 2:
            raise ValueError(f"fields must number at least 2, to make a pair; got {count}")
        self.kind, self.columns = kind, count_pairs(count) * embedding_dim
        self.senet = SENet(count, reduction_ratio, activation=senet_activation, **factory)
        self.linear: nn.Module
        if isinstance(fields, int):
            self.linear = nn.Sequential(
                nn.Flatten(), nn.Linear(count * embedding_dim, 1, bias=False, **factory)
            )
        else:
            self.linear = FieldEmbedding(
                [replace(field, dim=None) for field in fields], 1, init_std=0.0, **factory
            )

        def parameters(count: int, *shape: int) -> nn.ParameterList:
            return nn.ParameterList(torch.empty(shape, **factory) for _ in range(count))

        self.bilinear = parameters(
            1 if share_bilinear else 2, *weight_shape(kind, count, embedding_dim)
        )
        # The head's first layer, in two halves: a slice of one matrix would need a padded gradient.
        self.dense = parameters(0)
        self.head: nn.Module = nn.Identity()
        width = 1
        if hidden_dims:
            check_widths("hidden_dims", hidden_dims)
            width = hidden_dims[0]
            self.dense = parameters(2, width, self.columns)
            later = relu_stack(hidden_dims, dropout, factory)
            self.head = nn.Sequential(
                nn.ReLU(), nn.Dropout(dropout), *later, nn.Linear(hidden_dims[-1], 1, **factory)
            )
        self.bias = nn.Parameter(torch.empty(width, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws this module's own matrices as nn.Linear would."""
        for weights, inputs in (
            (self.bilinear, self.bilinear[0].shape[-1]),
            (self.dense, 2 * self.columns),
        ):
            for weight in weights:
                nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5)
        nn.init.zeros_(self.bias)

    def forward(self, inputs: Inputs) -> Tensor:
        x = self.embedding(inputs)
        dense = list(self.dense) or [x.new_ones(1, self.columns)] * 2
        raw = bilinear_linear(x, self.bilinear[0], dense[0], self.bias, kind=self.kind)
        reweighted = bilinear_linear(self.senet(x), self.bilinear[-1], dense[1], kind=self.kind)
        linear = self.linear(inputs if isinstance(self.linear, FieldEmbedding) else x)
        return linear.flatten(1).sum(1) + self.head(raw + reweighted).squeeze(1)
