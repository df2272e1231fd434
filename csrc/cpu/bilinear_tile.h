// The tile of samples that the bilinear kernels work on.
#pragma once

#include "cpu/matmul.h"

namespace gatekern::GK_TARGET {

constexpr int64_t kTile = 32;

// A tile of samples in float32, with room to read or add a vector past each one's end. The odd
// number of vectors keeps the rows out of each other's cache sets.
inline Matrix sample_tile(const Bilinear& p) {
  return Matrix(std::min(kTile, p.x.rows), ((ceil_div(p.x.width(), kLanes) + 1) | 1) * kLanes);
}

inline Rows from_column(Rows m, int64_t column) { return {m.data + column, m.stride}; }

// Calls f(lanes) for the vector at `column` of `columns`.
template <class F>
GK_INLINE void with_lanes(int64_t column, int64_t columns, F&& f) {
  __builtin_expect(column + kLanes <= columns, 1) ? f(Full{}) : f(Tail{int(columns - column)});
}

}  // namespace gatekern::GK_TARGET
