// The CUDA kernels' entry points. gatekern/backends/gpu.py plans the launches, for these kernels
// and Triton's alike, and adds up the partial sums that they leave.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "params.h"

namespace gatekern {

// The parameters' gradients are float32, with one row per block.
struct SqueezeExciteBackwardInBlocks : SqueezeExciteBackward {
  static constexpr int kArguments = 15;
  int64_t blocks;
};

// For a few rows of z, each as wide as a sample. The float32 rows of `partials` add up to dz.
struct GateMultiplyBackwardByGroup : GateMultiply {
  static constexpr int kArguments = 8;
  Tensor grad, dh, partials;
};

// Each block takes `rows` rows of gates, and leaves a row of `partials`: the sums of its sigmoids
// by column, then that of their products.
struct GatePenaltiesInBlocks : GatePenalties {
  static constexpr int kArguments = 5;
  int64_t rows;
  Tensor partials;
};

// table[key] = the sum of the rows of `values` with that key. keys[i] is sorted, and belongs to
// values[order[i]]. Rows of the table that have no key are left alone.
struct SumRows {
  static constexpr int kArguments = 6;
  Tensor values, keys, order;
  int64_t chunk;
  Tensor carries, table;
};

namespace cuda {

void run(const SqueezeExciteForward&, cudaStream_t);
void run(const SqueezeExciteBackwardInBlocks&, cudaStream_t);
void run(const GateMultiplyForward&, cudaStream_t);
void run(const GateMultiplyBackward&, cudaStream_t);  // dz has one row per sample
void run(const GateMultiplyBackwardByGroup&, cudaStream_t);
void run(const MaskedEmbeddingForward&, cudaStream_t);
void run(const MaskedEmbeddingBackward&, cudaStream_t);  // gradients have one row per position
void run(const GatePenaltiesInBlocks&, cudaStream_t);
void run(const GatePenaltiesBackward&, cudaStream_t);
void run(const BilinearForward&, cudaStream_t);
// dweight is float32 [parts, matrices * D * D], where "all" has a matrix per left field too.
void run(const BilinearBackward&, cudaStream_t);
void run(const GatedMixtureForward&, cudaStream_t);
void run(const GatedMixtureBackward&, cudaStream_t);
void run(const SumRows&, cudaStream_t);

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("gatekern: CUDA error in ") + what + ": " +
                           cudaGetErrorString(status));
}

}  // namespace cuda
}  // namespace gatekern
