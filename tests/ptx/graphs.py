"""Stand-ins for torch.cuda's graphs and streams, over CPU tensors.

A replay repeats PyTorch's operators and our launches on the captured tensors, and no Python between
them. What would wait for a GPU raises during capture. Unlike a real capture, this one also runs.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gatekern.runtime import checks, tracing
from gatekern.runtime.plans import Plan

from .driver import admit

_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"


def waits_for_the_device(func, args):
    name = func.overloadpacket.__name__
    if name in _INDEXING:
        return any(t is not None and t.dtype == torch.bool for t in args[1])
    if name in ("add", "add_") and all(getattr(t, "is_sparse", False) for t in args[:2]):
        return args[0]._nnz() + args[1]._nnz() > args[0].numel()  # CUDA then coalesces the sum
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name == "_coalesce" or bool(tags & set(func.tags))


def _parts(results):
    for t in filter(torch.is_tensor, tree_leaves(results)):
        yield from (t._indices(), t._values()) if t.is_sparse else (t,)


def _again(func, args, kwargs, held):
    for old, new in zip(held, _parts(func(*args, **kwargs)), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        if waits_for_the_device(func, args):
            raise RuntimeError(f"{func} waits for the device, which a capture does not permit")
        results = func(*args, **kwargs or {})
        if not (func.is_view or torch.Tag.inplace_view in func.tags or "empty" in func.__name__):
            # Aliases, as `squeeze_` and its like may yet reshape the tensors themselves.
            held = args, kwargs or {}, list(_parts(results))
            self.steps.append(partial(_again, func, *tree_map_only(Tensor, Tensor.detach, held)))
        return results

    def launch(self, plan, values):
        def run():
            admit(tensors)
            return plan._run(values, tensors, 0)

        with _disable_current_modes():
            tensors = plan.bind(values)
            self.steps.append(run)
            return run()

    def replay(self):
        with torch.no_grad():
            for step in self.steps:
                step()


@contextmanager
def capture(graph, stream=None):
    with (
        patch.object(tracing, "dispatch_modes", lambda: 0),  # or ops would take the reference
        patch.object(checks, "readable", lambda _: None),  # as for a GPU tensor
        patch.object(Plan, "__call__", lambda plan, values: graph.launch(plan, values)),
        graph,
    ):
        yield


def _nothing(*_):
    pass


def _stream():
    return SimpleNamespace(wait_stream=_nothing, synchronize=_nothing)


STAND_INS = {
    "CUDAGraph": Graph,
    "graph": capture,
    "Stream": _stream,
    "current_stream": _stream,
    "stream": nullcontext,
    **dict.fromkeys(["synchronize", "_sleep", "set_sync_debug_mode"], _nothing),
}
