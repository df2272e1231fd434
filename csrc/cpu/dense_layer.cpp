// A dense layer's passes. Each product takes the cheapest of three routes.
//
// - BLAS multiplies everything. That is left to the caller.
// - The skipping routines leave out the zeros that a ReLU made, in x or in the gradient.
// - The repeats' routines serve a layer on embeddings, where a block of x's columns has few
//   distinct rows in a batch. They multiply each of those once.
//
// The unit of cost is one float32 multiply-add of BLAS, and the constants were fitted on AVX2.
// Every route divides among the threads, so the choice does not depend on their number. It is made
// here and not in Python, because on many cores each return to Python takes as long as a product.
#include "params/dense_layer.h"

#include <cmath>
#include <memory>
#include <numeric>

#include "cpu/blocks.h"
#include "cpu/columns.h"
#include "cpu/dense_routes.h"
#include "cpu/entry.h"
#include "cpu/epilogue.h"
#include "cpu/nonzeros.h"
#include "cpu/row_sums.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kSample = 32;  // rows, whose zeros show whether counting them all is worthwhile
constexpr double kPerNonZero = 1.1;  // multiplying one non-zero value into one column of the result
constexpr double kPerLive = 0.15;    // passing over one value of a column that is not all zeros
constexpr double kPerWeight = 48;    // laying out one weight
constexpr double kPerValue = 16;     // gathering one value of an operand

constexpr int64_t kHashedSample = 128;  // rows, whose repeats show whether to number them all
constexpr double kPerTerm = 4;          // adding a distinct row's product to a sample
constexpr double kPerDistinct = 2 * kBlockColumns;  // making that product
constexpr double kPerHashedValue = 40;

// n rows of t, from `first` on and `step` apart. An absent tensor stays absent.
Tensor rows_of(const Tensor& t, int64_t first, int64_t n, int64_t step = 1) {
  return t.present() ? matrix_in(t, first * t.stride, n, t.width(), step * t.stride) : t;
}

// The cost of skipping zeros, for a batch as sparse as `a` and a result of so many columns.
double by_zeros(const DenseFactors& p, const Counted& a, int64_t columns) {
  const double rows = double(p.x.rows), live = double(a.live);
  const double each = kPerNonZero * double(a.nonzeros) / double(a.values.rows) + kPerLive * live;
  return p.factors.zeros * ((each * rows + kPerWeight * live) * double(columns) +
                            kPerValue * rows * double(a.values.width() + columns));
}

// Subnormal float32 results are slow, and only our routines flush them.
double by_blas(const DenseFactors& p, bool tiny) {
  if (tiny && p.x.dtype == DType::kFloat32) return INFINITY;
  return p.factors.blas * double(p.x.rows) * double(p.weight.numel());
}

// x in parts, with the distinct rows of each of its blocks numbered.
class Repeating {
 public:
  // It has no parts if few rows repeat, or if so few units cannot repay finding them.
  Repeating(const DenseFactors& p, int64_t units, int threads) : p_(p), units_(units) {
    if (p.rectified || double(units) < 2 * kPerHashedValue * p.factors.repeats) return;
    const int64_t batch = p.x.rows, parts = ceil_div(batch, p.part_rows);
    Numbering all = p.numbering;
    const bool hashes = !all.codes.present();
    if (hashes) {
      const int64_t blocks = ceil_div(p.x.width(), kBlockColumns);
      hashed_.reset(new int32_t[size_t(blocks * (batch + parts))]);
      all = {{&hashed_[0], DType::kInt32, blocks, batch, 1, batch},
             {&hashed_[size_t(blocks * batch)], DType::kInt32, parts, blocks, 1, blocks}};
      *p.ran.row<int32_t>(0) |= kNumberBlocks;
      if (batch >= 2 * kHashedSample && !sample_repeats(part(all, 0, 0, kHashedSample))) return;
    }
    for (int64_t i = 0, size = ceil_div(batch, parts); i * size < batch; ++i) {
      parts_.push_back(part(all, i, i * size, std::min(size, batch - i * size)));
      if (hashes) run(NumberBlocks{parts_.back().x, parts_.back().numbering}, threads);
    }
  }

  // Judged by the batch's first part.
  double cost() const {
    if (parts_.empty()) return INFINITY;
    const Repeats& first = parts_[0];
    const double rows = double(first.x.rows);
    double each = 0;
    for (int64_t i = 0; i < first.numbering.counts.rows; ++i) {
      const int64_t n = first.numbering.counts.index(i);
      each +=
          n > first.most ? 1.3 * kBlockColumns * rows : kPerTerm * rows + kPerDistinct * double(n);
    }
    return p_.factors.repeats * (each * double(round_up(units_, kSliceUnits) * p_.x.rows) / rows +
                                 kPerHashedValue * double(p_.x.numel()));
  }

  // Calls f(part, its first sample).
  template <class F>
  void each(F f) const {
    for (size_t i = 0; i < parts_.size(); ++i) f(parts_[i], int64_t(i) * parts_[0].x.rows);
  }

 private:
  // A block in which over half of the rows are distinct is multiplied for each sample.
  Repeats part(const Numbering& all, int64_t index, int64_t first, int64_t n) const {
    const int64_t blocks = all.codes.rows;
    return {rows_of(p_.x, first, n),
            {matrix_in(all.codes, first, blocks, n, all.codes.stride),
             matrix_in(all.counts, index * all.counts.stride, blocks, 1, 1)},
            n / 2};
  }

  static bool sample_repeats(const Repeats& sample) {
    run(NumberBlocks{sample.x, sample.numbering}, 1);
    const int32_t* counts = sample.numbering.counts.row<int32_t>(0);
    const int64_t blocks = sample.numbering.counts.rows;
    return std::accumulate(counts, counts + blocks, 0.0) <= 0.97 * double(kHashedSample * blocks);
  }

  const DenseFactors& p_;
  int64_t units_;
  std::unique_ptr<int32_t[]> hashed_;
  std::vector<Repeats> parts_;
};

// A layer of one unit, such as a model's last, has nothing to skip. But BLAS runs it on one thread.
void one_unit_product(const DenseProduct& p, int threads) {
  const Operand x{p.x, {}, {}};
  Floats weight(p.x.width());
  load_row(p.weight, 0, weight);
  Tasks(threads, p.x.rows, p.x.width() / 2 + 1).run([&](int, int64_t begin, int64_t end) {
    const FlushSubnormals flush;
    float dots[kLanes];
    for (int64_t first = begin; first < end; first += kLanes) {
      const int64_t n = std::min<int64_t>(kLanes, end - first);
      reduce_rows(n, ManyVectors{p.x.width()}, dots, Sum{},
                  [&](int64_t r, int64_t i, auto lanes)
                      GK_LAMBDA { return OperandRow(x, first + r)(i, lanes) * load(weight + i); });
      for (int64_t r = 0; r < n; ++r)
        finish_row(p.then, first + r, 0, 1,
                   [&](int64_t, auto) GK_LAMBDA { return splat(dots[r]); });
    }
  });
}

void one_unit_gradients(const DenseGradients& p, int threads) {
  const Operand x{p.x, {}, {}}, grad{p.grad, p.fired, {}};
  const int64_t width = p.x.width();
  Floats weight(width);
  load_row(p.weight, 0, weight);
  const Tasks tasks(threads, p.x.rows, width, p.x.rows / 32);
  std::vector<RowSums> sums(size_t(tasks.count()), RowSums(1, width));
  tasks.run([&](int task, int64_t begin, int64_t end) {
    const FlushSubnormals flush;
    const Tensor dx = p.dx;
    for (int64_t b = begin; b < end; ++b) {
      const V g = splat(OperandRow(grad, b)(0, Tail{1})[0]);
      const OperandRow from(x, b);
      float* sum = sums[size_t(task)].row_for(0);
      for_lanes(width, [&](int64_t i, auto lanes) GK_LAMBDA {
        add_to(sum + i, g * from(i, lanes));
        if (dx.present()) store(dx, b * dx.stride + i, g * load(weight + i), lanes);
      });
    }
  });
  if (p.dweight.present())
    merged(sums).drain([&](int64_t, float* sum) { store_row(p.dweight, 0, sum); });
}

void launch(const DenseProduct& p, int threads) {
  int32_t& ran = *p.ran.row<int32_t>(0) = 0;
  const int64_t units = p.weight.rows, step = std::max<int64_t>(1, p.x.rows / kSample);
  if (units == 1) {
    ran |= kOneUnitProduct;
    return one_unit_product(p, threads);
  }
  const Tensor some = rows_of(p.x, 0, ceil_div(p.x.rows, step), step);
  const Counted sample = count({{some, {}, {}}, {}, {}}, {}, 1);
  const double zeros = by_zeros(p, sample, units), blas = by_blas(p, sample.tiny);
  if (const Repeating repeating(p, units, threads); repeating.cost() < std::min(zeros, blas)) {
    ran |= kRepeatsProduct;
    return repeating.each([&](const Repeats& part, int64_t first) {
      const int64_t n = part.x.rows;
      const Epilogue then{p.then.bias, rows_of(p.then.out, first, n),
                          rows_of(p.then.fired, first, n)};
      run(RepeatsProduct{part, p.weight, then}, threads);
    });
  }
  if (zeros >= blas) return;
  const Counted x = count({{p.x, {}, {}}, {}, {}}, p.weight, threads);
  if (!x.beside_finite) return;
  ran |= kSkippingProduct;
  run(SkippingProduct{x.operand(), p.weight, true, {}, p.then}, threads);
}

// Returns the routine that wrote dweight, or 0 if BLAS would be faster.
int32_t write_dweight(const DenseGradients& p, const Counted& x, const Counted& dh, int threads) {
  const double by_dh = by_zeros(p, dh, x.live), by_x = by_zeros(p, x, dh.live);
  const double blas = by_blas(p, x.tiny || dh.tiny), best = std::min({by_dh, by_x, blas});
  if (const Repeating repeating(p, dh.live, threads); repeating.cost() < best) {
    fill_with_zeros(p.dweight, threads);
    repeating.each([&](const Repeats& part, int64_t first) {
      const int64_t n = part.x.rows;
      const Operand own{rows_of(p.grad, first, n), rows_of(p.fired, first, n), dh.operand().counts};
      run(RepeatsSum{part, own, p.dweight}, threads);
    });
    return kRepeatsSum;
  }
  if (blas < std::min(by_dh, by_x)) return 0;
  by_dh <= by_x ? run(SkippingSum{dh.operand(), x.operand(), false, p.dweight}, threads)
                : run(SkippingSum{x.operand(), dh.operand(), true, p.dweight}, threads);
  return kSkippingSum;
}

void launch(const DenseGradients& p, int threads) {
  int32_t& ran = *p.ran.row<int32_t>(0) = 0;
  const Counted dh = count({{p.grad, p.fired, {}}, p.dbias, {}}, p.weight, threads);
  if (p.weight.rows == 1) {
    ran |= kOneUnitProduct | kOneUnitSum;
    return one_unit_gradients(p, threads);
  }
  if (!dh.finite || !(p.dx.present() || p.dweight.present())) return;
  const Counted x = count({{p.x, {}, {}}, {}, {}}, {}, threads);
  const int64_t columns = p.rectified ? x.live : p.x.width();
  if (p.dx.present() && dh.beside_finite && by_zeros(p, dh, columns) < by_blas(p, dh.tiny)) {
    const Tensor wanted = p.rectified ? x.operand().counts : Tensor{};
    run(SkippingProduct{dh.operand(), p.weight, false, wanted, {{}, p.dx, {}}}, threads);
    ran |= kSkippingProduct;
  }
  if (p.dweight.present() && x.finite) ran |= write_dweight(p, x, dh, threads);
}

void launch(const FinishProduct& p, int threads) {
  const Operand product{p.then.out, {}, {}};
  const int64_t width = p.then.out.width();
  Tasks(threads, p.then.out.rows, width).run([&](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      finish_row(p.then, row, 0, width, OperandRow(product, row));
  });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(DenseProduct, launch)
GK_EXPORT_KERNEL(DenseGradients, launch)
GK_EXPORT_KERNEL(FinishProduct, launch)
