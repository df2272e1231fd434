// out_t = the sum over e of gate_e * softmax(task_logits_t)_e * experts_e, a sample at a time.
#include "cpu/kernels.h"
#include "cpu/matmul.h"

namespace gatekern::GK_TARGET {
namespace {

template <class Op>
GK_INLINE float reduce_lanes(V v, Op op) {
  return reduce_each(1, op, [v](int) GK_LAMBDA { return v; })[0];
}

// One sample's mixing weights, and what they are made of.
struct Mixing {
  const GatedMixture& p;
  int64_t E, T;
  Floats gates, slopes;     // [E], both scaled
  Matrix softmax, weights;  // [T, E]

  explicit Mixing(const GatedMixture& p)
      : p(p),
        E(p.experts.middle),
        T(p.tasks()),
        gates(E),
        slopes(E),
        softmax(T, E),
        weights(T, E) {}

  void compute(int64_t b) {
    for_lanes(E, [&](int64_t e, auto lanes) GK_LAMBDA {
      const Sloped s = sigmoid(load(p.z, b * p.z.stride + e, lanes));
      store(gates + e, p.scale * s.value);
      store(slopes + e, p.scale * s.slope);
    });
    for (int64_t t = 0; t < T; ++t) {
      p.task_logits.present() ? compute_softmax(b * p.task_logits.stride + t * E, softmax[t])
                              : void(std::fill_n(softmax[t], E, 1.f));
      for (int64_t e = 0; e < E; e += kLanes)
        store(weights[t] + e, load(gates + e) * load(softmax[t] + e));
    }
  }

  void compute_softmax(int64_t at, float* out) const {
    const V lowest = splat(Max::kIdentity);
    V top = lowest, sum{};
    for_lanes(E, [&](int64_t e, auto lanes) GK_LAMBDA {
      const V logits = or_else(load(p.task_logits, at + e, lanes), lanes, lowest);
      store(out + e, logits);
      top = Max{}(top, logits);
    });
    const float largest = reduce_lanes(top, Max{});
    for (int64_t e = 0; e < E; e += kLanes) {
      const V power = exponential(load(out + e) - largest).value();
      store(out + e, power);
      sum += power;
    }
    const float total = reduce_lanes(sum, Sum{});
    for (int64_t e = 0; e < E; e += kLanes) store(out + e, load(out + e) / total);
  }
};

// Sample b's `rows` rows of `out` = weights[rows, depth] times its `depth` rows of `in`.
template <int kRows = 4, class T>
GK_INLINE void combine(Factor weights, const T* in, const T* next, int64_t depth, int64_t rows,
                       int64_t H, Result out, int64_t at) {
  for (; rows >= kRows;
       rows -= kRows, at += kRows * H, weights.data += kRows * weights.row_stride) {
    for_lanes(H, [&](int64_t h, auto lanes) GK_LAMBDA {
      V sums[kRows] = {};
      for (int64_t k = 0; k < depth; ++k) {
        prefetch(next + k * H + h);
        const V v = load(in + k * H + h, lanes);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i)
          sums[i] = fused(splat(weights.data[i * weights.row_stride + k * weights.column_stride]),
                          v, sums[i]);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) out.put_as<T>(at + i * H + h, sums[i], lanes);
    });
  }
  if constexpr (kRows > 1) combine<kRows - 1>(weights, in, next, depth, rows, H, out, at);
}

template <class T>
GK_INLINE const T* following(const Tensor& t, int64_t b) {
  return t.row<T>(std::min(b + 1, t.rows - 1));
}

template <class T>
void forward(const GatedMixtureForward& p, int threads) {
  const int64_t H = p.experts.inner;
  const Result out(p.out, H);
  Tasks(threads, p.experts.rows, p.experts.width()).run([&](int, int64_t begin, int64_t end) {
    Mixing m(p);
    for (int64_t b = begin; b < end; ++b) {
      m.compute(b);
      combine(as_is(m.weights), p.experts.row<T>(b), following<T>(p.experts, b), m.E, m.T, H, out,
              b * m.T * H);
    }
  });
}

// dweights[t, e] = <grad_t, experts_e>. Four experts at a time, so that four sums are in flight.
template <class T>
GK_INLINE void dot_with_experts(const T* grad, const T* experts, const T* next, int64_t E,
                                int64_t H, float* out) {
  for (int64_t first = 0; first < E; first += kLanes) {
    const int count = int(std::min<int64_t>(kLanes, E - first));
    V sums[kLanes];
    for (int e = 0; e < count; e += 4) {
      V four[4] = {};
      for_lanes(H, [&](int64_t h, auto lanes) GK_LAMBDA {
        const V g = load(grad + h, lanes);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const int64_t at = std::min(first + e + i, E - 1) * H + h;
          if (next) prefetch(next + at);
          four[i] = fused(g, load(experts + at, lanes), four[i]);
        }
      });
      std::copy_n(four, 4, sums + e);
    }
    store(out + first, reduce_each(count, Sum{}, [&](int e) GK_LAMBDA { return sums[e]; }));
  }
}

void logit_gradients(const GatedMixtureBackward& p, Mixing& m, int64_t b, Matrix& dweights) {
  const int64_t E = m.E;
  for_lanes(p.dz.width(), [&](int64_t e, auto lanes) GK_LAMBDA {
    V sum{};
    for (int64_t t = 0; t < m.T; ++t)
      sum = fused(load(dweights[t] + e), load(m.softmax[t] + e), sum);
    store(p.dz, b * E + e, sum * load(m.slopes + e), lanes);
  });
  for (int64_t t = 0; t < m.T && p.dtask_logits.present(); ++t) {
    // Measured from the likeliest expert's, or a saturated softmax's gradient would cancel.
    const float* softmax = m.softmax[t];
    const int64_t likeliest = std::max_element(softmax, softmax + E) - softmax;
    const float base = dweights[t][likeliest] * m.gates[likeliest];
    const auto relative = [&](int64_t e) GK_LAMBDA {
      return load(dweights[t] + e) * load(m.gates + e) - base;
    };
    V sum{};
    for (int64_t e = 0; e < E; e += kLanes) sum = fused(load(softmax + e), relative(e), sum);
    const float mean = reduce_lanes(sum, Sum{});
    for_lanes(E, [&](int64_t e, auto lanes) GK_LAMBDA {
      store(p.dtask_logits, (b * m.T + t) * E + e, load(softmax + e) * (relative(e) - mean), lanes);
    });
  }
}

template <class T>
void backward(const GatedMixtureBackward& p, int threads) {
  const int64_t H = p.experts.inner;
  const Result dexperts(p.dexperts, H);
  Tasks(threads, p.experts.rows, p.experts.width()).run([&](int, int64_t begin, int64_t end) {
    Mixing m(p);
    Matrix dweights(m.T, m.E);
    for (int64_t b = begin; b < end; ++b) {
      m.compute(b);
      const T* grad = p.grad.row<T>(b);
      if (dexperts.present())
        combine(transposed(m.weights), grad, following<T>(p.grad, b), m.T, m.E, H, dexperts,
                b * m.E * H);
      if (!p.dz.present() && !p.dtask_logits.present()) continue;
      for (int64_t t = 0; t < m.T; ++t) {
        dot_with_experts(grad + t * H, p.experts.row<T>(b),
                         t ? nullptr : following<T>(p.experts, b), m.E, H, dweights[t]);
      }
      logit_gradients(p, m, b, dweights);
    }
  });
}

void launch(const GatedMixtureForward& p, int threads) {
  with_element_type(p.experts, [&](auto type) { forward<decltype(type)>(p, threads); });
}

void launch(const GatedMixtureBackward& p, int threads) {
  with_element_type(p.experts, [&](auto type) { backward<decltype(type)>(p, threads); });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(GatedMixtureForward, launch);
GK_EXPORT_KERNEL(GatedMixtureBackward, launch);
