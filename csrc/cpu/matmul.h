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

// out[c] gets column c of the first N rows, spread as reduce_each spreads its partial sums.
template <int N>
GK_INLINE void transpose_vectors(const V* rows, V* out) {
  if constexpr (N == 1) {
    out[0] = rows[0];
  } else {
    V a[N / 2], b[N / 2];
    transpose_vectors<N / 2>(rows, a), transpose_vectors<N / 2>(rows + N / 2, b);
#pragma GCC unroll 8
    for (int c = 0; c < N / 2; ++c) {
      out[c] = shuffle<Alternate<0, (N > 4)>>(a[c], b[c]);
      out[N / 2 + c] = shuffle<Alternate<1, (N > 4)>>(a[c], b[c]);
    }
  }
}

// to = from^T, for any floating tensor seen as a matrix.
inline void transpose(const Tensor& from, Rows to) {
  const Tensor t = from;
  for (int64_t row = 0; row < t.rows; row += kLanes) {
    for_lanes(t.width(), [&](int64_t column, auto lanes) GK_LAMBDA {
      V rows[kLanes], columns[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        rows[i] = row + i < t.rows ? load(t, (row + i) * t.stride + column, lanes) : V{};
      transpose_vectors<kLanes>(rows, columns);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < lanes.count) store(to[column + i] + row, columns[i]);
      }
    });
  }
}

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
    transpose(t, m);
    return m;
  }

  GK_INLINE operator Rows() { return {values_, stride_}; }
  GK_INLINE float* operator[](int64_t row) { return values_ + row * stride_; }

 private:
  int64_t stride_;
  Floats values_;
};

template <int kRows, int kVectors, class Sink>
GK_INLINE void multiply_block(Factor a, Rows b, int64_t row, int64_t column, int64_t depth,
                              Sink& sink) {
  V sum[kRows][kVectors] = {};
  a.data += row * a.row_stride, b.data += column;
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
    for (int j = 0; j < kVectors; ++j) sink(row + i, column + j * kLanes, sum[i][j]);
  }
}

template <int kRows, int kVectors, class Sink>
__attribute__((noinline)) void multiply_panel(Factor a, Rows b, int64_t rows, int64_t column,
                                              int64_t depth, const Sink& shared_sink) {
  const Sink sink = shared_sink;  // a copy that no store can alias stays in registers
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows)
    multiply_block<kRows, kVectors>(a, b, row, column, depth, sink);
  if constexpr (kRows == 8) {
    if (row + 4 <= rows)
      multiply_block<4, kVectors>(a, b, std::exchange(row, row + 4), column, depth, sink);
  }
  for (; row < rows; ++row) multiply_block<1, kVectors>(a, b, row, column, depth, sink);
}

// Calls sink(row, column, vector) for each vector of a[rows, depth] b[depth, columns].
template <int kWidest = 3, class Sink>
void multiply_into(Factor a, Rows b, int64_t rows, int64_t depth, int64_t columns, Sink sink) {
  constexpr int kTall = kRegisters / 4;
  for (int64_t column = 0; column < columns;) {
    const int64_t vectors = ceil_div(columns - column, kLanes);
    const int64_t width = vectors == 4 ? 2 : std::min<int64_t>(vectors, kWidest);
    if (width == 1) multiply_panel<8, 1>(a, b, rows, column, depth, sink);
    if (width == 2) multiply_panel<kTall, 2>(a, b, rows, column, depth, sink);
    if (width == 3) multiply_panel<kTall, kWidest>(a, b, rows, column, depth, sink);
    column += width * kLanes;
  }
}

// c = a b, or c += a b with kAdd.
template <bool kAdd = false>
void multiply(Factor a, Rows b, Rows c, int64_t rows, int64_t depth, int64_t columns) {
  if (depth > 4 * kTermsPerPiece) {  // by halves, or the sum would drift
    const int64_t half = depth / 2;
    Matrix second(rows, columns);
    multiply<kAdd>(a, b, c, rows, half, columns);
    a.data += half * a.column_stride;
    multiply(a, {b[half], b.stride}, second, rows, depth - half, columns);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; j += kLanes) add_to(c[i] + j, load(second[i] + j));
    }
    return;
  }
  multiply_into(a, b, rows, depth, columns, [c](int64_t row, int64_t column, V v) GK_LAMBDA {
    kAdd ? add_to(c[row] + column, v) : store(c[row] + column, v);
  });
}

}  // namespace gatekern::GK_TARGET
