// The gate's kernels go a sample at a time, and threads share out samples. So tiny samples are
// joined into longer ones, and a lone sample is cut up.
#pragma once

#include <memory>
#include <numeric>

#include "cpu/memory.h"
#include "params/gate_multiply.h"

namespace gatekern::GK_TARGET {

// One pass's tensors. `result` is out or dh. Forward has no grad and no dz.
struct GatePass : GateMultiply {
  Tensor result, grad, dz;

  template <class F>
  void like_h(F&& f) {
    f(h), f(result), f(grad);
  }
  template <class F>
  void like_z(F&& f) {
    f(z), f(dz);
  }
};

// Makes a contiguous tensor [rows, middle, inner], from its element `first` on.
inline auto viewed_as(int64_t first, int64_t rows, int64_t middle, int64_t inner) {
  return [=](Tensor& t) {
    if (!t.present()) return;
    t = {static_cast<char*>(t.data) + first * t.item_size(),
         t.dtype,
         rows,
         middle,
         inner,
         middle * inner};
  };
}

// Points t at a contiguous copy, which lasts as long as the result.
inline std::unique_ptr<char[]> make_contiguous(Tensor& t, int threads) {
  if (t.contiguous()) return nullptr;
  std::unique_ptr<char[]> copy(new char[size_t(t.numel() * t.item_size())]);
  with_element_type(t, [&](auto type) {
    using T = decltype(type);
    Tasks(threads, t.rows, t.width()).run([from = t, &copy](int, int64_t begin, int64_t end) {
      T* to = reinterpret_cast<T*>(copy.get());
      for (int64_t first = begin, width = from.width(); first < end; first += 256) {
        for (int64_t i = 0, last = std::min(first + 256, end); i < width; ++i) {
          for (int64_t row = first; row < last; ++row) to[row * width + i] = from.row<T>(row)[i];
        }
      }
    });
  });
  t.data = copy.get(), t.stride = t.width();
  return copy;
}

constexpr int64_t kLongSample = 512;  // elements

// The gates repeat every `period` elements. The kernel meets them repeated to fill a long sample.
template <class Kernel>
void with_repeated_gates(const GatePass& p, int64_t period, Kernel& kernel) {
  const int64_t n = p.h.numel(), gates = p.z.width(), each = period / gates;
  const int64_t length = round_up(kLongSample, std::lcm(period, int64_t{kLanes}));
  Floats z(length), dz(length), totals(gates);
  for (int64_t i = 0; i < length; ++i)
    z[i] = i < period ? element(p.z, 0, i / each) : z[i - period];
  std::vector<double> sums(size_t(period), 0);
  const auto run = [&](int64_t first, int64_t rows, int64_t width) {
    if (!rows || !width) return;
    GatePass part = p;
    part.like_h(viewed_as(first, rows, 1, width));
    part.z = {z, DType::kFloat32, 1, 1, width, width};
    if (p.dz.present()) part.dz = {dz, DType::kFloat32, 1, 1, width, width};
    kernel(part);
    for (int64_t i = 0; i < width && p.dz.present(); i += period) {
      for (int64_t k = 0; k < period; ++k) sums[k] += dz[i + k];
    }
  };
  run(0, n / length, length);
  run(n / length * length, 1, n % length);
  if (!p.dz.present()) return;
  for (int64_t j = 0; j < gates; ++j)
    totals[j] = float(std::accumulate(&sums[j * each], &sums[j * each] + each, 0.0));
  store_row(p.dz, 0, totals);
}

// Each line has a gate of its own, so where one sample ends makes no difference.
template <class Kernel>
void with_joined_lines(const GatePass& p, Kernel& kernel) {
  const int64_t lines = p.z.numel(), length = p.h.numel() / lines, count = 16 * kLanes;
  const auto run = [&](int64_t first, int64_t rows, int64_t middle) {
    if (!rows || !middle) return;
    GatePass part = p;
    part.like_h(viewed_as(first * length, rows, middle, length));
    part.like_z(viewed_as(first, rows, middle, 1));
    kernel(part);
  };
  run(0, lines / count, count);
  run(lines / count * count, 1, lines % count);
}

// Calls kernel(pass) once or twice, to the same effect as kernel(p).
template <class Kernel>
void regrouped(GatePass p, int threads, Kernel kernel) {
  if (p.h.numel() < 4 * kLongSample) return kernel(p);
  if (p.h.rows == 1 && !p.group.present()) {
    p.like_z(viewed_as(0, p.z.middle, 1, p.z.inner));
    p.like_h(viewed_as(0, p.h.middle, 1, p.h.inner));
  }
  std::unique_ptr<char[]> copies[3];
  if (p.h.width() < 16) {
    copies[0] = make_contiguous(p.h, threads), copies[1] = make_contiguous(p.grad, threads);
    if (!p.shares_rows()) copies[2] = make_contiguous(p.z, threads);
  }
  if (p.group.present() || !p.h.contiguous() || !p.grad.contiguous()) return kernel(p);

  const bool by_line = p.spread() == Spread::kOverInner;
  const int64_t period = by_line && p.z.width() > 1 ? p.h.width() : p.z.width();
  if (p.shares_rows() && period < 128) return with_repeated_gates(p, period, kernel);
  if (!p.shares_rows() && by_line && p.h.width() < 256 && p.z.contiguous())
    return with_joined_lines(p, kernel);
  kernel(p);
}

}  // namespace gatekern::GK_TARGET
