// BatchNorm in training mode, over the rows of x [N, C], on a CPU.
#pragma once

#include "record.h"

namespace gatekern {

struct BatchNorm {
  Tensor x, weight, bias;
  float eps;
  GK_RECORD(BatchNorm, x, weight, bias, eps)
};

// `moments` and `state` both get each column's mean and biased variance, as float32 [2, C].
struct BatchNormForward : BatchNorm {
  Tensor out, moments, state;
  GK_RECORD_WITH(BatchNorm, BatchNormForward, out, moments, state)
};

struct BatchNormBackward : BatchNorm {
  Tensor grad, state, dx, dweight, dbias;
  GK_RECORD_WITH(BatchNorm, BatchNormBackward, grad, state, dx, dweight, dbias)
};

}  // namespace gatekern
