// The CUDA kernels' entry points. Each op plans its launches in Python, for these kernels and
// Triton's alike.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "record.h"

namespace gatekern::cuda {

// Each source file specialises it for its records.
template <class Params>
void run(const Params&, cudaStream_t);

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("gatekern: CUDA error in ") + what + ": " +
                           cudaGetErrorString(status));
}

}  // namespace gatekern::cuda
