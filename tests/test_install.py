"""Each way to install, with build isolation, into a new environment, and used from outside."""

import shutil
import subprocess
import sys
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


@pytest.fixture
def checkout(tmp_path):
    """A repository of the working tree's files, with nothing built."""
    folder = tmp_path / "checkout"
    ignored = (ROOT / ".gitignore").read_text().replace("/", "").split()
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -m all",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


class Environment:
    """It borrows this Python's PyTorch, but does not see this Python's gatekern."""

    def __init__(self, folder):
        self.folder, self.executable = folder, folder / "bin/python"
        venv.create(folder, with_pip=True, symlinks=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))

    def install(self, *arguments, cwd=None, **environment):
        options = "-m", "pip", "install", "--no-deps"
        output_of(
            python(
                *options,
                *arguments,
                executable=self.executable,
                cwd=cwd,
                PYTHONPATH=None,
                **environment,
            )
        )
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


def test_editable(checkout, environment):
    environment.install("--editable", checkout, **QUICK)
    assert f"at {checkout}/gatekern" in output_of(environment.use())


def test_git_url(checkout, environment):
    environment.install(f"git+{checkout.as_uri()}", **QUICK)
    assert str(environment.packages) in output_of(environment.use())


def test_wheel_from_the_sdist_with_chosen_architectures(checkout, environment):
    settings = QUICK | {"GATEKERN_BUILD_CUDA": None, "TORCH_CUDA_ARCH_LIST": "8.6+PTX"}
    output_of(
        python("-m", "build", cwd=checkout, PYTHONPATH=None, **settings)
    )  # the sdist, then its wheel
    (wheel,) = checkout.glob("dist/*.whl")
    top_level = {Path(name).parts[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"gatekern"}
    environment.install(wheel)
    shutil.rmtree(checkout)
    report = output_of(environment.use())
    assert ("for sm_86+PTX" in report) == bool(shutil.which("nvcc"))
    if sys.platform == "linux":
        for module in environment.packages.glob("gatekern/*.so"):
            needs = subprocess.run(
                ["ldd", module], capture_output=True, text=True, check=True
            ).stdout
            assert not any(name in needs for name in ("libtorch", "libc10", "libcuda"))
