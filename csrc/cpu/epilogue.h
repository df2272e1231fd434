// What follows a dense layer's product: the bias and the ReLU.
#pragma once

#include "cpu/rows.h"
#include "params/dense_layer.h"

namespace gatekern::GK_TARGET {

// Writes n columns of a row from `first` on, which is a multiple of 32. product(i, lanes) gives the
// vector at first + i.
template <class Product>
GK_INLINE void finish_row(const Epilogue& p, int64_t row, int64_t first, int64_t n,
                          Product&& product) {
  const float* bias = p.bias.present() ? p.bias.row<float>(0) + first : nullptr;
  const bool float32 = p.out.dtype == DType::kFloat32;
  void* out = static_cast<char*>(p.out.data) + (row * p.out.stride + first) * p.out.item_size();
  uint32_t *fired = p.fired.present() ? p.fired.row<uint32_t>(row) + first / 32 : nullptr, word = 0;
  for_lanes(n, [&](int64_t i, auto lanes) GK_LAMBDA {
    V v = product(i, lanes);
    if (bias) v += load(bias + i, lanes);
    if (fired) {
      word = (i & 31 ? word : 0) | lane_bits(~(v <= 0.f)) << (i & 31);
      fired[i >> 5] = word;
      v = relu(v);
    }
    __builtin_expect(float32, 1) ? store(static_cast<float*>(out) + i, v, lanes)
                                 : store(static_cast<BFloat16*>(out) + i, v, lanes);
  });
}

}  // namespace gatekern::GK_TARGET
