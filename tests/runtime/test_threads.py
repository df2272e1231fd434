"""Threads, forks and repeatability on the CPU."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_accurate, assert_identical
from tables import gate, layer, masked, mixture, pairs, penalties, rows, se, with_every_op
from torch.utils.checkpoint import checkpoint

import gatekern
from gatekern._diagnostics.accuracy import evaluate
from gatekern.ops.common import add_at
from gatekern.ops.gate_multiply import GateMultiply, op
from gatekern.runtime import selection
from gatekern.runtime.selection import forced_backend

pytestmark = pytest.mark.usefixtures("_threads")
THREADED = {
    "bilinear_interaction": pairs(301, 12, 10),
    "bilinear_linear": pairs(301, 12, 16, 70, kind="all"),
    "dense_layer": layer(1301, 300, 270),
    "gate_penalties": penalties(50_001, 3),
    "mask_rows": rows((701, 39), 5003, 10, 3, zipf=True, padding_idx=7),
    "gated_mixture": mixture(301, 8, 70, 3),
    "squeeze_excite": se(701, 39, 10, 13, bias=True),
    "gate_multiply": gate((301, 515), (301, 515)),
    "gate_multiply-groups": gate((1501, 100), (8, 100), grouped=True),
    "masked_embedding": masked(
        (701, 39), 5003, 10, 3, zipf=True, return_shared=True, padding_idx=7
    ),
    "masked_embedding-sparse": masked(
        (701, 39), 5003, 10, 3, hard=True, sparse=True, padding_idx=7
    ),
}
THREADED = with_every_op(THREADED, 701)
threaded = pytest.mark.parametrize("name", THREADED)


@threaded
@pytest.mark.parametrize("_threads", [1, 2, 3, 7], indirect=True)
@pytest.mark.usefixtures("_poisoned")
def test_any_thread_count_is_accurate_and_repeats_exactly(name):
    case = THREADED[name]().learning()
    outcome, grads = evaluate(case)
    assert_accurate(case, outcome, grads)
    for _ in range(3):
        assert_identical(evaluate(case)[0], outcome)


@threaded
def test_calls_from_several_threads(name):
    cases = [THREADED[name](seed=seed).learning() for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for case, evaluated in zip(cases * 3, pool.map(evaluate, cases * 3), strict=True):
            assert_accurate(case, *evaluated)


@pytest.mark.parametrize("_threads", [4], indirect=True)
@pytest.mark.parametrize("row", [(), (4,)])
def test_rows_are_added_in_the_order_of_the_batch(row):
    index, terms = torch.randint(50, (200_000,)), torch.rand(200_000, *row)
    np.add.at(in_order := np.zeros((50, *row), np.float32), index.numpy(), terms.numpy())
    assert add_at(torch.zeros(50, *row), index, terms).tolist() == in_order.tolist()


def test_kernels_release_the_gil():
    h = torch.randn(2048, 2048)
    call = GateMultiply(h=h, z=h, group=None, scale=2.0, activation="gelu")
    record = op.Forward(call=call, out=torch.empty_like(h))
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one lets go
    try:
        other.start()
        go.set()
        for _ in range(100):
            if not ran:
                selection.DEFAULT_CPU.launch(record)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@threaded
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers(name):
    case = THREADED[name]()
    expected = case()[0]  # starts the parent's thread pool, which a child cannot use
    loader = torch.utils.data.DataLoader(
        range(2),
        collate_fn=lambda _: case()[0],
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), [expected] * 2)


def test_a_forced_backend_stays_in_its_thread():
    with gatekern.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(forced_backend).result() is None
        assert forced_backend() == "reference"


def test_inside_a_block_backward_stays_in_the_blocks_thread():
    with gatekern.use_backend("reference"):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_threads_block_does_not_reach_checkpointing(reentrant):
    seen, h = [], torch.randn(3, 4, requires_grad=True)

    def gated(h):
        seen.append(forced_backend())
        return gatekern.gate_multiply(h, h)

    def step():
        checkpoint(gated, h, use_reentrant=reentrant).sum().backward()

    with gatekern.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()
    assert seen == [None, None]
    torch.testing.assert_close(h.grad, torch.autograd.grad((2 * h.sigmoid() * h).sum(), h)[0])
