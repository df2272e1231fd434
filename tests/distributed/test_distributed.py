"""Two processes under DDP and FSDP2 against one process on the joined batch."""

import copy
import pickle
import subprocess
import sys
import weakref
from contextlib import nullcontext
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import two_processes
from model_cases import (
    FIELDS,
    MODULES,
    columns,
    module_case,
    multifs,
    multifs_batch,
    row_wise,
    scrambled,
)
from resuming import PHASES, Plain, resumed
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from gatekern.distributed import replicas, tensors
from gatekern.models import Categorical, FiBiNET, MultiFS, MultiValued, Numeric, load
from gatekern.optim import RowwiseAdagrad, TableAdam

SCENARIOS = [0, 0, 1, 0, 2, 2, 2, 1]  # rank 0 never sees scenario 2, nor rank 1 scenario 0


def own_half(inputs, rank):
    return tree_map(lambda t: t.chunk(2)[rank] if len(t) == 8 else t, inputs)


def sharded(model, *parts):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*parts, model):
        fully_shard(module, mesh=mesh)
    return model


def whole(parts):
    return [t.full_tensor() if hasattr(t, "full_tensor") else t for t in parts]


def every_module(rank, _):
    for name in [name for name in MODULES if not name.startswith("Compact")]:  # those do not learn
        for wrap in (DistributedDataParallel, sharded):
            single, draw = module_case(name)
            for module in single.modules():  # a batch's statistics would be each process's own
                module.training = not isinstance(module, torch.nn.BatchNorm1d)
            parallel, inputs = wrap(copy.deepcopy(single)), draw(8)
            for model, batch in ((single, inputs), (parallel, own_half(inputs, rank))):
                sum(result.mean() for result in tree_leaves(model(*batch))).backward()
            got, expected = ([p.grad for p in m.parameters()] for m in (parallel, single))
            assert_close(whole(got), expected, rtol=1e-4, atol=1e-5, msg=lambda m, n=name: n + m)


def life_cycle(model, wrap, part):
    """Returns the parameters after the search and after the retraining, and the selection."""
    torch.manual_seed(1)
    found = []
    for searching in (True, False):
        parallel = wrap(model)
        optimizer = torch.optim.SGD(model.parameter_groups(0.05, gate_lr=1.0), momentum=0.5)
        for step in range(4):
            optimizer.zero_grad()
            parallel(*part(multifs_batch(SCENARIOS))).total.backward()
            optimizer.step()
            with torch.no_grad():  # a forward with no backward leaves FSDP's root gathered
                model(*part(multifs_batch(SCENARIOS))[:2])
            if searching:
                model.anneal(step / 3, 4)
            if searching and step == 1:
                model.snapshot()
        if searching:
            found.append(model.state_dict()["embedding.selected._extra_state"].clone())
            found += [model.select({"user": 1}, keep=keep).kept for keep in (0.3, None, 9)]
            model.rewind()
        model.selection()
        found += [p.detach().clone() for p in whole(model.parameters())]
    return found


def multifs_life(rank, folder):
    start = multifs("deepfm")
    start.embedding.lazy_penalties = True
    single = copy.deepcopy(start)
    expected = life_cycle(single, lambda model: model, lambda batch: batch)
    inputs = columns(8), torch.tensor(SCENARIOS)
    for way in ("ddp", "root", "parts"):
        model = copy.deepcopy(start)
        if way != "ddp":
            sharded(model, *([model.embedding, *model.towers] if way == "parts" else []))
            assert model.embedding.gates.data_ptr() == 0
        wrap = DistributedDataParallel if way == "ddp" else lambda model: model
        assert_close(life_cycle(model, wrap, lambda batch: own_half(batch, rank)), expected)
        for only in (None, 2):
            model.compact(only).save(path := folder / f"{rank}.pt")
            batch = inputs if only is None else (inputs[0], torch.full((8,), only))
            assert_close(load(path)(*batch), single(*batch))
        hook = model.towers[2].register_forward_hook(lambda _, __, logits: 2 * logits)
        if way == "ddp":
            assert_close(model.compact(2)(*batch), 2 * single(*batch))
        else:
            with pytest.raises(ValueError, match=r"towers\.2 was edited: it has a hook"):
                model.compact(2)
        hook.remove()

    dcp.save(model.state_dict(), checkpoint_id=folder / "checkpoint")
    later = sharded(multifs("deepfm"))
    dcp.load(state := later.state_dict(), checkpoint_id=folder / "checkpoint")
    later.load_state_dict(state)
    assert later.phase == "retrain"
    for each in (later, single):
        each.rewind()
    assert_close(whole(later.parameters()), list(single.parameters()))

    first, second = sharded(copy.deepcopy(start)), sharded(multifs("deepfm"))
    first.select(keep=0.9)
    dcp.save(first.state_dict(), checkpoint_id=folder / "selected")
    dcp.load(state := second.state_dict(), checkpoint_id=folder / "selected")
    second.load_state_dict(state)
    assert_close(second.select(keep=0.5).kept, copy.deepcopy(start).select(keep=0.5).kept)

    late = copy.deepcopy(start)
    late.snapshot()
    sharded(late).select()
    late.rewind()
    assert_close(whole(late.parameters()), list(start.parameters()))


def seen_ids(rank, folder):
    """Each rank has ids of its own, and rank 0's checkpoint knows them all."""
    ids, labels = torch.tensor([[1], [3]]) + 4 * rank, torch.ones(2)
    compiled = partial(torch.compile, backend="aot_eager")
    for wrap in (DistributedDataParallel, lambda m: compiled(DistributedDataParallel(m)), sharded):
        model, alone = (MultiFS([Categorical("a", 9)], 2, 2, hidden_dims=[2]) for _ in range(2))
        wrap(model)(ids, torch.arange(2), labels).total.backward()
        alone.load_state_dict(
            dict(zip(state := model.state_dict(), whole(state.values()), strict=True))
        )
        for each in (alone, model):
            assert each.select(keep=4).kept.any(1).nonzero().flatten().tolist() == [1, 3, 5, 7]
    parallel = DistributedDataParallel(model := MultiFS([Categorical("a", 9)], 2, 2, "dnn", [2]))
    with parallel.join():
        for step in range(1 + rank):
            parallel(ids - step, torch.arange(2), labels).total.backward()
    assert model.select(keep=6).kept.any(1).nonzero().flatten().tolist() == [1, 3, 4, 5, 6, 7]


def counted(calls, bucket):
    calls.append(bucket.index())
    return allreduce_hook(None, bucket)


def one_ddp_through_the_life_cycle(rank, _):
    for options in ({}, {"static_graph": True}, {"gradient_as_bucket_view": True}):
        model, calls = copy.deepcopy(single := multifs()), []
        parallel = DistributedDataParallel(model, **options)
        parallel.register_comm_hook(calls, counted)
        for hard in (False, False, True, True, True, False, False):
            batch = multifs_batch(SCENARIOS)
            for each, call, part in (
                (single, single, batch),
                (model, parallel, own_half(batch, rank)),
            ):
                each.select() if hard else setattr(each.embedding, "hard", False)
                each.zero_grad()
                call(*part).total.backward()
            assert_close(*([p.grad for p in m.parameters()] for m in (model, single)))
        assert len(calls) == 7


def files_and_checkpoints(rank, folder):
    half = {"part": lambda batch: {key: t.chunk(2)[rank] for key, t in batch.items()}}
    for way, options in enumerate([{"wrap": DistributedDataParallel}, {"shard": sharded}]):
        for name, phase in PHASES:
            torch.manual_seed(0)
            where = folder / f"{way}-{name}-{phase}"
            runs = resumed(name, phase, TableAdam, where, not way, **options, **half)
            assert_close(*(whole(each.parameters()) for each in runs), rtol=0, atol=0)
            runs[0].save(path := folder / f"{rank}.safetensors")
            assert_close(list(load(path).parameters()), whole(runs[0].parameters()))
    for build, call in [
        (lambda: FiBiNET(FIELDS, 3, [4]), lambda model: model.ranker([])(columns(3))),
        (lambda: Plain(FIELDS, 3), lambda model: model._whole()(columns(3))),
        (
            lambda: multifs(row_wise),
            lambda model: model.select() and model.compact()(*multifs_batch([0, 2])[:2]),
        ),
    ]:
        single, results = scrambled(build()), []
        for model in (single, sharded(copy.deepcopy(single))):
            torch.manual_seed(0)
            results.append(call(model))
        assert_close(*results)


def state(rank, folder):
    """Together, as starting the processes takes longer than they do."""
    for check in (seen_ids, one_ddp_through_the_life_cycle, files_and_checkpoints):
        check(rank, folder)


class Traffic(TorchDispatchMode):
    """Counts the elements that go through collectives, and refuses what NCCL would."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            for t in filter(torch.is_tensor, tree_leaves(args)):
                assert not t.is_sparse
                assert t.dtype != torch.int16
                assert t.is_contiguous()
                self.elements += t.numel()
        return func(*args, **kwargs or {})


def sparse_gradients(rank, _):
    fields = [Categorical("a", 10**5), MultiValued("b", 9)]

    def ignoring(model):
        tables = {p for p in model.parameters() if len(p) > 10**5 and p.shape[1] != 3}
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params=tables)

    def with_a_hook(model):
        (parallel := DistributedDataParallel(model)).register_comm_hook(None, allreduce_hook)
        return parallel

    with pytest.raises(RuntimeError, match="among fully_shard's ignored_params"):
        sharded(FiBiNET(fields, 4, [3], sparse=True))
    wraps = DistributedDataParallel, with_a_hook, ignoring
    for wrap, searches in product(wraps, (False, True)):
        torch.manual_seed(0)
        options = {"hidden_dims": [5], "sparse": True}
        single = MultiFS(fields, 4, 2, **options) if searches else FiBiNET(fields, 4, **options)
        model, traffic = copy.deepcopy(scrambled(single)), Traffic()
        model.embedding.weight.detach().add_(rank)  # all start from rank 0's
        parallel = wrap(model)
        optimizers = [
            RowwiseAdagrad(m.parameters(), 0.1, 1e-3, max_grad_norm=0.1) for m in (model, single)
        ]
        for step, cut in enumerate([4, 4, 0, 6, 8, 3]):  # two batches a step, and ranks with no ids
            ids = {"a": torch.randint(5, (8,)) * 9999, "b": torch.randint(9, (8, 2))}
            batch = (ids, torch.arange(8) % 2)[: 1 + searches]
            own = tree_map(lambda t, cut=cut: (t[:cut], t[cut:])[rank], batch)
            waits = step == 2 and hasattr(parallel, "no_sync")
            with parallel.no_sync() if waits else nullcontext():
                loss = parallel(*own).sin().sum()
                with traffic:
                    loss.backward()
            (single(*batch).sin().sum() / 2).backward()
            for optimizer in optimizers * (step % 2):
                optimizer.step()
                optimizer.zero_grad()
        assert_close(whole(model.parameters()), list(single.parameters()))
        assert searches or 0 < traffic.elements < 10**4
    parallel = ignoring(model := FiBiNET(fields, 4, [3], sparse=True))
    (0 * parallel(ids).sum() + (1 + rank) * model.embedding.weight.sum()).backward()
    assert model.embedding.weight.grad.unique().tolist() == [1.5]  # a penalty on the whole table


def sparse_on_a_device(rank, _):
    """A Future with a device reads its tensors' storages, as a GPU's does."""
    grad = torch.sparse_coo_tensor(
        [[1, 1, 2 + rank]], torch.ones(3, 2), (4, 2), check_invariants=False
    )
    adapter = SimpleNamespace(ddp=SimpleNamespace(process_group=None))
    result = replicas._TablesAdapter.reduce_sparse(adapter, grad).wait()

    def through_a_future(t):
        (future := torch.futures.Future(devices=["meta:0"])).set_result(t)
        return future.wait()

    with pytest.raises(RuntimeError, match="uncoalesced"):
        through_a_future(grad)
    assert through_a_future(result).to_dense()[:, 0].tolist() == [0, 2, 0.5, 0.5]


def wrappers_are_found(rank, _):
    """However a DDP comes by the model, and whatever its first forward is."""
    batch = torch.arange(8)[:, None], torch.arange(8) % 2, torch.ones(8)

    def same_gradients(parallel, single, steps=2):
        for _ in range(steps):
            for call, part in ((single, batch), (parallel, own_half(batch, rank))):
                call.zero_grad()
                call(*part).total.backward()
            pairs = zip(parallel.parameters(), single.parameters(), strict=True)
            for ours, theirs in pairs:
                if theirs.requires_grad:
                    assert_close(ours.grad.to_dense(), theirs.grad.to_dense())

    def build(sparse):
        options = {"hidden_dims": [2], "sparse": sparse, "lazy_penalties": False}
        single = MultiFS([Categorical("a", 9)], 2, 2, **options)
        return copy.deepcopy(single), single

    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        model, single = build(sparse=True)
        parallel = DistributedDataParallel(model, **options)
        with torch.inference_mode():
            parallel(*batch[:2])
        same_gradients(parallel, single)
        same_gradients(twin := copy.deepcopy(parallel), copy.deepcopy(single))
        for each in (twin.module, single):
            each.select(keep=9)
        same_gradients(twin, single)
        assert not model.embedding.hard

    for sparse, options in product((True, False), ({}, {"static_graph": True})):
        model, single = build(sparse)
        parallel = DistributedDataParallel(model, **options)
        for each in (model, single):  # as loading a later checkpoint would
            each.embedding.hard = True
        same_gradients(parallel, single, 3)

    for sparse, alone in ((False, 0), (True, 2)):  # rank 0 has one batch fewer, or none at all
        parallel = DistributedDataParallel(model := build(sparse)[0])
        with parallel.join():
            for _ in range(alone + rank):
                parallel(*batch).total.backward()
        assert model.embedding.seen.value[0] == alone + rank

    for _ in range(2):  # the second DDP meets a graph that is already compiled
        model, single = build(sparse=False)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        same_gradients(DistributedDataParallel(compiled), single)
        assert model.embedding.seen.value.tolist() == [2] * 8 + [0]


def different_fields(rank, _):
    values = [f"user {i}" for i in range(10**4)]
    same = Categorical("hour", 3)
    cases = {
        r"'user' has values = <digest \w+> on rank 0 and <digest \w+> on rank 1": [
            Categorical("user", len(values), values=values[:: 1 - 2 * rank])
        ],
        "'price' has .*scale = ": [Numeric("price", scale=2.0 + rank)],
        "'a' has rows = 3 on rank 0 and 5 on rank 1": [
            Categorical("a", 3 + 2 * rank),
            Categorical("b", 5 - 2 * rank),
        ],
        """'a' has name = "a" on rank 0 and "b" on rank 1""": [
            Categorical(name, 3) for name in ("ab", "ba")[rank]
        ],
    }

    def ignoring(model):
        tables = {holder.weight for _, holder in replicas.holders(model)}
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params=tables)

    for message, fields in cases.items():
        fields = [same, *fields]
        zeros = {Categorical: torch.zeros(2).long(), Numeric: torch.zeros(2)}
        batch = {field.name: zeros[type(field)] for field in fields}, torch.arange(2)
        for searches, wrap in product((False, True), (DistributedDataParallel, sharded, ignoring)):
            options = {"hidden_dims": [2], "sparse": wrap is ignoring}
            model = MultiFS(fields, 2, 2, **options) if searches else FiBiNET(fields, 2, **options)
            with pytest.raises(ValueError, match=message):
                wrap(model)(*batch[: 1 + searches])
    with pytest.raises(ValueError, match="'a' has rows = 3 on rank 0 and 9 on rank 1"):
        sharded(FiBiNET([same, Categorical("a", 3 + 6 * rank)], 2, [2]))
    fields = [same, Categorical("a", 3), Categorical("b", 3)][: 2 + rank]
    with pytest.raises(ValueError, match="'b' is on only one of the ranks 0 and 1"):
        replicas.require_same_fields(FiBiNET(fields, 2, [2]), "cpu")
    with (traffic := Traffic()):
        fields = [same, Categorical("user", len(values), values=values)]
        replicas.require_same_fields(FiBiNET(fields, 2, [2]), "cpu")
    assert 0 < traffic.elements < 2000

    model = MultiFS([Categorical("ab"[rank], 3)], 2, 2, hidden_dims=[2])
    with pytest.raises(ValueError, match="'a' is on only one"):
        DistributedDataParallel(model, find_unused_parameters=True)


class Skipping(torch.nn.Module):
    """Reaches its table only if it is given a batch."""

    def __init__(self, model):
        super().__init__()
        self.model, self.bias = model, torch.nn.Parameter(torch.ones(()))

    def forward(self, *batch):
        return self.bias * (self.model(*batch).total if batch else 1)


def small_multifs(**options):
    torch.manual_seed(0)
    return MultiFS([Categorical("a", 9)], 2, 2, hidden_dims=[2], **options)


def ranks_that_fall_behind(rank, _):
    """A rank that has no batch, or that skips the table, ends with the other's selection."""
    batch = torch.tensor([[5], [7]]), torch.arange(2), torch.ones(2)
    for hard in (False, True):  # it changes between the wrapping and `join`
        parallel = DistributedDataParallel(model := small_multifs())
        model.embedding.hard = hard
        with parallel.join():
            for _ in range(rank):
                parallel(*batch).total.backward()
        assert hard or model.select(keep=2).kept.any(1).nonzero().flatten().tolist() == [5, 7]

    parallel = DistributedDataParallel(Skipping(small_multifs()), find_unused_parameters=True)
    for _ in range(2):
        parallel(*batch * rank).backward()
    model = parallel.module.model
    assert_close(model.embedding._effects()[[5, 7], 0], torch.full((2,), 0.5))
    assert model.select(keep=2).kept.any(1).nonzero().flatten().tolist() == [5, 7]

    parallel = DistributedDataParallel(small_multifs(sparse=True))
    with pytest.raises(ValueError, match="divide_by_initial_world_size"):
        parallel.join(divide_by_initial_world_size=False)
    with pytest.raises(RuntimeError, match="needs two batches on every rank"):
        parallel._match_all_reduce_for_bwd_pass()  # as a rank does that joins with no batch


def other_ways_to_wrap(rank, _):
    batch = torch.arange(8)[:, None], torch.arange(8) % 2, torch.ones(8)

    def sparse_later(model):
        model.embedding.sparse = False
        (parallel := DistributedDataParallel(model))(*batch).total.backward()
        model.embedding.sparse = True
        model.load_state_dict(small_multifs().state_dict())
        return parallel

    def pickled(model):
        return pickle.loads(pickle.dumps(DistributedDataParallel(model)))

    for wrap in (replicate, sparse_later, pickled, DistributedDataParallel):
        single, calls = small_multifs(sparse=True), []
        parallel = wrap(copy.deepcopy(single))
        for step in range(3):
            if step == 2 and wrap is not replicate:
                parallel.register_comm_hook(calls, counted)
            own = parallel.forward if wrap is DistributedDataParallel else parallel
            for call, part in ((single, batch), (own, own_half(batch, rank))):
                getattr(call, "__self__", call).zero_grad()
                call(*part).total.backward()
            assert_close(*([p.grad.to_dense() for p in m.parameters()] for m in (parallel, single)))
        assert bool(calls) == (wrap is not replicate)
        ours, theirs = (getattr(m, "module", m).embedding for m in (parallel, single))
        assert_close(*([t.seen.value, t.selected.value] for t in (ours, theirs)))
    with pytest.raises(RuntimeError, match="can only be called once"):
        parallel.register_comm_hook(None, allreduce_hook)
    gone, parallel, own, call = weakref.ref(parallel), None, None, None
    assert gone() is None  # without waiting for the cycle collector

    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        for model in (small_multifs(), FiBiNET(FIELDS, 2, [2], sparse=True)):
            with pytest.raises(RuntimeError, match="python_reducer mode cannot"):
                DistributedDataParallel(model)


def adapting(rank, folder):
    for check in (
        wrappers_are_found,
        ranks_that_fall_behind,
        different_fields,  # after a `join` in which a rank had no batch
        other_ways_to_wrap,
        sparse_on_a_device,
    ):
        torch.manual_seed(0)  # ranks that built different models have drawn different numbers
        check(rank, folder)


def batch_norm(rank, _):
    """Each rank lacks one scenario, and has one sample of another."""
    for wrap in (DistributedDataParallel, sharded):
        model = MultiFS(
            [Categorical("a", 9)], 4, 3, hidden_dims=[3], batch_norm=True, lazy_penalties=False
        )
        single, parallel = copy.deepcopy(model), wrap(model)
        batch = torch.randint(9, (8, 1)), torch.tensor(SCENARIOS), torch.rand(8).round()
        parallel(*own_half(batch, rank)).total.backward()
        for half in range(2):
            (single(*own_half(batch, half)).total / 2).backward()
        got, expected = ([p.grad for p in m.parameters()] for m in (parallel, single))
        assert_close(whole(got), expected, rtol=1e-4, atol=1e-5)
        for _ in range(2):  # DDP fails on the second if a weight had no gradient
            parallel(*own_half(batch[:2], rank)).sum().backward()
        model.select(keep=0.8)
        assert_close(model.compact()(*batch[:2]), model.eval()(*batch[:2]))


@pytest.mark.parametrize(
    "check",
    [
        every_module,
        multifs_life,
        state,
        sparse_gradients,
        adapting,
        batch_norm,
    ],
)
def test_two_processes(check, tmp_path, monkeypatch):
    two_processes.run(check, tmp_path, monkeypatch)


def test_an_offloaded_shard_is_gathered_on_its_mesh_and_comes_back():
    class DTensor(SimpleNamespace):
        """Stands in for a shard on the CPU, in a mesh of GPUs."""

        device_mesh = SimpleNamespace(device_type="cuda")
        is_cpu = property(lambda self: self.device == "cpu")

        def detach(self):
            return self

        def to(self, device):
            return DTensor(**vars(self) | {"device": device})

        def full_tensor(self):
            return DTensor(device=self.device, gathered_on=self.device)

    assert vars(tensors.whole(DTensor(device="cpu"))) == {"device": "cpu", "gathered_on": "cuda"}


UNCHANGED = """
import sys, torch

def attributes():
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [c for m in modules for c in vars(m).values() if issubclass(type(c), type)]
    return {(id(o), k): (o, k, v) for o in modules + classes for k, v in list(vars(o).items())}

def hooks():
    homes = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
    return {k: len(v) for m in homes for k, v in vars(m).items() if k.endswith("_hooks")}

before, hooked = attributes(), hooks()
import gatekern, gatekern.models, gatekern.nn, gatekern.optim
after = attributes()
code = {key: entry for key, entry in before.items() if callable(entry[2])}
assert (id(torch.nn.parallel.DistributedDataParallel), "_build_params_for_reducer") in code
changed = [entry[:2] for key, entry in code.items() if after[key][2] is not entry[2]]
assert not changed and hooks() == hooked, changed
"""


def test_importing_gatekern_changes_nothing_in_torch():
    subprocess.run([sys.executable, "-c", UNCHANGED], check=True)
