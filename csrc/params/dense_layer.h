// The CPU's kernels for dense_layer. Every floating tensor here is a float32 matrix.
#pragma once

#include "record.h"

namespace gatekern {

// A factor of a product. `fired` has a bit for each value, 32 to an int32, and where that is clear
// the value counts as zero. `counts` has each column's non-zero values, as an int64.
struct Operand {
  Tensor values, fired, counts;
  GK_RECORD(Operand, values, fired, counts)
};

// Fills `counts` and `summary`. If present, `sums` gets each column's, and `masked` the values.
// The summary is the non-zero values, the columns that have any, whether all values are finite, and
// whether any is so small that its products may be subnormal.
struct Census {
  Operand of;
  Tensor summary, sums, masked;
  GK_RECORD(Census, of, summary, sums, masked)
};

// out = product + bias, through a ReLU if `fired` is present, which gets the ReLU's slopes.
struct Epilogue {
  Tensor bias, out, fired;
  GK_RECORD(Epilogue, bias, out, fired)
};

struct FinishProduct {
  Tensor product;
  Epilogue then;
  GK_RECORD(FinishProduct, product, then)
};

// a b, or a b^T, over a's non-zero values. Columns whose count in `wanted` is 0 are left at zero.
struct SkippingProduct {
  Operand a;
  Tensor b;
  bool transposed;
  Tensor wanted;
  Epilogue then;
  GK_RECORD(SkippingProduct, a, b, transposed, wanted, then)
};

// out = a^T b, or its transpose, over a's non-zero values and b's non-zero columns.
struct SkippingSum {
  Operand a, b;
  bool transposed;
  Tensor out;
  GK_RECORD(SkippingSum, a, b, transposed, out)
};

// Each row of `codes [n, B]` numbers the samples' distinct somethings from 0, and `counts [n]` says
// how many there are. Both are int32.
struct Numbering {
  Tensor codes, counts;
  GK_RECORD(Numbering, codes, counts)
};

// Gives a row for each block of 16 columns of x.
struct NumberBlocks {
  Tensor x;
  Numbering into;
  GK_RECORD(NumberBlocks, x, into)
};

// A block with over `most` distinct rows is multiplied for each sample.
struct Repeats {
  Tensor x;
  Numbering numbering;
  int64_t most;
  GK_RECORD(Repeats, x, numbering, most)
};

// x weight^T.
struct RepeatsProduct {
  Repeats of;
  Tensor weight;
  Epilogue then;
  GK_RECORD(RepeatsProduct, of, weight, then)
};

// out += grad^T x, over grad's non-zero columns.
struct RepeatsSum {
  Repeats of;
  Operand grad;
  Tensor out;
  GK_RECORD(RepeatsSum, of, grad, out)
};

}  // namespace gatekern
