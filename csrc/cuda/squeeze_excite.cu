// SENet. A block takes a tile of samples at a time, and a team takes one field of one sample. The
// tile waits in shared memory while its gates are computed, so global memory is read once.
#include <algorithm>

#include "cuda/threads.cuh"
#include "params/squeeze_excite.h"

namespace gatekern::cuda {
namespace {

// How a block spends its shared memory. Weights and samples too large for it stay where they are.
struct Plan {
  Team team;
  int F, R, D, samples;
  bool stages_weights, stages_tile;
  int64_t bytes;

  // `matrices` of [R, F] are staged, and each sample needs `vectors` of F and one of R.
  Plan(const SqueezeExcite& p, int pack, int matrices, int vectors)
      : team(Team::for_packs(p.x.inner / pack)),
        F(int(p.x.middle)),
        R(int(p.w1.rows)),
        D(int(p.x.inner)) {
    int64_t fixed = 4 * (int64_t(matrices) * (R + 1) * (F + 1));
    stages_weights = fixed <= kSharedBytes / 2;
    fixed = 16 + (stages_weights ? fixed : 0);  // 16 to round the tile up to whole words
    int64_t each = 4 * (vectors * F + R);
    stages_tile = fixed + each + p.x.width() * p.x.item_size() <= kSharedBytes;
    each += stages_tile ? p.x.width() * p.x.item_size() : 0;
    samples = int(std::min<int64_t>(8, (kSharedBytes - fixed) / each));
    bytes = fixed + samples * each;
  }

  GK_DEVICE int tile_size(int64_t first, int64_t batch) const {
    return batch - first < samples ? int(batch - first) : samples;
  }
};

// Hands out a block's shared memory, the tile first.
template <class T>
struct Shared {
  T* tile;
  float* next;

  GK_DEVICE explicit Shared(const Plan& plan) : tile(reinterpret_cast<T*>(shared_memory)) {
    const int bytes = plan.stages_tile ? plan.samples * plan.F * plan.D * int(sizeof(T)) : 0;
    next = reinterpret_cast<float*>(shared_memory + (bytes + 15) / 16);
  }

  GK_DEVICE float* take(int floats) { return (next += floats) - floats; }

  // A float32 copy. Its odd stride puts a column's elements in different banks.
  GK_DEVICE Tensor stage(const Plan& plan, const Tensor& w) {
    if (!plan.stages_weights) return w;
    const int rows = int(w.rows), columns = int(w.middle), stride = columns | 1;
    float* copy = take(rows * stride);
    for (int i = threadIdx.x; i < rows * columns; i += kThreads) {
      copy[i / columns * stride + i % columns] = element(w, i / columns, i % columns);
    }
    return {copy, DType::kFloat32, rows, columns, 1, stride};
  }
};

// The sum over k < n of v[k] * w[at + k * step].
template <class W>
GK_DEVICE float dot(const float* v, int n, const W* w, int64_t step) {
  float sum = 0.f;
  for (int k = 0; k < n; ++k, w += step) sum = fused(v[k], decode(*w), sum);
  return sum;
}

GK_DEVICE float dot(const float* v, int n, const Tensor& w, int64_t at, int64_t step) {
  if (w.dtype == DType::kFloat32) return dot(v, n, static_cast<float*>(w.data) + at, step);
  if (w.dtype == DType::kBFloat16) return dot(v, n, static_cast<BFloat16*>(w.data) + at, step);
  return dot(v, n, static_cast<Half*>(w.data) + at, step);
}

GK_DEVICE float larger(float a, float b) { return a > b || a != a ? a : b; }  // keeps NaN

// One field of one sample. A team past the tile's end gets an empty one, and still reduces.
template <int N>
struct Field {
  int index, sample, f, begin, end, step;  // [begin, end): this lane's offsets within the sample

  GK_DEVICE Field(const Plan& plan, int first_index, int samples)
      : index(first_index + int(threadIdx.x >> plan.team.shift)),
        sample(index / plan.F),
        f(index - sample * plan.F),
        begin(f * plan.D + plan.team.lane() * N),
        end(sample < samples ? (f + 1) * plan.D : 0),
        step(plan.team.size() * N) {}

  GK_DEVICE bool leads(const Plan& plan) const { return end > 0 && plan.team.lane() == 0; }
};

template <int N, class F>
GK_DEVICE void for_fields(const Plan& plan, int samples, F f) {
  for (int index = 0; index < samples * plan.F; index += kThreads >> plan.team.shift) {
    f(Field<N>(plan, index, samples));
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    squeeze_excite_forward(SqueezeExciteForward p, Plan plan) {
  const int F = plan.F, R = plan.R;
  Shared<T> shared(plan);
  const Tensor w1 = shared.stage(plan, p.w1), w2 = shared.stage(plan, p.w2);
  float *z = shared.take(plan.samples * F), *gates = shared.take(plan.samples * F);
  float* hidden = shared.take(plan.samples * R);
  const int64_t first = int64_t(blockIdx.x) * plan.samples;
  const int n = plan.tile_size(first, p.x.rows);
  const bool by_max = p.squeeze == Squeeze::kMax;
  const auto combine = [by_max](float a, float b) { return by_max ? larger(a, b) : a + b; };

  for_fields<N>(plan, n, [&](const Field<N>& field) {
    float value = by_max ? -INFINITY : 0.f;
    for (int at = field.begin; at < field.end; at += field.step) {
      const Pack<T, N> x = load<N>(p.x.row<T>(first + field.sample) + at);
      if (plan.stages_tile) store_exactly(shared.tile + field.sample * F * plan.D + at, x);
#pragma unroll
      for (int i = 0; i < N; ++i) value = combine(value, x[i]);
    }
    value = plan.team.reduce(value, combine);
    if (field.leads(plan)) z[field.index] = p.squeeze == Squeeze::kMean ? value / plan.D : value;
  });
  __syncthreads();

  for (int i = threadIdx.x; i < n * R; i += kThreads) {
    const int s = i / R, r = i - s * R;
    hidden[i] = relu(dot(z + s * F, F, w1, r * w1.stride, 1) + element_or(p.b1, r, 0.f));
    if (p.state.present()) p.state.row<float>(first + s)[r] = hidden[i];
  }
  __syncthreads();

  for (int i = threadIdx.x; i < n * F; i += kThreads) {
    const int s = i / F, f = i - s * F;
    const float logit = dot(hidden + s * R, R, w2, f * w2.stride, 1) + element_or(p.b2, f, 0.f);
    gates[i] = activate(p.activation, logit).value;
    if (p.gates.present()) p.gates.row<T>(first + s)[f] = encode(gates[i], T{});
    if (!p.state.present()) continue;
    float* state = p.state.row<float>(first + s) + R;
    state[f] = logit, state[F + f] = z[i];
  }
  __syncthreads();

  for_fields<N>(plan, n, [&](const Field<N>& field) {
    for (int at = field.begin; at < field.end; at += field.step) {
      const Pack<T, N> x = plan.stages_tile ? load<N>(shared.tile + field.sample * F * plan.D + at)
                                            : load<N>(p.x.row<T>(first + field.sample) + at);
      const float a = gates[field.index];
      store(p.out.row<T>(first + field.sample) + at, each<N>([&](int i) { return a * x[i]; }));
    }
  });
}

// A block's running sum of one parameter's gradient. Each element belongs to one thread.
struct BlockSum {
  float *partial, *sum;
  int size;

  template <class T>
  GK_DEVICE BlockSum(const Plan& plan, Shared<T>& shared, const Tensor& partials)
      : partial(partials.row<float>(blockIdx.x)), size(int(partials.width())) {
    sum = plan.stages_weights ? shared.take(size) : partial;
    for (int i = threadIdx.x; i < size; i += kThreads) sum[i] = 0.f;
  }

  // Adds term(sample, element) over the tile.
  template <class Term>
  GK_DEVICE void add(int samples, int columns, Term term) const {
    for (int i = threadIdx.x; i < size; i += kThreads) {
      const int row = i / columns, column = i - row * columns;
      float tile = 0.f;
      for (int s = 0; s < samples; ++s) tile += term(s, row, column);
      sum[i] += tile;
    }
  }

  GK_DEVICE void finish() const {
    for (int i = threadIdx.x; i < size; i += kThreads) partial[i] = sum[i];
  }
};

template <class T, int N>
GK_DEVICE void write_dx(const SqueezeExciteBackwardInBlocks& p, const Plan& plan, const T* tile,
                        int64_t first, const Field<N>& field, const float* gates, const float* z,
                        const float* dz) {
  const int64_t sample = first + field.sample;
  const bool by_max = p.squeeze == Squeeze::kMax;
  const auto is_max = [&](int at) {
    const Pack<T, N> x = load<N>(p.x.row<T>(sample) + at);
    return each<N>([&](int i) { return x[i] == z[field.index] ? 1.f : 0.f; });
  };
  const Floats<N> ones = each<N>([](int) { return 1.f; });
  float sharers = p.squeeze == Squeeze::kMean ? float(plan.D) : 1.f;
  if (by_max) {
    sharers = 0.f;
    for (int at = field.begin; at < field.end; at += field.step)
      sharers = add_products(sharers, is_max(at), ones);
    sharers = plan.team.sum(sharers);
  }
  for (int at = field.begin; at < field.end; at += field.step) {
    const Pack<T, N> grad = plan.stages_tile ? load<N>(tile + field.sample * plan.F * plan.D + at)
                                             : load<N>(p.grad.row<T>(sample) + at);
    const Floats<N> shares = by_max ? is_max(at) : ones;
    const float a = gates[field.index], share = dz[field.index] / sharers;
    store(p.dx.row<T>(sample) + at,
          each<N>([&](int i) { return fused(a, grad[i], share * shares[i]); }));
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    squeeze_excite_backward(SqueezeExciteBackwardInBlocks p, Plan plan) {
  const int F = plan.F, R = plan.R;
  Shared<T> shared(plan);
  const Tensor w1 = shared.stage(plan, p.w1), w2 = shared.stage(plan, p.w2);
  const BlockSum dw1(plan, shared, p.w1_partials), dw2(plan, shared, p.w2_partials);
  const BlockSum db1(plan, shared, p.b1_partials), db2(plan, shared, p.b2_partials);
  float *z = shared.take(plan.samples * F), *gates = shared.take(plan.samples * F);
  float *dlogits = shared.take(plan.samples * F), *dz = shared.take(plan.samples * F);
  float* dhidden = shared.take(plan.samples * R);

  for (int64_t first = int64_t(blockIdx.x) * plan.samples; first < p.x.rows;
       first += int64_t(gridDim.x) * plan.samples) {
    const int n = plan.tile_size(first, p.x.rows), state_width = R + 2 * F;
    const float* state = p.state.row<float>(first);

    for_fields<N>(plan, n, [&](const Field<N>& field) {
      float da = 0.f;
      for (int at = field.begin; at < field.end; at += field.step) {
        const Pack<T, N> grad = load<N>(p.grad.row<T>(first + field.sample) + at);
        da = add_products(da, grad, load<N>(p.x.row<T>(first + field.sample) + at));
        if (plan.stages_tile) store_exactly(shared.tile + field.sample * F * plan.D + at, grad);
      }
      da = plan.team.sum(da);
      if (!field.leads(plan)) return;
      const float* saved = state + field.sample * state_width + R + field.f;
      const Activated a = activate(p.activation, saved[0], da);
      gates[field.index] = a.value, dlogits[field.index] = a.grad, z[field.index] = saved[F];
    });
    __syncthreads();

    for (int i = threadIdx.x; i < n * R; i += kThreads) {
      const int s = i / R, r = i - s * R;
      dhidden[i] = activate(Activation::kRelu, state[s * state_width + r],
                            dot(dlogits + s * F, F, w2, r, w2.stride))
                       .grad;
    }
    dw2.add(n, R,
            [&](int s, int f, int r) { return dlogits[s * F + f] * state[s * state_width + r]; });
    db2.add(n, 1, [&](int s, int f, int) { return dlogits[s * F + f]; });
    __syncthreads();

    dw1.add(n, F, [&](int s, int r, int f) { return dhidden[s * R + r] * z[s * F + f]; });
    db1.add(n, 1, [&](int s, int r, int) { return dhidden[s * R + r]; });
    if (p.dx.present()) {
      for (int i = threadIdx.x; i < n * F; i += kThreads)
        dz[i] = dot(dhidden + i / F * R, R, w1, i % F, w1.stride);
      __syncthreads();
      for_fields<N>(plan, n, [&](const Field<N>& field) {
        write_dx(p, plan, shared.tile, first, field, gates, z, dz);
      });
    }
    __syncthreads();
  }
  dw1.finish(), dw2.finish(), db1.finish(), db2.finish();
}

}  // namespace

template <>
void run(const SqueezeExciteForward& p, cudaStream_t stream) {
  with_pack(p.x.inner, {p.x, p.out}, [&](auto type, auto n) {
    const Plan plan(p, n, 2, 2);
    const Grid grid{ceil_div(p.x.rows, plan.samples), kThreads, plan.bytes};
    launch("squeeze_excite", squeeze_excite_forward<decltype(type), decltype(n)::value>, grid,
           stream, p, plan);
  });
}

template <>
void run(const SqueezeExciteBackwardInBlocks& p, cudaStream_t stream) {
  with_pack(p.x.inner, {p.x, p.grad, p.dx}, [&](auto type, auto n) {
    const Plan plan(p, n, 4, 4);
    launch("squeeze_excite's backward", squeeze_excite_backward<decltype(type), decltype(n)::value>,
           {p.blocks, kThreads, plan.bytes}, stream, p, plan);
  });
}

}  // namespace gatekern::cuda
