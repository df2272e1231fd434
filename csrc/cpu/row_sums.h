// float32 sums of rows by key, private to one thread. Only the keys that it meets get a row.
#pragma once

#include "cpu/memory.h"

namespace gatekern::GK_TARGET {

class RowSums {
 public:
  RowSums() = default;
  RowSums(int64_t keys, int64_t width) : stride_(round_up(width, kLanes)), entries_(size_t(keys)) {}

  // The row to which the caller adds one more term. It is valid until the next call.
  float* row_for(int64_t key) {
    Entry& entry = entries_[key];
    if (entry.recent < 0) entry.recent = new_row();
    if (++entry.terms % kTermsPerSum == 0) {
      if (entry.earlier < 0) entry.earlier = new_row();
      add_row(sums_ + entry.recent, sums_ + entry.earlier);
      std::fill_n(sums_ + entry.recent, stride_, 0.f);
    }
    return sums_ + entry.recent;
  }

  // Calls f(key, sum) for every key that was met. It ends the object's use.
  template <class F>
  void drain(F&& f) {
    for (size_t key = 0; key < entries_.size(); ++key) {
      const Entry& entry = entries_[key];
      if (entry.earlier >= 0) add_row(sums_ + entry.earlier, sums_ + entry.recent);
      if (entry.recent >= 0) f(int64_t(key), sums_ + entry.recent);
    }
  }

  void absorb(RowSums& other) {
    other.drain([&](int64_t key, const float* sum) { add_row(sum, row_for(key)); });
  }

 private:
  // A running float32 sum of n like terms drifts by about n * 1e-8, so long sums have two levels.
  static constexpr int64_t kTermsPerSum = 512;

  struct Entry {
    int64_t terms = 0, recent = -1, earlier = -1;  // the last two are offsets in sums_
  };

  int64_t new_row() {
    sums_.resize(size_ += stride_);
    return size_ - stride_;
  }

  void add_row(const float* from, float* to) const {
    for (int64_t i = 0; i < stride_; i += kLanes) add_to(to + i, load(from + i));
  }

  int64_t stride_ = 0, size_ = 0;
  std::vector<Entry> entries_;
  Floats sums_;
};

// The tasks' sums added up, in task order.
inline RowSums& merged(std::vector<RowSums>& sums) {
  for (size_t task = 1; task < sums.size(); ++task) sums[0].absorb(sums[task]);
  return sums[0];
}

}  // namespace gatekern::GK_TARGET
