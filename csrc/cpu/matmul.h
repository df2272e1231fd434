// Products of matrices that sit in the cache, with blocks of the result held in registers.
#pragma once

#include "cpu/memory.h"

namespace gatekern::GK_TARGET {

// Rows of floats, each padded to whole vectors.
struct Rows {
  float* data;
  int64_t stride;
  GK_INLINE float* operator[](int64_t row) const { return data + row * stride; }
};

// The left factor is read one number at a time, so it may have any strides.
struct Factor {
  const float* data;
  int64_t row_stride, column_stride;
};
GK_INLINE Factor as_is(Rows m) { return {m.data, m.stride, 1}; }
GK_INLINE Factor transposed(Rows m) { return {m.data, 1, m.stride}; }

class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : stride_(round_up(columns, kLanes)), values_(rows * stride_) {}

  static Matrix copy_of(const Tensor& t) {
    Matrix m(t.rows, t.width());
    for (int64_t i = 0; i < t.rows; ++i) load_row(t, i, m[i]);
    return m;
  }

  static Matrix transpose_of(const Tensor& t) {
    Matrix m(t.width(), t.rows);
    for (int64_t i = 0; i < t.rows; ++i) {
      for (int64_t j = 0; j < t.width(); ++j) m[j][i] = element(t, i, j);
    }
    return m;
  }

  GK_INLINE operator Rows() { return {values_, stride_}; }
  GK_INLINE float* operator[](int64_t row) { return values_ + row * stride_; }

 private:
  int64_t stride_;
  Floats values_;
};

template <bool kAdd, int kRows, int kVectors>
GK_INLINE void multiply_block(Factor a, Rows b, Rows c, int64_t depth) {
  V sum[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const V left = splat(a.data[i * a.row_stride + k * a.column_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j)
        sum[i][j] = fused(left, load(b[k] + j * kLanes), sum[i][j]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* to = c[i] + j * kLanes;
      kAdd ? add_to(to, sum[i][j]) : store(to, sum[i][j]);
    }
  }
}

template <bool kAdd, int kRows, int kVectors>
void multiply_panel(Factor a, Rows b, Rows c, int64_t rows, int64_t depth) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_block<kAdd, kRows, kVectors>(a, b, c, depth);
    a.data += kRows * a.row_stride, c.data += kRows * c.stride;
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_panel<kAdd, kRows / 2, kVectors>(a, b, c, rows, depth);
  }
}

// c[rows, columns] = a[rows, depth] b[depth, columns], or += with kAdd.
template <bool kAdd = false>
void multiply(Factor a, Rows b, Rows c, int64_t rows, int64_t depth, int64_t columns) {
  constexpr int kTall = kRegisters / 4;
  for (int64_t vectors = ceil_div(columns, kLanes); vectors > 0;) {
    const int64_t width = vectors == 4 ? 2 : std::min<int64_t>(vectors, 3);
    if (width == 1) multiply_panel<kAdd, 8, 1>(a, b, c, rows, depth);
    if (width == 2) multiply_panel<kAdd, kTall, 2>(a, b, c, rows, depth);
    if (width == 3) multiply_panel<kAdd, kTall, 3>(a, b, c, rows, depth);
    vectors -= width, b.data += width * kLanes, c.data += width * kLanes;
  }
}

}  // namespace gatekern::GK_TARGET
