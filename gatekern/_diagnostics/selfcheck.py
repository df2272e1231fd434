"""`python -m gatekern selfcheck`: the default and each backend that runs here, against float64."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch

from ..optim import RowwiseAdagrad, TableAdam
from ..runtime import selection
from ..runtime.backends import INSTRUCTION_SETS
from . import accuracy, no_gpu
from .accuracy import FLOAT32, Case, Types

TYPES = (torch.float32, torch.float16, torch.bfloat16)
Measure = Callable[[torch.dtype, str], list[accuracy.Error]]


def samples(b: int) -> list[tuple[str, dict[str, Any]]]:
    """The calls that are checked, with a batch of b. A tuple is the shape of a random tensor."""
    narrow = dict(x=(b, 22, 10))
    senet = dict(w1=(7, 22), w2=(22, 7), b1=(7,), b2=(22,), squeeze="max", activation="sigmoid")
    senet_plus = dict(w1=(29, 88), w2=(220, 29), norm_weight=(10,), norm_bias=(10,))
    gated = dict(x=(b, 24), weight=(256, 24), bias=(256,), z=(8, 256), group=(b,))
    linear = dict(x=(b, 7, 10), weight=(6, 10, 10), dense=(80, 210), bias=(80,), kind="each")
    padded = dict(scenario=(b,), gates=(50, 3), threshold=(1,), padding_idx=0)
    soft = dict(scenario=(b,), gates=(5000, 4), threshold=(1,), temperature=20.0)
    return [
        ("squeeze_excite", dict(x=(b, 39, 16), w1=(13, 39), w2=(39, 13))),
        ("squeeze_excite", narrow | senet),
        ("squeeze_excite_plus", narrow | senet_plus),
        ("gate_multiply", dict(h=(b, 200), z=(b, 200), activation="gelu")),
        ("gate_multiply", dict(h=(b, 39, 10), z=(b, 39, 1))),
        ("gate_multiply", dict(h=(b, 256), z=(8, 256), group=(b,), activation="relu")),
        ("gate_multiply", dict(h=(b, 5, 32), z=(3, 1, 32), group=(b,))),
        ("dense_layer", dict(x=(b, 40), weight=(36, 40), bias=(36,))),
        ("dense_layer", gated),
        ("gated_mixture", dict(experts=(b, 8, 72), z=(b, 8), task_logits=(b, 3, 8))),
        ("bilinear_interaction", dict(x=(b, 7, 16), weight=(21, 16, 16))),
        ("bilinear_linear", linear),
        ("bilinear_dot", dict(narrow, weight=(10, 10))),
        ("bilinear_dot", dict(x=(b, 4, 16), weight=(6, 16, 16), kind="interaction")),
        ("gate_penalties", dict(gates=(77 * b, 4), temperature=20.0)),
        ("mask_rows", dict(ids=(b, 3), rows=(b, 3, 10), **padded)),
        ("masked_embedding", dict(ids=(b, 13), weight=(5000, 16), **soft, return_shared=True)),
        ("masked_embedding", dict(ids=(b, 5), weight=(50, 10), **padded, hard=True, sparse=True)),
    ]


def draw(op: str, given: dict[str, Any], types: Types = FLOAT32, seed: int = 0) -> Case:
    """One of `samples`, with random tensors."""
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, torch.Tensor] = {}
    shapes = {name: value for name, value in given.items() if isinstance(value, tuple)}
    for name, shape in shapes.items():
        if name == "ids":  # skewed as real ids are: a few rows get most of the batch
            t = (torch.rand(shape, generator=generator) ** 8 * (shapes["gates"][0] - 1)).round()
        elif name in ("scenario", "group"):
            limit = shapes["z"][0] if name == "group" else shapes["gates"][1] - 1
            t = torch.randint(limit, shape, generator=generator)
        elif name == "threshold":
            t = torch.tensor([0.55])
        else:  # a matrix is scaled so that its product keeps the other factor's variance
            std = shape[-1] ** -0.5 if name in ("w1", "w2", "weight", "dense") else 2.0
            t = torch.randn(shape, generator=generator) * std
            t /= given.get("temperature", 1.0) if name == "gates" else 1.0
        floats = any(earlier.is_floating_point() for earlier in tensors.values())
        tensors[name] = t.long() if name in ("ids", "scenario", "group") else t.to(types[floats])
    if op == "dense_layer":  # zeros and dead units, as a ReLU leaves them, for the skipping kernels
        tensors["x"][:, 1:].relu_()[:, 1::3] = 0
    first = next(iter(tensors.values()))
    summed = tuple(name for name, shape in shapes.items() if shape[0] != len(first))
    options = {name: value for name, value in given.items() if name not in shapes}
    result_type = torch.float32 if op == "gate_penalties" else None
    case = Case(getattr(import_module("gatekern"), op), tensors, options, summed, result_type)
    # A sample near a kink becomes a copy of one that is not. gate_multiply's ReLU reads h as it is.
    if op != "gate_multiply" and (near := accuracy.near_kink(case)).any():
        first[near] = first[~near][0]
    return case


def _where(name: str) -> tuple[str, int] | str:
    """A backend's device and batch size, or why it cannot run."""
    if name in ("default", "reference"):
        return "cpu" if no_gpu() else "cuda", 1031
    backend = selection.load(name)
    if isinstance(backend, str):
        return backend
    if getattr(backend, "interpreted", False):
        return "cpu", 19
    return ("cpu", 1031) if name.startswith("cpu") else no_gpu() or ("cuda", 1031)


def _measure(op: str, given: Any, dtype: torch.dtype, device: str) -> list[accuracy.Error]:
    return accuracy.measure(draw(op, given, (dtype, dtype)).to(device).learning())


def _rows(batch: int) -> dict[str, list[Measure]]:
    """The measurements behind each row of the table."""
    rows: dict[str, list[Measure]] = {}
    for op, given in samples(batch):
        rows.setdefault(op, []).append(partial(_measure, op, given))
    for rule in (TableAdam, RowwiseAdagrad):
        measure = partial(accuracy.measure_optimizer, rule, count=8 * batch)
        rows[rule.__name__] = [partial(measure, width=width) for width in (10, 16)]
    return rows


def _check(measures: Sequence[Measure], dtype: torch.dtype, device: str) -> tuple[str, str]:
    """The worst error as a share of its tolerance, and what is wrong, if anything."""
    errors = []
    try:
        for measure in measures:
            errors += measure(dtype, device)
    except Exception as error:  # a kernel that cannot run is a finding, and the others still run
        return "FAILED", f"{type(error).__name__}: {error}"
    if wrong := [e for e in errors if not e.ok]:
        return "MISMATCH", ", ".join(
            f"{e.name} is off by {e.relative:.2g} (allowed {e.allowed:g})" for e in wrong
        )
    return f"ok {max(e.relative / e.allowed for e in errors):.0%}", ""


def run() -> bool:
    """Prints the table. Returns whether all is well."""
    print("Results and gradients against float64: the worst error, as a share of its tolerance.\n")
    print(f"{'backend':<14}{'device':<8}{'op':<22}" + "".join(f"{str(t)[6:]:<10}" for t in TYPES))
    faults = [] if selection.DEFAULT_CPU else [f"cpu: {selection.load('cpu')}"]
    cpus = [f"cpu:{isa}" for isa in INSTRUCTION_SETS[::-1]]
    for name in ("default", "triton", "cuda", *cpus, "reference"):
        if isinstance(where := _where(name), str):
            print(f"{name:<14}not checked: {where}")
            continue
        device, batch = where
        for op, measures in _rows(batch).items():
            with nullcontext() if name == "default" else selection.use_backend(name):
                found = {dtype: _check(measures, dtype, device) for dtype in TYPES}
            cells = "".join(f"{cell:<10}" for cell, _ in found.values())
            print(f"{name:<14}{device:<8}{op:<22}{cells}".rstrip(), flush=True)
            faults += [f"{name}, {op}, {dtype}: {why}" for dtype, (_, why) in found.items() if why]
    print("", *faults, f"{len(faults)} failed" if faults else "all passed", sep="\n")
    return not faults
