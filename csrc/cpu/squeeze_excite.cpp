// SENet, a few samples at a time: a tile of x is still in the cache when it is reweighted.
#include "params/squeeze_excite.h"
#include "cpu/entry.h"
#include "cpu/linear.h"
#include "cpu/row_sums.h"

namespace gatekern::GK_TARGET {
namespace {

// Large weights take more samples to a tile. If the samples are few, one tile holds them all, and
// the threads share out the weights instead. That reads whole vectors of the hidden layer from the
// state, which the fields' values must follow.
struct Tiling {
  bool lone;
  int64_t rows;
  Tasks tasks;

  Tiling(const SqueezeExcite& p, int threads)
      : lone(p.x.middle >= kLanes && p.w1.numel() >= 2048 && p.x.rows <= 256 &&
             p.x.rows * p.x.inner <= 32 * p.w1.rows),
        rows(std::min(p.x.rows,
                      lone ? p.x.rows : std::clamp<int64_t>(p.w1.numel() / 8192 * 8, 8, 64))),
        tasks(threads, p.x.rows, p.x.width() + p.w1.numel() / 8, lone ? 1 : threads) {}
};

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
GK_INLINE void squeeze_sample(const SqueezeExcite& p, int64_t sample, int64_t tile, Width width,
                              float* z) {
  const T *x = p.x.row<T>(sample), *next = upcoming<T>(p.x, sample, tile);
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
  const Tiling tiling(p, threads);
  Product by_w1(p.w1, true, tiling.lone, threads), by_w2(p.w2, true, tiling.lone, threads);
  const Floats b1 = bias_or_zeros(p.b1, R), b2 = bias_or_zeros(p.b2, F);
  const Result result(p.out, D);

  tiling.tasks.run([&, width, tile = tiling.rows](int, int64_t begin, int64_t end) {
    const Result out = result;
    Matrix z(tile, F), hidden(tile, R), gates(tile, F);
    for (int64_t first = begin; first < end; first += tile) {
      const int64_t n = std::min(tile, end - first);
      for (int64_t i = 0; i < n; ++i) squeeze_sample<T>(p, first + i, tile, width, z[i]);

      by_w1(z, hidden, n);
      for (int64_t i = 0; i < n; ++i) {
        for_lanes(R, [&](int64_t r, auto lanes) GK_LAMBDA {
          const V h = relu(load(hidden[i] + r) + load(b1 + r));
          store(hidden[i] + r, h);
          if (p.state.present()) store(p.state.row<float>(first + i) + r, h, lanes);
        });
      }

      by_w2(hidden, gates, n);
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

      for (int64_t i = 0; i < n && out.present(); ++i) {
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
    const int64_t R = p.dw2.width();
    Matrix rows(2 * kLanes, R);
    for (int64_t first = 0; first < p.dw2.rows; first += 2 * kLanes) {
      const int64_t count = std::min<int64_t>(2 * kLanes, p.dw2.rows - first);
      transpose({w2_transposed.data + first, DType::kFloat32, R, 1, count, w1.stride}, rows);
      for (int64_t f = 0; f < count; ++f) store_row(p.dw2, first + f, rows[f]);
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

void write_layer_gradients(const Tensor& dw, const Tensor& db, Rows grad, Rows in, int64_t n,
                           int threads) {
  if (dw.present()) write_weight_gradient(dw, grad, in, n, threads);
  if (!db.present()) return;
  Floats sum(grad.stride);
  add_rows(grad, n, sum);
  for (int64_t i = 0; i < db.rows; ++i) store_row(db, i, sum + i);
}

// dx = a * grad + the squeeze's share of dz, for one sample. Overwrites dz.
template <class T, class Width>
GK_INLINE void input_gradient(const SqueezeExciteBackward& p, Width width, int64_t sample,
                              int64_t tile, const float* a, const float* z, float* dz, float* ties,
                              Result dx) {
  const int64_t F = p.x.middle, D = width.size(), start = sample * F * D;
  const T *x = p.x.row<T>(sample), *grad = p.grad.row<T>(sample);
  const T* next = upcoming<T>(p.x, sample, -tile);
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

// The gates' gradient is `dgates` if that is present, and otherwise <grad, x> for each field.
template <class T, class Width>
void backward(const SqueezeExciteBackward& p, const Tensor& dgates, Width width, int threads) {
  const int64_t F = p.x.middle, D = width.size(), R = p.w1.rows;
  const Tiling tiling(p, threads);
  Product by_w1(p.w1, false, tiling.lone, threads), by_w2(p.w2, false, tiling.lone, threads);
  const Result dx(p.dx, D);
  std::vector<RowSums> sums(tiling.tasks.count());

  tiling.tasks.run([&, width, tile = tiling.rows](int task, int64_t begin, int64_t end) {
    RowSums own(1, ParameterSums::size(F, R));
    Matrix z(tile, F), gates(tile, F), dlogits(tile, F), dz(tile, F), dhidden(tile, R);
    Floats ties(F);
    // Last tile first: what forward read last is the most likely to be in the cache still.
    for (int64_t last = end; last > begin; last -= tile) {
      const int64_t n = std::min(tile, last - begin), first = last - n;
      const Rows state{p.state.row<float>(first), p.state.stride};
      for (int64_t i = 0; i < n; ++i) {
        const T *x = p.x.row<T>(first + i), *grad = p.grad.row<T>(first + i);
        const float* next_state = upcoming<float>(p.state, first + i, -tile);
        prefetch(next_state);
        const T* next = upcoming<T>(p.grad, first + i, -tile);
        if (dgates.present()) {
          std::copy_n(dgates.row<float>(first + i), F, dlogits[i]);
        } else {
          reduce_rows(F, width, dlogits[i], Sum{}, [&](int64_t f, int64_t d, auto lanes) GK_LAMBDA {
            const int64_t at = f * width.size() + d;
            prefetch(next + at);
            return load(grad + at, lanes) * load(x + at, lanes);
          });
        }
        for_lanes(F, [&](int64_t f, auto lanes) GK_LAMBDA {
          const Activated a =
              activate(p.activation, load(state[i] + R + f, lanes), load(dlogits[i] + f));
          store(gates[i] + f, a.value);
          store(dlogits[i] + f, a.grad);
          store(z[i] + f, load(state[i] + R + F + f, lanes));
          prefetch(next_state + R + f), prefetch(next_state + R + F + f);
        });
      }

      by_w2(dlogits, dhidden, n);
      for (int64_t i = 0; i < n; ++i) {
        for_lanes(R, [&](int64_t r, auto lanes) GK_LAMBDA {
          const V hidden = load(state[i] + r, lanes);
          store(dhidden[i] + r, activate(Activation::kRelu, hidden, load(dhidden[i] + r)).grad);
        });
      }

      if (tiling.lone) {
        write_layer_gradients(p.dw1, p.db1, dhidden, z, n, threads);
        write_layer_gradients(p.dw2, p.db2, dlogits, state, n, threads);
      } else {
        const ParameterSums sum(own.row_for(0), F, R);
        if (p.dw1.present()) multiply<true>(transposed(dhidden), z, sum.w1, R, n, F);
        if (p.dw2.present()) multiply<true>(transposed(state), dlogits, sum.w2_transposed, R, n, F);
        if (p.db1.present()) add_rows(dhidden, n, sum.b1);
        if (p.db2.present()) add_rows(dlogits, n, sum.b2);
      }

      if (!dx.present()) continue;
      by_w1(dhidden, dz, n);
      for (int64_t i = 0; i < n; ++i)
        input_gradient<T>(p, width, first + i, tile, gates[i], z[i], dz[i], ties, dx);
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

void launch(const SqueezeExciteBackward& p, int threads, const Tensor& dgates = {}) {
  with_element_type(p.x, [&](auto type) {
    with_width(p.x.inner, [&](auto width) { backward<decltype(type)>(p, dgates, width, threads); });
  });
}

void launch_gates(const FieldGatesForward& p, int threads) {
  launch(SqueezeExciteForward{p, {}, p.out, p.state}, threads);
}

// There is no reweighted result, so its gradient is one row of zeros that all samples share.
void launch_gates(const FieldGatesBackward& p, int threads) {
  Floats zeros(p.x.width());
  SqueezeExciteBackward whole = p;
  whole.grad = {static_cast<float*>(zeros), p.x.dtype, p.x.rows, p.x.middle, p.x.inner, 0};
  launch(whole, threads, p.grad);
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(SqueezeExciteForward, launch)
GK_EXPORT_KERNEL(SqueezeExciteBackward, launch)
GK_EXPORT_KERNEL(FieldGatesForward, launch_gates)
GK_EXPORT_KERNEL(FieldGatesBackward, launch_gates)
