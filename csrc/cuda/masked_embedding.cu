// MultiFS's masked lookup. A team takes one position of ids.
#include "cuda/threads.cuh"

namespace gatekern::cuda {
namespace {

struct Position {
  int64_t index, sample, slot, id = 0, column = 0;
  bool inside, live = false;  // live: inside, in range and not the padding
  float shared_logit = 0.f, own_logit = 0.f;
  MaskRule rule;

  GK_DEVICE Position(const MaskedEmbedding& p, Team team)
      : index(global_thread() >> team.shift),
        sample(index / p.ids.width()),
        slot(index - sample * p.ids.width()),
        inside(sample < p.ids.rows),
        rule{element(p.temperature, 0), p.scale, element(p.threshold, 0), p.hard} {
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
  const Position at(p, team);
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

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    masked_embedding_backward(MaskedEmbeddingBackward p, Team team, int width) {
  const Position at(p, team);
  const bool to_gates = p.dgates.present() || p.dthreshold.present();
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
    store(p.drows, at.index * width + d,
          each<N>([&](int i) { return fused(s, gs[i], m.mask * g[i]); }));
  }
  if (!to_gates) return;
  dm = team.sum(dm), ds = team.sum(ds);
  if (!at.inside) return;

  const MaskRule::Gradients g =
      at.live ? at.rule.backward(at.shared_logit, at.own_logit, dm, ds) : MaskRule::Gradients{};
  if (p.dthreshold.present() && team.lane() == 0) *p.dthreshold.row<float>(at.index) = g.threshold;
  for (int64_t c = team.lane(); c < p.dgates.width(); c += team.size()) {
    p.dgates.row<float>(at.index)[c] = c == 0 ? g.shared_logit : c == at.column ? g.own_logit : 0.f;
  }
}

}  // namespace

void run(const MaskedEmbeddingForward& p, cudaStream_t stream) {
  with_pack(p.width(), {p.weight, p.out, p.shared}, [&](auto type, auto n) {
    const Team team = Team::for_packs(p.width() / n);
    launch("masked_embedding", masked_embedding_forward<decltype(type), decltype(n)::value>,
           one_thread_each(p.ids.numel() * team.size()), stream, p, team, int(p.width()));
  });
}

void run(const MaskedEmbeddingBackward& p, cudaStream_t stream) {
  with_pack(p.width(), {p.weight, p.grad, p.grad_shared, p.drows}, [&](auto type, auto n) {
    const Team team = Team::for_packs(p.width() / n);
    launch("masked_embedding's backward",
           masked_embedding_backward<decltype(type), decltype(n)::value>,
           one_thread_each(p.ids.numel() * team.size()), stream, p, team, int(p.width()));
  });
}

}  // namespace gatekern::cuda
