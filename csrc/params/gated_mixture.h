#pragma once

#include "record.h"

namespace gatekern {

struct GatedMixture {
  Tensor experts, z, task_logits;
  float scale;
  GK_RECORD(GatedMixture, experts, z, task_logits, scale)

  GK_INLINE int64_t tasks() const { return task_logits.present() ? task_logits.middle : 1; }
};

struct GatedMixtureForward : GatedMixture {
  Tensor out;
  GK_RECORD_WITH(GatedMixture, GatedMixtureForward, out)
};

struct GatedMixtureBackward : GatedMixture {
  Tensor grad, dexperts, dz, dtask_logits;
  GK_RECORD_WITH(GatedMixture, GatedMixtureBackward, grad, dexperts, dz, dtask_logits)
};

}  // namespace gatekern
