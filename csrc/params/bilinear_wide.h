#pragma once

#include "record.h"

namespace gatekern {

struct BilinearFactors {
  Tensor x;
  bool by_pair;
  Tensor grad, lefts, terms;
  GK_RECORD(BilinearFactors, x, by_pair, grad, lefts, terms)
};

struct BilinearPairs {
  Tensor x;
  bool by_pair;
  Tensor projected, out;
  GK_RECORD(BilinearPairs, x, by_pair, projected, out)
};

struct BilinearFields {
  Tensor x;
  bool by_pair;
  Tensor grad, projected, dlefts, dx;
  GK_RECORD(BilinearFields, x, by_pair, grad, projected, dlefts, dx)
};

}  // namespace gatekern
