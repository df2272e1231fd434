"""The models as a user would write them for speed in plain PyTorch, on our models' parameters.

`rows` are ids with each field's offset added. Of our modules, only the stock inner layers run.
"""

from collections.abc import Callable
from typing import Any

import baselines
import torch
import torch.nn.functional as F
from baselines import Formula, look_up
from torch import Tensor, nn

from gatekern.models import FiBiNET, FiBiNETPlus, MultiFS
from gatekern.nn import POSOMLP, POSOGate, POSOMMoE


def _stock(stack: nn.Sequential, x: Tensor) -> Tensor:
    return nn.Sequential.forward(stack, x)


def _tower(tower: nn.Module, x: Tensor) -> Tensor:
    if not hasattr(tower, "hidden"):
        return tower(x)
    return tower.output(_stock(tower.hidden, x.flatten(1))).flatten()


def fibinet(model: FiBiNET, rows: Tensor, bilinear: Formula) -> Tensor:
    """With shared matrices, a reweighted pair is the raw pair times its two fields' gates."""
    x, senet = look_up(rows, model.embedding.weight), model.senet
    gates = senet.expand(senet.reduce(x.sum(2) / x.shape[2]).relu_()).sigmoid_()
    i, j = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    (matrices,) = model.bilinear
    raw = bilinear(x, matrices, model.kind)
    reweighted = raw * (gates.index_select(1, i) * gates.index_select(1, j)).unsqueeze(2)
    first = F.linear(raw.flatten(1), model.dense[0], model.bias)
    first = first + F.linear(reweighted.flatten(1), model.dense[1])
    return look_up(rows, model.linear.weight).sum((1, 2)) + _stock(model.head, first).squeeze(1)


def fibinet_plus(model: FiBiNETPlus, rows: Tensor, senet: Formula, dots: Formula) -> Tensor:
    x, layer = look_up(rows, model.embedding.weight), model.senet
    x = torch.nn.BatchNorm1d.forward(model.norm.batch, x.flatten(0, 1)).view_as(x)
    norm = {"norm_weight": layer.norm.weight, "norm_bias": layer.norm.bias}
    gated = senet(x, w1=layer.reduce.weight, w2=layer.expand.weight, **norm)
    pairs = model.compress(dots(x, model.bilinear, model.kind))
    return _stock(model.head, torch.cat([pairs, gated.flatten(1)], 1)).squeeze(1)


def _gate_logits(gate: POSOGate, code: Tensor) -> Tensor:
    return gate.output(gate.hidden(code).relu_())


def poso_mlp(mlp: POSOMLP, x: Tensor, code: Tensor, *group: Tensor, gated: Formula) -> Tensor:
    for layer, gate in zip(mlp.layers, mlp.gates, strict=True):
        x = gated(layer(x), _gate_logits(gate, code), *group, "relu")
    return x


def poso_with_context(mlp: POSOMLP, x: Tensor, code: Tensor, gated: Formula) -> Tensor:
    return poso_mlp(mlp, x, torch.cat([code, x.detach()], 1), gated=gated)


def experts_in_turn(mmoe: POSOMMoE, x: Tensor) -> Tensor:
    return torch.stack([_stock(expert, x) for expert in mmoe.experts], 1)


def experts_at_once(mmoe: POSOMMoE, x: Tensor) -> Tensor:
    """For experts of one layer."""
    layers = [expert[0] for expert in mmoe.experts]
    weight, bias = torch.cat([t.weight for t in layers]), torch.cat([t.bias for t in layers])
    return F.linear(x, weight, bias).relu_().view(len(x), len(layers), -1)


def poso_mmoe(mmoe: POSOMMoE, x: Tensor, code: Tensor, experts: Formula) -> Tensor:
    logits = mmoe.tasks(x).view(len(x), -1, len(mmoe.experts))
    return baselines.gated_mixture(experts(mmoe, x), _gate_logits(mmoe.gate, code), logits)


def multifs(
    model: MultiFS, rows: Tensor, scenario: Tensor, labels: Tensor, masked: Formula, sums: Formula
) -> Callable[[], Tensor]:
    """The search's loss. Each tower runs on the shared-masked batch and on its own samples alone.

    The batch must be sorted by scenario, which lets torch.compile take the counts as fixed.
    """
    table = model.embedding
    counts = scenario.bincount(minlength=len(model.towers)).tolist()
    gating: dict[str, Any] = {
        "scenario": scenario,
        "gates": table.gates,
        "threshold": table.threshold,
        "squash": lambda logits: table.scale * torch.sigmoid(table.temperature * logits),
    }

    def loss() -> Tensor:
        own, shared = masked(rows, table.weight, **gating)
        if table.lazy_penalties:  # the gates get no credit for their fields' mean rows
            some = torch.arange(count := min(len(rows), 256), device=rows.device)
            some = some * len(rows) // count
            means = table._mean_rows(table.weight, rows) * len(rows) / count
            ones, part = means.new_ones(len(table.weight), 1), {"scenario": scenario[some]}
            own, shared = (
                t.index_add(0, some, (mask.detach() - mask) * means)
                for t, mask in zip(
                    (own, shared), masked(rows[some], ones, **gating | part), strict=True
                )
            )
        parts = zip(model.towers, own.split(counts), strict=True)
        logits = torch.cat([_tower(tower, part) for tower, part in parts])
        each = [model.criterion(_tower(tower, shared), labels) for tower in model.towers]
        gates = table.gates
        if table.lazy_penalties:
            seen = table.seen.value.index_fill(0, rows.flatten(), 1).unsqueeze(1) > 0
            gates = torch.where(seen, gates, gates.detach())
        norms, products = sums(table.temperature * gates)
        return (
            model.criterion(logits, labels)
            + model.shared_loss * sum(each) / len(each)
            + model.shared_l1 * norms[0]
            + model.own_l1 * norms[1:].sum()
            + model.orthogonality * products
        )

    return loss
