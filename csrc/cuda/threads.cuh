// Launches, and how threads share out rows.
#pragma once

// Range checks are assertions on the device, as in nn.Embedding, in release builds too.
#undef NDEBUG
#include <cassert>

#include "cuda/pack.cuh"

namespace gatekern::cuda {

constexpr int kThreads = 256;
constexpr int64_t kSharedBytes = 48 << 10;  // what every GPU gives a block without being asked

extern __shared__ uint4 shared_memory[];

struct Grid {
  int64_t blocks;
  int threads = kThreads;
  int64_t shared_bytes = 0;
};

inline Grid one_thread_each(int64_t items) { return {ceil_div(items, kThreads)}; }

template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  check(grid.blocks <= INT32_MAX ? cudaSuccess : cudaErrorInvalidConfiguration, name);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(unsigned(grid.threads));
  config.dynamicSmemBytes = size_t(grid.shared_bytes);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

GK_DEVICE int64_t global_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Neighbouring lanes of a warp that share one row. All 32 lanes must reach each reduction.
struct Team {
  int shift;

  static Team for_packs(int64_t packs) {
    int shift = 0;
    while (shift < 5 && (1 << shift) < packs) ++shift;
    return {shift};
  }

  GK_INLINE int size() const { return 1 << shift; }
  GK_DEVICE int lane() const { return int(threadIdx.x) & (size() - 1); }

  // Every lane gets the result.
  template <class Op>
  GK_DEVICE float reduce(float value, Op op) const {
    for (int distance = size() / 2; distance; distance /= 2) {
      value = op(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
  }

  GK_DEVICE float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
};

// The sum over the block, for its first thread. It needs a float of shared memory for each warp.
GK_DEVICE float block_sum(float value) {
  float* sums = reinterpret_cast<float*>(shared_memory);
  value = Team{5}.sum(value);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  for (unsigned warp = 1; warp < blockDim.x / 32 && threadIdx.x == 0; ++warp) value += sums[warp];
  return value;
}

}  // namespace gatekern::cuda
