"""The cases. A new op adds its rows here, and the matrix and the promises' tests pick them up."""

from functools import partial

import torch
from op_cases import (
    bilinear_case,
    bilinear_dot_case,
    dense_layer_case,
    gate_multiply_case,
    gate_penalties_case,
    gated_mixture_case,
    mask_rows_case,
    masked_embedding_case,
    squeeze_excite_case,
    squeeze_excite_plus_case,
)

from gatekern._diagnostics.selfcheck import draw, samples

TYPES = {
    "float32": (torch.float32, torch.float32),
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "bfloat16+float32": (torch.bfloat16, torch.float32),
    "float32+float16": (torch.float32, torch.float16),
}


def se(*sizes, **options):
    return partial(squeeze_excite_case, *sizes, **options)


def plus(*sizes, **options):
    return partial(squeeze_excite_plus_case, *sizes, **options)


def dots(*sizes, **options):
    return partial(bilinear_dot_case, *sizes, **options)


def gate(h, z, **options):
    return partial(gate_multiply_case, h, z, **options)


def layer(*sizes, **options):
    return partial(dense_layer_case, *sizes, **options)


def masked(*sizes, **options):
    return partial(masked_embedding_case, *sizes, **options)


def rows(*sizes, **options):
    return partial(mask_rows_case, *sizes, **options)


def penalties(*sizes, **options):
    return partial(gate_penalties_case, *sizes, **options)


def pairs(*sizes, **options):
    return partial(bilinear_case, *sizes, **options)


def mixture(*sizes, **options):
    return partial(gated_mixture_case, *sizes, **options)


def op_of(name):
    return name.partition("-")[0]


def with_every_op(table, batch):
    """The table, and selfcheck's cases for each op that it has no row for."""
    return table | {
        f"{op}-sample{i}": partial(draw, op, given)
        for i, (op, given) in enumerate(samples(batch))
        if op not in map(op_of, table)
    }


SMALL = {
    "bilinear_interaction-d16": pairs(13, 5, 16),
    "bilinear_interaction-d10": pairs(37, 4, 10),
    "bilinear_interaction-few-d10": pairs(7, 4, 10),
    "bilinear_interaction-wide": pairs(3, 4, 40),
    "bilinear_interaction-wide-two-tiles": pairs(33, 4, 40),
    "bilinear_interaction-few-each": pairs(5, 3, 40, kind="each", spare_matrix=True),
    "bilinear_interaction-each": pairs(70, 4, 10, kind="each"),
    "bilinear_interaction-spare-matrix": pairs(5, 3, 8, kind="each", spare_matrix=True),
    "bilinear_interaction-all": pairs(6, 4, 19, kind="all"),
    "bilinear_interaction-ones": pairs(1, 2, 1),
    "bilinear_interaction-no-pairs": pairs(3, 1, 4, kind="all"),
    "bilinear_interaction-empty": pairs(0, 3, 4),
    "bilinear_linear-interaction": pairs(9, 5, 10, 7),
    "bilinear_linear-each": pairs(5, 4, 8, 1, kind="each", spare_matrix=True, bias=False),
    "bilinear_linear-all": pairs(1, 4, 3, 6, kind="all"),
    "bilinear_linear-no-pairs": pairs(3, 1, 4, 2),
    "bilinear_linear-empty": pairs(0, 3, 4, 2),
    "bilinear_dot-d10": dots(9, 22, 10),
    "bilinear_dot-plain": dots(3, 19, 40, kind=None),
    "bilinear_dot-each": dots(19, 4, 8, kind="each", spare_matrix=True),
    "bilinear_dot-wide": dots(3, 3, 36),
    "bilinear_dot-wide-each": dots(2, 6, 120, kind="each"),
    "bilinear_dot-interaction": dots(67, 5, 10, kind="interaction"),
    "bilinear_dot-ones": dots(1, 2, 1),
    "bilinear_dot-no-pairs": dots(3, 1, 4),
    "bilinear_dot-empty": dots(0, 3, 4, kind="interaction"),
    "dense_layer-relu": layer(9, 10, 37),
    "dense_layer-linear": layer(5, 17, 3, activation="identity", bias=False),
    "dense_layer-gelu": layer(6, 4, 8, activation="gelu"),
    "dense_layer-gated": layer(7, 5, 8, 7, activation="gelu", scale=0.7),
    "dense_layer-groups": layer(11, 6, 8, 3, grouped=True),
    "dense_layer-ones": layer(1, 1, 1, 1, activation="sigmoid"),
    "dense_layer-empty": layer(0, 3, 4),
    "gated_mixture-tasks": mixture(6, 8, 136, 3),
    "gated_mixture-plain": mixture(5, 3, 10, scale=0.7),
    "gated_mixture-many": mixture(2, 35, 7, 6),
    "gated_mixture-ones": mixture(1, 1, 1, 1),
    "gated_mixture-empty": mixture(0, 4, 8, 2),
    "squeeze_excite-criteo": se(19, 39, 16, 13),
    "squeeze_excite-d10": se(18, 22, 10, 7, bias=True, activation="sigmoid", return_gates=True),
    "squeeze_excite-max": se(9, 17, 40, 5, bias=True, squeeze="max"),
    "squeeze_excite-max-short": se(5, 4, 3, 6, squeeze="max", activation="sigmoid"),
    "squeeze_excite-sum-wide": se(3, 5, 70, 21, squeeze="sum", activation="identity"),
    "squeeze_excite-d8": se(7, 70, 8, 50, bias=True, return_gates=True),
    "squeeze_excite-d4": se(35, 3, 4, 2, bias=True, activation="identity"),
    "squeeze_excite-ones": se(1, 1, 1, 1, bias=True, activation="sigmoid"),
    "squeeze_excite-empty": se(0, 4, 8, 2, bias=True, return_gates=True),
    "squeeze_excite_plus-d10": plus(53, 11, 10, 14),
    "squeeze_excite_plus-groups": plus(5, 3, 24, 19, groups=3, eps=0.1),
    "squeeze_excite_plus-pairs": plus(3, 2, 2, 4),
    "squeeze_excite_plus-large-weights": plus(3, 18, 40, 99, groups=1, norm=["norm_weight"]),
    "squeeze_excite_plus-ones": plus(1, 1, 1, 1, groups=1),
    "squeeze_excite_plus-empty": plus(0, 3, 4, 2),
    **{
        f"gate_multiply-{name}": gate((5, 37), (5, 37), activation=name)
        for name in ("identity", "relu", "sigmoid", "tanh", "gelu", "silu")
    },
    "gate_multiply-wide": gate((3, 320), (3, 320), activation="relu", scale=0.7),
    "gate_multiply-keys": gate((4, 7, 24), (4, 1, 24), activation="silu"),
    "gate_multiply-long-keys": gate((2, 131, 3), (2, 1, 3)),
    "gate_multiply-fields": gate((5, 39, 10), (5, 39, 1), activation="tanh", scale=1.0),
    "gate_multiply-fields-d16": gate((5, 7, 16), (5, 7, 1)),
    "gate_multiply-per-sample": gate((6, 300), (6, 1), activation="gelu"),
    "gate_multiply-one-row": gate((70, 24), (24,), activation="relu"),
    "gate_multiply-one-row-of-fields": gate((9, 5, 6), (1, 5, 1)),
    "gate_multiply-scalar-gate": gate((4, 3, 5), ()),
    "gate_multiply-groups": gate((70, 136), (3, 136), grouped=True, activation="relu"),
    "gate_multiply-many-groups": gate((45, 33), (50, 33), grouped=True, activation="silu"),
    "gate_multiply-group-keys": gate((150, 3, 8), (2, 1, 8), grouped=True),
    "gate_multiply-group-fields": gate((9, 5, 10), (9, 5, 1), grouped=True),
    "gate_multiply-heads": gate((3, 2, 5, 8), (3, 2, 1, 8)),
    "gate_multiply-alternating": gate((2, 3, 4, 5), (2, 1, 4, 1), activation="sigmoid"),
    "gate_multiply-group-alternating": gate((5, 3, 4, 2), (2, 3, 1, 2), grouped=True),
    "gate_multiply-vector": gate((21,), (21,)),
    "gate_multiply-scalars": gate((), ()),
    "gate_multiply-ones": gate((1, 1), (1, 1), grouped=True),
    "gate_multiply-empty": gate((0, 8), (3, 8), grouped=True),
    "masked_embedding-both": masked(
        (13, 11), 50, 16, 3, return_shared=True, temperature=3.0, scale=1.6
    ),
    "masked_embedding-d10": masked((9, 5), 30, 10, 2, padding_idx=-29, index_type=torch.int32),
    "masked_embedding-hot": masked((100, 2), 2, 4, 1, return_shared=True, temperature=200.0),
    "masked_embedding-bags": masked((4, 3, 5), 9, 40, 7, padding_idx=0, return_shared=True),
    "masked_embedding-hard": masked(
        (11, 4), 20, 8, 3, hard=True, return_shared=True, padding_idx=2
    ),
    "masked_embedding-sparse": masked(
        (7, 6), 12, 10, 2, sparse=True, padding_idx=3, return_shared=True
    ),
    "masked_embedding-sparse-hard": masked((23,), 40, 24, 4, sparse=True, hard=True, scale=2.0),
    "masked_embedding-ones": masked((1, 1), 1, 1, 1),
    "masked_embedding-empty": masked((0, 5), 6, 4, 2, return_shared=True),
    "mask_rows-both": rows((13, 6), 20, 16, 3, return_shared=True, temperature=3.0, scale=1.6),
    "mask_rows-bags": rows((4, 3, 5), 9, 10, 2, padding_idx=-2, index_type=torch.int32),
    "mask_rows-flat-hard": rows((23,), 7, 40, 4, hard=True, padding_idx=0),
    "mask_rows-empty": rows((0, 5), 6, 4, 2),
    "gate_penalties-k3": penalties(1100, 3, temperature=200.0, scale=1.6),
    "gate_penalties-k2": penalties(70, 2, scale=-0.5),
    "gate_penalties-k4": penalties(75, 4),
    "gate_penalties-k5": penalties(67, 5, temperature=3.0),
    "gate_penalties-k18": penalties(37, 18),
    "gate_penalties-ones": penalties(1, 1),
    "gate_penalties-empty": penalties(0, 3),
}

# Both sides of 16 in every blocked dimension. From 16 on, Triton may use tensor cores.
EDGES = {
    "bilinear_interaction-15": pairs(15, 3, 15),
    "bilinear_interaction-16": pairs(17, 17, 16, kind="each"),
    "bilinear_interaction-17": pairs(33, 3, 17, kind="all"),
    "bilinear_interaction-33": pairs(65, 3, 33),
    "bilinear_interaction-65": pairs(17, 4, 65),
    "bilinear_interaction-68-each": pairs(15, 4, 68, kind="each", spare_matrix=True),
    "bilinear_interaction-68-all": pairs(9, 3, 68, kind="all"),
    "bilinear_linear-15": pairs(31, 3, 15, 17),
    "bilinear_linear-16": pairs(33, 3, 16, 16, kind="each"),
    "bilinear_linear-17": pairs(47, 3, 17, 15, kind="all"),
    "bilinear_dot-15": dots(2, 15, 15),
    "bilinear_dot-16": dots(2, 17, 16),
    "bilinear_dot-17": dots(3, 18, 17),
    "bilinear_dot-17-by-pair": dots(33, 3, 17, kind="interaction"),
    "gated_mixture-12-tasks": mixture(4, 4, 64, 12),
    "gated_mixture-9-tasks": mixture(4, 8, 15, 9),
    "gated_mixture-8-tasks": mixture(2, 17, 17, 8),
    "gated_mixture-16": mixture(3, 16, 16, 16),
    "gated_mixture-narrow": mixture(2, 33, 8, 15),
    "gated_mixture-no-tasks": mixture(2, 15, 33),
    "squeeze_excite-15": se(15, 15, 15, 15, bias=True),
    "squeeze_excite-17": se(17, 17, 17, 17, squeeze="max", activation="sigmoid"),
    "squeeze_excite-8": se(16, 16, 8, 8, squeeze="sum"),
    "squeeze_excite_plus-15": plus(15, 15, 15, 15, groups=1),
    "squeeze_excite_plus-16": plus(16, 2, 32, 16, groups=16, norm=[]),
    "squeeze_excite_plus-17": plus(17, 3, 34, 17, norm=["norm_bias"]),
    "gate_multiply-17": gate((17, 17), (17, 17), activation="gelu"),
    "gate_multiply-15-keys": gate((17, 15, 17), (17, 1, 17)),
    "gate_multiply-17-keys": gate((15, 17, 8), (15, 1, 8)),
    "gate_multiply-15-fields": gate((17, 15, 17), (17, 15, 1)),
    "gate_multiply-17-fields": gate((15, 17, 8), (15, 17, 1)),
    "gate_multiply-8-groups": gate((15, 17), (8, 17), grouped=True),
    "gate_multiply-16-groups": gate((33, 15), (16, 15), grouped=True),
    "gate_multiply-17-groups": gate((33, 17), (17, 17), grouped=True),
    "masked_embedding-8": masked((15,), 15, 8, 7),
    "masked_embedding-17": masked((17, 3), 17, 17, 16, return_shared=True),
    "mask_rows-16": rows((16,), 16, 16, 15),
    "gate_penalties-8": penalties(15, 7),
    "gate_penalties-16": penalties(17, 15),
    "gate_penalties-17": penalties(16, 16),
}

# The largest sizes that every backend promises to take.
LARGEST = {
    "bilinear_interaction-largest": pairs(2, 3, 256),
    "gate_penalties-largest": penalties(70, 64),
    "gated_mixture-largest": mixture(2, 64, 40, 16),
    "squeeze_excite-largest": se(2, 512, 256, 512, bias=True, activation="sigmoid"),
    "squeeze_excite_plus-largest": plus(2, 3, 256, 512),
    "bilinear_dot-largest": dots(2, 3, 256, kind="interaction"),
    "bilinear_dot-most-fields": dots(1, 512, 4),
    "masked_embedding-largest": masked((5, 3), 9, 256, 64, return_shared=True),
}

# Enough for several threads, streamed stores and two-level sums. Too slow to simulate.
LARGE = {
    "bilinear_interaction-streamed": pairs(401, 39, 16),
    "bilinear_interaction-streamed-each": pairs(401, 39, 16, kind="each"),
    "bilinear_interaction-tall": pairs(70_000, 3, 3, kind="all"),
    "bilinear_interaction-few-shared-out": pairs(20, 39, 16),
    "bilinear_interaction-by-matrix": pairs(300, 7, 50),
    "bilinear_interaction-by-matrix-streamed": pairs(1300, 9, 64),
    "bilinear_interaction-kept": pairs(150, 5, 70),
    "bilinear_interaction-kept-few": pairs(2, 6, 64),
    "bilinear_interaction-wide-each": pairs(600, 5, 70, kind="each", spare_matrix=True),
    "bilinear_interaction-wide-all": pairs(300, 4, 64, kind="all"),
    "dense_layer-skipping": layer(2001, 300, 210),
    "dense_layer-skipping-groups": layer(3100, 260, 130, 8, grouped=True),
    "dense_layer-tall": layer(70_000, 20, 13, 1),
    "bilinear_linear-parts": pairs(2300, 5, 16, 64, kind="each"),
    "bilinear_linear-wide": pairs(300, 7, 64, 70),
    "squeeze_excite-lone-tile": se(3, 100, 10, 90, bias=True, return_gates=True),
    "squeeze_excite-lone-tile-max": se(9, 90, 3, 100, squeeze="max", activation="sigmoid"),
    "squeeze_excite-lone-tile-sum": se(1, 131, 8, 99, squeeze="sum", activation="identity"),
    "squeeze_excite-large-weights": se(300, 130, 5, 129, bias=True),
    "bilinear_linear-wide-all": pairs(300, 7, 70, 9, kind="all"),
    "bilinear_linear-small-wide": pairs(5, 4, 70, 9, kind="each"),
    "gate_multiply-scalar-gate-long": gate((100_003,), (), activation="silu"),
    "gate_multiply-repeated-fields": gate((1001, 7, 3), (1, 7, 1), activation="relu"),
    "gate_multiply-repeated-keys": gate((301, 5, 10), (1, 1, 10)),
    "gate_multiply-joined-lines": gate((1001, 3, 5), (1001, 3, 1), activation="tanh"),
    "gate_multiply-narrow": gate((3001, 3), (3001, 3)),
    "gate_multiply-lone-sample": gate((1, 300, 200), (1, 300, 1)),
    "gate_multiply-lone-sequence": gate((1, 300, 200), (1, 1, 200)),
    "gate_multiply-lone-row": gate((1, 5000), (1, 5000)),
    "bilinear_interaction-512-fields": pairs(2, 512, 2),
    "bilinear_linear-streamed": pairs(1001, 22, 10, 70),
    "gated_mixture-streamed": mixture(2800, 8, 256, 3),
    "gated_mixture-tall": mixture(70_000, 2, 3),
    "squeeze_excite-streamed": se(8200, 39, 16, 13, bias=True),
    "squeeze_excite-tall": se(70_000, 3, 10, 4, squeeze="max", activation="sigmoid"),
    "squeeze_excite_plus-criteo": plus(4099, 39, 16, 52),
    "squeeze_excite_plus-tall": plus(70_000, 2, 4, 3),
    "squeeze_excite_plus-tall-large-weights": plus(8200, 9, 64, 440),
    "squeeze_excite_plus-most-fields": plus(2, 512, 256, 8),
    "bilinear_dot-criteo": dots(4099, 39, 16),
    "bilinear_dot-tall": dots(70_000, 3, 3, kind="each"),
    "bilinear_dot-tall-by-pair": dots(70_000, 3, 3, kind="interaction"),
    "bilinear_dot-many-matrices": dots(130, 39, 16, kind="interaction"),
    "bilinear_dot-widest": dots(40, 512, 260),
    "gate_multiply-streamed": gate((4099, 1027), (4099, 1027), activation="gelu"),
    "gate_multiply-streamed-groups": gate((4099, 1024), (8, 1024), grouped=True, activation="relu"),
    "gate_multiply-streamed-keys": gate((1400, 50, 64), (1400, 1, 64)),
    "gate_multiply-streamed-fields": gate((7000, 39, 16), (7000, 39, 1)),
    "gate_multiply-tall": gate((70_000, 6), (1, 6)),
    "gate_multiply-uncached-groups": gate((900, 300), (1000, 300), grouped=True),
    "masked_embedding-streamed": masked((7000, 39), 300_000, 16, 3, zipf=True, return_shared=True),
    "mask_rows-streamed": rows((7000, 39), 300_000, 16, 3, zipf=True, padding_idx=0),
    "gate_penalties-streamed": penalties(1_100_003, 3),
    "gate_penalties-tall": penalties(70_001, 4),
    "masked_embedding-tall": masked((70_000, 2), 3, 10, 2, padding_idx=1),
    "masked_embedding-tall-sparse": masked((70_000,), 5000, 10, 2, sparse=True, padding_idx=1),
}

# The benchmarks' shapes, for the tests that read compiled code. It does not depend on B or V.
BENCH = {
    "bilinear_interaction-bench": pairs(64, 39, 16),
    "gate_penalties-bench": penalties(1000, 3),
    "mask_rows-bench": rows((64, 39), 1000, 16, 3, return_shared=True),
    "gated_mixture-bench": mixture(64, 8, 256, 3),
    "squeeze_excite-bench": se(64, 39, 16, 13),
    "squeeze_excite_plus-bench": plus(64, 39, 16, 52),
    "bilinear_dot-bench": dots(64, 39, 16),
    "gate_multiply-bench": gate((64, 1024), (64, 1024), activation="relu"),
    "gate_multiply-bench-groups": gate((64, 1024), (8, 1024), grouped=True, activation="relu"),
    "masked_embedding-bench": masked((64, 39), 1000, 16, 3, return_shared=True),
}

SMALL = with_every_op(SMALL, 9)
LARGE = with_every_op(LARGE, 70_000)
ALL = SMALL | EDGES | LARGEST | LARGE | BENCH

# One case for each way through the machinery, for the tests of the promises.
TYPICAL = {
    name: SMALL[name]
    for name in (
        "bilinear_interaction-d10",
        "bilinear_linear-interaction",
        "dense_layer-relu",
        "dense_layer-groups",
        "gated_mixture-tasks",
        "squeeze_excite-d10",
        "squeeze_excite-max-short",
        "squeeze_excite_plus-d10",
        "bilinear_dot-d10",
        "gate_multiply-groups",
        "gate_multiply-gelu",
        "gate_multiply-keys",
        "masked_embedding-both",
        "masked_embedding-d10",
        "masked_embedding-hard",
        "mask_rows-bags",
        "gate_penalties-k2",
    )
}
TYPICAL |= {name: build for name, build in SMALL.items() if op_of(name) not in map(op_of, TYPICAL)}
ONE_PER_OP = list({op_of(name): name for name in reversed(TYPICAL)}.values())
