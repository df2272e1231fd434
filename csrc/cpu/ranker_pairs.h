// AddPairs and AddTabledPairs: some of FiBiNET's pairs, for a tile of items.
//
// Before the gates scale it, a pair depends only on its two fields. So items that have the same
// vectors in those fields share the pair's row of the first layer, [D] @ [D, H], and each only adds
// that row, times its own gates. That is D times less work than a product for each item.
#pragma once

#include "cpu/ranker.h"

namespace gatekern::GK_TARGET {

// result[i][p] is the product of the gates of pair p, whose indices are in columns 2 and 3 of
// `pairs`. A last column of ones is for the sum of the raw pairs.
inline RowList gate_products(const Tensor& pairs, RowList gates, int64_t n, Scratch& scratch) {
  const int64_t count = pairs.rows, stride = pairs.stride;
  const RowList result = scratch.rows(n, count + 1);
  for (int64_t i = 0; i < n; ++i) {
    const float* own = gates[i];
    const int64_t* pair = pairs.row<int64_t>(0);
    float* to = result[i];
    for (int64_t p = 0; p < count; ++p, pair += stride) to[p] = own[pair[2]] * own[pair[3]];
    to[count] = 1;
  }
  return result;
}

// The request's rows of the table become a weight, which the products of the gates multiply.
inline void add_tabled_pairs(const AddTabledPairs& step, const ItemTile& tile) {
  thread_local Scratch rows, scales;
  const int64_t pairs = step.pairs.rows, width = step.table.width() / 2;
  float* data = rows.take<float>((pairs + 1) * width);
  const PackedWeight weight(data, pairs + 1, width);
  for (int64_t p = 0; p < pairs; ++p) {
    const int64_t* pair = step.pairs.row<int64_t>(p);
    const int64_t a = get_int(tile.request + pair[0]), b = get_int(tile.request + pair[1]);
    const float *raw = step.table.row<float>(pair[4] + a * pair[5] + b), *reweighted = raw + width;
    for (int64_t j = 0; j < width; j += kPanel) {
      const int64_t own = weight.at(0, j).width;
      float *panel = data + j * (pairs + 1), *sum = panel + pairs * own;
      for (int64_t k = 0; k < own; k += kLanes) {
        store(panel + p * own + k, load(reweighted + j + k));
        store(sum + k, p ? load(sum + k) + load(raw + j + k) : load(raw + j + k));
      }
    }
  }
  for (int64_t i = 0; i < tile.count; i += kRowBlock) {
    const int64_t n = std::min(kRowBlock, tile.count - i);
    const RowList out = tile[step.out].from_row(i);
    multiply_panels(gate_products(step.pairs, tile[step.gates].from_row(i), n, scales), n,
                    pairs + 1, weight, 0, out, out);
  }
}

class PairAdder {
 public:
  PairAdder(const AddPairs& step, const ItemTile& tile)
      : step_(step),
        tile_(tile),
        n_(tile.count),
        pairs_(step.pairs.rows),
        size_(step.size),
        depth_(pairs_ * size_),
        weight_(step.weight.row<float>(0), 2 * depth_, step.out.width),
        out_(tile[step.out]) {}

  void run() {
    sort_items();
    scales_ = gate_products(step_.pairs, tile_[step_.gates], n_, buffers_.scales);
    const bool shared = 4 * distinct_ <= 3 * n_ || !step_.first.width;
    const bool linear = step_.first.width && !step_.second.width;
    with_raw_ = !linear || pairs_ == 1 || (shared ? distinct_ : n_) <= size_ + size_ / 4;
    if (!with_raw_) add_raw_as_matrix();
    for (int64_t i = 0; i < (shared ? distinct_ : n_); i += kRowBlock) {
      if (shared) {
        add_shared(i, std::min(kRowBlock, distinct_ - i));
      } else {
        add_each(i, std::min(kRowBlock, n_ - i));
      }
    }
  }

 private:
  enum Branch { kRaw, kReweighted };

  struct Buffers {
    Scratch numbers, scales, vectors, projected, rows, units;
  };
  static Buffers& buffers() {
    thread_local Buffers own;
    return own;
  }

  // Items with the same vectors get one code. Those of code c are order_[starts_[c]] and on.
  void sort_items() {
    int32_t* codes = buffers_.numbers.take<int32_t>(4 * n_ + 2);
    firsts_ = codes + n_, order_ = firsts_ + n_, starts_ = order_ + n_;
    const RowList first = tile_[step_.first], second = tile_[step_.second];
    const auto key = [&](int64_t i) {
      return uint64_t((first.data ? get_int(first[i]) * n_ : 0) +
                      (second.data ? get_int(second[i]) : 0));
    };
    distinct_ = number_distinct(
        n_, key, [&](int64_t a, int64_t b) { return key(a) == key(b); }, codes, firsts_);
    std::fill_n(starts_, distinct_ + 2, 0);
    for (int64_t i = 0; i < n_; ++i) ++starts_[codes[i] + 2];
    for (int64_t c = 0; c < distinct_; ++c) starts_[c + 2] += starts_[c + 1];
    for (int32_t i = 0; i < n_; ++i) order_[starts_[codes[i] + 1]++] = i;
  }

  // to[i] = the branch's pairs side by side, for `count` items. field(place) gives a field's rows.
  template <class Field>
  void make_pairs(Branch branch, Field field, int64_t count, RowList scales, RowList to) {
    const RowList each = buffers_.projected.rows(count, size_);
    for (int64_t p = 0; p < pairs_; ++p) {
      const int64_t* pair = step_.pairs.row<int64_t>(p);
      const RowList left = field(pair[0]), right = field(pair[1]);
      const PackedWeight matrix(step_.matrices.row<float>(branch * pairs_ + p), size_, size_);
      const RowList projected{each.data, left.stride ? each.stride : 0};
      multiply_panels(left, left.stride ? count : 1, size_, matrix, 0, kZeros, projected);
      with_width(size_, [&, at = p * size_](auto width) {
        for (int64_t i = 0; i < count; ++i) {
          const V scale = splat(scales.data ? scales[i][p] : 1.f);
          const float *a = projected[i], *b = right[i];
          float* own = to[i] + at;
          width.each([&](int64_t d, auto lanes)
                         GK_LAMBDA { store(own + d, load(a + d) * load(b + d) * scale, lanes); });
        }
      });
    }
  }

  // With one item field x, the raw pairs add up to x @ M. Row d of M is their sum for the unit
  // vector d, so this costs as much as D items do.
  void add_raw_as_matrix() {
    const RowList units = buffers_.units.rows(size_, size_);
    for (int64_t d = 0; d < size_; ++d) std::fill_n(units[d], size_, 0.f), units[d][d] = 1;
    const RowList vectors = buffers_.vectors.rows(size_, depth_);
    make_pairs(
        kRaw, [&](int64_t place) { return place & 1 ? units : tile_.at(place); }, size_, kZeros,
        vectors);
    const int64_t* pair = step_.pairs.row<int64_t>(0);
    const RowList x = tile_.at(pair[0] & 1 ? pair[0] : pair[1]);
    float* matrix = buffers_.rows.take<float>(size_ * weight_.width);
    const PackedWeight packed(matrix, size_, weight_.width);
    for (int64_t j = 0; j < weight_.width; j += kPanel) {
      const Panel panel = weight_.at(0, j);
      multiply_panel(vectors, size_, depth_, panel, kZeros, {matrix + j * size_, panel.width});
    }
    for (int64_t i = 0; i < n_; i += kRowBlock) {
      const RowList out = out_.from_row(i);
      multiply_panels(x.from_row(i), std::min(kRowBlock, n_ - i), size_, packed, 0, out, out);
    }
  }

  // Few items are alike, so each multiplies its own pairs.
  void add_each(int64_t first, int64_t count) {
    const auto field = [&](int64_t place) { return tile_.at(place).from_row(first); };
    const RowList vectors = buffers_.vectors.rows(count, 2 * depth_), out = out_.from_row(first);
    if (with_raw_) make_pairs(kRaw, field, count, kZeros, vectors);
    make_pairs(kReweighted, field, count, scales_.from_row(first), vectors.from_column(depth_));
    const int64_t skipped = with_raw_ ? 0 : depth_;
    multiply_panels(vectors.from_column(skipped), count, 2 * depth_ - skipped, weight_, skipped,
                    out, out);
  }

  // The items of `count` codes, from the code `first` on.
  void add_shared(int64_t first, int64_t count) {
    const auto field = [&](int64_t place) { return tile_.at(place).in(firsts_ + first); };
    const RowList vectors = buffers_.vectors.rows(count, 2 * depth_);
    if (with_raw_) make_pairs(kRaw, field, count, kZeros, vectors);
    make_pairs(kReweighted, field, count, kZeros, vectors.from_column(depth_));
    if (pairs_ == 1) return add_one_shared_pair(vectors, first, count);

    // For one panel and one group of codes, row p of rows[c] is pair p's. The raw sum follows.
    const RowList rows =
        buffers_.rows.rows(std::min<int64_t>(count, kGroup), (pairs_ + 1) * kPanel);
    for (int64_t j = 0; j < weight_.width; j += kPanel) {
      const int64_t width = weight_.at(0, j).width;
      for_groups(count, [&](int64_t g, int64_t c, int64_t codes) {
        const RowList own = vectors.from_row(c);
        if (with_raw_) {
          multiply_panel(own, codes, depth_, for_group(weight_.at(0, j), g), kZeros,
                         rows.from_column(pairs_ * width));
        }
        for (int64_t p = 0, k = depth_; p < pairs_; ++p, k += size_) {
          multiply_panel(own.from_column(k), codes, size_, for_group(weight_.at(k, j), g), kZeros,
                         rows.from_column(p * width));
        }
        for (int64_t i = 0; i < codes; ++i) {
          const int32_t *start = starts_ + first + c + i, *items = order_ + start[0];
          const RowList out = out_.from_column(j).in(items);
          multiply_panel(scales_.in(items), start[1] - start[0], pairs_ + with_raw_,
                         {rows[i], width, 0}, out, out);
        }
      });
    }
  }

  // Each item adds two rows, which is too little work to take a panel at a time.
  void add_one_shared_pair(RowList vectors, int64_t first, int64_t count) {
    const int64_t width = weight_.width;
    const RowList rows = buffers_.rows.rows(kGroup, 2 * width);
    for_groups(count, [&](int64_t, int64_t c, int64_t codes) {
      const RowList own = vectors.from_row(c);
      multiply_panels(own, codes, size_, weight_, 0, kZeros, rows);
      multiply_panels(own.from_column(size_), codes, size_, weight_, size_, kZeros,
                      rows.from_column(width));
      for (int64_t i = 0; i < codes; ++i) {
        const float *raw = rows[i], *reweighted = raw + width;
        for (int32_t at = starts_[first + c + i]; at < starts_[first + c + i + 1]; ++at) {
          const V scale = splat(scales_[order_[at]][0]);
          float* out = out_[order_[at]];
          for (int64_t j = 0; j < width; j += kLanes)
            add_to(out + j, fused(scale, load(reweighted + j), load(raw + j)));
        }
      }
    });
  }

  const AddPairs& step_;
  const ItemTile& tile_;
  Buffers& buffers_ = buffers();
  const int64_t n_, pairs_, size_, depth_;  // items, M, D and M * D
  const PackedWeight weight_;
  const RowList out_;
  RowList scales_{};
  int64_t distinct_ = 0;
  int32_t *firsts_ = nullptr, *order_ = nullptr, *starts_ = nullptr;
  bool with_raw_ = true;  // false once add_raw_as_matrix has done the raw pairs
};

}  // namespace gatekern::GK_TARGET
