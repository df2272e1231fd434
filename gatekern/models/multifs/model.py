"""The model, its loss and its life cycle."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...dispatch import checks
from ...nn._common import Device, Factory, check_not_negative, check_positive
from ...nn._dense import ACTIVATIONS
from ...nn.masked_embedding import MaskedEmbedding
from .. import sharding
from ..copying import independent
from ..field_model import FieldModel
from ..fields import Field
from ..layout import FieldLayout, Inputs
from ..warm_start import Axes, WarmStart
from . import loss, packing, selecting
from .compact import CompactMultiFS
from .copying import compact_table, refreshed
from .loss import MultiFSLoss as MultiFSLoss
from .selection import Selection
from .snapshot import Snapshot
from .towers import Blueprint, TowerFactory, field_axes, route_batch, run_towers

_PHASES = ("search", "selected", "retrain")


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
            unscaled sigmoids over the whole table, so their useful range depends on the data.
        own_l1: the same for the scenarios' gates.
        orthogonality: the weight of the products of different scenarios' gates.
        criterion: gives the mean loss of logits and labels, or each sample's. The default is
            binary cross-entropy.
        init_logit: as in `MaskedEmbedding`, and so are `init_threshold` and `sparse`.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical(name, 100) for name in "abc"], 8, 2, hidden_dims=[16])
        >>> model(torch.randint(100, (32, 3)), torch.randint(2, (32,))).shape
        torch.Size([32])
    """

    _TABLES = "embedding."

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
        shared_l1: float = 2e-8,
        own_l1: float = 1e-9,
        orthogonality: float = 1e-8,
        criterion: Callable[[Tensor, Tensor], Tensor] = F.binary_cross_entropy_with_logits,
        init_logit: float = 0.5,
        init_threshold: float = 0.95,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_not_negative(
            shared_loss=shared_loss, shared_l1=shared_l1, own_l1=own_l1, orthogonality=orthogonality
        )
        self.shared_loss, self.shared_l1, self.own_l1 = shared_loss, shared_l1, own_l1
        self.orthogonality, self.criterion = orthogonality, criterion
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
            self.layout.starts[-1],
            embedding_dim,
            num_scenarios,
            init_std=0.01,
            init_logit=init_logit,
            init_threshold=init_threshold,
            sparse=sparse,
            **factory,
        )
        # There from the start, for loaders that fill the model's own state_dict.
        self.embedding._flipped = torch.zeros_like(
            self.embedding.gates, dtype=torch.bool, device="cpu"
        )
        checks.option("activation", activation, ACTIVATIONS)
        settings = float(dropout), str.__str__(activation), bool(batch_norm)
        if not isinstance(tower, str) and (batch_norm or activation != "relu"):
            raise ValueError(
                "activation and batch_norm are for built-in towers; yours is a function"
            )
        blueprint = Blueprint(tower, [int(n) for n in hidden_dims], *settings)
        towers = blueprint.build(num_scenarios, len(fields), embedding_dim, factory)
        self.towers = towers.to(**factory)
        # A function is not kept: it may not pickle. A NumPy string would not load.
        self._blueprint = None
        if isinstance(tower, str):
            self._blueprint = blueprint._replace(tower=str.__str__(tower))
        self._snapshot, self._phase = Snapshot(), "search"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold the towers' function."""
        super().__setstate__(state)
        if self._blueprint and not isinstance(self._blueprint.tower, str):
            self._blueprint = None

    def forward(
        self,
        inputs: Inputs,
        scenario: Tensor,
        labels: Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Any:
        route = route_batch(self.layout, inputs, scenario, len(self.towers))
        with_loss = loss.wanted(route.scenario, labels, sample_weight)
        penalties = self.phase == "search" and with_loss
        embedded = self.embedding(
            route.rows, route.scenario, return_shared=with_loss, return_penalties=penalties
        )
        outputs = run_towers(self.towers, loss.tower_inputs(route, embedded, with_loss))
        criterion = loss.traceable(self.criterion, route)
        weights = self.shared_loss, self.shared_l1, self.own_l1, self.orthogonality
        return loss.result(route, outputs, embedded, labels, sample_weight, criterion, weights)

    @property
    def _table(self) -> MaskedEmbedding:
        """`embedding`, inside any wrapper, which would swallow what is set on it."""
        return next(m for m in self.embedding.modules() if isinstance(m, MaskedEmbedding))

    def _holders(self) -> Iterator[tuple[FieldLayout, nn.Module]]:
        yield self.layout, self._table

    def _axes(self) -> Mapping[str, Axes]:
        built_in = self._blueprint is not None
        return {"": field_axes(self.towers) if built_in else {"towers.": None}}

    def _warmed(self) -> dict[str, Tensor]:
        """The temperature, the phase and the snapshot belong to this model's own search."""
        if self.phase != "search":
            raise RuntimeError("warm_start() cannot run after select(): the selection is fixed")
        own = "_snapshot.", "embedding.temperature", "embedding._flipped"
        return {key: t for key, t in self.state_dict().items() if not key.startswith(own)}

    def warm_start(self, state_dict: Mapping[str, Any]) -> WarmStart:
        """As in the other models. The gates come as the checkpoint's search left them."""
        return super().warm_start(selecting.as_searched(state_dict, self._TABLES))

    @property
    def phase(self) -> str:
        """One of "search", "selected" (after `select`) and "retrain" (after `rewind`)."""
        return self._phase

    def _enter(self, phase: str) -> None:
        self._phase, self._table.hard = phase, phase != "search"

    def _require(self, call: str, *phases: str) -> None:
        if self.phase not in phases:
            advice = "call select() first" if self.phase == "search" else "the selection is fixed"
            raise RuntimeError(f"{call}() cannot run in phase {self.phase!r}: {advice}")
        sharding.reshard(self)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(_PHASES.index(self.phase), device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._enter(_PHASES[int(state)])

    def parameter_groups(
        self, lr: float, *, gate_lr: float | None = None, threshold_lr: float | None = None
    ) -> list[dict[str, Any]]:
        """Optimizer groups, with the "name"s table, towers, gates and threshold.

        `gate_lr` defaults to `lr`, and `threshold_lr` to a hundredth of `gate_lr`, because one
        threshold decides for every id. Neither has weight decay.
        """
        sharding.reshard(self)
        gate_lr = lr if gate_lr is None else gate_lr
        threshold_lr = gate_lr / 100 if threshold_lr is None else threshold_lr
        check_not_negative(lr=lr, gate_lr=gate_lr, threshold_lr=threshold_lr)
        table, undecayed = self._table, {"weight_decay": 0.0}
        gates, threshold = (
            [t for t in table._tensors(role).values() if isinstance(t, nn.Parameter)]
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
        sharding.reshard(self)
        gating = set(
            self._table._tensors("gates", "threshold", "temperature", "_hardness").values()
        )
        parts = nn.ModuleDict({"embedding": self.embedding, "towers": self.towers})
        tensors = chain(parts.named_parameters(), parts.named_buffers())
        return {name: t for name, t in tensors if t not in gating}

    def _logits(self) -> Tensor:
        sharding.reshard(self)
        stored = isinstance(self._table.gates, nn.Parameter)
        return sharding.whole((self._table if stored else refreshed(self._table)).gates).detach()

    def snapshot(self) -> None:
        """Keeps a copy of the table and the towers, for `rewind`."""
        self._snapshot.take(self._weights())

    @property
    def _field_rows(self) -> dict[str, slice]:
        return {p.name: slice(p.start, p.start + p.rows) for p in self.layout.places}

    def selection(self) -> Selection:
        """What is kept. During the search, what `select()` would keep."""
        return selecting.by_sign(self._logits(), self._field_rows)

    def select(
        self, protect: Mapping[str, selecting.Ids] = {}, *, keep: float | None = None
    ) -> Selection:
        """Ends the search: each gate becomes 0 or 1, and is frozen. It may be called again.

        Args:
            protect: ids, by field name, that every scenario keeps whatever the search found, such
                as out-of-vocabulary rows. A numeric field's id is 0.
            keep: a float share of the ids, or an int number of them, protected ones included.
                Those whose largest logit is highest stay, and those that the search never saw go
                first. The open ids of very small fields stay too. Without `keep`, each logit's
                sign decides, and the penalties set the share.
        """
        self._require("select", "search", "selected")
        selecting.select(self._table, self._logits(), self._field_rows, protect, keep)
        self._enter("selected")
        return self.selection()

    def rewind(self) -> None:
        """Puts the snapshot's table and towers back, in place. Retrain with a new optimizer."""
        self._require("rewind", "selected", "retrain")
        self._snapshot.restore(self._weights())
        self.zero_grad()
        self._enter("retrain")

    def compact(
        self, scenario: int | None = None, *, dtype: torch.dtype | None = None
    ) -> CompactMultiFS:
        """A copy for inference, with the rows that some scenario keeps, or one scenario's alone.

        With `dtype`, the rows are stored as `torch.float16`, or as `torch.int8` with a scale for
        each. The copy still computes in the model's dtype.
        """
        self._require("compact", "selected", "retrain")
        kept, towers = self.selection().kept, self.towers
        if scenario is not None:
            scenario = operator.index(scenario)
            checks.in_range("scenario", torch.tensor(scenario, device="cpu"), len(towers))
            kept, towers = kept[:, scenario, None], nn.ModuleList([towers[scenario]])
        scenarios = range(len(towers)) if scenario is None else [scenario]
        table = compact_table(self.embedding, kept, scenarios, len(self.layout.fields))
        table = packing.pack(table, dtype)
        return CompactMultiFS._from_towers(
            self.layout.fields, table, independent(towers), scenario, self._blueprint
        )
