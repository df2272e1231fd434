// (x_i W) . x_j with a matrix for each pair. Neighbouring threads share a matrix, and each gathers
// the elements that it writes.
#include "cuda/threads.cuh"
#include "params/bilinear_dot.h"

namespace gatekern::cuda {
namespace {

constexpr int64_t kSamplesPerSum = 128;  // a longer running sum would drift

struct Pair {
  int64_t i = 0, j;

  GK_DEVICE Pair(const Bilinear& p, int64_t pair) {
    for (int64_t past = p.left; past - i > 1;) {
      const int64_t middle = (i + past) / 2;
      (p.first_pair(middle) <= pair ? i : past) = middle;
    }
    j = i + 1 + pair - p.first_pair(i);
  }
};

// Columns [e, e + N) of left W.
template <int N, class T>
GK_DEVICE Floats<N> project(const Bilinear& p, const T* left, int64_t pair, int e) {
  const int D = int(p.x.inner);
  Floats<N> sum{};
  for (int d = 0; d < D; ++d) {
    const Floats<N> w = load<N>(p.weight, pair, d * D + e);
    sum = each<N>([&](int n) { return fused(decode(left[d]), w[n], sum[n]); });
  }
  return sum;
}

// A team takes a pair of a sample. One past the end repeats the last one's reads.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    dot_by_pair_forward(BilinearDotByPairForward p, Team team) {
  const int D = int(p.x.inner);
  const bool live = global_thread() >> team.shift < p.out.numel();
  const int64_t place = live ? global_thread() >> team.shift : p.out.numel() - 1;
  const int64_t pair = place / p.x.rows, sample = place % p.x.rows;
  const Pair fields(p, pair);
  const T* x = p.x.row<T>(sample);
  float sum = 0.f;
  for (int e = team.lane() * N; e < D; e += team.size() * N) {
    const Floats<N> t = project<N>(p, x + fields.i * D, pair, e);
    sum = add_products(sum, t, load<N>(x + fields.j * D + e));
  }
  sum = team.sum(sum);
  if (live && team.lane() == 0) p.out.row<T>(sample)[pair] = encode(sum, T{});
}

// Field f gets grad * x_i W from each pair (i, f), and grad * x_j W^T from each pair (f, j).
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2) dot_by_pair_backward_x(BilinearDotByPairBackward p) {
  const int D = int(p.x.inner), d = int(global_thread() * N % D);
  const int64_t place = global_thread() * N / D, f = place / p.x.rows, sample = place % p.x.rows;
  if (f >= p.x.middle) return;
  const T *x = p.x.row<T>(sample), *grad = p.grad.row<T>(sample);
  Floats<N> sum{};
  for (int64_t other = 0; other < p.x.middle; ++other) {
    if (other == f) continue;
    const int64_t pair = other < f ? p.pair(other, f) : p.pair(f, other);
    Floats<N> t = other < f ? project<N>(p, x + other * D, pair, d) : Floats<N>{};
    for (int e = 0; e < D && other > f; e += N) {
      const Pack<T, N> right = load<N>(x + other * D + e);
      t = each<N>([&](int n) {
        return add_products(t[n], right, load<N>(p.weight, pair, (d + n) * D + e));
      });
    }
    sum = each<N>([&](int n) { return fused(decode(grad[pair]), t[n], sum[n]); });
  }
  store(p.dx.row<T>(sample) + f * D + d, sum);
}

// A thread takes a pack of `weight_sums`.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    dot_by_pair_backward_weight(BilinearDotByPairBackward p) {
  const int64_t at = global_thread() * N, parts = p.weight_sums.rows;
  if (at >= p.weight_sums.numel()) return;
  const int D = int(p.x.inner), within = int(at % (D * D));
  const int64_t pair = at % p.weight.numel() / (D * D);
  const Pair fields(p, pair);
  Floats<N> total{};
  for (int64_t sample = at / p.weight.numel(); sample < p.x.rows;) {
    Floats<N> sum{};
    for (int k = 0; k < kSamplesPerSum && sample < p.x.rows; ++k, sample += parts) {
      const T* x = p.x.row<T>(sample);
      const float left = decode(p.grad.row<T>(sample)[pair]) * decode(x[fields.i * D + within / D]);
      const Pack<T, N> right = load<N>(x + fields.j * D + within % D);
      sum = each<N>([&](int n) { return fused(left, right[n], sum[n]); });
    }
    total = each<N>([&](int n) { return total[n] + sum[n]; });
  }
  store(p.weight_sums.row<float>(0) + at, total);
}

}  // namespace

template <>
void run(const BilinearDotByPairForward& p, cudaStream_t stream) {
  with_pack(p.x.inner, {p.x, p.weight}, [&](auto type, auto n) {
    const Team team = Team::for_packs(p.x.inner / n);
    launch("bilinear_dot", dot_by_pair_forward<decltype(type), decltype(n)::value>,
           one_thread_each(p.out.numel() << team.shift), stream, p, team);
  });
}

template <>
void run(const BilinearDotByPairBackward& p, cudaStream_t stream) {
  const char* name = "bilinear_dot's backward";
  with_pack(p.x.inner, {p.x, p.weight, p.dx, p.weight_sums}, [&](auto type, auto n) {
    using T = decltype(type);
    constexpr int N = decltype(n)::value;
    if (p.dx.present())
      launch(name, dot_by_pair_backward_x<T, N>, one_thread_each(p.x.numel() / N), stream, p);
    if (p.weight_sums.present()) {
      const Grid grid = one_thread_each(p.weight_sums.numel() / N);
      launch(name, dot_by_pair_backward_weight<T, N>, grid, stream, p);
    }
  });
}

}  // namespace gatekern::cuda
