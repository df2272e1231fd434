"""Compares an op, or a table optimizer, with its formula in float64, at the promised tolerance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..optim import RowwiseAdagrad, TableAdam
from ..runtime.selection import use_backend

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
SUMMED_FLOAT32_TOLERANCE = 1e-4
KINK_MARGIN = 1e-4

Outcome = dict[str, Tensor | None]  # "result 0", ..., and the gradient of each input by its name


# The type of an op's first floating input, and that of its others.
Types = tuple[torch.dtype, torch.dtype]
FLOAT32: Types = (torch.float32, torch.float32)


@dataclass(frozen=True)
class Case:
    """An op's public function, and the arguments to call it with."""

    op: Callable[..., Any]
    tensors: dict[str, Tensor]
    options: dict[str, Any]
    summed: tuple[str, ...]  # the inputs whose gradients are sums over the batch
    result_type: torch.dtype | None = None  # if not that of the first floating input

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, tensors={name: change(t) for name, t in self.tensors.items()})

    def to(self, device: str) -> Self:
        return self.map(lambda t: t.to(device))

    def double(self) -> Self:
        return self.map(lambda t: t.double() if t.is_floating_point() else t)

    def learning(self) -> Self:
        """The same inputs as new leaves, of which the floating ones require gradients."""
        return self.map(lambda t: t.detach().requires_grad_(t.is_floating_point()))

    def __call__(self) -> tuple[Tensor, ...]:
        results = self.op(**self.tensors, **self.options)
        return results if isinstance(results, tuple) else (results,)


def near_kink(case: Case) -> Tensor:
    """Which samples give a ReLU of the op's formula an input that is near 0, but not exactly 0.

    Rounding may put such an input on either side, and either gradient is right. A comparison must
    leave those samples out.
    """
    near = torch.zeros(len(next(iter(case.tensors.values()))), dtype=torch.bool)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.relu:
                near.logical_or_(((args[0] != 0) & (args[0].abs() < KINK_MARGIN)).flatten(1).any(1))
            return func(*args, **kwargs or {})

    with use_backend("reference"), Watch():
        case.double()()
    return near


@dataclass(frozen=True)
class Error:
    name: str
    relative: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.relative <= self.allowed  # False for NaN


def random_gradients(results: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(r.shape, generator=generator).to(r) for r in results if r.requires_grad]


def evaluate(
    case: Case, incoming: Callable[[Sequence[Tensor]], list[Tensor]] = random_gradients
) -> tuple[Outcome, list[Tensor]]:
    """Runs forward and backward. Also returns the incoming gradients that it used."""
    results = case()
    grads = incoming(results)
    leaves = {name: t for name, t in case.tensors.items() if t.requires_grad}
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if grads:
        learning = [r for r in results if r.requires_grad]
        found = torch.autograd.grad(learning, list(leaves.values()), grads, allow_unused=True)
    outcome: Outcome = {f"result {i}": r.detach() for i, r in enumerate(results)}
    return outcome | dict(zip(leaves, found, strict=True)), grads


def _threshold_slack(exact: Case, grad: Tensor) -> float:
    """The threshold's gradient cancels, so it may also err by 1e-7 * sum(|dm| * (s + o))."""
    # A threshold that no gate passes makes the mask o. The second result's mask is s.
    tensors = exact.tensors | {"threshold": torch.tensor([math.inf])}
    with torch.no_grad():
        parts = replace(exact, tensors=tensors, options=exact.options | {"return_shared": True})()
    return 1e-7 * sum(float((part * grad).sum(-1).abs().sum()) for part in parts)


class Truth:
    """A case's outcome in float64, for these incoming gradients."""

    def __init__(self, case: Case, grads: list[Tensor]) -> None:
        self.case, exact = case, case.map(lambda t: t.detach().cpu()).double()
        for name, t in case.tensors.items():
            exact.tensors[name].requires_grad_(t.requires_grad)
        grads = [g.cpu().double() for g in grads]
        with use_backend("reference"):
            self.expected, _ = evaluate(exact, lambda _: grads)
            has_threshold = self.expected.get("threshold") is not None
            self.slack = _threshold_slack(exact, grads[0]) if has_threshold else 0.0

    def _error(self, name: str, got: Tensor | None) -> Error:
        case, want = self.case, self.expected[name]
        first = next(t for t in case.tensors.values() if t.is_floating_point())
        dtype = case.result_type or first.dtype
        if name in case.tensors:
            dtype = case.tensors[name].dtype
        summed = dtype == torch.float32 and name in case.summed
        allowed = SUMMED_FLOAT32_TOLERANCE if summed else TOLERANCE[dtype]
        if got is None or want is None:
            return Error(name, 0.0 if got is want else math.inf, allowed)
        if (got.dtype, got.shape, got.layout) != (dtype, want.shape, want.layout):
            return Error(name, math.inf, allowed)
        want = want.to_dense()
        error = float(got.cpu().double().to_dense().sub_(want).norm())
        # A value may underflow its type.
        excused = float(want[want.abs() < torch.finfo(dtype).tiny].norm())
        excused += self.slack if name == "threshold" else 0.0
        relative = 0.0 if error <= excused else (error - excused) / (float(want.norm()) or 1e-300)
        return Error(name, relative, allowed)

    def errors(self, outcome: Outcome) -> list[Error]:
        """A wrong type or shape counts as an infinite error."""
        return [self._error(name, outcome[name]) for name in self.expected]


def measure(case: Case) -> list[Error]:
    outcome, grads = evaluate(case)
    return Truth(case, grads).errors(outcome)


LR, EPS, DECAY, BETA, MAX_NORM = 0.5, 0.01, 0.1, 0.999, 3.0


def sparse(index: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """The table's gradient as a lookup leaves it: unsorted, and with duplicates."""
    index, values = index[None].to(table.device), values.to(table)
    return torch.sparse_coo_tensor(index, values, table.shape, check_invariants=False)


def measure_optimizer(
    rule: type[TableAdam | RowwiseAdagrad], dtype: torch.dtype, device: str, count: int, width: int
) -> list[Error]:
    """The errors of the table and the state in three steps of `count` ids, half of them equal."""
    generator, rows = torch.Generator().manual_seed(0), count
    table = nn.Parameter(torch.randn(rows, width, generator=generator).to(device, dtype))
    optimizer = rule([table], LR, eps=EPS, weight_decay=DECAY, max_grad_norm=MAX_NORM)
    v, errors = torch.zeros(rows, 1, dtype=torch.float64), []
    for t, size in enumerate((1.0, 1e-3, 0.5), 1):  # the second step is not clipped
        index = torch.randint(-rows, rows, (count,), generator=generator).clamp(min=0).add(3) % rows
        values = (size * torch.randn(count, width, generator=generator)).to(dtype)
        w = table.detach().cpu().double()
        g = torch.zeros_like(w).index_add(0, index, values.double())
        g *= min(1.0, MAX_NORM / (float(g.norm()) + 1e-6))
        if rule is TableAdam:
            v = BETA * v + (1 - BETA) * g.square()
            root = (v / (1 - BETA**t)).sqrt()
        else:
            v = v + g.square().mean(1, keepdim=True)
            root = v.sqrt()
        w[index] *= 1 - LR * DECAY
        w -= LR * g / (root + EPS)

        table.grad = sparse(index, values, table)
        optimizer.step()
        state = optimizer.state[table]["exp_avg_sq" if rule is TableAdam else "row_sum"]
        compared = ("table", table.detach(), w), ("state", state.view(rows, -1)[index], v[index])
        for name, got, expected in compared:
            relative = float((got.cpu() - expected).norm() / expected.norm())
            errors.append(Error(f"the {name} at step {t}", relative, TOLERANCE[got.dtype]))
    return errors
