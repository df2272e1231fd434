// The CPU's kernels for dense_layer. Factors and results are float32 or bfloat16 matrices, and the
// arithmetic is in float32. Biases, sums and the weight's gradient are float32.
#pragma once

#include "record.h"

namespace gatekern {

// A factor of a product. `fired` has a bit for each value, 32 to an int32, and where that is clear
// the value counts as zero. `counts` has each column's non-zero values, as an int64.
struct Operand {
  Tensor values, fired, counts;
  GK_RECORD(Operand, values, fired, counts)
};

// Fills `counts`. If present, `sums` gets each column's sum, and `masked` the values as counted.
struct CountNonzeros {
  Operand of;
  Tensor sums, masked;
  GK_RECORD(CountNonzeros, of, sums, masked)
};

// Sets `found`, an int32, to whether every value of those tensors that are present is finite.
struct AllFinite {
  Tensor first, second, third, fourth, found;
  GK_RECORD(AllFinite, first, second, third, fourth, found)
};

// out = product + bias, through a ReLU if `fired` is present, which gets the ReLU's slopes.
struct Epilogue {
  Tensor bias, out, fired;
  GK_RECORD(Epilogue, bias, out, fired)
};

// Applies an epilogue to a product that is already in `out`.
struct FinishProduct {
  Epilogue then;
  GK_RECORD(FinishProduct, then)
};

// Each row of `codes [n, B]` numbers the distinct values of one key, such as a field's id, from 0.
// `counts [n]` says how many there are. Both are int32. The repeats' routines need codes in order
// of first appearance.
struct Numbering {
  Tensor codes, counts;
  GK_RECORD(Numbering, codes, counts)
};

// Each route's estimated cost is multiplied by its factor, so infinity rules a route out.
struct RouteFactors {
  float blas, zeros, repeats;
  GK_RECORD(RouteFactors, blas, zeros, repeats)
};

// The layer x weight^T. With `rectified`, x comes from a ReLU: no rows repeat, and dx is not read
// where x is zero. The batch is numbered in the fewest equal parts of up to `part_rows`. If the
// caller has numbered each block of 16 columns of x, `numbering` has `counts [parts, blocks]`.
//
// A pass leaves to the caller's BLAS what that would do faster. `ran`, an int32, gets a bit for
// each routine that did run, as `Ran` in cpu/dense_routes.h lists them.
struct DenseFactors {
  Tensor x, weight;
  bool rectified;
  Numbering numbering;
  int64_t part_rows;
  RouteFactors factors;
  Tensor ran;
  GK_RECORD(DenseFactors, x, weight, rectified, numbering, part_rows, factors, ran)
};

struct DenseProduct : DenseFactors {
  Epilogue then;
  GK_RECORD_WITH(DenseFactors, DenseProduct, then)
};

// `fired` has the slopes of the layer's own ReLU. dbias is always written.
struct DenseGradients : DenseFactors {
  Tensor grad, fired, dx, dweight, dbias;
  GK_RECORD_WITH(DenseFactors, DenseGradients, grad, fired, dx, dweight, dbias)
};

}  // namespace gatekern
