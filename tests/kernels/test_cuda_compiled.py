"""What nvcc makes of the CUDA kernels for sm_90. Shapes are run-time values, so this covers all.

Shared memory is sized at launch. The emulator holds each launch, the largest too, to 48 KiB.
"""

import re
import subprocess

import pytest
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.needs("nvcc")]


@pytest.mark.parametrize("source", sorted((ROOT / "csrc/cuda").glob("*.cu")), ids=lambda p: p.stem)
def test_no_spills_no_atomics_and_16_byte_accesses(source, tmp_path):
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "--fmad=false", "-arch=sm_90", f"-I{ROOT / 'csrc'}"]
    command = ["nvcc", *flags, "--cubin", "--keep", "--resource-usage", source]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    kernels = dict(
        re.findall(
            r"\.entry (\w+)\((.*?)\n}\n", (tmp_path / f"{source.stem}.ptx").read_text(), re.S
        )
    )
    properties = (
        r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    )
    local_bytes = {
        name: int(stack) + int(spilled) for name, stack, spilled in re.findall(properties, log)
    }

    assert kernels
    assert {name: local_bytes[name] for name in kernels} == dict.fromkeys(kernels, 0)
    if source.stem not in ("bilinear_interaction", "bilinear_wide"):
        # The rest are bound by memory, so 16 warps must be resident.
        assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= 65536 // (16 * 32)
    assert "bytes smem" not in log  # a launch's own count is then all that it uses
    for name, code in kernels.items():
        assert not re.search(r"\b(atom|red)\.", code), name
        assert ("__assertfail" in code) == bool(
            re.search(r"\d(gate|masked_embedding)_[a-z_]+I|table_keys", name)
        ), name

    # The instances that aligned tensors get: four floats or eight halves.
    widest = {name: code for name, code in kernels.items() if re.search(r"I(f?Li4|\w+Li8)E", name)}
    assert len(widest) * 3 == sum(not re.search("add_up|table_keys", name) for name in kernels)
    for name, code in widest.items():
        assert re.search(r"ld\.global\S*\.v4\.[ubf]32", code), name
        writes_sums = re.search("penalties_forward|plus_parts|dot_.*forward|gradient_squares", name)
        if not writes_sums:
            assert re.search(r"st\.global\S*\.v4\.[ubf]32", code), name
