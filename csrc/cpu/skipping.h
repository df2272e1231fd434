// A product over the left factor's non-zero values alone.
//
// The right factor is cut into panels that fit the first-level cache. For one row and one panel, a
// word has a bit for each non-zero value, which adds its multiple of a panel's row to registers.
#pragma once

#include <memory>

#include "cpu/blocks.h"

namespace gatekern::GK_TARGET {

constexpr int64_t kDepth = 64;                        // a panel's rows
constexpr int kPanelVectors = kLanes == 16 ? 8 : 12;  // its width, at most

// Room for rows of `columns` and a spare vector. An odd stride spreads them over the cache's sets.
inline Matrix scratch(int64_t rows, int64_t columns) {
  return Matrix(rows, round_up(columns + kLanes, 32) + 16);
}

// Some vectors, cut into the fewest slices of at most `most`, all about as wide.
struct Slices {
  int64_t vectors, count, narrow, wider;  // the first `wider` have one vector more than `narrow`

  Slices(int64_t columns, int most)
      : vectors(ceil_div(columns, kLanes)),
        count(ceil_div(vectors, most)),
        narrow(count ? vectors / count : 0),
        wider(vectors - narrow * count) {}
  int64_t first(int64_t slice) const { return (narrow * slice + std::min(slice, wider)) * kLanes; }
  int64_t width(int64_t slice) const { return (narrow + (slice < wider)) * kLanes; }
};

// Calls f with `width / kLanes` as a constant.
template <int kMost, class F>
GK_INLINE void with_vectors(int64_t width, F&& f) {
  if (width == kMost * kLanes) return f(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_vectors<kMost - 1>(width, f);
}

// A right factor, with each slice of its columns in one piece. It starts with no values.
class Panels {
 public:
  Panels(int64_t depth, int64_t columns)
      : slices(columns, kPanelVectors),
        depth_(depth),
        values_(new V[size_t(depth * slices.vectors)]) {}

  Rows slice(int64_t s) {
    return {reinterpret_cast<float*>(values_.get()) + depth_ * slices.first(s), slices.width(s)};
  }

  // Reads whole vectors.
  void set_row(int64_t k, const float* from) {
    for (int64_t s = 0; s < slices.count; ++s) {
      const Rows to = slice(s);
      for (int64_t i = 0; i < to.stride; i += kLanes, from += kLanes) store(to[k] + i, load(from));
    }
  }

  const Slices slices;

 private:
  int64_t depth_;
  std::unique_ptr<V[]> values_;
};

// Some rows of a left factor, in blocks of kDepth columns.
class NonZeros {
 public:
  NonZeros(int64_t most_rows, int64_t most_depth)
      : most_rows_(most_rows),
        words_(size_t(most_rows * ceil_div(most_depth, kDepth))),
        values_(int64_t(words_.size() + 2) * kDepth) {}

  // Sets `depth` columns of a row from `first` on, which is a multiple of kDepth. `from` has zeros
  // from `depth` to the end of that vector.
  GK_INLINE void set_row(int64_t row, const float* from, int64_t depth, int64_t first = 0) {
    int64_t n = row + first / kDepth * most_rows_;
    for (int64_t k = 0; k < depth; k += kDepth, n += most_rows_) {
      uint64_t word = 0;
      float* to = values_ + n * kDepth;
      for (int64_t i = 0; i < std::min(kDepth, depth - k); i += kLanes) {
        const V v = load(from + k + i);
        store(to + i, v);
        word |= uint64_t{lane_bits(v != 0.f)} << i;
      }
      words_[size_t(n)] = word;
    }
  }

  // c = these rows times b, or with `adds`, c += that.
  void multiply(int64_t rows, int64_t depth, Panels& b, Rows c, bool adds) const {
    const bool nearly_full = count(rows, depth) * 6 > rows * depth * 5;
    for (int64_t s = 0; s < b.slices.count; ++s) {
      const Rows panel = b.slice(s), to = at(c, 0, b.slices.first(s));
      for (int64_t k = 0, first = 0; k < depth; k += kDepth, first += most_rows_) {
        const float* a = values_ + first * kDepth;
        if (nearly_full) {  // rows that share each load of the panel then do better
          (adds || k > 0 ? with_zeros<true> : with_zeros<false>)(a, rows,
                                                                 std::min(kDepth, depth - k),
                                                                 at(panel, k), to);
          continue;
        }
        with_vectors<kPanelVectors>(panel.stride, [&](auto vectors) {
          by_panel<vectors.value>(&words_[size_t(first)], a, rows, panel[k], to, adds || k > 0);
        });
      }
    }
  }

 private:
  int64_t count(int64_t rows, int64_t depth) const {
    int64_t total = 0;
    for (int64_t k = 0, first = 0; k < depth; k += kDepth, first += most_rows_) {
      for (int64_t r = 0; r < rows; ++r) total += __builtin_popcountll(words_[size_t(first + r)]);
    }
    return total;
  }

  template <bool kAdd>
  static void with_zeros(const float* a, int64_t rows, int64_t depth, Rows panel, Rows c) {
    for (int64_t r = 0; r < rows; r += 16) {
      GK_TARGET::multiply<kAdd>({a + r * kDepth, kDepth, 1}, panel, at(c, r),
                                std::min<int64_t>(16, rows - r), depth, panel.stride);
    }
  }

  template <int kVectors>
  __attribute__((noinline)) static void by_panel(const uint64_t* words, const float* a,
                                                 int64_t rows, const float* panel, Rows c,
                                                 bool adds) {
    for (int64_t row = 0; row < rows; ++row, a += kDepth) {
      float* to = c[row];
#pragma GCC unroll 4
      for (int i = 0; i < kDepth; i += 16) __builtin_prefetch(a + 2 * kDepth + i);
#pragma GCC unroll 8
      for (int i = 0; i < kVectors * kLanes; i += 16) __builtin_prefetch(to + i, 1);
      V sum[kVectors] = {};
      for (uint64_t word = words[row]; word; word &= word - 1) {
        const size_t k = size_t(__builtin_ctzll(word));
        const V factor = splat(a[k]);
        const float* from = panel + k * (kVectors * kLanes);
#pragma GCC unroll 12
        for (int j = 0; j < kVectors; ++j) sum[j] = fused(factor, load(from + j * kLanes), sum[j]);
      }
      if (adds) {
#pragma GCC unroll 12
        for (int j = 0; j < kVectors; ++j) sum[j] += load(to + j * kLanes);
      }
#pragma GCC unroll 12
      for (int j = 0; j < kVectors; ++j) store(to + j * kLanes, sum[j]);
    }
  }

  int64_t most_rows_;
  std::vector<uint64_t> words_;
  Floats values_;
};

}  // namespace gatekern::GK_TARGET
