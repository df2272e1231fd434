"""MultiFS's gates (`Gated`), and the embedding table that has them (`MaskedEmbedding`)."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed import replicas, tensors
from ..ops.gate_penalties import gate_penalties
from ..ops.masked_embedding import mask_rows, masked_embedding, padding_row
from ..runtime import checks, tracing
from ..runtime.checks import Device, Factory, check_positive
from ._edits import behind, current

MEASURES = 4  # the bit for `_measures` in the extra state. Releases have stored `hard` as 1 or 2.
_SAMPLES_FOR_CREDIT = 256  # how many of a batch's samples `_withhold_credit` reads
_ON = torch.finfo(torch.float32).tiny  # in `selected`, a gate that is on and has no measured effect


@tracing.leaf
def _refuse_if_stale(hardness: Tensor) -> None:
    message = (
        "this module is still searching, but its buffers came from one whose gates are fixed. An "
        "averaged copy cannot follow select() or hard = True, so make a new AveragedModel after "
        "that call."
    )
    checks.require(hardness == 0, message, RuntimeError)


@tracing.leaf
def _with_penalties(results: Any, gates: Tensor, temperature: Tensor, wanted: bool) -> Any:
    if not wanted:
        return results
    penalties = gate_penalties(tensors.local(gates), temperature=temperature)
    if tensors.is_sharded(gates):
        penalties = tensors.with_others(penalties[0]), tensors.with_others(penalties[1])
    return *(results if isinstance(results, tuple) else [results]), *penalties


@tracing.leaf
def _count_step(seen: Tensor, rows: Tensor, present: Tensor | None) -> Tensor:
    """Adds 1 to `seen` once for each id in `rows`. It returns `rows`, so that fx keeps the call."""
    if tracing.mode() in ("eager", "compile") and torch.is_grad_enabled():
        index, counted = rows.flatten().long(), None if present is None else present.flatten()
        if tensors.is_sharded(seen):
            distinct = (index if counted is None else index[counted]).unique()
            index, counted, seen = tensors.at_owners(seen, distinct)[0], None, tensors.local(seen)
        seen.scatter_reduce_(0, index, seen[index] + (1 if counted is None else counted), "amax")
    return rows


@tracing.leaf
def _only_seen(gates: Tensor, seen: Tensor) -> Tensor:
    """The gates, of which those of unseen ids get no gradient. If none was seen, all get one."""

    def learning() -> Tensor:
        return (seen if tensors.is_sharded(seen) else seen + ~seen.any()).unsqueeze(1) > 0

    if tensors.is_sharded(gates) or tracing.mode() != "eager":
        return torch.where(learning(), gates, gates.detach())
    if (gates := gates.view_as(gates)).requires_grad:  # by backward, DDP's ranks have shared `seen`
        gates.register_hook(lambda grad: grad * learning())
    return gates


@replicas.table_holder
class Gated(nn.Module):
    """The gates of a table of V rows, for K scenarios. A subclass has the table and the forward.

    Plain gates harden by the signs of their logits. MultiFS's end in a selection, for which
    `models.multifs.selection.attach` sets `_selects` and adds two tensors, each in a `Held`:

    - `selected [V, 1+K]` is what hard gates read, so the logits stay as the search left them. A
      gate is on where it is positive.
    - `seen [V]` counts the steps in which any rank trained on each id.

    With `_measures`, the magnitudes of `selected` are the sums that `models.multifs.effects` takes:
    an id's use, and its effect in each scenario. They share a tensor with the selection, and the
    flag shares a number with `hard`, because `torch.distributed.checkpoint` could not load an
    earlier release's folder into a `state_dict` with another key or shape.
    """

    sparse = lazy_penalties = _selects = _measures = False
    _mean_rows: Callable[[Tensor, Tensor], Any] | None = None  # as `effects.mean_rows`
    _tables: tuple[str, ...] = ()
    selected: Any
    seen: Any
    temperature: Tensor  # only ever changed in place, so that a captured CUDA graph follows it
    _hardness: Tensor  # `hard` as a buffer, which is all that an averaged copy learns of it

    def __init__(
        self,
        rows: int,
        num_scenarios: int,
        init_logit: float,
        init_threshold: float,
        factory: Factory,
    ) -> None:
        super().__init__()
        check_positive(num_scenarios=num_scenarios)
        self.num_scenarios, self._hard = num_scenarios, False
        self.init_logit, self.init_threshold = init_logit, init_threshold
        precise = torch.promote_types(factory["dtype"] or torch.get_default_dtype(), torch.float32)
        self.gates = nn.Parameter(
            torch.empty(rows, 1 + num_scenarios, device=factory["device"], dtype=precise)
        )
        self.threshold = nn.Parameter(self.gates.new_empty(1))
        self.register_buffer("temperature", self.gates.new_empty(1))
        self.register_buffer("_hardness", self.gates.new_zeros(1))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.gates.fill_(self.init_logit)
        self.threshold.fill_(self.init_threshold)
        self.temperature.fill_(1)
        self.hard, self._measures = False, self._mean_rows is not None
        self.scale = 1 + math.exp(-self.init_logit)
        for held in (self.selected, self.seen) if self._selects else ():
            held.value.zero_()

    @property
    def hard(self) -> bool:
        """Whether the search is over, so that each gate is fixed at 0 or 1. You may set it.

        True opens the gates whose logits are positive, closes the others, and freezes `gates` and
        `threshold`. A module that ends its search with `select` also closes the gates of ids that
        it never trained on. False resumes the search.
        """
        return self._hard

    @hard.setter
    def hard(self, hard: bool) -> None:
        if hard and not self._hard and self._selects:
            self._keep(self._open())
        elif not hard and self._measures:
            tensors.local(self.selected.value).copy_(self._effects())
        self._harden(bool(hard))

    def _searched(self) -> tuple[Tensor, Tensor]:
        """The logits and the counts of `seen`: of all ids, or under `shard` of this rank's.

        If no id was counted, the gates were trained or set by other means, and each counts once.
        """
        gates = current(self, "gates").detach()
        logits = (
            tensors.local(gates) if tensors.is_sharded(self.seen.value) else tensors.whole(gates)
        )
        seen = tensors.local(self.seen.beside(logits))
        return logits, seen + (self._total(seen.count_nonzero()) == 0)

    def _total(self, t: Tensor) -> Tensor:
        """Turns a sum over the ids of `_searched` into one over all ids, by adding up the ranks."""
        return tensors.summed(t) if tensors.is_sharded(self.seen.value) else t

    def _open(self) -> Tensor:
        """The gates with a positive logit, except an unseen id's, whose row is still random."""
        logits, steps = self._searched()
        return (logits > 0) & (steps > 0).unsqueeze(1)

    def _effects(self) -> Tensor:
        """Each id's use and its K effects, for the ids of `_searched`, or zeros if not measured."""
        sums = tensors.local(self.selected.beside(self.temperature)).abs()
        return sums * (sums > _ON) * self._measures

    def _keep(self, on: Tensor) -> None:
        """Stores the selection `on` as the signs of `selected`, and keeps the measured effects."""
        values, on = tensors.local(self.selected.beside(on)), on.bool()
        sums = self._effects().to(on.device)
        values.copy_(torch.where(on, sums.clamp(min=_ON), 0 - sums) if self._measures else on)

    def _mark_seen(self, rows: Tensor, present: Tensor | None = None) -> Tensor:
        """Counts a step of the search for those `rows` that are `present`, and returns `rows`."""
        if self.training and not self._hard:
            rows = _count_step(self.seen.beside(self.temperature), rows, present)
            replicas.share_seen_under_fsdp(self)
        return rows

    def _harden(self, hard: bool) -> None:
        if hard != self._hard:
            self._hard = hard
            for t in behind(self, "gates", "threshold").values():
                if isinstance(t, nn.Parameter):
                    t.requires_grad_(not hard).grad = None
        if self._hardness.is_meta:  # as load_state_dict(assign=True) leaves it
            self._hardness = self.temperature.new_empty(1)
        self._hardness.fill_(self._hard)

    def set_temperature(self, temperature: float) -> None:
        """Sets the factor on the gates' logits. Raising it pushes each gate shut or fully open.

        Call it between training steps, and not between a forward and its backward. A new value
        causes no recompilation, and a captured CUDA graph follows it.

        Args:
            temperature: A positive number. A search usually raises it from 1 to about 100.

        Raises:
            ValueError: If the temperature is not positive.

        Example:
            >>> table = gatekern.nn.MaskedEmbedding(1000, 16, num_scenarios=3)
            >>> for epoch in range(1, 5):
            ...     table.set_temperature(100 ** (epoch / 4))  # and then train for an epoch
            >>> table.temperature
            tensor([100.])
        """
        check_positive(temperature=temperature)
        self.temperature.fill_(temperature)

    def _logits(self) -> Tensor:
        """What the op reads as gates. Of hard ones it reads only the signs."""
        selected = self._hard and self._selects
        return self.selected.beside(self.temperature) if selected else self.gates

    def _gate_arguments(self) -> dict[str, Any]:
        """The masking op's arguments. Every forward of a subclass calls it."""
        if not self._hard:
            _refuse_if_stale(self._hardness)
        return {
            "gates": self._logits(),
            "threshold": self.threshold,
            "temperature": self.temperature,
            "scale": 1.0 if self._hard else self.scale,
            "hard": self._hard,
        }

    def _with_penalties(self, results: Any, return_penalties: bool) -> Any:
        if return_penalties is False:  # a parametrisation runs on each reading of the gates
            return results
        gates: Tensor = self.gates
        # Under Adam, the penalties alone would close an unseen id's gates at full speed, for good.
        if self.lazy_penalties:
            gates = _only_seen(gates, self.seen.beside(self.temperature))
        return _with_penalties(results, gates, self.temperature, return_penalties)

    # As a tensor, which safetensors and weights_only=True both accept.
    def get_extra_state(self) -> Tensor:
        flags = self.hard + MEASURES * self._measures
        return torch.tensor([flags, self.scale], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        flags, self.scale = state.tolist()
        self._measures = flags >= MEASURES and self._mean_rows is not None
        self._harden(bool(flags % MEASURES))

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        state[prefix + "_hardness"] = self._hardness  # the extra state sets it
        super()._load_from_state_dict(state, prefix, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast to half precision leaves the gates, threshold and temperature in float32."""
        precise = list(behind(self, "gates", "threshold", "temperature").values())
        precise += [t.grad for t in precise if t.grad is not None]

        def convert(t: Tensor) -> Tensor:
            converted = fn(t)
            if t is self._hardness:  # to_empty must not leave garbage in it
                device = converted.device
                return torch.zeros_like(t, device=device) if t.is_meta else t.to(device)
            if converted.element_size() < 4 and any(t is kept for kept in precise):
                return t.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call, unused-ignore]


def _withhold_credit(
    results: Any, means: Tensor, ids: Tensor, scenario: Tensor, gates: Tensor, **options: Any
) -> None:
    """Gives each mask in `results` the gradient of `mask * (row - mean)`. No value changes.

    Where clicks are rare, all of a field's rows drift one way and serve the towers as a bias. Their
    gates would then stay open against the penalties, even if the field were noise. A part of a
    large batch is enough to estimate what that bias is worth.
    """
    count: Any = torch.sym_min(batch := ids.shape[0], _SAMPLES_FOR_CREDIT)
    divisor: Any = torch.sym_max(count, 1)
    some = torch.arange(count, device=ids.device) * batch // divisor
    ids, means = ids[some], means * batch / divisor
    masks = mask_rows(means.new_ones(*ids.shape, 1), ids, scenario[some], gates, **options)
    pairs = zip(results, masks, strict=True) if options["return_shared"] else [(results, masks)]
    for rows, mask in pairs:
        rows.index_add_(0, some, (mask.detach() - mask) * means)


@tracing.leaf
def _masked(
    ids: Tensor,
    scenario: Tensor,
    weight: Tensor,
    gates: Tensor,
    means: Tensor | None,
    searching: bool,
    lazy: bool,
    sparse: bool,
    **options: Any,
) -> Any:
    """The op's results, and in a search that has its fields' `means`, the masks `[B, N, 1]`."""
    if tensors.is_sharded(weight):  # the op runs on a small table of this batch's rows
        distinct, weight, places = tensors.nearby(weight, ids)
        # One more row stands for the padding, and keeps the table from being empty.
        weight, gates = (
            F.pad(t, (0, 0, 0, 1)) for t in (weight, tensors.gathered(gates, distinct))
        )
        if (padding := options["padding_idx"]) is not None:
            places = places.masked_fill(ids == padding, len(distinct))
        ids, options["padding_idx"] = places, -1
    results = masked_embedding(ids, scenario, weight, gates, sparse=sparse, **options)
    # An exported program is only for its values, which what follows does not change.
    learns = torch.is_grad_enabled() and tracing.mode() not in ("jit", "export")
    if means is None or not (searching and learns):
        return results, None
    if lazy:
        _withhold_credit(results, means, ids, scenario, gates, **options)
    options |= {"threshold": options["threshold"].detach(), "return_shared": False}
    ones = means.new_ones(*ids.shape, 1)
    return results, mask_rows(ones, ids, scenario, gates.detach(), **options)


class MaskedEmbedding(Gated):
    """An embedding table that learns which ids each scenario needs. This is MultiFS's table.

    Every id has a gate s that the scenarios share, and a gate o for each scenario. For id i in a
    sample of scenario k, `gatekern.masked_embedding` computes:

        s = scale * sigmoid(temperature * gates[i, 0])
        o = scale * sigmoid(temperature * gates[i, 1 + k])
        result = (s if s > threshold else o) * weight[i]

    `scale` is `1 / sigmoid(init_logit)`, so every gate starts at 1. Training has two phases:

    1. Search. Add the penalties of `forward` to the loss, and raise the temperature step by step
       with `set_temperature`. The gates that the loss does not need then close.
    2. Retrain. Set `hard = True`, which fixes a gate at 1 if its logit is positive, and at 0 if
       not. The mask is then `max(s, o)`. An open gate falls from about `scale` to 1, so the model
       needs more training.

    The `state_dict` records the temperature, the scale and `hard`. `gatekern.models.MultiFS` is a
    whole model that runs both phases, and can then drop the unused rows.

    Args:
        num_embeddings: The number of ids, V.
        embedding_dim: The width of each embedding, D.
        num_scenarios: The number of scenarios, K.
        init_std: The standard deviation of the normal distribution that `weight` is drawn from.
        init_logit: The first value of every gate's logit.
        init_threshold: The first value of the learnt threshold. Under 1, every id starts with its
            shared gate as its mask.
        padding_idx: An id that gives zeros and no gradient, or None. A negative one counts from V.
        sparse: Whether the gradient of `weight` is sparse, as in `nn.Embedding`. The gradient of
            `gates` is always dense.
        device: Where to create the parameters.
        dtype: The dtype of `weight`. The gates, threshold and temperature stay at least float32,
            also after a cast to half precision, where their small updates would round away.

    Attributes:
        weight: The table, `[V, D]`.
        gates: The gates' logits, `[V, 1 + K]`.
        threshold: The learnt threshold, `[1]`.
        temperature: A buffer, `[1]`, that starts at 1.

    Example:
        >>> table = gatekern.nn.MaskedEmbedding(1000, 16, num_scenarios=3)
        >>> ids, scenario = torch.randint(1000, (32, 39)), torch.randint(3, (32,))
        >>> table.set_temperature(10)  # during the search
        >>> table(ids, scenario).shape
        torch.Size([32, 39, 16])
        >>> table.hard = True  # after the search
        >>> table.gates.requires_grad
        False
    """

    _tables = ("weight",)
    # The last batch's masks and mean rows, until MultiFS takes them. It cannot compute them,
    # because FSDP2 may gather the gates for this module's forward alone.
    _for_effects: tuple[Tensor, Tensor] | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        num_scenarios: int,
        *,
        init_std: float = 1.0,
        init_logit: float = 0.5,
        init_threshold: float = 0.95,
        padding_idx: int | None = None,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_positive(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        factory = Factory(device=device, dtype=dtype)
        super().__init__(num_embeddings, num_scenarios, init_logit, init_threshold, factory)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.init_std, self.sparse = init_std, sparse
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = nn.Parameter(torch.empty(num_embeddings, embedding_dim, **factory))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if not self.weight.is_meta:  # where drawing would import sympy, and slow down `load`
            nn.init.normal_(self.weight, std=self.init_std)
        if self.padding_idx is not None:
            self.weight[self.padding_idx :][:1] = 0  # `shard` resets an empty table

    def forward(
        self,
        ids: Tensor,
        scenario: Tensor,
        return_shared: bool = False,
        *,
        return_penalties: bool = False,
    ) -> Any:
        """Looks up the ids, and multiplies each embedding by its mask in the sample's scenario.

        Args:
            ids: The rows to look up, `[B, ...]`, int32 or int64, in `[0, num_embeddings)`.
            scenario: Each sample's scenario, `[B]`, int32 or int64, in `[0, num_scenarios)`.
            return_shared: Whether to return the embeddings masked by the shared gate alone too.
            return_penalties: Whether to return the results of `gatekern.gate_penalties` too, on the
                whole table's gates with a scale of 1. They come from `forward` because FSDP gathers
                the gates only during that call.

        Returns:
            The masked embeddings, `[B, ..., embedding_dim]`. If more is asked for, a tuple that
            starts with them. `return_shared` adds a tensor of the same shape. `return_penalties`
            then adds the L1 penalties, `[1 + num_scenarios]`, and the scalar orthogonality penalty.

        Raises:
            IndexError: If an id or a scenario is out of range. On a GPU this is a device assertion.

        Example:
            >>> table = gatekern.nn.MaskedEmbedding(1000, 16, num_scenarios=3)
            >>> ids, scenario = torch.randint(1000, (32, 39)), torch.randint(3, (32,))
            >>> rows, l1, orthogonality = table(ids, scenario, return_penalties=True)
            >>> task_loss = rows.square().mean()  # in place of your model's loss
            >>> (task_loss + 1e-6 * l1.sum() + 1e-6 * orthogonality).backward()
        """
        weight = replicas.for_sparse_lookup(self.weight) if self.sparse else self.weight
        means = None
        if self._measures and return_penalties is not False:
            means = self._mean_rows(weight, ids)  # type: ignore[misc]
        found = _masked(
            ids,
            scenario,
            weight,
            means=means,
            searching=return_penalties,
            lazy=self.lazy_penalties,
            padding_idx=self.padding_idx,
            sparse=self.sparse,
            return_shared=return_shared,
            **self._gate_arguments(),
        )
        if means is not None and found[1] is not None:
            self._for_effects = found[1], means
        return self._with_penalties(found[0], return_penalties)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, num_scenarios={self.num_scenarios}, "
            f"padding_idx={self.padding_idx}, sparse={self.sparse}, hard={self.hard}"
        )
