// What a matrix holds, and so what a product with it may leave out.
#pragma once

#include <vector>

#include "cpu/vec.h"
#include "params/dense_layer.h"

namespace gatekern::GK_TARGET {

struct Counted {
  Tensor values, fired;
  std::vector<int64_t> counts;     // of each column's non-zero values
  int64_t nonzeros = 0, live = 0;  // the second counts the columns that are not all zeros
  bool finite = true;
  bool tiny = false;          // some values are so small that their products may be subnormal
  bool beside_finite = true;  // see `count`

  Operand operand() const {
    const int64_t n = int64_t(counts.size());
    return {values, fired, {const_cast<int64_t*>(counts.data()), DType::kInt64, n, 1, 1, 1}};
  }
};

// Counts in one pass, into the result and not `p.of.counts`. The same threads check that `beside`,
// the product's other factor, is finite: zeros may be left out only then, as 0 * inf must give NaN.
Counted count(const CountNonzeros& p, const Tensor& beside, int threads);

}  // namespace gatekern::GK_TARGET
