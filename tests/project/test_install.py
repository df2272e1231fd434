"""Each way to install, with build isolation, into a new environment, and used from outside."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from functools import partial
from pathlib import Path

import pybind11
import pytest
from support import ROOT, output_of, python

pytestmark = pytest.mark.slow

USE = """
import torch, gatekern, gatekern.kernels.common
from gatekern._diagnostics import accuracy, report, selfcheck
with gatekern.use_backend("cpu"):
    case = selfcheck.draw(*selfcheck.samples(9)[0]).learning()
    assert all(e.ok for e in accuracy.measure(case))
print(report())
"""


def quick(folder, cmake=""):
    """Settings for the build that any processor but an x86 gets, unoptimised. The checkout's own
    build has the optimiser and the other instruction sets, which are most of its time."""
    included = folder / "settings.cmake"
    included.write_text(f"set(CMAKE_SYSTEM_PROCESSOR other)\n{cmake}")
    arguments = f"-DCMAKE_BUILD_TYPE=None -DCMAKE_PROJECT_INCLUDE={included}"
    return {"CMAKE_ARGS": arguments, "GATEKERN_BUILD_CUDA": None, "GATEKERN_BUILD_DIR": None}


def make_checkout(folder):
    """A repository of the working tree's files, with nothing built."""
    ignored = (ROOT / ".gitignore").read_text().replace("/", "").split()
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -m all",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def checkout(tmp_path):
    return make_checkout(tmp_path / "checkout")


class Environment:
    """After `install` it borrows this Python's packages, but not this Python's gatekern."""

    def __init__(self, folder):
        self.folder, self.executable = folder, folder / "bin/python"
        venv.create(folder, symlinks=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))

    def run(self, *arguments, **environment):
        settings = {"PYTHONPATH": None, "cwd": self.folder} | environment
        return output_of(python(*arguments, executable=self.executable, **settings))

    def install(self, *arguments, **settings):
        pip = "-m", "pip", "--python", self.executable, "install", "--no-deps", "--no-compile"
        output_of(python(*pip, *arguments, cwd=self.folder, PYTHONPATH=None, **settings))
        for path in Path(sysconfig.get_path("platlib")).iterdir():
            if not re.search("gatekern|__pycache__", path.name):
                (self.packages / path.name).symlink_to(path)

    def use(self, cwd=None):
        return python(
            "-c", USE, executable=self.executable, cwd=cwd or self.folder, PYTHONPATH=None
        )


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def test_git_url_without_nvcc(checkout, environment, tmp_path):
    # CMake now finds programs only under an empty root. The others are named outright.
    hidden = (
        f"set(CMAKE_FIND_ROOT_PATH {tmp_path}/empty)\nset(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM ONLY)"
    )
    environment.install(f"git+{checkout.as_uri()}", **quick(tmp_path, hidden))
    report = output_of(environment.use())
    assert str(environment.packages) in report
    assert "missing: the CUDA kernels were not built, because nvcc was not found" in report

    shadowed = environment.use(cwd=checkout)
    assert f"the unbuilt checkout {checkout}/gatekern shadows the build" in shadowed.stderr
    assert "pip install -e ." in shadowed.stderr


def test_editable(checkout, environment, tmp_path):
    environment.install("--editable", checkout, **quick(tmp_path) | {"GATEKERN_BUILD_CUDA": "0"})
    report = output_of(environment.use())
    assert f"at {checkout}/gatekern" in report
    assert "because GATEKERN_BUILD_CUDA was 0" in report


@pytest.mark.needs("nvcc")
def test_the_default_architectures(tmp_path, monkeypatch):
    for name in ("TORCH_CUDA_ARCH_LIST", "GATEKERN_BUILD_CUDA"):
        monkeypatch.delenv(name, raising=False)
    found = f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"
    subprocess.run(["cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, *found], check=True)
    plan = (tmp_path / "build.ninja").read_text()
    assert re.search(r"for (sm_70 )?sm_75 sm_80 sm_90(\+PTX| sm_100 sm_120\+PTX)", plan)


def newest_architecture():
    return 120 if "sm_120" in subprocess.getoutput("nvcc --list-gpu-code") else 90


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, for the newest architecture. Its sources are gone afterwards."""
    folder = tmp_path_factory.mktemp("wheel")
    checkout = make_checkout(folder / "checkout")
    settings = quick(folder) | {"TORCH_CUDA_ARCH_LIST": f"{newest_architecture() / 10}+PTX"}
    output_of(python("-m", "build", "-o", folder, cwd=checkout, PYTHONPATH=None, **settings))
    shutil.rmtree(checkout)
    return next(folder.glob("*.whl"))


@pytest.mark.xdist_group("wheel")
def test_wheel_from_the_sdist(wheel, environment):
    top_level = {Path(name).parts[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"gatekern"}
    environment.install(wheel)
    for source in (*ROOT.glob("gatekern/**/*.py"), *ROOT.glob("gatekern/kernels/**/*.py")):
        assert (environment.packages / source.relative_to(ROOT)).is_file()
    report = output_of(environment.use())
    assert (f"for sm_{newest_architecture()}+PTX" in report) == bool(shutil.which("nvcc"))
    for module in environment.packages.glob("gatekern/*.so"):
        needs = output_of(subprocess.run(["ldd", module], capture_output=True, text=True))
        assert not any(name in needs for name in ("libtorch", "libc10", "libcuda"))


@pytest.mark.integration
@pytest.mark.xdist_group("wheel")
def test_the_same_wheel_with_the_oldest_torch_and_no_triton(wheel, environment):
    environment.install(wheel)
    for link in environment.packages.glob("triton*"):
        link.unlink()
    run = partial(environment.run, PYTHONPATH=str(ROOT / ".venv/torch-2.11"))
    info = run("-m", "gatekern", "info")
    assert " 2.11." in info
    assert str(environment.packages) in info
    assert run("-m", "gatekern", "selfcheck").endswith("all passed\n")
    example = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    no_triton = "import importlib.util\nassert not importlib.util.find_spec('triton')\n"
    run("-c", no_triton + example, GATEKERN_BACKEND="cpu")
