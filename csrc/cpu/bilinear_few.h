// (x_i W) * x_j for a few samples and a matrix per pair. Laying the matrices side by side would
// take longer than using them, so this goes a pair at a time.
#pragma once

#include "cpu/bilinear_tile.h"
#include "params/bilinear_interaction.h"

namespace gatekern::GK_TARGET {

inline bool has_few_samples(const Bilinear& p) {
  return p.kind == Sharing::kInteraction && p.x.rows <= 32;
}

inline Tasks tasks_by_pair(const Bilinear& p, int threads) {
  return {threads, p.first_pair(p.left), (1 + p.x.rows) * p.weight.width() / 32};
}

// Calls f(pair, x_i's column, x_j's column, x, W) for pairs [begin, end).
template <class F>
void for_pairs(const Bilinear& p, int64_t begin, int64_t end, F&& f) {
  const int64_t D = p.x.inner;
  Matrix x = sample_tile(p);
  for (int64_t s = 0; s < p.x.rows; ++s) load_row(p.x, s, x[s]);
  Floats w(D * D + kLanes);
  for (int64_t pair = begin, i = 0; pair < end; ++pair) {
    while (pair >= p.first_pair(i + 1)) ++i;
    load_row(p.weight, pair, w);
    f(pair, i * D, (i + 1 + pair - p.first_pair(i)) * D, Rows(x), Rows{w, D});
  }
}

inline void forward_for_few(const BilinearForward& p, int threads) {
  const int64_t n = p.x.rows, D = p.x.inner;
  const Tensor out = p.out;
  tasks_by_pair(p, threads).run([&](int, int64_t begin, int64_t end) {
    for_pairs(p, begin, end, [=](int64_t pair, int64_t i, int64_t j, Rows x, Rows w) {
      multiply_into(as_is(from_column(x, i)), w, n, D, D, [=](int64_t s, int64_t e, V t) GK_LAMBDA {
        with_lanes(e, D, [&](auto lanes) GK_LAMBDA {
          store(out, s * out.stride + pair * D + e, t * load(x[s] + j + e), lanes);
        });
      });
    });
  });
}

// With t = x_i W and u = grad * x_j, a pair adds grad * t to dx_j and u W^T to dx_i. dW is x_i^T u.
inline void backward_for_few(const BilinearBackward& p, int threads) {
  const int64_t n = p.x.rows, D = p.x.inner;
  const Tensor grad = p.grad, dweight = p.dweight;
  const Tasks tasks = tasks_by_pair(p, threads);
  std::vector<Matrix> parts(size_t(tasks.count()), sample_tile(p));
  tasks.run([&](int task, int64_t begin, int64_t end) {
    Matrix u_values(n, D);
    Floats dleft(D);
    const Rows u = u_values, dx = parts[task];
    for_pairs(p, begin, end, [&](int64_t pair, int64_t i, int64_t j, Rows x, Rows w) {
      const int64_t depth = p.dx.present() ? D : 0;  // only dx needs t
      multiply_into(as_is(from_column(x, i)), w, n, depth, D,
                    [=](int64_t s, int64_t e, V t) GK_LAMBDA {
                      with_lanes(e, D, [&](auto lanes) GK_LAMBDA {
                        const V g = load(grad, s * grad.stride + pair * D + e, lanes);
                        store(u[s] + e, g * load(x[s] + j + e, lanes));
                        add_to(dx[s] + j + e, g * t, lanes);
                      });
                    });
      with_width(D, [&](auto width) {
        for (int64_t s = 0; s < n && p.dx.present(); ++s) {
          reduce_rows(D, width, dleft, Sum{}, [&](int64_t d, int64_t e, auto) GK_LAMBDA {
            return load(w[d] + e) * load(u[s] + e);
          });
          width.each([&](int64_t d, auto lanes)
                         GK_LAMBDA { add_to(dx[s] + i + d, load(dleft + d), lanes); });
        }
      });
      if (!dweight.present()) return;
      multiply_into(transposed(from_column(x, i)), u, D, n, D,
                    [=](int64_t d, int64_t e, V v) GK_LAMBDA {
                      with_lanes(e, D, [&](auto lanes) GK_LAMBDA {
                        store(dweight, pair * dweight.stride + d * D + e, v, lanes);
                      });
                    });
    });
  });
  for (int64_t s = 0; s < p.dx.rows; ++s) {
    for_lanes(p.x.width(), [&](int64_t c, auto lanes) GK_LAMBDA {
      V sum{};
      for (Matrix& part : parts) sum += load(part[s] + c);
      store(p.dx, s * p.dx.stride + c, sum, lanes);
    });
  }
}

}  // namespace gatekern::GK_TARGET
