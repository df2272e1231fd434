// The element-wise steps around the library's products. A thread takes one pack of one field of one
// sample, and walks through that field's pairs.
#include "params/bilinear_wide.h"

#include "cuda/threads.cuh"

namespace gatekern::cuda {
namespace {

template <class T, int N>
struct Place {
  int64_t fields, width, sample, field, column;

  GK_DEVICE Place(const Tensor& x) : fields(x.middle), width(x.inner) {
    const int64_t packs = width / N, rest = global_thread() / packs;
    column = (global_thread() - rest * packs) * N;
    sample = rest / fields, field = rest % fields;
  }

  GK_DEVICE int64_t pair(int64_t i, int64_t j) const {
    return i * (2 * fields - i - 1) / 2 + j - i - 1;
  }
  // In a tensor of [B, fields or pairs, D], and in one of the library's.
  GK_DEVICE T* in(const Tensor& t, int64_t item) const {
    return t.row<T>(sample) + item * width + column;
  }
  GK_DEVICE float* in_factor(const Tensor& t, int64_t matrix) const {
    return t.row<float>(matrix) + sample * width + column;
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads) bilinear_factors(BilinearFactors p) {
  const Place<T, N> at(p.x);
  if (at.sample >= p.x.rows) return;
  const int64_t i = at.field;
  const Floats<N> left = convert<float>(load<N>(at.in(p.x, i)));
  Floats<N> terms{};
  for (int64_t j = i + 1; j < at.fields; ++j) {
    if (p.terms.present()) {
      const Pack<T, N> g = load<N>(at.in(p.grad, at.pair(i, j))), x = load<N>(at.in(p.x, j));
      terms = each<N>([&](int e) { return fused(g[e], x[e], terms[e]); });
    }
    if (!p.by_pair && j + 1 < at.fields) continue;
    const int64_t matrix = p.by_pair ? at.pair(i, j) : i;
    store(at.in_factor(p.lefts, matrix), left);
    if (p.terms.present()) store(at.in_factor(p.terms, matrix), terms);
    terms = {};
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) bilinear_pairs(BilinearPairs p) {
  const Place<T, N> at(p.x);
  if (at.sample >= p.x.rows) return;
  const Pack<T, N> right = load<N>(at.in(p.x, at.field));
  for (int64_t i = 0; i < at.field; ++i) {
    const int64_t pair = at.pair(i, at.field);
    const Floats<N> t = load<N>(at.in_factor(p.projected, p.by_pair ? pair : i));
    store(at.in(p.out, pair), each<N>([&](int e) { return t[e] * right[e]; }));
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) bilinear_fields(BilinearFields p) {
  const Place<T, N> at(p.x);
  if (at.sample >= p.x.rows) return;
  const int64_t f = at.field;
  Floats<N> dx{};
  for (int64_t i = 0; i < f; ++i) {
    const Pack<T, N> g = load<N>(at.in(p.grad, at.pair(i, f)));
    const Floats<N> t = load<N>(at.in_factor(p.projected, p.by_pair ? at.pair(i, f) : i));
    dx = each<N>([&](int e) { return fused(g[e], t[e], dx[e]); });
  }
  for (int64_t j = f + 1; j < at.fields && (p.by_pair || j == f + 1); ++j) {
    const Floats<N> part = load<N>(at.in_factor(p.dlefts, p.by_pair ? at.pair(f, j) : f));
    dx = each<N>([&](int e) { return dx[e] + part[e]; });
  }
  store(at.in(p.dx, f), dx);
}

}  // namespace

template <>
void run(const BilinearFactors& p, cudaStream_t stream) {
  with_pack(p.x.inner, {p.x, p.grad, p.lefts, p.terms}, [&](auto type, auto n) {
    launch("bilinear_interaction's factors", bilinear_factors<decltype(type), decltype(n)::value>,
           one_thread_each(p.x.numel() / n), stream, p);
  });
}

template <>
void run(const BilinearPairs& p, cudaStream_t stream) {
  with_pack(p.x.inner, {p.x, p.projected, p.out}, [&](auto type, auto n) {
    launch("bilinear_interaction", bilinear_pairs<decltype(type), decltype(n)::value>,
           one_thread_each(p.x.numel() / n), stream, p);
  });
}

template <>
void run(const BilinearFields& p, cudaStream_t stream) {
  with_pack(p.x.inner, {p.x, p.grad, p.projected, p.dlefts, p.dx}, [&](auto type, auto n) {
    launch("bilinear_interaction's backward", bilinear_fields<decltype(type), decltype(n)::value>,
           one_thread_each(p.x.numel() / n), stream, p);
  });
}

}  // namespace gatekern::cuda
