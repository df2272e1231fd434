"""Copies share no memory, writes that fail raise, and a small file cannot ask for a large model."""

import copy
import io
import json
import os
import threading
from itertools import chain
from zlib import crc32

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from model_cases import FIELDS, MODULES, columns, module_case, multifs, own_tower, scrambled
from resuming import BUILD
from support import ROOT, assert_identical
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor

from gatekern import models
from gatekern.io import file as files
from gatekern.io.held import Held
from gatekern.models import Categorical, FiBiNET, FieldEmbedding, MultiFS, load

CASES = ["FiBiNET-rich", "FiBiNETPlus", "TwoTower-shared", "POSO-rich", "MultiFS-selected"]


def saved(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


def memory(*values):
    """The storages behind tensors and modules."""
    found = []
    for value in values:
        for module in value.modules() if isinstance(value, nn.Module) else ():
            found += chain(module.parameters(False), module.buffers(False), vars(module).values())
    found = [t.to_local() if hasattr(t, "to_local") else t for t in (*found, *values)]
    return {t.untyped_storage().data_ptr() for t in found if torch.is_tensor(t)} - {0}


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", CASES)
def test_what_is_made_from_a_model_shares_no_memory_with_it(name):
    model, warm = module_case(name)[0], MODULES[name.removesuffix("-selected")][0]()
    if name == "MultiFS-selected":
        model.snapshot()
        made = [model.compact(), model.compact(1), model.compact(dtype=torch.int8)]
        made += [made[0].rows("user"), model.selection().shared, model.selection().own]
        assert not memory(made[0]) & memory(made[3])
    else:
        made = [model.ranker(["user"])] if isinstance(model, FiBiNET) else []
    warm.warm_start(model.state_dict())
    made += [warm, model._rebuilt(), model.rows("user"), model.rows("user", [0])]
    assert [type(each) for each in made if memory(each) & memory(model)] == []


def test_the_whole_of_a_sharded_model_is_a_copy(one_rank):
    model, batch = module_case("FiBiNET")[0], columns(4)
    expected, mesh = model(batch), init_device_mesh("cpu", (1,))
    table = distribute_tensor(model.embedding.weight.detach(), mesh, [Replicate()])
    model.embedding.weight = nn.Parameter(table)
    assert not memory(whole := model._whole()) & memory(model)
    assert torch.equal(whole(batch), expected)


def test_settings_of_single_layers_come_back():
    model = FiBiNET(FIELDS, 2, [3], batch_norm=True, dropout=0.5)
    model.embedding.weight.requires_grad = False
    model.head[0].norm.momentum = None
    next(m for m in model.modules() if isinstance(m, nn.Dropout)).p = 0.25
    for other in (load(io.BytesIO(saved(model))), model._rebuilt()):
        assert [k for k, p in other.named_parameters() if not p.requires_grad] == [
            "embedding.weight"
        ]
        assert other.head[0].norm.momentum is None
        assert [m.p for m in other.modules() if isinstance(m, nn.Dropout)] == [0.25]


def test_your_own_modules_are_copied_and_not_filled():
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))
    model = MultiFS(FIELDS, 3, 2, own_tower, criterion=criterion)
    given = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.0))
    loaded = load(io.BytesIO(saved(model)), tower=own_tower, criterion=given)
    assert (given.pos_weight, loaded.criterion.pos_weight) == (1, 3)
    assert not memory(model._rebuilt()) & memory(model)
    assert not memory(loaded._rebuilt()) & memory(loaded)


@pytest.mark.parametrize("tower", ["dnn", own_tower])
def test_a_model_that_changes_while_it_is_saved_still_loads(tower, tmp_path, monkeypatch):
    """It changes at each CRC, as it may when another thread trains it."""
    model = multifs(tower)

    def crc_beside_training(*arguments):
        for parameter in model.parameters():
            parameter.detach().add_(0.01)
        return crc32(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(files, "crc32", crc_beside_training)
        patch.setattr(files, "_CHUNK", 64)
        model.save(tmp_path / "model")
    assert isinstance(load(tmp_path / "model", tower=None if tower == "dnn" else tower), MultiFS)


def test_load_beside_a_thread_that_replaces_the_file(tmp_path):
    versions = [saved(FieldEmbedding([Categorical("a", rows)], 4)) for rows in (10, 3000)]
    (path := tmp_path / "model").write_bytes(versions[0])
    done = threading.Event()

    def replace():
        while not done.is_set():
            versions.reverse()
            (tmp_path / "new").write_bytes(versions[0])
            (tmp_path / "new").replace(path)

    (thread := threading.Thread(target=replace)).start()
    try:
        assert {len(load(path).weight) for _ in range(40)} <= {10, 3000}
    finally:
        done.set()
        thread.join()


class Raw(io.RawIOBase):
    """Takes 100 bytes at a time, and after `room` of them gives `then`."""

    def __init__(self, room=1 << 30, then=None):
        self.data, self.room, self.then = b"", room, then

    def writable(self):
        return True

    def write(self, data):
        if len(self.data) >= self.room:
            return self.then
        self.data += bytes(data[:100])
        return len(data[:100])


def test_short_writes_go_on_and_failed_ones_raise():
    (model := FieldEmbedding(FIELDS, 2)).save(stream := Raw())
    assert stream.data == saved(model)
    for then in (0, None):
        with pytest.raises(OSError, match="took only 200"):
            model.save(Raw(200, then))
    with pytest.raises(OSError, match="No space"):
        model.save("/dev/full")
    full = open("/dev/full", "wb", buffering=1 << 20)  # noqa: SIM115
    for call in (lambda: model.save(full), full.close):  # only the flush fails
        with pytest.raises(OSError, match="No space"):
            call()


def test_the_file_keeps_its_owner_and_its_mode(tmp_path):
    (path := tmp_path / "model").touch()
    owner = (
        (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    )
    os.chown(path, *owner)
    path.chmod(0o604)
    os.utime(path, (0, 0))
    FieldEmbedding(FIELDS, 2).save(path)
    stat = path.stat()
    assert (stat.st_uid, stat.st_gid, stat.st_mode & 0o777) == (*owner, 0o604)
    assert stat.st_mtime > 0


def test_one_model_always_gives_the_same_bytes(tmp_path):
    """The safetensors library would draw an order of the metadata for each file."""
    model = load(ROOT / "tests/stored/0.2.0/MultiFS.bin")
    model.save(tmp_path / "model")
    others = [model] * 6 + [copy.deepcopy(model), load(tmp_path / "model")]
    assert {saved(each) for each in others} == {(tmp_path / "model").read_bytes()}


def with_arguments(data, **changes):
    """The file with another config, and the CRC for that."""
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    about = json.loads(metadata["gatekern"])
    text = json.dumps(about | {"arguments": about["arguments"] | changes})
    metadata = {"gatekern": text, "crc32": str(crc32(text.encode()))}
    return io.BytesIO(safetensors.torch.save(safetensors.torch.load(data), metadata))


def selected(tower="dnn"):
    (model := multifs(tower)).select(keep=0.9)
    return model


HUGE = [{"field": "Categorical", "settings": {"name": n, "num_values": 10**9}} for n in "abcd"]
ABSURD = [
    (multifs, "num_scenarios fields embedding_dim hidden_dims"),
    (lambda: multifs(own_tower), "num_scenarios fields"),
    (lambda: selected().compact(), "num_towers num_rows fields"),
    (lambda: selected(own_tower).compact(1), "num_towers num_rows fields"),
    (lambda: module_case("POSO-rich")[0], "num_tasks num_experts hidden_dims"),
    (lambda: FiBiNET(4, 2, [], kind="all").ranker([0, 1]), "fields embedding_dim hidden_dims"),
    (lambda: models.FiBiNETPlus(4, 2, [3]), "fields"),
    (lambda: models.TwoTower(2, 2, 2, [3]), "user_fields"),
]


@pytest.mark.parametrize(("build", "options"), ABSURD)
def test_absurd_counts_are_refused_before_they_are_built(build, options):
    model = build()
    data, arguments = saved(model), model._config().arguments
    code = dict.fromkeys(model._config().code, own_tower)
    for option in options.split():
        value = {"hidden_dims": [2] * 3000, "fields": HUGE}.get(option, 10**8)
        value = 10**8 if isinstance(arguments[option], int) else value
        with pytest.raises(ValueError, match="not a readable model: its config asks for"):
            load(with_arguments(data, **{option: value}), **code)


def test_an_older_file_cannot_claim_rows_that_it_does_not_hold():
    contents = torch.load(ROOT / "tests/stored/compact-1.bin")
    kept = contents["state"]["kept"]
    contents["state"]["kept"] = kept[:, :1].expand(-1, 10**8)
    torch.save(contents, file := io.BytesIO())
    with pytest.raises(ValueError, match="its config asks for"):
        load(io.BytesIO(file.getvalue()))


# From `ncclDataType` in PyTorch's NCCLUtils.hpp.
NCCL_TYPES = {torch.int8, torch.uint8, torch.bool, torch.int32, torch.int64}
NCCL_TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@pytest.mark.parametrize("name", [*CASES, "CompactMultiFS", "Ranker", "MaskedEmbedding"])
def test_rank_0_can_broadcast_every_state(name, one_rank):
    def build():
        if name == "Ranker":
            return scrambled(BUILD["FiBiNET"]()).ranker(["user", "city"])
        return module_case(name)[0]

    source = build()
    model = scrambled(copy.deepcopy(source))
    for held in (m for m in model.modules() if isinstance(m, Held)):
        held.value.zero_()
    state = dict(source.state_dict())
    assert [k for k, t in state.items() if t.dtype not in NCCL_TYPES or not t.is_contiguous()] == []
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    assert_identical(dict(model.state_dict()), dict(source.state_dict()))


@pytest.mark.parametrize(
    "build",
    [
        *BUILD.values(),
        lambda: multifs(own_tower),
        lambda: FieldEmbedding([Categorical("user", 2, values=["a", "b"])], 2),
    ],
)
def test_another_default_device_changes_nothing(build):
    """The meta device stands in for a GPU, as any tensor that lands on it has no values."""
    source, model = scrambled(build()), build()
    code = dict.fromkeys(source._config().code, own_tower)
    expected = source.rows("user")
    torch.set_default_device("meta")
    try:
        model.warm_start(source.state_dict())
        loaded = load(io.BytesIO(saved(model)), **code)
        loaded.load_state_dict(model.state_dict())
        loaded.set_rows("user", expected[:1], [0])
        rows = loaded.rows("user")
    finally:
        torch.set_default_device(None)
    assert torch.equal(rows, expected)
