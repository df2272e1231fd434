"""Field reweighting: FiBiNET's SENet, its one-layer form, and FiBiNET++'s SENet."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.common import ACTIVATION_FORMULAS
from ..ops.gate_multiply import gate_multiply
from ..ops.squeeze_excite import ACTIVATIONS, SQUEEZES, Excitation
from ..ops.squeeze_excite_plus import check_groups, squeeze_excite_plus, squeezed
from ..runtime import checks
from ..runtime.checks import Device, Factory, check_not_negative, check_positive, warn_of_default
from ..runtime.tracing import leaf
from ._edits import as_input_of, is_plain

_STORED = "relu", "sigmoid", "identity"  # a checkpoint holds its activation's index in this


def _excitation(reduce: Any, expand: Any, squeeze: str, activation: str) -> Excitation | None:
    if not (is_plain(reduce, nn.Linear) and is_plain(expand, nn.Linear)):
        return None
    return Excitation(reduce.weight, expand.weight, reduce.bias, expand.bias, squeeze, activation)


@leaf
def _reweight(
    x: Tensor, reduce: Any, expand: Any, squeeze: str, activation: str, return_gates: bool
) -> Any:
    """The fused op, or its formula through the two layers if they have hooks or were replaced."""
    fields = getattr(reduce, "in_features", None)
    if x.dim() != 3 or (fields and x.shape[1] != fields):
        raise checks.wrong_shape("x", x, f"[B, {fields or 'F'}, D]")
    if (excitation := _excitation(reduce, expand, squeeze, activation)) is not None:
        return excitation.reweight(x, return_gates)
    z = as_input_of(reduce, SQUEEZES[squeeze](x, 2))
    gates = ACTIVATION_FORMULAS[activation](expand(torch.relu(reduce(z))))
    out = (gates.unsqueeze(2) * x).to(x.dtype)
    return (out, gates.to(x.dtype)) if return_gates else out


@leaf
def _flattened(x: Tensor, num_fields: int, embedding_dim: int) -> Tensor:
    if x.shape[1:] != (num_fields, embedding_dim):
        raise checks.wrong_shape("x", x, f"[B, {num_fields}, {embedding_dim}]")
    return x.flatten(1)


class SENet(nn.Module):
    """FiBiNET's squeeze-excite layer, which multiplies each field's embedding by a learnt gate.

        gates = activation(expand(relu(reduce(squeeze(x over D)))))     # [B, F]
        result = gates[..., None] * x

    `reduce` and `expand` are the layer's two Linears, and `gatekern.squeeze_excite` does the work.

    Args:
        num_fields: The number of fields, F.
        reduction_ratio: Sets the width between the two Linears to
            `max(1, int(num_fields / reduction_ratio))`. It may be under 1.
        squeeze: How each embedding becomes one number: "mean", "sum" or "max".
        activation: "sigmoid", "relu" or "identity". None means "sigmoid", because the paper's ReLU
            gates can get stuck at 0 and shut a field off for good. With None, `load_state_dict`
            also adopts the default of the release that wrote the checkpoint, which in 0.1.0 was
            "relu". Loading raises if the checkpoint's activation differs from this layer's, unless
            both came from a default.
        bias: Whether the two Linears have biases.
        device: Where to create the parameters.
        dtype: The parameters' dtype.

    Example:
        >>> senet = gatekern.nn.SENet(num_fields=39)
        >>> senet(torch.randn(32, 39, 16)).shape
        torch.Size([32, 39, 16])
    """

    _version = 2  # PyTorch stores this in a state_dict. Under 1, the default was ReLU.
    _named = True  # whether the caller chose the activation, or left it to the default

    def __init__(
        self,
        num_fields: int,
        reduction_ratio: float = 3,
        *,
        squeeze: str = "mean",
        activation: str | None = None,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(num_fields=num_fields, reduction_ratio=reduction_ratio)
        checks.option("squeeze", squeeze, list(SQUEEZES))
        self._named, activation = activation is not None, activation or "sigmoid"
        checks.option("activation", activation, ACTIVATIONS)
        self.squeeze, self.activation = squeeze, activation
        reduced = max(1, int(num_fields / reduction_ratio))
        factory = Factory(device=device, dtype=dtype)
        self.reduce = nn.Linear(num_fields, reduced, bias, **factory)
        self.expand = nn.Linear(reduced, num_fields, bias, **factory)

    def forward(self, x: Tensor) -> Tensor:
        """Multiplies each field's embedding by its gate.

        Args:
            x: The field embeddings, `[B, num_fields, D]`.

        Returns:
            The reweighted embeddings, with the shape of x.
        """
        return _reweight(x, self.reduce, self.expand, self.squeeze, self.activation, False)

    def _excitation(self) -> Excitation | None:
        """The weights for a caller that applies the gates itself, if the inner layers are plain."""
        return _excitation(self.reduce, self.expand, self.squeeze, self.activation)

    @torch.no_grad()
    def importances(self, x: Tensor) -> Tensor:
        """Computes the gates that `forward` would apply, to show which fields the model relies on.

        Args:
            x: The field embeddings, `[B, num_fields, D]`.

        Returns:
            Each sample's gate on each field, `[B, num_fields]`, with no gradient.

        Example:
            >>> senet = gatekern.nn.SENet(num_fields=39)
            >>> mean_gates = senet.importances(torch.randn(32, 39, 16)).mean(0)
            >>> strongest_fields = mean_gates.topk(5).indices
        """
        return _reweight(x, self.reduce, self.expand, self.squeeze, self.activation, True)[1]

    def get_extra_state(self) -> Tensor:
        return torch.tensor([float(_STORED.index(self.activation)), self._named], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Does nothing, as `_load_from_state_dict` has already read the activation from it."""

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        """Takes the checkpoint's activation, unless either side named one and they differ."""
        if (saved := state.get(key := prefix + "_extra_state")) is not None:
            index, named = map(round, saved.tolist())
            if _STORED[index] != self.activation and (named or self._named):
                raise RuntimeError(
                    f"the checkpoint is for other options: {prefix}activation is "
                    f"{self.activation!r} in the model, and {_STORED[index]!r} in the checkpoint. "
                    "Build the model with the checkpoint's activation"
                )
            self.activation = _STORED[index]
        elif any(name.startswith(prefix) for name in state):
            if not self._named and metadata.get("version", 1) < 2:
                if "version" not in metadata and self.activation != "relu":
                    warn_of_default("activation", "relu")
                self.activation = "relu"
            state[key] = self.get_extra_state()
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def extra_repr(self) -> str:
        return f"squeeze={self.squeeze!r}, activation={self.activation!r}"


class OneLayerSENet(nn.Module):
    """Multiplies each field's embedding by a gate that one Linear computes from all the embeddings.

        gates = sigmoid(BatchNorm(Linear(x.flatten(1))))    # [B, F]
        result = gates[..., None] * x

    Unlike `SENet`, it reads the whole embeddings, and does not first squeeze each to one number.
    Like any `nn.BatchNorm1d`, it needs at least two samples in training mode.

    Args:
        num_fields: The number of fields, F.
        embedding_dim: The width of each embedding, D.
        device: Where to create the parameters.
        dtype: The parameters' dtype.

    Example:
        >>> senet = gatekern.nn.OneLayerSENet(num_fields=39, embedding_dim=16)
        >>> senet(torch.randn(32, 39, 16)).shape
        torch.Size([32, 39, 16])
    """

    def __init__(
        self,
        num_fields: int,
        embedding_dim: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(num_fields=num_fields, embedding_dim=embedding_dim)
        self.num_fields, self.embedding_dim = num_fields, embedding_dim
        factory = Factory(device=device, dtype=dtype)
        # BatchNorm would subtract a bias.
        self.linear = nn.Linear(num_fields * embedding_dim, num_fields, bias=False, **factory)
        self.norm = nn.BatchNorm1d(num_fields, **factory)

    def _scores(self, x: Tensor) -> Tensor:
        return self.linear(_flattened(x, self.num_fields, self.embedding_dim))

    def forward(self, x: Tensor) -> Tensor:
        """Multiplies each field's embedding by its gate.

        Args:
            x: The field embeddings, `[B, num_fields, embedding_dim]`.

        Returns:
            The reweighted embeddings, with the shape of x.
        """
        return gate_multiply(x, self.norm(self._scores(x)).unsqueeze(2), scale=1.0)

    @torch.no_grad()
    def importances(self, x: Tensor) -> Tensor:
        """Computes the gates that `forward` would apply, without moving the running statistics.

        Args:
            x: The field embeddings, `[B, num_fields, embedding_dim]`.

        Returns:
            Each sample's gate on each field, `[B, num_fields]`, with no gradient.

        Example:
            >>> senet = gatekern.nn.OneLayerSENet(num_fields=39, embedding_dim=16).eval()
            >>> mean_gates = senet.importances(torch.randn(32, 39, 16)).mean(0)
            >>> strongest_fields = mean_gates.topk(5).indices
        """
        norm = self.norm
        if not is_plain(norm, nn.BatchNorm1d, nn.SyncBatchNorm):
            copies = {name: t.clone() for name, t in norm.named_buffers()}
            return torch.sigmoid(torch.func.functional_call(norm, copies, self._scores(x)))
        mean, variance = (None, None) if norm.training else (norm.running_mean, norm.running_var)
        logits = F.batch_norm(
            self._scores(x), mean, variance, norm.weight, norm.bias, norm.training, eps=norm.eps
        )
        return torch.sigmoid(logits)


@leaf
def _reweight_elements(
    x: Tensor, reduce: Any, expand: Any, norm: Any, sizes: tuple[int, int], groups: int
) -> Tensor:
    if x.shape[1:] != sizes:
        raise checks.wrong_shape("x", x, f"[B, {sizes[0]}, {sizes[1]}]")
    plain = all(is_plain(linear, nn.Linear) and linear.bias is None for linear in (reduce, expand))
    if plain and is_plain(norm, nn.LayerNorm) and norm.normalized_shape == sizes[1:]:
        weights = reduce.weight, expand.weight, norm.weight, norm.bias
        return squeeze_excite_plus(x, *weights, groups=groups, eps=norm.eps)
    fields = as_input_of(reduce, x)
    gates = expand(torch.relu(reduce(squeezed(fields, groups)))).unflatten(1, sizes)
    return norm(fields * gates + fields).to(x.dtype)


class SENetPlus(nn.Module):
    """FiBiNET++'s squeeze-excite layer, which has a gate for each element of each embedding.

    Each embedding is cut into `groups` equal parts, and z holds every part's mean and maximum:

        gates = expand(relu(reduce(z)))     # [B, F * D], read as [B, F, D]
        result = norm(x * gates + x)

    `reduce` and `expand` are Linears without biases, and `norm` is a LayerNorm over D.
    `gatekern.squeeze_excite_plus` does the work. The defaults are the paper's.

    Args:
        num_fields: The number of fields, F.
        embedding_dim: The width of each embedding, D.
        reduction_ratio: Sets the width between the two Linears to
            `max(1, int(2 * groups * num_fields / reduction_ratio))`.
        groups: The number of parts in each embedding.
        eps: What the LayerNorm adds to the variance.
        device: Where to create the parameters.
        dtype: The parameters' dtype.

    Raises:
        ValueError: If `groups` does not divide `embedding_dim`.

    Example:
        >>> senet = gatekern.nn.SENetPlus(num_fields=39, embedding_dim=16)
        >>> senet(torch.randn(32, 39, 16)).shape
        torch.Size([32, 39, 16])
    """

    def __init__(
        self,
        num_fields: int,
        embedding_dim: int,
        reduction_ratio: float = 3,
        *,
        groups: int = 2,
        eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(
            num_fields=num_fields, embedding_dim=embedding_dim, reduction_ratio=reduction_ratio
        )
        check_groups(groups, embedding_dim)
        check_not_negative(eps=eps)
        self.sizes, self.groups = (int(num_fields), int(embedding_dim)), int(groups)
        inputs, factory = 2 * groups * num_fields, Factory(device=device, dtype=dtype)
        reduced = max(1, int(inputs / reduction_ratio))
        self.reduce = nn.Linear(inputs, reduced, bias=False, **factory)
        self.expand = nn.Linear(reduced, num_fields * embedding_dim, bias=False, **factory)
        self.norm = nn.LayerNorm(self.sizes[1], float(eps), **factory)

    def forward(self, x: Tensor) -> Tensor:
        """Gates each element of x, adds x back, and normalises each embedding.

        Args:
            x: The field embeddings, `[B, num_fields, embedding_dim]`.

        Returns:
            The reweighted embeddings, with the shape of x.
        """
        return _reweight_elements(x, self.reduce, self.expand, self.norm, self.sizes, self.groups)

    def extra_repr(self) -> str:
        return f"groups={self.groups}"
