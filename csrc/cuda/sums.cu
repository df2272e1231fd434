// Sums without atomics. In sum_rows, the thread at the start of a run of equal keys writes it. It
// reads the run's rows within its own chunk, and one carry for each later chunk.
#include <numeric>

#include "cuda/threads.cuh"
#include "params/sums.h"

namespace gatekern::cuda {
namespace {

// The first place in (first, limit] whose key differs from the one at `first`.
GK_DEVICE int64_t run_end(const Tensor& keys, int64_t first, int64_t limit) {
  const int64_t key = keys.index(first);
  if (first + 1 == limit || keys.index(first + 1) != key) return first + 1;
  while (first + 1 < limit) {
    const int64_t middle = (first + limit) / 2;
    (keys.index(middle) == key ? first : limit) = middle;
  }
  return limit;
}

GK_DEVICE int64_t chunk_end(const SumRows& p, int64_t at) {
  const int64_t end = (at / p.chunk + 1) * p.chunk;
  return end < p.keys.rows ? end : p.keys.rows;
}

template <int N>
GK_DEVICE Floats<N> sum_sorted(const SumRows& p, int64_t begin, int64_t end, int64_t column) {
  Floats<N> sum{};
#pragma unroll 4
  for (int64_t at = begin; at < end; ++at) {
    const Floats<N> row = load<N>(p.values.row<float>(*p.order.row<int64_t>(at)) + column);
    sum = each<N>([&](int i) { return sum[i] + row[i]; });
  }
  return sum;
}

template <int N>
__global__ void __launch_bounds__(kThreads) sum_rows_carries(SumRows p) {
  const int64_t packs = p.values.width() / N;
  const int64_t chunk = global_thread() / packs, column = global_thread() % packs * N;
  const int64_t at = chunk * p.chunk;
  if (chunk == 0 || at >= p.keys.rows || p.keys.index(at) != p.keys.index(at - 1)) return;
  const int64_t end = run_end(p.keys, at, chunk_end(p, at));
  store(p.carries.row<float>(chunk) + column, sum_sorted<N>(p, at, end, column));
}

template <int N>
__global__ void __launch_bounds__(kThreads) sum_rows_runs(SumRows p) {
  const int64_t packs = p.values.width() / N;
  const int64_t at = global_thread() / packs, column = global_thread() % packs * N;
  if (at >= p.keys.rows) return;
  const int64_t key = p.keys.index(at);
  if (key < 0 || key >= p.first.rows || (at > 0 && p.keys.index(at - 1) == key)) return;
  const int64_t end = run_end(p.keys, at, p.keys.rows), limit = chunk_end(p, at);
  const Floats<N> own = sum_sorted<N>(p, at, end < limit ? end : limit, column);

  double carried[N] = {};  // a hot row has thousands of carries
  const int64_t last_chunk = (end - 1) / p.chunk;
#pragma unroll 4
  for (int64_t chunk = at / p.chunk + 1; chunk <= last_chunk; ++chunk) {
    const Floats<N> carry = load<N>(p.carries.row<float>(chunk) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) carried[i] += carry[i];
  }
  const Floats<N> sum = each<N>([&](int i) { return own[i] + float(carried[i]); });
  if (column < p.first.width()) return store(p.first, key * p.first.stride + column, sum);
  store(p.second, key * p.second.stride + column - p.first.width(), sum);
}

// Stores the sum if `column` is one of this total's, and moves on to the next total's columns.
GK_DEVICE void offer(const Tensor& total, int64_t& column, float sum) {
  if (column >= 0 && column < total.numel()) store(total, column, Floats<1>{sum});
  column -= total.numel();
}

// A team takes a strip of columns, and the block's teams take different rows.
__global__ void __launch_bounds__(kThreads) add_up(AddUp p, Team team) {
  double* sums = reinterpret_cast<double*>(shared_memory);
  int64_t column = int64_t(blockIdx.x) * team.size() + team.lane();
  double sum = 0;
  if (column < p.partials.width()) {
#pragma unroll 4
    for (int64_t row = threadIdx.x >> team.shift; row < p.partials.rows;
         row += kThreads >> team.shift)
      sum += p.partials.row<float>(row)[column];
  }
  for (int half = kThreads / 2; half >= team.size(); half /= 2) {
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (int(threadIdx.x) < half) sum += sums[threadIdx.x + half];
    __syncthreads();
  }
  if (int(threadIdx.x) >= team.size()) return;
  offer(p.first, column, float(sum)), offer(p.second, column, float(sum));
  offer(p.third, column, float(sum)), offer(p.fourth, column, float(sum));
}

}  // namespace

template <>
void run(const SumRows& p, cudaStream_t stream) {
  const int64_t length = std::gcd(p.first.width(), p.second.width());
  with_pack_of<float>(length, {p.values, p.carries, p.first, p.second}, [&](auto, auto n) {
    constexpr int N = decltype(n)::value;
    launch("sum_rows", sum_rows_carries<N>, one_thread_each(p.carries.numel() / N), stream, p);
    launch("sum_rows", sum_rows_runs<N>, one_thread_each(p.values.numel() / N), stream, p);
  });
}

template <>
void run(const AddUp& p, cudaStream_t stream) {
  const Team team = Team::for_packs(p.partials.width());
  const Grid grid{ceil_div(p.partials.width(), team.size()), kThreads, kThreads * sizeof(double)};
  launch("add_up", add_up, grid, stream, p, team);
}

}  // namespace gatekern::cuda
