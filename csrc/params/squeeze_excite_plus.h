#pragma once

#include "record.h"

namespace gatekern {

struct SqueezeExcitePlus {
  Tensor x, w1, w2, norm_weight, norm_bias;
  int64_t groups;
  float eps;
  GK_RECORD(SqueezeExcitePlus, x, w1, w2, norm_weight, norm_bias, groups, eps)

  GK_INLINE int64_t parts() const { return x.middle * groups; }  // of a sample
  GK_INLINE int64_t part_size() const { return x.inner / groups; }
};

struct SqueezeExcitePlusForward : SqueezeExcitePlus {
  Tensor out, state;
  GK_RECORD_WITH(SqueezeExcitePlus, SqueezeExcitePlusForward, out, state)
};

struct SqueezeExcitePlusBackward : SqueezeExcitePlus {
  Tensor grad, state, dx, dw1, dw2, dnorm_weight, dnorm_bias;
  GK_RECORD_WITH(SqueezeExcitePlus, SqueezeExcitePlusBackward, grad, state, dx, dw1, dw2,
                 dnorm_weight, dnorm_bias)
};

struct SqueezeExcitePlusParts : SqueezeExcitePlus {
  Tensor z;
  GK_RECORD_WITH(SqueezeExcitePlus, SqueezeExcitePlusParts, z)
};

struct SqueezeExcitePlusNorm : SqueezeExcitePlus {
  Tensor gates, out;
  GK_RECORD_WITH(SqueezeExcitePlus, SqueezeExcitePlusNorm, gates, out)
};

struct SqueezeExcitePlusNormBackward : SqueezeExcitePlus {
  Tensor grad, gates;
  int64_t blocks;
  Tensor dgates, weight_sums, bias_sums, dz, dx;
  GK_RECORD_WITH(SqueezeExcitePlus, SqueezeExcitePlusNormBackward, grad, gates, blocks, dgates,
                 weight_sums, bias_sums, dz, dx)
};

}  // namespace gatekern
