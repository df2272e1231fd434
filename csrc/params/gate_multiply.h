#pragma once

#include "record.h"

namespace gatekern {

// How one row of z covers one [middle, inner] sample of h.
enum class Spread {
  kNone,        // a gate per element
  kOverMiddle,  // [1, inner]
  kOverInner,   // [middle, 1], or a single gate
};

struct GateMultiply {
  Tensor h, z, group;
  float scale;
  Activation activation;
  GK_RECORD(GateMultiply, h, z, group, scale, activation)

  GK_INLINE Spread spread() const {
    if (z.width() == h.width()) return Spread::kNone;
    return z.inner > 1 ? Spread::kOverMiddle : Spread::kOverInner;
  }
  GK_INLINE bool shares_rows() const { return group.present() || z.rows != h.rows; }
  GK_INLINE int64_t z_row(int64_t sample) const {
    return group.present() ? group.index(sample) : z.rows == 1 ? 0 : sample;
  }
};

struct GateMultiplyForward : GateMultiply {
  Tensor out;
  GK_RECORD_WITH(GateMultiply, GateMultiplyForward, out)
};

struct GateMultiplyBackward : GateMultiply {
  Tensor grad, dh, dz;
  GK_RECORD_WITH(GateMultiply, GateMultiplyBackward, grad, dh, dz)
};

struct GateMultiplyBackwardBySample : GateMultiply {
  Tensor grad, dh, z_terms;
  GK_RECORD_WITH(GateMultiply, GateMultiplyBackwardBySample, grad, dh, z_terms)
};

struct GateMultiplyBackwardByGroup : GateMultiply {
  Tensor grad, dh, partials;
  GK_RECORD_WITH(GateMultiply, GateMultiplyBackwardByGroup, grad, dh, partials)
};

}  // namespace gatekern
