// What a ranker's steps work on: the request's row, and the rows of a tile of items.
#pragma once

#include <vector>

#include "cpu/panels.h"
#include "params/ranker.h"

namespace gatekern::GK_TARGET {

// Scratch that a thread keeps from call to call, as fresh pages would cost more than a small
// request does. Its contents are arbitrary, and growing it loses them.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    const size_t needed = size_t(ceil_div((count + kPadding) * int64_t(sizeof(T)), sizeof(Line)));
    if (lines_.size() < needed) lines_ = std::vector<Line>(needed + needed / 4);
    return reinterpret_cast<T*>(lines_.data());
  }

  // An odd number of cache lines to a row spreads the rows over the cache's sets.
  RowList rows(int64_t count, int64_t width) {
    const int64_t stride = (ceil_div(width, kPadding) | 1) * kPadding;
    return {take<float>(count * stride), stride};
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

struct ItemTile {
  const RankRequest& call;
  float* request;
  RowList items;
  int64_t first, count;  // which of the call's items these are; (0, 1) for the request's steps
  int64_t share_begin, share_end;  // all of the items that this thread takes

  GK_INLINE RowList operator[](Slot slot) const {
    if (!slot.width) return kZeros;
    return slot.per_item ? items.from_column(slot.offset) : RowList{request + slot.offset, 0};
  }
  GK_INLINE RowList at(int64_t place) const { return (*this)[{place >> 1, 1, bool(place & 1)}]; }
};

// Ids and codes are kept among the floats, as the bits of an int32.
GK_INLINE int32_t get_int(const float* p) {
  int32_t value;
  std::memcpy(&value, p, sizeof value);
  return value;
}
GK_INLINE void put_int(float* p, int32_t value) { std::memcpy(p, &value, sizeof value); }

// Numbers n things from 0, in the order in which they first appear, and returns how many differ.
// codes[i] gets thing i's number, and firsts[c] the first thing that has the number c.
template <class Hash, class Same>
int32_t number_distinct(int64_t n, Hash hash, Same same, int32_t* codes, int32_t* firsts) {
  thread_local Scratch scratch;
  const int bits = 66 - __builtin_clzll(uint64_t(n));
  const uint64_t size = uint64_t(1) << bits;
  int32_t *table = scratch.take<int32_t>(int64_t(size)), count = 0;
  std::fill_n(table, size, -1);
  for (int32_t i = 0; i < n; ++i) {
    uint64_t at = hash(i) * 0x9e3779b97f4a7c15u >> (64 - bits);
    while (table[at] >= 0 && !same(firsts[table[at]], i)) at = (at + 1) & (size - 1);
    if (table[at] < 0) firsts[table[at] = count++] = i;
    codes[i] = table[at];
  }
  return count;
}

}  // namespace gatekern::GK_TARGET
