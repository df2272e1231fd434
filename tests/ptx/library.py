"""Builds the stand-in libcuda, once for each version of its sources."""

import ctypes
import fcntl
import hashlib
import subprocess
from functools import cache
from pathlib import Path

import torch
import triton

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++20", "-O2", "-march=native", "-fwrapv", "-ffp-contract=off"]
COMPILER += ["-fvect-cost-model=dynamic", "-fno-math-errno", "-fno-trapping-math"]


@cache
def folder():
    sources = sorted(HERE.glob("*.cpp"))
    # The predefined macros name the compiler's version and this processor's instructions.
    macros = subprocess.check_output([*COMPILER, "-dM", "-E", "-xc++", "/dev/null"])
    texts = [path.read_bytes() for path in (*sources, *sorted(HERE.glob("*.h")), Path(__file__))]
    built = (
        Path.home() / ".cache/gatekern-ptx" / hashlib.sha256(b"".join([macros, *texts])).hexdigest()
    )
    built.mkdir(parents=True, exist_ok=True)
    with open(built / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (built / "libcuda.so").exists():
            headers = Path(triton.__file__).parent / "backends/nvidia/include"
            # As one unit, so that the standard headers are read once.
            unit = "".join(f'#include "{source}"\n' for source in sources)
            options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic", f"-I{headers}"]
            command = [*COMPILER, *options, "-xc++", "-", "-o", built / "libcuda.so.1"]
            subprocess.run(command, input=unit, text=True, check=True)
            (built / "libcuda.so").symlink_to("libcuda.so.1")
    return built


@cache
def library():
    # PyTorch remembers this answer, and so never mistakes the stand-in for a driver.
    assert not torch.cuda.is_available(), "the stand-in cannot be loaded beside a real libcuda"
    return ctypes.CDLL(str(folder() / "libcuda.so.1"))


def setting(name):
    return ctypes.c_int.in_dll(library(), f"ptx_{name}")
