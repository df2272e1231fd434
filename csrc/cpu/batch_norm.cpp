// BatchNorm whose sums over the rows are in float64. Each pass reads its inputs twice: once for
// those sums, and once to write its result.
#include "params/batch_norm.h"

#include <cmath>

#include "cpu/entry.h"
#include "cpu/memory.h"

namespace gatekern::GK_TARGET {
namespace {

// Half of a V, widened, fills one register.
using Doubles = double __attribute__((vector_size(4 * kLanes)));
using HalfVector = float __attribute__((vector_size(2 * kLanes)));

GK_INLINE Doubles widened(V v, int half) {
  return __builtin_convertvector(
      read<HalfVector>(reinterpret_cast<const float*>(&v) + half * kLanes / 2, Full{}), Doubles);
}

struct Sums {
  std::vector<double> plain, products;  // of a, and of a * b
};

// Sums a and a * b down each column, where (a, b) = terms(row, column, lanes, half).
template <class Terms>
Sums column_sums(const Tensor& x, int threads, Terms terms) {
  constexpr int64_t kRows = 8;  // are added in registers
  const size_t width = size_t(round_up(x.width(), kLanes));
  const Tasks tasks(threads, x.rows, x.width(), x.rows / 32);
  std::vector<Sums> parts(size_t(tasks.count()));
  tasks.run([&](int task, int64_t begin, int64_t end) {
    Sums own{std::vector<double>(width), std::vector<double>(width)};
    for (int64_t first = begin; first < end; first += kRows) {
      for_lanes(x.width(), [&, terms](int64_t i, auto lanes) GK_LAMBDA {
        Doubles plain[2], products[2];
        std::memcpy(plain, &own.plain[size_t(i)], sizeof plain);
        std::memcpy(products, &own.products[size_t(i)], sizeof products);
        for (int64_t row = first; row < std::min(first + kRows, end); ++row) {
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            const auto [a, b] = terms(row, i, lanes, half);
            plain[half] += a, products[half] += a * b;
          }
        }
        std::memcpy(&own.plain[size_t(i)], plain, sizeof plain);
        std::memcpy(&own.products[size_t(i)], products, sizeof products);
      });
    }
    parts[size_t(task)] = std::move(own);
  });
  Sums& all = parts[0];
  for (auto part = parts.begin() + 1; part < parts.end(); ++part) {
    for (size_t i = 0; i < width; ++i)
      all.plain[i] += part->plain[i], all.products[i] += part->products[i];
  }
  return std::move(all);
}

struct Factors {
  Doubles a, b;
};

// Fills `to` with value(row, column, lanes).
template <class T, class Value>
void write_rows(const Tensor& to, int threads, Value value) {
  ask_for_huge_pages(to);
  Tasks(threads, to.rows, to.width()).run([to, value](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for_lanes(to.width(), [&](int64_t i, auto lanes) GK_LAMBDA {
        store(to.row<T>(row) + i, value(row, i, lanes), lanes);
      });
    }
  });
}

template <class T>
void forward(const BatchNormForward& p, int threads) {
  const Tensor x = p.x;
  const int64_t width = x.width();
  // Values are taken relative to the first row, so that a large mean cancels nothing.
  const Sums sums =
      column_sums(x, threads, [x](int64_t row, int64_t i, auto lanes, int half) GK_LAMBDA {
        const Doubles d = widened(load_ahead<T>(x, row * x.stride + i, lanes), half) -
                          widened(load(x.row<T>(0) + i, lanes), half);
        return Factors{d, d};
      });
  Floats means(width), scales(width), biases(width);
  for (int64_t i = 0; i < width; ++i) {
    const double offset = sums.plain[size_t(i)] / double(x.rows), mean = element(x, 0, i) + offset;
    const double variance = sums.products[size_t(i)] / double(x.rows) - offset * offset;
    const double scale = element(p.weight, i) / std::sqrt(variance + p.eps);
    means[i] = float(mean), scales[i] = float(scale);
    biases[i] = float(element(p.bias, i) - (mean - means[i]) * scale);
    for (const Tensor& t : {p.moments, p.state})
      t.row<float>(0)[i] = float(mean), t.row<float>(1)[i] = float(variance);
  }
  const float *mean = means, *scale = scales, *bias = biases;
  write_rows<T>(p.out, threads, [=](int64_t row, int64_t i, auto lanes) GK_LAMBDA {
    return fused(load(x.row<T>(row) + i, lanes) - load(mean + i), load(scale + i), load(bias + i));
  });
}

// With c = x - mean and s = 1 / sqrt(variance + eps),
// dx = weight s (grad - mean(grad) - c s^2 mean(grad c)).
template <class T>
void backward(const BatchNormBackward& p, int threads) {
  const Tensor x = p.x, grad = p.grad;
  const int64_t width = x.width();
  const float* mean = p.state.row<float>(0);
  const Sums sums =
      column_sums(x, threads, [=](int64_t row, int64_t i, auto lanes, int half) GK_LAMBDA {
        const V centred = load_ahead<T>(x, row * x.stride + i, lanes) - load(mean + i, lanes);
        return Factors{widened(load_ahead<T>(grad, row * grad.stride + i, lanes), half),
                       widened(centred, half)};
      });
  Floats scales(width), shifts(width), slopes(width);
  for (int64_t i = 0; i < width; ++i) {
    const double s = 1 / std::sqrt(double(p.state.row<float>(1)[i]) + p.eps);
    const double of_grad = sums.plain[size_t(i)], of_products = sums.products[size_t(i)];
    scales[i] = float(element(p.weight, i) * s), shifts[i] = float(of_grad / double(x.rows));
    slopes[i] = float(-s * s * of_products / double(x.rows));
    if (p.dweight.present()) store(p.dweight, i, splat(float(of_products * s)), Tail{1});
    if (p.dbias.present()) store(p.dbias, i, splat(float(of_grad)), Tail{1});
  }
  if (!p.dx.present()) return;
  const float *scale = scales, *shift = shifts, *slope = slopes;
  write_rows<T>(p.dx, threads, [=](int64_t row, int64_t i, auto lanes) GK_LAMBDA {
    const V centred = load(x.row<T>(row) + i, lanes) - load(mean + i, lanes);
    const V g = load(grad.row<T>(row) + i, lanes) - load(shift + i);
    return fused(centred, load(slope + i), g) * load(scale + i);
  });
}

void launch(const BatchNormForward& p, int threads) {
  with_element_type(p.x, [&](auto type) { forward<decltype(type)>(p, threads); });
}

void launch(const BatchNormBackward& p, int threads) {
  with_element_type(p.x, [&](auto type) { backward<decltype(type)>(p, threads); });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(BatchNormForward, launch)
GK_EXPORT_KERNEL(BatchNormBackward, launch)
