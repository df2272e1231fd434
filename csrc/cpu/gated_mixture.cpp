// out_t = the sum over e of gate_e * softmax(task_logits_t)_e * experts_e, a sample at a time.
#include "params/gated_mixture.h"
#include "cpu/entry.h"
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

// Calls f(first, count) over n tasks. The count is a constant, so their sums stay in registers.
template <int kMost = 4, class F>
GK_INLINE void for_task_blocks(int64_t n, F&& f, int64_t first = 0) {
  for (; first + kMost <= n; first += kMost) f(first, std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) for_task_blocks<kMost - 1>(n, f, first);
}

template <class T>
GK_INLINE const T* following(const Tensor& t, int64_t b) {
  return t.row<T>(std::min(b + 1, t.rows - 1));
}

template <class T>
void forward(const GatedMixtureForward& p, int threads) {
  const Result result(p.out, p.experts.inner);
  Tasks(threads, p.experts.rows, p.experts.width()).run([&](int, int64_t begin, int64_t end) {
    Mixing m(p);
    const int64_t E = m.E, H = p.experts.inner;
    const Result out = result;
    const Rows weights = m.weights;
    for (int64_t b = begin; b < end; ++b) {
      m.compute(b);
      const T* experts = p.experts.row<T>(b);
      for_task_blocks(m.T, [&](int64_t first, auto count) GK_LAMBDA {
        constexpr int kTasks = count;
        const int64_t at = (b * m.T + first) * H;
        const T* next = following<T>(p.experts, b);  // fetched in the order of its addresses
        for_lanes(H, [&](int64_t h, auto lanes) GK_LAMBDA {
          V sums[kTasks] = {};
          for (int64_t e = 0; e < E; ++e, next += lanes.count) {
            prefetch(next);
            const V v = load(experts + e * H + h, lanes);
#pragma GCC unroll 4
            for (int t = 0; t < kTasks; ++t)
              sums[t] = fused(splat(weights[first + t][e]), v, sums[t]);
          }
#pragma GCC unroll 4
          for (int t = 0; t < kTasks; ++t) out.put_as<T>(at + t * H + h, sums[t], lanes);
        });
      });
    }
  });
}

// One pass over expert e of sample b, so that its reads and writes overlap. It writes the expert's
// gradient. If there are dots, the lanes of dots[t * E + e] add up to <grad_t, expert>.
template <class T>
GK_INLINE void through_expert(const GatedMixtureBackward& p, Mixing& m, int64_t b, int64_t e,
                              Result dexperts, float* carried, V* dots) {
  const int64_t E = m.E, H = p.experts.inner;
  const T *expert = p.experts.row<T>(b) + e * H, *next = following<T>(p.experts, b) + e * H;
  for_task_blocks(m.T, [&](int64_t first, auto count) GK_LAMBDA {
    constexpr int kTasks = count;
    const bool last = first + kTasks == m.T;
    const T* grad = p.grad.row<T>(b) + first * H;
    const T* next_grad = following<T>(p.grad, b) + std::min(e, m.T - 1) * H;
    V weights[kTasks], sums[kTasks] = {};
#pragma GCC unroll 4
    for (int t = 0; t < kTasks; ++t) weights[t] = splat(m.weights[first + t][e]);
    sum_along(ManyVectors{H}, sums, [&](int64_t h, auto lanes) GK_LAMBDA {
      prefetch(next_grad + h);
      if (dots) prefetch(next + h);
      const V v = dots ? load(expert + h, lanes) : V{};
      V mixed = first ? load(carried + h) : V{};
#pragma GCC unroll 4
      for (int t = 0; t < kTasks; ++t) {
        const V g = load(grad + t * H + h, lanes);
        mixed = fused(weights[t], g, mixed), sums[t] = fused(g, v, sums[t]);
      }
      if (!dexperts.present()) return;
      last ? dexperts.put_as<T>((b * E + e) * H + h, mixed, lanes) : store(carried + h, mixed);
    });
    if (!dots) return;
#pragma GCC unroll 4
    for (int t = 0; t < kTasks; ++t) dots[(first + t) * E + e] = sums[t];
  });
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
    Floats carried(H);
    std::vector<V> lane_sums(size_t(m.T * m.E));
    V* dots = p.dz.present() || p.dtask_logits.present() ? lane_sums.data() : nullptr;
    for (int64_t b = begin; b < end; ++b) {
      m.compute(b);
      for (int64_t e = 0; e < m.E; ++e) through_expert<T>(p, m, b, e, dexperts, carried, dots);
      if (!dots) continue;
      for (int64_t t = 0; t < m.T; ++t) {
        reduce_rows(m.E, OneVector<Full>{}, dweights[t], Sum{},
                    [&](int64_t e, int64_t, Full) GK_LAMBDA { return dots[t * m.E + e]; });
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

GK_EXPORT_KERNEL(GatedMixtureForward, launch)
GK_EXPORT_KERNEL(GatedMixtureBackward, launch)
