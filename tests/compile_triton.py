"""Compiles, with no GPU, the Triton kernels that some cases launch, and prints a JSON report.

usage: compile_triton.py TARGET TYPES NAME...    (in a process without TRITON_INTERPRET)

The real launchers run against a stand-in driver, so each kernel is specialised as on a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from support import with_batch
from tables import ALL, BENCH, TYPES
from triton.backends.compiler import GPUTarget

import gatekern
from gatekern._diagnostics.accuracy import evaluate
from gatekern.backends import selection

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class NoDevice:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def resources(ptx):
    """Registers and spilled bytes, from the assembler that Triton ships."""
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
    }


def describe(function, kernel, measure):
    found = {
        "kernel": f"{function.fn.__module__.rpartition('.')[2]}.{function.fn.__name__}",
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
    }
    if ptx := kernel.asm.get("ptx"):
        found |= {
            "asserts": "__assertfail" in ptx,
            "tf32": ".tf32" in ptx,
            "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
            "wide_loads": len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
            "wide_stores": len(re.findall(r"st\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
        }
        found |= resources(ptx) if measure else {}
    return found


def main(target, types, *names):
    triton.runtime.driver.set_active(NoDevice(TARGETS[target]))
    selection.load("triton").interpreted = True  # lets CPU tensors reach the launchers
    run, launches = triton.JITFunction.run, []

    def compile_only(function, *args, warmup, **kwargs):
        launches.append((function, run(function, *args, warmup=True, **kwargs)))

    triton.JITFunction.run = compile_only
    report = {}
    for name in names:
        table_name, _, batch = name.partition("@")
        case = ALL[table_name](types=TYPES[types])
        case = with_batch(case, int(batch)) if batch else case
        launches.clear()
        with gatekern.use_backend("triton"):
            evaluate(case.learning())
        report[name] = [describe(*launch, measure=name in BENCH) for launch in launches]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
