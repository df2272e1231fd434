// A dense layer's three products, without the columns and the single values that are zero.
#include "cpu/blocks.h"
#include "cpu/columns.h"
#include "cpu/dense_routes.h"
#include "cpu/epilogue.h"
#include "cpu/sharing.h"
#include "cpu/skipping.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int64_t kTileRows = 192;  // of a product, which share each panel while it is in cache
constexpr int64_t kFewestTileRows = 48;
constexpr int64_t kAllTiles = 4 << 20;      // floats that all tasks' tiles of a product may hold
constexpr int64_t kCachedFloats = 1 << 16;  // stay in the second-level cache beside other work

// The part of b that the product reads.
Panels panels_of(const SkippingProduct& p, const Columns& inner, const Columns& outer,
                 int threads) {
  Panels panels(inner.size(), outer.size());
  const Operand b{p.b, {}, {}};
  if (!p.transposed) {
    Tasks(threads, inner.size(), p.b.width()).run([&](int, int64_t begin, int64_t end) {
      Floats packed(outer.size() + kLanes);
      for (int64_t k = begin; k < end; ++k)
        outer.gather({b, inner[k]}, packed), panels.set_row(k, packed);
    });
    return panels;
  }
  Tasks(threads, panels.slices.vectors, p.b.width() * kLanes)
      .run([&](int, int64_t begin, int64_t end) {
        Matrix packed = scratch(kLanes, inner.size());
        for (int64_t first = begin * kLanes, s = 0; first < end * kLanes; first += kLanes) {
          while (panels.slices.first(s + 1) <= first) ++s;
          const int64_t rows = std::min<int64_t>(kLanes, outer.size() - first);
          for (int64_t j = 0; j < rows; ++j) inner.gather({b, outer[first + j]}, packed[j]);
          transpose(tensor_of(packed, rows, inner.size()),
                    at(panels.slice(s), 0, first - panels.slices.first(s)));
        }
      });
  return panels;
}

// What each vector of an operand's columns costs: `each` for every column that is not all zeros,
// and with `by_value`, 1 for every non-zero value.
std::vector<int64_t> costs_of(const Operand& a, int64_t each, bool by_value) {
  std::vector<int64_t> costs(size_t(ceil_div(a.values.width(), kLanes)));
  for (int64_t i = 0; i < a.values.width(); ++i) {
    if (const int64_t count = a.counts.index(i))
      costs[size_t(i / kLanes)] += each + by_value * count;
  }
  return costs;
}

// A tile of a^T b, summed over some of the samples. It holds only live rows and columns.
class PartialSum {
 public:
  PartialSum(const SkippingSum& p, Range rows, Range columns, Range samples)
      : p_(p),
        rows_(rows),
        columns_(columns),
        units_(p.a.counts, rows.begin, rows.end),
        outer_(p.b.counts, columns.begin, columns.end),
        total_(scratch(units_.size(), outer_.size())) {
    if (!units_.size() || !outer_.size()) return;
    // A piece is a running sum of one term for each kDepth samples.
    constexpr int64_t kPiece = 4 * kTermsPerPiece * kDepth;
    sum(p, {samples.begin, std::min(samples.begin + kPiece, samples.end)}, total_);
    Matrix piece = scratch(samples.size() > kPiece ? units_.size() : 0, outer_.size());
    for (int64_t first = samples.begin + kPiece; first < samples.end; first += kPiece) {
      sum(p, {first, std::min(first + kPiece, samples.end)}, piece);
      for (int64_t r = 0; r < units_.size(); ++r) add_row(r, piece[r]);
    }
  }

  // Adds up `count` sums of one tile, and writes share number `index` of the tile's rows.
  static void finish(std::unique_ptr<PartialSum>* parts, int64_t count, int64_t index) {
    PartialSum& all = *parts[0];
    const SkippingSum& p = all.p_;
    const Range own = part_of(all.rows_.size(), count, index, kLanes), columns = all.columns_;
    const int64_t end = all.rows_.begin + own.end, width = columns.size(), stride = p.out.stride;
    Matrix block = scratch(kLanes, width);
    for (int64_t first = all.rows_.begin + own.begin, r = 0; first < end; first += kLanes) {
      const int64_t rows = std::min<int64_t>(kLanes, end - first);
      for (int64_t row = first; row < first + rows; ++row) {
        while (r < all.units_.size() && all.units_[r] < row) ++r;
        const bool live = r < all.units_.size() && all.units_[r] == row;
        for (int64_t k = 1; live && k < count; ++k) all.add_row(r, parts[k]->total_[r]);
        for (int64_t i = 0; i < width; i += kLanes)
          store(block[row - first] + i, live ? all.outer_.spread(all.total_[r], i) : V{});
      }
      if (p.transposed) {
        store_transposed(block,
                         matrix_in(p.out, columns.begin * stride + first, width, rows, stride));
      } else {
        store_block(block, matrix_in(p.out, first * stride + columns.begin, rows, width, stride));
      }
    }
  }

 private:
  GK_INLINE void add_row(int64_t r, const float* from) {
    for (int64_t i = 0; i < outer_.size(); i += kLanes) add_to(total_[r] + i, load(from + i));
  }

  void sum(const SkippingSum& p, Range samples, Rows to) const {
    const int64_t rows = units_.size();
    // A sum that the cache cannot hold takes more samples each time that it passes through.
    const int64_t step = rows * outer_.size() > kCachedFloats ? 4 * kDepth : kDepth;
    Matrix gathered = scratch(kDepth, rows), turned = scratch(kLanes, kDepth);
    NonZeros left(rows, step);
    Panels panels(step, outer_.size());
    Floats packed(outer_.size() + kLanes);
    for (int64_t first = samples.begin; first < samples.end; first += step) {
      const int64_t depth = std::min(step, samples.end - first);
      for (int64_t start = 0; start < depth; start += kDepth) {
        const int64_t n = std::min(kDepth, depth - start);
        for (int64_t k = 0; k < n; ++k) {
          const int64_t sample = first + start + k;
          units_.prefetch(p.a, sample + kRowsAhead), outer_.prefetch(p.b, sample + kRowsAhead);
          units_.gather({p.a, sample}, gathered[k]);
          outer_.gather({p.b, sample}, packed);
          panels.set_row(start + k, packed);
        }
        for (int64_t row = 0; row < rows; row += kLanes) {
          transpose(tensor_of(at(gathered, 0, row), n, kLanes), turned);
          for (int64_t r = 0; r < std::min<int64_t>(kLanes, rows - row); ++r)
            left.set_row(row + r, turned[r], n, start);
        }
      }
      left.multiply(rows, depth, panels, to, first > samples.begin);
    }
  }

  static constexpr int64_t kRowsAhead = 4;

  const SkippingSum& p_;
  Range rows_, columns_;
  Columns units_, outer_;
  Matrix total_;
};

}  // namespace

void run(const SkippingProduct& p, int threads) {
  const Tensor& a = p.a.values;
  const Columns inner(p.a.counts, 0, a.width()), outer(p.wanted, 0, p.then.out.width());
  const int64_t depth = inner.size();
  Panels panels = panels_of(p, inner, outer, threads);
  ask_for_huge_pages(p.then.out);
  const Tasks tasks(threads, a.rows, a.width() + p.then.out.width());
  const int64_t fitting = kAllTiles / (tasks.count() * (depth + outer.size() + 1));
  const int64_t most_rows = std::clamp(fitting, kFewestTileRows, kTileRows);
  tasks.run([&](int, int64_t begin, int64_t end) {
    const FlushSubnormals flush;
    const int64_t tile = ceil_div(end - begin, ceil_div(end - begin, most_rows));
    NonZeros left(tile, depth);
    Floats packed(depth + kLanes);
    Matrix product = scratch(tile, outer.size());
    for (int64_t first = begin; first < end; first += tile) {
      const int64_t rows = std::min(tile, end - first);
      for (int64_t r = 0; r < rows; ++r) {
        inner.gather({p.a, first + r}, packed);
        left.set_row(r, packed, depth);
      }
      left.multiply(rows, depth, panels, product, false);
      for (int64_t r = 0; r < rows; ++r) {
        const float* from = product[r];
        finish_row(p.then, first + r, 0, p.then.out.width(),
                   [&](int64_t i, auto) GK_LAMBDA { return outer.spread(from, i); });
      }
    }
  });
}

// Tasks that cut the result into tiles each gather their columns of the whole batch. Tasks that cut
// the batch gather each value once, but each holds a whole result. So the batch is cut as far as
// kAllPartialSums allows, and the result is cut for the rest of the threads.
void run(const SkippingSum& p, int threads) {
  const int64_t batch = p.a.values.rows, height = p.a.values.width(), width = p.b.values.width();
  const auto total = [](const auto& list) { return std::reduce(list.begin(), list.end()); };
  const std::vector<int64_t> by_row = costs_of(p.a, batch / 8, true);
  const std::vector<int64_t> by_column = costs_of(p.b, 1, false);
  const int64_t terms = total(by_row), live_columns = total(by_column);
  const int64_t live = total(costs_of(p.a, 1, false)) * live_columns;

  const int64_t tasks = Tasks(threads, batch, height + width).count();
  const int64_t most_parts = std::min({tasks, batch / kDepth, kAllPartialSums / (live + 1)});
  const SharedGrid cut = SharedGrid::cheapest(most_parts, [&](int64_t k) {
    // In cycles, roughly: the products, gathering the two operands, and adding up the parts.
    const auto cost = [&](int64_t rows, int64_t columns) {
      const int64_t vectors = ceil_div(live_columns, columns * kLanes);
      const double products = double(terms * (vectors + 2 * ceil_div(vectors, kPanelVectors)));
      const double gathers = double(batch * (10 * height / rows + 6 * width / columns)) / kLanes;
      return (0.7 * products / double(rows) + gathers) / double(k) +
             double(6 * live / kLanes / (rows * columns));
    };
    return Grid::cheapest(tasks / k, ceil_div(height, 2 * kLanes), ceil_div(width, 2 * kLanes),
                          cost);
  });

  const std::vector<Range> rows = balanced(by_row, cut.grid.rows);
  const std::vector<Range> columns = balanced(by_column, cut.grid.columns);
  const auto in_columns = [](Range vectors, int64_t n) {
    return Range{std::min(vectors.begin * kLanes, n), std::min(vectors.end * kLanes, n)};
  };
  cut.run<PartialSum>(threads, [&](int64_t row, int64_t column, int64_t part) {
    const FlushSubnormals flush;
    return std::make_unique<PartialSum>(p, in_columns(rows[size_t(row)], height),
                                        in_columns(columns[size_t(column)], width),
                                        part_of(batch, cut.shares, part, kDepth));
  });
}

}  // namespace gatekern::GK_TARGET
