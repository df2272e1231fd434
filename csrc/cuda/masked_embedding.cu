// MultiFS's masked lookup. A team takes one position of ids.
#include <algorithm>

#include "cuda/threads.cuh"
#include "params/masked_embedding.h"

namespace gatekern::cuda {
namespace {

struct Position {
  int64_t index, sample, slot, id = 0, column = 0;
  bool inside, live = false;  // live: inside, in range and not the padding
  float shared_logit = 0.f, own_logit = 0.f;
  MaskRule rule;

  GK_DEVICE Position(const MaskedEmbedding& p, int64_t index)
      : index(index),
        sample(index / p.ids.width()),
        slot(index - sample * p.ids.width()),
        inside(sample < p.ids.rows),
        rule{element_or(p.temperature, 0, p.fixed_temperature), p.scale, element(p.threshold, 0),
             p.hard} {
    if (!inside) return;
    id = p.ids.index(sample, slot);
    const int64_t scenario = p.scenario.index(sample);
    const bool known_id = id >= 0 && id < p.gates.rows;
    const bool known_scenario = scenario >= 0 && scenario < p.gates.width() - 1;
    assert(known_id && "gatekern: id out of range");
    assert(known_scenario && "gatekern: scenario out of range");
    live = known_id && known_scenario && id != p.padding;
    if (!live) return;
    column = 1 + scenario;
    shared_logit = element(p.gates, id), own_logit = element(p.gates, id, column);
  }

  GK_DEVICE MaskRule::Mask masks() const {
    return live ? rule.forward(shared_logit, own_logit) : MaskRule::Mask{};
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    masked_embedding_forward(MaskedEmbeddingForward p, Team team, int width) {
  const Position at(p, global_thread() >> team.shift);
  if (!at.inside) return;
  for (int d = team.lane() * N; d < width; d += team.size() * N) {
    const Pack<T, N> w = at.live ? load<N>(RowFinder<T>(p, width)(at) + d) : Pack<T, N>{};
    const MaskRule::Mask m = at.masks();
    const int64_t to = at.index * width + d;
    store(static_cast<T*>(p.out.data) + to, each<N>([&](int i) { return m.mask * w[i]; }));
    if (p.shared.present())
      store(static_cast<T*>(p.shared.data) + to, each<N>([&](int i) { return m.shared * w[i]; }));
  }
}

// Writes one position's terms, and returns the threshold's to the team's first lane.
template <class T, int N>
GK_DEVICE float write_terms(const MaskedEmbeddingBackwardByPosition& p, const Position& at,
                            Team team, int width) {
  const bool to_gates = p.gate_terms.present() || p.threshold_partials.present();
  if (p.keys.present() && at.inside && team.lane() == 0) {
    const int64_t key = at.live ? at.id : -1;
    if (p.keys.dtype == DType::kInt32) *p.keys.row<int32_t>(at.index) = int32_t(key);
    if (p.keys.dtype == DType::kInt64) *p.keys.row<int64_t>(at.index) = key;
  }
  float dm = 0.f, ds = 0.f;
  for (int d = team.lane() * N; d < width && at.inside; d += team.size() * N) {
    Pack<T, N> g{}, gs{}, w{};
    if (at.live) {
      const int64_t from = at.slot * width + d;
      g = load<N>(p.grad.row<T>(at.sample) + from);
      if (p.grad_shared.present()) gs = load<N>(p.grad_shared.row<T>(at.sample) + from);
      if (to_gates) w = load<N>(RowFinder<T>(p, width)(at) + d);
    }
    dm = add_products(dm, g, w);
    if (p.grad_shared.present()) ds = add_products(ds, gs, w);
    if (!p.drows.present()) continue;
    const MaskRule::Mask m = at.masks();
    const float s = p.grad_shared.present() ? m.shared : 0.f;
    store(p.drows, at.index * p.drows.stride + d,
          each<N>([&](int i) { return fused(s, gs[i], m.mask * g[i]); }));
  }
  if (!to_gates) return 0.f;
  dm = team.sum(dm), ds = team.sum(ds);
  if (!at.inside) return 0.f;

  const MaskRule::Gradients g =
      at.live ? at.rule.backward(at.shared_logit, at.own_logit, dm, ds) : MaskRule::Gradients{};
  for (int64_t c = team.lane(); c < p.gate_terms.width(); c += team.size()) {
    p.gate_terms.row<float>(at.index)[c] = c == 0           ? g.shared_logit
                                           : c == at.column ? g.own_logit
                                                            : 0.f;
  }
  return team.lane() == 0 ? g.threshold : 0.f;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    masked_embedding_backward(MaskedEmbeddingBackwardByPosition p, Team team, int width) {
  float threshold = 0.f;
  for (int i = int(threadIdx.x >> team.shift); i < p.block; i += int(blockDim.x >> team.shift))
    threshold += write_terms<T, N>(p, Position(p, blockIdx.x * p.block + i), team, width);
  if (!p.threshold_partials.present()) return;
  threshold = block_sum(threshold);
  if (threadIdx.x == 0) *p.threshold_partials.row<float>(blockIdx.x) = threshold;
}

}  // namespace

template <>
void run(const MaskedEmbeddingForward& p, cudaStream_t stream) {
  with_pack(p.width(), {p.weight, p.out, p.shared}, [&](auto type, auto n) {
    const Team team = Team::for_packs(p.width() / n);
    launch("masked_embedding", masked_embedding_forward<decltype(type), decltype(n)::value>,
           one_thread_each(p.ids.numel() * team.size()), stream, p, team, int(p.width()));
  });
}

template <>
void run(const MaskedEmbeddingBackwardByPosition& p, cudaStream_t stream) {
  with_pack(p.width(), {p.weight, p.grad, p.grad_shared, p.drows}, [&](auto type, auto n) {
    const Team team = Team::for_packs(p.width() / n);
    // Both are powers of two, so all of a block's teams take equally many positions.
    const int threads = int(std::min<int64_t>(kThreads, p.block * team.size()));
    launch("masked_embedding's backward",
           masked_embedding_backward<decltype(type), decltype(n)::value>,
           {ceil_div(p.ids.numel(), p.block), threads, threads / 8}, stream, p, team,
           int(p.width()));
  });
}

}  // namespace gatekern::cuda
