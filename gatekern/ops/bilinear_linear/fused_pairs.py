"""bilinear_linear in half precision on Triton, where no pair ever reaches global memory.

The kernels are in kernels/fused_pairs.py, which explains their tiles. This file decides where they
apply, how many programs share each sum, and holds the float32 partial sums that those leave.
"""

import importlib
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...runtime.records import Backend, Pass
from ..bilinear_interaction import Bilinear, all_pairs, count_pairs, used_matrices
from ..sums import AddUp, ceil_div

if TYPE_CHECKING:
    from . import BilinearLinear


class Blocks(NamedTuple):
    """A kernel's block shape."""

    samples: int
    columns: int  # of x.flatten(1)
    units: int  # of the H outputs, at most
    warps: int
    stages: int = 4  # of the pipeline that loads its innermost loop's factors


class Shapes(NamedTuple):
    forward: Blocks
    by_samples: Blocks
    by_pairs: Blocks


# Larger blocks issue fewer instructions, and `_shapes` takes the largest that spill no registers.
# All fit the 99 KiB of shared memory that sm_86 and sm_89 give a block.
LARGE = Shapes(Blocks(128, 64, 128, 8, 3), Blocks(128, 64, 64, 8, 3), Blocks(64, 64, 128, 4, 3))
MEDIUM = Shapes(Blocks(128, 32, 128, 8), Blocks(128, 64, 32, 8), Blocks(16, 64, 128, 4))
SMALL = Shapes(Blocks(128, 32, 64, 8), Blocks(128, 32, 32, 8), Blocks(16, 64, 64, 4))
WIDEST = 32  # D
PROGRAMS = 132  # Sums are split until each multiprocessor of an H100 has a program.
LONGEST_SUM = 1 << 16  # Tensor cores may truncate, which costs a sum of so many terms about 2e-4.


# Only Triton has these kernels, so their records have no C++ struct.
class FusedForward(NamedTuple):
    call: Bilinear
    blocks: Blocks
    dense: Tensor
    partials: Tensor  # [parts, B, H]


class FusedBackwardBySamples(NamedTuple):
    call: Bilinear
    blocks: Blocks
    dense: Tensor
    grad: Tensor
    partials: Tensor  # of dx, [parts, B, F * D], which the kernel adds to


class FusedBackwardByPairs(NamedTuple):
    call: Bilinear
    blocks: Blocks
    dense: Tensor
    grad: Tensor
    parts: int  # of the batch
    ddense: Tensor | None  # [parts, H, P * D]
    dweight: Tensor | None  # [parts * blocks of units, P, D, D]; for "each", F * (F - 1) for P


class SumParts(NamedTuple):
    """total = partials.sum(0) + bias, for a few large partials."""

    partials: Tensor
    total: Tensor
    bias: Tensor | None = None


def left_fields(c: Bilinear, blocks: Blocks) -> list[int]:
    """For each block of x's columns, from the last, how many left fields pair with some of it."""
    _, fields, width = c.x.shape
    return [(end - 1) // width for end in range(fields * width, width, -blocks.columns)]


def unit_blocks(hidden: int, blocks: Blocks) -> tuple[int, int, int]:
    """Cuts H into (count, units, extra): `count` blocks of `units + extra` outputs.

    Triton's blocks are powers of two, so 400 would be padded to 4 * 128. With a second accumulator
    of 16 it is padded to 3 * (128 + 16).
    """
    units = min(blocks.units, max(16, 1 << (hidden - 1).bit_length()))
    count = ceil_div(hidden, units + 16)
    return count, units, 16 * (count * units < hidden)


def _architecture() -> int:
    """The NVIDIA architecture that Triton compiles for, such as 90, or else 0."""
    triton = importlib.import_module("triton")
    if triton.knobs.runtime.interpret:
        return 0
    try:
        target = triton.runtime.driver.active.get_current_target()
    except Exception:  # Triton cannot start, which the tiles' first launch will report
        return 0
    return int(target.arch) if target.backend == "cuda" else 0


def applies(backend: Backend, c: "BilinearLinear") -> bool:
    """Whether to take this route. It is for Ampere, Ada and Hopper: Triton uses no tensor cores
    before them, and our tests cannot execute its code for Blackwell or for AMD's GPUs."""
    if backend.name != "triton":
        return False
    _, fields, width = c.x.shape
    in_half = c.x.dtype == c.weight.dtype == c.dense.dtype != torch.float32
    return in_half and fields > 1 and 0 < width <= WIDEST and 80 <= _architecture() <= 90


def _shapes(x: Tensor) -> Shapes:
    """Registers go to float16's split products, to the narrow loads of a D such as 10, and to a D
    over 16. sm_90 needs fewer, because wgmma reads its factors from shared memory."""
    if x.dtype != torch.bfloat16 or x.shape[2] not in (8, 16):
        return SMALL
    return LARGE if _architecture() == 90 else MEDIUM


def _parts(programs: int, steps: int, terms: int = 0) -> int:
    """Into how many parts to split a sum of `terms` terms, which a loop of `steps` steps adds."""
    return min(steps, max(ceil_div(PROGRAMS, programs), ceil_div(terms, LONGEST_SUM)))


def forward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c, dense = all_pairs(backend, p.call.x, p.call.weight, p.call.kind), p.call.dense
    blocks = _shapes(c.x).forward
    programs = ceil_div(len(c.x), blocks.samples) * unit_blocks(len(dense), blocks)[0]
    parts = _parts(programs, len(left_fields(c, blocks)), dense.shape[1])
    partials = backend.empty(p.out, (parts, *p.out.shape), torch.float32)
    backend.launch(FusedForward(call=c, blocks=blocks, dense=dense, partials=partials))
    backend.launch(SumParts(partials=partials, total=p.out, bias=p.call.bias))


def _backward_by_samples(backend: Backend, c: Bilinear, p: Pass["BilinearLinear"]) -> None:
    dx, blocks = p.dx.flatten(1), _shapes(c.x).by_samples
    parts = _parts(ceil_div(len(dx), blocks.samples), len(left_fields(c, blocks)))
    partials = backend.empty(dx, (parts, *dx.shape), torch.float32)
    backend.call(Tensor.zero_, partials)
    record = FusedBackwardBySamples(
        call=c, blocks=blocks, dense=p.call.dense, grad=p.grad, partials=partials
    )
    backend.launch(record)
    backend.launch(SumParts(partials=partials, total=dx))


def _backward_by_pairs(backend: Backend, c: Bilinear, p: Pass["BilinearLinear"]) -> None:
    (batch, fields, width), dense, blocks = c.x.shape, p.call.dense, _shapes(c.x).by_pairs
    count = unit_blocks(len(dense), blocks)[0]
    programs = sum(left_fields(c, blocks)) * count
    parts = _parts(programs, ceil_div(batch, blocks.samples), batch)
    ddense = dweight = None
    if p.ddense is not None:
        ddense = backend.empty(dense, (parts, *dense.shape), torch.float32)
    if p.dweight is not None:
        # Each pair leaves a matrix. Those of "each" lie at [j, i], so that it sums over j.
        matrices = fields * c.left if c.kind == "each" else count_pairs(fields)
        dweight = backend.empty(dense, (parts * count, matrices, width, width), torch.float32)
        if c.kind == "each":
            backend.call(Tensor.zero_, dweight)
    backend.launch(
        FusedBackwardByPairs(
            call=c,
            blocks=blocks,
            dense=dense,
            grad=p.grad,
            parts=parts,
            ddense=ddense,
            dweight=dweight,
        )
    )
    if ddense is not None:
        backend.launch(SumParts(partials=ddense, total=p.ddense))
    if dweight is not None and (total := used_matrices(backend, c, p.dweight)) is not None:
        backend.launch(AddUp(partials=dweight.view(-1, total.numel()), first=total))


def backward(backend: Backend, p: Pass["BilinearLinear"]) -> None:
    c = all_pairs(backend, p.call.x, p.call.weight, p.call.kind)
    if p.dx is not None:
        _backward_by_samples(backend, c, p)
    if p.ddense is not None or p.dweight is not None:
        _backward_by_pairs(backend, c, p)
