"""The host side that the GPU backends share.

Blocks cannot see each other's sums, so a backward kernel leaves partial sums in float32 and a
second step adds them in a fixed order. Nothing uses atomics: a hot row costs no more than a cold
one, and every result repeats bit for bit. No step waits for the device.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

SORTED_CHUNK = 64  # sorted rows that one block of sum_rows adds up
FEW_GROUPS = 16  # up to here, each group's sum fits in registers
PENALTY_TILE = 4096  # gates in a block of gate_penalties
MAX_BLOCKS = 1024  # of a kernel that leaves partial sums: about 8 for each multiprocessor
MAX_PARTIALS = 1 << 24  # elements


def _floats(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=like.device)


def _blocks(work: int, work_each: int, partials_each: int) -> int:
    return max(1, min(-(-work // work_each), MAX_BLOCKS, MAX_PARTIALS // max(partials_each, 1)))


def _add_up(partials: Tensor, total: Tensor) -> None:
    partials = partials.view(-1, *total.shape)
    if total.dtype == torch.float32:
        torch.sum(partials, 0, out=total)
    else:
        total.copy_(partials.sum(0))


class GpuBackend(ABC):
    name: str
    interpreted = False  # the kernels are simulated on the CPU, and take CPU tensors

    @abstractmethod
    def launch(self, kernel: str, *arguments: Any) -> None:
        """Starts one kernel on the current device and stream."""

    def run(self, kernel: str, *arguments: Any) -> None:
        with torch.cuda.device_of(arguments[0]):
            if plan := getattr(self, kernel, None):
                plan(*arguments)
            else:
                self.launch(kernel, *arguments)

    def squeeze_excite_backward(self, x: Tensor, w1: Tensor, *rest: Any) -> None:
        totals = rest[-4:]
        blocks = _blocks(x.shape[0], 16, 2 * w1.numel())
        partials = [None if t is None else _floats(x, blocks, t.numel()) for t in totals]
        self.launch("squeeze_excite_backward", x, w1, *rest[:-4], *partials, blocks)
        for partial, total in zip(partials, totals, strict=True):
            if partial is not None:
                _add_up(partial, total)

    def gate_multiply_backward(
        self, h: Tensor, z: Tensor, group: Tensor | None, *rest: Any
    ) -> None:
        arguments, dz = (h, z, group, *rest[:-1]), rest[-1]
        batch, rows = h.shape[0], z.shape[0]
        if dz is None or (group is None and rows == batch):
            self.launch("gate_multiply_backward", *arguments, dz)
        elif rows <= FEW_GROUPS and z.shape[1:] == h.shape[1:]:
            partials = _floats(h, _blocks(batch, 64, z.numel()), z.numel())
            self.launch("gate_multiply_backward_by_group", *arguments, partials)
            _add_up(partials, dz)
        else:
            by_sample = _floats(h, batch, *z.shape[1:])
            self.launch("gate_multiply_backward", *arguments, by_sample)
            if group is None:
                _add_up(by_sample, dz)
            else:
                self._sum_rows(group, [(by_sample, dz)])

    def masked_embedding_backward(self, weight: Tensor, ids: Tensor, *rest: Any) -> None:
        arguments, (dweight, drows, dgates, dthreshold) = (weight, ids, *rest[:-4]), rest[-4:]
        positions = ids.numel()
        sums = []
        gate_rows = threshold_terms = None
        if dweight is not None:
            drows = _floats(weight, positions, weight.shape[1])
            sums.append((drows, dweight))
        if dgates is not None:
            gate_rows = _floats(weight, positions, dgates.shape[1])
            sums.append((gate_rows, dgates))
        if dthreshold is not None:
            threshold_terms = _floats(weight, positions)
        self.launch(
            "masked_embedding_backward", *arguments, None, drows, gate_rows, threshold_terms
        )
        if sums:
            self._sum_rows(ids, sums)
        if threshold_terms is not None:
            _add_up(threshold_terms, dthreshold)

    def gate_penalties_forward(
        self, gates: Tensor, temperature: Tensor, scale: float, l1: Tensor, orthogonality: Tensor
    ) -> None:
        rows = PENALTY_TILE >> (len(l1) - 1).bit_length()
        partials = _floats(gates, -(-len(gates) // rows), len(l1) + 1)
        self.launch("gate_penalties_forward", gates, temperature, scale, rows, partials)
        sums = partials.sum(0)
        torch.mul(sums[:-1], abs(scale), out=l1)
        torch.mul(sums[-1], scale * scale, out=orthogonality)

    def bilinear_interaction_backward(
        self, x: Tensor, weight: Tensor, kind: str, left: int, *rest: Any
    ) -> None:
        dweight, partials = rest[-1], None
        if dweight is not None:
            size = dweight.numel() * (left if kind == "all" else 1)
            partials = _floats(x, _blocks(len(x), 64, size), size)
        self.launch("bilinear_interaction_backward", x, weight, kind, left, *rest[:-1], partials)
        if partials is not None:
            _add_up(partials, dweight)

    def _sum_rows(self, index: Tensor, jobs: list[tuple[Tensor, Tensor]]) -> None:
        """For each (values, table): table[i] = the sum of the rows of values whose index is i."""
        if jobs[0][1].shape[0] < 2**31:
            index = index.int()  # half as many radix passes
        keys, order = torch.sort(index.reshape(-1), stable=True)
        for values, table in jobs:
            values, table = values.view(len(values), -1), table.view(len(table), -1)
            carries = _floats(values, -(-len(values) // SORTED_CHUNK), values.shape[1])
            table.zero_()
            self.launch("sum_rows", values, keys, order, SORTED_CHUNK, carries, table)
