"""Extreme values, NaN and rounding."""

import math

import pytest
import torch
from support import AT_FULL_SPEED, assert_accurate, on
from tables import SMALL, TYPICAL, dots, gate, masked, pairs, penalties, plus, rows, se

import gatekern
from gatekern._diagnostics.accuracy import evaluate, random_gradients
from gatekern.ops.gate_multiply import ACTIVATIONS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "logits"),
    [
        *[(f"gate_multiply-{a}", ["h", "z"]) for a in ACTIVATIONS],
        ("gate_multiply-groups", ["z"]),
        ("squeeze_excite-d10", ["b2"]),
        ("gated_mixture-tasks", ["z", "task_logits"]),
        ("masked_embedding-hot", ["gates"]),
        ("gate_penalties-k2", ["gates"]),
    ],
)
def test_huge_logits_stay_finite(device, name, logits, dtype):
    case = SMALL[name](types=(dtype, dtype))
    for key in logits:
        case.tensors[key].sign_().mul_(1e4)
    case = case.to(device).learning()
    outcome, grads = evaluate(case)
    assert all(t.isfinite().all() for t in outcome.values())
    assert_accurate(case, outcome, grads)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", [1e-6, 0.2, 0.3, 2, 6])
@pytest.mark.parametrize("sign", [-1, 1])
def test_kernels_keep_relative_accuracy_along_each_activation(fused_device, activation, size, sign):
    case = gate((1, 64), (1, 64), activation=activation)()
    case.tensors["h"][:] = sign * size * torch.linspace(0.9, 1.1, 64)
    case.tensors["z"].add_(sign * 30)
    assert_accurate(case.to(fused_device).learning())


def test_a_saturated_or_masked_softmax_keeps_its_gradient(fused_device):
    case = SMALL["gated_mixture-tasks"]()
    case.tensors["task_logits"][..., 2] += 20
    case.tensors["task_logits"][..., 5] = -math.inf
    assert_accurate(case.to(fused_device).learning())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", ["masked_embedding", "mask_rows"])
def test_a_closing_gate_hands_on_no_subnormals(op, dtype):
    """The gate is 1e-37, so a weight of 1 gives a normal number and one of 0.01 does not."""
    weight = torch.tensor([[1, 0.01, -0.01, -1, math.inf] * 7], dtype=dtype, requires_grad=True)
    ids = torch.zeros(1, dtype=torch.int64)
    first = (ids, ids, weight) if op == "masked_embedding" else (weight, ids, ids)
    with gatekern.use_backend("cpu"):
        rows = getattr(gatekern, op)(
            *first, torch.full((1, 2), -85.0), torch.tensor([0.5]), return_shared=True
        )
        rows[0].backward(torch.ones_like(weight))
    gate = math.exp(-85)
    expected = torch.tensor([[gate, 0, 0, -gate, math.inf] * 7], dtype=dtype)
    close = {"rtol": 1e-5, "atol": 0}
    torch.testing.assert_close(rows, (expected, expected), **close)
    torch.testing.assert_close(weight.grad, torch.full_like(weight, gate), **close)


@pytest.mark.parametrize("winner", [0.0, 0.15], ids=["undecided", "saturated"])
def test_penalties_late_in_a_search(device, winner):
    """One own gate per id dwarfs the others, so a square of sums would lose every digit."""
    case = penalties(50, 4, temperature=200.0)()
    case.tensors["gates"].sub_(0.15).scatter_(1, torch.randint(1, 5, (50, 1)), winner)
    case = case.to(device).learning()
    assert_accurate(
        case, *evaluate(case, lambda r: [torch.zeros_like(r[0]), torch.ones_like(r[1])])
    )


@pytest.mark.parametrize("logits", [[0.3, 0.3, 0.3], [0.1, 0.2, -0.1]])
@on([*AT_FULL_SPEED, "reference"], "device")
def test_penalties_of_ten_million_rows(device, logits):
    row = torch.tensor([logits])
    got = gatekern.gate_penalties(row.to(device).repeat(10**7, 1), temperature=50.0)
    g = torch.sigmoid(50 * row[0].double())
    expected = 10**7 * g, 10**7 * g[1] * g[2]
    torch.testing.assert_close(
        got, expected, rtol=1e-5, atol=0, check_dtype=False, check_device=False
    )


@pytest.mark.parametrize("name", [*TYPICAL, "gate_multiply-relu", "gate_multiply-many-groups"])
def test_nan_reaches_what_it_reaches_in_the_formula(fused_device, name):
    for key, t in SMALL[name]().tensors.items():
        if not t.is_floating_point():
            continue
        case = SMALL[name]()
        index = case.tensors.get({"weight": "ids", "gates": "ids", "z": "group"}.get(key))
        row = 0 if index is None else index.flatten()[0]
        case.tensors[key].view(len(t), -1)[row, 0] = math.nan
        got, _ = evaluate(case.to(fused_device).learning())
        with gatekern.use_backend("reference"):
            expected, _ = evaluate(case.learning())
        assert expected["result 0"].isnan().any() or case.options.get("hard")
        for part, value in expected.items():
            if value is not None:
                assert torch.equal(got[part].isnan().cpu(), value.isnan()), (key, part)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_is_read_exactly_and_results_round_to_nearest(device, dtype):
    h = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(64, -1)
    for scale in (2.0, 3.0, 0.7):
        out = gatekern.gate_multiply(h.to(device), torch.zeros(1, 1, device=device), scale=scale)
        expected = (h.float() * (scale / 2)).to(dtype)
        torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


SUMS_OVER_THE_BATCH = {
    "a gate": gate((600, 3), (1, 3)),
    "a group": gate((600, 3), (1, 3), grouped=True),
    "a row": masked((600,), 1, 8, 1),
    "a sparse row": masked((600,), 1, 8, 1, sparse=True),
    "a looked-up row's gate": rows((600,), 1, 8, 1),
    "SENet": se(600, 2, 8, 2, bias=True, activation="sigmoid"),
    "SENet+": plus(600, 2, 8, 2),
    "a matrix": pairs(600, 3, 16, kind="all"),
    "a dense layer": pairs(600, 3, 16, 2),
    "a dot's matrix": dots(600, 3, 8, kind="each"),
}


@pytest.mark.parametrize("name", SUMS_OVER_THE_BATCH)
def test_a_bfloat16_gradient_grows_past_256_like_terms(device, name):
    """A running sum in bfloat16 stops there."""
    case = SUMS_OVER_THE_BATCH[name](types=(torch.bfloat16, torch.bfloat16))
    for key in {"x", "h", "rows"} & case.tensors.keys():
        case.tensors[key][1:] = case.tensors[key][0]
    case = case.to(device).learning()
    alike = [g[:1].expand_as(g) for g in random_gradients(case())]
    assert_accurate(case, *evaluate(case, lambda _: alike))
