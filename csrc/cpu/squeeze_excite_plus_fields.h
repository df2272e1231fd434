// What squeeze_excite_plus does to a field, for a vector of fields at once. A field's elements lie
// one under the other, so every sum runs down the lanes, at the same speed for any D.
#pragma once

#include <numeric>

#include "cpu/blocks.h"
#include "cpu/row_sums.h"
#include "cpu/square_root.h"
#include "params/squeeze_excite_plus.h"

namespace gatekern::GK_TARGET {

class Fields {
 public:
  explicit Fields(const SqueezeExcitePlus& p)
      : D_(p.x.inner),
        groups_(p.groups),
        part_(p.part_size()),
        eps_(p.eps),
        weight_(D_),
        bias_(D_),
        centred_(D_ * kLanes),
        sums_(1, 2 * D_ * kLanes) {
    for (int64_t d = 0; d < D_; ++d)
      weight_[d] = element_or(p.norm_weight, d, 1.f), bias_[d] = element_or(p.norm_bias, d, 0.f);
  }

  // A NaN may be missing from a maximum, as the mean carries it to the same places.
  GK_INLINE void squeeze(Rows x, Rows means, Rows maxima) const {
    const int64_t part = part_;
    for (int64_t g = 0; g < groups_; ++g, x = at(x, part)) {
      V sum[1] = {}, top = load(x[0]);
      sum_down(part, sum,
               [&](int64_t d) GK_LAMBDA { sum[0] += load(x[d]), top = larger(top, load(x[d])); });
      store(means[g], sum[0] / float(part)), store(maxima[g], top);
    }
  }

  // Adds the squeeze's share to dx.
  GK_INLINE void unsqueeze(Rows x, Rows dmeans, Rows dmaxima, Rows dx) const {
    const int64_t part = part_;
    for (int64_t g = 0; g < groups_; ++g, x = at(x, part), dx = at(dx, part)) {
      V top = load(x[0]), ties{};
      for (int64_t d = 1; d < part; ++d) top = larger(top, load(x[d]));
      for (int64_t d = 0; d < part; ++d) ties += load(x[d]) == top ? splat(1.f) : V{};
      const V spread = load(dmeans[g]) / float(part), share = load(dmaxima[g]) / ties;
      for (int64_t d = 0; d < part; ++d) add_to(dx[d], spread + (load(x[d]) == top ? share : V{}));
    }
  }

  // The result takes x's place.
  GK_INLINE void normalise(Rows x, Rows gates) {
    const V scale = centre(x, gates);
    const float *centred = centred_, *weight = weight_, *bias = bias_;
    for (int64_t d = 0, D = D_; d < D; ++d)
      store(x[d], fused(load(centred + d * kLanes) * scale, splat(weight[d]), splat(bias[d])));
  }

  // The gradient that reaches x directly takes grad's place. Only `live` lanes hold a field.
  GK_INLINE void differentiate(Rows x, Rows gates, Rows grad, Rows dgates, int64_t live) {
    const int64_t D = D_;
    const V scale = kLaneNumbers < int(live) ? centre(x, gates) : V{};
    float *centred = centred_, *sums = sums_.row_for(0);
    const float* weight = weight_;
    V totals[2] = {};
    sum_down(D, totals, [&](int64_t d) GK_LAMBDA {
      const V g = load(grad[d]), product = g * (load(centred + d * kLanes) * scale);
      add_to(sums + 2 * d * kLanes, product), add_to(sums + (2 * d + 1) * kLanes, g);
      totals[0] += g * weight[d], totals[1] += product * weight[d];
    });
    const V mean = totals[0] / float(D);
    // With two values the slope's term cancels all but eps's share of the rest.
    const V outer = D == 2 ? scale * (eps_ * scale * scale) : scale;
    const V slope = D == 2 ? V{} : totals[1] * scale / -float(D);
    for (int64_t d = 0; d < D; ++d) {
      const V dy =
          outer * fused(load(centred + d * kLanes), slope, load(grad[d]) * weight[d] - mean);
      store(dgates[d], dy * load(x[d])), store(grad[d], fused(dy, load(gates[d]), dy));
    }
  }

  // Adds up the tasks' sums for the norm's two parameters.
  static void write_sums(std::vector<Fields>& tasks, const Tensor& dweight, const Tensor& dbias) {
    for (size_t task = 1; task < tasks.size(); ++task) tasks[0].sums_.absorb(tasks[task].sums_);
    tasks[0].sums_.drain([&](int64_t, const float* sums) {
      for (int64_t k = 0; k < 2 * tasks[0].D_; ++k) {
        const float total = std::accumulate(sums + k * kLanes, sums + (k + 1) * kLanes, 0.f);
        const Tensor& to = k % 2 ? dbias : dweight;
        if (to.present()) store(to, k / 2, splat(total), Tail{1});
      }
    });
  }

 private:
  GK_INLINE static V larger(V a, V b) { return a > b ? a : b; }

  // Leaves y = x * a + x, less its mean, in centred_. Returns 1 / sqrt(variance + eps).
  GK_INLINE V centre(Rows x, Rows gates) {
    const int64_t D = D_;
    float* centred = centred_;
    V sum[1] = {}, squares[1] = {};
    sum_down(D, sum, [&](int64_t d) GK_LAMBDA {
      const V y = fused(load(x[d]), load(gates[d]), load(x[d]));
      store(centred + d * kLanes, y), sum[0] += y;
    });
    const V mean = sum[0] / float(D);
    sum_down(D, squares, [&](int64_t d) GK_LAMBDA {
      const V c = load(centred + d * kLanes) - mean;
      store(centred + d * kLanes, c), squares[0] += c * c;
    });
    return 1.f / square_root(squares[0] / float(D) + eps_);
  }

  int64_t D_, groups_, part_;
  float eps_;
  Floats weight_, bias_, centred_;
  RowSums sums_;
};

}  // namespace gatekern::GK_TARGET
