"""`python -m gatekern selfcheck`: every backend that runs here, against float64."""

from collections.abc import Callable
from functools import partial

import torch

from ..backends import selection
from ..backends.cpu import INSTRUCTION_SETS
from ..backends.forcing import use_backend
from . import accuracy
from .cases import (
    Case,
    bilinear_case,
    gate_multiply_case,
    gate_penalties_case,
    gated_mixture_case,
    mask_rows_case,
    masked_embedding_case,
    squeeze_excite_case,
)
from .info import no_gpu

TYPES = (torch.float32, torch.float16, torch.bfloat16)


def _cases(batch: int) -> dict[str, list[Callable[..., Case]]]:
    """Between them, they launch every kernel."""
    return {
        "squeeze_excite": [
            partial(squeeze_excite_case, batch, 39, 16, 13),
            partial(
                squeeze_excite_case,
                batch,
                22,
                10,
                7,
                bias=True,
                squeeze="max",
                activation="sigmoid",
            ),
        ],
        "gate_multiply": [
            partial(gate_multiply_case, (batch, 200), (batch, 200), activation="gelu"),
            partial(gate_multiply_case, (batch, 39, 10), (batch, 39, 1)),
            partial(gate_multiply_case, (batch, 256), (8, 256), grouped=True, activation="relu"),
            partial(gate_multiply_case, (batch, 5, 32), (3, 1, 32), grouped=True),
        ],
        "gated_mixture": [partial(gated_mixture_case, batch, 8, 72, 3)],
        "bilinear_interaction": [partial(bilinear_case, batch, 7, 16)],
        "bilinear_linear": [partial(bilinear_case, batch, 7, 10, 80, kind="each")],
        "gate_penalties": [partial(gate_penalties_case, 77 * batch, 3, temperature=20.0)],
        "mask_rows": [partial(mask_rows_case, (batch, 3), 50, 10, 2, padding_idx=0)],
        "masked_embedding": [
            partial(
                masked_embedding_case,
                (batch, 13),
                5000,
                16,
                3,
                zipf=True,
                return_shared=True,
                temperature=20.0,
            ),
            partial(
                masked_embedding_case, (batch, 5), 50, 10, 2, hard=True, sparse=True, padding_idx=0
            ),
        ],
    }


def _where(name: str) -> tuple[str, int] | str:
    """A backend's device and batch size, or why it cannot run."""
    if name == "reference":
        return "cpu" if no_gpu() else "cuda", 1031
    backend = selection.load(name)
    if isinstance(backend, str):
        return backend
    if getattr(backend, "interpreted", False):
        return "cpu", 19
    return ("cpu", 1031) if name.startswith("cpu") else no_gpu() or ("cuda", 1031)


def _check(builders: list[Callable[..., Case]], dtype: torch.dtype, device: str) -> tuple[str, str]:
    """The worst error as a share of its tolerance, and what is wrong, if anything."""
    errors = []
    try:
        for build in builders:
            errors += accuracy.measure(build(types=(dtype, dtype)).to(device).learning())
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
    for name in ("triton", "cuda", *(f"cpu:{isa}" for isa in INSTRUCTION_SETS[::-1]), "reference"):
        if isinstance(where := _where(name), str):
            print(f"{name:<14}not checked: {where}")
            continue
        device, batch = where
        for op, builders in _cases(batch).items():
            with use_backend(name):
                found = {dtype: _check(builders, dtype, device) for dtype in TYPES}
            cells = "".join(f"{cell:<10}" for cell, _ in found.values())
            print(f"{name:<14}{device:<8}{op:<22}{cells}".rstrip(), flush=True)
            faults += [f"{name}, {op}, {dtype}: {why}" for dtype, (_, why) in found.items() if why]
    print("", *faults, f"{len(faults)} failed" if faults else "all passed", sep="\n")
    return not faults
