"""What is timed, and the speed-ups that are aimed for on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import baselines

from gatekern._diagnostics import cases


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[..., cases.Case]
    formulas: tuple[baselines.Formula, ...]
    target: tuple[float, float]  # forward plus backward: over eager, over torch.compile


def senet(name: str, b: int, f: int, d: int, r: int, target: tuple[float, float]) -> Workload:
    formulas = baselines.squeeze_excite, baselines.squeeze_excite_by_sum
    return Workload(
        f"squeeze_excite{name}", partial(cases.squeeze_excite_case, b, f, d, r), formulas, target
    )


def gate(name: str, b: int, h: int, target: tuple[float, float]) -> Workload:
    build = partial(cases.gate_multiply_case, (b, h), (b, h), activation="relu")
    return Workload(f"gate_multiply{name}", build, (baselines.gate_multiply,), target)


def grouped_gate(name: str, b: int, h: int, target: tuple[float, float]) -> Workload:
    build = partial(cases.gate_multiply_case, (b, h), (8, h), grouped=True, activation="relu")
    formulas = baselines.gate_multiply_by_lookup, baselines.gate_multiply_by_product
    return Workload(f"gate_multiply-groups{name}", build, formulas, target)


def lookup(name: str, b: int, f: int, d: int, k: int, target: tuple[float, float]) -> Workload:
    build = partial(cases.masked_embedding_case, (b, f), 10**6, d, k, zipf=True, return_shared=True)
    formulas = baselines.masked_embedding_by_rows, baselines.masked_embedding_by_elements
    return Workload(f"masked_embedding{name}", build, formulas, target)


def mixture(name: str, b: int, target: tuple[float, float]) -> Workload:
    build = partial(cases.gated_mixture_case, b, 8, 256, 3)
    return Workload(f"gated_mixture{name}", build, (baselines.gated_mixture,), target)


def pairs(
    name: str, b: int, f: int, d: int, target: tuple[float, float], kind: str = "interaction"
) -> Workload:
    formulas = baselines.bilinear_by_pairs, baselines.bilinear_by_fields
    return Workload(
        f"bilinear_interaction{name}",
        partial(cases.bilinear_case, b, f, d, kind=kind),
        formulas,
        target,
    )


MAIN = [
    senet("", 4096, 39, 16, 13, (4, 2)),
    gate("", 4096, 1024, (3, 1.3)),
    grouped_gate("", 4096, 1024, (4, 4)),
    lookup("", 4096, 39, 16, 3, (4, 3)),
    mixture("", 4096, (2.5, 2.5)),
    pairs("", 1024, 39, 16, (4, 3)),
]

# From the BARS benchmark's FiBiNET settings and from MultiFS's data sets.
REAL_SHAPES = [
    senet("-criteo_x1", 4096, 39, 10, 3, (2, 1.2)),
    senet("-criteo_x4", 10000, 39, 16, 13, (2, 1.2)),
    senet("-avazu_x1", 4096, 22, 10, 7, (2, 1.2)),
    senet("-avazu_x4", 10000, 24, 40, 8, (2, 1.2)),
    senet("-kkbox", 10000, 13, 128, 4, (2, 1.2)),
    lookup("-criteo_x1", 4096, 39, 10, 3, (2, 1.2)),
    lookup("-aliexpress", 4096, 79, 16, 2, (2, 1.2)),
    lookup("-ali_ccp", 4096, 17, 16, 3, (2, 1.2)),
    pairs("-criteo_x1", 4096, 39, 10, (2, 1.2)),
    pairs("-criteo_x4", 10000, 39, 16, (2, 1.2)),
    pairs("-avazu_x1", 4096, 22, 10, (2, 1.2), "all"),
    pairs("-avazu_x4", 10000, 24, 40, (2, 1.2)),
    pairs("-kkbox", 10000, 13, 128, (2, 1.2)),
]

SMALL_BATCHES = [
    workload
    for b in (1, 8, 64, 256)
    for workload in (
        senet(f"-b{b}", b, 39, 16, 13, (1, 0)),
        gate(f"-b{b}", b, 1024, (1 / 1.15 if b <= 8 else 1, 0)),
        grouped_gate(f"-b{b}", b, 1024, (1, 0)),
        lookup(f"-b{b}", b, 39, 16, 3, (1, 0)),
        mixture(f"-b{b}", b, (1, 0)),
        pairs(f"-b{b}", b, 39, 16, (1, 0)),
    )
]

# Well past an H100's 50 MB of L2 cache.
PAST_THE_CACHE = [
    senet("-b131072", 131072, 39, 16, 13, (2, 1.2)),
    gate("-b65536", 65536, 1024, (2, 1.2)),
    grouped_gate("-b65536", 65536, 1024, (2, 1.2)),
    lookup("-b65536", 65536, 39, 16, 3, (2, 1.2)),
    mixture("-b32768", 32768, (2, 1.2)),
    pairs("-b8192", 8192, 39, 16, (2, 1.2)),
]

SUITES = {"main": MAIN, "shapes": REAL_SHAPES, "batches": SMALL_BATCHES, "large": PAST_THE_CACHE}
