# gatekern._cuda, where there is a usable nvcc. Whether a GPU is visible makes no difference.

function(without_cuda reason)
  message(STATUS "gatekern: no CUDA kernels, because ${reason}")
  target_compile_definitions(_cpu PRIVATE GK_WITHOUT_CUDA="${reason}")  # for `info`
endfunction()

# PyTorch's spelling ("8.0;9.0+PTX", "Ampere 9.0a") to CMake's ("80-real;90").
function(architectures_from_torch spelled result)
  set(names Volta 7.0+PTX Turing 7.5+PTX Ampere "8.0 8.6+PTX" Ada 8.9+PTX Hopper 9.0+PTX
            Blackwell "10.0 12.0+PTX")
  while(names)
    list(POP_FRONT names name numbers)
    string(REPLACE "${name}" "${numbers}" spelled "${spelled}")
  endwhile()
  string(REGEX MATCHALL "[^ ;,]+" entries "${spelled}")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)((\\+PTX)*)$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST holds '${entry}'; expected a list like '8.0;9.0+PTX'")
    elseif(CMAKE_MATCH_3)
      list(APPEND found ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    else()
      list(APPEND found ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
    endif()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# One binary per generation that this nvcc knows, which later minor versions also run, and PTX of
# the newest for GPUs to come.
function(default_architectures result)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture 70 75 80 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND found ${architecture}-real)
    endif()
  endforeach()
  string(REGEX REPLACE "-real$" "" found "${found}")
  set(${result} ${found} PARENT_SCOPE)
endfunction()

if("$ENV{GATEKERN_BUILD_CUDA}" STREQUAL "0")
  without_cuda("GATEKERN_BUILD_CUDA was 0")
  return()
endif()

find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)
if(NOT nvcc)
  without_cuda("nvcc was not found on PATH or under CUDA_HOME")
  return()
endif()

set(ENV{CUDACXX} ${nvcc})
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  without_cuda("${nvcc} could not build a test program with this C++ compiler")
  return()
endif()

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  without_cuda("nvcc was ${CMAKE_CUDA_COMPILER_VERSION} and the kernels need 12 or later")
  return()
endif()

architectures_from_torch("$ENV{TORCH_CUDA_ARCH_LIST}" architectures)
if(NOT architectures)
  default_architectures(architectures)
endif()
list(TRANSFORM architectures REPLACE "^([0-9]+[af]?)$" "\\1+PTX" OUTPUT_VARIABLE labels)
list(TRANSFORM labels REPLACE "-real" "")
list(JOIN labels " sm_" labels)

file(GLOB cuda_kernels CONFIGURE_DEPENDS csrc/cuda/*.cu)
pybind11_add_module(_cuda csrc/cuda/module.cpp ${cuda_kernels})
set_target_properties(_cuda PROPERTIES
  CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:GK_BUILT_FOR="nvcc ${CMAKE_CUDA_COMPILER_VERSION} for sm_${labels}">)
# As on the CPU, no implicit contraction: a formula rounds the same way in both passes.
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false --threads=0>)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)  # PyTorch has its own CUDA runtime
install(TARGETS _cuda LIBRARY DESTINATION .)
