"""TableAdam and RowwiseAdagrad as optimizers. test_table_update.py has their kernels."""

import copy
import io
import pickle

import pytest
import torch
import two_processes
from model_cases import FIELDS, MODELS, multifs_batch, rich_columns, scrambled
from optimizer_cases import batches, both, loss_of, network, train
from support import assert_identical
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gatekern
from gatekern._diagnostics.accuracy import sparse
from gatekern.models import MultiFS
from gatekern.optim import RowwiseAdagrad, TableAdam


def held(state):
    return {name: t for name, t in state.items() if torch.is_tensor(t)}


def test_groups_a_scheduler_and_clipping_match_pytorchs_adamw():
    found = []
    for ours in (True, False):
        model = network(sparse=ours)
        groups = [
            {"params": model[0].parameters(), "betas": (0.5 if ours else 0.0, 0.99), "eps": 1e-4},
            {"params": model[1:].parameters(), "lr": 3e-3, "weight_decay": 0.2},
        ]
        if ours:
            optimizer = TableAdam(groups, 0.02, max_grad_norm=2.1)
        else:
            optimizer = torch.optim.AdamW(groups, 0.02, weight_decay=0)
        scheduler, norms = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30), []
        for ids in batches(30):
            optimizer.zero_grad()
            loss_of(model, ids).backward()
            if not ours:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 2.1))
            optimizer.step()
            scheduler.step()
        found.append(dict(model.named_parameters()))
    assert min(norms) < 2.1 < max(norms)
    assert_close(*found)


@both
@pytest.mark.parametrize("kind", ["float32", "float64", "complex64", "bfloat16", "transposed"])
def test_a_dense_parameter_takes_pytorchs_step(rule, kind):
    dtype = getattr(torch, kind, torch.float32)
    start = torch.randn(7, 5, dtype=dtype)
    ours = nn.Parameter(start.T.contiguous().T if kind == "transposed" else start.clone())
    theirs = nn.Parameter(start.to(torch.promote_types(dtype, torch.float32)))
    if rule is TableAdam:
        pair = (
            rule([ours], 0.1, weight_decay=0.3),
            torch.optim.AdamW([theirs], 0.1, weight_decay=0.3),
        )
    else:
        options = {"lr": 0.1, "eps": 1e-8, "initial_accumulator_value": 0.2}
        pair = rule([ours], weight_decay=0.3, **options), torch.optim.Adagrad([theirs], **options)
    for _ in range(4):
        ours.grad = torch.randn(5, 7, dtype=dtype).T
        theirs.grad = ours.grad.to(theirs.dtype)
        if kind == "bfloat16":  # ours rounds at random
            theirs.data = ours.detach().float()
        theirs.data *= 1 if rule is TableAdam else 0.97
        for optimizer in pair:
            optimizer.step()
        assert_close(ours, theirs.to(dtype))
    assert_close(held(pair[0].state[ours]), pair[1].state[theirs])


@pytest.mark.parametrize("kinds", ["ddssds", "sdsdds"])
def test_gradients_that_are_sometimes_dense(kinds):
    ours, theirs = (nn.Parameter(torch.ones(9, 4)) for _ in range(2))
    pair = [
        make([p], 0.1, (0.0, 0.9)) for make, p in ((TableAdam, ours), (torch.optim.Adam, theirs))
    ]
    rowwise, total = RowwiseAdagrad([other := nn.Parameter(torch.ones(9, 4))]), 0
    for kind in kinds:
        grad = sparse(torch.randint(9, (4,)), torch.randn(4, 4), ours)
        theirs.grad = grad.to_dense()
        ours.grad = other.grad = grad if kind == "s" else grad.to_dense()
        total += theirs.grad.square().mean(1)
        for optimizer in (*pair, rowwise):
            optimizer.step()
    assert_close(ours, theirs)
    assert_close(held(rowwise.state[other]), {"step": torch.tensor(6).int(), "row_sum": total})


def test_the_initial_accumulator():
    table = nn.Parameter(torch.zeros(3, 2))
    table.grad = sparse(torch.tensor([1, 1]), torch.tensor([[1.0, 3.0], [0.0, 4.0]]), table)
    RowwiseAdagrad([table], 1.0, initial_accumulator_value=75).step()
    assert_close(table.detach(), torch.tensor([[0, 0], [-0.1, -0.7], [0, 0]]))


@both
def test_accumulation_and_a_closure(rule):
    model, whole = network(), network()
    optimizer = rule(model.parameters(), 0.01, eps=1e-4)
    for ids in batches(5):

        def closure(ids=ids):
            optimizer.zero_grad()
            for half in ids.chunk(2):
                (loss_of(model, half) / 2).backward()
            return "the loss"

        assert optimizer.step(closure) == "the loss"
    expected = train(whole, rule(whole.parameters(), 0.01, eps=1e-4), batches(5))
    assert_close(dict(model.named_parameters()), expected)


@both
def test_grad_scaler_unscales_before_clipping_and_skips_an_overflow(rule):
    model, plain, scaler = network(), network(), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = rule(model.parameters(), eps=1e-3, max_grad_norm=0.9)
    for step, ids in enumerate(batches(4)):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, ids)).backward()
        if step == 1:
            model[0].weight.grad._values()[3, 2] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    unscaled = rule(plain.parameters(), eps=1e-3, max_grad_norm=0.9)
    assert_identical(dict(model.named_parameters()), train(plain, unscaled, batches(4)[[0, 2, 3]]))
    assert scaler.get_scale() == 512


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_resume_is_bit_exact(rule, dtype):
    model, resumed, file = network(dtype=dtype), network(dtype=dtype), io.BytesIO()
    optimizer = rule(model.parameters(), 0.02, weight_decay=0.1, max_grad_norm=0.7)
    train(model, optimizer, batches(260)[:, :1] if dtype == torch.bfloat16 else batches(3))
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file)
    resumed.load_state_dict(weights)
    loaded = rule(resumed.parameters())
    loaded.load_state_dict(state)
    copied, copied_optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    expected = train(model, optimizer, batches(3, 1))
    assert_identical(train(resumed, loaded, batches(3, 1)), expected)
    assert_identical(train(copied, copied_optimizer, batches(3, 1)), expected)
    assert_identical(loaded.state_dict()["state"], optimizer.state_dict()["state"])
    floats = {t.dtype for s in loaded.state.values() for k, t in held(s).items() if "step" not in k}
    assert floats == {torch.promote_types(dtype, torch.float32)}


def test_a_run_under_dense_adam_goes_on_with_sparse_gradients():
    dense, model = network(sparse=False), network()
    adam, optimizer = torch.optim.Adam(dense.parameters(), 0.01), TableAdam(model.parameters())
    adam.param_groups[0]["betas"] = 0.0, 0.9
    train(dense, adam, batches(3))
    model.load_state_dict(dense.state_dict())
    optimizer.load_state_dict(adam.state_dict())
    assert_close(train(model, optimizer, batches(3, 1)), train(dense, adam, batches(3, 1)))


@both
@pytest.mark.parametrize("index", [0, 2], ids=["table", "dense"])
def test_the_state_of_another_model_is_refused(rule, index):
    model, other = network(), network()
    other[index].weight = nn.Parameter(other[index].weight[:-1])
    small, optimizer = rule(other.parameters()), rule(model.parameters())
    loss_of(model, batches(1)[0]).backward()
    for p, like in zip(other.parameters(), model.parameters(), strict=True):
        p.grad = torch.ones_like(p).to_sparse(1) if like.grad.is_sparse else torch.ones_like(p)
    small.step()
    optimizer.load_state_dict(small.state_dict())
    with pytest.raises(ValueError, match=r"the state.* must have shape"):
        optimizer.step()
    assert_identical(model.state_dict(), network().state_dict())


@both
def test_a_step_before_backward_raises_as_in_pytorch(rule):
    for p in (model := network()).parameters():
        loss_of(model, batches(1)[0]).backward()
        loss = p.square().sum()
        rule([p]).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@both
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_only_the_first_step_allocates_anything_like_a_table(rule, backend):
    model = network()
    model[0] = nn.Embedding(100_000, 6, sparse=True)
    optimizer, largest = rule(model.parameters(), weight_decay=0.1, max_grad_norm=1.0), []
    for seed in range(2):
        with gatekern.use_backend(backend), torch.profiler.profile(profile_memory=True) as profile:
            train(model, optimizer, batches(1, seed))
        largest.append(max(event.self_cpu_memory_usage for event in profile.events()))
    assert largest[1] < 100_000 < largest[0]


@both
def test_a_step_reads_no_value(rule):
    """On a GPU that would wait for the device. On the meta device it raises."""
    table = nn.Parameter(torch.empty(9, 4, device="meta"))
    table.grad = sparse(torch.tensor([1, 1]), torch.ones(2, 4), table)
    optimizer = rule([table], max_grad_norm=1.0)
    optimizer.step()
    assert all(t.is_meta for t in held(optimizer.state[table]).values())


def test_a_table_that_is_not_contiguous_takes_the_reference():
    tables = [nn.Parameter(torch.ones(4, 5).T), nn.Parameter(torch.ones(5, 4))]
    for table in tables:
        table.grad = sparse(torch.tensor([3, 1, 3]), torch.arange(12.0).view(3, 4), table)
    optimizer = TableAdam(tables[::-1], 0.1, eps=1.0)
    with gatekern.use_backend("cpu"), pytest.raises(RuntimeError, match="not contiguous"):
        optimizer.step()
    with pytest.warns(RuntimeWarning, match="the table or its state is not contiguous"):
        optimizer.step()
    assert_close(*tables)


def test_a_freed_table_raises():
    table = nn.Parameter(torch.ones(5, 4))
    table.grad = sparse(torch.tensor([4]), torch.ones(1, 4), table)
    optimizer = TableAdam([table])
    optimizer.step()
    table.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="freed or shrunk"):
        optimizer.step()


@pytest.mark.parametrize(
    ("rule", "option", "value"),
    [
        (TableAdam, "lr", -1),
        (TableAdam, "lr", torch.tensor(-1.0)),
        (RowwiseAdagrad, "lr", torch.ones(2)),
        (TableAdam, "betas", (0.9, 1.0)),
        (TableAdam, "eps", float("nan")),
        (TableAdam, "max_grad_norm", 0),
        (RowwiseAdagrad, "weight_decay", -1),
        (RowwiseAdagrad, "initial_accumulator_value", -1),
    ],
)
def test_bad_options(rule, option, value):
    params = list(network().parameters())
    with pytest.raises(ValueError, match=f"{option} must"):
        rule(params, **{option: value})
    with pytest.raises(ValueError, match=f"{option} must"):
        rule([{"params": params, option: value}])


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_compiled_step():
    model, plain = network(), network()
    optimizer = TableAdam(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    expected = train(plain, TableAdam(plain.parameters()), batches(2))
    assert_identical(train(model, optimizer, batches(2)), expected)


def twins(name):
    """A model with dense gradients, the same with sparse ones, and how to call them."""
    (dense, call), (ours, _) = MODELS[name](), MODELS[name](sparse=True)
    ours.load_state_dict(scrambled(dense).state_dict())
    return dense, ours, call


@pytest.mark.parametrize("name", MODELS)
def test_every_model_trains_as_under_dense_adam(name):
    dense, ours, call = twins(name)
    options = {"lr": 0.01, "betas": (0.0, 0.99), "eps": 1e-3}
    pair = torch.optim.Adam(dense.parameters(), **options), TableAdam(ours.parameters(), **options)
    for batch in map(rich_columns, (4, 1, 6, 4)):
        for model, optimizer in zip((dense, ours), pair, strict=True):
            optimizer.zero_grad()
            call(model, batch).sin().sum().backward()
            optimizer.step()
    assert_close([*ours.parameters(), *ours.buffers()], [*dense.parameters(), *dense.buffers()])
    assert any("row_step" in held(state) for state in pair[1].state.values())


def test_multifs_searches_and_retrains_as_under_dense_adam():
    found = []
    for rule in (torch.optim.Adam, TableAdam):
        torch.manual_seed(0)
        model = scrambled(MultiFS(FIELDS, 3, 3, "dnn", [5], sparse=rule is TableAdam))
        model.snapshot()
        for searching in (True, False):
            optimizer = rule(model.parameter_groups(0.01), betas=(0.0, 0.99), eps=1e-3)
            for _ in range(4):
                optimizer.zero_grad()
                model(*multifs_batch([0, 2, 1, 0])).total.backward()
                optimizer.step()
            if searching:
                model.select(keep=0.6)
                model.rewind()
        found.append(model.state_dict() | {"_extra_state": None})  # the config differs in sparse
    assert_close(*found)
    assert "row_step" in held(optimizer.state[model.embedding.weight])


@pytest.mark.parametrize("name", MODELS)
def test_what_ddp_is_told_changes_no_name_and_no_trace(name):
    dense, ours, call = twins(name)
    assert list(dict(ours.named_parameters())) == list(dict(dense.named_parameters()))
    assert [type(m) for m in ours.modules()] == [type(m) for m in dense.modules()]
    by_module = [p for m in ours.modules() for p in m.parameters(recurse=False)]
    assert list(map(id, by_module)) == list(map(id, ours.parameters()))

    class Called(nn.Module):
        def forward(self, batch):
            return call(self.model, batch)

    called, batch = Called(), rich_columns(4)
    called.model = ours
    for traced in (torch.export.export(called, (batch,)).module(), copy.deepcopy(called)):
        assert_close(traced(batch), call(dense, batch))


def under_ddp(rank, folder):
    for name in MODELS:
        _, single, call = twins(name)
        parallel = DistributedDataParallel(copy.deepcopy(single))
        pair = [TableAdam(model.parameters(), 0.01, eps=1e-3) for model in (single, parallel)]
        for batch in map(rich_columns, (8, 8, 8)):
            call(single, batch).mean().backward()
            call(parallel, {k: t.chunk(2)[rank] for k, t in batch.items()}).mean().backward()
            for optimizer in pair:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(parallel.module.state_dict(), single.state_dict())
    for rule in (TableAdam, RowwiseAdagrad):
        single = network()
        parallel = DistributedDataParallel(copy.deepcopy(single))
        for model, ids in (single, batches(6)), (parallel, batches(6).chunk(2, 1)[rank]):
            train(model, rule(model.parameters(), 0.01, eps=1e-4, max_grad_norm=0.7), ids)
        assert_close(parallel.module.state_dict(), single.state_dict())
        replicas = [None, None]
        torch.distributed.all_gather_object(replicas, parallel.state_dict())
        assert_identical(*replicas)


def test_ddp_over_gloo(tmp_path, monkeypatch):
    two_processes.run(under_ddp, tmp_path, monkeypatch)
