// float32 sums of rows by key, private to one thread, with room only for the keys that it meets.
#pragma once

#include "cpu/memory.h"

namespace gatekern::GK_TARGET {

class RowSums {
 public:
  explicit RowSums(int64_t width) : stride_(round_up(width, kLanes)), buckets_(16, kNone) {}

  // The slot to which the caller adds one more term. Pointers from row() do not outlive this call.
  GK_INLINE int64_t slot_for(int64_t key) {
    int64_t* bucket = find(key);
    if (*bucket == kNone) return insert(key, bucket);
    if (++slots_[*bucket].terms == kTermsPerSum) set_aside(*bucket);
    return *bucket;
  }

  GK_INLINE float* row(int64_t slot) { return sums_ + slot * stride_; }

  // Calls f(key, sum) for every key, in the order of first use. It ends the object's use.
  template <class F>
  void drain(F&& f) {
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      if (slots_[slot].key == kNone) continue;
      if (slots_[slot].earlier != kNone) add_row(row(slots_[slot].earlier), row(slot));
      f(slots_[slot].key, row(slot));
    }
  }

  void absorb(RowSums& other) {
    other.drain([&](int64_t key, const float* sum) { add_row(sum, row(slot_for(key))); });
  }

 private:
  static constexpr int64_t kNone = -1;
  // A running float32 sum of n like terms drifts by about n * 1e-8, so long sums have two levels.
  static constexpr int64_t kTermsPerSum = 512;

  struct Slot {
    int64_t key, terms, earlier;
  };

  GK_INLINE int64_t* find(int64_t key) {
    size_t at = uint64_t(key) * 0x9e3779b97f4a7c15u >> shift_;
    while (buckets_[at] != kNone && slots_[buckets_[at]].key != key) {
      at = (at + 1) & (buckets_.size() - 1);
    }
    return &buckets_[at];
  }

  int64_t append(int64_t key) {
    slots_.push_back({key, 0, kNone});
    sums_.resize(int64_t(slots_.size()) * stride_);
    return int64_t(slots_.size()) - 1;
  }

  int64_t insert(int64_t key, int64_t* bucket) {
    const int64_t slot = *bucket = append(key);
    if (2 * slots_.size() > buckets_.size()) {
      buckets_.assign(4 * buckets_.size(), kNone);
      shift_ -= 2;
      for (size_t i = 0; i < slots_.size(); ++i) {
        if (slots_[i].key != kNone) *find(slots_[i].key) = int64_t(i);
      }
    }
    return slot;
  }

  void set_aside(int64_t slot) {
    if (slots_[slot].earlier == kNone) {
      const int64_t earlier = append(kNone);
      slots_[slot].earlier = earlier;
    }
    add_row(row(slot), row(slots_[slot].earlier));
    std::fill_n(row(slot), stride_, 0.f);
    slots_[slot].terms = 0;
  }

  void add_row(const float* from, float* to) const {
    for (int64_t i = 0; i < stride_; i += kLanes) add_to(to + i, load(from + i));
  }

  int64_t stride_;
  int shift_ = 60;
  std::vector<int64_t> buckets_;
  std::vector<Slot> slots_;
  Floats sums_;
};

// The tasks' sums added up, in task order.
inline RowSums& merged(std::vector<RowSums>& sums) {
  for (size_t task = 1; task < sums.size(); ++task) sums[0].absorb(sums[task]);
  return sums[0];
}

}  // namespace gatekern::GK_TARGET
