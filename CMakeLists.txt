# The native modules. setup.py drives this file; none of it needs PyTorch.
cmake_minimum_required(VERSION 3.24)
project(gatekern LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "gatekern's kernels need GCC or Clang. On Windows, build under WSL.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # it would mix the instruction sets' code
include_directories(csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

file(GLOB cpu_kernels CONFIGURE_DEPENDS csrc/cpu/*.cpp)
list(FILTER cpu_kernels EXCLUDE REGEX "/module\\.cpp$")
pybind11_add_module(_cpu csrc/cpu/module.cpp)

# The linker keeps the first copy of a standard-library template. So the plainest instruction set
# comes first, and no code ever calls a copy that was built for a wider one.
set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(_cpu PRIVATE GK_X86)
endif()

foreach(isa IN LISTS instruction_sets)
  add_library(${isa} OBJECT ${cpu_kernels})
  target_compile_definitions(${isa} PRIVATE GK_TARGET=${isa})
  # With no implicit contraction, a formula rounds the same way in forward and in backward.
  target_compile_options(${isa} PRIVATE ${${isa}_flags} -ffp-contract=off -Wall -Wextra)
  # The loops are unrolled by hand, and -O3 would only double the build's time.
  target_compile_options(${isa} PRIVATE $<$<CONFIG:Release>:-O2 -ftree-vectorize>)
  target_link_libraries(${isa} PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_cpu PRIVATE ${isa})
endforeach()
install(TARGETS _cpu LIBRARY DESTINATION .)

include(cmake/cuda.cmake)
