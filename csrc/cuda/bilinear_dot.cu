// (x_i W) . x_j where the pairs of a left field share a matrix. A block stays within a few samples,
// so each field comes from memory once, and for its other pairs from the first-level cache.
#include "cuda/threads.cuh"
#include "params/bilinear_dot.h"

namespace gatekern::cuda {
namespace {

constexpr int kLeft = 64;  // left fields that a block of forward takes
constexpr int kForwardThreads = 128;

GK_DEVICE int64_t first_pair(int i, int F) { return int64_t(i) * (2 * F - i - 1) / 2; }

// A float32 copy of the one matrix. Its odd stride puts a column's elements in different banks.
GK_DEVICE void stage(const Tensor& weight, int D, float* to) {
  for (int k = threadIdx.x; k < D * D; k += blockDim.x)
    to[k / D * (D | 1) + k % D] = element(weight, 0, k);
}

template <int N, class A, class B>
GK_DEVICE float dot(const A* a, const B* b, int D) {
  float sum = 0.f;
  for (int d = 0; d < D; d += N) sum = add_products(sum, load<N>(a + d), load<N>(b + d));
  return sum;
}

// Neighbouring threads take neighbouring pairs. With a matrix, shared memory has t and then W.
template <class T, int N>
__global__ void __launch_bounds__(kForwardThreads, 4) dot_forward(BilinearDotForward p) {
  const int F = int(p.x.middle), D = int(p.x.inner), chunks = (F + kLeft - 2) / kLeft;
  const int64_t sample = blockIdx.x / chunks;
  const int first = int(blockIdx.x % chunks) * kLeft,
            last = F - 1 - first > kLeft ? first + kLeft : F - 1;
  const T* x = p.x.row<T>(sample);
  float* t = reinterpret_cast<float*>(shared_memory);
  if (p.weight.present()) {
    float* w = t + kLeft * D;
    stage(p.weight, D, w);
    __syncthreads();
    for (int k = threadIdx.x; k < (last - first) * D; k += kForwardThreads) {
      const T* left = x + (first + k / D) * D;
      const float* column = w + k % D;
      float sum = 0.f;
      for (int d = 0; d < D; d += N) {
        const Floats<N> weights = each<N>([&](int n) { return column[(d + n) * (D | 1)]; });
        sum = add_products(sum, load<N>(left + d), weights);
      }
      t[k] = sum;
    }
    __syncthreads();
  }
  T* out = p.out.row<T>(sample) + first_pair(first, F) + threadIdx.x;
  for (int i = first, j = first + 1 + threadIdx.x;; j += kForwardThreads, out += kForwardThreads) {
    while (j >= F && i < last) j -= F - 1 - ++i;
    if (i >= last) return;
    const T* right = x + j * D;
    float sum;
    if (p.weight.present()) {
      sum = dot<N>(t + (i - first) * D, right, D);
    } else if (p.projected.present()) {
      sum = dot<N>(p.projected.row<float>(i) + sample * D, right, D);
    } else {
      sum = dot<N>(x + i * D, right, D);
    }
    *out = encode(sum, T{});
  }
}

// A thread's pack of one field f.
template <class T, int N>
struct Partners {
  int F, D, f, d;
  int64_t sample;
  const T *x, *grad;

  GK_DEVICE Partners(const BilinearDotBackward& p, int64_t element)
      : F(int(p.x.middle)),
        D(int(p.x.inner)),
        f(int(element % p.x.width()) / D),
        d(int(element % p.x.width()) % D),
        sample(element / p.x.width()),
        x(p.x.row<T>(sample) + d),
        grad(p.grad.row<T>(sample)) {}

  // The sum over j > f of grad[f, j] * x_j.
  GK_DEVICE Floats<N> later() const {
    Floats<N> sum{};
    const T* g = grad + first_pair(f, F);
    for (int j = f + 1; j < F; ++j) add(sum, *g++, load<N>(x + j * D));
    return sum;
  }

  // The sum over i < f of grad[i, f] * left[i * step].
  template <class L>
  GK_DEVICE Floats<N> earlier(const L* left, int64_t step) const {
    Floats<N> sum{};
    int64_t pair = f - 1;
    for (int i = 0; i < f; pair += F - 1 - ++i) add(sum, grad[pair], load<N>(left + i * step));
    return sum;
  }

  template <class L>
  GK_DEVICE static void add(Floats<N>& sum, T g, const Pack<L, N>& v) {
    sum = each<N>([&](int n) { return fused(decode(g), v[n], sum[n]); });
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2) dot_backward(BilinearDotBackward p) {
  const int64_t element = global_thread() * N;
  if (element >= p.x.numel()) return;
  const Partners<T, N> own(p, element);
  const int64_t at = own.sample * own.D + own.d;
  const bool is_left = own.f < own.F - 1;
  if (p.dprojected.present() && is_left) store(p.dprojected.row<float>(own.f) + at, own.later());
  if (!p.dx.present()) return;
  Floats<N> u{}, v;
  if (p.projected.present()) {
    if (is_left) u = load<N>(p.dleft.row<float>(own.f) + at);
    v = own.earlier(p.projected.row<float>(0) + at, p.projected.stride);
  } else {
    u = own.later(), v = own.earlier(own.x, own.D);
  }
  store(p.dx.row<T>(0) + element, each<N>([&](int n) { return u[n] + v[n]; }));
}

// With u = later() and v = earlier(), dx is u W^T + v W, and dW is x^T u. A tile is whole fields.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    dot_backward_matrix(BilinearDotBackward p, int tile) {
  const int D = int(p.x.inner), stride = D | 1, at = threadIdx.x * N;
  float *u = reinterpret_cast<float*>(shared_memory), *v = u + tile, *x = v + tile;
  float *dw = x + tile, *w = dw + D * D;
  stage(p.weight, D, w);
  for (int k = threadIdx.x; k < D * D; k += kThreads) dw[k] = 0.f;
  for (int64_t first = int64_t(blockIdx.x) * tile; first < p.x.numel();
       first += int64_t(gridDim.x) * tile) {
    const int size = p.x.numel() - first < tile ? int(p.x.numel() - first) : tile;
    if (at < size) {
      const Partners<T, N> own(p, first + at);
      store_exactly(u + at, own.later());
      if (p.dx.present()) store_exactly(v + at, own.earlier(own.x, D));
      store_exactly(x + at, convert<float>(load<N>(own.x + own.f * D)));
    }
    __syncthreads();
    if (at < size && p.dx.present()) {
      const int d = at % D, field = at - d;
      Floats<N> sum{};
      for (int e = 0; e < D; ++e) {
        sum = each<N>([&](int n) {
          const float as_left = fused(u[field + e], w[(d + n) * stride + e], sum[n]);
          return fused(v[field + e], w[e * stride + d + n], as_left);
        });
      }
      store(p.dx.row<T>(0) + first + at, sum);
    }
    for (int k = threadIdx.x; k < D * D && p.weight_sums.present(); k += kThreads) {
      const int d = k / D, e = k % D;
      float sum = 0.f;
      for (int field = 0; field < size; field += D) sum = fused(x[field + d], u[field + e], sum);
      dw[k] += sum;
    }
    __syncthreads();
  }
  for (int k = threadIdx.x; k < D * D && p.weight_sums.present(); k += kThreads)
    p.weight_sums.row<float>(blockIdx.x)[k] = dw[k];
}

}  // namespace

template <>
void run(const BilinearDotForward& p, cudaStream_t stream) {
  const int64_t D = p.x.inner;
  const Grid grid{p.x.rows * ceil_div(p.x.middle - 1, kLeft), kForwardThreads,
                  p.weight.present() ? 4 * D * (kLeft + D + 1) : 0};
  with_pack(D, {p.x, p.projected}, [&](auto type, auto n) {
    launch("bilinear_dot", dot_forward<decltype(type), decltype(n)::value>, grid, stream, p);
  });
}

template <>
void run(const BilinearDotBackward& p, cudaStream_t stream) {
  const char* name = "bilinear_dot's backward";
  const int64_t D = p.x.inner;
  with_pack(D, {p.x, p.projected, p.dprojected, p.dleft, p.dx}, [&](auto type, auto n) {
    using T = decltype(type);
    constexpr int N = decltype(n)::value;
    if (!p.weight.present())
      return launch(name, dot_backward<T, N>, one_thread_each(p.x.numel() / N), stream, p);
    const int64_t tile = kThreads * N / D * D;
    const Grid grid{p.weight_sums.present() ? p.weight_sums.rows : ceil_div(p.x.numel(), tile),
                    kThreads, 4 * (3 * tile + D * (2 * D + 1))};
    launch(name, dot_backward_matrix<T, N>, grid, stream, p, int(tile));
  });
}

}  // namespace gatekern::cuda
