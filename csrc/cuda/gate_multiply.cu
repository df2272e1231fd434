// scale * sigmoid(z) * activation(h). A sample is `count` lines of `length` elements. Either each
// line meets all of the sample's gates, or it has one gate of its own.
#include "cuda/threads.cuh"
#include "params/gate_multiply.h"

namespace gatekern::cuda {
namespace {

// The sample's row of z, or -1 if there is none to read.
GK_DEVICE int64_t checked_z_row(const GateMultiply& p, int64_t sample) {
  if (sample >= p.h.rows) return -1;
  const int64_t row = p.z_row(sample);
  const bool known = row >= 0 && row < p.z.rows;
  assert(known && "gatekern: group out of range");
  return known ? row : -1;
}

template <int N>
struct Gates {
  Floats<N> value, slope;  // both scaled

  GK_DEVICE Gates(float scale, const Floats<N>& z) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Sloped s = sigmoid(z[i]);
      value.values[i] = scale * s.value, slope.values[i] = scale * s.slope;
    }
  }
};

template <class T, int N, class Gate>
GK_DEVICE void write_out(const GateMultiplyForward& p, int64_t sample, int64_t at,
                         const Pack<T, N>& h, Gate gate) {
  store(p.out.row<T>(sample) + at,
        each<N>([&](int i) { return gate(i) * activate(p.activation, h[i]).value; }));
}

// Writes one pack of dh, and returns grad * activation(h).
template <class Params, class T, int N, class Gate>
GK_DEVICE Floats<N> write_dh(const Params& p, int64_t sample, int64_t at, const Pack<T, N>& h,
                             const Pack<T, N>& grad, Gate gate) {
  Floats<N> dh, terms;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Activated a = activate(p.activation, h[i], grad[i] * gate(i));
    dh.values[i] = a.grad, terms.values[i] = grad[i] * a.value;
  }
  if (p.dh.present()) store(static_cast<T*>(p.dh.data) + sample * p.h.width() + at, dh);
  return terms;
}

// A thread takes one pack of gates, and walks down the lines that share it.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) gate_columns_forward(GateMultiplyForward p) {
  const int64_t length = p.z.width(), sample = global_thread() * N / length;
  const int64_t column = global_thread() * N - sample * length, row = checked_z_row(p, sample);
  if (row < 0) return;
  Pack<T, N> h = load<N>(p.h.row<T>(sample) + column);
  const Gates<N> gates(p.scale, load<N>(p.z, row, column));
  for (int64_t at = column; at < p.h.width(); at += length) {
    const Pack<T, N> current = h;
    if (at + length < p.h.width()) h = load<N>(p.h.row<T>(sample) + at + length);
    write_out(p, sample, at, current, [&](int i) { return gates.value[i]; });
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) gate_columns_backward(GateMultiplyBackwardBySample p) {
  const int64_t length = p.z.width(), sample = global_thread() * N / length;
  const int64_t column = global_thread() * N - sample * length, row = checked_z_row(p, sample);
  if (row < 0) return;
  const T *h_row = p.h.row<T>(sample), *grad_row = p.grad.row<T>(sample);
  Pack<T, N> h = load<N>(h_row + column), grad = load<N>(grad_row + column);
  const Gates<N> gates(p.scale, load<N>(p.z, row, column));
  LongSum sums[N];
  for (int64_t at = column; at < p.h.width(); at += length) {
    const Floats<N> terms = write_dh(p, sample, at, h, grad, [&](int i) { return gates.value[i]; });
    if (at + length < p.h.width())
      h = load<N>(h_row + at + length), grad = load<N>(grad_row + at + length);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i].add(terms[i]);
  }
  if (p.z_terms.present())
    store(p.z_terms, sample * length + column,
          each<N>([&](int i) { return sums[i].value * gates.slope[i]; }));
}

// A team takes one line, which has one gate.
struct Line {
  int64_t index, sample, row, begin, end;
  float z;

  GK_DEVICE Line(const GateMultiply& p, Team team, int64_t length)
      : index(global_thread() >> team.shift),
        sample(index / p.z.width()),
        row(checked_z_row(p, sample)) {
    const int64_t line = index - sample * p.z.width();
    begin = line * length, end = row < 0 ? begin : begin + length;
    z = row < 0 ? 0.f : element(p.z, row, line);
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    gate_lines_forward(GateMultiplyForward p, Team team, int64_t length) {
  const Line line(p, team, length);
  for (int64_t at = line.begin + team.lane() * N; at < line.end; at += team.size() * N) {
    const Pack<T, N> h = load<N>(p.h.row<T>(line.sample) + at);
    write_out(p, line.sample, at, h,
              [gate = p.scale * sigmoid(line.z).value](int) { return gate; });
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    gate_lines_backward(GateMultiplyBackwardBySample p, Team team, int64_t length) {
  const Line line(p, team, length);
  const Gates<1> gate(p.scale, {line.z});
  LongSum own;
  for (int64_t at = line.begin + team.lane() * N; at < line.end; at += team.size() * N) {
    const Pack<T, N> h = load<N>(p.h.row<T>(line.sample) + at),
                     grad = load<N>(p.grad.row<T>(line.sample) + at);
    const Floats<N> terms =
        write_dh(p, line.sample, at, h, grad, [&](int) { return gate.value[0]; });
    float piece = 0.f;
#pragma unroll
    for (int i = 0; i < N; ++i) piece += terms[i];
    own.add(piece);
  }
  const float sum = team.sum(own.value);
  if (p.z_terms.present() && line.row >= 0 && team.lane() == 0)
    store(p.z_terms, line.index, Floats<1>{sum * gate.slope[0]});
}

// A team takes a strip of columns, and the block's teams take different samples. Each thread keeps
// its own sums for every group in shared memory, and the block adds them up at the end.
template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    gate_groups_backward(GateMultiplyBackwardByGroup p, Team team) {
  const int threads = int(blockDim.x), thread = int(threadIdx.x), groups = int(p.z.rows);
  const int teams = threads >> team.shift, own_team = thread >> team.shift;
  const int64_t parts = p.partials.rows, part = blockIdx.x % parts, length = p.z.width();
  const int64_t column = (blockIdx.x / parts * team.size() + team.lane()) * N;
  float* sums = reinterpret_cast<float*>(shared_memory);  // [group, N, thread]
  for (int i = 0; i < groups * N; ++i) sums[i * threads + thread] = 0.f;

  for (int64_t b = part * teams + own_team; b < p.h.rows && column < length; b += parts * teams) {
    const Pack<T, N> h = load<N>(p.h.row<T>(b) + column), grad = load<N>(p.grad.row<T>(b) + column);
    const int row = int(checked_z_row(p, b));
    if (row < 0) continue;
    const Gates<N> gates(p.scale, load<N>(p.z, row, column));
    const Floats<N> terms = write_dh(p, b, column, h, grad, [&](int i) { return gates.value[i]; });
#pragma unroll
    for (int i = 0; i < N; ++i) sums[(row * N + i) * threads + thread] += terms[i] * gates.slope[i];
  }
  __syncthreads();

  for (int row = own_team; row < groups && column < length; row += teams) {
    store(p.partials.row<float>(part) + row * length + column, each<N>([&](int i) {
            float sum = 0.f;
            for (int t = team.lane(); t < threads; t += team.size())
              sum += sums[(row * N + i) * threads + t];
            return sum;
          }));
  }
}

// Contiguous tensors with a gate per element become one row, so that odd widths get wide packs too.
void join_rows(const GateMultiply& p, std::initializer_list<Tensor*> tensors) {
  if (p.spread() != Spread::kNone || p.shares_rows()) return;
  for (const Tensor* t : tensors) {
    if (!t->contiguous()) return;
  }
  for (Tensor* t : tensors) *t = {t->data, t->dtype, 1, 1, t->numel(), t->numel()};
}

}  // namespace

template <>
void run(const GateMultiplyForward& params, cudaStream_t stream) {
  GateMultiplyForward p = params;
  join_rows(p, {&p.h, &p.z, &p.out});
  const int64_t gates = p.h.rows * p.z.width(), length = p.h.width() / p.z.width();
  if (p.spread() == Spread::kOverInner) {
    return with_pack(length, {p.h, p.out}, [&](auto type, auto n) {
      const Team team = Team::for_packs(length / n);
      launch("gate_multiply", gate_lines_forward<decltype(type), decltype(n)::value>,
             one_thread_each(gates * team.size()), stream, p, team, length);
    });
  }
  with_pack(p.z.width(), {p.h, p.z, p.out}, [&](auto type, auto n) {
    launch("gate_multiply", gate_columns_forward<decltype(type), decltype(n)::value>,
           one_thread_each(gates / n), stream, p);
  });
}

template <>
void run(const GateMultiplyBackwardBySample& params, cudaStream_t stream) {
  GateMultiplyBackwardBySample p = params;
  join_rows(p, {&p.h, &p.z, &p.grad, &p.dh, &p.z_terms});
  const int64_t gates = p.h.rows * p.z.width(), length = p.h.width() / p.z.width();
  if (p.spread() == Spread::kOverInner) {
    return with_pack(length, {p.h, p.grad, p.dh}, [&](auto type, auto n) {
      const Team team = Team::for_packs(length / n);
      launch("gate_multiply's backward", gate_lines_backward<decltype(type), decltype(n)::value>,
             one_thread_each(gates * team.size()), stream, p, team, length);
    });
  }
  with_pack(p.z.width(), {p.h, p.z, p.grad, p.dh, p.z_terms}, [&](auto type, auto n) {
    launch("gate_multiply's backward", gate_columns_backward<decltype(type), decltype(n)::value>,
           one_thread_each(gates / n), stream, p);
  });
}

template <>
void run(const GateMultiplyBackwardByGroup& p, cudaStream_t stream) {
  with_pack(p.z.width(), {p.h, p.z, p.grad, p.dh, p.partials}, [&](auto type, auto n) {
    const int64_t packs = p.z.width() / n, bytes_each = p.z.rows * n * int64_t(sizeof(float));
    const Team team = Team::for_packs(packs);
    int threads = kThreads;
    while (threads * bytes_each > kSharedBytes) threads /= 2;
    const Grid grid{p.partials.rows * ceil_div(packs, team.size()), threads, threads * bytes_each};
    launch("gate_multiply's backward", gate_groups_backward<decltype(type), decltype(n)::value>,
           grid, stream, p, team);
  });
}

}  // namespace gatekern::cuda
