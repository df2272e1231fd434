// What one warp's access asks of the memory system.
#pragma once

#include <set>

#include "warp.h"

namespace ptx {

// Global memory is requested in sectors of 32 bytes.
inline uint64_t requested_bytes(const Lanes<uint64_t>& addresses, Mask mask) {
  std::set<uint64_t> sectors;
  for_lanes(mask, [&](int lane) { sectors.insert(addresses[lane] / 32); });
  return 32 * sectors.size();
}

// Shared memory gives one word from each of 32 banks in a wavefront. Lanes that ask for 8 or 16
// bytes are served by half or quarter warps.
inline uint64_t wavefronts(const Lanes<uint64_t>& addresses, Mask mask, int bytes) {
  const int words_each = (bytes + 3) / 4, together = kLanes / words_each;
  uint64_t total = 0;
  for (int first = 0; first < kLanes; first += together) {
    std::set<uint64_t> words;
    for_lanes(mask & kAllLanes >> (kLanes - together) << first, [&](int lane) {
      for (int i = 0; i < words_each; ++i) words.insert(addresses[lane] / 4 + i);
    });
    std::array<int, 32> in_bank{};
    for (const uint64_t word : words) ++in_bank[word % 32];
    total += *std::max_element(in_bank.begin(), in_bank.end());
  }
  return total;
}

}  // namespace ptx
