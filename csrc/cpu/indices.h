// The range check on ids, scenarios and groups, which runs before any of them is used.
#pragma once

#include <stdexcept>
#include <string>

#include "cpu/parallel.h"

namespace gatekern::GK_TARGET {

template <class Index>
void check_range(const char* name, const Index* values, int64_t n, int64_t limit) {
  // A sign bit marks a value under 0 or over limit - 1. Without a branch, the loop vectorises.
  uint64_t signs = 0;
  for (int64_t i = 0; i < n; ++i) signs |= uint64_t(values[i]) | (uint64_t(limit - 1) - values[i]);
  if (!(signs >> 63)) return;
  const Index* bad = std::find_if(values, values + n, [&](Index v) { return v < 0 || v >= limit; });
  throw std::out_of_range(std::string(name) + " holds " + std::to_string(*bad) +
                          ", outside the range [0, " + std::to_string(limit) + ")");
}

inline void check_range(const char* name, const Tensor& t, int64_t limit, int threads) {
  if (!t.present()) return;
  Tasks(threads, t.rows, ceil_div(t.width(), 4)).run([&](int, int64_t begin, int64_t end) {
    const int64_t rows_at_once = t.contiguous() ? end - begin : 1, n = rows_at_once * t.width();
    for (int64_t row = begin; row < end; row += rows_at_once) {
      if (t.dtype == DType::kInt64) {
        check_range(name, t.row<int64_t>(row), n, limit);
      } else {
        check_range(name, t.row<int32_t>(row), n, limit);
      }
    }
  });
}

}  // namespace gatekern::GK_TARGET
