// One parameter struct per kernel. Fields are in the order in which Python passes the arguments:
// the op's tensors, its options, then what the kernel writes. Results are contiguous, and a
// gradient that nobody needs is absent.
#pragma once

#include "tensor.h"

namespace gatekern {

enum class Squeeze { kMean, kSum, kMax };
enum class Sharing { kAll, kEach, kInteraction };
enum class Activation { kIdentity, kRelu, kSigmoid, kTanh, kGelu, kSilu };

struct SqueezeExcite {
  Tensor x, w1, w2, b1, b2;
  Squeeze squeeze;
  Activation activation;
};

struct SqueezeExciteForward : SqueezeExcite {
  static constexpr int kArguments = 10;
  Tensor out, gates;
  // float32 [B, R+2F]: the hidden layer, the gates' logits and the squeezed fields. Backward reads
  // them and does not recompute them, so both passes take the same side of each ReLU.
  Tensor state;
};

struct SqueezeExciteBackward : SqueezeExcite {
  static constexpr int kArguments = 14;
  Tensor grad, state, dx, dw1, dw2, db1, db2;
};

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
  static constexpr int kArguments = 6;
  Tensor out;
};

struct GateMultiplyBackward : GateMultiply {
  static constexpr int kArguments = 8;
  Tensor grad, dh, dz;
};

struct MaskedEmbedding {
  Tensor weight, ids, scenario, gates, threshold, temperature;
  float scale;
  bool hard;
  int64_t padding;  // -1 for none
  bool looked_up;   // for mask_rows: `weight` is [B, ..., D], with a row per position of ids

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
  static constexpr int kArguments = 12;
  Tensor out, shared;
};

struct MaskedEmbeddingBackward : MaskedEmbedding {
  static constexpr int kArguments = 16;
  Tensor grad, grad_shared;
  // The table's gradient comes either dense, or as drows: one row per position of ids.
  Tensor dweight, drows, dgates, dthreshold;
};

struct GatePenalties {
  Tensor gates, temperature;
  float scale;
};

struct GatePenaltiesForward : GatePenalties {
  static constexpr int kArguments = 5;
  Tensor l1, orthogonality;  // float32
};

struct GatePenaltiesBackward : GatePenalties {
  static constexpr int kArguments = 6;
  Tensor grad_l1, grad_orthogonality, dgates;
};

// Covers the pairs (i, j) whose i is under `left`. bilinear_linear takes a few fields at a time.
struct Bilinear {
  Tensor x, weight;  // weight is [matrices, D, D]
  Sharing sharing;
  int64_t left;

  GK_INLINE int64_t first_pair(int64_t i) const { return i * (2 * x.middle - i - 1) / 2; }
  GK_INLINE int64_t pair(int64_t i, int64_t j) const { return first_pair(i) + j - i - 1; }
  GK_INLINE int64_t matrix(int64_t i, int64_t j) const {
    return sharing == Sharing::kInteraction ? pair(i, j) : sharing == Sharing::kEach ? i : 0;
  }
};

struct BilinearForward : Bilinear {
  static constexpr int kArguments = 5;
  Tensor out;
};

struct BilinearBackward : Bilinear {
  static constexpr int kArguments = 7;
  Tensor grad, dx, dweight;
};

struct GatedMixture {
  Tensor experts, z, task_logits;
  float scale;

  GK_INLINE int64_t tasks() const { return task_logits.present() ? task_logits.middle : 1; }
};

struct GatedMixtureForward : GatedMixture {
  static constexpr int kArguments = 5;
  Tensor out;
};

struct GatedMixtureBackward : GatedMixture {
  static constexpr int kArguments = 8;
  Tensor grad, dexperts, dz, dtask_logits;
};

}  // namespace gatekern
