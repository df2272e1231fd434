"""A cached GPU plan never outlives what it assumed, and the cache stays bounded."""

import gc
import threading
import warnings
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from layouts import amid_poison, broadcast, scattered, sliced
from support import assert_accurate, on_gpu_backends, with_batch
from tables import ONE_PER_OP, SMALL, TYPICAL, gate, se

import gatekern
from gatekern._diagnostics.accuracy import evaluate, random_gradients
from gatekern.runtime import backends as triton_backend
from gatekern.runtime import plans, selection
from gatekern.runtime.op import OPS
from gatekern.runtime.plans import Plan

on_triton = pytest.mark.parametrize("fused_device", ["triton"], indirect=True)
on_the_executor = pytest.mark.needs("no GPU")
WIDE = gate((4, 32), (4, 32), activation="relu")  # whose kernels move 16 bytes at a time


@pytest.fixture
def made(monkeypatch):
    """The plans that the test has made."""
    found, original = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *a: found.append(a[0]) or original(*a))
    return found


def shifted(t):
    return amid_poison(t, t.stride(), 1)


@on_gpu_backends
@pytest.mark.parametrize("name", ONE_PER_OP)
def test_a_repeated_call_reads_new_tensors_and_floats_by_the_same_plans(fused_device, made, name):
    for seed in range(3):
        case = TYPICAL[name](seed=seed).to(fused_device).learning()
        if "scale" in case.options and "threshold" not in case.tensors:
            case.options["scale"] += seed
        if name.startswith("gate_penalties"):
            case.options["temperature"] = 1.0 + seed
        assert_accurate(case)
    assert len(made) == 2


@on_gpu_backends
@pytest.mark.every_triton
def test_each_change_of_what_a_plan_assumed_gets_another(fused_device, made):
    case = WIDE().to(fused_device)
    h, z = case.tensors.values()
    changes = [{}, {"h": shifted(h)}, {"z": sliced(z)}, {"h": scattered(h)}, {"z": z[:1]}]
    changes += [{"h": h[:1], "z": z[:1]}, {"h": h[:, :1], "z": z[:, :1]}, {"z": z.bfloat16()}]
    changes += [{"group": torch.tensor([3, 0, 0, 1], device=fused_device)}]
    for _ in range(2):
        for change in changes:
            assert_accurate(replace(case, tensors=case.tensors | change).learning())
        assert len(made) == 2 * len(changes)
    case = case.learning()
    for layout in (shifted, sliced, broadcast):
        assert_accurate(case, *evaluate(case, lambda r, f=layout: [f(*random_gradients(r))]))
    assert_accurate(replace(case, options={"activation": "tanh"}))
    case.tensors["z"].requires_grad_(False)
    assert_accurate(case)


@on_gpu_backends
def test_one_tensor_given_twice_and_then_two(fused_device):
    case = WIDE().to(fused_device)
    h = case.tensors["h"]
    for z in (h, case.tensors["z"], h):
        assert_accurate(replace(case, tensors={"h": h, "z": z}))


@on_gpu_backends
def test_the_checks_still_hold_beside_a_plan(fused_device):
    case = WIDE().to(fused_device)
    case()
    for change in ({"z": None}, {"z": case.tensors["z"].long()}, {"group": 3}, {"activation": []}):
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))} must"):
            case.op(**case.tensors | case.options | change)


@on_triton
@on_the_executor
@pytest.mark.every_triton
def test_each_call_takes_the_stream_that_is_current(fused_device, made):
    import ptx

    case = WIDE().learning()
    with ptx.recorded() as launches:
        for stream in (0, 7, 9):
            with ptx.stream(stream):
                evaluate(case)
    assert [launch.stream for launch in launches] == [0, 0, 7, 7, 9, 9]
    assert len(made) == 2


def test_tensors_on_another_device_match_no_plan():
    here, recent = torch.zeros(4), plans.Recent()
    recent.add((here,), "plan")
    assert [recent.find((t,)) for t in (here, here.to("meta"))] == ["plan", None]
    assert plans.signature([here], ()) != plans.signature([here.to("meta")], ())


@on_triton
def test_a_flood_of_batch_sizes_pushes_out_only_its_own(fused_device, made, monkeypatch):
    monkeypatch.setattr(plans, "CAPACITY", 8)
    steady, varying = WIDE().to(fused_device), gate((4, 48), (4, 48))().to(fused_device)
    steady()
    for batch in range(2, 40):
        with_batch(varying, batch)()
    assert len(OPS["gate_multiply"].plans.known) == 8
    made.clear()
    assert_accurate(steady)
    assert made == []


@on_triton
@pytest.mark.every_triton
@pytest.mark.parametrize("tested", [True, False])
def test_an_untested_triton_launches_through_its_jit(fused_device, monkeypatch, tested):
    import triton

    if not tested:
        monkeypatch.setattr(triton_backend, "TESTED_VERSIONS", ())
    case, runs, run = (
        SMALL["squeeze_excite-d4"]().to(fused_device).learning(),
        [],
        triton.JITFunction.run,
    )
    evaluate(case)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    assert_accurate(case)
    assert len(runs) == (0 if tested else 3)


@on_triton
@pytest.mark.every_triton
def test_two_threads_that_compile_one_kernel_at_once_both_keep_theirs(fused_device, monkeypatch):
    """Triton keeps the later of the two, and 3.8 unloads the other once nothing holds it."""
    import triton

    from gatekern.kernels.gate_multiply import gate_multiply_forward_kernel as kernel

    def compile_together(*arguments, original=triton.JITFunction._do_compile):
        both.wait(60)
        with one_by_one:  # Triton's own cache is written in here
            turn.append(threading.current_thread())
            if len(turn) == 2:
                turn[0].join(60)
            return original(*arguments)

    both, one_by_one, turn = threading.Barrier(2), threading.Lock(), []
    cases = [
        gate((batch, 32), (batch, 32), activation="relu")().to(fused_device) for batch in (4, 5)
    ]
    monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    monkeypatch.setattr(triton.JITFunction, "_do_compile", compile_together)
    threads = [threading.Thread(target=gatekern.use_backend("triton")(case)) for case in cases]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gc.collect()
    assert len(turn) == 2
    for case in cases:
        assert_accurate(case)


@on_the_executor
@pytest.mark.slow
def test_a_kernel_too_large_for_shared_memory_leaves_triton_the_other_shapes(monkeypatch):
    import ptx
    from ptx.driver import TARGETS
    from triton.compiler import compiler

    monkeypatch.setattr(compiler, "max_shared_mem", compiler.max_shared_mem.__wrapped__)  # uncached
    monkeypatch.setitem(TARGETS, "sm_75", TARGETS["sm_75"]._replace(shared_bytes=32 << 10))
    monkeypatch.setattr(selection, "DEFAULT_CPU", None)
    monkeypatch.setattr(selection, "_warned", set())
    monkeypatch.setitem(selection._PREFERENCE, "cpu", ("triton",))
    with ptx.target("sm_75"), warnings.catch_warnings(record=True, action="always") as caught:
        for batch in (2, 3):
            assert_accurate(se(batch, 20, 4, 512)().learning())
        with ptx.recorded() as launches:
            assert_accurate(SMALL["squeeze_excite-d4"]().learning())
    assert ["shared memory" in str(warning.message) for warning in caught] == [True]
    assert len(launches) == 3


@on_gpu_backends
def test_a_float_temperature_costs_no_tensor(fused_device, monkeypatch):
    case = SMALL["gate_penalties-k2"](temperature=3.0).to(fused_device)
    expected = case()
    for name in ("full", "ones", "tensor"):
        monkeypatch.delattr(torch, name)
    got = gatekern.gate_penalties(**case.tensors, **case.options)
    assert all(map(torch.equal, got, expected))
