// The tile of samples that the bilinear kernels work on.
#pragma once

#include "cpu/matmul.h"
#include "params/bilinear_interaction.h"

namespace gatekern::GK_TARGET {

constexpr int64_t kScratch = 4 << 20;  // floats of one kind that all tasks together may hold

// Every tile reads all the matrices, so wide ones need more samples to repay that.
inline int64_t tile_rows(const Bilinear& p, int tasks) {
  const int64_t wanted = p.x.inner < 32 ? 32 : p.x.inner < 64 ? 64 : 128;
  return std::min(p.x.rows,
                  std::clamp<int64_t>(kScratch / (tasks * p.x.width()) / 8 * 8, 8, wanted));
}

inline int64_t count_matrices(const Bilinear& p) {
  return p.left ? p.matrix(p.left - 1, p.x.middle - 1) + 1 : 0;
}

// One of the [D, D] matrices in weight or its gradient.
inline Tensor matrix_of(const Tensor& all, int64_t index) {
  return {static_cast<char*>(all.data) + index * all.stride * all.item_size(),
          all.dtype,
          all.middle,
          1,
          all.inner,
          all.inner};
}

// An odd number of vectors keeps a matrix's rows out of each other's cache sets.
inline int64_t padded(int64_t columns) { return (ceil_div(columns, kLanes) | 1) * kLanes; }

// A tile of samples in float32, with room to read or add a vector past each one's end.
inline Matrix sample_tile(const Bilinear& p, int64_t rows) {
  return {rows, padded(p.x.width() + kLanes)};
}

// Where x_i W lies for the samples from `first` on. The state has a row for each pair, or for each
// left field if pairs share matrices.
inline Rows place_for_projection(const Tensor& state, int64_t row, int64_t first, Rows scratch) {
  return state.present() ? Rows{state.row<float>(row) + first * state.inner, state.inner} : scratch;
}

inline Rows from_column(Rows m, int64_t column) { return {m.data + column, m.stride}; }

// Calls f(lanes) for the vector at `column` of `columns`.
template <class F>
GK_INLINE void with_lanes(int64_t column, int64_t columns, F&& f) {
  __builtin_expect(column + kLanes <= columns, 1) ? f(Full{}) : f(Tail{int(columns - column)});
}

}  // namespace gatekern::GK_TARGET
