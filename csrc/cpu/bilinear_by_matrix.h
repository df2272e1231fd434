// (x_i W) * x_j, with threads that share out the matrices. For a few samples, laying the matrices
// side by side would take longer than using them. Wide ones gain nothing from it, and a sum of
// their gradients for each thread would be large.
#pragma once

#include <memory>

#include "cpu/bilinear_tile.h"
#include "cpu/row_sums.h"
#include "params/bilinear_interaction.h"

namespace gatekern::GK_TARGET {

inline bool goes_by_matrix(const Bilinear& p, const Tensor& state, int threads) {
  const int64_t n = p.x.rows, D = p.x.inner;
  if (p.kind == Sharing::kAll) return false;
  if (p.kind == Sharing::kEach) return D >= 32 && n <= D / 2;
  return state.present() || n <= std::max<int64_t>(32, 4 * (D - 16)) ||
         (D >= 48 && count_matrices(p) >= 4 * threads);
}

inline Tasks tasks_by_matrix(const Bilinear& p, int threads) {
  return {threads, count_matrices(p), (2 + p.x.rows) * p.weight.width() / 16};
}

// The pairs that share a matrix, as columns: x_i's, their partners' in x, and theirs in the result.
struct Pairs {
  int64_t matrix, left, right, result, columns;
};

// One task's tile of samples, and the matrix that it is at.
struct MatrixWalk {
  const Bilinear& p;
  const int64_t D;
  Matrix x, w, projected;

  MatrixWalk(const Bilinear& p, int64_t tile)
      : p(p), D(p.x.inner), x(sample_tile(p, tile)), w(D, padded(D)), projected(tile, padded(D)) {}

  // Calls f(pairs) for matrices [begin, end), on samples [first, first + n).
  template <class F>
  void run(int64_t first, int64_t n, int64_t begin, int64_t end, F&& f) {
    for (int64_t s = 0; s < n; ++s) load_row(p.x, first + s, x[s]);
    for (int64_t m = begin, i = 0; m < end; ++m) {
      if (p.kind == Sharing::kEach) {
        f(Pairs{m, m * D, (m + 1) * D, p.first_pair(m) * D, (p.x.middle - 1 - m) * D});
        continue;
      }
      while (m >= p.first_pair(i + 1)) ++i;
      f(Pairs{m, i * D, (i + 1 + m - p.first_pair(i)) * D, m * D, D});
    }
  }

  // x_i W, in `out`.
  void project(const Pairs& pairs, int64_t n, Rows out) {
    const Tensor matrix = matrix_of(p.weight, pairs.matrix);
    Rows rows{static_cast<float*>(matrix.data), D};
    if (n > 8 || matrix.dtype != DType::kFloat32 || D % kLanes) {
      rows = w;
      for (int64_t d = 0; d < D; ++d) load_row(matrix, d, rows[d]);
    }
    multiply(as_is(from_column(x, pairs.left)), rows, out, n, D, D);
  }
};

inline void forward_by_matrix(const BilinearForward& p, int threads) {
  const int64_t D = p.x.inner, width = p.out.width();
  const Result result(p.out, D % 16 ? 1 : D);  // only whole cache lines are worth streaming
  const Tasks tasks = tasks_by_matrix(p, threads);
  const int64_t tile = tile_rows(p, tasks.count());
  ask_for_huge_pages(p.state);
  tasks.run([&](int, int64_t begin, int64_t end) {
    MatrixWalk walk(p, tile);
    for (int64_t first = 0; first < p.x.rows; first += tile) {
      const int64_t n = std::min(tile, p.x.rows - first);
      walk.run(first, n, begin, end, [&, D](const Pairs pairs) {
        const Rows projected = place_for_projection(p.state, pairs.matrix, first, walk.projected);
        walk.project(pairs, n, projected);
        const Result out = result;
        for (int64_t s = 0; s < n; ++s) {
          const float *t = projected[s], *right = walk.x[s] + pairs.right;
          for (int64_t c = 0, at = (first + s) * width + pairs.result; c < pairs.columns; c += D) {
            for_lanes(D, [&](int64_t e, auto lanes) GK_LAMBDA {
              out.put_as<AnyType>(at + c + e, load(t + e) * load(right + c + e), lanes);
            });
          }
        }
      });
    }
  });
}

// One task's part of backward. With t = x_i W and u = grad * x_j, a pair adds grad * t to dx_j,
// u W^T to dx_i and x_i^T u to dW.
class BackwardByMatrix {
 public:
  BackwardByMatrix(const BilinearBackward& p, int64_t tile, int64_t begin, int64_t end)
      : p_(p),
        D_(p.x.inner),
        begin_(begin),
        end_(end),
        walk_(p, tile),
        dx_(sample_tile(p, tile)),
        u_(tile, padded(D_)),
        sums_(1, (end - begin) * D_ * round_up(D_, kLanes)) {}

  // Leaves its share of the tile's dx.
  void add_tile(int64_t first, int64_t n) {
    if (first) std::fill(dx_[0], dx_[n], 0.f);
    float* sums = n < p_.x.rows && p_.dweight.present() ? sums_.row_for(0) : nullptr;
    walk_.run(first, n, begin_, end_, [&](const Pairs pairs) {
      const Rows projected = place_for_projection(p_.state, pairs.matrix, first, walk_.projected);
      if (p_.dx.present() && !p_.state.present()) walk_.project(pairs, n, projected);
      along_pairs(pairs, projected, first, n);
      if (p_.dx.present()) add_to_left_field(pairs, n);
      if (!p_.dweight.present()) return;
      const Factor left = transposed(from_column(walk_.x, pairs.left));
      if (sums) return multiply<true>(left, u_, sums_of(sums, pairs.matrix), D_, n, D_);
      multiply(left, u_, walk_.w, D_, n, D_);
      write(pairs.matrix, walk_.w);
    });
    if (first + n < p_.x.rows) return;
    sums_.drain([&](int64_t, float* all) {
      for (int64_t m = begin_; m < end_; ++m) write(m, sums_of(all, m));
    });
  }

  const float* dx(int64_t s) { return dx_[s]; }

 private:
  void along_pairs(const Pairs pairs, Rows projected, int64_t first, int64_t n) {
    const Tensor grad = p_.grad;
    const int64_t D = D_, size = grad.item_size();
    for (int64_t s = 0; s < n; ++s) {
      const int64_t at = (first + s) * grad.stride + pairs.result;
      const float *left = projected[s], *right = walk_.x[s] + pairs.right;
      float *dright = dx_[s] + pairs.right, *terms = u_[s];
      for_lanes(D, [&](int64_t e, auto lanes) GK_LAMBDA {
        const V t = load(left + e);
        V u{};
        for (int64_t c = e; c < pairs.columns; c += D) {
          prefetch_at(grad.data, (at + c + pairs.columns) * size);
          const V g = load(grad, at + c, lanes);
          u = fused(g, load(right + c, lanes), u);
          store(dright + c, fused(g, t, load(dright + c, lanes)), lanes);
        }
        store(terms + e, u);
      });
    }
  }

  void add_to_left_field(const Pairs& pairs, int64_t n) {
    const Tensor w = matrix_of(p_.weight, pairs.matrix);
    const Rows u = u_, dleft = walk_.projected;
    if (n > 2) {
      transpose(w, walk_.w);
      multiply(as_is(u), walk_.w, dleft, n, D_, D_);
    } else {
      with_width(D_, [&](auto width) {
        for (int64_t s = 0; s < n; ++s) {
          reduce_rows(D_, width, dleft[s], Sum{}, [&](int64_t d, int64_t e, auto lanes) GK_LAMBDA {
            return load(w, d * w.stride + e, lanes) * load(u[s] + e);
          });
        }
      });
    }
    for (int64_t s = 0; s < n; ++s) {
      float* to = dx_[s] + pairs.left;
      for_lanes(
          D_, [&](int64_t d, auto lanes) GK_LAMBDA { add_to(to + d, load(dleft[s] + d), lanes); });
    }
  }

  Rows sums_of(float* all, int64_t matrix) const {
    const int64_t stride = round_up(D_, kLanes);
    return {all + (matrix - begin_) * D_ * stride, stride};
  }

  void write(int64_t matrix, Rows sums) const {
    const Tensor to = matrix_of(p_.dweight, matrix);
    for (int64_t d = 0; d < to.rows; ++d) store_row(to, d, sums[d]);
  }

  const BilinearBackward& p_;
  int64_t D_, begin_, end_;
  MatrixWalk walk_;
  Matrix dx_, u_;
  RowSums sums_;
};

inline void backward_by_matrix(const BilinearBackward& p, int threads) {
  const Tasks tasks = tasks_by_matrix(p, threads);
  const int64_t tile = tile_rows(p, tasks.count());
  std::vector<std::unique_ptr<BackwardByMatrix>> parts(size_t(tasks.count()));
  ask_for_huge_pages(p.dweight);
  for (int64_t first = 0; first < p.x.rows; first += tile) {
    const int64_t n = std::min(tile, p.x.rows - first);
    tasks.run([&](int task, int64_t begin, int64_t end) {
      if (!first) parts[task] = std::make_unique<BackwardByMatrix>(p, tile, begin, end);
      parts[task]->add_tile(first, n);
    });
    if (!p.dx.present()) continue;
    Tasks(threads, n, p.x.width() * tasks.count()).run([&](int, int64_t begin, int64_t end) {
      for (int64_t s = begin; s < end; ++s) {
        for_lanes(p.x.width(), [&](int64_t c, auto lanes) GK_LAMBDA {
          V sum{};
          for (const auto& part : parts) sum += load(part->dx(s) + c);
          store(p.dx, (first + s) * p.dx.stride + c, sum, lanes);
        });
      }
    });
  }
}

}  // namespace gatekern::GK_TARGET
