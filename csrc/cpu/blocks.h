// Moves blocks between tensors of any floating dtype and float32 scratch.
#pragma once

#include "cpu/matmul.h"

namespace gatekern::GK_TARGET {

// Tasks that each hold `floats_each` may between them hold as much as x, or else 8 MiB.
inline int64_t most_tasks(const Tensor& x, int64_t floats_each) {
  return std::max<int64_t>(x.numel(), 2 << 20) / floats_each;
}

// The rows of m from `row` on, and their columns from `column` on.
GK_INLINE Rows at(Rows m, int64_t row, int64_t column = 0) { return {m[row] + column, m.stride}; }

// A matrix inside t, which starts `offset` elements on.
GK_INLINE Tensor matrix_in(const Tensor& t, int64_t offset, int64_t rows, int64_t columns,
                           int64_t stride) {
  return {static_cast<char*>(t.data) + offset * t.item_size(), t.dtype, rows, 1, columns, stride};
}

GK_INLINE Tensor tensor_of(Rows m, int64_t rows, int64_t columns) {
  return {m.data, DType::kFloat32, rows, 1, columns, m.stride};
}

// Prefetches some rows of a tensor, a share at a time, while other work goes on.
class Upcoming {
 public:
  Upcoming(const Tensor& t, int64_t first, int64_t rows, int64_t steps) {
    if (!t.present() || rows == 0 || first >= t.rows || (rows > 1 && t.stride > 2 * t.width()))
      return;
    next_ = static_cast<char*>(t.data) + first * t.stride * t.item_size();
    left_ = ((std::min(rows, t.rows - first) - 1) * t.stride + t.width()) * t.item_size();
    lines_ = ceil_div(left_, kLine * steps);
  }

  GK_INLINE void step() {
    const int64_t bytes = std::min(left_, lines_ * kLine);
    for (int64_t i = 0; i < bytes; i += kLine) prefetch(next_ + i);
    next_ += bytes, left_ -= bytes;
  }

 private:
  static constexpr int64_t kLine = 64;

  const char* next_ = nullptr;
  int64_t left_ = 0, lines_ = 0;
};

// Each row's last vector is filled up with zeros.
inline void load_block(const Tensor& from, Rows to) {
  with_element_type(from, [t = from, to](auto type) {
    for (int64_t i = 0; i < t.rows; ++i) {
      for_lanes(t.width(), [&](int64_t j, auto lanes) GK_LAMBDA {
        store(to[i] + j, load(t.row<decltype(type)>(i) + j, lanes));
      });
    }
  });
}

inline void store_block(Rows from, const Tensor& to) {
  with_element_type(to, [t = to, from](auto type) {
    for (int64_t i = 0; i < t.rows; ++i) {
      for_lanes(t.width(), [&](int64_t j, auto lanes) GK_LAMBDA {
        store(t.row<decltype(type)>(i) + j, load(from[i] + j), lanes);
      });
    }
  });
}

// to = from^T.
inline void store_transposed(Rows from, const Tensor& to) {
  with_element_type(to, [t = to, from](auto type) {
    for (int64_t row = 0; row < t.rows; row += kLanes) {
      for_lanes(t.width(), [&](int64_t column, auto lanes) GK_LAMBDA {
        V columns[kLanes], rows[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          columns[i] = i < lanes.count ? load(from[column + i] + row) : V{};
        transpose_vectors<kLanes>(columns, rows);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (row + i < t.rows) store(t.row<decltype(type)>(row + i) + column, rows[i], lanes);
        }
      });
    }
  });
}

}  // namespace gatekern::GK_TARGET
