"""MultiFS: the model, and its life cycle of searching, selecting, rewinding and compacting."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...distributed.replicas import fsdp_groups
from ...distributed.tensors import is_sharded, reshard
from ...fields.kinds import Field
from ...fields.layout import FieldLayout, Inputs
from ...fields.places import KEY
from ...io import older, warm_start
from ...io.config import Config, Unknown, configured, frozen
from ...io.held import Snapshot
from ...nn import _edits
from ...nn._edits import is_plain
from ...nn.linear import Embedded
from ...nn.masked_embedding import MEASURES, MaskedEmbedding
from ...nn.mlp import Stack
from ...ops.masked_embedding import masked_embedding
from ...runtime import checks
from ...runtime.checks import Device, Factory, check_not_negative, check_positive
from ...serving.ranker import Ranker, with_ranker
from ...serving.writer import Table
from ..field_model import FieldModel
from . import effects, loss, selection
from .compact import CompactMultiFS, kept_rows, pack
from .ranker import MultiFSRanker
from .routing import pads, route_batch, run_towers
from .selection import Ids, Selection
from .towers import TowerFactory, build_towers, normalises, probe_outputs, tower_axes

_WEIGHTS = "shared_loss", "shared_l1", "own_l1", "orthogonality"


@with_ranker
@configured
class MultiFS(FieldModel):
    """MultiFS (Liu et al., WSDM 2024), a click model that learns which ids each scenario needs.

    A scenario is a part of the traffic, such as one tab of an app, and each has its own tower.
    Every id has a shared gate and a gate for each scenario, which mask its row. In scenario k:

        mask = shared gate if shared gate > threshold, else the gate of scenario k
        logit = tower_k(mask * rows)

    First search: train, and take a `snapshot` early. Then `select` the ids, `rewind`, train again
    with a new optimizer, and `compact` the model. The `state_dict` holds the temperature, the phase
    and the snapshot, so a run resumes at any point.

    Args:
        fields: the F fields. They share one table, so none may be `Dense` or have another `dim`.
            Each id has its own gates, as does a `Numeric` field. Fields that share rows share their
            gates.
        embedding_dim: D, the width of the rows.
        num_scenarios: K, the number of scenarios.
        tower: "dnn", "deepfm" or "dcn". Or a function of F and D that returns a new module from
            `[B, F, D]` to `[B]` or `[B, 1]`, which must accept B = 0.
        hidden_dims: the widths of a built-in tower's hidden layers. The next three options are for
            those layers too.
        activation: the hidden layers' activation: "relu", "prelu" (a learned slope for each unit),
            "gelu", "silu", "tanh", "sigmoid" or "identity".
        batch_norm: whether a BatchNorm comes before each activation. In training, a batch of fewer
            than two rows uses the running statistics and does not update them.
        dropout: the dropout rate after each activation.
        shared_loss: the weight of the towers' mean loss on the whole batch, masked by the shared
            gates alone.
        shared_l1: the weight of the penalty on the sum of the shared gates. The default is
            `0.003 * s`, where s is the number of fields divided by the number of rows.
        own_l1: the weight of the penalty on the sum of the scenarios' gates. The default is
            `0.0036 * s / K`.
        orthogonality: the weight of the penalty on the products of different scenarios' gates. The
            default is `0.0018 * s / (K * (K - 1))`.
        lazy_penalties: if true, the penalties leave an id alone until it has appeared in a batch. A
            gate's gradient also leaves out its field's mean row, which would hold even a useless
            field's gates open. By default it is true unless you give one of the three penalty
            weights.
        criterion: a function of logits `[B]` and labels `[B]` that gives their mean loss, or each
            sample's loss. The default is binary cross-entropy.
        init_logit: the initial logit of every gate. Gates are scaled so that they start at 1.
        init_threshold: the initial value of the learned threshold.
        sparse: whether the table's rows get sparse gradients, as in `nn.Embedding`.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> ids, scenario = torch.randint(20, (256, 2)), torch.randint(3, (256,))
        >>> labels = ids[:, 0] % 2
        >>> fields = [Categorical("signal", 20), Categorical("noise", 20)]
        >>> model = MultiFS(fields, 8, num_scenarios=3, hidden_dims=[16])
        >>> def train(steps):
        ...     optimizer = torch.optim.Adam(model.parameter_groups(lr=0.01))
        ...     for _ in range(steps):
        ...         optimizer.zero_grad()
        ...         model(ids, scenario, labels).total.backward()
        ...         optimizer.step()
        >>> train(2)
        >>> model.snapshot()
        >>> train(20)
        >>> model.select(keep=0.5).share
        0.5
        >>> model.rewind()
        >>> train(20)
        >>> model.compact()(ids, scenario).shape
        torch.Size([256])
    """

    _ATTRIBUTES: ClassVar = {name: name for name in (*_WEIGHTS, "criterion")} | {
        "lazy_penalties": "embedding.lazy_penalties"
    }

    def __init__(
        self,
        fields: Sequence[Field],
        embedding_dim: int,
        num_scenarios: int,
        tower: str | TowerFactory = "dnn",
        hidden_dims: Sequence[int] = (1024, 512, 256),
        *,
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
        shared_loss: float = 0.1,
        shared_l1: float | None = None,
        own_l1: float | None = None,
        orthogonality: float | None = None,
        lazy_penalties: bool | None = None,
        criterion: Callable[[Tensor, Tensor], Tensor] = F.binary_cross_entropy_with_logits,
        init_logit: float = 0.5,
        init_threshold: float = 0.95,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory = Factory(device=device, dtype=dtype)
        self.layout = FieldLayout(fields, embedding_dim)
        for p in self.layout.places:
            if p.width:
                why = "is Dense" if p.kind == "Dense" else f"has dim = {p.width}"
                raise ValueError(
                    f"MultiFS gates rows that all have the same width, {embedding_dim}, so it "
                    f"cannot gate field {p.name!r}, which {why}"
                )
        self.embedding = MaskedEmbedding(
            self.layout.table_rows[0],
            embedding_dim,
            num_scenarios,
            init_std=0.01,
            init_logit=init_logit,
            init_threshold=init_threshold,
            sparse=sparse,
            **factory,
        )
        selection.attach(self.embedding, self.layout)
        blocks = zip(*sorted({(p.start, p.rows) for p in self.layout.places}), strict=True)
        self.embedding._mean_rows = partial(effects.mean_rows, tuple(blocks))
        self.embedding._measures = True
        # A gate stays open if its id saves more loss than the penalty costs. What an id can save is
        # proportional to the share of samples that have it, which on average is fields / ids.
        share, others = len(fields) / self.layout.table_rows[0], max(num_scenarios - 1, 1)
        self.shared_loss, self.criterion = shared_loss, criterion
        self.shared_l1 = 3e-3 * share if shared_l1 is None else shared_l1
        self.own_l1 = 3.6e-3 * share / num_scenarios if own_l1 is None else own_l1
        usual = 1.8e-3 * share / (num_scenarios * others)
        self.orthogonality = usual if orthogonality is None else orthogonality
        unnamed = shared_l1 is None and own_l1 is None and orthogonality is None
        self.embedding.lazy_penalties = unnamed if lazy_penalties is None else lazy_penalties
        check_not_negative(**{name: getattr(self, name) for name in _WEIGHTS})
        sizes, stack = (len(fields), embedding_dim), Stack(activation, batch_norm, dropout)
        self.towers = build_towers(tower, num_scenarios, sizes, hidden_dims, stack, factory)
        self._snapshot = Snapshot()
        self._snapshot.reserve(self._weights())

    def forward(
        self,
        inputs: Inputs,
        scenario: Tensor,
        labels: Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Any:
        """Computes each sample's logit in its scenario, and with labels the training loss.

        Train on this loss, and not on one that you compute from the logits. It holds the penalties,
        and its backward pass measures the effects by which `select(keep=...)` ranks the ids.

        Args:
            inputs: a mapping from field names to tensors, such as `encode` gives. A `Categorical`
                or `Numeric` field is `[B]`, and a `MultiValued` one `[B, L]`. A field with one row
                is repeated for the whole batch, and other keys are ignored. If every field is
                `Categorical`, a tensor of ids `[B, F]` works too.
            scenario: `[B]` integers from 0 to K - 1, or `[1]` for the whole batch.
            labels: `[B]`, the targets for `criterion`.
            sample_weight: `[B]`, a factor for each sample's loss. The sum is still divided by B.

        Returns:
            Without labels, the logits `[B]`. With labels, a `MultiFSLoss`.

        Raises:
            ValueError: a field is missing, or a tensor has the wrong shape.
            IndexError: a scenario is out of range, or an id in a field with `unknown="raise"`.
        """
        padded = pads(self.towers, scenario)
        plain = is_plain(self.embedding, MaskedEmbedding)
        route = route_batch(self.layout, inputs, scenario, len(self.towers), padded, plain)
        with_loss = loss.wanted(route.scenario, labels, sample_weight)
        rows = self._table._mark_seen(route.rows, route.lookup.present)
        penalties = self.phase == "search" and with_loss
        # BatchNorm must see the same rows with labels and without.
        with_shared = loss.either(with_loss, with_loss is not True and normalises(self.towers))
        embedded = self.embedding(
            rows, route.scenario, return_shared=with_shared, return_penalties=penalties
        )
        zero, table = None, self._table
        if penalties is not False and table._for_effects and table.training:
            (masks, means), table._for_effects = table._for_effects, None
            sums = table.selected.beside(table.temperature)
            both = effects.measured(embedded, masks, means, sums, route, fsdp_groups(table))
            embedded, zero = both[0], both[1]  # torch.fx cannot unpack
        parts = loss.tower_inputs(route, embedded, with_shared)
        outputs = run_towers(self.towers, parts, route if padded else None)
        criterion = loss.traceable(self.criterion, route)
        weights = self.shared_loss, self.shared_l1, self.own_l1, self.orthogonality
        given = labels, sample_weight, criterion, weights
        return loss.result(route, outputs, embedded, *given, zero)

    def ranker(self, request_fields: Iterable[str]) -> Ranker:
        """Makes a frozen copy of the model that quickly scores many items for one request.

        Args:
            request_fields: the names of the fields that are the same for all items of a request,
                such as the user's.

        Returns:
            A `Ranker`. Call it as `ranker(inputs, scenario)`, with a `scenario` of shape `[1]`, for
            the logits `[N]` of N items. Further training does not change it.
        """
        return MultiFSRanker(self, request_fields)

    def _is_plain(self) -> bool:
        return is_plain(self, MultiFS) and is_plain(self.embedding, MaskedEmbedding)

    def _tower_inputs(self, inputs: Inputs, scenario: Tensor) -> list[Embedded]:
        """For the ranker's plain ops: the masked fields of each tower's own samples."""
        route = route_batch(self.layout, inputs, scenario, len(self.towers), False, False)
        return route.split(self.embedding(route.rows, route.scenario))

    def _table_of(self, scenario: int) -> tuple[Table, int]:
        """For the ranker's engine: the table with this scenario's masks, and D."""
        weight, gating = self._table.weight, self._table._gate_arguments()
        ids, ones = torch.arange(len(weight)).unsqueeze(0), weight.new_ones(len(weight), 1)
        masks = masked_embedding(ids, torch.tensor([scenario]), ones, **gating)
        return Table(weight, scale=masks.flatten()), weight.shape[1]

    @property
    def _table(self) -> MaskedEmbedding:
        """`embedding` itself. A user's wrapper around it would keep what is set on it."""
        if isinstance(self.embedding, MaskedEmbedding):
            return self.embedding
        return next(m for m in self.embedding.modules() if isinstance(m, MaskedEmbedding))

    def _holders(self) -> Iterator[tuple[FieldLayout, nn.Module]]:
        yield self.layout, self._table

    def _axes(self) -> Mapping[str, warm_start.Axes]:
        rows = dict.fromkeys(["embedding.weight", "embedding.gates"], warm_start.Rows())
        for name in ("seen", "selected"):
            rows[f"embedding.{name}.{KEY}"] = warm_start.Rows(of_unknown=False)
        return {"": {**rows, "embedding.threshold": warm_start.SAME, **tower_axes(self.towers)}}

    def _warmed(self, state: dict[str, Any]) -> dict[str, Tensor]:
        """The part of the `state_dict` that a warm start may change.

        A warm start takes the gates and the measured effects, but not the temperature, the phase,
        the selection or the snapshot.
        """
        if self.phase != "search":
            raise RuntimeError("warm_start() cannot run after select(): the selection is fixed")
        older.add_selection(state, "embedding.", self._table)
        own = super().state_dict() | {f"embedding.seen.{KEY}": self._table.seen.value}
        key, flags = f"embedding.selected.{KEY}", state.get(f"embedding.{KEY}", [0])[0]
        if flags >= MEASURES and key in state:
            state[key] = state[key].abs()
        else:
            state.pop(key, None)
        del own["embedding.temperature"], own["embedding._hardness"]
        return own

    def _config(self) -> Config:
        if "tower" not in (config := super()._config()).code:
            return config
        config.arguments["hidden_dims"] = []  # the user's own towers do not read them
        return replace(config, named=[name for name in config.named if name != "hidden_dims"])

    def _probe_outputs(self) -> Tensor | None:
        if "tower" not in self._built_from.code:
            return None
        return probe_outputs(self.towers, len(self.layout.fields), self._table.weight)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._snapshot.at_full_size(self._weights()):
            return super().state_dict(*args, **kwargs)

    @property
    def phase(self) -> str:
        """One of "search", "selected" (after `select`) and "retrain" (after `rewind`)."""
        if not self._table.hard:
            return "search"
        return "retrain" if self._snapshot.rewound else "selected"

    def _require(self, call: str, *phases: str) -> None:
        if self.phase not in phases:
            advice = "call select() first" if self.phase == "search" else "the selection is fixed"
            raise RuntimeError(f"{call}() cannot run in phase {self.phase!r}: {advice}")
        reshard(self)

    def parameter_groups(
        self, lr: float, *, gate_lr: float | None = None, threshold_lr: float | None = None
    ) -> list[dict[str, Any]]:
        """Groups the parameters for an optimizer, so that the gates have their own learning rate.

        Args:
            lr: the learning rate of the table and the towers.
            gate_lr: the learning rate of the gates' logits. The default is 0.01, at which Adam can
                close a gate in 50 steps.
            threshold_lr: the learning rate of the threshold. The default is `gate_lr / 100`,
                because one threshold decides for every id.

        Returns:
            Four groups for a `torch.optim` optimizer, whose "name"s are "table", "towers", "gates"
            and "threshold". The last two have no weight decay.
        """
        reshard(self)
        gate_lr = 1e-2 if gate_lr is None else gate_lr
        threshold_lr = gate_lr / 100 if threshold_lr is None else threshold_lr
        check_not_negative(lr=lr, gate_lr=gate_lr, threshold_lr=threshold_lr)
        table, undecayed = self._table, {"weight_decay": 0.0}
        gates, threshold = (
            [t for t in _edits.behind(table, role).values() if isinstance(t, nn.Parameter)]
            for role in ("gates", "threshold")
        )
        gating, inside = {*gates, *threshold}, set(self.embedding.parameters())
        rows = [p for p in self.embedding.parameters() if p not in gating]
        others = [p for p in self.parameters() if p not in inside]
        return [
            {"name": "table", "params": rows, "lr": lr},
            {"name": "towers", "params": others, "lr": lr},
            {"name": "gates", "params": gates, "lr": gate_lr, **undecayed},
            {"name": "threshold", "params": threshold, "lr": threshold_lr, **undecayed},
        ]

    def anneal(self, progress: float, final_temperature: float = 100.0) -> None:
        """Sharpens the gates, by setting the temperature to `final_temperature ** progress`.

        Call it at each step of a search that will select by sign. A search for `select(keep=...)`
        does not need it.

        Args:
            progress: the share of the search that is done, from 0 to 1.
            final_temperature: the temperature at the end. It multiplies the gates' logits.

        Raises:
            ValueError: `progress` is outside 0 to 1, or `final_temperature` is not positive.
        """
        if not 0 <= progress <= 1:
            raise ValueError(f"progress must be from 0 to 1; got {progress}")
        check_positive(final_temperature=final_temperature)
        self._table.set_temperature(final_temperature**progress)

    def _weights(self) -> dict[str, Tensor]:
        """What a snapshot holds: the table and the towers, without gates or pruning masks."""
        reshard(self)
        own = _edits.behind(self._table, "gates", "threshold", "temperature", "_hardness")
        gating = set(own.values())
        tensors = _edits.stored(nn.ModuleDict({"embedding": self.embedding, "towers": self.towers}))
        return {name: t for name, t in _edits.without_masks(tensors).items() if t not in gating}

    def snapshot(self) -> None:
        """Keeps a copy of the table and the towers, which `rewind` will restore.

        Call it early in the search, after a few steps. Add any wrappers and parametrisations before
        it. Pruning may come later.
        """
        self._snapshot.take(self._weights())

    @property
    def _field_rows(self) -> dict[str, slice]:
        return {p.name: slice(p.start, p.start + p.rows) for p in self.layout.places}

    def selection(self) -> Selection:
        """Reports which rows each scenario uses, and changes nothing.

        Returns:
            The `Selection`. During the search, it is what `select()` without arguments would keep.
        """
        reshard(self)
        return selection.current(self._table, self._field_rows)

    def select(self, protect: Mapping[str, Ids] = {}, *, keep: float | None = None) -> Selection:
        """Ends the search, by fixing each gate at 0 or 1. Until `rewind`, you can select again.

        With `keep`, ids are ranked by their effect on the loss, as measured during the search, and
        by how often they appeared. Ids that never appeared are dropped first. A search that
        measured nothing, because it did not train on the model's own loss, ranks by the gates'
        logits.

        Without `keep`, a gate stays on if its logit is positive, as in the paper, so the penalties
        decide the share. It then warns if that keeps over 95% of the ids that appeared, under 1%,
        or nothing for some scenario.

        Args:
            protect: maps field names to ids that every scenario must keep, as in `{"user": [0]}`. A
                field's unknown row is the id `num_values`, and a `Numeric` field's id is 0.
            keep: how many ids to keep, including the protected ones. A float is a share, such as
                0.3, and an int is a count, such as 5000.

        Returns:
            The `Selection`, which prints as a table.

        Raises:
            ValueError: `keep` is out of range, or is too small for the protected ids.
            RuntimeError: the model has been rewound, or its gates hold NaN.
        """
        self._require("select", "search", "selected")
        self._snapshot.rewound = False
        return selection.select(self._table, self._field_rows, protect, keep)

    def rewind(self) -> None:
        """Restores the snapshot's table and towers in place, to retrain with the selected ids.

        Retrain with a new optimizer, and with a new `AveragedModel` if you use one.

        Raises:
            RuntimeError: `select` or `snapshot` has not been called.
        """
        self._require("rewind", "selected", "retrain")
        self._snapshot.restore(self._weights())
        self.zero_grad()

    def compact(
        self, scenario: int | None = None, *, dtype: torch.dtype | None = None
    ) -> CompactMultiFS:
        """Makes a frozen copy for inference, whose table holds only the kept rows.

        Args:
            scenario: if given, the copy holds only this scenario's rows and tower, and can be
                called without a `scenario`.
            dtype: how to store the rows. `torch.float16` takes 2D bytes a row, and `torch.int8` D
                bytes and one scale. The default is the model's dtype, in which the copy computes in
                any case.

        Returns:
            A `CompactMultiFS`. It takes the original ids, and gives this model's logits in eval
            mode, apart from the rounding of `dtype`.

        Raises:
            RuntimeError: `select` has not been called, the model itself has a hook, or a hook on
                the table makes a row depend on the scenario or the field.
            ValueError: `dtype` is none of those above, or cannot hold the rows.
        """
        self._require("compact", "selected", "retrain")
        if edit := _edits.why_not_plain(self, MultiFS, copying=True):
            raise RuntimeError(
                f"compact() would lose a hook on the model, or its own forward: the model {edit}. "
                "Remove that first, and apply it to the compact model."
            )
        model = self if is_sharded(self._table.seen.value) else self._whole()
        kept, towers, fields = model.selection().kept, model.towers, self.layout.fields
        scenarios: Sequence[int] = range(len(towers))
        if scenario is not None:
            scenarios = [scenario := operator.index(scenario)]
            checks.in_range("scenario", torch.tensor(scenario, device="cpu"), len(towers))
            kept, towers = kept[:, scenario, None], nn.ModuleList([towers[scenario]])
        rows = kept_rows(model.embedding, kept, scenarios, len(fields))
        (weight, scale), used = pack(rows, dtype), kept.any(1)
        given = self._config().arguments
        tower = Unknown if "tower" in self._built_from.code else given["tower"]
        compact = CompactMultiFS(
            *(fields, weight.shape[1], len(weight), len(towers), tower, given["hidden_dims"]),
            **{name: given[name] for name in ("activation", "batch_norm", "dropout")},
            scenario=scenario,
            row_dtype=None if scale is None else str(weight.dtype).removeprefix("torch."),
            device="meta",
        )
        # Row 0 is the zeros of every dropped id, so the n-th kept id gets row n.
        maps = {"row_of": used.cumsum(0) * used, "kept": F.pad(kept[used], (0, 0, 1, 0))}
        for name, held in compact.held.items():
            held.value = maps.get(name, weight).to(getattr(compact, name).dtype)
        name, floats = ("weight", weight) if scale is None else ("scale", scale)
        setattr(compact, name, nn.Parameter(floats, requires_grad=False))
        compact.layout.take(self.layout.description)
        compact.towers = frozen(towers)
        return compact
