// (x_i W) . x_j with a matrix for each pair. One task computes all of a result, so none holds more
// than a few fields of a tile of samples and a few matrices.
#include "cpu/bilinear_tile.h"
#include "cpu/blocks.h"
#include "cpu/entry.h"
#include "cpu/row_sums.h"
#include "params/bilinear_dot.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kTile = 64;
constexpr int64_t kSums = 1 << 15;  // floats of dW that a task sums in one walk over the batch

struct Tile {
  int64_t first, n;

  Tile(const Bilinear& p, int64_t index)
      : first(index * kTile), n(std::min(kTile, p.x.rows - first)) {}

  static int64_t count(const Bilinear& p) { return ceil_div(p.x.rows, kTile); }
  static Matrix scratch(const Bilinear& p) { return {std::min(kTile, p.x.rows), p.x.inner}; }

  Tensor field_of(const Tensor& t, int64_t f) const {
    return matrix_in(t, first * t.stride + f * t.inner, n, t.inner, t.stride);
  }

  // to[s] = grad[s, pair] * x[s, f].
  template <class T>
  void scaled(const BilinearDotByPairBackward& p, int64_t pair, int64_t f, Rows to) const {
    const Tensor x = field_of(p.x, f), grad = p.grad;
    for (int64_t s = 0, rows = n, top = first; s < rows; ++s) {
      const V g = splat(element(grad, top + s, pair));
      for_lanes(x.inner, [&](int64_t d, auto lanes)
                             GK_LAMBDA { store(to[s] + d, g * load(x.row<T>(s) + d, lanes)); });
    }
  }
};

// The work of one product for one tile, in units of elements moved.
int64_t cost(const Bilinear& p) { return (std::min(kTile, p.x.rows) / 8 + 1) * p.weight.width(); }

// Calls f(pair, i, j) for pairs [begin, end).
template <class F>
void for_pairs(const Bilinear& p, int64_t begin, int64_t end, F&& f) {
  for (int64_t pair = begin, i = 0; pair < end; ++pair) {
    while (pair >= p.first_pair(i + 1)) ++i;
    f(pair, i, i + 1 + pair - p.first_pair(i));
  }
}

template <class T>
void forward(const BilinearDotByPairForward& p, int threads) {
  const int64_t D = p.x.inner, P = p.out.width();
  Tasks(threads, Tile::count(p) * P, cost(p)).run([&](int, int64_t begin, int64_t end) {
    Matrix left = Tile::scratch(p), t = Tile::scratch(p), w(D, D), dots(kLanes, kTile);
    for (int64_t item = begin, loaded = -1; item < end;) {
      const Tile tile(p, item / P);
      const int64_t start = item % P, count = std::min<int64_t>({kLanes, P - start, end - item});
      for_pairs(p, start, start + count, [&](int64_t pair, int64_t i, int64_t j) {
        if (const int64_t key = item / P * P + i; std::exchange(loaded, key) != key)
          load_block(tile.field_of(p.x, i), left);
        load_block(matrix_of(p.weight, pair), w);
        multiply(as_is(left), w, t, tile.n, D, D);
        const Tensor right = tile.field_of(p.x, j);
        reduce_rows(tile.n, ManyVectors{D}, dots[pair - start], Sum{},
                    [&](int64_t s, int64_t e, auto lanes)
                        GK_LAMBDA { return load(t[s] + e) * load(right.row<T>(s) + e, lanes); });
      });
      store_transposed(dots, matrix_in(p.out, tile.first * P + start, tile.n, count, P));
      item += count;
    }
  });
}

// Field f gets grad * x_i W from each pair (i, f), and grad * x_j W^T from each pair (f, j).
template <class T>
void input_gradient(const BilinearDotByPairBackward& p, int threads) {
  const int64_t F = p.x.middle, D = p.x.inner;
  Tasks(threads, Tile::count(p) * F, F * cost(p)).run([&](int, int64_t begin, int64_t end) {
    Matrix u = Tile::scratch(p), dx = Tile::scratch(p), w(D, D);
    for (int64_t item = begin; item < end; ++item) {
      const Tile tile(p, item / F);
      const int64_t f = item % F;
      std::fill(dx[0], dx[tile.n], 0.f);
      for (int64_t other = 0; other < F; ++other) {
        if (other == f) continue;
        const int64_t pair = p.pair(std::min(f, other), std::max(f, other));
        (other < f ? load_block : transpose)(matrix_of(p.weight, pair), w);
        tile.scaled<T>(p, pair, other, u);
        multiply<true>(as_is(u), w, dx, tile.n, D, D);
      }
      store_block(dx, tile.field_of(p.dx, f));
    }
  });
}

template <class T>
void weight_gradient(const BilinearDotByPairBackward& p, int threads) {
  const int64_t D = p.x.inner, stride = round_up(D, kLanes), tiles = Tile::count(p);
  const int64_t group = std::max<int64_t>(1, kSums / (D * stride));
  Tasks(threads, p.weight.rows, tiles * cost(p)).run([&](int, int64_t begin, int64_t end) {
    Matrix left = Tile::scratch(p), u = Tile::scratch(p);
    for (int64_t start = begin; start < end; start += group) {
      const int64_t count = std::min(group, end - start);
      RowSums sums(1, count * D * stride);
      for (int64_t index = 0; index < tiles; ++index) {
        const Tile tile(p, index);
        const Rows dw{sums.row_for(0), stride};
        for_pairs(p, start, start + count, [&](int64_t pair, int64_t i, int64_t j) {
          if (pair == start || j == i + 1) load_block(tile.field_of(p.x, i), left);
          tile.scaled<T>(p, pair, j, u);
          multiply<true>(transposed(left), u, at(dw, (pair - start) * D), D, tile.n, D);
        });
      }
      sums.drain([&](int64_t, float* sum) {
        store_block({sum, stride}, matrix_in(p.weight_sums, start * D * D, count * D, D, D));
      });
    }
  });
}

void launch(const BilinearDotByPairForward& p, int threads) {
  with_element_type(p.x, [&](auto type) { forward<decltype(type)>(p, threads); });
}

void launch(const BilinearDotByPairBackward& p, int threads) {
  with_element_type(p.x, [&](auto type) {
    if (p.dx.present()) input_gradient<decltype(type)>(p, threads);
    if (p.weight_sums.present()) weight_gradient<decltype(type)>(p, threads);
  });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(BilinearDotByPairForward, launch)
GK_EXPORT_KERNEL(BilinearDotByPairBackward, launch)
