// MultiFS's penalties. A block brings a tile of the table into shared memory as one flat run, so
// its accesses are wide at any K. Then a thread takes a row.
#include "cuda/threads.cuh"
#include "params/gate_penalties.h"

namespace gatekern::cuda {
namespace {

constexpr int kTile = 4096;  // gates in a block of backward, at most

struct Tile {
  int64_t first;
  int rows, C;

  GK_DEVICE Tile(const Tensor& gates, int64_t most)
      : first(blockIdx.x * most),
        rows(int(gates.rows - first < most ? gates.rows - first : most)),
        C(int(gates.width())) {}

  // Calls f(place in the tile, sigmoid) for each of its gates.
  template <class T, int N, class F>
  GK_DEVICE void for_gates(const GatePenalties& p, F f) const {
    const float temperature = element_or(p.temperature, 0, p.fixed_temperature);
    for (int at = threadIdx.x * N; at < rows * C; at += kThreads * N) {
      const int row = p.gates.contiguous() ? 0 : at / C;
      const Pack<T, N> logits = load<N>(p.gates.row<T>(first + row) + at - row * C);
#pragma unroll
      for (int i = 0; i < N; ++i) f(at + i, sigmoid(temperature * logits[i]));
    }
    __syncthreads();
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads) penalties_forward(GatePenaltiesForwardInBlocks p) {
  const Tile tile(p.gates, p.rows);
  const int C = tile.C;
  float *products = reinterpret_cast<float*>(shared_memory), *g = products + kThreads;
  tile.for_gates<T, N>(p, [&](int at, Sloped s) { g[at] = s.value; });

  float sum = 0.f;
  for (int row = threadIdx.x; row < tile.rows; row += kThreads) {
    float earlier = g[row * C + 1];
    for (int at = row * C + 2; at < (row + 1) * C; earlier += g[at++])
      sum = fused(g[at], earlier, sum);
  }
  products[threadIdx.x] = sum;
  __syncthreads();

  const Team warp{5};
  for (int c = threadIdx.x / 32; c <= C; c += kThreads / 32) {
    float total = 0.f;
    for (int i = warp.lane(); i < (c < C ? tile.rows : kThreads); i += 32)
      total += c < C ? g[i * C + c] : products[i];
    total = warp.sum(total) * (c < C ? fabsf(p.scale) : p.scale * p.scale);
    if (warp.lane() == 0) p.partials.row<float>(blockIdx.x)[c] = total;
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) penalties_backward(GatePenaltiesBackward p, int rows) {
  const Tile tile(p.gates, rows);
  const int C = tile.C;
  float *g = reinterpret_cast<float*>(shared_memory), *values = g + rows * C;
  tile.for_gates<T, N>(p, [&](int at, Sloped s) { g[at] = s.value, values[at] = s.slope; });

  const float chain = element_or(p.temperature, 0, p.fixed_temperature) * fabsf(p.scale);
  const float per_product = element_or(p.grad_orthogonality, 0, 0.f) * fabsf(p.scale);
  for (int row = threadIdx.x; row < tile.rows; row += kThreads) {
    // A gate's partners add up to the total less itself. That cancels only for a gate that is most
    // of the total, and a row has at most one.
    const float* own = g + row * C;
    float total = 0.f, rest = 0.f;
    for (int c = 1; c < C; ++c) total += own[c];
    for (int c = 1; c < C; ++c) rest += own[c] > 0.75f * total ? 0.f : own[c];
    for (int c = 0; c < C; ++c) {
      const float others = own[c] > 0.75f * total ? rest : total - own[c];
      const float per_gate = element_or(p.grad_l1, c, 0.f);
      values[row * C + c] *= chain * (c == 0 ? per_gate : fused(per_product, others, per_gate));
    }
  }
  __syncthreads();

  for (int at = threadIdx.x * N; at < tile.rows * C; at += kThreads * N)
    store(p.dgates.row<T>(tile.first) + at, each<N>([&](int i) { return values[at + i]; }));
}

// Without gaps between rows, a pack may span them: a tile has a multiple of 8 rows.
template <class F>
void with_gate_pack(Tensor gates, Tensor dgates, F&& f) {
  const bool flat = gates.contiguous();
  dgates.stride = 0, gates.stride = flat ? 0 : gates.stride;
  with_pack(flat ? gates.numel() : gates.width(), {gates, dgates}, f);
}

}  // namespace

template <>
void run(const GatePenaltiesForwardInBlocks& p, cudaStream_t stream) {
  with_gate_pack(p.gates, {}, [&](auto type, auto n) {
    launch("gate_penalties", penalties_forward<decltype(type), decltype(n)::value>,
           {p.partials.rows, kThreads, 4 * (kThreads + p.rows * p.gates.width())}, stream, p);
  });
}

template <>
void run(const GatePenaltiesBackward& p, cudaStream_t stream) {
  const int rows = int(kTile / p.gates.width() / 8 * 8);
  with_gate_pack(p.gates, p.dgates, [&](auto type, auto n) {
    launch("gate_penalties' backward", penalties_backward<decltype(type), decltype(n)::value>,
           {ceil_div(p.gates.rows, rows), kThreads, 8 * rows * p.gates.width()}, stream, p, rows);
  });
}

}  // namespace gatekern::cuda
