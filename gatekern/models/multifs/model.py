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
from .towers import TowerFactory, answers, build_towers, normalises, tower_axes

_WEIGHTS = "shared_loss", "shared_l1", "own_l1", "orthogonality"


@with_ranker
@configured
class MultiFS(FieldModel):
    """Learns which feature values each scenario needs. Each scenario has its own tower.

    `model(inputs, scenario)` gives logits, `[B]`, and `model(inputs, scenario, labels)` a
    `MultiFSLoss`, in which `sample_weight [B]` multiplies each sample's loss. Train while calling
    `anneal`, and take a `snapshot` early. Then `select`, `rewind`, train again with a new
    optimizer, and `compact`. The `state_dict` holds the temperature, the phase and the snapshot.

    Args:
        fields: as in `FieldEmbedding`. Each value has its own gates, as has a numeric field.
            Fields that share rows share their gates. None may be `Dense` or have another `dim`.
        embedding_dim: D.
        num_scenarios: K.
        tower: "dnn", "deepfm", "dcn", or a function of F and D that returns a new module from
            `[B, F, D]` to `[B]` or `[B, 1]`. It must accept B = 0.
        hidden_dims: a built-in tower's MLP.
        activation: in that MLP, as in `FiBiNET`, and so are `batch_norm` and `dropout`.
        shared_loss: the weight of every tower's mean loss on the shared-masked batch.
        shared_l1: the weight of the shared gates' L1 norm. This and the next two multiply sums of
            unscaled sigmoids over the whole table, so their defaults follow its size.
        own_l1: the same for the scenarios' gates.
        orthogonality: the weight of the products of different scenarios' gates.
        lazy_penalties: they leave an id alone until it has appeared in a batch, and a gate cannot
            resist them with what all rows of its field have in common. The default is true unless
            one of those three is given.
        criterion: gives the mean loss of logits and labels, or each sample's. The default is
            binary cross-entropy.
        init_logit: as in `MaskedEmbedding`, and so are `init_threshold` and `sparse`.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical(name, 100) for name in "abc"], 8, 2, hidden_dims=[16])
        >>> model(torch.randint(100, (32, 3)), torch.randint(2, (32,))).shape
        torch.Size([32])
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
        """A frozen copy that scores many items for one request. See `Ranker`.

        Args:
            request_fields: the names of the fields that all of a call's items have in common, such
                as the user's. The ranker also takes a `scenario` of one row.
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
        """A warm start takes the gates and the measured effects, but not the temperature, the
        phase, the selection or the snapshot."""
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

    def _answers(self) -> Tensor | None:
        own = "tower" in self._built_from.code
        return answers(self.towers, len(self.layout.fields), self._table.weight) if own else None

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
        """Optimizer groups, with the "name"s table, towers, gates and threshold.

        `gate_lr` defaults to 0.01, at which Adam can close a gate in 50 steps, and `threshold_lr`
        to a hundredth of that, because one threshold decides for every id. Neither has weight
        decay.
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
        """Sets the temperature to `final_temperature ** progress`, as progress goes from 0 to 1."""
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
        """Keeps a copy of the table and the towers, for `rewind`."""
        self._snapshot.take(self._weights())

    @property
    def _field_rows(self) -> dict[str, slice]:
        return {p.name: slice(p.start, p.start + p.rows) for p in self.layout.places}

    def selection(self) -> Selection:
        """What is kept. During the search, what `select()` would keep."""
        reshard(self)
        return selection.current(self._table, self._field_rows)

    def select(self, protect: Mapping[str, Ids] = {}, *, keep: float | None = None) -> Selection:
        """Ends the search: each gate becomes 0 or 1, and is frozen. It may be called again.

        Args:
            protect: ids, by field name, that every scenario keeps whatever the search found, such
                as out-of-vocabulary rows. A numeric field's id is 0.
            keep: a float share of the ids, or an int number of them, protected ones included.
                Those stay whose measured effect on the loss is largest, and ids that never appeared
                go first. Without `keep`, each logit's sign decides, so the penalties set the share.
        """
        self._require("select", "search", "selected")
        self._snapshot.rewound = False
        return selection.select(self._table, self._field_rows, protect, keep)

    def rewind(self) -> None:
        """Puts the snapshot's table and towers back, in place. Retrain with a new optimizer."""
        self._require("rewind", "selected", "retrain")
        self._snapshot.restore(self._weights())
        self.zero_grad()

    def compact(
        self, scenario: int | None = None, *, dtype: torch.dtype | None = None
    ) -> CompactMultiFS:
        """A copy for inference, with the rows that some scenario keeps, or one scenario's alone.

        With `dtype`, the rows are stored as `torch.float16`, or as `torch.int8` with a scale for
        each. The copy still computes in the model's dtype.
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
