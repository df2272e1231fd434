"""Importing this makes CPU tensors take a GPU's default path, on the PTX executor."""

import sys
from types import SimpleNamespace

import ptx
import torch
from ptx import graphs

from gatekern.models import poso
from gatekern.models.multifs import routing
from gatekern.nn import mlp
from gatekern.runtime import selection

ptx.install()
selection.DEFAULT_CPU, selection._PREFERENCE["cpu"] = None, ("triton",)
# As with a GPU's tensors, the models must not read the scenarios or the ids on the host.
routing._must_wait, poso.tracing = torch.is_tensor, SimpleNamespace(mode=lambda: "trace")
mlp._drifts = lambda _: False  # a GPU keeps PyTorch's BatchNorm
vars(torch.cuda).update(graphs.STAND_INS)


def pytest_collection_finish() -> None:
    """The steps are checked on the executor, and then timed with launches that do nothing."""
    if steps := sys.modules.get("gpu_steps"):
        steps.contest, steps.planned = ptx.dry()(steps.contest), ptx.dry()(steps.planned)
