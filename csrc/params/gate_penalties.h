#pragma once

#include "record.h"

namespace gatekern {

struct GatePenalties {
  Tensor gates, temperature;
  float fixed_temperature, scale;
  GK_RECORD(GatePenalties, gates, temperature, fixed_temperature, scale)
};

struct GatePenaltiesForward : GatePenalties {
  Tensor l1, orthogonality;
  GK_RECORD_WITH(GatePenalties, GatePenaltiesForward, l1, orthogonality)
};

struct GatePenaltiesForwardInBlocks : GatePenalties {
  int64_t rows;
  Tensor partials;
  GK_RECORD_WITH(GatePenalties, GatePenaltiesForwardInBlocks, rows, partials)
};

struct GatePenaltiesBackward : GatePenalties {
  Tensor grad_l1, grad_orthogonality, dgates;
  GK_RECORD_WITH(GatePenalties, GatePenaltiesBackward, grad_l1, grad_orthogonality, dgates)
};

}  // namespace gatekern
