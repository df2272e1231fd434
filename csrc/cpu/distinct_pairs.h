// What the passes over distinct pairs of ids share.
#pragma once

#include <numeric>

#include "cpu/blocks.h"
#include "cpu/sharing.h"
#include "params/distinct_pairs.h"

namespace gatekern::GK_TARGET {

struct Pair {
  int64_t index, left, right;
};

inline std::vector<Pair> all_pairs(int64_t fields) {
  std::vector<Pair> pairs;
  for (int64_t i = 0; i < fields; ++i) {
    for (int64_t j = i + 1; j < fields; ++j) pairs.push_back({int64_t(pairs.size()), i, j});
  }
  return pairs;
}

// The samples in the order of one row of codes. Those of code c are order[starts[c], starts[c +
// 1]).
struct Runs {
  std::vector<int32_t> order, starts;

  void sort(const Numbering& numbering, int64_t row) {
    const int32_t *codes = numbering.codes.row<int32_t>(row), n = int32_t(numbering.codes.width());
    starts.assign(size_t(numbering.counts.index(row)) + 2, 0);
    order.resize(size_t(n));
    for (int32_t b = 0; b < n; ++b) ++starts[size_t(codes[b]) + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int32_t b = 0; b < n; ++b) order[size_t(starts[size_t(codes[b]) + 1]++)] = b;
  }
};

// A batch as each field's distinct vectors and each field's scales, which all tasks read.
class PairedFields {
 public:
  PairedFields(const DistinctPairs& p, int threads)
      : p_(p),
        batch(p.x.rows),
        count(p.x.middle),
        width(p.x.inner),
        starts_(starts_of(p)),
        samples_(size_t(total())),
        vectors_(total(), width),
        scales_(p.scale.present() ? count : 0, batch) {
    const Tasks tasks(threads, count, batch);
    tasks.run([&](int task, int64_t begin, int64_t end) {
      for (int64_t f = begin; f < end; ++f) {
        const int32_t* code = codes(f);
        int32_t* samples = &samples_[size_t(start(f))];
        for (int32_t b = 0; b < batch; ++b) samples[code[b]] = b;
        for (int64_t id = start(f); id < start(f + 1); ++id) {
          const float* from = p.x.row<float>(sample(id)) + f * width;
          for_lanes(width, [&](int64_t d, auto lanes)
                               GK_LAMBDA { store(vectors_[id] + d, load(from + d, lanes)); });
        }
      }
      if (!p.scale.present()) return;
      const Range own = part_of(batch, tasks.count(), task, kLanes);
      const int64_t stride = p.scale.stride;
      transpose(matrix_in(p.scale, own.begin * stride, own.size(), count, stride),
                at(scales_, 0, own.begin));
    });
  }

  // The fields' distinct ids are numbered one after the other.
  int64_t start(int64_t field) const { return starts_[size_t(field)]; }
  int64_t total() const { return starts_.back(); }
  int64_t sample(int64_t id) const { return samples_[size_t(id)]; }  // one that has the id

  // A row is a field, or `count` plus a pair's index.
  int64_t distinct(int64_t row) const { return p_.numbering.counts.index(row); }
  const int32_t* codes(int64_t row) const { return p_.numbering.codes.row<int32_t>(row); }

  bool by_sample(Pair pair) const { return distinct(count + pair.index) > p_.most; }
  Rows vectors(int64_t field) const { return at(vectors_, start(field)); }
  const float* scale(int64_t field) const { return scales_[field]; }

  Tensor matrix(Pair pair) const {
    return matrix_in(p_.weight, pair.index * p_.weight.stride, width, width, width);
  }

  // The pair's scales for a vector of samples. `first` is a multiple of kLanes.
  GK_INLINE V scales(Pair pair, int64_t first) const {
    if (!p_.scale.present()) return splat(1.f);
    return load(scale(pair.left) + first) * load(scale(pair.right) + first);
  }

 private:
  static std::vector<int64_t> starts_of(const DistinctPairs& p) {
    std::vector<int64_t> starts{0};
    for (int64_t f = 0; f < p.x.middle; ++f)
      starts.push_back(starts.back() + p.numbering.counts.index(f));
    return starts;
  }

  const DistinctPairs& p_;

 public:
  const int64_t batch, count, width;

 private:
  std::vector<int64_t> starts_;
  std::vector<int32_t> samples_;
  UnsetMatrix vectors_, scales_;
};

// to = left * right * scale, in whole vectors.
GK_INLINE void write_pair(const float* left, const float* right, float scale, int64_t width,
                          float* to) {
  for (int64_t d = 0; d < width; d += kLanes)
    store(to + d, load(left + d) * load(right + d) * scale);
}

}  // namespace gatekern::GK_TARGET
