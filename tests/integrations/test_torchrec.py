"""MultiFS's masks on TorchRec's tables: unsharded against the formula, and sharded against that."""

import copy

import pytest
import torch
import two_processes
from torch import nn
from torch.testing import assert_close
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import gatekern
from gatekern.integrations.torchrec import MaskedEmbeddingCollection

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


def masked_collection():
    tables = [
        EmbeddingConfig(name=name, embedding_dim=4, num_embeddings=rows, feature_names=features)
        for name, (rows, features) in TABLES.items()
    ]
    masked = MaskedEmbeddingCollection(EmbeddingCollection(tables), 3)
    nn.init.normal_(masked.gates)
    masked.set_temperature(2)
    return masked


@pytest.mark.parametrize("hard", [False, True])
def test_it_is_masked_embedding_on_the_joined_tables(hard):
    masked, table = masked_collection(), gatekern.nn.MaskedEmbedding(20, 4, 3)
    masked.hard = hard
    state = {k: v for k, v in masked.state_dict().items() if not k.startswith("collection")}
    table.load_state_dict(state | {"weight": torch.cat(list(masked.collection.parameters()))})
    own, shared = masked(*batch(SAMPLES), return_shared=True)
    assert list(own) == list(OUTPUTS)
    for name, home in OUTPUTS.items():
        lists = [(ids[name.partition("@")[0]], scenario) for ids, scenario in SAMPLES]
        ids, scenario = torch.tensor([(i, k) for each, k in lists for i in each]).unbind(1)
        expected = table(ids + 11 * (home == "videos"), scenario, return_shared=True)
        assert_close((own[name].values(), shared[name].values()), expected)
        assert own[name].lengths().tolist() == [len(each) for each, _ in lists]
    assert masked.selection().per_field()["videos"]["shared"] == (masked.gates[11:, 0] > 0).sum()


def test_bad_input():
    masked = masked_collection()
    with pytest.raises(IndexError, match=r"feature 'video' holds 9.*\[0, 9\)"):
        masked(*batch([({"user": [0], "video": [9], "seen": []}, 0)]))
    with pytest.raises(ValueError, match="scenario must have shape"):
        masked(batch(SAMPLES)[0], torch.zeros(3).long())
    with pytest.raises(TypeError, match="must be an EmbeddingCollection"):
        MaskedEmbeddingCollection(nn.Embedding(3, 4), 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked, self.head = masked_collection(), nn.Linear(4, 2)

    def forward(self, features, scenario):
        own, shared, l1, products = self.masked(features, scenario, True, return_penalties=True)
        rows = torch.cat([each.values() for each in (*own.values(), *shared.values())])
        return self.head(rows).sin().sum() / len(scenario) + 0.1 * (l1.sum() + products), own


def sharded_against_whole(rank, _):
    for hard in (False, True):
        torch.manual_seed(0)  # shards of unequal size leave the ranks' generators apart
        single = Model()
        single.masked.hard = hard
        model, sharder = copy.deepcopy(single), EmbeddingCollectionSharder()
        tables = model.masked.collection
        apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.5})
        places = {"users": row_wise(), "videos": table_wise(1) if hard else row_wise()}
        plan = construct_module_sharding_plan(tables, places, sharder, 2, 2, "cpu")
        parallel = DistributedModelParallel(
            model, plan=ShardingPlan({"masked.collection": plan}), sharders=[sharder]
        )
        for name, table in parallel.state_dict().items():
            for shard in table.local_shards() if "collection" in name else []:
                first, rows = shard.metadata.shard_offsets[0], len(shard.tensor)
                assert rows < 11
                shard.tensor.detach().copy_(single.state_dict()[name][first : first + rows])

        own = batch(SAMPLES[2 * rank : 2 * rank + 2])
        dense = [model.masked.gates, model.masked.threshold, *model.head.parameters()]
        optimizers = [torch.optim.SGD(each, 0.5) for each in (dense, single.parameters())]
        for _ in range(3):  # the later steps show that both the tables and the gates have learned
            loss, got = parallel(*own)
            expected = single(*own)[1]
            assert_close(*({k: v.values() for k, v in d.items()} for d in (got, expected)))
            (loss + single(*batch(SAMPLES))[0]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(dense[:2], [single.masked.gates, single.masked.threshold])


def test_two_processes_match_the_unsharded_result(tmp_path, monkeypatch):
    two_processes.run(sharded_against_whole, tmp_path, monkeypatch)
