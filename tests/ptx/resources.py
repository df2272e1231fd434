"""What a compiled kernel takes of a multiprocessor."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

from .driver import TARGETS


class Resources(NamedTuple):
    registers: int  # of each thread
    spilled_bytes: int
    shared_bytes: int
    resident_warps: int


@cache
def resources(kernel):
    """Registers and spills come from the assembler that Triton ships."""
    text, metadata = kernel.asm["ptx"], kernel.metadata
    architecture = re.search(r"\.target (\w+)", text)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))

    target = TARGETS[f"sm_{metadata.target.arch}"]
    # Each quarter of a multiprocessor has 16,384 registers, and gives them to warps by 256.
    warps = min(target.warps, 4 * (16384 // (256 * -(-registers // 8))))
    shared = max(metadata.shared + target.reserved_bytes, 1)
    room = (target.shared_bytes + target.reserved_bytes) // shared
    blocks = min(target.blocks, warps // metadata.num_warps, room)
    return Resources(registers, spilled, metadata.shared, blocks * metadata.num_warps)
