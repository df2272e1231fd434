"""Builds the native modules that CMakeLists.txt describes. Metadata is in pyproject.toml."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    """One CMake build installs every module that this machine can compile."""

    def run(self) -> None:
        package = Path(self.get_ext_fullpath("gatekern._cpu")).resolve().parent
        # By default the folder is not kept: it would remember tools in pip's deleted environment.
        with tempfile.TemporaryDirectory(prefix="gatekern-") as temporary:
            build = os.environ.get("GATEKERN_BUILD_DIR") or temporary
            self.spawn(
                [
                    "cmake",
                    f"-S{ROOT}",
                    f"-B{build}",
                    "-GNinja",
                    "-DCMAKE_BUILD_TYPE=Release",
                    f"-DPython_EXECUTABLE={sys.executable}",
                    f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                    *shlex.split(os.environ.get("CMAKE_ARGS", "")),
                ]
            )
            self.spawn(["cmake", "--build", build])
            self.spawn(["cmake", "--install", build, "--prefix", str(package)])


# gatekern/kernels is a symbolic link, which a zip archive loses.
packages = {*find_namespace_packages(include=["gatekern", "gatekern.*"]), "gatekern.kernels"}
setup(
    packages=sorted(packages),
    ext_modules=[Extension("gatekern._cpu", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
