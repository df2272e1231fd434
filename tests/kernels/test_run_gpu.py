"""./run-gpu, rehearsed with no GPU, so that a slip in it cannot cost the loan of one."""

import os
import re
import signal
import subprocess
import sys
import tarfile
import time

import pytest
from gpu_run.stages import PYTEST, SECONDS, Machine, commands
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.needs("no GPU")]
MOST_KERNELS = 350


def environment(tmp_path, **more):
    """With a cmake that only says what it was asked: test_install.py has the real build."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cmake").write_text('#!/bin/sh\necho cmake "$@"\n')
    (tmp_path / "bin/cmake").chmod(0o755)
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    return own | {"PATH": path, "PYTHON": sys.executable, "RESULTS": str(tmp_path / "out")} | more


def results(tmp_path, name):
    """The summary, and each file of the archive by name."""
    assert sorted(os.listdir(tmp_path / "out")) == [f"{name}.tar.gz", f"{name}.txt"]
    with tarfile.open(tmp_path / f"out/{name}.tar.gz") as archive:
        files = [member for member in archive if member.isfile()]
        logs = {f.name.split("/")[1]: archive.extractfile(f).read().decode() for f in files}
    return (tmp_path / f"out/{name}.txt").read_text(), logs


def rehearsed(tmp_path, *names):
    command = [ROOT / "run-gpu", "--rehearse", *names]
    process = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-2000:]
    return results(tmp_path, "_".join(names) or "quick")


def test_the_first_command_launches_every_kernel_and_times_every_model(tmp_path):
    summary, logs = rehearsed(tmp_path)
    print(summary)
    assert "cmake --build" in logs["build.log"]
    for stage in ("kernels", "behaviour", "graphs", "steps"):
        assert re.search(rf"^{stage}: passed.*\n\d+ passed", summary, re.M)
    for model in ("FiBiNET", "FiBiNET++", "POSO-MLP", "POSO-MMoE", "MultiFS search"):
        for way in ("float32 ", "bfloat16 ", "float32, in a graph", "bfloat16, in a graph"):
            assert f"| {model}, {way}" in summary
    for way in ("in tiles", "fused with small blocks"):
        assert f"gatekern, {way}" in summary
    assert "steps: passed" in re.search(r".*with 0 new Triton kernels\n\d+ passed", summary)[0]
    compiled = set(logs["kernels.txt"].splitlines())
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    assert {line.split()[0] for line in compiled} == set(re.findall(r"def (\w+_kernel)\(", sources))
    assert len(compiled) <= MOST_KERNELS


def test_every_other_command_finds_its_tests(tmp_path):
    others = [name for name in commands(Machine(True)) if name not in ("quick", "build")]
    summary, _ = rehearsed(tmp_path, *others)
    assert summary.count(" collected") >= len(others)


@pytest.mark.parametrize("name", commands(Machine(False)))
def test_each_command_leaves_its_build_100_seconds(name):
    assert SECONDS - sum(stage.reserved for stage in commands(Machine(False))[name]) >= 100


def test_without_a_gpu_it_says_so(tmp_path):
    process = subprocess.run([ROOT / "run-gpu"], env=environment(tmp_path), capture_output=True)
    assert process.returncode == 1
    assert b"has no PyTorch that sees a GPU" in process.stderr


TESTS = """
import ctypes, os, pathlib, torch

def test_wrong():
    assert 1 + 1 == 3

def test_stuck():
    pathlib.Path(os.environ["RESULTS"]).with_name("stuck").touch()
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):  # as inside a kernel, where Python sees no signal
        ctypes.CDLL(None).pthread_mutex_lock(lock)
"""
STAGES = """
import os, pathlib, sys
from gpu_run import running
running.GRACE, seconds, *program = 1, *sys.argv[1:]
stages = [
    running.Stage("broken", [["false"], ["echo", "went on"]], if_failed=["echo", "mended"]),
    running.Stage("slow", [["sleep", "300"]] if program == ["sleep"] else [program]),
    running.Stage("last", [["true"]], 300),
]
run = running.Run(pathlib.Path(os.environ["RESULTS"]), "planted", "")
sys.exit(not run.all(stages, 300 + float(seconds)))
"""


def started(tmp_path, seconds, *program):
    env = environment(tmp_path, PYTHONPATH=str(ROOT / "tests"))
    command = [sys.executable, "-c", STAGES, str(seconds), *program]
    return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL)


def test_it_goes_on_after_a_failure_and_after_a_stage_that_runs_out_of_time(tmp_path):
    assert started(tmp_path, 5, "sleep").wait(200) == 1
    summary, logs = results(tmp_path, "planted")
    verdicts = re.findall(r"^\w+: (.*) after", summary, re.M)
    assert verdicts == ["FAILED", "RAN OUT OF TIME", "passed"]
    assert re.search("^went on$.*^mended$", logs["broken.log"], re.M | re.S)


def test_when_it_is_stopped_it_keeps_each_traceback(tmp_path):
    (tmp_path / "test_planted.py").write_text(TESTS)
    process = started(tmp_path, 300, *PYTEST, "test_planted.py")
    while not (tmp_path / "stuck").exists():
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert process.wait(200) == 1
    summary, logs = results(tmp_path, "planted")
    assert "slow: WAS STOPPED" in summary
    assert "FAILED test_planted.py::test_wrong" in summary
    assert "assert (1 + 1) == 3" in logs["slow.log"]
    assert "in test_stuck" in logs["slow.log"]


FAULTING = """
import torch

def test_faults():
    def synchronize():
        raise RuntimeError("an illegal memory access was encountered")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
    synchronize()

def test_after():
    assert not torch.cuda.is_initialized()
"""


def test_a_kernel_that_faults_costs_no_other_test(tmp_path):
    (tmp_path / "test_planted.py").write_text(FAULTING)
    assert started(tmp_path, 300, *PYTEST, "-n", "1", "test_planted.py").wait(300) == 1
    summary, logs = results(tmp_path, "planted")
    assert "1 failed, 1 passed" in summary
    assert "an illegal memory access" in logs["slow.log"]
