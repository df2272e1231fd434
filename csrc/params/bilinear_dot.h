#pragma once

#include "params/bilinear_interaction.h"

namespace gatekern {

struct BilinearDotForward {
  Tensor x, out, weight, projected;
  GK_RECORD(BilinearDotForward, x, out, weight, projected)
};

struct BilinearDotBackward {
  Tensor x, grad, weight, weight_sums, projected, dprojected, dleft, dx;
  GK_RECORD(BilinearDotBackward, x, grad, weight, weight_sums, projected, dprojected, dleft, dx)
};

struct BilinearDotByPairForward : Bilinear {
  Tensor out;
  GK_RECORD_WITH(Bilinear, BilinearDotByPairForward, out)
};

struct BilinearDotByPairBackward : Bilinear {
  Tensor grad, dx, weight_sums;
  GK_RECORD_WITH(Bilinear, BilinearDotByPairBackward, grad, dx, weight_sums)
};

}  // namespace gatekern
