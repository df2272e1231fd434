"""Gates that end in a selection, for a table of our own or of someone else's."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...distributed import private, tensors
from ...io import older
from ...io.held import Held
from ...nn import _edits
from ...nn.masked_embedding import Gated, MaskedEmbedding
from ...runtime import checks, tracing
from . import selection
from .selection import Selection

Ids = int | Sequence[int] | Tensor


def _protected_rows(protect: Mapping[str, Ids], fields: dict[str, slice], rows: Tensor) -> Tensor:
    if not isinstance(protect, Mapping):
        raise TypeError(f"protect must map field names to ids; got {protect!r}. A budget is keep=")
    named = [rows[:0]]
    for name, values in protect.items():
        checks.option("a protected field", name, list(fields))
        own, ids = fields[name], torch.as_tensor(values, device="cpu")
        if ids.numel():
            checks.tensor(f"protect[{name!r}]", ids, checks.INTEGERS)
            checks.in_range(f"protect[{name!r}]", ids, own.stop - own.start)
            named.append(own.start + ids.flatten().to(rows))
    return torch.isin(rows, torch.cat(named))


def _sign_problem(logits: Tensor, init_logit: float, total: selection.Total) -> str | None:
    """`logits` are those of the seen ids."""
    kept, ids = (
        (logits[:, :1] > 0) | (logits[:, 1:] > 0),
        total(logits.new_tensor(len(logits)).double()),
    )
    share = float(total(kept.any(1).sum()) / ids)
    advice = "Pass keep, as in select(keep=0.3), to choose the share."
    if share > 0.95:
        problem = f"keeps nearly everything ({share:.1%} of ids)"
        far = total(((logits - init_logit).abs() >= 2 * init_logit).sum())
        if not far and total((logits <= 0).sum()) < 0.05 * ids * logits.shape[1]:
            return (
                f"{problem}, because hardly any gate has had the steps to reach 0. Their logits "
                f"start at {init_logit:g}. Under Adam a logit moves about gate_lr a step, however "
                "large the penalty, so selecting by sign takes well over init_logit / gate_lr "
                f"steps. {advice}"
            )
        return f"{problem}: for so long a search, shared_l1 and own_l1 are too low. {advice}"
    if share < 0.01:
        problem = f"keeps nearly nothing ({share:.1%} of ids)"
    elif 0 in (counts := total(kept.sum(0)).tolist()):
        problem = f"keeps nothing for scenario {counts.index(0)}"
    else:
        return None
    return f"{problem}: shared_l1 and own_l1 are too high. {advice}"


@tracing.leaf
def _note(seen: Tensor, rows: Tensor, present: Tensor | None) -> Tensor:
    if tracing.mode() in ("eager", "compile") and torch.is_grad_enabled():
        index, came = rows.flatten().long(), None if present is None else present.flatten()
        if tensors.is_sharded(seen):
            index, came = (
                tensors.at_owners(seen, (index if came is None else index[came]).unique())[0],
                None,
            )
            seen = seen.to_local()  # type: ignore[attr-defined]
        seen.scatter_reduce_(0, index, seen[index] + (1 if came is None else came), "amax")
    return rows


def _steps(seen: Tensor) -> Tensor:
    """If nothing was noted, the gates were trained or set by other means, and every id counts."""
    return seen + ~seen.any()


@tracing.leaf
def _only_seen(gates: Tensor, seen: Tensor) -> Tensor:
    """The gates, of which those of unseen ids get no gradient."""
    if tensors.is_sharded(gates):
        return torch.where(seen.unsqueeze(1) > 0, gates, gates.detach())
    if tracing.mode() != "eager":
        return torch.where(_steps(seen).unsqueeze(1) > 0, gates, gates.detach())
    if (gates := gates.view_as(gates)).requires_grad:  # by then DDP's ranks have shared `seen`
        gates.register_hook(lambda grad: grad * (_steps(seen).unsqueeze(1) > 0))
    return gates


class Selectable(Gated):
    """`selected [V, 1+K]` is what hard gates read, so the logits stay as the search left them.
    `seen [V]` counts the steps in which any rank trained on each id."""

    lazy_penalties = False
    _apart = False  # whether DDP's ranks could not share what they saw
    _mesh: Any = None  # FSDP2's, as forward sees whole tensors

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.selected = Held(torch.zeros_like(self.gates, dtype=torch.float16))  # as ops take it
        self.seen = Held(torch.zeros_like(self.gates[:, 0], dtype=torch.int32))

    def __setattr__(self, name: str, value: Any) -> None:
        if (mesh := tensors.mesh_of(value)) is not None and name == "threshold":
            self._mesh = mesh
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.selected.value.zero_()
        self.seen.value.zero_()

    @property
    def _spread(self) -> bool:
        """Whether each rank has a part of the ids, and notes those alone."""
        return tensors.is_sharded(self.seen.value)

    def _logits(self) -> Tensor:
        return self.selected.beside(self.temperature) if self._hard else self.gates

    def _penalised(self) -> Tensor:
        """Under Adam, an id that is yet to come would sink at full speed, and never recover."""
        if not self.lazy_penalties:
            return self.gates
        return _only_seen(self.gates, self.seen.beside(self.temperature))

    def _noted(self, rows: Tensor, present: Tensor | None = None) -> Tensor:
        if self._hard or not self.training:
            return rows
        rows = _note(self.seen.beside(self.temperature), rows, present)
        if self._mesh is not None and torch.is_grad_enabled():
            self._gather_seen(self._mesh)
        return rows

    def _after_ddp(self, ddp: DistributedDataParallel) -> None:
        """The ranks share what they saw at each step, as a checkpoint may come from one alone."""
        if self.training and not (self._hard or self._spread) and torch.is_grad_enabled():
            if private.is_joining(ddp):
                self._apart = True
            elif ddp.require_backward_grad_sync:
                dist.all_reduce(self.seen.value, dist.ReduceOp.MAX, ddp.process_group)

    def _gather_seen(self, mesh: Any = None) -> None:
        """Under FSDP2, every rank takes part in a step and in a checkpoint."""
        if mesh is None:
            mesh = tensors.mesh_of(next(iter(_edits.behind(self, "threshold").values())))
        for group in [] if mesh is None else mesh.get_all_groups():
            dist.all_reduce(self.seen.beside(self.temperature), dist.ReduceOp.MAX, group)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._gather_seen()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        older.add_selection(state, prefix, self)
        super()._load_from_state_dict(state, prefix, *others)

    def _total(self, t: Tensor) -> Tensor:
        return tensors.summed(t) if self._spread else t

    def _searched(self) -> tuple[Tensor, Tensor]:
        """The logits and the steps: of all ids, or if they are spread, of this rank's."""
        gates: Any = _edits.current(self, "gates").detach()
        logits = gates.to_local() if self._spread else tensors.whole(gates)
        seen: Any = self.seen.beside(logits)
        seen = seen.to_local() if self._spread else seen
        return logits, seen + (self._total(seen.count_nonzero()) == 0)

    def _joined(self, on: Tensor) -> Tensor:
        if not self._spread:
            return on
        seen: Any = self.seen.value
        return tensors.whole(tensors.of_shard(on, len(seen), seen.device_mesh))

    def _open(self) -> Tensor:
        """An id that never came has the gates that it started with, and a random row."""
        logits, steps = self._searched()
        return (logits > 0) & (steps > 0).unsqueeze(1)

    def _keep(self, on: Tensor) -> None:
        selected: Any = self.selected.beside(on)
        (selected.to_local() if self._spread else selected).copy_(on)

    def _choose_by_sign(self) -> None:
        self._keep(self._open())

    def _selection(self, fields: dict[str, slice]) -> Selection:
        on = tensors.whole(self._logits() > 0) if self._hard else self._joined(self._open())
        return Selection(on[:, 0], on[:, 1:], fields)

    def _select(
        self, fields: dict[str, slice], protect: Mapping[str, Ids], keep: float | None
    ) -> Selection:
        self._gather_seen()
        if self._apart and dist.is_initialized():
            dist.all_reduce(self.seen.value, dist.ReduceOp.MAX)
            self._apart = False
        (logits, steps), size, problem = self._searched(), len(self.seen.value), None
        if self._total(logits.isnan().sum()):
            raise RuntimeError("the gates hold NaN: the search has diverged")
        first = tensors.first_row(size) if self._spread else 0
        rows = torch.arange(first, first + len(logits), device=logits.device)
        protected = _protected_rows(protect, fields, rows)
        if keep is None:
            on, problem = (
                self._open(),
                _sign_problem(logits[steps > 0], self.init_logit, self._total),
            )
        else:
            count = selection.count_of(keep, size)
            on = selection.gates_on(
                logits, self.temperature, count, protected, steps, rows, self._total
            )
        on[:, 0] |= protected
        whole = self._joined(on)
        found = Selection(whole[:, 0], whole[:, 1:], fields)
        if keep is not None and 0 in (counts := found.per_scenario()):
            problem = f"keeps nothing for scenario {counts.index(0)}: raise keep, or protect ids"
        if keep is not None and count < size and not self._total((logits != self.init_logit).sum()):
            problem = "keeps the first rows, as no search has ranked the ids: train before select()"
        if problem:
            warnings.warn(f"gatekern: the selection {problem}", stacklevel=3)
        self._keep(on)
        self._harden(True)
        return found


class SelectableEmbedding(MaskedEmbedding, Selectable):
    pass
