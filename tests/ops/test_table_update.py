"""The table optimizers' kernels, on every backend."""

import copy
import math

import pytest
import torch
from support import ON_THE_HOST, assert_identical, on, on_gpu_backends, simulated
from torch import nn
from torch.testing import assert_close

from gatekern._diagnostics import accuracy
from gatekern._diagnostics.accuracy import sparse
from gatekern.ops import sums
from gatekern.optim import RowwiseAdagrad, TableAdam
from gatekern.runtime import checks, plans

both = pytest.mark.parametrize("rule", [TableAdam, RowwiseAdagrad])


def assert_follows_the_formula(*arguments, **options):
    errors = accuracy.measure_optimizer(*arguments, **options)
    assert errors
    assert [error for error in errors if not error.ok] == []


@pytest.mark.every_triton
@both
@pytest.mark.parametrize("width", [1, 10, 16, 131])
def test_any_width(device, rule, width):
    assert_follows_the_formula(rule, torch.float32, device, 150, width)


@pytest.mark.parametrize(
    ("rule", "dtype"), [(TableAdam, torch.bfloat16), (RowwiseAdagrad, torch.float16)]
)
def test_half_precision(device, rule, dtype):
    assert_follows_the_formula(rule, dtype, device, 150, 16)


@pytest.mark.every_triton
@on_gpu_backends
def test_a_row_that_spans_many_chunks(fused_device, monkeypatch):
    monkeypatch.setattr(sums, "SORTED_CHUNK", 4)
    assert_follows_the_formula(RowwiseAdagrad, torch.float32, fused_device, 299, 6)
    plans.clear()


@pytest.mark.parametrize(("beta", "steps"), [(0.999, 400), (0.9, 400), (0.0, 20)])
def test_table_adam_is_dense_adam_without_momentum(device, beta, steps):
    """Row i comes in one step of about 2^i, so the last ones wait for hundreds."""
    ours = nn.Parameter(torch.zeros(9, 10, device=device))
    dense = nn.Parameter(ours.detach().double().cpu())
    pair = TableAdam([ours], betas=(0.9, beta)), torch.optim.Adam([dense], betas=(0.0, beta))
    for step in range(steps):
        present = (torch.rand(9) < 0.5 ** torch.arange(9)).nonzero().flatten()
        index = torch.tensor([8, 7, 8]) if step in (1, steps - 1) else present.repeat(3)[:3]
        values = torch.randn(len(index), 10) * 10.0 ** -(step // 100)
        ours.grad = sparse(index, values, ours)
        dense.grad = torch.zeros_like(dense).index_add(0, index, values.double())
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = 0.01 * (1.1 + math.sin(step / 7))
            optimizer.step()
    assert ((ours.cpu() - dense).norm(dim=1) <= 2e-6 * dense.norm(dim=1)).all()


@pytest.mark.every_triton
@both
def test_kernels_read_an_lr_tensor_at_each_step(device, rule):
    found = []
    for lr in (0.5, torch.tensor([0.5], device=device)):
        params = [nn.Parameter(torch.ones(5, 16, device=device)) for _ in range(2)]
        optimizer = rule(params, lr, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            params[0].grad = sparse(torch.tensor([step, 4]), torch.ones(2, 16), params[0])
            params[1].grad = params[0].grad.to_dense()
            optimizer.step()
            scheduler.step()
        found.append(params)
    assert lr.item() == 0.0625
    assert_close(*found)


def stepped(rule, table, *grads, **options):
    table = nn.Parameter(table.clone())
    optimizer = rule([table], **options)
    for grad in grads:
        table.grad = grad
        optimizer.step()
    return {"table": table.detach(), **optimizer.state[table]}


@pytest.mark.parametrize(
    "form",
    ["coalesced", "transposed", "sliced", "expanded", "strided index", "by element", "3-D", "1-D"],
)
def test_any_form_of_sparse_gradient(device, form):
    shape = {"3-D": (7, 2, 5), "1-D": (7,)}.get(form, (7, 10))
    table, index = torch.randn(shape, device=device), torch.tensor([5, 1, 5, 0], device=device)
    values = torch.randn(4, *shape[1:], device=device)
    if form == "transposed":
        values = values.T.contiguous().T
    elif form == "sliced":
        values = torch.randn(4, 13, device=device)[:, 1:11]
    elif form == "expanded":
        values = values[0, 0].expand(4, 10)
    elif form == "strided index":
        index = index.repeat_interleave(2)[::2]
    grad = sparse(index, values, table)
    plain = sparse(index.contiguous(), values.contiguous().view(4, -1), table.view(7, -1))
    if form in ("coalesced", "by element"):
        grad = grad.coalesce() if form == "coalesced" else grad.to_dense().to_sparse()
    before = grad.clone()
    got = stepped(TableAdam, table, grad, eps=1.0, lr=1.0)
    expected = stepped(TableAdam, table.view(7, -1), plain, eps=1.0, lr=1.0)
    assert_close(got["table"].view(7, -1), expected["table"])
    assert_close(grad.to_dense(), before.to_dense(), rtol=0, atol=0)


@both
def test_rows_without_a_gradient_are_left_alone(device, rule):
    """Row 2 comes as padding does on a GPU, and row 3's terms cancel."""
    table, values = torch.randn(5, 10, device=device), torch.randn(4, 10, device=device)
    values[0], values[1] = 0, -values[3]
    index = torch.tensor([2, 3, 4, 3], device=device)
    grads = sparse(index[:0], values[:0], table), sparse(index, values, table)
    found = stepped(rule, table, *grads, weight_decay=0.5, eps=0.0, max_grad_norm=1.0)
    assert torch.equal(found["table"][:4], table[:4])
    assert (found["table"][4] != table[4]).all()
    assert found["table"].isfinite().all()
    assert found["step"] == 2


def test_nan_reaches_its_own_row_alone(device):
    table, values = torch.randn(5, 10, device=device), torch.randn(3, 10, device=device)
    values[1, 4] = math.nan
    grad = sparse(torch.tensor([0, 2, 3]), values, table)
    assert stepped(TableAdam, table, grad)["table"].isnan().nonzero().tolist() == [[2, 4]]


@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1])
@on(ON_THE_HOST, "device")  # a GPU asserts
def test_a_bad_index_updates_no_parameter(device, bad):
    params = [nn.Parameter(torch.randn(5, 10)) for _ in range(3)]
    optimizer = TableAdam([{"params": p} for p in params])
    params[0].grad = torch.randn(5, 10)
    for p in params[1:]:
        p.grad = sparse(torch.tensor([1, 2]), torch.randn(2, 10), p)
    optimizer.step()
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    params[2].grad = sparse(torch.tensor([1, bad]), torch.randn(2, 10), params[2])
    with pytest.raises(IndexError, match=rf"index holds {bad}, outside the range \[0, 5\)"):
        optimizer.step()
    assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@both
@pytest.mark.usefixtures("_threads")
def test_a_hot_row_is_accurate_and_threads_change_nothing(fused_device, rule):
    count = 3000 if simulated() else 200_000
    index = torch.randint(3000, (count,)) * (torch.rand(count) < 0.3)
    table, values = torch.zeros(3000, 10, device=fused_device), torch.rand(count, 10)
    grad = sparse(index, values, table)
    found = stepped(rule, table, grad, lr=1e12, eps=1e12)  # the update is the gradient
    expected = torch.zeros(3000, 10).double().index_add(0, index, values.double())
    assert_close(-found["table"].double().cpu(), expected, rtol=2e-6, atol=0)
    torch.set_num_threads(1)
    assert_identical(found, stepped(rule, table, grad, lr=1e12, eps=1e12))


@pytest.mark.every_triton
@pytest.mark.needs("no GPU")
@pytest.mark.parametrize("fused_device", ["triton"], indirect=True)
def test_the_device_asserts_before_it_updates(fused_device, monkeypatch):
    monkeypatch.setattr(checks, "in_range", lambda *_: None)  # as for a GPU tensor
    table = nn.Parameter(torch.ones(5, 10))
    table.grad = sparse(torch.tensor([1, 2**32 + 1]), torch.ones(2, 10), table)
    with pytest.raises(RuntimeError, match="a sparse gradient's index is out of range"):
        TableAdam([table]).step()
    assert (table == 1).all()
