// Vector loops over the rows of tensors, and reductions along them.
#pragma once

#include <algorithm>
#include <limits>

#include "cpu/vec.h"

namespace gatekern::GK_TARGET {

// Calls f(offset, lanes) for each vector of n elements.
template <class F>
GK_INLINE void for_lanes(int64_t n, F&& f) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) f(i, Full{});
  if (i < n) f(i, Tail{int(n - i)});
}

// Embedding rows are often a vector or two, where a loop would cost more than its body.
template <class Lanes>
struct OneVector {
  Lanes lanes;
  GK_INLINE int64_t size() const { return lanes.count; }
  template <class F>
  GK_INLINE void each(F&& f) const {
    f(int64_t{0}, lanes);
  }
};

template <class Lanes>
struct TwoVectors {
  Lanes last;
  GK_INLINE int64_t size() const { return kLanes + last.count; }
  template <class F>
  GK_INLINE void each(F&& f) const {
    f(int64_t{0}, Full{}), f(int64_t{kLanes}, last);
  }
};

struct ManyVectors {
  int64_t n;
  GK_INLINE int64_t size() const { return n; }
  template <class F>
  GK_INLINE void each(F&& f) const {
    for_lanes(n, f);
  }
};

template <class F>
void with_width(int64_t n, F&& f) {
  if (n == kLanes) return f(OneVector<Full>{});
  if (n < kLanes) return f(OneVector<Tail>{{int(n)}});
  if constexpr (kLanes == 8) {  // for the usual widths, 10 and 16
    if (n == 2 * kLanes) return f(TwoVectors<Full>{});
    if (n < 2 * kLanes) return f(TwoVectors<Tail>{{int(n - kLanes)}});
  }
  f(ManyVectors{n});
}

// Into the second-level cache, which keeps more misses in flight than the first.
GK_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

// Two pages on: the processor's own prefetcher stops at each page's end.
constexpr int64_t kAhead = 8704;

// The address may lie outside the tensor: a prefetch never faults.
GK_INLINE void prefetch_at(const void* p, int64_t bytes_on) {
  prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(p) + bytes_on));
}

template <class T, class Width>
GK_INLINE void prefetch(const T* row, Width width) {
  width.each([&](int64_t i, auto) GK_LAMBDA {
    if (i * sizeof(T) % 64 == 0) prefetch(row + i);
  });
  if (!std::is_same_v<Width, OneVector<Full>> && !std::is_same_v<Width, TwoVectors<Full>>)
    prefetch(row + width.size() - 1);
}

// Stands for an element type that is known only at run time.
struct AnyType {};

template <class T = AnyType, class Lanes>
GK_INLINE V load(const Tensor& t, int64_t offset, Lanes lanes) {
  if constexpr (!std::is_same_v<T, AnyType>) return load(static_cast<T*>(t.data) + offset, lanes);
  if (t.dtype == DType::kFloat32) return load(static_cast<float*>(t.data) + offset, lanes);
  if (t.dtype == DType::kBFloat16) return load(static_cast<BFloat16*>(t.data) + offset, lanes);
  return load(static_cast<Half*>(t.data) + offset, lanes);
}

// The same, with a prefetch. That pays in loops with little arithmetic, and costs in those that
// compute a sigmoid per element.
template <class T, class Lanes>
GK_INLINE V load_ahead(const Tensor& t, int64_t offset, Lanes lanes) {
  const auto from = [&](const auto* p) GK_LAMBDA {
    prefetch_at(p + offset, kAhead);
    return load(p + offset, lanes);
  };
  if constexpr (!std::is_same_v<T, AnyType>) return from(static_cast<T*>(t.data));
  if (t.dtype == DType::kFloat32) return from(static_cast<float*>(t.data));
  if (t.dtype == DType::kBFloat16) return from(static_cast<BFloat16*>(t.data));
  return from(static_cast<Half*>(t.data));
}

template <class Lanes>
GK_INLINE void store(const Tensor& t, int64_t offset, V v, Lanes lanes) {
  if (t.dtype == DType::kFloat32) return store(static_cast<float*>(t.data) + offset, v, lanes);
  if (t.dtype == DType::kBFloat16) return store(static_cast<BFloat16*>(t.data) + offset, v, lanes);
  store(static_cast<Half*>(t.data) + offset, v, lanes);
}

GK_INLINE float element(const Tensor& t, int64_t row, int64_t column = 0) {
  if (t.dtype == DType::kFloat32) return t.row<float>(row)[column];
  if (t.dtype == DType::kBFloat16)
    return V(Bits{uint32_t{t.row<BFloat16>(row)[column].bits} << 16})[0];
  return decode(Shorts{t.row<Half>(row)[column].bits}, Half{})[0];
}

GK_INLINE float element_or(const Tensor& t, int64_t row, float if_absent) {
  return t.present() ? element(t, row) : if_absent;
}

inline void load_row(const Tensor& t, int64_t row, float* to) {
  for_lanes(t.width(), [&](int64_t i, auto lanes)
                           GK_LAMBDA { store(to + i, load(t, row * t.stride + i, lanes), lanes); });
}

GK_INLINE void store_row(const Tensor& t, int64_t row, const float* from) {
  for_lanes(t.width(), [&](int64_t i, auto lanes) GK_LAMBDA {
    store(t, row * t.stride + i, load(from + i, lanes), lanes);
  });
}

template <class Lanes = Full>
GK_INLINE void add_to(float* sum, V v, Lanes lanes = {}) {
  store(sum, load(sum, lanes) + v, lanes);
}

// A running float32 sum of n like terms drifts by about n * 1e-8. So a long sum is cut into pieces
// of this many terms, which add up in float64.
constexpr int64_t kTermsPerPiece = 128;

// Calls f(offset, lanes) for each vector of a row. f adds one term to each of `sums`.
template <int N, class Width, class F>
GK_INLINE void sum_along(Width width, V (&sums)[N], F&& f) {
  if constexpr (std::is_same_v<Width, ManyVectors>) {
    using Doubles = double __attribute__((vector_size(8 * kLanes)));
    constexpr int64_t kPiece = kTermsPerPiece * kLanes;
    Doubles earlier[N] = {};
    for (int64_t start = 0; start < width.n; start += kPiece) {
      for_lanes(std::min(kPiece, width.n - start),
                [&](int64_t i, auto lanes) GK_LAMBDA { f(start + i, lanes); });
      if (__builtin_expect(width.n <= kPiece, 1)) return;
#pragma GCC unroll 4
      for (int k = 0; k < N; ++k) {
        earlier[k] += __builtin_convertvector(sums[k], Doubles);
        sums[k] = start + kPiece < width.n ? V{} : __builtin_convertvector(earlier[k], V);
      }
    }
  } else {
    width.each(f);
  }
}

// The same for n vectors that lie one under the other. It calls f(index).
template <int N, class F>
GK_INLINE void sum_down(int64_t n, V (&sums)[N], F&& f) {
  if (__builtin_expect(n <= kTermsPerPiece, 1)) {
    for (int64_t i = 0; i < n; ++i) f(i);
  } else {
    sum_along(ManyVectors{n * kLanes}, sums, [&](int64_t i, auto) GK_LAMBDA { f(i / kLanes); });
  }
}

struct Sum {
  static constexpr float kIdentity = -0.f;  // x + -0 is x, which the compiler folds; x + 0 is not
  GK_INLINE V operator()(V a, V b) const { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -std::numeric_limits<float>::infinity();
  GK_INLINE V operator()(V a, V b) const { return a > b ? a : a == a ? b : a; }  // keeps NaN
};

// Lane i of the result is the reduction of the lanes of row(i), or 0 from `count` on. That takes
// kLanes - 1 combinations in all, where reducing each vector alone takes log2(kLanes) apiece.
template <int N = kLanes, int First = 0, class Op, class Row>
GK_INLINE V reduce_each(int count, Op op, Row&& row) {
  if (First >= count) return V{};
  if constexpr (N == 1) {
    return row(First);
  } else {
    const V a = reduce_each<N / 2, First>(count, op, row);
    const V b = reduce_each<N / 2, First + N / 2>(count, op, row);
    return op(shuffle<Alternate<0, (N > 4)>>(a, b), shuffle<Alternate<1, (N > 4)>>(a, b));
  }
}

// out[r] = the reduction of term(r, offset, lanes) along row r, for n rows. Writes whole vectors.
template <class Op, class Width, class Term>
GK_INLINE void reduce_rows(int64_t n, Width width, float* out, Op op, Term&& term) {
  const V identity = splat(Op::kIdentity);
  for (int64_t first = 0; first < n; first += kLanes) {
    const int count = int(std::min<int64_t>(kLanes, n - first));
    const auto row = [&](int r) GK_LAMBDA {
      V v[] = {identity};
      const auto add = [&](int64_t i, auto lanes) GK_LAMBDA {
        v[0] = op(v[0], or_else(term(first + r, i, lanes), lanes, identity));
      };
      if constexpr (std::is_same_v<Op, Sum>) {
        sum_along(width, v, add);
      } else {
        width.each(add);
      }
      return v[0];
    };
    if constexpr (std::is_same_v<Width, ManyVectors>) {  // too much code to unroll
      V rows[kLanes];
      for (int r = 0; r < count; ++r) rows[r] = row(r);
      store(out + first, reduce_each(count, op, [&](int r) GK_LAMBDA { return rows[r]; }));
    } else {
      store(out + first, reduce_each(count, op, row));
    }
  }
}

}  // namespace gatekern::GK_TARGET
