"""What a forward and a backward pass ask of a GPU, counted with none."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from workloads import Workload

import gatekern
from gatekern._diagnostics.accuracy import Case
from gatekern.runtime import checks, tracing

_GATHERS = "embedding", "gather", "index", "index_select"
_NO_WORK = "empty|sparse_coo_tensor|coalesced|nnz|_dim$"
_SCATTERS = "index_add", "index_put", "scatter", "scatter_add"


class Call(NamedTuple):
    """A call of one of PyTorch's operators that does work. On a GPU it is at least one launch."""

    name: str
    inputs: list[Tensor]
    results: list[Tensor]

    @property
    def bytes(self) -> int:
        """Each input once and each result once. Of an indexed table, only the part indexed."""
        read, written = ([*map(_distinct_bytes, ts)] for ts in (self.inputs, self.results))
        if self.name in _GATHERS:
            read[0] = written[0]
        elif self.name in _SCATTERS:
            read[0] = written[0] = read[-1]
        elif self.name == "sparse_mask":
            read[0] = written[0]
        elif self.name == "add" and [t.is_sparse for t in self.inputs] == [False, True]:
            read[0] = written[0] = read[1]
        elif self.name in ("copy", "fill", "zero") or "new_" in self.name or "_like" in self.name:
            read[0] = 0
        return sum(read) + sum(written)


def _distinct_bytes(t: Tensor) -> int:
    if t.is_sparse:
        return _distinct_bytes(t._indices()) + _distinct_bytes(t._values())
    sizes = [size for size, stride in zip(t.shape, t.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * t.element_size()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__.strip("_")
        views = func.is_view or torch.Tag.inplace_view in func.tags or name == "unsafe_view"
        if not (views or func.namespace == "profiler" or re.search(_NO_WORK, name)):
            tensors = ([*filter(torch.is_tensor, tree_leaves(ts))] for ts in (args, result))
            self.calls.append(Call(name, *tensors))
        return result


@contextmanager
def pytorch_calls() -> Iterator[list[Call]]:
    """gatekern is not told that it is watched, or it would take the reference. Nor does it read
    ids on the host, which it does only for CPU tensors."""
    with (
        patch.object(tracing, "dispatch_modes", lambda: 0),
        patch.object(checks, "readable", lambda _: None),
        _Recorder() as recorder,
    ):
        yield recorder.calls


def training_step(case: Case) -> Callable[[], object]:
    leaves = [t for t in case.tensors.values() if t.requires_grad]
    grads = [torch.zeros_like(result) for result in case() if result.requires_grad]
    return lambda: torch.autograd.grad([r for r in case() if r.requires_grad], leaves, grads)


def eager(workload: Workload, case: Case) -> list[list[Call]]:
    """The calls of each spelling of the formula."""
    found = []
    for formula in workload.formulas:
        step = training_step(replace(case.to("meta").learning(), op=formula))
        with pytorch_calls() as calls:
            step()
        found.append(calls)
    return found


def fused(case: Case, blocks: int = 0) -> tuple[list[Any], list[Call]]:
    return of_step(lambda: training_step(case), blocks)


def of_step(make: Callable[[], Callable[[], object]], blocks: int) -> tuple[list[Any], list[Call]]:
    """The `triton` backend's own launches, of which so many blocks run, and its PyTorch calls."""
    ptx = importlib.import_module("ptx")
    with gatekern.use_backend("triton"):
        with ptx.dry():
            step = make()
            step()  # plans both passes
        if blocks:
            with ptx.counted(blocks) as launches, pytorch_calls() as calls:
                step()
        else:
            with ptx.dry(), ptx.recorded() as launches, pytorch_calls() as calls:
                step()
    return launches, calls
