// (x_i W) . x_j where the pairs of a left field share a matrix. With t = x W, a sample's dots are
// the upper triangle of t x^T. A sample's triangle has the pair (i, j) at [i, j - 1].
#include "params/bilinear_dot.h"
#include "cpu/bilinear_tile.h"
#include "cpu/blocks.h"
#include "cpu/entry.h"
#include "cpu/row_sums.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kBand = 8;  // rows of a triangle in one product

// How a tile of samples lies in scratch: a row for each field of each sample.
struct Tile {
  int64_t F, D, matrices, samples;

  Tile(const Tensor& x, const Tensor& weight) : F(x.middle), D(x.inner), matrices(weight.rows) {
    samples = std::min(x.rows, matrices > 1 ? 16 : std::clamp<int64_t>(1024 / x.width(), 1, 16));
  }

  Matrix scratch() const { return {samples * F, D}; }

  Tasks tasks(const Tensor& x, int threads) const {
    const int64_t floats = 4 * samples * F * D + F * F + matrices * D * D;
    return {threads, x.rows, F * D * (F + D) / 32, most_tasks(x, floats)};
  }

  // The sample that takes this one's place in the next tile, a share for each band.
  Upcoming after(const Tensor& t, int64_t sample) const {
    return {t, sample + samples, F > kBand ? 1 : 0, ceil_div(F - 1, kBand)};
  }

  Tensor sample_of(const Tensor& t, int64_t sample) const {
    return matrix_in(t, sample * t.stride, F, D, D);
  }

  // The same for a tensor of [F-1, B, D].
  Tensor left_of(const Tensor& t, int64_t sample) const {
    return matrix_in(t, sample * D, F - 1, D, t.stride);
  }

  // The matrices, or their transposes, one under the other.
  Matrix stacked(const Tensor& weight, bool transposing) const {
    Matrix all(matrices * D, D);
    for (int64_t m = 0; m < matrices; ++m)
      (transposing ? transpose : load_block)(matrix_of(weight, m), at(all, m * D));
    return all;
  }

  // The rows of n samples that meet matrix m, and their number.
  Rows meeting(Rows tile, int64_t m) const {
    return matrices > 1 ? Rows{tile[m], F * tile.stride} : tile;
  }
  int64_t rows(int64_t n) const { return matrices > 1 ? n : n * F; }

  template <bool kAdd>
  void project(Rows from, Rows weights, Rows to, int64_t n) const {
    for (int64_t m = 0; m < matrices; ++m)
      multiply<kAdd>(as_is(meeting(from, m)), at(weights, m * D), meeting(to, m), rows(n), D, D);
  }
};

// Calls f(pair, row, column, lanes) for the vectors of a triangle's rows. They run on into the
// next row's pairs, as far as there are any.
template <class F>
GK_INLINE void for_triangle(int64_t side, F&& f) {
  const int64_t pairs = side * (side + 1) / 2;
  for (int64_t i = 0, start = 0; i < side; start += side - ++i) {
    for (int64_t c = i; c < side; c += kLanes) {
      const int64_t pair = start + c;
      pair + kLanes <= pairs ? f(pair, i, c, Full{}) : f(pair, i, c, Tail{int(pairs - pair)});
    }
  }
}

template <class T>
void forward(const BilinearDotForward& p, int threads) {
  const Tile tile(p.x, p.weight);
  const int64_t F = tile.F, D = tile.D, side = F - 1;
  Matrix weights = tile.stacked(p.weight, false);
  ask_for_huge_pages(p.out);

  tile.tasks(p.x, threads).run([&](int, int64_t begin, int64_t end) {
    Matrix x = tile.scratch(), projected = tile.scratch();
    Matrix right(D, side), triangle(side, side + kLanes);
    const Rows t = p.weight.present() || p.projected.present() ? projected : x, dots = triangle;
    for (int64_t first = begin; first < end; first += tile.samples) {
      const int64_t n = std::min(tile.samples, end - first);
      for (int64_t s = 0; s < n; ++s) load_block(tile.sample_of(p.x, first + s), at(x, s * F));
      tile.project<false>(x, weights, t, n);
      for (int64_t s = 0; s < n; ++s) {
        if (p.projected.present()) load_block(tile.left_of(p.projected, first + s), at(t, s * F));
        transpose(tensor_of(at(x, s * F + 1), side, D), right);
        Upcoming next_x = tile.after(p.x, first + s), next_out = tile.after(p.out, first + s);
        for (int64_t i = 0; i < side; i += kBand) {
          next_x.step(), next_out.step();
          const int64_t c = i / kLanes * kLanes;
          multiply(as_is(at(t, s * F + i)), at(right, 0, c), at(dots, i, c),
                   std::min(kBand, side - i), D, side - c);
        }
        T* out = p.out.row<T>(first + s);
        for_triangle(side, [&](int64_t pair, int64_t i, int64_t c, auto lanes)
                               GK_LAMBDA { store(out + pair, load(dots[i] + c), lanes); });
      }
    }
  });
}

// With the gradients in a triangle G, dt is G x. Then dx is G^T t + dt W^T, and dW is x^T dt.
template <class T>
void backward(const BilinearDotBackward& p, int threads) {
  const Tile tile(p.x, p.weight);
  const int64_t F = tile.F, D = tile.D, side = F - 1, stride = round_up(D, kLanes);
  Matrix weights = tile.stacked(p.weight, false), transposes = tile.stacked(p.weight, true);
  ask_for_huge_pages(p.dx);
  const Tasks tasks = tile.tasks(p.x, threads);
  std::vector<RowSums> sums(tasks.count(), RowSums(1, tile.matrices * D * stride));

  tasks.run([&](int task, int64_t begin, int64_t end) {
    Matrix x = tile.scratch(), projected = tile.scratch(), dt = tile.scratch(), dx = tile.scratch();
    Matrix triangle(side, side + kLanes);
    const Rows t = p.weight.present() || p.projected.present() ? projected : x, grads = triangle;
    for (int64_t first = begin; first < end; first += tile.samples) {
      const int64_t n = std::min(tile.samples, end - first);
      for (int64_t s = 0; s < n; ++s) load_block(tile.sample_of(p.x, first + s), at(x, s * F));
      if (p.dx.present()) tile.project<false>(x, weights, t, n);
      for (int64_t s = 0, top = 0; s < n; ++s, top += F) {
        const T* grad = p.grad.row<T>(first + s);
        for_triangle(side, [&](int64_t pair, int64_t i, int64_t c, auto lanes)
                               GK_LAMBDA { store(grads[i] + c, load(grad + pair, lanes)); });
        Upcoming next_x = tile.after(p.x, first + s), next_grad = tile.after(p.grad, first + s);
        Upcoming next_dx = tile.after(p.dx, first + s);
        if (p.dleft.present()) load_block(tile.left_of(p.dleft, first + s), at(dt, top));
        for (int64_t i = 0; i < side && !p.dleft.present(); i += kBand) {
          next_x.step(), next_grad.step();
          multiply(as_is(at(grads, i, i)), at(x, top + i + 1), at(dt, top + i),
                   std::min(kBand, side - i), side - i, D);
        }
        if (p.dprojected.present()) store_block(at(dt, top), tile.left_of(p.dprojected, first + s));
        if (!p.dx.present()) continue;
        if (p.projected.present()) load_block(tile.left_of(p.projected, first + s), at(t, top));
        std::fill(dx[top], dx[top + 1], 0.f);
        for (int64_t c = 0; c < side; c += kBand) {
          next_dx.step();
          const int64_t rows = std::min(kBand, side - c);
          multiply(transposed(at(grads, 0, c)), at(t, top), at(dx, top + c + 1), rows, c + rows, D);
        }
      }
      const Rows dw{sums[task].row_for(0), stride};
      for (int64_t m = 0; m < tile.matrices && p.weight_sums.present(); ++m) {
        multiply<true>(transposed(tile.meeting(x, m)), tile.meeting(dt, m), at(dw, m * D), D,
                       tile.rows(n), D);
      }
      if (!p.dx.present()) continue;
      tile.project<true>(dt, transposes, dx, n);
      for (int64_t i = 0; i < n * F * stride && !p.weight.present(); i += kLanes)
        add_to(dx[0] + i, load(dt[0] + i));
      store_block(dx, matrix_in(p.dx, first * F * D, n * F, D, D));
    }
  });

  merged(sums).drain([&](int64_t, float* sum) {
    if (!p.weight_sums.present()) return;
    store_block({sum, stride}, matrix_in(p.weight_sums, 0, tile.matrices * D, D, D));
  });
}

void launch(const BilinearDotForward& p, int threads) {
  with_element_type(p.x, [&](auto type) { forward<decltype(type)>(p, threads); });
}

void launch(const BilinearDotBackward& p, int threads) {
  with_element_type(p.x, [&](auto type) { backward<decltype(type)>(p, threads); });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(BilinearDotForward, launch)
GK_EXPORT_KERNEL(BilinearDotBackward, launch)
