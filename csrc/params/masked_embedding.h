#pragma once

#include "record.h"

namespace gatekern {

struct MaskedEmbedding {
  Tensor weight, ids, scenario, gates, threshold, temperature;
  float fixed_temperature, scale;
  bool hard;
  int64_t padding;
  bool sparse, return_shared, looked_up;
  GK_RECORD(MaskedEmbedding, weight, ids, scenario, gates, threshold, temperature,
            fixed_temperature, scale, hard, padding, sparse, return_shared, looked_up)

  GK_INLINE int64_t width() const { return weight.width() / (looked_up ? ids.width() : 1); }
};

// Where the row of a position of ids lies.
template <class T>
struct RowFinder {
  const T* data;
  int64_t stride, width;
  bool looked_up;

  GK_INLINE RowFinder(const MaskedEmbedding& p, int64_t width)
      : data(p.weight.row<T>(0)), stride(p.weight.stride), width(width), looked_up(p.looked_up) {}

  template <class Position>
  GK_INLINE const T* operator()(const Position& at) const {
    return data + (looked_up ? at.sample * stride + at.slot * width : at.id * stride);
  }
};

struct MaskedEmbeddingForward : MaskedEmbedding {
  Tensor out, shared;
  GK_RECORD_WITH(MaskedEmbedding, MaskedEmbeddingForward, out, shared)
};

struct MaskedEmbeddingBackward : MaskedEmbedding {
  Tensor grad, grad_shared, dweight, drows, dgates, dthreshold;
  GK_RECORD_WITH(MaskedEmbedding, MaskedEmbeddingBackward, grad, grad_shared, dweight, drows,
                 dgates, dthreshold)
};

struct MaskedEmbeddingBackwardByPosition : MaskedEmbedding {
  Tensor grad, grad_shared, drows, gate_terms, keys, threshold_partials;
  int64_t block;
  GK_RECORD_WITH(MaskedEmbedding, MaskedEmbeddingBackwardByPosition, grad, grad_shared, drows,
                 gate_terms, keys, threshold_partials, block)
};

}  // namespace gatekern
