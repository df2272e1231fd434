// The routines between which dense_layer.cpp chooses. Those that skip zeros are in
// dense_skipping.cpp, and those that multiply repeated rows once in dense_repeats.cpp.
#pragma once

#include "cpu/vec.h"
#include "params/dense_layer.h"

namespace gatekern::GK_TARGET {

// The bits of `DenseFactors::ran`. ops/dense_layer/routes.py has the same list.
enum Ran : int32_t {
  kSkippingProduct = 1,
  kRepeatsProduct = 2,
  kOneUnitProduct = 4,
  kSkippingSum = 8,
  kRepeatsSum = 16,
  kOneUnitSum = 32,
  kNumberBlocks = 64
};

constexpr int64_t kBlockColumns = 16;  // of x, whose rows are compared together
constexpr int64_t kSliceUnits = 64;    // that share one table of repeated rows' products
// The floats that the sums over the parts of a batch may hold, all together.
constexpr int64_t kAllPartialSums = 2 << 20;

// a b, or a b^T, over a's non-zero values. Columns whose count in `wanted` is 0 are left at zero.
struct SkippingProduct {
  Operand a;
  Tensor b;
  bool transposed;
  Tensor wanted;
  Epilogue then;
};

// out = a^T b, or its transpose, over a's non-zero values and b's non-zero columns.
struct SkippingSum {
  Operand a, b;
  bool transposed;
  Tensor out;
};

// Gives a row for each block of x's columns.
struct NumberBlocks {
  Tensor x;
  Numbering into;
};

// A block with over `most` distinct rows is multiplied for each sample.
struct Repeats {
  Tensor x;
  Numbering numbering;
  int64_t most;
};

// x weight^T.
struct RepeatsProduct {
  Repeats of;
  Tensor weight;
  Epilogue then;
};

// out += grad^T x, over grad's non-zero columns.
struct RepeatsSum {
  Repeats of;
  Operand grad;
  Tensor out;
};

void run(const SkippingProduct&, int threads);
void run(const SkippingSum&, int threads);
void run(const NumberBlocks&, int threads);
void run(const RepeatsProduct&, int threads);
void run(const RepeatsSum&, int threads);

}  // namespace gatekern::GK_TARGET
