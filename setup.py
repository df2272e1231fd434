"""Builds the native modules that CMakeLists.txt describes. Metadata is in pyproject.toml."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    """One CMake build installs every module that this machine can compile."""

    def run(self) -> None:
        package = Path(self.get_ext_fullpath("gatekern._cpu")).resolve().parent
        # A kept build folder would remember tools in pip's deleted build environment.
        with tempfile.TemporaryDirectory(prefix="gatekern-") as build:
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


setup(ext_modules=[Extension("gatekern._cpu", sources=[])], cmdclass={"build_ext": CMakeBuild})
