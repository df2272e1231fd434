"""Random inputs of any size for each op, for the tests and, through a link, the benchmarks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gatekern._diagnostics.accuracy import FLOAT32, KINK_MARGIN, Case, Types, near_kink
from gatekern.ops.bilinear_dot import bilinear_dot
from gatekern.ops.bilinear_interaction import bilinear_interaction, count_pairs, weight_shape
from gatekern.ops.bilinear_linear import bilinear_linear
from gatekern.ops.dense_layer import dense_layer
from gatekern.ops.gate_multiply import gate_multiply
from gatekern.ops.gate_penalties import gate_penalties
from gatekern.ops.gated_mixture import gated_mixture
from gatekern.ops.masked_embedding import mask_rows, masked_embedding
from gatekern.ops.squeeze_excite import squeeze_excite
from gatekern.ops.squeeze_excite_plus import squeeze_excite_plus


class _Random:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, dtype: torch.dtype, *shape: int, std: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self.generator).mul_(std).to(dtype)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator)

    def redraw(self, t: Tensor, is_near: Callable[[], Tensor], std: float = 1.0) -> None:
        while (rows := is_near()).any():
            t[rows] = self.normal(t.dtype, int(rows.sum()), *t.shape[1:], std=std)


def squeeze_excite_case(
    batch: int,
    fields: int,
    width: int,
    reduced: int,
    *,
    bias: bool = False,
    types: Types = FLOAT32,
    seed: int = 0,
    **options: Any,
) -> Case:
    random = _Random(seed)
    squeeze = options.get("squeeze", "mean")
    z_size = {"mean": width**-0.5, "sum": width**0.5, "max": 1.0}[squeeze]
    tensors = {
        "x": random.normal(types[0], batch, fields, width),
        "w1": random.normal(types[1], reduced, fields, std=fields**-0.5 / z_size),
        "w2": random.normal(types[1], fields, reduced, std=reduced**-0.5),
    }
    if bias:
        tensors |= {"b1": random.normal(types[1], reduced), "b2": random.normal(types[1], fields)}
    case = Case(squeeze_excite, tensors, options, ("w1", "w2", "b1", "b2"))
    random.redraw(tensors["x"], lambda: near_kink(case))
    return case


def squeeze_excite_plus_case(
    batch: int,
    fields: int,
    width: int,
    reduced: int,
    *,
    norm: Sequence[str] = ("norm_weight", "norm_bias"),
    types: Types = FLOAT32,
    seed: int = 0,
    **options: Any,
) -> Case:
    random, groups = _Random(seed), options.get("groups", 2)
    inputs = 2 * groups * fields
    tensors = {
        "x": random.normal(types[0], batch, fields, width),
        "w1": random.normal(types[1], reduced, inputs, std=inputs**-0.5),
        "w2": random.normal(types[1], fields * width, reduced, std=reduced**-0.5),
    } | {name: random.normal(types[1], width) for name in norm}
    case = Case(squeeze_excite_plus, tensors, options, ("w1", "w2", *norm))
    random.redraw(tensors["x"], lambda: near_kink(case))
    return case


def gate_multiply_case(
    h: Sequence[int],
    z: Sequence[int],
    *,
    grouped: bool = False,
    types: Types = FLOAT32,
    seed: int = 0,
    **options: Any,
) -> Case:
    random = _Random(seed)
    tensors = {"h": random.normal(types[0], *h, std=2), "z": random.normal(types[1], *z, std=2)}
    if grouped:
        tensors["group"] = random.below(z[0], h[0])
    shares_rows = grouped or len(z) < len(h) or z[:1] != h[:1]
    return Case(gate_multiply, tensors, options, ("z",) if shares_rows else ())


def dense_layer_case(
    batch: int,
    inputs: int,
    width: int,
    gates: int | None = None,
    *,
    grouped: bool = False,
    bias: bool = True,
    types: Types = FLOAT32,
    seed: int = 0,
    **options: Any,
) -> Case:
    """With so many rows of `gates`, if any. x is as a ReLU leaves it, with some units dead."""
    random = _Random(seed)
    tensors = {
        "x": random.normal(types[0], batch, inputs),
        "weight": random.normal(types[1], width, inputs, std=2 * inputs**-0.5),
    }
    if bias:
        tensors["bias"] = random.normal(types[1], width)
    if gates is not None:
        tensors["z"] = random.normal(types[1], gates, width, std=2)
        tensors |= {"group": random.below(gates, batch)} if grouped else {}
    shares_rows = grouped or gates != batch
    case = Case(dense_layer, tensors, options, ("weight", "bias", *["z"] * shares_rows))

    def rectify_and_test() -> Tensor:
        tensors["x"][:, 1:].relu_()[:, 1::3] = 0
        return near_kink(case)

    random.redraw(tensors["x"], rectify_and_test)
    return case


def zipf_ids(batch: int, fields: int, rows: int, generator: torch.Generator) -> Tensor:
    """Each field has its share of the table, and draws from it by Zipf's law with exponent 1.2."""
    size = rows // fields
    odds = torch.arange(1, size + 1, dtype=torch.float64) ** -1.2
    ranks = torch.multinomial(odds, batch * fields, replacement=True, generator=generator)
    scattered = torch.randperm(size, generator=generator)[ranks]
    return scattered.view(batch, fields) + size * torch.arange(fields)


def masked_embedding_case(
    ids: Sequence[int],
    rows: int,
    width: int,
    scenarios: int,
    *,
    zipf: bool = False,
    index_type: torch.dtype = torch.int64,
    types: Types = FLOAT32,
    seed: int = 0,
    **options: Any,
) -> Case:
    random = _Random(seed)
    temperature, scale = options.get("temperature", 1.0), options.get("scale", 1.0)
    index = zipf_ids(ids[0], ids[1], rows, random.generator) if zipf else random.below(rows, *ids)
    tensors = {
        "ids": index.to(index_type),
        "scenario": random.below(scenarios, ids[0]).to(index_type),
        "weight": random.normal(types[0], rows, width),
        "gates": random.normal(types[1], rows, 1 + scenarios, std=2 / temperature),
        "threshold": torch.tensor([0.55 * scale], dtype=types[1]),
    }

    def near_threshold() -> Tensor:  # for every row of the table, since tests swap in other ids
        s = scale * torch.sigmoid(temperature * tensors["gates"][:, 0].double())
        return (s - tensors["threshold"].double()).abs() < KINK_MARGIN

    random.redraw(tensors["gates"], near_threshold, std=2 / temperature)
    return Case(masked_embedding, tensors, options, ("weight", "gates", "threshold"))


def mask_rows_case(*sizes: Any, **options: Any) -> Case:
    """Takes masked_embedding_case's arguments."""
    case = masked_embedding_case(*sizes, **options)
    weight = case.tensors.pop("weight")
    rows = _Random(options.get("seed", 0) + 1).normal(weight.dtype, *sizes[0], weight.shape[1])
    return Case(mask_rows, {"rows": rows} | case.tensors, case.options, ("gates", "threshold"))


def gate_penalties_case(
    rows: int, scenarios: int, *, types: Types = FLOAT32, seed: int = 0, **options: Any
) -> Case:
    std = 2 / options.get("temperature", 1.0)
    gates = _Random(seed).normal(types[0], rows, 1 + scenarios, std=std)
    return Case(gate_penalties, {"gates": gates}, options, (), torch.float32)


def bilinear_case(
    batch: int,
    fields: int,
    width: int,
    hidden: int | None = None,
    *,
    kind: str = "interaction",
    bias: bool = True,
    spare_matrix: bool = False,
    types: Types = FLOAT32,
    seed: int = 0,
) -> Case:
    """For bilinear_interaction, or with `hidden` for bilinear_linear."""
    random = _Random(seed)
    shape = weight_shape(kind, fields + spare_matrix, width)
    tensors = {
        "x": random.normal(types[0], batch, fields, width),
        "weight": random.normal(types[1], *shape, std=width**-0.5),
    }
    if hidden is None:
        return Case(bilinear_interaction, tensors, {"kind": kind}, ("weight",))
    columns = count_pairs(fields) * width
    tensors["dense"] = random.normal(types[1], hidden, columns, std=max(columns, 1) ** -0.5)
    if bias:
        tensors["bias"] = random.normal(types[1], hidden)
    return Case(bilinear_linear, tensors, {"kind": kind}, ("weight", "dense", "bias"))


def bilinear_dot_case(
    *sizes: int, kind: str | None = "all", types: Types = FLOAT32, seed: int = 0, **options: Any
) -> Case:
    """Takes bilinear_case's arguments. With no kind there is no weight."""
    if kind is None:
        x = _Random(seed).normal(types[0], *sizes)
        return Case(bilinear_dot, {"x": x}, {"kind": "all"}, ())
    case = bilinear_case(*sizes, kind=kind, types=types, seed=seed, **options)
    return replace(case, op=bilinear_dot)


def gated_mixture_case(
    batch: int,
    experts: int,
    width: int,
    tasks: int | None = None,
    *,
    types: Types = FLOAT32,
    seed: int = 0,
    **options: Any,
) -> Case:
    random = _Random(seed)
    tensors = {
        "experts": random.normal(types[0], batch, experts, width),
        "z": random.normal(types[1], batch, experts, std=2),
    }
    if tasks is not None:
        tensors["task_logits"] = random.normal(types[1], batch, tasks, experts, std=2)
    return Case(gated_mixture, tensors, options, ())
