"""Each way to install, with build isolation, into a new environment, and used from outside."""

import re
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support import ROOT, output_of, python

pytestmark = pytest.mark.slow

USE = """
import torch, gatekern, gatekern.kernels.common
from gatekern._diagnostics import accuracy, cases, info
with gatekern.use_backend("cpu"):
    assert all(e.ok for e in accuracy.measure(cases.squeeze_excite_case(9, 5, 4, 2).learning()))
print(info.report())
"""
# Optimisation and CUDA are most of a build's time. The checkout's own build has both.
QUICK = {"GATEKERN_BUILD_CUDA": "0", "CMAKE_ARGS": "-DCMAKE_BUILD_TYPE=None"}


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
    """After `install` it borrows this Python's PyTorch, but not this Python's gatekern."""

    def __init__(self, folder):
        self.folder, self.executable = folder, folder / "bin/python"
        venv.create(folder, with_pip=True, symlinks=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))

    def run(self, *arguments, cwd=None, **environment):
        settings = environment | {"PYTHONPATH": None, "cwd": cwd or self.folder}
        return output_of(python(*arguments, executable=self.executable, **settings))

    def install(self, *arguments, **settings):
        self.run("-m", "pip", "install", "--no-deps", *arguments, **settings)
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("platlib"))

    def use(self, cwd=None):
        return python(
            "-c", USE, executable=self.executable, cwd=cwd or self.folder, PYTHONPATH=None
        )


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def test_pip_install_without_nvcc(checkout, environment, tmp_path):
    # CMake now finds programs only under an empty root. The others are named outright.
    hidden = tmp_path / "no-nvcc.cmake"
    hidden.write_text(
        f"set(CMAKE_FIND_ROOT_PATH {tmp_path}/empty)\nset(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM ONLY)\n"
    )
    arguments = f"{QUICK['CMAKE_ARGS']} -DCMAKE_PROJECT_INCLUDE={hidden}"
    environment.install(".", cwd=checkout, CMAKE_ARGS=arguments, GATEKERN_BUILD_CUDA=None)
    report = output_of(environment.use())
    assert str(environment.packages) in report
    assert "missing: the CUDA kernels were not built, because nvcc was not found" in report

    shadowed = environment.use(cwd=checkout)
    assert f"the unbuilt checkout {checkout}/gatekern shadows the build" in shadowed.stderr
    assert "pip install -e ." in shadowed.stderr


@pytest.fixture
def portable_only(tmp_path):
    """Settings for the build that any processor but an x86 gets."""
    other = tmp_path / "other-processor.cmake"
    other.write_text("set(CMAKE_SYSTEM_PROCESSOR other)\n")
    return QUICK | {"CMAKE_ARGS": f"{QUICK['CMAKE_ARGS']} -DCMAKE_PROJECT_INCLUDE={other}"}


def test_editable(checkout, environment, portable_only):
    environment.install("--editable", checkout, **portable_only)
    assert f"at {checkout}/gatekern" in output_of(environment.use())


def test_git_url(checkout, environment, portable_only):
    environment.install(f"git+{checkout.as_uri()}", **portable_only)
    assert str(environment.packages) in output_of(environment.use())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, for chosen architectures. Its sources are gone afterwards."""
    folder = tmp_path_factory.mktemp("wheel")
    checkout = make_checkout(folder / "checkout")
    settings = QUICK | {"GATEKERN_BUILD_CUDA": None, "TORCH_CUDA_ARCH_LIST": "8.6+PTX"}
    output_of(python("-m", "build", "-o", folder, cwd=checkout, PYTHONPATH=None, **settings))
    shutil.rmtree(checkout)
    return next(folder.glob("*.whl"))


@pytest.mark.xdist_group("wheel")
def test_wheel_from_the_sdist(wheel, environment):
    top_level = {Path(name).parts[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"gatekern"}
    environment.install(wheel)
    report = output_of(environment.use())
    assert ("for sm_86+PTX" in report) == bool(shutil.which("nvcc"))
    for module in environment.packages.glob("gatekern/*.so"):
        needs = output_of(subprocess.run(["ldd", module], capture_output=True, text=True))
        assert not any(name in needs for name in ("libtorch", "libc10", "libcuda"))


@pytest.mark.integration
@pytest.mark.xdist_group("wheel")
def test_the_same_wheel_with_an_older_torch_and_no_triton(wheel, environment):
    """pip must be able to find PyTorch's CPU builds, as through PIP_EXTRA_INDEX_URL."""
    environment.run("-m", "pip", "install", "--no-compile", "torch==2.13.0+cpu", wheel)
    info = environment.run("-m", "gatekern", "info")
    assert "2.13.0+cpu" in info
    assert not list(environment.packages.glob("triton*"))
    assert environment.run("-m", "gatekern", "selfcheck").endswith("all passed\n")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    environment.run("-c", example, GATEKERN_BACKEND="cpu")
