#pragma once

#include "record.h"

namespace gatekern {

enum class Squeeze { kMean, kSum, kMax };
inline auto choices(Squeeze) { return std::array{"mean", "sum", "max"}; }

struct SqueezeExcite {
  Tensor x, w1, w2, b1, b2;
  Squeeze squeeze;
  Activation activation;
  bool return_gates;
  GK_RECORD(SqueezeExcite, x, w1, w2, b1, b2, squeeze, activation, return_gates)
};

struct SqueezeExciteForward : SqueezeExcite {
  Tensor out, gates, state;
  GK_RECORD_WITH(SqueezeExcite, SqueezeExciteForward, out, gates, state)
};

struct SqueezeExciteBackward : SqueezeExcite {
  Tensor grad, state, dx, dw1, dw2, db1, db2;
  GK_RECORD_WITH(SqueezeExcite, SqueezeExciteBackward, grad, state, dx, dw1, dw2, db1, db2)
};

// The gates alone, for a caller that applies them itself. `out` and `grad` are float32 [B, F].
struct FieldGatesForward : SqueezeExcite {
  Tensor out, state;
  GK_RECORD_WITH(SqueezeExcite, FieldGatesForward, out, state)
};

struct FieldGatesBackward : SqueezeExciteBackward {
  GK_RECORD_WITH(SqueezeExcite, FieldGatesBackward, grad, state, dx, dw1, dw2, db1, db2)
};

struct SqueezeExciteBackwardInBlocks : SqueezeExcite {
  Tensor grad, state, dx, w1_partials, w2_partials, b1_partials, b2_partials;
  int64_t blocks;
  GK_RECORD_WITH(SqueezeExcite, SqueezeExciteBackwardInBlocks, grad, state, dx, w1_partials,
                 w2_partials, b1_partials, b2_partials, blocks)
};

}  // namespace gatekern
