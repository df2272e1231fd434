# Both native modules under AddressSanitizer and UBSan, with the CUDA kernels built as host C++.
# GATEKERN_ROOT holds the sources, which a test may have planted a fault in.
cmake_minimum_required(VERSION 3.24)
project(gatekern_sanitized LANGUAGES CXX)

set(CMAKE_CXX_FLAGS "-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(ENV{GATEKERN_BUILD_CUDA} 0)
add_subdirectory(${GATEKERN_ROOT} product)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
file(GLOB kernels ${GATEKERN_ROOT}/csrc/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
Python_add_library(_cuda MODULE WITH_SOABI emulator.cpp ${GATEKERN_ROOT}/csrc/cuda/module.cpp ${kernels})
find_package(pybind11 CONFIG REQUIRED)
target_link_libraries(_cuda PRIVATE pybind11::headers)
target_include_directories(_cuda PRIVATE . ${GATEKERN_ROOT}/csrc)
target_compile_definitions(_cuda PRIVATE GK_BUILT_FOR="the tests")
target_compile_options(_cuda PRIVATE -std=c++17 -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing)
