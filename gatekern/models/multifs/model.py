"""The model, its loss and its life cycle."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...dispatch import checks
from ...nn._common import Device, Factory, check_not_negative, check_positive
from ...nn.masked_embedding import MaskedEmbedding
from ..fields import Field
from ..layout import FieldLayout, Inputs
from . import sharding
from .compact import CompactMultiFS, compact_table
from .selection import Selection, warn_if_degenerate
from .snapshot import Snapshot
from .towers import Blueprint, Route, TowerFactory, run_tower

_PHASES = ("search", "selected", "retrain")


class MultiFSLoss(NamedTuple):
    """The four terms with their weights applied, their sum `total`, and the batch's `logits`.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical("user", 100)], 8, num_scenarios=2, hidden_dims=[16])
        >>> loss = model(torch.randint(100, (32, 1)), torch.randint(2, (32,)), torch.ones(32))
        >>> bool(loss.total == loss.own + loss.shared + loss.l1 + loss.orthogonality)
        True
    """

    total: Tensor
    own: Tensor
    shared: Tensor
    l1: Tensor
    orthogonality: Tensor
    logits: Tensor


class MultiFS(nn.Module):
    """Learns which feature values each scenario needs. Each scenario has its own tower.

    `model(inputs, scenario)` gives logits, `[B]`, and `model(inputs, scenario, labels)` a
    `MultiFSLoss`. Train while calling `anneal`, and take a `snapshot` early. Then `select`,
    `rewind`, train again with a new optimizer, and `compact`. The `state_dict` holds the
    temperature, the phase and the snapshot.

    Args:
        fields: as in `FieldEmbedding`. Each value has its own gates, as has a numeric field.
        embedding_dim: D.
        num_scenarios: K.
        tower: "dnn", "deepfm", "dcn", or a function of F and D that returns a new module from
            `[B, F, D]` to `[B]` or `[B, 1]`. It must accept B = 0.
        hidden_dims: a built-in tower's MLP.
        dropout: after each of its hidden layers.
        shared_loss: the weight of every tower's mean loss on the shared-masked batch.
        shared_l1: the weight of the shared gates' L1 norm. This and the next two multiply sums of
            unscaled sigmoids over the whole table, so their useful range depends on the data.
        own_l1: the same for the scenarios' gates.
        orthogonality: the weight of the products of different scenarios' gates.
        criterion: gives the mean loss of logits and labels. The default is binary cross-entropy.
        init_logit: as in `MaskedEmbedding`, and so are `init_threshold` and `sparse`.

    Example:
        >>> from gatekern.models import Categorical, MultiFS
        >>> model = MultiFS([Categorical(name, 100) for name in "abc"], 8, 2, hidden_dims=[16])
        >>> model(torch.randint(100, (32, 3)), torch.randint(2, (32,))).shape
        torch.Size([32])
    """

    def __init__(
        self,
        fields: Sequence[Field],
        embedding_dim: int,
        num_scenarios: int,
        tower: str | TowerFactory = "dnn",
        hidden_dims: Sequence[int] = (1024, 512, 256),
        *,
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
        self.layout = FieldLayout(fields, embedding_dim, device)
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
        self._blueprint = Blueprint(tower, [int(n) for n in hidden_dims], float(dropout))
        self.towers = self._blueprint.build(num_scenarios, len(fields), embedding_dim, factory)
        self._snapshot, self._phase = Snapshot(), "search"

    def forward(self, inputs: Inputs, scenario: Tensor, labels: Tensor | None = None) -> Any:
        lookup = self.layout.locate(inputs)
        route = Route(scenario, lookup.rows, len(self.towers))
        lookup = lookup.reordered(route.order)
        if labels is None:
            x = self.layout.pool(lookup, self.embedding(lookup.rows, route.scenario))
            return route.through(self.towers, x)

        checks.tensor("labels", labels, (*checks.FLOATS, *checks.INTEGERS, torch.bool), scenario)
        checks.shape("labels", labels, "[B]", scenario.shape[0])
        own_rows, shared_rows, *penalties = self.embedding(
            lookup.rows, route.scenario, return_shared=True, return_penalties=self.phase == "search"
        )
        own_x, shared_x = self.layout.pool(lookup, own_rows), self.layout.pool(lookup, shared_rows)
        # One call per tower, so that BatchNorm never meets a scenario's single sample alone.
        own_parts, shared_parts = [], []
        for tower, x in zip(self.towers, own_x.split(route.counts), strict=True):
            both = run_tower(tower, torch.cat([shared_x, x]))
            for_all, for_own = both.split([shared_x.shape[0], x.shape[0]])
            own_parts.append(for_own)
            shared_parts.append(for_all)

        logits = route.restore(own_parts)
        own = self._loss(logits, labels)
        each = [self._loss(part, labels[route.order]) for part in shared_parts]
        shared = self.shared_loss * torch.stack(each).mean()
        l1 = orthogonality = own.new_zeros(())
        if penalties:
            norms, products = penalties
            l1 = self.shared_l1 * norms[0] + self.own_l1 * norms[1:].sum()
            orthogonality = self.orthogonality * products
        total = own + shared + l1 + orthogonality
        return MultiFSLoss(total, own, shared, l1, orthogonality, logits)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        return self.criterion(logits.to(dtype), labels.to(dtype))

    @property
    def phase(self) -> str:
        """One of "search", "selected" (after `select`) and "retrain" (after `rewind`)."""
        return self._phase

    def _enter(self, phase: str) -> None:
        self._phase, self.embedding.hard = phase, phase != "search"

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
        table, undecayed = self.embedding, {"weight_decay": 0.0}
        others = [p for name, p in self.named_parameters() if not name.startswith("embedding.")]
        return [
            {"name": "table", "params": [table.weight], "lr": lr},
            {"name": "towers", "params": others, "lr": lr},
            {"name": "gates", "params": [table.gates], "lr": gate_lr, **undecayed},
            {"name": "threshold", "params": [table.threshold], "lr": threshold_lr, **undecayed},
        ]

    def anneal(self, progress: float, final_temperature: float = 100.0) -> None:
        """Sets the temperature to `final_temperature ** progress`, as progress goes from 0 to 1."""
        if not 0 <= progress <= 1:
            raise ValueError(f"progress must be from 0 to 1; got {progress}")
        check_positive(final_temperature=final_temperature)
        self.embedding.set_temperature(final_temperature**progress)

    def _weights(self) -> dict[str, Tensor]:
        sharding.reshard(self)
        towers = chain(self.towers.named_parameters("towers"), self.towers.named_buffers("towers"))
        return {"embedding.weight": self.embedding.weight, **dict(towers)}

    def snapshot(self) -> None:
        """Keeps a copy of the table and the towers, for `rewind`."""
        self._snapshot.take(self._weights())

    def selection(self) -> Selection:
        """What is kept. During the search, what `select` would keep."""
        sharding.reshard(self)
        on = sharding.whole(self.embedding.gates) > 0
        names, spans = (f.name for f in self.layout.fields), pairwise(self.layout.starts)
        rows = {name: slice(*span) for name, span in zip(names, spans, strict=True)}
        return Selection(on[:, 0], on[:, 1:], rows)

    def select(self, protect: Mapping[str, int | Sequence[int] | Tensor] = {}) -> Selection:
        """Ends the search: each gate becomes 0 or 1 by the sign of its logit, and is frozen.

        Args:
            protect: ids, by field name, that every scenario keeps whatever the search found, such
                as out-of-vocabulary rows. A numeric field's id is 0.
        """
        self._require("select", "search", "selected")
        found, gates = self.selection(), sharding.whole(self.embedding.gates).detach().clone()
        if gates.isnan().any():
            raise RuntimeError("the gates hold NaN: the search has diverged")
        for name, values in protect.items():
            checks.option("a protected field", name, list(found.fields))
            shared, ids = gates[found.fields[name], 0], torch.as_tensor(values, device="cpu")
            if ids.numel():
                checks.tensor(f"protect[{name!r}]", ids, checks.INTEGERS)
                checks.in_range(f"protect[{name!r}]", ids, len(shared))
                shared[ids] = 1
        warn_if_degenerate(found)
        sharding.assign(self.embedding.gates, gates)
        self._enter("selected")
        return self.selection()

    def rewind(self) -> None:
        """Puts the snapshot's table and towers back, in place. Retrain with a new optimizer."""
        self._require("rewind", "selected", "retrain")
        self._snapshot.restore(self._weights())
        self.zero_grad()
        self._enter("retrain")

    def compact(self, scenario: int | None = None) -> CompactMultiFS:
        """A copy for inference, with the rows that some scenario keeps, or one scenario's alone."""
        self._require("compact", "selected", "retrain")
        kept, towers = self.selection().kept, self.towers
        if scenario is not None:
            scenario = operator.index(scenario)
            checks.in_range("scenario", torch.tensor(scenario, device="cpu"), len(towers))
            kept, towers = kept[:, scenario, None], nn.ModuleList([towers[scenario]])
        state = compact_table(sharding.whole(self.embedding.weight).detach(), kept)
        if scenario is not None:
            del state["kept"]
        rest = nn.ModuleDict({"layout": self.layout, "towers": towers})
        state |= {name: copy.deepcopy(sharding.whole(t)) for name, t in rest.state_dict().items()}
        return CompactMultiFS(self.layout.fields, self._blueprint, scenario, state)
