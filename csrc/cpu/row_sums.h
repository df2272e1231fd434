// Long sums of rows, private to one thread.
#pragma once

#include "cpu/memory.h"

namespace gatekern::GK_TARGET {

// The float64 total of the earlier pieces of a row's sum.
class EarlierPieces {
 public:
  // Leaves zeros in the piece.
  void take(float* piece, int64_t n) {
    total_.resize(size_t(n));
    for (int64_t i = 0; i < n; ++i) total_[i] += std::exchange(piece[i], 0.f);
  }

  // Makes the last piece the whole sum, and starts afresh.
  void finish(float* piece) {
    for (size_t i = 0; i < total_.size(); ++i) piece[i] = float(total_[i] + piece[i]);
    total_.clear();
  }

 private:
  std::vector<double> total_;
};

// Sums by key. Only the keys that it meets get a row.
class RowSums {
 public:
  RowSums() = default;
  RowSums(int64_t keys, int64_t width) : stride_(round_up(width, kLanes)), entries_(size_t(keys)) {}

  // The row to which the caller adds one more term. It is valid until the next call.
  float* row_for(int64_t key) {
    Entry& entry = entries_[key];
    if (entry.recent < 0) {
      entry.recent = size_;
      sums_.resize(size_ += stride_);
    }
    if (++entry.terms % kTermsPerSum == 0) {
      if (entry.earlier < 0) entry.earlier = int64_t(earlier_.size()), earlier_.emplace_back();
      earlier_[entry.earlier].take(sums_ + entry.recent, stride_);
    }
    return sums_ + entry.recent;
  }

  // Calls f(key, sum) for every key that was met. It ends the object's use.
  template <class F>
  void drain(F&& f) {
    for (size_t key = 0; key < entries_.size(); ++key) {
      const Entry& entry = entries_[key];
      if (entry.earlier >= 0) earlier_[entry.earlier].finish(sums_ + entry.recent);
      if (entry.recent >= 0) f(int64_t(key), sums_ + entry.recent);
    }
  }

  void absorb(RowSums& other) {
    other.drain([&](int64_t key, const float* from) {
      float* to = row_for(key);
      for (int64_t i = 0; i < stride_; i += kLanes) add_to(to + i, load(from + i));
    });
  }

 private:
  static constexpr int64_t kTermsPerSum = 4 * kTermsPerPiece;  // a batch's sum may err more

  struct Entry {
    int64_t terms = 0, recent = -1, earlier = -1;  // the last two: places in sums_ and earlier_
  };

  int64_t stride_ = 0, size_ = 0;
  std::vector<Entry> entries_;
  Floats sums_;
  std::vector<EarlierPieces> earlier_;
};

// The tasks' sums added up, in task order.
inline RowSums& merged(std::vector<RowSums>& sums) {
  for (size_t task = 1; task < sums.size(); ++task) sums[0].absorb(sums[task]);
  return sums[0];
}

}  // namespace gatekern::GK_TARGET
