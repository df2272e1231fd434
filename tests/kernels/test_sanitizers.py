"""The CPU kernels, and the CUDA kernels on the emulator, under AddressSanitizer and UBSan."""

import re
import shutil
import subprocess
import sys

import pybind11
import pytest
from suite import file_of, python_path
from support import ROOT, output_of, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("sanitizers"),
    pytest.mark.needs("no GPU"),
]
FILES = [
    file_of(name)
    for name in (
        *("matrix", "by_hand", "numerics", "long_sums", "autograd"),
        *("bad_input", "backends", "properties", "table_update", "fibinet_plus", "rounding"),
    )
]
CPU_FILES = [file_of("dense_routes"), file_of("distinct_pairs"), file_of("engine")]
GPU_FILES = [
    file_of(name)
    for name in ("bilinear_gpu", "blocks", "gpu_modules", "launches", "plans", "ranker")
]


def shell(*command):
    return output_of(subprocess.run(command, capture_output=True, text=True)).strip()


class Sanitized:
    """A copy of the sources, and its build."""

    def __init__(self, folder):
        self.sources, self.modules = folder / "sources", folder / "build"
        for name in ("csrc", "cmake"):
            shutil.copytree(ROOT / name, self.sources / name)
        shutil.copy(ROOT / "CMakeLists.txt", self.sources)
        shell(
            *("cmake", "-GNinja", "-S", ROOT / "tests/cuda_shim", "-B", self.modules),
            *("-DCMAKE_CXX_COMPILER=g++", f"-DGATEKERN_ROOT={self.sources}"),
            *(
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            ),
        )

    def python(self, target, *arguments):
        shell("cmake", "--build", self.modules, "--target", target)
        return python(
            *arguments,
            cwd=ROOT,
            PYTHONPATH=python_path(),
            GATEKERN_TEST_MODULES=str(self.modules),
            # With libstdc++ too, or the sanitizer cannot find the function that throws exceptions.
            LD_PRELOAD=" ".join(
                shell("g++", f"-print-file-name={lib}.so") for lib in ("libasan", "libstdc++")
            ),
            ASAN_OPTIONS="detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        )

    def pytest(self, backend, *arguments):
        target = "_cuda" if backend == "cuda" else "all"
        options = "-q", "-x", "-s", "--slow", "-p", "no:cacheprovider", "--on-backend", backend
        return self.python(target, "-m", "pytest", *options, *arguments)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return Sanitized(tmp_path_factory.mktemp("sanitized"))


def passed(process):
    return int(re.search(r"(\d+) passed", output_of(process))[1])


def test_the_cuda_kernels_pass_the_suite(sanitized):
    assert passed(sanitized.pytest("cuda", *FILES, *GPU_FILES)) > 1000


def test_the_cpu_kernels_pass_the_suite(sanitized):
    # The streamed cases are too slow here. The tall ones cover threads and long sums.
    selected = "not streamed and not summed and not scattered and not (float16 and contiguous)"
    sample = "-p", "one_in", "--one-in", "3"  # each shape comes in many dtypes, layouts and builds
    assert passed(sanitized.pytest("cpu", *FILES, *CPU_FILES, *sample, "-k", selected)) > 400


@pytest.mark.parametrize(
    ("name", "argument", "message"),
    [
        ("masked_embedding-both", "ids", "id out of range"),
        ("masked_embedding-both", "scenario", "scenario out of range"),
        ("gate_multiply-groups", "group", "group out of range"),
    ],
)
def test_a_bad_index_trips_the_kernels_own_assertion(sanitized, name, argument, message):
    script = f"""
import conftest, gatekern, tables
gatekern.runtime.checks.in_range = lambda *_: None  # as for a GPU tensor
case = tables.SMALL[{name!r}]()
case.tensors[{argument!r}].view(-1)[3] = -1
with gatekern.use_backend("cuda"):
    case()
"""
    process = sanitized.python("_cuda", "-c", script)
    assert process.returncode != 0
    assert f"gatekern: {message}" in process.stderr


@pytest.mark.parametrize(
    ("file", "right", "wrong", "case", "symptom"),
    [
        (
            "masked_embedding.cu",
            "d < width; d +=",
            "d <= width; d +=",
            "masked_embedding-d10",
            "AddressSanitizer: heap-buffer-overflow",
        ),
        ("gate_multiply.cu", "__syncthreads();", "", "gate_multiply-groups", "Error(name='z'"),
    ],
    ids=["index out of bounds", "missing barrier"],
)
def test_a_planted_fault_is_caught(sanitized, file, right, wrong, case, symptom):
    path = sanitized.sources / "csrc/cuda" / file
    source = path.read_text()
    assert source.count(right) == 1
    path.write_text(source.replace(right, wrong))
    try:
        process = sanitized.pytest(
            "cuda", f"{file_of('matrix')}::test_small[cuda-{case}-float32-contiguous]"
        )
    finally:
        path.write_text(source)
    assert process.returncode != 0
    assert symptom in process.stdout + process.stderr
