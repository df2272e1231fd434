// out_t = the sum over e of gate_e * softmax(task_logits_t)_e * experts_e. A warp takes a sample.
#include "cuda/threads.cuh"
#include "params/gated_mixture.h"

namespace gatekern::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kRows = 4;  // of a result, for each pass over the input

// A warp's share of shared memory. A warp past the batch's end repeats the last sample's reads, so
// that it reaches every barrier, and writes nothing.
struct Mixing {
  int64_t sample;
  bool live;
  int E, T, lane;
  float *gates, *softmax, *dweights;  // [E], [T, E] and [T, E]

  static Grid grid(const GatedMixture& p) {
    return {ceil_div(p.experts.rows, kWarps), 32 * kWarps,
            kWarps * (2 * p.tasks() + 1) * p.experts.middle * 4};
  }

  GK_DEVICE explicit Mixing(const GatedMixture& p)
      : sample(global_thread() / 32),
        live(sample < p.experts.rows),
        E(int(p.experts.middle)),
        T(int(p.tasks())),
        lane(threadIdx.x % 32) {
    if (!live) sample = p.experts.rows - 1;
    gates = reinterpret_cast<float*>(shared_memory) + threadIdx.x / 32 * (2 * T + 1) * E;
    softmax = gates + E, dweights = softmax + T * E;
    for (int e = lane; e < E; e += 32) gates[e] = p.scale * sigmoid(element(p.z, sample, e)).value;
    for (int t = 0; t < T; ++t) {
      float* row = softmax + t * E;
      for (int e = lane; e < E; e += 32)
        row[e] = p.task_logits.present() ? element(p.task_logits, sample, t * E + e) : 1.f;
      if (p.task_logits.present()) normalise(row);
    }
    __syncthreads();
  }

  GK_DEVICE void normalise(float* row) const {
    float top = -INFINITY, total = 0.f;
    for (int e = lane; e < E; e += 32) top = fmaxf(top, row[e]);  // a NaN comes back in the total
    top = Team{5}.reduce(top, [](float a, float b) { return fmaxf(a, b); });
    for (int e = lane; e < E; e += 32) total += row[e] = exponential(row[e] - top).value();
    total = Team{5}.sum(total);
    for (int e = lane; e < E; e += 32) row[e] /= total;
  }

  GK_DEVICE float weight(int t, int e) const { return gates[e] * softmax[t * E + e]; }
};

// out[rows, H] = weight(row, k) times in[depth, H].
template <int N, class T, class Weight>
GK_DEVICE void combine(const Mixing& m, const T* in, int depth, T* out, int rows, int64_t H,
                       Weight weight) {
  for (int64_t h = m.lane * N; h < H && m.live; h += 32 * N) {
    for (int first = 0; first < rows; first += kRows) {
      Floats<N> sums[kRows] = {};
#pragma unroll 4
      for (int k = 0; k < depth; ++k) {
        const Pack<T, N> v = load<N>(in + k * H + h);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float w = first + r < rows ? weight(first + r, k) : 0.f;
          sums[r] = each<N>([&](int i) { return fused(w, v[i], sums[r][i]); });
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (first + r < rows) store(out + (first + r) * H + h, sums[r]);
      }
    }
  }
}

template <class T, int N>
__global__ void __launch_bounds__(32 * kWarps) mixture_forward(GatedMixtureForward p) {
  const Mixing m(p);
  combine<N>(m, p.experts.row<T>(m.sample), m.E, p.out.row<T>(m.sample), m.T, p.experts.inner,
             [&](int t, int e) { return m.weight(t, e); });
}

GK_DEVICE void logit_gradients(const GatedMixtureBackward& p, const Mixing& m) {
  for (int e = m.lane; e < p.dz.width(); e += 32) {
    float sum = 0.f;
    for (int t = 0; t < m.T; ++t) sum = fused(m.dweights[t * m.E + e], m.softmax[t * m.E + e], sum);
    store(p.dz, m.sample * m.E + e,
          Floats<1>{sum * (p.scale * sigmoid(element(p.z, m.sample, e)).slope)});
  }
  for (int t = m.lane; t < m.T && p.dtask_logits.present(); t += 32) {
    // Measured from the likeliest expert's, or a saturated softmax's gradient would cancel.
    const float *softmax = m.softmax + t * m.E, *dweights = m.dweights + t * m.E;
    int likeliest = 0;
    for (int e = 1; e < m.E; ++e) likeliest = softmax[e] > softmax[likeliest] ? e : likeliest;
    const auto relative = [&](int e) {
      return dweights[e] * m.gates[e] - dweights[likeliest] * m.gates[likeliest];
    };
    float mean = 0.f;
    for (int e = 0; e < m.E; ++e) mean = fused(softmax[e], relative(e), mean);
    for (int e = 0; e < m.E; ++e)
      store(p.dtask_logits, (m.sample * m.T + t) * m.E + e,
            Floats<1>{softmax[e] * (relative(e) - mean)});
  }
}

// Without the second bound, ptxas spills to fit more blocks.
template <class T, int N>
__global__ void __launch_bounds__(32 * kWarps, 4) mixture_backward(GatedMixtureBackward p) {
  const Mixing m(p);
  const int64_t H = p.experts.inner;
  const T *grad = p.grad.row<T>(m.sample), *experts = p.experts.row<T>(m.sample);
  if (p.dexperts.present())
    combine<N>(m, grad, m.T, p.dexperts.row<T>(m.sample), m.E, H,
               [&](int e, int t) { return m.weight(t, e); });
  if (!p.dz.present() && !p.dtask_logits.present()) return;

  for (int first = 0; first < m.E; first += kRows) {
    for (int t = 0; t < m.T; ++t) {
      LongSum dots[kRows];
      for (int64_t h = m.lane * N; h < H; h += 32 * N) {
        const Pack<T, N> g = load<N>(grad + t * H + h);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int e = first + r < m.E ? first + r : m.E - 1;
          dots[r].add(add_products(0.f, g, load<N>(experts + e * H + h)));
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float dot = Team{5}.sum(dots[r].value);
        if (m.lane == 0 && first + r < m.E) m.dweights[t * m.E + first + r] = dot;
      }
    }
  }
  __syncthreads();
  if (m.live) logit_gradients(p, m);
}

}  // namespace

template <>
void run(const GatedMixtureForward& p, cudaStream_t stream) {
  with_pack(p.experts.inner, {p.experts, p.out}, [&](auto type, auto n) {
    launch("gated_mixture", mixture_forward<decltype(type), decltype(n)::value>, Mixing::grid(p),
           stream, p);
  });
}

template <>
void run(const GatedMixtureBackward& p, cudaStream_t stream) {
  with_pack(p.experts.inner, {p.experts, p.grad, p.dexperts}, [&](auto type, auto n) {
    launch("gated_mixture's backward", mixture_backward<decltype(type), decltype(n)::value>,
           Mixing::grid(p), stream, p);
  });
}

}  // namespace gatekern::cuda
