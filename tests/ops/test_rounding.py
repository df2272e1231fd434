"""Updates to a half-precision weight add up as in float32, on average and repeatably."""

import pytest
import torch
from support import assert_identical
from torch import nn

import gatekern
from gatekern._diagnostics.accuracy import sparse
from gatekern.ops.rounding import round_into
from gatekern.optim import RowwiseAdagrad, TableAdam

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def rounded(values, dtype, step=1):
    weight = torch.empty_like(values, dtype=dtype)
    round_into(weight, values, torch.tensor(step, dtype=torch.int32, device=values.device))
    return weight.cpu()


def neighbours(x, dtype):
    near = x.to(dtype)
    below = torch.where(near > x, near.nextafter(near.new_tensor(-torch.inf)), near)
    above = torch.where(near < x, near.nextafter(near.new_tensor(torch.inf)), near)
    return below, above


@halves
def test_a_value_goes_to_a_neighbour_and_every_backend_draws_alike(device, dtype):
    x = torch.randn(1003) * 10.0 ** torch.randint(-9, 4, (1003,))
    got = rounded(x.to(device), dtype)
    below, above = neighbours(x, dtype)
    assert ((got == below) | (got == above)).all()
    assert 0.15 < (got != x.to(dtype)).float().mean() < 0.3  # a quarter, but for the tiniest
    with gatekern.use_backend("reference"):
        assert torch.equal(got, rounded(x, dtype))


@halves
def test_a_value_that_fits_is_kept(device, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    all_ones = torch.tensor([-1, 2**31 - 1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    x = torch.cat([every.float(), all_ones])
    got = rounded(x.to(device), dtype).float()
    torch.testing.assert_close(got, x, rtol=0, atol=0, equal_nan=True)


@halves
@pytest.mark.parametrize("value", [1.0002, -0.99995, 3e-6, -1e-8, 6.1e-5])
def test_each_element_is_right_on_average_over_the_steps(dtype, value):
    x, steps = torch.full((8,), value), 1000
    below, above = (t.double() for t in neighbours(x, dtype))
    share = (x - below) / (above - below)
    found = sum(rounded(x, dtype, step) == above for step in range(steps)) / steps
    assert ((found - share).abs() < 4 * (share * (1 - share) / steps).sqrt()).all()


def trained(rule, dtype, device, is_sparse, steps):
    """Each update is under half of the spacing at 1, in either dtype."""
    table = nn.Parameter(torch.ones(5, 64, dtype=dtype, device=device))
    optimizer = rule([table], 2e-4)
    for _ in range(steps):
        grad = sparse(torch.tensor([4, 0, 2, 3]), -torch.ones(4, 64), table)
        table.grad = grad if is_sparse else grad.float().to_dense().to(dtype)
        optimizer.step()
    return table.detach().cpu().double() - 1


@halves
@pytest.mark.parametrize("is_sparse", [True, False], ids=["table", "dense"])
@pytest.mark.parametrize("rule", [TableAdam, RowwiseAdagrad])
def test_small_updates_add_up(device, rule, dtype, is_sparse):
    moved = trained(rule, dtype, device, is_sparse, 60)
    with gatekern.use_backend("reference"):
        expected = trained(rule, torch.float64, "cpu", is_sparse, 60)
    assert not moved[1].any()
    assert abs(moved.mean() - expected.mean()) < 0.05 * expected.mean()
    assert_identical({"": moved}, {"": trained(rule, dtype, device, is_sparse, 60)})


def test_a_bfloat16_row_moves_as_far_as_it_should():
    """Rounded to the nearest, it would stop at 0.5."""
    table = nn.Parameter(torch.zeros(1, 64, dtype=torch.bfloat16))
    optimizer = TableAdam([table], 1e-3)
    table.grad = sparse(torch.tensor([0]), -torch.ones(1, 64), table)
    for _ in range(1500):
        optimizer.step()
    assert table.float().mean().item() == pytest.approx(1.5, rel=0.01)
    assert ((table - 1.5).abs() < 0.35).all()
