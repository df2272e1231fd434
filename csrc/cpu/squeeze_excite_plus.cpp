// FiBiNET++'s SENet. The fused kernels turn a tile of samples on its side, a sample to a lane. The
// kernels between the library's products do that to a sample's fields.
#include "cpu/entry.h"
#include "cpu/squeeze_excite_plus_fields.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kTile = 3 * kLanes;  // the widest block of `multiply`
constexpr int64_t kChunk = 96;         // gates whose two products share the first-level cache

Tensor samples_of(const Tensor& t, int64_t first, int64_t n) {
  return matrix_in(t, first * t.stride, n, t.width(), t.stride);
}

// What forward keeps of a tile: [FD + 2gF + R, its samples], in the place of those samples' state.
struct Layers {
  Rows gates, z, hidden;

  static int64_t size(const SqueezeExcitePlus& p) { return p.w2.rows + 2 * p.parts() + p.w1.rows; }
  Layers(const SqueezeExcitePlus& p, Rows all)
      : gates(all), z(at(all, p.w2.rows)), hidden(at(z, 2 * p.parts())) {}
};

Tasks by_tile(const SqueezeExcitePlus& p, int threads, int64_t floats_each) {
  return {threads, ceil_div(p.x.rows, kTile), kTile * (p.x.width() + p.w2.numel() / 16),
          most_tasks(p.x, floats_each)};
}

// Calls f(field, column, live lanes) for each vector of a tile.
template <class F>
GK_INLINE void for_fields(int64_t begin, int64_t end, int64_t n, F&& f) {
  for (int64_t field = begin; field < end; ++field) {
    for (int64_t s = 0; s < n; s += kLanes) f(field, s, n - s);
  }
}

void launch(const SqueezeExcitePlusForward& p, int threads) {
  const int64_t F = p.x.middle, D = p.x.inner, R = p.w1.rows, G = p.groups, size = Layers::size(p);
  const int64_t tile = std::min(kTile, p.x.rows);
  Matrix w1 = Matrix::copy_of(p.w1), w2 = Matrix::copy_of(p.w2);
  ask_for_huge_pages(p.out), ask_for_huge_pages(p.state);

  by_tile(p, threads, (F * D + size) * kTile).run([&](int, int64_t begin, int64_t end) {
    Fields fields(p);
    Matrix x(F * D, tile), scratch(size, tile);
    for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
      const int64_t n = std::min(kTile, p.x.rows - first);
      float* state = p.state.present() ? p.state.row<float>(first) : nullptr;
      const Layers kept(p, state && n == kTile ? Rows{state, kTile} : scratch);
      const int64_t steps = F * ceil_div(n, kLanes);
      Upcoming out(p.out, first, n, steps), next_x(p.x, first + n, n, steps);
      transpose(samples_of(p.x, first, n), x);
      for_fields(0, F, n, [&](int64_t f, int64_t s, int64_t) GK_LAMBDA {
        out.step();
        fields.squeeze(at(x, f * D, s), at(kept.z, f * G, s), at(kept.z, (F + f) * G, s));
      });
      multiply_into(as_is(w1), kept.z, R, 2 * G * F, n, [=](int64_t r, int64_t s, V v) GK_LAMBDA {
        store(kept.hidden[r] + s, relu(v));
      });
      multiply(as_is(w2), kept.hidden, kept.gates, F * D, R, n);
      for_fields(0, F, n, [&](int64_t f, int64_t s, int64_t) GK_LAMBDA {
        next_x.step();
        fields.normalise(at(x, f * D, s), at(kept.gates, f * D, s));
      });
      store_transposed(x, samples_of(p.out, first, n));
      for (int64_t i = 0; i < size && state && n < kTile; ++i)
        std::copy_n(scratch[i], n, state + i * n);
    }
  });
}

void launch(const SqueezeExcitePlusBackward& p, int threads) {
  const int64_t F = p.x.middle, D = p.x.inner, R = p.w1.rows, G = p.groups, size = Layers::size(p);
  const int64_t tile = std::min(kTile, p.x.rows), step = std::max<int64_t>(1, kChunk / D);
  const int64_t stride = round_up(R, kLanes), weights = (F * D + 2 * G * F) * stride;
  const bool needs_hidden = p.dx.present() || p.dw1.present();
  Matrix w1 = Matrix::copy_of(p.w1), w2 = Matrix::copy_of(p.w2);
  ask_for_huge_pages(p.dx);
  const Tasks tasks = by_tile(p, threads, weights + (2 * F * D + size) * kTile);
  std::vector<RowSums> sums(tasks.count(), RowSums(1, weights));  // dw2, then dw1 transposed
  std::vector<Fields> all_fields(tasks.count(), Fields(p));

  tasks.run([&](int task, int64_t begin, int64_t end) {
    Fields& fields = all_fields[task];
    Matrix x(F * D, tile), dx(F * D, tile), dgates(step * D, tile), dz(2 * G * F, tile);
    Matrix dhidden(R, tile), by_sample(tile, R), scratch(end * kTile > p.x.rows ? size : 0, tile);
    for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
      const int64_t n = std::min(kTile, p.x.rows - first);
      float* state = p.state.row<float>(first * size);
      for (int64_t i = 0; i < size && n < kTile; ++i) std::copy_n(state + i * n, n, scratch[i]);
      const Layers kept(p, n == kTile ? Rows{state, kTile} : scratch);
      const Rows dw2{sums[task].row_for(0), stride}, dw1 = at(dw2, F * D);
      const int64_t steps = F * ceil_div(n, kLanes);
      Upcoming next_x(p.x, first + n, n, steps), next_grad(p.grad, first + n, n, steps);
      Upcoming result(p.dx, first, n, steps);
      Upcoming gates(matrix_in(p.state, first * size, 1, F * D * n, 0), 0, 1, steps / 2 + 1);
      transpose(samples_of(p.x, first, n), x), transpose(samples_of(p.grad, first, n), dx);
      transpose(tensor_of(kept.hidden, R, n), by_sample);
      std::fill(dhidden[0], dhidden[R], 0.f);

      for (int64_t start = 0; start < F; start += step) {
        const int64_t stop = std::min(F, start + step), rows = (stop - start) * D;
        for_fields(start, stop, n, [&](int64_t f, int64_t s, int64_t live) GK_LAMBDA {
          gates.step(), next_x.step(), next_grad.step();
          fields.differentiate(at(x, f * D, s), at(kept.gates, f * D, s), at(dx, f * D, s),
                               at(dgates, (f - start) * D, s), live);
        });
        if (needs_hidden)
          multiply<true>(transposed(at(w2, start * D)), dgates, dhidden, R, rows, n);
        if (p.dw2.present())
          multiply<true>(as_is(dgates), by_sample, at(dw2, start * D), rows, n, R);
      }
      for_fields(0, R, n, [&](int64_t r, int64_t s, int64_t) GK_LAMBDA {
        const V hidden = load(kept.hidden[r] + s);
        store(dhidden[r] + s, activate(Activation::kRelu, hidden, load(dhidden[r] + s)).grad);
      });
      if (p.dw1.present()) {
        transpose(tensor_of(dhidden, R, n), by_sample);
        multiply<true>(as_is(kept.z), by_sample, dw1, 2 * G * F, n, R);
      }
      if (!p.dx.present()) continue;
      multiply(transposed(w1), dhidden, dz, 2 * G * F, R, n);
      for_fields(0, F, n, [&](int64_t f, int64_t s, int64_t) GK_LAMBDA {
        result.step();
        fields.unsqueeze(at(x, f * D, s), at(dz, f * G, s), at(dz, (F + f) * G, s),
                         at(dx, f * D, s));
      });
      store_transposed(dx, samples_of(p.dx, first, n));
    }
  });

  Fields::write_sums(all_fields, p.dnorm_weight, p.dnorm_bias);
  merged(sums).drain([&](int64_t, float* sum) {
    const Rows dw2{sum, stride};
    for (int64_t i = 0; i < p.dw2.rows; ++i) store_row(p.dw2, i, dw2[i]);
    if (p.dw1.present()) store_transposed(at(dw2, F * D), p.dw1);
  });
}

// Up to a vector of one sample's fields.
struct FieldBlock {
  int64_t sample, first, n, F;

  static int64_t count(const Tensor& x) { return x.rows * ceil_div(x.middle, kLanes); }
  FieldBlock(const Tensor& x, int64_t index)
      : sample(index / ceil_div(x.middle, kLanes)),
        first(index % ceil_div(x.middle, kLanes) * kLanes),
        n(std::min<int64_t>(kLanes, x.middle - first)),
        F(x.middle) {}

  // Their part of a tensor with `width` elements for each field. z has two such halves.
  Tensor in(const Tensor& t, int64_t width, int half = 0) const {
    return matrix_in(t, sample * t.stride + (half * F + first) * width, n, width, width);
  }
};

Tasks by_block(const SqueezeExcitePlus& p, int threads) {
  return {threads, FieldBlock::count(p.x), kLanes * p.x.inner};
}

void launch(const SqueezeExcitePlusParts& p, int threads) {
  const int64_t D = p.x.inner, G = p.groups;
  const Fields fields(p);
  by_block(p, threads).run([&](int, int64_t begin, int64_t end) {
    Matrix x(D, kLanes), means(G, kLanes), maxima(G, kLanes);
    for (int64_t i = begin; i < end; ++i) {
      const FieldBlock block(p.x, i);
      transpose(block.in(p.x, D), x);
      fields.squeeze(x, means, maxima);
      store_transposed(means, block.in(p.z, G)), store_transposed(maxima, block.in(p.z, G, 1));
    }
  });
}

void launch(const SqueezeExcitePlusNorm& p, int threads) {
  const int64_t D = p.x.inner;
  ask_for_huge_pages(p.out);
  by_block(p, threads).run([&](int, int64_t begin, int64_t end) {
    Fields fields(p);
    Matrix x(D, kLanes), gates(D, kLanes);
    for (int64_t i = begin; i < end; ++i) {
      const FieldBlock block(p.x, i);
      transpose(block.in(p.x, D), x), transpose(block.in(p.gates, D), gates);
      fields.normalise(x, gates);
      store_transposed(x, block.in(p.out, D));
    }
  });
}

void launch(const SqueezeExcitePlusNormBackward& p, int threads) {
  const int64_t D = p.x.inner, G = p.groups;
  ask_for_huge_pages(p.dgates), ask_for_huge_pages(p.dx);
  const Tasks tasks = by_block(p, threads);
  std::vector<Fields> fields(tasks.count(), Fields(p));
  tasks.run([&](int task, int64_t begin, int64_t end) {
    Matrix x(D, kLanes), gates(D, kLanes), dx(D, kLanes), dgates(D, kLanes);
    Matrix dmeans(G, kLanes), dmaxima(G, kLanes);
    for (int64_t i = begin; i < end; ++i) {
      const FieldBlock block(p.x, i);
      transpose(block.in(p.x, D), x), transpose(block.in(p.gates, D), gates);
      transpose(block.in(p.grad, D), dx);
      fields[task].differentiate(x, gates, dx, dgates, block.n);
      if (p.dgates.present()) store_transposed(dgates, block.in(p.dgates, D));
      if (!p.dx.present()) continue;
      transpose(block.in(p.dz, G), dmeans), transpose(block.in(p.dz, G, 1), dmaxima);
      fields[task].unsqueeze(x, dmeans, dmaxima, dx);
      store_transposed(dx, block.in(p.dx, D));
    }
  });
  Fields::write_sums(fields, p.weight_sums, p.bias_sums);
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(SqueezeExcitePlusForward, launch)
GK_EXPORT_KERNEL(SqueezeExcitePlusBackward, launch)
GK_EXPORT_KERNEL(SqueezeExcitePlusParts, launch)
GK_EXPORT_KERNEL(SqueezeExcitePlusNorm, launch)
GK_EXPORT_KERNEL(SqueezeExcitePlusNormBackward, launch)
