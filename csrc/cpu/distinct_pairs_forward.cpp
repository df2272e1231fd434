// Each distinct pair of ids meets its block of `dense` once, which gives a row of a table. A sample
// then adds up its rows.
//
// A task has a tile of the result, which is some samples and some columns, and one of up to four
// shares of the pairs of fields. It multiplies only the pairs of ids that its own samples have, and
// takes its columns in slices whose tables stay in the cache.
#include <cmath>

#include "cpu/distinct_pairs.h"
#include "cpu/entry.h"
#include "cpu/skipping.h"

namespace gatekern::GK_TARGET {
namespace {

constexpr int kSliceVectors = kLanes == 16 ? 7 : 9;
constexpr int64_t kTableRows = 1280, kMostPairs = 32;  // of the pairs that are added up together
constexpr int64_t kSampleDepth = 128;  // columns of the pairs that are multiplied for each sample
constexpr int64_t kTileRows = 48;
constexpr int64_t kFewestSamples = 64;  // of a task
constexpr int64_t kMostShares = 4;      // of the pairs. Each holds sums as large as the result.

// What one pair of fields adds to a vector of samples: for each, a row of the table times a scale.
struct Terms {
  Ints rows;
  V scales;
};

// `terms` is [vectors of samples, kMostPairs], of which the first `pairs` in each row are in use.
template <int kVectors>
__attribute__((noinline)) void add_terms(const Terms* terms, int64_t pairs, int64_t samples,
                                         const float* table, float* out) {
  constexpr int64_t kWidth = kVectors * kLanes;
  for (size_t b = 0; b < size_t(samples); ++b, out += kWidth) {
    V sum[kVectors] = {};
    const Terms* term = terms + b / kLanes * kMostPairs;
    for (const Terms* last = term + pairs; term < last; ++term) {
      const float* from = table + term->rows[b % kLanes] * kWidth;
      const V scale = splat(term->scales[b % kLanes]);
#pragma GCC unroll 9
      for (int j = 0; j < kVectors; ++j) sum[j] = fused(scale, load(from + j * kLanes), sum[j]);
    }
#pragma GCC unroll 9
    for (int j = 0; j < kVectors; ++j) {
      __builtin_prefetch(out + 8 * kWidth + j * kLanes, 1);
      add_to(out + j * kLanes, sum[j]);
    }
  }
}

// dense^T, in which the block that one pair and one slice of a tile's columns meet is contiguous.
// In `dense` it is a short piece of each of many long rows, and reading those waits on memory.
class DenseBlocks {
 public:
  DenseBlocks(const Tensor& dense, int64_t column_parts, int threads)
      : depth_(dense.width()), values_(depth_, dense.rows) {
    Tasks(threads, ceil_div(depth_, kLanes), kLanes * dense.rows)
        .run([&](int, int64_t begin, int64_t end) {
          for (int64_t k = begin * kLanes; k < end * kLanes; k += kRun) {
            const int64_t n = std::min({kRun, end * kLanes - k, depth_ - k});
            for (int64_t part = 0; part < column_parts; ++part) {
              const Range columns = part_of(dense.rows, column_parts, part, kLanes);
              const Slices slices(columns.size(), kSliceVectors);
              for (int64_t s = 0; s < slices.count; ++s) {
                const int64_t first = columns.begin + slices.first(s);
                const int64_t rows = std::min(slices.width(s), columns.end - first);
                transpose(matrix_in(dense, first * dense.stride + k, rows, n, dense.stride),
                          at(slice(first, slices.width(s)), k));
              }
            }
          }
        });
  }

  Rows slice(int64_t first, int64_t width) const { return {values_[0] + first * depth_, width}; }

 private:
  static constexpr int64_t kRun = 512;  // of each row of `dense` at a time

  int64_t depth_;
  UnsetMatrix values_;
};

class Tile {
 public:
  Tile(const DistinctPairsForward& p, const PairedFields& fields, const DenseBlocks& dense,
       Range samples, Range columns)
      : p_(p),
        fields_(fields),
        dense_(dense),
        samples_(samples),
        columns_(columns),
        size_(samples.size()),
        width_(fields.width),
        slices_(columns.size(), kSliceVectors),
        matrix_(width_, width_),
        gathered_(kTileRows, width_),
        projected_(size_, width_),
        sums_(size_ * round_up(columns.size(), kLanes)),
        chosen_(size_t(size_)) {}

  // Adds the pairs that repeat among this tile's samples, and returns the others.
  std::vector<Pair> add_distinct(const std::vector<Pair>& pairs) {
    const int64_t most = size_ * 3 / 4, room = std::clamp<int64_t>(size_ * 3 / 2, 256, kTableRows);
    Group group(std::max(room, most), width_, size_);
    std::vector<Pair> others;
    for (const Pair pair : pairs) {
      const int64_t rows = fields_.by_sample(pair) ? INT64_MAX : number(pair);
      if (rows > most) {
        others.push_back(pair);
        continue;
      }
      if (group.rows() + rows > room || int64_t(group.pairs.size()) == kMostPairs) add(group);
      write_vectors(pair, rows, at(group.vectors, group.rows()), nullptr);
      Terms* terms = &group.terms[group.pairs.size()];
      for_lanes(size_, [&, first = int32_t(group.rows())](int64_t b, auto lanes) GK_LAMBDA {
        const Ints codes = Ints(read<V>(codes_ + b, lanes));
        terms[b / kLanes * kMostPairs] = {codes + first, fields_.scales(pair, samples_.begin + b)};
      });
      group.pairs.push_back(pair), group.starts.push_back(group.rows() + rows);
    }
    add(group);
    return others;
  }

  void add_by_sample(const std::vector<Pair>& pairs) {
    if (pairs.empty()) return;
    const int64_t most = std::max<int64_t>(1, kSampleDepth / width_);
    Matrix vectors = scratch(size_, most * width_);
    Floats blocks(most * width_ * kSliceVectors * kLanes), scales(size_);
    std::iota(chosen_.begin(), chosen_.end(), int32_t(samples_.begin));
    for (auto group = pairs.begin(); group < pairs.end();) {
      const int64_t each = std::min<int64_t>(most, pairs.end() - group);
      for (int64_t k = 0; k < each; ++k) {
        for (int64_t b = 0; b < size_; b += kLanes)
          store(scales + b, fields_.scales(group[k], samples_.begin + b));
        write_vectors(group[k], size_, at(vectors, 0, k * width_), scales);
      }
      for (int64_t s = 0; s < slices_.count; ++s) {
        const Rows block{blocks, slices_.width(s)};
        for (int64_t k = 0; k < each; ++k)
          std::copy_n(dense(group[k], s).data, width_ * block.stride, block[k * width_]);
        for (int64_t b = 0; b < size_; b += kTileRows) {
          multiply<true>(as_is(at(vectors, b)), block, at(sums(s), b),
                         std::min(kTileRows, size_ - b), each * width_, slices_.width(s));
        }
      }
      group += each;
    }
  }

  // Adds up `count` shares of one tile, and writes part number `index` of its samples.
  static void finish(std::unique_ptr<Tile>* shares, int64_t count, int64_t index) {
    Tile& all = *shares[0];
    const DistinctPairsForward& p = all.p_;
    const Range own = part_of(all.size_, count, index);
    for (int64_t s = 0; s < all.slices_.count; ++s) {
      const int64_t first = all.columns_.begin + all.slices_.first(s);
      Rows sums[kMostShares];
      for (int64_t k = 0; k < count; ++k) sums[k] = shares[k]->sums(s);
      for (int64_t b = own.begin; b < own.end; ++b) {
        float* out = p.out.row<float>(all.samples_.begin + b) + first;
        for_lanes(all.columns(s), [&](int64_t i, auto lanes) GK_LAMBDA {
          V total = p.bias.present() ? load(p.bias.row<float>(first + i), lanes) : V{};
          for (int64_t k = 0; k < count; ++k) total += load(sums[k][b] + i);
          store(out + i, total, lanes);
        });
      }
    }
  }

 private:
  // Pairs of fields that share one table. Pair k has its rows from starts[k] on.
  struct Group {
    std::vector<Pair> pairs;
    std::vector<int64_t> starts{0};
    UnsetMatrix vectors, table;
    std::unique_ptr<Terms[]> terms;

    Group(int64_t rows, int64_t width, int64_t samples)
        : vectors(rows, width),
          table(rows, kSliceVectors * kLanes),
          terms(new Terms[size_t(ceil_div(samples, kLanes) * kMostPairs)]) {}
    int64_t rows() const { return starts.back(); }
  };

  // Numbers the pairs of ids that this tile's samples have, and returns their count. `codes_` gets
  // each sample's number, and `chosen_` a sample for each number.
  int64_t number(Pair pair) {
    const int64_t row = fields_.count + pair.index, distinct = fields_.distinct(row);
    const int32_t *codes = codes_ = fields_.codes(row) + samples_.begin, size = int32_t(size_);
    const int32_t first = int32_t(samples_.begin);
    int32_t* chosen = chosen_.data();
    for (int64_t b = 0; b < size; b += 16) prefetch_at(codes + b, 4 * p_.numbering.codes.stride);
    if (size == fields_.batch || distinct * 32 <= size) {  // too few are absent to leave them out
      std::fill_n(chosen, distinct, first);
      for (int32_t b = 0; b < size; ++b) chosen[codes[b]] = first + b;
      return distinct;
    }
    by_code_.assign(size_t(distinct), -1), own_codes_.resize(size_t(size));
    int32_t *by_code = by_code_.data(), *own = own_codes_.data(), count = 0;
    for (int32_t b = 0; b < size; ++b) by_code[codes[b]] = first + b;
    for (int64_t code = 0; code < distinct && count < size; ++code) {
      const int32_t sample = chosen[count] = std::exchange(by_code[code], count);
      count += sample >= 0;
    }
    for (int32_t b = 0; b < size; ++b) own[b] = by_code[codes[b]];
    codes_ = own;
    return count;
  }

  // Writes (x_left W) * x_right for the first n samples in `chosen_`, times any `scales`.
  void write_vectors(Pair pair, int64_t n, Rows to, const float* scales) {
    const int32_t *left = fields_.codes(pair.left), *right = fields_.codes(pair.right);
    const int32_t* chosen = chosen_.data();
    const Rows lefts = fields_.vectors(pair.left), rights = fields_.vectors(pair.right);
    const Rows projected = projected_, gathered = gathered_;
    const int64_t ids = fields_.distinct(pair.left), width = width_;
    const bool by_id = ids <= n;  // whichever are fewer meet the matrix
    load_block(fields_.matrix(pair), matrix_);
    if (by_id) multiply(as_is(lefts), matrix_, projected, ids, width, width);
    with_width(lefts.stride, [&](auto vectors) {
      for (int64_t first = 0; first < n; first += kTileRows) {
        const int64_t rows = std::min(kTileRows, n - first);
        for (int64_t r = 0; r < rows && !by_id; ++r) {
          const float* from = lefts[left[chosen[first + r]]];
          vectors.each([&](int64_t d, auto) GK_LAMBDA { store(gathered[r] + d, load(from + d)); });
        }
        if (!by_id) multiply(as_is(gathered), matrix_, projected, rows, width, width);
        for (int64_t r = 0; r < rows; ++r) {
          const int32_t b = chosen[first + r];
          write_pair(projected[by_id ? left[b] : r], rights[right[b]],
                     scales ? scales[first + r] : 1.f, vectors.size(), to[first + r]);
        }
      }
    });
  }

  // Adds the group's terms to the samples, and empties it.
  void add(Group& group) {
    const int64_t pairs = int64_t(group.pairs.size());
    for (int64_t s = 0; pairs && s < slices_.count; ++s) {
      const Rows table{group.table[0], slices_.width(s)};
      for (size_t k = 0; k < size_t(pairs); ++k) {
        const Rows block = dense(group.pairs[k], s);
        for (int64_t u = group.starts[k]; u < group.starts[k + 1]; u += kTileRows) {
          multiply(as_is(at(group.vectors, u)), block, at(table, u),
                   std::min(kTileRows, group.starts[k + 1] - u), width_, table.stride);
        }
      }
      with_vectors<kSliceVectors>(table.stride, [&](auto n) {
        add_terms<n.value>(group.terms.get(), pairs, size_, table.data, sums(s).data);
      });
    }
    group.pairs.clear(), group.starts.resize(1);
  }

  int64_t columns(int64_t s) const {
    return std::min(slices_.width(s), columns_.size() - slices_.first(s));
  }
  Rows sums(int64_t s) { return {sums_ + size_ * slices_.first(s), slices_.width(s)}; }

  Rows dense(Pair pair, int64_t s) const {
    return at(dense_.slice(columns_.begin + slices_.first(s), slices_.width(s)),
              pair.index * width_);
  }

  const DistinctPairsForward& p_;
  const PairedFields& fields_;
  const DenseBlocks& dense_;
  const Range samples_, columns_;
  const int64_t size_, width_;
  const Slices slices_;
  UnsetMatrix matrix_, gathered_, projected_;
  Floats sums_;
  std::vector<int32_t> chosen_, by_code_, own_codes_;
  const int32_t* codes_ = nullptr;
};

void launch(const DistinctPairsForward& p, int threads) {
  const PairedFields fields(p, threads);
  const std::vector<Pair> pairs = all_pairs(fields.count);
  const int64_t batch = fields.batch, vectors = ceil_div(p.out.width(), kLanes);
  double distinct = 0, repeating = 0, others = 0;
  for (const Pair pair : pairs) {
    ++(fields.by_sample(pair) ? others : repeating);
    if (!fields.by_sample(pair)) distinct += double(fields.distinct(fields.count + pair.index));
  }
  // In multiply-adds of vectors. With skewed ids, a quarter of the samples has about half of the
  // distinct pairs. Whatever its columns, a tile numbers its samples and writes its pairs' vectors,
  // and whatever its samples, it reads its columns of `dense`.
  const auto cost = [&](int64_t sample_parts, int64_t column_parts) {
    const double samples = double(batch) / double(sample_parts), D = double(fields.width);
    const double wide = double(ceil_div(vectors, column_parts));
    const double rows = distinct / std::sqrt(double(sample_parts)) + others * samples;
    return rows * D * (wide + 2 + D / kLanes) + repeating * samples * (2.5 * wide + 8) +
           (repeating + others) * wide * D * 16;
  };
  const int64_t tasks = Tasks(threads, batch * vectors, fields.count * fields.count).count();
  const double adding_up = double(16 * batch * vectors);  // one share's sums
  const SharedGrid cut = SharedGrid::cheapest(
      std::min({tasks / 4, kMostShares, int64_t(pairs.size())}), [&](int64_t k) {
        Grid own = Grid::cheapest(tasks / k, ceil_div(batch, kFewestSamples), vectors, cost);
        own.cost = own.cost / double(k) + adding_up / double(own.rows * own.columns);
        return own;
      });

  const Grid grid = cut.grid;
  const DenseBlocks dense(p.dense, grid.columns, threads);
  cut.run<Tile>(threads, [&](int64_t row, int64_t column, int64_t share) {
    auto tile = std::make_unique<Tile>(p, fields, dense, part_of(batch, grid.rows, row, kLanes),
                                       part_of(p.out.width(), grid.columns, column, kLanes));
    std::vector<Pair> own;  // dealt out in turn, which evens out the work
    for (size_t n = size_t(share); n < pairs.size(); n += size_t(cut.shares))
      own.push_back(pairs[n]);
    tile->add_by_sample(tile->add_distinct(own));
    return tile;
  });
}

}  // namespace
}  // namespace gatekern::GK_TARGET

GK_EXPORT_KERNEL(DistinctPairsForward, launch)
