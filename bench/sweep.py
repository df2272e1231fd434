"""Random shapes and options against the reference:  ./run bench sweep.py

A case fails if the kernels are the slower, forward plus backward, by more than the noise.
--seed and --cases choose the draw.
"""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import op_cases as cases
import pytest
import torch
from measuring import Sampler, Step, alternate

import gatekern
from gatekern._diagnostics import accuracy
from gatekern.ops import bilinear_interaction, gate_multiply, squeeze_excite

Build = partial[cases.Case]
NOISE = 1.1
MOST_ELEMENTS = 2_000_000  # in a case's largest tensor
MOST_PRODUCTS = 200_000_000


class Draw(random.Random):
    def size(self, most: int, least: int = 1) -> int:
        """As likely from 1 to 10 as from 10 to 100."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def width(self, most: int = 256) -> int:
        usual = [n for n in (8, 10, 16, 32, 64, 128, 256, 1024) if n <= most]
        return self.choice([self.size(most), self.choice(usual)])

    def flag(self) -> bool:
        return self.random() < 0.5

    def batch(self, elements: int, products: int = 1) -> int:
        """For samples of that many elements and multiplications."""
        return self.size(max(1, min(MOST_ELEMENTS // elements, MOST_PRODUCTS // products)))


def senet(draw: Draw) -> Build:
    f, d, r = draw.size(512), draw.width(), draw.size(512)
    return partial(
        cases.squeeze_excite_case,
        *(draw.batch(f * d + r, 2 * f * r), f, d, r),
        bias=draw.flag(),
        squeeze=draw.choice(list(squeeze_excite.SQUEEZES)),
        activation=draw.choice(squeeze_excite.ACTIVATIONS),
    )


def gate(draw: Draw) -> Build:
    sample = [draw.size(64), draw.size(8), draw.width(1024)][draw.randrange(4) :]
    h = (draw.batch(math.prod(sample)), *sample)
    z = [n if draw.flag() else 1 for n in h]
    if grouped := draw.random() < 0.25:
        z[0] = draw.size(64)
    activation = draw.choice(gate_multiply.ACTIVATIONS)
    return partial(cases.gate_multiply_case, h, tuple(z), grouped=grouped, activation=activation)


def mixture(draw: Draw) -> Build:
    e, h, t = draw.size(64), draw.width(1024), draw.size(16)
    b = draw.batch(max(e, t) * h + e * t)
    return partial(cases.gated_mixture_case, b, e, h, t if draw.random() < 0.7 else None)


def lookup(draw: Draw, make: Callable[..., cases.Case] = cases.masked_embedding_case) -> Build:
    f, d, k = draw.size(100), draw.width(), draw.size(64)
    sizes = (draw.batch(f * max(d, k)), f), draw.size(MOST_ELEMENTS // max(d, k + 1), 2), d, k
    options = {"hard": draw.flag(), "return_shared": draw.flag()}
    if make is cases.masked_embedding_case:
        options["sparse"] = draw.flag()
    return partial(make, *sizes, padding_idx=draw.choice([None, 0]), **options)


def penalties(draw: Draw) -> Build:
    k = draw.size(64)
    return partial(cases.gate_penalties_case, draw.batch(k + 1), k)


def pairs(draw: Draw, into_dense: bool = False) -> Build:
    f, d, kind = draw.size(100, 2), draw.width(), draw.choice(bilinear_interaction.KINDS)
    h = draw.size(512) if into_dense else None
    while max(d if kind == "interaction" else 1, h or 1) * f * f * d > 8 * MOST_ELEMENTS:
        f -= 1
    count = bilinear_interaction.count_pairs(f)
    products = d * (d * (count if kind == "interaction" else f) + count * (h or 0))
    return partial(
        cases.bilinear_case, draw.batch(count * d + (h or 0), products), f, d, h, kind=kind
    )


def senet_plus(draw: Draw) -> Build:
    f, d, r = draw.size(100), draw.width(), draw.size(256)
    groups = draw.choice([g for g in (1, 2, 4) if d % g == 0])
    b = draw.batch(f * d + r, f * r * (d + 2 * groups))
    return partial(cases.squeeze_excite_plus_case, b, f, d, r, groups=groups)


def dots(draw: Draw) -> Build:
    like = pairs(draw)
    kind = draw.choice([like.keywords["kind"], "all", None])
    return partial(cases.bilinear_dot_case, *like.args[:3], kind=kind)


OPS: dict[str, Callable[[Draw], Build]] = {
    "squeeze_excite": senet,
    "gate_multiply": gate,
    "gated_mixture": mixture,
    "masked_embedding": lookup,
    "mask_rows": partial(lookup, make=cases.mask_rows_case),
    "gate_penalties": penalties,
    "bilinear_interaction": pairs,
    "bilinear_linear": partial(pairs, into_dense=True),
    "squeeze_excite_plus": senet_plus,
    "bilinear_dot": dots,
}

# Where a kernel has the least to gain.
HARD: dict[str, list[Build]] = {
    "squeeze_excite": [partial(cases.squeeze_excite_case, b, 512, 16, 512) for b in (1, 64)],
    "gate_multiply": [
        partial(cases.gate_multiply_case, (10**6,), ()),
        partial(cases.gate_multiply_case, (300_000, 3), (1, 3)),
        partial(cases.gate_multiply_case, (300_000, 3), (300_000, 1)),
        partial(cases.gate_multiply_case, (60_000, 16), (1, 16)),
    ],
    "bilinear_interaction": [
        partial(cases.bilinear_case, 33, 39, 64),
        partial(cases.bilinear_case, 1, 39, 128, kind="each"),
        partial(cases.bilinear_case, 256, 13, 96),
        partial(cases.bilinear_case, 256, 13, 128),
    ],
    "bilinear_linear": [partial(cases.bilinear_case, b, 39, 16, 400) for b in (1, 8)],
    "squeeze_excite_plus": [partial(cases.squeeze_excite_plus_case, 1, 512, 128, 64)],
    "bilinear_dot": [partial(cases.bilinear_dot_case, 1, 512, 128)],
}


def drawn(op: str, seed: int, count: int) -> Iterator[Build]:
    yield from HARD.get(op, [])
    draw = Draw(f"{op} {seed}")
    for _ in range(count):
        dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        yield partial(OPS[op](draw), types=(dtype, dtype))


def describe(op: str, build: Build) -> str:
    options = (f"{k}={v[0] if k == 'types' else v}" for k, v in build.keywords.items())
    return " ".join([op, *map(str, build.args), *options])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    builds = [(op, build) for op in OPS for build in drawn(op, option.seed, option.cases)]
    metafunc.parametrize("build", [pytest.param(b, id=describe(op, b)) for op, b in builds])
    metafunc.parametrize("backend", option.backend or ["cpu"])


def on_backend(case: cases.Case, backend: str) -> Step:
    leaves = [t for t in case.tensors.values() if t.requires_grad]
    grads = accuracy.random_gradients(case())

    def step() -> object:
        with gatekern.use_backend(backend):
            results = [result for result in case() if result.requires_grad]
        return torch.autograd.grad(results, leaves, grads, allow_unused=True)

    return step


def bench_no_loss(benchmark: Any, build: Build, backend: str, device: str) -> None:
    case = build().to(device).learning()
    ours, reference = (Sampler(on_backend(case, name), device) for name in (backend, "reference"))
    rounds = 1 if 2 * ours.estimate < reference.estimate else 9
    speed_up = alternate(benchmark, ours, {"reference": reference}, rounds)["speed_up"]["reference"]
    if rounds > 1 and speed_up * NOISE < 1:
        pytest.fail(f"{1 / speed_up:.2f} times the reference's time", pytrace=False)
