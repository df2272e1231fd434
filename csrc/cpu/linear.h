// Products of a tile of samples with a layer's weight.
#pragma once

#include "cpu/matmul.h"

namespace gatekern::GK_TARGET {

// The part of a matrix from [row, column] on.
inline Tensor block_of(const Tensor& t, int64_t row, int64_t column, int64_t rows,
                       int64_t columns) {
  return {static_cast<char*>(t.data) + (row * t.stride + column) * t.item_size(),
          t.dtype,
          rows,
          1,
          columns,
          t.stride};
}

// out = in W, or in W^T. Many tiles repay laying W out once. A lone tile reads it where it lies,
// and its threads share out the result's columns.
class Product {
 public:
  Product(const Tensor& w, bool transposed, bool lone_tile, int threads)
      : w_(w),
        transposed_(transposed),
        threads_(lone_tile ? threads : 0),
        depth_(transposed ? w.width() : w.rows),
        columns_(transposed ? w.rows : w.width()),
        laid_out_(lone_tile    ? Matrix(0, 0)
                  : transposed ? Matrix::transpose_of(w)
                               : Matrix::copy_of(w)) {}

  GK_INLINE void operator()(Rows in, Rows out, int64_t n) {
    threads_ ? in_blocks(in, out, n) : multiply(as_is(in), laid_out_, out, n, depth_, columns_);
  }

 private:
  static constexpr int64_t kBlock = 48;  // columns

  __attribute__((noinline)) void in_blocks(Rows in, Rows out, int64_t n) const {
    const Tasks tasks(threads_, ceil_div(columns_, kBlock), kBlock * depth_ * (n + 4) / 16);
    tasks.run([&](int, int64_t begin, int64_t end) {
      const int64_t last = std::min(end * kBlock, columns_);
      if (n == 1) return for_one(in[0], out[0], begin * kBlock, last);
      Matrix block(depth_, kBlock);
      for (int64_t first = begin * kBlock; first < last; first += kBlock) {
        const int64_t count = std::min(kBlock, last - first);
        if (transposed_) transpose(block_of(w_, first, 0, count, depth_), block);
        for (int64_t k = 0; k < depth_ && !transposed_; ++k)
          load_row(block_of(w_, k, first, 1, count), 0, block[k]);
        multiply(as_is(in), block, {out.data + first, out.stride}, n, depth_, count);
      }
    });
  }

  void for_one(const float* in, float* out, int64_t first, int64_t last) const {
    const Tensor w = w_;
    if (transposed_) {
      return reduce_rows(last - first, ManyVectors{depth_}, out + first, Sum{},
                         [&](int64_t r, int64_t k, auto lanes) GK_LAMBDA {
                           return load(w, (first + r) * w.stride + k, lanes) * load(in + k);
                         });
    }
    std::fill(out + first, out + round_up(last, kLanes), 0.f);
    for (int64_t k = 0; k < depth_; ++k) {
      const V factor = splat(in[k]);
      for_lanes(last - first, [&](int64_t c, auto lanes) GK_LAMBDA {
        add_to(out + first + c, factor * load(w, k * w.stride + first + c, lanes));
      });
    }
  }

  Tensor w_;
  bool transposed_;
  int threads_;  // 0 once W is laid out
  int64_t depth_, columns_;
  Matrix laid_out_;
};

// dw = grad^T in, for a lone tile of n samples.
inline void write_weight_gradient(const Tensor& dw, Rows grad, Rows in, int64_t n, int threads) {
  constexpr int64_t kRows = 8;
  const Tasks tasks(threads, ceil_div(dw.rows, kRows), kRows * dw.width() * (n + 8) / 16);
  tasks.run([&](int, int64_t begin, int64_t end) {
    Matrix block(kRows, dw.width());
    for (int64_t first = begin * kRows; first < std::min(end * kRows, dw.rows); first += kRows) {
      const int64_t count = std::min(kRows, dw.rows - first);
      multiply(transposed({grad.data + first, grad.stride}), in, block, count, n, dw.width());
      for (int64_t r = 0; r < count; ++r) store_row(dw, first + r, block[r]);
    }
  });
}

}  // namespace gatekern::GK_TARGET
