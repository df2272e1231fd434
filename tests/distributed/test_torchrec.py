"""MultiFS's masks on TorchRec's tables: unsharded against the formula, and sharded against that."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torchrec.fx
import two_processes
from torch import nn
from torch.testing import assert_close
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, embedding, embeddingbag, utils
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.streamable import Pipelineable

import gatekern
from gatekern.integrations.torchrec import MaskedEmbeddingCollection
from gatekern.models import Categorical, MultiFS
from gatekern.optim import RowwiseAdagrad, TableAdam

TABLES = {"users": (11, ["user", "video"]), "videos": (9, ["video", "seen"])}
OUTPUTS = {"user": "users", "video@users": "users", "video@videos": "videos", "seen": "videos"}
SAMPLES = [  # each feature's ids, and the scenario
    ({"user": [10], "video": [3], "seen": [8, 0, 8]}, 0),
    ({"user": [0], "video": [8], "seen": []}, 0),
    ({"user": [], "video": [3], "seen": [1]}, 2),
    ({"user": [10], "video": [0], "seen": [7, 2]}, 1),
]


def batch(samples):
    keys = ["seen", "user", "video"]
    lists = [ids[key] for key in keys for ids, _ in samples]
    features = KeyedJaggedTensor.from_lengths_sync(
        keys,
        torch.tensor([i for ids in lists for i in ids]),
        torch.tensor([len(ids) for ids in lists]),
    )
    return features, torch.tensor([scenario for _, scenario in samples])


def masked_collection(device=None):
    tables = [
        EmbeddingConfig(name=name, embedding_dim=4, num_embeddings=rows, feature_names=features)
        for name, (rows, features) in TABLES.items()
    ]
    masked = MaskedEmbeddingCollection(EmbeddingCollection(tables, device), 3, device=device)
    nn.init.normal_(masked.gates)
    masked.set_temperature(2)
    return masked


@pytest.mark.parametrize("hard", [False, True])
def test_it_is_masked_embedding_on_the_joined_tables(hard):
    masked, table = masked_collection(), gatekern.nn.MaskedEmbedding(20, 4, 3)
    masked.hard = hard
    state = {k: v for k, v in masked.state_dict().items() if "." not in k}
    table.load_state_dict(state | {"weight": torch.cat(list(masked.collection.parameters()))})
    own, shared = masked(*batch(SAMPLES), return_shared=True)
    assert list(own) == list(OUTPUTS)
    for name, home in OUTPUTS.items():
        lists = [(ids[name.partition("@")[0]], scenario) for ids, scenario in SAMPLES]
        ids, scenario = torch.tensor([(i, k) for each, k in lists for i in each]).unbind(1)
        expected = table(ids + 11 * (home == "videos"), scenario, return_shared=True)
        assert_close((own[name].values(), shared[name].values()), expected)
        assert own[name].lengths().tolist() == [len(each) for each, _ in lists]
    seen = slice(11, None) if hard else [11 + i for i in (0, 1, 2, 3, 7, 8)]
    assert masked.selection().per_field()["videos"]["shared"] == (masked.gates[seen, 0] > 0).sum()


def test_a_budget_is_multifs_own():
    masked, other = masked_collection(), masked_collection()
    model = MultiFS(
        [Categorical(name, rows) for name, (rows, _) in TABLES.items()], 4, 3, "dnn", [2]
    )
    model.embedding.gates.detach().copy_(masked.gates)
    masked.select(keep=0.9)
    other.load_state_dict(masked.state_dict())
    kept = other.select({"videos": 8}, keep=0.4).kept
    assert (other.hard, kept.any(1).sum()) == (True, 8)
    assert torch.equal(kept, model.select({"videos": 8}, keep=0.4).kept)
    rows = other(*batch(SAMPLES))["seen"].values()
    assert torch.equal(rows.any(1), kept[[19, 11, 19, 12, 18, 13], [0, 0, 0, 2, 1, 1]])


def test_bad_input():
    masked = masked_collection()
    with pytest.raises(IndexError, match=r"feature 'video' holds 9.*\[0, 9\)"):
        masked(*batch([({"user": [0], "video": [9], "seen": []}, 0)]))
    with pytest.raises(ValueError, match="scenario must have shape"):
        masked(batch(SAMPLES)[0], torch.zeros(3).long())
    with pytest.raises(TypeError, match="must be an EmbeddingCollection"):
        MaskedEmbeddingCollection(nn.Embedding(3, 4), 2)


class Model(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.masked, self.head = masked_collection(device), nn.Linear(4, 2, device=device)

    def forward(self, features, scenario):
        own, shared, l1, products = self.masked(features, scenario, True, return_penalties=True)
        rows = torch.cat([each.values() for each in (*own.values(), *shared.values())])
        return self.head(rows).sin().sum() / scenario.size(0) + 0.1 * (l1.sum() + products), own


def sharded(single, hard, rule=torch.optim.SGD, **options):
    model, sharder = copy.deepcopy(single), EmbeddingCollectionSharder()
    tables = model.masked.collection
    if rule:
        apply_optimizer_in_backward(rule, tables.parameters(), {"lr": 0.5, **options})
    places = {"users": row_wise(), "videos": table_wise(1) if hard else row_wise()}
    plan = construct_module_sharding_plan(tables, places, sharder, 2, 2, "cpu")
    for each in plan.values():
        each.compute_kernel = "fused"  # as the planner chooses
    parallel = DistributedModelParallel(
        model, plan=ShardingPlan({"masked.collection": plan}), sharders=[sharder]
    )
    for name, table in parallel.state_dict().items():
        for shard in table.local_shards() if "collection" in name else []:
            first, rows = shard.metadata.shard_offsets[0], len(shard.tensor)
            assert rows < 11
            shard.tensor.detach().copy_(single.state_dict()[name][first : first + rows])
    return model, parallel


def sharded_against_whole(rank, _):
    for hard in (False, True):
        torch.manual_seed(0)  # shards of unequal size leave the ranks' generators apart
        single = Model()
        single.masked.hard = hard
        model, parallel = sharded(single, hard)
        own = batch(SAMPLES[2 * rank : 2 * rank + 2])
        dense = [model.masked.gates, model.masked.threshold, *model.head.parameters()]
        optimizers = [torch.optim.SGD(each, 0.5) for each in (dense, single.parameters())]
        for _ in range(3):  # the later steps show that both the tables and the gates have learned
            loss, got = parallel(*own)
            expected = torch.no_grad()(single)(*own)[1]
            assert_close(*({k: v.values() for k, v in d.items()} for d in (got, expected)))
            (loss + single(*batch(SAMPLES))[0]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(dense[:2], [single.masked.gates, single.masked.threshold])
        model.masked.select(keep=0.9)
        state = parallel.state_dict()
        model.masked.select(keep=0.7)
        parallel.load_state_dict(state)
        assert_close(*(each.masked.select(keep=0.5).kept for each in (model, single)))
        got, expected = parallel(*own)[1], single(*own)[1]
        assert_close(*({k: v.values() for k, v in d.items()} for d in (got, expected)))


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor
    scenario: torch.Tensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device), self.scenario.to(device))

    def record_stream(self, stream):
        raise AssertionError("a CPU has no streams")


class OnBatches(Model):
    def forward(self, batch):
        return super().forward(batch.features, batch.scenario)


def pipelined_against_whole(rank):
    torch.manual_seed(0)
    single = OnBatches()
    model, parallel = sharded(single, False)
    dense = [model.masked.gates, model.masked.threshold, *model.head.parameters()]
    pipeline = TrainPipelineSparseDist(parallel, torch.optim.SGD(dense, 0.5), torch.device("cpu"))
    optimizer = torch.optim.SGD(single.parameters(), 0.5)
    steps = [SAMPLES[i:] + SAMPLES[:i] for i in range(4)]
    own = [Batch(*batch(samples[2 * rank : 2 * rank + 2])) for samples in steps]
    batches = iter(own)
    for samples, half in zip(steps, own, strict=True):
        got, expected = pipeline.progress(batches), single(half)[1]
        assert_close(*({k: v.values() for k, v in d.items()} for d in (got, expected)))
        single(Batch(*batch(samples)))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(dense[:2], [single.masked.gates, single.masked.threshold])
    assert type(model.masked.collection.forward).__name__ == "PipelinedForward"  # it overlaps


def rules(rank):
    torch.manual_seed(0)
    single, own = Model(), batch(SAMPLES[2 * rank : 2 * rank + 2])
    model, parallel = sharded(single, False, None)
    with pytest.raises(RuntimeError, match="'users' by its own default"):
        parallel(*own)
    with pytest.raises(ValueError, match="steps a sharded table inside backward"):
        TableAdam(parallel.parameters(), lr=0)
    with pytest.raises(ValueError, match=r"Cannot cast .*TableAdam"):
        sharded(single, False, TableAdam)
    with pytest.raises(ValueError, match="weight_decay, which FBGEMM cannot run"):
        sharded(single, False, RowwiseAdagrad, weight_decay=0.1)
    model, parallel = sharded(single, False, RowwiseAdagrad, eps=0.1)
    parallel(*own)[0].backward()
    for table in single.masked.collection.embeddings.values():
        table.sparse = True
    single(*batch(SAMPLES))[0].backward()
    RowwiseAdagrad(single.masked.collection.parameters(), 0.5, eps=0.1).step()
    got, expected = model(*own)[1], single(*own)[1]
    assert_close(*({k: v.values() for k, v in d.items()} for d in (got, expected)))


def from_the_meta_device(rank):
    """With TorchRec's own planner, which also reads the tables' rule."""
    model = Model(torch.device("meta"))
    apply_optimizer_in_backward(RowwiseAdagrad, model.masked.collection.parameters(), {"lr": 0.5})
    parallel, masked = DistributedModelParallel(model), model.masked
    assert (masked.gates == 0.5).all()
    assert not masked.selected.value.any()
    parallel(*batch(SAMPLES[2 * rank : 2 * rank + 2]))[0].backward()
    seen = [0, 3, 8, 10, *(11 + i for i in (0, 1, 2, 3, 7, 8))]
    assert masked.selection().shared.nonzero().flatten().tolist() == seen


def test_other_torchrec_models_are_as_they_were():
    assert embedding.merge_fused_params is utils.merge_fused_params
    assert embeddingbag.merge_fused_params is utils.merge_fused_params
    assert utils.merge_fused_params.__module__ == utils.__name__
    for rule in (RowwiseAdagrad, TableAdam):
        with pytest.raises(ValueError, match="Cannot cast"):
            utils.optimizer_type_to_emb_opt_type(rule)


def test_an_unsharded_collection_keeps_a_rule_that_fbgemm_lacks():
    masked = masked_collection()
    tables = list(masked.collection.parameters())
    apply_optimizer_in_backward(RowwiseAdagrad, tables, {"lr": 0.5, "weight_decay": 0.1})
    before = masked.state_dict()["collection.embeddings.users.weight"].clone()
    masked(*batch(SAMPLES))["user"].values().sum().backward()
    assert_close(tables[0][1], 0.95 * before[1])


def plain_and_pipelined(rank, folder):
    from_the_meta_device(rank)
    rules(rank)
    sharded_against_whole(rank, folder)
    pipelined_against_whole(rank)


def test_two_processes_match_the_unsharded_result(tmp_path, monkeypatch):
    two_processes.run(plain_and_pipelined, tmp_path, monkeypatch)


def test_fx():
    masked, inputs = masked_collection(), batch(SAMPLES)
    traced = torchrec.fx.symbolic_trace(masked)
    for options in ((), (True,)):
        got, expected = (m(*inputs, *options) for m in (traced, masked))
        assert type(got) is type(expected)
        assert_close(*((d[1] if options else d)["seen"].values() for d in (got, expected)))
