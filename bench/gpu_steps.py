"""Whole steps on a GPU, briefly: with and without a CUDA graph, in float32 and under autocast.

Each contestant trains one model on one batch, with no backend forced.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import baselines
import plain_models
import pytest
import torch
import torch.nn.functional as F
from bench_ops import step
from measuring import Step, race
from op_cases import zipf_ids
from optimizing import Loss, check_gradients, fused_adam, training_step
from torch import Tensor, nn
from workloads import dots, pairs_into_dense, senet_plus

from gatekern._diagnostics.accuracy import Case
from gatekern.models import Categorical, FiBiNET, FiBiNETPlus, MultiFS
from gatekern.nn import POSOMLP, POSOMMoE
from gatekern.ops.bilinear_linear import fused_pairs, gpu
from gatekern.ops.bilinear_linear.fused_pairs import LARGE, MEDIUM, SMALL
from gatekern.optim import TableAdam

pytestmark = pytest.mark.filterwarnings("error:gatekern")  # a fall to another backend
FIELDS, WIDTH, VALUES, HIDDEN, TOWER = 39, 16, 1000, (400, 400, 400), (1024, 512, 256)
CATEGORICAL = [Categorical(f"f{i}", VALUES) for i in range(FIELDS)]


class Batch(NamedTuple):
    ids: Tensor
    rows: Tensor  # in the one table
    scenario: Tensor  # sorted, which lets the rivals take its counts as fixed
    labels: Tensor

    def loss(self, logits: Callable[..., Tensor], *arguments: Any) -> Loss:
        return lambda: F.binary_cross_entropy_with_logits(logits(*arguments), self.labels)


def drawn(size: int, device: str) -> Batch:
    rows = zipf_ids(size, FIELDS, FIELDS * VALUES, torch.manual_seed(0))
    columns = rows % VALUES, rows, torch.arange(size) * 3 // size, torch.rand(size).round()
    return Batch(*(column.to(device) for column in columns))


Contest = tuple[nn.Module, Loss, list[Loss]]  # the model, our loss, and its plain spellings


def fibinet(b: Batch) -> Contest:
    model = FiBiNET(CATEGORICAL, WIDTH, HIDDEN, share_bilinear=True, device=b.ids.device)
    ways = baselines.bilinear_by_pairs, baselines.bilinear_by_fields
    return (
        model,
        b.loss(model, b.ids),
        [b.loss(plain_models.fibinet, model, b.rows, w) for w in ways],
    )


def fibinet_plus(b: Batch) -> Contest:
    model = FiBiNETPlus(CATEGORICAL, WIDTH, HIDDEN, device=b.ids.device)
    ways = zip(senet_plus(1).formulas, dots(1).formulas, strict=True)
    plain = [b.loss(plain_models.fibinet_plus, model, b.rows, *way) for way in ways]
    return model, b.loss(model, b.ids), plain


def poso(b: Batch, body: nn.Module, ways: list[Callable[..., Tensor]]) -> Contest:
    table, codes, head = nn.Embedding(FIELDS * VALUES, WIDTH), nn.Embedding(3, 8), nn.Linear(256, 1)

    def logits(run: Callable[..., Tensor]) -> Tensor:
        return head(run(body, table(b.rows).flatten(1), codes(b.scenario))).flatten(1).sum(1)

    model = nn.ModuleList([table, codes, body, head]).to(b.ids.device)
    return model, b.loss(logits, nn.Module.__call__), [b.loss(logits, way) for way in ways]


def poso_mlp(b: Batch) -> Contest:
    way = partial(plain_models.poso_mlp, gated=baselines.gate_multiply)
    return poso(b, POSOMLP(FIELDS * WIDTH, TOWER, 8), [way])


def poso_mmoe(b: Batch) -> Contest:
    body = POSOMMoE(FIELDS * WIDTH, (256,), num_experts=8, num_tasks=3, code_dim=8)
    return poso(b, body, [partial(plain_models.poso_mmoe, experts=plain_models.experts_at_once)])


def multifs(b: Batch) -> Contest:
    model = MultiFS(CATEGORICAL, WIDTH, 3, hidden_dims=TOWER, device=b.ids.device)
    nn.init.normal_(model.embedding.gates, 0.5)
    ways = baselines.masked_embedding_by_rows, baselines.masked_embedding_by_elements
    given = b.rows, b.scenario, b.labels
    plain = [plain_models.multifs(model, *given, w, baselines.penalties_by_product) for w in ways]
    return model, lambda: model(b.ids, b.scenario, b.labels).total, plain


MODELS = {
    "FiBiNET": fibinet,
    "FiBiNET++": fibinet_plus,
    "POSO-MLP": poso_mlp,
    "POSO-MMoE": poso_mmoe,
    "MultiFS search": multifs,
}


def contest(benchmark: Any, name: str, steps: dict[str, Any], option: Any, graphed: bool) -> None:
    if benchmark.disabled:  # this fills the compilers' caches
        rivals = [way for ways in steps.values() if not callable(ways) for way in ways]
        return benchmark(lambda: [run() for run in (steps["gatekern"], *rivals)])
    config = SimpleNamespace(option=SimpleNamespace(**vars(option) | {"cuda_graphs": graphed}))
    race(benchmark, name + ", in a graph" * graphed, steps, config)


graphs = pytest.mark.parametrize("graphed", [False, True], ids=["launched", "graphed"])


@graphs
@pytest.mark.parametrize(("dtype", "name"), list(product(["float32", "bfloat16"], MODELS)))
def bench_step(benchmark: Any, name: str, dtype: str, graphed: bool, pytestconfig: Any) -> None:
    option, half = pytestconfig.option, dtype == "bfloat16"
    if benchmark.disabled and graphed:
        pytest.skip("a graph compiles nothing more")
    model, ours, plain = MODELS[name](drawn(option.batch or 4096, option.device))
    rivals, optimizer = {"eager": plain}, fused_adam(model)
    if option.compile != "never":
        torch.compiler.reset()
        rivals["compiled"] = [torch.compile(loss, fullgraph=True, dynamic=False) for loss in plain]
    cast = torch.autocast(option.device, torch.bfloat16, enabled=half, cache_enabled=False)
    if not (benchmark.disabled or graphed):
        losses = [cast(loss)().item() for ways in ([ours], *rivals.values()) for loss in ways]
        assert losses == pytest.approx(losses[:1] * len(losses), rel=2e-2 if half else 1e-4)
        if not half:  # there a rival rounds too often
            check_gradients(model, ours, [loss for ways in rivals.values() for loss in ways])
    steps = {"gatekern": training_step(cast(ours), optimizer)} | {
        who: [training_step(cast(loss), optimizer) for loss in ways] for who, ways in rivals.items()
    }
    if option.compile != "never":
        compiled = torch.compile(ours, fullgraph=True, dynamic=False)
        if not (benchmark.disabled or graphed):
            assert cast(compiled)().item() == pytest.approx(losses[0], rel=2e-2 if half else 1e-4)
        steps["gatekern, compiled"] = [training_step(cast(compiled), optimizer)]
    contest(benchmark, f"{name}, {dtype}", steps, option, graphed)


@graphs
def bench_table(benchmark: Any, graphed: bool, pytestconfig: pytest.Config) -> None:
    option = pytestconfig.option
    batch = option.batch or 4096
    rows = 2500 * batch
    ids = zipf_ids(batch, FIELDS, rows, torch.manual_seed(0)).to(option.device)
    ours, dense = (nn.Embedding(rows, WIDTH, sparse=s, device=option.device) for s in (True, False))
    steps = {
        "gatekern": training_step(lambda: ours(ids).square().mean(), TableAdam(ours.parameters())),
        "eager": [training_step(lambda: dense(ids).square().mean(), fused_adam(dense))],
    }
    contest(benchmark, f"TableAdam against dense Adam, V {rows:,}", steps, option, graphed)


# Other ways to run bilinear_linear, as the constants that each changes.
Changes = list[tuple[ModuleType, str, object]]
NOT_FUSED: Changes = [(fused_pairs, "WIDEST", 0)]
TWO_TILES = {"in two large tiles": [*NOT_FUSED, (gpu, "_SAMPLE_BYTES", 0)]}
OTHER_WAYS: dict[str, dict[str, Changes]] = {
    "float32": TWO_TILES,
    "bfloat16": {
        "in tiles": NOT_FUSED,
        **TWO_TILES,
        "fused with small blocks": [(fused_pairs, "_shapes", lambda _: SMALL)],
        "fused with medium blocks": [(fused_pairs, "_shapes", lambda _: MEDIUM)],
        "fused with large blocks": [(fused_pairs, "_shapes", lambda _: LARGE)],
        "fused in 128 programs": [(fused_pairs, "PROGRAMS", 128)],
        "fused in 384 programs": [(fused_pairs, "PROGRAMS", 384)],
    },
}


def planned(case: Case, changes: Changes, stride: int) -> Step:
    """A step whose plans were made under these changes. Its bias's stride keeps them apart."""
    bias = case.tensors["bias"].repeat_interleave(stride)[::stride]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        run = step(replace(case, tensors=case.tensors | {"bias": bias}).learning(), True)
        run()
    return run


@graphs
@pytest.mark.parametrize("dtype", OTHER_WAYS)
def bench_pairs(benchmark: Any, dtype: str, graphed: bool, pytestconfig: pytest.Config) -> None:
    """bilinear_linear's default beside its other ways. In bfloat16 the default is fused, and in
    float32 it is tiles that fit the L2 cache."""
    option, types = pytestconfig.option, (getattr(torch, dtype),) * 2
    case = pairs_into_dense(option.batch or 4096).build(types=types).to(option.device)
    steps: dict[str, Any] = {"gatekern": planned(case, [], 1)}
    for stride, (name, changes) in enumerate(OTHER_WAYS[dtype].items(), 2):
        steps[f"gatekern, {name}"] = [planned(case, changes, stride)]
    contest(benchmark, f"bilinear_linear, {dtype}", steps, option, graphed)
