"""Small cases worked out on paper. They pin the references, and every backend with them."""

import math

import pytest
import torch

import gatekern

LN3 = math.log(3)  # sigmoid(LN3) = 3/4, and its slope is 3/16


def leaves(device, *values):
    return [torch.tensor(v, dtype=torch.float32, device=device, requires_grad=True) for v in values]


def assert_is(actual, expected):
    expected = torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=2e-6, atol=1e-7)


def test_squeeze_excite(device):
    x, w1, w2 = leaves(device, [[[1, 3], [2, 6]]], [[1, 0.5]], [[0.5], [-1]])
    out, gates = gatekern.squeeze_excite(x, w1, w2, return_gates=True)
    # z = (2, 4), hidden = 4, gates = relu(2, -4).
    assert_is(gates, [[2, 0]])
    assert_is(out, [[[2, 6], [0, 0]]])
    assert not gates.requires_grad
    out.sum().backward()
    # The logits get (4, 0), hidden gets 2, z gets (2, 1), and each x half of that.
    assert_is(w2.grad, [[16], [0]])
    assert_is(w1.grad, [[4, 8]])
    assert_is(x.grad, [[[3, 3], [0.5, 0.5]]])


def test_tied_maxima_share_the_gradient(device):
    x, w1, w2, b1, b2 = leaves(device, [[[2, 2, -1]]], [[1]], [[2]], [1], [-3])
    out = gatekern.squeeze_excite(x, w1, w2, b1, b2, squeeze="max", activation="identity")
    # z = 2, hidden = 3, gate = 3. The gate gets 3, and z gets 6.
    assert_is(out, [[[6, 6, -3]]])
    out.sum().backward()
    assert_is(x.grad, [[[6, 6, 3]]])
    assert_is(torch.cat([t.grad.flatten() for t in (w1, w2, b1, b2)]), [12, 9, 6, 3])


@pytest.mark.parametrize(("b1", "b2", "gate", "db2"), [(-3, 1, 1, 3), (0, -3, 0, 0)])
def test_a_relu_at_exactly_zero_passes_no_gradient(device, b1, b2, gate, db2):
    x, w1, w2, b1, b2 = leaves(device, [[[1, 2]]], [[1]], [[1]], [b1], [b2])
    gatekern.squeeze_excite(x, w1, w2, b1, b2, squeeze="sum").sum().backward()
    assert_is(x.grad, [[[gate, gate]]])
    assert_is(torch.cat([t.grad.flatten() for t in (w1, w2, b1, b2)]), [0, 0, 0, db2])


def test_gate_multiply_with_groups(device):
    h, z = leaves(device, [[4, -1], [0, 2], [8, 16]], [[LN3, 0], [5, 5], [0, -LN3]])
    group = torch.tensor([0, 2, 0], device=device)
    out = gatekern.gate_multiply(h, z, group=group, activation="relu")
    assert_is(out, [[6, 0], [0, 1], [12, 16]])
    out.sum().backward()
    assert_is(h.grad, [[1.5, 0], [0, 0.5], [1.5, 1]])
    assert_is(z.grad, [[12 * 3 / 8, 16 / 2], [0, 0], [0, 2 * 3 / 8]])


@pytest.mark.parametrize(
    ("activation", "h", "value", "slope"),
    [
        ("sigmoid", LN3, 3 / 4, 3 / 16),
        ("tanh", LN3, 4 / 5, 9 / 25),
        ("gelu", 1, 0.8413447461, 0.8413447461 + 0.2419707245),
        ("silu", LN3, 3 / 4 * LN3, 3 / 4 + 3 / 16 * LN3),
    ],
)
def test_activations(device, activation, h, value, slope):
    h, z = leaves(device, [h], [0])
    out = gatekern.gate_multiply(h, z, activation=activation)
    out.backward()
    assert_is(torch.cat([out, h.grad, z.grad]), [value, slope, value / 2])


def lookup(device, gates, threshold, **options):
    """Id 0, whose row is (1, 2), once in scenario 1. Id 1 is never looked up."""
    weight, gates, threshold = leaves(device, [[1, 2], [5, 5]], [gates, [1, 1, 1]], [threshold])
    ids, scenario = torch.tensor([0], device=device), torch.tensor([1], device=device)
    return (
        gatekern.masked_embedding(ids, scenario, weight, gates, threshold, **options),
        weight,
        gates,
        threshold,
    )


def test_straight_through_above_the_threshold(device):
    out, weight, gates, threshold = lookup(device, [LN3, 9, -LN3], 0.5)
    # s = 3/4 and o = 1/4, so the mask is s. dm = <(2, 3), (1, 2)> = 8.
    assert_is(out, [[0.75, 1.5]])
    out.backward(torch.tensor([[2.0, 3.0]], device=device))
    assert_is(weight.grad, [[1.5, 2.25], [0, 0]])
    assert_is(gates.grad, [[8 * (1 + 0.75 - 0.25) * 3 / 16, 0, 0], [0, 0, 0]])
    assert_is(threshold.grad, [-8 * (0.75 - 0.25)])


@pytest.mark.parametrize("threshold", [0.9, 0.5], ids=["below", "tie"])
def test_at_or_below_the_threshold_only_the_own_gate_learns(device, threshold):
    out, _, gates, threshold = lookup(device, [0, 9, -LN3], threshold)
    assert_is(out, [[0.25, 0.5]])
    out.backward(torch.tensor([[2.0, 3.0]], device=device))
    assert_is(gates.grad, [[0, 0, 8 * 3 / 16], [0, 0, 0]])
    assert_is(threshold.grad, [0])


def test_the_shared_result_with_temperature_and_scale(device):
    (out, shared), weight, gates, threshold = lookup(
        device, [-LN3 / 2, 9, LN3 / 2], 2, temperature=2, scale=4, return_shared=True
    )
    # s = 1 and o = 3, so the mask is o. Each gate's slope is 4 * 2 * 3/16.
    assert_is(torch.cat([out, shared]), [[3, 6], [1, 2]])
    assert_is(
        torch.autograd.grad(shared.sum(), gates, retain_graph=True)[0], [[4.5, 0, 0], [0, 0, 0]]
    )
    (out + 10 * shared).sum().backward()
    assert_is(weight.grad, [[13, 13], [0, 0]])
    assert_is(gates.grad, [[45, 0, 4.5], [0, 0, 0]])
    assert_is(threshold.grad, [0])


@pytest.mark.parametrize(
    ("logits", "mask", "shared_mask"),
    [([1, -1, -1], 2, 2), ([-1, -1, 1], 2, 0), ([-1, 1, -1], 0, 0), ([0, 0, 0], 0, 0)],
)
def test_hard_gates(device, logits, mask, shared_mask):
    (out, shared), weight, gates, threshold = lookup(
        device, logits, 5, hard=True, scale=2, return_shared=True
    )
    assert_is(torch.cat([out, shared]), [[mask, 2 * mask], [shared_mask, 2 * shared_mask]])
    out.sum().backward()
    assert_is(weight.grad, [[mask, mask], [0, 0]])
    assert gates.grad is None
    assert threshold.grad is None


def test_padding_gives_and_takes_nothing(device):
    out, weight, gates, threshold = lookup(device, [math.nan] * 3, 0.5, padding_idx=-2)
    assert_is(out, [[0, 0]])
    out.backward(torch.full_like(out, math.nan))
    assert_is(torch.cat([t.grad.flatten() for t in (weight, gates, threshold)]), [0] * 11)


def test_mask_rows_masks_each_position_and_sums_an_ids_gradients(device):
    rows, gates, threshold = leaves(device, [[1, 2], [10, 20]], [[1, 1, 1], [LN3, 9, -LN3]], [0.5])
    ids = torch.tensor([1, 1], device=device)
    out = gatekern.mask_rows(rows, ids, ids, gates, threshold)
    assert_is(out, [[0.75, 1.5], [7.5, 15]])
    out.sum().backward()  # dm is 3 and 30
    assert_is(rows.grad, [[0.75, 0.75], [0.75, 0.75]])
    assert_is(gates.grad, [[0, 0, 0], [33 * 1.5 * 3 / 16, 0, 0]])
    assert_is(threshold.grad, [-33 * 0.5])


def test_gate_penalties(device):
    # The gates are (2, 3, 1, 2) and (2, 2, 2, 2). Their slopes are 2 at a logit of 0, else 3/2.
    (gates,) = leaves(device, [[0, LN3 / 2, -LN3 / 2, 0], [0, 0, 0, 0]])
    l1, orthogonality = gatekern.gate_penalties(gates, temperature=2, scale=4)
    assert_is(l1, [4, 5, 3, 4])
    assert_is(orthogonality, (3 + 6 + 2) + 12)
    (alone,) = torch.autograd.grad(orthogonality, gates, retain_graph=True)
    assert_is(alone, [[0, 1.5 * 3, 1.5 * 5, 2 * 4], [0, 8, 8, 8]])
    assert_is(torch.autograd.grad(l1[1], gates)[0], [[0, 1.5, 0, 0], [0, 2, 0, 0]])


def test_a_saturated_gate_keeps_its_gradient(device):
    out, _, gates, _ = lookup(device, [-1, 0, 0.25], 0.5, temperature=200)
    out.sum().backward()
    assert gates.grad[0, 2].item() == pytest.approx(3 * 200 * math.exp(-50), rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("kind", "weight", "pairs", "dweight"),
    [
        ("all", [[2]], [12, 20, 30], [[31]]),
        ("each", [[[2]], [[3]]], [12, 20, 45], [[[16]], [[15]]]),
        ("each", [[[2]], [[3]], [[7]]], [12, 20, 45], [[[16]], [[15]], [[0]]]),
        ("interaction", [[[2]], [[3]], [[4]]], [12, 30, 60], [[[6]], [[10]], [[15]]]),
    ],
)
def test_which_pair_takes_which_matrix(device, kind, weight, pairs, dweight):
    x, weight = leaves(device, [[[2], [3], [5]]], weight)
    out = gatekern.bilinear_interaction(x, weight, kind=kind)
    assert_is(out[0, :, 0], pairs)
    out.sum().backward()
    assert_is(weight.grad, dweight)


def test_bilinear_linear_multiplies_the_left_field_from_the_left(device):
    x, weight, dense, bias = leaves(device, [[[1, 2], [3, 4]]], [[[1, 2], [0, 1]]], [[1, 10]], [5])
    out = gatekern.bilinear_linear(x, weight, dense, bias)
    # x_0 W = (1, 4), so the pair is (3, 16). Its gradient is (1, 10), and that of x_0 W is (3, 40).
    assert_is(out, [[168]])
    out.sum().backward()
    assert_is(x.grad, [[[83, 40], [1, 40]]])
    assert_is(weight.grad, [[[3, 40], [6, 80]]])
    assert_is(torch.cat([dense.grad[0], bias.grad]), [3, 16, 1])


def test_dense_layer_passes_nothing_back_through_a_unit_at_zero(device):
    x, weight, bias, z = leaves(
        device, [[1, 0]], [[2, 7], [1, 5], [-3, 1]], [1, -1, 0], [[LN3, 0, 0]]
    )
    # The units are at (3, 0, -3), and the first one's gate is 3/2.
    for gate, gain in ((None, 1), (z, 1.5)):
        out = gatekern.dense_layer(x, weight, bias, gate)
        assert_is(out, [[3 * gain, 0, 0]])
        dx, dweight, dbias = torch.autograd.grad(out.sum(), [x, weight, bias])
        assert_is(dx, [[2 * gain, 7 * gain]])
        assert_is(dweight, [[gain, 0], [0, 0], [0, 0]])
        assert_is(dbias, [gain, 0, 0])


def test_gated_mixture(device):
    experts, z, logits = leaves(device, [[[8], [16]]], [[LN3, 0]], [[[0, LN3]]])
    # The gates are (3/2, 1) and the softmax is (1/4, 3/4).
    assert_is(gatekern.gated_mixture(experts, z), [[28]])
    out = gatekern.gated_mixture(experts, z, logits)
    assert_is(out, [[[15]]])
    out.sum().backward()
    assert_is(experts.grad, [[[3 / 8], [3 / 4]]])
    assert_is(z.grad, [[2 * 3 / 8, 12 / 2]])
    assert_is(logits.grad, [[[(12 - 15) / 4, (16 - 15) * 3 / 4]]])
