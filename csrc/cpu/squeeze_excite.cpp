// SENet, a few samples at a time: a tile of x is still in the cache when it is reweighted.
#include "params/squeeze_excite.h"
#include "cpu/entry.h"
#include "cpu/matmul.h"
#include "cpu/row_sums.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kTile = 8;

Floats bias_or_zeros(const Tensor& bias, int64_t n) {
  Floats values(n);
  for (int64_t i = 0; i < bias.rows; ++i) values[i] = element(bias, i);
  return values;
}

// The sample that takes this one's place in the next tile, to be prefetched meanwhile.
template <class T>
GK_INLINE const T* upcoming(const Tensor& t, int64_t sample, int64_t step) {
  return t.row<T>(std::clamp<int64_t>(sample + step, 0, t.rows - 1));
}

// z[f] = squeeze(x[f, :]) for one sample.
template <class T, class Width>
GK_INLINE void squeeze_sample(const SqueezeExcite& p, int64_t sample, Width width, float* z) {
  const T *x = p.x.row<T>(sample), *next = upcoming<T>(p.x, sample, kTile);
  const int64_t F = p.x.middle;
  const auto value = [&](int64_t f, int64_t d, auto lanes) GK_LAMBDA {
    prefetch(next + f * width.size() + d);
    return load(x + f * width.size() + d, lanes);
  };
  if (p.squeeze == Squeeze::kMax) return reduce_rows(F, width, z, Max{}, value);
  reduce_rows(F, width, z, Sum{}, value);
  if (p.squeeze == Squeeze::kSum) return;
  for (int64_t f = 0; f < F; f += kLanes) store(z + f, load(z + f) / float(width.size()));
}

template <class T, class Width>
void forward(const SqueezeExciteForward& p, Width width, int threads) {
  const int64_t F = p.x.middle, D = width.size(), R = p.w1.rows;
  Matrix w1 = Matrix::transpose_of(p.w1), w2 = Matrix::transpose_of(p.w2);
  const Floats b1 = bias_or_zeros(p.b1, R), b2 = bias_or_zeros(p.b2, F);
  const Result result(p.out, D);

  Tasks(threads, p.x.rows, F * D).run([&, width](int, int64_t begin, int64_t end) {
    const Result out = result;
    Matrix z(kTile, F), hidden(kTile, R), gates(kTile, F);
    for (int64_t first = begin; first < end; first += kTile) {
      const int64_t n = std::min(kTile, end - first);
      for (int64_t i = 0; i < n; ++i) squeeze_sample<T>(p, first + i, width, z[i]);

      multiply(as_is(z), w1, hidden, n, F, R);
      for (int64_t i = 0; i < n; ++i) {
        for_lanes(R, [&](int64_t r, auto lanes) GK_LAMBDA {
          const V h = relu(load(hidden[i] + r) + load(b1 + r));
          store(hidden[i] + r, h);
          if (p.state.present()) store(p.state.row<float>(first + i) + r, h, lanes);
        });
      }

      multiply(as_is(hidden), w2, gates, n, R, F);
      for (int64_t i = 0; i < n; ++i) {
        for_lanes(F, [&](int64_t f, auto lanes) GK_LAMBDA {
          const V logit = load(gates[i] + f) + load(b2 + f),
                  a = activate(p.activation, logit).value;
          store(gates[i] + f, a);
          if (p.gates.present()) store(p.gates.row<T>(first + i) + f, a, lanes);
          if (!p.state.present()) return;
          store(p.state.row<float>(first + i) + R + f, logit, lanes);
          store(p.state.row<float>(first + i) + R + F + f, load(z[i] + f), lanes);
        });
      }

      for (int64_t i = 0; i < n; ++i) {
        const T* x = p.x.row<T>(first + i);
        const float* a = gates[i];
        const int64_t fields = F, start = (first + i) * F * D;
        for (int64_t f = 0, at = 0; f < fields; ++f, at += width.size()) {
          const V gate = splat(a[f]);
          width.each([&](int64_t d, auto lanes) GK_LAMBDA {
            out.put_as<T>(start + at + d, gate * load(x + at + d, lanes), lanes);
          });
        }
      }
    }
  });
}

// Where the four parameters' gradients lie in one row of sums.
struct ParameterSums {
  Rows w1, w2_transposed;
  float *b1, *b2;

  static int64_t size(int64_t F, int64_t R) {
    return (2 * R + 1) * round_up(F, kLanes) + round_up(R, kLanes);
  }
  ParameterSums(float* sums, int64_t F, int64_t R)
      : w1{sums, round_up(F, kLanes)},
        w2_transposed{w1[R], w1.stride},
        b1(w1[2 * R + 1]),
        b2(w1[2 * R]) {}

  void write(const SqueezeExciteBackward& p) const {
    for (int64_t r = 0; r < p.dw1.rows; ++r) store_row(p.dw1, r, w1[r]);
    for (int64_t r = 0; r < p.db1.rows; ++r) store_row(p.db1, r, b1 + r);
    for (int64_t f = 0; f < p.db2.rows; ++f) store_row(p.db2, f, b2 + f);
    Floats column(p.dw2.width());
    for (int64_t f = 0; f < p.dw2.rows; ++f) {
      for (int64_t r = 0; r < p.dw2.width(); ++r) column[r] = w2_transposed[r][f];
      store_row(p.dw2, f, column);
    }
  }
};

void add_rows(Rows from, int64_t rows, float* sum) {
  for (int64_t j = 0; j < from.stride; j += kLanes) {
    V v{};
    for (int64_t i = 0; i < rows; ++i) v += load(from[i] + j);
    add_to(sum + j, v);
  }
}

// dx = a * grad + the squeeze's share of dz, for one sample. Overwrites dz.
template <class T, class Width>
GK_INLINE void input_gradient(const SqueezeExciteBackward& p, Width width, int64_t sample,
                              const float* a, const float* z, float* dz, float* ties, Result dx) {
  const int64_t F = p.x.middle, D = width.size(), start = sample * F * D;
  const T *x = p.x.row<T>(sample), *grad = p.grad.row<T>(sample);
  const T* next = upcoming<T>(p.x, sample, -kTile);
  const auto write = [&](auto&& share) GK_LAMBDA {
    for (int64_t f = 0, at = 0; f < F; ++f, at += D) {
      const V gate = splat(a[f]), spread = splat(dz[f]);
      width.each([&](int64_t d, auto lanes) GK_LAMBDA {
        const V v = fused(gate, load(grad + at + d, lanes), spread * share(f, d, lanes));
        prefetch(next + at + d);
        dx.put_as<T>(start + at + d, v, lanes);
      });
    }
  };
  if (p.squeeze == Squeeze::kMax) {
    const auto is_max = [&](int64_t f, int64_t d, auto lanes) GK_LAMBDA {
      return load(x + f * D + d, lanes) == z[f] ? splat(1.f) : V{};
    };
    reduce_rows(F, width, ties, Sum{}, is_max);
    for (int64_t f = 0; f < F; f += kLanes) store(dz + f, load(dz + f) / load(ties + f));
    return write(is_max);
  }
  if (p.squeeze == Squeeze::kMean) {
    for (int64_t f = 0; f < F; f += kLanes) store(dz + f, load(dz + f) * (1.f / float(D)));
  }
  write([](int64_t, int64_t, auto) GK_LAMBDA { return splat(1.f); });
}

template <class T, class Width>
void backward(const SqueezeExciteBackward& p, Width width, int threads) {
  const int64_t F = p.x.middle, D = width.size(), R = p.w1.rows;
  Matrix w1 = Matrix::copy_of(p.w1), w2 = Matrix::copy_of(p.w2);
  const Result dx(p.dx, D);
  const Tasks tasks(threads, p.x.rows, F * D);
  std::vector<RowSums> sums(tasks.count());

  tasks.run([&, width](int task, int64_t begin, int64_t end) {
    RowSums own(1, ParameterSums::size(F, R));
    Matrix z(kTile, F), gates(kTile, F), dlogits(kTile, F), dz(kTile, F), dhidden(kTile, R);
    Floats ties(F);
    // Last tile first: what forward read last is the most likely to be in the cache still.
    for (int64_t last = end; last > begin; last -= kTile) {
      const int64_t n = std::min(kTile, last - begin), first = last - n;
      const Rows state{p.state.row<float>(first), p.state.stride};
      for (int64_t i = 0; i < n; ++i) {
        const T *x = p.x.row<T>(first + i), *grad = p.grad.row<T>(first + i);
        const float* next_state = upcoming<float>(p.state, first + i, -kTile);
        prefetch(next_state);
        const T* next = upcoming<T>(p.grad, first + i, -kTile);
        reduce_rows(F, width, dlogits[i], Sum{}, [&](int64_t f, int64_t d, auto lanes) GK_LAMBDA {
          const int64_t at = f * width.size() + d;
          prefetch(next + at);
          return load(grad + at, lanes) * load(x + at, lanes);
        });
        for_lanes(F, [&](int64_t f, auto lanes) GK_LAMBDA {
          const Activated a =
              activate(p.activation, load(state[i] + R + f, lanes), load(dlogits[i] + f));
          store(gates[i] + f, a.value);
          store(dlogits[i] + f, a.grad);
          store(z[i] + f, load(state[i] + R + F + f, lanes));
          prefetch(next_state + R + f), prefetch(next_state + R + F + f);
        });
      }

      multiply(as_is(dlogits), w2, dhidden, n, F, R);
      for (int64_t i = 0; i < n; ++i) {
        for_lanes(R, [&](int64_t r, auto lanes) GK_LAMBDA {
          const V hidden = load(state[i] + r, lanes);
          store(dhidden[i] + r, activate(Activation::kRelu, hidden, load(dhidden[i] + r)).grad);
        });
      }

      const ParameterSums sum(own.row_for(0), F, R);
      if (p.dw1.present()) multiply<true>(transposed(dhidden), z, sum.w1, R, n, F);
      if (p.dw2.present()) multiply<true>(transposed(state), dlogits, sum.w2_transposed, R, n, F);
      if (p.db1.present()) add_rows(dhidden, n, sum.b1);
      if (p.db2.present()) add_rows(dlogits, n, sum.b2);

      if (!dx.present()) continue;
      multiply(as_is(dhidden), w1, dz, n, R, F);
      for (int64_t i = 0; i < n; ++i)
        input_gradient<T>(p, width, first + i, gates[i], z[i], dz[i], ties, dx);
    }
    sums[task] = std::move(own);
  });
  merged(sums).drain([&](int64_t, float* sum) { ParameterSums(sum, F, R).write(p); });
}

void launch(const SqueezeExciteForward& p, int threads) {
  with_element_type(p.x, [&](auto type) {
    with_width(p.x.inner, [&](auto width) { forward<decltype(type)>(p, width, threads); });
  });
}

void launch(const SqueezeExciteBackward& p, int threads) {
  with_element_type(p.x, [&](auto type) {
    with_width(p.x.inner, [&](auto width) { backward<decltype(type)>(p, width, threads); });
  });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(SqueezeExciteForward, launch)
GK_EXPORT_KERNEL(SqueezeExciteBackward, launch)
