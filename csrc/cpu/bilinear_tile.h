// The tile of samples that the bilinear kernels work on.
#pragma once

#include "cpu/matmul.h"
#include "params/bilinear_interaction.h"

namespace gatekern::GK_TARGET {

// Every tile reads all the matrices, so wide ones need more samples to repay that.
inline int64_t tile_rows(const Bilinear& p) {
  return std::min(p.x.rows, std::clamp<int64_t>(p.x.inner / 32 * 32, 32, 128));
}

// An odd number of vectors keeps a matrix's rows out of each other's cache sets.
inline int64_t padded(int64_t columns) { return (ceil_div(columns, kLanes) | 1) * kLanes; }

// A tile of samples in float32, with room to read or add a vector past each one's end.
inline Matrix sample_tile(const Bilinear& p) {
  return {tile_rows(p), padded(p.x.width() + kLanes)};
}

inline Rows from_column(Rows m, int64_t column) { return {m.data + column, m.stride}; }

// Calls f(lanes) for the vector at `column` of `columns`.
template <class F>
GK_INLINE void with_lanes(int64_t column, int64_t columns, F&& f) {
  __builtin_expect(column + kLanes <= columns, 1) ? f(Full{}) : f(Tail{int(columns - column)});
}

}  // namespace gatekern::GK_TARGET
