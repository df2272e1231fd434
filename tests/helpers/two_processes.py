"""Runs a test's function in two or more gloo processes on loopback."""

from datetime import timedelta

import torch
import torch.distributed as dist


def _enter(rank, function, folder, count):
    torch.set_num_threads(1)
    store = f"file://{folder}/store{count}"
    dist.init_process_group("gloo", store, timedelta(minutes=3), world_size=count, rank=rank)
    torch.manual_seed(0)
    function(rank, folder)
    dist.barrier()
    dist.destroy_process_group()


def run(function, folder, monkeypatch, count=2):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_enter, (function, folder, count), nprocs=count)
