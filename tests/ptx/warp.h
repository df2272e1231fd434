// The state that instructions act on.
#pragma once

#include <array>
#include <deque>
#include <functional>

#include "memory.h"

namespace ptx {

constexpr int kLanes = 32;
using Mask = uint32_t;  // a bit for each lane
constexpr Mask kAllLanes = ~0u;
template <class T>
using Lanes = std::array<T, kLanes>;

template <class F>
void for_lanes(Mask mask, F visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

// One register of every lane. The bits above a value's own are arbitrary, a predicate's too.
struct alignas(64) Register {
  Lanes<uint32_t> low, high;

  template <class T>
  T get(int lane) const {
    if constexpr (sizeof(T) == 8)
      return std::bit_cast<T>(uint64_t{high[lane]} << 32 | low[lane]);
    else if constexpr (sizeof(T) == 4)
      return std::bit_cast<T>(low[lane]);
    else
      return T(low[lane]);
  }

  template <class T>
  void put(int lane, T value) {
    if constexpr (sizeof(T) == 8) {
      low[lane] = std::bit_cast<uint64_t>(value);
      high[lane] = std::bit_cast<uint64_t>(value) >> 32;
    } else if constexpr (sizeof(T) == 4) {
      low[lane] = std::bit_cast<uint32_t>(value);
    } else {
      low[lane] = value;
    }
  }

  template <class T>
  [[gnu::noinline]] void set(const Lanes<T>& __restrict values, Mask mask = kAllLanes) {
    if (mask != kAllLanes) return for_lanes(mask, [&](int lane) { put(lane, values[lane]); });
    for (int lane = 0; lane < kLanes; ++lane) put(lane, values[lane]);
  }

  void fill(uint64_t value) { low.fill(value), high.fill(value >> 32); }

  Mask where_true() const {
    Mask mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= (low[lane] & 1) << lane;
    return mask;
  }
};

// The work of the blocks that ran. launches.py lists the same fields.
struct Counts {
  uint64_t blocks, instructions, barriers, loaded_bytes, stored_bytes, shared_wavefronts;
};

struct Block {
  void** parameters;
  GlobalMemory& global;
  SharedMemory shared;
  Counts* counts;  // null unless counting
};

// One lane's cp.async, which reaches shared memory only when it is waited for.
struct Copy {
  uint32_t address, size;
  char bytes[16];
};

// A warp's wgmmas that it has not yet waited for. Their groups are numbered from 1.
struct Products {
  bool in_flight(uint64_t group) const { return group > finished; }

  uint64_t finished = 0, latest = 0;       // the last group waited for, and the last with a wgmma
  std::vector<uint64_t> writers, readers;  // of each register: the last group to use it so
  // The shared addresses that each committed group reads, then those of the open one.
  std::deque<std::vector<uint32_t>> groups;
};

struct Warp {
  struct Path {  // lanes that are at the same instruction
    int next;
    Mask lanes;
  };

  Block& block;
  int index;
  Register* registers;
  std::vector<Path> paths;               // empty once every lane has returned
  std::deque<std::vector<Copy>> copies;  // the committed groups, then the open one
  Products products;

  Register& operator[](int number) { return registers[number]; }
};

using Action = std::function<void(Warp&, Mask)>;

}  // namespace ptx
