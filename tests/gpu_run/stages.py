"""Each command's stages."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec

from suite import file_of

from .running import Stage

SECONDS = 460  # for a command, its build included
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "-rfE", "-p", "no:cacheprovider", "-p", "gpu_run.plugin"]
BUILD = [PYTHON, "setup.py", "-q", "build_ext", "--inplace"]
ON_EACH_BACKEND = (
    *("matrix", "blocks", "by_hand", "numerics", "long_sums", "autograd", "backends"),
    *("table_update", "rounding", "bilinear_gpu", "bilinear_linear", "fibinet_plus"),
    "fused_pairs",
)


@dataclass(frozen=True)
class Machine:
    """A rehearsal runs what the executor can, and of the rest only collects the tests."""

    rehearsal: bool

    def _pytest(self, parallel: bool, rehearsed: bool) -> list[str]:
        if self.rehearsal:
            return [
                *PYTEST,
                *(["-p", "gpu_run.rehearsal"] if rehearsed else ["--collect-only"]),
            ]
        # Compiling is most of the time, and pytest-xdist spreads it over the cores.
        spread = parallel and find_spec("xdist")
        return [*PYTEST, *(["-n", "auto", "--maxprocesses", "12"] if spread else [])]

    def tests(
        self, names: tuple[str, ...], *options: str, parallel: bool = True, rehearsed: bool = False
    ) -> list[str]:
        files = [file_of(name) for name in names]
        return [*self._pytest(parallel, rehearsed), "--slow", *files, *options]

    def bench(
        self, name: str, file: str, *options: str, rehearsed: bool = False
    ) -> list[list[str]]:
        """First each contestant runs once, on all cores, to fill the compilers' caches."""
        small = ["--device", "cpu", "--batch", "8", "--rounds", "1"]
        common = ["-v", "-c", "bench/pytest.ini", f"bench/{file}.py", *options]
        common += small if self.rehearsal and rehearsed else ["--device", "cuda"]
        return [
            [*self._pytest(True, rehearsed), *common, "--benchmark-disable"],
            [*self._pytest(False, rehearsed), *common, "--figures", f"{{logs}}/{name}.json"],
        ]


def commands(machine: Machine) -> dict[str, list[Stage]]:
    tests, bench = machine.tests, machine.bench

    def timed(
        name: str, *arguments: str, reserved: int = 0, rehearsed: bool = False
    ) -> list[Stage]:
        """The warming has a limit of its own, so that it cannot use up the timing's."""
        warm, timing = bench(name, *arguments, rehearsed=rehearsed)
        stages = [Stage(f"{name}-warming", [warm], reserved // 2), Stage(name, [timing], reserved)]
        return stages[1:] if machine.rehearsal and not rehearsed else stages

    def ops(name: str, *options: str, reserved: int = 240) -> list[Stage]:
        return timed(name, "bench_ops", "--suite", "main", *options, reserved=reserved)

    def quick(name: str, file: str, *options: str) -> Stage:
        return Stage(name, [tests((file,), "-m", "quick", *options, rehearsed=True)], 40)

    def sanitizer(tool: str, backend: str) -> list[str]:
        chosen = "-k", "test_small and float32-contiguous and not bfloat16"
        program = tests(("matrix",), "--on-backend", backend, *chosen, parallel=False)
        # PyTorch's allocator would hide an overrun inside one of its large blocks.
        checker = ["PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool]
        return program if machine.rehearsal else [*checker, "--error-exitcode", "1", *program]

    # A rehearsal has no cuda backend, and so tests none of its cases.
    def on_backend(name: str) -> list[str]:
        return tests(ON_EACH_BACKEND, "--on-backend", "triton" if machine.rehearsal else name)

    checks = (
        ("memcheck", "triton"),
        ("memcheck", "cuda"),
        ("racecheck", "cuda"),
        ("synccheck", "cuda"),
    )
    checks = checks[: 1 if machine.rehearsal else None]
    info, selfcheck = ([PYTHON, "-m", "gatekern", name] for name in ("info", "selfcheck"))
    both = "--backend", "triton", "--backend", "cuda"
    brief = "--benchmark-max-time", "0.5"
    long = {
        "selfcheck": [[*selfcheck, "--help"] if machine.rehearsal else selfcheck],
        "triton": [on_backend("triton")],
        "cuda": [on_backend("cuda")],
        "models": [tests(("gpu_modules", "gpu_training", "ranker"))],
        "behaviour": [tests(("gpu",), parallel=False), tests(("tracing", "plans"))],
        "graphs": [tests(("gpu_graphs",))],
        "sanitizer": [sanitizer(*check) for check in checks],
    }
    return {
        "quick": [
            quick("kernels", "gpu", "-k", "test_each"),
            quick("behaviour", "gpu", "-k", "not test_each"),
            quick("graphs", "gpu_graphs"),
            *timed("steps", "gpu_steps", "--compile", "never", *brief, reserved=90, rehearsed=True),
        ],
        "compile": [
            *ops("compiled-ops", "--short", *brief, reserved=90),
            *timed("compiled-steps", "gpu_steps", *brief, reserved=150),
        ],
        "build": [Stage("build", [BUILD, info], if_failed=["GATEKERN_BUILD_CUDA=0", *BUILD])],
        **{name: [Stage(name, programs, 240)] for name, programs in long.items()},
        "bench": ops("bench", *both, "--suite", "large"),
        "bench-half": ops("bench-half", *both, "--suite", "large", "--dtype", "bfloat16"),
        "bench-graphs": ops("bench-graphs", *both, "--cuda-graphs"),
        "bench-steps": timed("bench-steps", "steps", "--cuda-graphs", reserved=240),
    }
