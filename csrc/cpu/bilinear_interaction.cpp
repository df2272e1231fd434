// (x_i W) * x_j, a tile of samples at a time.
//
// Field i's pairs lie side by side in the result, as their partners do in x. With a matrix per
// pair, those matrices are laid side by side too, and one product fills whole vectors at any D.
#include "params/bilinear_interaction.h"
#include "cpu/bilinear_by_matrix.h"
#include "cpu/bilinear_tile.h"
#include "cpu/entry.h"
#include "cpu/row_sums.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kStrip = 96;  // columns whose three products share the first-level cache

// Field i's matrices side by side, as [D, columns(i)], for each left field in turn.
class Layout {
 public:
  explicit Layout(const Bilinear& p) : p_(p), D_(p.x.inner), starts_(size_t(fields() + 1)) {
    for (int64_t i = 0; i < fields(); ++i) starts_[i + 1] = starts_[i] + D_ * stride(i);
  }

  bool by_pair() const { return p_.kind == Sharing::kInteraction; }
  int64_t matrices(int64_t i) const { return by_pair() ? p_.x.middle - 1 - i : 1; }
  int64_t size() const { return starts_.back(); }
  Rows of(float* all, int64_t i) const { return {all + starts_[fields() > 1 ? i : 0], stride(i)}; }

  // Calls f(the row in `all`, its offset in weight's `matrix`, matrix) for each matrix row.
  template <class F>
  void for_rows(float* all, int threads, F&& f) const {
    Tasks(threads, D_, size() / D_).run([&](int, int64_t begin, int64_t end) {
      for (int64_t i = 0; i < fields(); ++i) {
        for (int64_t m = 0; m < matrices(i); ++m) {
          for (int64_t d = begin; d < end; ++d)
            f(of(all, i)[d] + m * D_, d * D_, p_.matrix(i, i + 1 + m));
        }
      }
    });
  }

  Floats packed(int threads) const {
    Floats all(size());
    for_rows(all, threads, [&](float* to, int64_t at, int64_t matrix) {
      for_lanes(D_, [&](int64_t e, auto lanes) GK_LAMBDA {
        store(to + e, load(p_.weight, matrix * p_.weight.stride + at + e, lanes), lanes);
      });
    });
    return all;
  }

  // Every matrix transposed, one under the other.
  Matrix transposed(int threads) const {
    const int64_t count = count_matrices(p_);
    Matrix all(count * D_, padded(D_));
    Tasks(threads, count, D_ * D_).run([&](int, int64_t begin, int64_t end) {
      for (int64_t m = begin; m < end; ++m)
        transpose(matrix_of(p_.weight, m), {all[m * D_], padded(D_)});
    });
    return all;
  }

 private:
  int64_t fields() const { return p_.kind == Sharing::kAll ? 1 : p_.left; }
  int64_t stride(int64_t i) const { return padded(matrices(i) * D_); }

  const Bilinear& p_;
  int64_t D_;
  std::vector<int64_t> starts_;
};

template <class T>
void forward(const BilinearForward& p, int threads) {
  const int64_t F = p.x.middle, D = p.x.inner, width = p.out.width();
  const Layout layout(p);
  Floats weights = layout.packed(threads);
  const Result result(p.out, D);
  const Tasks tasks(threads, p.x.rows, width * ceil_div(D, 16));

  tasks.run([&](int, int64_t begin, int64_t end) {
    const Result out = result;
    const int64_t tile = std::min(end - begin, tile_rows(p, tasks.count()));
    Matrix x = sample_tile(p, tile), scratch(tile, D);
    for (int64_t first = begin; first < end; first += tile) {
      const int64_t n = std::min(tile, end - first);
      for (int64_t s = 0; s < n; ++s) load_row(p.x, first + s, x[s]);
      for (int64_t i = 0; i < p.left; ++i) {
        const Factor left = as_is(from_column(x, i * D));
        const Rows right = from_column(x, (i + 1) * D), w = layout.of(weights, i);
        const int64_t start = first * width + p.first_pair(i) * D, columns = (F - 1 - i) * D;
        if (layout.by_pair()) {
          constexpr int kWidest = kLanes == 8 ? 2 : 3;  // streamed stores must fill cache lines
          multiply_into<kWidest>(left, w, n, D, columns, [=](int64_t s, int64_t c, V t) GK_LAMBDA {
            with_lanes(c, columns, [&](auto lanes) GK_LAMBDA {
              out.put_as<T>(start + s * width + c, t * load(right[s] + c), lanes);
            });
          });
          continue;
        }
        const Rows projected = place_for_projection(p.state, i, first, scratch);
        multiply(left, w, projected, n, D, D);
        for (int64_t s = 0; s < n; ++s) {
          const float *t = projected[s], *partners = right[s];
          for (int64_t c = 0; c < columns; c += D) {
            for_lanes(D, [&](int64_t e, auto lanes) GK_LAMBDA {
              out.put_as<T>(start + s * width + c + e, load(t + e) * load(partners + c + e), lanes);
            });
          }
        }
      }
    }
  });
}

// One task's part of backward. With t = x_i W and u = grad * x_j, a pair adds grad * t to dx_j,
// u W^T to dx_i and x_i^T u to dW.
template <class T>
class Backward {
 public:
  Backward(const BilinearBackward& p, const Layout& layout, float* weights, Rows transposed,
           int64_t tile)
      : p_(p),
        layout_(layout),
        weights_(weights),
        transposed_(transposed),
        D_(p.x.inner),
        x_(sample_tile(p, tile)),
        dx_(sample_tile(p, tile)),
        projected_(tile, D_),
        u_(tile, padded(std::max(kStrip, D_))),
        dleft_(tile, padded(D_)) {}

  void add_tile(int64_t first, int64_t n, float* dweights, const Result& dx) {
    for (int64_t s = 0; s < n; ++s) {
      load_row(p_.x, first + s, x_[s]);
      std::fill(dx_[s], dx_[s + 1], 0.f);
    }
    for (int64_t i = 0; i < p_.left; ++i) {
      std::fill(dleft_[0], dleft_[n], 0.f);
      const T* grad = p_.grad.row<T>(first) + p_.first_pair(i) * D_;
      layout_.by_pair() ? by_pair(i, grad, n, dweights) : by_field(i, grad, first, n, dweights);
      for (int64_t s = 0; s < n && dx.present(); ++s) {
        for_lanes(D_, [&](int64_t d, auto lanes)
                          GK_LAMBDA { add_to(dx_[s] + i * D_ + d, load(dleft_[s] + d), lanes); });
      }
    }
    for (int64_t s = 0, width = p_.x.width(); s < n && dx.present(); ++s) {
      for_lanes(width, [&](int64_t c, auto lanes) GK_LAMBDA {
        dx.put_as<T>((first + s) * width + c, load(dx_[s] + c), lanes);
      });
    }
  }

 private:
  void by_pair(int64_t i, const T* grad, int64_t n, float* dweights) {
    const int64_t all = layout_.matrices(i) * D_, stride = p_.grad.stride;
    for (int64_t start = 0; start < all; start += kStrip) {
      const int64_t columns = std::min(kStrip, all - start), partner = (i + 1) * D_ + start;
      const Rows right = from_column(x_, partner), dright = from_column(dx_, partner), u = u_;
      const Rows w = from_column(layout_.of(weights_, i), start);
      const T* strip = grad + start;
      const int64_t depth = p_.dx.present() ? D_ : 0;  // only dx needs t
      multiply_into(as_is(from_column(x_, i * D_)), w, n, depth, columns,
                    [=](int64_t s, int64_t c, V t) GK_LAMBDA {
                      prefetch_at(strip + s * stride + c, 2 * kStrip * sizeof(T));
                      with_lanes(c, columns, [&](auto lanes) GK_LAMBDA {
                        const V g = load(strip + s * stride + c, lanes);
                        store(u[s] + c, g * load(right[s] + c));
                        store(dright[s] + c, fused(g, t, load(dright[s] + c)), lanes);
                      });
                    });
      through_weights(i, start, columns, n, dweights);
    }
  }

  void by_field(int64_t i, const T* grad, int64_t first, int64_t n, float* dweights) {
    const int64_t D = D_, columns = (p_.x.middle - 1 - i) * D;
    const Rows projected = place_for_projection(p_.state, i, first, projected_);
    if (p_.dx.present() && !p_.state.present())
      multiply(as_is(from_column(x_, i * D)), layout_.of(weights_, i), projected, n, D, D);
    for (int64_t s = 0; s < n; ++s, grad += p_.grad.stride) {
      const float* right = x_[s] + (i + 1) * D;
      float* dright = dx_[s] + (i + 1) * D;
      const int64_t ahead = p_.grad.stride * int64_t(sizeof(T));
      for_lanes(D, [&](int64_t e, auto lanes) GK_LAMBDA {
        const V t = load(projected[s] + e);
        V u{};
        for (int64_t c = e; c < columns; c += D) {
          prefetch_at(grad + c, ahead);
          const V g = load(grad + c, lanes);
          u = fused(g, load(right + c), u);
          store(dright + c, fused(g, t, load(dright + c, lanes)), lanes);
        }
        store(u_[s] + e, u);
      });
    }
    through_weights(i, 0, D, n, dweights);
  }

  // u_ holds columns [start, start + columns) of field i's u.
  void through_weights(int64_t i, int64_t start, int64_t columns, int64_t n, float* dweights) {
    if (p_.dx.present()) {
      const Rows w{transposed_[p_.matrix(i, i + 1) * D_ + start], transposed_.stride};
      multiply<true>(as_is(u_), w, dleft_, n, columns, D_);
    }
    if (!dweights) return;
    const Rows dw = from_column(layout_.of(dweights, i), start);
    multiply<true>(transposed(from_column(x_, i * D_)), u_, dw, D_, n, columns);
  }

  const BilinearBackward& p_;
  const Layout& layout_;
  float* weights_;
  Rows transposed_;
  int64_t D_;
  Matrix x_, dx_, projected_, u_, dleft_;
};

template <class T>
void backward(const BilinearBackward& p, int threads) {
  const Layout layout(p);
  Floats weights = p.state.present() ? Floats() : layout.packed(threads);
  Matrix transposed = p.dx.present() ? layout.transposed(threads) : Matrix(0, 0);
  const Result dx(p.dx, p.x.width());
  // Each task has its own sums of dweight, so large ones leave some threads idle.
  const int64_t most =
      p.dweight.present() ? std::max<int64_t>(2, 2 * kScratch / layout.size()) : threads;
  const Tasks tasks(threads, p.x.rows, p.grad.width() * ceil_div(p.x.inner, 16), most);
  std::vector<RowSums> sums(tasks.count());

  tasks.run([&](int task, int64_t begin, int64_t end) {
    RowSums own(1, layout.size());
    const int64_t tile = std::min(end - begin, tile_rows(p, tasks.count()));
    Backward<T> part(p, layout, weights, transposed, tile);
    for (int64_t first = begin; first < end; first += tile) {
      part.add_tile(first, std::min(tile, end - first),
                    p.dweight.present() ? own.row_for(0) : nullptr, dx);
    }
    sums[task] = std::move(own);
  });

  merged(sums).drain([&](int64_t, float* all) {
    layout.for_rows(all, threads, [&](const float* from, int64_t at, int64_t matrix) {
      for_lanes(p.x.inner, [&](int64_t e, auto lanes) GK_LAMBDA {
        store(p.dweight, matrix * p.dweight.stride + at + e, load(from + e, lanes), lanes);
      });
    });
  });
}

void launch(const BilinearForward& p, int threads) {
  if (goes_by_matrix(p, p.state, threads)) return forward_by_matrix(p, threads);
  with_element_type(p.x, [&](auto type) { forward<decltype(type)>(p, threads); });
}

void launch(const BilinearBackward& p, int threads) {
  if (goes_by_matrix(p, p.state, threads)) return backward_by_matrix(p, threads);
  with_element_type(p.x, [&](auto type) { backward<decltype(type)>(p, threads); });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(BilinearForward, launch)
GK_EXPORT_KERNEL(BilinearBackward, launch)
