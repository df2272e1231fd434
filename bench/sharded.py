"""Each rank's memory, and the bytes that it sends in a step, with sharded tables.

.venv/bin/torchrun --nproc-per-node 2 bench/sharded.py multifs 1e7
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # an optimizer imports it later, and its code is no part of the model's memory
import torch.distributed as dist
import torch.distributed.tensor
from op_cases import zipf_ids
from torch.utils._python_dispatch import TorchDispatchMode

from gatekern.integrations.torchrec import shard
from gatekern.models import Categorical, FiBiNET, MultiFS
from gatekern.optim import RowwiseAdagrad

BATCH, FIELDS, WIDTH, SCENARIOS, HIDDEN = 2048, 39, 16, 3, [64]


class Sent(TorchDispatchMode):
    """To other ranks. An all-reduce counts as a ring would send it, and so does a broadcast."""

    exchanged = reduced = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ranks, name = dist.get_world_size(), func.name()
        if name == "c10d::alltoall_base_":
            sizes = args[4] or [1] * ranks
            self.exchanged += args[1].nbytes * (1 - sizes[dist.get_rank()] / max(sum(sizes), 1))
        elif name in ("c10d::allreduce_", "c10d::broadcast_"):
            self.reduced += sum(t.nbytes for t in args[0]) * 2 * (ranks - 1) / ranks
        elif "c10d" in name:
            raise NotImplementedError(f"{name} is not counted")
        return func(*args, **kwargs or {})


def mebibytes(name: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(name + ":")[2].split()[0]) / 1024


def main(name: str, rows: int) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    fields = [Categorical(f"f{i}", rows // FIELDS) for i in range(FIELDS)]
    options: dict[str, Any] = {"hidden_dims": HIDDEN, "device": "meta"}
    searches, before = name == "multifs", mebibytes("VmRSS")
    kind, others = (MultiFS, [SCENARIOS]) if searches else (FiBiNET, [])
    model, optimizer = shard(kind(fields, WIDTH, *others, **options), RowwiseAdagrad)

    def step() -> None:
        ids = zipf_ids(BATCH, FIELDS, rows, torch.default_generator) % (rows // FIELDS)
        given = torch.randint(SCENARIOS, (BATCH,)), torch.rand(BATCH).round()
        (model(ids, *given).total if searches else model(ids).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    memory = (
        f"{mebibytes('VmRSS') - before:.0f} MiB held, {mebibytes('VmHWM') - before:.0f} at most"
    )
    with Sent() as sent:
        step()
    traffic = f"{sent.exchanged / 1e6:.2f} MB of ids and rows, {sent.reduced / 1e6:.2f} MB reduced"
    print(f"rank {dist.get_rank()}: {memory}; {traffic}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(float(sys.argv[2])))
