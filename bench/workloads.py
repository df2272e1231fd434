"""What is timed, and the speed-ups that are aimed for on a CPU, which --targets shows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import baselines
import op_cases as cases
from torch.utils._pytree import tree_map_only

Target = tuple[float, float]  # forward plus backward: over eager, over torch.compile. 0 is none.
OTHER_SHAPES: Target = (2, 1.2)


@dataclass(frozen=True)
class Workload:
    op: str
    sizes: str
    batch: int | None
    build: partial[cases.Case]
    formulas: tuple[baselines.Formula, ...]
    # The formula's operations in forward, each exp or division counted as one. Backward has at
    # least twice as many: one product for each factor.
    operations: int
    target: Target = (0, 0)
    label: str = ""

    @property
    def name(self) -> str:
        return f"{self.op}-{self.label}" if self.label else self.op

    def aiming(self, target: Target, label: str = "") -> "Workload":
        return replace(self, target=target, label=label)

    def resized(self, change: Callable[[int], int]) -> "Workload":
        """Its cases have other sizes. It keeps its description."""
        sizes = tree_map_only(int, change, self.build.args)
        return replace(self, build=partial(self.build.func, *sizes, **self.build.keywords))


def senet(b: int, f: int = 39, d: int = 16, r: int = 13) -> Workload:
    build = partial(cases.squeeze_excite_case, b, f, d, r)
    formulas = baselines.squeeze_excite, baselines.squeeze_excite_by_sum
    sizes = f"B {b}, F {f}, D {d}, R {r}"
    return Workload("squeeze_excite", sizes, b, build, formulas, b * f * (2 * d + 4 * r))


def senet_plus(b: int, f: int = 39, d: int = 16) -> Workload:
    r = 4 * f // 3
    build = partial(cases.squeeze_excite_plus_case, b, f, d, r)
    formulas = baselines.squeeze_excite_plus, baselines.squeeze_excite_plus_by_index
    sizes, operations = f"B {b}, F {f}, D {d}, g 2, R {r}", b * f * (2 * r * (4 + d) + 11 * d)
    return Workload("squeeze_excite_plus", sizes, b, build, formulas, operations)


def gate(b: int, h: int = 1024) -> Workload:
    build = partial(cases.gate_multiply_case, (b, h), (b, h), activation="relu")
    formulas = (baselines.gate_multiply,)
    return Workload("gate_multiply", f"B {b}, H {h}, relu", b, build, formulas, 5 * b * h)


def grouped_gate(b: int, h: int = 1024) -> Workload:
    build = partial(cases.gate_multiply_case, (b, h), (8, h), grouped=True, activation="relu")
    formulas = baselines.gate_multiply_by_lookup, baselines.gate_multiply_by_product
    sizes = f"B {b}, H {h}, relu, 8 groups"
    return Workload("gate_multiply-groups", sizes, b, build, formulas, 2 * b * h)


def lookup(b: int, f: int = 39, d: int = 16, k: int = 3, v: int = 10**6) -> Workload:
    build = partial(cases.masked_embedding_case, (b, f), v, d, k, zipf=True, return_shared=True)
    formulas = baselines.masked_embedding_by_rows, baselines.masked_embedding_by_elements
    sizes = f"B {b}, F {f}, D {d}, K {k}"
    return Workload("masked_embedding", sizes, b, build, formulas, b * f * (2 * d + 6))


def rows(b: int, f: int = 39, d: int = 16, k: int = 3, v: int = 10**6) -> Workload:
    like = lookup(b, f, d, k)
    build = partial(cases.mask_rows_case, (b, f), v, d, k, zipf=True, return_shared=True)
    formulas = baselines.mask_rows_by_rows, baselines.mask_rows_by_elements
    return replace(like, op="mask_rows", build=build, formulas=formulas)


def penalties(v: int, k: int = 3) -> Workload:
    build = partial(cases.gate_penalties_case, v, k)
    formulas = baselines.penalties_by_columns, baselines.penalties_by_product
    sizes = f"V {v:,}, K {k}"
    return Workload("gate_penalties", sizes, None, build, formulas, v * (7 * k + 4))


def mixture(b: int, e: int = 8, t: int = 3, h: int = 256) -> Workload:
    build = partial(cases.gated_mixture_case, b, e, h, t)
    sizes = f"B {b}, E {e}, T {t}, H {h}"
    return Workload("gated_mixture", sizes, b, build, (baselines.gated_mixture,), 2 * b * e * t * h)


def pairs(b: int, f: int = 39, d: int = 16, kind: str = "interaction") -> Workload:
    build = partial(cases.bilinear_case, b, f, d, kind=kind)
    formulas = baselines.bilinear_by_pairs, baselines.bilinear_by_fields
    count = f * (f - 1) // 2
    operations = b * d * (count + 2 * d * (count if kind == "interaction" else f - 1))
    sizes = f"B {b}, F {f}, D {d}, {kind}"
    return Workload("bilinear_interaction", sizes, b, build, formulas, operations)


def pairs_into_dense(b: int, f: int = 39, d: int = 16, h: int = 400) -> Workload:
    build = partial(cases.bilinear_case, b, f, d, h)
    operations = pairs(b, f, d).operations + b * f * (f - 1) * d * h
    sizes = f"B {b}, F {f}, D {d}, H {h}"
    formulas = baselines.dense_by_pairs, baselines.dense_by_fields
    return Workload("bilinear_linear", sizes, b, build, formulas, operations)


def dots(b: int, f: int = 39, d: int = 16) -> Workload:
    build = partial(cases.bilinear_dot_case, b, f, d)
    formulas = baselines.bilinear_dot, baselines.bilinear_dot_by_gather
    operations = b * (f - 1) * d * (f + 2 * d)
    return Workload("bilinear_dot", f"B {b}, F {f}, D {d}, all", b, build, formulas, operations)


MAIN = [
    senet(4096).aiming((4, 2)),
    gate(4096).aiming((3, 1.3)),
    grouped_gate(4096).aiming((4, 4)),
    mixture(4096).aiming((2.5, 2.5)),
    lookup(4096).aiming((4, 3)),
    rows(4096),
    penalties(10**6).aiming((10, 3)),
    pairs(1024).aiming((4, 3)),
    pairs_into_dense(1024),
    senet_plus(4096).aiming((2.5, 2)),
    dots(4096).aiming((4, 4)),
]

# From the BARS benchmark's FiBiNET settings and from MultiFS's data sets.
REAL_SHAPES = [
    workload.aiming(OTHER_SHAPES, label)
    for label, workload in (
        ("criteo_x1", senet(4096, 39, 10, 3)),
        ("criteo_x4", senet(10000, 39, 16, 13)),
        ("avazu_x1", senet(4096, 22, 10, 7)),
        ("avazu_x4", senet(10000, 24, 40, 8)),
        ("kkbox", senet(10000, 13, 128, 4)),
        ("criteo_x1", lookup(4096, 39, 10, 3)),
        ("aliexpress", lookup(4096, 79, 16, 2)),
        ("ali_ccp", lookup(4096, 17, 16, 3)),
        ("criteo_x1", rows(4096, 39, 10, 3)),
        ("aliexpress", rows(4096, 79, 16, 2)),
        ("ali_ccp", rows(4096, 17, 16, 3)),
        ("aliexpress", penalties(10**6, 2)),
        ("criteo_x1", pairs(4096, 39, 10)),
        ("criteo_x4", pairs(10000, 39, 16)),
        ("avazu_x1", pairs(4096, 22, 10, "all")),
        ("avazu_x4", pairs(10000, 24, 40)),
        ("kkbox", pairs(10000, 13, 128)),
        ("criteo_x1", senet_plus(4096, 39, 10)),
        ("avazu_x1", senet_plus(4096, 22, 10)),
        ("avazu_x4", senet_plus(10000, 24, 40)),
        ("kkbox", senet_plus(10000, 13, 128)),
        ("criteo_x1", dots(4096, 39, 10)),
        ("avazu_x1", dots(4096, 22, 10)),
        ("avazu_x4", dots(10000, 24, 40)),
        ("kkbox", dots(10000, 13, 128)),
    )
]

SMALL_BATCHES = [
    make(b).aiming((1 / 1.15 if make is gate and b <= 8 else 1, 0), f"b{b}")
    for make in (
        senet,
        gate,
        grouped_gate,
        mixture,
        lookup,
        rows,
        pairs,
        pairs_into_dense,
        senet_plus,
        dots,
    )
    for b in (1, 8, 64, 256)
]

# Well past an H100's 50 MB of L2 cache.
PAST_THE_CACHE = [
    workload.aiming(OTHER_SHAPES, "large")
    for workload in (
        senet(131072),
        gate(65536),
        grouped_gate(65536),
        mixture(32768),
        lookup(65536),
        rows(65536),
        penalties(2 * 10**7),
        pairs(8192),
        senet_plus(65536),
        dots(65536),
    )
]

# So small that a step's time is all the host's. host_time.py uses them.
TINY = [
    senet(4, 4, 4, 2),
    gate(4, 8),
    grouped_gate(4, 8),
    mixture(4, 4, 2, 8),
    lookup(4, 4, 4, v=16),
    rows(4, 4, 4, v=16),
    penalties(16),
    pairs(4, 4, 4),
    pairs_into_dense(4, 4, 4, 8),
    senet_plus(4, 4, 4),
    dots(4, 4, 4),
]

SUITES = {
    "main": MAIN,
    "shapes": REAL_SHAPES,
    "batches": SMALL_BATCHES,
    "large": PAST_THE_CACHE,
    "tiny": TINY,
}
