// MultiFS's masked lookup, a block of positions at a time: gather the gates' logits, turn them
// into masks across lanes, then go along the rows.
#include <numeric>

#include "cpu/indices.h"
#include "cpu/kernels.h"
#include "cpu/row_sums.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int kBlock = 128;

MaskRule mask_rule(const MaskedEmbedding& p) {
  return {element(p.temperature, 0), p.scale, element(p.threshold, 0), p.hard};
}

struct Block {
  int size = 0;
  int64_t id[kBlock], sample[kBlock], slot[kBlock];  // slot: the place within the sample
  int64_t column[kBlock];                            // of the scenario's own gate
  alignas(V) float shared_logit[kBlock] = {}, own_logit[kBlock] = {}, mask[kBlock], shared[kBlock];

  void compute_masks(const MaskedEmbedding& p) {
    const Tensor gates = p.gates, weight = p.weight;
    const int64_t row_bytes = weight.width() * weight.item_size();
    for (int i = 0; i < size; ++i) {
      const char* row =
          static_cast<char*>(weight.data) + id[i] * weight.stride * weight.item_size();
      for (int64_t byte = 0; byte < row_bytes - 1; byte += 64) __builtin_prefetch(row + byte);
      __builtin_prefetch(row + row_bytes - 1);
      shared_logit[i] = element(gates, id[i]);
      own_logit[i] = element(gates, id[i], column[i]);
    }
    const MaskRule rule = mask_rule(p);
    for (int i = 0; i < size; i += kLanes) {
      const MaskRule::Mask m = rule.forward(load(shared_logit + i), load(own_logit + i));
      store(mask + i, m.mask);
      store(shared + i, m.shared);
    }
  }
};

// Calls f(block) for the positions in samples [begin, end) whose id passes `wanted`.
template <class Wanted, class F>
GK_INLINE void for_blocks(const MaskedEmbedding& p, int64_t begin, int64_t end, Wanted wanted,
                          F&& f) {
  const Tensor ids = p.ids;
  Block block;
  int size = 0;
  const auto flush = [&]() __attribute__((noinline)) {
    block.compute_masks(p);
    f(block);
  };
  for (int64_t b = begin; b < end; ++b) {
    const int64_t column = 1 + p.scenario.index(b);
    for (int64_t j = 0; j < ids.width(); ++j) {
      const int64_t id = ids.index(b, j);
      block.id[size] = id, block.sample[size] = b, block.slot[size] = j,
      block.column[size] = column;
      size += wanted(id);
      if (size < kBlock) continue;
      block.size = std::exchange(size, 0);
      flush();
    }
  }
  block.size = size;
  flush();
}

template <class T, class Width>
void forward(const MaskedEmbeddingForward& p, Width width, int threads) {
  const Result out_result(p.out, width.size()), shared_result(p.shared, width.size());
  Tasks(threads, p.ids.rows, p.out.width()).run([&](int, int64_t begin, int64_t end) {
    const auto all = [](int64_t) { return true; };
    for_blocks(p, begin, end, all, [&, width](const Block& block) {
      const Result out = out_result, shared = shared_result;
      const Tensor weight = p.weight;
      const int64_t padding = p.padding, n = block.size;
      int64_t at = (block.sample[0] * p.ids.width() + block.slot[0]) * width.size();
      for (int i = 0; i < n; ++i, at += width.size()) {
        const T* row = weight.row<T>(block.id[i]);
        const bool padded = block.id[i] == padding;
        const V m = splat(padded ? 0.f : block.mask[i]), s = splat(padded ? 0.f : block.shared[i]);
        width.each([&](int64_t d, auto lanes) GK_LAMBDA {
          const V w = padded ? V{} : load(row + d, lanes);
          out.put_as<T>(at + d, m * w, lanes);
          if (shared.present()) shared.put_as<T>(at + d, s * w, lanes);
        });
      }
    });
  });
}

// Each task owns the ids in [bounds[task], bounds[task + 1]), so no two add to one row. The bounds
// are quantiles of a sample of the batch's ids, which evens out the work however skewed they are.
std::vector<int64_t> id_bounds(const MaskedEmbedding& p, int tasks) {
  std::vector<int64_t> sample, bounds(tasks + 1, 0);
  for (uint64_t i = 1; tasks > 1 && i <= 256 + 16u * tasks; ++i) {
    const int64_t at = int64_t((i * 0x9e3779b97f4a7c15u >> 16) % uint64_t(p.ids.numel()));
    const int64_t id = p.ids.index(at / p.ids.width(), at % p.ids.width());
    if (id != p.padding) sample.push_back(id);
  }
  std::sort(sample.begin(), sample.end());
  for (int t = 1; t < tasks && !sample.empty(); ++t) bounds[t] = sample[sample.size() * t / tasks];
  bounds[tasks] = p.weight.rows;
  return bounds;
}

// One task's part of backward. Each id's row of sums is its weight's gradient, then its gates'.
template <class T, class Width>
class Scatter {
 public:
  Scatter(const MaskedEmbeddingBackward& p, Width width)
      : p_(p),
        width_(width),
        gates_at_(p.dweight.present() ? round_up(width.size(), kLanes) : 0),
        sums_(gates_at_ + p.dgates.width()) {}

  void add(const Block& block) {
    for (int i = 0; i < block.size; ++i) {
      const int64_t at = block.slot[i] * width_.size();
      grad_[i] = p_.grad.row<T>(block.sample[i]) + at;
      __builtin_prefetch(grad_[i]);
      if (!p_.grad_shared.present()) continue;
      grad_shared_[i] = p_.grad_shared.row<T>(block.sample[i]) + at;
      __builtin_prefetch(grad_shared_[i]);
    }
    if (p_.dweight.present() || p_.dgates.present()) {
      for (int i = 0; i < block.size; ++i) slots_[i] = sums_.slot_for(block.id[i]);
    }
    if (p_.dgates.present() || p_.dthreshold.present()) add_gate_gradients(block);
    if (p_.dweight.present() || p_.drows.present()) add_row_gradients(block);
  }

  // Writes the rows that this task owns, and returns its part of the threshold's gradient.
  double finish() {
    sums_.drain([&](int64_t id, const float* sum) {
      if (p_.dweight.present()) store_row(p_.dweight, id, sum);
      if (p_.dgates.present()) store_row(p_.dgates, id, sum + gates_at_);
    });
    return dthreshold_;
  }

 private:
  void dot_with_weights(const Block& block, const T* const* grads, float* out) const {
    const Tensor weight = p_.weight;
    reduce_rows(block.size, width_, out, Sum{}, [&](int64_t i, int64_t d, auto lanes) GK_LAMBDA {
      return load(grads[i] + d, lanes) * load(weight.row<T>(block.id[i]) + d, lanes);
    });
  }

  void add_gate_gradients(const Block& block) {
    alignas(V) float dm[kBlock], ds[kBlock] = {};
    dot_with_weights(block, grad_, dm);
    if (p_.grad_shared.present()) dot_with_weights(block, grad_shared_, ds);
    const MaskRule rule = mask_rule(p_);
    V dthreshold{};
    for_lanes(block.size, [&](int64_t i, auto lanes) GK_LAMBDA {
      const MaskRule::Gradients g = rule.backward(
          load(block.shared_logit + i), load(block.own_logit + i), load(dm + i), load(ds + i));
      store(ds + i, g.shared_logit);
      store(dm + i, g.own_logit);
      dthreshold += or_else(g.threshold, lanes, V{});
    });
    for (int lane = 0; lane < kLanes; ++lane) dthreshold_ += dthreshold[lane];
    if (!p_.dgates.present()) return;
    for (int i = 0; i < block.size; ++i) {
      float* sum = sums_.row(slots_[i]) + gates_at_;
      sum[0] += ds[i];
      sum[block.column[i]] += dm[i];
    }
  }

  void add_row_gradients(const Block& block) {
    const bool dense = p_.dweight.present(), both = p_.grad_shared.present();
    const Width width = width_;
    for (int i = 0; i < block.size; ++i) {
      const V m = splat(block.mask[i]), s = splat(block.shared[i]);
      const auto value = [&](int64_t d, auto lanes) GK_LAMBDA {
        const V v = m * load(grad_[i] + d, lanes);
        return both ? fused(s, load(grad_shared_[i] + d, lanes), v) : v;
      };
      if (dense) {
        float* sum = sums_.row(slots_[i]);
        width.each([&](int64_t d, auto lanes) GK_LAMBDA { add_to(sum + d, value(d, lanes)); });
      } else {
        T* row = p_.drows.row<T>(block.sample[i]) + block.slot[i] * width.size();
        width.each([&](int64_t d, auto lanes)
                       GK_LAMBDA { store(row + d, value(d, lanes), lanes); });
      }
    }
  }

  const MaskedEmbeddingBackward& p_;
  Width width_;
  int64_t gates_at_;
  RowSums sums_;
  double dthreshold_ = 0;
  const T *grad_[kBlock], *grad_shared_[kBlock];
  int64_t slots_[kBlock];
};

template <class T, class Width>
void backward(const MaskedEmbeddingBackward& p, Width width, int threads) {
  fill_with_zeros(p.dweight, threads);
  fill_with_zeros(p.dgates, threads);
  if (p.padding >= 0) fill_with_zeros(p.drows, threads);

  const Tasks tasks(threads, p.ids.numel(), width.size());
  const std::vector<int64_t> bounds = id_bounds(p, tasks.count());
  std::vector<double> parts(tasks.count());
  tasks.run([&](int task, int64_t, int64_t) {
    const auto owned = [low = bounds[task], high = bounds[task + 1], padding = p.padding](
                           int64_t id) { return (id >= low) & (id < high) & (id != padding); };
    Scatter<T, Width> scatter(p, width);
    for_blocks(p, 0, p.ids.rows, owned, [&](const Block& block) { scatter.add(block); });
    parts[task] = scatter.finish();
  });
  const float dthreshold = float(std::accumulate(parts.begin(), parts.end(), 0.0));
  if (p.dthreshold.present()) store_row(p.dthreshold, 0, &dthreshold);
}

void check_indices(const MaskedEmbedding& p, int threads) {
  check_range("ids", p.ids, p.gates.rows, threads);
  check_range("scenario", p.scenario, p.gates.width() - 1, threads);
}

void launch(const MaskedEmbeddingForward& p, int threads) {
  check_indices(p, threads);
  with_element_type(p.weight, [&](auto type) {
    with_width(p.weight.width(), [&](auto width) { forward<decltype(type)>(p, width, threads); });
  });
}

void launch(const MaskedEmbeddingBackward& p, int threads) {
  check_indices(p, threads);
  with_element_type(p.weight, [&](auto type) {
    with_width(p.weight.width(), [&](auto width) { backward<decltype(type)>(p, width, threads); });
  });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(MaskedEmbeddingForward, launch);
GK_EXPORT_KERNEL(MaskedEmbeddingBackward, launch);
