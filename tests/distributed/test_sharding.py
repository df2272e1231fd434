"""Sharded models in two and three processes, against one process on the joined batch."""

import copy
import io
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import two_processes
from model_cases import GATED, LOSS_WEIGHTS, RICH, rich_columns, scrambled
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.streamable import Pipelineable

from gatekern import models
from gatekern.distributed import sharding, tensors
from gatekern.integrations.torchrec import shard, unshard
from gatekern.nn import MaskedEmbedding
from gatekern.optim import RowwiseAdagrad, TableAdam

OPTIONS = {"lr": 0.05, "eps": 1e-3, "initial_accumulator_value": 0.01}
PENALTIES = LOSS_WEIGHTS | {"lazy_penalties": True}
BUILD = {
    "FiBiNET": lambda **o: models.FiBiNET(RICH, 6, [5], batch_norm=True, **o),
    "FiBiNETPlus": lambda **o: models.FiBiNETPlus(RICH, 4, [5], bilinear_dim=3, **o),
    "TwoTower": lambda **o: models.TwoTower(RICH[:3], RICH[3:], 4, [5], **o),
    "POSO": lambda **o: models.POSO(RICH, 4, ["city"], [5], **o),
    "MultiFS": lambda **o: models.MultiFS(GATED, 4, 3, "dcn", [5], **PENALTIES, **o),
}


def draw(seed):
    torch.manual_seed(seed)
    return rich_columns(6), torch.randint(3, (6,)), torch.rand(6).round()


def own_part(batch):
    return tree_map(lambda t: t.chunk(dist.get_world_size())[dist.get_rank()], batch)


def loss_of(name, model, inputs, scenario, labels):
    if name == "MultiFS":
        return model(inputs, scenario, labels).total
    logits = model(*[inputs] * (1 + (name == "TwoTower")))
    return F.binary_cross_entropy_with_logits(logits, labels)


def alone(name, rule=RowwiseAdagrad, options=OPTIONS, model=None):
    torch.manual_seed(0)
    model = model or scrambled(BUILD[name](sparse=True))
    groups = model.parameter_groups(options["lr"]) if name == "MultiFS" else model.parameters()
    return model, rule(groups, **options)


def train(name, model, optimizer, steps):
    """Odd steps add up two batches, and each follows a gradient that is thrown away."""
    part = own_part if hasattr(model, "module") else lambda batch: batch
    for step in steps:
        for i in range(2 + step % 2):
            loss_of(name, model, *part(draw(10 * step + i))).backward()
            if i == 0:
                model.zero_grad(set_to_none=step != 2)
        optimizer.param_groups[0]["lr"] *= 0.9 if step == 2 else 1
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.zero_grad()


def assert_alike(sharded, single):
    assert_close(unshard(sharded).state_dict(), single.state_dict(), rtol=1e-4, atol=1e-4)


def every_model(folder):
    for name in BUILD:
        single = alone(name)
        sharded = shard(copy.deepcopy(single[0]), RowwiseAdagrad, **OPTIONS)
        assert all(len(t.weight.to_local()) < len(t.weight) for t in sharded[0].tables)
        for each in (single, sharded):
            train(name, *each, range(3))
        assert_alike(sharded[0], single[0])
        weights, moments = get_state_dict(*sharded)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / name)
    single = alone("POSO", torch.optim.SGD, {"lr": 0.1})
    sharded = shard(copy.deepcopy(single[0]), torch.optim.SGD, lr=0.1)
    for each in (single, sharded):
        train("POSO", *each, range(2))
        each[1].load_state_dict(each[1].state_dict())  # SGD has no sums to restore
    assert_alike(sharded[0], single[0])
    inputs = tree_map(lambda t: t[: 6 * dist.get_rank()], draw(0)[0])  # rank 0 has no samples
    sharded[0](inputs).sum().backward()
    (single[0](draw(0)[0]).sum() / 2).backward()
    for _, optimizer in (single, sharded):
        optimizer.step()
    assert_alike(sharded[0], single[0])


def row_sums(folder):
    """D is 6, for which release 0.2.0 saved a sharded table's mean over 8 columns."""

    def new():
        return shard(BUILD["FiBiNET"](), RowwiseAdagrad, **OPTIONS)

    def sums(model, optimizer):
        if hasattr(model, "module"):
            return model.tables[0].row_sum.full_tensor()
        return optimizer.state[model.embedding.weight]["row_sum"]

    def resumed(state, name):
        dcp.save(state, checkpoint_id=folder / name)
        dcp.load(state := get_optimizer_state_dict(*(run := new())), checkpoint_id=folder / name)
        set_optimizer_state_dict(*run, state)
        return sums(*run)

    def as_older(state):
        for each in (state := copy.deepcopy(state))["state"].values():
            each["row_sum"] = 0 if "step" in each else each["row_sum"] * 6 / 8
        return state

    single = alone("FiBiNET")
    sharded = shard(copy.deepcopy(single[0]), RowwiseAdagrad, **OPTIONS)
    assert (resumed(get_optimizer_state_dict(*single), "new") == 0.01).all()
    dcp.save(single[1].state_dict(), checkpoint_id=folder / "new, in place")
    dcp.load(sharded[1].state_dict(), checkpoint_id=folder / "new, in place")
    for each in (single, sharded):
        train("FiBiNET", *each, range(2))
    assert_close(sums(*sharded), expected := sums(*single))

    whole = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(*sharded, options=whole)
    set_optimizer_state_dict(*(plain := alone("FiBiNET")), state)
    assert_close(sums(*plain), expected)
    set_optimizer_state_dict(*(run := new()), state, options=whole)
    assert_close(sums(*run), expected)
    (run := new())[1].load_state_dict(single[1].state_dict())
    assert_close(sums(*run), expected)
    assert_close(resumed(get_optimizer_state_dict(*sharded), "sharded"), expected)

    with pytest.warns(UserWarning, match="from release 0.2.0"):
        assert_close(resumed(as_older(get_optimizer_state_dict(*sharded)), "older"), expected)
    with pytest.warns(UserWarning, match="from release 0.2.0"):
        (run := new())[1].load_state_dict(as_older(sharded[1].state_dict()))
    assert_close(sums(*run), expected)
    dcp.save(as_older(sharded[1].state_dict()), checkpoint_id=folder / "in place")
    dcp.load((run := new())[1].state_dict(), checkpoint_id=folder / "in place")
    with pytest.warns(UserWarning, match="from release 0.2.0"):
        run[1].step()
    assert_close(sums(*run), expected)

    train("FiBiNET", *(dense := alone("FiBiNET", model=BUILD["FiBiNET"]())), range(1))
    run[1].load_state_dict(dense[1].state_dict())
    assert_close(sums(*run), dense[1].state[dense[0].embedding.weight]["sum"].mean(1))
    with pytest.raises(ValueError, match="trained with sparse=False"):
        resumed(get_optimizer_state_dict(*dense), "dense")


def life_cycle():
    single = alone("MultiFS")
    sharded = shard(copy.deepcopy(single[0]), RowwiseAdagrad, **OPTIONS)
    table, found = sharded[0].embedding, []
    assert {len(t.to_local()) for t in (table.gates, table.seen.value)} <= {6, 7}
    for model, optimizer in (single, sharded):
        model.snapshot()
        model.anneal(0.2)
        model.shared_l1 = 0.1
        train("MultiFS", model, optimizer, range(2))
        kept = [model.selection().kept, *(model.select(keep=keep).kept for keep in (None, 9))]
        model.rewind()
        again = shard(model, RowwiseAdagrad, **OPTIONS) if model is sharded[0] else None
        train("MultiFS", *again or alone("MultiFS", model=model), range(2))
        found.append([kept, model.compact()(*draw(0)[:2])])
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert_alike(sharded[0], single[0])


def refusals():
    model = BUILD["POSO"]()
    for rule, options, message in [
        (TableAdam, {}, "cannot run TableAdam"),
        (RowwiseAdagrad, {"max_grad_norm": 1}, "cannot run max_grad_norm"),
        (RowwiseAdagrad, {"weight_decay": 0.1}, "cannot run weight_decay"),
        (torch.optim.SGD, {"momentum": 0.9}, "cannot run momentum"),
    ]:
        with pytest.raises(ValueError, match=message):
            shard(model, rule, **options)
    sharded, optimizer = shard(BUILD["POSO"](), RowwiseAdagrad)
    (scaler := torch.amp.GradScaler("cpu")).scale(loss_of("POSO", sharded, *draw(0))).backward()
    with pytest.raises(RuntimeError, match="cannot be read or scaled"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="cannot be read or scaled"):
        torch.nn.utils.clip_grad_norm_(sharded.parameters(), 1)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="cannot run weight_decay"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="reads a sharded table directly"):
        sharded.tables[0].weight.to_local().square().sum().backward()
    with pytest.raises(RuntimeError, match="cannot be moved or cast"):
        sharded.double()
    assert sharded.to("cpu")(draw(0)[0]).isfinite().all()
    fields = [models.Categorical("user", 2, values=["a", "bc"[dist.get_rank()]])]
    with pytest.raises(ValueError, match="'user'"):
        shard(models.FiBiNET([*fields, models.Numeric("price")], 4, [5]), RowwiseAdagrad)
    with pytest.raises(ValueError, match="needs float32 tables"):
        shard(model.bfloat16(), RowwiseAdagrad)


@dataclass
class Batch(Pipelineable):
    inputs: dict
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        raise AssertionError("a CPU has no streams")


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        logits = self.model(batch.inputs)
        return F.binary_cross_entropy_with_logits(logits, batch.labels), logits


def pipeline():
    single, optimizer = alone("FiBiNET")
    sharded, own = shard(WithLoss(copy.deepcopy(single)), RowwiseAdagrad, **OPTIONS)
    steps, batches = TrainPipelineSparseDist(sharded, own, torch.device("cpu")), map(draw, range(4))
    parts = iter([Batch(*own_part(batch)[::2]) for batch in batches])
    for seed in range(4):
        optimizer.zero_grad()
        loss, logits = WithLoss(single)(Batch(*draw(seed)[::2]))
        loss.backward()
        optimizer.step()
        assert_close(steps.progress(parts), own_part(logits), rtol=1e-4, atol=1e-4)


class Masked(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = MaskedEmbedding(9, 4, 3, padding_idx=2, sparse=True, **options)
        self.head = torch.nn.Linear(4, 1, **options)

    def forward(self, ids, scenario):
        rows, l1, _ = self.table(ids, scenario, return_penalties=True)
        return self.head(rows).square().mean() + 0.01 * l1.sum()


def a_masked_layer():
    torch.manual_seed(0)
    single, batch = Masked(), (torch.arange(8) % 5 * 2, torch.arange(8) % 3)
    before = torch.get_rng_state()
    sharded, own = shard(copy.deepcopy(single), RowwiseAdagrad, **OPTIONS)
    assert torch.equal(torch.get_rng_state(), before)
    optimizer = RowwiseAdagrad(single.parameters(), **OPTIONS)
    for model, rule, inputs in [(single, optimizer, batch), (sharded, own, own_part(batch))] * 3:
        rule.zero_grad()
        model(*inputs).backward()
        rule.step()
    for name in ("weight", "gates"):
        assert_close(getattr(sharded.table, name).full_tensor(), getattr(single.table, name))
    assert shard(Masked(device="meta"), RowwiseAdagrad)[0](*own_part(batch)).isfinite()


def a_frozen_table():
    (model := Masked()).table.weight.requires_grad_(False)
    sharded, own = shard(model, RowwiseAdagrad, **OPTIONS)
    before = sharded.table.weight.full_tensor()
    sharded(torch.arange(3), torch.arange(3)).backward()
    own.step()
    assert torch.equal(sharded.table.weight.full_tensor(), before)


def sgd_as_on_a_gpu():
    """There SGD chooses its foreach step, which takes either DTensors or plain tensors."""
    single, batch = Masked(), (torch.arange(8), torch.arange(8) % 3)
    sharded, own = shard(copy.deepcopy(single), torch.optim.SGD, lr=0.1)
    single(*batch).backward()
    torch.optim.SGD(single.parameters(), 0.1).step()
    sharded(*own_part(batch)).backward()
    devices = "torch.optim.optimizer._get_foreach_kernels_supported_devices"
    with mock.patch(devices, return_value=["cpu"]):
        own.step()
    assert_close(
        {k: tensors.whole(t) for k, t in sharded.module.state_dict().items()}, single.state_dict()
    )


def one_ranks_file(folder):
    """`torch.save` refuses a rank's shards. If a copy of them is saved, only that rank loads it."""
    sharded = shard(BUILD["MultiFS"](), RowwiseAdagrad, **OPTIONS)
    train("MultiFS", *sharded, range(1))
    for i, part in enumerate([*sharded, sharded[0].module]):
        with pytest.raises(RuntimeError, match="only this rank's rows"):
            torch.save(part.state_dict(), io.BytesIO())
        torch.save(copy.deepcopy(part.state_dict()), folder / f"{i}-{dist.get_rank()}")
        dist.barrier()
        with pytest.raises(RuntimeError, match=f"rows of rank {1 - dist.get_rank()} of 2"):
            part.load_state_dict(torch.load(folder / f"{i}-{1 - dist.get_rank()}"))
        part.load_state_dict(torch.load(folder / f"{i}-{dist.get_rank()}"))
    torch.save(
        get_state_dict(*sharded, options=StateDictOptions(full_state_dict=True)), io.BytesIO()
    )
    dcp.async_save(get_state_dict(*sharded)[0], checkpoint_id=folder / "async").result()


def copies_stay_as_they_were():
    for name in ("FiBiNET", "POSO", "MultiFS"):
        model, optimizer = shard(scrambled(BUILD[name]()), RowwiseAdagrad, **OPTIONS)
        train(name, model, optimizer, range(1))
        kept, made = [model.rows("item")], [unshard(model)]
        if name == "MultiFS":
            model.snapshot()
            kept += [model.selection().shared, (chosen := model.select(keep=9)).shared, chosen.own]
            made.append(model.compact())
        if name == "FiBiNET":
            made.append(model.ranker(["user"]))
        kept += [t for each in made for t in each.state_dict().values()]
        live = [tensors.local(t) for t in model.state_dict().values()]
        memory = [{t.untyped_storage().data_ptr() for t in ts if t.numel()} for ts in (kept, live)]
        assert not set.intersection(*memory)
        before = [t.clone() for t in kept]
        train(name, model, optimizer, range(1, 3))
        assert not torch.equal(model.rows("item"), before[0])
        assert_close(kept, before, rtol=0, atol=0)


def fewer_rows_than_ranks():
    """The last of three ranks owns none of POSO's two codes, and none of MultiFS's two ids."""
    fields = [models.Categorical("item", 7), two := models.Categorical("user", 2, unknown="hash")]
    for name, build in {
        "POSO": lambda **o: models.POSO(fields, 4, ["user"], [5], **o),
        "MultiFS": lambda **o: models.MultiFS([two], 4, 3, "dnn", [5], **PENALTIES, **o),
    }.items():
        torch.manual_seed(0)
        single = alone(name, model=scrambled(build(sparse=True)))
        sharded = shard(copy.deepcopy(single[0]), RowwiseAdagrad, **OPTIONS)
        assert min(len(table.weight) for table in sharded[0].tables) == 2
        for each in (single, sharded):
            train(name, *each, range(2))
        assert_alike(sharded[0], single[0])
        if name == "MultiFS":
            assert_close(*(model.select(keep=2).kept for model, _ in (single, sharded)))
        train(name, *shard(build(device="meta"), torch.optim.SGD), range(1))


@pytest.mark.parametrize(
    ("backends", "device"),
    [("cuda:nccl", "cuda:1"), ("cpu:gloo,cuda:nccl", "cuda:1"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_a_meta_model_goes_to_its_nodes_own_gpu(monkeypatch, backends, device):
    """As rank 9 of 16 on two nodes, after `init_process_group()` with no backend named. As in
    PyTorch, making the mesh is what selects the GPU."""
    current = [0]
    monkeypatch.setattr(dist, "get_backend", lambda: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    monkeypatch.setattr(dist, "get_world_size", lambda: 16)
    monkeypatch.setattr(dist, "get_rank", lambda: 9)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(sharding, "init_device_mesh", lambda *given: current.append(1) or given)
    device = torch.device(device)
    assert sharding._mesh_and_device(torch.device("meta")) == ((device.type, (16,)), device)
    if "cpu" not in backends:
        with pytest.raises(ValueError, match="on cpu, but the process group has only cuda:nccl"):
            sharding._mesh_and_device(torch.device("cpu"))


def in_two(_, folder):
    sgd_as_on_a_gpu()
    one_ranks_file(folder)
    copies_stay_as_they_were()
    a_frozen_table()
    a_masked_layer()
    every_model(folder)
    row_sums(folder)
    life_cycle()
    refusals()
    pipeline()


def in_three(_, folder):
    fewer_rows_than_ranks()
    for name, build in BUILD.items():
        sharded = shard(build(device="meta", sparse=True), RowwiseAdagrad, **OPTIONS)
        fresh = unshard(sharded[0]).state_dict()
        assert all(t.isfinite().all() for t in fresh.values())
        rows = next(t for key, t in fresh.items() if key.endswith(("embedding.weight", "d.weight")))
        assert (len(rows.unique()), 0.005 < rows.std() < 0.02) == (rows.numel(), True)
        weights, moments = get_state_dict(*sharded)
        dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=folder / name)
        set_state_dict(*sharded, model_state_dict=weights, optim_state_dict=state["optimizer"])
        train(name, *(single := alone(name)), range(5))
        train(name, *sharded, range(3, 5))
        assert_alike(sharded[0], single[0])


def test_two_processes_train_as_one_and_three_resume_their_run(tmp_path, monkeypatch):
    two_processes.run(in_two, tmp_path, monkeypatch)
    two_processes.run(in_three, tmp_path, monkeypatch, 3)
