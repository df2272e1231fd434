"""The optimizers' state: its fixed keys, PyTorch's checkpoints, and other optimizers' states."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import two_processes
from optimizer_cases import batches, both, loss_of, network, train
from support import ROOT, assert_identical, output_of, python
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from gatekern.optim import RowwiseAdagrad, TableAdam

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
OPTIONS = {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.7}


def with_idle_parts(**options):
    """One parameter never gets a gradient, and one is frozen."""
    model = network(**options)
    model.unused = nn.Parameter(torch.ones(3, 2))
    model[2].bias.requires_grad_(False)
    return model


def save_and_load(folder, saved, loaded, **options):
    def both_states(model, optimizer):
        states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
        return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))

    dcp.save(both_states(*saved), checkpoint_id=folder)
    dcp.load(states := both_states(*loaded), checkpoint_id=folder)
    set_state_dict(*loaded, **states, options=StateDictOptions(**options))


@both
def test_a_new_optimizer_has_its_final_keys(rule):
    optimizer = rule((model := with_idle_parts()).parameters())

    def keys():
        saved = optimizer.state_dict()
        return {i: list(s) for i, s in saved["state"].items()}, list(saved["param_groups"][0])

    new = keys()
    train(model, optimizer, batches(2))
    assert keys() == new
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    assert keys() == new
    assert len(new[0]) == 6


@both
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pytorchs_recipe_resumes_exactly(rule, dtype, steps, flatten, tmp_path):
    extra = {"initial_accumulator_value": 0.3} if rule is RowwiseAdagrad else {}
    model, resumed, undisturbed = (with_idle_parts(dtype=dtype) for _ in range(3))
    optimizer, other = (rule(m.parameters(), **OPTIONS, **extra) for m in (model, undisturbed))
    train(model, optimizer, batches(steps))
    nn.init.zeros_(resumed[0].weight)
    loaded = rule(resumed.parameters())
    pairs = (model, optimizer), (resumed, loaded)
    save_and_load(tmp_path, *pairs, flatten_optimizer_state_dict=flatten)
    expected = train(undisturbed, other, torch.cat([batches(steps), batches(3, 1)]))
    for pair in pairs:
        assert_identical(train(*pair, batches(3, 1)), expected)
        assert_identical(pair[1].state_dict()["state"], other.state_dict()["state"])


def by_number(_, optimizer):
    return optimizer.state_dict()


def by_flat_name(model, optimizer):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    return get_state_dict(model, optimizer, options=options)[1]


@both
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("view", "then_load"),
    [
        (by_number, False),
        (by_number, True),
        (lambda *pair: get_state_dict(*pair)[1], False),
        (by_flat_name, False),
        (lambda _, optimizer: optimizer, False),
    ],
    ids=["in place", "and load_state_dict", "by name", "by flat name", "as a Stateful"],
)
def test_a_load_into_a_new_optimizer_loses_nothing(rule, sparse, view, then_load, tmp_path):
    model = with_idle_parts(sparse=sparse)
    optimizer = rule(model.parameters())
    dcp.save({"optimizer": view(model, optimizer)}, checkpoint_id=tmp_path / "new")
    train(model, optimizer, batches(3))
    model.zero_grad()
    dcp.save({"optimizer": view(model, optimizer)}, checkpoint_id=tmp_path / "trained")
    loaded = rule((resumed := copy.deepcopy(model)).parameters())
    for name in ("new", "trained"):
        dcp.load(state := {"optimizer": view(resumed, loaded)}, checkpoint_id=tmp_path / name)
        if then_load:
            loaded.load_state_dict(state["optimizer"])
    assert_identical(train(resumed, loaded, batches(3, 1)), train(model, optimizer, batches(3, 1)))
    assert not any(map(torch.is_tensor, loaded.state[resumed.unused].values()))
    assert_identical(loaded.state_dict()["state"], optimizer.state_dict()["state"])


@both
def test_a_state_loaded_in_place_can_be_saved_again_before_a_step(rule, tmp_path):
    optimizer, loaded = (rule((model := network()).parameters()), rule(model.parameters()))
    train(model, optimizer, batches(2))
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert_identical(loaded.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_tables_checkpoint_and_its_loading_hold_no_second_copy(tmp_path):
    script = """
import sys, torch, torch.distributed.checkpoint as dcp
from gatekern.optim import RowwiseAdagrad
from measuring import peak_bytes
from torch.distributed.checkpoint.state_dict import *
table = torch.nn.Embedding(100_000, 256, sparse=True)
saved, loaded = (RowwiseAdagrad(table.parameters()) for _ in range(2))
table(torch.tensor([7])).sum().backward()
saved.step()
table.zero_grad()
dcp.save(get_optimizer_state_dict(table, saved), checkpoint_id=sys.argv[1])
def load():
    dcp.load(state := get_optimizer_state_dict(table, loaded), checkpoint_id=sys.argv[1])
    set_optimizer_state_dict(table, loaded, state)
print(peak_bytes(load, "cpu"), int(loaded.state[table.weight]["row_sum"][7]))
"""
    peak, total = map(int, output_of(python("-c", script, tmp_path, cwd=ROOT / "bench")).split())
    assert total == 1
    assert max(peak, *[file.stat().st_size for file in tmp_path.iterdir()]) < 100_000 * 256


@both
def test_a_state_from_release_0_1_goes_on_as_it_did(rule):
    stored = torch.load(ROOT / "tests/stored/optimizers-1.bin")[rule.__name__]
    optimizer = rule((model := network()).parameters())
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_close(
        train(model, optimizer, batches(3, 1)), dict(stored["later"]), rtol=1e-6, atol=1e-7
    )


def test_a_run_under_sparse_adam_goes_on():
    """Where every row is in every batch, its averages are TableAdam's."""
    tables = [nn.Embedding.from_pretrained(torch.ones(3, 2), False, sparse=True) for _ in range(2)]
    theirs = optim.SparseAdam(tables[0].parameters(), 0.1, (0.0, 0.9))
    ids = torch.arange(3).expand(3, 3)
    train(tables[0], theirs, ids * 1)
    tables[0].weight.data += 1
    train(tables[0], theirs, ids)
    tables[1].load_state_dict(tables[0].state_dict())
    (ours := TableAdam(tables[1].parameters())).load_state_dict(theirs.state_dict())
    assert_close(train(tables[1], ours, ids), train(tables[0], theirs, ids))
    assert ours.state[tables[1].weight]["step"] == 9


@pytest.mark.parametrize(
    ("rule", "other"),
    [
        (TableAdam, partial(optim.AdamW, weight_decay=0.2)),
        (TableAdam, partial(optim.Adam, weight_decay=0.2, decoupled_weight_decay=True)),
        (TableAdam, partial(optim.Adam, fused=True)),
        (TableAdam, partial(optim.Adam, foreach=True)),
        (TableAdam, partial(optim.Adam, lr=torch.tensor(0.01), foreach=False)),
        (TableAdam, partial(optim.Adam, betas=(torch.tensor(0.5), torch.tensor(0.9)))),
        (RowwiseAdagrad, partial(optim.Adagrad, initial_accumulator_value=0.2)),
        (RowwiseAdagrad, partial(optim.Adagrad, fused=True)),
    ],
)
def test_another_optimizers_run_goes_on(rule, other):
    theirs = other((first := network(sparse=False)).parameters())
    train(first, theirs, batches(3))
    ours = rule((second := copy.deepcopy(first)).parameters())
    ours.load_state_dict(theirs.state_dict())
    assert_close(train(second, ours, batches(3, 1)), train(first, theirs, batches(3, 1)))


@pytest.mark.parametrize(
    ("rule", "other", "cause"),
    [
        (TableAdam, partial(optim.Adam, amsgrad=True), "holds max_exp_avg_sq"),
        (TableAdam, partial(optim.Adam, maximize=True), "no option maximize"),
        (TableAdam, partial(optim.Adam, weight_decay=0.1), "is added to the gradient"),
        (TableAdam, optim.NAdam, "holds mu_product"),
        (TableAdam, optim.Adamax, "holds exp_inf"),
        (TableAdam, optim.SGD, "has no eps"),
        (TableAdam, optim.RMSprop, "has no betas"),
        (TableAdam, RowwiseAdagrad, "has no betas"),
        (RowwiseAdagrad, partial(optim.Adagrad, lr_decay=0.1), "no option lr_decay"),
        (RowwiseAdagrad, partial(optim.Adagrad, maximize=True), "no option maximize"),
        (RowwiseAdagrad, partial(optim.Adagrad, weight_decay=0.1), "is added to the gradient"),
        (RowwiseAdagrad, TableAdam, "has no initial_accumulator_value"),
    ],
)
def test_a_state_that_we_could_not_follow_is_refused(rule, other, cause):
    theirs = other((model := network(sparse=False)).parameters())
    train(model, theirs, batches(1))
    before = (ours := rule(model.parameters(), lr=0.5)).state_dict()
    with pytest.raises(ValueError, match=cause):
        ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict()["param_groups"] == before["param_groups"]


def test_a_group_with_an_option_that_we_lack_is_refused():
    with pytest.raises(ValueError, match="no option amsgrad"):
        TableAdam([{"params": network().parameters(), "amsgrad": True}])


def test_loading_keeps_our_clipping_and_the_callers_lr_tensor():
    def groups(*rates):
        parts = model[0].parameters(), model[2].parameters(), model[4].parameters()
        return [{"params": part, "lr": lr} for part, lr in zip(parts, rates, strict=True)]

    model, lr = network(), torch.tensor(1.0)
    ours = TableAdam(groups(lr, lr, lr), max_grad_norm=2.0)
    ours.load_state_dict(optim.Adam(groups(0.25, 0.5, 0.25)).state_dict())
    found = [(g["lr"] is lr, g["lr"].item(), g["max_grad_norm"]) for g in ours.param_groups]
    assert found == [(True, 0.25, 2.0), (False, 0.5, 2.0), (True, 0.25, 2.0)]


@both
def test_a_step_inside_backward_trains_but_cannot_clip(rule):
    def stepping_in_backward(**options):
        for p in (model := network()).parameters():
            own = rule([p], **options)
            p.register_post_accumulate_grad_hook(lambda _, o=own: o.step() or o.zero_grad())
        for ids in batches(3):
            loss_of(model, ids).backward()
        return dict(model.named_parameters())

    whole = network()
    assert_identical(stepping_in_backward(), train(whole, rule(whole.parameters()), batches(3)))
    with pytest.raises(RuntimeError, match="max_grad_norm needs every gradient"):
        stepping_in_backward(max_grad_norm=1.0)


def own_half(ids, rank):
    return ids.chunk(2, 1)[rank]


def zero_redundancy(rank, _):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for rule in (TableAdam, RowwiseAdagrad):
        single, parallel = network(), DistributedDataParallel(network())
        expected = train(single, rule(single.parameters(), **OPTIONS), batches(6))
        file = io.BytesIO()
        for part in batches(6).chunk(2):  # the second optimizer resumes from the first
            optimizer = ZeroRedundancyOptimizer(parallel.parameters(), rule, **OPTIONS)
            if file.tell():
                optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            train(parallel, optimizer, own_half(part, rank))
            for each in range(2):
                optimizer.consolidate_state_dict(each)
                if each == rank:
                    torch.save(optimizer.state_dict(), file)
        assert_close(dict(parallel.module.named_parameters()), expected)


def shards(rank, folder):
    def sharded(dtype=None):
        return fully_shard(network(False, dtype), mesh=init_device_mesh("cpu", (2,)))

    def whole(parameters):
        return {name: p.full_tensor() for name, p in parameters.items()}

    first, later = (own_half(batches(3, seed), rank) for seed in range(2))
    for rule in (TableAdam, RowwiseAdagrad):
        for dtype in (torch.bfloat16, torch.float32):
            model, resumed = sharded(dtype), sharded(dtype)
            pairs = (
                (model, rule(model.parameters(), **OPTIONS)),
                (resumed, rule(resumed.parameters())),
            )
            train(*pairs[0], first)
            save_and_load(folder / f"{rule.__name__}{dtype}", *pairs)
            assert_identical(got := whole(train(*pairs[1], later)), whole(train(*pairs[0], later)))
        single, ids = network(False), torch.cat([batches(3), batches(3, 1)])
        assert_close(got, train(single, rule(single.parameters(), **OPTIONS), ids))

    flat = FullyShardedDataParallel(network(False), device_id=torch.device("cpu"))
    with pytest.raises(RuntimeError, match="only this rank's shards"):
        train(flat, TableAdam(flat.parameters(), max_grad_norm=1.0), first)


def under_wrappers(rank, folder):
    zero_redundancy(rank, folder)
    shards(rank, folder)


def test_wrappers_that_hand_over_a_part_of_the_parameters(tmp_path, monkeypatch):
    two_processes.run(under_wrappers, tmp_path, monkeypatch)


@pytest.mark.parametrize("rule", [TableAdam, RowwiseAdagrad])
def test_clipping_looks_past_a_parameter_with_no_gradient(rule):
    def stepped(*idle):
        (p := nn.Parameter(torch.zeros(2))).grad = torch.tensor([30.0, 40.0])
        rule([*idle, p], lr=1, eps=1, max_grad_norm=1).step()
        return p.detach()

    assert_close(stepped(nn.Parameter(torch.zeros(1))), -torch.tensor([0.6 / 1.6, 0.8 / 1.8]))


def test_sparse_adams_state_leaves_our_weight_decay_on():
    table = nn.Parameter(torch.zeros(3, 2))
    ours = TableAdam([table], weight_decay=0.1)
    ours.load_state_dict(optim.SparseAdam([table]).state_dict())
    assert ours.param_groups[0]["weight_decay"] == 0.1
