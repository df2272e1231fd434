"""Whole models, forward plus backward:  ./run extras && ./run bench steps.py"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from measuring import Step, race
from torch import Tensor, nn

import gatekern
from gatekern.backends.gemm import uses_onednn
from gatekern.models import Categorical, FiBiNET

FIELDS, WIDTH, VALUES, HIDDEN = 39, 16, 1000, (400, 400, 400)


def training_step(
    model: nn.Module, predict: Callable[[], Tensor], backend: str | None = None
) -> Step:
    parameters = [p for p in model.parameters() if p.requires_grad]

    def step() -> Any:
        with gatekern.use_backend(backend) if backend else nullcontext():
            p = predict()
        loss = F.binary_cross_entropy(
            p, (torch.arange(p.numel(), device=p.device) % 2).view_as(p).float()
        )
        return torch.autograd.grad(loss, parameters, allow_unused=True)

    return step


def three_ways(model: nn.Module, *inputs: Tensor) -> dict[str, Step]:
    """Fused, eager and compiled, once their gradients agree."""
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=False)
    steps = {
        "gatekern": training_step(model, lambda: model(*inputs).sigmoid()),
        "reference": training_step(model, lambda: model(*inputs).sigmoid(), "reference"),
        "compiled reference": training_step(
            model, lambda: compiled(*inputs).sigmoid(), "reference"
        ),
    }
    ours, *others = (torch.cat([g.flatten() for g in step()]).double() for step in steps.values())
    for other in others:  # among millions of ReLUs, a few are within rounding of zero
        assert (ours - other).norm() <= 5e-3 * other.norm()
    return steps


def peer_step(library: str, ids: Tensor, patched: bool = False) -> Step:
    import peers  # a GPU machine with no network may lack them

    torch.manual_seed(0)
    model = peers.BUILD[library]([VALUES] * FIELDS, WIDTH, HIDDEN, "interaction").to(ids.device)
    if patched:
        expected = torch.no_grad()(peers.predict)(model, ids)
        assert gatekern.patch(model).changed
        torch.testing.assert_close(peers.predict(model, ids), expected, rtol=1e-4, atol=1e-4)
    return training_step(model, lambda: peers.predict(model, ids))


def bench_fibinet(benchmark: Any, device: str, pytestconfig: pytest.Config) -> None:
    torch.manual_seed(0)
    ids = torch.randint(VALUES, (2048, FIELDS), device=device)
    fields = [Categorical(f"f{i}", VALUES) for i in range(FIELDS)]
    steps = three_ways(FiBiNET(fields, WIDTH, HIDDEN, share_bilinear=True, device=device), ids)

    def without_onednn(step: Step = steps["gatekern"]) -> None:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            step()

    # The same fusion, on the rivals' library.
    if uses_onednn(torch.empty(0, device=device), *HIDDEN):
        steps["gatekern without oneDNN"] = without_onednn
    if not pytestconfig.option.cuda_graphs:
        steps |= {name: peer_step(name, ids) for name in ("deepctr-torch", "torch-rechub")}
    race(benchmark, "FiBiNET", steps, pytestconfig, 7)


@pytest.mark.skipif("config.option.cuda_graphs", reason="the peers were not written for capture")
@pytest.mark.parametrize("library", ["deepctr-torch", "torch-rechub", "fuxictr"])
def bench_patch(benchmark: Any, library: str, device: str, pytestconfig: pytest.Config) -> None:
    ids = torch.randint(VALUES, (2048, FIELDS), device=device)
    steps = {"gatekern": peer_step(library, ids, patched=True), library: peer_step(library, ids)}
    race(benchmark, f"{library}'s FiBiNET, patched", steps, pytestconfig, 5)


class Ranker(nn.Module):
    def __init__(self, body: nn.Module, width: int, grouped: bool) -> None:
        super().__init__()
        self.table, self.body, self.head = (
            nn.Embedding(FIELDS * VALUES, WIDTH),
            body,
            nn.Linear(width, 1),
        )
        self.codes, self.grouped = nn.Embedding(8, 8), grouped

    def forward(self, ids: Tensor, group: Tensor) -> Tensor:
        code = (self.codes.weight, group) if self.grouped else (self.codes(group),)
        return self.head(self.body(self.table(ids).flatten(1), *code))


@pytest.mark.parametrize("name", ["POSO-MLP", "POSO-MLP by group", "POSO-MMoE"])
def bench_poso(benchmark: Any, name: str, device: str, pytestconfig: pytest.Config) -> None:
    torch.manual_seed(0)
    body: nn.Module = gatekern.nn.POSOMLP(FIELDS * WIDTH, (1024, 512, 256), 8, gate_hidden_dim=32)
    if name == "POSO-MMoE":
        body = gatekern.nn.POSOMMoE(FIELDS * WIDTH, (256,), num_experts=8, num_tasks=3, code_dim=8)
    model = Ranker(body, 256, name.endswith("by group")).to(device)
    ids, group = (
        torch.randint(FIELDS * VALUES, (4096, FIELDS), device=device),
        torch.randint(8, (4096,), device=device),
    )
    race(benchmark, name, three_ways(model, ids, group), pytestconfig, 15)
