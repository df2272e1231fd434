// MultiFS's penalties. A tile of the table is transposed, so that lanes run along its rows and each
// row's running sums are plain vector additions, at any K.
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int kRows = 2 * kLanes;
constexpr int kTilesPerSum = 64;  // then float32 sums move into float64 ones

template <int Part>
struct Interleave {
  static constexpr int32_t of(int32_t lane) {
    return Part * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
  }
};

template <int Part>
struct Deinterleave {
  static constexpr int32_t of(int32_t lane) { return 2 * lane + Part; }
};

// kRows rows of C columns. Transposed, column c is vectors 2c and 2c + 1.
//
// Interleaving the two halves of n numbers moves number i to 2i mod (n - 1). Doing so log2(kRows)
// times transposes them, whatever C is.
class Tile {
 public:
  explicit Tile(int64_t columns) : C_(columns), values_(kRows * C_), spare_(kRows * C_) {}

  GK_INLINE V* columns_of(const Tensor& t, int64_t first, int64_t n) {
    V *from = vectors(values_), *to = vectors(spare_);
    if (t.contiguous() && n == kRows) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < 2 * C_; ++i) from[i] = load_ahead(t, first * C_ + i * kLanes, Full{});
    } else {
      for (int64_t r = 0; r < n; ++r) load_row(t, first + r, values_ + r * C_);
    }
    for (int rows = 1; rows < kRows; rows *= 2, std::swap(from, to)) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < C_; ++i) {
        const V a = from[i], b = from[C_ + i];
        to[2 * i] = shuffle<Interleave<0>>(a, b), to[2 * i + 1] = shuffle<Interleave<1>>(a, b);
      }
    }
    return from;
  }

  // Takes what columns_of returned.
  GK_INLINE void write_rows(V* from, Result result, int64_t first, int64_t n) {
    V* to = vectors(from == vectors(values_) ? spare_ : values_);
    for (int rows = 1; rows < kRows; rows *= 2, std::swap(from, to)) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < C_; ++i) {
        const V a = from[2 * i], b = from[2 * i + 1];
        to[i] = shuffle<Deinterleave<0>>(a, b), to[C_ + i] = shuffle<Deinterleave<1>>(a, b);
      }
    }
    for_lanes(n * C_, [&](int64_t i, auto lanes)
                          GK_LAMBDA { result.put(first * C_ + i, from[i / kLanes], lanes); });
  }

 private:
  static V* vectors(float* floats) { return reinterpret_cast<V*>(floats); }

  int64_t C_;
  Floats values_, spare_;
};

void launch(const GatePenaltiesForward& p, int threads) {
  const int64_t C = p.gates.width(), rows = p.gates.rows;
  const Tasks tasks(threads, ceil_div(rows, kRows), kRows * C);
  std::vector<std::vector<double>> parts(tasks.count());  // each column's sum, then the products'

  tasks.run([&, C, rows](int task, int64_t begin, int64_t end) {
    const Tensor gates = p.gates;
    const float temperature = element(p.temperature, 0);
    Tile tile(C);
    std::vector<V> sums(C + 1);
    std::vector<double> totals(C + 1);
    for (int64_t t = begin; t < end; ++t) {
      const int64_t n = std::min<int64_t>(kRows, rows - t * kRows);
      const V* logits = tile.columns_of(gates, t * kRows, n);
      V earlier[2] = {}, products[2] = {};
      for (int64_t c = 0; c < C; ++c) {
        V g[2];
#pragma GCC unroll 2
        for (int h = 0; h < 2; ++h) {
          g[h] = sigmoid(temperature * logits[2 * c + h]).value;
          if (n < kRows) g[h] = or_else(g[h], Tail{int(n) - h * kLanes}, V{});
          if (c > 1) products[h] = fused(g[h], earlier[h], products[h]);
          if (c > 0) earlier[h] += g[h];
        }
        sums[c] += g[0] + g[1];
      }
      sums[C] += products[0] + products[1];
      if ((t + 1) % kTilesPerSum && t + 1 < end) continue;
      for (int64_t c = 0; c <= C; ++c) {
        for (int lane = 0; lane < kLanes; ++lane) totals[c] += sums[c][lane];
        sums[c] = V{};
      }
    }
    parts[task] = std::move(totals);
  });

  for (int64_t c = 0; c <= C; ++c) {
    double total = 0;
    for (const auto& part : parts) total += part[c];
    if (c < C) *p.l1.row<float>(c) = float(total * std::abs(p.scale));
    if (c == C) *p.orthogonality.row<float>(0) = float(total * p.scale * p.scale);
  }
}

void launch(const GatePenaltiesBackward& p, int threads) {
  const int64_t C = p.gates.width(), rows = p.gates.rows;
  const Result dgates(p.dgates, kLanes);
  Tasks(threads, ceil_div(rows, kRows), kRows * C)
      .run([&, C, rows](int, int64_t begin, int64_t end) {
        const Tensor gates = p.gates;
        const float temperature = element(p.temperature, 0);
        const float per_product = element(p.grad_orthogonality, 0) * p.scale * p.scale;
        Floats per_gate(C);
        for (int64_t c = 0; c < C; ++c) per_gate[c] = element(p.grad_l1, c) * std::abs(p.scale);
        Tile tile(C);
        std::vector<V> g(2 * C), before(2 * C);
        for (int64_t t = begin; t < end; ++t) {
          const int64_t n = std::min<int64_t>(kRows, rows - t * kRows);
          V* values = tile.columns_of(gates, t * kRows, n);
          V earlier[2] = {}, later[2] = {};
          for (int64_t c = 0; c < C; ++c) {
#pragma GCC unroll 2
            for (int h = 0; h < 2; ++h) {
              const Sloped s = sigmoid(temperature * values[2 * c + h]);
              values[2 * c + h] = temperature * s.slope;
              g[2 * c + h] = s.value, before[2 * c + h] = earlier[h];
              if (c > 0) earlier[h] += s.value;
            }
          }
          for (int64_t c = C - 1; c > 0; --c) {
#pragma GCC unroll 2
            for (int h = 0; h < 2; ++h) {
              const V others = before[2 * c + h] + later[h];
              values[2 * c + h] *= fused(splat(per_product), others, splat(per_gate[c]));
              later[h] += g[2 * c + h];
            }
          }
          values[0] *= per_gate[0], values[1] *= per_gate[0];
          tile.write_rows(values, dgates, t * kRows, n);
        }
      });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(GatePenaltiesForward, launch);
GK_EXPORT_KERNEL(GatePenaltiesBackward, launch);
