// Products with a frozen weight, which was packed once.
//
// A [depth, width] weight is padded to a multiple of 16 columns and cut into panels of 64 columns,
// of which the last may be narrower. Each panel is contiguous, and they lie end to end. That is the
// same for every instruction set.
#pragma once

#include "cpu/rows.h"

namespace gatekern::GK_TARGET {

constexpr int64_t kPadding = 16, kPanel = 64;

// Rows of floats, in the order that `order` lists if there is one. With stride 0 all are one row.
struct RowList {
  float* data;
  int64_t stride;
  const int32_t* order = nullptr;

  GK_INLINE float* operator[](int64_t i) const { return data + (order ? order[i] : i) * stride; }
  GK_INLINE RowList from_row(int64_t i) const {
    return order ? RowList{data, stride, order + i} : RowList{data + i * stride, stride};
  }
  GK_INLINE RowList from_column(int64_t j) const {
    return {data ? data + j : nullptr, stride, order};
  }
  GK_INLINE RowList in(const int32_t* list) const { return {data, stride, list}; }
};
constexpr RowList kZeros{nullptr, 0};  // as the `start` of a product

// Some rows of one panel. The same rows of the panel that is used next are `ahead` floats on.
struct Panel {
  const float* data;
  int64_t width, ahead;
};

struct PackedWeight {
  const float* data;
  int64_t depth, width;

  PackedWeight(const float* data, int64_t depth, int64_t columns)
      : data(data), depth(depth), width(round_up(columns, kPadding)) {}

  GK_INLINE Panel at(int64_t row, int64_t column) const {
    const int64_t own = std::min(kPanel, width - column);
    return {data + column * depth + row * own, own, depth * own};
  }
};

// A group of this many rows shares each load of the weight, and leaves out the columns that are
// zero in all of them. The items of a request fire alike, so few zeros are left in.
constexpr int kGroup = 6;
constexpr int64_t kDepthBlock = 512, kRowBlock = 16 * kGroup;

// So few rows multiply the weight faster than memory brings it, so they prefetch their own panel,
// this many bytes on. More rows have the time to prefetch the next panel.
constexpr int kFewRows = 4;
constexpr int64_t kStreamAhead = 4096;

// The size, in whole groups, of the fewest equal parts of n > 0 rows that have up to about `most`.
GK_INLINE int64_t even_share(int64_t n, int64_t most) {
  return round_up(ceil_div(n, ceil_div(n, most)), kGroup);
}

// The columns of x, within one block of the depth, that a group multiplies.
struct ColumnList {
  const uint16_t* columns;
  int64_t count;
};

struct EveryColumn {
  uint16_t columns[kDepthBlock];
  constexpr EveryColumn() : columns() {
    for (int k = 0; k < kDepthBlock; ++k) columns[k] = uint16_t(k);
  }
};
inline constexpr EveryColumn kEveryColumn;

// NaN is not zero, so it propagates.
template <bool kRectify>
ColumnList non_zero_columns(RowList x, int64_t rows, int64_t depth, uint16_t* list) {
  int64_t count = 0;
  float* own[kGroup];
  for (int i = 0; i < kGroup; ++i) own[i] = x[std::min<int64_t>(i, rows - 1)];
  for (int64_t first = 0; first < depth; first += 64) {
    uint64_t bits = 0;
    for_lanes(std::min<int64_t>(64, depth - first), [&](int64_t k, auto lanes) GK_LAMBDA {
      Bits any{};
#pragma GCC unroll 8
      for (int i = 0; i < kGroup; ++i) {
        V v = load(own[i] + first + k, lanes);
        if constexpr (kRectify) store(own[i] + first + k, v = relu(v), lanes);
        any |= Bits(v);
      }
      bits |= uint64_t(lane_bits(any << 1 != 0)) << k;
    });
    for (; bits; bits &= bits - 1) list[count++] = uint16_t(first + __builtin_ctzll(bits));
  }
  return {list, count};
}

struct GroupProduct {
  RowList x;
  ColumnList terms;
  Panel weight;
  RowList start, out;
};

template <int kRows, int kVectors>
GK_INLINE void multiply_vectors(const GroupProduct& p, int64_t column) {
  const float* x[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) x[i] = p.x[i];
  V sum[kRows][kVectors] = {};
  const float* weight = p.weight.data + column;
  const int64_t stride = p.weight.width, ahead = p.weight.ahead * int64_t(sizeof(float));
  for (const uint16_t *at = p.terms.columns, *end = at + p.terms.count; at != end; ++at) {
    const int64_t k = *at;
    const float* row = weight + k * stride;
    if constexpr (kRows > kFewRows) prefetch_at(row, ahead);
#pragma GCC unroll 4
    for (int j = 0; kRows <= kFewRows && j < kVectors * kLanes; j += kPadding)
      prefetch_at(row + j, kStreamAhead);
    V right[kVectors];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) right[j] = load(row + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const V left = splat(x[i][k]);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) sum[i][j] = fused(left, right[j], sum[i][j]);
    }
  }
  const RowList start = p.start, out = p.out;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    const float* from = start.data ? start[i] + column : nullptr;
    float* to = out[i] + column;
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j)
      store(to + j * kLanes, from ? sum[i][j] + load(from + j * kLanes) : sum[i][j]);
  }
}

// Takes as many vectors at a time as the registers hold, and then fewer for what is left.
template <int kRows, int kVectors = kRegisters == 32 ? 4
                                    : kRows == 1     ? 8
                                    : kRows == 2     ? 4
                                                     : 2>
GK_INLINE void multiply_columns(const GroupProduct& p, int64_t column) {
  for (; column + kVectors * kLanes <= p.weight.width; column += kVectors * kLanes)
    multiply_vectors<kRows, kVectors>(p, column);
  if constexpr (kVectors * kLanes > kPadding && kVectors > 1)
    multiply_columns<kRows, kVectors / 2>(p, column);
}

template <int kRows>
__attribute__((noinline)) void multiply_rows(const GroupProduct& p) {
  multiply_columns<kRows>(p, 0);
}

GK_INLINE void multiply_group(int64_t rows, const GroupProduct& p) {
  static constexpr void (*kByRows[])(const GroupProduct&) = {multiply_rows<1>, multiply_rows<2>,
                                                             multiply_rows<3>, multiply_rows<4>,
                                                             multiply_rows<5>, multiply_rows<6>};
  kByRows[rows - 1](p);
}

// Calls f(group, first row, rows) for groups of nearly one size: 20 rows are 5 + 5 + 5 + 5.
template <class F>
GK_INLINE void for_groups(int64_t n, F&& f) {
  const int64_t groups = ceil_div(n, kGroup), short_by = groups * kGroup - n;
  const int64_t most = short_by < groups ? kGroup : ceil_div(n, groups);
  const int64_t full = n - groups * (most - 1);
  for (int64_t g = 0, first = 0; g < groups; ++g) {
    const int64_t rows = most - (g >= full);
    f(g, first, rows);
    first += rows;
  }
}

// Each of four groups in turn prefetches one of the four cache lines of a panel's row.
GK_INLINE Panel for_group(Panel panel, int64_t group) {
  return {panel.data, panel.width, panel.ahead + group % 4 * kPadding};
}

// out = start + x [n, depth] @ one panel. `start` may be `out`.
inline void multiply_panel(RowList x, int64_t n, int64_t depth, Panel weight, RowList start,
                           RowList out) {
  for (int64_t k = 0; k < depth; k += kDepthBlock, start = out) {
    const ColumnList terms{kEveryColumn.columns, std::min(kDepthBlock, depth - k)};
    const Panel block{weight.data + k * weight.width, weight.width, weight.ahead};
    for_groups(n, [&](int64_t g, int64_t i, int64_t rows) GK_LAMBDA {
      multiply_group(rows, {x.from_row(i).from_column(k), terms, for_group(block, g),
                            start.from_row(i), out.from_row(i)});
    });
  }
}

// out = start + x [n, depth] @ `depth` rows of the weight from `first` on. `start` may be `out`.
inline void multiply_panels(RowList x, int64_t n, int64_t depth, PackedWeight weight, int64_t first,
                            RowList start, RowList out) {
  for (int64_t j = 0; j < weight.width; j += kPanel)
    multiply_panel(x, n, depth, weight.at(first, j), start.from_column(j), out.from_column(j));
}

// The same, over each group's non-zero columns. The weight must be finite, as 0 * inf is NaN.
// With `rectify`, x first becomes relu(x).
inline void multiply_non_zeros(RowList x, int64_t n, int64_t depth, PackedWeight weight,
                               int64_t first, RowList start, RowList out, bool rectify = false) {
  const auto list = rectify ? non_zero_columns<true> : non_zero_columns<false>;
  uint16_t lists[kRowBlock / kGroup][kDepthBlock];
  ColumnList terms[kRowBlock / kGroup];
  const int64_t step = even_share(n, kRowBlock);
  for (int64_t row = 0; row < n; row += step) {
    const int64_t count = std::min(step, n - row);
    for (int64_t k = 0; k < depth; k += kDepthBlock) {
      const RowList left = x.from_row(row).from_column(k), to = out.from_row(row);
      const RowList from = k ? to : start.from_row(row);
      for_groups(count, [&](int64_t g, int64_t i, int64_t rows) GK_LAMBDA {
        terms[g] = list(left.from_row(i), rows, std::min(kDepthBlock, depth - k), lists[g]);
      });
      for (int64_t j = 0; j < weight.width; j += kPanel) {
        const Panel panel = weight.at(first + k, j);
        for_groups(count, [&](int64_t g, int64_t i, int64_t rows) GK_LAMBDA {
          multiply_group(rows, {left.from_row(i), terms[g], for_group(panel, g),
                                from.from_row(i).from_column(j), to.from_row(i).from_column(j)});
        });
      }
    }
  }
}

}  // namespace gatekern::GK_TARGET
