// bilinear_linear on a CPU, with each distinct pair of ids multiplied once. Floating tensors are
// float32.
#pragma once

#include "params/dense_layer.h"

namespace gatekern {

// Gives a row for each field's ids, and then, if `into` has more rows, one for each pair of
// fields' pairs of ids. A negative id is unlike any other.
struct NumberPairs {
  Tensor ids;
  Numbering into;
  GK_RECORD(NumberPairs, ids, into)
};

// A field's vector is x times `scale`, if that is present. A pair of fields with over `most`
// distinct pairs of ids is multiplied for each sample.
struct DistinctPairs {
  Tensor x, scale, weight, dense;  // weight is [P, D, D]
  Numbering numbering;
  int64_t most;
  GK_RECORD(DistinctPairs, x, scale, weight, dense, numbering, most)
};

struct DistinctPairsForward : DistinctPairs {
  Tensor bias, out;
  GK_RECORD_WITH(DistinctPairs, DistinctPairsForward, bias, out)
};

// Reads only the columns of grad that are not all zeros. It adds to each gradient, and gives an
// id's whole gradient to one of its samples.
struct DistinctPairsBackward : DistinctPairs {
  Tensor grad, dx, dscale, dweight, ddense;
  GK_RECORD_WITH(DistinctPairs, DistinctPairsBackward, grad, dx, dscale, dweight, ddense)
};

}  // namespace gatekern
